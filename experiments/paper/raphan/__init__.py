"""Raphan and Simoncelli's Tables 1 and 2 and Figures 1 to 8."""

from collections.abc import Iterator

from experiments.paper.page import GrayImages, Section
from experiments.paper.raphan import bins, image_denoising, priors


def generate_sections(images: GrayImages) -> Iterator[Section]:
    yield bins.build_figure_1()
    yield bins.build_figure_2()
    yield bins.build_figure_3()
    yield priors.build_figure_4()
    yield priors.build_figure_5()
    yield priors.build_table_1()
    yield from image_denoising.generate_sections(images)
