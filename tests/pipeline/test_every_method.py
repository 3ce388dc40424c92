"""Properties that the pipeline guarantees for every method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from denoise import NoiseModel, denoise
from denoise.methods import METHODS
from denoise.noise.model import TabulatedNoiseCurve
from denoise.pipeline import partition
from experiments.datasets import add_gaussian_noise, add_poisson_noise, compute_clipped_psnr


@pytest.fixture(params=METHODS)
def method(request):
    return request.param


@pytest.fixture
def noisy(photograph):
    return add_gaussian_noise(photograph, 20, 0)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=float)))


def test_psnr_improves_without_modifying_input(method, photograph, noisy):
    noisy.flags.writeable = False
    assert (
        compute_clipped_psnr(denoise(noisy, sigma=20, method=method), photograph)
        > compute_clipped_psnr(noisy, photograph) + 5
    )


@pytest.mark.parametrize(("scale", "pedestal"), [(1e-4, 0), (1e6, 0), (1e-36, 0), (1, 30_000)])
def test_result_is_equivariant_to_scale_and_offset(method, noisy, scale, pedestal):
    transformed_result = denoise(noisy * scale + pedestal, sigma=20 * scale, method=method)
    assert (
        compute_rms(
            (transformed_result - pedestal) / scale - denoise(noisy, sigma=20, method=method)
        )
        < 0.1
    )


def test_zero_sigma_or_strength_returns_input(method, noisy):
    assert np.array_equal(denoise(noisy, sigma=0, method=method), noisy)
    assert np.array_equal(denoise(noisy, sigma=20, strength=0, method=method), noisy)


@pytest.mark.parametrize("noise", [{"sigma": 20}, {"gain": 2}, {}])
def test_constant_image_is_unchanged(method, noise):
    assert (denoise(np.full((40, 50, 3), 7, np.uint8), method=method, **noise) == 7).all()


def test_equal_rgb_channels_match_gray_result(method, noisy):
    result = denoise(np.dstack([noisy] * 3), sigma=20, method=method)
    assert np.array_equal(result, np.dstack([denoise(noisy, sigma=20, method=method)] * 3))


@pytest.mark.parametrize("shape", [(1, 1), (1, 200), (200, 1), (2, 2, 3), (7, 300), (255, 257)])
@pytest.mark.parametrize("noise", [{"sigma": 10}, {"gain": 1}])
def test_degenerate_and_odd_shapes_are_denoised(method, shape, noise):
    noisy = add_gaussian_noise(np.full(shape, 100.0), 10, 0)
    result = denoise(noisy, method=method, **noise)
    assert result.shape == shape
    assert compute_rms(result - 100) <= compute_rms(noisy - 100) * (
        0.8 if noisy.size > 100 else 1.1
    )


def test_tiling_is_seamless_and_independent_of_thread_count(method, photograph, monkeypatch):
    clean = np.tile(photograph, (2, 2))
    noisy = add_gaussian_noise(clean, 20, 0)
    baseline = denoise(noisy, sigma=20, method=method)
    monkeypatch.setattr(partition, "TILE_SIZES", {1: 192})
    tiled = denoise(noisy, sigma=20, method=method, threads=1)
    assert np.array_equal(tiled, denoise(noisy, sigma=20, method=method, threads=5))
    for seam in (np.s_[188:196], np.s_[:, 188:196]):
        assert compute_rms((tiled - clean)[seam]) < 1.05 * compute_rms((baseline - clean)[seam])


def test_nonfinite_samples_are_preserved_and_do_not_propagate(method, photograph, noisy):
    baseline = denoise(noisy, sigma=20, method=method)
    noisy[60:90, 60:90], noisy[5, 5], noisy[100, 7] = np.nan, np.inf, -np.inf
    result, valid = denoise(noisy, sigma=20, method=method), np.isfinite(noisy)
    assert np.array_equal(result[~valid], noisy[~valid], equal_nan=True)
    border_mask = np.zeros_like(valid)
    border_mask[56:94, 56:94] = valid[56:94, 56:94]
    assert compute_rms((result - photograph)[border_mask]) < 1.25 * compute_rms(
        (baseline - photograph)[border_mask]
    )


@pytest.mark.parametrize("noise", [{"sigma": 20}, {"sigma": 19, "gain": 0.3}])
@pytest.mark.parametrize("outlier", [1e9, -3.4e38])
def test_extreme_value_has_only_local_effect(method, photograph, noisy, noise, outlier):
    noisy[3, 3] = outlier
    result = denoise(noisy.astype(np.float32), method=method, **noise)
    assert result[3, 3] == pytest.approx(outlier, rel=1e-3)
    assert compute_rms((result - photograph)[30:, 30:]) < 12


@pytest.mark.parametrize("noise", [{"gain": 1}, {"noise": np.sqrt}])
@pytest.mark.parametrize("peak", [0.5, 2])
def test_total_photon_count_is_preserved(method, photograph, noise, peak):
    counts = add_poisson_noise(photograph, peak, 0)
    counts[:40, :40] = 0
    assert denoise(counts, method=method, **noise).sum() == pytest.approx(counts.sum(), rel=0.01)


def test_values_below_offset_are_preserved(method, photograph):
    noisy = 3 * add_poisson_noise(photograph, 20, 0) + 100
    noisy[:30] = 90
    result = denoise(noisy, gain=3, offset=100, method=method)
    assert_allclose(result[:10], 90, atol=1)
    assert compute_rms((result - photograph * 60 / 255 - 100)[50:]) < 5


@pytest.mark.parametrize("white_level", [255, 4095])
def test_clipped_regions_preserve_intensity_and_color(method, white_level):
    colors = np.array([[4, 12, 25], [250, 240, 225]]) * white_level / 255
    clean, sigma = (
        np.repeat(colors, 96, axis=0)[:, None].repeat(128, axis=1),
        30 * white_level / 255,
    )
    noisy = np.clip(add_gaussian_noise(clean, sigma, 0).round(), 0, white_level).astype(np.uint16)
    result = denoise(noisy, sigma=sigma, method=method)
    mean_colors = [result[rows].mean(axis=(0, 1)) for rows in (np.s_[:80], np.s_[112:])]
    assert_allclose(mean_colors, colors, atol=1.5 * white_level / 255)


@pytest.mark.parametrize("speckle", [0.1, 0.5, 1])
@pytest.mark.parametrize("distribution", ["gamma", "normal"])
def test_speckle_denoising_preserves_mean_intensity(method, photograph, speckle, distribution):
    rng, clean = np.random.default_rng(0), photograph + 5
    parameters = {"gamma": (speckle**-2, speckle**2), "normal": (1, speckle)}[distribution]
    noisy = clean * getattr(rng, distribution)(*parameters, clean.shape)
    result = denoise(noisy, speckle=speckle, method=method)
    assert result.mean() == pytest.approx(noisy.mean(), rel=0.01)
    assert compute_rms(result - clean) < 0.6 * compute_rms(noisy - clean)


def test_steep_noise_curve_does_not_bias_background(method):
    noisy = add_gaussian_noise(np.full((128, 128), 1000.0), 32, 0)
    noisy[10::40, 10::40] = 30_000
    steep_noise = NoiseModel(
        (TabulatedNoiseCurve(np.array([900.0, 1003, 1112]), np.array([32.0, 32, 1820])),)
    )
    assert np.median(denoise(noisy, noise=steep_noise, method=method)) == pytest.approx(
        1000, abs=10
    )


def test_negligible_gain_causes_negligible_change(method):
    values = add_gaussian_noise(np.full((64, 64), 20.0), 30, 0)
    assert_allclose(denoise(values, gain=1e-6, method=method), values, atol=0.1)


def test_zero_channel_remains_zero(method, noisy):
    stains = np.dstack([noisy, noisy.T, 0 * noisy])
    assert not denoise(stains, sigma=20, method=method)[..., 2].any()


@pytest.mark.parametrize("strength", [0.5, 1])
def test_hot_pixels_are_repaired_at_any_strength(method, strength):
    counts = np.random.default_rng(0).poisson(1000, (64, 64))
    counts[30, 30] = 30_000
    assert denoise(counts, gain=1, hot_pixels=True, strength=strength, method=method).max() < 1150
