"""Trajectories: the positions of 8×8 blocks as the flow carries them through a few frames."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import R2_STEPS
from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.simd import ROW_LANES, to_float32
from denoise.methods.patch.flow_field import HALF, ZERO, FlowField, track_point
from denoise.methods.patch.subpixel import PHASE_COUNT

MAX_MISMATCH = to_float32(0.3)  # a trajectory ends at a larger one, as at an occlusion
MAX_OVERHANG = to_float32(1.5)  # pixels by which a block may leave the frame before it ends
PROBE_SPACING = 4  # of the rows and columns at which coverage is checked, as is the last
BLOCK_CENTER = to_float32(ROW_LANES / 2)


class TemporalWindow(NamedTuple):
    """A range of frames, with a core that its trajectories must cover."""

    start: int
    stop: int
    core_start: int
    core_stop: int
    grid_offset: tuple[int, int]  # of the blocks in the middle frame of the core, in pixels


class Trajectories(NamedTuple):
    # (trajectories, 4): the first frame and the frame count, and the row and column of the block
    # from which it was tracked.
    headers: NDArray[np.int32]
    # (trajectories, frames, 2): top left corners from the first frame on. The quotient by
    # PHASE_COUNT is the nearest pixel, and the remainder PHASE_COUNT // 2 means exactly that pixel.
    positions: NDArray[np.int32]


def split_temporal_windows(
    frame_count: int, length: int, core_length: int, stride: int, phase: float
) -> Iterator[TemporalWindow]:
    """Yield windows of `length` frames whose cores partition the frames.

    Each has another grid offset below `stride`, and `phase` shifts that sequence.
    """
    length, window_count = min(length, frame_count), -(-frame_count // core_length)
    bounds = [index * frame_count // window_count for index in range(window_count + 1)]
    for index, (core_start, core_stop) in enumerate(pairwise(bounds)):
        start = min(max((core_start + core_stop - length + 1) // 2, 0), frame_count - length)
        row, column = (int((index * step + phase) % 1 * stride) for step in R2_STEPS)
        yield TemporalWindow(start, start + length, core_start, core_stop, (row, column))


def track_blocks(
    flow: FlowField, size: tuple[int, ...], window: TemporalWindow, stride: int
) -> Trajectories:
    """Return the trajectories of a grid of blocks, `stride` pixels apart, in frames of `size`.

    More are started wherever those leave a gap in the window's core, as behind a moving object.
    """
    if window.stop > len(flow.cells) + 1 or min(size) < ROW_LANES:
        raise ValueError(f"can't track {window} in {len(flow.cells) + 1} frames of size {size}")
    is_covered = np.zeros(
        (
            window.core_stop - window.core_start,
            *(-(-(side - 1) // PROBE_SPACING) + 1 for side in size),
        ),
        bool,
    )
    capacity = is_covered.size + math.prod(side // stride + 3 for side in size)
    trajectories = Trajectories(
        np.empty((capacity, 4), np.int32),
        np.empty((capacity, window.stop - window.start, 2), np.int32),
    )
    count = _track_grid(flow, size, window, stride, is_covered, trajectories)
    return Trajectories(*(array[:count] for array in trajectories))


@compile_kernel
def _track_grid(
    flow: FlowField,
    size: tuple[int, int],
    window: TemporalWindow,
    stride: int,
    is_covered: NDArray,
    out: Trajectories,
) -> int:
    (height, width), count = size, 0
    first_row, first_column = window.grid_offset
    middle = (window.core_start + window.core_stop) // 2
    for top in range(first_row - stride * (first_row > 0), height - ROW_LANES + stride, stride):
        for left in range(
            first_column - stride * (first_column > 0), width - ROW_LANES + stride, stride
        ):
            _track_block(flow, size, window, (middle, top, left), is_covered, out, count)
            count += 1
    for core_index in range(len(is_covered)):
        for row in range(is_covered.shape[1]):
            for column in range(is_covered.shape[2]):
                if not is_covered[core_index, row, column]:
                    seed = (
                        window.core_start + core_index,
                        row * PROBE_SPACING - 2,
                        column * PROBE_SPACING - 2,
                    )
                    _track_block(flow, size, window, seed, is_covered, out, count)
                    count += 1
    return count


@compile_helper
def _track_block(
    flow: FlowField,
    size: tuple[int, int],
    window: TemporalWindow,
    seed: tuple[int, int, int],
    is_covered: NDArray,
    out: Trajectories,
    index: int,
) -> None:
    """Write the trajectory through `seed` (frame, top, left) to row `index` of `out`."""
    max_top, max_left = size[0] - ROW_LANES, size[1] - ROW_LANES
    seed_frame, top, left = seed[0], min(max(seed[1], 0), max_top), min(max(seed[2], 0), max_left)
    positions, length, first_frame = out.positions[index], 1, seed_frame
    positions[0, 0] = top * PHASE_COUNT + PHASE_COUNT // 2
    positions[0, 1] = left * PHASE_COUNT + PHASE_COUNT // 2
    for direction in (-1, 1):
        frame_index = seed_frame
        center_y, center_x = to_float32(top) + BLOCK_CENTER, to_float32(left) + BLOCK_CENTER
        while window.start <= frame_index + direction < window.stop:
            center_y, center_x, mismatch = track_point(
                flow, frame_index, direction, center_y, center_x
            )
            y = min(max(ZERO, center_y - BLOCK_CENTER), to_float32(max_top))
            x = min(max(ZERO, center_x - BLOCK_CENTER), to_float32(max_left))
            overhang = max(abs(center_y - BLOCK_CENTER - y), abs(center_x - BLOCK_CENTER - x))
            if not (mismatch <= MAX_MISMATCH and overhang < MAX_OVERHANG):
                break
            positions[length, 0] = int((y + HALF) * to_float32(PHASE_COUNT) + HALF)
            positions[length, 1] = int((x + HALF) * to_float32(PHASE_COUNT) + HALF)
            frame_index, length = frame_index + direction, length + 1
        if direction < 0:  # put the backward part in temporal order
            first_frame = frame_index
            for step in range(length // 2):
                other = length - 1 - step
                positions[step, 0], positions[other, 0] = positions[other, 0], positions[step, 0]
                positions[step, 1], positions[other, 1] = positions[other, 1], positions[step, 1]
    header = out.headers[index]
    header[0], header[1], header[2], header[3] = first_frame, length, top, left
    for frame_index in range(
        max(first_frame, window.core_start), min(first_frame + length, window.core_stop)
    ):
        position = positions[frame_index - first_frame]
        top, left = position[0] // PHASE_COUNT, position[1] // PHASE_COUNT
        first_row, first_column = -(-top // PROBE_SPACING), -(-left // PROBE_SPACING)
        probes = is_covered[frame_index - window.core_start]
        for row in range(first_row, len(probes) if top == max_top else first_row + 2):
            for column in range(
                first_column, probes.shape[1] if left == max_left else first_column + 2
            ):
                probes[row, column] = True
