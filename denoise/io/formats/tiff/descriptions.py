"""The ImageDescription tag of a converted TIFF, which records axes, spacing and channel names."""

import json
import re
from typing import Any

from tifffile import OmeXml

from denoise.core.axes import BANDS, CHANNEL, DEPTH, TIME, UNLABELED
from denoise.core.image import Image
from denoise.io.formats.ifd import ASCII, Entry
from denoise.io.model import ImageFile

OME_DTYPES = ("int8", "int16", "int32", "uint8", "uint16", "uint32", "float32", "float64")
OME_SPACING_ATTRIBUTES = {
    "X": "PhysicalSizeX",
    "Y": "PhysicalSizeY",
    "Z": "PhysicalSizeZ",
    "T": "TimeIncrement",
}
_INVALID_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def build_descriptions(contents: ImageFile, output_name: str) -> list[Entry | None]:
    """Return the description entry of each image's first page, or None where it needs none.

    A single image or unlabelled stack without spacing, channel names or a header needs none.
    """
    images, header = contents.images, contents.metadata.header
    is_calibrated = any(image.spacing or image.channel_names for image in images)
    if (is_calibrated or ".ome." in output_name.lower()) and all(map(_is_ome_compatible, images)):
        return [_build_ome_description(contents), *[None] * len(images[1:])]
    axis_labels = [label for label, _ in images[0].plane_axes]
    if len(images) == 1 and axis_labels in ([], [UNLABELED]) and not (is_calibrated or header):
        return [None]
    entries: list[Entry | None] = []
    for image in images:
        extra_fields = {
            "name": image.name,
            "spacing": dict(image.spacing),
            "channels": image.channel_names,
        }
        extra_fields["header"] = "" if entries else dict(header or {})
        entries.append(
            build_shaped_description(
                image, planar=False, **{key: value for key, value in extra_fields.items() if value}
            )
        )
    return entries


def build_shaped_description(image: Image, *, planar: bool, **extra_fields: Any) -> Entry:
    """Return a description in tifffile's "shaped" JSON format, which supports any axes."""
    axes, shape = _get_axes_and_shape(image, planar=planar)
    return Entry(ASCII, json.dumps({"shape": shape, "axes": axes} | extra_fields).encode())


def _get_axes_and_shape(image: Image, *, planar: bool) -> tuple[str, tuple[int, ...]]:
    height, width, sample_count = image.plane_shape
    in_plane_axes = [("Y", height), ("X", width)]
    if sample_count > 1:
        in_plane_axes.insert(0 if planar else 2, ("S", sample_count))
    axis_labels, lengths = zip(*image.plane_axes, *in_plane_axes, strict=True)
    return "".join(axis_labels).replace(UNLABELED, "Q"), lengths


def _is_ome_compatible(image: Image) -> bool:
    """Return whether OME-XML can describe the axes and dtype of `image`.

    OME has the axes T, Z and C. Another axis can replace an unused one, or follow a used one.
    """
    axis_labels = [label for label, _ in image.plane_axes]
    non_ome_indices = [
        index for index, label in enumerate(axis_labels) if label not in (TIME, DEPTH, CHANNEL)
    ]
    can_map_axes = len(axis_labels) <= 3 or (len(non_ome_indices) == 1 and non_ome_indices[0] > 0)
    are_labels_supported = {TIME, DEPTH, CHANNEL, BANDS, UNLABELED}.issuperset(axis_labels)
    are_labels_unique = len(set(axis_labels)) == len(axis_labels)
    return (
        can_map_axes
        and are_labels_supported
        and are_labels_unique
        and image.encoding.dtype.name in OME_DTYPES
    )


def _build_ome_description(contents: ImageFile) -> Entry:
    xml = OmeXml()
    for image in contents.images:
        fields: dict[str, Any] = {
            OME_SPACING_ATTRIBUTES[axis]: size for axis, size in image.spacing
        }
        if image.name:
            fields["Name"] = image.name
        lengths = dict(image.plane_axes)
        has_only_ome_axes = lengths.keys() <= {TIME, DEPTH, CHANNEL}
        if has_only_ome_axes and len(image.channel_names) == lengths.get(CHANNEL, 1):
            fields["Channel"] = {"Name": list(image.channel_names)}
        header = dict(contents.metadata.header or {}) if image is contents.images[0] else {}
        if image.channel_names and "Channel" not in fields:
            header["channels"] = ", ".join(image.channel_names)
        if header:
            fields["MapAnnotation"] = {"Value": header}
        if contents.metadata.comment:
            fields["Description"] = contents.metadata.comment
        axes, shape = _get_axes_and_shape(image, planar=False)
        stored_shape = (image.plane_count, 1, 1, *image.plane_shape)
        xml.addimage(image.encoding.dtype, shape, stored_shape, axes=axes, **fields)
    return Entry(ASCII, _INVALID_XML_CHARACTERS.sub("", xml.tostring(declaration=True)).encode())
