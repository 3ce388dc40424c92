"""Block matching: the search for the patches nearest to a reference patch."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper
from denoise.kernels.simd import (
    BLOCK_VECTORS,
    LANES,
    MASK_BITS,
    ROW_LANES,
    Pointer,
    count_set_bits,
    count_trailing_zeros,
    load_block,
    load_row,
    load_vector,
    mask_less_than,
    store_block,
    store_vector,
    to_float32,
)
from denoise.methods.patch.flow_field import HALF, ZERO, FlowField, track_point
from denoise.methods.patch.patch_buffer import (
    ROW_PITCH,
    correlate_in_place,
    correlate_patch,
    fill_range,
)

INVALID_DISTANCE = to_float32(1e30)  # the norm assigned to positions where no patch fits
MAX_THRESHOLD_ITERATIONS = 40  # after this many thresholds, ties are broken by scan order
GROUP_SHORTFALL_DIVISOR = 8  # a group of size n may have up to n // 8 fewer patches
FRAME_SHIFT = 32  # bits by which a candidate's frame index is shifted in its code


class SearchGeometry(NamedTuple):
    """The patch shape, search window and buffer layout of a search."""

    patch_depth: int  # in frames
    patch_height: int
    column_mask: int  # one bit for each patch column that is included in distances
    norm_taps: tuple[NDArray, NDArray]  # 1 for each row, and each column, that distances include
    frame_count: int  # of the search window, as are `row_count` and `column_count`
    row_count: int
    column_count: int
    frame_pitch: int  # floats between consecutive frames of a buffer
    # Each candidate's frame in the search window, << FRAME_SHIFT, plus its offset in that frame.
    candidate_codes: NDArray
    # Scratch (2, candidates // MASK_BITS + 1): bit masks and their start indices.
    match_masks: NDArray
    # Scratch (frame_count + patch_depth − 1, 3): the reference's row and column in each frame, and
    # the offset of the search window there.
    track: NDArray

    @classmethod
    def from_shapes(
        cls,
        patch_shape: tuple[int, ...],
        column_mask: int,
        window_shape: tuple[int, ...],
        extent: tuple[int, ...],
    ) -> SearchGeometry:
        """Build the geometry for a block of `extent`. All shapes are (frames, rows, columns)."""
        frame_pitch = ((max(extent[1], window_shape[1]) + 7 + patch_shape[1]) | 1) * ROW_PITCH
        frame_count = min(window_shape[0], extent[0] - patch_shape[0] + 1)
        taps, codes = _build_search_tables(
            patch_shape[1], column_mask, (frame_count, *window_shape[1:])
        )
        return cls(
            patch_shape[0],
            patch_shape[1],
            column_mask,
            taps,
            frame_count,
            window_shape[1],
            window_shape[2],
            frame_pitch,
            codes,
            np.zeros((2, codes.size // MASK_BITS + 1), np.int64),
            np.zeros((frame_count + patch_shape[0] - 1, 3), np.int64),
        )


class BlockMotion(NamedTuple):
    """The flow between the frames of a buffer, whose first pixel is at (`top`, `left`)."""

    flow: FlowField
    top: int
    left: int


@functools.lru_cache(256)
def _build_search_tables(
    patch_height: int, column_mask: int, window_shape: tuple[int, ...]
) -> tuple:
    taps = np.ones(patch_height), column_mask >> np.arange(ROW_LANES) & 1
    strides = np.array([1 << FRAME_SHIFT, ROW_PITCH, 1], np.int64)
    codes = np.einsum("i,i...", strides, np.indices(window_shape)).ravel()
    return tuple(axis_taps.astype(np.float32) for axis_taps in taps), codes


@compile_helper
def compute_patch_norms(
    buffer: Pointer, last_position: tuple[int, int, int], geometry: SearchGeometry, norms: Pointer
) -> None:
    """Write the squared norm of each patch slice of `buffer` to `norms`, which is initially zero.

    Rows and columns after `last_position` (frame, row, column) get INVALID_DISTANCE.
    """
    extent = (
        last_position[0] + geometry.patch_depth,
        last_position[1] + geometry.patch_height,
        last_position[2] + ROW_LANES,
    )
    for index in range(0, extent[0] * geometry.frame_pitch, LANES):
        store_vector(norms + index, load_vector(buffer + index) * load_vector(buffer + index))
    for axis, tap_stride in enumerate((ROW_PITCH, 1)):
        correlate_in_place(
            norms, geometry.norm_taps[axis], tap_stride, extent, geometry.frame_pitch
        )
    for frame_index in range(extent[0]):
        for row in range(max(last_position[1] + 1, geometry.row_count)):
            row_pointer = norms + (frame_index * geometry.frame_pitch + row * ROW_PITCH)
            fill_range(
                row_pointer,
                last_position[2] + 1 if row <= last_position[1] else 0,
                max(geometry.column_count, last_position[2] + 1),
                INVALID_DISTANCE,
            )


@compile_helper
def find_nearest_patches(
    buffer: Pointer,
    norms: Pointer,
    reference: tuple[int, int, int],
    last_position: tuple[int, int, int],
    geometry: SearchGeometry,
    motion: BlockMotion,
    threshold: float,
    offsets: NDArray,
    workspace: Pointer,
) -> tuple[int, float]:
    """Fill `offsets` (slices, patches) with the patch at `reference`, then its nearest patches.

    `reference` is (frame, row, column). The search window and the slices of a patch follow the
    flow. The group may be slightly smaller than `offsets`. Return the patch count and the squared
    distance that bounds the group, which is the initial `threshold` for the next search.
    `workspace` holds one float per candidate, plus one patch.
    """
    row_count, column_count, track = geometry.row_count, geometry.column_count, geometry.track
    first_frame = max(
        min(reference[0] - geometry.frame_count // 2, last_position[0] + 1 - geometry.frame_count),
        0,
    )
    reference_frame, slice_size = reference[0] - first_frame, geometry.patch_height * ROW_LANES
    row, column = _locate_search_windows(reference, first_frame, last_position, geometry, motion)

    # ‖candidate‖² − 2·reference·candidate has the same order as the distance, and costs one FMA per
    # pixel.
    distances, taps = workspace, workspace + geometry.candidate_codes.size
    for slice_index in range(geometry.patch_depth):
        source = buffer + (track[reference_frame + slice_index, 2] + row * ROW_PITCH + column)
        for row_index in range(geometry.patch_height):
            store_vector(
                taps + (slice_index * slice_size + row_index * ROW_LANES),
                load_row(source + row_index * ROW_PITCH) * -2,
            )
    for candidate_frame in range(geometry.frame_count):
        out = distances + candidate_frame * row_count * column_count
        for row_index in range(0, row_count, BLOCK_VECTORS):
            for column_index in range(0, column_count, LANES):
                source = norms + (row_index * ROW_PITCH + column_index)
                block = load_block(source + track[candidate_frame, 2], ROW_PITCH)
                for slice_index in range(1, geometry.patch_depth):
                    block += load_block(source + track[candidate_frame + slice_index, 2], ROW_PITCH)
                store_block(out + (row_index * column_count + column_index), block, column_count)
        for slice_index in range(geometry.patch_depth):
            correlate_patch(
                buffer + track[candidate_frame + slice_index, 2],
                taps + slice_index * slice_size,
                geometry.patch_height,
                geometry.column_mask,
                out,
                (row_count, column_count, column_count),
            )
    reference_index = (reference_frame * row_count + row) * column_count + column
    self_distance, distances[reference_index] = distances[reference_index], INVALID_DISTANCE

    threshold = _find_distance_threshold(
        distances, geometry.candidate_codes.size, self_distance, offsets.shape[1] - 1, threshold
    )
    codes = offsets[0]
    codes[0] = geometry.candidate_codes[reference_index]
    patch_count = _collect_matches(distances, self_distance + threshold, geometry, codes)
    for slice_index in range(geometry.patch_depth - 1, -1, -1):  # slice 0 overwrites `codes`
        for patch_index in range(patch_count):
            code = codes[patch_index]
            offsets[slice_index, patch_index] = track[(code >> FRAME_SHIFT) + slice_index, 2] + (
                code & (1 << FRAME_SHIFT) - 1
            )
    return patch_count, threshold


@compile_helper
def _locate_search_windows(
    reference: tuple[int, int, int],
    first_frame: int,
    last_position: tuple[int, int, int],
    geometry: SearchGeometry,
    motion: BlockMotion,
) -> tuple[int, int]:
    """Fill `geometry.track`, and return the reference's row and column within each window."""
    track, reference_index = geometry.track, reference[0] - first_frame
    max_top = max(last_position[1] + 1 - geometry.row_count, 0)
    max_left = max(last_position[2] + 1 - geometry.column_count, 0)
    # From a patch's corner in the buffer to its centre in the frame.
    y_offset = to_float32(motion.top + geometry.patch_height // 2)
    x_offset = to_float32(motion.left + ROW_LANES // 2)
    track[reference_index, 0], track[reference_index, 1] = reference[1], reference[2]
    for direction in (-1, 1):
        index = reference_index
        y, x = to_float32(reference[1]) + y_offset, to_float32(reference[2]) + x_offset
        while 0 <= index + direction < len(track):
            y, x, _ = track_point(motion.flow, first_frame + index, direction, y, x)
            index += direction
            track[index, 0] = int(min(max(ZERO, y - y_offset + HALF), to_float32(last_position[1])))
            track[index, 1] = int(min(max(ZERO, x - x_offset + HALF), to_float32(last_position[2])))
    # Near an edge, shift the windows of all slices of the reference alike, to keep them aligned.
    row, column = geometry.row_count // 2, geometry.column_count // 2
    for index in range(reference_index + geometry.patch_depth - 1, reference_index - 1, -1):
        row = track[index, 0] - min(max(track[index, 0] - row, 0), max_top)
        column = track[index, 1] - min(max(track[index, 1] - column, 0), max_left)
    for index in range(len(track)):
        top = min(max(track[index, 0] - row, 0), max_top)
        left = min(max(track[index, 1] - column, 0), max_left)
        track[index, 2] = (first_frame + index) * geometry.frame_pitch + top * ROW_PITCH + left
    return row, column


@compile_helper
def _collect_matches(
    distances: Pointer, limit: float, geometry: SearchGeometry, codes: NDArray
) -> int:
    """Write to codes[1:] the candidates with `distances` below `limit`; return the group's size.

    Neither loop branches on the data, because such branches would be mispredicted.
    """
    masks, starts = geometry.match_masks[0], geometry.match_masks[1]
    mask_count, patch_count = 0, 1
    for start in range(0, geometry.candidate_codes.size, MASK_BITS):
        mask = mask_less_than(distances + start, limit)
        masks[mask_count], starts[mask_count] = mask, start
        mask_count += mask != 0
        patch_count += count_set_bits(mask)
    patch_count = min(patch_count, codes.size)
    mask_index, mask = 0, masks[0]
    for patch_index in range(1, patch_count):
        codes[patch_index] = geometry.candidate_codes[
            starts[mask_index] + count_trailing_zeros(mask)
        ]
        mask &= mask - 1
        is_exhausted = int(mask == 0)
        mask_index += is_exhausted
        mask |= masks[mask_index] & -is_exhausted
    return patch_count


@compile_helper
def _find_distance_threshold(
    distances: Pointer,
    candidate_count: int,
    self_distance: float,
    target_count: int,
    threshold: float,
) -> float:
    """Return a threshold with about `target_count` distances below `self_distance` + threshold.

    No sort is needed: the result is bracketed from the initial `threshold`, and the bracket is
    narrowed by interpolation.
    """
    threshold = min(max(threshold, to_float32(1e-2)), to_float32(1e6))
    low, high, low_count, high_count = to_float32(0), INVALID_DISTANCE, 0, candidate_count
    target_root = np.sqrt(to_float32(target_count - target_count // GROUP_SHORTFALL_DIVISOR / 2))
    for _ in range(MAX_THRESHOLD_ITERATIONS):
        match_count = 0
        for start in range(0, candidate_count, MASK_BITS):
            match_count += count_set_bits(
                mask_less_than(distances + start, self_distance + threshold)
            )
        if match_count > target_count:
            high, high_count = threshold, match_count
        elif match_count < target_count - target_count // GROUP_SHORTFALL_DIVISOR:
            low, low_count = threshold, match_count
        else:
            return threshold
        if high == INVALID_DISTANCE:
            threshold *= to_float32(1.5 if match_count > 2 else 3)
        elif low == 0:
            threshold *= to_float32(0.7 if match_count < 8 * target_count else 0.4)
        else:  # counts grow faster than linearly, so interpolate their square roots
            low_root, high_root = np.sqrt(to_float32(low_count)), np.sqrt(to_float32(high_count))
            fraction = (target_root - low_root) / (high_root - low_root)
            threshold = low + (high - low) * min(max(fraction, to_float32(0.15)), to_float32(0.85))
    return threshold if high == INVALID_DISTANCE else high
