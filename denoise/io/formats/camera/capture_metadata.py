"""Extract the EXIF of a vendor raw file: camera, lens, exposure and GPS position."""

import io
import re
import struct
from typing import Any

from denoise.io.formats import exif
from denoise.io.formats.camera.tags import BYTE, Tag, TagDirectory
from denoise.io.formats.ifd import (
    EXIF,
    GPS,
    MAKER_NOTE,
    RATIONAL,
    SHORT,
    ByteLayout,
    Entry,
    read_directory,
)
from denoise.io.formats.tiff.tags import SHARED_WITH_EXIF

_EXIF_SEARCH_BYTES = 2**20  # embedded EXIF starts within this prefix
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_TIFF_SIGNATURE = rb"II(\*\0|R[OS]|U\0)|MM(\0\*|OR)"  # with Olympus's and Panasonic's signatures
_EMBEDDED_EXIF = rb"(?:Exif\0\0|CMT1|\0TTW....)(?=II\*\0|MM\0\*)"  # in a preview, a CR3 or an MRW
_CR3_BOXES = {EXIF: b"CMT2", GPS: b"CMT4"}
_CRW_CAMERA_PATTERN = rb"(Canon)\0(Canon [ -~]+)\0"
_CANON_LENS_TAG = 0x95  # in the maker note
_COPIED_TAGS = (*SHARED_WITH_EXIF, 270, Tag.XMP, 33723)  # with the description and IPTC


def extract_main_tags(content: bytes, decoded: Any) -> tuple[TagDirectory, list[str]]:
    """Return the tags for a DNG's IFD 0, and report notes on the metadata that is dropped.

    `content` is the whole vendor file, and `decoded` is its `rawpy.RawPy`.
    """
    source_tags = _read_main_directory(content)
    main_tags = source_tags.copy_without(*source_tags.entries.keys() - _COPIED_TAGS)
    if xmp := main_tags.get_bytes(Tag.XMP):
        main_tags.entries[Tag.XMP] = Entry(BYTE, exif.strip_xmp_preview(xmp))
    if content[6:14] == b"HEAPCCDR" and (camera_match := re.search(_CRW_CAMERA_PATTERN, content)):
        main_tags.set_text(Tag.MAKE, camera_match[1].decode())
        main_tags.set_text(Tag.MODEL, camera_match[2].decode())
    make, model = main_tags.get_text(Tag.MAKE), main_tags.get_text(Tag.MODEL)
    model_includes_make = model.casefold().startswith(make.partition(" ")[0].casefold())
    main_tags.set_text(
        Tag.UNIQUE_CAMERA_MODEL, (model if model_includes_make else f"{make} {model}") or "Unknown"
    )

    exif_tags = main_tags.get_subdirectory(EXIF)
    notes = [
        "not kept: the camera's own previews, lens corrections and picture style, "
        "and any dual-pixel or pixel-shift frames after the first"
    ]
    if not exif_tags.entries:
        notes.append("no EXIF was found, so only the exposure, the lens and the time are kept")
    maker_note, lens_model = exif_tags.entries.pop(MAKER_NOTE, None), decoded.lens.model
    if isinstance(maker_note, Entry):
        main_tags.entries[Tag.PRIVATE_DATA] = _build_private_data(maker_note, main_tags.byte_order)
        if make == "Canon" and not lens_model:
            layout = ByteLayout(main_tags.byte_order)
            canon_entries = read_directory(io.BytesIO(content), maker_note.position, layout)
            lens_model = TagDirectory(main_tags.byte_order, canon_entries).get_text(_CANON_LENS_TAG)
    else:
        notes.append("not kept: any maker notes")
    _add_missing_exif(exif_tags, decoded.other, lens_model)
    if exif_tags.entries:
        main_tags.entries[EXIF] = exif_tags.entries
    return main_tags, notes


def _read_main_directory(content: bytes) -> TagDirectory:
    """Read IFD 0 of the file or of its embedded EXIF, whichever has the more complete EXIF."""
    file_tags = (
        _read_directory_at(content, 0) if re.match(_TIFF_SIGNATURE, content) else TagDirectory()
    )
    exif_match = re.search(_EMBEDDED_EXIF, content[:_EXIF_SEARCH_BYTES], re.DOTALL)
    if exif_match is None or MAKER_NOTE in file_tags.get_subdirectory(EXIF):
        return file_tags
    embedded_tags = _read_directory_at(content, exif_match.end())
    for tag, box_name in _CR3_BOXES.items():
        start = content.find(box_name + content[exif_match.end() :][:4], 0, _EXIF_SEARCH_BYTES)
        if start > 0 and (entries := _read_directory_at(content, start + 4, tag).entries):
            embedded_tags.entries[tag] = entries
    return (
        embedded_tags
        if len(embedded_tags.get_subdirectory(EXIF).entries)
        >= len(file_tags.get_subdirectory(EXIF).entries)
        else file_tags
    )


def _read_directory_at(content: bytes, start: int, parent: int | None = None) -> TagDirectory:
    """Read IFD 0 of the TIFF structure that begins at byte `start` of `content`."""
    layout = ByteLayout(_BYTE_ORDERS[content[start : start + 2]])
    offset = layout.decode_integer(content[start + 4 : start + 8])
    file = io.BytesIO(content[start:])
    return TagDirectory(layout.order, read_directory(file, offset, layout, parent=parent))


def _build_private_data(maker_note: Entry, byte_order: str) -> Entry:
    """Wrap `maker_note` and its original offset as DNGPrivateData, as Adobe's converter does.

    Its pointers are relative to that offset. If it stayed in EXIF, a reader could apply its levels
    and curves to the new samples.
    """
    block = (
        (b"II" if byte_order == "<" else b"MM")
        + struct.pack(">I", maker_note.position)
        + maker_note.data
    )
    padding = bytes(len(block) % 2)
    return Entry(BYTE, b"Adobe\0MakN" + struct.pack(">I", len(block)) + block + padding)


def _add_missing_exif(exif_tags: TagDirectory, shot_info: Any, lens_model: str) -> None:
    """Add LibRaw's `shot_info` and `lens_model` to `exif_tags` where those tags are missing."""
    for tag, field_type, value in (
        (Tag.EXPOSURE_TIME, RATIONAL, shot_info.shutter_speed),
        (Tag.F_NUMBER, RATIONAL, round(shot_info.aperture, 1)),
        (Tag.FOCAL_LENGTH, RATIONAL, shot_info.focal_length),
        (Tag.ISO, SHORT, min(shot_info.iso_speed, 2**16 - 1)),
    ):
        if tag not in exif_tags and 0 < value < 2**16:
            exif_tags.set_numbers(tag, field_type, value)
    if Tag.DATE_TIME_ORIGINAL not in exif_tags and shot_info.timestamp.year > 1970:
        exif_tags.set_text(Tag.DATE_TIME_ORIGINAL, f"{shot_info.timestamp:%Y:%m:%d %H:%M:%S}")
    if lens_model and not exif_tags.get_text(Tag.LENS_MODEL):
        exif_tags.set_text(Tag.LENS_MODEL, lens_model)
