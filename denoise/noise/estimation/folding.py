"""Rearrangement of frames that are too thin for a block into one frame that is wide enough."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.core.tiling import FULL_WINDOW

MIN_FRAME_SIDE = 11  # a block that covers such a square is still more than 40% valid
FOLDED_WIDTH = 64
MAX_FOLDED_PIXELS = 1 << 18


def fold_group(group: Image) -> Image:
    """Return one frame with a sample of the thin frames of `group`.

    Pixels that are adjacent along a long axis stay adjacent, since they share the most signal. If
    the frames are small in both directions, that axis is the one across frames.
    """
    height, width, channel_count = group.plane_shape
    frame_count = min(group.plane_count, max(MAX_FOLDED_PIXELS // (height * width), 1), 4096)
    start = (group.plane_count - frame_count) // 2
    frames = np.array(
        [group.read_frame(start + index).get_values(FULL_WINDOW) for index in range(frame_count)]
    )
    frames = frames.swapaxes(1, 2) if height > width else frames
    # Each line of the frames is followed by the same line of the next frame.
    lines = (frames.swapaxes(0, 1) if frame_count >= MIN_FRAME_SIDE else frames).reshape(
        -1, max(height, width), channel_count
    )
    lines = lines.swapaxes(0, 1) if len(lines) > lines.shape[1] < MIN_FRAME_SIDE else lines
    plane = fold_lines(lines)
    return replace(
        group,
        plane_shape=(len(plane), plane.shape[1], channel_count),
        plane_axes=(),
        encoding=SampleEncoding(plane.dtype),
        read=lambda _: plane,
        read_mask=None,
    )


def fold_lines(lines: NDArray[np.floating]) -> NDArray[np.floating]:
    """Cut `lines` (lines, length, channels) into segments, and stack those as rows.

    Neighbouring lines stay neighbouring rows, and white noise stays white. The last segment is
    padded with NaN.
    """
    line_count, length, channel_count = lines.shape
    width = min(FOLDED_WIDTH, max(int((line_count * length) ** 0.5), MIN_FRAME_SIDE))
    if length < MIN_FRAME_SIDE:  # the lines are joined end to end
        lines = lines.reshape(1, -1, channel_count)
    padded = np.pad(lines, ((0, 0), (0, -lines.shape[1] % width), (0, 0)), constant_values=np.nan)
    segments = padded.reshape(len(lines), -1, width, channel_count)
    return segments.swapaxes(0, 1).reshape(-1, width, channel_count)
