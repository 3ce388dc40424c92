"""Experiments for Hirakawa's paper, which has none of its own."""

from collections.abc import Iterator

from experiments.paper.hirakawa import denoising, risk, taylor
from experiments.paper.page import GrayImages, Section


def generate_sections(images: GrayImages) -> Iterator[Section]:
    image_name = "lena" if "lena" in images else min(images)
    yield taylor.build_section(image_name, images[image_name])
    yield risk.build_section(image_name, images[image_name])
    yield denoising.build_peaks_section(images)
    yield denoising.build_orders_section(images)
