"""Restoration of faint sources in an image that has many, such as a star field.

A fixed threshold that noise never reaches loses most sources at a signal-to-noise ratio of 5. But
noise makes as many dark peaks as bright ones, whereas sources are bright. So the dark peaks predict
the false detections at each threshold, which can be as low as their fraction allows (Benjamini and
Hochberg 1995).
"""

import math

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.resample import Filter, make_box_filter, make_gaussian_filter, resample_planes

MIN_BRIGHT_RATIO = 1.5  # of the counts of bright and of dark spots
MIN_BRIGHT_EXCESS = 2.5  # their difference, in standard deviations
CENSUS_SCORES = np.array([3.8, 4.5, 5.3])  # beyond which spots are counted
# Standard deviations in pixels. One of them has 90% of the best SNR for any FWHM from 1.6 to 8.
PROFILE_WIDTHS = (1.1, 2.1)
MAX_SPIKE_SCORE = 2.5  # in standard deviations
BACKGROUND_RADIUS, RIDGE_RADIUS = 4.5, 3  # in profile widths
RING_POINT_COUNT = 12
MAX_RIDGE_FRACTION = 0.3  # of a peak's height; a source has 0.1, and a filament more
MAX_TAIL_FACTOR = 3  # more dark peaks than this multiple of a Gaussian's are the sensor's defects
FALSE_DISCOVERY_RATE, SCORE_RANGE = 0.1, 2  # per width, in that range above a threshold
# The noise is scaled to match the dark peaks beyond this score. A noise model would not do: in a
# crowded field it counts the faint sources as noise.
CALIBRATION_SCORE = 2.5
THRESHOLDS = np.arange(2.7, 6, 0.05)  # candidates, in standard deviations of the filtered noise
# Noise that is more skewed, by clipping or by low counts, makes excess bright peaks itself.
# The detection filter divides the skewness of white noise by about 3.
MAX_WHITE_SKEWNESS, MAX_CORRELATED_SKEWNESS = 0.5, 0.17
CHANCE_COUNT = 3  # so few peaks are no evidence of a population
RAMP_WIDTH = 0.6  # above the threshold, over which a source's correction fades in


def is_source_field(scores: NDArray) -> bool:
    """Return whether bright spots outnumber dark ones as they don't in noise or in texture.

    `scores` are their signed amplitudes, in standard deviations of the modelled noise. One of
    CENSUS_SCORES suits the true noise, even if the model is wrong by a fifth.
    """
    bright_counts, dark_counts = (
        np.count_nonzero(sign * scores[:, None] > CENSUS_SCORES, axis=0) for sign in (1, -1)
    )
    min_excess = MIN_BRIGHT_EXCESS * np.sqrt(bright_counts + dark_counts)
    min_counts = np.maximum(MIN_BRIGHT_RATIO * dark_counts, dark_counts + min_excess)
    return bool((bright_counts > min_counts).any())


def restore_point_sources(noisy: NDArray, result: NDArray, *, is_white: bool) -> None:
    """Give the sources in `result` their least-squares amplitudes in `noisy`, in place.

    Both are (planes, height, width). Sources are detected in the first plane, at each of
    PROFILE_WIDTHS. One that lies between two widths is fitted by both.
    """
    max_skewness = MAX_WHITE_SKEWNESS if is_white else MAX_CORRELATED_SKEWNESS
    if _measure_skewness(noisy[0, ::2, ::2] - result[0, ::2, ::2]) > max_skewness:
        return
    evidence = _clip_spikes(noisy[0])
    for width in PROFILE_WIDTHS:
        profile = make_gaussian_filter(width)
        sources, weights = _detect_sources(evidence, result[0], width)
        if weights.size:
            fluxes = np.zeros(result.shape, np.float32)
            fluxes[:, *sources] = weights * resample_planes(noisy - result, profile)[:, *sources]
            result += resample_planes(fluxes, profile) / _compute_energy(profile)


def _clip_spikes(plane: NDArray) -> NDArray:
    """Return `plane` with each pixel within MAX_SPIKE_SCORE of its neighbours' mean.

    Hot and cold pixels would otherwise pass for sources, or for a heavy tail of the noise.
    """
    spikes = (plane - resample_planes(plane, make_box_filter(3))) * np.float32(9 / 8)
    limit = MAX_SPIKE_SCORE * np.quantile(abs(spikes[::3, ::3]), 0.683)
    return plane - spikes + spikes.clip(-limit, limit)


def _detect_sources(
    noisy: NDArray, result: NDArray, width: float
) -> tuple[NDArray[np.intp], NDArray]:
    """Return the positions (2, count) of the sources of this `width`, and weights up to 1."""
    profile = make_gaussian_filter(width)
    responses, smooth_result = (resample_planes(plane, profile) for plane in (noisy, result))
    bright, dark = (_find_peaks(sign * responses) for sign in (1, -1))
    heights, depths = (
        sign * (responses[*peaks] - _sample_background(smooth_result, peaks, width))
        for sign, peaks in ((1, bright), (-1, dark))
    )
    tail_depth = np.quantile(depths, 1 - _compute_peak_tail(CALIBRATION_SCORE)) if dark.size else 0
    std = tail_depth / CALIBRATION_SCORE
    ridges = _sample_ridge(smooth_result, bright, width) - (responses[*bright] - heights)
    heights[ridges > MAX_RIDGE_FRACTION * heights] = 0
    if std <= 0 or (threshold := _select_threshold(heights / std, depths / std)) is None:
        return bright[:, :0], heights[:0]
    weights = np.clip((heights / std - threshold) / RAMP_WIDTH, 0, 1)
    return bright[:, weights > 0], weights[weights > 0]


def _measure_skewness(residual: NDArray) -> float:
    """Return the skewness from central quantiles, which sparse sources hardly move."""
    low, median, high = np.quantile(residual, (0.16, 0.5, 0.84))
    return 6 * float(low + high - 2 * median) / (float(high - low) or 1)


def _compute_energy(profile: Filter) -> float:
    return sum(tap * tap for tap in profile.taps) ** 2


def _find_peaks(plane: NDArray) -> NDArray[np.intp]:
    """Return the rows and columns (2, count) of the pixels that exceed their 8 neighbours."""
    padded = np.pad(plane, 1, constant_values=np.inf)
    triples = np.maximum(np.maximum(padded[:, :-2], padded[:, 2:]), padded[:, 1:-1])
    is_peak = (plane > triples[:-2]) & (plane >= triples[2:])
    return np.array(np.nonzero(is_peak & (plane > padded[1:-1, :-2]) & (plane >= padded[1:-1, 2:])))


def _sample_ring(plane: NDArray, positions: NDArray[np.intp], radius: float) -> NDArray:
    """Return `plane` on a ring around each of `positions` (2, count), as (count, points)."""
    angles = 2 * np.pi * np.arange(RING_POINT_COUNT) / RING_POINT_COUNT
    offsets = np.rint(radius * np.array([np.sin(angles), np.cos(angles)]))
    rows, columns = (
        np.add.outer(centers, steps.astype(np.intp)).clip(0, size - 1)
        for centers, steps, size in zip(positions, offsets, plane.shape, strict=True)
    )
    return plane[rows, columns]


def _sample_background(plane: NDArray, positions: NDArray[np.intp], width: float) -> NDArray:
    """Return the median of `plane` around each of `positions`, beyond a source of this `width`."""
    ring, middle = _sample_ring(plane, positions, BACKGROUND_RADIUS * width), RING_POINT_COUNT // 2
    return np.sort(ring, axis=1)[:, middle - 1 : middle + 1].mean(axis=1)


def _sample_ridge(plane: NDArray, positions: NDArray[np.intp], width: float) -> NDArray:
    """Return the highest value that `plane` has on two opposite sides of each of `positions`."""
    ring = _sample_ring(plane, positions, RIDGE_RADIUS * width)
    return ring.reshape(len(ring), 2, RING_POINT_COUNT // 2).min(axis=1).max(axis=1)


def _select_threshold(bright_scores: NDArray, dark_scores: NDArray) -> float | None:
    """Return the lowest threshold above which few of the bright peaks are false, if any."""
    # Bright sources are no evidence of faint ones, so only scores near a threshold count.
    bright_counts, dark_counts = (
        np.searchsorted(scores, THRESHOLDS + SCORE_RANGE) - np.searchsorted(scores, THRESHOLDS)
        for scores in map(np.sort, (bright_scores, dark_scores))
    )
    gaussian_counts = len(dark_scores) * _compute_peak_tail(THRESHOLDS)
    false_counts = np.clip(dark_counts, gaussian_counts, MAX_TAIL_FACTOR * gaussian_counts)
    acceptable = THRESHOLDS[false_counts < FALSE_DISCOVERY_RATE * (bright_counts - CHANCE_COUNT)]
    return float(acceptable[0]) if acceptable.size else None


def _compute_peak_tail(scores: NDArray | float) -> NDArray:
    """Return the fraction of the peaks of Gaussian-filtered noise that exceed high `scores`.

    It is the density of their Euler characteristic over that of all peaks.
    """
    return math.sqrt(6 / math.pi) * scores * np.exp(-np.square(scores) / 2)
