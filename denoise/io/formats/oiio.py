"""Radiance, SGI, DPX and Cineon, through OpenImageIO, which reads them at full bit depth."""

from threading import Lock
from typing import Any

import numpy as np
import OpenImageIO
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image, build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import exif
from denoise.io.model import ImageFile, Metadata, Source

_OPEN_LOCK = Lock()


def read_file(source: Source) -> ImageFile[None]:
    image_input = open_image(source)
    spec = image_input.spec()
    if image_input.seek_subimage(1, 0) or spec.nchannels > 4:
        raise NotImplementedError(
            f"several subimages or more than 4 channels: nchannels={spec.nchannels}"
        )

    image = build_image(image_input)
    header = {attribute.name: str(attribute.value) for attribute in spec.extra_attribs}
    orientation = spec.get_int_attribute("Orientation", 1)
    exif_data = exif.build_orientation_exif(orientation) if orientation > 1 else None
    return ImageFile(images=[image], metadata=Metadata(exif=exif_data, header=header or None))


def open_image(source: Source, *, subsampled_exr: bool = False) -> Any:
    config = OpenImageIO.ImageSpec()
    config.attribute("oiio:UnassociatedAlpha", 1)  # leaves the colours as they are stored
    with _OPEN_LOCK:
        # Only the older of two EXR readers supports subsampled chroma, but it prints its errors.
        OpenImageIO.attribute("openexr:core", int(not subsampled_exr))
        image_input = OpenImageIO.ImageInput.open(str(source.path), config)
    if image_input is None:
        raise ValueError(OpenImageIO.geterror())
    source.resources.callback(image_input.close)
    return image_input


def read_channels(image_input: Any, subimage_index: int) -> dict[str, NDArray]:
    """Read each channel of a subimage in its stored sample type, keyed by channel name."""
    image_input.seek_subimage(subimage_index, 0)
    spec = image_input.spec()
    channels: dict[str, NDArray] = {}
    type_names = [
        str(channel_format)
        for channel_format in spec.channelformats or [spec.format] * spec.nchannels
    ]
    for type_name in set(type_names):
        pixels = _read_subimage(image_input, subimage_index, type_name)
        indexed_names = enumerate(spec.channelnames)
        channels |= {
            name: pixels[..., index]
            for index, name in indexed_names
            if type_names[index] == type_name
        }
    return {name: channels[name] for name in spec.channelnames}


def _read_subimage(image_input: Any, subimage_index: int, type_name: str) -> NDArray:
    pixels = image_input.read_image(
        subimage_index, 0, 0, image_input.spec(subimage_index).nchannels, type_name
    )
    if pixels is None:
        raise ValueError(image_input.geterror())
    return pixels


def build_image(image_input: Any) -> Image:
    spec = image_input.spec()
    shape, type_name = (spec.height, spec.width, spec.nchannels), str(spec.format)
    dtype = np.dtype({"float": "float32", "uint": "uint32"}.get(type_name, type_name))
    return build_photo_image(
        shape, SampleEncoding(dtype), lambda _: _read_subimage(image_input, 0, type_name)
    )


ADAPTER = FormatAdapter[None](read_file=read_file)
