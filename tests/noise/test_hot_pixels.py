"""Detection and repair of outliers."""

import numpy as np
import pytest
from scipy import ndimage

from denoise import denoise
from denoise.noise import outliers
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr


def find_outlier_mask(planes):
    outlier_mask = outliers.find_outliers(planes, outliers.SENSITIVE_THRESHOLDS)
    return np.zeros(planes.shape, bool) if outlier_mask is None else outlier_mask


def make_unit_noise(shape):
    return np.random.default_rng(0).standard_normal((1, 1, *shape), np.float32)


@pytest.mark.parametrize("amplitude", [20, 1e5, -30])
def test_single_pixels_and_pairs_are_detected_at_borders_and_on_a_gradient(amplitude):
    planes = make_unit_noise((64, 64)) + np.arange(64, dtype=np.float32) / 4
    indices = (0, 0, [0, 0, 63, 20, 40, 40, 50, 51], [0, 30, 63, 20, 9, 10, 30, 31])
    planes[indices] += amplitude
    outlier_mask = find_outlier_mask(planes)
    assert outlier_mask[indices].all()
    assert outlier_mask.sum() <= 11


@pytest.mark.parametrize("center", [(8, 8), (8, 8.5), (8.3, 8.4)])
@pytest.mark.parametrize("fwhm", [1.5, 3])
@pytest.mark.parametrize("peak", [30, 1e4])
def test_stars_are_not_outliers(center, fwhm, peak):
    distance = np.hypot(*(np.indices((128, 128)).T % 16 - center).T)
    planes = make_unit_noise((128, 128)) + (peak * 0.5 ** ((2 * distance / fwhm) ** 2)).astype(
        np.float32
    )
    # A faint, sharp star between four pixels can look just like a hit of 2×2.
    is_ambiguous = (center, fwhm, peak) == ((8.3, 8.4), 1.5, 30)
    assert find_outlier_mask(planes)[..., distance < 1].mean() <= 0.3 * is_ambiguous


def test_thin_line_is_not_an_outlier():
    planes = make_unit_noise((32, 32))
    planes[..., 10, :] += 50
    assert not find_outlier_mask(planes)[..., 10, 1:-1].any()


def test_false_positive_rate_on_pure_noise_is_low():
    assert find_outlier_mask(make_unit_noise((512, 512))).mean() < 1e-3


@pytest.mark.parametrize("shape", [(1, 50), (50, 1), (2, 50)])
def test_outlier_is_detected_in_narrow_planes(shape):
    planes = make_unit_noise(shape)
    planes.flat[25] = 100
    assert find_outlier_mask(planes).flat[25]


def test_single_pixel_image_has_no_outlier():
    assert not find_outlier_mask(np.full((1, 1, 1, 1), 9, np.float32)).any()


def test_hits_and_tracks_are_repaired():
    sky = 1000 + 20 * make_unit_noise((96, 96))[0, 0]
    sky[10:12, 10:12] += 900
    sky[40, 30:35] += [700, 1100, 900, 1200, 800]
    sky[range(60, 65), range(60, 65)] += 1500
    assert denoise(sky, hot_pixels=True).max() < 1040
    assert np.array_equal(denoise(sky)[sky > 1500], sky[sky > 1500])


def test_repair_costs_little_psnr_without_outliers(photograph):
    noisy = add_gaussian_noise(photograph, 3, 0)
    assert (
        compute_clipped_psnr(denoise(noisy, hot_pixels=True), photograph)
        > compute_clipped_psnr(denoise(noisy), photograph) - 0.3
    )


@pytest.mark.parametrize("sigma", [0, 10])
def test_salt_and_pepper_repair_outperforms_median_filter(photograph, sigma):
    noisy, uniform_draws = (
        add_gaussian_noise(photograph, sigma, 0).round().clip(0, 255),
        np.random.default_rng(1).random(photograph.shape),
    )
    noisy[uniform_draws < 0.025], noisy[uniform_draws > 0.975] = 0, 255
    median = ndimage.median_filter(noisy, 3)
    assert (
        compute_clipped_psnr(denoise(noisy, hot_pixels=True), photograph)
        > compute_clipped_psnr(median, photograph) + 2
    )
