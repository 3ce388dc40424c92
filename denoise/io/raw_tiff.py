"""Detection of camera raw files in a TIFF container, from the first IFD and its SubIFDs."""

import struct
from pathlib import Path
from typing import BinaryIO

from denoise.io.formats import CAMERA_RAW, DNG, FileFormat

_COMPRESSION, _PHOTOMETRIC, _SUB_DIRECTORIES, _DNG_VERSION = 259, 262, 330, 50706
RAW_PHOTOMETRICS = (32803, 34892)  # a colour filter array, and linear raw
RAW_COMPRESSIONS = (32767, 32769, 32770, 34713, 65000, 65535)  # Sony, Epson, Samsung, Nikon...
_SHORT = 3
_MAX_SUB_DIRECTORY_COUNT = 8


def detect_raw_format(path: Path) -> FileFormat | None:
    """Return the raw format of a file with a TIFF signature, or None for an ordinary TIFF."""
    with path.open("rb") as file:
        header = file.read(8)
        byte_order = "<" if header.startswith(b"II") else ">"
        if b"+" in header[2:4]:  # BigTIFF
            return None
        try:
            first_directory = _read_entries(
                file, byte_order, *struct.unpack_from(byte_order + "I", header, 4)
            )
            if _DNG_VERSION in first_directory:
                return DNG
            child_count, offset = first_directory.get(_SUB_DIRECTORIES, (0, 0))
            child_offsets: tuple[int, ...] = (offset,) * min(child_count, 1)
            if child_count > 1:
                file.seek(offset)
                child_count = min(child_count, _MAX_SUB_DIRECTORY_COUNT)
                child_offsets = struct.unpack(
                    f"{byte_order}{child_count}I", file.read(4 * child_count)
                )
            directories = [
                first_directory,
                *(_read_entries(file, byte_order, child_offset) for child_offset in child_offsets),
            ]
        except struct.error:  # the TIFF reader reports the damage
            return None
    is_raw = any(
        entries.get(tag, (0, 0))[1] in values
        for entries in directories
        for tag, values in ((_PHOTOMETRIC, RAW_PHOTOMETRICS), (_COMPRESSION, RAW_COMPRESSIONS))
    )
    return CAMERA_RAW if is_raw else None


def _read_entries(file: BinaryIO, byte_order: str, offset: int) -> dict[int, tuple[int, int]]:
    """Return {tag: (count, single value or offset of the values)} for the IFD at `offset`."""
    file.seek(offset)
    (entry_count,) = struct.unpack(byte_order + "H", file.read(2))
    return {
        tag: (
            count,
            struct.unpack_from(byte_order + ("H" if field_type == _SHORT else "I"), value)[0],
        )
        for tag, field_type, count, value in struct.iter_unpack(
            byte_order + "HHI4s", file.read(12 * entry_count)
        )
    }
