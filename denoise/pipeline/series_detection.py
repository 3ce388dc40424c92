"""Recognition of a series: repeated scans of one volume, as in diffusion or functional MRI.

A file's metadata decides if it can. Otherwise the noise does: a receiver's thermal noise is
independent of the signal, whereas the shot noise of a light detector grows with it.
"""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import BANDS, DEPTH
from denoise.core.errors import UsageError
from denoise.core.image import Image
from denoise.core.options import SeriesMode
from denoise.core.replication import find_replication, remove_replication
from denoise.methods.projection import LARGE_WINDOW, estimate_variance_map
from denoise.noise import rician
from denoise.noise.marchenko_pastur import compute_noise_edge, fit_eigenvalues
from denoise.noise.model import NoiseModel, ParametricNoiseCurve

MIN_REPEAT_COUNT = 4  # fewer leave no components that hold only noise
# Additive noise also fits a short movie of one contrast, which gains little from a projection.
MIN_ADDITIVE_REPEAT_COUNT = 24
MIN_VOXEL_MICROMETERS = 20  # finer sampling is a microscope's
SAMPLE_REPEAT_COUNT, SAMPLE_VOXEL_COUNT = 64, 1 << 13
SAMPLE_POSITIONS = (0.5, 0.25, 0.75, 0, 1)  # along the depth, in the order in which they are tried
SIGMA_VOXEL_COUNT = 256
MIN_VOXEL_COUNT = 27  # one window
INTENSITY_BIN_COUNT, MIN_BIN_VOXEL_COUNT = 8, 8
VARIANCE_TOLERANCE = 0.05  # relative; real noise varies with position too
MAX_BACKGROUND_VARIANCE = (1 + rician.RAYLEIGH_VARIANCE) / 2  # relative; shows a noise floor
MAX_STATIONARY_VARIATION = 0.1  # the signal's standard deviation along the repeats, over its mean
MIN_STATIC_FRACTION = 2 / 3  # of the spatial structure, which all repeats share if nothing moves
# A magnitude's mean is at least 1.91 standard deviations. This allows for the sampling error.
MIN_MAGNITUDE_RATIO, MAX_FRACTION_BELOW_FLOOR = 1.2, 0.1


class Series(NamedTuple):
    frame_indices: NDArray  # (depth, repeats)
    is_magnitude: bool  # the noise is Rician
    is_stationary: bool  # the volumes have one contrast
    noise: NoiseModel | None = None  # as stated, or else as measured; None if too little varies


class _Sample(NamedTuple):
    values: NDArray  # (depth, height, width, repeats)
    is_valid: NDArray  # (depth, height, width)


class _SampleFit(NamedTuple):
    """A low-rank fit to the voxels of the middle slices."""

    signal: NDArray  # (voxels, repeats)
    variances: NDArray  # (voxels,), of the residual
    residual_dimension: int


def detect_series(group: Image, noise: NoiseModel | None, mode: SeriesMode) -> Series | None:
    """Return the series that `group` holds, or None if it is to be denoised as frames.

    `noise` is the stated model, if there is one.
    """
    frame_indices = arrange_frames(group)
    has_repeats = group.plane_shape[2] == 1 and frame_indices.shape[1] >= MIN_REPEAT_COUNT
    if mode == "always" and not has_repeats:
        raise UsageError(
            f"`frames='repeats'` needs grey slices or volumes with at least {MIN_REPEAT_COUNT} "
            "repeats; `axes` names the axes"
        )
    if not has_repeats or not (
        mode == "always" or (mode == "auto" and _is_candidate(group, noise))
    ):
        return None
    is_declared = mode == "always" or bool(group.is_scan)
    if replication := None if noise else find_replication(group):
        group = remove_replication(group, replication)
    if (sample := _read_sample(group, frame_indices)) is None:
        return Series(frame_indices, False, False) if is_declared else None
    voxels = sample.values[sample.is_valid]
    # Differences overestimate the noise where the contrast varies, so the fit is repeated.
    differences = np.diff(voxels)
    first_fit = _fit_low_rank(voxels, np.vecdot(differences, differences) / differences.shape[1])
    fit = _fit_low_rank(voxels, first_fit.variances)
    means = fit.signal.mean(axis=1)
    fraction_below_floor = float(np.mean(means < MIN_MAGNITUDE_RATIO * np.sqrt(fit.variances)))
    is_magnitude = (
        not group.is_complex
        and bool(voxels.min() >= 0)
        and fraction_below_floor < MAX_FRACTION_BELOW_FLOOR
    )
    noise_type = _classify_noise(fit)
    is_magnitude &= noise_type != "shot" and (bool(group.is_scan) or noise_type != "unknown")
    # The noise that the fit keeps is not signal.
    kept_noise = fit.variances.mean() * (1 - (fit.residual_dimension + 1) / fit.signal.shape[1])
    temporal_variance = max(fit.signal.var(axis=1).mean() - kept_noise, 0)
    is_stationary = bool(temporal_variance < MAX_STATIONARY_VARIATION**2 * np.mean(fit.signal**2))
    is_long = frame_indices.shape[1] >= MIN_ADDITIVE_REPEAT_COUNT
    has_thermal_noise = (noise_type == "additive" and (is_long or not is_stationary)) or (
        noise_type == "magnitude" and is_magnitude
    )
    if not (is_declared or (has_thermal_noise and _is_static(fit.signal))):
        return None
    if noise is None:
        noise = _measure_noise(sample, fit, is_magnitude)
        noise = replace(noise, has_repeated_pixels=replication is not None)
    return Series(frame_indices, is_magnitude, is_stationary, noise)


def arrange_frames(group: Image) -> NDArray:
    """Return the frame indices of `group` as (depth, repeats)."""
    letters = [letter for letter, _ in group.plane_axes]
    indices = np.arange(group.plane_count).reshape([length for _, length in group.plane_axes])
    indices = np.moveaxis(indices, letters.index(DEPTH), 0) if DEPTH in letters else indices[None]
    return indices.reshape(len(indices), -1)


def _is_candidate(group: Image, noise: NoiseModel | None) -> bool:
    """Return whether the stated `noise` and the metadata allow a series."""
    letters = [letter for letter, _ in group.plane_axes]
    is_stated = noise is not None and noise.uncertainty is None
    if noise and is_stated and not (noise.terms and not (noise.terms.gain or noise.terms.speckle)):
        return False
    if any(axis in "XY" and size < MIN_VOXEL_MICROMETERS for axis, size in group.spacing):
        return False
    return BANDS not in letters and (DEPTH in letters if group.is_scan is None else group.is_scan)


def _read_sample(group: Image, frame_indices: NDArray) -> _Sample | None:
    """Return a few adjacent slices in which enough voxels vary, or None if none are found."""
    depth, repeat_count = frame_indices.shape
    pixel_count = math.prod(group.plane_shape)
    slice_count = min(max(SAMPLE_VOXEL_COUNT // pixel_count, 1), depth)
    frame_indices = frame_indices[:, :: -(-repeat_count // SAMPLE_REPEAT_COUNT)]
    step = slice(None, None, math.isqrt(pixel_count // (2 * SAMPLE_VOXEL_COUNT)) + 1)
    for start in dict.fromkeys(round((depth - slice_count) * share) for share in SAMPLE_POSITIONS):
        slices = [
            np.dstack([group.read_frame(index).get_values((step, step)) for index in indices])
            for indices in frame_indices[start : start + slice_count].tolist()
        ]
        values = np.array(slices, np.float64)
        maxima = values.max(axis=3)
        is_valid = maxima > values.min(axis=3)  # also drops voxels with a NaN
        is_valid &= maxima < maxima.max(where=is_valid, initial=-np.inf)  # and saturated ones
        if is_valid.sum() >= MIN_VOXEL_COUNT:
            return _Sample(values, is_valid)
    return None


def _measure_noise(sample: _Sample, fit: _SampleFit, is_magnitude: bool) -> NoiseModel:
    """Return the median of the σ that the projection finds in the bright voxels of `sample`."""
    means = fit.signal.mean(axis=1)
    is_bright = means >= min(means.mean(), means.max())
    is_used = sample.is_valid.copy()
    if is_bright.sum() >= MIN_VOXEL_COUNT:
        is_used[sample.is_valid] = is_bright
    variances = estimate_variance_map(np.nan_to_num(sample.values), is_used)[is_used]
    low, variance, high = np.quantile(variances, (0.25, 0.5, 0.75))
    sigma = math.sqrt(variance)
    if is_magnitude and sigma:
        signal = fit.signal[is_used[sample.is_valid]]
        signal = signal[:: 1 + len(signal) // SIGMA_VOXEL_COUNT]
        for _ in range(rician.SIGMA_ITERATION_COUNT):
            sigma = math.sqrt(variance / rician.compute_variance_factor(signal / sigma).mean())
    # The spread of σ between windows, over the root of their number.
    error = (
        (high - low) / (2 * (variance or 1)) / math.sqrt(max(is_used.sum() / LARGE_WINDOW**3, 1))
    )
    return NoiseModel((ParametricNoiseCurve(sigma),), uncertainty=float(error))


def _fit_low_rank(samples: NDArray, variances: NDArray) -> _SampleFit:
    """Fit `samples` (voxels, repeats), weighting each voxel by its approximate noise `variances`.

    Without the weights, the noise of a few bright voxels would form components of its own.
    """
    voxel_count, repeat_count = samples.shape
    scaled = samples / np.sqrt(variances + (1e-6 * abs(samples).max()) ** 2)[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(scaled.T @ scaled)
    (variance,), _ = fit_eigenvalues(eigenvalues[None], voxel_count, repeat_count)
    edge = variance * compute_noise_edge(voxel_count, repeat_count)
    rank = min(max(int(np.sum(eigenvalues > edge)), 1), repeat_count // 2)
    signal = samples @ eigenvectors[:, -rank:] @ eigenvectors[:, -rank:].T
    residual_variances = np.sum((samples - signal) ** 2, axis=1) / (repeat_count - rank)
    return _SampleFit(signal, residual_variances, repeat_count - rank)


def _classify_noise(fit: _SampleFit) -> Literal["additive", "magnitude", "shot", "unknown"]:
    """Return the type of noise that the variance at each intensity shows.

    The variance of shot noise grows at least in proportion to the intensity. That of additive noise
    is constant. That of a magnitude is constant too, but lower in the background.
    """
    means = fit.signal.mean(axis=1)
    low, high = np.quantile(means, (0.001, 0.999))
    edges = np.linspace(low, high, INTENSITY_BIN_COUNT + 1)
    bin_indices = np.digitize(means, edges[1:-1])
    is_populated = np.bincount(bin_indices) >= MIN_BIN_VOXEL_COUNT
    counts = np.bincount(bin_indices)[is_populated]

    def average_bins(values: NDArray) -> NDArray:
        return np.bincount(bin_indices, values)[is_populated] / counts

    intensities, variances = average_bins(means), average_bins(fit.variances)
    if len(counts) < 3 or intensities[1] <= 0 or variances.min() <= 0:
        return "unknown"
    # The relative standard errors of `variances`. The first bin may be background.
    errors = np.hypot(np.sqrt(2 / (counts * fit.residual_dimension)), VARIANCE_TOLERANCE)
    (exponent, _), covariance = np.polyfit(
        np.log(intensities[1:]), np.log(variances[1:]), 1, w=1 / errors[1:], cov="unscaled"
    )
    margin = 3 * math.sqrt(covariance[0, 0])
    if exponent < min(1 / 2, 1 - margin):
        has_floor = variances[0] < MAX_BACKGROUND_VARIANCE * np.median(variances[1:])
        return "magnitude" if has_floor else "additive"
    # A faint magnitude's variance grows too, along a curve instead of a line.
    factors = rician.compute_variance_factor(fit.signal / math.sqrt(variances.max()))
    curve = average_bins(factors.mean(axis=1)) * variances.max()
    line = np.polyval(np.polyfit(intensities, variances, 1, w=1 / errors), intensities)
    curve_misfit, line_misfit = (
        np.sum(((model / variances - 1) / errors) ** 2) for model in (curve, line)
    )
    if line_misfit - curve_misfit > 3**2:
        return "magnitude"
    return "shot" if exponent > margin and curve_misfit - line_misfit > 3**2 else "unknown"


def _is_static(signal: NDArray) -> bool:
    """Return whether the repeats of `signal` (voxels, repeats) are mostly one image, rescaled."""
    centered = signal - signal.mean(axis=0)
    eigenvalues = np.linalg.eigvalsh(centered.T @ centered)
    return bool(eigenvalues[-1] > MIN_STATIC_FRACTION * eigenvalues.sum())
