"""Variance-stabilising transforms that use a pixel's neighbourhood, where pointwise ones fail."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.resample import (
    average_cells,
    make_box_filter,
    make_gaussian_filter,
    make_linear_upsampler,
    resample_planes,
)
from denoise.noise.piecewise import LookupTable
from denoise.noise.stabilizers import PiecewiseStabilizer

MIN_STABILIZED_STD = 0.25  # the smallest standard deviation of z that is compensated
NEIGHBORHOOD_SIGMA = 2.7  # standard deviation of the Gaussian window, in pixels
# Flux is preserved over a square of FLUX_CELL_COUNT cells a side, each FLUX_CELL_SIZE pixels wide.
FLUX_CELL_SIZE, FLUX_CELL_COUNT = 8, 5


class LowCountStabilizer:
    """For one or two photons per pixel, where the piecewise map z leaves a variance below 1.

    Differences from the local mean m are divided by the remaining standard deviation s(m):
    z′ = ∫ dm / s + (z − m) / s.
    """

    def __init__(self, piecewise: PiecewiseStabilizer) -> None:
        means, stds = (
            piecewise.means,
            np.sqrt(np.clip(piecewise.variances, MIN_STABILIZED_STD**2, 1)),
        )
        stds = np.maximum.accumulate(stds)
        steps = np.diff(means) * 2 / (stds[1:] + stds[:-1])
        self._piecewise, self._std_table = piecewise, LookupTable(means, stds)
        self._stretch_table = LookupTable(means, np.concatenate([[0], np.cumsum(steps)]) - means)

    def apply_forward(self, values: NDArray) -> NDArray[np.float32]:
        mapped, local_mean, std = self._compute_local_statistics(values)
        return (local_mean + self._stretch_table(local_mean) + (mapped - local_mean) / std).astype(
            np.float32
        )

    def apply_inverse(
        self, estimate: NDArray, stabilized: NDArray, values: NDArray, out: NDArray
    ) -> None:
        mapped, _, std = self._compute_local_statistics(values)
        estimate = (mapped + (estimate - stabilized) * std).astype(np.float32)
        self._piecewise.apply_inverse(estimate, mapped, values, out)
        if self._piecewise.map.shifts[0] is None:  # clipping at black biases the input flux
            _restore_flux(out, values, self._piecewise.map.knots)

    def _compute_local_statistics(self, values: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """Return z, m and s(m)."""
        mapped = self._piecewise.apply_forward(values)
        local_mean = resample_planes(mapped, make_gaussian_filter(NEIGHBORHOOD_SIGMA))
        return mapped, local_mean, self._std_table(local_mean)


class SpeckleStabilizer:
    """For strong speckle, whose logarithm has a long tail and a distribution-dependent bias.

    The map is linearised at the local mean m: z = z(m) + (y − m) / h(m). This is linear in y, so it
    depends only on the variance of the noise.
    """

    def __init__(self, knots: NDArray, mapped: NDArray) -> None:
        self._knots, self._mapped, self._stds = knots, mapped, np.gradient(knots, mapped)

    def apply_forward(self, values: NDArray) -> NDArray[np.float32]:
        local_mean = self._compute_local_mean(values)
        mapped_mean, std = (
            np.interp(local_mean, self._knots, table) for table in (self._mapped, self._stds)
        )
        return (mapped_mean + (values - local_mean) / std).astype(np.float32)

    def apply_inverse(
        self, estimate: NDArray, stabilized: NDArray, values: NDArray, out: NDArray
    ) -> None:
        std = np.interp(self._compute_local_mean(values), self._knots, self._stds)
        out[...] = np.clip(values + (estimate - stabilized) * std, self._knots[0], self._knots[-1])
        _restore_flux(out, values, self._knots)

    def _compute_local_mean(self, values: NDArray) -> NDArray[np.float64]:
        scale = abs(self._knots).max()  # the filter works in float32
        return scale * resample_planes(values / scale, make_gaussian_filter(NEIGHBORHOOD_SIGMA))


@dataclass(frozen=True)
class FluxPreservingStabilizer:
    """For an estimated curve near the minimum intensity, where noise has an unknown skewness."""

    piecewise: PiecewiseStabilizer

    def apply_forward(self, values: NDArray) -> NDArray[np.float32]:
        return self.piecewise.apply_forward(values)

    def apply_inverse(
        self, estimate: NDArray, stabilized: NDArray, values: NDArray, out: NDArray
    ) -> None:
        self.piecewise.apply_inverse(estimate, stabilized, values, out)
        _restore_flux(out, values, self.piecewise.map.knots)


def _restore_flux(denoised: NDArray, values: NDArray, knots: NDArray) -> None:
    """Correct `denoised`, in place, to have the flux of `values` over large areas.

    The deficit is distributed in proportion to each pixel's signal, so that black stays black. The
    weights are capped at the local mean, so that stars do not receive the sky's deficit.
    """

    def average_locally(planes: NDArray) -> NDArray:
        cells = average_cells(planes, FLUX_CELL_SIZE, make_box_filter(FLUX_CELL_COUNT))
        return resample_planes(cells, make_linear_upsampler(FLUX_CELL_SIZE), planes.shape[1:])

    intensity_range = denoised.dtype.type(knots[-1] - knots[0])
    signal = np.maximum(denoised - denoised.dtype.type(knots[0]), 0) / intensity_range
    weights = np.minimum(signal, np.maximum(average_locally(signal), 0))
    flux_deficit = average_locally((values - denoised) / intensity_range)
    denoised += intensity_range * np.maximum(
        weights / (average_locally(weights) + 1e-9) * flux_deficit, -signal
    )
