"""The error of a projected series, which is the noise in the components that were kept."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.pipeline.risk import TileRisk
from denoise.pipeline.uncertainty.sampling import ModeledError

SAMPLED_REPEAT_COUNT = 3  # from which the mean error is estimated
RAYLEIGH_MEAN = 1.25  # of a magnitude without signal, in σ
FLOOR_ERROR = 0.3  # of the squared noise floor that is subtracted, in σ²
TISSUE_ODDS = 0.5  # against an empty background, at a value of zero
SPREAD = 0.7  # 3 dB: signal below the noise edge is dropped, and no statistic shows how much


class ProjectedRegion(NamedTuple):
    values: NDArray  # (depth, height, width, repeats); NaN where the input is kept
    variances: NDArray  # (depth, height, width): of the retained noise
    rician_sigmas: NDArray | None  # likewise, if the Rician bias was removed from `values`

    def crop(self, window: tuple[slice, ...]) -> ProjectedRegion:
        sigmas = None if self.rician_sigmas is None else self.rician_sigmas[window]
        return ProjectedRegion(self.values[window], self.variances[window], sigmas)

    def compute_stds(self, repeats: slice = slice(None)) -> NDArray:
        """Return the standard error of `values` at `repeats`."""
        values, stds = self.values[..., repeats], np.sqrt(self.variances)[..., None]
        if self.rician_sigmas is None:
            return np.where(np.isnan(values), np.nan, stds)
        # Near the noise floor the mean grows with the square of the signal, so removing the bias
        # amplifies an error. The error of that square gives one bound on each side of the value.
        sigmas = self.rician_sigmas[..., None]
        square_errors = np.hypot(
            2 * stds * np.hypot(values, RAYLEIGH_MEAN * sigmas), FLOOR_ERROR * sigmas**2
        )
        upward = np.sqrt(values**2 + square_errors) - values
        downward = values - np.sqrt(np.maximum(values**2 - square_errors, 0))
        # An empty voxel has zero signal in every repeat, and there the whole value is an error.
        mean_squares = np.einsum("...r,...r", self.values, self.values) / self.values.shape[3]
        squares = np.fmax(values**2, mean_squares[..., None])
        with np.errstate(invalid="ignore", divide="ignore"):  # at voxels that are kept
            likelihoods = np.exp(-0.5 * (squares / square_errors) ** 2)
        empty_probabilities = likelihoods / (likelihoods + TISSUE_ODDS)
        return np.sqrt(
            empty_probabilities * values**2
            + (1 - empty_probabilities) * np.maximum(upward, downward) ** 2
        )

    def estimate_risk(
        self, is_selected: NDArray | None = None, other_values: NDArray | None = None
    ) -> TileRisk | None:
        """Return the mean squared error of `values` or `other_values`, or None without samples.

        `is_selected` is (depth, height, width, 1), and limits the mean to those voxels.
        """
        step = -(-self.values.shape[3] // SAMPLED_REPEAT_COUNT)
        repeats = slice(step // 2, None, step)
        errors = self.compute_stds(repeats) ** 2
        if other_values is not None:
            errors = errors + (other_values[..., repeats] - self.values[..., repeats]) ** 2
        if not (is_valid := np.isfinite(errors) & (is_selected is None or is_selected)).any():
            return None
        error = ModeledError(float(np.mean(errors[is_valid])), SPREAD)
        return TileRisk(round(is_valid.mean() * self.values.size), error)
