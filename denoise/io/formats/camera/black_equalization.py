"""Give every sample one black level for denoising, and restore the file's levels afterwards.

A DNG's black level varies by CFA site, row and column. Denoising would smooth that pattern away,
and a raw editor, which subtracts it, would then show its inverse.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import split_row_bands
from denoise.io.formats.camera.raw_image import RawImage


def get_equalized_dtype(raw_image: RawImage) -> np.dtype:
    """Return float32 if rows or columns differ by fractions, which rounding would make stripes."""
    has_fractions = any((deltas % 1).any() for deltas in _compute_line_offsets(raw_image))
    return np.dtype("float32") if has_fractions else raw_image.samples.dtype


def compute_common_black_level(raw_image: RawImage) -> float:
    """Return the black level of the samples that `equalize_black_levels` returns."""
    residual_deltas = map(
        np.subtract, raw_image.black_deltas, _compute_line_offsets(raw_image), strict=True
    )
    return float(
        (raw_image.black_levels - _compute_site_offsets(raw_image)).mean()
        + sum(deltas.mean() for deltas in residual_deltas)
    )


def equalize_black_levels(raw_image: RawImage) -> NDArray:
    """Return the active area at the common black level. Clipped and bad pixels are not shifted."""
    plane = np.empty(raw_image.samples[raw_image.active_area].shape, get_equalized_dtype(raw_image))
    for rows, _, equalized_samples in _iter_equalized_bands(raw_image):
        plane[rows] = equalized_samples
    return plane


def restore_black_levels(raw_image: RawImage, plane: NDArray, output: NDArray) -> None:
    """Set `output` to `plane` plus what `equalize_black_levels` subtracted, times `output_gain`."""
    gain, bad_pixel_value = raw_image.output_gain, raw_image.bad_pixel_value
    white_level = gain * int(raw_image.white_level)
    for rows, samples, equalized_samples in _iter_equalized_bands(raw_image):
        if equalized_samples is samples:
            output[rows] = plane[rows]
            continue
        restored_samples = plane[rows] + gain * (samples - equalized_samples)
        if not raw_image.is_float:
            is_marker = (plane[rows] >= white_level) | (plane[rows] == bad_pixel_value)
            restored_samples = np.where(
                is_marker,
                plane[rows],
                restored_samples.clip(int(bad_pixel_value == 0), white_level),
            )
        output[rows] = restored_samples


def _compute_line_offsets(raw_image: RawImage) -> list[NDArray[np.float64]]:
    """Return the row and column deltas minus their lowest, in steps of an output sample."""
    gain = raw_image.output_gain
    offsets = [deltas - deltas.min() for deltas in raw_image.black_deltas]
    return offsets if raw_image.is_float else [np.rint(gain * offset) / gain for offset in offsets]


def _compute_site_offsets(raw_image: RawImage) -> NDArray[np.float64]:
    """Return the offset of each repeating black level, which is an integer for integer samples.

    The common black level is the lowest one, but not below 0, where integers would be clipped.
    """
    offsets = raw_image.black_levels - raw_image.black_levels.min()
    lowest_level = raw_image.black_levels.min() + sum(map(np.min, raw_image.black_deltas))
    return offsets if raw_image.is_float else np.rint(offsets) + min(np.floor(lowest_level), 0)


def _iter_equalized_bands(raw_image: RawImage) -> Iterator[tuple[slice, NDArray, NDArray]]:
    """Yield (rows, samples, equalised samples); both are one array if no offset applies."""
    active_samples = raw_image.samples[raw_image.active_area]
    site_offsets, white_level = _compute_site_offsets(raw_image), int(raw_image.white_level)
    row_offsets, column_offsets = _compute_line_offsets(raw_image)
    has_offsets = site_offsets.any() or row_offsets.any() or column_offsets.any()
    row_sites, column_sites = (
        np.arange(active_samples.shape[axis]) % site_offsets.shape[axis] for axis in (0, 1)
    )
    row_patterns = (site_offsets[:, column_sites] + column_offsets[:, None]).astype(np.float32)
    for rows in split_row_bands(active_samples):
        samples = active_samples[rows]
        samples = samples if raw_image.is_float else np.minimum(samples, white_level)
        if not has_offsets:
            yield rows, samples, samples
            continue
        offsets = row_patterns[row_sites[rows]] + row_offsets[rows, None, None].astype(np.float32)
        equalized_samples = samples - offsets
        if not raw_image.is_float:
            is_marker = (samples == white_level) | (samples == raw_image.bad_pixel_value)
            limits = int(raw_image.bad_pixel_value == 0), white_level - 1
            equalized_samples = np.where(is_marker, samples, equalized_samples.clip(*limits))
        yield rows, samples, equalized_samples
