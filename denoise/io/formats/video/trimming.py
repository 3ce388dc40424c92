"""The other tracks, chapters and tags of a video of which only a range of frames is written."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from fractions import Fraction
from typing import Any

import av

from denoise.io.formats.video.native import NativeVideo, is_copied

type TimeSpan = tuple[Fraction, Fraction]  # start and end, in seconds
MAX_INTERLEAVING_SECONDS = 60  # how far a track's packets may lag behind those of another


def is_kept(track: Any, native: NativeVideo) -> bool:
    """Return whether the output gets `track`. Another video can't be cut between keyframes."""
    is_cover = track.disposition & av.stream.Disposition.attached_pic
    is_cut_video = native.frames.time_span and track.type == "video" and not is_cover
    return is_copied(track) and not is_cut_video


def describe_losses(native: NativeVideo) -> list[str]:
    """Return notes on what the frame range drops."""
    frames = native.frames
    notes = [
        f"dropped: video track {track.index}"
        for track in frames.container.streams
        if track is not frames.stream and is_copied(track) and not is_kept(track, native)
    ]
    owners = (frames.container, *frames.container.streams)
    has_timecode = any(key.lower() == "timecode" for owner in owners for key in owner.metadata)
    if has_timecode and frames.time_span and frames.time_span[0]:
        notes.append("dropped: the time code")
    return notes


def trim_tags(tags: Mapping[str, str], span: TimeSpan | None) -> dict[str, str]:
    """Return `tags` with the creation time of `span`, and without a time code or duration."""
    if span is None:
        return dict(tags)
    stale_prefixes = ("duration", "number_of", "bps", *["timecode"] * bool(span[0]))
    tags = {key: value for key, value in tags.items() if not key.lower().startswith(stale_prefixes)}
    with suppress(KeyError, ValueError):
        time = datetime.fromisoformat(tags["creation_time"])
        if time.year > 1970:  # the epoch marks an unset time
            tags["creation_time"] = (time + timedelta(seconds=float(span[0]))).isoformat()
    return tags


def trim_chapters(chapters: list[Any], span: TimeSpan | None) -> list[Any]:
    """Return the parts of `chapters` in `span`, timed from its start."""
    if span is None:
        return chapters
    trimmed_chapters = []
    for chapter in chapters:
        origin, limit = (round(time / chapter["time_base"]) for time in span)
        start, end = max(chapter["start"], origin), min(chapter["end"], limit)
        if start < end:
            trimmed_chapters.append(chapter | {"start": start - origin, "end": end - origin})
    return trimmed_chapters


def trim_packets(packets: Iterable[Any], span: TimeSpan | None) -> Iterator[Any]:
    """Yield the `packets` that start in `span`, timed from its start. PCM is cut to the sample."""
    for packet in packets:
        is_cover = packet.stream.disposition & av.stream.Disposition.attached_pic
        if span is None or is_cover:
            yield packet
        elif packet.size and packet.pts is not None:
            if packet.pts * packet.time_base > span[1] + MAX_INTERLEAVING_SECONDS:
                return
            origin, limit = (round(time / packet.time_base) for time in span)
            context = packet.stream.codec_context
            if context and context.name.startswith("pcm_") and packet.duration:
                packet = _cut_samples(packet, origin, limit)
            if packet and origin <= packet.pts < limit:
                packet.pts -= origin
                packet.dts = packet.pts
                yield packet


def _cut_samples(packet: Any, origin: int, limit: int) -> Any:
    """Return the part of a PCM `packet` between two timestamps, or None if there is none."""
    start, end = max(packet.pts, origin), min(packet.pts + packet.duration, limit)
    if start >= end:
        return None
    context = packet.stream.codec_context
    sample_bytes = context.channels * int("".join(filter(str.isdigit, context.name)) or 8) // 8
    first, last = (
        round((time - packet.pts) * packet.time_base * context.sample_rate) * sample_bytes
        for time in (start, end)
    )
    is_whole_end = end == packet.pts + packet.duration  # Matroska rounds a duration to 1 ms
    part = av.Packet(bytes(packet)[first : None if is_whole_end else last])
    part.stream, part.time_base = packet.stream, packet.time_base
    part.pts, part.duration, part.is_keyframe = start, end - start, True
    return part if part.size else None
