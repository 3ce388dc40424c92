"""Restoration of transients: isolated features such as a sharp star, or a flash in one frame.

A transient has no similar patches, so the estimate removes much of it as noise. It then appears in
the residual, where a matched filter detects it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.resample import IDENTITY_FILTER, make_gaussian_filter, resample_planes
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import Planes
from denoise.methods.patch.pyramid_level import Covariances, compute_filtered_variance


class Criterion(NamedTuple):
    min_z_score: float  # a lower bound, however many transients are detected
    false_discovery_rate: float  # Benjamini and Hochberg 1995


STRICT_CRITERION, LENIENT_CRITERION = Criterion(4.6, 0.005), Criterion(3.6, 0.3)
CENTER_WEIGHT = 6.0  # added to the centre of the 3×3 box that blurs a fit's remainder
MIN_FIT_Z_SCORE = 1.5  # with a weaker residual, the result already holds a single-frame transient
FIT_RADIUS = 2.7  # in standard deviations of a transient's Gaussian
SUPPORT_FALLOFF = 3.0  # a transient extends to where its Gaussian has fallen by this factor
SURROUND_RADIUS, MAX_SURROUND_FRACTION = 4, 0.3  # in widths, and of a flash's peak
# Two probabilities, and the corresponding quantiles of the absolute value of a unit Gaussian.
TAIL_QUANTILES = (0.98, 0.997), (2.326, 2.968)
HEAVY_TAIL_SLOPE = 0.75  # below this quantile-quantile slope, the noise is treated as heavy-tailed


class TransientModel(NamedTuple):
    """The kind of transient to detect."""

    widths: Sequence[float]  # standard deviations of its Gaussian, in pixels; 0 is a single pixel
    # Returns the array in which it is a peak, from one plane of the noisy frames and of the result.
    # That array has the noise of the frames.
    compute_evidence: Callable[[NDArray, NDArray], NDArray] = np.subtract
    # Its relative amplitude in each frame. If there are several, transients count as recurrent, and
    # one certain detection admits weaker ones.
    time_course: Sequence[float] = (1,)
    # A recurrent transient is fitted only if the residual holds more than this fraction of it.
    min_missing_fraction: float = -math.inf


def restore_transients(
    noisy: Planes,
    result: Planes,
    covariances: Covariances,
    model: TransientModel,
    thread_pool: ThreadPool,
) -> None:
    """Add to `result`, in place, the Gaussians that fit its residual at significant peaks.

    Each transient uses the one of `model.widths` that fits it best.
    """
    if noisy.shape != result.shape:
        raise ValueError(f"planes have shape {noisy.shape} but result has shape {result.shape}")
    for plane_index, covariance in enumerate(covariances):
        noisy_plane, result_plane = noisy[:, plane_index], result[:, plane_index]
        evidence = model.compute_evidence(noisy_plane, result_plane)
        residual = noisy_plane - result_plane if model.time_course[1:] else None
        detect = functools.partial(_detect_transients, evidence, residual, covariance, model)
        z_scores, flat_indices = zip(*thread_pool.map(detect, model.widths), strict=True)
        if not any(map(len, z_scores)):
            continue
        width_indices = np.repeat(range(len(z_scores)), list(map(len, z_scores)))
        positions = np.unravel_index(np.concatenate(flat_indices), noisy_plane.shape)
        order = np.argsort(-np.concatenate(z_scores), kind="stable")
        estimate = np.ascontiguousarray(result_plane)
        _add_fits(
            np.ascontiguousarray(noisy_plane),
            estimate,
            np.column_stack([*positions, width_indices])[order],
            np.array(model.widths, np.float32),
            len(model.time_course),
            0.0 if model.time_course[1:] else MIN_FIT_Z_SCORE * float(abs(covariance.sum())) ** 0.5,
            np.zeros(estimate.shape, np.uint8),
            np.empty((2, *[2 * int(FIT_RADIUS * max(model.widths)) + 3] * 2), np.float32),
        )
        if estimate is not result_plane:
            result_plane[...] = estimate


def _detect_transients(
    evidence: NDArray,
    residual: NDArray | None,
    covariance: NDArray,
    model: TransientModel,
    width: float,
) -> tuple[NDArray, NDArray[np.intp]]:
    """Return the z-scores and flat indices of the transients that one matched filter detects.

    `residual` is given for recurrent transients, which inflate any deviation of their `evidence`.
    """
    matched_filter = make_gaussian_filter(width) if width else IDENTITY_FILTER
    responses = resample_planes(evidence, matched_filter) if width else evidence
    std = compute_filtered_variance(covariance, matched_filter.taps) ** 0.5
    if max(responses.max(), -responses.min()) < STRICT_CRITERION.min_z_score * std:
        return np.zeros(0), np.zeros(0, np.intp)
    # The residual may exceed the noise model, as where in-camera denoising skipped the edges.
    samples = (responses if residual is None else resample_planes(residual, matched_filter)).ravel()
    std = max(std, float(np.median(abs(samples[:: 1 + samples.size // 4000 | 1]))) / 0.6745)
    flat_indices = _find_significant_peaks(responses, std, width, STRICT_CRITERION)
    if residual is None:
        flat_indices = _select_compact_peaks(flat_indices, responses, width)
    elif flat_indices.size:
        flat_indices = _find_significant_peaks(responses, std, width, LENIENT_CRITERION)
        flat_indices = _select_onsets(flat_indices, responses, samples, model)
    return abs(responses.flat[flat_indices]) / std, flat_indices


def _select_compact_peaks(
    flat_indices: NDArray[np.intp], responses: NDArray, width: float
) -> NDArray[np.intp]:
    """Return the `flat_indices` at which `responses` fall off within a few of `width`.

    Other peaks are noise on top of an extended change, which the result already holds.
    """
    frames, *centers = np.unravel_index(flat_indices, responses.shape)
    offsets = round(SURROUND_RADIUS * max(width, 1)) * np.array([[-1, 1, 0, 0], [0, 0, -1, 1]])
    rows, columns = (
        np.add.outer(steps, center).clip(0, size - 1)
        for steps, center, size in zip(offsets, centers, responses.shape[1:], strict=True)
    )
    fractions = responses[frames, rows, columns].mean(axis=0) / responses.flat[flat_indices]
    return flat_indices[fractions < MAX_SURROUND_FRACTION]


def _select_onsets(
    flat_indices: NDArray[np.intp],
    responses: NDArray,
    residual_responses: NDArray,
    model: TransientModel,
) -> NDArray[np.intp]:
    """Return the `flat_indices` at which `responses` peak in time, and the result lacks enough."""
    frame_size, peaks = responses[0].size, responses.flat[flat_indices]
    neighbors = responses.take(flat_indices + frame_size * np.c_[[-1, 1]], mode="clip")
    indices = flat_indices[:, None] + frame_size * np.arange(len(model.time_course))
    weights = np.where(indices < responses.size, model.time_course, 0)
    missing = np.vecdot(residual_responses.take(indices, mode="clip"), weights) / np.linalg.norm(
        weights, axis=1
    )
    return flat_indices[
        (abs(peaks) >= abs(neighbors)).all(axis=0) & (missing / peaks > model.min_missing_fraction)
    ]


@compile_kernel
def _add_fits(
    noisy: NDArray,
    result: NDArray,
    detections: NDArray,
    widths: NDArray,
    duration: int,
    min_norm: float,
    labels: NDArray,
    workspace: NDArray,
) -> None:
    """Fit each of `detections` (frame, row, column, width index), which are strongest first.

    One is skipped within 2 pixels of a stronger one of another width. `labels`, initially zero,
    records the width index + 1 around each fit.
    """
    frame_count, height, width = noisy.shape
    for index in range(len(detections)):
        first_frame, row, column = detections[index, 0], detections[index, 1], detections[index, 2]
        label, sigma = detections[index, 3] + 1, widths[detections[index, 3]]
        for frame_index in range(first_frame, min(first_frame + duration, frame_count)):
            if labels[frame_index, row, column] not in (0, label):
                continue
            for y in range(max(row - 2, 0), min(row + 3, height)):
                for x in range(max(column - 2, 0), min(column + 3, width)):
                    labels[frame_index, y, x] = label
            if sigma == 0:
                result[frame_index, row, column] = noisy[frame_index, row, column]
            else:
                _add_fit(
                    noisy[frame_index],
                    result[frame_index],
                    row,
                    column,
                    sigma,
                    frame_index == first_frame,
                    min_norm,
                    workspace,
                )


@compile_helper
def _add_fit(
    noisy: NDArray,
    result: NDArray,
    row: int,
    column: int,
    sigma: float,
    add_remainder: bool,
    min_norm: float,
    workspace: NDArray,
) -> None:
    """Add to `result` the least-squares fit of a Gaussian at (`row`, `column`) to the residual.

    A biological cell is not exactly Gaussian, so `add_remainder` also adds the remaining residual,
    slightly blurred. Nothing is added if the fit's Euclidean norm is below `min_norm`.
    """
    radius, profile, residual = int(FIT_RADIUS * sigma), workspace[0], workspace[1]
    top, left = max(row - radius, 0), max(column - radius, 0)
    height, width = (
        min(row + radius + 1, len(noisy)) - top,
        min(column + radius + 1, noisy.shape[1]) - left,
    )
    for x in range(width):
        profile[-1, x] = math.exp(-0.5 * ((left + x - column) / sigma) ** 2)
    product = energy = 0.0
    for y in range(height):
        row_factor = math.exp(-0.5 * ((top + y - row) / sigma) ** 2)
        for x in range(width):
            profile[y, x] = row_factor * profile[-1, x]
            residual[y, x] = noisy[top + y, left + x] - result[top + y, left + x]
            product += profile[y, x] * residual[y, x]
            energy += profile[y, x] * profile[y, x]
    if product * product < min_norm * min_norm * energy:
        return
    for y in range(height):
        for x in range(width):
            result[top + y, left + x] += product / energy * profile[y, x]
            residual[y, x] -= product / energy * profile[y, x]
    for y in range(1, height - 1 if add_remainder else 0):
        for x in range(1, width - 1):
            total = CENTER_WEIGHT * residual[y, x]
            for dy in range(-1, 2):
                for dx in range(-1, 2):
                    total += residual[y + dy, x + dx]
            result[top + y, left + x] += (
                min(SUPPORT_FALLOFF * profile[y, x], 1) * total / (9 + CENTER_WEIGHT)
            )


def _find_significant_peaks(
    responses: NDArray, std: float, width: float, criterion: Criterion
) -> NDArray[np.intp]:
    """Return the flat indices of the peaks in `responses` that noise of `std` doesn't explain.

    The threshold falls with the number of detections, so pure noise rarely yields any.
    """
    magnitudes = np.abs(responses).ravel()
    peak_indices = np.flatnonzero(magnitudes > criterion.min_z_score * std)
    if width:
        _, height, pitch = responses.shape
        _, rows, columns = np.unravel_index(peak_indices, responses.shape)
        edge_distances = np.minimum.reduce([rows, height - 1 - rows, columns, pitch - 1 - columns])
        neighbor_offsets = np.outer((1, -1), (1, pitch - 1, pitch, pitch + 1)).reshape(-1, 1)
        is_peak = magnitudes[peak_indices] >= magnitudes.take(
            peak_indices + neighbor_offsets, mode="clip"
        ).max(axis=0)
        peak_indices = peak_indices[
            is_peak & (edge_distances >= len(make_gaussian_filter(width).taps) // 4)
        ]
    peak_indices = peak_indices[np.argsort(-magnitudes[peak_indices])]
    # Adjacent filter responses are correlated, so a wide filter makes fewer independent trials.
    z_scores, trial_count = magnitudes[peak_indices] / std, responses.size / (1 + 2 * width**2)
    if width <= 1 and _count_discoveries(z_scores, trial_count, criterion):
        # Speckle and low photon counts have heavy tails, which a narrow filter doesn't average out.
        low, high = np.quantile(magnitudes[:: 1 + magnitudes.size // 50_000 | 1], TAIL_QUANTILES[0])
        slope = (TAIL_QUANTILES[1][1] - TAIL_QUANTILES[1][0]) / max(high - low, 1e-3 * std)
        if slope * std < HEAVY_TAIL_SLOPE:
            z_scores = TAIL_QUANTILES[1][1] + slope * (magnitudes[peak_indices] - high)
    return peak_indices[: _count_discoveries(z_scores, trial_count, criterion)]


def _count_discoveries(z_scores: NDArray, trial_count: float, criterion: Criterion) -> int:
    """Return how many of the descending `z_scores` the Benjamini-Hochberg procedure accepts."""
    p_values = np.array([math.erfc(z / 2**0.5) for z in z_scores.tolist()])
    is_significant = p_values * trial_count <= criterion.false_discovery_rate * np.arange(
        1, len(p_values) + 1
    )
    return int(np.flatnonzero(is_significant).max(initial=-1)) + 1
