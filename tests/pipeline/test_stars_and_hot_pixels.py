"""Stars keep their flux, with and without hot pixel repair."""

import numpy as np
import pytest
from scipy import ndimage

from denoise import denoise
from experiments.bench import photometry


def make_star_field(fluxes):
    """Return an image of a grid of stars with a FWHM of 3 pixels, and a mask of the stars."""
    points = np.zeros((192, 192))
    points[16::33, 16::33] = fluxes
    return 100 + ndimage.gaussian_filter(points, 1.3), ndimage.distance_transform_edt(
        points == 0
    ) < 6


def test_star_halo_is_detected_across_mosaic_sites():
    clean, star_mask = make_star_field(np.geomspace(2e3, 1e5, 36).reshape(6, 6))
    noisy = np.random.default_rng(0).poisson(clean * np.tile([[0.6, 1], [1, 0.4]], (96, 96)))
    noisy[100, 100] += 3000
    result = denoise(noisy, gain=1, mosaic="RGGB", hot_pixels=True)
    assert result[100, 100] < 100
    assert abs(result - noisy)[star_mask].max() < 6 * noisy.max() ** 0.5
    assert result[star_mask].sum() == pytest.approx(noisy[star_mask].sum(), rel=0.005)


def test_bright_star_core_is_not_repaired_as_hot_pixel():
    clean, _ = make_star_field(np.where(np.eye(6), 2e7, 0))
    noisy = np.random.default_rng(0).normal(clean, 1)
    assert abs(denoise(noisy, sigma=1, hot_pixels=True) - noisy).max() < 100


@pytest.mark.parametrize(("fwhm", "blur_sigma"), [(2, 0), (3, 0), (5, 0), (3, 0.6)])
def test_faint_stars_keep_their_flux(fwhm, blur_sigma):
    noise = ndimage.gaussian_filter(np.random.default_rng(1).normal(0, 10, (384, 384)), blur_sigma)
    sky = 100 + noise + np.linspace(0, 10, 384)
    assert 0.8 < photometry.measure_kept_flux(sky, fwhm, (5,))[0] < 1.15


@pytest.mark.parametrize("sigma_factor", [0.85, 1, 1.15])
@pytest.mark.parametrize("defect_amplitude", [-70, 70])
def test_faint_stars_keep_their_flux_despite_defects_and_a_wrong_sigma(
    sigma_factor, defect_amplitude
):
    rng = np.random.default_rng(2)
    sky = rng.normal(100, 10, (384, 384)) + defect_amplitude * (rng.random((384, 384)) < 0.003)
    assert 0.8 < photometry.measure_kept_flux(sky, 4, (5,), 10 * sigma_factor)[0] < 1.15


def test_hot_pixels_do_not_make_noise_peaks_pass_for_stars():
    noisy = np.random.default_rng(0).normal(100, 10, (256, 256))
    noisy[10::20, 10::20] += 130
    is_far = ndimage.distance_transform_edt(noisy < 170) > 6
    assert denoise(noisy, sigma=10)[is_far].max() < 104


def test_detection_against_the_uncertainty_adds_no_false_source():
    for input_count, result_count in photometry.count_false_sources(0, (3, 5)):
        assert result_count <= input_count
