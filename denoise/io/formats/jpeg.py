"""JPEG and multi-picture JPEG. libjpeg-turbo codes the pixels; metadata segments are copied."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import (
    PREVIEW_DROPPED_NOTE,
    SIGNATURE_DROPPED_NOTE,
    exif,
    jpeg_maps,
    jpeg_pixels,
)
from denoise.io.formats import jpeg_segments as markers
from denoise.io.formats.jpeg_segments import (
    ADOBE,
    APP0,
    APP1,
    APP2,
    APP14,
    COMMENT,
    JFIF,
    MPF,
    START_OF_IMAGE,
    JpegImage,
)
from denoise.io.model import ImageFile, Source, WriteOptions, make_integer_encoding

MAX_SIZE_RATIO = 1.3  # output size over input size, unless --quality is given
MIN_BUDGET_BYTES = 2**12  # for the coded pixels, however small the input is
MAP_QUALITY = 98
COLOR_SPACES = {1: "grey", 3: "rgb", 4: "cmyk"}
# Image classes in the multi-picture index. Other images, such as HDR gain maps, are not denoised.
CLASS_MASK, PREVIEW, VIEW, PRIMARY = 0xFF0000, 0x010000, 0x020000, 0x030000
MAX_PIXELS_PER_BYTE = 8 * 64  # Huffman coding takes at least 1 bit per 8×8 block
PIXEL_COUNT_ALLOWANCE = 2**24  # always accepted; arithmetic coding of a flat image takes less
MAP_PATTERN = re.compile(rb"hdrgm|GainMap|iso:ts:21496|AuxiliaryImage|[Dd]epth")
DEPENDENCY_FLAGS = 0xC0000000  # mark an image that has, or is, a preview


@dataclass(frozen=True)
class _IndexEntry:
    """An image in the file, with its attributes in the multi-picture index."""

    attributes: int
    jpeg_image: JpegImage
    passthrough_bytes: bytes | None = None  # set if the image is copied instead of denoised


@dataclass(frozen=True)
class _Native:
    entries: list[_IndexEntry]
    trailer: bytes  # a motion photo's video, or vendor data


def read_file(source: Source) -> ImageFile[_Native]:
    jpeg = source.path.read_bytes()
    primary = markers.parse_jpeg(jpeg)
    (attributes, _), *secondary_images = markers.list_indexed_images(primary) or [(0, 0)]
    entries, end = [_IndexEntry(attributes, primary)], primary.end
    for attributes, start in secondary_images:
        if attributes & CLASS_MASK == VIEW and start >= len(jpeg):
            raise EOFError(f"the view at byte {start:,} is missing")
        if start < primary.end or not jpeg.startswith(START_OF_IMAGE, start):
            continue  # editors keep the index but drop the secondary images
        jpeg_image = markers.parse_jpeg(jpeg, start)
        end = max(end, jpeg_image.end)
        if attributes & CLASS_MASK != PREVIEW:
            is_view = attributes & CLASS_MASK == VIEW or _is_unmarked_view(jpeg_image, primary)
            passthrough_bytes = None if is_view else jpeg[start : jpeg_image.end]
            entries.append(_IndexEntry(attributes, jpeg_image, passthrough_bytes))
    metadata, native_metadata = markers.extract_metadata(
        replace(primary, segments=_filter_segments(primary))
    )
    is_signed = markers.strip_signature(primary.segments) != primary.segments
    trailer = jpeg[end:]
    unpadded_trailer = trailer.lstrip(b"\0")
    has_trailing_preview = (
        unpadded_trailer.startswith(START_OF_IMAGE)
        and b"Container" not in (metadata.xmp or b"")
        and not MAP_PATTERN.search(unpadded_trailer[: markers.MAX_SEGMENT_BYTES])
    )
    if has_trailing_preview or not unpadded_trailer:
        trailer = b""
    changes = [SIGNATURE_DROPPED_NOTE] if is_signed else []
    if (
        has_trailing_preview
        or markers.has_other_previews(primary.segments)
        or any(
            flags & CLASS_MASK == PREVIEW and start < len(jpeg) for flags, start in secondary_images
        )
    ):
        changes.append(PREVIEW_DROPPED_NOTE)
    if trailer or any(entry.passthrough_bytes for entry in entries):
        native_metadata.append("the attached gain map, depth map or video")
    images = [
        _build_image(source, entry.jpeg_image) for entry in entries if not entry.passthrough_bytes
    ]
    if len(images) > 1:
        images = [
            replace(image, name=f"view {view_number}")
            for view_number, image in enumerate(images, start=1)
        ]
    return ImageFile(
        images=images,
        metadata=metadata,
        native=_Native(entries, trailer),
        lossy=not primary.lossless,
        change_notes=changes,
        native_only_metadata=native_metadata,
    )


def write_file(file: BinaryIO, contents: ImageFile[_Native], options: WriteOptions) -> None:
    native = contents.native
    if native is None:
        encoded = _encode_with_maps(contents, options)
        attributes = [PRIMARY] + [0] * len(contents.layers)
    else:
        images, encoded = iter(contents.images), []
        for entry in native.entries:
            segments = _filter_segments(entry.jpeg_image)
            if len(native.entries) == 1:
                segments = [segment for segment in segments if not segment[1].startswith(MPF)]
            encoded.append(
                entry.passthrough_bytes
                or _encode_image(next(images), segments, options, entry.jpeg_image)
            )
        attributes = [entry.attributes for entry in native.entries]
    if len(encoded) > 1:
        encoded[0] = _rewrite_index(encoded, attributes)
    file.writelines([*encoded, native.trailer if native else b""])


def _is_unmarked_view(jpeg_image: JpegImage, primary: JpegImage) -> bool:
    """Return whether an image without a class is a view, as Pillow writes them, and not a map."""
    return jpeg_image.shape == primary.shape and not any(
        MAP_PATTERN.search(data) for _, data in jpeg_image.segments
    )


def _filter_segments(jpeg_image: JpegImage) -> list[markers.Segment]:
    return markers.strip_signature(markers.strip_previews(jpeg_image.segments))


def _build_image(source: Source, jpeg_image: JpegImage) -> Image:
    if jpeg_image.shape[2] not in COLOR_SPACES:
        raise DenoiseError(
            f"JPEG with {jpeg_image.shape[2]} channels is not supported; save it as TIFF"
        )
    color_space = COLOR_SPACES[jpeg_image.shape[2]]

    def read_plane(_: int) -> NDArray:
        jpeg = source.path.read_bytes()[jpeg_image.start : jpeg_image.end]
        if (
            jpeg_image.shape[0] * jpeg_image.shape[1]
            > MAX_PIXELS_PER_BYTE * len(jpeg) + PIXEL_COUNT_ALLOWANCE
        ):
            # libjpeg would fill the missing blocks with grey.
            raise EOFError(f"{len(jpeg):,} bytes are too few for shape {jpeg_image.shape}")
        plane = None
        if jpeg_image.bits == 8 and not jpeg_image.lossless:
            plane = jpeg_pixels.decode_jpeg_strict(
                jpeg, "GRAY" if color_space == "grey" else color_space
            )
        if plane is None:
            plane = imagecodecs.jpeg8_decode(jpeg).reshape(jpeg_image.shape)
        # Adobe's CMYK is inverted: 255 means no ink.
        return np.invert(plane, out=plane) if color_space == "cmyk" else plane

    encoding = make_integer_encoding(jpeg_image.bits)
    return Image(
        plane_shape=jpeg_image.shape,
        encoding=encoding,
        read=read_plane,
        color_space=color_space,
        quantizer_step=jpeg_image.quantizer_step,
    )


def _encode_image(
    image: Image,
    segments: list[markers.Segment],
    options: WriteOptions,
    original: JpegImage | None = None,
) -> bytes:
    """Encode `image` with `segments`. `original` sets losslessness, size limit and thumbnail."""
    plane, peak = image.read(0), image.encoding.limits[1]
    if original:
        segments = _replace_thumbnail(
            segments, original, partial(jpeg_pixels.encode_thumbnail, plane, peak=peak)
        )
    segments = [*segments, (COMMENT, options.history.encode()[: markers.MAX_SEGMENT_BYTES])]
    samples, bit_depth = ~plane if image.color_space == "cmyk" else plane, int(peak).bit_length()
    if original and original.lossless:
        encoded = jpeg_pixels.encode_lossless_jpeg(samples, bits=bit_depth)
    elif original and options.quality is None:
        budget_bytes = MAX_SIZE_RATIO * (original.end - original.start) - len(
            markers.pack_segments(segments)
        )
        encoded = jpeg_pixels.encode_with_size_limit(
            samples,
            max(budget_bytes, MIN_BUDGET_BYTES),
            bits=bit_depth,
            subsampling=original.subsampling,
        )
    else:
        quality = options.quality or jpeg_pixels.DEFAULT_QUALITY
        encoded = jpeg_pixels.encode_jpeg(samples, bits=bit_depth, quality=quality)
    return _insert_segments(encoded, segments)


def _replace_thumbnail(
    segments: list[markers.Segment], original: JpegImage, encode_preview: Callable[[int], bytes]
) -> list[markers.Segment]:
    """Return `segments` with a regenerated EXIF thumbnail if `original` had one."""
    for exif_data in original.find_payloads(APP1, exif.EXIF_PREFIX)[:1]:
        max_bytes = markers.MAX_SEGMENT_BYTES - len(exif.EXIF_PREFIX)
        old_segment = (APP1, exif.EXIF_PREFIX + exif.strip_exif_preview(exif_data))
        new_segment = (
            APP1,
            exif.EXIF_PREFIX
            + exif.replace_exif_preview(exif_data, encode_preview, max_bytes=max_bytes),
        )
        segments = [new_segment if segment == old_segment else segment for segment in segments]
    return segments


def _encode_with_maps(contents: ImageFile, options: WriteOptions) -> list[bytes]:
    """Encode a converted image, followed by its gain map, depth map and other layers."""
    segments, encoded_maps = markers.build_segments(contents.metadata), []
    for layer in contents.layers:
        metadata = contents.map_metadata[layer.name]
        encoded = jpeg_pixels.encode_jpeg(layer.read(0), quality=MAP_QUALITY)
        encoded_maps.append(_insert_segments(encoded, jpeg_maps.build_map_segments(metadata)))
        if len(encoded_maps) == 1:
            segments = jpeg_maps.build_primary_segments(
                contents.metadata, metadata, len(encoded_maps[0])
            )
            segments.append(markers.create_index(1 + len(contents.layers)))
    return [_encode_image(contents.images[0], segments, options), *encoded_maps]


def _insert_segments(encoded: bytes, segments: list[markers.Segment]) -> bytes:
    """Insert `segments` into `encoded`, except those that contradict its colour encoding."""
    # The encoder starts with Adobe's segment for RGB and CMYK, and with JFIF's otherwise.
    body_offset = len(START_OF_IMAGE) + 2 + int.from_bytes(encoded[4:6])
    encoder_segments = [(encoded[3], encoded[6:body_offset])]
    output_segments = [
        (marker, data) for marker, data in segments if marker != APP14 or not data.startswith(ADOBE)
    ]
    if encoded[3] == APP14:
        output_segments = [
            (marker, data)
            for marker, data in output_segments
            if marker != APP0 or not data.startswith(JFIF)
        ] + encoder_segments
    elif not any(data.startswith((JFIF, exif.EXIF_PREFIX)) for _, data in output_segments):
        output_segments = encoder_segments + output_segments
    return START_OF_IMAGE + markers.pack_segments(output_segments) + encoded[body_offset:]


def _rewrite_index(encoded: list[bytes], attributes: list[int]) -> bytes:
    """Return the first encoded image, with the size and offset of every image in its index."""
    primary = markers.parse_jpeg(encoded[0])
    entries, position = [], 0
    for data, flags in zip(encoded, attributes, strict=True):
        offset = position and position - primary.index_offset
        entries.append((flags & ~DEPENDENCY_FLAGS, len(data), offset))
        position += len(data)
    index = primary.find_payloads(APP2, MPF)[0]
    return encoded[0].replace(index, markers.update_index(index, entries), 1)


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_file=write_file)
