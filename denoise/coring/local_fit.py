"""The prior-free estimator: local exponential fits to the noisy density, in adaptive bins.

Histograms are on `KNOTS`. For noise of unit variance, the correction (eq. 4) is simply the
log-derivative of the noisy density, which is the slope that each exponential fit estimates.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from denoise.core.errors import DenoiseError
from denoise.coring.histograms import KNOTS, Float64Array, PiecewiseLinear, locate_knot
from denoise.kernels import jit
from denoise.transforms.checks import check_arrays

# The blended bin rules, as (m, C) in n·h^m = C·N^((6 − m)/7). All widths scale as N^(−1/7). Rules
# with m = 6 stay narrow on the flanks of a peak, where the log-derivative curves most.
_BLENDED_BIN_RULES = ((2, 16.0), (2, 64.0), (6, 18_000.0), (6, 360_000.0))
_RIDGE_WEIGHT = 3.0  # penalises the weight of a noisy fit; 1.5 to 4 give results within 0.01 dB
_MIN_WIDTHS = np.convolve(np.diff(KNOTS), np.ones(4))[1:-1]  # a bin spans 4 intervals or more
_MAX_WIDTH = 4 * KNOTS[-1]
_BISECTION_COUNT = 14  # gives a relative width error of 0.1%
_SERIES_THRESHOLD = 0.01  # below this, coth z − 1/z loses precision to cancellation


@dataclass(frozen=True)
class BinRule:
    """A bin width rule: n·h^power is constant for a bin of width h with n samples (eq. 26).

    The mean width is constant·σ_Y·N^(−decay), for N samples with standard deviation σ_Y.

    Parameters
    ----------
    power : float
        An integer from 0 to 16, or `math.inf`. 0 gives n nearest neighbours everywhere, and
        `math.inf` gives one fixed width.
    constant : float
        Positive, dimensionless factor on the mean width.
    decay : float
        Exponent with which the mean width decreases in N, from 0 to 1.
    """

    power: float = 2
    constant: float = 2.8
    decay: float = 1 / 7

    def __post_init__(self) -> None:
        if self.power != math.inf and self.power not in range(17):
            raise DenoiseError(f"power is {self.power}; expected an integer from 0 to 16, or inf")
        if not (0 < self.constant < math.inf and 0 <= self.decay <= 1):
            raise DenoiseError(f"{self} needs a positive constant, and a decay from 0 to 1")


CONVERGENT = BinRule()
# The paper's rule; its error does not decrease with N.
PRINTED = BinRule(constant=20, decay=1 / 3)


class CenteredBins:
    """One bin for each occupied knot of a histogram, centred on that knot."""

    def __init__(self, histogram: Float64Array) -> None:
        check_arrays(KNOTS.shape, np.float64, histogram=histogram)
        occupied_indices = np.flatnonzero(histogram)
        self.centers, self.counts = KNOTS[occupied_indices], histogram[occupied_indices]
        self.sample_count = float(self.counts.sum())
        self._min_widths = _MIN_WIDTHS[occupied_indices]
        # The number of samples below each knot, and the sum of their values.
        self._cumulative_counts = np.cumsum(histogram) - histogram / 2
        self._cumulative_sums = np.zeros_like(histogram)
        np.cumsum(
            np.diff(self._cumulative_counts) * (KNOTS[1:] + KNOTS[:-1]) / 2,
            out=self._cumulative_sums[1:],
        )

    def find_widths(self, power: int, product: float) -> Float64Array:
        """Return each bin's width h such that n·h^power = `product`, for its sample count n."""
        lower_bounds, upper_bounds = self._min_widths.copy(), np.full(len(self.centers), _MAX_WIDTH)
        _bisect_widths(
            self.centers,
            self._cumulative_counts,
            int(power),
            float(product),
            lower_bounds,
            upper_bounds,
        )
        return lower_bounds

    def find_widths_with_mean(
        self, power: float, mean_width: float, *, radius: float
    ) -> Float64Array:
        """Return the widths of eq. 26 that average `mean_width` over samples within ±`radius`."""
        if power == math.inf:
            return np.maximum(self._min_widths, mean_width)
        weights = self.counts * (np.abs(self.centers) <= radius)
        min_product, max_product = _MIN_WIDTHS.min() ** power, self.sample_count * _MAX_WIDTH**power
        while max_product > 1.001 * min_product:
            product = np.sqrt(min_product * max_product)
            trial_mean = np.average(self.find_widths(int(power), product), weights=weights)
            min_product, max_product = (
                (min_product, product) if trial_mean > mean_width else (product, max_product)
            )
        return self.find_widths(int(power), min_product)

    def fit(self, widths: Float64Array) -> Float64Array:
        """Fit an exponential in each bin, and return an array of shape (2, bin_count).

        Row 0 is the log-derivative (eq. 15), and row 1 its derivative with respect to one sample.
        """
        check_arrays(self.centers.shape, np.float64, widths=widths)
        fits = np.empty((2, len(widths)))
        _fit_exponentials(
            self.centers, widths, self._cumulative_counts, self._cumulative_sums, fits
        )
        return fits


def fit_log_derivative(
    histogram: Float64Array, rule: BinRule, *, std: float, radius: float
) -> PiecewiseLinear:
    """Estimate the log-derivative of the density under one bin `rule`.

    `std` is σ_Y, and only samples within ±`radius` count towards the mean bin width. Both are in
    the units of `KNOTS`.
    """
    bins = CenteredBins(histogram)
    mean_width = rule.constant * std * bins.sample_count**-rule.decay
    widths = bins.find_widths_with_mean(rule.power, mean_width, radius=radius)
    return PiecewiseLinear(bins.centers, bins.fit(widths)[0])


def fit_blended_correction(histogram: Float64Array) -> PiecewiseLinear:
    """Return the blend of four bin rules' corrections that minimises Stein's risk estimate.

    The coring function is then made monotone, as a posterior mean always is. That also keeps its
    gain non-negative when the noise standard deviation is overestimated.
    """
    bins = CenteredBins(histogram)
    fits = [
        bins.fit(bins.find_widths(power, constant * bins.sample_count ** ((6 - power) / 7)))
        for power, constant in _BLENDED_BIN_RULES
    ]
    corrections, sensitivities = np.stack(fits, axis=1)
    slopes = np.diff(corrections) / np.diff(bins.centers)
    # Each sample contributes to the fit of the bin centred on it, which adds a divergence term.
    self_influence = sensitivities @ bins.counts
    divergence = slopes @ (bins.counts[1:] + bins.counts[:-1]) / 2 + self_influence
    gram = (corrections * bins.counts) @ corrections.T + _RIDGE_WEIGHT * np.diag(self_influence)
    estimates = bins.centers - np.linalg.solve(gram, divergence) @ corrections
    return PiecewiseLinear(
        bins.centers, fit_isotonic_regression(estimates, bins.counts) - bins.centers
    )


def fit_isotonic_regression(values: Float64Array, weights: Float64Array) -> Float64Array:
    """Return the non-decreasing weighted least-squares fit to `values`.

    SciPy's implementation is avoided because importing scipy.optimize is slow.
    """
    check_arrays((values.size,), np.float64, values=values, weights=weights)
    fitted_values = values.copy()
    _pool_adjacent_violators(fitted_values, weights.copy(), np.empty(values.size, np.int64))
    return fitted_values


@jit.compile_helper
def _count_below(value: float, cumulative_counts: NDArray) -> float:
    knot_index, fraction = locate_knot(value)
    return cumulative_counts[knot_index] + fraction * (
        cumulative_counts[knot_index + 1] - cumulative_counts[knot_index]
    )


@jit.compile_helper
def _sum_below(value: float, cumulative_counts: NDArray, cumulative_sums: NDArray) -> float:
    knot_index, fraction = locate_knot(value)
    midpoint = KNOTS[knot_index] + fraction * (KNOTS[knot_index + 1] - KNOTS[knot_index]) / 2
    return (
        cumulative_sums[knot_index]
        + fraction * (cumulative_counts[knot_index + 1] - cumulative_counts[knot_index]) * midpoint
    )


@jit.compile_helper
def _evaluate_langevin(z: float) -> tuple[float, float]:
    """Return the Langevin function coth z − 1/z, which is minus eq. 16, and its derivative."""
    if abs(z) < _SERIES_THRESHOLD:
        return z / 3 - z * z * z / 45, 1 / 3 - z * z / 15
    coth = 1 / math.tanh(z)
    return coth - 1 / z, 1 / (z * z) - (coth * coth - 1)


@jit.compile_kernel
def _bisect_widths(
    centers: NDArray,
    cumulative_counts: NDArray,
    power: int,
    product: float,
    lower_bounds: NDArray,
    upper_bounds: NDArray,
) -> None:
    """Narrow each bin's width bounds in place by geometric bisection on n·h^power = `product`."""
    for _ in range(_BISECTION_COUNT):
        for index in range(centers.size):
            center, width = centers[index], math.sqrt(lower_bounds[index] * upper_bounds[index])
            trial_product = _count_below(center + width / 2, cumulative_counts) - _count_below(
                center - width / 2, cumulative_counts
            )
            for _ in range(power):
                trial_product *= width
            is_too_wide = trial_product > product
            upper_bounds[index] = width if is_too_wide else upper_bounds[index]
            lower_bounds[index] = lower_bounds[index] if is_too_wide else width


@jit.compile_kernel
def _fit_exponentials(
    centers: NDArray,
    widths: NDArray,
    cumulative_counts: NDArray,
    cumulative_sums: NDArray,
    out: NDArray,
) -> None:
    """Write the two rows that `CenteredBins.fit` returns to `out`."""
    for index in range(centers.size):
        center, half_width = centers[index], widths[index] / 2
        sample_count = max(
            _count_below(center + half_width, cumulative_counts)
            - _count_below(center - half_width, cumulative_counts),
            1.0,
        )
        sample_sum = _sum_below(center + half_width, cumulative_counts, cumulative_sums)
        sample_sum -= _sum_below(center - half_width, cumulative_counts, cumulative_sums)
        max_offset = 1 - 1 / sample_count  # one of the samples is at the bin centre
        offset = min(
            max((sample_sum / sample_count - center) / half_width, -max_offset), max_offset
        )
        z, slope = offset * (3 - offset * offset) / (1 - offset * offset), 1.0
        for _ in range(3):  # Newton's method inverts the Langevin function
            value, slope = _evaluate_langevin(z)
            z -= (value - offset) / slope
        out[0, index] = z / half_width
        out[1, index] = 1 / (half_width * half_width * sample_count * slope)


@jit.compile_kernel
def _pool_adjacent_violators(values: NDArray, weights: NDArray, pool_starts: NDArray) -> None:
    """Replace `values` by their isotonic regression; the other two arrays are overwritten."""
    pool_count = 0
    for index in range(values.size):
        value, weight, start = values[index], weights[index], index
        while pool_count > 0 and values[pool_count - 1] > value:
            pool_count -= 1
            weight += weights[pool_count]
            value += (values[pool_count] - value) * weights[pool_count] / weight
            start = pool_starts[pool_count]
        values[pool_count], weights[pool_count], pool_starts[pool_count] = value, weight, start
        pool_count += 1
    for index in range(values.size - 1, -1, -1):
        if index < pool_starts[pool_count - 1]:
            pool_count -= 1
        values[index] = values[pool_count - 1]
