"""Command-line options applied to raw files."""

import base64
import re
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from numpy.testing import assert_allclose


def test_inputs_with_the_same_stem_get_distinct_outputs(raw_helpers, run_command):
    for name in ("IMG_1.NEF", "IMG_2.NEF"):
        raw_helpers.save_vendor_raw(name, raw_helpers.make_noisy_mosaic())
    raw_helpers.save_dng("IMG_2.dng", raw_helpers.make_noisy_mosaic())
    PIL.Image.new("RGB", (32, 32)).save("IMG_1.JPG")
    expected_outputs = ["IMG_1_denoised.JPG", "IMG_1_denoised.dng"]
    expected_outputs += ["IMG_2_NEF_denoised.dng", "IMG_2_denoised.dng"]
    assert [
        record["output"] for record in run_command(". --sigma 20 --residual removed/")
    ] == expected_outputs
    assert len(list(Path("removed").iterdir())) == 4
    all_file_names = " ".join(sorted(path.name for path in Path().glob("IMG*")))
    for inputs in (".", all_file_names):
        assert [
            record["output"] for record in run_command(f"{inputs} --sigma 20 -f")
        ] == expected_outputs


def test_noise_is_reduced_and_residual_is_in_sensor_units(raw_helpers, run_command):
    samples = raw_helpers.make_noisy_mosaic()
    samples[:24, :24] = 4095
    raw_helpers.save_dng("a.dng", samples)
    run_command("a.dng --sigma 20 -o b.dng --residual r.tif")
    result = raw_helpers.load_dng("b.dng")[0] / 16
    assert (result - raw_helpers.make_flat_mosaic())[40:].std() < 8
    assert (result[:24, :24] == 4095).all()
    assert_allclose(tifffile.imread("r.tif"), samples - result, atol=1e-3)


def test_added_noise_is_saved_and_scored_in_sensor_units(raw_helpers, run_command):
    raw_helpers.save_dng("clean.dng", raw_helpers.make_flat_mosaic())
    (added_noise_record,) = run_command("clean.dng --add-noise --sigma 20 --save-noisy n.tif")
    assert (tifffile.imread("n.tif") - raw_helpers.make_flat_mosaic()).std() == pytest.approx(
        20, rel=0.05
    )
    raw_helpers.save_dng("a.dng", raw_helpers.make_noisy_mosaic())
    (reference_record,) = run_command("a.dng --sigma 20 --reference clean.dng")
    for record in (added_noise_record, reference_record):
        assert record["psnr_before"] == pytest.approx(20 * np.log10(4095 / 20), abs=0.2)
        assert record["psnr"] > record["psnr_before"] + 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dtype float32", "can't hold float32"),
        ("--residual r.dng", "can't hold a residual"),
        ("-o b.nef", "read but not written"),
    ],
)
def test_unsupported_output_is_rejected(raw_helpers, run_command, options, message):
    raw_helpers.save_dng("a.dng", raw_helpers.make_noisy_mosaic())
    (record,) = run_command(f"a.dng --sigma 20 {options}", status=1)
    assert message in record["error"]
    assert list(Path().iterdir()) == [Path("a.dng")]


@pytest.mark.parametrize(
    ("name", "options", "white_level"),
    [("b.jpg", "", 255), ("b.png", "", 65535), ("b.tif", "--dtype float32", 1)],
)
def test_non_raw_output_and_html_report_are_developed(
    raw_helpers, run_command, name, options, white_level
):
    raw_helpers.save_dng("a.dng", raw_helpers.make_noisy_mosaic(), tags={274: ("H", 1, 6)})
    run_command(f"a.dng --sigma 20 -o {name} {options} --html p.html")
    developed = imagecodecs.imread(name) * (255 / white_level)
    first_image_base64 = re.search(r'base64,([^"]+)', Path("p.html").read_text(encoding="utf-8"))[1]
    crop = imagecodecs.webp_decode(base64.b64decode(first_image_base64))
    assert crop.shape == (192, 144, 3)
    for pixels in (developed, crop):
        assert_allclose(pixels.mean(axis=(0, 1)), (170, 124, 89), atol=1.5)
    if white_level > 1:
        assert PIL.Image.open(name).getexif()[274] == 6


def test_joint_burst_denoising_writes_one_dng_per_frame(raw_helpers, run_command):
    for frame_index in range(4):
        raw_helpers.save_dng(
            f"{frame_index}.dng", raw_helpers.make_noisy_mosaic(shape=(64, 96), seed=frame_index)
        )
    records = run_command(". --sigma 20 --frames joint")
    assert [record["joint_axes"] for record in records] == ["T"] * 4
    for record in records:
        assert (
            raw_helpers.load_dng(record["output"])[0] / 16
            - raw_helpers.make_flat_mosaic(shape=(64, 96))
        ).std() < 8


def test_raw_file_streams_from_stdin_to_stdout(raw_helpers):
    samples = raw_helpers.save_vendor_raw("a.nef", raw_helpers.make_noisy_mosaic())
    program = [sys.executable, "-c", "from denoise_cli.main import main; main()"]
    with Path("b.dng").open("wb") as output:
        options = ["-", "-o", "-", "--strength", "0", "--sigma", "1"]
        subprocess.run([*program, *options], input=Path("a.nef").read_bytes(), stdout=output)
    output_samples = raw_helpers.load_dng("b.dng")[0]
    assert_allclose(output_samples / output_samples.mean(), samples / samples.mean())
