"""Nikon ND2, through the nd2 library. Each stage position is an image."""

from functools import lru_cache

import nd2
import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.image import build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import microscopy, units
from denoise.io.model import ImageFile, Metadata, Source


def read_file(source: Source) -> ImageFile[None]:
    file = source.resources.enter_context(nd2.ND2File(source.open()))
    sizes = dict(file.sizes)
    shape = (sizes.pop("Y", 1), sizes.pop("X", 1), sizes.pop("S", 1))
    loop_dimensions = [name for name in sizes if name != "C"]

    @lru_cache(1)
    def read_frame(frame_index: int) -> NDArray:
        """Read all channels of a frame, as a copy, since the library memory-maps the file."""
        frame = np.array(file.read_frame(frame_index)).reshape(-1, *shape)
        return frame[..., ::-1]  # colour is stored in BGR order

    def read_plane(position: microscopy.Position) -> NDArray:
        frame_index = 0
        for name in loop_dimensions:
            frame_index = frame_index * sizes[name] + position[name]
        return read_frame(frame_index)[position.get("C", 0)]

    channels = (file.metadata.channels or []) if not file.is_legacy else []
    calibrated = channels[0].volume.axesCalibrated if channels else (True, True, False)
    steps = zip("XYZ", file.voxel_size(), calibrated, strict=True)
    period_ms = next(
        (
            getattr(loop.parameters, "periodMs", 0)
            for loop in file.experiment
            if loop.type == "TimeLoop"
        ),
        0,
    )
    template = build_photo_image(
        shape,
        SampleEncoding(file.dtype),
        np.empty,
        spacing=units.convert_spacing(
            {axis: step for axis, step, is_calibrated in steps if is_calibrated}, "micrometer"
        )
        + units.convert_spacing({"T": period_ms}, "millisecond"),
        channel_names=tuple(channel.channel.name for channel in channels),
    )
    header = {key: str(value) for key, value in file.text_info.items()}
    header |= {"experiment": str(file.experiment), "channels": str(channels)}
    return ImageFile(
        images=microscopy.build_images(template, sizes, read_plane),
        metadata=Metadata(header=header),
        change_notes=["dropped: regions of interest, masks and the records of single frames"],
    )


ADAPTER = FormatAdapter[None](read_file=read_file)
