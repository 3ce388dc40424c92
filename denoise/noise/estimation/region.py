"""Measurement of the noise in a region that the user knows to be flat."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.color import OPPONENT_BASIS
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.core.tiling import Window
from denoise.noise import banding
from denoise.noise.estimation.spectrum import LAGS, TAPER
from denoise.noise.invalid_pixels import mask_invalid_pixels
from denoise.noise.model import NoiseModel, ParametricNoiseCurve, compute_correlation_area

MIN_REGION_SIDE, MAX_REGION_SIDE = 8, 1024  # of a larger region, the centre is measured
MAX_FRAME_COUNT = 8
SHADING_DEGREE = 2  # of the polynomial that is subtracted, since no real area is quite flat
WHITE_Z_SCORE = 4  # standard errors within which the correlation of adjacent pixels counts as zero


def measure_region_noise(group: Image, window: Window, blind_noise: NoiseModel) -> NoiseModel:
    """Return the noise of `group`, with the level and the spectrum that it has in `window`.

    One area says nothing about other intensities or positions, so `blind_noise` supplies the shape
    of the curves and any scale map.
    """
    rows, columns = (
        range(length)[bounds] for length, bounds in zip(group.plane_shape, window, strict=False)
    )
    if min(len(rows), len(columns)) < MIN_REGION_SIDE:
        raise DenoiseError(
            f"`noise_region` has {len(columns)}×{len(rows)} samples inside the image; "
            f"it needs at least {MIN_REGION_SIDE} on each side"
        )
    rows, columns = (
        indices[max(len(indices) - MAX_REGION_SIDE, 0) // 2 :][:MAX_REGION_SIDE]
        for indices in (rows, columns)
    )
    frame_indices = np.unique(np.linspace(0, group.plane_count - 1, MAX_FRAME_COUNT).astype(int))
    values = np.array(
        [
            banding.remove_banding(
                mask_invalid_pixels(group.read_frame(index)), blind_noise.banding_stds
            ).get_values(np.s_[rows.start : rows.stop, columns.start : columns.stop])
            for index in frame_indices.tolist()
        ],
        np.float64,
    ).transpose(3, 0, 1, 2)  # (channels, frames, rows, columns)
    is_valid = np.isfinite(values).all(axis=0)
    if is_valid.mean() < 0.5:
        raise DenoiseError("`noise_region` is mostly masked or saturated; choose another area")
    residuals = _subtract_shading(values, is_valid)
    if not (stds := np.sqrt(np.sum(residuals**2, axis=(1, 2, 3)) / is_valid.sum())).any():
        raise DenoiseError("`noise_region` is constant, so it shows no noise; choose another area")
    covariance = _compute_covariance(
        residuals / np.where(stds, stds, 1)[:, None, None, None], is_valid
    )
    position = (frame_indices[:, None, None], np.array(rows)[::4, None], np.array(columns)[::4])
    curves = []
    for channel, (std, samples) in enumerate(zip(stds.tolist(), values, strict=True)):
        blind_stds = blind_noise.std(samples[is_valid].mean(), channel, at=position)
        blind_std = float(np.sqrt(np.mean(blind_stds**2)))
        curve = blind_noise.get_curve(channel) if blind_std else ParametricNoiseCurve(1.0)
        curves.append(curve.scale(std / (blind_std or 1)))  # type: ignore[attr-defined]
    sample_count = is_valid.sum() / compute_correlation_area(covariance[0] + 1e-30)
    return replace(
        blind_noise,
        curves=tuple(curves),
        covariance=covariance,
        uncertainty=float(2 * sample_count) ** -0.5,
        has_repeated_pixels=False,
    )


def _subtract_shading(values: NDArray, is_valid: NDArray[np.bool_]) -> NDArray:
    """Return `values` minus a polynomial surface for each channel and frame; 0 where invalid."""
    rows, columns = np.meshgrid(
        *(np.linspace(-1, 1, side) for side in values.shape[2:]), indexing="ij"
    )
    degrees = range(SHADING_DEGREE + 1)
    basis = np.stack(
        [
            rows**power * columns**other
            for power in degrees
            for other in degrees[: len(degrees) - power]
        ],
        -1,
    )
    residuals = np.zeros_like(values)
    for frame_index, mask in enumerate(is_valid):
        samples = values[:, frame_index, mask].T
        samples = samples - samples[:1]
        fitted = basis[mask] @ np.linalg.lstsq(basis[mask], samples)[0]
        residuals[:, frame_index, mask] = (samples - fitted).T
    return residuals


def _compute_covariance(residuals: NDArray, is_valid: NDArray[np.bool_]) -> NDArray:
    """Return the autocovariance of each plane, with lag 0 alone if the noise is white."""
    if len(residuals) == len(OPPONENT_BASIS):
        residuals = np.einsum("pc,c...->p...", OPPONENT_BASIS, residuals)
    padded_size = [side + len(LAGS) for side in residuals.shape[2:]]
    powers = np.array([(abs(np.fft.rfft2(plane, padded_size)) ** 2).sum(0) for plane in residuals])
    covariance = np.fft.irfft2(powers, padded_size)[:, LAGS][:, :, LAGS] / is_valid.sum()
    center = len(LAGS) // 2
    variances = covariance[:, center, center, None]
    adjacent = covariance[:, [center, center + 1], [center + 1, center]]
    if (abs(adjacent) <= WHITE_Z_SCORE * variances / is_valid.sum() ** 0.5).all():
        return variances[..., None]
    return covariance * np.outer(TAPER, TAPER)
