"""Raphan and Simoncelli's image methods: a coring function for each band of a pyramid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from denoise.core.options import Options
from denoise.core.tiling import FULL_WINDOW, Window
from denoise.coring import local_fit, parametric, threshold
from denoise.coring.histograms import KNOTS, Float64Array, PiecewiseLinear, compute_histogram
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import FitData, PlaneNoise, Planes
from denoise.transforms.pyramid import SteerablePyramid
from denoise.transforms.pyramid_filters import Band, PowerSpectrum

# A band with less noise, as in an image one pixel wide, is not modified.
_MIN_NOISE_STD = 1e-6
_NO_CORRECTION = PiecewiseLinear(np.zeros(1), np.zeros(1))

# A density smoothed by unit noise falls by at most 8% between these two ranges.
_PEAK_MASK = np.abs(KNOTS) < 0.25
_FLANK_MASK = (np.abs(KNOTS) <= 0.5) & ~_PEAK_MASK
# Tolerances for sampling error, as a factor and as a count.
_MAX_PEAK_RATIO, _PEAK_COUNT_TOLERANCE = 1.2, 3.0
_SPIKE_RETENTION = 0.003  # if the noise is overestimated, the spike is the only data to fit


class Pyramid(Protocol):
    bands: list[Band]

    def __init__(self, shape: tuple[int, int]) -> None: ...
    def compute_noise_stds(self, power_spectrum: PowerSpectrum) -> list[float]: ...
    def analyze(self, plane: NDArray, thread_pool: ThreadPool) -> list[NDArray]: ...
    def synthesize(self, coefficients: Sequence[NDArray], thread_pool: ThreadPool) -> NDArray: ...


class Decomposition(NamedTuple):
    plane: NDArray
    pyramid: Pyramid
    coefficients: list[NDArray]


@dataclass(frozen=True)
class CoredBand:
    """The fitted coring function of one band, in units of the band's noise standard deviation."""

    band: Band
    knots: Float64Array
    counts: Float64Array  # histogram of the noisy coefficients at the occupied knots
    correction: PiecewiseLinear  # estimate = coefficient + correction(coefficient)


@dataclass(frozen=True)
class SubbandCoring:
    """The coring functions of each channel. The lowpass band is not modified."""

    pyramid_class: type[Pyramid]
    noise: tuple[PlaneNoise, ...]
    channels: list[list[CoredBand]]
    # A small image is its own fit data, so the first `apply` reuses each channel's decomposition.
    decomposition_cache: dict[int, Decomposition]

    def apply(self, planes: Planes, thread_pool: ThreadPool, core: Window = FULL_WINDOW) -> Planes:
        def denoise_channel(channel: int) -> NDArray:
            decomposition = self.decomposition_cache.pop(channel, None)
            if decomposition is None or not np.array_equal(decomposition.plane, planes[0, channel]):
                decomposition = _decompose_plane(
                    self.pyramid_class, planes[0, channel], thread_pool
                )
            plane, pyramid, coefficients = decomposition
            stds = pyramid.compute_noise_stds(self.noise[channel].compute_power_spectrum)

            def correct_band(index: int) -> None:
                cored, values = self.channels[channel][index], coefficients[index]
                cored.correction(values, unit=max(stds[index], _MIN_NOISE_STD), out=values)

            thread_pool.map(correct_band, range(len(stds)))
            coefficients[-1].fill(0)
            # Only the correction is synthesised, so rounding errors scale with the noise.
            return plane + pyramid.synthesize(coefficients, thread_pool)

        return np.stack(thread_pool.map(denoise_channel, range(len(self.channels))))[None]


def fit_denoiser(
    fit_correction: Callable, fit_data: FitData, options: Options, thread_pool: ThreadPool
) -> SubbandCoring:
    """Sum each band's histogram over the tiles, and pass it to `fit_correction`."""
    pyramid_class = _get_pyramid_class(options.pyramid)
    decomposition_cache: dict[int, Decomposition] = {}

    def fit_band(band: Band, histograms: Float64Array) -> CoredBand:
        is_occupied = histograms[0] > 0
        inputs = histograms if options.oracle else [_suppress_zero_spike(histograms[0])]
        correction = fit_correction(*inputs) if is_occupied.any() else _NO_CORRECTION
        return CoredBand(band, KNOTS[is_occupied], histograms[0, is_occupied], correction)

    def fit_channel(channel: int) -> list[CoredBand]:
        def compute_tile_histograms(index: int) -> Float64Array:
            noisy, true_noise = (
                _decompose_plane(pyramid_class, fit_data.tiles[index][0, channel], thread_pool),
                None,
            )
            if options.oracle and fit_data.clean:
                clean = fit_data.clean[index][0, channel]
                true_noise = _decompose_plane(pyramid_class, noisy.plane - clean, thread_pool)
            if len(fit_data.tiles) == 1:
                decomposition_cache[channel] = noisy
            return _compute_histograms(noisy, true_noise, fit_data.noise[channel], thread_pool)

        pooled_histograms = np.sum(
            thread_pool.map(compute_tile_histograms, range(len(fit_data.tiles))), axis=0
        )
        pairs = zip(pyramid_class.bands, pooled_histograms, strict=True)
        return thread_pool.map(lambda pair: fit_band(*pair), pairs)

    channels = thread_pool.map(fit_channel, range(len(fit_data.noise)))
    return SubbandCoring(pyramid_class, fit_data.noise, channels, decomposition_cache)


fit_priorfree_denoiser = partial(
    fit_denoiser, lambda histogram: local_fit.fit_blended_correction(histogram).get_odd_part()
)
fit_ggd_denoiser = partial(fit_denoiser, parametric.fit_correction)
fit_threshold_denoiser = partial(fit_denoiser, threshold.fit_threshold_correction)


def _get_pyramid_class(name: str) -> type[Pyramid]:
    if name == "pyrtools":
        from denoise.transforms.pyramid_pyrtools import PyrtoolsPyramid

        return PyrtoolsPyramid
    return SteerablePyramid


def _decompose_plane(
    pyramid_class: type[Pyramid], plane: NDArray, thread_pool: ThreadPool
) -> Decomposition:
    """Decompose `plane` minus its first pixel, so that a constant gives bands of exactly zero."""
    pyramid = pyramid_class(plane.shape)
    return Decomposition(plane, pyramid, pyramid.analyze(plane - plane[0, 0], thread_pool))


def _compute_histograms(
    noisy: Decomposition,
    true_noise: Decomposition | None,
    noise: PlaneNoise,
    thread_pool: ThreadPool,
) -> Float64Array:
    """Return histograms as (bands, 1, knots). A second row sums any `true_noise` per knot."""
    stds = noisy.pyramid.compute_noise_stds(noise.compute_power_spectrum)
    histograms = np.zeros((len(stds), 1 if true_noise is None else 2, len(KNOTS)))

    def accumulate_band(index: int) -> None:
        values, std = noisy.coefficients[index], stds[index]
        histograms[index, 0] = compute_histogram(values, unit=std)
        if true_noise is not None:
            weights = true_noise.coefficients[index] / std
            histograms[index, 1] = compute_histogram(values, unit=std, weights=weights)

    thread_pool.map(
        accumulate_band, [index for index, std in enumerate(stds) if std > _MIN_NOISE_STD]
    )
    return histograms


def _suppress_zero_spike(histogram: Float64Array) -> Float64Array:
    """Cap the spike at zero that comes from noiseless areas, such as a border or a clipped sky."""
    max_count = _MAX_PEAK_RATIO * histogram[_FLANK_MASK].mean() + _PEAK_COUNT_TOLERANCE
    return histogram - (1 - _SPIKE_RETENTION) * np.maximum(histogram - max_count, 0) * _PEAK_MASK
