"""Write a video: the input's frames with their samples replaced, encoded like the input."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from denoise.core.errors import DenoiseError
from denoise.io.formats.video import fields, planes
from denoise.io.formats.video.muxing import write_container
from denoise.io.formats.video.native import NativeVideo
from denoise.io.formats.video.reader import RGB_PLANE_INDICES
from denoise.io.formats.video.remuxing import try_remux
from denoise.io.formats.video.selection import select_encoder
from denoise.io.formats.video.size_limit import limit_size
from denoise.io.model import ImageFile, WriteOptions


def write_file(file: BinaryIO, contents: ImageFile[NativeVideo], options: WriteOptions) -> None:
    native = contents.require_native()
    can_remux = options.is_unchanged and options.quality is None and not native.is_lossless
    if can_remux and try_remux(file, native, options):
        return
    settings = select_encoder(native, options)
    try:
        write_container(file, _build_frames(native, contents), native, settings, options)
        if options.quality is None:
            limit_size(file, native, settings, options)
    except av.FFmpegError as error:
        raise DenoiseError(
            f"can't write this video as {options.suffix}: {error.strerror}; try .mkv"
        ) from error


def _build_frames(native: NativeVideo, contents: ImageFile) -> Iterator[Any]:
    images = contents.images
    if native.is_interlaced:
        images = [
            fields.weave_fields(
                image, native.field_order, -(-native.size[0] * 2 // image.subsampling[0])
            )
            for image in images
        ]
    input_frames = native.iter_writable_frames()
    for frame_index in range(len(native.frames)):
        # Read first, so that damage is reported as the input's.
        image_planes = [image.read(frame_index) for image in (*images, *contents.layers)]
        frame = next(input_frames)
        _overwrite_planes(frame, native.working_format, image_planes)
        yield frame


def _overwrite_planes(frame: Any, working_format: Any, image_planes: list[NDArray]) -> None:
    """Copy the channels of `image_planes` to `frame`, leaving no view that pins its buffers."""
    views = planes.get_plane_views(frame, working_format)
    plane_order = [*RGB_PLANE_INDICES, 3] if working_format.is_rgb else range(4)
    channels = (channel for plane in image_planes for channel in np.moveaxis(plane, 2, 0))
    for plane_index, channel in zip(plane_order, channels, strict=False):
        views[plane_index][...] = channel
