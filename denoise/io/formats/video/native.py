"""The properties of an input video that its output must have too."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np

from denoise.io.formats.video import fields, side_data
from denoise.io.formats.video.frames import FrameReader
from denoise.io.formats.video.lossless import is_lossless
from denoise.io.model import Source


@dataclass(frozen=True, kw_only=True)
class NativeVideo:
    """The input's state that the writer needs to encode a matching video."""

    source: Source
    frames: FrameReader
    first_frame: Any  # provides the stored frame size and the colour space
    size: tuple[int, int]  # the output's height and width, which a crop reduces
    working_format: Any  # the pixel format of the images' planes
    codec_name: str
    is_lossless: bool
    field_order: int  # see `fields.detect_field_order`
    hdr_metadata: dict[str, bytes]
    display_matrix: list[int] | None

    @property
    def is_interlaced(self) -> bool:
        return self.field_order != fields.PROGRESSIVE

    @property
    def is_cropped(self) -> bool:
        return self.size != (self.first_frame.height, self.first_frame.width)

    @property
    def can_copy_side_data(self) -> bool:
        """Whether the container's side data is true of the output; a crop changes its geometry."""
        return side_data.can_copy_side_data(self.frames.stream) and not self.is_cropped

    @property
    def mosaic(self) -> str:
        """The color filter pattern, from a pixel format's name such as "bayer_rggb8"."""
        pixel_format = self.first_frame.format
        return pixel_format.name[6:10].upper() if pixel_format.is_bayer else ""

    def iter_writable_frames(self) -> Iterator[Any]:
        """Yield the input's frames in `working_format`, each to be overwritten before the next.

        They carry what PyAV can't set: field flags, the aspect ratio, captions and time codes. One
        is decoded only if those may differ from its predecessor's.
        """
        (height, width), format_name = self.size, self.working_format.name
        for frame_index in range(len(self.frames)):
            if self.mosaic:
                frame = av.VideoFrame(width, height, format_name)
            elif self.is_interlaced or not self.frames.has_previous_properties(frame_index):
                frame = self.frames.decode_frame(frame_index).reformat(width, height, format_name)
            frame.make_writable()  # copies the buffers that a codec still holds
            yield frame


def is_copied(track: Any) -> bool:
    """Return whether the output gets `track`. PyAV can't copy a track of an unknown codec.

    Such sound counts as copied if the video has no other, so that writing fails instead.
    """
    if track.type == "audio" and track.codec_context is None:
        return not any(other.codec_context for other in track.container.streams.audio)
    return track.type == "attachment" or (track.type != "data" and track.codec_context is not None)


def read_native_video(source: Source) -> NativeVideo:
    frames = FrameReader(source)
    first_frame, stream = frames.first_frame, frames.stream
    if stream.codec_context.name == "vp8":  # its decoder overrides the container's matrix
        first_frame.colorspace = stream.codec_context.colorspace
    matrix_data = first_frame.side_data.get("DISPLAYMATRIX")
    matrix_data = matrix_data or stream.codec_context.coded_side_data.get("display_matrix")
    interlaced_index = frames.first_interlaced_index
    reference_frame = frames.decode_frame(interlaced_index) if interlaced_index else first_frame
    return NativeVideo(
        source=source,
        frames=frames,
        first_frame=first_frame,
        size=(first_frame.height, first_frame.width),
        working_format=frames.working_format,
        codec_name=stream.codec_context.codec.canonical_name,
        is_lossless=is_lossless(source),
        field_order=fields.detect_field_order(reference_frame, stream),
        hdr_metadata=side_data.get_hdr_metadata(first_frame, stream),
        display_matrix=np.frombuffer(matrix_data, np.int32).tolist() if matrix_data else None,
    )
