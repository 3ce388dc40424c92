"""The tables, figures and page that `make paper` generates for Raphan and Simoncelli."""

import csv
from pathlib import Path

import click
import numpy as np
import pytest
from PIL import Image

from denoise import coring
from experiments.datasets import load_clean_images
from experiments.paper import page
from experiments.paper.images import load_gray_images
from experiments.paper.raphan import bins, common, image_denoising, priors

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_images"


def test_load_gray_images_converts_color_and_skips_noisy_files():
    images = load_gray_images(SAMPLE_DIRECTORY)
    assert "astronaut_noisy" not in images
    assert images["astronaut"].shape == (512, 512)


def test_directory_without_usable_images_is_rejected(tmp_path):
    with pytest.raises(click.UsageError, match="no clean PNG"):
        load_gray_images(tmp_path)
    Image.fromarray(np.zeros((99, 99), np.uint8)).save(tmp_path / "blank.png")
    with pytest.raises(click.UsageError, match="flat"):
        load_gray_images(tmp_path)


def test_write_page_outputs_every_table_and_figure(tmp_path):
    sections = [
        bins.build_figure_1(),
        bins.build_figure_2(),
        bins.build_figure_3(sample_counts=(100, 300)),
        priors.build_figure_4(),
        priors.build_figure_5(),
        priors.build_table_1(seed_counts={900: 1}),
        *image_denoising.generate_sections(
            {"a<b": load_gray_images(SAMPLE_DIRECTORY)["camera"][::8, ::8]}
        ),
    ]
    html = page.write_page(sections, tmp_path).read_text(encoding="utf-8")
    assert html.count("<img") == 8
    assert "a&lt;b" in html
    with (tmp_path / "raphan-table-1-n900.csv").open(encoding="utf-8") as file:
        row = next(csv.DictReader(file))
    assert row["Opt: printed"] == "4.226"
    assert float(row["Opt: ours"]) - 4.226 == pytest.approx(float(row["Opt: difference"]), abs=1e-3)


@pytest.mark.parametrize("name", ["laplacian", "shifted", "bimodal", "asymmetric"])
def test_table_1_is_reproduced(name):
    snr, *expected_snrs = common.read_printed_rows(name)[1]
    measured_snrs = priors.compute_denoised_snrs(name, snr, sample_count=90_000, seed_count=4)
    assert measured_snrs[:3] == pytest.approx(expected_snrs, abs=0.1)


def test_table_1_reports_printed_bin_rule_and_blend_in_separate_columns():
    table = priors.build_table_1(seed_counts={900: 1}).tables[0]
    row = dict(zip(table.columns, table.rows[0], strict=True))
    prior = coring.PRIORS["laplacian"]
    sigma = common.convert_snr_to_sigma(row["Noise SNR"], prior.variance)
    clean, noisy = common.draw_samples(prior, sample_count=900, sigma=sigma, seed=0)
    for column, rule in (("Prior-free: ours", coring.PRINTED), ("Blend", None)):
        error = np.mean((coring.prior_free(noisy, sigma=sigma, bins=rule) - clean) ** 2)
        assert row[column] == pytest.approx(10 * np.log10(prior.variance / error))


def test_figure_8_counts_bridge_once(monkeypatch):
    measured_shapes = []

    def measure_fake_psnrs(name, clean):
        measured_shapes.append(clean.shape)
        names = ["Opt. Thr.", "GGD", "Prior-free", "GGD, std floor", "Blend", "priorfree", "patch"]
        psnrs = dict(zip(names, [20, 23, 22, 21, 25, 0, 0], strict=True))
        return [image_denoising.PsnrRow(name, 15, [30, 33, 34], psnrs)]

    monkeypatch.setattr(image_denoising, "measure_psnrs", measure_fake_psnrs)
    *_, figure_8 = image_denoising.generate_sections(
        {"bridge": load_gray_images(SAMPLE_DIRECTORY)["camera"]}
    )
    assert measured_shapes == [(256, 256)]
    assert figure_8.tables[0].rows[:4] == [
        ["Printed", "GGD", 1, 1, 1],
        ["Prior-free", "GGD", 1, 0, -1],
        ["Blend", "GGD", 1, 1, 2],
        ["Printed", "Opt. Thr.", 1, 1, 4],
    ]


def test_table_2_is_reproduced_on_the_halved_bridge(find_public_data):
    bridge = image_denoising.match_paper_resolution(
        "bridge", load_clean_images(find_public_data("classic"))["bridge"]
    )
    results = list(image_denoising.measure_psnrs("bridge", bridge, seed_count=1))
    assert len(results) == 4
    for result in results:
        assert list(result.psnrs.values())[:3] == pytest.approx(result.printed_psnrs, abs=0.15)
