"""Detection of scene cuts, and of frames that repeat their predecessor's noise."""

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.resample import (
    make_gaussian_filter,
    resample_planes,
)
from denoise.methods.patch.flow_field import FlowField
from denoise.methods.patch.pyramid_level import (
    CELL_SIZE,
    DOWNSAMPLE_FILTER,
    MIN_PLANE_SIZE,
    compute_filtered_variance,
    downsample_covariance,
)

MIN_SCENE_CORRELATION = 0.45  # between the detail of adjacent frames, corrected for noise
MAX_MEDIAN_MISMATCH = 0.15  # of the flow's cells; above it, too few trajectories survive
FLOW_FILTER = make_gaussian_filter(2.0)  # in cells; so smooth a flow can't align unrelated detail
DETAIL_FILTER = make_gaussian_filter(2.0)  # its residual is a downsampled frame's detail
# Frames whose difference has less than this fraction of the expected variance share their noise.
DUPLICATE_VARIANCE_RATIO = 0.25
MIN_OVERLAP = 0.25  # the fraction of a frame that the flow must keep inside the next
SAMPLED_ROW_COUNT = 64  # at least this many rows are compared to find duplicates


def find_scene_cuts(frames: NDArray, covariance: NDArray, flow: FlowField | None) -> list[int]:
    """Return the indices of `frames` that start a scene or repeat the previous frame's noise."""
    if len(frames) < 2:
        return []
    differences = np.diff(frames[:, :: max(frames.shape[1] // SAMPLED_ROW_COUNT, 2)], axis=0)
    min_variance = DUPLICATE_VARIANCE_RATIO * 4 * _compute_neighbor_semivariance(covariance)
    is_cut = np.square(np.diff(differences, axis=2)).mean(axis=(1, 2)) < min_variance
    if flow:
        is_cut |= np.median(flow.cells[:, 2], axis=(1, 2)) > MAX_MEDIAN_MISMATCH
    # Each pair is judged at the finest scale at which it has detail.
    is_undecided, cell_size = ~is_cut, CELL_SIZE
    while is_undecided.any() and cell_size > 1 and min(frames.shape[1:]) >= MIN_PLANE_SIZE:
        frames, covariance = (
            resample_planes(frames, DOWNSAMPLE_FILTER),
            downsample_covariance(covariance),
        )
        detail, cell_size = frames - resample_planes(frames, DETAIL_FILTER), cell_size // 2
        is_unrelated, has_detail = _compare_detail(detail[:-1], detail[1:], covariance)
        for index in np.flatnonzero(is_unrelated & is_undecided):
            pair = detail[index][None], detail[index + 1][None]
            if flow:
                pair = _align_pair(
                    detail[index], detail[index + 1], flow.cells[index, :2], cell_size
                )
            is_cut[index] = _compare_detail(*pair, covariance)[0].item()
        is_undecided &= ~(has_detail | is_cut)
    return (1 + np.flatnonzero(is_cut)).tolist()


def _align_pair(
    first: NDArray, second: NDArray, vectors: NDArray, cell_size: int
) -> tuple[NDArray, NDArray]:
    """Return the pixels (1, count) that the flow `vectors` put in both downsampled frames."""
    smooth_vectors = resample_planes(np.nan_to_num(vectors), FLOW_FILTER) * (cell_size / CELL_SIZE)
    positions = np.indices(first.shape)
    targets = np.rint(positions + smooth_vectors[:, *positions // cell_size])
    is_inside = ((targets >= 0) & (targets < np.reshape(first.shape, (2, 1, 1)))).all(axis=0)
    if is_inside.mean() < MIN_OVERLAP:
        return first[None], second[None]
    return first[is_inside][None], second[*targets[:, is_inside].astype(np.intp)][None]


def _compare_detail(
    first: NDArray, second: NDArray, covariance: NDArray
) -> tuple[NDArray, NDArray]:
    """Return whether the frames of `first` and `second` are unrelated, and if they have detail."""
    first, second = first.reshape(len(first), -1), second.reshape(len(second), -1)
    noise_variance = covariance.max() - compute_filtered_variance(covariance, DETAIL_FILTER.taps)
    first_variances, second_variances = (
        np.maximum(np.vecdot(detail, detail) / detail.shape[1] - noise_variance, 0)
        for detail in (first, second)
    )
    # The tolerance avoids cuts between frames with little detail. It is larger for correlated
    # noise, whose variance is less accurately known, and for few pixels.
    tolerance = noise_variance * max(
        0.15 if covariance.size == 1 else 0.7, 5 / first.shape[1] ** 0.5
    )
    thresholds = MIN_SCENE_CORRELATION * np.sqrt(first_variances * second_variances) - tolerance
    return np.vecdot(first, second) / first.shape[1] < thresholds, thresholds > 0


def _compute_neighbor_semivariance(covariance: NDArray) -> float:
    """Return half the variance of the difference between horizontally adjacent noise samples."""
    center = len(covariance) // 2
    return float(covariance[center, center] - (covariance[center, center + 1] if center else 0))
