"""Write a container: encoded frames at the input's timestamps, and the other tracks' packets."""

import heapq
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, BinaryIO

import av

from denoise.core.errors import DenoiseError
from denoise.io.formats.video import encoders, trimming
from denoise.io.formats.video.decoding import open_container
from denoise.io.formats.video.native import NativeVideo, is_copied
from denoise.io.model import Source, WriteOptions

MUXERS = {".mkv": "matroska", ".m4v": "mp4", ".y4m": "yuv4mpegpipe"}  # default: the suffix
STALE_TAG_PATTERN = re.compile("(?i)encoder|duration|bps|number_of|_statistics|alpha_mode")
FRAMED_AUDIO_CODECS = ("mp3", "ac3")  # their frames vary in size, or exceed the block alignment
FRAME_TIMES_NAME = "frame_times.txt"


def get_muxer(suffix: str) -> str:
    return MUXERS.get(suffix, suffix[1:])


def open_output(file: BinaryIO, suffix: str, *, has_metadata_keys: bool = False) -> Any:
    """Open an output container. MP4 needs `has_metadata_keys` for tags that it has no box for."""
    muxer, options = get_muxer(suffix), {}
    if muxer in ("mp4", "mov") and has_metadata_keys:
        options["movflags"] = "use_metadata_tags"
    if muxer in ("yuv4mpegpipe", "mp4"):  # for over 8 bits, and for projection and stereo boxes
        options["strict"] = "unofficial"
    return av.open(file, "w", format=muxer, container_options=options)


def open_tagged_output(file: BinaryIO, native: NativeVideo, options: WriteOptions) -> Any:
    """Open an output container with the input's tags and chapters."""
    input_container = native.frames.container
    has_metadata_keys = any("." in key for key in input_container.metadata)
    output = open_output(file, options.suffix, has_metadata_keys=has_metadata_keys)
    tags = trimming.trim_tags(input_container.metadata, native.frames.time_span)
    output.metadata.update(tags | {"encoded_by": options.history})
    creation_time = tags.get("creation_time")
    if creation_time and output.format.name == "avi":  # FFmpeg reads IDIT, but writes only ICRD
        output.metadata.setdefault("date", creation_time)
    output.set_chapters(trimming.trim_chapters(input_container.chapters(), native.frames.time_span))
    return output


def write_container(
    file: BinaryIO,
    frames: Iterable[Any],
    native: NativeVideo,
    settings: encoders.EncoderSettings,
    options: WriteOptions,
) -> None:
    """Write `frames` to `file`, with everything else that the input's container holds."""
    input_container, input_stream = open_container(native.source)
    with input_container, open_tagged_output(file, native, options) as output:
        copied_streams = {}
        for stream in input_container.streams:
            if stream is input_stream:
                video_stream, encoder = encoders.add_video_stream(output, native, settings)
                video_stream.metadata.update(get_video_tags(native))
            elif trimming.is_kept(stream, native):
                copied_streams[stream.index] = _add_copied_stream(output, stream, native)
        _add_ser_metadata(output, native)
        # Interleave by time, to bound the muxer's buffering.
        for packet in heapq.merge(
            encode_frames(frames, native, video_stream, encoder),
            _copy_packets(input_container, copied_streams, native.frames.time_span),
            key=lambda packet: (packet.dts or packet.pts or 0) * packet.time_base,
        ):
            output.mux(packet)
    file.flush()


def remux_container(file: BinaryIO, native: NativeVideo, options: WriteOptions) -> None:
    """Write the input's packets to `file`, including the video's, without encoding them."""
    input_container, input_stream = open_container(native.source)
    with input_container, open_tagged_output(file, native, options) as output:
        copied_streams = {
            stream.index: _add_copied_stream(output, stream, native)
            for stream in filter(is_copied, input_container.streams)
        }
        video_stream, muxer = copied_streams[input_stream.index], output.format.name
        video_stream.metadata.update(get_video_tags(native))
        if muxer in encoders.CONSTANT_RATE_MUXERS:
            video_stream.time_base = 1 / native.frames.frame_rate
        encoders.set_codec_tag(video_stream.codec_context, muxer)
        if native.codec_name == "prores":  # the tag determines the decoder's bit depth
            video_stream.codec_context.codec_tag = input_stream.codec_context.codec_tag
        for packet in _copy_packets(input_container, copied_streams):
            output.mux(packet)
    file.flush()


def encode_frames(
    frames: Iterable[Any], native: NativeVideo, stream: Any, encoder: Any
) -> Iterator[Any]:
    """Yield the packets for `stream`, after giving `frames` the input's timestamps."""
    timestamps, durations = _compute_timing(native, stream.container.format.name)
    time_base, pending_durations = encoder.time_base, {}
    for frame_index, frame in enumerate(chain(frames, [None])):
        if frame is not None:
            frame.pts, frame.time_base = timestamps[frame_index], time_base
            pending_durations[frame.pts] = frame.duration = durations[frame_index]
            frame.pict_type = av.video.frame.PictureType.NONE  # let the encoder decide
        for packet in encoder.encode(frame):
            if encoder.name.startswith("libx264") and packet.pts == timestamps[0]:
                packet = encoders.remove_x264_options(packet)
            packet.duration = pending_durations.pop(packet.pts, packet.duration)
            packet.stream = stream
            yield packet


def _compute_timing(native: NativeVideo, muxer: str) -> tuple[list[int], list[int]]:
    """Return the frames' timestamps and durations, in the encoder's time base."""
    frames = native.frames
    if muxer not in encoders.CONSTANT_RATE_MUXERS:
        return list(frames.timestamps), [duration or 0 for duration in frames.durations]
    indices = list(range(len(frames)))
    if not frames.ser_header:
        scale = frames.time_base * frames.frame_rate
        indices = [round((time - frames.timestamps[0]) * scale) for time in frames.timestamps]
    steps = {later - earlier for earlier, later in pairwise(indices)}
    if 0 in steps or (muxer == "yuv4mpegpipe" and steps - {1}):  # AVI can skip frames
        raise DenoiseError("the output format can't hold this variable frame rate; write .mkv")
    return indices, [1] * len(frames)


def _copy_packets(
    input_container: Any, output_streams: dict[int, Any], time_span: trimming.TimeSpan | None = None
) -> Iterator[Any]:
    """Yield the packets of the streams whose indices are the keys of `output_streams`.

    Packets that an edit list hides are omitted, except before time 0, where they prime the decoder
    and the muxer hides them again.
    """
    if not output_streams:
        return
    last_timestamps: dict[int, int] = {}
    for packet in trimming.trim_packets(input_container.demux(), time_span):
        stream_index = packet.stream.index
        if not packet.size or stream_index not in output_streams:
            continue
        if packet.dts is not None:
            last_timestamp = last_timestamps.get(stream_index, packet.dts - 1)
            if packet.is_discard and (packet.dts >= 0 or packet.dts <= last_timestamp):
                continue
            last_timestamps[stream_index] = packet.dts
        packet.stream = output_streams[stream_index]
        yield packet


def _add_copied_stream(output: Any, stream: Any, native: NativeVideo) -> Any:
    source = native.source
    if stream.type == "audio" and stream.codec_context is None:
        raise DenoiseError("can't copy the sound, since FFmpeg doesn't support its codec")
    is_framed_avi_audio = (
        output.format.name == "avi"
        and stream.type == "audio"
        and stream.codec_context.codec.canonical_name in FRAMED_AUDIO_CODECS
    )
    template = _clear_block_alignment(stream.index, source) if is_framed_avi_audio else stream
    try:
        output_stream = output.add_stream_from_template(template, opaque=True)
    except ValueError as error:
        raise DenoiseError(
            f"the output format doesn't support this {stream.type} track; write .mkv"
        ) from error
    output_stream.metadata.update(trimming.trim_tags(stream.metadata, native.frames.time_span))
    output_stream.disposition = stream.disposition.value
    return output_stream


def _clear_block_alignment(stream_index: int, source: Source) -> Any:
    """Return a template of an audio stream, with no block alignment.

    The AVI muxer would declare the alignment as the size of each frame, which gives the sound a
    wrong duration. PyAV can't set it, but Matroska doesn't store it.
    """
    container, buffer = open_container(source)[0], io.BytesIO()
    stream = container.streams[stream_index]
    with open_output(buffer, ".mkv") as output:
        packet = next(container.demux(stream))
        packet.stream = output.add_stream_from_template(stream, opaque=True)
        output.mux(packet)
    buffer.seek(0)
    return source.resources.enter_context(av.open(buffer, "r")).streams[0]


def get_video_tags(native: NativeVideo) -> dict[str, str]:
    """Return the video stream's tags. From `timecode`, the MOV muxer builds a time code track."""
    tags = {
        key: value
        for key, value in native.frames.stream.metadata.items()
        if not STALE_TAG_PATTERN.match(key)
    }
    for track in native.frames.container.streams.data:
        if "timecode" in track.metadata:
            names = track.metadata.keys() & {"timecode", "reel_name"}
            tags = {name: track.metadata[name] for name in names} | tags
    tags = trimming.trim_tags(tags, native.frames.time_span)
    frame_timecode = native.first_frame.metadata.get("timecode", "")  # in the bitstream
    if frame_timecode.strip("0:;"):  # MPEG-2 always has one, which is 0 by default
        tags.setdefault("timecode", frame_timecode)
    return tags | ({"BAYERPAT": native.mosaic} if native.mosaic else {})


def _add_ser_metadata(output: Any, native: NativeVideo) -> None:
    if header := native.frames.ser_header:
        output.metadata.update(header.tags)
        if frame_times := header.format_frame_times():
            output.metadata["creation_time"] = frame_times[0]
            if output.format.name == "matroska":
                text = "".join(f"{time}\n" for time in frame_times)
                output.add_attachment(FRAME_TIMES_NAME, "text/plain", text.encode())
