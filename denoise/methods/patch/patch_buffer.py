"""Patch operations on a buffer: a padded copy of a block of frames, with rows ROW_PITCH apart.

A patch is 8 pixels wide, so that each of its rows is one vector. It is identified by the offset of
its first pixel in the buffer. It may have a slice in each of several frames, each with its own
offset. A group is a matrix with one patch per row.
"""

from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper
from denoise.kernels.simd import (
    BLOCK_VECTORS,
    LANES,
    ROW_LANES,
    Pointer,
    count_trailing_zeros,
    load_block,
    load_row,
    make_zero_block,
    store_block,
    store_vector,
)

ROW_PITCH = 21 * 16  # floats; an odd number of cache lines, so that rows don't evict each other
ALL_COLUMNS_MASK = 0b11111111


@compile_helper
def correlate_patch(
    buffer: Pointer,
    patch: Pointer,
    patch_height: int,
    column_mask: int,
    out: Pointer,
    shape: tuple[int, int, int],
) -> None:
    """Compute out[y, x] += Σ patch[i, j]·buffer[y + i, x + j], for columns j in `column_mask`.

    `shape` is the row count (a multiple of 8), column count (a multiple of 16) and pitch of `out`.
    `patch_height` is even.
    """
    row_count, column_count, pitch = shape
    for row in range(0, row_count, BLOCK_VECTORS):
        for column in range(0, column_count, LANES):
            target = out + (row * pitch + column)
            sums, remaining_mask = load_block(target, pitch), column_mask
            while remaining_mask:
                j = count_trailing_zeros(remaining_mask)
                remaining_mask &= remaining_mask - 1
                source, taps = buffer + (row * ROW_PITCH + column + j), patch + j
                for _ in range(patch_height // 4):  # four rows at a time share most of their loads
                    sums += taps[0] * load_block(source, ROW_PITCH)
                    sums += taps[ROW_LANES] * load_block(source + ROW_PITCH, ROW_PITCH)
                    sums += taps[2 * ROW_LANES] * load_block(source + 2 * ROW_PITCH, ROW_PITCH)
                    sums += taps[3 * ROW_LANES] * load_block(source + 3 * ROW_PITCH, ROW_PITCH)
                    source, taps = source + 4 * ROW_PITCH, taps + 4 * ROW_LANES
                if patch_height % 4:
                    sums += taps[0] * load_block(source, ROW_PITCH)
                    sums += taps[ROW_LANES] * load_block(source + ROW_PITCH, ROW_PITCH)
            store_block(target, sums, pitch)


@compile_helper
def correlate_in_place(
    buffer: Pointer, taps: NDArray, tap_stride: int, extent: tuple[int, int, int], frame_pitch: int
) -> None:
    """Replace buffer[i] by Σ taps[k]·buffer[i + k·tap_stride] within `extent`.

    `extent` is (frames, rows, columns), and frames are `frame_pitch` floats apart.
    """
    for frame_index in range(extent[0] if len(taps) > 1 else 0):
        for column in range(0, extent[2], LANES):
            for row in range(0, extent[1], BLOCK_VECTORS):
                pointer, sums = (
                    buffer + (frame_index * frame_pitch + row * ROW_PITCH + column),
                    make_zero_block(),
                )
                for tap_index in range(len(taps)):
                    sums += taps[tap_index] * load_block(
                        pointer + tap_index * tap_stride, ROW_PITCH
                    )
                store_block(pointer, sums, ROW_PITCH)


@compile_helper
def gather_patches(
    buffer: Pointer, offsets: NDArray, patch_height: int, pitch: int, group: Pointer, mean: Pointer
) -> None:
    """Write the mean of the slices at `offsets` to `mean`, and the centered slices to `group`.

    `pitch` is the number of floats between the rows of `group`.
    """
    for row in range(0, patch_height, 2):
        source, column = buffer + row * ROW_PITCH, row * ROW_LANES
        upper, lower = load_row(source + offsets[0]), load_row(source + (offsets[0] + ROW_PITCH))
        upper_sum = lower_sum = upper * 0
        # Summing differences keeps the mean of a constant area exact.
        for patch_index in range(offsets.size):
            upper_sum += load_row(source + offsets[patch_index]) - upper
            lower_sum += load_row(source + (offsets[patch_index] + ROW_PITCH)) - lower
        upper, lower = upper + upper_sum / offsets.size, lower + lower_sum / offsets.size
        store_vector(mean + column, upper)
        store_vector(mean + (column + ROW_LANES), lower)
        for patch_index in range(offsets.size):
            target = group + (patch_index * pitch + column)
            store_vector(target, load_row(source + offsets[patch_index]) - upper)
            store_vector(
                target + ROW_LANES, load_row(source + (offsets[patch_index] + ROW_PITCH)) - lower
            )


@compile_helper
def scatter_patches(
    group: Pointer,
    mean: Pointer,
    weights: Pointer,
    offsets: NDArray,
    patch_height: int,
    pitch: int,
    window: Pointer,
    slice_weight: float,
    sums: Pointer,
    weight_impulses: Pointer,
) -> None:
    """Add the slices `group` + `mean`, times their weights and `window`, to `sums` at `offsets`.

    Each weight is also added to `weight_impulses` at its slice's last pixel. Correlating
    `weight_impulses` with the window then gives the total weight of every pixel.
    """
    last_pixel = (patch_height - 1) * ROW_PITCH + ROW_LANES - 1
    # Consecutive patches overlap, and a load just after an overlapping store would stall.
    for phase in range(4):
        for patch_index in range(phase, offsets.size, 4):
            source, offset = group + patch_index * pitch, offsets[patch_index]
            weight = weights[patch_index] * slice_weight
            for first_row in range(0, patch_height, 2):
                for row in (first_row, first_row + 1):
                    pixel_index, target = row * ROW_LANES, sums + (offset + row * ROW_PITCH)
                    values = (
                        load_row(source + pixel_index) + load_row(mean + pixel_index)
                    ) * load_row(window + pixel_index)
                    store_vector(target, load_row(target) + weight * values)
            weight_impulses[offset + last_pixel] += weight


@compile_helper
def fill_range(values: Pointer, start: int, stop: int, value: float) -> None:
    for index in range(start, stop):
        values[index] = value
