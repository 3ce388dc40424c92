"""Present the fields of an interlaced video as frames, since each has its own exposure time."""

from dataclasses import replace
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import TIME
from denoise.core.image import Image, Spacing

# FFmpeg's AVFieldOrder. Its muxers and decoders treat TOP_CODED_FIRST as top field first.
UNKNOWN_ORDER, PROGRESSIVE, TOP_FIRST, BOTTOM_FIRST, TOP_CODED_FIRST, BOTTOM_CODED_FIRST = range(6)


def detect_field_order(frame: Any, stream: Any) -> int:
    """Return PROGRESSIVE, TOP_FIRST or BOTTOM_FIRST, from `frame` or else from the container."""
    if frame.interlaced_frame:
        return TOP_FIRST if _is_top_field_first(frame) else BOTTOM_FIRST
    if stream.codec_context.field_order in (TOP_FIRST, TOP_CODED_FIRST):
        return TOP_FIRST
    return BOTTOM_FIRST if stream.codec_context.field_order > PROGRESSIVE else PROGRESSIVE


def _is_top_field_first(frame: Any) -> bool:
    """Return the frame's flag, which PyAV exposes only through the effect on a filter."""
    probe = frame.reformat(width=2, height=2, format="gray")
    probe.make_writable()
    np.frombuffer(probe.planes[0], np.uint8).reshape(2, -1)[:] = [[1], [0]]
    probe.pts, graph = 0, av.filter.Graph()
    source = graph.add_buffer(probe, time_base=1)
    graph.link_nodes(source, graph.add("separatefields"), graph.add("buffersink")).configure()
    graph.push(probe)
    return bool(graph.vpull().to_ndarray()[0, 0])


def split_fields(image: Image, field_order: int) -> Image:
    """Return the fields of `image` in temporal order. A shorter bottom field repeats a row."""
    height = image.plane_shape[0]

    def read_field(field_index: int) -> NDArray:
        rows = image.read(field_index // 2)[_get_first_row(field_index, field_order) :: 2]
        return np.pad(rows, ((0, (height + 1) // 2 - len(rows)), (0, 0), (0, 0)), mode="edge")

    return _resample_time(image, 2, (height + 1) // 2, read=read_field)


def weave_fields(image: Image, field_order: int, height: int) -> Image:
    """Invert `split_fields`, for frames of `height` rows."""

    def read_frame(frame_index: int) -> NDArray:
        plane = np.empty((height, *image.plane_shape[1:]), image.encoding.dtype)
        for field_index in (2 * frame_index, 2 * frame_index + 1):
            rows = plane[_get_first_row(field_index, field_order) :: 2]
            rows[...] = image.read(field_index)[: len(rows)]
        return plane

    return _resample_time(image, 0.5, height, read=read_frame)


def _get_first_row(field_index: int, field_order: int) -> int:
    return (field_index + (field_order == BOTTOM_FIRST)) % 2


def _resample_time(image: Image, rate_factor: float, height: int, *, read: Any) -> Image:
    plane_count = round(image.plane_count * rate_factor)
    return replace(
        image,
        plane_shape=(height, *image.plane_shape[1:]),
        read=read,
        plane_axes=((TIME, plane_count),) if plane_count > 1 else (),
        stated_axes=None,
        subsampling=(round(image.subsampling[0] * rate_factor), image.subsampling[1]),
        field_count=round(image.field_count * rate_factor),
        spacing=tuple(Spacing(axis, size / rate_factor) for axis, size in image.spacing),
    )
