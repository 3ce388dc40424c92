"""The gain map, depth map and other auxiliary images of a HEIC or AVIF file's primary image."""

import struct
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from denoise.io.formats import boxes, icc
from denoise.io.formats.heif_container import (
    FULL_BOX_HEADER,
    ORIENTATION_BOXES,
    XMP_DESCRIPTION,
    Container,
    Item,
    Reference,
)
from denoise.io.model import Cicp, MapMetadata

ALPHA_TYPES = ("urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", "urn:mpeg:hevc:2015:auxid:1")
DEPTH_TYPES = ("urn:mpeg:mpegB:cicp:systems:auxiliary:depth", "urn:mpeg:hevc:2015:auxid:2")
TONE_MAP = b"tmap"  # the item that derives the HDR rendition from a base image and a gain map
TONE_MAP_VERSION = b"\0"  # precedes the ISO 21496-1 metadata
ALTERNATE_BOXES = (b"colr", b"clli", b"pixi")
OTHER_BOXES = {
    b"mpvd": "the motion photo's video",
    b"moov": "the image sequence",
    b"sefd": "the maker's private metadata",
}
C2PA_UUID = bytes.fromhex("d8fec3d61b0e483c92975828877ec481")


class AuxiliaryImage(NamedTuple):
    name: str  # unique in the file
    container: Container  # in which it is the primary image
    metadata: MapMetadata


def list_maps(container: Container) -> list[AuxiliaryImage]:
    """Return the auxiliary images of the primary image, gain map first, without alpha."""
    tone_maps = {
        input_ids[1]: item
        for item_id, item in container.items.items()
        if item.item_type == TONE_MAP
        and (input_ids := container.list_inputs(item_id))[:1] == [container.primary_id]
        and item.data.startswith(TONE_MAP_VERSION)
    }
    maps: dict[str, AuxiliaryImage] = {}
    auxiliary_ids = container.list_sources(b"auxl", container.primary_id)
    for item_id in dict.fromkeys([*tone_maps, *auxiliary_ids]):
        metadata = _extract_metadata(container, item_id, tone_maps.get(item_id))
        if metadata.auxiliary_type in ALPHA_TYPES:
            continue
        name = "depth" if metadata.auxiliary_type in DEPTH_TYPES else metadata.auxiliary_type
        name = "gain map" if metadata.is_gain_map else name
        name = f"{name} {item_id}" if name in maps else name
        maps[name] = AuxiliaryImage(name, _extract_image(container, item_id), metadata)
    return sorted(maps.values(), key=lambda auxiliary: not auxiliary.metadata.is_gain_map)


def list_other_content(container: Container, data: bytes) -> list[str]:
    """Name the parts of the file `data` that are neither images nor EXIF or XMP."""
    has_other_items = any(
        item.item_type in (b"uri ", b"mime") and b"rdf+xml" not in item.description
        for item in container.items.values()
    )
    names = ["the maker's private metadata"] * has_other_items
    names += ["the thumbnail"] * bool(container.list_sources(b"thmb", container.primary_id))
    names += [
        "a gain map of an unknown version"
        for item in container.items.values()
        if item.item_type == TONE_MAP and not item.data.startswith(TONE_MAP_VERSION)
    ]
    with suppress(SyntaxError, OSError):  # some makers append bytes that are not a box
        for box_type, content in boxes.iter_boxes(data):
            if box_type in OTHER_BOXES:
                names.append(OTHER_BOXES[box_type])
            elif box_type == b"uuid" and content.startswith(C2PA_UUID):
                names.append("the C2PA signature")
    return list(dict.fromkeys(names))


def attach_map(container: Container, encoded_map: Container, metadata: MapMetadata) -> None:
    """Add the primary item of `encoded_map` to `container`, as an auxiliary image."""
    primary_id, item = container.primary_id, encoded_map.items[encoded_map.primary_id]
    properties = list(item.properties)
    auxiliary_type = metadata.auxiliary_type
    if auxiliary_type:
        auxiliary_type = DEPTH_TYPES[0] if auxiliary_type in DEPTH_TYPES else auxiliary_type
        properties.append((b"auxC", FULL_BOX_HEADER + auxiliary_type.encode() + b"\0"))
    map_id = container.add_item(replace(item, properties=properties, is_hidden=True))
    if auxiliary_type:
        container.references.append(Reference(b"auxl", map_id, [primary_id]))
    if metadata.xmp:
        container.add_metadata_item(Item(b"mime", metadata.xmp, XMP_DESCRIPTION), map_id)
    if metadata.iso_gain_map:
        size = container.items[primary_id].select_properties(b"ispe")
        tone_map_id = container.add_item(
            Item(
                TONE_MAP,
                TONE_MAP_VERSION + metadata.iso_gain_map,
                properties=[*size, *metadata.alternate_properties],
            )
        )
        container.references.append(Reference(b"dimg", tone_map_id, [primary_id, map_id]))
        container.alternative_ids = [tone_map_id, primary_id]


def _extract_metadata(container: Container, item_id: int, tone_map: Item | None) -> MapMetadata:
    auxiliary_box = dict(container.items[item_id].properties).get(b"auxC", b"")
    metadata_items = map(container.items.__getitem__, container.list_sources(b"cdsc", item_id))
    metadata = MapMetadata(
        auxiliary_type=auxiliary_box[4:].partition(b"\0")[0].decode(errors="replace"),
        xmp=next((item.data for item in metadata_items if b"rdf+xml" in item.description), None),
    )
    if tone_map is None:
        return metadata
    properties = tone_map.select_properties(*ALTERNATE_BOXES)
    return replace(
        metadata,
        iso_gain_map=tone_map.data.removeprefix(TONE_MAP_VERSION),
        alternate_icc=_build_alternate_profile(properties),
        alternate_properties=tuple(properties),
    )


def _build_alternate_profile(properties: list[boxes.Box]) -> bytes | None:
    """Return a profile with the alternate rendition's primaries, in which the gain may apply."""
    colors = {content[:4]: content[4:] for name, content in properties if name == b"colr"}
    if b"prof" in colors or b"nclx" not in colors:
        return colors.get(b"prof")
    return icc.build_cicp_profile(Cicp(struct.unpack_from(">H", colors[b"nclx"])[0], transfer=8))


def _extract_image(container: Container, item_id: int) -> Container:
    """Return a container whose primary image is `item_id`, which is then decoded like any other.

    An item without its own rotation or mirroring gets that of the image that it belongs to.
    """
    item, tile_ids = container.items[item_id], container.list_inputs(item_id)
    properties = [box for box in item.properties if box[0] != b"auxC"]
    if not item.select_properties(*ORIENTATION_BOXES):
        properties += container.items[container.primary_id].select_properties(*ORIENTATION_BOXES)
    items = {tile_id: replace(container.items[tile_id], is_hidden=True) for tile_id in tile_ids}
    return Container(
        file_type=container.file_type.replace(TONE_MAP, b"mif1").replace(b"avis", b"avif"),
        primary_id=item_id,
        items=items | {item_id: replace(item, properties=properties, is_hidden=False)},
        references=[Reference(b"dimg", item_id, tile_ids)] if tile_ids else [],
    )
