"""Blind estimation of the noise model."""

import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from denoise import NoiseModel, denoise, estimate_noise
from denoise.core.arrays import build_labeled_image, from_array
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.estimation.estimator import compare_specified_noise, estimate_group_noise
from denoise.noise.estimation.features import compute_band_powers
from denoise.noise.model import TabulatedNoiseCurve
from denoise.report.intensity import compute_local_intensities

SAMPLES = Path(__file__).parents[2] / "sample_images"
CAMERA, ASTRONAUT = (
    ndimage.gaussian_filter(np.asarray(Image.open(SAMPLES / name), float), 0.6, axes=(0, 1))
    for name in ("camera.png", "astronaut.png")
)
INTENSITIES = np.array([30, 120, 200])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def to_image(image):
    return from_array(image, "YXS"[: image.ndim])


def make_correlated_noise(rng, shape, blur_sigma):
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), blur_sigma, axes=(0, 1))
    return noise / noise.std()


def to_uint8(image):
    return image.round().clip(0, 255).astype(np.uint8)


def is_white(noise):
    return noise.covariance.shape[1:] == (1, 1)


def render_text_page(rng, font_size=11):
    image = Image.new("L", (320, 240), 255)
    for top in range(0, image.height, font_size + 2):
        line = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz    "), 100))
        ImageDraw.Draw(image).text((0, top), line, 0, ImageFont.load_default(font_size))
    return np.asarray(image)


def test_white_noise_has_unit_power_in_every_band(rng):
    assert_allclose(
        compute_band_powers(rng.standard_normal((3, 900, 64, 64), np.float32)).mean(axis=1),
        1,
        atol=0.07,
    )


@pytest.mark.parametrize("sigma", [5, 25])
@pytest.mark.parametrize("clean", [CAMERA, ASTRONAUT], ids=["grey", "colour"])
def test_white_noise_gives_constant_sigma_within_uncertainty(rng, clean, sigma):
    noise = estimate_noise(clean + sigma * rng.standard_normal(clean.shape))
    assert noise.covariance.shape == (1, 1, 1)
    assert noise.terms.gain == 0
    assert abs(noise.terms.sigma / sigma - 1) < 2 * noise.uncertainty < 0.08


def test_clipping_does_not_lower_sigma(rng):
    terms = estimate_noise(to_uint8(CAMERA + 45 * rng.standard_normal(CAMERA.shape))).terms
    assert (terms.sigma, terms.gain) == pytest.approx((45, 0), rel=0.03)


@pytest.mark.parametrize("peak", [0.1, 1, 4, 100])
def test_photon_counts_give_unit_gain_without_clipping_bias(rng, peak):
    terms = estimate_noise(rng.poisson(CAMERA * peak / 255)).terms
    assert terms.gain == pytest.approx(1, rel=0.05)
    assert abs(terms.sigma**2 - terms.offset) < 0.01 * peak


def test_read_noise_and_gain_are_estimated_on_a_pedestal(rng):
    image = 1000 + 4 * rng.poisson(CAMERA / 4) + 6 * rng.standard_normal(CAMERA.shape)
    noise = estimate_noise(image)
    assert noise.terms.gain == pytest.approx(4, rel=0.07)
    assert_allclose(noise.std(1000 + INTENSITIES), np.sqrt(36 + 4 * INTENSITIES), rtol=0.05)


def test_tone_curve_gives_a_tabulated_curve(rng):
    def compute_std(intensity):
        return 4 + 12 * np.sin(np.pi * intensity / 255)

    ramp = np.tile(np.linspace(0, 255, 512), (512, 1))
    noise = estimate_noise(ramp + compute_std(ramp) * rng.standard_normal(ramp.shape))
    assert isinstance(noise.curves[0], TabulatedNoiseCurve)
    assert_allclose(noise.std(INTENSITIES), compute_std(INTENSITIES), rtol=0.08)


def test_std_is_estimated_per_channel(rng):
    clean = ASTRONAUT * [1, 1, 0]
    noise = estimate_noise(clean + [6, 18, 0] * rng.standard_normal(clean.shape))
    assert_allclose(
        [noise.std(100, channel) for channel in range(3)], [6, 18, 0], rtol=0.12, atol=0.01
    )


def test_gray_noise_on_color_image_has_only_luma_variance(rng):
    noise = estimate_noise(ASTRONAUT + 10 * rng.standard_normal((512, 512, 1)))
    assert_allclose(noise.variances, [3, 0, 0], atol=0.05)


def test_gray_image_stored_as_rgb_gives_the_gray_estimate(rng):
    gray = CAMERA + 10 * rng.standard_normal(CAMERA.shape)
    assert estimate_noise(np.dstack([gray] * 3)).terms == estimate_noise(gray).terms


@pytest.mark.parametrize("blur_sigma", [0.6, 1.5, (0, 1)])
def test_autocovariance_of_pure_noise_is_estimated(rng, blur_sigma):
    image = make_correlated_noise(rng, (384, 384), blur_sigma)
    noise = estimate_noise(image)
    center = noise.covariance.shape[1] // 2
    for lag in ((0, 1), (1, 0), (0, 2)):
        expected = np.mean(image * np.roll(image, lag, axis=(0, 1)))
        assert noise.covariance[0][tuple(center + np.array(lag))] == pytest.approx(
            expected, abs=0.15
        )
    assert noise.std(0) == pytest.approx(1, rel=0.15)


def test_correlated_noise_is_estimated_on_a_photograph(rng):
    noise = estimate_noise(ASTRONAUT + 10 * make_correlated_noise(rng, ASTRONAUT.shape, 0.8))
    assert not is_white(noise)
    assert noise.std(120) == pytest.approx(10, rel=0.25)


def test_correlated_photon_noise_gives_linear_variance(rng):
    ramp = np.tile(np.linspace(10, 255, 512), (512, 1))
    noise = estimate_noise(ramp + np.sqrt(ramp) * make_correlated_noise(rng, ramp.shape, 0.8))
    assert not is_white(noise)
    assert_allclose(noise.std(INTENSITIES), np.sqrt(INTENSITIES), rtol=0.15)


def _add_text_label(image, rng):
    image[:240, :320] = render_text_page(rng)


def _add_border(image, rng):
    image[:200] = image[:, :200] = 150


def _add_overscan(image, rng):
    image[:, :20] = -50 + 2 * rng.standard_normal((len(image), 20))


def _add_missing_pixels(image, rng):
    image[rng.random(image.shape) < 0.05] = np.nan


def _add_fill_values(image, rng):
    image[100:300, 100:300] = -1e30


def _add_hot_pixels(image, rng):
    image[rng.random(image.shape) < 0.004] = 5000


def _add_mosaic_offsets(image, rng):
    image += np.tile([[0, 60], [60, 25]], (256, 256))


@pytest.mark.parametrize(
    "add_artifact",
    [
        _add_text_label,
        _add_border,
        _add_overscan,
        _add_missing_pixels,
        _add_fill_values,
        _add_hot_pixels,
        _add_mosaic_offsets,
    ],
)
def test_artifacts_do_not_bias_the_estimate(rng, add_artifact):
    image = CAMERA + 12 * rng.standard_normal(CAMERA.shape)
    add_artifact(image, rng)
    noise = estimate_noise(image)
    assert is_white(noise)
    assert noise.std(150) == pytest.approx(12, rel=0.06)


def test_masked_pixels_are_excluded(rng):
    image = CAMERA + 12 * rng.standard_normal(CAMERA.shape)
    image[:400] = CAMERA[:400] + rng.standard_normal((400, 512))
    masked = np.ma.array(image, mask=np.indices(image.shape)[0] < 400)
    assert estimate_noise(masked).std(150) == pytest.approx(12, rel=0.06)


def test_single_pixel_stars_do_not_bias_faint_sky_estimate(rng):
    rate = np.where(rng.random((256, 256)) < 0.001, 500, 0.3)
    assert estimate_noise(rng.poisson(rate)).std(0.3) == pytest.approx(0.3**0.5, rel=0.15)


def test_spatially_varying_noise_gives_a_scale_map(rng):
    noise = estimate_noise(CAMERA + np.linspace(8, 24, 512) * rng.standard_normal((512, 512)))
    assert_allclose(noise.std(100, at=(256, [40, 256, 470])), [9.3, 16, 22.7], rtol=0.12)


def _render_lines(rng):
    image = Image.new("L", (300, 300))
    for endpoints in rng.integers(0, 300, (100, 4)):
        ImageDraw.Draw(image).line(tuple(endpoints), 255)
    return np.asarray(image)


@pytest.mark.parametrize(
    "render_image",
    [
        render_text_page,
        lambda rng: 255 - render_text_page(rng, 16),
        _render_lines,
        lambda rng: np.asarray(Image.fromarray(to_uint8(CAMERA)).convert("1")) * 255,
        lambda rng: 255 * rng.integers(0, 2, (60, 60)).repeat(3, axis=0).repeat(3, axis=1),
    ],
    ids=["text", "light text", "lines", "dither", "code"],
)
def test_artwork_has_no_noise(rng, render_image):
    assert estimate_noise(render_image(rng)).std(128) < 0.1


def test_compressed_text_gives_low_noise_estimate(rng):
    file = io.BytesIO()
    Image.fromarray(render_text_page(rng)).save(file, "jpeg", quality=85)
    assert estimate_noise(np.asarray(Image.open(file))).std(128) < 6


@pytest.mark.parametrize(("margin", "tolerance"), [(0, 0.6), (60, 0.05)])
def test_noise_on_text_page_is_not_overestimated(rng, margin, tolerance):
    clean = np.pad(render_text_page(rng), margin, constant_values=255)
    noise = estimate_noise(clean + 10 * rng.standard_normal(clean.shape))
    assert_allclose(noise.std(INTENSITIES), 10, rtol=tolerance)
    assert noise.std(INTENSITIES).max() < 11


@pytest.mark.parametrize("blur_sigma", [0, 0.8])
@pytest.mark.parametrize(("scale", "pedestal"), [(1e-4, 0), (1e6, 0), (1, 30_000)])
def test_estimate_is_equivariant_to_scale_and_pedestal(rng, blur_sigma, scale, pedestal):
    image = CAMERA + np.sqrt(CAMERA + 20) * make_correlated_noise(rng, CAMERA.shape, blur_sigma)
    original_noise, transformed_noise = (
        estimate_noise(image),
        estimate_noise(image * scale + pedestal),
    )
    assert_allclose(
        transformed_noise.std(INTENSITIES * scale + pedestal),
        scale * original_noise.std(INTENSITIES),
        rtol=1e-3,
    )
    assert_allclose(transformed_noise.covariance, original_noise.covariance, atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 1, 2000), (1, 7, 300), (1, 40, 40), (3000, 6, 6)])
def test_noise_is_estimated_in_narrow_and_small_frames(rng, shape):
    noise = estimate_noise(100 + 10 * rng.standard_normal(shape), frame_axis=0)
    assert noise.std(100) == pytest.approx(10, rel=0.12)


@pytest.mark.parametrize(
    "image", [np.ones((1, 1)), np.eye(3), np.full((64, 64, 3), 7), np.full((64, 64), np.nan)]
)
def test_tiny_or_constant_image_gives_zero_noise(image):
    assert estimate_noise(image).std(1) == 0


@settings(max_examples=60)
@given(
    arrays(
        st.sampled_from([np.uint8, np.int64, np.float16, np.float32, np.float64]),
        st.builds(
            tuple.__add__,
            array_shapes(min_dims=2, max_dims=2, max_side=70),
            st.sampled_from([(), (3,)]),
        ),
    )
)
def test_any_array_gives_a_finite_model(image):
    with ThreadPool(1) as thread_pool:
        noise = estimate_group_noise(to_image(image), thread_pool)
        ratio = compare_specified_noise(
            to_image(image), NoiseModel.from_parameters(sigma=1), INTENSITIES, thread_pool
        )[0]
    assert np.isfinite(noise.covariance).all()
    assert np.isfinite([noise.std(0), noise.uncertainty, ratio or 0]).all()


def test_long_stack_is_subsampled(rng):
    frames, read_indices = 10 * rng.standard_normal((2, 256, 256, 1)), []
    stack = build_labeled_image(
        (1000, 256, 256),
        "IYX",
        frames.dtype,
        lambda index: read_indices.append(index) or frames[index % 2],
    )
    with ThreadPool(1) as serial_pool, ThreadPool(3) as parallel_pool:
        assert (
            estimate_group_noise(stack, serial_pool).terms
            == estimate_group_noise(stack, parallel_pool).terms
        )
    assert len(set(read_indices)) < 50
    assert max(read_indices) > 900


@pytest.mark.parametrize(
    ("make_image", "terms", "bounds"),
    [
        (lambda rng: rng.normal(CAMERA, 20), {"sigma": 20}, (0.9, 1.1)),
        (lambda rng: to_uint8(rng.normal(ASTRONAUT, 60)), {"sigma": 60}, (0.85, 1.15)),
        (lambda rng: rng.poisson(CAMERA / 200), {"gain": 1}, (0.85, 1.15)),
        (
            lambda rng: CAMERA + 10 * make_correlated_noise(rng, CAMERA.shape, 1),
            {"sigma": 10},
            (0.7, 1.3),
        ),
        (lambda rng: rng.normal(CAMERA, 20), {"sigma": 5}, (3.8, 4.2)),
        (lambda rng: rng.normal(CAMERA, 20) / 255, {"sigma": 20}, (0.0037, 0.0042)),
        (lambda rng: to_uint8(CAMERA), {"sigma": 20}, (0, 0.15)),
    ],
    ids=["correct", "clipped", "photons", "correlated", "too low", "wrong units", "clean"],
)
def test_ratio_to_specified_noise_is_within_bounds(rng, make_image, terms, bounds):
    with ThreadPool(1) as thread_pool:
        image = make_image(rng)
        ratio, _ = compare_specified_noise(
            to_image(image),
            NoiseModel.from_parameters(**terms),
            compute_local_intensities(to_image(image).read_frame(0)),
            thread_pool,
        )
    assert bounds[0] <= ratio < bounds[1]


def test_all_nan_channel_does_not_affect_other_channels(rng):
    noise = estimate_noise(rng.normal(ASTRONAUT, 10) * [1, np.nan, 1])
    assert_allclose(
        [noise.std(100, channel) for channel in range(3)], [10, 0, 10], rtol=0.08, atol=0.01
    )


@pytest.mark.parametrize(("star_count", "blur_sigma"), [(10, 0), (300, 0), (300, 0.7), (1500, 1.2)])
def test_hot_pixels_and_crowded_stars_do_not_bias_the_estimate(rng, star_count, blur_sigma):
    flux = np.zeros((256, 256))
    flux[*rng.integers(0, 256, (2, star_count))] = 30_000 * rng.uniform(0.05, 1, star_count)
    clean = 1000 + ndimage.gaussian_filter(flux, blur_sigma)
    noise = estimate_noise(noisy := rng.poisson(clean))
    assert noise.std(1000) == pytest.approx(1000**0.5, rel=0.1)
    assert np.std(denoise(noisy) - clean) < 0.9 * np.std(noisy - clean)


def test_single_minimum_pixel_does_not_imply_photon_counts():
    for seed in range(10):
        sky = np.random.default_rng(seed).normal(1000, 4, (128, 128)).round()
        assert estimate_noise(sky).terms.gain == 0


def test_one_extreme_sample_does_not_overflow_the_curve_fit(rng):
    image = rng.normal(0, 0.01, (64, 64))
    image[5, 7] = np.finfo(np.float64).min
    with ThreadPool(1) as thread_pool:
        noise = estimate_group_noise(to_image(image), thread_pool)
    assert np.isfinite(noise.std(0))
