"""The segments with which a JPEG declares its gain map, depth map and other auxiliary images.

A gain map keeps each convention that its input used: ISO 21496-1 (Annex C), Adobe's `hdrgm`
properties as in Ultra HDR 1.1, or Apple's, whose headroom is in the XMP or the EXIF maker note.
"""

import html
from dataclasses import replace

from denoise.io.formats import jpeg_segments, xmp
from denoise.io.formats.jpeg_segments import APP2, Segment
from denoise.io.model import MapMetadata, Metadata

ISO_PREFIX = b"urn:iso:std:iso:ts:21496:-1\0"
ISO_VERSION_BYTES = 4  # minimum_version and writer_version, which the primary image repeats
USE_BASE_COLOR_SPACE = 0x40  # in the flags, which follow the version
ADOBE_GAIN_MAP = "http://ns.adobe.com/hdr-gain-map/1.0/"
APPLE_PIXEL_DATA = "http://ns.apple.com/pixeldatainfo/1.0/"
CONTAINER = "http://ns.google.com/photos/1.0/container/"
GOOGLE_CAMERA = "http://ns.google.com/photos/1.0/camera/"
_DIRECTORY_ITEM = (
    '<rdf:li rdf:parseType="Resource">'
    '<Container:Item Item:Semantic="{}" Item:Mime="image/jpeg"{}/></rdf:li>'
)


def strip_attachment_properties(packet: bytes) -> bytes:
    """Return XMP without the properties that locate a gain map or video in the input file."""

    def is_attachment(namespace: str, name: str) -> bool:
        is_video = namespace == GOOGLE_CAMERA and name.startswith(("MotionPhoto", "MicroVideo"))
        return is_video or namespace in (ADOBE_GAIN_MAP, CONTAINER)

    document = xmp.parse_packet(packet)
    if document and xmp.remove_properties(document, is_attachment):
        return xmp.serialize_packet(document)
    return packet


def build_map_segments(metadata: MapMetadata) -> list[Segment]:
    """Return the segments of an auxiliary image."""
    packet, iso_metadata = metadata.xmp, metadata.iso_gain_map
    if metadata.auxiliary_type and b"AuxiliaryImageType" not in (packet or b""):
        element = "<apdi:AuxiliaryImageType>{}</apdi:AuxiliaryImageType>"
        if not _has_adobe_properties(metadata):
            packet = xmp.add_properties(
                packet,
                {"apdi": APPLE_PIXEL_DATA},
                elements=element.format(html.escape(metadata.auxiliary_type)),
            )
    if iso_metadata is None:
        return jpeg_segments.build_segments(Metadata(xmp=packet))
    uses_base_space = iso_metadata[ISO_VERSION_BYTES] & USE_BASE_COLOR_SPACE
    profile = None if uses_base_space else metadata.alternate_icc
    segments = jpeg_segments.build_segments(Metadata(xmp=packet, icc=profile))
    return [*segments, (APP2, ISO_PREFIX + iso_metadata)]


def build_primary_segments(
    metadata: Metadata, first_map: MapMetadata, first_map_size: int
) -> list[Segment]:
    """Return the segments of an image that is followed by a map of `first_map_size` bytes."""
    if _has_adobe_properties(first_map):
        items = _DIRECTORY_ITEM.format("Primary", "")
        items += _DIRECTORY_ITEM.format("GainMap", f' Item:Length="{first_map_size}"')
        packet = xmp.add_properties(
            metadata.xmp,
            {
                "rdf": xmp.RDF,
                "hdrgm": ADOBE_GAIN_MAP,
                "Container": CONTAINER,
                "Item": CONTAINER + "item/",
            },
            attributes='hdrgm:Version="1.0"',
            elements=f"<Container:Directory><rdf:Seq>{items}</rdf:Seq></Container:Directory>",
        )
        metadata = replace(metadata, xmp=packet)
    segments = jpeg_segments.build_segments(metadata)
    if first_map.iso_gain_map:
        segments.append((APP2, ISO_PREFIX + first_map.iso_gain_map[:ISO_VERSION_BYTES]))
    return segments


def _has_adobe_properties(metadata: MapMetadata) -> bool:
    return ADOBE_GAIN_MAP.encode() in (metadata.xmp or b"")
