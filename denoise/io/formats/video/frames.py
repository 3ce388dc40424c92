"""Random access to video frames, with linear total cost for a sequential pass."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain, islice, pairwise
from math import inf
from threading import Lock
from typing import Any

from numpy.typing import NDArray

from denoise.core.frame_range import resolve_frame_range
from denoise.io.formats.video import ffv1, planes, ser
from denoise.io.formats.video.decoding import decode_frames, hash_properties, open_container
from denoise.io.formats.video.integrity import check_container
from denoise.io.formats.video.plane_cache import PlaneCache
from denoise.io.limits import check_plane_size
from denoise.io.model import Source

MAX_CURSOR_COUNT = 4  # one per plane, so that the planes can be read at different positions
MAX_FFV1_GOP_LENGTH = 300  # FFmpeg writes 12 by default, and archives 1
DEFAULT_FRAME_RATE = Fraction(25)
type _IndexEntry = tuple[Any, int, bool]  # the timestamp may be None


@dataclass
class _Cursor:
    """An independent decoder. `position` is the index of the next frame that it yields."""

    container: Any
    stream: Any
    frames: Iterator[Any]
    position: int = 0


class FrameReader:
    """The frames of a video, indexed in presentation order."""

    def __init__(self, source: Source) -> None:
        self._source, self._lock = source, Lock()
        self._thread_count = source.thread_count or 1
        self._cursors: list[_Cursor] = []
        self._property_hashes: dict[int, int] = {}  # of the frames that were read, by file index
        self.first_frame: Any = None  # of the frames that `source.frame_range` selects
        check_container(source)
        self.container, self.stream = open_container(source)
        self.time_base = Fraction(self.stream.time_base)
        self.frame_rate = Fraction(self.stream.guessed_rate or DEFAULT_FRAME_RATE)
        self.first_interlaced_index = 0  # or 0 if no frame is interlaced
        # The start and end in seconds of the frames that `source.frame_range` selects, if any.
        self.time_span: tuple[Fraction, Fraction] | None
        self.has_hidden_frames = False  # by an edit list
        width, height = self.stream.codec_context.width, self.stream.codec_context.height
        check_plane_size(height, width, 3 * height * width)
        timestamps, self.durations, keyframe_flags = zip(*self._build_index(), strict=True)
        is_ordered = None not in timestamps and all(
            earlier < later for earlier, later in pairwise(timestamps)
        )
        self.timestamps = timestamps if is_ordered else self._repair_timestamps(timestamps)
        self._seek_timestamps = self.timestamps
        self.ser_header = ser.read_header(source) if self.container.format.name == "ser" else None
        if self.ser_header and (timestamps_ms := self.ser_header.compute_timestamps_ms()):
            self._set_timestamps_ms(timestamps_ms)
        # A palette comes with the first frame, or changes at any, so a seek would lose it.
        pixel_format = self.stream.codec_context.format
        is_seekable = is_ordered and not (pixel_format and pixel_format.has_palette)
        self._keyframe_indices = [
            frame_index
            for frame_index, is_keyframe in enumerate(keyframe_flags)
            if is_keyframe and is_seekable
        ]
        self._first_index, self.time_span = 0, None
        if source.frame_range:
            self._select_frames(resolve_frame_range(source.frame_range, len(self.timestamps)))
        if self.first_frame is None:
            self._set_first_frame(self.decode_frame(0))

    def __len__(self) -> int:
        return len(self.timestamps)

    def read_planes(self, frame_index: int, plane_indices: Sequence[int]) -> list[NDArray]:
        """Return planes of a frame in `working_format`, which are indexed in FFmpeg's order."""
        file_index = frame_index + self._first_index
        with self._lock:
            if file_index in self._cache:
                return [self._cache.read_plane(file_index, index) for index in plane_indices]
            for position, frame in self._decode_through(file_index):
                if position >= max(self._first_index, file_index - self._cache.capacity):
                    self._cache_frame(position, frame)
        if (frame.width, frame.height) != (self.first_frame.width, self.first_frame.height):
            raise NotImplementedError(f"the frame size changes at frame {frame_index}")
        views = planes.get_plane_views(frame, self.working_format)
        return [views[index] for index in plane_indices]

    def decode_frame(self, frame_index: int) -> Any:
        """Decode a frame again, so that the caller may change it."""
        with self._lock:
            return deque(self._decode_through(frame_index + self._first_index), maxlen=1)[0][1]

    def has_previous_properties(self, frame_index: int) -> bool:
        """Return whether a frame and its predecessor were read, and differ only in samples."""
        file_index = frame_index + self._first_index
        previous, current = map(self._property_hashes.get, (file_index - 1, file_index))
        return current is not None and current == previous

    def _decode_through(self, file_index: int) -> Iterator[tuple[int, Any]]:
        """Yield the frames and their indices from the nearest cursor up to `file_index`."""
        cursor = self._get_cursor(file_index)
        while cursor.position <= file_index:
            frame = _validate_frame(next(cursor.frames))
            cursor.position += 1
            yield cursor.position - 1, frame

    def _set_first_frame(self, frame: Any) -> None:
        self.first_frame = frame
        self.working_format = planes.select_working_format(
            frame.format, has_transparent_palette=planes.has_transparent_palette(frame)
        )
        views = planes.get_plane_views(frame, self.working_format)
        self._cache = PlaneCache(views, self._source.resources)

    def _cache_frame(self, file_index: int, frame: Any) -> None:
        self._property_hashes[file_index] = hash_properties(frame)
        self._cache.store_frame(file_index, planes.get_plane_views(frame, self.working_format))

    def _select_frames(self, indices: range) -> None:
        """Expose only the frames `indices`, with timestamps that start at 0."""
        window, origin = slice(indices.start, indices.stop), self.timestamps[indices.start]
        end = self.timestamps[indices[-1]] * self.time_base + (
            self.durations[indices[-1]] * self.time_base or 1 / self.frame_rate
        )
        if indices.stop < len(self.timestamps):
            end = self.timestamps[indices.stop] * self.time_base
        self._first_index, self.time_span = indices.start, (origin * self.time_base, end)
        self.timestamps = tuple(timestamp - origin for timestamp in self.timestamps[window])
        self.durations = self.durations[window]
        if header := self.ser_header:
            self.ser_header = replace(header, frame_ticks=header.frame_ticks[window])

    def _build_index(self) -> list[_IndexEntry]:
        """Return (timestamp, duration, is_keyframe) for each frame, in the stream's time base.

        Packets provide these if each is one visible frame. Otherwise frames may be reordered,
        repeated or hidden by an edit list, so the video is decoded once. For a frame range, the
        index may end after it.
        """
        entries, last_byte = [], 0
        codec, checksum_results = self.stream.codec_context.codec, set()
        for packet in self.container.demux():
            if packet.is_corrupt:
                raise EOFError("a packet is incomplete")
            if packet.size and packet.stream is self.stream:
                if packet.has_sidedata("encryption_info") or "enc_key_id" in self.stream.metadata:
                    raise NotImplementedError("the video is encrypted")
                last_byte = (packet.pos or 0) + packet.size
                self.has_hidden_frames |= packet.is_discard
                if not packet.is_discard:
                    entries.append((packet.pts, packet.duration, packet.is_keyframe))
                if codec.name == "ffv1" and _may_be_read(
                    len(entries) - 1, self._source.frame_range
                ):
                    checksum_results.add(ffv1.has_valid_checksums(bytes(packet)))
                    if len(entries) == 1 and packet.is_keyframe:
                        ffv1.check_frame_size(bytes(packet), self.stream)
        self._check_truncation(last_byte)
        if len(checksum_results) > 1:  # all are False if the video has no checksums
            raise ValueError("a frame's checksum fails")
        has_frame_per_packet = codec.intra_only or codec.name == "ffv1"
        if self.has_hidden_frames or not has_frame_per_packet:
            entries = self._sort_packets(entries) or self._decode_index(len(entries))
        if not entries:
            raise EOFError("the video stream has no frames")
        return entries

    def _decode_index(self, packet_count: int) -> list[_IndexEntry]:
        frame_range = self._source.frame_range or slice(0, None)
        stop = frame_range.stop and frame_range.stop + 1
        for thread_count in dict.fromkeys((self._thread_count, 1)):
            container, stream = open_container(self._source, thread_count)
            with container:
                frames = islice(decode_frames(container, stream), stop)
                entries = self._index_frames(frames, 0, frame_range)
            if len(entries) == (stop or packet_count):
                break  # otherwise one thread tells damage from packets that have no frame
        return entries

    def _index_frames(
        self, frames: Iterable[Any], start_index: int, selection: slice
    ) -> list[_IndexEntry]:
        """Return the entries of `frames`, which begin at `start_index` in the file.

        The first frames of `selection` are cached, and the first interlaced one is found.
        """
        entries, interlacing_flags = [], []
        for file_index, frame in enumerate(map(_validate_frame, frames), start_index):
            entries.append((frame.pts, frame.duration, frame.key_frame))
            if not selection.start <= file_index < (selection.stop or inf):
                continue
            interlacing_flags.append(frame.interlaced_frame)
            if file_index == selection.start:
                self._set_first_frame(frame)
            if file_index - selection.start < self._cache.capacity:
                self._cache_frame(file_index, frame)
        self.first_interlaced_index = interlacing_flags.index(True) if any(interlacing_flags) else 0
        return entries

    def _sort_packets(self, packets: list[_IndexEntry]) -> list[_IndexEntry] | None:
        """Return `packets` in presentation order, if they index the frames of a frame range.

        Only the range is decoded to confirm that, with the first frame, which an open GOP lacks.
        """
        frame_range, timestamps = self._source.frame_range, {packet[0] for packet in packets}
        has_hidden_packets = self.stream.codec_context.name == "vp8"  # its alternate references
        if not frame_range or has_hidden_packets or len(timestamps - {None}) < max(len(packets), 1):
            return None
        packets = sorted(packets)
        indices = resolve_frame_range(frame_range, len(packets))
        first_frame = next(decode_frames(*open_container(self._source)), None)
        start = next((index for index in range(indices.start, 0, -1) if packets[index][2]), 0)
        cursor = self._seek(start, packets[start][0])
        if cursor is None or first_frame is None or first_frame.pts != packets[0][0]:
            return None
        with cursor.container:
            frames = islice(cursor.frames, indices.stop - start)
            entries = self._index_frames(frames, start, slice(indices.start, None))
        expected = [packet[0] for packet in packets[start : indices.stop]]
        return packets if [entry[0] for entry in entries] == expected else None

    def _check_truncation(self, last_byte: int) -> None:
        """Raise EOFError for what `check_container` can't see. `last_byte` ends the last packet."""
        format_name = self.container.format.name
        if format_name == "yuv4mpegpipe" and last_byte < self._source.path.stat().st_size:
            raise EOFError("the last frame is incomplete")
        if format_name.startswith("mov"):  # the media data box may declare no size
            entries = (entry for track in self.container.streams for entry in track.index_entries)
            self._source.require_size(max((entry.pos + entry.size for entry in entries), default=0))

    def _set_timestamps_ms(self, timestamps_ms: list[int]) -> None:
        self.time_base, self.timestamps = Fraction(1, 1000), tuple(timestamps_ms)
        intervals_ms = [later - earlier for earlier, later in pairwise(timestamps_ms)]
        self.durations = (*intervals_ms, intervals_ms[-1])
        self.frame_rate = Fraction(1000 * len(intervals_ms), timestamps_ms[-1]).limit_denominator(
            1001
        )

    def _repair_timestamps(self, timestamps: tuple[int | None, ...]) -> tuple[int, ...]:
        """Return increasing timestamps: AVI's are in decode order; damaged files lack some."""
        unique_timestamps = sorted({timestamp for timestamp in timestamps if timestamp is not None})
        if len(unique_timestamps) == len(timestamps):
            return tuple(timestamp - unique_timestamps[0] for timestamp in unique_timestamps)
        frame_duration = 1 / (self.frame_rate * self.time_base)
        return tuple(round(frame_index * frame_duration) for frame_index in range(len(timestamps)))

    def _get_cursor(self, frame_index: int) -> _Cursor:
        """Return a cursor between `frame_index` and its keyframe, opening one if necessary."""
        keyframe_index = self._find_keyframe(frame_index)
        candidates = [
            candidate
            for candidate in self._cursors
            if min(keyframe_index, frame_index - 1) <= candidate.position <= frame_index
        ]
        cursor = (
            max(candidates, key=lambda candidate: candidate.position)
            if candidates
            else self._open_cursor(keyframe_index)
        )
        self._cursors = [
            *(candidate for candidate in self._cursors if candidate is not cursor),
            cursor,
        ]
        return cursor

    def _find_keyframe(self, frame_index: int) -> int:
        keyframe_count = bisect_right(self._keyframe_indices, frame_index)
        return self._keyframe_indices[keyframe_count - 1] if keyframe_count else 0

    def _open_cursor(self, keyframe_index: int) -> _Cursor:
        if len(self._cursors) >= MAX_CURSOR_COUNT:
            self._cursors.pop(0).container.close()
        return self._open_decoder(keyframe_index)

    def _open_decoder(self, keyframe_index: int) -> _Cursor:
        """Return a cursor at `keyframe_index`, or at the first frame if seeking is not exact."""
        if cursor := self._seek(keyframe_index, self._seek_timestamps[keyframe_index]):
            return cursor
        self._keyframe_indices = []
        return self._open_decoder(0)

    def _seek(self, keyframe_index: int, timestamp: int) -> _Cursor | None:
        """Return a cursor at the keyframe that has `timestamp`, or None if the seek misses it."""
        container, stream = open_container(self._source, self._thread_count)
        if not keyframe_index:
            return _Cursor(container, stream, decode_frames(container, stream))
        container.seek(timestamp, stream=stream)
        stream.codec_context.options = {}  # the leading frames of an open GOP lack references
        frames = decode_frames(container, stream)
        frame = next((item for item in frames if item.pts is None or item.pts >= timestamp), None)
        if frame is not None and frame.pts == timestamp:
            return _Cursor(container, stream, chain([frame], frames), keyframe_index)
        container.close()
        return None


def _may_be_read(frame_index: int, frame_range: slice | None) -> bool:
    """Return whether FFV1's frame `frame_index` is the first, or is in or near `frame_range`."""
    if frame_range is None or not frame_index:
        return True
    return frame_range.start - MAX_FFV1_GOP_LENGTH <= frame_index < (frame_range.stop or inf)


def _validate_frame(frame: Any) -> Any:
    if frame.is_corrupt:
        raise ValueError("a frame is damaged")
    return frame
