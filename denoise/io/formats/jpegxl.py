"""JPEG XL, through libjxl. The boxes around the codestream are parsed here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from imagecodecs import JPEGXL

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import SIGNATURE_DROPPED_NOTE, boxes, exif, icc
from denoise.io.layout import UPRIGHT_ORIENTATION, orient_plane
from denoise.io.model import (
    SRGB,
    Cicp,
    ImageFile,
    Metadata,
    Source,
    WriteOptions,
    make_integer_encoding,
)

CODESTREAM_SIGNATURE = b"\xff\x0a"
HEADER_BOXES = [(b"JXL ", b"\r\n\x87\n"), (b"ftyp", b"jxl \0\0\0\0jxl ")]
EXIF, XMP, BROTLI, GAIN_MAP = b"Exif", b"xml ", b"brob", b"jhgm"
# jbrd reconstructs a JPEG from the input's codestream.
KNOWN_BOXES = (b"ftyp", b"free", b"jbrd", EXIF, XMP, GAIN_MAP)
EFFORT = 5  # of 10
# JPEG XL's enumerated primaries by H.273 code point, all with a D65 white point.
PRIMARIES = {1: JPEGXL.PRIMARIES.SRGB, 9: JPEGXL.PRIMARIES.BT2100, 12: JPEGXL.PRIMARIES.P3}
TRANSFERS = (1, 8, 13, 16, 17, 18)  # those that are numbered as in H.273


@dataclass(frozen=True)
class _Native:
    gain_map: list[boxes.Box]


def read_file(source: Source) -> ImageFile[_Native]:
    data = source.path.read_bytes()
    boxes_by_type = (
        {}
        if data.startswith(CODESTREAM_SIGNATURE)
        else dict(map(_decompress_box, boxes.unpack_boxes(data)))
    )
    info = imagecodecs.jpegxl_info(data)
    extra_channels = [channel.name for channel in info["extrachannels"] or ()]
    if info["frames"] > 1 or extra_channels not in ([], ["ALPHA"]):
        raise NotImplementedError(f"frame_count={info['frames']}, extra_channels={extra_channels}")
    height, width, sample_count = (*info["shape"], 1)[:3]
    shape, dtype = (height, width, sample_count), info["dtype"]
    image = build_photo_image(
        shape,
        SampleEncoding(dtype)
        if dtype.kind == "f"
        else make_integer_encoding(info["bitspersample"]),
        lambda _: imagecodecs.jpegxl_decode(data).reshape(shape),
    )
    exif_box, cicp = boxes_by_type.get(EXIF, b""), _parse_cicp(info)
    metadata = exif.build_photo_metadata(
        exif=exif_box[4 + int.from_bytes(exif_box[:4]) :],
        icc=None if cicp == SRGB else info["iccprofile"],
        xmp=boxes_by_type.get(XMP),
    )
    orientation, gain_map = (
        int(imagecodecs.jpegxl_info(data, keeporientation=True)["orientation"]),
        [],
    )
    if GAIN_MAP in boxes_by_type:
        gain_map = [(GAIN_MAP, _orient_gain_map(boxes_by_type[GAIN_MAP], orientation))]
    return ImageFile(
        images=[image],
        metadata=replace(exif.reset_orientation(metadata), cicp=None if cicp == SRGB else cicp),
        decoded_orientation=orientation,
        native=_Native(gain_map),
        change_notes=[
            SIGNATURE_DROPPED_NOTE
            if box_type == boxes.C2PA
            else f"dropped: the {box_type.decode('latin-1')} box"
            for box_type in boxes_by_type
            if not box_type.lower().startswith(b"jxl") and box_type not in KNOWN_BOXES
        ],
        native_only_metadata=["the gain map"] if gain_map else [],
    )


def write_file(file: BinaryIO, contents: ImageFile[_Native], options: WriteOptions) -> None:
    metadata, encoded = contents.metadata, _encode_image(contents, options.quality)
    output_boxes = (
        [*HEADER_BOXES, (b"jxlc", encoded)]
        if encoded.startswith(CODESTREAM_SIGNATURE)
        else boxes.unpack_boxes(encoded)
    )
    output_boxes = [box for box in output_boxes if box[0] not in (EXIF, XMP, BROTLI)]
    output_boxes += [(EXIF, bytes(4) + metadata.exif)] if metadata.exif else []
    output_boxes += [(XMP, metadata.xmp)] if metadata.xmp else []
    file.write(
        boxes.pack_boxes(output_boxes + (contents.native.gain_map if contents.native else []))
    )


def _decompress_box(box: boxes.Box) -> boxes.Box:
    box_type, content = box
    return (
        (content[:4], bytes(imagecodecs.brotli_decode(content[4:]))) if box_type == BROTLI else box
    )


def _parse_cicp(info: Mapping[str, Any]) -> Cicp | None:
    """Return the code points of an enumerated colour space, or None if it needs a profile."""
    code_points = {primaries: code_point for code_point, primaries in PRIMARIES.items()}
    primaries = code_points.get(info["primaries"] or JPEGXL.PRIMARIES.SRGB)  # grey has none
    if primaries and info["transfer"] in TRANSFERS and info["whitepoint"] == JPEGXL.WHITE_POINT.D65:
        return Cicp(primaries, int(info["transfer"]))
    return None


def _orient_gain_map(bundle: bytes, orientation: int) -> bytes:
    """Return a `jhgm` box's content for an image to which `orientation` has been applied."""
    if orientation == UPRIGHT_ORIENTATION:
        return bundle
    offset = 1  # after the version: the metadata, colour encoding and profile, with their sizes
    for field_size in (2, 1, 4):
        offset += field_size + int.from_bytes(bundle[offset : offset + field_size])
    info = imagecodecs.jpegxl_info(bundle[offset:], keeporientation=True)
    if info["orientation"] != UPRIGHT_ORIENTATION:
        return bundle
    plane = orient_plane(imagecodecs.jpegxl_decode(bundle[offset:]), orientation).copy()
    encoded = imagecodecs.jpegxl_encode(plane, bitspersample=info["bitspersample"])
    return bundle[:offset] + bytes(encoded)


def _build_color_options(metadata: Metadata, color_space: str) -> dict[str, Any]:
    cicp = metadata.cicp or SRGB
    is_enumerated = cicp.primaries in PRIMARIES and cicp.transfer in TRANSFERS
    if not (metadata.cicp and is_enumerated) and (
        profile := metadata.icc or (metadata.cicp and icc.build_cicp_profile(cicp))
    ):
        return {"iccprofile": icc.match_color_space(profile, color_space)}
    if not is_enumerated:
        raise DenoiseError(f"JPEG XL can't hold the colour space {cicp}; write .png")
    return {"primaries": PRIMARIES[cicp.primaries], "transfer": cicp.transfer}


def _encode_image(contents: ImageFile, quality: int | None) -> bytes:
    """Encode losslessly unless `quality` is below 100."""
    (image,) = contents.images
    plane = np.ascontiguousarray(image.read(0))
    is_lossless = quality in (None, 100)
    return bytes(
        imagecodecs.jpegxl_encode(
            plane if plane.shape[2] > 1 else plane[..., 0],
            None if is_lossless else quality,
            lossless=is_lossless,
            effort=EFFORT,
            photometric="rgb" if image.color_space == "rgb" else "gray",
            hasalpha=image.alpha_index is not None,
            frames=False,
            bitspersample=image.encoding.maximum and image.encoding.maximum.bit_length(),
            **_build_color_options(contents.metadata, image.color_space),
        )
    )


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_file=write_file)
