"""Random sensors, cameras and codecs, which turn a clean scene into a noisy image."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft, ndimage

from experiments.simulation import noise_components
from experiments.simulation.camera import compress_jpeg, create_camera, create_film_scanner
from experiments.simulation.choice import draw_choice
from experiments.simulation.scenes import blur_image, draw_log_uniform, generate_point_sources

CORRELATED_PROBABILITY = 0.22  # that a sensor's noise is spatially correlated
DIM_SCENE_PROBABILITY = 0.3  # that a camera sees so little contrast that noise dominates
HIGH_SNR_PROBABILITY, VIDEO_PROBABILITY, FILM_PROBABILITY = 0.16, 0.14, 0.15
OVERSAMPLED_PROBABILITY = 0.15  # that a camera's frame is a crop of a much larger one
RECOMPRESSION_PROBABILITY = 0.3  # that an editor saved a camera's JPEG again
SCALE_MAP_GENERATORS = (
    *[noise_components.draw_vignetting_map] * 2,
    noise_components.draw_seam_map,
    noise_components.draw_collage_map,
)


class NoisyImage(NamedTuple):
    noisy: NDArray
    noise: NDArray  # a realisation of its noise, before any correctable clipping
    is_white: bool = True
    jpeg_quality: int = 0  # of the last step; 0 if that was not JPEG
    is_video: bool = False  # the last step was a video codec


def simulate_exposure(
    scene: NDArray,
    channel_count: int,
    parameter_rng: Generator,
    rng: Generator,
    *,
    is_structured: bool,
    is_smooth: bool,
) -> NoisyImage:
    """Return a noisy image of `scene`.

    A scene that `is_structured` more often has faint, white noise, and one that `is_smooth` more
    often has demosaiced noise. `parameter_rng` draws the settings, and `rng` the noise itself.
    """
    selector, is_white, is_video = parameter_rng.random(), False, False
    if selector < (0.58 if channel_count == 3 else 0.19 + 0.14 * is_smooth) / (
        1 + 2 * is_structured
    ):
        blurred_scene = blur_image(scene, parameter_rng.uniform(0.4, 1.5))
        if parameter_rng.random() < OVERSAMPLED_PROBABILITY:
            factor = parameter_rng.uniform(1.5, 5)
            blurred_scene = noise_components.enlarge_corner(blurred_scene, factor)
        if parameter_rng.random() < DIM_SCENE_PROBABILITY:
            contrast, level = (
                parameter_rng.uniform(0.05, 0.8),
                draw_log_uniform(parameter_rng, 0.05, 0.6),
            )
            blurred_scene = level + contrast * level * (2 * blurred_scene.clip(0, 1) - 1)
        demosaic_only = parameter_rng.random() < (0.42 if channel_count == 3 else 0.75)
        capture_image, quality = (
            create_film_scanner(parameter_rng, blurred_scene, rng)
            if parameter_rng.random() < FILM_PROBABILITY
            else create_camera(parameter_rng, blurred_scene, rng, demosaic_only=demosaic_only)
        )
        channel_matrix = (
            np.eye(3)
            if channel_count == 3
            else parameter_rng.choice([np.c_[[0.3, 0.6, 0.1]], np.c_[[0, 1, 0]], np.c_[[1, 0, 0]]])
        )
        first, second = (capture_image(True) @ channel_matrix.astype(np.float32) for _ in range(2))
        if quality and parameter_rng.random() < RECOMPRESSION_PROBABILITY:
            quality = int(parameter_rng.integers(65, 92))
            first, second = (
                compress_jpeg(np.rot90(image, 2), quality) for image in (first, second)
            )
        noisy, noise = (
            _quantize_8_bit(first),
            (_quantize_8_bit(first) - _quantize_8_bit(second)) / 2**0.5,
        )
    else:
        scene = scene if channel_count == 3 else scene[..., 1:2]
        if selector > 0.91:
            noisy = _quantize_8_bit(scene) if parameter_rng.random() < 0.8 else scene.copy()
            quality = int(parameter_rng.integers(60, 98)) * (parameter_rng.random() < 0.2)
            noisy = compress_jpeg(noisy, quality) if quality else noisy
            return NoisyImage(noisy, np.zeros_like(scene), False, quality)
        noisy, noise, is_white, quality, is_video = _simulate_sensor(
            scene, parameter_rng, rng, is_structured
        )
    _add_artifacts(noisy, noise, parameter_rng)
    return NoisyImage(
        noisy.astype(np.float32), noise.astype(np.float32), is_white, quality, is_video
    )


def simulate_point_sources(rng: Generator, size: NDArray) -> NoisyImage:
    mean = generate_point_sources(rng, size.max())[: size[0], : size[1], :1] * draw_log_uniform(
        rng, 2, 2e4
    )
    noisy = rng.poisson(mean) + draw_choice(rng, [0, 0, 1]) * rng.normal(
        0, draw_log_uniform(rng, 0.2, 5), mean.shape
    )
    return NoisyImage(noisy.astype(np.float32), (noisy - mean).astype(np.float32))


def _simulate_sensor(
    scene: NDArray, parameter_rng: Generator, rng: Generator, is_structured: bool
) -> NoisyImage:
    is_high_snr = parameter_rng.random() < HIGH_SNR_PROBABILITY * (1 + 2 * is_structured)
    (draw_noise, is_white), taps = (
        _create_noise_sampler(scene, parameter_rng, rng, is_high_snr),
        noise_components.draw_spatial_filter(parameter_rng),
    )
    is_correlated, zoom = (
        parameter_rng.random() < CORRELATED_PROBABILITY / (1 + (is_structured or is_high_snr)),
        draw_log_uniform(parameter_rng, 1.2, 4) * (parameter_rng.random() < 0.06),
    )
    scale_map = np.ones((1, 1), np.float32)
    if parameter_rng.random() < 0.16:
        draw_map = draw_choice(parameter_rng, SCALE_MAP_GENERATORS)
        scale_map = draw_map(parameter_rng, scene.shape)
        scale_map /= scale_map.mean()

    # The amplitude of white noise that is added after the spatial filter.
    white_amplitude = draw_log_uniform(parameter_rng, 0.08, 0.5) * (parameter_rng.random() < 0.55)

    chroma_taps = draw_choice(
        parameter_rng, [taps, noise_components.draw_spatial_filter(parameter_rng)]
    )

    # A reconstruction or sharpening filter acts on the scene too.
    if is_correlated and taps.sum() > 0.3 and parameter_rng.random() < 0.5:
        scene = ndimage.convolve(scene, (taps / taps.sum())[..., None].astype(np.float32))

    def draw_noisy_image() -> NDArray:
        noise = draw_noise()
        if is_correlated:
            luma = noise.mean(axis=2, keepdims=True)
            noise = noise_components.convolve_periodic(noise - luma, chroma_taps)
            noise += noise_components.convolve_periodic(luma, taps) + white_amplitude * draw_noise()
        return scene + scale_map[..., None] * noise

    noisy, is_white = draw_noisy_image(), is_white and not (is_correlated or zoom)
    noise, output_selector = noisy - scene, parameter_rng.random()
    if zoom:
        noisy, noise = (
            noise_components.enlarge_corner(noisy, zoom),
            noise_components.enlarge_corner(noise, zoom),
        )
    elif output_selector < 0.17 and not is_high_snr:
        quality, shift = int(parameter_rng.integers(50, 98)), parameter_rng.integers(0, 8, 2)
        noisy, second_noisy = (
            np.roll(compress_jpeg(np.roll(image, shift, (0, 1)), quality), -shift, (0, 1))
            for image in (noisy, draw_noisy_image())
        )
        return NoisyImage(noisy, (noisy - second_noisy) / 2**0.5, False, quality)
    elif output_selector > 1 - VIDEO_PROBABILITY and not is_high_snr and scene.shape[2] == 1:
        contrast = draw_choice(parameter_rng, [1, 1, draw_log_uniform(parameter_rng, 0.1, 0.6)])
        clean = 0.5 + contrast * (scene - 0.5)  # a chroma plane has little contrast
        noisy = _quantize_8_bit(clean + _quantize_residual(noise, parameter_rng))
        return NoisyImage(noisy, noisy - clean, False, is_video=True)
    if output_selector < (0.3 if is_high_snr else 0.6):
        rounded = np.rint(255 * noisy) / 255
        return NoisyImage(rounded.clip(0, max(scene.max(), 1)), noise + rounded - noisy, is_white)
    return NoisyImage(noisy, noise, is_white)


def _create_noise_sampler(
    scene: NDArray, parameter_rng: Generator, rng: Generator, is_high_snr: bool
) -> tuple[Callable[[], NDArray], bool]:
    """Return a function that draws noise for `scene`, and whether that noise is white."""
    selector, sigma, intensity = (
        parameter_rng.random(),
        draw_log_uniform(parameter_rng, 1, 70) / 255,
        scene.clip(0),
    )
    if parameter_rng.random() < 0.4:
        sigma = draw_log_uniform(parameter_rng, 2, 16) / 255
    elif parameter_rng.random() < 0.1:  # the scene is barely visible, as in cryo-microscopy
        sigma, selector = draw_log_uniform(parameter_rng, 0.15, 1), 0.52 * selector
    if is_high_snr:
        sigma, selector = draw_log_uniform(parameter_rng, 0.1, 4) / 255, 0.89 * selector
    shape = (*scene.shape[:2], 1) if parameter_rng.random() < 0.06 else scene.shape
    gains = np.exp(parameter_rng.normal(0, 0.3, scene.shape[2]) * (parameter_rng.random() < 0.25))

    def draw_gaussian(std: NDArray | float) -> NDArray:
        return (std * gains).astype(np.float32) * rng.standard_normal(shape, np.float32)

    if selector < 0.52:
        return lambda: draw_gaussian(sigma), True
    if selector < 0.63:
        stds = np.interp(scene, *noise_components.draw_tone_curve_stds(parameter_rng, 1.3 * sigma))
        return lambda: draw_gaussian(stds), True
    if selector < 0.89:
        peak, read_std = (
            draw_log_uniform(parameter_rng, *((300, 3e5) if is_high_snr else (0.3, 3000))),
            parameter_rng.choice([0, 0, 0.3, 1, 3]),
        )
        is_amplified = parameter_rng.random() < 0.25
        pulse_shape = draw_choice(parameter_rng, [1, 2, 4])  # of one photon's gain

        def draw_photon_noise() -> NDArray:
            counts = rng.poisson(intensity * peak)
            counts = rng.gamma(pulse_shape * counts, 1 / pulse_shape) if is_amplified else counts
            return (counts / peak - scene + draw_gaussian(read_std / peak)).astype(np.float32)

        return draw_photon_noise, True
    look_count, is_amplitude = (
        int(draw_log_uniform(parameter_rng, 1, 60)),
        parameter_rng.random() < 0.3,
    )
    grain_sigma = parameter_rng.uniform(0.5, 1.3) * (
        look_count < 7 and parameter_rng.random() < 0.6
    )

    def draw_speckle() -> NDArray:
        factors = noise_components.draw_speckle_factors(
            rng, scene.shape, look_count, grain_sigma
        ) ** (0.5 if is_amplitude else 1)
        return intensity * (factors / factors.mean() - 1)

    return draw_speckle, not grain_sigma


def _quantize_residual(residual: NDArray, rng: Generator) -> NDArray:
    """Return `residual` after a video codec's block transform, dead zone and deblocking."""
    side, (height, width, _) = draw_choice(rng, [4, 4, 8]), residual.shape
    padded = np.pad(residual[..., 0], ((0, -height % 16), (0, -width % 16)), "symmetric")
    blocks = padded.reshape(len(padded) // side, side, -1, side)
    step = draw_log_uniform(rng, 1, 3.6) * residual.std() + 1e-9
    steps = step * np.exp(rng.normal(0, rng.uniform(0, 0.3), np.array(padded.shape) // 16))
    steps = np.kron(steps, np.ones((16 // side,) * 2))[:, None, :, None]
    coefficients = fft.dctn(blocks, axes=(1, 3), norm="ortho") / steps
    levels = np.sign(coefficients) * np.floor(abs(coefficients) + rng.uniform(0.17, 0.4))
    decoded = fft.idctn(levels * steps, axes=(1, 3), norm="ortho").reshape(padded.shape)
    decoded = np.roll(decoded, rng.integers(0, 8, 2), (0, 1))[:height, :width, None]
    return blur_image(decoded, draw_choice(rng, [0, 0, rng.uniform(0.3, 0.6)]))


def _quantize_8_bit(image: NDArray) -> NDArray:
    return np.rint(255 * image.clip(0, 1)) / 255


def _add_artifacts(noisy: NDArray, noise: NDArray, rng: Generator) -> None:
    """Add, in place, artefacts that the estimate must ignore: hot pixels, borders and others."""
    selector, (height, width, channel_count) = rng.random(), noisy.shape
    if selector < 0.05:
        hot_mask = rng.random((height, width)) < draw_log_uniform(rng, 3e-4, 0.04)
        noisy[hot_mask] += draw_log_uniform(rng, 0.2, 20) * rng.uniform(
            draw_choice(rng, [-1, 0]), 1, (hot_mask.sum(), 1)
        )
    elif selector < 0.11:
        border = np.s_[: rng.integers(4, height // 2), : rng.integers(width // 3, 2 * width)]
        noise[border] *= draw_choice(rng, [0, 0, 0.15])
        noisy[border] = draw_choice(rng, [0, 1, rng.random()]) + noise[border]
    elif selector < 0.14:
        shape = (height, 1, 1) if rng.random() < 0.5 else (1, width, 1)
        noisy += rng.uniform(0.05, 0.3) * noise.std() * rng.standard_normal(shape, np.float32)
    elif selector < 0.17 and channel_count > 1:  # an empty channel, as with two stains
        channel = rng.integers(channel_count)
        noisy[..., channel], noise[..., channel] = noisy.min(), 0
    elif selector < 0.2:  # an overexposed channel
        plane = noisy[..., rng.integers(channel_count)]
        np.minimum(plane, np.quantile(plane, rng.uniform(0.4, 0.95)), out=plane)
