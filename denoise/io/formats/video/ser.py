"""The parts of a SER file that FFmpeg ignores: the header's text and the frames' UTC times."""

import struct
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np

from denoise.io.limits import check_plane_size
from denoise.io.model import Source

SIGNATURE = b"LUCAM-RECORDER"
# Color ID, width, height, bit depth, frame count, observer, instrument and telescope.
HEADER = struct.Struct("<18xi4x4I40s40s40s16x")
TEXT_FIELD_NAMES = ("OBSERVER", "INSTRUMENT", "TELESCOPE")
MIN_RGB_COLOR_ID = 100
TICKS_PER_SECOND, TICKS_PER_MILLISECOND = 10**7, 10**4
MAX_TICKS = (datetime.max - datetime.min).days * 86400 * TICKS_PER_SECOND
TICK_DTYPE = np.dtype("<i8")


@dataclass(frozen=True)
class SerHeader:
    tags: dict[str, str]
    frame_ticks: list[int]  # UTC, in 100 ns since the year 1; empty if the file has no times

    def compute_timestamps_ms(self) -> list[int] | None:
        """Return each frame's milliseconds since the first, or None unless the times are ordered.

        Frames less than a millisecond apart are delayed, since Matroska's timestamps must differ.
        """
        ticks = self.frame_ticks
        if not ticks or ticks[0] == ticks[-1] or any(a > b for a, b in pairwise(ticks)):
            return None
        rounded_ms = np.rint((np.array(ticks) - ticks[0]) / TICKS_PER_MILLISECOND).astype(np.int64)
        indices = np.arange(len(ticks))
        return (np.maximum.accumulate(rounded_ms - indices) + indices).tolist()

    def format_frame_times(self) -> list[str]:
        """Return each frame's time in ISO 8601, with the full resolution of 100 ns."""
        return [
            f"{(datetime.min + timedelta(seconds=seconds)).isoformat()}.{fraction:07d}Z"
            for seconds, fraction in (divmod(tick, TICKS_PER_SECOND) for tick in self.frame_ticks)
        ]


def read_header(source: Source) -> SerHeader:
    """Read the header and the optional trailer. Raise EOFError if the file is truncated."""
    source.require_size(HEADER.size)
    with source.path.open("rb") as file:
        color_id, width, height, bit_depth, frame_count, *texts = HEADER.unpack(
            file.read(HEADER.size)
        )
    sample_count = 3 if color_id >= MIN_RGB_COLOR_ID else 1
    frame_bytes = width * height * sample_count * (2 if bit_depth > 8 else 1)
    check_plane_size(height, width, frame_bytes)
    trailer_offset, frame_ticks = HEADER.size + frame_count * frame_bytes, []
    source.require_size(trailer_offset)
    if source.path.stat().st_size > trailer_offset:
        source.require_size(trailer_offset + frame_count * TICK_DTYPE.itemsize)
        ticks = source.read_array(trailer_offset, TICK_DTYPE, (frame_count,))
        if ticks.any() and ((ticks >= 0) & (ticks < MAX_TICKS)).all():
            frame_ticks = ticks.tolist()
    values = (text.partition(b"\0")[0].decode("latin-1").strip() for text in texts)
    tags = {name: value for name, value in zip(TEXT_FIELD_NAMES, values, strict=True) if value}
    return SerHeader(tags, frame_ticks)
