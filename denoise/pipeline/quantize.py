"""Quantisation of a tile's result: samples that stay exact, and flux-preserving rounding."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.frame import Frame
from denoise.core.tiling import R2_STEPS, Window
from denoise.noise.clipping import ChannelRange

MAX_ROUNDING_BIAS = 0.005  # as a fraction of the mean signal above the darkest intensity
BIAS_SAMPLE_COUNT = 128  # per axis, for estimating the rounding bias
SATURATION_TOLERANCE = 0.002  # fraction of the white level within which a sample stays clipped


def restore_saturated(
    values: NDArray,
    original: NDArray,
    channel_ranges: Sequence[ChannelRange],
    peak: float | None,
    *,
    always: bool,
) -> None:
    """Restore saturated samples in `values` in place, so that their value still identifies them.

    Set `always` for a mosaic, from whose saturated samples a raw editor reconstructs highlights.
    """
    max_value = np.fmax.reduce(original, axis=None)
    for channel, channel_range in enumerate(channel_ranges):
        white_level = min(channel_range.maximum, peak or np.inf)
        if always or channel_range.is_clipped_high or white_level == peak:
            original_channel, denoised_channel = original[..., channel], values[..., channel]
            if max_value >= white_level:
                saturated_indices = np.unravel_index(
                    np.flatnonzero(original_channel.copy() >= white_level), original_channel.shape
                )
                restore_mask = always | (
                    denoised_channel[saturated_indices]
                    >= white_level - SATURATION_TOLERANCE * abs(white_level)
                )
                denoised_channel[saturated_indices] = np.where(
                    restore_mask,
                    original_channel[saturated_indices],
                    denoised_channel[saturated_indices],
                )


def store_tile(
    output: NDArray, values: NDArray, frame: Frame, window: Window, encoding: SampleEncoding
) -> None:
    """Encode `values` into `output`. Samples that are missing in `frame` are copied from it."""
    missing, original = frame.find_missing(window), frame.pixels[window]
    values = apply_dither(values, encoding, window)
    if values.shape != output.shape:  # equal channels were denoised as one
        values = values.repeat(output.shape[2], axis=2)
    output[...] = encoding.encode_valid(values)
    if missing is not None and output.dtype == original.dtype and not encoding.is_scaled:
        np.copyto(output, original, where=missing)


def encode_frame(values: NDArray, original: Frame, encoding: SampleEncoding) -> NDArray:
    """Return the denoised `values` of a whole frame as samples in `encoding`."""
    samples = np.empty(values.shape, encoding.dtype)
    window = slice(0, values.shape[0]), slice(0, values.shape[1])
    store_tile(samples, values, original, window, encoding)
    return samples


def apply_dither(values: NDArray, encoding: SampleEncoding, window: Window) -> NDArray:
    """Return `values` (height, width, channels), dithered if plain rounding would bias them.

    The input's noise acted as dither. The smooth result of a frame that spans few quantisation
    steps has none, and would be biased by up to half a step everywhere. The dither depends only on
    the pixel position.
    """
    if not encoding.step:
        return values
    subsample = values[
        :: 1 + len(values) // BIAS_SAMPLE_COUNT, :: 1 + values.shape[1] // BIAS_SAMPLE_COUNT
    ]
    subsample = (
        subsample[np.isfinite(subsample)].astype(np.float64) - encoding.zero
    ) / encoding.scale
    if (
        not subsample.size
        or (subsample := subsample.clip(*encoding.limits)).mean() - subsample.min() > 100
    ):
        return values
    signal = subsample.mean() - np.partition(subsample, subsample.size // 20)[subsample.size // 20]
    # Three standard errors of uniform rounding errors.
    sampling_error = 3 / np.sqrt(12 * subsample.size)
    if abs(np.mean(np.rint(subsample) - subsample)) <= max(
        MAX_ROUNDING_BIAS * signal, sampling_error
    ):
        return values
    rows, columns = (
        step * np.arange(axis_slice.start, axis_slice.stop)
        for step, axis_slice in zip(R2_STEPS, window, strict=True)
    )
    return values + (0.998 * encoding.step * (np.add.outer(rows, columns) % 1 - 0.5))[..., None]
