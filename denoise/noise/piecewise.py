"""A piecewise-linear map of pixel values, and the mean and variance of its output under noise."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_kernel
from denoise.noise.model import NoiseCurve, ParametricNoiseCurve, evaluate_curve

MAX_POISSON_RATE = 30  # below this mean count, moments use the Poisson distribution
MIN_KERNEL_SIZE = 1 << 17  # for fewer values, loading the kernel costs more than it saves
_QUADRATURE_NODES = np.linspace(-4.5, 4.5, 37)  # in standard deviations
_QUADRATURE_WEIGHTS = (
    np.exp(-(_QUADRATURE_NODES**2) / 2) / np.exp(-(_QUADRATURE_NODES**2) / 2).sum()
)


@dataclass(frozen=True)
class PiecewiseMap:
    """The map through (`knots`, `mapped`). `shifts` moves samples that are clipped at an end."""

    knots: NDArray
    mapped: NDArray
    # outwards, at each end; None if that end is not clipped
    shifts: tuple[float | None, float | None]

    def __call__(self, values: NDArray) -> NDArray[np.float32]:
        if values.dtype.kind == "u" and values.size > 1 << 8 * values.itemsize:
            return self(np.arange(1 << 8 * values.itemsize)).take(values)
        mapped = np.empty(values.shape, np.float32)
        if values.size < MIN_KERNEL_SIZE:
            mapped[...] = np.interp(values, self.knots, self.mapped)
        else:
            _interpolate_by_search(
                np.asarray(values, np.float64).ravel(), self._search_table, mapped.reshape(-1)
            )
        if self.shifts[0]:
            mapped[values <= self.knots[0]] -= self.shifts[0]
        if self.shifts[1]:
            mapped[values >= self.knots[-1]] += self.shifts[1]
        return mapped

    @cached_property
    def _search_table(self) -> NDArray[np.float64]:
        """The rows for `_interpolate_by_search`: knots, mapped values and segment slopes."""
        slopes = np.diff(self.mapped) / np.diff(self.knots)
        return np.array([self.knots, self.mapped, np.append(slopes, 0)], np.float64)

    def compute_moments(self, curve: NoiseCurve) -> tuple[NDArray, NDArray]:
        """Return the mean and variance of the mapped noisy value, for each knot as true value."""
        moments = self._compute_gaussian_moments(self.knots, evaluate_curve(curve, self.knots))
        if isinstance(curve, ParametricNoiseCurve) and curve.gain:
            rates = (self.knots - curve.offset) / curve.gain
            is_low_count = (rates > 0) & (rates < MAX_POISSON_RATE)
            counts, rate = np.arange(3 * MAX_POISSON_RATE), rates[is_low_count, None]
            log_factorials = np.cumsum(np.log(np.maximum(counts, 1)))
            probabilities = np.exp(counts * np.log(rate) - rate - log_factorials)
            outcomes = curve.offset + curve.gain * counts
            moments[is_low_count] = probabilities @ self._compute_gaussian_moments(
                outcomes, curve.compute_gaussian_std(outcomes)
            )
        means, mean_squares = moments.T
        return means, np.maximum(mean_squares - means**2, 0)

    def _compute_gaussian_moments(self, means: NDArray, stds: NDArray) -> NDArray:
        """Return columns E[z] and E[z²] for Gaussian input; z is linear past an unclipped end."""
        knots, mapped = self.knots, self.mapped
        values = means[:, None] + stds[:, None] * _QUADRATURE_NODES
        results = np.interp(values, knots, mapped)
        for shift, sign, end, inner in zip(self.shifts, (-1, 1), (0, -1), (1, -2), strict=True):
            excess = sign * (values - knots[end])
            if shift is None:
                slope = (mapped[end] - mapped[inner]) / (knots[end] - knots[inner])
                # The slope is at most 1 / std, which maps the sample's noise to unit variance.
                extrapolation_slope = 1 / np.maximum(stds[:, None], 1 / max(slope, 1e-300))
                results += sign * extrapolation_slope * np.maximum(excess, 0)
            else:  # a step function, spread over one node so that the quadrature is smooth
                spacing = stds[:, None] * (_QUADRATURE_NODES[1] - _QUADRATURE_NODES[0])
                steps = np.divide(excess, spacing, out=np.sign(excess) + 0.5, where=spacing > 0)
                results += sign * shift * np.clip(steps + 0.5, 0, 1)
        return np.stack([results @ _QUADRATURE_WEIGHTS, results**2 @ _QUADRATURE_WEIGHTS], axis=1)


class LookupTable:
    """A much faster `np.interp`, for `points` in units of the noise standard deviation."""

    def __init__(self, points: NDArray, values: NDArray) -> None:
        span = max(points[-1] - points[0], 1e-30)
        count = int(np.clip(32 * span, 1024, 1 << 20))
        self._start, self._density = float(points[0]), float((count - 1) / span)
        self._table = np.interp(np.linspace(points[0], points[-1], count), points, values)

    def __call__(self, positions: NDArray[np.float32]) -> NDArray[np.float64]:
        results = np.empty(positions.shape)
        _interpolate_uniform(
            positions.ravel(), self._table, self._start, self._density, results.reshape(-1)
        )
        return results


@compile_kernel
def _interpolate_by_search(values: NDArray, table: NDArray, results: NDArray) -> None:
    """Compute `np.interp` by a binary search in which no branch depends on the noisy values."""
    knots, mapped, slopes = table[0], table[1], table[2]
    for index in range(values.size):
        value, lower_index, span = max(values[index], knots[0]), np.uint64(0), np.uint64(knots.size)
        while span > 1:
            half = span >> np.uint64(1)
            lower_index += half * np.uint64(knots[lower_index + half] <= value)
            span -= half
        results[index] = mapped[lower_index] + (value - knots[lower_index]) * slopes[lower_index]


@compile_kernel
def _interpolate_uniform(
    positions: NDArray, table: NDArray, start: float, density: float, results: NDArray
) -> None:
    """Interpolate `table`, which begins at `start` and has `density` entries per unit."""
    last_index = table.size - 1.0
    for index in range(positions.size):
        position = min(max(0.0, (positions[index] - start) * density), last_index)
        lower_index = np.uint32(
            np.int32(min(position, last_index - 1))
        )  # unsigned, so that it vectorises
        lower_value = table[lower_index]
        results[index] = lower_value + (position - lower_index) * (
            table[lower_index + np.uint32(1)] - lower_value
        )
