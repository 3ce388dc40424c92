"""Penalised fits of the block variances: variance = curve(intensity) × scale(position) × factor.

All fits are to log variances. A more complex model is selected only if it lowers their mean squared
error by more than its penalty. An error of 0.01 is 5% in the standard deviation, and costs about
0.03 dB.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.image import SensorInfo
from denoise.noise.model import (
    NoiseCurve,
    ParametricNoiseCurve,
    TabulatedNoiseCurve,
    evaluate_curve,
)

PENALTIES = {"line": 0.003, "speckle": 0.006, "table": 0.016, "scale_map": 0.012, "channels": 0.008}
RAW_PENALTY_FACTOR = 6  # applies to every model except a line, in raw data
DEVELOPED_PENALTY = 0.25  # added for any curve, in correlated colour noise
PHOTON_COUNT_BONUS = 0.04  # a photon count model has no free parameter, so rarely fits by chance
SCALE_MAP_LOSS_FACTOR = 3  # a scale map has so many parameters that it halves even random errors
FRAME_FACTOR_PENALTY = 0.02
# The intensity bins blend equal widths (BIN_RANGE_WEIGHT) with equal total block weights.
BIN_COUNT, BIN_RANGE_WEIGHT = 12, 0.5
SMOOTHNESS_WEIGHT = 0.01  # penalty on the second differences of a tabulated curve
BORDER_WEIGHT = 0.25  # of a raw file's masked border; the block weights sum to 1
MAX_ORIGIN_DISTANCE = 1e7  # in noise deviations below the blocks; a lower sample is a stray value
MAX_SCALE_MAP_CELLS = 24  # along each axis


class FitContext(NamedTuple):
    """Prior information about an image, other than its block statistics."""

    minimum: float  # the lowest sample value
    count_step: float  # the spacing of the values if they may be integer photon counts, else 0
    processing: Literal["raw", "developed", "unknown"]
    sensor: SensorInfo | None
    gain: float | None  # that the file states, in image units per electron

    def get_penalty(self, model_name: str) -> float:
        """Return the complexity penalty for `model_name`, a key of `PENALTIES`.

        The variance of raw data is one line for all colours. Developing a colour image mixes its
        channels, so that a channel's intensity says little about its noise.
        """
        if self.processing == "developed":
            return PENALTIES[model_name] + DEVELOPED_PENALTY
        return PENALTIES[model_name] * (
            RAW_PENALTY_FACTOR if self.processing == "raw" and model_name != "line" else 1
        )


class VariancePoints(NamedTuple):
    """Noise variance estimates, with one point per block and channel."""

    intensities: NDArray
    positions: NDArray  # (points, 2), from 0 to 1
    log_variances: NDArray  # (points,)
    weights: NDArray

    def compute_weighted_mean(self, values: NDArray) -> float:
        return float(np.einsum("n,n", self.weights, values) / self.weights.sum())

    def compute_loss(self, fitted: NDArray) -> float:
        """Return the pseudo-Huber loss of `fitted`: a robust mean squared error."""
        return self.compute_weighted_mean(2 * np.sqrt(1 + (self.log_variances - fitted) ** 2) - 2)

    def subtract_log_variances(self, log_offsets: NDArray) -> VariancePoints:
        return self._replace(log_variances=self.log_variances - log_offsets)

    def select_points(self, selection: NDArray) -> VariancePoints:
        return VariancePoints(*(array[selection] for array in self))


def predict_log_variances(
    curve: NoiseCurve, points: VariancePoints, max_undershoot: float = 2
) -> NDArray:
    """Return the log variances of `curve`, at most `max_undershoot` below the lowest point's."""
    with np.errstate(divide="ignore"):
        return np.maximum(
            2 * np.log(evaluate_curve(curve, points.intensities)),
            points.log_variances.min() - max_undershoot,
        )


def fit_curve(points: VariancePoints, context: FitContext) -> tuple[NoiseCurve, float]:
    """Return the best curve and its cost, which is its loss plus its penalty.

    Read noise and offset are not identifiable from one image, so a line starts at the lowest
    sample, unless it reaches zero variance above that. For a raw file, the line starts at the black
    level.
    """
    count_step, sensor = context.count_step, context.sensor
    scale = np.exp(points.compute_weighted_mean(points.log_variances) / 2)
    minimum = max(context.minimum, float(points.intensities.min() - MAX_ORIGIN_DISTANCE * scale))
    candidates: list[tuple[NoiseCurve, float]] = [(ParametricNoiseCurve(float(scale)), 0)]
    if count_step and not sensor:
        candidates.append(
            (ParametricNoiseCurve(gain=count_step, offset=minimum), -PHOTON_COUNT_BONUS)
        )
    intensities, log_values, weights = _bin_by_intensity(points)
    if sensor:
        minimum = sensor.black_level
        if sensor.dark_variance:
            intensities, log_values = (
                np.append(intensities, minimum),
                np.append(log_values, np.log(sensor.dark_variance)),
            )
            weights = np.append(weights, BORDER_WEIGHT)
    if sensor and sensor.noise_profile:
        profile_curve = ParametricNoiseCurve(
            max(sensor.noise_profile[1], 0) ** 0.5,
            max(sensor.noise_profile[0], 0),
            sensor.black_level,
        )
        candidates.append((profile_curve, -context.get_penalty("line")))
    if context.gain and not sensor:
        # Cards often outlive scaling and stacking, so the gain wins only if it fits as well.
        floor = (
            np.average(
                np.exp(log_values) - context.gain * (intensities - minimum),
                weights=weights * np.exp(-2 * (log_values - log_values.min())),
            )
            if len(intensities)
            else -1
        )
        if floor >= 0:
            stated_curve = ParametricNoiseCurve(float(floor) ** 0.5, context.gain, minimum)
            candidates.append((stated_curve, -context.get_penalty("line")))
    if len(intensities) > 2:
        signals, variances = (intensities - minimum) / scale, np.exp(log_values - 2 * np.log(scale))
        intercept, slope = _regress_variances(
            np.array([np.ones_like(signals), signals]), variances, weights
        )
        if slope > 0:
            offset = minimum - min(intercept, 0) / slope * scale
            candidates.append(
                (
                    ParametricNoiseCurve(scale * max(intercept, 0) ** 0.5, scale * slope, offset),
                    context.get_penalty("line"),
                )
            )
        if minimum >= 0:
            (speckle_variance,) = _regress_variances(
                (intensities[None] / scale) ** 2, variances, weights
            )
            candidates.append(
                (
                    ParametricNoiseCurve(speckle=speckle_variance**0.5),
                    context.get_penalty("speckle"),
                )
            )
        second_differences = np.diff(np.eye(len(intensities)), 2, axis=0)
        smoothed_logs = np.linalg.solve(
            np.diag(weights)
            + SMOOTHNESS_WEIGHT / BIN_COUNT * second_differences.T @ second_differences,
            weights * log_values,
        )
        candidates.append(
            (
                TabulatedNoiseCurve(intensities, np.exp(smoothed_logs / 2)),
                context.get_penalty("table"),
            )
        )
    costs = [
        points.compute_loss(predict_log_variances(curve, points)) + penalty
        for curve, penalty in candidates
    ]
    return candidates[np.argmin(costs)][0], min(costs)


def fit_scale_map(points: VariancePoints, grid_shape: tuple[int, int]) -> NDArray:
    """Return the local mean of the log variances on a grid of `grid_shape`, with zero mean."""
    row_weights, column_weights = _compute_cell_weights(points.positions, grid_shape)
    weights = points.weights**0.5  # so that textured areas still influence their local estimate
    grid = (
        (row_weights * weights * points.log_variances)
        @ column_weights.T
        / ((row_weights * weights) @ column_weights.T)
    )
    return grid - points.compute_weighted_mean(sample_grid(grid, points.positions))


def sample_grid(grid: NDArray, positions: NDArray) -> NDArray:
    """Return the cells of `grid` at `positions`, which are (points, 2) from 0 to 1."""
    cell_indices = np.minimum(positions * grid.shape, np.subtract(grid.shape, 1)).astype(np.intp)
    return grid[cell_indices[:, 0], cell_indices[:, 1]]


def fit_curve_and_scale_map(
    points: VariancePoints, context: FitContext, grid_shape: tuple[int, int]
) -> tuple[NoiseCurve, NDArray | None]:
    """Return the curve, and a grid of log variance factors if that outweighs its penalty."""
    curve, cost = fit_curve(points, context)
    best_fit: tuple[NoiseCurve, NDArray | None] = curve, None
    if points.compute_loss(predict_log_variances(curve, points)) < PENALTIES["scale_map"]:
        return best_fit
    # Intensity and position are often correlated, so the alternation is started from each of them.
    for initial_fit in (np.zeros_like(points.log_variances), predict_log_variances(curve, points)):
        fitted = initial_fit
        for _ in range(2):
            log_grid = fit_scale_map(points.subtract_log_variances(fitted), grid_shape)
            curve, loss = fit_curve(
                points.subtract_log_variances(sample_grid(log_grid, points.positions)),
                context._replace(count_step=0),
            )
            fitted = predict_log_variances(curve, points)
        if (
            candidate_cost := SCALE_MAP_LOSS_FACTOR * loss + context.get_penalty("scale_map")
        ) < cost:
            best_fit, cost = (curve, log_grid), candidate_cost
    return best_fit


def _compute_cell_weights(positions: NDArray, grid_shape: tuple[int, int]) -> list[NDArray]:
    """Return each point's weight in each cell, per axis. Heavy tails cover cells without points."""
    distances = (
        np.c_[:cell_count] + 0.5 - positions[:, axis] * cell_count
        for axis, cell_count in enumerate(grid_shape)
    )
    return [(1 + distance**2 / 3) ** -4 for distance in distances]


def _bin_by_intensity(points: VariancePoints) -> tuple[NDArray, NDArray, NDArray]:
    """Return the mean intensity, mean log variance and weight fraction of each intensity bin."""
    order = np.argsort(points.intensities)
    intensities, log_values, weights = (
        array[order] for array in (points.intensities, points.log_variances, points.weights)
    )
    ranks = np.cumsum(weights) / weights.sum()
    range_fractions = (intensities - intensities[0]) / (np.ptp(intensities) or 1)
    bins = np.minimum(
        BIN_COUNT * ((1 - BIN_RANGE_WEIGHT) * ranks + BIN_RANGE_WEIGHT * range_fractions),
        BIN_COUNT - 1,
    ).astype(np.intp)
    totals, *sums = (np.bincount(bins, weights * array) for array in (1, intensities, log_values))
    is_populated = np.bincount(bins) >= 3
    return (
        sums[0][is_populated] / totals[is_populated],
        sums[1][is_populated] / totals[is_populated],
        totals[is_populated] / totals.sum(),
    )


def _regress_variances(regressors: NDArray, variances: NDArray, weights: NDArray) -> list[float]:
    """Fit `regressors` (terms, bins) with the least relative error, by iterative reweighting."""
    fitted = variances
    for _ in range(4):
        weighted_regressors = regressors * weights / fitted**2
        coefficients = np.linalg.lstsq(
            weighted_regressors @ regressors.T, weighted_regressors @ variances
        )[0]
        fitted = np.maximum(coefficients @ regressors, variances / 3)
    return coefficients.tolist()
