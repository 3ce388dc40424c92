"""A result's mean squared error without a reference, with an interval.

The error model gives a prior. Where the noise is stated, Stein's estimate narrows it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.pipeline import stein
from denoise.pipeline.uncertainty.sampling import ModeledError

QUANTILES = (0.5, 0.025, 0.975)
# Both errors follow Student's t, so that either estimate can overrule a failure of the other.
MODEL_FREEDOM, STEIN_FREEDOM = 3, 8  # degrees of freedom
MODEL_QUANTILE = 3.182  # of the former, at 0.975
# Stein's estimate holds for any image, and the model only for those like its training set. So
# beside it, the scale of the model's log error is at least this.
MIN_PRIOR_SCALE = 0.2
WINDOW_RELATIVE_STD = 0.4  # of the mean error, when it is estimated from one window
LOG_RATIOS = np.linspace(-6, 6, 4001)  # of the error to the model's; the posterior's grid


class TileRisk(NamedTuple):
    """The estimates of one tile's error. Either is None if the tile was not sampled for it."""

    sample_count: int  # the valid samples
    modeled: ModeledError | None
    stein_terms: stein.SteinTerms | None = None
    outlier_energy: float = 0.0  # the squared error that kept outliers add if they are defects


class ErrorEstimate(NamedTuple):
    """A mean squared error, and the bounds of its interval."""

    mse: float
    low: float
    high: float


def estimate_error(tiles: Sequence[TileRisk]) -> ErrorEstimate | None:
    """Return the error of a channel group's valid samples, or None if none was evaluated."""
    rows = [(tile.sample_count, *tile.modeled) for tile in tiles if tile.modeled]
    if not rows:
        return None
    counts, errors, spreads, draw_counts = np.array(rows).T
    mse = float(np.average(errors, weights=counts))
    if not 0 < mse < math.inf:
        return ErrorEstimate(mse, mse, mse)
    scale = math.hypot(
        np.average(spreads, weights=counts * (errors / mse)) / MODEL_QUANTILE,
        WINDOW_RELATIVE_STD / math.sqrt(draw_counts.sum()),
    )
    measured = stein.estimate_mse([tile.stein_terms for tile in tiles])
    scale = max(scale, MIN_PRIOR_SCALE) if measured else scale
    densities = _compute_t_density(LOG_RATIOS / scale, MODEL_FREEDOM)
    if measured:
        deviations = np.exp(LOG_RATIOS) - measured.mse / mse
        densities *= _compute_t_density(deviations / (measured.standard_error / mse), STEIN_FREEDOM)
    probabilities = (np.cumsum(densities) - densities / 2) / densities.sum()
    median, low, high = mse * np.exp(np.interp(QUANTILES, probabilities, LOG_RATIOS))
    outlier_error = sum(tile.outlier_energy for tile in tiles) / sum(
        tile.sample_count for tile in tiles
    )
    return ErrorEstimate(
        float(median), float(low), (math.sqrt(high) + math.sqrt(outlier_error)) ** 2
    )


def _compute_t_density(scores: NDArray, freedom: int) -> NDArray:
    return (1 + scores**2 / freedom) ** (-(freedom + 1) / 2)
