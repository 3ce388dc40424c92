"""JPEG's marker segments, and the index of a multi-picture file (MPF, CIPA DC-007)."""

import io
import re
import struct
from dataclasses import dataclass

from denoise.io.formats import exif
from denoise.io.formats.ifd import LONG, UNDEFINED, ByteLayout, Entry
from denoise.io.model import Metadata

type Segment = tuple[int, bytes]  # marker and data
APP0, APP1, APP2, APP11, APP13, APP14, APP15 = 0xE0, 0xE1, 0xE2, 0xEB, 0xED, 0xEE, 0xEF
COMMENT = 0xFE
START_OF_IMAGE, END_MARKER = b"\xff\xd8", 0xD9
FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
QUANTIZATION_MARKER, MIDDLE_ZIGZAG_INDEX = 0xDB, 24
LOSSLESS_MARKERS = (0xC3, 0xCB)
JFIF, ADOBE, ICC, MPF = b"JFIF\0", b"Adobe", b"ICC_PROFILE\0", b"MPF\0"
XMP, PHOTOSHOP = b"http://ns.adobe.com/xap/1.0/\0", b"Photoshop 3.0\0"
PREVIEW_PREFIXES = (b"JFXX\0", b"FPXR\0")
MAX_SEGMENT_BYTES = 2**16 - 3
VERSION_TAG, IMAGE_COUNT_TAG, IMAGE_LIST_TAG = 0xB000, 0xB001, 0xB002
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # other markers have no segment


@dataclass(frozen=True, kw_only=True)
class JpegImage:
    """One JPEG image in a file."""

    start: int
    end: int
    shape: tuple[int, int, int]
    bits: int
    lossless: bool
    subsampling: str  # of chroma: "444", "422" or "420"
    quantizer_step: int  # of the first table, at frequency (3, 3); 0 if there is none
    segments: list[Segment]  # application data and comments
    index_offset: int  # the file position that the offsets in its MPF index are relative to

    def find_payloads(self, marker: int, prefix: bytes) -> list[bytes]:
        return [
            data.removeprefix(prefix)
            for segment_marker, data in self.segments
            if segment_marker == marker and data.startswith(prefix)
        ]


def parse_jpeg(jpeg: bytes, start: int = 0) -> JpegImage:
    """Parse the segments of the image at byte `start`, without decoding its pixels."""
    segments, frame, index_offset, quantizer_step = [], None, 0, 0
    position = start + len(START_OF_IMAGE)
    while match := _MARKER.search(jpeg, position):
        marker, position = match[0][1], match.end()
        if marker == END_MARKER and frame:
            bits, *shape = struct.unpack_from(">BHHB", frame[1])
            return JpegImage(
                start=start,
                end=position,
                shape=(shape[0], shape[1], shape[2]),
                bits=bits,
                lossless=frame[0] in LOSSLESS_MARKERS,
                subsampling=_parse_subsampling(frame[1]),
                quantizer_step=quantizer_step,
                segments=segments,
                index_offset=index_offset,
            )
        length = int.from_bytes(jpeg[position : position + 2])
        data = jpeg[position + 2 : position + length]
        if APP0 <= marker <= APP15 or marker == COMMENT:
            segments.append((marker, data))
            if marker == APP2 and data.startswith(MPF):
                index_offset = position + 2 + len(MPF)
        elif marker in FRAME_MARKERS:
            frame = frame or (marker, data)
        elif marker == QUANTIZATION_MARKER and data and not quantizer_step:
            entry_bytes = 2 if data[0] >> 4 else 1
            entry = data[1 + MIDDLE_ZIGZAG_INDEX * entry_bytes :][:entry_bytes]
            quantizer_step = int.from_bytes(entry)
        position += length
    raise EOFError("the end-of-image marker is missing")


def _parse_subsampling(frame_header: bytes) -> str:
    factors = frame_header[7::3]  # of each component: horizontal in the high bits, then vertical
    if len(set(factors)) < 2 or len(factors) != 3:
        return "444"
    return "420" if factors[0] == 0x22 else "422"


def strip_signature(segments: list[Segment]) -> list[Segment]:
    """Drop a C2PA manifest: a JUMBF box that may span several segments of one instance number."""
    box_instances = {
        data[:4] for marker, data in segments if marker == APP11 and b"c2pa" in data[:64]
    }
    return [
        (marker, data)
        for marker, data in segments
        if marker != APP11 or data[:4] not in box_instances
    ]


def pack_segments(segments: list[Segment]) -> bytes:
    return b"".join(
        struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data for marker, data in segments
    )


def strip_previews(segments: list[Segment]) -> list[Segment]:
    stripped_segments = []
    for marker, data in segments:
        if marker == APP0 and data.startswith(JFIF):
            data = data[:12] + bytes(2)
        elif marker == APP1 and data.startswith(exif.EXIF_PREFIX):
            data = exif.EXIF_PREFIX + exif.strip_exif_preview(data)
        elif marker == APP1 and data.startswith(XMP):
            data = exif.strip_xmp_preview(data)
        elif (
            marker == APP13
            and len(data) < MAX_SEGMENT_BYTES - len(PHOTOSHOP)
            and data.startswith(PHOTOSHOP)
        ):
            data = PHOTOSHOP + exif.strip_photoshop_preview(data.removeprefix(PHOTOSHOP))
        if not data.startswith(PREVIEW_PREFIXES):
            stripped_segments.append((marker, data))
    return stripped_segments


def has_other_previews(segments: list[Segment]) -> bool:
    """Return whether `segments` hold a preview other than EXIF's, which is regenerated."""
    others = [segment for segment in segments if not segment[1].startswith(exif.EXIF_PREFIX)]
    return strip_previews(others) != others and not any(
        b"dcterms:provenance" in data for _, data in others
    )


def extract_metadata(jpeg_image: JpegImage) -> tuple[Metadata, list[str]]:
    """Return the format-independent metadata, and a description of each other segment type."""
    comments = b"\n".join(jpeg_image.find_payloads(COMMENT, b"")).rstrip(b"\0")
    resolution = None
    for jfif in jpeg_image.find_payloads(APP0, JFIF):
        unit, horizontal, vertical = struct.unpack_from(">BHH", jfif.ljust(7, b"\0"), 2)
        if unit in (1, 2) and horizontal and vertical:
            resolution = (
                (horizontal, vertical) if unit == 1 else (horizontal * 2.54, vertical * 2.54)
            )
    exif_data = next(iter(jpeg_image.find_payloads(APP1, exif.EXIF_PREFIX)), None)
    metadata = Metadata(
        exif=exif_data,
        icc=b"".join(fragment[2:] for fragment in sorted(jpeg_image.find_payloads(APP2, ICC)))
        or None,
        xmp=next(iter(jpeg_image.find_payloads(APP1, XMP)), None),
        iptc=exif.extract_iptc(b"".join(jpeg_image.find_payloads(APP13, PHOTOSHOP))),
        resolution=resolution or exif.parse_resolution(exif_data or b""),
        comment=comments.decode(errors="replace") or None,
    )
    known_prefixes = (JFIF, ADOBE, ICC, MPF, XMP, PHOTOSHOP, exif.EXIF_PREFIX)
    other_app_numbers = {
        marker - APP0
        for marker, data in jpeg_image.segments
        if marker != COMMENT and not data.startswith(known_prefixes)
    }
    return metadata, [f"JPEG's APP{app_number} data" for app_number in sorted(other_app_numbers)]


def build_segments(metadata: Metadata) -> list[Segment]:
    segments = []
    if metadata.resolution:
        density = (min(max(round(dpi), 1), 0xFFFF) for dpi in metadata.resolution)
        segments.append((APP0, JFIF + struct.pack(">BBBHHBB", 1, 1, 1, *density, 0, 0)))
    if metadata.exif:
        segments.append((APP1, exif.EXIF_PREFIX + metadata.exif))
    if metadata.xmp:
        segments.append((APP1, XMP + metadata.xmp))
    if metadata.icc:
        fragment_size = MAX_SEGMENT_BYTES - len(ICC) - 2
        starts = range(0, len(metadata.icc), fragment_size)
        for sequence_number, start in enumerate(starts, start=1):
            fragment = metadata.icc[start : start + fragment_size]
            segments.append((APP2, ICC + bytes([sequence_number, len(starts)]) + fragment))
    if metadata.iptc:
        segments.append((APP13, PHOTOSHOP + exif.build_photoshop_block(metadata.iptc)))
    if metadata.comment:
        segments.append((COMMENT, metadata.comment.encode()[:MAX_SEGMENT_BYTES]))
    return segments


def list_indexed_images(primary: JpegImage) -> list[tuple[int, int]]:
    """Return the attributes and file offset of each image in the MPF index, if there is one."""
    directory, layout = exif.parse_exif(next(iter(primary.find_payloads(APP2, MPF)), b""))
    image_list = directory.get(IMAGE_LIST_TAG)
    if not isinstance(image_list, Entry) or len(image_list.data) % 16:
        return []
    entries = struct.iter_unpack(layout.order + "IIIHH", image_list.data)
    return [
        (attributes, offset and primary.index_offset + offset)
        for attributes, _, offset, *_ in entries
    ]


def create_index(image_count: int) -> Segment:
    """Return an MPF index for `image_count` images, whose entries `update_index` fills in."""
    entry_struct, list_offset = ByteLayout(">").entry_struct, 50  # after the header and 3 entries
    entries = [
        entry_struct.pack(VERSION_TAG, UNDEFINED, 4, b"0100"),
        entry_struct.pack(IMAGE_COUNT_TAG, LONG, 1, image_count.to_bytes(4)),
        entry_struct.pack(IMAGE_LIST_TAG, UNDEFINED, 16 * image_count, list_offset.to_bytes(4)),
    ]
    return APP2, b"".join([MPF, b"MM\0*\0\0\0\x08\0\x03", *entries, bytes(4 + 16 * image_count)])


def update_index(index: bytes, entries: list[tuple[int, int, int]]) -> bytes:
    """Return `index` at the same length, listing `entries` of (attributes, size, offset)."""
    directory, layout = exif.parse_exif(index)
    image_list = directory[IMAGE_LIST_TAG]
    assert isinstance(image_list, Entry)
    stream = io.BytesIO(index)
    stream.seek(image_list.position)
    for entry in entries:
        stream.write(struct.pack(layout.order + "IIIHH", *entry, 0, 0))
    index = stream.getvalue()
    for tag, field_type, count_per_image in (
        (IMAGE_LIST_TAG, UNDEFINED, 16),
        (IMAGE_COUNT_TAG, LONG, 1),
    ):
        old_prefix, new_prefix = (
            _pack_entry_prefix(tag, field_type, image_count * count_per_image, layout)
            for image_count in (image_list.count // 16, len(entries))
        )
        index = index.replace(old_prefix, new_prefix, 1)
    return index


def _pack_entry_prefix(tag: int, field_type: int, count: int, layout: ByteLayout) -> bytes:
    """Pack a directory entry up to and including the field that depends on the image count."""
    fields = (1, count) if field_type == LONG else (count,)
    return struct.pack(f"{layout.order}HH{len(fields)}I", tag, field_type, *fields)
