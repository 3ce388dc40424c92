"""XMP sidecars, which hold a photograph's rating, keywords and editing settings."""

import os
from collections.abc import Callable
from pathlib import Path
from xml.dom import minidom

import numpy as np

from denoise.io.formats import CAMERA_RAW, DNG, FORMATS, xmp
from denoise.io.identification import split_name
from denoise.io.layout import INVERSE_ORIENTATIONS, UPRIGHT_ORIENTATION, orient_plane

SUFFIX = ".xmp"
CAMERA_RAW_SETTINGS = "http://ns.adobe.com/camera-raw-settings/1.0/"
DARKTABLE = "http://darktable.sf.net/"
REGIONS = "http://www.metadataworkinggroup.com/schemas/regions/"
AREA = "http://ns.adobe.com/xmp/sType/Area#"
DIMENSIONS = "http://ns.adobe.com/xap/1.0/sType/Dimensions#"
# These describe the input's file or its noisy pixels. The output states its own.
_STALE_PROPERTIES = {
    "http://ns.adobe.com/xap/1.0/": ("Thumbnails",),
    "http://purl.org/dc/terms/": ("provenance",),
    "http://purl.org/dc/elements/1.1/": ("format",),
    "http://ns.adobe.com/photoshop/1.0/": ("SidecarForExtension", "EmbeddedXMPDigest"),
    "http://ns.adobe.com/xap/1.0/mm/": ("InstanceID", "DerivedFrom"),
    "http://ns.adobe.com/exif/1.0/": ("PixelXDimension", "PixelYDimension", "NativeDigest"),
    xmp.TIFF_NAMESPACE: (
        *("ImageWidth", "ImageLength", "BitsPerSample", "Compression"),
        *("PhotometricInterpretation", "SamplesPerPixel", "NativeDigest"),
    ),
    CAMERA_RAW_SETTINGS: ("RawFileName",),
}


def find_xmp_sidecars(path: Path) -> list[Path]:
    """Return those of NAME.EXT.xmp and NAME.xmp that exist, with either case of the suffix."""
    base_names = dict.fromkeys([path.name, split_name(path.name)[0]])
    candidates = (
        (path.with_name(base_name + suffix) for suffix in (SUFFIX, SUFFIX.upper()))
        for base_name in base_names
    )
    return [match for paths in candidates if (match := next(filter(os.path.isfile, paths), None))]


def list_sibling_suffixes(path: Path) -> set[str]:
    """Return the suffixes of the other images with the stem of `path`, which share NAME.xmp."""
    stem, input_suffix = split_name(path.name)
    return {
        suffix
        for file_format in FORMATS
        for suffix in file_format.suffixes
        if suffix != input_suffix.lower()
        and any(path.with_name(stem + cased).is_file() for cased in (suffix, suffix.upper()))
    }


def has_raw_suffix(suffixes: set[str]) -> bool:
    return not suffixes.isdisjoint((*CAMERA_RAW.suffixes, *DNG.suffixes))


def is_editing_setting(namespace: str, name: str) -> bool:
    return namespace == CAMERA_RAW_SETTINGS or is_darktable_history(namespace, name)


def is_darktable_history(namespace: str, name: str) -> bool:
    return namespace == DARKTABLE and name != "colorlabels"


def update_packet(
    packet: bytes, *, orientation: int, is_invalid_setting: Callable[[str, str], bool] | None
) -> tuple[bytes, bool]:
    """Return `packet` as it applies to the output, and whether editing settings were removed.

    `orientation` is the EXIF orientation that has been applied to the pixels. A packet that needs
    no change, or is not XML, is returned as it is.
    """
    if (document := xmp.parse_packet(packet)) is None:
        return packet, False
    original = xmp.serialize_packet(document)
    xmp.remove_properties(
        document, lambda namespace, name: name in _STALE_PROPERTIES.get(namespace, ())
    )
    lost_settings = bool(is_invalid_setting and xmp.remove_properties(document, is_invalid_setting))
    if orientation != UPRIGHT_ORIENTATION:
        _update_orientation(document, orientation)
        _orient_regions(document, orientation)
    updated = xmp.serialize_packet(document)
    return packet if updated == original else updated, lost_settings


def _update_orientation(document: minidom.Document, applied: int) -> None:
    """Replace `tiff:Orientation` by what remains of it, since the user may have changed it."""
    corners = np.arange(4).reshape(2, 2)
    stored = orient_plane(corners, INVERSE_ORIENTATIONS.get(applied, applied))
    orientations = {orient_plane(corners, value).tobytes(): value for value in range(1, 9)}
    for node in xmp.find_properties(document, xmp.TIFF_NAMESPACE, "Orientation"):
        if (value := xmp.get_value(node).strip()).isdecimal():
            xmp.set_value(node, str(orientations[orient_plane(stored, int(value)).tobytes()]))


def _orient_regions(document: minidom.Document, orientation: int) -> None:
    """Transform face regions, whose centres and sizes are fractions of the stored image."""
    for namespace, name in ((AREA, "Area"), (DIMENSIONS, "AppliedToDimensions")):
        for structure in document.getElementsByTagNameNS(REGIONS, name):
            fields = {
                node.localName: node
                for node in xmp.iter_properties(structure)
                if node.namespaceURI == namespace
            }
            values = {field: xmp.get_value(node) for field, node in fields.items()}
            if orientation > 4 and {"w", "h"} <= values.keys():
                values["w"], values["h"] = values["h"], values["w"]
            if {"x", "y"} <= values.keys():
                # The corner that moves to the origin, and its neighbours along the new axes.
                corners = orient_plane(np.array([[0, 1], [1j, 1 + 1j]]), orientation)
                offset = complex(float(values["x"]), float(values["y"])) - corners[0, 0]
                for field, corner in (("x", corners[0, 1]), ("y", corners[1, 0])):
                    values[field] = f"{(offset / (corner - corners[0, 0])).real:.6f}"
            for field, value in values.items():
                xmp.set_value(fields[field], value)
