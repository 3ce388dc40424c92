"""Map a window's values to display brightness by stretching, demosaicing or raw development."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.demosaic import interpolate_colors, tile_pattern
from denoise.core.encoding import SampleEncoding
from denoise.core.frame import Frame
from denoise.core.tiling import Window
from denoise.core.tone_curves import CURVE_INPUTS, SRGB_CURVE
from denoise.io.model import CameraRawInfo

_STRETCH_SAMPLE_SIDE = 256  # pixels read along each axis to choose a stretch
_CLIP_PERCENTILES = 0.2, 99.8  # percentiles shown as black and white
_MIN_MEDIAN_BRIGHTNESS = 0.2  # a stretch raises the median to at least this
_MIN_RAW_BRIGHTNESS = 0.25  # raw exposure rises by whole stops until the median reaches this
_MAX_STOPS = 6
# The primaries that each colour filter transmits. Any other letter is treated as a clear filter.
_FILTER_PRIMARIES = {"R": "R", "G": "G", "B": "B", "C": "GB", "E": "GB", "M": "RB", "Y": "RG"}


class DisplayTransform(NamedTuple):
    # Maps values (height, width, channels), which start on a period of any mosaic, to brightness
    # from 0 to 1.
    render: Callable[[NDArray], NDArray]
    note: str  # for the caption
    tone_curve: str  # as in `Preview`


def make_display_transform(
    reference_frame: Frame, mosaic: str, peak: float | None, camera: CameraRawInfo | None
) -> Callable[[NDArray], DisplayTransform]:
    """Return a function from a view's values to one transform for all of that view's images.

    A stretch is fitted to `reference_frame`, and a raw file's exposure to the view. `mosaic` is the
    colour filter pattern or "", `peak` the declared white value, and `camera` is set for raw files.
    """
    if camera:
        return lambda values: _make_raw_transform(values, camera)
    stretch = _fit_stretch(reference_frame, peak)
    if not mosaic:
        return lambda _: stretch
    return lambda _: stretch._replace(
        render=lambda values: stretch.render(_demosaic_values(values, mosaic)),
        note="; ".join(filter(None, ("demosaiced by interpolation", stretch.note))),
    )


def get_window_values(frame: Frame, window: Window) -> NDArray[np.float64]:
    """Return the values in `window` as float64, with NaN for missing samples."""
    return frame.get_values(window).astype(np.float64)


def _make_raw_transform(reference_values: NDArray, camera: CameraRawInfo) -> DisplayTransform:
    """Return a transform that develops raw data, with its exposure set by `reference_values`."""

    def develop_values(values: NDArray, stops: int) -> NDArray:
        window = slice(0, values.shape[0]), slice(0, values.shape[1])
        return camera.develop_window(values, SampleEncoding(values.dtype), window, 2.0**stops)

    brightness = [np.median(develop_values(reference_values, 0)), _MIN_RAW_BRIGHTNESS]
    median, target = np.interp(brightness, CURVE_INPUTS, SRGB_CURVE)
    stops = int(np.count_nonzero(median * 2.0 ** np.arange(_MAX_STOPS) < target))
    note = f"developed at +{stops} EV" if stops else "developed"
    return DisplayTransform(lambda values: develop_values(values, stops), note, "srgb")


def _demosaic_values(values: NDArray, mosaic: str) -> NDArray:
    """Return `values` (height, width, 1) interpolated to RGB."""
    letters, pattern = np.unique(list(mosaic), return_inverse=True)
    plane = np.nan_to_num(values)[..., 0]
    plane_indices = tile_pattern(pattern.reshape(math.isqrt(len(mosaic)), -1), plane.shape, (0, 0))
    transmission = np.array(
        [
            [primary in _FILTER_PRIMARIES.get(letter, "RGB") for primary in "RGB"]
            for letter in letters
        ]
    )
    filters_to_rgb = np.linalg.pinv(transmission / transmission.sum(axis=1, keepdims=True))
    return interpolate_colors(plane, plane_indices, len(letters)) @ filters_to_rgb.T


def _fit_stretch(frame: Frame, peak: float | None) -> DisplayTransform:
    """Return a transform that treats each sample alike, and fits the values of `frame`."""
    rows, columns = (
        slice(None, None, side // _STRETCH_SAMPLE_SIDE + 1) for side in frame.pixels.shape[:2]
    )
    sample = get_window_values(frame, (rows, columns))
    sample = sample[np.isfinite(sample)]
    low, median, high = np.percentile(
        sample if sample.size else 0, [_CLIP_PERCENTILES[0], 50, _CLIP_PERCENTILES[1]]
    )
    if peak and (high <= low or (high - low > peak / 4 and median > peak / 20)):
        return DisplayTransform(lambda values: values / peak, "", "1")
    span = high - low or 1.0
    relative_median = (median - low) / span
    # The midtone transfer function of astronomical displays. It maps `relative_median` to
    # _MIN_MEDIAN_BRIGHTNESS, and leaves 0 and 1 fixed.
    midtone_gain = (
        _MIN_MEDIAN_BRIGHTNESS
        * (1 - relative_median)
        / (relative_median * (1 - _MIN_MEDIAN_BRIGHTNESS))
        if 0 < relative_median < _MIN_MEDIAN_BRIGHTNESS
        else 1.0
    )

    def apply_stretch(values: NDArray) -> NDArray:
        normalized = np.clip((values - low) / span, 0, 1)
        return midtone_gain * normalized / (1 + (midtone_gain - 1) * normalized)

    note = f"stretched from {low:.5g} to {high:.5g}"
    return DisplayTransform(apply_stretch, note, f"{midtone_gain:g}")
