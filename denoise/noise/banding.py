"""Estimation and removal of banding: random offsets of whole rows or columns from sensor readout.

The offsets are independent between lines, occur in every line, and are constant along it. Lines in
the scene are instead few (a horizon), periodic (blinds), smooth (a spectrum) or shorter than the
frame.
"""

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.core.mosaic import get_pattern_period
from denoise.transforms.cosine import build_dct_matrix

type BandingStds = tuple[float, float]  # standard deviations of row and of column offsets
SEGMENT_COUNT = 4  # segments of each line, whose offsets must agree
MIN_FRAME_SIZE = 32  # pixels per side
SAMPLES_PER_LINE = 192, 512  # for estimation, and for removal
MAX_LINE_COUNT = 512  # lines used for estimation
MIN_Z_SCORE = 5  # standard errors that make banding significant
MIN_BANDING_RATIO = 0.15  # relative to the pixel noise std; weaker banding is harmless
# A sensor with stronger banding would be unusable, whereas bars, grain and spectra are common.
MAX_BANDING_RATIO = 1.3
WINDOW_LENGTH = 16  # lines in the sliding cosine transform
EDGE_THRESHOLD = 4.0  # standard deviations above which an isolated step is a scene edge
HARD_THRESHOLD = 3.0  # standard deviations above which a coefficient belongs to the scene


def estimate_banding(
    frame: Frame, mosaic: str = "", max_lines: int = MAX_LINE_COUNT, *, destripe: bool = False
) -> BandingStds:
    """Return the standard deviations of the row and column offsets; 0 where not significant.

    Offsets above `MAX_BANDING_RATIO` are image content, unless `destripe`.
    """
    if min(frame.pixels.shape[:2]) < MIN_FRAME_SIZE:
        return 0.0, 0.0
    # Averaging a mosaic's sites averages the offsets of several rows or columns.
    scale = (get_pattern_period(mosaic) or 1) ** 0.5
    # Averaging channels reduces the pixel noise, but not an offset that they share.
    max_ratio = np.inf if destripe else MAX_BANDING_RATIO * frame.pixels.shape[2] ** 0.5 / scale
    row_std, column_std = (
        scale
        * _estimate_offset_std(
            _average_channels(_sample_lines(frame, axis, SAMPLES_PER_LINE[0], max_lines)), max_ratio
        )
        for axis in (0, 1)
    )
    return row_std, column_std


def remove_banding(frame: Frame, banding_stds: BandingStds, fraction: float = 1) -> Frame:
    """Return `frame` as floats, minus `fraction` of its offsets; the same object if it has none."""
    if not any(banding_stds) or min(frame.pixels.shape[:2]) < MIN_FRAME_SIZE:
        return frame
    pixels = frame.pixels.astype(np.result_type(frame.pixels, np.float32))
    for axis, std in enumerate(banding_stds):
        for channel, lines in enumerate(
            _sample_lines(frame, axis, SAMPLES_PER_LINE[1]) if std else ()
        ):
            differences = _compute_interquartile_means(np.diff(lines, axis=0))
            pixels[..., channel] -= fraction * np.expand_dims(
                _estimate_offsets(differences / std) * std, 1 - axis
            )
    if (missing := frame.find_missing()) is not None:
        np.copyto(pixels, frame.pixels, where=missing)
    return Frame(pixels, frame.masked)


def _sample_lines(
    frame: Frame, axis: int, sample_count: int, max_lines: int | None = None
) -> NDArray:
    """Return adjacent rows or columns as (channels, lines, samples), with NaN where missing."""
    line_count, length = frame.pixels.shape[axis], frame.pixels.shape[1 - axis]
    start = max(line_count - (max_lines or line_count), 0) // 2
    line_slice, sample_slice = (
        slice(start, start + (max_lines or line_count)),
        slice(None, None, -(-length // sample_count)),
    )
    lines = frame.get_values((sample_slice, line_slice) if axis else (line_slice, sample_slice))
    return np.ascontiguousarray(lines.transpose(2, axis, 1 - axis))


def _average_channels(channels: NDArray) -> NDArray:
    with np.errstate(over="ignore", invalid="ignore"):
        return channels.mean(axis=0)


def _compute_interquartile_means(values: NDArray) -> NDArray:
    """Return the mean of the middle half along the last axis, ignoring NaN."""
    sorted_values = np.sort(values)
    valid_counts = np.count_nonzero(sorted_values == sorted_values, axis=-1)[..., None]
    ranks = np.arange(values.shape[-1], dtype=np.int16)
    is_interquartile = (ranks >= valid_counts // 4) & (ranks < valid_counts - valid_counts // 4)
    return np.where(is_interquartile, sorted_values, 0).sum(axis=-1, dtype=np.float64) / np.maximum(
        is_interquartile.sum(axis=-1), 1
    )


def _estimate_offset_std(lines: NDArray, max_ratio: float) -> float:
    """Return the standard deviation of the offsets of `lines`, or 0 if it is not significant."""
    with np.errstate(all="ignore"):
        differences = np.diff(lines[:, : lines.shape[1] // SEGMENT_COUNT * SEGMENT_COUNT], axis=0)
        segments = (
            np.diff(
                _compute_interquartile_means(
                    differences.reshape(len(differences), SEGMENT_COUNT, -1)
                ),
                axis=0,
            ).T
            / 6**0.5
        )
        segments = np.nan_to_num(
            segments / (scale := np.median(abs(segments)) or np.inf), posinf=0, neginf=0
        )
    segments = segments.clip(-1e6, 1e6)
    # The covariance of two segments is the variance of their mean minus that of half their
    # difference.
    first, second = (segments[index] for index in np.triu_indices(SEGMENT_COUNT, 1))
    mean_variances, difference_variances = (
        _estimate_robust_variance((first + sign * second) / 2) for sign in (1, -1)
    )
    standard_errors = 2 * difference_variances / len(differences) ** 0.5
    if (
        not np.mean(mean_variances - difference_variances)
        > MIN_Z_SCORE * standard_errors.mean() / 2
        or (mean_variances - difference_variances < standard_errors).any()
    ):
        return 0.0
    # White offsets have a flat spectrum, whereas a periodic pattern has a few strong peaks.
    profile = np.median(segments, axis=0)
    frequencies = np.linspace(0, np.pi, len(profile) // 2 + 1)[len(profile) // 6 :]
    taper = np.hanning(len(profile))
    powers = abs(np.fft.rfft(profile * taper)[-len(frequencies) :]) ** 2 / (taper @ taper)
    powers *= 6 / (2 * np.sin(frequencies / 2)) ** 4
    noise_floor = min(np.median(half) for half in np.array_split(powers, 2)) / np.log(2)
    variance = min(
        np.mean(mean_variances - difference_variances),
        1.3 * noise_floor - difference_variances.mean() / 2,
    )
    with np.errstate(all="ignore"):
        pixel_std = np.nanmedian(abs(np.diff(differences[::8], axis=1))) / 0.6745 / 2 / scale
    # Sparse strong lines, as in a spectrum, raise the noise floor but not the robust variance.
    largest = max(variance, noise_floor - difference_variances.mean() / 2)
    is_banding = pixel_std > 0 and (
        (MIN_BANDING_RATIO * pixel_std) ** 2 < variance <= largest < (max_ratio * pixel_std) ** 2
    )
    return float(scale * variance**0.5) if is_banding else 0.0


def _estimate_robust_variance(values: NDArray) -> NDArray:
    """Return the variance along the last axis, from the median absolute value."""
    return (np.median(abs(values), axis=-1) / 0.6745) ** 2


def _estimate_offsets(differences: NDArray) -> NDArray:
    """Return the white, unit-variance offsets in a profile, given its line-to-line `differences`.

    Edges are subtracted from the profile, which is then denoised in a sliding cosine transform, by
    hard thresholding and then a Wiener filter. The residual is the offsets.
    """
    differences = np.nan_to_num(differences)
    profile, magnitudes = np.cumsum(np.append(0, differences)), np.pad(abs(differences) / 2**0.5, 1)
    edges = 1 + np.flatnonzero(
        magnitudes[1:-1] > np.maximum(EDGE_THRESHOLD, 2 * (magnitudes[:-2] + magnitudes[2:]))
    )
    boundaries = [0, *edges, len(profile)]
    for previous_edge, edge, next_edge in zip(
        boundaries, boundaries[1:], boundaries[2:], strict=False
    ):
        left, right = (
            profile[max(previous_edge, edge - 4) : edge],
            profile[edge : min(next_edge, edge + 4)],
        )
        profile[edge:] -= right.mean() - left.mean()
    profile = np.pad(profile, WINDOW_LENGTH, "symmetric")
    window_indices = np.add.outer(range(len(profile) - WINDOW_LENGTH + 1), range(WINDOW_LENGTH))
    coefficients = np.einsum("nw,kw->nk", profile[window_indices], build_dct_matrix(WINDOW_LENGTH))

    def compute_residual(gains: NDArray) -> NDArray:
        gains[:, 0] = 1
        weights = np.broadcast_to(np.sum(gains**2, axis=1, keepdims=True) ** -2, gains.shape)
        window_residuals = (
            np.einsum("nk,kw->nw", coefficients * (1 - gains), build_dct_matrix(WINDOW_LENGTH))
            * weights
        )
        return np.bincount(window_indices.flat, window_residuals.flat) / np.bincount(
            window_indices.flat, weights.flat
        )

    pilot = profile - compute_residual(1.0 * (abs(coefficients) > HARD_THRESHOLD))
    powers = np.einsum("nw,kw->nk", pilot[window_indices], build_dct_matrix(WINDOW_LENGTH)) ** 2
    return compute_residual(powers / (powers + 1))[WINDOW_LENGTH:-WINDOW_LENGTH]
