"""Correction of stars and other isolated spots, on which patch groups make two kinds of error.

A real spot has too few similar patches, and is attenuated. A noise peak among real spots is grouped
with them, and is retained.
"""

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import split_axis
from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.resample import Filter, resample_planes
from denoise.kernels.simd import (
    ROW_LANES,
    count_trailing_zeros,
    get_pointer,
    load_row,
    mask_greater_than,
    select_max,
    select_min,
)
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import Planes
from denoise.methods.patch import point_sources
from denoise.methods.patch.pyramid_level import Covariances, compute_filtered_variance

BACKGROUND_RADIUS = 6  # of the ring that samples a spot's background, in pixels
ROWS_PER_TASK = 256  # rows searched in one thread pool task
# Matched to the sharpest real stars.
MATCHED_FILTER = Filter((1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16))
# Amplitudes of a smoothed spot beyond its whole background ring, in standard deviations of the
# smoothed noise.
SIGNIFICANT_Z_SCORE = 5.5  # noise alone doesn't reach this
MAX_SPURIOUS_Z_SCORE, MIN_Z_SCORE = 4.5, 2.5  # noise alone often produces amplitudes between these
MAX_FLAT_RANGE = 1.5  # a ring with a smaller range is empty background rather than texture
MAX_NOISE_RANGE = 4.0  # the same for a noisy ring; noise alone stays below it 9 times in 10
MAX_SHARPNESS = 2.8  # a spot's centre over its smoothed amplitude, which is 7.1 for a hot pixel
_FLATTEN, _REFIT, _KEEP = range(3)  # the corrections of a spot
_WING_TAPS = np.convolve(MATCHED_FILTER.taps, (0.5, 0, 0.5))  # the filter of `_measure_wings`
_RING_OFFSETS = np.array([(-6, 0), (6, 0), (0, -6), (0, 6), (-4, -4), (-4, 4), (4, -4), (4, 4)])
_SQUARED_RADII = np.add.outer(
    *[np.arange(-BACKGROUND_RADIUS, BACKGROUND_RADIUS + 1) ** 2] * 2
).ravel()
# A spot is corrected by the least-squares fit of a narrow and a wide Gaussian.
_PROFILES = np.linalg.qr(np.exp(-_SQUARED_RADII[:, None] / (2 * np.array([1.0, 2.2]) ** 2)))[0]


def refit_spots(
    noisy: Planes, result: Planes, covariances: Covariances, thread_pool: ThreadPool
) -> Planes:
    """Refit significant extrema to `noisy`, and flatten spurious ones to their background.

    In a field of point sources, fainter ones are then restored.
    Only the first frame is processed. `result` is modified in place and returned.
    """
    if noisy.shape != result.shape:
        raise ValueError(f"planes have shape {noisy.shape} but result has shape {result.shape}")
    noisy, result = np.ascontiguousarray(noisy), np.ascontiguousarray(result)
    std = np.float32(compute_filtered_variance(covariances[0], MATCHED_FILTER.taps) ** 0.5)
    wing_std = compute_filtered_variance(covariances[0], _WING_TAPS) ** 0.5

    def find_in_rows(rows: slice) -> tuple[NDArray, NDArray]:
        smoothed = resample_planes(noisy[0, 0, rows], MATCHED_FILTER)
        spots = np.empty((smoothed.size // 2 + 1, 3), np.intp)
        amplitudes = np.empty(len(spots), np.float32)
        count = _find_spots(noisy[0, 0, rows], smoothed, result[0, 0, rows], std, spots, amplitudes)
        return np.add(spots[:count], (rows.start, 0, 0)), amplitudes[:count] / wing_std

    bands = [rows for rows, _, _ in split_axis(noisy.shape[2], ROWS_PER_TASK, BACKGROUND_RADIUS)]
    spots, scores = map(np.concatenate, zip(*thread_pool.map(find_in_rows, bands), strict=True))
    if len(corrected := spots[spots[:, 2] != _KEEP]):
        _add_profile_fits(noisy[0], result[0], corrected, _PROFILES)
    if point_sources.is_source_field(scores):
        point_sources.restore_point_sources(noisy[0], result[0], is_white=covariances[0].size == 1)
    return result


@compile_kernel
def _find_spots(
    noisy: NDArray,
    smoothed: NDArray,
    result: NDArray,
    std: float,
    spots: NDArray,
    amplitudes: NDArray,
) -> int:
    """Write (row, column, correction) for each spot to `spots`, and return their count.

    `amplitudes` gets the result of `_measure_wings`.
    """
    height, width = smoothed.shape
    spot_count = 0
    for row in range(BACKGROUND_RADIUS, height - BACKGROUND_RADIUS):
        for first_column in range(BACKGROUND_RADIUS, width - BACKGROUND_RADIUS, ROW_LANES):
            start = min(first_column, width - ROW_LANES)
            candidate_mask = _find_candidates(smoothed, result, row * width + start, std)
            while candidate_mask:
                column = start + count_trailing_zeros(candidate_mask)
                candidate_mask &= candidate_mask - 1
                if first_column <= column < width - BACKGROUND_RADIUS and _is_local_extremum(
                    smoothed, row, column
                ):
                    low, high = _compute_ring_range(result, row, column)
                    spots[spot_count, 0], spots[spot_count, 1] = row, column
                    spots[spot_count, 2] = _select_correction(
                        smoothed[row, column] / std,
                        result[row, column] / std,
                        low / std,
                        high / std,
                    )
                    amplitudes[spot_count] = _measure_wings(noisy, smoothed, row, column, std)
                    spot_count += 1
    return spot_count


@compile_helper
def _find_candidates(smoothed: NDArray, result: NDArray, offset: int, std: float) -> int:
    """Return a bit mask of the pixels from flat index `offset` on that exceed half their ring."""
    center, vertical_offset = get_pointer(result) + offset, BACKGROUND_RADIUS * result.shape[1]
    left, right = load_row(center + -BACKGROUND_RADIUS), load_row(center + BACKGROUND_RADIUS)
    upper, lower = load_row(center + -vertical_offset), load_row(center + vertical_offset)
    ring_max = select_max(select_max(left, right), select_max(upper, lower))
    ring_min = select_min(select_min(left, right), select_min(upper, lower))
    value = load_row(get_pointer(smoothed) + offset)
    return mask_greater_than(select_max(value - ring_max, ring_min - value), MIN_Z_SCORE * std)


@compile_helper
def _select_correction(smoothed: float, result: float, low: float, high: float) -> int:
    """Return the correction of a spot whose ring spans `low` to `high`, all in noise units."""
    noisy_z_score = max(smoothed - high, low - smoothed)
    if noisy_z_score > SIGNIFICANT_Z_SCORE:
        return _REFIT
    is_retained = max(result - high, low - result) > MAX_FLAT_RANGE > high - low
    return _FLATTEN if is_retained and noisy_z_score < MAX_SPURIOUS_Z_SCORE else _KEEP


@compile_helper
def _measure_wings(noisy: NDArray, smoothed: NDArray, row: int, column: int, std: float) -> float:
    """Return the signed amplitude of a spot's diagonal neighbours; 0 in texture or at a defect.

    It ignores the result, which depends strongly on the noise model.
    """
    low, high = _compute_ring_range(smoothed, row, column)
    background = (low + high) / 2
    if high - low > MAX_NOISE_RANGE * std or abs(
        noisy[row, column] - background
    ) > MAX_SHARPNESS * abs(smoothed[row, column] - background):
        return 0.0
    upper = smoothed[row - 1, column - 1] + smoothed[row - 1, column + 1]
    lower = smoothed[row + 1, column - 1] + smoothed[row + 1, column + 1]
    return (upper + lower) / 4 - background


@compile_helper
def _is_local_extremum(smoothed: NDArray, row: int, column: int) -> bool:
    """Return whether a pixel is above or below all 8 neighbours. The first tied pixel wins."""
    value = smoothed[row, column]
    sign = 1 if value > smoothed[row, column - 1] else -1
    for row_offset in range(-1, 2):
        for column_offset in range(-1, 2):
            difference = sign * (value - smoothed[row + row_offset, column + column_offset])
            if difference < 0 or (difference == 0 and 3 * row_offset + column_offset < 0):
                return False
    return True


@compile_helper
def _compute_ring_range(plane: NDArray, row: int, column: int) -> tuple[float, float]:
    low, high = np.inf, -np.inf
    for index in range(len(_RING_OFFSETS)):
        value = plane[row + _RING_OFFSETS[index, 0], column + _RING_OFFSETS[index, 1]]
        low, high = min(low, value), max(high, value)
    return low, high


@compile_kernel
def _add_profile_fits(noisy: NDArray, result: NDArray, spots: NDArray, profiles: NDArray) -> None:
    """Add to `result`, at each of `spots`, its residual's projection on orthonormal `profiles`."""
    side = 2 * BACKGROUND_RADIUS + 1
    for spot_index in range(len(spots)):
        row, column, is_significant = (
            spots[spot_index, 0],
            spots[spot_index, 1],
            spots[spot_index, 2] == _REFIT,
        )
        top, left = row - BACKGROUND_RADIUS, column - BACKGROUND_RADIUS
        # Flatness was tested only on the first plane.
        for plane_index in range(len(noisy) if is_significant else 1):
            low, high = _compute_ring_range(result[plane_index], row, column)
            narrow_coefficient = wide_coefficient = 0.0
            for i in range(side):
                for j in range(side):
                    target = (
                        noisy[plane_index, top + i, left + j]
                        if is_significant
                        else (low + high) / 2
                    )
                    residual = target - result[plane_index, top + i, left + j]
                    narrow_coefficient += residual * profiles[i * side + j, 0]
                    wide_coefficient += residual * profiles[i * side + j, 1]
            for i in range(side):
                for j in range(side):
                    correction = (
                        narrow_coefficient * profiles[i * side + j, 0]
                        + wide_coefficient * profiles[i * side + j, 1]
                    )
                    result[plane_index, top + i, left + j] += correction
