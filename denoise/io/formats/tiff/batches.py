"""Writing of planes and their tags through tifffile."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, BinaryIO

import numpy as np
from imagecodecs import packints_encode
from numpy.typing import NDArray
from tifffile import TIFF, TiffWriter

from denoise.io.formats.ifd import (
    ASCII,
    ByteLayout,
    Directory,
    Entry,
    write_pointer_target,
)
from denoise.io.formats.raw import write_raw_planes
from denoise.io.formats.tiff import tags
from denoise.io.formats.tiff.segments import BUFFER_BYTES

RATIONAL_DTYPES = {5: "u4", 10: "i4"}


@dataclass(frozen=True, kw_only=True)
class PageBatch:
    """The data for one `TiffWriter.write` call: one page, or planes that must be contiguous."""

    planes: Iterator[NDArray]  # each (height, width, samples)
    shape: tuple[int, int, int, int]  # planes, height, width, samples
    dtype: np.dtype
    directory: Directory
    writer_options: dict[str, Any]
    repeated_tags: Collection[int] = ()  # written on every page; other tags on the first only
    second_description: bytes | None = None  # Micro-Manager writes both OME's and ImageJ's


def write_batch(writer: TiffWriter, file: BinaryIO, batch: PageBatch, layout: ByteLayout) -> None:
    """Append `batch` to `writer`. Uncompressed strips are written directly to its `file`."""
    extratags: list[Any] = [
        (*_to_extratag(file, tag, entry, layout), tag not in batch.repeated_tags)
        for tag, entry in batch.directory.items()
    ]
    if batch.second_description:
        extratags.append((tags.DESCRIPTION, ASCII, None, batch.second_description, True))
    plane_count, height, width, sample_count = batch.shape
    planes, shape = batch.planes, tuple(batch.shape)
    is_separate = batch.writer_options["planarconfig"] == "separate"
    if sample_count == 1:
        planes, shape = (plane[..., 0] for plane in planes), shape[:3]
    elif is_separate:
        planes = (np.moveaxis(plane, -1, 0) for plane in planes)
        shape = (plane_count, sample_count, height, width)
    is_encoded = any(map(batch.writer_options.get, ("tile", "compression", "bitspersample")))
    is_raw = not is_encoded and batch.dtype != bool
    data_arguments: dict[str, Any] = {"shape": shape, "dtype": batch.dtype}
    if bit_depth := batch.writer_options.get("bitspersample"):
        data_arguments |= {
            "data": _pack_strips(planes, bit_depth, is_separate=is_separate),
            "rowsperstrip": height,
        }
    elif not is_raw:
        data_arguments = (
            {"data": next(planes)} if plane_count == 1 else data_arguments | {"data": planes}
        )
    data_extent = writer.write(
        **data_arguments,
        extratags=extratags,
        software=False,
        metadata=None,
        buffersize=BUFFER_BYTES,
        returnoffset=is_raw,
        **batch.writer_options,
    )
    if is_raw and data_extent:
        end_offset, dtype = file.tell(), batch.dtype.newbyteorder(layout.order)  # type: ignore[arg-type]
        file.seek(data_extent[0])
        write_raw_planes(file, planes, dtype, byte_count=prod(shape) * dtype.itemsize)
        file.seek(end_offset)


def _pack_strips(
    planes: Iterator[NDArray], bit_depth: int, *, is_separate: bool
) -> Iterator[bytes]:
    """Yield bit-packed strips, one per plane. tifffile's packing corrupts big-endian files."""
    for plane in planes:
        for strip in plane if is_separate else [plane]:
            yield bytes(
                packints_encode(np.ascontiguousarray(strip), bit_depth, runlen=strip[0].size)
            )


def _to_extratag(file: BinaryIO, tag: int, entry: Entry | Directory, layout: ByteLayout) -> Any:
    """Return (tag, type, count, value) for tifffile's `extratags`, writing any pointer target."""
    if not isinstance(entry, Entry) or entry.is_indirect:
        entry = write_pointer_target(file, entry, layout)
        return TIFF.TAGS[tag], entry.type, 1, entry.data  # tifffile rejects the tag's number
    if entry.type in RATIONAL_DTYPES:  # tifffile miscounts rationals that are given as bytes
        components = np.frombuffer(entry.data, layout.order + RATIONAL_DTYPES[entry.type])
        return tag, entry.type, entry.count, components.tolist()
    return tag, entry.type, entry.count, entry.data
