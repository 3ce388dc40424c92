"""Copy TIFF image file directories (IFDs) byte for byte, which no library does.

EXIF also consists of IFDs. The layout is that of TIFF 6.0, section 2, with BigTIFF's wider fields.
"""

import io
import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO

import numpy as np

ASCII, SHORT, LONG, RATIONAL, UNDEFINED = 2, 3, 4, 5, 7
# Bytes in one value of each field type.
TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4}
TYPE_SIZES |= {16: 8, 17: 8, 18: 8}
EXIF, GPS, INTEROPERABILITY = 34665, 34853, 40965
NESTED_DIRECTORY_TAGS = {None: (EXIF, GPS), EXIF: (INTEROPERABILITY,)}  # by parent tag
MAKER_NOTE = 37500
MAX_PADDING_BYTES = 2**16  # that may be added to keep a maker note at its original offset


@dataclass(slots=True)
class Entry:
    type: int
    data: bytes  # in the directory's byte order
    position: int = field(default=0, compare=False)  # the data's offset in the input file
    is_indirect: bool = False  # the tag's value is the offset of `data`, as a single integer

    @property
    def count(self) -> int:
        return len(self.data) // TYPE_SIZES[self.type]


type Directory = dict[int, Entry | Directory]


@dataclass(frozen=True)
class ByteLayout:
    order: str  # "<" or ">"
    is_bigtiff: bool = False

    @cached_property
    def offset_struct(self) -> struct.Struct:
        return struct.Struct(self.order + ("Q" if self.is_bigtiff else "I"))

    @cached_property
    def count_struct(self) -> struct.Struct:
        return struct.Struct(self.order + ("Q" if self.is_bigtiff else "H"))

    @cached_property
    def entry_struct(self) -> struct.Struct:
        """Tag, type, count, and the value or its offset."""
        return struct.Struct(self.order + ("HHQ8s" if self.is_bigtiff else "HHI4s"))

    def decode_integer(self, data: bytes) -> int:
        return int.from_bytes(data, "little" if self.order == "<" else "big")

    def decode_integers(self, entry: Entry) -> list[int]:
        return np.frombuffer(entry.data, f"{self.order}u{TYPE_SIZES[entry.type]}").tolist()


def read_directory(
    file: IO[bytes],
    offset: int,
    layout: ByteLayout,
    *,
    parent: int | None = None,
    strict: bool = False,
) -> Directory:
    """Read the entries at `offset` and any nested EXIF directories, skipping unreadable entries.

    `parent` is the tag that points to this directory. If `strict`, raise `EOFError` for a truncated
    value in this directory; nested directories are always read leniently.
    """
    file_size = file.seek(0, io.SEEK_END)
    file.seek(min(offset, file_size))
    entry_count = min(
        layout.decode_integer(file.read(layout.count_struct.size)),
        (file_size - offset) // layout.entry_struct.size,
    )
    table = file.read(max(entry_count, 0) * layout.entry_struct.size)
    directory: Directory = {}
    complete_bytes = len(table) - len(table) % layout.entry_struct.size
    nested_tags = NESTED_DIRECTORY_TAGS.get(parent, ())
    for tag, field_type, value_count, value in layout.entry_struct.iter_unpack(
        table[:complete_bytes]
    ):
        length, position = value_count * TYPE_SIZES.get(field_type, 0), 0
        if length > len(value):
            position = layout.decode_integer(value)
            if position + length > file_size:
                if strict:
                    raise EOFError(f"tag {tag} is truncated")
                continue
            file.seek(position)
            value = file.read(length)
        if tag in nested_tags:
            if nested_offset := layout.decode_integer(value[:length]):
                directory[tag] = read_directory(file, nested_offset, layout, parent=tag)
        elif length and tag not in directory:
            directory[tag] = Entry(field_type, value[:length], position)
    return directory


def write_directory(file: IO[bytes], directory: Directory, layout: ByteLayout) -> int:
    """Append `directory` with its values and nested directories, and return its offset.

    A maker note is written first, at its original offset if that is still free, because many maker
    notes hold absolute offsets.
    """
    table = {}
    for tag in sorted(directory, key=lambda tag: tag not in (EXIF, MAKER_NOTE)):
        entry = directory[tag]
        if not isinstance(entry, Entry):
            entry = write_pointer_target(file, entry, layout)
        value = entry.data
        if len(value) > layout.offset_struct.size:
            padding_bytes = entry.position - file.seek(0, io.SEEK_END)
            if tag == MAKER_NOTE and 0 < padding_bytes < MAX_PADDING_BYTES:
                file.write(bytes(padding_bytes))
            value = layout.offset_struct.pack(_append_aligned(file, value))
        table[tag] = layout.entry_struct.pack(tag, entry.type, entry.count, value)
    entries = b"".join(table[tag] for tag in sorted(table))
    return _append_aligned(
        file, layout.count_struct.pack(len(table)) + entries + layout.offset_struct.pack(0)
    )


def write_pointer_target(file: IO[bytes], target: Entry | Directory, layout: ByteLayout) -> Entry:
    """Append a nested directory or an indirect entry's data, and return the entry of its offset."""
    if isinstance(target, Entry):
        return _build_pointer_entry(_append_aligned(file, target.data), layout)
    return _build_pointer_entry(write_directory(file, target, layout), layout)


def _build_pointer_entry(offset: int, layout: ByteLayout) -> Entry:
    long8 = 16
    return Entry(long8 if layout.is_bigtiff else LONG, layout.offset_struct.pack(offset))


def _append_aligned(file: IO[bytes], data: bytes) -> int:
    end = file.seek(0, io.SEEK_END)
    file.write(bytes(end % 2) + data)  # TIFF requires even offsets
    return end + end % 2
