"""Estimate a sensor's black and white levels, and the dark noise in its masked border."""

import numpy as np
from numpy.typing import NDArray

from denoise.core.image import SensorInfo
from denoise.core.tiling import split_row_bands
from denoise.io.formats.camera.black_equalization import compute_common_black_level
from denoise.io.formats.camera.raw_image import RawImage

_MIN_CLIPPING_FRACTION = 0.7  # of the nominal range; a lower histogram peak is scene content
_PEAK_WIDTH_FRACTION = 0.002  # of the range; photon noise makes an unclipped highlight wider
_MIN_PEAK_PIXEL_COUNT = 64
_MIN_PEAK_CONTRAST = 8  # ratio of the pixel count in the peak to that just below it
_GUARD_COLUMNS = 4  # columns skipped at each edge of the border, for stray light and electronics
_MIN_BORDER_SAMPLE_COUNT = 1000
_OUTLIER_THRESHOLD = 5  # standard deviations


def estimate_clipping_level(samples: NDArray, black_level: int, white_level: int) -> int:
    """Return the value at which the histogram of `samples` has a saturation peak.

    Return `white_level` if there is no such peak below it.
    """
    min_level = int(black_level + _MIN_CLIPPING_FRACTION * (white_level - black_level))
    histogram = np.zeros(2**16, np.int64)
    for rows in split_row_bands(samples):
        histogram += np.bincount(samples[rows][samples[rows] >= min_level], minlength=2**16)
    tail_counts = np.cumsum(histogram[::-1])[::-1]
    # A few hot pixels may lie above the peak.
    peak_end = int(np.count_nonzero(tail_counts >= _MIN_PEAK_PIXEL_COUNT // 2)) - 1
    peak_width = max(1, round(_PEAK_WIDTH_FRACTION * (white_level - black_level)))
    peak_start = peak_end + 1 - peak_width
    if peak_start - peak_width < min_level:
        return white_level
    peak_counts, count_below_peak = (
        histogram[peak_start : peak_end + 1],
        histogram[peak_start - peak_width : peak_start].sum(),
    )
    if peak_counts.sum() < max(_MIN_PEAK_PIXEL_COUNT, _MIN_PEAK_CONTRAST * int(count_below_peak)):
        return white_level
    return min(
        white_level,
        int(peak_start + np.argmax(peak_counts >= peak_counts.max() / _MIN_PEAK_CONTRAST)),
    )


def refine_black_levels(rows: NDArray, active_columns: slice, black_levels: NDArray) -> NDArray:
    """Re-estimate `black_levels` (2, 2, 1) from the masked border, to 1/16 of a sample unit.

    `rows` holds full-width sensor rows, and `active_columns` is their unmasked part. LibRaw rounds
    each CFA site's mean down, which can separate the two greens by a whole unit.
    """
    left, right = (
        max(active_columns.start - _GUARD_COLUMNS, 0),
        active_columns.stop + _GUARD_COLUMNS,
    )
    border = max(range(_GUARD_COLUMNS, left), range(right, rows.shape[1] - _GUARD_COLUMNS), key=len)
    if len(border) < 2 or len(border) * len(rows) < _MIN_BORDER_SAMPLE_COUNT:
        return black_levels
    border_columns = np.array(border)
    sites = [
        rows[y::2, border_columns[(border_columns - active_columns.start) % 2 == x]]
        for y, x in np.ndindex(2, 2)
    ]
    means = np.reshape([np.rint(16 * site.mean()) / 16 for site in sites], black_levels.shape)
    return means if abs(means - black_levels).max() < 1.25 else black_levels


def build_sensor(raw_image: RawImage) -> SensorInfo:
    """Return the black level, dark variance and noise profile of `raw_image` in sample units."""
    black_level, noise_profile = compute_common_black_level(raw_image), None
    if raw_image.noise_profile and min(raw_image.noise_profile) >= 0 < raw_image.noise_profile[0]:
        value_range, (slope, variance_floor) = (
            raw_image.white_level - black_level,
            raw_image.noise_profile,
        )
        noise_profile = float(slope * value_range), float(variance_floor * value_range**2)
    return SensorInfo(black_level, _estimate_dark_variance(raw_image), noise_profile)


def _estimate_dark_variance(raw_image: RawImage) -> float | None:
    """Return the left border's variance, or None if it is constant, clipped or not black."""
    rows, columns = raw_image.active_area
    border = raw_image.samples[rows, _GUARD_COLUMNS : max(0, columns.start - _GUARD_COLUMNS)]
    if border.size < _MIN_BORDER_SAMPLE_COUNT or min(border.shape[:2]) < 2 or border.shape[2] > 1:
        return None
    border = border[..., 0].astype(np.float64)
    row_deltas = raw_image.black_deltas[0]
    border -= (row_deltas - row_deltas.mean())[:, None]
    sites = [border[row::2, column::2] for row, column in np.ndindex(2, 2)]
    residuals = np.concatenate([(site - np.median(site)).ravel() for site in sites])
    # 1.645 is the same percentile for a unit Gaussian.
    robust_std = np.percentile(np.abs(residuals), 90) / 1.645
    if not robust_std > 0 or np.mean(border == border.min()) > 0.02:
        return None
    column_bias = np.abs(
        np.median(border, axis=0) - raw_image.black_levels.mean() - raw_image.mean_black_delta
    )
    if column_bias.max() > robust_std + np.ptp(raw_image.black_levels) + 1:
        return None
    return float(residuals[np.abs(residuals) <= _OUTLIER_THRESHOLD * robust_std].var())
