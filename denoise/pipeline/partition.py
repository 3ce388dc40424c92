"""Partitioning of a channel group: its frames into chunks, and each chunk into tiles."""

import math
from typing import NamedTuple

from denoise.core.axes import Axis, is_temporal_axis
from denoise.core.image import Image
from denoise.core.tiling import Tile, Window, split_axis, split_tiles

# Tile side in pixels, by channel count. A mosaic's tile has as many samples as a colour one.
TILE_SIZES = {1: 1152, 3: 1008}
# Limits on the frames that are denoised jointly:
MAX_CHUNK_LENGTH = 200  # along one axis; up to twice this if the chunk fits in one tile
MAX_TWO_AXIS_CHUNK = (24, 400)  # frames along the outer axis, and in total
CHUNK_OVERLAP = 3  # frames on each side of a chunk boundary, over which results are cross-faded
# The same two limits for video. Short chunks allow large tiles, in which motion can be followed.
MAX_VIDEO_CHUNK_LENGTH, VIDEO_CHUNK_OVERLAP = 32, 2
MAX_JOINT_TILE_SAMPLES = 3_500_000  # including the halo
# A stack's tile has at least this many halo widths on a side. At 32 frames, the narrower halo saves
# a sixth of the work, and costs 0.02 dB under large motion.
SIDE_PER_HALO, FAST_SIDE_PER_HALO = 10, 20


class Chunk(NamedTuple):
    frame_indices: range  # within the channel group
    core_frames: slice  # relative to the chunk; excludes the overlap that belongs to its neighbours
    axes: tuple[Axis, ...]  # (letter, length) of each axis that its frames span; none for one frame


def partition_frames(group: Image, *, joint: bool) -> list[Chunk]:
    """Split the frames into overlapping chunks if `joint`, and otherwise into single frames."""
    frame_count, axes = group.plane_count, group.plane_axes[-2:]
    if not (axes and joint):
        return [
            Chunk(range(frame_index, frame_index + 1), slice(0, 1), ())
            for frame_index in range(frame_count)
        ]
    max_length = min(
        max(MAX_JOINT_TILE_SAMPLES // math.prod(group.plane_shape), MAX_CHUNK_LENGTH),
        2 * MAX_CHUNK_LENGTH,
    )
    overlap, is_color = CHUNK_OVERLAP, group.plane_shape[2] > 1
    if len(axes) == 1 and is_temporal_axis(axes[0][0]) and (group.is_video or is_color):
        max_length, overlap = MAX_VIDEO_CHUNK_LENGTH, VIDEO_CHUNK_OVERLAP
    elif len(axes) == 2:
        # Split the outer axis only. If its chunks would be mostly overlap, use only the inner one.
        max_length = min(MAX_TWO_AXIS_CHUNK[0], MAX_TWO_AXIS_CHUNK[1] // axes[1][1])
        if max_length < min(axes[0][1], 4 * CHUNK_OVERLAP):
            max_length, axes = MAX_CHUNK_LENGTH, axes[1:]
    (letter, length), frame_stride = axes[0], math.prod(axis_length for _, axis_length in axes[1:])
    return [
        Chunk(
            range(start + outer.start * frame_stride, start + outer.stop * frame_stride),
            slice(inner.start * frame_stride, inner.stop * frame_stride),
            ((letter, outer.stop - outer.start), *axes[1:]),
        )
        for start in range(0, frame_count, length * frame_stride)
        for outer, _, inner in split_axis(length, max_length, overlap, alignment=1)
    ]


def partition_chunk(shape: tuple[int, ...], halo: int, within: Window, effort: str) -> list[Tile]:
    """Split a chunk of `shape` (frames, height, width, channels) into tiles that cover `within`.

    The more frames there are, the smaller the tiles and the narrower their `halo`.
    """
    frame_count, height, width, channel_count = shape
    core_size = TILE_SIZES.get(channel_count, 0)
    if not core_size:  # the channels are a mosaic's sites, so a pixel spans a whole period
        core_size, halo = (
            TILE_SIZES[1] * 3 // 2 // math.isqrt(channel_count),
            32 if channel_count == 4 else 16,
        )
    if frame_count > 1:
        outer_size = math.isqrt(MAX_JOINT_TILE_SAMPLES // (frame_count * channel_count))
        # Rounded down to a multiple of 16 pixels, but at least 16.
        side_per_halo = FAST_SIDE_PER_HALO if effort == "fast" else SIDE_PER_HALO
        halo = min(halo, max(outer_size // (16 * side_per_halo), 1) * 16)
        core_size = (
            outer_size if max(height, width) <= outer_size else max(outer_size - 2 * halo, 32)
        )
    return split_tiles(height, width, size=core_size, halo=halo, within=within)
