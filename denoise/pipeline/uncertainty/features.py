"""The local statistics of a result and its residual, from which its error is predicted.

For the posterior mean, Cov(x | y) = Λ·∂x̂/∂y: the error is the noise that the estimator lets pass.
It passes noise in the bands where the result has detail, and the residual lacks that noise. So the
features are the band energies of both, in units of the noise, and no second run is needed.

Arrays are (windows, frames, channels, height, width), or the same with cells in place of pixels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import DEPTH
from denoise.core.color import OPPONENT_BASIS
from denoise.kernels.resample import Filter, make_box_filter, make_gaussian_filter, resample_planes
from denoise.methods import METHODS
from denoise.noise.model import NoiseModel, compute_power_spectrum, evaluate_curve
from denoise.pipeline.trial import DenoisingTrial
from denoise.pipeline.uncertainty.cell_means import average_products

CELL_SIZE = 4  # side in pixels
BINOMIAL_FILTER = Filter((0.25, 0.5, 0.25))
# Each band is the difference that its low-pass filter makes; the number is its sample spacing.
BANDS = (
    (BINOMIAL_FILTER, 1),
    (BINOMIAL_FILTER, 2),
    (BINOMIAL_FILTER, CELL_SIZE),
    (make_gaussian_filter(1.5), CELL_SIZE),
    (make_gaussian_filter(3), CELL_SIZE),
)
SUMMARY_BAND_COUNT = 4  # the bands of a mean over channels or frames
DETAIL_FILTER = make_gaussian_filter(1.66)  # a sample's detail is its difference from this mean
NARROW_POOLING, WIDE_POOLING = make_gaussian_filter(0.7), make_gaussian_filter(3.5)  # in cells
# Limits on a squared sample, in noise variances. The upper one confines the effect of a highlight.
MIN_ENERGY, MAX_ENERGY = 1e-5, 16.0
MAX_AMPLITUDE = 1e9  # in standard deviations; its square fits in float32
MIN_POWER_RATIO = 0.02
MIN_PHOTON_COUNT = 0.02  # an estimate of zero photons is not certain
CONTRAST_SAMPLE_COUNT = 4000
NEIGHBOR_OFFSETS = np.arange(-2, 3)  # the frames in a local mean
FREQUENCIES = np.pi * np.arange(-47, 48, 2) / 48  # at which the noise spectrum is integrated

type WindowSelector = Callable[[NDArray], NDArray]  # adds the leading axis of windows


class ErrorFeatures(NamedTuple):
    # The network's inputs, each of which broadcasts to the cells. One array may occur repeatedly.
    columns: Sequence[NDArray]
    detail: NDArray[np.float32]  # from 0 to 1 for each sample: how far it is from its neighbours
    noise_std: NDArray[np.float32]  # for each sample, in multiples of `unit`
    unit: float  # a typical noise standard deviation, in the image's units

    def stack_columns(self, stride: int = 1) -> NDArray[np.float32]:
        """Return the inputs of every `stride`th row and column of cells, as (features, ...)."""
        shape = self.columns[0].shape
        grid = np.s_[..., ::stride, ::stride]
        return np.array(
            [np.broadcast_to(column, shape)[grid] for column in self.columns], np.float32
        )


class _Signals(NamedTuple):
    """A result and its residual, in multiples of `ErrorFeatures.unit`."""

    result: NDArray
    residual: NDArray


def compute_features(
    trial: DenoisingTrial,
    frame_indices: NDArray[np.intp],
    select_windows: WindowSelector = lambda array: array[None],
) -> ErrorFeatures:
    """Return the features of the frames of `trial` at `frame_indices`, within the windows.

    `trial` must be finite, and `frame_indices` increasing.
    `select_windows` maps (frames, height, width, channels) to (windows, frames, ..., channels).
    """
    origins = np.array([channel_range.typical for channel_range in trial.channel_ranges])
    unit = _compute_unit(trial)

    result = select_windows(trial.result)
    residual = select_windows(trial.noisy.pixels) - result
    stack = _Signals(
        _to_planes(result - origins.astype(result.dtype), unit), _to_planes(residual, unit)
    )
    selected_frames = slice(None) if len(frame_indices) == len(trial.result) else frame_indices
    selected = _Signals(*(array[:, selected_frames] for array in stack))
    intensities = result[:, selected_frames]
    factors = trial.noisy.scale_factors
    if factors is not None:
        factors = select_windows(np.broadcast_to(factors, trial.result.shape))[:, selected_frames]
    variance = _compute_variance(trial.noise, intensities, factors, unit)

    channel_variances, mean_variances = _compute_band_variances(trial.noise, len(origins))
    extractor = _BandExtractor(variance)
    columns, self_summary, detail = extractor.describe_channels(selected, channel_variances)
    channel_mean = selected
    if len(origins) > 1:
        channel_mean = _Signals(*(array.mean(axis=2, keepdims=True) for array in selected))
        luma_extractor = _BandExtractor(variance.mean(axis=2, keepdims=True))
        columns += luma_extractor.summarize(channel_mean, mean_variances)
    else:
        columns += self_summary
    columns.append(extractor.measure_deviation(selected.result, channel_mean.result))
    frame_counts = []
    means = (
        _average_frames(stack, trial, frame_indices) if trial.joint_axes else [(selected, 1)] * 2
    )
    for mean, frame_count in means:
        columns += (
            extractor.summarize(mean, channel_variances / frame_count)
            if frame_count > 1
            else self_summary
        )
        columns.append(extractor.measure_deviation(selected.result, mean.result))
        frame_counts.append(frame_count)
    columns += extractor.describe_variance(measure_contrast(trial) / unit)
    columns += _describe_intensities(trial, intensities)
    columns += list(np.log(channel_variances / _compute_white_variances()))
    columns += [*np.log(mean_variances[1::2] / channel_variances[1::2]), *np.log(frame_counts)]
    columns += map(np.asarray, _describe_settings(trial, unit) + _describe_covariance(trial.noise))
    return ErrorFeatures(
        list(map(np.asarray, columns)), detail, np.sqrt(variance * channel_variances[0]), unit
    )


def _to_planes(array: NDArray, unit: float) -> NDArray[np.float32]:
    """Return `array` (..., channels) as planes, in multiples of `unit`."""
    channels_first = np.moveaxis(array, 4, 2)
    planes = np.empty(channels_first.shape, np.float32)
    with np.errstate(over="ignore"):
        np.divide(channels_first, unit, out=planes, casting="same_kind")
    return planes.clip(-MAX_AMPLITUDE, MAX_AMPLITUDE, out=planes)


def _compute_variance(
    noise: NoiseModel, intensities: NDArray, scale_factors: NDArray | None, unit: float
) -> NDArray[np.float32]:
    """Return the slightly smoothed noise variance of each sample, as planes in `unit`²."""
    if scale_factors is None and (terms := noise.terms) and not (terms.gain or terms.speckle):
        shape = np.moveaxis(intensities, 4, 2).shape
        return np.full(shape, max(terms.sigma / unit, 1 / MAX_AMPLITUDE) ** 2, np.float32)
    stds = evaluate_stds(noise, intensities)
    if scale_factors is not None:
        stds *= scale_factors
    variance = np.maximum(_to_planes(stds, unit), 1 / MAX_AMPLITUDE) ** 2
    return 0.8 * variance + 0.2 * resample_planes(variance, BINOMIAL_FILTER)


def _compute_unit(trial: DenoisingTrial) -> float:
    channel_range = trial.channel_ranges[0]
    stds = trial.noise.std([channel_range.typical, channel_range.maximum, channel_range.minimum])
    return float(stds[0] or stds.max() or 1)


def measure_contrast(trial: DenoisingTrial) -> float:
    """Return the range of most of the result, to which hidden texture is proportional."""
    stride = 1 + math.isqrt(trial.result[0].size // CONTRAST_SAMPLE_COUNT)
    low, high = np.quantile(trial.result[len(trial.result) // 2, ::stride, ::stride], [0.03, 0.97])
    return float(high) - float(low)


def evaluate_stds(noise: NoiseModel, intensities: NDArray) -> NDArray[np.float64]:
    """Return each channel's noise curve at `intensities` (..., channels)."""
    stds = np.empty(intensities.shape)
    for channel in range(intensities.shape[-1]):
        curve = noise.get_curve(channel)
        stds[..., channel] = evaluate_curve(curve, intensities[..., channel])
        if gain := getattr(curve, "gain", 0):
            np.maximum(stds[..., channel], gain * MIN_PHOTON_COUNT**0.5, out=stds[..., channel])
    return stds


class _BandExtractor:
    """Measures band energies relative to the noise `variance` of each sample."""

    def __init__(self, variance: NDArray) -> None:
        variances = {spacing: _average_blocks(variance, spacing) for _, spacing in BANDS[:3]}
        self._cell_variance = variances[CELL_SIZE]
        self._precisions = {spacing: 1 / array for spacing, array in variances.items()}

    def describe_variance(self, contrast: float) -> list[NDArray]:
        """Return how the noise varies around and within each cell, and its ratio to `contrast`."""
        variance = self._cell_variance
        return [
            np.log(variance / resample_planes(variance, WIDE_POOLING)),
            np.log(variance * _average_blocks(self._precisions[1], CELL_SIZE)),
            math.log(contrast + 1) - np.log(variance) / 2,
        ]

    def describe_channels(
        self, signals: _Signals, band_variances: NDArray
    ) -> tuple[list[NDArray], list[NDArray], NDArray]:
        """Return a channel's features, those of them that `summarize` has, and the `detail`."""
        result_bands, residual_bands = map(_split_bands, signals)
        residual_energy = self._measure_energy(signals.residual, 1, band_variances[0])
        columns = [
            _pool_log(residual_energy, pooling) for pooling in (NARROW_POOLING, WIDE_POOLING)
        ]
        result_summary, residual_summary = [], []
        for index, (_, spacing) in enumerate(BANDS):
            bands, variance = (
                (result_bands[index], residual_bands[index]),
                band_variances[index + 1],
            )
            result_energy, residual_energy = (
                self._measure_energy(band, spacing, variance) for band in bands
            )
            result_summary.append(_pool_log(result_energy, NARROW_POOLING))
            residual_summary.append(_pool_log(residual_energy, WIDE_POOLING))
            columns += [result_summary[-1], _pool_log(result_energy, WIDE_POOLING)]
            columns += [residual_summary[-1]]
            if index < 3:  # positive where detail was attenuated rather than kept or dropped
                product = self._measure_product(*bands, spacing, variance)
                columns += [np.arcsinh(10 * resample_planes(product, WIDE_POOLING))]
                columns += [_pool_log(residual_energy, NARROW_POOLING)]
        energy = resample_planes(signals.result, DETAIL_FILTER)
        energy -= signals.result
        energy *= energy
        energy *= self._precisions[1]
        energy /= band_variances[0]
        columns.append(_pool_log(_average_blocks(energy, CELL_SIZE), NARROW_POOLING))
        energy /= 1 + energy
        summary = result_summary[:SUMMARY_BAND_COUNT] + residual_summary[:SUMMARY_BAND_COUNT]
        return columns, summary, energy

    def summarize(self, signals: _Signals, band_variances: NDArray) -> list[NDArray]:
        """Return fewer features, for a mean over channels or frames."""
        return [
            _pool_log(self._measure_energy(band, spacing, variance), pooling)
            for array, pooling in zip(signals, (NARROW_POOLING, WIDE_POOLING), strict=True)
            for band, (_, spacing), variance in zip(
                _split_bands(array, SUMMARY_BAND_COUNT), BANDS, band_variances[1:], strict=False
            )
        ]

    def measure_deviation(self, result: NDArray, mean: NDArray) -> NDArray:
        """Return the energy of the detail by which `result` differs from a `mean`."""
        if mean is result:
            return np.array(math.log(MIN_ENERGY))
        difference = result - mean
        difference -= resample_planes(difference, make_gaussian_filter(1.5))
        return _pool_log(self._measure_energy(difference, 1, 1), NARROW_POOLING)

    def _measure_energy(self, band: NDArray, spacing: int, variance: NDArray | float) -> NDArray:
        return self._measure_product(band, band, spacing, variance)

    def _measure_product(
        self, first: NDArray, second: NDArray, spacing: int, variance: NDArray | float
    ) -> NDArray:
        precisions, side = self._precisions[spacing], CELL_SIZE // spacing
        return average_products(first, second, precisions, 1 / variance, side, MAX_ENERGY)


def _split_bands(planes: NDArray, band_count: int = len(BANDS)) -> list[NDArray]:
    bands, current_spacing = [], 1
    for low_pass_filter, spacing in BANDS[:band_count]:
        planes, current_spacing = _average_blocks(planes, spacing // current_spacing), spacing
        low_pass = resample_planes(planes, low_pass_filter)
        bands.append(planes - low_pass)
        planes = low_pass
    return bands


def _average_blocks(planes: NDArray, side: int) -> NDArray:
    return planes if side == 1 else resample_planes(planes, make_box_filter(side, side))


def _pool_log(energy: NDArray, pooling: Filter) -> NDArray:
    return np.log(resample_planes(energy, pooling) + np.float32(MIN_ENERGY))


def _average_frames(
    stack: _Signals, trial: DenoisingTrial, frame_indices: NDArray[np.intp]
) -> list[tuple[_Signals, int]]:
    """Return two means around each frame, with their frame counts: a long one and a local one.

    The long mean spans time or bands if there is such an axis; the local one spans the last axis.
    """
    lengths = [length for _, length in trial.axes]
    long_axis = next((index for index, axis in enumerate(trial.axes) if axis[0] != DEPTH), 0)
    positions = list(np.unravel_index(frame_indices, lengths))
    inner_positions = positions[-1]
    positions[long_axis] = 0 * frame_indices
    neighbor_count = min(len(NEIGHBOR_OFFSETS), lengths[-1])
    starts = frame_indices - inner_positions
    starts += (inner_positions + NEIGHBOR_OFFSETS[0]).clip(0, lengths[-1] - neighbor_count)

    def average_long(array: NDArray) -> NDArray:
        frames = array.reshape(len(array), *lengths, *array.shape[2:])
        means = frames.mean(axis=1 + long_axis, keepdims=True)
        return np.moveaxis(means, 0, -4)[tuple(positions)].swapaxes(0, 1)

    def average_local(array: NDArray) -> NDArray:
        total = array[:, starts]
        for offset in range(1, neighbor_count):
            total += array[:, starts + offset]
        return total / neighbor_count

    return [
        (_Signals(*map(average_long, stack)), lengths[long_axis]),
        (_Signals(*map(average_local, stack)), neighbor_count),
    ]


def _compute_band_variances(noise: NoiseModel, channel_count: int) -> tuple[NDArray, NDArray]:
    """Return the variance of ε in all and in each band: by channel, and of the channels' mean.

    Both have shape (1 + bands, channels or 1, 1, 1).
    """
    plane_variances = np.array(
        [
            _integrate_spectrum(noise.covariance[plane % len(noise.covariance)])
            for plane in range(channel_count)
        ]
    ).T
    basis = OPPONENT_BASIS if channel_count == len(OPPONENT_BASIS) else np.eye(channel_count)
    floor = MIN_ENERGY * _compute_white_variances()
    by_channel, of_mean = (
        ((plane_variances @ weights**2)[..., None, None] + floor).astype(np.float32)
        for weights in (basis, basis.mean(axis=1, keepdims=True))
    )
    return by_channel, of_mean


def _compute_white_variances() -> NDArray:
    return _integrate_spectrum(np.ones((1, 1)))[:, None, None, None]


def _integrate_spectrum(covariance: NDArray) -> NDArray:
    """Return the total variance of noise with the autocovariance `covariance`, and each band's."""
    power = compute_power_spectrum(covariance, FREQUENCIES, FREQUENCIES)
    return np.tensordot(_compute_band_responses(), power, 2) / power.size


@functools.cache
def _compute_band_responses() -> NDArray:
    """Return the squared frequency responses of the identity and of each band."""

    def compute_response(taps: Sequence[float], spacing: int) -> NDArray:
        offsets = spacing * (np.arange(len(taps)) - (len(taps) - 1) / 2)
        response = np.cos(np.outer(FREQUENCIES, offsets)) @ np.array(taps)
        return np.outer(response, response)

    low_pass, current_spacing = compute_response((1,), 1), 1
    responses = [low_pass]
    for low_pass_filter, spacing in BANDS:
        box_filter = make_box_filter(spacing // current_spacing)
        low_pass = low_pass * compute_response(box_filter.taps, current_spacing)
        response = compute_response(low_pass_filter.taps, spacing)
        responses.append(low_pass * (1 - response))
        low_pass, current_spacing = low_pass * response, spacing
    return np.square(responses)


def _describe_intensities(trial: DenoisingTrial, intensities: NDArray) -> list[NDArray]:
    """Return how fast the noise grows with the intensity, and how near that is to clipping."""
    rows, columns = (
        np.minimum(np.arange(0, size, CELL_SIZE) + CELL_SIZE // 2, size - 1)
        for size in intensities.shape[2:4]
    )
    intensities = intensities[:, :, rows][:, :, :, columns].astype(np.float64)
    tiny = np.finfo(np.float64).tiny
    stds = evaluate_stds(trial.noise, intensities) + tiny
    growth = np.log(evaluate_stds(trial.noise, intensities + stds) + tiny) - np.log(stds)
    minima, maxima = np.array(
        [
            (item.minimum if item.is_clipped_low else -np.inf,
             item.maximum if item.is_clipped_high else np.inf)
            for item in trial.channel_ranges
        ]
    ).T  # fmt: skip
    proximities = (
        stds / (stds + np.maximum(distance, 0))
        for distance in (intensities - minima, maxima - intensities)
    )
    return [np.moveaxis(column, 4, 2) for column in (np.arcsinh(20 * growth), *proximities)]


def _describe_covariance(noise: NoiseModel) -> list[float]:
    """Return the relative power at zero frequency of luma and chroma, and their variance ratio."""
    variances = np.maximum(noise.variances[[0, -1]], MIN_ENERGY)
    powers = noise.covariance[[0, -1]].sum(axis=(1, 2)) / variances
    return np.log(np.maximum([*powers, variances[1] / variances[0]], MIN_POWER_RATIO)).tolist()


def _describe_settings(trial: DenoisingTrial, unit: float) -> list[float]:
    noise, options = trial.noise, trial.options
    return [
        noise.uncertainty is not None,
        math.log((noise.uncertainty or 0) + 0.01),
        noise.covariance.shape[1] > 1,
        math.asinh(5 * math.hypot(*noise.banding_stds) / unit),
        bool(noise.correlation_lengths or noise.fixed_pattern_fraction),
        math.log(len(trial.channel_ranges)),
        options.effort == "fast",
        options.method != "patch",
        METHODS[options.method].needs_stabilization,
        math.log(max(options.strength, 1)),
    ]
