"""Partitioning of an image into tiles that overlap by a halo, or into bands of rows."""

import math
import re
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from numpy.typing import NDArray

from denoise.core.errors import UsageError

type Window = tuple[slice, slice]
FULL_WINDOW: Window = (slice(None), slice(None))
BAND_SAMPLE_COUNT = 2**19  # a band of rows and its converted copy stay in cache
# Steps of Roberts's R2 sequence. It covers a rectangle evenly at any count, and never aliases
# with a period in the image, such as JPEG's grid.
R2_STEPS = (0.7548776662466927, 0.5698402909980532)
TILE_ALIGNMENT = 16  # a multiple of every method's block grid, so that adjacent tiles agree


class Tile(NamedTuple):
    outer: Window  # the region to read: the core and its halo, in image coordinates
    core: Window  # the region to write, in image coordinates; the cores partition the image
    inner: Window  # the core, relative to `outer`


def split_tiles(
    height: int, width: int, *, size: int, halo: int, within: Window = FULL_WINDOW
) -> list[Tile]:
    """Return tiles of nearly equal size in row-major order, with core sides up to about `size`."""
    return [
        Tile(*zip(rows, columns, strict=True))
        for rows in split_axis(height, size, halo, within=within[0])
        for columns in split_axis(width, size, halo, within=within[1])
    ]


def scale_window(window: Window, factor: int | Fraction) -> Window:
    """Return the window that covers `window` in an image scaled by `factor`."""
    rows, columns = (
        slice(
            axis_slice.start and int(axis_slice.start * factor),
            axis_slice.stop and math.ceil(axis_slice.stop * factor),
        )
        for axis_slice in window
    )
    return rows, columns


def shift_window(window: Window, row_offset: int, column_offset: int) -> Window:
    rows, columns = (
        slice(span.start + offset, span.stop + offset)
        for span, offset in zip(window, (row_offset, column_offset), strict=True)
    )
    return rows, columns


def split_row_bands(image: NDArray, sample_count: int = BAND_SAMPLE_COUNT) -> list[slice]:
    """Return slices of the first axis, for processing `image` without copying all of it."""
    row_count = max(1, sample_count // image[0].size)
    return [slice(top, top + row_count) for top in range(0, len(image), row_count)]


def split_axis(
    length: int,
    size: int,
    halo: int,
    alignment: int = TILE_ALIGNMENT,
    within: slice = FULL_WINDOW[0],
) -> list[tuple[slice, slice, slice]]:
    """Return the outer, core and inner slices of each segment of an axis of `length`."""
    low, high, _ = within.indices(length)
    low -= low % alignment
    segment_count = -(-(high - low) // size)
    boundaries = {
        low + round((high - low) * index / segment_count / alignment) * alignment
        for index in range(segment_count)
    }
    segments = []
    for start, stop in pairwise(sorted(boundaries | {high})):
        outer_start = max(start - halo, 0)
        outer = slice(outer_start, min(stop + halo, length))
        segments.append((outer, slice(start, stop), slice(start - outer_start, stop - outer_start)))
    return segments


def parse_geometry(text: str, name: str) -> Window:
    """Parse the keyword `name`, which is `WxH` or `WxH+X+Y` in pixels, into a window."""
    match = re.fullmatch(r"(\d{1,9})[xX×](\d{1,9})(?:\+(\d{1,9})\+(\d{1,9}))?", text)
    width, height, left, top = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    if not width * height:
        raise UsageError(f"`{name}` is {text!r}; give WxH+X+Y in pixels, as 800x600+2000+1500")
    return slice(top, top + height), slice(left, left + width)
