"""Read a video as images: one each for Y, Cb and Cr, or a single RGB or grey image."""

from dataclasses import replace
from functools import partial

import av
import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import TIME
from denoise.core.image import Image
from denoise.core.tiling import Window
from denoise.io.formats import exif, units
from denoise.io.formats.video import fields, planes, side_data, trimming
from denoise.io.formats.video.native import NativeVideo, is_copied, read_native_video
from denoise.io.formats.video.output_notes import describe_output_changes
from denoise.io.model import Animation, Cicp, ImageFile, Metadata, Source, make_integer_encoding

RGB_PLANE_INDICES = (2, 0, 1)  # FFmpeg stores green, blue and red
HDR_TRANSFERS, WIDE_PRIMARIES = (16, 18), (9, 12)
# EXIF orientation by the signs of the display matrix's upper left 2×2 entries.
EXIF_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def read_file(source: Source) -> ImageFile[NativeVideo]:
    return _build_file(read_native_video(source))


def _crop_file(native: NativeVideo, window: Window) -> ImageFile[NativeVideo]:
    height, width = (len(range(side)[span]) for side, span in zip(native.size, window, strict=True))
    return _build_file(replace(native, size=(height, width)))


def _build_file(native: NativeVideo) -> ImageFile[NativeVideo]:
    working_format, has_tracks = native.working_format, len(native.frames.container.streams) > 1
    is_ycbcr = len(working_format.components) > 1 and not working_format.is_rgb
    if is_ycbcr:
        images = [_build_image(native, name, index) for index, name in enumerate(("Y", "Cb", "Cr"))]
    else:
        images = [_build_image(native, "", *(RGB_PLANE_INDICES if working_format.is_rgb else [0]))]
    if native.is_interlaced:
        images = [fields.split_fields(image, native.field_order) for image in images]
    ser_header = native.frames.ser_header
    native_metadata = {
        "sound and other tracks": has_tracks,
        "the video's tags": True,
        "the field order": native.is_interlaced,
        "the HDR metadata": native.hdr_metadata,
        "the pixel aspect ratio": (native.frames.stream.sample_aspect_ratio or 1) != 1,
        "the frames' UTC times": ser_header and ser_header.frame_ticks,
    }
    dropped_names = side_data.describe_dropped_side_data(native.first_frame, native.frames.stream)
    dropped_names += ["the frames that the edit list hides"] * native.frames.has_hidden_frames
    if native.is_cropped:
        dropped_names += side_data.list_container_only_names(native.frames.stream)
    return ImageFile(
        images=images,
        layers=[_build_image(native, "alpha", 3)] if len(working_format.components) == 4 else [],
        metadata=_build_metadata(native),
        native=native,
        lossy=not native.is_lossless,
        substitute_suffix=".mkv" if _exceeds_webm(native) else None,
        prepare_conversion=partial(_prepare_conversion, native)
        if is_ycbcr or native.is_interlaced
        else None,
        crop_native=partial(_crop_file, native),
        change_notes=[f"dropped: {name}" for name in dropped_names],
        native_change_notes=_describe_dropped_tracks(native) + trimming.describe_losses(native),
        describe_output_changes=partial(describe_output_changes, native),
        native_only_metadata=[name for name, is_present in native_metadata.items() if is_present],
    )


def _build_image(native: NativeVideo, name: str, *plane_indices: int) -> Image:
    frames, working_format = native.frames, native.working_format
    encoding = make_integer_encoding(working_format.components[0].bits)
    frame_intervals = np.diff(frames.timestamps) * float(frames.time_base)
    has_constant_rate = (
        len(frame_intervals)
        and np.ptp(frame_intervals) <= max(float(frames.time_base), 1e-3) * 1.01
    )

    def read_planes(frame_index: int) -> NDArray:
        return np.stack(frames.read_planes(frame_index, plane_indices), 2, dtype=encoding.dtype)

    height, width, sample_count = read_planes(0).shape
    return Image(
        plane_shape=(height, width, sample_count),
        encoding=encoding,
        read=read_planes,
        plane_axes=((TIME, len(frames)),) if len(frames) > 1 else (),
        color_space="rgb" if plane_indices[1:] else "grey",
        mosaic=native.mosaic,
        is_chroma=name in ("Cb", "Cr"),
        subsampling=planes.get_subsampling(working_format)[::-1]
        if name in ("Cb", "Cr")
        else (1, 1),
        is_video=True,
        name=name,
        spacing=units.convert_spacing(
            {TIME: frame_intervals.mean() if has_constant_rate else None}, "second"
        ),
    )


def _prepare_conversion(native: NativeVideo, images: list[Image]) -> list[Image]:
    """Return `images` as one RGB or grey image of whole frames."""
    working_format, frame = native.working_format, native.first_frame
    if len(images) > 1:
        encoding = make_integer_encoding(working_format.components[0].bits)
        images = planes.convert_to_rgb(
            images, source_encoding=encoding, frame=frame, working_format=working_format
        )
    if native.is_interlaced:
        images = [fields.weave_fields(images[0], native.field_order, native.size[0])]
    return images


def _exceeds_webm(native: NativeVideo) -> bool:
    """Return whether the input is a WebM file that none of PyAV's WebM encoders can match."""
    pixel_formats = [
        candidate.name for candidate in av.Codec("libvpx-vp9", "w").video_formats or ()
    ]
    pixel_formats += [] if native.is_lossless else ["yuv420p10le"]  # as AV1
    is_webm = native.source.name.lower().endswith(".webm")
    return is_webm and native.working_format.name not in pixel_formats


def _describe_dropped_tracks(native: NativeVideo) -> list[str]:
    container = native.frames.container
    # The muxer builds the time code and chapter tracks again.
    return [
        f"dropped: {track.type} track {track.index}"
        for track in container.streams
        if not is_copied(track)
        and "timecode" not in track.metadata
        and not (container.chapters() and track.discard == av.stream.Discard.all)
    ]


def _build_metadata(native: NativeVideo) -> Metadata:
    first_frame, frames = native.first_frame, native.frames
    signs = np.sign(native.display_matrix or [0] * 9)[[0, 1, 3, 4]].tolist()
    orientation = EXIF_ORIENTATIONS.get(tuple(signs))
    is_hdr_or_wide_gamut = (
        first_frame.color_trc in HDR_TRANSFERS or first_frame.color_primaries in WIDE_PRIMARIES
    )
    metadata = Metadata(
        exif=exif.build_orientation_exif(orientation) if orientation else None,
        cicp=Cicp(first_frame.color_primaries, first_frame.color_trc)
        if is_hdr_or_wide_gamut
        else None,
    )
    if len(frames) == 1:
        return metadata
    durations_ms = (np.diff(frames.timestamps) * 1000 * float(frames.time_base)).tolist()
    return replace(metadata, animation=Animation((*durations_ms, durations_ms[-1]), 0))
