"""Noise that precedes a tone curve has its bias removed, and other noise is not corrected."""

import dask.array as da
import imagecodecs
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from denoise import NoiseModel, denoise, denoise_file, estimate_noise
from denoise.core.arrays import from_array
from denoise.core.options import Options
from denoise.core.tone_curves import CURVE_INPUTS, SRGB_CURVE
from denoise.io.formats import icc
from denoise.io.model import Cicp, Metadata
from denoise.noise.linear_light import fit_linear_light_correction
from denoise.pipeline import partition
from denoise.pipeline.preprocess import prepare_group

SIZE = 192
CLEAN = np.linspace((50, 60, 70), (110, 100, 90), SIZE) * np.ones((SIZE, 1, 1))


def draw_correlated_noise(shape=CLEAN.shape):
    noise = np.random.default_rng(0).standard_normal(shape)
    noise = ndimage.gaussian_filter(noise, 0.7, axes=(0, 1))
    return noise / noise.std()


def develop_photograph(clean=CLEAN, linear_std=0.04, curve=SRGB_CURVE):
    linear = np.interp(clean / 255, CURVE_INPUTS, curve)
    linear += linear_std * draw_correlated_noise(clean.shape)
    return np.rint(255 * np.interp(linear, curve, CURVE_INPUTS)).astype(np.uint8)


def compute_bias(result, clean=CLEAN):
    return np.mean(result - clean)


@pytest.fixture(scope="module")
def photograph():
    return develop_photograph()


@pytest.fixture(scope="module")
def noise(photograph):
    return estimate_noise(photograph)


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("uint8", 255), ("uint16", 65535), ("float32", 1), ("float64", 255)]
)
def test_dark_bias_is_removed(photograph, dtype, white_level):
    result = denoise((photograph * (white_level / 255)).astype(dtype)) * (255 / white_level)
    assert compute_bias(photograph) < -3
    assert abs(compute_bias(result)) < 1


def test_correction_scales_with_strength(photograph, noise):
    noisy = photograph.astype(np.float32)
    half, full = (denoise(noisy, noise=noise, strength=strength) for strength in (0.5, 1))
    np.testing.assert_allclose(half, (noisy + full) / 2, atol=1e-3)


@pytest.mark.parametrize("sigma", [5, 20, 50])
@pytest.mark.parametrize("brightness", [0.3, 1, 2.2])
def test_noise_after_encoding_is_not_corrected(noise, sigma, brightness):
    noisy = np.rint(brightness * CLEAN + sigma * draw_correlated_noise()).clip(0, 255)
    assert fit_linear_light_correction(from_array(noisy.astype(np.uint8), "YXS"), noise) is None


def test_linear_photon_counts_are_not_corrected(noise):
    counts = np.random.default_rng(0).poisson(CLEAN / 30)
    noisy = ndimage.gaussian_filter(20.0 * counts, 0.7, axes=(0, 1))
    assert fit_linear_light_correction(from_array(noisy, "YXS"), noise) is None


def test_stated_white_noise_is_not_corrected(photograph):
    white_noise = NoiseModel.from_parameters(sigma=25)
    assert fit_linear_light_correction(from_array(photograph, "YXS"), white_noise) is None


@pytest.mark.parametrize("shape", [(1, 1), (7, 150), (150, 7), (17, 17), (101, 99)])
def test_small_and_odd_shapes_are_denoised(photograph, noise, shape):
    result = denoise(photograph[: shape[0], : shape[1]].astype(np.float32), noise=noise)
    assert np.isfinite(result).all()


def test_profile_supplies_the_tone_curve(tmp_path):
    noisy = develop_photograph(linear_std=0.02, curve=CURVE_INPUTS**3)
    Image.fromarray(noisy).save(tmp_path / "in.png", icc_profile=icc.build_profile(gamma=3))
    denoise_file(tmp_path / "in.png", tmp_path / "out.png")
    bias = compute_bias(imagecodecs.imread(tmp_path / "out.png"))
    assert abs(bias) < abs(compute_bias(denoise(noisy))) / 2


def test_linear_profile_disables_the_correction(tmp_path, photograph):
    Image.fromarray(photograph).save(tmp_path / "in.png", icc_profile=icc.build_profile(gamma=1))
    denoise_file(tmp_path / "in.png", tmp_path / "out.png")
    assert compute_bias(imagecodecs.imread(tmp_path / "out.png")) < -3


def test_tone_curve_of_code_points_and_corrupt_profile():
    np.testing.assert_array_equal(icc.read_tone_curve(Metadata(cicp=Cicp(1, 8))), CURVE_INPUTS)
    assert icc.read_tone_curve(Metadata(icc=icc.build_profile()[:100])) is None


def test_tiles_have_no_seams(photograph, noise, monkeypatch):
    noisy = photograph.astype(np.float32)
    expected = denoise(noisy, noise=noise)
    monkeypatch.setitem(partition.TILE_SIZES, 3, SIZE // 2)
    difference = denoise(noisy, noise=noise) - expected
    assert abs(difference.mean(axis=(0, 2))).max() < 0.3


def test_dask_blocks_share_the_correction(photograph):
    result = denoise(da.from_array(photograph, chunks=(SIZE // 2, SIZE // 2, 3))).compute()
    assert abs(compute_bias(result)) < 1


def test_noise_clipped_at_zero_is_not_masked(noise):
    noisy = develop_photograph(np.full(CLEAN.shape, 100.0), linear_std=0.03)
    noisy[5::9, 5::9, 1] = 0
    noisy[:40] = 0
    frame, _ = prepare_group(from_array(noisy, "YXS"), noise, Options()).read_frame(0)
    assert frame.masked[:40].all()
    assert not frame.masked[40:].any()
