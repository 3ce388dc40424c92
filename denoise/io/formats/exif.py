"""Parse and edit EXIF, XMP and Photoshop metadata, including their embedded previews."""

import io
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace

from denoise.io.formats.ifd import (
    LONG,
    RATIONAL,
    SHORT,
    ByteLayout,
    Directory,
    Entry,
    read_directory,
    write_directory,
)
from denoise.io.model import Metadata

EXIF_PREFIX = b"Exif\0\0"
LAYOUTS_BY_HEADER = {b"II*\0": ByteLayout("<"), b"MM\0*": ByteLayout(">")}
PREVIEW_TAGS = ((513, 514), (273, 279))  # offset and length of a JPEG, or of a strip
RESOLUTION_TAGS = (282, 283, 296)  # XResolution, YResolution, ResolutionUnit
UNITS_PER_INCH = {2: 1, 3: 2.54}
COMPRESSION, ORIENTATION, JPEG_COMPRESSION = 259, 274, 6
IPTC_RESOURCE = 0x0404
PREVIEW_RESOURCES = (0x0409, 0x040C)


def parse_exif(exif: bytes) -> tuple[Directory, ByteLayout]:
    layout = LAYOUTS_BY_HEADER.get(exif[:4])
    if layout is None:
        return {}, ByteLayout("<")
    return read_directory(io.BytesIO(exif), layout.decode_integer(exif[4:8]), layout), layout


def build_exif(directory: Directory, byte_order: str) -> bytes:
    layout = ByteLayout(byte_order)
    header = next(
        header for header, header_layout in LAYOUTS_BY_HEADER.items() if header_layout == layout
    )
    file = io.BytesIO(header + bytes(4))
    offset = write_directory(file, directory, layout)
    return header + layout.offset_struct.pack(offset) + file.getvalue()[8:]


def parse_resolution(exif: bytes) -> tuple[float, float] | None:
    """Return the horizontal and vertical resolution in pixels per inch, or None if absent."""
    directory, layout = parse_exif(exif)
    horizontal, vertical, unit = (directory.get(tag) for tag in RESOLUTION_TAGS)
    units_per_inch = UNITS_PER_INCH.get(
        layout.decode_integer(unit.data) if isinstance(unit, Entry) else 2
    )
    density = []
    for entry in (horizontal, vertical):
        if units_per_inch and isinstance(entry, Entry) and entry.type == RATIONAL:
            numerator, denominator = struct.unpack_from(layout.order + "II", entry.data)
            density += (
                [units_per_inch * numerator / denominator] if numerator and denominator else []
            )
    return (density[0], density[1]) if len(density) == 2 else None


def parse_orientation(exif: bytes) -> int:
    """Return the EXIF orientation from 1 to 8, or 1 if it is absent or invalid."""
    directory, layout = parse_exif(exif)
    entry = directory.get(ORIENTATION)
    orientation = layout.decode_integer(entry.data) if isinstance(entry, Entry) else 1
    return orientation if 1 <= orientation <= 8 else 1


def build_orientation_exif(orientation: int) -> bytes:
    return build_exif({ORIENTATION: Entry(SHORT, struct.pack("<H", orientation))}, "<")


def reset_orientation(metadata: Metadata, *, transposed: bool = False) -> Metadata:
    """Return `metadata` with orientation 1, for pixels that have been rotated upright.

    If `transposed`, swap the horizontal and vertical resolution.
    """
    exif, xmp, resolution = metadata.exif, metadata.xmp, metadata.resolution
    if exif and (orientation := parse_orientation(exif)) != 1:
        byte_order = LAYOUTS_BY_HEADER[exif[:4]].order
        old_entry, new_entry = (
            struct.pack(byte_order + "HHIH", ORIENTATION, SHORT, 1, value)
            for value in (orientation, 1)
        )
        exif = exif.replace(old_entry, new_entry, 1)
    return replace(
        metadata,
        exif=exif,
        xmp=xmp and re.sub(rb"(tiff:Orientation(?:=.|>))\d", rb"\g<1>1", xmp),
        resolution=resolution[::-1] if resolution and transposed else resolution,
    )


def replace_exif_preview(
    original: bytes, encode_preview: Callable[[int], bytes], *, max_bytes: int
) -> bytes:
    """Return the EXIF with a regenerated thumbnail if `original` had one.

    `encode_preview` receives the thumbnail's maximum size in bytes. The thumbnail is omitted if it
    exceeds that size, or the result exceeds `max_bytes`.
    """
    original = original.removeprefix(EXIF_PREFIX)
    stripped_exif, link = strip_exif_preview(original), _find_preview_directory(original)
    if link is None:
        return stripped_exif
    layout = LAYOUTS_BY_HEADER[original[:4]]
    directory = read_directory(io.BytesIO(original), link[1], layout)
    old_entries = [directory.get(tag) for tag in PREVIEW_TAGS[0]]
    preview_directory = {
        tag: directory[tag] for tag in (ORIENTATION, *RESOLUTION_TAGS) if tag in directory
    }
    start, available_bytes = (
        len(stripped_exif),
        max_bytes - len(stripped_exif) - 256,
    )  # 256 covers the directory
    if isinstance(old_entries[0], Entry) and isinstance(old_entries[1], Entry):
        old_offset, old_size = (
            layout.decode_integer(old_entries[0].data),
            layout.decode_integer(old_entries[1].data),
        )
        if (
            link[0] < old_offset
            and old_offset + old_size < len(stripped_exif)
            and old_size > available_bytes
        ):
            start, available_bytes = old_offset, old_size  # reuse the old thumbnail's zeroed bytes
    elif PREVIEW_TAGS[1][0] not in directory:
        return stripped_exif
    thumbnail, file = encode_preview(available_bytes), io.BytesIO(stripped_exif)
    file.seek(start)
    file.write(thumbnail)
    preview_directory[COMPRESSION] = Entry(SHORT, struct.pack(layout.order + "H", JPEG_COMPRESSION))
    for tag, value in zip(PREVIEW_TAGS[0], (start, len(thumbnail)), strict=True):
        preview_directory[tag] = Entry(LONG, layout.offset_struct.pack(value))
    offset = write_directory(file, preview_directory, layout)
    file.seek(link[0])
    file.write(layout.offset_struct.pack(offset))
    return (
        file.getvalue()
        if len(thumbnail) <= available_bytes and len(file.getvalue()) <= max_bytes
        else stripped_exif
    )


def _find_preview_directory(exif: bytes) -> tuple[int, int] | None:
    """Return the position of the link to the thumbnail's directory (IFD1), and IFD1's offset."""
    layout = LAYOUTS_BY_HEADER.get(exif[:4])
    if layout is None:
        return None
    ifd0_offset = layout.decode_integer(exif[4:8])
    link_position = (
        ifd0_offset
        + 2
        + layout.entry_struct.size * layout.decode_integer(exif[ifd0_offset : ifd0_offset + 2])
    )
    ifd1_offset = layout.decode_integer(exif[link_position : link_position + 4])
    return (link_position, ifd1_offset) if ifd1_offset and link_position + 4 <= len(exif) else None


def has_exif_preview(exif: bytes) -> bool:
    return _find_preview_directory(exif.removeprefix(EXIF_PREFIX)) is not None


def strip_exif_preview(exif: bytes) -> bytes:
    """Unlink and zero the thumbnail. No data moves, since maker notes hold absolute offsets."""
    exif = exif.removeprefix(EXIF_PREFIX)
    link = _find_preview_directory(exif)
    if link is None:
        return exif
    (link_position, ifd1_offset), layout = link, LAYOUTS_BY_HEADER[exif[:4]]
    preview_directory = read_directory(io.BytesIO(exif), ifd1_offset, layout)
    stripped_exif = bytearray(exif)
    stripped_exif[link_position : link_position + 4] = bytes(4)
    for tags in PREVIEW_TAGS:
        entries = [entry for tag in tags if isinstance(entry := preview_directory.get(tag), Entry)]
        if len(entries) == 2:
            start, length = (layout.decode_integer(entry.data) for entry in entries)
            if link_position < start < len(stripped_exif):
                is_at_end = start + length >= len(stripped_exif)
                stripped_exif[start : start + length] = b"" if is_at_end else bytes(length)
    return bytes(stripped_exif)


def strip_xmp_preview(xmp: bytes) -> bytes:
    """Return `xmp` without thumbnails or the link to a C2PA signature of the input pixels."""
    xmp = re.sub(rb'\sdcterms:provenance="[^"]*"', b"", xmp)
    stale_pattern = rb"<((?:xmp|xap):Thumbnails|dcterms:provenance)>.*?</\1>"
    return re.sub(stale_pattern, b"", xmp, flags=re.DOTALL)


def build_photo_metadata(*, exif: bytes | None, icc: bytes | None, xmp: bytes | None) -> Metadata:
    """Return the `Metadata` of a photograph, with previews removed from `exif` and `xmp`."""
    return Metadata(
        exif=strip_exif_preview(exif or b"") or None,
        icc=icc or None,
        xmp=strip_xmp_preview(xmp or b"") or None,
        is_preview_dropped=has_exif_preview(exif or b"") or b":Thumbnails>" in (xmp or b""),
    )


def strip_photoshop_preview(block: bytes) -> bytes:
    for resource_id, _, record in list(_iter_resources(block)):
        if resource_id in PREVIEW_RESOURCES:
            block = block.replace(record, b"")
    return block


def extract_iptc(block: bytes) -> bytes | None:
    return next(
        (data for resource_id, data, _ in _iter_resources(block) if resource_id == IPTC_RESOURCE),
        None,
    )


def build_photoshop_block(iptc: bytes) -> bytes:
    return struct.pack(">4sHHI", b"8BIM", IPTC_RESOURCE, 0, len(iptc)) + iptc + bytes(len(iptc) % 2)


def _iter_resources(block: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the ID, the data and the complete record of each Photoshop image resource."""
    start = 0
    while block.startswith(b"8BIM", start) and start + 12 <= len(block):
        resource_id, name_length = struct.unpack_from(">HB", block, start + 4)
        data_offset = start + 6 + (name_length + 2) // 2 * 2 + 4  # name and data are 2-aligned
        length = int.from_bytes(block[data_offset - 4 : data_offset])
        end = data_offset + length + length % 2
        yield resource_id, block[data_offset : data_offset + length], block[start:end]
        start = end
