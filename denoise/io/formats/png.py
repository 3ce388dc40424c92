"""PNG and APNG. libpng codes the pixels; ancillary chunks are copied."""

import struct
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import COLOR_SPACES, Image, build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import BILEVEL_ERROR_MESSAGE, SIGNATURE_DROPPED_NOTE, png_metadata
from denoise.io.formats.exif import has_exif_preview
from denoise.io.formats.palette import format_palette_note, is_gray
from denoise.io.formats.png_metadata import Chunk
from denoise.io.model import Animation, ImageFile, Source, WriteOptions

SIGNATURE = b"\x89PNG\r\n\x1a\n"
GRAY, RGB, PALETTE = 0, 2, 3
SAMPLE_COUNTS = {GRAY: 1, RGB: 3, PALETTE: 3, 4: 2, 6: 4}  # by colour type, once decoded
PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
# Chunks marked unsafe to copy depend on the pixels; these remain valid after denoising.
PRESERVED_CHUNKS = (
    *(b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"mDCV", b"cLLI", b"bKGD", b"sBIT", b"sPLT"),
    *(b"tIME", b"sCAL", b"pCAL", b"sTER"),
)
PILLOW_MODES = ("L", "LA", "RGB", "RGBA")  # by sample count
C2PA = b"caBX"
SAFE_TO_COPY_BIT = 0x20  # in the last letter of a chunk's name


@dataclass(frozen=True)
class _Native:
    """The ancillary chunks, converted to describe the decoded planes."""

    leading_chunks: list[Chunk]  # before IDAT
    trailing_chunks: list[Chunk]  # after IDAT, where viewers treat some chunks differently
    dtype: np.dtype


def read_file(source: Source) -> ImageFile[_Native]:
    chunks = [
        (name, b"" if name in (b"IDAT", b"fdAT") else bytes(data))
        for name, data in _iter_chunks(source.path.read_bytes(), verify=True)
    ]
    chunks_by_name, names = dict(reversed(chunks)), [name for name, _ in chunks]
    bit_depth, color_type = chunks_by_name[b"IHDR"][8:10]
    if bit_depth == 1 and color_type == GRAY:
        raise DenoiseError(BILEVEL_ERROR_MESSAGE)
    gray_scale_factor = 255 // (2**bit_depth - 1) if bit_depth < 8 and color_type == GRAY else 1
    palette = None
    if color_type == PALETTE:
        palette = np.frombuffer(chunks_by_name[b"PLTE"], np.uint8).reshape(-1, 3)
    idat_index = names.index(b"IDAT")
    images, animation = (
        [_build_still_image(source, chunks_by_name, palette, gray_scale_factor)],
        None,
    )
    if b"acTL" in chunks_by_name:
        has_fallback = b"fcTL" not in names[:idat_index]
        if not has_fallback and chunks_by_name[b"fcTL"][4:12] != chunks_by_name[b"IHDR"][:8]:
            raise ValueError("the first frame does not have the size that the header declares")
        images, animation = _read_animation(source, images[0], has_fallback=has_fallback)
    image = images[0]
    changes = [] if palette is None else [format_palette_note(image.color_space)]
    if gray_scale_factor > 1:
        changes.append(f"{bit_depth}-bit grey widened to 8 bits, 0 to 255")
    if C2PA in chunks_by_name:
        changes.append(SIGNATURE_DROPPED_NOTE)
    # hIST counts the palette's entries, and iDOT locates the compressed data.
    ignored_names = (*PIXEL_CHUNKS, C2PA, b"hIST", b"iDOT")
    changes += [
        f"dropped: the {name.decode('latin-1')} chunk, which is marked as depending on the pixels"
        for name in dict.fromkeys(names)
        if name not in ignored_names and not _is_copied(name)
    ]
    leading_chunks, trailing_chunks = (
        [
            _convert_chunk(chunk, palette, gray_scale_factor, image)
            for chunk in chunk_group
            if _is_copied(chunk[0])
        ]
        for chunk_group in (chunks[:idat_index], chunks[idat_index:])
    )
    metadata, native_metadata = png_metadata.extract_metadata(leading_chunks + trailing_chunks)
    return ImageFile(
        images=images,
        metadata=replace(
            metadata,
            animation=animation,
            is_preview_dropped=has_exif_preview(chunks_by_name.get(b"eXIf", b"")),
        ),
        native=_Native(leading_chunks, trailing_chunks, image.encoding.dtype),
        prepare_conversion=(lambda all_images: all_images[:1]) if images[1:] else None,
        change_notes=changes,
        native_only_metadata=native_metadata + ["the still fallback image"] * len(images[1:]),
    )


def write_file(file: BinaryIO, contents: ImageFile[_Native], options: WriteOptions) -> None:
    image, *fallback_images = contents.images
    dtype, color_key, animation = (
        image.encoding.dtype,
        image.encoding.color_key,
        contents.metadata.animation,
    )
    native = contents.native or _Native(png_metadata.build_chunks(contents.metadata), [], dtype)
    stale_names = () if native.dtype == dtype else (b"sBIT", b"bKGD")
    timestamp = struct.pack(">H5B", *time.gmtime()[:6])
    leading_chunks, trailing_chunks = (
        [
            (name, timestamp if name == b"tIME" else data)
            for name, data in chunk_group
            if name not in stale_names
        ]
        for chunk_group in (native.leading_chunks, native.trailing_chunks)
    )
    leading_chunks.append((b"tEXt", b"History\0" + options.history.encode()))
    if color_key is not None:
        leading_chunks.append((b"tRNS", struct.pack(f">{len(color_key)}H", *color_key)))
    if animation:
        leading_chunks.append(
            (b"acTL", struct.pack(">II", image.plane_count, animation.loop_count))
        )
    file.write(SIGNATURE)
    sequence_numbers = (struct.pack(">I", value) for value in range(2**31))
    for output_index, frame_index in enumerate(range(-len(fallback_images), image.plane_count)):
        plane = fallback_images[0].read(0) if frame_index < 0 else image.read(frame_index)
        (_, header), *other_chunks = _iter_chunks(
            _encode_plane(plane if color_key is None else plane[..., :-1])
        )
        if output_index == 0:
            _write_chunk(file, b"IHDR", header)
            for name, data in leading_chunks:
                _write_chunk(file, name, data)
        if animation and frame_index >= 0:
            _write_chunk(
                file,
                b"fcTL",
                next(sequence_numbers),
                _pack_frame_control(image, animation.durations[frame_index]),
            )
        for pixel_data in (data for name, data in other_chunks if name == b"IDAT"):
            if output_index == 0:
                _write_chunk(file, b"IDAT", pixel_data)
            else:
                _write_chunk(file, b"fdAT", next(sequence_numbers), pixel_data)
    for name, data in [*trailing_chunks, (b"IEND", b"")]:
        _write_chunk(file, name, data)


def _build_still_image(
    source: Source, chunks: dict[bytes, bytes], palette: NDArray | None, gray_scale_factor: int
) -> Image:
    """Return the image in the IDAT chunks. `gray_scale_factor` scales packed grey to 8 bits."""
    width, height, bit_depth, color_type = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    has_transparency = b"tRNS" in chunks and color_type in (GRAY, RGB, PALETTE)
    color_key = None
    if has_transparency and palette is None:
        color_key = tuple(
            value * gray_scale_factor for (value,) in struct.iter_unpack(">H", chunks[b"tRNS"])
        )
    sample_count = SAMPLE_COUNTS[color_type] + has_transparency
    redundant_count = 2 if palette is not None and is_gray(palette) else 0

    def read_plane(_: int) -> NDArray:
        plane = imagecodecs.png_decode(source.path.read_bytes())
        return plane.reshape(height, width, sample_count)[..., redundant_count:]

    encoding = SampleEncoding(
        np.dtype("uint16" if bit_depth == 16 else "uint8"), color_key=color_key
    )
    return build_photo_image((height, width, sample_count - redundant_count), encoding, read_plane)


def _is_copied(name: bytes) -> bool:
    return name not in PIXEL_CHUNKS and bool(name[3] & SAFE_TO_COPY_BIT or name in PRESERVED_CHUNKS)


def _encode_plane(plane: NDArray) -> bytes | bytearray | memoryview:
    """Encode with Paeth filtering and RLE: 5 times faster than the default, and as small."""
    codec = imagecodecs.PNG
    return imagecodecs.png_encode(
        np.ascontiguousarray(plane[..., 0] if plane.shape[2] == 1 else plane),
        level=1,
        strategy=codec.STRATEGY.RLE,
        filter=codec.FILTER.PAETH,
    )


def _iter_chunks(
    png: bytes | bytearray | memoryview, *, verify: bool = False
) -> Iterator[tuple[bytes, memoryview]]:
    view, start, name = memoryview(png), len(SIGNATURE), b""
    while name != b"IEND":
        length, name = int.from_bytes(view[start : start + 4]), bytes(view[start + 4 : start + 8])
        data, start = view[start + 8 : start + 8 + length], start + 12 + length
        if start > len(png):
            raise EOFError("the file ends before its IEND chunk")
        if verify and zlib.crc32(data, zlib.crc32(name)) != int.from_bytes(view[start - 4 : start]):
            raise ValueError(f"the {name.decode('latin-1')} chunk fails its checksum")
        yield name, data


def _write_chunk(file: BinaryIO, name: bytes, *parts: bytes | memoryview) -> None:
    file.write(struct.pack(">I", sum(map(len, parts))) + name)
    checksum = zlib.crc32(name)
    for part in parts:
        file.write(part)
        checksum = zlib.crc32(part, checksum)
    file.write(struct.pack(">I", checksum))


def _convert_chunk(
    chunk: Chunk, palette: NDArray | None, gray_scale_factor: int, image: Image
) -> Chunk:
    """Convert a chunk that refers to palette indices or packed samples to the decoded samples."""
    name, data = chunk
    color_count = len(COLOR_SPACES[image.color_space])
    if name == b"bKGD" and palette is not None:
        return name, palette[min(data[0], len(palette) - 1), :color_count].astype(">u2").tobytes()
    if name == b"bKGD" and gray_scale_factor > 1:
        return name, struct.pack(">H", min(255, int.from_bytes(data) * gray_scale_factor))
    if name == b"sBIT":  # one byte per stored sample
        sample_count = image.plane_shape[2] - (image.encoding.color_key is not None)
        return name, (data if palette is None else data[:color_count]).ljust(sample_count, b"\x08")[
            :sample_count
        ]
    if name == b"iCCP" and palette is not None and color_count == 1:
        return png_metadata.convert_profile_to_gray(chunk)
    return png_metadata.strip_preview(chunk)


def _read_animation(
    source: Source, still_image: Image, *, has_fallback: bool
) -> tuple[list[Image], Animation | None]:
    """Return the frames, then any fallback image for viewers without APNG, and the timing."""
    from PIL import PngImagePlugin

    from denoise.io.formats.animation import read_frames

    if still_image.encoding.dtype != np.uint8:
        raise DenoiseError("16-bit animated PNG is not supported; save its frames as a TIFF stack")
    with PngImagePlugin.PngImageFile(source.path) as pillow_image:
        mode, play_count = (
            PILLOW_MODES[still_image.plane_shape[2] - 1],
            pillow_image.info.get("loop", 0),
        )
        frames, animation = read_frames(
            pillow_image, mode=mode, play_count=play_count, first_index=int(has_fallback)
        )
        if not has_fallback:
            return [frames], animation
        animation = animation or Animation((pillow_image.info.get("duration", 0),), play_count)
        pillow_image.seek(0)
        plane = np.atleast_3d(
            np.asarray(pillow_image.convert(PILLOW_MODES[frames.plane_shape[2] - 1]))
        )
    return [frames, replace(frames, plane_axes=(), read=lambda _: plane, name="still")], animation


def _pack_frame_control(image: Image, milliseconds: float) -> bytes:
    """Pack the fcTL fields of a frame that replaces the whole canvas."""
    seconds = milliseconds / 1000  # stored as a ratio of 16-bit integers
    delay = Fraction(seconds).limit_denominator(max(1, int(0xFFFF / (seconds + 1))))
    height, width, _ = image.plane_shape
    return struct.pack(">IIIIHHBB", width, height, 0, 0, *delay.as_integer_ratio(), 0, 0)


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_file=write_file)
