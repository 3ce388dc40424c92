"""The frames that `frame_range` selects from a stack."""

import re
from dataclasses import replace

import numpy as np

from denoise.core.axes import BANDS, CHANNEL, COLOR, TIME
from denoise.core.errors import DenoiseError, UsageError
from denoise.core.image import Image


def parse_frame_range(text: str) -> slice:
    """Parse `A:B`, which counts from 0 and excludes B. Either may be omitted."""
    if match := re.fullmatch(r"([0-9]{0,12}):([0-9]{0,12})", text):
        start, stop = int(match[1] or 0), int(match[2]) if match[2] else None
        if stop is None or start < stop:
            return slice(start, stop)
    raise UsageError(f"`frame_range` is {text}; give A:B with A below B, such as 100:150 or :50")


def resolve_frame_range(frame_range: slice, frame_count: int) -> range:
    """Return the indices in `frame_range` that exist, or raise `DenoiseError` if none does."""
    if indices := range(frame_count)[frame_range]:
        return indices
    raise DenoiseError(
        f"`frame_range` starts at {frame_range.start}, but the frames are 0 to {frame_count - 1}"
    )


def find_frame_axis(image: Image) -> int | None:
    """Return the index in `image.stored_axes` of time, or else of the outermost axis of frames."""
    letters = [letter for letter, _ in image.stored_axes]
    axes = (axis for axis, letter in enumerate(letters) if letter not in (CHANNEL, COLOR))
    return letters.index(TIME) if TIME in letters else next(axes, None)


def select_frames(image: Image, frame_range: slice) -> Image:
    """Return `frame_range` of `image` along its frame axis; all of it if it has none."""
    if (axis := find_frame_axis(image)) is None:
        return image
    axes, read_mask = list(image.stored_axes), image.read_mask
    letter, frame_count = axes[axis]
    frame_indices = resolve_frame_range(frame_range, frame_count)
    plane_indices = np.arange(image.plane_count).reshape([length for _, length in axes])
    selected_planes = plane_indices.take(frame_indices, axis).ravel().tolist()
    sample_axes, axes[axis] = image.axes[len(axes) :], (letter, len(frame_indices))
    plane_axes = tuple(item for item in axes if item[1] > 1)
    return replace(
        image,
        read=lambda plane_index: image.read(selected_planes[plane_index]),
        read_mask=read_mask and (lambda plane_index: read_mask(selected_planes[plane_index])),
        plane_axes=plane_axes,
        stated_axes=None if image.stated_axes is None else (*plane_axes, *sample_axes),
        channel_names=image.channel_names[frame_range] if letter == BANDS else image.channel_names,
    )
