"""Convert between PNG's ancillary chunks and format-independent `Metadata`."""

import struct
import zlib
from contextlib import suppress
from typing import Any

import imagecodecs
import numpy as np

from denoise.io.formats import icc
from denoise.io.formats.exif import strip_exif_preview
from denoise.io.model import METERS_PER_INCH, Cicp, Metadata, to_pixels_per_meter

type Chunk = tuple[bytes, bytes]  # name and data
XMP_KEYWORD = b"XML:com.adobe.xmp"
COMMENT_KEYWORDS = (b"Comment", b"comment", b"Description")
FIXED_POINT_SCALE = 100_000  # in gAMA and cHRM
MAX_INFLATED_BYTES = 2**26  # far above any profile or XMP packet


def strip_preview(chunk: Chunk) -> Chunk:
    name, data = chunk
    return (name, strip_exif_preview(data)) if name == b"eXIf" else chunk


def convert_profile_to_gray(chunk: Chunk) -> Chunk:
    """Convert the RGB iCCP `chunk` of a palette image to one for a grey image."""
    with suppress(zlib.error):
        return build_chunks(Metadata(icc=icc.match_color_space(_parse_field(*chunk)[1], "grey")))[0]
    return chunk


def extract_metadata(chunks: list[Chunk]) -> tuple[Metadata, list[str]]:
    """Return the metadata in `chunks`, and a description of the chunks that it omits."""
    fields: dict[str, Any] = {}
    omitted_names = []
    for name, data in chunks:
        field, value = None, None
        with suppress(zlib.error, struct.error, ValueError):  # a damaged chunk is copied as is
            field, value = _parse_field(name, data)
        if field and field not in fields:
            fields[field] = value
        else:
            omitted_names.append(name.decode("latin-1"))
    if not {"icc", "cicp"} & fields.keys() and (profile := _build_implied_profile(dict(chunks))):
        fields["icc"] = profile
        omitted_names = [name for name in omitted_names if name not in ("gAMA", "cHRM")]
    names = " ".join(dict.fromkeys(omitted_names))
    return Metadata(**fields), [f"PNG chunks ({names})"] if omitted_names else []


def build_chunks(metadata: Metadata) -> list[Chunk]:
    chunks = []
    if metadata.icc:
        chunks.append((b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc)))
    if metadata.cicp:  # identity matrix, full range
        chunks.append((b"cICP", bytes([*metadata.cicp, 0, 1])))
    if metadata.resolution:
        chunks.append((b"pHYs", struct.pack(">IIB", *to_pixels_per_meter(metadata.resolution), 1)))
    if metadata.exif:
        chunks.append((b"eXIf", metadata.exif))
    comment = metadata.comment and metadata.comment.encode()
    for keyword, text in ((XMP_KEYWORD, metadata.xmp), (COMMENT_KEYWORDS[0], comment)):
        if text:  # neither compressed nor translated
            chunks.append((b"iTXt", keyword + bytes(5) + text))
    return chunks


def _build_implied_profile(chunks: dict[bytes, bytes]) -> bytes | None:
    """Return the ICC profile equivalent to gAMA and cHRM, or None if it is approximately sRGB."""
    if b"sRGB" in chunks or not (
        exponent := int.from_bytes(chunks.get(b"gAMA", b"")) / FIXED_POINT_SCALE
    ):
        return None
    chromaticities = icc.SRGB_CHROMATICITIES
    if len(chrm_data := chunks.get(b"cHRM", b"")) == 32:
        chromaticities = tuple(
            value / FIXED_POINT_SCALE for value in struct.unpack(">8I", chrm_data)
        )
    if np.allclose((exponent, *chromaticities), (1 / 2.2, *icc.SRGB_CHROMATICITIES), atol=0.01):
        return None
    with suppress(imagecodecs.CmsError):  # invalid chromaticities
        return icc.build_profile(chromaticities, 1 / exponent)
    return None


def _parse_field(name: bytes, data: bytes) -> tuple[str | None, Any]:
    keyword, _, payload = data.partition(b"\0")
    if name == b"eXIf":
        return "exif", data
    if name == b"iCCP":
        return "icc", _decompress_data(payload[1:])
    if name == b"cICP":
        return "cicp", Cicp(*struct.unpack_from("BB", data))
    if name == b"pHYs":
        horizontal, vertical, is_metric = struct.unpack(">IIB", data)
        if is_metric and horizontal and vertical:
            return "resolution", (horizontal * METERS_PER_INCH, vertical * METERS_PER_INCH)
    if name in (b"tEXt", b"zTXt", b"iTXt"):
        if keyword == XMP_KEYWORD:
            return "xmp", _decode_text(name, payload).encode()
        if keyword in COMMENT_KEYWORDS:
            return "comment", _decode_text(name, payload)
    return None, None


def _decode_text(name: bytes, payload: bytes) -> str:
    if name == b"iTXt":
        _, _, text = payload[2:].split(b"\0", 2)  # skip the language and the translated keyword
        return (_decompress_data(text) if payload[0] else text).decode()
    return (_decompress_data(payload[1:]) if name == b"zTXt" else payload).decode("latin-1")


def _decompress_data(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, MAX_INFLATED_BYTES)
