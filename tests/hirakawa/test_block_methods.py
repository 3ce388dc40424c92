"""The `sure` and `map` methods, called through the public API."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from scipy.signal import fftconvolve

from denoise import denoise
from denoise.core.options import Options
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods import METHODS
from denoise.methods.interface import FitData, PlaneNoise
from denoise.methods.map import fit_denoiser as fit_map_denoiser
from denoise.methods.sure import fit_denoiser as fit_sure_denoiser
from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from experiments.datasets import (
    add_gaussian_noise,
    add_poisson_noise,
    compute_clipped_psnr,
    load_clean_images,
)

VARIANTS = [
    {"method": "sure"},
    {"method": "sure", "transform": "fourier"},
    {"method": "map"},
    {"method": "map", "transform": "fourier", "order": 2},
]
parametrize_variants = pytest.mark.parametrize("options", VARIANTS, ids=str)


@pytest.fixture(scope="module")
def camera():
    return load_clean_images(Path(__file__).parents[2] / "sample_images")["camera"][90:250, 180:331]


@pytest.mark.parametrize(("peak", "min_psnr"), [(5, 25.9), (30, 29.45)])
def test_psnr_on_lena_exceeds_the_minimum(find_public_data, peak, min_psnr):
    lena = load_clean_images(find_public_data("classic"))["lena"]
    sure_psnr, map_psnr = (
        compute_clipped_psnr(
            denoise(add_poisson_noise(lena, peak, 0), gain=1, method=method),
            lena * peak / 255,
            peak,
        )
        for method in ("sure", "map")
    )
    assert sure_psnr > min_psnr
    assert map_psnr > sure_psnr


@pytest.mark.parametrize("transform", ["hadamard", "fourier"])
@pytest.mark.parametrize("peak", [0.3, 2, 200])
def test_map_psnr_is_comparable_to_sure_and_both_preserve_flux(camera, transform, peak):
    counts, clean = add_poisson_noise(camera, peak, 0), camera * peak / 255
    results = [
        denoise(counts, gain=1, method=method, transform=transform) for method in ("sure", "map")
    ]
    sure_psnr, map_psnr = (compute_clipped_psnr(result, clean, peak) for result in results)
    assert sure_psnr > compute_clipped_psnr(counts, clean, peak) + 3
    assert map_psnr > sure_psnr - 0.3
    assert_allclose(np.sum(results, axis=(1, 2)), counts.sum(), rtol=1e-3)


def test_higher_taylor_orders_raise_psnr_under_speckle(camera, rng):
    noisy = camera * (1 + 0.6 * rng.standard_normal(camera.shape))
    order_0_psnr, order_1_psnr, exact_psnr = (
        compute_clipped_psnr(denoise(noisy, speckle=0.6, method="map", order=order), camera)
        for order in (0, 1, None)
    )
    assert exact_psnr > order_0_psnr + 0.2
    assert order_1_psnr == pytest.approx(exact_psnr, abs=0.05)  # h is linear for speckle


@parametrize_variants
@pytest.mark.parametrize("shape", [(1, 1), (1, 200), (200, 1), (3, 300), (255, 257)])
def test_any_shape_is_denoised_and_constants_are_preserved(options, shape, rng):
    constant_image = np.full(shape, 7.3)
    assert_allclose(denoise(constant_image, gain=1, **options), constant_image, rtol=1e-6)
    result = denoise(constant_image + rng.standard_normal(shape), sigma=1, **options)
    assert result.shape == shape
    assert result.std() < 0.4


@parametrize_variants
def test_gaussian_denoising_is_equivariant_to_offset_and_scale(options, camera):
    noisy = add_gaussian_noise(camera, 25, 0)
    result = denoise(noisy, sigma=25, **options)
    assert compute_clipped_psnr(result, camera) > 26
    assert_allclose(denoise(noisy + 30_000, sigma=25, **options) - 30_000, result, atol=0.05)
    assert_allclose(denoise(noisy * 1e-4, sigma=25e-4, **options) * 1e4, result, atol=0.05)


@parametrize_variants
def test_result_is_independent_of_thread_count(options, camera):
    counts = add_poisson_noise(np.dstack([camera, camera[::-1], camera[:, ::-1]]), 5, 0)
    assert_array_equal(
        *(denoise(counts, gain=1, threads=thread_count, **options) for thread_count in (1, 3))
    )


@pytest.mark.parametrize("options", [*VARIANTS, {"method": "map", "order": 16}], ids=str)
def test_zero_background_and_bright_point_source_are_preserved(options, rng):
    counts = np.zeros((64, 128))
    counts[:, 96:] = rng.poisson(0.3, (64, 32))
    counts[30, 100] = 1e7
    result = denoise(counts, gain=1, **options)
    assert not result[:, :80].any()
    assert result[30, 100] == pytest.approx(1e7, rel=1e-3)
    assert np.isfinite(denoise(counts + rng.normal(0, 0.01, counts.shape), gain=1, **options)).all()


@parametrize_variants
def test_correlated_noise_is_removed(options, camera, rng):
    blur_kernel = gaussian_filter(np.pad([[1.0]], 2), 0.8, mode="constant")
    blur_kernel /= np.linalg.norm(blur_kernel)
    noisy = camera + 15 * fftconvolve(
        rng.standard_normal(np.add(camera.shape, 4)), blur_kernel, "valid"
    )
    noise = NoiseModel(
        (ParametricNoiseCurve(sigma=15),), fftconvolve(blur_kernel, blur_kernel)[None]
    )
    correlated_psnr = compute_clipped_psnr(denoise(noisy, noise=noise, **options), camera)
    assert correlated_psnr > compute_clipped_psnr(denoise(noisy, sigma=15, **options), camera) + 1


@pytest.mark.parametrize(
    ("method", "fit_denoiser"), [("sure", fit_sure_denoiser), ("map", fit_map_denoiser)]
)
def test_tile_matches_the_full_image_beyond_the_halo(method, fit_denoiser, camera):
    planes = add_poisson_noise(camera, 20, 0).astype(np.float32)[None, None]
    fit_data = FitData(
        [planes],
        (PlaneNoise(np.ones((1, 1)), ParametricNoiseCurve(gain=1), has_photon_counts=True),),
    )
    halo = METHODS[method].halo
    with ThreadPool(1) as thread_pool:
        denoiser = fit_denoiser(fit_data, Options(method=method), thread_pool)
        full_result = denoiser.apply(planes, thread_pool)
        tile_result = denoiser.apply(planes[..., 48:, :].copy(), thread_pool)
    assert_allclose(tile_result[..., halo:, :], full_result[..., 48 + halo :, :], atol=2e-3)
