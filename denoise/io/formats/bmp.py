"""BMP. Pillow reads it. The writer is custom, since Pillow's drops alpha and the ICC profile."""

import struct
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import BmpImagePlugin

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import BILEVEL_ERROR_MESSAGE
from denoise.io.formats.palette import format_palette_note, is_gray
from denoise.io.limits import check_plane_size
from denoise.io.model import ImageFile, Metadata, Source, WriteOptions, to_pixels_per_meter

FILE_HEADER = struct.Struct("<2sIII")  # signature, size, reserved, offset of the pixels
# Header size, width, height, planes, bits per pixel, compression, pixel bytes, pixels per metre
# (x and y), and the counts of used and important colours.
INFO_HEADER = struct.Struct("<IiiHHIIiiII")
# Version 5 adds masks; colour space, end points, gammas and intent; profile offset and size.
V5_EXTENSION = struct.Struct("<16s56sIII")
BGRA_MASKS = struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
BI_RGB, BI_BITFIELDS = 0, 3
LCS_SRGB, PROFILE_EMBEDDED = b"BGRs", b"DEBM"
PERCEPTUAL_INTENT = struct.pack("<I", 4)


@dataclass(frozen=True)
class _Native:
    color_space: bytes | None  # of a version 4 or 5 header
    # The fourth byte of 32-bit pixels without masks. Viewers ignore it, but some programs store
    # alpha there, so it is copied and has no effect on denoising.
    padding: NDArray | None


def read_file(source: Source) -> ImageFile[_Native]:
    with source.path.open("rb") as file:
        *_, pixel_offset = FILE_HEADER.unpack(file.read(FILE_HEADER.size))
        header_size = int.from_bytes(file.read(4), "little")
        header = (header_size.to_bytes(4, "little") + file.read(header_size - 4)).ljust(124, b"\0")
        _, color_space, profile_offset, profile_size, _ = V5_EXTENSION.unpack_from(
            header, INFO_HEADER.size
        )
        file.seek(FILE_HEADER.size + profile_offset)
        icc = file.read(profile_size) if color_space.startswith(PROFILE_EMBEDDED) else None
    with BmpImagePlugin.BmpImageFile(source.path) as pillow_image:
        if pillow_image.mode == "1":
            raise DenoiseError(BILEVEL_ERROR_MESSAGE)
        check_plane_size(
            pillow_image.height, pillow_image.width, 4 * pillow_image.height * pillow_image.width
        )
        _, width, height, _, bits_per_pixel, compression, *_ = INFO_HEADER.unpack_from(header)
        is_padded = header_size >= INFO_HEADER.size and (bits_per_pixel, compression) == (
            32,
            BI_RGB,
        )
        changes, padding = [], None
        if is_padded:
            plane, padding = _read_padded_pixels(source, pixel_offset, height, width)
        elif pillow_image.mode == "P":
            is_gray_palette = is_gray(np.reshape(pillow_image.getpalette() or [], (-1, 3)))
            plane = np.atleast_3d(
                np.asarray(pillow_image.convert("L" if is_gray_palette else "RGB"))
            )
            changes.append(format_palette_note("grey" if is_gray_palette else "rgb"))
        else:
            plane = np.atleast_3d(np.asarray(pillow_image))
        dpi = pillow_image.info.get("dpi", (0, 0))
    if header_size >= INFO_HEADER.size and bits_per_pixel == 16:
        changes.append("16-bit packed colour widened to 8 bits a channel")
    return ImageFile(
        images=[build_photo_image(plane.shape, SampleEncoding(plane.dtype), lambda _: plane)],
        metadata=Metadata(icc=icc, resolution=dpi if min(dpi) > 0 else None),
        native=_Native(color_space if header_size > 64 else None, padding),
        change_notes=changes,
        native_only_metadata=["the unused fourth byte"]
        if padding is not None and np.ptp(padding)
        else [],
    )


def write_file(file: BinaryIO, contents: ImageFile[_Native], options: WriteOptions) -> None:
    native = contents.native or _Native(None, None)
    rows = _pack_rows(contents.images[0].read(0), native.padding)
    height, width, sample_count = rows.shape
    row_padding = -width * sample_count % 4
    pixel_bytes = height * (width * sample_count + row_padding)
    has_masks, icc = sample_count == 4 and native.padding is None, contents.metadata.icc or b""
    has_extension = has_masks or icc or native.color_space
    header_size = INFO_HEADER.size + (V5_EXTENSION.size if has_extension else 0)
    gray_palette = (
        bytes(np.outer(range(256), [1, 1, 1, 0]).astype(np.uint8)) if sample_count == 1 else b""
    )
    pixel_offset = FILE_HEADER.size + header_size + len(gray_palette)
    if pixel_offset + pixel_bytes + len(icc) >= 2**32:
        raise DenoiseError("BMP holds at most 4 GB; write .tif")
    density = to_pixels_per_meter(contents.metadata.resolution or (0, 0))
    layout = (1, 8 * sample_count, BI_BITFIELDS if has_masks else BI_RGB, pixel_bytes)
    file.write(FILE_HEADER.pack(b"BM", pixel_offset + pixel_bytes + len(icc), 0, pixel_offset))
    file.write(
        INFO_HEADER.pack(header_size, width, height, *layout, *density, len(gray_palette) // 4, 0)
    )
    if has_extension:
        color_space = (
            native.color_space
            or (PROFILE_EMBEDDED if icc else LCS_SRGB) + bytes(48) + PERCEPTUAL_INTENT
        )
        profile_offset = pixel_offset + pixel_bytes - FILE_HEADER.size if icc else 0
        file.write(V5_EXTENSION.pack(BGRA_MASKS, color_space, profile_offset, len(icc), 0))
    file.write(gray_palette)
    scanlines = rows.reshape(height, -1)
    file.write((np.pad(scanlines, [(0, 0), (0, row_padding)]) if row_padding else scanlines).data)
    file.write(icc)


def _read_padded_pixels(
    source: Source, pixel_offset: int, height: int, width: int
) -> tuple[NDArray, NDArray]:
    """Return the RGB plane of a 32-bit file, and the fourth bytes that Pillow would discard."""
    rows = source.read_array(pixel_offset, np.dtype("uint8"), (abs(height), width, 4))
    rows = rows[:: -1 if height > 0 else 1]
    return np.take(rows, [2, 1, 0], axis=2), rows[..., 3].copy()


def _pack_rows(plane: NDArray, padding: NDArray | None) -> NDArray:
    """Return the pixels in BMP's layout: bottom row first, in BGR or BGRA order."""
    sample_order = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[plane.shape[2]]
    rows = np.zeros((*plane.shape[:2], len(sample_order) if padding is None else 4), np.uint8)
    if padding is not None:
        rows[..., 3] = padding[::-1]
    for output_index, input_index in enumerate(sample_order):
        rows[..., output_index] = plane[::-1, :, input_index]
    return rows


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_file=write_file)
