"""Simulation of noise from a noise model."""

import numpy as np
from numpy.typing import NDArray

from denoise.core.color import OPPONENT_BASIS
from denoise.noise.model import (
    NoiseCurve,
    NoiseModel,
    ParametricNoiseCurve,
    compute_power_spectrum,
    evaluate_curve,
)

# numpy's Poisson sampler fails near 2⁶³; a Gaussian is equivalent long before that.
MAX_POISSON_RATE = 1e15


def add_noise(clean: NDArray, noise: NoiseModel, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return `clean` plus noise, neither rounded nor clipped. NaN and infinity are preserved.

    The `gain` term uses true Poisson draws. If the noise is correlated or differs between channels,
    the last three axes must be height, width and channels.
    """
    clean = np.asarray(clean, dtype=np.float64)
    return clean + draw_noise(np.where(np.isfinite(clean), clean, 0), noise, rng)


def draw_noise(
    intensity: NDArray, noise: NoiseModel, rng: np.random.Generator, variance_fraction: float = 1.0
) -> NDArray[np.float64]:
    """Draw zero-mean noise at `intensity`, with `variance_fraction` of the model's variance."""
    is_white = noise.covariance.shape == (1, 1, 1)
    if len(noise.curves) == 1:
        channel_parts = [
            _draw_shot_noise(
                intensity, noise.curves[0], rng if is_white else None, variance_fraction
            )
        ]
        shot_noise, std = channel_parts[0]
    else:
        channel_parts = [
            _draw_shot_noise(
                intensity[..., channel], curve, rng if is_white else None, variance_fraction
            )
            for channel, curve in enumerate(noise.curves[: intensity.shape[-1]])
        ]
        shot_noise, std = (np.stack(arrays, axis=-1) for arrays in zip(*channel_parts, strict=True))
    if not std.any():
        return shot_noise
    unit_noise = rng.standard_normal(intensity.shape)
    if is_white:
        return shot_noise + std * np.sqrt(variance_fraction * noise.covariance.item()) * unit_noise
    return std * np.sqrt(variance_fraction) * _correlate_noise(unit_noise, noise.covariance)


def _draw_shot_noise(
    intensity: NDArray, curve: NoiseCurve, rng: np.random.Generator | None, variance_fraction: float
) -> tuple[NDArray, NDArray]:
    """Return zero-mean Poisson noise (0 without `rng`), and the remaining Gaussian std."""
    if rng is None or not isinstance(curve, ParametricNoiseCurve) or curve.gain == 0:
        return np.zeros(intensity.shape), evaluate_curve(curve, intensity)
    counts = (
        variance_fraction * np.maximum(intensity - curve.offset, 0, dtype=np.float64) / curve.gain
    )
    if counts.max(initial=0) > MAX_POISSON_RATE:
        return _draw_shot_noise(intensity, curve, None, variance_fraction)
    return curve.gain * (rng.poisson(counts) - counts), curve.compute_gaussian_std(intensity)


def _correlate_noise(unit_noise: NDArray, covariance: NDArray) -> NDArray[np.float64]:
    """Filter white noise (..., height, width, channels) to each plane's autocovariance."""
    height, width, channel_count = unit_noise.shape[-3:]
    row_frequencies, column_frequencies = (
        2 * np.pi * np.fft.fftfreq(height),
        2 * np.pi * np.fft.rfftfreq(width),
    )
    power = np.stack(
        [
            compute_power_spectrum(plane, row_frequencies, column_frequencies)
            for plane in covariance[:channel_count]
        ],
        -1,
    )
    spectrum = np.fft.rfft2(unit_noise, axes=(-3, -2)) * np.sqrt(power)
    planes = np.fft.irfft2(spectrum, (height, width), axes=(-3, -2))
    return planes @ OPPONENT_BASIS if channel_count == len(OPPONENT_BASIS) else planes
