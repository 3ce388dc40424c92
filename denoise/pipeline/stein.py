"""The mean squared error under a stated noise, by Stein's unbiased risk estimate.

For a result x̂ of noisy y with variance v:  E(x̂ − x)² = E[(x̂ − y)² − v + 2·cov(x̂, y)].
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.noise.model import NoiseCurve, ParametricNoiseCurve, evaluate_curve
from denoise.pipeline.risk_probe import Denoiser, estimate_covariance
from denoise.pipeline.trial import DenoisingTrial


class SteinTerms(NamedTuple):
    """One tile's terms of the risk estimate, as means over its `sample_count` samples."""

    sample_count: int
    residual: float  # (x̂ − y)²
    variance: float  # v
    residual_error: float  # standard error of residual − variance
    covariance: float
    covariance_error: float
    covariance_bias: float  # expected magnitude; it doesn't average out over tiles


class SteinEstimate(NamedTuple):
    mse: float  # may be negative
    standard_error: float


def compute_tile_terms(
    trial: DenoisingTrial,
    core: tuple,
    denoiser: Denoiser,
    probe_fraction: float,
    seed: tuple[int, ...],
) -> SteinTerms | None:
    """Return the terms for a tile's `core`, or None if the tile is not probed.

    `seed` starts with the frame index, and differs between tiles.
    """
    rngs = np.random.default_rng(seed).spawn(2)  # spawned, to differ from a user's small seed
    covariance = estimate_covariance(trial, core, denoiser, probe_fraction, seed[0], rngs[0])
    if covariance is None:
        return None
    core_trial = trial.map_arrays(lambda array: array[core]).impute_samples(rngs[1])
    return SteinTerms(*_compute_residual_terms(core_trial), *covariance)


def estimate_mse(tiles: Sequence[SteinTerms | None]) -> SteinEstimate | None:
    """Return a channel group's estimate from all of its `tiles`, or None if too few were probed."""
    rows = [
        (
            tile.sample_count,
            tile.residual - tile.variance + 2 * tile.covariance,
            2 * tile.covariance_bias,
            math.hypot(tile.residual_error, 2 * tile.covariance_error),
        )
        for tile in tiles
        if tile
    ]
    if len(rows) < min(len(tiles), 2):
        return None
    mse, bias, error = _pool_means(rows)
    if len(rows) < len(tiles):
        error = math.hypot(error, np.std([row[1] for row in rows], ddof=1) / math.sqrt(len(rows)))
    is_valid = math.isfinite(mse) and 0 < error < math.inf
    return SteinEstimate(mse, math.hypot(error, bias)) if is_valid else None


def _pool_means(rows: Sequence[tuple]) -> list[float]:
    """Combine rows of (count, means..., standard error) into weighted means and their error."""
    counts, *means, errors = np.array(rows, dtype=np.float64).T
    weights = counts / counts.sum()
    return [*(float(weights @ column) for column in means), math.hypot(*(weights * errors))]


def _compute_residual_terms(trial: DenoisingTrial) -> tuple[int, float, float, float]:
    """Return the first four fields of `SteinTerms`."""
    difference = np.subtract(trial.result, trial.noisy.pixels).ravel()
    residual = float(np.einsum("i,i", difference, difference, dtype=np.float64))
    sample_count, sums = difference.size, np.zeros(2)
    for channel in range(len(trial.channel_ranges)):
        valid = None if trial.noisy.missing is None else ~trial.noisy.missing[..., channel]
        pair = trial.noisy.pixels[..., channel], trial.result[..., channel]
        sums += _sum_variances(trial.noise.get_curve(channel), *pair, valid)
        sample_count -= 0 if valid is None else int(np.count_nonzero(~valid))
    if (noise_scales := trial.noisy.scale_factors) is not None:
        variances = trial.noise.std(np.nan_to_num(trial.result[:, ::3, ::3])) ** 2 + 1e-300
        sums *= [
            np.average(
                np.broadcast_to(noise_scales[:, ::3, ::3], variances.shape) ** power,
                weights=variances,
            )
            for power in (2, 4)
        ]
    variance, squared_variance_sum = sums * trial.noise.variances.mean() ** np.array([1, 2])
    residual_error = math.sqrt(2 * trial.noise.mean_correlation_area * squared_variance_sum)
    return (
        sample_count,
        residual / sample_count,
        variance / sample_count,
        residual_error / sample_count,
    )


def _sum_variances(
    curve: NoiseCurve, noisy: NDArray, result: NDArray, valid: NDArray | None
) -> NDArray:
    """Return Σv, unbiased where the curve's form allows, and Σv², over one channel."""
    if valid is None:
        # `result` is smooth, so a subsample suffices.
        intensities = result[:, 2::5, 2::5] if min(result.shape[1:]) > 128 else result
    else:
        noisy, intensities = noisy[valid], result[valid]
    if not noisy.size:
        return np.zeros(2)
    variances = evaluate_curve(curve, intensities) ** 2
    mean_variance = variances.mean()
    if isinstance(curve, ParametricNoiseCurve) and (curve.gain or curve.speckle):
        mean_variance = curve.sigma**2 + curve.gain * (noisy.mean(dtype=np.float64) - curve.offset)
        if curve.speckle:  # y² overestimates f² by the variance itself
            mean_variance += curve.speckle**2 * np.square(noisy, dtype=np.float64).mean()
            mean_variance /= 1 + curve.speckle**2
    return noisy.size * np.array([mean_variance, np.mean(variances**2)])
