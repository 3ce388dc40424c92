"""Reduce a frame to an overview, and choose from that the windows to show at 100%."""

import math
from collections.abc import Sequence

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.core.mosaic import get_pattern_period, pack_sites
from denoise.core.tiling import BAND_SAMPLE_COUNT, Window

_CANDIDATES_PER_AXIS = 48  # window positions
_MAX_BLANK_FRACTION = 0.2  # of a window that is constant: clipped, padded or missing


def reduce_frame(frame: Frame, max_side: int, mosaic: str = "") -> NDArray[np.float64]:
    """Return block means of the valid samples, at most `max_side` along each axis.

    The result for a mosaic is a mosaic of the same pattern.
    """
    size, period = frame.pixels.shape[:2], get_pattern_period(mosaic) or 1
    if max(size) <= max_side:
        return frame.get_values((slice(None), slice(None))).astype(np.float64)
    factor = period * math.ceil(max(size) / max_side / period)
    row_factor, column_factor = (min(factor, side // period * period) for side in size)
    height, width = size[0] // row_factor, size[1] // column_factor
    band_height = max(1, BAND_SAMPLE_COUNT // (row_factor * frame.pixels[0].size))
    bands = []
    for top in range(0, height, band_height):
        bottom = min(top + band_height, height)
        rows = slice(top * row_factor, bottom * row_factor)
        values = frame.get_values((rows, slice(width * column_factor)))
        values = pack_sites(values, period) if mosaic else values
        bands.append(_compute_block_means(values, (bottom - top, width)))
    means = np.concatenate(bands)
    if not mosaic:
        return means
    row_indices, column_indices = np.indices((height, width, 1))[:2] % period
    return np.take_along_axis(means, row_indices * period + column_indices, axis=2)


def _compute_block_means(values: NDArray, size: tuple[int, int]) -> NDArray[np.float64]:
    """Reduce `values` to `size`, which divides its height and width, ignoring NaN."""

    def sum_blocks(array: NDArray) -> NDArray:
        row_sums = array.reshape(size[0], -1, *array.shape[1:]).sum(axis=1, dtype=np.float64)
        return np.einsum("yxbc->yxc", row_sums.reshape(*size, -1, array.shape[2]))

    is_missing = np.isnan(values)
    if not is_missing.any():
        return sum_blocks(values) * (math.prod(size) / math.prod(values.shape[:2]))
    with np.errstate(invalid="ignore"):
        return sum_blocks(np.where(is_missing, 0, values)) / sum_blocks(~is_missing)


def resize_image(values: NDArray, height: int, width: int) -> NDArray:
    """Return `values` (height, width, channels) resampled, with 0 for NaN."""
    planes = (
        PIL.Image.fromarray(np.nan_to_num(plane).astype(np.float32))
        for plane in np.moveaxis(values, 2, 0)
    )
    resized = (plane.resize((width, height), PIL.Image.Resampling.BOX) for plane in planes)
    return np.dstack(list(map(np.asarray, resized)))


def fit_size(size: Sequence[int], max_area: float) -> tuple[int, int]:
    """Return the most nearly square (height, width) within `size` and `max_area` pixels."""
    short_side = max(1, min(*size, math.isqrt(int(max_area))))
    long_side = max(1, min(max(size), int(max_area // short_side)))
    return (short_side, long_side) if size[0] <= size[1] else (long_side, short_side)


def select_windows(
    before: NDArray, after: NDArray, frame_size: Sequence[int], size: Sequence[int], count: int
) -> dict[str, Window]:
    """Return up to `count` windows of `size`, by label: detail, shadows and a smooth area.

    `before` and `after` are the brightness of the overview of a frame of `frame_size`. Windows
    don't overlap, and are mostly blank only if all are.
    """
    before, after = (np.nan_to_num(image).mean(axis=2) for image in (before, after))
    is_blank, gradient = _compute_gradient(before) == 0, _compute_gradient(after)

    tops, lefts = (
        np.linspace(0, length - side, _CANDIDATES_PER_AXIS).astype(int)
        for length, side in zip(frame_size, size, strict=True)
    )

    def compute_window_means(image: NDArray) -> NDArray:
        """Return the mean of the overview `image` in each candidate window, as (tops, lefts)."""
        for starts, side, length in zip((tops, lefts), size, frame_size, strict=True):
            first, last = starts * len(image) // length, -(-(starts + side) * len(image) // length)
            sums = np.cumulative_sum(image, axis=0, dtype=np.float64, include_initial=True)
            image = (sums[last] - sums[first]).T / (last - first)
        return image

    is_candidate = compute_window_means(is_blank) <= _MAX_BLANK_FRACTION
    is_candidate |= not is_candidate.any()
    costs = {"detail": -gradient, "shadows": after, "smooth area": gradient**2}
    windows = {}
    for label, cost in list(costs.items())[:count]:
        if not is_candidate.any():
            break
        window_costs = np.where(is_candidate, compute_window_means(cost), np.inf)
        row, column = divmod(int(window_costs.argmin()), len(lefts))
        top, left = int(tops[row]), int(lefts[column])
        windows[label] = slice(top, top + size[0]), slice(left, left + size[1])
        is_candidate &= np.logical_or.outer(
            abs(tops - top) >= size[0], abs(lefts - left) >= size[1]
        )
    return windows


def _compute_gradient(image: NDArray) -> NDArray:
    differences = [np.diff(image, axis=axis, prepend=image.take([0], axis)) for axis in (0, 1)]
    return np.abs(differences).sum(axis=0)
