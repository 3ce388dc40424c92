"""Soft threshold selection (Raphan and Simoncelli, eq. 36), for noise of unit variance."""

import numpy as np

from denoise.coring.histograms import (
    KNOTS,
    ZERO_KNOT_INDEX,
    Float64Array,
    PiecewiseLinear,
    fold_histogram,
)

_CANDIDATE_THRESHOLDS = KNOTS[ZERO_KNOT_INDEX:]


def find_best_threshold(histogram: Float64Array, noise_sums: Float64Array | None = None) -> float:
    """Find the threshold that minimises Stein's risk estimate, or else the true squared error.

    The true error needs `noise_sums`, the same histogram with each sample weighted by its noise.
    """
    counts = fold_histogram(histogram)
    # `covariance` is between the noise and the amount that each threshold subtracts.
    if noise_sums is None:
        covariance = np.cumsum(counts) - counts / 2  # by Stein's lemma
    else:
        covariance = _compute_clipped_sums(
            fold_histogram(noise_sums, sign=-1), _CANDIDATE_THRESHOLDS
        )
    risk = _compute_clipped_sums(counts, _CANDIDATE_THRESHOLDS**2) - 2 * covariance
    return float(_CANDIDATE_THRESHOLDS[np.argmin(risk[: np.flatnonzero(counts)[-1] + 2])])


def fit_threshold_correction(
    histogram: Float64Array, noise_sums: Float64Array | None = None
) -> PiecewiseLinear:
    """Return the correction function of the threshold from `find_best_threshold`."""
    knots = find_best_threshold(histogram, noise_sums) * np.array([-1.0, 1.0])
    return PiecewiseLinear(knots, -knots)


def _compute_clipped_sums(weights: Float64Array, values: Float64Array) -> Float64Array:
    """Return Σ weights·min(values, limit), with each of the ascending `values` as the limit."""
    cumulative_weights = np.cumsum(weights)
    return np.cumsum(weights * values) + values * (cumulative_weights[-1] - cumulative_weights)
