"""Encode the pictures of a view as WebP files."""

import math
from collections.abc import Mapping

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import Window
from denoise.io.layout import orient_plane
from denoise.report.model import PreviewFrame

type Layers = dict[str, NDArray]  # (height, width, channels), by the name of the page's image
MAP_NAMES = ("residual", "uncertainty")  # layers that are not rendered as brightness
# From no uncertainty to its span, with rising lightness.
UNCERTAINTY_COLORS = ((0, 0, 0), (80, 20, 110), (190, 55, 85), (250, 140, 10), (255, 255, 170))

_RESIDUAL_SPAN = 3  # from mid-grey to white, in multiples of the residual's RMS
_RESIDUAL_STEPS = 8  # quantization steps over that span; halves the residual's encoded size
_LOSSY_QUALITY = 90
_LOSSLESS_EFFORT = 25


def encode_frames(
    frames: Mapping[int, Layers], window: Window, orientation: int, *, lossless: bool
) -> tuple[tuple[PreviewFrame, ...], float]:
    """Return the upright `window` of each frame's layers, and the span of the residual.

    The residual is in the image's units, and any uncertainty is a fraction of its span.
    """
    residual = np.array([layers["residual"][window] for layers in frames.values()])
    residual = residual[np.isfinite(residual)]
    span = _RESIDUAL_SPAN * math.sqrt(np.mean(residual**2)) if residual.size else 0.0

    def encode_layer(name: str, values: NDArray) -> bytes:
        values = np.nan_to_num(orient_plane(values[window], orientation))
        if name == "residual":
            values = 0.5 + np.rint(_RESIDUAL_STEPS * values / (span or 1)) / (2 * _RESIDUAL_STEPS)
        elif name == "uncertainty":
            stops = np.linspace(0, 1, len(UNCERTAINTY_COLORS))
            channels = np.transpose(UNCERTAINTY_COLORS) / 255
            values = np.dstack([np.interp(values, stops, channel) for channel in channels])
        samples = np.rint(255 * np.clip(values, 0, 1)).astype(np.uint8)
        rgb = np.broadcast_to(samples, (*samples.shape[:2], 3)).copy()
        is_lossless = lossless and name != "uncertainty"  # which has no noise to preserve
        level = _LOSSLESS_EFFORT if is_lossless else _LOSSY_QUALITY
        return bytes(imagecodecs.webp_encode(rgb, level, lossless=is_lossless, method=2))

    encoded_frames = tuple(
        PreviewFrame(
            index + 1, {name: encode_layer(name, values) for name, values in layers.items()}
        )
        for index, layers in frames.items()
    )
    return encoded_frames, span
