"""Zeiss CZI, through czifile. Each scene is an image, with its tiles stitched."""

from functools import partial
from typing import Any
from xml.etree import ElementTree

import czifile
import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.image import build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import microscopy, units
from denoise.io.model import ImageFile, Metadata, Source

PLANE_DIMENSIONS = ("Y", "X", "S")  # czifile's S is the colour samples, in RGB order
DIMENSIONS_PATH = "Metadata/Information/Image/Dimensions"


def read_file(source: Source) -> ImageFile[None]:
    document = source.resources.enter_context(czifile.CziFile(source.open(), squeeze=False))
    _check_segments(document, source)
    pixel_types = {entry.pixel_type.name for entry in document.filtered_subblock_directory}
    if len(pixel_types) != 1 or "COMPLEX" in next(iter(pixel_types)):
        raise NotImplementedError(f"its pixel types are {', '.join(sorted(pixel_types))}")
    xml_text = document.metadata()
    xml = ElementTree.fromstring(xml_text)
    distances = xml.iterfind("Metadata/Scaling/Items/Distance")
    steps = {item.get("Id", ""): float(item.findtext("Value") or 0) for item in distances}
    interval = float(xml.findtext(f"{DIMENSIONS_PATH}/T/Positions/Interval/Increment") or 0)
    spacing = units.convert_spacing(steps, "meter") + units.convert_spacing(
        {"T": interval}, "second"
    )
    channels = xml.iterfind(f"{DIMENSIONS_PATH}/Channels/Channel")
    channel_names = tuple(channel.get("Name", "") for channel in channels)
    images = []
    for scene_index, scene in document.scenes.items():
        template = build_photo_image(
            tuple(scene.sizes[name] for name in PLANE_DIMENSIONS),
            SampleEncoding(scene.dtype),
            np.empty,
            name=f"scene {scene_index + 1}" if len(document.scenes) > 1 else "",
            spacing=spacing,
            channel_names=channel_names,
        )
        sizes = {name: size for name, size in scene.sizes.items() if name not in PLANE_DIMENSIONS}
        read_plane = partial(_read_plane, scene, template.plane_shape)
        images += microscopy.build_images(template, sizes, read_plane)
    attachments = (
        document.attachment_directory if document.header.attachment_directory_position else ()
    )
    attachment_names = dict.fromkeys(entry.name for entry in attachments)
    return ImageFile(
        images=images,
        metadata=Metadata(header={"CZI": xml_text}),
        change_notes=[f"dropped: the attachments {', '.join(attachment_names)}"]
        if attachment_names
        else [],
    )


def _check_segments(document: Any, source: Source) -> None:
    """Reject a truncated file, from which czifile would recover the subblocks that remain."""
    for offset in (document.header.directory_position, document.header.metadata_position):
        segment = czifile.CziSegment(document, offset)
        source.require_size(segment.data_offset + segment.used_size)


def _read_plane(scene: Any, shape: tuple[int, ...], position: microscopy.Position) -> NDArray:
    """Stitch the tiles at `position` over the scene's bounding box, with 0 where there are none."""
    origin = dict(zip(scene.dims, scene.start, strict=True))
    coordinates = {name: origin[name] + index for name, index in position.items()}
    try:
        plane = scene(roi=scene.bbox, **coordinates)
    except ValueError:  # no subblock matches: the acquisition skipped this plane
        return np.zeros(shape, scene.dtype)
    return plane.asarray(maxworkers=1)


ADAPTER = FormatAdapter[None](read_file=read_file)
