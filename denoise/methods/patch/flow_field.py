"""The motion between successive frames, and the tracking of a point through it."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper
from denoise.kernels.simd import ROW_LANES, get_pointer, to_float32

ZERO, HALF, ONE = to_float32(0), to_float32(0.5), to_float32(1)


class FlowField(NamedTuple):
    """The flow from each frame to the next, on a grid of cells of 8×8 full-resolution pixels."""

    # (frames − 1, 3, rows, columns), with at least two rows and columns: the vertical and the
    # horizontal displacement in full-resolution pixels, and the mismatch. That is the fraction of
    # the cell's detail that differs between the frames, beyond the noise.
    cells: NDArray[np.float32]
    scale: float = ONE  # the size of the frames in use, relative to full resolution

    def rescale(self, factor: float) -> FlowField:
        return self._replace(scale=to_float32(self.scale * factor))

    def transpose(self) -> FlowField:
        return self._replace(cells=np.ascontiguousarray(self.cells[:, [1, 0, 2]].mT))

    def compute_net_speeds(self) -> NDArray:
        """Return the length of each cell's mean vector, in which noise and shake cancel."""
        return np.linalg.norm(self.cells[:, :2].mean(axis=0), axis=0)

    def select_frames(self, frames: slice) -> FlowField:
        return self._replace(cells=self.cells[frames.start : frames.stop - 1])


@functools.lru_cache(16)
def make_zero_flow(frame_count: int) -> FlowField:
    return FlowField(np.zeros((frame_count - 1, 3, 2, 2), np.float32))


@compile_helper
def track_point(
    flow: FlowField, frame_index: int, direction: int, y: float, x: float
) -> tuple[float, float, float]:
    """Return the position of (`y`, `x`) in frame `frame_index` + `direction`, and its mismatch.

    `direction` is 1 or −1. The backward step inverts the forward flow by one fixed-point iteration.
    """
    if direction > 0:
        dy, dx, mismatch = _interpolate_flow(flow, frame_index, y, x)
        return y + dy, x + dx, mismatch
    dy, dx, mismatch = _interpolate_flow(flow, frame_index - 1, y, x)
    if abs(dy) + abs(dx) > flow.scale:
        dy, dx, mismatch = _interpolate_flow(flow, frame_index - 1, y - dy, x - dx)
    return y - dy, x - dx, mismatch


@compile_helper
def _interpolate_flow(
    flow: FlowField, pair_index: int, y: float, x: float
) -> tuple[float, float, float]:
    _, _, row_count, column_count = flow.cells.shape
    cells_per_pixel = to_float32(1 / ROW_LANES) / flow.scale
    # A NaN position is clamped to 0, because `max` keeps its first argument.
    y = min(max(ZERO, y * cells_per_pixel - HALF), to_float32(row_count - 1))
    x = min(max(ZERO, x * cells_per_pixel - HALF), to_float32(column_count - 1))
    row, column = min(int(y), row_count - 2), min(int(x), column_count - 2)
    y, x = y - to_float32(row), x - to_float32(column)
    weights = (ONE - y) * (ONE - x), (ONE - y) * x, y * (ONE - x), y * x
    plane_size = row_count * column_count
    source = get_pointer(flow.cells) + (3 * pair_index * plane_size + row * column_count + column)
    return (
        _blend_corners(source, column_count, weights) * flow.scale,
        _blend_corners(source + plane_size, column_count, weights) * flow.scale,
        _blend_corners(source + 2 * plane_size, column_count, weights),
    )


@compile_helper
def _blend_corners(source: NDArray, pitch: int, weights: tuple[float, ...]) -> float:
    return (weights[0] * source[0] + weights[1] * source[1]) + (
        weights[2] * source[pitch] + weights[3] * source[pitch + 1]
    )
