"""Noise that varies from frame to frame: a factor on the noise model for each frame."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.noise.estimation import curve_fitting
from denoise.noise.estimation.inference import FrameNoiseEstimate
from denoise.noise.estimation.model_fitting import collect_points
from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from denoise.noise.scale_map import NoiseScaleMap

MAX_FRAME_FACTOR = 50  # bounds the ratio of a frame's noise to the median, in both directions
BLOCK_ERROR = 0.2  # the sampling error of one block's log variance
# Signal adds to the power at high frequencies, so that power falls less than the noise does. The
# network's deviation of a frame from the median is believed up to this multiple of the power's.
MAX_DEVIATION_RATIOS = {"lower": 3.0, "higher": 1.5}


def has_frame_variation(estimates: Sequence[FrameNoiseEstimate], noise: NoiseModel) -> bool:
    """Return whether the noise varies between frames by more than estimation error explains."""
    error_variance = np.mean([estimate.median_error**2 for estimate in estimates])
    return bool(
        np.var(_compute_log_ratios(estimates, noise))
        > curve_fitting.FRAME_FACTOR_PENALTY + error_variance
    )


def fit_frame_factors(
    estimates: list[FrameNoiseEstimate],
    frame_count: int,
    fit_model: Callable[[list[FrameNoiseEstimate]], NoiseModel],
) -> NoiseModel:
    """Fit a noise model with a scale factor for each frame."""
    subsample = slice(None, None, -(-len(estimates) // 64))
    noise = NoiseModel((ParametricNoiseCurve(1.0),))
    for _ in range(2):
        log_ratios = _compute_log_ratios(estimates, noise, corroborate=False)
        log_ratios -= np.median(log_ratios)
        pairs = zip(estimates[subsample], log_ratios[subsample], strict=True)
        noise = fit_model(
            [
                estimate._replace(log_strengths=estimate.log_strengths - log_ratio)
                for estimate, log_ratio in pairs
            ]
        )
    # Each estimate includes noise from neighbouring frames. Multiplicative updates unmix it.
    frame_indices = [estimate.frame_index for estimate in estimates]
    mixed_variances = np.exp(_compute_log_ratios(estimates, noise))
    variances = np.interp(range(frame_count), frame_indices, mixed_variances)
    for _ in range(4):
        expected = [
            sum(fraction * variances[index] for index, fraction in estimate.frame_fractions.items())
            for estimate in estimates
        ]
        variances[frame_indices] *= mixed_variances / expected
    factors = np.sqrt(variances)
    return replace(noise, frame_factors=np.maximum(factors, np.median(factors) / MAX_FRAME_FACTOR))


def override_frame_factors(
    noise: NoiseModel,
    frame_count: int,
    estimates: Mapping[int, FrameNoiseEstimate | None],
    power_ratios: Mapping[int, float],
) -> NoiseModel:
    """Return `noise` with the factors of some frames set by their own `estimates`; 0 for None.

    `power_ratios` has their power at high frequencies, relative to that of the other frames.
    """
    factors = np.ones(frame_count) if noise.frame_factors is None else noise.frame_factors.copy()
    for frame_index, estimate in estimates.items():
        factors[frame_index] = 0
        if estimate:
            log_ratio = _compute_log_ratios([estimate], noise)
            support = np.log(power_ratios[frame_index] or 1)
            factors[frame_index] = np.exp(_limit_deviations(log_ratio, support).item() / 2)
    return replace(noise, frame_factors=factors) if (factors != 1).any() else noise


def _limit_deviations(deviations: NDArray, support: NDArray) -> NDArray:
    return deviations.clip(
        MAX_DEVIATION_RATIOS["lower"] * np.minimum(support, 0),
        MAX_DEVIATION_RATIOS["higher"] * np.maximum(support, 0),
    )


def _compute_log_ratios(
    estimates: Sequence[FrameNoiseEstimate], noise: NoiseModel, *, corroborate: bool = True
) -> NDArray:
    """Return the log of each frame's estimated variance over the variance that `noise` predicts.

    If `corroborate`, a frame deviates from the median only as far as its power at high frequencies
    supports that, which needs no network.
    """
    log_ratios, log_power_ratios = np.zeros((2, len(estimates)))
    is_white = noise.covariance.shape[1] == 1
    for index, estimate in enumerate(estimates):
        points = collect_points([estimate], None, is_white=is_white)
        fitted = curve_fitting.predict_log_variances(noise.std, points, max_undershoot=20)
        if isinstance(noise.scale_map, NoiseScaleMap):
            fitted += 2 * np.log(curve_fitting.sample_grid(noise.scale_map.grid, points.positions))
        log_ratios[index] = points.compute_weighted_mean(points.log_variances - fitted)
        log_power_ratios[index] = np.quantile(estimate.log_detail_powers - fitted, 0.25)
    # Doubt about one frame is no evidence that its noise differs.
    cautions = np.array([estimate.log_shrinkage for estimate in estimates])
    log_ratios += cautions - np.median(cautions)
    median, limit = np.median(log_ratios), 2 * np.log(MAX_FRAME_FACTOR)
    deviations = np.clip(log_ratios - median, -limit, limit)
    if corroborate:
        # Deviations that the network's own error could explain are shrunk.
        block_counts = np.array([len(estimate.weights) for estimate in estimates])
        errors = 2 * np.hypot(
            [estimate.median_error for estimate in estimates], BLOCK_ERROR / block_counts**0.5
        )
        deviations *= deviations**2 / (deviations**2 + errors**2)
        deviations = _limit_deviations(deviations, log_power_ratios - np.median(log_power_ratios))
    return median + deviations
