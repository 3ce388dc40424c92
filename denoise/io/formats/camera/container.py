"""Write the TIFF structure of a DNG."""

import io
from collections.abc import Iterable
from typing import BinaryIO

from denoise.io.formats.camera.tags import Tag, TagDirectory
from denoise.io.formats.exif import LAYOUTS_BY_HEADER
from denoise.io.formats.ifd import LONG, SHORT, ByteLayout, write_directory


def write_header(file: BinaryIO, byte_order: str) -> None:
    """Write a TIFF header whose IFD 0 offset is left for `write_main_directory` to set."""
    header = next(
        header for header, layout in LAYOUTS_BY_HEADER.items() if layout.order == byte_order
    )
    file.write(header + bytes(4))


def set_layout_tags(
    tags: TagDirectory,
    shape: tuple[int, ...],
    *,
    bit_depth: int,
    compression: int,
    tile_size: int | None = None,
) -> None:
    """Set the storage tags for an image of `shape` (height, width, samples per pixel).

    It is stored in square tiles of `tile_size` pixels, or in one strip if that is None.
    """
    height, width, sample_count = shape
    segment_tags = (
        {Tag.TILE_WIDTH: tile_size, Tag.TILE_HEIGHT: tile_size}
        if tile_size
        else {Tag.ROWS_PER_STRIP: height}
    )
    for tag, value in {
        Tag.SUBFILE_TYPE: 0,
        Tag.WIDTH: width,
        Tag.HEIGHT: height,
        **segment_tags,
    }.items():
        tags.set_numbers(tag, LONG, value)
    tags.set_numbers(Tag.BITS_PER_SAMPLE, SHORT, [bit_depth] * sample_count)
    tags.set_numbers(Tag.SAMPLES_PER_PIXEL, SHORT, sample_count)
    tags.set_numbers(Tag.COMPRESSION, SHORT, compression)
    tags.set_numbers(Tag.PLANAR_CONFIGURATION, SHORT, 1)


def append_segments(file: BinaryIO, tags: TagDirectory, segments: Iterable[bytes]) -> None:
    """Append an image's tiles or strips to `file`; set their offsets and byte counts in `tags`."""
    offsets, byte_counts = [], []
    for segment in segments:
        offsets.append(file.seek(0, io.SEEK_END))
        byte_counts.append(len(segment))
        file.write(segment + bytes(len(segment) % 2))
    is_tiled = Tag.TILE_WIDTH in tags
    tags.set_numbers(Tag.TILE_OFFSETS if is_tiled else Tag.STRIP_OFFSETS, LONG, offsets)
    tags.set_numbers(Tag.TILE_BYTE_COUNTS if is_tiled else Tag.STRIP_BYTE_COUNTS, LONG, byte_counts)


def append_directory(file: BinaryIO, tags: TagDirectory) -> int:
    """Append `tags` to `file` as an IFD, and return its offset."""
    return write_directory(file, tags.entries, ByteLayout(tags.byte_order))


def write_main_directory(file: BinaryIO, main_tags: TagDirectory) -> None:
    """Append IFD 0, and store its offset in the header."""
    offset = append_directory(file, main_tags)
    file.seek(4)
    file.write(ByteLayout(main_tags.byte_order).offset_struct.pack(offset))
    file.seek(0, io.SEEK_END)
