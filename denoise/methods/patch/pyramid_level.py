"""One level of the `patch` pyramid, and the noise and energy measures that locate its signal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_kernel
from denoise.kernels.resample import (
    HALF_BAND_TAPS,
    Filter,
    make_gaussian_filter,
    resample_planes,
    transpose_planes,
)
from denoise.kernels.simd import ROW_LANES, get_pointer, load_square, sum_lanes
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import Planes
from denoise.methods.patch.flow_field import FlowField, make_zero_flow

MIN_PLANE_SIZE = 16  # side in pixels; large enough for any patch
CELL_SIZE = ROW_LANES  # side in pixels of the grid cells in which signal is detected
DOWNSAMPLE_FILTER, UPSAMPLE_FILTER = Filter(HALF_BAND_TAPS, 2), Filter(HALF_BAND_TAPS, 0.5)
Covariances = Sequence[NDArray]  # each plane's noise autocovariance: (S, S), S odd


@dataclass(frozen=True)
class PyramidLevel:
    """The noisy planes at one pyramid level, with the coarser level's result if there is one."""

    noisy: Planes
    covariances: Covariances
    thread_pool: ThreadPool
    coarse: Planes | None = None  # the result at half resolution
    # `coarse` at this resolution; the estimate in inactive cells
    upsampled_coarse: Planes | None = None
    # (planes, cell rows, cell columns); values above 1 indicate signal
    activity: NDArray | None = None
    flow: FlowField | None = None  # None if the frames are aligned

    def __post_init__(self) -> None:
        """Validate the shapes, since the kernels check no bounds."""
        shape = self.noisy.shape
        if len(shape) != 4 or shape[1] != len(self.covariances) or min(shape[2:]) < ROW_LANES:
            raise ValueError(
                f"expected {len(self.covariances)} planes of at least 8×8, got shape {shape}"
            )
        if self.flow and len(self.flow.cells) != shape[0] - 1:
            raise ValueError(f"flow has {len(self.flow.cells)} steps for {shape[0]} frames")

    def get_flow(self) -> FlowField:
        return self.flow or make_zero_flow(len(self.noisy))

    def select_planes(self, plane_slice: slice) -> PyramidLevel:
        noisy, coarse, upsampled_coarse = (
            None if array is None else array[:, plane_slice]
            for array in (self.noisy, self.coarse, self.upsampled_coarse)
        )
        assert noisy is not None
        activity = None if self.activity is None else self.activity[plane_slice]
        return PyramidLevel(
            noisy,
            self.covariances[plane_slice],
            self.thread_pool,
            coarse,
            upsampled_coarse,
            activity,
            self.flow,
        )

    def transpose(self, *, guided: bool = False) -> PyramidLevel:
        """Return this level with rows and columns swapped.

        If `guided`, omit `coarse` and `upsampled_coarse`, which a step with a pilot does not read.
        """
        coarse, upsampled_coarse = (
            None if array is None or guided else transpose_planes(array)
            for array in (self.coarse, self.upsampled_coarse)
        )
        activity = None if self.activity is None else self.activity.mT
        covariances = [covariance.T for covariance in self.covariances]
        return PyramidLevel(
            transpose_planes(self.noisy),
            covariances,
            self.thread_pool,
            coarse,
            upsampled_coarse,
            activity,
            self.flow and self.flow.transpose(),
        )

    def find_inactive_cells(self, min_activity: float) -> NDArray[np.bool_]:
        """Return a mask (planes, rows, columns) of cells with activity at most `min_activity`."""
        if self.activity is None:
            return np.zeros(get_cell_grid_shape(self.noisy)[1:], bool)
        return self.activity <= min_activity

    def get_fallback_estimate(self, pilot: Planes | None) -> Planes:
        """Return the estimate for inactive cells: `pilot`, `upsampled_coarse` or `noisy`."""
        return (
            pilot
            if pilot is not None
            else self.noisy
            if self.upsampled_coarse is None
            else self.upsampled_coarse
        )


class Step(Protocol):
    def run(self, level: PyramidLevel, pilot: Planes | None) -> Planes:
        """Return a new estimate of `level.noisy`, guided by the estimate `pilot` if it is given."""


def run_steps(
    steps: Sequence[Step], level: PyramidLevel, pilot: Planes | None = None
) -> tuple[Planes, Planes]:
    """Run `steps` in order, each with the previous result as pilot; return the last two results."""
    previous = None
    for step in steps:
        if pilot is not None and pilot.shape != level.noisy.shape:
            raise ValueError(
                f"planes have shape {level.noisy.shape} but pilot has shape {pilot.shape}"
            )
        previous, pilot = pilot, step.run(level, pilot)
    result = level.noisy if pilot is None else pilot
    return result if previous is None else previous, result


def get_cell_grid_shape(planes: Planes, cell_size: int = CELL_SIZE) -> tuple[int, ...]:
    """Return the shape (frames, planes, cell rows, cell columns) of the cell grid of `planes`."""
    return (*planes.shape[:2], *(-(-side // cell_size) for side in planes.shape[2:]))


def to_cache_key(covariance: NDArray) -> bytes:
    """Serialize the square autocovariance `covariance` as a hashable cache key."""
    return covariance.astype(np.float64).tobytes()


def from_cache_key(key: bytes) -> NDArray:
    return np.frombuffer(key).reshape(math.isqrt(len(key) // 8), -1)


def downsample_covariance(covariance: NDArray) -> NDArray:
    """Return the noise autocovariance after DOWNSAMPLE_FILTER. White noise stays white."""
    if covariance.size == 1:
        return covariance / 4
    autocorrelation, radius = np.convolve(HALF_BAND_TAPS, HALF_BAND_TAPS), len(covariance) // 2
    offsets = 2 * np.c_[-(radius // 2) - 2 : radius // 2 + 3] - np.arange(-radius, radius + 1)
    weights = np.interp(
        offsets + len(HALF_BAND_TAPS) - 1, range(len(autocorrelation)), autocorrelation, 0, 0
    )
    return weights @ covariance @ weights.T


def compute_filtered_variance(covariance: NDArray, taps: Sequence[float] | NDArray) -> float:
    """Return the variance of noise after filtering both axes with the symmetric `taps`."""
    if covariance.size == 1:
        return float(covariance.item() * sum(tap * tap for tap in taps) ** 2)
    lags = np.arange(len(covariance)) - len(covariance) // 2 + len(taps) - 1
    autocorrelation = np.interp(
        lags, range(2 * len(taps) - 1), np.convolve(taps, taps), left=0, right=0
    )
    return abs(float(autocorrelation @ covariance @ autocorrelation))


def compute_local_energy(first: Planes, second: Planes, blur_sigma: float) -> NDArray[np.float32]:
    """Return the mean of (first − second)² in each cell, blurred by `blur_sigma` cells."""
    if first.shape != second.shape or min(first.shape[2:]) < CELL_SIZE:
        raise ValueError(
            f"expected equal shapes of at least 8×8, got {first.shape} and {second.shape}"
        )
    energy = np.empty(get_cell_grid_shape(first), np.float32)
    _compute_cell_energies(np.ascontiguousarray(first), np.ascontiguousarray(second), energy)
    return resample_planes(energy, make_gaussian_filter(blur_sigma))


@compile_kernel
def _compute_cell_energies(first: NDArray, second: NDArray, energy: NDArray) -> None:
    frame_count, plane_count, height, width = first.shape
    for index in range(frame_count * plane_count):
        for row in range(energy.shape[2]):
            for column in range(energy.shape[3]):
                top, left = (
                    min(row * CELL_SIZE, height - CELL_SIZE),
                    min(column * CELL_SIZE, width - CELL_SIZE),
                )
                offset = (index * height + top) * width + left
                difference = load_square(get_pointer(first) + offset, width) - load_square(
                    get_pointer(second) + offset, width
                )
                energy[index // plane_count, index % plane_count, row, column] = (
                    sum_lanes(difference * difference) / CELL_SIZE**2
                )
