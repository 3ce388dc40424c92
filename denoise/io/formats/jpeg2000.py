"""JPEG 2000, through OpenJPEG. The codestream is replaced, and the boxes around it are copied."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import BinaryIO
from uuid import UUID

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import CODESTREAM_SUFFIXES, SIGNATURE_DROPPED_NOTE, boxes, exif
from denoise.io.model import ImageFile, Source, WriteOptions, make_integer_encoding

CODESTREAM_SIGNATURE, CODESTREAM_BOX, HEADER_BOX = b"\xff\x4f", b"jp2c", b"jp2h"
XMP_UUID = UUID("be7acfcb-97a9-42e8-9c71-999491e3afac").bytes
GEOTIFF_UUID, GML_LABEL = UUID("b14bf8bd-083d-4b43-a5ae-8cd7d5a6ce03").bytes, b"gml.data"
EXIF_UUID = b"JpgTiffExif->JP2"
STRUCTURAL_BOXES = (b"jP  ", b"ftyp", b"rreq", HEADER_BOX, CODESTREAM_BOX)
CMYK, SRGB, GRAY = 12, 16, 17  # enumerated colour spaces
SIZ_SEGMENT = struct.Struct(">8xIIII16xHB")  # far corner, origin, component count and depth
ALPHA, PREMULTIPLIED = 1, 2  # channel types in the cdef box
SIGNED_FLAG = 0x80


@dataclass(frozen=True)
class _Native:
    boxes: list[boxes.Box]  # empty for a bare codestream
    encoding: SampleEncoding


def read_file(source: Source) -> ImageFile[_Native]:
    data = source.path.read_bytes()
    file_boxes = [] if data.startswith(CODESTREAM_SIGNATURE) else boxes.unpack_boxes(data)
    boxes_by_type = dict(reversed(file_boxes))
    header = dict(reversed(boxes.unpack_boxes(boxes_by_type.get(HEADER_BOX, b""))))
    color_box = header.get(b"colr", b"\1\0\0")
    enumerated_space = int.from_bytes(color_box[3:7]) if color_box[0] == 1 else 0
    if b"pclr" in header or enumerated_space not in (0, CMYK, SRGB, GRAY):
        # Only the complete file decodes to RGB, which invalidates its header boxes.
        plane = np.atleast_3d(imagecodecs.jpeg2k_decode(data, planar=False))
        image = _build_image(plane.shape, SampleEncoding(plane.dtype), lambda _: plane, header={})
        retained_boxes = []
    else:
        image = _open_codestream(
            boxes_by_type.get(CODESTREAM_BOX, data), header, is_cmyk=enumerated_space == CMYK
        )
        retained_boxes = [box for box in file_boxes if box[0] != boxes.C2PA]
    uuids = {content[:16]: content[16:] for box_type, content in file_boxes if box_type == b"uuid"}
    other_boxes = uuids.keys() - {XMP_UUID, EXIF_UUID} or boxes_by_type.keys() - {
        *STRUCTURAL_BOXES,
        b"uuid",
    }
    profile = color_box[3:] if color_box[0] > 1 and retained_boxes else None
    return ImageFile(
        images=[image],
        metadata=exif.build_photo_metadata(
            exif=uuids.get(EXIF_UUID), icc=profile, xmp=uuids.get(XMP_UUID)
        ),
        native=_Native(retained_boxes, image.encoding),
        lossy=not imagecodecs.jpeg2k_info(data)["reversible"],
        is_calibrated=GEOTIFF_UUID in uuids or GML_LABEL in boxes_by_type.get(b"asoc", b""),
        substitute_suffix=".tif" if file_boxes and not retained_boxes else None,
        change_notes=[SIGNATURE_DROPPED_NOTE] if boxes.C2PA in boxes_by_type else [],
        native_only_metadata=["JPEG 2000's other boxes, such as georeferencing"]
        if other_boxes
        else [],
    )


def write_file(file: BinaryIO, contents: ImageFile[_Native], options: WriteOptions) -> None:
    (image,), native = contents.images, contents.native
    is_bare = options.suffix in CODESTREAM_SUFFIXES
    retained_boxes = native.boxes if native and not is_bare else []
    plane, bit_depth = image.read(0), int(image.encoding.limits[1]).bit_length()
    encoded = imagecodecs.jpeg2k_encode(
        np.ascontiguousarray(plane if plane.shape[2] > 1 else plane[..., 0]),
        codecformat="j2k" if is_bare or retained_boxes else "jp2",
        bitspersample=bit_depth + (image.encoding.dtype.kind == "i"),
        planar=False,
        reversible=True,
        mct=image.color_space == "rgb",
    )
    if native is None or not retained_boxes:
        file.write(encoded)
        return
    codestream = bytes(encoded)
    replacements = {CODESTREAM_BOX: codestream}
    if image.encoding != native.encoding:
        header = boxes.unpack_boxes(dict(retained_boxes)[HEADER_BOX])
        depth_field = bytes([SIZ_SEGMENT.unpack_from(codestream)[-1]])
        header = [
            (
                box_type,
                content[:10] + depth_field + content[11:] if box_type == b"ihdr" else content,
            )
            for box_type, content in header
        ]
        replacements[HEADER_BOX] = boxes.pack_boxes(header)
    file.write(
        boxes.pack_boxes(
            (box_type, replacements.get(box_type, content)) for box_type, content in retained_boxes
        )
    )


def _open_codestream(codestream: bytes, header: dict[bytes, bytes], *, is_cmyk: bool) -> Image:
    """Return an image that decodes without the boxes, so that no profile alters the samples."""
    right, bottom, left, top, sample_count, depth_field = SIZ_SEGMENT.unpack_from(codestream)
    components = codestream[SIZ_SEGMENT.size - 1 :][: 3 * sample_count]
    if components != bytes([depth_field, 1, 1]) * sample_count:
        raise NotImplementedError("components with different bit depths or subsampling")
    shape = (bottom - top, right - left, sample_count)

    def read_plane(_: int) -> NDArray:
        return imagecodecs.jpeg2k_decode(codestream, planar=False).reshape(shape)

    encoding = make_integer_encoding(
        depth_field % SIGNED_FLAG + 1, signed=depth_field >= SIGNED_FLAG
    )
    image = _build_image(shape, encoding, read_plane, header=header)
    return replace(image, color_space="cmyk") if is_cmyk and sample_count >= 4 else image


def _build_image(
    shape: tuple[int, int, int],
    encoding: SampleEncoding,
    read_plane: Callable[[int], NDArray],
    *,
    header: dict[bytes, bytes],
) -> Image:
    """Return an image that is RGB if it has 3 or 4 samples, unless `header` declares grey.

    The `cdef` box in `header` identifies the alpha channel.
    """
    sample_count, declares_gray = shape[2], header.get(b"colr", b"")[3:7] == GRAY.to_bytes(4)
    channels = list(struct.iter_unpack(">HHH", header.get(b"cdef", bytes(2))[2:]))
    if any(
        channel_type == 0 and color_number not in (0, channel_index + 1)
        for channel_index, channel_type, color_number in channels
    ):
        raise NotImplementedError("the cdef box reorders the colour channels")
    alpha_channels = [
        (channel_index, channel_type == PREMULTIPLIED)
        for channel_index, channel_type, _ in channels
        if channel_type in (ALPHA, PREMULTIPLIED)
    ]
    alpha, premultiplied = alpha_channels[0] if alpha_channels else (None, False)
    color_space = "rgb" if sample_count in (3, 4) and not declares_gray else "grey"
    return Image(
        plane_shape=shape,
        encoding=encoding,
        read=read_plane,
        color_space=color_space,
        alpha_index=alpha,
        premultiplied=premultiplied,
    )


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_file=write_file)
