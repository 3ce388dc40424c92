"""The item structure of HEIF (ISO/IEC 23008-12), the container of HEIC and AVIF.

The decoders expose neither an item's coded data nor its properties, and the AVIF encoder that
supports every bit depth writes no metadata items.
"""

import struct
from dataclasses import dataclass, field
from io import BytesIO
from typing import NamedTuple

from denoise.io.formats import boxes

FULL_BOX_HEADER = bytes(4)  # version 0, no flags
ESSENTIAL_FLAG = 0x8000  # in a two-byte property association
ORIENTATION_BOXES = (b"irot", b"imir")
ESSENTIAL_BOXES = (b"av1C", b"hvcC", b"a1op", b"lsel", b"auxC", b"clap", *ORIENTATION_BOXES)
XMP_DESCRIPTION = b"\0application/rdf+xml\0"
# The rotation (irot) and then the mirroring (imir) that equal each EXIF orientation.
ORIENTATION_PROPERTIES: dict[int, list[boxes.Box]] = {
    1: [],
    2: [(b"imir", b"\1")],
    3: [(b"irot", b"\2")],
    4: [(b"imir", b"\0")],
    5: [(b"irot", b"\1"), (b"imir", b"\0")],
    6: [(b"irot", b"\3")],
    7: [(b"irot", b"\3"), (b"imir", b"\0")],
    8: [(b"irot", b"\1")],
}


class Reference(NamedTuple):
    """A typed link between items, such as `dimg` from a grid to its tiles."""

    reference_type: bytes
    source_id: int
    target_ids: list[int]


@dataclass
class Item:
    item_type: bytes
    data: bytes
    description: bytes = b"\0"  # the name, and the content type of a `mime` item
    properties: list[boxes.Box] = field(default_factory=list)
    is_hidden: bool = False

    def select_properties(self, *names: bytes) -> list[boxes.Box]:
        return [box for box in self.properties if box[0] in names]

    @property
    def size(self) -> tuple[int, int]:
        """The declared width and height; zero if the item is not an image."""
        return struct.unpack(">4xII", dict(self.properties).get(b"ispe", bytes(12)))


@dataclass
class Container:
    """The items of a file, by item ID."""

    file_type: bytes  # the content of `ftyp`
    primary_id: int
    items: dict[int, Item]
    references: list[Reference]
    alternative_ids: list[int] = field(default_factory=list)  # an `altr` group to write

    def list_inputs(self, item_id: int) -> list[int]:
        """Return the items from which `item_id` is derived, such as a grid's tiles."""
        return [
            target_id
            for reference in self.references
            if reference[:2] == (b"dimg", item_id)
            for target_id in reference.target_ids
        ]

    def list_sources(self, reference_type: bytes, target_id: int) -> list[int]:
        """Return the items that have a reference of `reference_type` to `target_id`."""
        return [
            reference.source_id
            for reference in self.references
            if reference.reference_type == reference_type
            and target_id in reference.target_ids
            and reference.source_id in self.items
        ]

    def get_primary_bitstream(self) -> bytes:
        """Return the coded data of the primary image, or of its first tile if it is a grid."""
        item = self.items.get(next(iter(self.list_inputs(self.primary_id)), self.primary_id))
        return item.data if item else b""

    def get_orientation(self) -> int:
        """Return the EXIF orientation that equals the primary image's rotation and mirroring."""
        item = self.items[self.primary_id]
        properties = dict(item.select_properties(*ORIENTATION_BOXES))
        rotation, axis = properties.get(b"irot", b"\0")[0] % 4, properties.get(b"imir")
        if axis is None:
            return (1, 8, 3, 6)[rotation]
        return (4, 5, 2, 7)[(rotation + 2 * (axis[0] % 2)) % 4]

    def add_item(self, item: Item) -> int:
        item_id = max(self.items) + 1
        self.items[item_id] = item
        return item_id

    def add_metadata_item(self, item: Item, image_id: int) -> None:
        self.references.append(Reference(b"cdsc", self.add_item(item), [image_id]))

    def add_metadata(
        self, *, exif: bytes | None, xmp: bytes | None, transforms: list[boxes.Box]
    ) -> None:
        """Add EXIF and XMP to the primary image, and `transforms` to every coded image."""
        for item in self.items.values():
            if item.select_properties(b"av1C", b"hvcC"):
                item.properties += transforms
        if exif:  # the prefix is the offset of the TIFF header
            self.add_metadata_item(Item(b"Exif", bytes(4) + exif), self.primary_id)
        if xmp:
            self.add_metadata_item(Item(b"mime", xmp, XMP_DESCRIPTION), self.primary_id)


class _FieldReader:
    """Reads big-endian integers from a full box, after its version and flags."""

    def __init__(self, content: bytes) -> None:
        self.stream = BytesIO(content)
        self.version, self.flags = self.read(1), self.read(3)

    def read(self, byte_count: int) -> int:
        data = self.stream.read(byte_count)
        if len(data) < byte_count:
            raise EOFError("a HEIF box ends inside a field")
        return int.from_bytes(data)


def parse_container(data: bytes) -> Container:
    """Parse the `meta` box. Raise if an item is truncated, or a grid is larger than its tiles."""
    top_level = boxes.iter_boxes(data)
    file_type = next(top_level)[1]
    meta = next((content for name, content in top_level if name == b"meta"), b"")
    children = dict(boxes.iter_boxes(meta[4:]))
    if b"pitm" not in children:  # an image sequence with tracks only
        return Container(file_type, 0, {}, [])
    item_data = _extract_item_data(children[b"iloc"], data, children.get(b"idat", b""))
    container = Container(
        file_type=file_type,
        primary_id=int.from_bytes(children[b"pitm"][4:]),
        items=_parse_items(children[b"iinf"], item_data, _parse_properties(children[b"iprp"])),
        references=_parse_references(children.get(b"iref", FULL_BOX_HEADER)),
    )
    for item_id, item in container.items.items():
        if item.item_type == b"grid":
            _check_grid_size(item, container.items[container.list_inputs(item_id)[0]])
    return container


def pack_container(container: Container) -> bytes:
    """Serialise `container`, with 16-bit item IDs and each item in one extent."""
    items, file_type = container.items, container.file_type
    infos = [
        (
            b"infe",
            struct.pack(">B2xBH2x4s", 2, item.is_hidden, item_id, item.item_type)
            + item.description,
        )
        for item_id, item in items.items()
    ]
    links = [
        (name, struct.pack(f">{2 + len(target_ids)}H", source_id, len(target_ids), *target_ids))
        for name, source_id, target_ids in container.references
    ]
    children = [
        (b"hdlr", struct.pack(">8x4s13x", b"pict")),
        (b"pitm", struct.pack(">4xH", container.primary_id)),
        (b"iinf", struct.pack(">4xH", len(infos)) + boxes.pack_boxes(infos)),
        *([(b"iref", FULL_BOX_HEADER + boxes.pack_boxes(links))] if links else []),
        (b"iprp", _pack_properties(items)),
    ]
    if ids := container.alternative_ids:
        group = struct.pack(f">4x{2 + len(ids)}I", max(items) + 1, len(ids), *ids)
        children.append((b"grpl", boxes.pack_boxes([(b"altr", group)])))
        file_type += b"tmap" * (items[ids[0]].item_type == b"tmap")

    def pack_header(data_offset: int) -> bytes:
        locations = struct.pack(">4xBxH", 0x44, len(items))  # 4-byte offsets and lengths
        for item_id, item in items.items():
            locations += struct.pack(">H2xHII", item_id, 1, data_offset, len(item.data))
            data_offset += len(item.data)
        meta = FULL_BOX_HEADER + boxes.pack_boxes([*children, (b"iloc", locations)])
        return boxes.pack_boxes([(b"ftyp", file_type), (b"meta", meta)])

    header = pack_header(len(pack_header(0)) + boxes.HEADER_SIZE)
    return header + boxes.pack_boxes([(b"mdat", b"".join(item.data for item in items.values()))])


def _pack_properties(items: dict[int, Item]) -> bytes:
    """Return the content of `iprp`, in which equal properties are shared."""
    table = list(dict.fromkeys(box for item in items.values() for box in item.properties))
    item_ids = sorted(item_id for item_id, item in items.items() if item.properties)
    associations = struct.pack(">II", 1, len(item_ids))  # flag 1 selects two-byte associations
    for item_id in item_ids:
        indices = [
            table.index(box) + 1 | ESSENTIAL_FLAG * (box[0] in ESSENTIAL_BOXES)
            for box in items[item_id].properties
        ]
        associations += struct.pack(f">HB{len(indices)}H", item_id, len(indices), *indices)
    return boxes.pack_boxes([(b"ipco", boxes.pack_boxes(table)), (b"ipma", associations)])


def _check_grid_size(grid: Item, tile: Item) -> None:
    has_long_fields, last_row, last_column = grid.data[1] & 1, grid.data[2], grid.data[3]
    output_size = struct.unpack_from(">II" if has_long_fields else ">HH", grid.data, 4)
    tiled_size = (last_column + 1) * tile.size[0], (last_row + 1) * tile.size[1]
    for declared_size in (output_size, grid.size):
        check_declared_size(declared_size, tiled_size)


def check_declared_size(declared_size: tuple[int, ...], coded_size: tuple[int, ...]) -> None:
    """Raise `ValueError` if the (width, height) `declared_size` exceeds `coded_size`."""
    if declared_size[0] > coded_size[0] or declared_size[1] > coded_size[1]:
        raise ValueError(
            "the header declares {}×{} pixels, but {}×{} are coded".format(
                *declared_size, *coded_size
            )
        )


def _parse_items(
    content: bytes, item_data: dict[int, bytes], properties: dict[int, list[boxes.Box]]
) -> dict[int, Item]:
    items = {}
    for _, entry in boxes.iter_boxes(content[8 if content[0] else 6 :]):
        reader = _FieldReader(entry)
        item_id = reader.read(4 if reader.version == 3 else 2)
        reader.read(2)  # item_protection_index
        items[item_id] = Item(
            item_type=reader.stream.read(4),
            data=item_data.get(item_id, b""),
            description=reader.stream.read(),
            properties=properties.get(item_id, []),
            is_hidden=bool(reader.flags & 1),
        )
    return items


def _extract_item_data(content: bytes, file_data: bytes, inline_data: bytes) -> dict[int, bytes]:
    """Join each item's extents, which `iloc` locates in the file or in the `idat` box."""
    reader = _FieldReader(content)
    offset_size, length_size = divmod(reader.read(1), 16)
    base_offset_size, index_size = divmod(reader.read(1), 16)
    id_size = 4 if reader.version == 2 else 2
    item_data = {}
    for _ in range(reader.read(id_size)):
        item_id = reader.read(id_size)
        is_inline = bool(reader.version and reader.read(2) & 15 == 1)
        source = inline_data if is_inline else file_data
        reader.read(2)  # data_reference_index
        base_offset, extents = reader.read(base_offset_size), []
        for _ in range(reader.read(2)):
            reader.read(index_size if reader.version else 0)
            start = base_offset + reader.read(offset_size)
            length = reader.read(length_size)
            stop = start + length if length else len(source)  # 0 means all of the source
            if stop > len(source):
                raise EOFError(f"item {item_id} ends at byte {stop:,} of {len(source):,}")
            extents.append(source[start:stop])
        item_data[item_id] = b"".join(extents)
    return item_data


def _parse_properties(content: bytes) -> dict[int, list[boxes.Box]]:
    children = boxes.unpack_boxes(content)
    table = boxes.unpack_boxes(dict(children)[b"ipco"])
    properties = {}
    for reader in (_FieldReader(child) for name, child in children if name == b"ipma"):
        size, index_mask = (2, 0x7FFF) if reader.flags & 1 else (1, 0x7F)
        for _ in range(reader.read(4)):
            item_id = reader.read(4 if reader.version else 2)
            indices = [reader.read(size) & index_mask for _ in range(reader.read(1))]
            properties[item_id] = [table[index - 1] for index in indices if index]
    return properties


def _parse_references(content: bytes) -> list[Reference]:
    id_size, references = 4 if content[0] else 2, []
    for reference_type, fields in boxes.iter_boxes(content[4:]):
        reader = _FieldReader(FULL_BOX_HEADER + fields)
        source_id = reader.read(id_size)
        target_ids = [reader.read(id_size) for _ in range(reader.read(2))]
        references.append(Reference(reference_type, source_id, target_ids))
    return references
