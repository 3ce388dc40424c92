"""One pass of group filtering: split the planes into blocks, run the kernel and aggregate."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import split_axis
from denoise.kernels.jit import compile_kernel
from denoise.kernels.resample import transpose_planes
from denoise.kernels.scratch import get_scratch_arrays
from denoise.kernels.simd import ROW_LANES, allocate_aligned, to_float32
from denoise.kernels.thread_pool import make_ordered_consumer
from denoise.methods.interface import Planes
from denoise.methods.patch.aggregation import aggregate_frames
from denoise.methods.patch.block_buffers import add_accumulators, fill_buffers
from denoise.methods.patch.estimator import GroupFilter
from denoise.methods.patch.flow_field import FlowField
from denoise.methods.patch.groups import compute_scratch_size, denoise_groups
from denoise.methods.patch.matching import BlockMotion, SearchGeometry
from denoise.methods.patch.patch_buffer import ALL_COLUMNS_MASK, ROW_PITCH
from denoise.methods.patch.pyramid_level import (
    CELL_SIZE,
    MIN_PLANE_SIZE,
    PyramidLevel,
    from_cache_key,
    to_cache_key,
)

# The frames, rows and columns that the reference patches of one thread pool task span.
TASK_SHAPE = (24, 128, 256)
# With flow, the columns of a task, and the pixels by which its groups may follow the motion.
MOVING_TASK_WIDTH, MAX_MOTION_MARGIN = 208, 40
MAX_BUFFER_WIDTH = ROW_PITCH - 16  # leaves room for a vector that starts at the last column
ROWS_PER_HEIGHT_FACTOR, MAX_HEIGHT_FACTOR = 300, 3  # see `get_task_height_factor`
MIN_PIXELS_TO_SPLIT = 20_000  # a stack with more pixels is split into at least two blocks
# A pilot is smooth, so four columns suffice for matching. They give a lower error than all eight,
# since the patch selection then depends less on the pilot's own errors.
HALF_COLUMNS_MASK = 0b10100101


class _Contribution(NamedTuple):
    """The sums and weights of one block, with its `origin` and `extent` (frames, rows, columns)."""

    accumulators: NDArray
    origin: tuple[int, ...]
    extent: tuple[int, ...]


@dataclass(frozen=True)
class GroupPass:
    """A step that filters groups of similar patches, 8 pixels wide; `estimator` has the formula.

    In the field comments, the residual is the noisy planes minus the pilot.
    """

    patch_height: int  # even, and at most 16
    group_size: int  # a multiple of 8, or of 16 if `filter_patch_axis`
    # Vertical and horizontal spacing of reference patches; at most the patch size.
    stride: tuple[int, int]
    # The search window's rows (a multiple of 8) and columns (16, 32 or 48).
    search_size: tuple[int, int]
    ridge: float  # λ
    # Coefficients of T in powers of R, highest first; the default is the Wiener filter.
    polynomial: tuple[float, ...] = (-1, 1)
    filter_patch_axis: bool = False  # combine the group's patches rather than each patch's pixels
    input_residual_weight: float = 1.0  # the input is pilot + weight·residual
    extrapolation_factor: float = 0.0  # the result is extrapolated by factor·(result − pilot)
    transposed: bool = False  # process the transposed image, which swaps the patch's axes
    matching_residual_weight: float = 0.0  # patches are matched on pilot + weight·residual
    match_half_columns: bool = False  # use HALF_COLUMNS_MASK even without a pilot
    # Added to a patch's residual noise variance, which bounds its weight.
    variance_floor: float = 0.02
    window_exponent: float = 0.5  # of the sine window that weights patches in aggregation
    min_activity: float = 1.0  # references in cells with at most this activity are skipped
    patch_depth: int = 1  # in frames
    frame_stride: int = 1
    search_frame_count: int = 1

    def __post_init__(self) -> None:
        """Validate the geometry, since the kernel uses whole vectors and checks no bounds."""
        row_count, column_count = self.search_size
        validity = {
            "patch_height": self.patch_height in range(2, MIN_PLANE_SIZE + 1, 2),
            "group_size": self.group_size > 0
            and self.group_size % (16 if self.filter_patch_axis else 8) == 0,
            "stride": 0 < self.stride[0] <= self.patch_height and 0 < self.stride[1] <= ROW_LANES,
            "search_size": row_count > 0 and row_count % 8 == 0 and column_count in (16, 32, 48),
            "polynomial": len(self.polynomial) > 1,
            "frame_stride": 0 < self.frame_stride <= self.patch_depth,
            "search_frame_count": self.search_frame_count > 0,
        }
        for name in (name for name, is_valid in validity.items() if not is_valid):
            raise ValueError(f"invalid group pass geometry: {name}={getattr(self, name)}")

    def run(self, level: PyramidLevel, pilot: Planes | None) -> Planes:
        """Return a new estimate of `level.noisy`, with groups fitted to `pilot` if it is given."""
        if self.transposed:
            untransposed_pass = replace(self, transposed=False)
            if pilot is None:
                return transpose_planes(untransposed_pass.run(level.transpose(), None))
            return transpose_planes(
                untransposed_pass.run(level.transpose(guided=True), transpose_planes(pilot))
            )
        frame_count, _, height, width = level.noisy.shape
        if frame_count < self.patch_depth:
            return replace(self, patch_depth=frame_count, frame_stride=1).run(level, pilot)
        if height < self.patch_height:
            raise ValueError(f"planes of shape {level.noisy.shape} are smaller than one patch")
        # Blocks are taller if references are sparse, and shorter if they span several frames.
        block_height = (
            TASK_SHAPE[1]
            * (2 if self.stride[0] > ROW_LANES else 1)
            // (2 if frame_count > 1 else 1)
        )
        block_height *= get_task_height_factor(level)
        # Split even a small stack, so that two threads can work on it.
        if 1 < frame_count <= TASK_SHAPE[0] and frame_count * height * width > MIN_PIXELS_TO_SPLIT:
            block_height = min(block_height, max(-(-height // 2), MIN_PLANE_SIZE))
        references = itertools.product(
            _split_reference_starts(
                frame_count, self.patch_depth, self.frame_stride, TASK_SHAPE[0]
            ),
            _split_reference_starts(height, self.patch_height, self.stride[0], block_height),
            _split_reference_starts(
                width, ROW_LANES, self.stride[1], MOVING_TASK_WIDTH if level.flow else TASK_SHAPE[2]
            ),
        )
        inactive, fallback = (
            level.find_inactive_cells(self.min_activity),
            level.get_fallback_estimate(pilot),
        )
        if inactive.all():
            return fallback
        group_filter = _build_group_filter(self, tuple(map(to_cache_key, level.covariances)))
        level = replace(level, noisy=np.ascontiguousarray(level.noisy, np.float32))
        pilot = None if pilot is None else np.ascontiguousarray(pilot, np.float32)
        sums, weights = get_scratch_arrays("totals", level.noisy.shape, level.noisy.shape)

        def accumulate_block(contribution: _Contribution | None) -> None:
            if contribution:
                add_accumulators(*contribution, sums, weights)

        # In order, so that rounding doesn't depend on the threads.
        submit_block = make_ordered_consumer(accumulate_block, _copy_from_scratch_buffer)

        def process_block(task: tuple[int, Sequence[NDArray]]) -> None:
            submit_block(
                task[0], self._denoise_block(level, pilot, inactive, group_filter, task[1])
            )

        level.thread_pool.map(process_block, enumerate(references))
        factor = 0 if pilot is None else self.extrapolation_factor
        return aggregate_frames(sums, weights, fallback, inactive, factor, level.thread_pool)

    def _denoise_block(
        self,
        level: PyramidLevel,
        pilot: Planes | None,
        inactive: NDArray,
        group_filter: GroupFilter,
        references: Sequence[NDArray],
    ) -> _Contribution | None:
        """Return the contribution of the groups of `references`, unless all are inactive."""
        frames, rows, columns = references
        active = ~inactive.take((rows + self.patch_height // 2) // CELL_SIZE, 1).take(
            (columns + ROW_LANES // 2) // CELL_SIZE, 2
        )
        plane_count, top, bottom, left, right = _find_bounds(active)
        if not plane_count:
            return None
        references = frames, rows[top:bottom], columns[left:right]
        active = np.ascontiguousarray(active[:plane_count, top:bottom, left:right])
        frame_count, _, *size = level.noisy.shape
        patch_shape, window_shape = (
            (self.patch_depth, self.patch_height, ROW_LANES),
            (self.search_frame_count, *self.search_size),
        )
        search_spans = list(
            map(
                _compute_search_span,
                references,
                window_shape,
                patch_shape,
                (frame_count, *size),
                strict=True,
            )
        )
        flow = level.get_flow().select_frames(search_spans[0])
        if level.flow:
            search_spans[1:] = self._add_motion_margins(flow, search_spans[1:], size)
        origin = tuple(span.start for span in search_spans)
        extent = tuple(span.stop - span.start for span in search_spans)
        is_guide_smooth = pilot is not None and self.matching_residual_weight <= 0
        column_mask = (
            HALF_COLUMNS_MASK if is_guide_smooth or self.match_half_columns else ALL_COLUMNS_MASK
        )
        geometry = SearchGeometry.from_shapes(patch_shape, column_mask, window_shape, extent)
        buffer_shape = (
            len(active),
            extent[0] + self.patch_depth - 1,
            geometry.frame_pitch // ROW_PITCH,
            ROW_PITCH,
        )
        # The input, the pilot, and the guide for matching. Equal ones share a buffer.
        residual_weights = [0.0] if pilot is None else [self.input_residual_weight, 0.0]
        if pilot is not None and self.matching_residual_weight:
            residual_weights.append(self.matching_residual_weight)
        buffers, accumulators, workspace = get_scratch_arrays(
            "block",
            (len(residual_weights), *buffer_shape),
            (2, *buffer_shape),
            (compute_scratch_size(buffer_shape, geometry, group_filter),),
            zero_fill=False,
        )
        for array in (accumulators, workspace[: buffers[0, 0].size]):
            array.view(np.uint8).fill(0)  # filling bytes is fastest
        fill_buffers(
            level.noisy,
            level.noisy if pilot is None else pilot,
            np.array(residual_weights, np.float32),
            origin,
            extent,
            buffers,
        )
        local_references = tuple(
            starts - span.start for starts, span in zip(references, search_spans, strict=True)
        )
        windows = _build_patch_windows(patch_shape, self.window_exponent)
        denoise_groups(
            buffers[0],
            buffers[int(pilot is not None)],
            buffers[-1],
            extent,
            local_references,
            active,
            geometry,
            BlockMotion(flow, search_spans[1].start, search_spans[2].start),
            group_filter,
            windows,
            accumulators,
            workspace,
            np.empty((self.patch_depth, self.group_size), np.int64),
            np.zeros(buffers[0, 0].size, np.uint8),
        )
        return _Contribution(accumulators, origin, extent)

    def _add_motion_margins(
        self, flow: FlowField, spans: Sequence[slice], size: Sequence[int]
    ) -> list[slice]:
        """Return the row and column `spans`, widened by the motion within a search's frames."""
        cell_size = CELL_SIZE * flow.scale
        cell_spans = [
            slice(int(span.start / cell_size), int(span.stop / cell_size) + 1, 2) for span in spans
        ]
        speeds = abs(flow.cells[:, :2, *cell_spans]).mean(axis=(2, 3)).max(axis=0, initial=0)
        distances = flow.scale * speeds * (self.search_frame_count // 2 + self.patch_depth - 1)
        limits = MAX_MOTION_MARGIN, (MAX_BUFFER_WIDTH - (spans[1].stop - spans[1].start)) // 2
        margins = np.fmin(distances.round(), limits).astype(int).tolist()
        return [
            slice(max(span.start - margin, 0), min(span.stop + margin, side))
            for span, margin, side in zip(spans, margins, size, strict=True)
        ]


def _copy_from_scratch_buffer(contribution: _Contribution | None) -> _Contribution | None:
    return contribution and contribution._replace(accumulators=contribution.accumulators.copy())


@functools.lru_cache(64)
def _build_group_filter(step: GroupPass, covariance_keys: tuple[bytes, ...]) -> GroupFilter:
    pixel_count = step.patch_depth * step.patch_height * ROW_LANES
    size = step.group_size if step.filter_patch_axis else pixel_count
    is_white = step.filter_patch_axis or all(
        from_cache_key(key).size == 1 for key in covariance_keys
    )
    matrices = [
        np.eye(size) * covariance.max()
        if is_white
        else np.kron(
            np.eye(step.patch_depth), compute_patch_covariance(covariance, step.patch_height)
        )
        for covariance in map(from_cache_key, covariance_keys)
    ]
    ridge_matrices = _to_aligned_float32(
        np.array(matrices) * step.ridge * step.input_residual_weight**2
    )
    polynomial, identity = _to_aligned_float32(step.polynomial), _to_aligned_float32(np.eye(size))
    return GroupFilter(
        pixel_count,
        step.group_size,
        step.filter_patch_axis,
        is_white,
        to_float32(step.variance_floor),
        polynomial,
        ridge_matrices,
        identity,
    )


def get_task_height_factor(level: PyramidLevel) -> int:
    """Return the factor on a task's rows. A tall frame has larger tasks, as each holds the GIL."""
    frame_count, _, height, _ = level.noisy.shape
    factor = min(max(height // ROWS_PER_HEIGHT_FACTOR, 1), MAX_HEIGHT_FACTOR)
    return factor if frame_count == 1 else 1


def compute_patch_covariance(covariance: NDArray, height: int) -> NDArray:
    """Return Λ, the positive definite noise covariance of the pixels of a `height`×8 patch.

    `covariance` is the noise autocovariance by lag.
    """
    padding = max(height, ROW_LANES)
    padded, center = np.pad(covariance, padding), padding + len(covariance) // 2
    rows, columns = np.divmod(np.arange(height * ROW_LANES), ROW_LANES)
    matrix = padded[center + rows - rows[:, None], center + columns - columns[:, None]]
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * np.maximum(eigenvalues, 1e-3 * eigenvalues.mean()) @ eigenvectors.T


@functools.lru_cache(64)
def _build_patch_windows(patch_shape: tuple[int, int, int], exponent: float) -> tuple[NDArray, ...]:
    """Return the window along each axis of a patch, then the flattened window of one slice."""
    axis_windows = [make_sine_window(length) ** exponent for length in patch_shape]
    return (
        *map(_to_aligned_float32, axis_windows),
        _to_aligned_float32(np.outer(*axis_windows[1:]).ravel()),
    )


def make_sine_window(length: int) -> NDArray:
    return np.sin(np.pi * (np.arange(length) + 0.5) / length)


@functools.lru_cache(256)
def _split_reference_starts(
    length: int, patch_size: int, stride: int, block_size: int
) -> list[NDArray]:
    """Return the reference patch starts along one axis, per block. They cover every pixel."""
    starts = np.append(np.arange(0, length - patch_size, stride), length - patch_size)
    split_indices = np.searchsorted(
        starts, [core.start for _, core, _ in split_axis(length, block_size, 0, 8)][1:]
    )
    return [block_starts for block_starts in np.split(starts, split_indices) if block_starts.size]


@compile_kernel
def _find_bounds(mask: NDArray[np.bool_]) -> tuple[int, int, int, int, int]:
    """Return the stop plane, and the start and stop row and column, of the true elements."""
    plane_count, top, bottom, left, right = 0, mask.shape[1], 0, mask.shape[2], 0
    for plane_index in range(len(mask)):
        for row in range(mask.shape[1]):
            for column in range(mask.shape[2]):
                if mask[plane_index, row, column]:
                    plane_count, top, bottom = plane_index + 1, min(top, row), max(bottom, row + 1)
                    left, right = min(left, column), max(right, column + 1)
    return plane_count, top, bottom, left, right


def _compute_search_span(starts: NDArray, search_size: int, patch_size: int, length: int) -> slice:
    """Return the slice of one axis that the groups of the references at `starts` can cover."""
    stop = int(starts[-1]) + search_size // 2 + patch_size
    return slice(max(int(starts[0]) - search_size // 2, 0), min(stop, length))


def _to_aligned_float32(values: NDArray | Sequence[float]) -> NDArray[np.float32]:
    copy = allocate_aligned(np.shape(values))
    copy[...] = values
    return copy
