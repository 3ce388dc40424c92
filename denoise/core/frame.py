"""One plane of an image in memory, with a mask of its missing samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import FULL_WINDOW, Window, split_row_bands

LINE_SAMPLE_COUNT = 1 << 14  # approximate pixel count of `sampled_lines`, for each axis


@dataclass(frozen=True)
class Frame:
    """Read-only pixels in physical units and in the decoded dtype."""

    pixels: NDArray  # (height, width, channels)
    masked: NDArray[np.bool_] | None = (
        None  # (height, width, 1 or channels): no data, or transparent
    )

    @cached_property
    def extrema(self) -> NDArray[np.float64]:
        """Each channel's minimum and maximum, including masked samples; NaN if any is NaN."""
        if self.pixels.shape[2] == 1:
            return np.array([[self.pixels.min(), self.pixels.max()]], np.float64)
        bounds = [self.pixels.min(axis=0).min(axis=0), self.pixels.max(axis=0).max(axis=0)]
        return np.array(bounds, np.float64).T

    def find_missing(self, window: Window = FULL_WINDOW) -> NDArray[np.bool_] | None:
        """Return the mask of masked, NaN or infinite samples in `window`; None if it is empty."""
        pixels = self.pixels[window]
        all_finite = pixels.dtype.kind != "f" or np.isfinite(self.extrema).all()
        missing = None if all_finite else ~np.isfinite(pixels)
        if self.masked is not None:
            masked = np.broadcast_to(self.masked[window], pixels.shape)
            missing = masked if missing is None else missing | masked
        return missing if missing is not None and missing.any() else None

    def get_values(self, window: Window) -> NDArray[np.floating]:
        """Return a float copy of the samples in `window`, with NaN for missing ones."""
        values = self.pixels[window].astype(np.result_type(self.pixels, np.float32))
        if (missing := self.find_missing(window)) is not None:
            values[missing] = np.nan
        return values

    @cached_property
    def sampled_lines(self) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        """Evenly spaced rows and columns, as floats (lines, length, channels); NaN if missing."""
        height, width, _ = self.pixels.shape
        # The stride is odd, so that it samples every site of a Bayer mosaic.
        stride = height * width // max(LINE_SAMPLE_COUNT, 8 * max(height, width)) | 1
        rows, columns = (slice(min(stride, side) // 2, None, stride) for side in (height, width))
        return self.get_values((rows, slice(None))), self.get_values(
            (slice(None), columns)
        ).swapaxes(0, 1)

    def get_valid_range(self) -> tuple[float, float]:
        """Return the minimum and maximum valid sample, or (∞, −∞) if there is none."""
        return float(self.channel_ranges[:, 0].min()), float(self.channel_ranges[:, 1].max())

    @cached_property
    def channel_ranges(self) -> NDArray[np.float64]:
        """Each channel's minimum and maximum valid sample, as (channels, 2)."""
        if self.masked is None and np.isfinite(self.extrema).all():
            return self.extrema
        bands = (self.get_values((rows, slice(None))) for rows in split_row_bands(self.pixels))
        bounds = np.array(
            [(np.fmin.reduce(band), np.fmax.reduce(band)) for band in bands], np.float64
        )
        minima, maxima = (
            np.fmin.reduce(bounds[:, 0], (0, 1), initial=np.inf),
            np.fmax.reduce(bounds[:, 1], (0, 1), initial=-np.inf),
        )
        return np.stack([minima, maxima], axis=1)

    def collapse_equal_channels(self) -> Frame:
        """Return one channel if all are equal, as in grey saved as RGB; otherwise `self`."""
        pixels = self.pixels
        if pixels.shape[2] == 1:
            return self
        for start in range(0, len(pixels), 16):  # a colour image exits on the first rows
            first_channel, *other_channels = np.moveaxis(pixels[start : start + 16], 2, 0)
            if not all(
                np.array_equal(first_channel, channel, equal_nan=True) for channel in other_channels
            ):
                return self
        masked = None if self.masked is None else self.masked.max(axis=2, keepdims=True)
        return Frame(pixels[..., :1], masked)


def gather_windows(
    frames: Sequence[Frame], window: Window, after_frame: Callable[[], None] = lambda: None
) -> tuple[NDArray, NDArray | None]:
    """Return `window` of all frames as one array, and its missing-sample mask or None."""
    if len(frames) == 1:
        missing = frames[0].find_missing(window)
        return frames[0].pixels[window][None], None if missing is None else missing[None]
    pixels = np.empty(
        (len(frames), *frames[0].pixels[window].shape),
        np.result_type(*(frame.pixels for frame in frames)),
    )
    missing_mask = np.zeros(pixels.shape, bool)
    for index, frame in enumerate(frames):
        pixels[index], missing = frame.pixels[window], frame.find_missing(window)
        missing_mask[index] = missing is not None and missing
        after_frame()
    return pixels, missing_mask if missing_mask.any() else None


class ValueRange:
    """The running range of the valid samples in the frames passed to `include`."""

    def __init__(self) -> None:
        self.low, self.high = math.inf, -math.inf

    def include(self, frame: Frame) -> None:
        low, high = frame.get_valid_range()
        self.low, self.high = min(self.low, low), max(self.high, high)
