"""Detection of noiseless frames: blank frames, masks, label maps and drawings."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.core.image import Image
from denoise.noise.invalid_pixels import mask_invalid_pixels

# Noise of 0.3 quantisation steps makes this fraction of the pixels differ from both neighbours.
MIN_ISOLATED_FRACTION = 0.1
MAX_CLASS_COUNT = 32  # the most classes that a label map is likely to have
# The unique values in a sample of a frame, and their counts.
type ValueHistogram = tuple[NDArray, NDArray]


def _compute_histogram(frame: Frame) -> ValueHistogram:
    lines = frame.sampled_lines[0]
    return np.unique(lines[np.isfinite(lines)], return_counts=True)


def find_typical_frame(
    group: Image, candidates: Sequence[int]
) -> tuple[int, Frame, ValueHistogram] | None:
    """Return the first of up to five of `candidates` that may contain noise, or None.

    The result is its index, the frame with invalid pixels masked, and its histogram. A frame with
    few values, of which the highest is frequent, is a label map: noise would have a thin upper
    tail.
    """
    for frame_index in dict.fromkeys(
        candidates[(len(candidates) - 1) * quarter // 4] for quarter in (2, 1, 3, 0, 4)
    ):
        frame = group.read_frame(frame_index)
        if not is_synthetic(frame):
            frame = mask_invalid_pixels(frame)
            _, counts = histogram = _compute_histogram(frame)
            # With at least 8 samples per value, the values are repeated.
            has_few_values = 0 < len(counts) <= min(MAX_CLASS_COUNT, counts.sum() / 8)
            if not (has_few_values and counts[-1] > 0.1 * counts.mean()):
                return frame_index, frame, histogram
    return None


def is_synthetic(frame: Frame) -> bool:
    """Return whether `frame` is blank, a mask, a label map or a drawing in flat colours.

    Noise makes pixels differ from both neighbours, whereas regions are several pixels wide.
    """
    unique_values, counts = _compute_histogram(frame)
    if len(counts) <= 2:
        return True
    lines = np.concatenate(
        [axis_lines.reshape(-1, axis_lines.shape[2]) for axis_lines in frame.sampled_lines]
    )
    differs = (lines[1:] != lines[:-1]).any(axis=1)
    is_valid = lines[1:-1] == lines[1:-1]
    foreground = (is_valid & (lines[1:-1] != unique_values[counts.argmax()])).any(axis=1)
    return bool(
        foreground.any() and (differs[1:] & differs[:-1])[foreground].mean() < MIN_ISOLATED_FRACTION
    )
