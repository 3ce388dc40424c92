"""Parse and serialise the boxes of JPEG 2000, JPEG XL and HEIF files, through Pillow's reader."""

import io
import struct
from collections.abc import Iterable, Iterator

from PIL.Jpeg2KImagePlugin import BoxReader

type Box = tuple[bytes, bytes]  # type and content
HEADER_SIZE = 8
C2PA = b"jumb"


def iter_boxes(data: bytes) -> Iterator[Box]:
    stream = io.BytesIO(data)
    while (start := stream.tell()) < len(data):
        if data.startswith(bytes(4), start):  # a length of 0 means the rest of the file
            yield data[start + 4 : start + HEADER_SIZE], data[start + HEADER_SIZE :]
            return
        reader = BoxReader(stream, len(data))
        yield reader.next_box_type(), stream.read(reader.remaining_in_box)


def unpack_boxes(data: bytes) -> list[Box]:
    return list(iter_boxes(data))


def pack_boxes(boxes: Iterable[Box]) -> bytes:
    return b"".join(
        struct.pack(">I", HEADER_SIZE + len(content)) + box_type + content
        for box_type, content in boxes
    )
