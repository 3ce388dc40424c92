"""Check a container's structure, since FFmpeg skips damage and ends a truncated file silently.

A recording that declares no size (Y4M, fragmented MP4, live Matroska) is still valid if it is cut
exactly between two frames or fragments.
"""

import re
import struct
import zlib
from collections import Counter
from typing import BinaryIO

from denoise.io.formats.video import ser
from denoise.io.limits import check_plane_size
from denoise.io.model import Source

MAX_Y4M_HEADER_BYTES = 1024
# Other bytes at the top level are a vendor's trailer, which need not be a box.
MP4_BOX_TYPES = b"ftyp moov mdat moof mfra sidx free skip wide udta meta uuid".split()
EBML_HEADER, SEGMENT, CLUSTER, CRC32 = 0x1A45DFA3, 0x18538067, 0x1F43B675, 0xBF
UNKNOWN_RIFF_SIZES = (0, 2**32 - 1)  # written to a pipe
RIFF_HEADER_SIZE = 8
AVI_HEADER_BYTES = 56  # of the main header, and of a stream's
CHECKSUM_BLOCK_BYTES = 2**20


def check_container(source: Source) -> None:
    """Raise EOFError or ValueError if `source` lacks data that its structure declares."""
    with source.path.open("rb") as file:
        signature = file.read(len(ser.SIGNATURE))
        if signature == ser.SIGNATURE:
            ser.read_header(source)
        elif signature.startswith(b"YUV4MPEG2"):
            _check_y4m(source, file)
        elif signature.startswith(b"RIFF"):
            _check_avi(source, file)
        elif signature.startswith(EBML_HEADER.to_bytes(4)):
            _check_matroska(source, file)
        else:
            _check_mp4(source, file)


def _check_y4m(source: Source, file: BinaryIO) -> None:
    file.seek(0)
    header = file.readline(MAX_Y4M_HEADER_BYTES)
    sizes = dict(re.findall(rb" ([WH])(\d+)", header))
    if len(sizes) < 2 or not header.endswith(b"\n"):
        raise EOFError("the header is incomplete")
    height, width = int(sizes[b"H"]), int(sizes[b"W"])
    check_plane_size(height, width, height * width)
    source.require_size(len(header) + height * width)


def _check_mp4(source: Source, file: BinaryIO) -> None:
    offset, previous_type = 0, b""
    while True:
        file.seek(offset)
        header = file.read(16)
        box_type, size = header[4:8], int.from_bytes(header[:4])
        if size == 1:
            size = int.from_bytes(header[8:].ljust(8, b"\xff"))
        if (0 < len(header) < 8 and any(header)) or (previous_type == b"moof" and not header):
            raise EOFError(f"the box at byte {offset:,} is incomplete")
        if size < 8:  # the end of the file, or a box that extends to it
            return
        if box_type in MP4_BOX_TYPES:
            source.require_size(offset + size)
        offset, previous_type = offset + size, box_type


def _check_avi(source: Source, file: BinaryIO) -> None:
    """Walk all chunks, and count the frames, which reveals a missing OpenDML extension."""
    file_size, offset, riff_end, has_size = source.path.stat().st_size, 0, 0, True
    headers: dict[bytes, list[bytes]] = {b"avih": [], b"strh": [], b"strf": []}
    chunk_counts: Counter[bytes] = Counter()
    while offset < file_size:
        file.seek(offset)
        header = file.read(RIFF_HEADER_SIZE)
        chunk_id, size = header[:4], int.from_bytes(header[4:], "little")
        if offset >= riff_end and chunk_id != b"RIFF":
            break  # padding or a vendor's trailer
        if len(header) < RIFF_HEADER_SIZE or not (chunk_id.isascii() and any(chunk_id)):
            raise ValueError(f"no valid chunk at byte {offset:,}")
        offset += RIFF_HEADER_SIZE
        if chunk_id == b"RIFF":
            has_size = size not in UNKNOWN_RIFF_SIZES
            riff_end = offset + size if has_size else file_size
            source.require_size(riff_end - RIFF_HEADER_SIZE)  # some writers count the header
        if chunk_id in (b"RIFF", b"LIST"):
            offset += 4  # the list type; its children follow
            continue
        if offset + size > file_size:
            source.require_size(offset + size)
        if chunk_id in headers:
            headers[chunk_id].append(file.read(min(size, AVI_HEADER_BYTES)))
        chunk_counts[chunk_id[:2]] += 1
        offset += size + size % 2
    _check_avi_frame_size(headers)
    for stream_index, stream_header in enumerate(headers[b"strh"]):
        stream_type, declared_count = struct.unpack_from("<4s28xI", stream_header)
        frame_count = chunk_counts[b"%02d" % stream_index]
        if has_size and stream_type == b"vids" and frame_count < declared_count:
            raise EOFError(f"{frame_count:,} frames of {declared_count:,}")


def _check_avi_frame_size(headers: dict[bytes, list[bytes]]) -> None:
    """Raise if FFV1, which codes no size, is declared larger than its file or its rectangle.

    FFmpeg would allocate and decode a frame of that size to open the file.
    """
    if not all(headers.values()):
        return
    main_header, stream_header, bitmap_header = (chunks[0] for chunks in headers.values())
    if bitmap_header[16:20] != b"FFV1" or len(stream_header) != AVI_HEADER_BYTES:
        return
    width, height = struct.unpack_from("<2i", bitmap_header, 4)
    for other_width, other_height in (
        struct.unpack_from("<2I", main_header, 32),
        struct.unpack_from("<2H", stream_header, 52),
    ):
        if 0 < other_width < width and 0 < other_height < height:
            raise ValueError(
                f"the headers declare both {width}×{height} and {other_width}×{other_height} pixels"
            )


def _check_matroska(source: Source, file: BinaryIO) -> None:
    """Walk the segment's and the clusters' elements, and verify the clusters' checksums."""
    file.seek(0)
    segment_end = source.path.stat().st_size
    cluster_end = None
    while (offset := file.tell()) < segment_end:
        if offset == cluster_end:
            cluster_end = None
        element_id, size = _read_element_header(file)
        if size is None:  # a live segment or cluster; its children follow
            continue
        element_end = file.tell() + size
        if element_id == SEGMENT:
            source.require_size(segment_end := element_end)
        elif element_end > (cluster_end or segment_end):
            raise EOFError(f"the element at byte {offset:,} is incomplete")
        elif element_id == CLUSTER:
            cluster_end = element_end
        else:
            if element_id == CRC32 and cluster_end:
                _verify_checksum(file, cluster_end)
            file.seek(element_end)


def _read_element_header(file: BinaryIO) -> tuple[int, int | None]:
    """Return an EBML element's ID and its size, which is None if unknown (RFC 8794, 4 to 6)."""

    def read_variable_integer(max_length: int) -> bytes:
        data = file.read(1)
        length = 9 - int.from_bytes(data).bit_length()
        data += file.read(length - 1)
        if length > max_length or len(data) < length:
            raise ValueError(f"no valid element before byte {file.tell():,}")
        return data

    element_id, size_bytes = read_variable_integer(4), read_variable_integer(8)
    value_mask = (1 << 7 * len(size_bytes)) - 1
    size = int.from_bytes(size_bytes) & value_mask
    return int.from_bytes(element_id), None if size == value_mask else size


def _verify_checksum(file: BinaryIO, cluster_end: int) -> None:
    expected_checksum, checksum = int.from_bytes(file.read(4), "little"), 0
    for offset in range(file.tell(), cluster_end, CHECKSUM_BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(CHECKSUM_BLOCK_BYTES, cluster_end - offset)), checksum)
    if checksum != expected_checksum:
        raise ValueError(f"the checksum of the cluster that ends at byte {cluster_end:,} fails")
