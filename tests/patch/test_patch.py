"""Quality of the `patch` method on single images: PSNR, flux preservation and artifacts."""

import numpy as np
import pytest
from scipy import ndimage

from denoise import denoise
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr, load_clean_images


def test_higher_effort_increases_psnr(photograph):
    noisy = add_gaussian_noise(photograph, 25, 0)
    fast, normal, best = (
        compute_clipped_psnr(denoise(noisy, sigma=25, effort=effort), photograph)
        for effort in ("fast", "normal", "best")
    )
    assert 28.5 < fast < normal < best


@pytest.mark.parametrize(
    ("effort", "target"), [("fast", 29.48), ("normal", 30.27), ("best", 30.40)]
)
def test_set12_psnr_reaches_target(find_public_data, effort, target):
    images = load_clean_images(find_public_data("set12")).values()
    scores = [
        compute_clipped_psnr(
            denoise(add_gaussian_noise(clean, 25, seed), sigma=25, effort=effort), clean
        )
        for seed, clean in enumerate(images)
    ]
    assert np.mean(scores) >= target


@pytest.mark.parametrize("effort", ["fast", "normal", "best"])
@pytest.mark.parametrize("sigma", [1e-3, 0.03, 1, 20])
def test_high_contrast_is_numerically_stable_in_float32(photograph, effort, sigma):
    clean = 20.0 * np.round(photograph / 64) + np.linspace(0, 100, 192)
    noisy = add_gaussian_noise(clean, sigma, 0)
    error = denoise(noisy, sigma=sigma, effort=effort) - clean
    assert error.std() < 0.95 * sigma
    assert np.abs(error).max() < 7 * sigma


@pytest.mark.parametrize("effort", ["fast", "normal", "best"])
def test_overestimated_sigma_adds_no_noise(effort):
    noisy = add_gaussian_noise(np.zeros((96, 96, 3)), 1, 0)
    assert denoise(noisy, sigma=5, effort=effort).std() < 0.3


def make_star_field(peak, width, shape=(400, 400)):
    points = np.zeros(shape)
    points[20::40, 20::40] = 2 * np.pi * width**2 * peak
    return ndimage.gaussian_filter(points, width), ndimage.distance_transform_edt(points == 0)


@pytest.mark.parametrize(("peak", "tolerance"), [(10, 0.02), (5, 0.1)])
@pytest.mark.parametrize("width", [1, 1.5])
def test_star_flux_is_preserved_without_false_stars(peak, tolerance, width):
    sky, distance = make_star_field(peak, width)
    noisy = add_gaussian_noise(sky, 1, 0)
    result, aperture = denoise(noisy, sigma=1), distance <= 3 * width
    assert result[aperture].sum() == pytest.approx(noisy[aperture].sum(), rel=tolerance)
    assert result[distance > 10].max() < 1.5


@pytest.mark.parametrize(("peak", "max_erased_fraction"), [(8, 0), (6, 0.15)])
def test_sharp_stars_are_not_erased(peak, max_erased_fraction):
    sky, star_positions = np.zeros((480, 480)), np.s_[16::32, 16::32]
    sky[star_positions] = 1
    sky = ndimage.gaussian_filter(sky, 1.2 / 2.355)
    result = denoise(add_gaussian_noise(sky * peak / sky.max(), 1, 0), sigma=1)
    assert np.mean(result[star_positions] < peak / 3) <= max_erased_fraction


@pytest.mark.parametrize("effort", ["fast", "normal", "best"])
def test_smooth_background_has_no_ripple_artifacts(effort):
    smooth_peak = 60 + 120 * np.exp(-2 * np.add.outer(*[np.linspace(-1, 1, 384) ** 2] * 2))
    noisy = add_gaussian_noise(smooth_peak, 25, 0)
    error = denoise(noisy, sigma=25, effort=effort) - smooth_peak
    best_blur_error = min(
        np.std(ndimage.gaussian_filter(noisy, width) - smooth_peak) for width in (8, 11, 15)
    )
    assert error.std() < 1.1 * best_blur_error
    assert abs(error - ndimage.gaussian_filter(error, 2)).max() < 0.07 * 25


def test_star_and_background_flux_are_preserved_at_low_counts():
    sky, distance = make_star_field(10, 1.3)
    counts = np.random.default_rng(0).poisson(sky + 0.1)
    result = denoise(counts, gain=1)
    for region in (distance <= 4, distance > 4):
        assert result[region].sum() == pytest.approx(counts[region].sum(), rel=0.06)


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_background_error_stays_low_around_very_bright_star(effort):
    sky = np.zeros((256, 256))
    sky[120, 130] = 1e5
    sky = ndimage.gaussian_filter(sky, 1.3)
    distance = ndimage.distance_transform_edt(sky < 0.1)
    error = denoise(add_gaussian_noise(sky, 1, 0), sigma=1, effort=effort) - sky
    assert error[(distance > 12) & (distance < 50)].std() < 0.1


def test_flux_of_glow_far_below_noise_is_preserved():
    glow = np.exp(-np.sum((np.indices((400, 400)) - 200) ** 2, axis=0) / 3200)
    noisy, aperture = add_gaussian_noise(0.1 * glow, 1, 0), glow > 0.05
    assert denoise(noisy, sigma=1)[aperture].sum() == pytest.approx(noisy[aperture].sum(), rel=0.05)
