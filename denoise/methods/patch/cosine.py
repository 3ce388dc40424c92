"""A cheap pilot: shrinkage of overlapping 8×8 blocks in the discrete cosine transform (DCT)."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import split_axis
from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.scratch import get_scratch_arrays
from denoise.kernels.simd import (
    LANES,
    ROW_LANES,
    get_pointer,
    load_row,
    load_square,
    load_square_column,
    load_vector,
    make_zero_square,
    store_block,
    store_vector,
    sum_lanes,
    to_float32,
)
from denoise.methods.interface import Planes
from denoise.methods.patch.aggregation import aggregate_patches
from denoise.methods.patch.algebra import multiply_matrices, transpose_matrix
from denoise.methods.patch.passes import (
    compute_patch_covariance,
    get_task_height_factor,
    make_sine_window,
)
from denoise.methods.patch.pyramid_level import (
    CELL_SIZE,
    PyramidLevel,
    from_cache_key,
    to_cache_key,
)
from denoise.transforms import cosine

TASK_SHAPE = (128, 512)  # the maximum rows and columns of a thread pool task in a small frame
BLOCK_AREA = ROW_LANES * ROW_LANES
DCT_BASIS = cosine.build_dct_matrix(ROW_LANES)


@dataclass(frozen=True)
class CosineShrinkage:
    """A step that scales each DCT coefficient by the gain q / (1 + q).

    q = (pilot coefficient / threshold)^(2·2^squaring_count). A `squaring_count` of 0 gives the
    Wiener gain, and 2 approximates a hard threshold.
    """

    threshold: float  # in standard deviations of the coefficient's noise
    squaring_count: int
    stride: int
    grid_offset: int = 0  # of the block grid, in pixels; less than `stride`
    # Shrink the pilot instead of the noisy planes, to remove its residual noise.
    shrink_pilot: bool = False
    min_activity: float = 1.0  # blocks in cells with at most this activity are skipped

    def __post_init__(self) -> None:
        if not 0 <= self.grid_offset < self.stride <= ROW_LANES:
            raise ValueError(
                f"expected 0 <= grid_offset < stride <= 8, "
                f"got grid_offset={self.grid_offset}, stride={self.stride}"
            )

    def run(self, level: PyramidLevel, pilot: Planes | None) -> Planes:
        """Return the shrunk planes, with gains from `pilot` or, if None, from the noisy blocks."""
        frame_count, plane_count, height, width = level.noisy.shape
        images = (
            [level.noisy]
            if pilot is None
            else [pilot]
            if self.shrink_pilot
            else [level.noisy, pilot]
        )
        images = [np.ascontiguousarray(image, np.float32) for image in images]
        inactive, fallback = (
            level.find_inactive_cells(self.min_activity),
            np.ascontiguousarray(level.get_fallback_estimate(pilot)),
        )
        result = np.empty(level.noisy.shape, np.float32)

        def shrink_region(task: tuple[int, int, tuple, tuple]) -> None:
            (
                frame_index,
                plane_index,
                (rows, row_starts, cell_rows),
                (columns, column_starts, cell_columns),
            ) = task
            out = result[frame_index, plane_index]
            active = ~inactive[plane_index].take(cell_rows, 0).take(cell_columns, 1)
            if not active.any():
                out[rows, columns] = fallback[frame_index, plane_index, rows, columns]
                return
            size = rows.stop - rows.start, columns.stop - columns.start
            pitch = (-(-(size[1] + 2 * ROW_LANES) // 16) | 1) * 16
            buffers, workspace = get_scratch_arrays(
                "block",
                (len(images) + 2, size[0] + 2 * ROW_LANES, pitch),
                (5, ROW_LANES, pitch),
                zero_fill=False,
            )
            buffers[-2:].view(np.uint8).fill(0)
            for buffer, image in zip(buffers, images, strict=False):
                plane = image[frame_index, plane_index]
                _copy_with_mirror_padding(plane, rows.start, columns.start, size[1], buffer)
            tables = _build_kernel_tables(
                self.threshold, to_cache_key(level.covariances[plane_index])
            )
            _shrink_blocks(
                buffers, tables, row_starts, column_starts, active, self.squaring_count, workspace
            )
            sums, weights = (
                buffers[-2:]
                .reshape(2, -1)[:, ROW_LANES * pitch + ROW_LANES :][:, : size[0] * pitch]
                .reshape(2, 1, -1, pitch)
            )
            aggregate_patches(
                sums,
                weights,
                fallback[frame_index, plane_index, None],
                inactive[plane_index, None],
                (rows, columns),
                0,
                out[None],
            )

        task_shape = TASK_SHAPE[0] * get_task_height_factor(level), TASK_SHAPE[1]
        grids = (
            _build_block_grid(side, max_length, self.stride, self.grid_offset)
            for side, max_length in zip((height, width), task_shape, strict=True)
        )
        level.thread_pool.map(
            shrink_region, itertools.product(range(frame_count), range(plane_count), *grids)
        )
        return result


@functools.lru_cache(256)
def _build_block_grid(
    length: int, max_length: int, stride: int, grid_offset: int
) -> list[tuple[slice, NDArray, NDArray]]:
    """Split an axis into tasks of (span, block starts from span.start − 8, cell indices)."""
    segments = []
    for _, span, _ in split_axis(length, max_length, 0):
        starts = np.arange(
            (grid_offset - span.start) % stride, span.stop - span.start + ROW_LANES, stride
        )
        segments.append(
            (
                span,
                starts,
                np.clip(starts + span.start - ROW_LANES // 2, 0, length - 1) // CELL_SIZE,
            )
        )
    return segments


def compute_dct_variances(covariance: NDArray) -> NDArray:
    """Return the (8, 8) noise variances of a block's DCT coefficients."""
    if covariance.size == 1:
        return np.full((ROW_LANES, ROW_LANES), covariance.max())
    basis_2d = np.kron(DCT_BASIS, DCT_BASIS)
    variances = (basis_2d @ compute_patch_covariance(covariance, ROW_LANES)) * basis_2d
    return variances.sum(axis=1).reshape(ROW_LANES, ROW_LANES)


@functools.lru_cache(64)
def _build_kernel_tables(threshold: float, covariance_key: bytes) -> NDArray[np.float32]:
    """Return the 8×8 tables of `_shrink_blocks`: basis, synthesis, precisions, DC bias, window."""
    window = make_sine_window(ROW_LANES)
    precisions = 1 / (threshold**2 * compute_dct_variances(from_cache_key(covariance_key)).T)
    dc_bias = np.zeros((ROW_LANES, ROW_LANES))
    # Puts the DC coefficient far above the threshold, preserving the block's mean.
    dc_bias[0, 0] = 1e3
    tables = [DCT_BASIS, DCT_BASIS * window, precisions, dc_bias, np.tile(window, (ROW_LANES, 1))]
    return np.array(tables, np.float32)


@compile_kernel
def _copy_with_mirror_padding(
    plane: NDArray, top: int, left: int, width: int, buffer: NDArray
) -> None:
    """Fill `buffer` with a window of `plane` and an 8-pixel halo, mirrored at the plane's edges."""
    first_column, stop_column = left - ROW_LANES, left + width + ROW_LANES
    for row in range(len(buffer)):
        source = get_pointer(plane[_mirror_index(top - ROW_LANES + row, len(plane))])
        target = get_pointer(buffer[row]) + -first_column
        for column in range(max(first_column, 0), min(stop_column, plane.shape[1])):
            target[column] = source[column]
        for start, stop in ((first_column, 0), (plane.shape[1], stop_column)):
            for column in range(start, stop):
                target[column] = source[_mirror_index(column, plane.shape[1])]


@compile_helper
def _mirror_index(index: int, length: int) -> int:
    return max(-1 - index, min(index, 2 * length - 1 - index))


@compile_kernel
def _shrink_blocks(
    buffers: NDArray,
    tables: NDArray,
    row_starts: NDArray,
    column_starts: NDArray,
    active: NDArray,
    squaring_count: int,
    workspace: NDArray,
) -> None:
    """Accumulate the shrunk, windowed blocks and their weights in the last two `buffers`.

    `buffers` holds the input, an optional pilot, the sums and the weights. The vertical transforms
    are computed once per row of blocks. That row is then transposed, so that the horizontal
    transforms also operate on whole vectors.
    """
    buffer_count, row_count, column_count = buffers.shape
    buffer_size, band_size = row_count * column_count, ROW_LANES * column_count
    sums = get_pointer(buffers) + (buffer_count - 2) * buffer_size
    weights = sums + buffer_size
    basis = get_pointer(tables)
    synthesis, precisions, dc_bias, window = (
        basis + BLOCK_AREA,
        basis + 2 * BLOCK_AREA,
        basis + 3 * BLOCK_AREA,
        basis + 4 * BLOCK_AREA,
    )
    temporary = get_pointer(workspace)
    vertical_coefficients, result, band_weights = (
        temporary + band_size,
        temporary + 3 * band_size,
        temporary + 4 * band_size,
    )
    for row_index, top in enumerate(row_starts):
        has_active_block = False
        for column_index in range(len(column_starts)):
            has_active_block |= active[row_index, column_index]
        if not has_active_block:
            continue
        for image_index in range(buffer_count - 2):
            multiply_matrices(
                basis,
                ROW_LANES,
                1,
                get_pointer(buffers) + (image_index * buffer_size + top * column_count),
                temporary,
                (ROW_LANES, ROW_LANES, column_count),
            )
            transpose_matrix(
                temporary, vertical_coefficients + image_index * band_size, ROW_LANES, column_count
            )
        for index in range(band_size + column_count):
            result[index] = 0
        for column_index, left in enumerate(column_starts):
            if not active[row_index, column_index]:
                continue
            block = make_zero_square()
            for tap_index in range(ROW_LANES):
                block += load_square_column(basis + tap_index, ROW_LANES) * load_row(
                    vertical_coefficients + (left + tap_index) * ROW_LANES
                )
            pilot_block = block
            if buffer_count > 3:
                pilot_block = make_zero_square()
                for tap_index in range(ROW_LANES):
                    row = load_row(
                        vertical_coefficients + (band_size + (left + tap_index) * ROW_LANES)
                    )
                    pilot_block += load_square_column(basis + tap_index, ROW_LANES) * row
            ratio = pilot_block * pilot_block * load_square(precisions, ROW_LANES) + load_square(
                dc_bias, ROW_LANES
            )
            for _ in range(squaring_count):
                ratio *= ratio
            gains = 1 - 1 / (1 + ratio)
            weight = to_float32(1) / sum_lanes(gains * gains)
            store_block(temporary, block * gains, ROW_LANES)
            block = make_zero_square()
            for tap_index in range(ROW_LANES):
                block += load_square_column(synthesis + tap_index * ROW_LANES, 1) * load_row(
                    temporary + tap_index * ROW_LANES
                )
            target = result + left * ROW_LANES
            store_block(target, load_square(target, ROW_LANES) + weight * block, ROW_LANES)
            store_vector(
                band_weights + left, load_row(band_weights + left) + weight * load_row(window)
            )
        transpose_matrix(result, temporary, column_count, ROW_LANES)
        multiply_matrices(
            synthesis, 1, ROW_LANES, temporary, result, (ROW_LANES, ROW_LANES, column_count)
        )
        for row in range(ROW_LANES):
            for column in range(0, column_count, LANES):
                offset = (top + row) * column_count + column
                store_vector(
                    sums + offset,
                    load_vector(sums + offset)
                    + load_vector(result + (row * column_count + column)),
                )
                store_vector(
                    weights + offset,
                    load_vector(weights + offset)
                    + window[row] * load_vector(band_weights + column),
                )
