"""Shrinkage of trajectories in a three-dimensional discrete cosine transform (DCT).

Each 8×8 block is read at the nearest whole pixel. The remaining subpixel shift is part of its
spatial transform, and is inverted exactly on the way back, so no frame is ever interpolated. A
mismatch between frames appears as large temporal coefficients, which are kept, so it leaves no
ghost.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.scratch import get_scratch_arrays
from denoise.kernels.simd import (
    ROW_LANES,
    Pointer,
    get_pointer,
    load_row,
    load_square,
    load_square_column,
    make_zero_square,
    select_min,
    store_block,
    store_vector,
    sum_lanes,
    to_float32,
)
from denoise.methods.interface import Planes
from denoise.methods.patch.aggregation import aggregate_frames
from denoise.methods.patch.algebra import multiply_matrices
from denoise.methods.patch.cosine import BLOCK_AREA, DCT_BASIS, compute_dct_variances
from denoise.methods.patch.flow_field import ONE
from denoise.methods.patch.passes import make_sine_window
from denoise.methods.patch.pyramid_level import (
    CELL_SIZE,
    PyramidLevel,
    from_cache_key,
    to_cache_key,
)
from denoise.methods.patch.subpixel import PHASE_COUNT, build_shift_matrices
from denoise.methods.patch.trajectories import (
    TemporalWindow,
    Trajectories,
    split_temporal_windows,
    track_blocks,
)
from denoise.transforms.cosine import build_dct_matrix

MAX_LENGTH = 16  # frames in a trajectory
VOLUME_SIZE = (MAX_LENGTH + 2) * BLOCK_AREA  # floats, with a block of padding at each end
BAND_HEIGHT = 128  # the rows in which the trajectories of one thread pool task start
BLOCK_WINDOW = make_sine_window(ROW_LANES)
# In squared thresholds: one strong coefficient must not protect its neighbours' noise.
MAX_NEIGHBOR_ENERGY = to_float32(2.5)


class _KernelTables(NamedTuple):
    # (PHASE_COUNT, 2, 8, 8): the transposes of the analysis and the windowed synthesis matrix.
    spatial: NDArray
    phase_variances: NDArray  # (PHASE_COUNT, 8): the noise gain of each analysis row
    temporal: NDArray  # (MAX_LENGTH + 1, MAX_LENGTH, MAX_LENGTH): the DCT of each length
    window: NDArray  # (8, 8)
    precisions: NDArray  # (8, 8): 1 / (threshold² · noise variance)
    # (2, 8): the weights of each coefficient's left and right neighbour, mirrored at the ends.
    horizontal_weights: NDArray
    spatial_pooling: float
    temporal_pooling: float
    mean_pooling: float
    mean_energy_factor: float
    squaring_count: int


@dataclass(frozen=True)
class TrajectoryShrinkage:
    """A step that scales each 3-D DCT coefficient by the gain q / (1 + q).

    q = E^(2^squaring_count). E is the pilot's coefficient over the threshold, squared, plus the
    same for its neighbours, weighted by `spatial_pooling` and `temporal_pooling`, and for the mean
    over all temporal frequencies, weighted by `mean_pooling`.
    """

    threshold: float  # in standard deviations of the coefficient's noise
    squaring_count: int  # 0 for the Wiener gain, up to 2 for nearly a hard threshold
    stride: int  # between blocks, in pixels
    length: int = 8  # of a trajectory, in frames
    frame_stride: int = 4  # between the frames in which trajectories start
    spatial_pooling: float = 0.0
    temporal_pooling: float = 0.0
    mean_pooling: float = 0.0
    frequency_slope: float = 0.0  # E is divided by 1 + slope·(sum of the two frequency indices) / 7
    mean_energy_factor: float = 1.0  # multiplies E in the temporal mean, which holds most signal
    shrink_pilot: bool = False  # shrink the pilot instead of the noisy planes, to steady it in time
    min_activity: float = 1.0  # trajectories that start in cells with at most this are skipped

    def __post_init__(self) -> None:
        if not (
            0 < self.stride <= ROW_LANES and 0 < self.frame_stride <= self.length <= MAX_LENGTH
        ):
            raise ValueError(
                f"expected 0 < stride <= 8 and 0 < frame_stride <= length <= 16, got "
                f"stride={self.stride}, frame_stride={self.frame_stride}, length={self.length}"
            )

    def run(self, level: PyramidLevel, pilot: Planes | None) -> Planes:
        """Return the shrunk planes, with gains from `pilot` or, if None, from the noisy blocks."""
        frame_count, _, height, width = level.noisy.shape
        inactive = level.find_inactive_cells(self.min_activity)
        fallback = level.get_fallback_estimate(pilot)
        if inactive.all():
            return fallback
        noisy, flow = np.ascontiguousarray(level.noisy), level.get_flow()
        guide = noisy if pilot is None else np.ascontiguousarray(pilot)
        noisy = guide if self.shrink_pilot else noisy
        sums, weights = get_scratch_arrays("totals", noisy.shape, noisy.shape)
        tables = [_build_tables(self, to_cache_key(covariance)) for covariance in level.covariances]

        def track_window(window: TemporalWindow) -> list[_Task]:
            trajectories = track_blocks(flow, (height, width), window, self.stride)
            return _split_bands(trajectories, window, inactive)

        def shrink_task(task: _Task) -> None:
            (workspace,) = get_scratch_arrays("block", (5, VOLUME_SIZE), zero_fill=False)
            plane_tables = tables[task.plane_index]
            _shrink_trajectories(
                noisy,
                guide,
                task.plane_index,
                task.trajectories,
                plane_tables,
                sums,
                weights,
                workspace,
            )

        windows = split_temporal_windows(
            frame_count, self.length, self.frame_stride, self.stride, 0.5 * (pilot is not None)
        )
        tasks = itertools.chain.from_iterable(level.thread_pool.map(track_window, windows))
        for batch in _schedule_tasks(list(tasks)):
            level.thread_pool.map(shrink_task, batch)
        return aggregate_frames(sums, weights, fallback, inactive, 0, level.thread_pool)


class _Task(NamedTuple):
    trajectories: Trajectories
    plane_index: int
    frames: range  # that it writes to, as are `rows`
    rows: range


def _split_bands(
    trajectories: Trajectories, window: TemporalWindow, inactive: NDArray[np.bool_]
) -> list[_Task]:
    """Return a task for each plane and band of rows, with the trajectories in its active cells."""
    tasks, frames = [], range(window.start, window.stop)
    for plane_index, is_inactive in enumerate(np.ascontiguousarray(inactive)):
        unused = Trajectories(*map(np.empty_like, trajectories))
        for top in range(0, len(is_inactive) * CELL_SIZE, BAND_HEIGHT):
            count, *row_bounds = _select_band(trajectories, is_inactive, top, unused)
            if count:
                selected = Trajectories(unused.headers[:count], unused.positions[:count])
                unused = Trajectories(unused.headers[count:], unused.positions[count:])
                tasks.append(_Task(selected, plane_index, frames, range(*row_bounds)))
    return tasks


def _schedule_tasks(tasks: list[_Task]) -> list[list[_Task]]:
    """Group `tasks` into batches whose members write to disjoint memory.

    The batches are the same for any number of threads, so the sums are rounded alike.
    """

    def is_overlapping(first: range, second: range) -> bool:
        return first.start < second.stop and second.start < first.stop

    batches: list[list[_Task]] = []
    for task in tasks:
        for batch in batches:
            if not any(
                is_overlapping(task.frames, other.frames)
                and is_overlapping(task.rows, other.rows)
                and task.plane_index == other.plane_index
                for other in batch
            ):
                batch.append(task)
                break
        else:
            batches.append([task])
    return batches


@functools.lru_cache(64)
def _build_tables(step: TrajectoryShrinkage, covariance_key: bytes) -> _KernelTables:
    analysis = DCT_BASIS @ build_shift_matrices(ROW_LANES)
    synthesis = np.linalg.inv(analysis) * BLOCK_WINDOW[:, None]
    temporal = np.zeros((MAX_LENGTH + 1, MAX_LENGTH, MAX_LENGTH))
    for length in range(1, MAX_LENGTH + 1):
        temporal[length, :length, :length] = build_dct_matrix(length)
    right_weights = np.r_[2, np.ones(ROW_LANES - 2), 0]
    slopes = 1 + step.frequency_slope * np.indices(DCT_BASIS.shape).sum(axis=0) / (ROW_LANES - 1)
    arrays = (
        np.stack([analysis.mT, synthesis.mT], axis=1),
        np.square(analysis).sum(axis=2),
        temporal,
        np.outer(BLOCK_WINDOW, BLOCK_WINDOW),
        1 / (step.threshold**2 * slopes * compute_dct_variances(from_cache_key(covariance_key))),
        np.array([right_weights[::-1], right_weights]),
    )
    factors = (
        step.spatial_pooling,
        step.temporal_pooling,
        step.mean_pooling,
        step.mean_energy_factor,
    )
    return _KernelTables._make(
        (
            *(np.ascontiguousarray(array, np.float32) for array in arrays),
            *map(to_float32, factors),
            step.squaring_count,
        )
    )


@compile_kernel
def _select_band(
    trajectories: Trajectories, is_inactive: NDArray, band_top: int, out: Trajectories
) -> tuple[int, int, int]:
    """Copy to `out` the `trajectories` that start in an active cell of the band at `band_top`.

    Return their count, and the start and stop of the rows that they cover.
    """
    headers, positions = trajectories
    count, low, high = 0, 1 << 30, 0
    for index in range(len(headers)):
        top, left = headers[index, 2], headers[index, 3]
        cell = (top + CELL_SIZE // 2) // CELL_SIZE, (left + CELL_SIZE // 2) // CELL_SIZE
        if not band_top <= top < band_top + BAND_HEIGHT or is_inactive[cell]:
            continue
        for field_index in range(headers.shape[1]):
            out.headers[count, field_index] = headers[index, field_index]
        for step in range(headers[index, 1]):
            for axis in range(2):
                out.positions[count, step, axis] = positions[index, step, axis]
            top = positions[index, step, 0] // PHASE_COUNT
            low, high = min(low, top), max(high, top + ROW_LANES)
        count += 1
    return count, low, high


@compile_kernel
def _shrink_trajectories(
    noisy: NDArray,
    pilot: NDArray,
    plane_index: int,
    trajectories: Trajectories,
    tables: _KernelTables,
    sums: NDArray,
    weights: NDArray,
    workspace: NDArray,
) -> None:
    """Add the shrunk, windowed blocks to `sums`, and their windowed weights to `weights`."""
    _, plane_count, height, width = noisy.shape
    is_guided = pilot.ctypes.data != noisy.ctypes.data
    frame_pitch = plane_count * height * width
    temporary = get_pointer(workspace)
    blocks, coefficients = temporary + VOLUME_SIZE, temporary + 2 * VOLUME_SIZE
    pilot_coefficients = temporary + 3 * VOLUME_SIZE if is_guided else coefficients
    for index in range(len(trajectories.headers)):
        first_frame, length = trajectories.headers[index, 0], trajectories.headers[index, 1]
        positions = trajectories.positions[index, :length]
        offset = first_frame * frame_pitch + plane_index * height * width
        temporal = get_pointer(tables.temporal) + length * MAX_LENGTH * MAX_LENGTH
        shape = (int(length), int(length), BLOCK_AREA)
        for is_pilot in range(1 + is_guided):
            source = get_pointer(pilot if is_pilot else noisy) + offset
            _analyze_blocks(source, frame_pitch, width, positions, tables, temporary, blocks)
            target = pilot_coefficients if is_pilot else coefficients
            multiply_matrices(temporal, MAX_LENGTH, 1, blocks, target, shape)
        clipped_energies = temporary + (4 * VOLUME_SIZE + BLOCK_AREA)
        _compute_energies(
            pilot_coefficients, positions, tables, temporary, blocks, clipped_energies
        )
        weight = _apply_gains(blocks, clipped_energies, temporary, length, tables, coefficients)
        multiply_matrices(temporal, 1, MAX_LENGTH, coefficients, blocks, shape)
        for step in range(length):
            y, x = positions[step, 0], positions[step, 1]
            block_offset = offset + step * frame_pitch + y // PHASE_COUNT * width + x // PHASE_COUNT
            target = get_pointer(sums) + block_offset
            synthesis = get_pointer(tables.spatial) + BLOCK_AREA
            block = make_zero_square()
            for tap in range(ROW_LANES):
                block += load_square_column(
                    blocks + (step * BLOCK_AREA + tap), ROW_LANES
                ) * load_row(synthesis + (x % PHASE_COUNT * 2 * BLOCK_AREA + tap * ROW_LANES))
            store_block(temporary, block * weight, ROW_LANES)
            block = load_square(target, width)
            for tap in range(ROW_LANES):
                block += load_square_column(
                    synthesis + (y % PHASE_COUNT * 2 * BLOCK_AREA + tap * ROW_LANES), 1
                ) * load_row(temporary + tap * ROW_LANES)
            store_block(target, block, width)
            target, window = get_pointer(weights) + block_offset, get_pointer(tables.window)
            block = load_square(target, width) + load_square(window, ROW_LANES) * weight
            store_block(target, block, width)


@compile_helper
def _analyze_blocks(
    frames: Pointer,
    frame_pitch: int,
    width: int,
    positions: NDArray,
    tables: _KernelTables,
    temporary: Pointer,
    out: Pointer,
) -> None:
    """Write the shifted 2-D DCT of the block at each of `positions` to `out`."""
    analysis = get_pointer(tables.spatial)
    for step in range(len(positions)):
        y, x = positions[step, 0], positions[step, 1]
        source = frames + (step * frame_pitch + y // PHASE_COUNT * width + x // PHASE_COUNT)
        block = make_zero_square()
        for tap in range(ROW_LANES):
            block += load_square_column(
                analysis + (y % PHASE_COUNT * 2 * BLOCK_AREA + tap * ROW_LANES), 1
            ) * load_row(source + tap * width)
        store_block(temporary + step * BLOCK_AREA, block, ROW_LANES)
    for step in range(len(positions)):
        matrix = analysis + positions[step, 1] % PHASE_COUNT * 2 * BLOCK_AREA
        block = make_zero_square()
        for tap in range(ROW_LANES):
            block += load_square_column(
                temporary + (step * BLOCK_AREA + tap), ROW_LANES
            ) * load_row(matrix + tap * ROW_LANES)
        store_block(out + step * BLOCK_AREA, block, ROW_LANES)


@compile_helper
def _compute_energies(
    coefficients: Pointer,
    positions: NDArray,
    tables: _KernelTables,
    temporary: Pointer,
    energies: Pointer,
    clipped_energies: Pointer,
) -> None:
    """Write (coefficient / threshold)², and a clipped copy that is mirrored by one block.

    `temporary` receives the mean of the clipped blocks, times `tables.mean_pooling`.
    """
    length, variances = len(positions), get_pointer(tables.phase_variances)
    row_variances = column_variances = load_row(variances) * 0
    for step in range(length):
        row_variances += load_row(variances + positions[step, 0] % PHASE_COUNT * ROW_LANES)
        column_variances += load_row(variances + positions[step, 1] % PHASE_COUNT * ROW_LANES)
    store_vector(temporary, to_float32(length) / row_variances)
    precisions = (
        load_square(get_pointer(tables.precisions), ROW_LANES)
        * (to_float32(length) / column_variances)
        * load_square_column(temporary, 1)
    )
    totals = make_zero_square()
    for offset in range(0, length * BLOCK_AREA, BLOCK_AREA):
        block = load_square(coefficients + offset, ROW_LANES)
        block = block * block * precisions
        store_block(energies + offset, block, ROW_LANES)
        block = select_min(block, MAX_NEIGHBOR_ENERGY)
        store_block(clipped_energies + offset, block, ROW_LANES)
        totals += block
    store_block(temporary, totals * (tables.mean_pooling / to_float32(length)), ROW_LANES)
    for target, source in ((-1, min(length - 1, 1)), (length, max(length - 2, 0))):
        block = load_square(clipped_energies + source * BLOCK_AREA, ROW_LANES)
        store_block(clipped_energies + target * BLOCK_AREA, block, ROW_LANES)


@compile_helper
def _apply_gains(
    energies: Pointer,
    clipped_energies: Pointer,
    mean_energies: Pointer,
    length: int,
    tables: _KernelTables,
    coefficients: Pointer,
) -> float:
    """Shrink `coefficients` in place, except their mean; return the inverse of the noise left."""
    left_weights = load_row(get_pointer(tables.horizontal_weights))
    right_weights = load_row(get_pointer(tables.horizontal_weights) + ROW_LANES)
    mean, squared_gains = coefficients[0], left_weights * 0
    for step in range(length):
        factor = ONE if step else tables.mean_energy_factor
        for row in range(0, BLOCK_AREA, ROW_LANES):
            offset = step * BLOCK_AREA + row
            center = clipped_energies + offset
            spatial_sum = (
                load_row(center + (-ROW_LANES if row else ROW_LANES))
                + load_row(center + (ROW_LANES if row < BLOCK_AREA - ROW_LANES else -ROW_LANES))
                + load_row(center + -1) * left_weights
                + load_row(center + 1) * right_weights
            )
            temporal_sum = load_row(center + -BLOCK_AREA) + load_row(center + BLOCK_AREA)
            ratio = factor * (
                load_row(energies + offset)
                + load_row(mean_energies + row)
                + spatial_sum * tables.spatial_pooling
                + temporal_sum * tables.temporal_pooling
            )
            if tables.squaring_count > 0:
                ratio *= ratio
            if tables.squaring_count > 1:
                ratio *= ratio
            gains = ONE - ONE / (ONE + ratio)
            squared_gains += gains * gains
            store_vector(coefficients + offset, load_row(coefficients + offset) * gains)
    coefficients[0] = mean
    return to_float32(length) / (ONE + sum_lanes(squared_gains))
