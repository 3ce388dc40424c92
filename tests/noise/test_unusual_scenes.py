"""Blind denoising of scenes that have no flat blocks, or no similar blocks."""

import numpy as np
import pytest
from scipy import ndimage

from denoise import denoise, estimate_noise


def make_star_field(star_count, psf_sigma, peak, size=384):
    rng, points = np.random.default_rng(0), np.zeros((size, size))
    amplitudes = np.exp(rng.uniform(np.log(peak / 20), np.log(peak), star_count))
    np.add.at(
        points, tuple(rng.integers(0, size, (2, star_count))), amplitudes * 2 * np.pi * psf_sigma**2
    )
    return ndimage.gaussian_filter(points, psf_sigma)


def draw_photon_counts(mean):
    return np.random.default_rng(1).poisson(mean)


@pytest.mark.parametrize("peak", [2, 100, 500])
def test_point_sources_on_black_give_unit_gain_and_preserve_flux(peak):
    noisy = draw_photon_counts(make_star_field(300, 1.5, peak))
    assert estimate_noise(noisy).terms.gain == pytest.approx(1)
    assert denoise(noisy).sum() == pytest.approx(noisy.sum(), rel=0.02)


def test_flux_of_amplified_photons_is_preserved():
    noisy = np.random.default_rng(2).gamma(draw_photon_counts(make_star_field(300, 1.5, 2)), 30)
    assert denoise(noisy).sum() == pytest.approx(noisy.sum(), rel=0.05)


@pytest.mark.parametrize(("count", "peak"), [(4500, 5000), (22_000, 300)])
def test_denoising_reduces_error_in_crowded_star_field(count, peak):
    clean = make_star_field(count, 0.5, peak) + 200
    noisy = draw_photon_counts(clean)
    assert np.std(denoise(noisy) - clean) < np.std(noisy - clean)


def test_bright_star_noise_is_estimated_or_reported_as_uncertain():
    noise = estimate_noise(draw_photon_counts(make_star_field(500, 1.3, 2e4) + 200))
    assert noise.std(2000) > 35 or noise.uncertainty > 0.05


def test_zero_padding_of_sky_mosaic_is_preserved():
    sky = draw_photon_counts(make_star_field(100, 1.3, 500) + 200) - 200.3
    sky[:, :100] = 0
    result = denoise(sky)
    assert not result[:, :100].any()
    assert np.median(np.abs(result[:, 100:])) < 3
