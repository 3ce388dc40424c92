"""Each option takes effect, or a message explains why it does not."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from denoise import denoise


def test_crop_matches_same_window_of_full_result(run_json, images):
    images.save_noisy("a.png", shape=(200, 300))
    (full_record,), (crop_record,) = (
        run_json("a.png"),
        run_json("a.png --crop 60x40+131+77 -o part.png"),
    )
    assert crop_record["noise_std"] == full_record["noise_std"]
    difference = images.load("part.png") * 1.0 - images.load("a_denoised.png")[77:117, 131:191]
    assert difference.std() < 0.8


@pytest.mark.parametrize("orientation", range(1, 9))
def test_crop_uses_upright_coordinates(run_cli, images, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(images.save_noisy("a.png")).save("a.png", exif=exif)
    assert run_cli("a.png --crop 30x20+5+9 --strength 0").status == 0
    full_image, crop_image = (
        ImageOps.exif_transpose(Image.open(name)) for name in ("a.png", "a_crop_denoised.png")
    )
    assert_array_equal(crop_image, np.asarray(full_image)[9:29, 5:35])


def test_crop_is_scored_against_same_window_of_reference(run_json, images):
    noisy, clean = images.save_noisy("a.png"), images.save_clean("clean.png")
    (record,) = run_json("a.png --crop 999x30+40+0 --reference clean.png --html r.html")
    error = np.mean((noisy * 1.0 - clean)[:30, 40:] ** 2)
    assert record["psnr_before"] == pytest.approx(10 * np.log10(255**2 / error), abs=0.01)


@pytest.mark.parametrize(("crop", "status"), [("10x10+80+0", 1), ("0x5", 2), ("big", 2)])
def test_invalid_crop_is_rejected(run_cli, images, crop, status):
    images.save_noisy("a.png")
    result = run_cli(f"a.png --crop {crop}")
    assert (result.status, result.err.count("\n")) == (status, 1)
    assert "--crop" in result.err


def test_luma_0_removes_only_chroma_noise():
    noisy = np.random.default_rng(0).normal(100, 10, (64, 64, 3))
    result = denoise(noisy, sigma=10, luma=0)
    assert_allclose(result.mean(axis=2), noisy.mean(axis=2), atol=1e-3)
    assert result.std(axis=2).mean() < 1


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--strength 0 --chroma 1", "--luma 0 removes colour noise alone"),
        ("--chroma 2", "--chroma has no effect"),
        ("--method priorfree --effort best", "--effort has no effect"),
        ("--noise-only --effort best", "--effort has no effect"),
        ("--noise-only --sigma 4", "--sigma has no effect"),
        ("--frames joint", "--frames has no effect"),
        ("--recursive", "--recursive has no effect"),
        ("--quality 80", "--quality has no effect"),
    ],
)
def test_ineffective_option_is_reported(run_cli, images, arguments, expected_message):
    images.save_noisy("a.png")
    result = run_cli(f"a.png {arguments}")
    assert result.status == 0
    assert expected_message in result.out + result.err


def test_hot_pixels_are_suggested_counted_and_repaired_even_at_strength_0(run_json, images):
    pixels = images.save_noisy("a.png").astype(np.uint16)
    pixels[10::20, 10::20] += np.arange(900, 2100, 100, np.uint16).reshape(3, 4)
    images.save("a.tif", pixels)
    (record,) = run_json("a.tif")
    assert record["outliers"] == 12
    assert "--hot-pixels" in " ".join(record["notes"])
    run_json("a.tif -f --hot-pixels --strength 0")
    result = images.load("a_denoised.tif")
    assert result.max() < 256
    assert np.mean(result == pixels) > 0.99


def test_binary_mask_is_unchanged_with_note(run_json, images):
    mask = images.save("a.png", (images.make_scene() > 130).astype(np.uint8))
    assert "no noise was found" in run_json("a.png")[0]["notes"][0]
    assert_array_equal(images.load("a_denoised.png"), mask)


def test_noise_map_is_read_from_file_and_plotted(run_json, images):
    sigmas = images.save("map.tif", np.linspace(2, 20, 80, dtype="f4") * np.ones((64, 1), "f4"))
    noisy = images.save("a.tif", np.random.default_rng(0).normal(images.make_scene(), sigmas))
    (record,) = run_json("a.tif --noise-map map.tif --plot plot.png")
    assert record["noise"][0]["field_range"][1] > 5 * record["noise"][0]["field_range"][0]
    assert_allclose(tifffile.imread("a_denoised.tif"), denoise(noisy, sigma=sigmas), atol=1e-3)
    assert images.load("plot.png").std() > 0


def test_files_form_naturally_ordered_sequence_only_with_frames_joint(run_json, images):
    movie = np.array([images.save_noisy(f"in/t{index}.tif", seed=index) for index in range(8, 13)])
    images.save_noisy("in/other.tif", shape=(40, 40))
    assert not any(record["joint_axes"] for record in run_json("in -o apart --sigma 10"))
    records = run_json("in -o joint --sigma 10 --frames joint")
    assert sorted(record["joint_axes"] for record in records) == ["", *"TTTTT"]
    results = np.array([images.load(f"joint/t{index}_denoised.tif") for index in range(8, 13)])
    assert abs(results - denoise(movie, sigma=10, axes="TYX")).max() < 1.01


def test_bands_last_cube_requires_axes_option(run_cli):
    np.save("cube.npy", np.random.default_rng(0).normal(100, 10, (64, 64, 99)))
    result = run_cli("cube.npy")
    assert result.status == 1
    assert "--axes" in result.err
    assert "bands (E)" in run_cli("cube.npy --axes YXE").out
