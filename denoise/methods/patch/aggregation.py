"""Normalization of the weighted sums of overlapping patches into an estimate."""

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import FULL_WINDOW, Window, split_row_bands
from denoise.kernels.jit import compile_kernel
from denoise.kernels.simd import get_pointer, load_row, store_vector, to_float32
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import Planes
from denoise.methods.patch.pyramid_level import CELL_SIZE

# The weight of the fallback estimate in inactive cells. Only a few patches from nearby groups
# overlap those cells, too few to average out their noise. The weight falls linearly towards active
# cells, so that cell boundaries are invisible.
INACTIVE_CELL_WEIGHT = np.float32(20)
SAMPLES_PER_TASK = 1 << 18
_CELL_RAMP = (np.arange(CELL_SIZE, dtype=np.float32) + 0.5) / CELL_SIZE


def aggregate_frames(
    sums: Planes,
    weights: Planes,
    fallback: Planes,
    inactive: NDArray[np.bool_],
    extrapolation_factor: float,
    thread_pool: ThreadPool,
) -> Planes:
    """Return `aggregate_patches` of whole frames, which all have the same `inactive` cells."""
    result = np.empty(sums.shape, np.float32)
    out, *inputs = (
        planes.reshape(-1, *planes.shape[2:]) for planes in (result, sums, weights, fallback)
    )
    inactive = np.tile(inactive, (len(result), 1, 1))

    def aggregate_range(span: slice) -> None:
        sums, weights, fallback = (planes[span] for planes in inputs)
        aggregate_patches(
            sums, weights, fallback, inactive[span], FULL_WINDOW, extrapolation_factor, out[span]
        )

    thread_pool.map(aggregate_range, split_row_bands(out, SAMPLES_PER_TASK))
    return result


def aggregate_patches(
    sums: NDArray,
    weights: NDArray,
    fallback: NDArray,
    inactive: NDArray[np.bool_],
    window: Window,
    extrapolation_factor: float,
    out: NDArray,
) -> None:
    """Write `sums` / `weights` to `window` of `out`; sums[:, 0, 0] is the window's origin.

    All arrays are (planes, rows, columns). `fallback` is an earlier estimate with the shape of
    `out`, and the boolean cell grid `inactive` marks where it dominates. The result's difference
    from `fallback` is multiplied by 1 + `extrapolation_factor`.
    """
    size, origin = out[0][window].shape, tuple(span.start or 0 for span in window)
    grid_shape = (len(out), *(-(-side // CELL_SIZE) for side in out.shape[1:]))
    sums_cover_window = (
        sums.shape == weights.shape
        and len(sums) == len(out)
        and sums.shape[1] >= size[0]
        and sums.shape[2] >= size[1] >= CELL_SIZE
    )
    if not (sums_cover_window and fallback.shape == out.shape and inactive.shape == grid_shape):
        raise ValueError(
            f"sums of shape {sums.shape} don't match window {window} of shape {out.shape}"
        )
    arrays = map(np.ascontiguousarray, (sums, weights, fallback, inactive))
    inactive_rows = np.empty((2, size[1] + 3 * CELL_SIZE), np.float32)
    _aggregate_planes(
        *arrays, origin, size, _CELL_RAMP, to_float32(1 + extrapolation_factor), inactive_rows, out
    )


@compile_kernel
def _aggregate_planes(
    sums: NDArray,
    weights: NDArray,
    fallback: NDArray,
    inactive: NDArray,
    origin: tuple[int, int],
    size: tuple[int, int],
    ramp: NDArray,
    gain: float,
    inactive_rows: NDArray,
    out: NDArray,
) -> None:
    (height, width), pitch = size, sums.shape[2]
    top, left = origin
    last_cell_row = inactive.shape[1] - 1
    first_cell, ramp_offset = divmod(left - CELL_SIZE // 2, CELL_SIZE)
    for index in range(len(out) * height):
        plane_index, row = divmod(index, height)
        cell_row, row_in_cell = divmod(top + row - CELL_SIZE // 2, CELL_SIZE)
        # Interpolate horizontally in the cell rows above and below `row`.
        if row == 0 or row_in_cell == 0:
            for neighbor in range(2):
                cells = inactive[plane_index, min(max(cell_row + neighbor, 0), last_cell_row)]
                for step in range(width // CELL_SIZE + 2):
                    left_value = to_float32(cells[min(max(first_cell + step, 0), len(cells) - 1)])
                    right_value = to_float32(cells[min(first_cell + step + 1, len(cells) - 1)])
                    target = get_pointer(inactive_rows) + (
                        neighbor * inactive_rows.shape[1] + step * CELL_SIZE
                    )
                    store_vector(
                        target,
                        left_value + (right_value - left_value) * load_row(get_pointer(ramp)),
                    )
        lower_weight = INACTIVE_CELL_WEIGHT * ramp[row_in_cell]
        upper_row, lower_row = (
            get_pointer(inactive_rows) + ramp_offset,
            get_pointer(inactive_rows) + (inactive_rows.shape[1] + ramp_offset),
        )
        sums_offset = (plane_index * sums.shape[1] + row) * pitch
        plane_offset = (plane_index * out.shape[1] + top + row) * out.shape[2] + left
        for step in range(0, width, CELL_SIZE):
            column = min(step, width - CELL_SIZE)
            weight_sum, fallback_values = (
                load_row(get_pointer(weights) + (sums_offset + column)),
                load_row(get_pointer(fallback) + (plane_offset + column)),
            )
            fallback_weight = (
                load_row(upper_row + column) * (INACTIVE_CELL_WEIGHT - lower_weight)
                + load_row(lower_row + column) * lower_weight
            )
            correction = (
                load_row(get_pointer(sums) + (sums_offset + column)) - weight_sum * fallback_values
            ) / (weight_sum + fallback_weight + 1e-6)
            store_vector(
                get_pointer(out) + (plane_offset + column), fallback_values + gain * correction
            )
