"""Cameras: a noisy Bayer mosaic or a film, developed, sharpened and compressed."""

from collections.abc import Callable
from io import BytesIO

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage, special

from experiments.simulation.choice import draw_choice
from experiments.simulation.scenes import blur_image, draw_log_uniform

_TO_YCC = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], "f4")
COLOR_MATRIX = np.array([[1.7, -0.55, -0.15], [-0.2, 1.5, -0.3], [0.03, -0.5, 1.47]], "f4")


def compress_jpeg(image: NDArray, quality: int, subsampling: str = "420") -> NDArray:
    """Return `image`, with values from 0 to 1, after JPEG encoding and decoding."""
    samples, encoded = np.rint(255 * image.clip(0, 1)).astype(np.uint8), BytesIO()
    Image.fromarray(samples[..., 0] if samples.shape[2:] == (1,) else samples).save(
        encoded, "JPEG", quality=quality, subsampling=":".join(subsampling)
    )
    return np.asarray(Image.open(encoded)).reshape(image.shape) / np.float32(255)


def create_camera(
    rng: Generator, scene: NDArray, noise_rng: Generator, *, demosaic_only: bool = False
) -> tuple[Callable[[bool], NDArray], int]:
    """Return a function that captures `scene`, with or without noise, and its JPEG quality or 0.

    `rng` draws random settings, and `noise_rng` the noise. If `demosaic_only`, there is no noise
    reduction, sharpening or compression, as in a microscope camera or a raw converter at its
    defaults.
    """
    gains = np.array([rng.uniform(1.4, 2.5), 1, rng.uniform(1.3, 2.5)], "f4")
    color_matrix = np.eye(3, dtype="f4") + (COLOR_MATRIX - np.eye(3, dtype="f4")) * float(
        rng.uniform(0.3, 1.3)
    )
    gamma = 1.0 if demosaic_only and rng.random() < 0.3 else rng.uniform(1.8, 2.4)
    shoulder, toe = rng.uniform(0, 0.7) * (gamma > 1), draw_log_uniform(rng, 0.003, 0.04)
    sites = np.add.outer(*(np.arange(side) % 2 for side in scene.shape[:2]))
    sensor_rgb = (scene.clip(0, 1) ** float(gamma) @ np.linalg.inv(color_matrix).T / gains).clip(0)
    mosaic = np.take_along_axis(sensor_rgb, sites[..., None], 2)[..., 0]
    gain = draw_log_uniform(rng, *((3e-4, 3e-2) if demosaic_only else (1e-4, 1.2e-2)))
    stds = (
        np.sqrt(gain * mosaic + (gain * draw_log_uniform(rng, 0.3 if demosaic_only else 1, 6)) ** 2)
        * gains[sites]
    )
    demosaic_sharpness, is_adaptive = (
        rng.uniform(0.2, 1) * (not demosaic_only or rng.random() < 0.6),
        rng.random() < 0.5,
    )
    if not demosaic_sharpness:
        color_matrix, is_adaptive = np.eye(3, dtype="f4"), False
    noise_scale = 0.6 * gain**0.5  # approximate noise after development, at mid-grey
    blur_sigmas = rng.uniform(0.2, 0.95), rng.uniform(0.5, 1.6)  # of luma and of chroma
    luma_thresholds = (
        noise_scale * draw_log_uniform(rng, 0.1, 2) * np.cumprod([1, *rng.uniform(0.1, 0.7, 2)])
    )
    chroma_thresholds = (
        noise_scale * draw_log_uniform(rng, 0.2, 4) * np.cumprod([1, *rng.uniform(0.2, 0.9, 3)])
    )
    retained_fraction, edge_weight = (
        rng.uniform(0, 0.7, 2) * [1, 0.6],
        draw_log_uniform(rng, 0.02, 2),
    )
    sharpening, radius = rng.uniform(0, 2), rng.uniform(0.7, 1.6)
    quality, subsampling = (
        int(draw_choice(rng, [0, 98, 98, 97, 96, 92, 85, 75])),
        draw_choice(rng, ["422", "422", "420"]),
    )

    is_linear_filter = demosaic_only and bool(demosaic_sharpness) and rng.random() < 0.6

    def capture_image(with_noise: bool) -> NDArray:
        raw = mosaic * gains[sites] + with_noise * stds * noise_rng.standard_normal(
            mosaic.shape, np.float32
        )
        demosaiced = (
            demosaic_linearly(raw, sites, 0.3 + demosaic_sharpness)
            if is_linear_filter
            else _demosaic_bayer(raw, sites, demosaic_sharpness, is_adaptive)
        )
        linear = (demosaiced @ color_matrix.T).clip(0, 1)
        exponent = 1 / float(gamma)
        image = ((linear + toe) ** exponent - toe**exponent) / (
            (1 + toe) ** exponent - toe**exponent
        )
        image += float(shoulder) * image * (1 - image) * (2 * image - 1)
        if demosaic_only:
            return image
        planes = image @ _TO_YCC.T
        # Cameras apply less noise reduction near edges and in texture.
        low_pass = _smooth_binomial(_smooth_binomial(planes[..., :1]), 2)
        edge_energy = edge_weight * _smooth_binomial(
            (low_pass - _smooth_binomial(low_pass, 4)) ** 2, 2
        )
        luma = _apply_coring(
            blur_image(planes[..., :1], blur_sigmas[0]),
            luma_thresholds,
            retained_fraction[0],
            edge_energy,
        )
        luma += float(sharpening) * (luma - blur_image(luma, radius))
        chroma = _apply_coring(
            blur_image(planes[..., 1:], blur_sigmas[1]),
            chroma_thresholds,
            retained_fraction[1],
            edge_energy,
        )
        image = np.dstack([luma, chroma]) @ np.linalg.inv(_TO_YCC).T
        return compress_jpeg(image, quality, subsampling) if quality else image.clip(0, 1)

    return capture_image, 0 if demosaic_only else quality


def create_film_scanner(
    rng: Generator, scene: NDArray, noise_rng: Generator
) -> tuple[Callable[[bool], NDArray], int]:
    """Like `create_camera`, for film: grain adds to the density, before an S-shaped tone curve."""
    margin, grain_sigma = draw_log_uniform(rng, 0.005, 0.3), rng.uniform(0.4, 1.5)
    amplitudes = draw_log_uniform(rng, 0.02, 0.35) * np.exp(rng.normal(0, 0.2, 3))
    amplitudes /= 1 + 2 * margin
    shared_fraction, scanner_std = rng.uniform(0, 1) ** 0.5, draw_log_uniform(rng, 0.2, 2) / 255
    sharpening, radius = draw_choice(rng, [0, rng.uniform(0, 2)]), rng.uniform(0.7, 2)
    quality = int(draw_choice(rng, [0, 0, 98, 95, 92, 85]))
    subsampling = draw_choice(rng, ["444", "422", "420"])
    scene = blur_image(scene, rng.uniform(0, 1.5)).clip(0, 1) ** draw_log_uniform(rng, 0.7, 3)
    density = special.logit((scene + margin) / (1 + 2 * margin))

    def capture_image(with_noise: bool) -> NDArray:
        layers = blur_image(noise_rng.standard_normal((*scene.shape[:2], 4), "f4"), grain_sigma)
        grain = shared_fraction * layers[..., 3:] + (1 - shared_fraction) * layers[..., :3]
        image = special.expit(density + with_noise * amplitudes * grain / grain.std())
        image = image * (1 + 2 * margin) - margin
        image += with_noise * scanner_std * noise_rng.standard_normal(image.shape, "f4")
        luma = image.mean(axis=2, keepdims=True)
        image += sharpening * (luma - blur_image(luma, radius))
        return compress_jpeg(image, quality, subsampling) if quality else image.clip(0, 1)

    return capture_image, quality


def _smooth_binomial(image: NDArray, dilation: int = 1) -> NDArray:
    """Filter by [1, 2, 1] / 4 along both axes, with the taps `dilation` pixels apart."""
    padded = np.pad(image, [(dilation, dilation)] * 2 + [(0, 0)] * (image.ndim - 2), "reflect")
    rows = padded[: -2 * dilation] + padded[2 * dilation :] + 2 * padded[dilation:-dilation]
    return (
        rows[:, : -2 * dilation] + rows[:, 2 * dilation :] + 2 * rows[:, dilation:-dilation]
    ) / 16


def _demosaic_bayer(raw: NDArray, sites: NDArray, sharpness: float, is_adaptive: bool) -> NDArray:
    """Interpolate green after Hamilton and Adams, and red and blue as differences from green."""
    taps = np.array([-sharpness / 4, 0.5, sharpness / 2, 0.5, -sharpness / 4])
    vertical, horizontal = (ndimage.correlate1d(raw, taps, axis, mode="mirror") for axis in (0, 1))
    vertical_weight = 0.5
    if is_adaptive:
        slopes = [
            _smooth_binomial(abs(np.gradient(raw, axis=axis))) ** 4 + 1e-20 for axis in (0, 1)
        ]
        vertical_weight = slopes[1] / (slopes[0] + slopes[1])
    green = np.where(sites == 1, raw, horizontal + vertical_weight * (vertical - horizontal))
    guide = green * bool(sharpness)  # with zero `sharpness`, this is bilinear interpolation
    red, blue = (guide + 4 * _smooth_binomial((raw - guide) * (sites == site)) for site in (0, 2))
    return np.dstack([red, green, blue])


def demosaic_linearly(raw: NDArray, sites: NDArray, sharpness: float) -> NDArray:
    """Interpolate bilinearly, and add the known colour's curvature (Malvar, He and Cutler 2004)."""
    curvature = raw - sum(
        ndimage.correlate1d(raw, [0.25, 0, 0, 0, 0.25], axis, mode="mirror") for axis in (0, 1)
    )
    cross = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
    green = ndimage.correlate(raw * (sites == 1), cross, mode="mirror")
    red, blue = (4 * _smooth_binomial(raw * (sites == site)) for site in (0, 2))
    gains = np.array([[0, 0.5, 0.75], [0.625, 0, 0.625], [0.75, 0.5, 0]], "f4")  # by site, colour
    return np.dstack([red, green, blue]) + sharpness * gains[sites] * curvature[..., None]


def _apply_coring(
    planes: NDArray, thresholds: NDArray, retained_fraction: float, edge_energy: NDArray
) -> NDArray:
    """Simulate in-camera noise reduction, which shrinks weak detail at each pyramid level."""
    result = np.zeros_like(planes)
    for level, threshold in enumerate(thresholds.tolist()):
        low_pass = _smooth_binomial(planes, 2**level)
        detail = planes - low_pass
        energy = _smooth_binomial(detail**2) + edge_energy
        result += detail * (
            float(retained_fraction)
            + (1 - float(retained_fraction)) * energy / (energy + (threshold / 2) ** 2)
        )
        planes = low_pass
    return result + planes
