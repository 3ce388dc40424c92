"""Detect damage in FFV1, for which FFmpeg's decoder raises no error."""

import zlib
from typing import Any

import av
import numpy as np

BIT_REVERSAL = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
DECODE_COUNT = 3  # the decoder holds the previous frame, so the third reuses the first's buffer


def has_valid_checksums(packet: bytes) -> bool:
    """Return whether `packet` has checksums, and they match. FFmpeg only logs a mismatch.

    Each slice ends with a CRC that makes its remainder 0 (RFC 9043), and so the packet's.
    The CRC is zlib's, without its inversions and in the opposite bit order.
    """
    return zlib.crc32(packet.translate(BIT_REVERSAL), 0xFFFFFFFF) == 0xFFFFFFFF


def check_frame_size(packet: bytes, stream: Any) -> None:
    """Raise EOFError if the keyframe `packet` codes fewer rows than `stream` declares.

    Only the container states the size. When the data ends, the decoder leaves the remaining rows
    of its zeroed buffer unwritten. A marker in a reused buffer distinguishes that from black.
    """
    context = stream.codec_context
    decoder: Any = av.CodecContext.create("ffv1", "r")
    decoder.width, decoder.height, decoder.thread_count = context.width, context.height, 1
    decoder.extradata = context.extradata
    for decode_index in range(DECODE_COUNT):
        is_nonzero = _mark_last_row(decoder.decode(av.Packet(packet))[0])
        if is_nonzero and decode_index:
            raise EOFError(
                f"a frame has less data than its {context.width}×{context.height} pixels"
            )
        if is_nonzero:
            return


def _mark_last_row(frame: Any) -> bool:
    """Set the first byte of the last row to 1; return whether that byte was nonzero."""
    plane = frame.planes[0]
    last_row = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[-1]
    was_nonzero, last_row[0] = bool(last_row[0]), 1
    return was_nonzero
