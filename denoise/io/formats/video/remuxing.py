"""Move an unchanged video to another container without encoding it."""

from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np

from denoise.io.formats.video import muxing, planes
from denoise.io.formats.video.decoding import decode_frames, open_video
from denoise.io.formats.video.native import NativeVideo
from denoise.io.formats.video.selection import has_display_properties
from denoise.io.model import WriteOptions

TIMESTAMP_TOLERANCE_SECONDS = 0.002  # Matroska rounds both ends of an interval to 1 ms


def try_remux(file: BinaryIO, native: NativeVideo, options: WriteOptions) -> bool:
    """Remux the input to `file`. If that doesn't decode to the same video, truncate `file`.

    Return whether it succeeded. A container may lack the codec, alpha, edit lists or timestamps.
    """
    with suppress(av.FFmpegError, ValueError):
        muxing.remux_container(file, native, options)
        if _has_input_frames(Path(file.name), native):
            return True
    file.seek(0)
    file.truncate()
    return False


def _has_input_frames(path: Path, native: NativeVideo) -> bool:
    with path.open("rb") as file:
        container, stream = open_video(file)
        with container:
            frames, times = native.frames, []
            for frame_index, frame in zip(
                range(len(frames)), decode_frames(container, stream), strict=True
            ):
                input_frame = frames.decode_frame(frame_index)
                if frame.time is None or not _has_same_samples(frame, input_frame, native):
                    return False
                is_reference = frame_index == frames.first_interlaced_index
                if is_reference and not has_display_properties(frame, stream, native):
                    return False
                times.append(frame.time)
    offsets = np.array(times) - np.array(frames.timestamps) * float(frames.time_base)
    return bool(np.ptp(offsets) <= TIMESTAMP_TOLERANCE_SECONDS)


def _has_same_samples(frame: Any, input_frame: Any, native: NativeVideo) -> bool:
    views = (planes.get_plane_views(item, native.working_format) for item in (frame, input_frame))
    return frame.format.name == input_frame.format.name and all(
        map(np.array_equal, *views, strict=True)
    )
