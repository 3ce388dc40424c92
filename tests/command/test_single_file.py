"""Single-file runs, with the reported figures checked against the written files."""

import json
import subprocess
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from denoise import denoise


def compute_psnr(image, clean, peak=255):
    return 10 * np.log10(peak**2 / np.mean((image.astype(float) - clean) ** 2))


def test_output_equals_rounded_library_result(run_cli, images):
    noisy = images.save_noisy("a.png")
    result = run_cli("a.png --sigma 10")
    assert result.status == 0
    assert result.out.startswith("a.png -> a_denoised.png\n")
    assert all(word in result.out for word in ("patch", "sigma 10 (stated)", "time", "PSNR"))
    assert_array_equal(images.load("a_denoised.png"), np.rint(denoise(noisy, sigma=10)))


@pytest.mark.parametrize("output", ["out.png", "out.jpg --quality 30"])
def test_exact_psnr_uses_written_pixels(run_json, images, output):
    noisy, clean = images.save_noisy("a.png"), images.save_clean("clean.png")
    (record,) = run_json(f"a.png --sigma 10 --reference clean.png -o {output}")
    assert record["psnr_before"] == pytest.approx(compute_psnr(noisy, clean))
    assert record["psnr"] == pytest.approx(compute_psnr(images.load(record["output"]), clean))
    assert record["psnr"] > record["psnr_before"] + 5
    assert record["psnr_estimate"] is None


def test_reference_changes_result_only_with_oracle(run_cli, images):
    images.save_noisy("a.png")
    images.save_clean("clean.png")
    base_arguments = "a.png --sigma 10 --method threshold"
    run_cli(f"{base_arguments} -o blind.png")
    assert "ORACLE" not in run_cli(f"{base_arguments} --reference clean.png -o judged.png").out
    assert "ORACLE" in run_cli(f"{base_arguments} --reference clean.png --oracle -o oracle.png").out
    assert_array_equal(images.load("judged.png"), images.load("blind.png"))
    assert (images.load("oracle.png") != images.load("blind.png")).any()


def test_estimate_interval_contains_true_psnr(run_cli, run_json, images):
    clean = np.random.default_rng(5).uniform(60, 200, (32, 32)).repeat(4, 0).repeat(4, 1)
    noise = 10 * np.random.default_rng(0).standard_normal(clean.shape)
    images.save("a.tif", (clean + noise).astype(np.float32))
    (record,) = run_json("a.tif --sigma 10")
    result = images.load("a_denoised.tif")
    low, high = record["psnr_interval"]
    assert record["psnr"] is None
    assert record["peak"] == pytest.approx(np.ptp(result))
    assert low < compute_psnr(result, clean, record["peak"]) < high
    assert f"(estimate; interval {low:.2f} to {high:.2f} dB" in run_cli("a.tif --sigma 10 -f").out
    assert run_json("a.tif --sigma 10 -f --no-estimate")[0]["psnr_estimate"] is None


def test_estimate_includes_quantization_error(run_json, images):
    clean = np.random.default_rng(5).uniform(3, 20, (64, 64)).repeat(4, 0).repeat(4, 1)
    images.save("a.tif", np.random.default_rng(0).poisson(clean).astype(np.uint8))
    uint8_psnr, float32_psnr = (
        run_json(f"a.tif --gain 1 -f --peak 1 --dtype {dtype}")[0]["psnr_estimate"]
        for dtype in ("uint8", "float32")
    )
    assert 10 ** (-uint8_psnr / 10) - 10 ** (-float32_psnr / 10) == pytest.approx(1 / 12)


def test_float_peak_defaults_to_reference_range(run_json, images):
    clean = images.save("clean.tif", images.make_scene())
    images.save("a.tif", clean + np.random.default_rng(0).standard_normal(clean.shape))
    (default_record,) = run_json("a.tif --sigma 1 --reference clean.tif")
    (explicit_record,) = run_json("a.tif --sigma 1 --reference clean.tif --peak 1000 -f")
    assert default_record["peak"] == pytest.approx(np.ptp(clean))
    assert explicit_record["psnr"] - default_record["psnr"] == pytest.approx(
        20 * np.log10(1000 / np.ptp(clean))
    )


def test_missing_pixels_are_excluded_from_metrics(run_json, images):
    clean = images.make_scene().astype(np.float32)
    clean[3:9, 5] = np.nan, np.inf, -np.inf, np.nan, np.nan, np.nan
    images.save("a.tif", clean)
    (record,) = run_json("a.tif --sigma 5 --add-noise --residual r.tif --html r.html")
    assert record["peak"] == pytest.approx(np.ptp(clean[np.isfinite(clean)]))
    assert record["psnr_before"] == pytest.approx(20 * np.log10(record["peak"] / 5), abs=0.2)
    assert_array_equal(images.load("a_denoised.tif")[3:9, 5], clean[3:9, 5])


def test_infinite_psnr_is_null_in_json(run_json, images):
    images.save_clean("a.png")
    (record,) = run_json("a.png --sigma 0 --reference a.png")
    assert record["psnr"] is None
    assert "equals" in record["psnr_withheld"]


@pytest.mark.parametrize(("sigma", "expected_advice"), [(40, "--add-noise"), (0.04, "own units")])
def test_mismatch_of_stated_and_measured_noise_is_reported(
    run_json, images, sigma, expected_advice
):
    images.save_noisy("a.png")
    (record,) = run_json(f"a.png --sigma {sigma}")
    assert expected_advice in record["notes"][0]
    true_psnr = compute_psnr(images.load("a_denoised.png"), images.make_scene(64, 80))
    assert record["psnr_interval"][0] < true_psnr < record["psnr_interval"][1]
    assert run_json("a.png --sigma 10 -f")[0]["notes"] == []


@pytest.mark.parametrize("is_color", [False, True])
@pytest.mark.parametrize(("option", "seed"), [("--seed 7", 7), ("", 0)])
def test_added_noise_matches_numpy_generator(run_json, images, is_color, option, seed):
    clean = np.rint(images.make_scene()).astype(np.uint8)
    clean = images.save("a.png", np.dstack([clean, clean // 2, 255 - clean]) if is_color else clean)
    (record,) = run_json(f"a.png --sigma 50 --add-noise {option} --save-noisy gauss.tif")
    noisy = clean + 50 * np.random.default_rng(seed).standard_normal(clean.shape)
    assert_array_equal(images.load("gauss.tif"), noisy.astype(np.float32))
    assert record["psnr_before"] == pytest.approx(compute_psnr(noisy, clean))
    run_json(f"a.png --gain 1 --add-noise {option} --save-noisy photons.tif -f")
    assert_array_equal(images.load("photons.tif"), np.random.default_rng(seed).poisson(clean))


def test_added_noise_is_independent_between_frames(run_json, images):
    clean = np.stack([images.make_scene()] * 3).astype(np.float32)
    images.save("a.tif", clean, photometric="minisblack")
    (record,) = run_json("a.tif --sigma 10 --add-noise --save-noisy n.tif")
    noise = (images.load("n.tif") - clean).reshape(3, -1)
    assert_allclose(np.cov(noise) / 100, np.eye(3), atol=0.08)
    assert "--frames independent" in record["notes"][-1]
    assert run_json("a.tif --sigma 10 --add-noise --frames independent -f")[0]["notes"] == []


def test_noise_is_measured_for_each_channel(run_json, images):
    noise = np.random.default_rng(0).standard_normal((3, 2, 64, 80))
    stack = images.make_scene() + np.reshape([2, 12], (2, 1, 1)) * noise
    images.save("a.tif", stack.astype(np.float32), imagej=True, metadata={"axes": "TCYX"})
    (record,) = run_json("a.tif")
    assert_allclose([channel["std"] for channel in record["noise"]], [2, 12], rtol=0.15)


def test_noise_only_measures_noise_and_writes_only_plot(run_json, images, snapshot_files):
    images.save_noisy("a.png")
    (record,) = run_json("a.png --noise-only --plot noise.png")
    assert record["noise_std"] == pytest.approx(10, rel=0.1)
    assert (record["noise_source"], record["output"]) == ("measured", None)
    assert set(snapshot_files()) == {"a.png", "noise.png"}
    assert images.load("noise.png").std() > 0


def test_subband_method_plots_coring_functions(run_cli, images):
    images.save_noisy("a.png")
    assert run_cli("a.png --sigma 10 --method priorfree --plot p.svg").status == 0
    assert "Noise spectrum" not in Path("p.svg").read_text()


def test_residual_equals_input_minus_output(run_cli, images):
    noisy = images.save_noisy("a.png").astype(float)
    run_cli("a.png --sigma 10 --residual r.tif")
    assert_array_equal(images.load("r.tif"), noisy - images.load("a_denoised.png"))


def test_low_counts_are_written_as_float32_or_rejected(run_cli, images, snapshot_files):
    counts = np.random.default_rng(0).poisson(0.3, (96, 96)).astype(np.uint16)
    images.save("a.tif", counts)
    images.save("a.png", counts)
    assert "float32" in run_cli("a.tif --gain 1").out
    assert images.load("a_denoised.tif").mean() == pytest.approx(counts.mean(), rel=0.03)
    png_result = run_cli("a.png --gain 1")
    assert png_result.status == 1
    assert "tif" in png_result.err.lower()
    assert "a_denoised.png" not in snapshot_files()


def test_piped_stdout_contains_only_image(program_argv, images):
    noisy = images.save_noisy("a.png")
    result = subprocess.run(
        [*program_argv, "-", "--sigma", "10", "-o", "-", "--json"],
        input=Path("a.png").read_bytes(),
        capture_output=True,
        check=True,
    )
    assert result.stdout[-8:-4] == b"IEND"
    assert_array_equal(imagecodecs.png_decode(result.stdout), np.rint(denoise(noisy, sigma=10)))
    # A first run logs extra lines before the record.
    assert json.loads(result.stderr.splitlines()[-1])["output"] == "-"
