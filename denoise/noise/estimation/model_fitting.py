"""Fitting a `NoiseModel` to the per-frame estimates of the network."""

from dataclasses import replace

import numpy as np

from denoise.core.frame import Frame
from denoise.core.image import Image
from denoise.core.mosaic import get_site_colors
from denoise.noise.estimation import curve_fitting
from denoise.noise.estimation.curve_fitting import VariancePoints
from denoise.noise.estimation.features import BAND_SIZES, BLOCK_SIZE, LUMA_BAND_COUNT
from denoise.noise.estimation.inference import FrameNoiseEstimate
from denoise.noise.estimation.noiseless import ValueHistogram
from denoise.noise.estimation.spectrum import compute_autocovariances
from denoise.noise.model import NoiseCurve, NoiseModel
from denoise.noise.scale_map import NoiseScaleMap, refine_seams

MIN_ZERO_COUNT_FRACTION = 0.002  # of pixels with zero photons, to detect integer counts
# If luma's relative variance is this close to 1, white noise is independent between channels.
LUMA_VARIANCE_TOLERANCE = 0.25
# A spectrum whose log power deviates less than this from its mean is treated as white.
MAX_WHITE_DEVIATION = 0.15
# The relative standard error of the standard deviation, for a mean absolute error of 1 in the log
# variance.
ERROR_TO_UNCERTAINTY = 0.63
CLASSICAL_UNCERTAINTY = 0.05  # the bias of the Marchenko-Pastur fit in a small block


def collect_points(
    estimates: list[FrameNoiseEstimate], channels: list[int] | None, *, is_white: bool
) -> VariancePoints:
    """Return a point per block and channel, or per block if `channels` is None."""
    parts = []
    for estimate in estimates:
        log_variances = estimate.compute_log_variances(white=is_white)
        if channels is None:
            parts.append(
                (
                    estimate.intensities.mean(axis=0),
                    estimate.positions,
                    log_variances,
                    estimate.weights,
                )
            )
        for channel in [index % len(estimate.intensities) for index in channels or ()]:
            intensities = estimate.intensities[channel]
            # Near its maximum a channel may be clipped, and then has less noise than the others.
            is_clipped = (
                intensities + 1.5 * np.exp(log_variances / 2) > estimate.channel_maxima[channel]
            )
            weights = estimate.weights * np.where(is_clipped, 0.003, 1)
            parts.append(
                (
                    intensities,
                    estimate.positions,
                    log_variances + estimate.channel_log_ratios[channel],
                    weights,
                )
            )
    points = VariancePoints(*map(np.concatenate, zip(*parts, strict=True)))
    # An error matters more where the noise is stronger.
    importance = np.exp(
        np.clip(points.log_variances - points.compute_weighted_mean(points.log_variances), -3, 3)
        / 3
    )
    return points._replace(weights=points.weights**0.7 * importance)


def _is_white(estimates: list[FrameNoiseEstimate], plane_count: int) -> bool:
    """Return whether the noise is white, or the part of it that is worth removing is."""
    bands = slice(LUMA_BAND_COUNT if plane_count == 1 else None)
    spectrum = np.mean([estimate.spectrum[bands] for estimate in estimates], axis=0)
    deviation = np.cov(spectrum, aweights=BAND_SIZES[bands], ddof=0) ** 0.5
    white_logit = np.mean([estimate.white_logit for estimate in estimates])
    return bool(white_logit > 0 or deviation < MAX_WHITE_DEVIATION)


def _choose_grid_shape(group: Image, point_count: int, plane_count: int) -> tuple[int, int]:
    """Return the cells of a scale map, of which there are fewer if the points are sparse."""
    height, width, _ = group.plane_shape
    max_cells = curve_fitting.MAX_SCALE_MAP_CELLS
    if point_count * BLOCK_SIZE**2 < height * width / 2:
        max_cells = min(max_cells, max(round((point_count / plane_count) ** 0.5), 4))
    return min(-(-height // BLOCK_SIZE), max_cells), min(-(-width // BLOCK_SIZE), max_cells)


def fit_classical_model(points: VariancePoints, minimum: float, group: Image) -> NoiseModel:
    """Fit white noise to the `points` of a classical estimator. `minimum` is the lowest sample."""
    context = curve_fitting.FitContext(minimum, 0, "unknown", group.sensor, group.gain)
    curve, log_grid = curve_fitting.fit_curve_and_scale_map(
        points, context, _choose_grid_shape(group, len(points.weights) // BLOCK_SIZE, 1)
    )
    scale_map = (
        None if log_grid is None else NoiseScaleMap(np.exp(log_grid / 2), group.plane_shape[:2])
    )
    return NoiseModel((curve,), uncertainty=CLASSICAL_UNCERTAINTY, scale_map=scale_map)


def fit_noise_model(
    estimates: list[FrameNoiseEstimate],
    histogram: ValueHistogram,
    group: Image,
    typical_frame: Frame,
    *,
    is_folded: bool,
) -> NoiseModel:
    """Fit the curves, the covariance and any scale map that explain `estimates`.

    If the frames were folded, their geometry is lost, so the noise is white and has no scale map.
    """
    plane_count = max(len(estimate.intensities) for estimate in estimates)
    is_white = is_folded or _is_white(estimates, plane_count)
    covariances = [
        compute_autocovariances(estimate.spectrum, plane_count, white=is_white)
        for estimate in estimates
    ]
    covariance = np.mean(
        [planes / planes.max(axis=(1, 2)).mean() for planes in covariances], axis=0
    )
    if is_white and (group.mosaic or abs(covariance[0].item() - 1) < LUMA_VARIANCE_TOLERANCE):
        covariance = np.ones((1, 1, 1))
    unique_values, counts = histogram
    minimum = min(
        unique_values.min(initial=np.inf).item(), *(estimate.minimum for estimate in estimates)
    )
    # Integer photon counts are evenly spaced, and many pixels have a count of zero.
    spacings, count_step = np.diff(unique_values[:3].astype(np.float64)), 0.0
    if is_white and spacings.size and np.allclose(spacings, spacings[0], 1e-3, 0):
        count_step = (
            float(spacings[0]) if counts[0] > MIN_ZERO_COUNT_FRACTION * counts.sum() else 0.0
        )
    points = collect_points(
        estimates, list(range(plane_count)) if is_white else None, is_white=is_white
    )
    height, width, _ = group.plane_shape
    grid_shape = _choose_grid_shape(group, len(points.log_variances), plane_count)
    context = curve_fitting.FitContext(minimum, count_step, "unknown", group.sensor, group.gain)
    if group.mosaic or group.sensor or (plane_count > 1 and not is_white):
        context = context._replace(processing="raw" if is_white else "developed")
    curve, log_grid = curve_fitting.fit_curve_and_scale_map(
        points, context, (1, 1) if is_folded else grid_shape
    )
    curves: list[NoiseCurve] = [curve]

    def remove_spatial_scale(points: VariancePoints) -> VariancePoints:
        return (
            points
            if log_grid is None
            else points.subtract_log_variances(
                curve_fitting.sample_grid(log_grid, points.positions)
            )
        )

    if is_white and plane_count > 1:
        channel_fits = [
            curve_fitting.fit_curve(
                remove_spatial_scale(collect_points(estimates, [channel], is_white=True)), context
            )
            for channel in range(plane_count)
        ]
        shared_cost = curve_fitting.fit_curve(remove_spatial_scale(points), context)[1]
        if (
            np.mean([cost for _, cost in channel_fits]) + context.get_penalty("channels")
            < shared_cost
        ):
            curves = [
                channel_fits[channel][0]
                for channel in (
                    get_site_colors(group.mosaic) if group.mosaic else range(plane_count)
                )
            ]
    median_error = np.mean([estimate.median_error for estimate in estimates])
    log_caution = np.mean([estimate.compute_log_caution(white=is_white) for estimate in estimates])
    uncertainty = float(np.hypot(ERROR_TO_UNCERTAINTY * median_error, np.expm1(log_caution / 2)))
    noise = NoiseModel(tuple(curves), covariance, uncertainty)
    if log_grid is None:
        return noise
    scale_map = NoiseScaleMap(np.exp(log_grid / 2), (height, width))
    return replace(noise, scale_map=refine_seams(scale_map, typical_frame, noise.std))
