"""The choice, geometry and size of the HTML report's pictures."""

import re
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from denoise import NoiseModel
from denoise.core.arrays import from_array
from denoise.core.channels import split_channel_groups
from denoise.core.frame import Frame
from denoise.core.options import Options
from denoise.report.model import NoiseSummary, Report
from denoise.report.overview import reduce_frame
from denoise.report.page import render_page
from denoise.report.page_limits import MAX_PAGE_BYTES, compute_preview_bytes
from denoise.report.preview_rendering import GroupPair
from denoise.report.previews import make_previews


def make_preview(pixels, peak=255, mosaic="", **keywords):
    image = replace(from_array(pixels, "YX"), mosaic=mosaic)
    (preview,) = make_previews([GroupPair(image, image, peak)], **keywords)
    return preview


def decode_layer(view, name):
    return imagecodecs.webp_decode(view.frames[0].images[name])


def parse_caption_window(view):
    """Return the window that the view's caption states."""
    x, y = map(int, re.search(r"x (\d+), y (\d+)", view.caption).groups())
    return np.s_[y : y + view.height, x : x + view.width]


def make_noise_report(shape, axes, byte_budget):
    """Return a report whose pictures are incompressible."""
    versions = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    groups = (split_channel_groups(from_array(pixels, axes)) for pixels in versions)
    pairs = [GroupPair(*pair, 255) for pair in zip(*groups, strict=True)]
    noise_summary = NoiseSummary(
        name="",
        source="stated",
        model=NoiseModel.from_parameters(sigma=9),
        median_intensity=1,
        intensity_range=(0, 9),
    )
    return Report(
        input="a",
        options=Options(),
        previews=tuple(make_previews(pairs, byte_budget=byte_budget, options=Options())),
        noise_summaries=(noise_summary,) * len(pairs),
    )


def test_dark_16_bit_data_is_stretched():
    sky = np.random.default_rng(0).normal(300, 5, (100, 100)).astype(np.uint16)
    sky[:5, :20] = 9000
    preview = make_preview(sky, 65535)
    (crop,) = preview.crops
    displayed_pixels = decode_layer(crop, "before")[10:]
    assert displayed_pixels.mean() > 40
    assert displayed_pixels.std() > 10
    assert "stretched" in crop.caption
    assert preview.overview is None


def test_crops_are_unscaled_and_show_detail_shadows_and_a_smooth_area():
    rng = np.random.default_rng(0)
    pixels = rng.integers(110, 130, (1100, 1700)).astype(np.uint8)
    pixels[-500:, -500:] = rng.integers(0, 256, (500, 500))
    pixels[:500, -500:] -= 90
    pixels[-500:, 600:1100] = rng.integers(200, 203, (500, 500))
    pixels[:, :500] = 0  # a blank border is darker and smoother, but shows nothing
    preview = make_preview(pixels)
    for crop in preview.crops:
        assert (decode_layer(crop, "after")[..., 0] == pixels[parse_caption_window(crop)]).all()
        assert min(crop.width, crop.height) >= 400
    detail, shadows, smooth = (pixels[parse_caption_window(crop)] for crop in preview.crops)
    assert detail.std() > 70
    assert shadows.mean() == pytest.approx(30, abs=1)
    assert smooth.std() < 1
    overview = decode_layer(preview.overview, "after")[..., 0]
    assert overview.shape == (550, 850)
    assert np.abs(overview - pixels.reshape(550, 2, 850, 2).mean(axis=(1, 3))).mean() < 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_views_are_upright_and_match_captions_and_markers(orientation):
    rng = np.random.default_rng(0)
    ramp = np.add.outer(np.linspace(0, 140, 200), np.linspace(0, 90, 720))
    pixels = (ramp + rng.integers(0, 20, ramp.shape)).astype(np.uint8)
    upright_image = Image.fromarray(pixels)
    upright_image.getexif()[ExifTags.Base.Orientation] = orientation
    upright_image = np.asarray(ImageOps.exif_transpose(upright_image))
    preview = make_preview(pixels, orientation=orientation)
    overview = decode_layer(preview.overview, "before")[..., 0]
    assert overview.shape == (preview.overview.height, preview.overview.width)
    assert np.abs(overview.astype(int) - upright_image).mean() < 4
    for crop in preview.crops:
        rows, columns = parse_caption_window(crop)
        assert (decode_layer(crop, "before")[..., 0] == upright_image[rows, columns]).all()
        assert np.multiply(crop.bounds, upright_image.shape[::-1] * 2) == pytest.approx(
            [columns.start, rows.start, crop.width, crop.height]
        )


@pytest.mark.parametrize("mosaic", ["GRBG", "RRGGRRGGGGBBGGBB"])
def test_mosaic_views_are_demosaiced(mosaic):
    color = {"R": 200, "G": 120, "B": 40}
    pattern_cell = np.reshape([color[letter] for letter in mosaic], (int(len(mosaic) ** 0.5), -1))
    pixels = np.tile(pattern_cell, (157, 393)).astype(np.uint8)[:-1, :-1]
    preview = make_preview(pixels, mosaic=mosaic, byte_budget=200_000)
    for crop in preview.crops:
        assert (decode_layer(crop, "after") == (200, 120, 40)).all()
    assert np.abs(decode_layer(preview.overview, "after") - np.array([200, 120, 40])).max() <= 2


def test_reduction_ignores_missing_samples():
    pixels = np.arange(16.0).reshape(4, 4, 1)
    pixels[0, 0] = pixels[2:, 2:] = np.nan
    expected = [[10 / 3, 4.5], [10.5, np.nan]]
    np.testing.assert_allclose(reduce_frame(Frame(pixels), 2)[..., 0], expected)


def test_page_of_one_file_takes_at_most_5_mb():
    report = make_noise_report((900, 1400, 3), "YXS", compute_preview_bytes(1))
    assert 4_000_000 < len(render_page([report]).encode()) <= 5_000_000


@pytest.mark.parametrize(
    ("shape", "axes", "file_count"),
    [
        ((500, 600, 3), "YXS", 500),
        ((20, 300, 300), "TYX", 100),
        ((3, 11, 150, 150), "TCYX", 100),
        ((2, 9000), "YX", 700),
    ],
)
def test_batch_shares_30_mb(shape, axes, file_count):
    report = make_noise_report(shape, axes, compute_preview_bytes(file_count))
    page = render_page([report] * file_count)
    assert len(page.encode()) <= MAX_PAGE_BYTES < 30_000_000
    assert page.count("<section") == file_count
    assert min(crop.width for preview in report.previews for crop in preview.crops) > 40


@pytest.mark.parametrize(("max_bytes", "lists_all_files"), [(200_000, True), (25_000, False)])
def test_oversized_batch_omits_files_but_no_failure(max_bytes, lists_all_files):
    report = make_noise_report((99, 99), "YX", compute_preview_bytes(10**6))
    failure = Report(input="last.png", status="failed", error="it is damaged")
    page = render_page([*[report] * 99, failure], max_bytes=max_bytes)
    row_count, section_count = page.count("<tr class"), page.count("<section")
    assert len(page.encode()) <= max_bytes
    assert (row_count == 100) == lists_all_files
    assert f"{row_count} of the 100 files, and shows {section_count}." in page
    assert "last.png" in page
    assert "it is damaged" in page
