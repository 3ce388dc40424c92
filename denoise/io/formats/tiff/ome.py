"""OME-XML for the output file, in particular where an image spans a set of files.

An output with its default name stays a member of the set, whose other files and companion file are
expected under their default names too. With any other name it is standalone, and its XML describes
only its own planes.
"""

import html
import re
import uuid
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from denoise.io.identification import split_name
from denoise.io.model import OUTPUT_STEM_SUFFIX, Sidecar, Source

OME_TYPE_NAMES = {"float32": "float", "float64": "double"}
COMPANION_SUFFIX = ".companion.ome"
_FILE_REFERENCE_PATTERN = re.compile(rb"""\b(FileName|MetadataFile)=(["'])(.*?)\2""")
_UUID_PATTERN = re.compile(rb"urn:uuid:[\w-]+")
_Position = tuple[int, ...]  # a plane's indices along Z, C and T


@dataclass(frozen=True)
class SetMembership:
    """The relation of a file to its multi-file OME set."""

    standalone_xml: str  # XML that describes this file's planes and no others
    companion_path: Path | None


def find_set_membership(source: Source, description: str) -> SetMembership | None:
    """Return the set membership of `source`, or None unless `description` refers to other files."""
    if "FileName=" not in description and "BinaryOnly" not in description:
        return None
    root, companion_path = ElementTree.fromstring(description), None
    file_uuid, binary_only = root.get("UUID"), root.find("{*}BinaryOnly")
    if binary_only is not None:
        path = source.path.parent / Path(binary_only.get("MetadataFile", "")).name
        if not path.is_file():
            return SetMembership("", None)
        if path.suffix.lower() in (".ome", ".xml"):
            root, companion_path = ElementTree.parse(path).getroot(), path
        else:
            from tifffile import tiffcomment

            root = ElementTree.fromstring(tiffcomment(path) or "")
    elif (
        len(
            {
                (element.text, element.get("FileName"))
                for element in root.iterfind(".//{*}TiffData/{*}UUID")
            }
        )
        < 2
    ):
        tiff_data_elements = list(root.iterfind(".//{*}TiffData"))
        if len({tiff_data.find("{*}UUID") is None for tiff_data in tiff_data_elements}) < 2:
            return None
    root.attrib.pop("UUID", None)
    for image in root.findall("{*}Image"):
        if not _restrict_to_file_planes(image, file_uuid, source.name):
            _remove_image(root, image)
    return SetMembership(_serialize_xml(root), companion_path)


def strip_file_references(description: str) -> str:
    """Remove the UUID elements of single-file XML, so tifffile opens no file by an old name."""
    return re.sub(r"<(\w+:)?UUID\b[^>]*?(/>|>[^<]*</(\w+:)?UUID>)", "", description)


def make_companion_sidecar(source: Source, path: Path, dtype: np.dtype) -> Sidecar:
    return Sidecar(
        path,
        lambda name: (
            _get_default_member_name(path.name)
            if is_default_member_name(source.name, name)
            else None
        ),
        lambda encodings: update_sample_type(
            update_file_references(path.read_bytes()), dtype, encodings[0].dtype
        ),
        survives_conversion=False,
    )


def is_default_member_name(old_name: str, new_name: str) -> bool:
    return new_name == _get_default_member_name(old_name)


def update_file_references(xml: bytes, output_name: str | None = None) -> bytes:
    """Return `xml` referring to the file `output_name`, or if None, to each file's default output.

    Readers identify files by UUID, so each UUID is replaced by a derived one, which is the same in
    every file of the set.
    """

    def replace_file_name(match: re.Match[bytes]) -> bytes:
        new_name = output_name or _get_default_member_name(
            html.unescape(match[3].decode(errors="replace"))
        )
        return (
            b""
            if new_name == "-"
            else b'%s="%s"' % (match[1], html.escape(new_name).encode(errors="replace"))
        )

    def replace_uuid(match: re.Match[bytes]) -> bytes:
        return uuid.uuid5(uuid.NAMESPACE_URL, match[0].decode() + OUTPUT_STEM_SUFFIX).urn.encode()

    link_pattern = rb"<(?:\w+:)?(?:UUID|BinaryOnly)\b[^>]*>"
    return _UUID_PATTERN.sub(
        replace_uuid,
        re.sub(
            link_pattern, lambda tag: _FILE_REFERENCE_PATTERN.sub(replace_file_name, tag[0]), xml
        ),
    )


def update_sample_type(xml: bytes, old_dtype: np.dtype, new_dtype: np.dtype) -> bytes:
    """Return `xml` with the pixel type changed from `old_dtype` to `new_dtype`."""
    if old_dtype == new_dtype:
        return xml
    type_name = OME_TYPE_NAMES.get(new_dtype.name, new_dtype.name).encode()
    xml = re.sub(rb'\sSignificantBits="\d+"', b"", xml)
    return re.sub(rb'(<(?:\w+:)?Pixels\b[^>]*?\s(?:Pixel)?Type=")\w+', rb"\g<1>" + type_name, xml)


def _get_default_member_name(name: str) -> str:
    if name.lower().endswith(COMPANION_SUFFIX):
        return name[: -len(COMPANION_SUFFIX)] + OUTPUT_STEM_SUFFIX + name[-len(COMPANION_SUFFIX) :]
    stem, suffix = split_name(name)
    return stem + OUTPUT_STEM_SUFFIX + suffix


def _restrict_to_file_planes(image: Element, file_uuid: str | None, file_name: str) -> bool:
    """Restrict the `image` element to the planes in one file, and return whether there are any."""
    pixels = image.find("{*}Pixels")
    if pixels is None or not (page_indices := _find_file_pages(pixels, file_uuid, file_name)):
        return False
    kept_indices = [sorted(set(indices)) for indices in zip(*page_indices, strict=True)]
    if prod(map(len, kept_indices)) == len(page_indices):
        new_positions = product(*(range(len(indices)) for indices in kept_indices))
    else:  # the planes don't form a grid, so they are renumbered consecutively along Z
        kept_indices = [list(range(len(page_indices))), kept_indices[1][:1], [0]]
        new_positions = product(kept_indices[0], [0], [0])
    position_map = dict(zip(sorted(page_indices), new_positions, strict=True))
    sample_count = _get_sample_count(pixels)
    for axis, indices in zip("ZCT", kept_indices, strict=True):
        pixels.set(f"Size{axis}", str(len(indices) * (sample_count if axis == "C" else 1)))
    channels = [
        channel
        for channel_index, channel in enumerate(pixels.iterfind("{*}Channel"))
        if channel_index in kept_indices[1]
    ]
    tag, tiff_data_elements, planes = pixels.tag.replace("Pixels", "TiffData"), [], []
    for position, new_position in position_map.items():
        first_attributes = {
            f"First{axis}": str(index) for axis, index in zip("ZCT", new_position, strict=True)
        }
        tiff_data_elements.append(
            Element(tag, first_attributes, IFD=str(page_indices[position]), PlaneCount="1")
        )
    for plane in pixels.iterfind("{*}Plane"):
        if (position := _parse_zct_attributes(plane, "The")) in position_map:
            plane.attrib |= {
                f"The{axis}": str(index)
                for axis, index in zip("ZCT", position_map[position], strict=True)
            }
            planes.append(plane)
    pixels[:] = [*channels, *tiff_data_elements, *planes]
    return True


def _find_file_pages(
    pixels: Element, file_uuid: str | None, file_name: str
) -> dict[_Position, int]:
    """Return the page index, by (Z, C, T) position, of each plane that is stored in one file."""
    sizes = dict(zip("ZCT", _parse_zct_attributes(pixels, "Size"), strict=True))
    sizes["C"] //= _get_sample_count(pixels)
    axis_order = pixels.get("DimensionOrder", "XYZCT")[:1:-1]  # outermost first
    shape, page_indices = [sizes[axis] for axis in axis_order], {}
    for tiff_data in pixels.iterfind("{*}TiffData"):
        uuid_element = tiff_data.find("{*}UUID")
        if uuid_element is not None:
            has_uuids = file_uuid and uuid_element.text
            if (
                (uuid_element.text or "").strip() != file_uuid
                if has_uuids
                else uuid_element.get("FileName") != file_name
            ):
                continue
        first_plane = np.ravel_multi_index(
            [int(tiff_data.get(f"First{axis}", 0)) for axis in axis_order], shape
        )
        plane_count = int(
            tiff_data.get(
                "PlaneCount", 1 if "IFD" in tiff_data.attrib else prod(shape) - first_plane
            )
        )
        for plane_offset in range(plane_count):
            indices = dict(
                zip(axis_order, np.unravel_index(first_plane + plane_offset, shape), strict=True)
            )
            page_indices[tuple(int(indices[axis]) for axis in "ZCT")] = (
                int(tiff_data.get("IFD", 0)) + plane_offset
            )
    return page_indices


def _parse_zct_attributes(element: Element, prefix: str) -> _Position:
    return tuple(int(element.get(prefix + axis, 0)) for axis in "ZCT")


def _get_sample_count(pixels: Element) -> int:
    channel = pixels.find("{*}Channel")
    return 1 if channel is None else int(channel.get("SamplesPerPixel", 1))


def _remove_image(root: Element, image: Element) -> None:
    root.remove(image)
    for parent in root.iterfind(".//{*}ImageRef/.."):
        parent[:] = [child for child in parent if child.get("ID") != image.get("ID")]


def _serialize_xml(root: Element) -> str:
    """Serialise `root` with OME's namespace as the default namespace, which readers expect."""
    namespace, brace, _ = root.tag.partition("}")
    if brace:
        for element in root.iter():
            element.tag = element.tag.removeprefix(namespace + brace)
        root.set("xmlns", namespace[1:])
    return '<?xml version="1.0" encoding="UTF-8"?>' + ElementTree.tostring(root, "unicode")
