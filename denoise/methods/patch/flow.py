"""Dense optical flow between noisy frames, on a grid of 8×8 cells.

The flow is refined from coarse to fine. At each level, a cell first adopts a neighbour's vector if
that matches better (Kroeger et al. 2016). Then the Lucas-Kanade equations of all cells are solved
together, under a robust smoothness term (Bruhn, Weickert and Schnörr 2005). A cell's equations are
weighted by the inverse of its residual, so flat, occluded and flashing cells follow their
neighbours.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.resample import make_gaussian_filter, make_linear_upsampler, resample_planes
from denoise.kernels.simd import get_pointer, load_square, sum_lanes, to_float32
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.patch.flow_field import HALF, ONE, ZERO, FlowField
from denoise.methods.patch.pyramid_level import (
    CELL_SIZE,
    DOWNSAMPLE_FILTER,
    MIN_PLANE_SIZE,
    compute_filtered_variance,
    downsample_covariance,
    from_cache_key,
    to_cache_key,
)

PREFILTER = make_gaussian_filter(0.7)
MIN_TASK_PAIRS, MIN_TASK_PIXELS = 8, 1 << 20  # each task holds the GIL at each level
INVERSE_CELL_AREA = to_float32(1 / CELL_SIZE**2)
SEARCH_RADIUS = 3  # of the exhaustive search at the coarsest level, in its pixels
# A candidate vector must lower a cell's cost by this fraction, and by this many noise variances.
COST_MARGIN, NOISE_MARGIN = to_float32(0.07), to_float32(0.28)
# The fraction of a cell's mean difference that is attributed to a change in brightness.
BRIGHTNESS_FRACTION = to_float32(0.7)
RESIDUAL_FLOOR = to_float32(0.7)  # in noise variances; bounds the weight of a cell's equations
LINEARIZATION_COUNT, SWEEP_COUNT = 2, 4  # per level, and per linearization
# Weights of the priors that a vector equals its neighbour's, and that it is zero. Each falls when
# the difference exceeds its knee, in pixels.
SMOOTHNESS_WEIGHT, SMOOTHNESS_KNEE = to_float32(10), to_float32(0.3)
STILLNESS_WEIGHT, STILLNESS_KNEE = to_float32(11), to_float32(0.15)
DAMPING = to_float32(0.1)  # the weight of a vector's previous value
EPSILON = to_float32(1e-5)  # relative rounding error of a determinant
MAX_NOISE_RESIDUAL = to_float32(1.5)  # in noise variances; only the excess counts as a mismatch


class _FramePair(NamedTuple):
    first: NDArray
    second: NDArray
    variance: float  # of the noise in their difference
    gradient_energy: float  # a cell with this sum of squared central differences has no detail


def estimate_flow(frames: NDArray, covariance: NDArray, thread_pool: ThreadPool) -> FlowField:
    """Return the flow from each of `frames` (frames, height, width) to the next."""

    def estimate_range(start: int) -> NDArray:
        return _estimate_cells(frames[start : start + pair_count + 1], covariance)

    if min(frames.shape[1:]) < MIN_PLANE_SIZE:
        raise ValueError(f"expected frames of at least 16×16, got shape {frames.shape}")
    pair_count = max(MIN_TASK_PAIRS, MIN_TASK_PIXELS // frames[0].size)
    starts = range(0, len(frames) - 1, pair_count)
    return FlowField(np.concatenate(thread_pool.map(estimate_range, starts)))


def _estimate_cells(frames: NDArray, covariance: NDArray) -> NDArray[np.float32]:
    """Return `FlowField.cells`, starting from the flow at half the size."""
    grid_shape = tuple(-(-side // CELL_SIZE) for side in frames.shape[1:])
    if min(frames.shape[1:]) < 2 * MIN_PLANE_SIZE:
        cells, search_radius = (
            np.zeros((len(frames) - 1, 3, *grid_shape), np.float32),
            SEARCH_RADIUS,
        )
    else:
        coarse_cells = _estimate_cells(
            resample_planes(frames, DOWNSAMPLE_FILTER), downsample_covariance(covariance)
        )
        cells, search_radius = (
            2 * resample_planes(coarse_cells, make_linear_upsampler(2), grid_shape),
            0,
        )
    frames, equations = resample_planes(frames, PREFILTER), np.empty((*grid_shape, 5), np.float32)
    variance = to_float32(2 * compute_filtered_variance(covariance, PREFILTER.taps))
    gradient_energy = to_float32(
        CELL_SIZE**2 * _compute_gradient_variance(to_cache_key(covariance))
    )
    for first, second, pair_cells in zip(frames, frames[1:], cells, strict=False):
        _refine_flow(
            _FramePair(first, second, variance, gradient_energy),
            search_radius,
            pair_cells,
            equations,
        )
    return cells


@functools.lru_cache(64)
def _compute_gradient_variance(covariance_key: bytes) -> float:
    """Return the variance of the prefiltered noise's central differences, summed over the axes."""
    taps, covariance = np.array(PREFILTER.taps), from_cache_key(covariance_key)
    kernel = np.outer(np.convolve(taps, [1, 0, -1]), np.pad(taps, 1))
    size = len(kernel) + len(covariance)
    gains = np.square(abs(np.fft.fft2(kernel, (size, size))))
    return float(np.mean((gains + gains.T) * abs(np.fft.fft2(covariance, (size, size)))))


@compile_kernel
def _refine_flow(pair: _FramePair, search_radius: int, cells: NDArray, equations: NDArray) -> None:
    """Refine the vectors in `cells` (3, rows, columns) in place, and write their mismatch."""
    _propagate_vectors(pair, 1, search_radius, cells)
    _propagate_vectors(pair, -1, 0, cells)
    for _ in range(LINEARIZATION_COUNT):
        _linearize_costs(pair, cells, equations)
        for sweep_index in range(2 * SWEEP_COUNT):
            _relax_vectors(equations, sweep_index & 1, cells)
    _measure_mismatch(pair, cells)


@compile_helper
def _locate_cell(frame: NDArray, row: int, column: int) -> tuple[int, int]:
    """Return the top left pixel of a cell's block, leaving a margin of 1 for its gradients."""
    return (
        min(max(row * CELL_SIZE, 1), frame.shape[0] - CELL_SIZE - 1),
        min(max(column * CELL_SIZE, 1), frame.shape[1] - CELL_SIZE - 1),
    )


@compile_helper
def _is_inside(frame: NDArray, y: float, x: float) -> bool:
    """Return whether the block at (`y`, `x`) is within a pixel of lying inside `frame`."""
    return -1 < y < frame.shape[0] - CELL_SIZE + 1 and -1 < x < frame.shape[1] - CELL_SIZE + 1


@compile_helper
def sample_block(frame: NDArray, y: float, x: float) -> Any:
    """Return the 8×8 block whose corner is nearest to (`y`, `x`) in `frame`, bilinearly."""
    height, width = frame.shape
    # A NaN position is clamped to 0, because `max` keeps its first argument.
    y = min(max(ZERO, y), to_float32(height - CELL_SIZE))
    x = min(max(ZERO, x), to_float32(width - CELL_SIZE))
    row, column = min(int(y), height - CELL_SIZE - 1), min(int(x), width - CELL_SIZE - 1)
    y, x = y - to_float32(row), x - to_float32(column)
    source = get_pointer(frame) + (row * width + column)
    block = load_square(source, width) * ((ONE - y) * (ONE - x))
    block += load_square(source + 1, width) * ((ONE - y) * x)
    block += load_square(source + width, width) * (y * (ONE - x))
    return block + load_square(source + (width + 1), width) * (y * x)


@compile_helper
def _compute_difference(pair: _FramePair, top: int, left: int, dy: float, dx: float) -> Any:
    """Return the second frame's displaced block minus the first frame's."""
    width = pair.first.shape[1]
    difference = sample_block(pair.second, to_float32(top) + dy, to_float32(left) + dx)
    difference -= load_square(get_pointer(pair.first) + (top * width + left), width)
    return difference - BRIGHTNESS_FRACTION * INVERSE_CELL_AREA * sum_lanes(difference)


@compile_helper
def _compute_cost(pair: _FramePair, top: int, left: int, dy: float, dx: float) -> float:
    difference = _compute_difference(pair, top, left, dy, dx)
    return sum_lanes(difference * difference) * INVERSE_CELL_AREA


@compile_helper
def _propagate_vectors(
    pair: _FramePair, direction: int, search_radius: int, cells: NDArray
) -> None:
    """Scan `cells` forwards (`direction` 1) or backwards (−1), keeping each one's best candidate.

    The candidates are the vectors of the two preceding neighbours, and all integer vectors up to
    `search_radius`.
    """
    _, row_count, column_count = cells.shape
    side = 2 * search_radius + 1
    for row in range(row_count) if direction > 0 else range(row_count - 1, -1, -1):
        for column in range(column_count) if direction > 0 else range(column_count - 1, -1, -1):
            top, left = _locate_cell(pair.first, row, column)
            dy, dx, max_cost = cells[0, row, column], cells[1, row, column], -ONE
            if not _is_inside(pair.second, top + dy, left + dx):
                continue
            for index in range(-2, side * side):
                if index < 0:
                    other_row = min(max(row - direction * (index == -1), 0), row_count - 1)
                    other_column = min(max(column - direction * (index == -2), 0), column_count - 1)
                    y, x = cells[0, other_row, other_column], cells[1, other_row, other_column]
                elif search_radius:
                    y = to_float32(index // side - search_radius)
                    x = to_float32(index % side - search_radius)
                else:
                    y = x = ZERO
                if abs(y - dy) + abs(x - dx) < HALF or not _is_inside(
                    pair.second, top + y, left + x
                ):
                    continue
                if max_cost < 0:
                    max_cost = _compute_cost(pair, top, left, dy, dx) * (ONE - COST_MARGIN)
                    max_cost -= NOISE_MARGIN * pair.variance
                if max_cost <= HALF * pair.variance:  # any improvement would fit the noise
                    break
                cost = _compute_cost(pair, top, left, y, x)
                if cost < max_cost:
                    max_cost, cells[0, row, column], cells[1, row, column] = cost, y, x


@compile_helper
def _linearize_costs(pair: _FramePair, cells: NDArray, equations: NDArray) -> None:
    """Write each cell's weighted normal equations H·v = b as (Hyy, Hyx, Hxx, by, bx)."""
    width = pair.first.shape[1]
    mean_weight = INVERSE_CELL_AREA * BRIGHTNESS_FRACTION
    for row in range(cells.shape[1]):
        for column in range(cells.shape[2]):
            top, left = _locate_cell(pair.first, row, column)
            dy, dx = cells[0, row, column], cells[1, row, column]
            difference = _compute_difference(pair, top, left, dy, dx)
            weight = to_float32(_is_inside(pair.second, top + dy, left + dx)) / (
                sum_lanes(difference * difference) * INVERSE_CELL_AREA
                + RESIDUAL_FLOOR * pair.variance
            )
            source = get_pointer(pair.first) + (top * width + left)
            # Central differences, which are twice the gradient.
            vertical = load_square(source + width, width) - load_square(source + -width, width)
            horizontal = load_square(source + 1, width) - load_square(source + -1, width)
            y_energy, x_energy = sum_lanes(vertical * vertical), sum_lanes(horizontal * horizontal)
            # Noise has gradients too, which would align it with the noise of the next frame.
            weight *= max(ZERO, ONE - pair.gradient_energy / (y_energy + x_energy))
            y_sum, x_sum, scale = sum_lanes(vertical), sum_lanes(horizontal), weight * HALF * HALF
            yy = scale * (y_energy - mean_weight * y_sum * y_sum)
            yx = scale * (sum_lanes(vertical * horizontal) - mean_weight * y_sum * x_sum)
            xx = scale * (x_energy - mean_weight * x_sum * x_sum)
            out = get_pointer(equations) + 5 * (row * cells.shape[2] + column)
            out[0], out[1], out[2] = yy, yx, xx
            out[3] = yy * dy + yx * dx - HALF * weight * sum_lanes(vertical * difference)
            out[4] = yx * dy + xx * dx - HALF * weight * sum_lanes(horizontal * difference)


@compile_helper
def _relax_vectors(equations: NDArray, parity: int, cells: NDArray) -> None:
    """Solve `equations` and the priors in the cells of one `parity` (red-black Gauss-Seidel)."""
    _, row_count, column_count = cells.shape
    for row in range(row_count):
        for column in range((row + parity) & 1, column_count, 2):
            dy, dx = cells[0, row, column], cells[1, row, column]
            terms = get_pointer(equations) + 5 * (row * column_count + column)
            total_weight = DAMPING + STILLNESS_WEIGHT * STILLNESS_KNEE * STILLNESS_KNEE / (
                STILLNESS_KNEE * STILLNESS_KNEE + dy * dy + dx * dx
            )
            y_sum, x_sum = terms[3] + DAMPING * dy, terms[4] + DAMPING * dx
            for other_row, other_column in (
                (max(row - 1, 0), column),
                (min(row + 1, row_count - 1), column),
                (row, max(column - 1, 0)),
                (row, min(column + 1, column_count - 1)),
            ):
                y, x = cells[0, other_row, other_column], cells[1, other_row, other_column]
                weight = (SMOOTHNESS_WEIGHT * SMOOTHNESS_KNEE) / np.sqrt(
                    SMOOTHNESS_KNEE * SMOOTHNESS_KNEE + (y - dy) * (y - dy) + (x - dx) * (x - dx)
                )
                total_weight += weight
                y_sum, x_sum = y_sum + weight * y, x_sum + weight * x
            yy, yx, xx = terms[0] + total_weight, terms[1], terms[2] + total_weight
            # Rounding can cancel the determinant at a straight edge far above the noise.
            scale = ONE / max(yy * xx - yx * yx, total_weight * total_weight + yy * xx * EPSILON)
            y_sum, x_sum = y_sum - yy * dy - yx * dx, x_sum - yx * dy - xx * dx
            cells[0, row, column] = dy + scale * (xx * y_sum - yx * x_sum)
            cells[1, row, column] = dx + scale * (yy * x_sum - yx * y_sum)


@compile_helper
def _measure_mismatch(pair: _FramePair, cells: NDArray) -> None:
    width = pair.first.shape[1]
    for row in range(cells.shape[1]):
        for column in range(cells.shape[2]):
            top, left = _locate_cell(pair.first, row, column)
            difference = _compute_difference(
                pair, top, left, cells[0, row, column], cells[1, row, column]
            )
            difference -= sum_lanes(difference) * INVERSE_CELL_AREA
            first = load_square(get_pointer(pair.first) + (top * width + left), width)
            first -= sum_lanes(first) * INVERSE_CELL_AREA
            second = first + difference
            residual = sum_lanes(difference * difference) * INVERSE_CELL_AREA
            energy = sum_lanes(first * first + second * second) * INVERSE_CELL_AREA
            cells[2, row, column] = max(ZERO, residual - MAX_NOISE_RESIDUAL * pair.variance) / (
                energy + pair.variance
            )
