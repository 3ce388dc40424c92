from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from denoise import denoise
from denoise.core.options import Options
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods import subband
from denoise.methods.interface import FitData, PlaneNoise
from denoise.report import coring_plot
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr, load_clean_images

CAMERA = load_clean_images(Path(__file__).parents[2] / "sample_images")["camera"][64:320, 128:384]
NOISY = add_gaussian_noise(CAMERA, 20, 0)
WHITE_NOISE = PlaneNoise(np.ones((1, 1)))
parametrize_methods = pytest.mark.parametrize("method", ["priorfree", "ggd", "threshold"])


def stack_planes(*channels):
    return np.array([channels], np.float32)


def fit_method(method, tiles, noise=WHITE_NOISE, pyramid="steerable"):
    fit_data = FitData(tiles, (noise,) * tiles[0].shape[1])
    options = Options(method=method, pyramid=pyramid)
    return getattr(subband, f"fit_{method}_denoiser")(fit_data, options, ThreadPool(1))


def denoise_plane(method, plane, **fit_options):
    return fit_method(method, [stack_planes(plane)], **fit_options).apply(
        stack_planes(plane), ThreadPool(1)
    )[0, 0]


def test_priorfree_exceeds_the_published_psnr_on_lena(find_public_data):
    lena = load_clean_images(find_public_data("classic"))["lena"]
    assert (
        compute_clipped_psnr(
            denoise(add_gaussian_noise(lena, 39, 0), sigma=39, method="priorfree"), lena
        )
        > 28.5
    )


@parametrize_methods
@pytest.mark.parametrize("pyramid", ["steerable", "pyrtools"])
def test_denoising_raises_psnr(method, pyramid):
    result = denoise(NOISY, sigma=20, method=method, pyramid=pyramid)
    assert compute_clipped_psnr(result, CAMERA) > compute_clipped_psnr(NOISY, CAMERA) + 5


def test_oracle_threshold_psnr_slightly_exceeds_stein():
    stein_psnr = compute_clipped_psnr(denoise(NOISY, sigma=20, method="threshold"), CAMERA)
    oracle_psnr = compute_clipped_psnr(
        denoise(NOISY, sigma=20, method="threshold", oracle=CAMERA), CAMERA
    )
    assert stein_psnr < oracle_psnr < stein_psnr + 0.1
    identity_result = denoise(NOISY, sigma=20, method="threshold", oracle=NOISY)
    assert_allclose(identity_result, NOISY, atol=1e-3)


@parametrize_methods
@pytest.mark.parametrize("pyramid", ["steerable", "pyrtools"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 200), (200, 1), (2, 2), (5, 7), (255, 257)])
def test_any_shape_is_denoised_and_constants_are_preserved(method, pyramid, shape):
    for intensity in (0, 1234.5):
        assert_array_equal(
            denoise_plane(method, np.full(shape, intensity), pyramid=pyramid), intensity
        )
    noise = np.random.default_rng(0).standard_normal(shape)
    result = denoise_plane(method, noise, pyramid=pyramid)
    assert result.shape == shape
    assert result.std() <= noise.std() * (0.6 if noise.size >= 200 else 1.01)


@parametrize_methods
def test_denoiser_fitted_to_noisy_image_preserves_constant_tile(method):
    constant_planes = stack_planes(np.full((40, 50), 3))
    assert_array_equal(
        fit_method(method, [stack_planes(NOISY / 20)]).apply(constant_planes, ThreadPool(1)),
        constant_planes,
    )


@parametrize_methods
def test_result_is_equivariant_to_an_intensity_offset(method):
    assert_allclose(
        denoise_plane(method, NOISY / 20 + 50) - 50, denoise_plane(method, NOISY / 20), atol=5e-3
    )


@parametrize_methods
def test_result_is_independent_of_thread_count(method):
    color_image = np.stack([NOISY, NOISY.T, NOISY[::-1]], axis=-1)
    serial_result, parallel_result = (
        denoise(color_image, sigma=20, method=method, threads=thread_count)
        for thread_count in (1, 3)
    )
    assert_array_equal(serial_result, parallel_result)


def test_tiles_agree_with_the_whole_image():
    full_planes = stack_planes(NOISY / 20)
    denoiser = fit_method("priorfree", [full_planes])
    tile_result = denoiser.apply(np.ascontiguousarray(full_planes[..., 64:]), ThreadPool(1))
    assert_allclose(
        tile_result[..., 64:], denoiser.apply(full_planes, ThreadPool(1))[..., 128:], atol=0.02
    )


def test_cached_decomposition_is_used_once_and_only_for_the_fit_planes():
    fit_planes, other_planes = stack_planes(NOISY / 20), stack_planes(NOISY.T / 20)
    first_denoiser, second_denoiser = (fit_method("priorfree", [fit_planes]) for _ in range(2))
    assert_array_equal(
        first_denoiser.apply(fit_planes, ThreadPool(1)),
        first_denoiser.apply(fit_planes, ThreadPool(1)),
    )
    assert_array_equal(
        second_denoiser.apply(other_planes, ThreadPool(1)),
        first_denoiser.apply(other_planes, ThreadPool(1)),
    )


def test_histograms_are_pooled_over_tiles():
    tiles = [stack_planes(NOISY[:128] / 20), stack_planes(NOISY[128:, :128] / 20)]
    assert fit_method("priorfree", tiles).channels[0][0].counts.sum() == pytest.approx(128 * 384)


@parametrize_methods
def test_correlated_noise_is_removed_given_its_correlation(method):
    white_noise = np.random.default_rng(0).standard_normal((257, 257))
    noise = (
        white_noise[1:, 1:] + white_noise[1:, :-1] + white_noise[:-1, 1:] + white_noise[:-1, :-1]
    ) / 2
    noise_model = PlaneNoise(np.outer([0.5, 1, 0.5], [0.5, 1, 0.5]))
    assert (
        denoise_plane(method, noise, noise=noise_model).std()
        < 0.12
        < 0.4
        < denoise_plane(method, noise).std()
    )


@parametrize_methods
def test_noiseless_border_does_not_reduce_psnr(method):
    padded_image = np.pad(NOISY, [(0, 0), (0, 512)], constant_values=128)
    unpadded_result, padded_result = (
        20 * denoise_plane(method, image / 20)[:, :240] for image in (NOISY, padded_image)
    )
    assert (
        compute_clipped_psnr(padded_result, CAMERA[:, :240])
        > compute_clipped_psnr(unpadded_result, CAMERA[:, :240]) - 0.1
    )


@parametrize_methods
@pytest.mark.parametrize("true_std", [0.5, 0.1, 0.001])
def test_overestimated_noise_is_attenuated(method, true_std):
    noise = np.random.default_rng(0).normal(0, true_std, (128, 128))
    assert denoise_plane(method, noise).std() < 0.1 * true_std


@pytest.mark.parametrize(("pyramid", "band_count"), [("steerable", 17), ("pyrtools", 9)])
def test_plot_draws_each_channel_of_each_band(pyramid, band_count):
    denoiser = fit_method("threshold", [stack_planes(NOISY / 20, NOISY * 0)], pyramid=pyramid)
    panels = [axes for axes in coring_plot.plot_coring_functions(denoiser).axes if axes.lines]
    assert len(panels) == band_count
    assert [axes.get_title() for axes in panels[:2]] == ["highpass", "level 0, 0°"]
    _identity_line, first_line, _second_line = panels[1].lines
    values, plotted_values = first_line.get_data()
    assert_allclose(plotted_values - values, denoiser.channels[0][1].correction(values), atol=1e-6)
    assert len(panels[1].patches) == 2
