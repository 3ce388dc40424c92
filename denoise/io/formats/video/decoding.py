"""Open a video with PyAV and decode its frames in order."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import av
from av.sidedata.sidedata import SideDataContainer

from denoise.core.errors import DenoiseError
from denoise.io.model import Source

STRICT_ERROR_DETECTION = "crccheck+explode"
# With "explode", H.264 fails on a valid video that starts in an open GOP. It flags damaged frames.
ERROR_DETECTION = {"h264": "crccheck"}
# FFmpeg's default decoders ignore the alpha that Matroska stores beside each VP8 or VP9 frame.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Others decode only slices in parallel: MPEG-4's frame threads would lose the flag for damage.
FRAME_THREADED_CODECS = ("h264", "hevc", "vp9")
MAX_DECODER_THREAD_COUNT = 8  # each thread holds a frame
COLOR_ATTRIBUTES = ("color_range", "color_primaries", "color_trc", "colorspace")


def open_container(source: Source, thread_count: int = 1) -> tuple[Any, Any]:
    """Return `open_video` of `source`. The container is closed with `source.resources`."""
    container, stream = open_video(source.open(), thread_count)
    source.resources.callback(container.close)
    return container, stream


def open_video(file: BinaryIO, thread_count: int = 1) -> tuple[Any, Any]:
    """Return the PyAV container of `file` and its first video stream that is not cover art.

    With a `thread_count` above 1, damage in the last frames omits frames instead of raising an
    error, so the caller must count them.
    """
    # Restrict the demuxers so that a playlist can't make FFmpeg open other files.
    options = {"format_whitelist": "mov,matroska,avi,yuv4mpegpipe,ser"}
    container = av.open(file, "r", options=options)
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:
            if stream.codec_context is None:
                raise NotImplementedError("FFmpeg has no decoder for the video codec")
            flags = ERROR_DETECTION.get(stream.codec_context.name, STRICT_ERROR_DETECTION)
            stream.codec_context.options = {"err_detect": flags}
            if stream.codec_context.codec.canonical_name in FRAME_THREADED_CODECS:
                stream.codec_context.thread_type = "AUTO"
            stream.codec_context.thread_count = min(thread_count, MAX_DECODER_THREAD_COUNT)
            return container, stream
    container.close()
    raise DenoiseError("this file contains no video stream")


def decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yield the frames of `stream` that its edit list shows, with their alpha."""
    context = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" for key in stream.metadata)
    if not (has_alpha and context.name in ALPHA_DECODERS):
        yield from container.decode(stream)
        return
    decoder: Any = av.CodecContext.create(ALPHA_DECODERS[context.name], "r")
    for attribute in (*COLOR_ATTRIBUTES, "chroma_sample_location"):
        setattr(decoder, attribute, getattr(context, attribute))
    for packet in container.demux(stream):
        yield from decoder.decode(packet)


def hash_properties(frame: Any) -> int:
    """Return a hash of what an encoder reads from `frame`, other than its samples and timing."""
    # `frame.side_data` would make a reference cycle, which keeps the frame's buffers allocated.
    side_data = map(bytes, SideDataContainer(frame).values())  # type: ignore[call-arg]
    names = (*COLOR_ATTRIBUTES, "chroma_location", "repeat_pict", "interlaced_frame")
    return hash((*(getattr(frame, name) for name in names), *side_data, *frame.metadata.items()))
