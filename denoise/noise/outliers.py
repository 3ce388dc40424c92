"""Detection of outliers: hot and dead pixels, and the hits and short tracks of cosmic rays.

An outlier far exceeds both the noise and the surrounding texture, covers at most a few pixels, and
has no halo. Any source imaged through a lens has a halo.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoise.core.frame import Frame
from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.simd import (
    ROW_LANES,
    count_trailing_zeros,
    get_pointer,
    load_row,
    mask_greater_than,
    select_max,
    select_min,
)

# The minimum amplitude of an outlier, in standard deviations of (the noise, the local texture).
STRICT_THRESHOLDS, SENSITIVE_THRESHOLDS = (10.0, 10.0), (4.5, 10.0)
# The maximum ratio of the adjacent pixels to the outlier's amplitude, for up to two pixels and for
# more. A star with a FWHM of 1.5 pixels gives 0.29 if it is centred on a pixel, and 0.085 if it
# falls between four.
MAX_HALO_RATIO, MAX_CLUSTER_HALO_RATIO = 0.12, 0.045
MAX_OUTLIER_PIXELS = 9
NEIGHBORHOOD_RADIUS = 3  # in pixels
NEIGHBOR_OFFSETS = ((0, 1), (0, -1), (1, 0), (-1, 0))
RING_OFFSETS = np.array([(4, 0), (-4, 0), (0, 4), (0, -4), (4, 4), (4, -4), (-4, 4), (-4, -4)])


def find_outliers(
    planes: NDArray[np.float32], thresholds: tuple[float, float]
) -> NDArray[np.bool_] | None:
    """Return the mask of the outliers in `planes`, or None if there are none.

    `planes` is (frames, channels, height, width), with unit noise variance. `thresholds` is
    `STRICT_THRESHOLDS` or `SENSITIVE_THRESHOLDS`.
    """
    if (width := planes.shape[3]) < ROW_LANES:  # the kernel reads whole vectors
        padded_mask = find_outliers(
            np.pad(planes, [(0, 0)] * 3 + [(0, ROW_LANES - width)], "reflect"), thresholds
        )
        return None if padded_mask is None else padded_mask[..., :width]
    outlier_mask, outlier_count = np.zeros(planes.shape, bool), 0
    padded_row, peak_indices = np.empty(width + 4, np.float32), np.empty(planes[0, 0].size, np.intp)
    neighborhood, region_pixels = (
        np.empty(49, np.float32),
        np.empty((MAX_OUTLIER_PIXELS + 9, 2), np.intp),
    )
    for index in np.ndindex(planes.shape[:2]):
        plane = np.ascontiguousarray(planes[index], np.float32)
        if peak_count := _find_peaks(plane, 0.8 * thresholds[0], padded_row, peak_indices):
            outlier_count += _mark_outliers(
                plane,
                peak_indices[:peak_count],
                thresholds,
                outlier_mask[index],
                neighborhood,
                region_pixels,
            )
    return outlier_mask if outlier_count else None


def exclude_stars(
    outlier_mask: NDArray, planes: NDArray, mosaic_period: int
) -> NDArray[np.bool_] | None:
    """Clear, in place, the outliers of a packed mosaic that have a halo at the other sites.

    Return `outlier_mask`, or None if no outlier remains.
    """
    frames, sites, rows, columns = np.nonzero(outlier_mask)

    def measure_amplitude(row_offset: int, column_offset: int) -> NDArray:
        y, x = (
            rows * mosaic_period + sites // mosaic_period + row_offset,
            columns * mosaic_period + sites % mosaic_period + column_offset,
        )
        indices = (
            frames,
            y % mosaic_period * mosaic_period + x % mosaic_period,
            y // mosaic_period,
            x // mosaic_period,
        )
        return sample_at_offsets(planes, indices, [(0, 0)])[0] - np.median(
            sample_at_offsets(planes, indices, RING_OFFSETS // 2), 0
        )

    amplitudes = measure_amplitude(0, 0)
    halos = np.sort(
        [np.sign(amplitudes) * measure_amplitude(*offset) for offset in NEIGHBOR_OFFSETS], axis=0
    )[1]
    outlier_mask[frames, sites, rows, columns] = halos <= np.maximum(
        MAX_HALO_RATIO * abs(amplitudes), 2
    )
    return outlier_mask if outlier_mask.any() else None


def has_halo(frame: Frame, indices: tuple[NDArray, ...], std: float) -> NDArray[np.bool_]:
    """Return whether each masked sample lies on a star, as saturated samples do.

    `indices` is (channels, rows, columns), and `std` is the noise standard deviation.
    """
    assert frame.masked is not None
    masked = np.broadcast_to(frame.masked, frame.pixels.shape).transpose(2, 0, 1)
    adjacent, ring = (
        np.where(
            sample_at_offsets(masked, indices, offsets),
            np.nan,
            sample_at_offsets(frame.pixels.transpose(2, 0, 1), indices, offsets),
        )
        for offsets in (NEIGHBOR_OFFSETS, 2 * RING_OFFSETS)
    )
    sorted_ring = np.sort(ring, axis=0)
    background, spread = sorted_ring[3], sorted_ring[5] - sorted_ring[1]
    return np.fmin.reduce(adjacent) - background > STRICT_THRESHOLDS[0] * (std + spread / 2)


def sample_at_offsets(planes: NDArray, indices: tuple[NDArray, ...], offsets: ArrayLike) -> NDArray:
    """Return the values at each of `offsets` from `indices`, which end with rows and columns."""
    row_offsets, column_offsets = np.transpose(offsets)[..., None]
    rows = np.clip(indices[-2] + row_offsets, 0, planes.shape[-2] - 1)
    return planes[
        *indices[:-2], rows, np.clip(indices[-1] + column_offsets, 0, planes.shape[-1] - 1)
    ]


@compile_kernel
def _find_peaks(
    plane: NDArray, threshold: float, padded_row: NDArray, peak_indices: NDArray
) -> int:
    """Write the flat index of each local extremum along either axis, and return their count."""
    height, width = plane.shape
    peak_count = 0
    for row in range(height):
        current = get_pointer(plane) + row * width
        upper = get_pointer(plane) + _mirror_index(row - 2, height) * width
        lower = get_pointer(plane) + _mirror_index(row + 2, height) * width
        for column in range(width):
            padded_row[column + 2] = current[column]
        for column in range(2):
            padded_row[column] = current[_mirror_index(column - 2, width)]
            padded_row[width + 2 + column] = current[_mirror_index(width + column, width)]
        for first_column in range(0, width, ROW_LANES):
            start = min(first_column, width - ROW_LANES)
            left, right = (
                load_row(get_pointer(padded_row) + start),
                load_row(get_pointer(padded_row) + (start + 4)),
            )
            up, row_offset, value = (
                load_row(upper + start),
                load_row(lower + start),
                load_row(current + start),
            )
            low = select_min(select_max(left, right), select_max(up, row_offset))
            high = select_max(select_min(left, right), select_min(up, row_offset))
            lane_mask = mask_greater_than(select_max(value - low, high - value), threshold)
            while lane_mask:
                column = start + count_trailing_zeros(lane_mask)
                lane_mask &= lane_mask - 1
                if column >= first_column:
                    peak_indices[peak_count] = row * width + column
                    peak_count += 1
    return peak_count


@compile_kernel
def _mark_outliers(
    plane: NDArray,
    peak_indices: NDArray,
    thresholds: tuple[float, float],
    outlier_mask: NDArray,
    neighborhood: NDArray,
    region_pixels: NDArray,
) -> int:
    """Set the outliers at `peak_indices` in `outlier_mask`, and return their pixel count.

    `neighborhood` and `region_pixels` are scratch buffers.
    """
    pixel_count = 0
    for peak_index in peak_indices:
        row, column = peak_index // plane.shape[1], peak_index % plane.shape[1]
        if not outlier_mask[row, column]:
            region_size = _grow_outlier_region(
                plane, row, column, thresholds, neighborhood, region_pixels
            )
            for member in range(region_size):
                outlier_mask[region_pixels[member, 0], region_pixels[member, 1]] = True
            pixel_count += region_size
    return pixel_count


@compile_helper
def _mirror_index(index: int, length: int) -> int:
    return max(min(abs(index), 2 * length - 2 - index, length - 1), 0)


@compile_helper
def _grow_outlier_region(
    plane: NDArray,
    row: int,
    column: int,
    thresholds: tuple[float, float],
    neighborhood: NDArray,
    region_pixels: NDArray,
) -> int:
    """Write the outlier at (`row`, `column`) to `region_pixels`; return its pixel count or 0."""
    height, width = plane.shape
    top, bottom = max(row - NEIGHBORHOOD_RADIUS, 0), min(row + NEIGHBORHOOD_RADIUS + 1, height)
    left, right = max(column - NEIGHBORHOOD_RADIUS, 0), min(column + NEIGHBORHOOD_RADIUS + 1, width)
    value, count, similar_count = plane[row, column], 0, 0
    for y in range(top, bottom):
        for x in range(left, right):
            neighborhood[count] = plane[y, x]
            similar_count += abs(plane[y, x] - value) < thresholds[0] / 2
            count += 1
    if count < 4 or similar_count > MAX_OUTLIER_PIXELS:
        return 0
    _sort_prefix(neighborhood, count)
    background = neighborhood[count // 2]
    # These ranks are one standard deviation from the median, and exclude the outlier's pixels.
    texture_std = max(
        neighborhood[count - 1 - count // 6] - background, background - neighborhood[count // 6]
    )
    amplitude = value - background
    if abs(amplitude) < max(
        thresholds[0], thresholds[1] * np.sqrt(max(texture_std * texture_std - 2, 0))
    ):
        return 0
    region_pixels[0, 0], region_pixels[0, 1], region_size, rim_count, index = row, column, 1, 0, 0
    while index < region_size <= MAX_OUTLIER_PIXELS:  # grow the region above half maximum
        for neighbor in range(9):
            y, x = (
                region_pixels[index, 0] + neighbor // 3 - 1,
                region_pixels[index, 1] + neighbor % 3 - 1,
            )
            is_new = 0 <= y < height and 0 <= x < width
            for member in range(region_size):
                is_new &= region_pixels[member, 0] != y or region_pixels[member, 1] != x
            if is_new and (plane[y, x] - background) / amplitude > 0.5:
                region_pixels[region_size, 0], region_pixels[region_size, 1] = y, x
                region_size += 1
            elif is_new and neighbor % 2:
                neighborhood[rim_count] = (plane[y, x] - background) / amplitude
                rim_count += 1
        index += 1
    if (
        region_size > MAX_OUTLIER_PIXELS
        or rim_count == 0
        or (region_size > 2 and abs(amplitude) < 2 * thresholds[0])
    ):
        return 0
    _sort_prefix(neighborhood, rim_count)
    halo_ratio = (neighborhood[rim_count // 2] + neighborhood[(rim_count - 1) // 2]) / 2
    return (
        region_size
        if halo_ratio < (MAX_HALO_RATIO if region_size <= 2 else MAX_CLUSTER_HALO_RATIO)
        else 0
    )


@compile_helper
def _sort_prefix(values: NDArray, count: int) -> None:
    """Sort `values[:count]` in place by insertion, which compiles far faster than numba's sort."""
    for index in range(1, count):
        value, insert_index = values[index], index
        while insert_index and values[insert_index - 1] > value:
            values[insert_index] = values[insert_index - 1]
            insert_index -= 1
        values[insert_index] = value
