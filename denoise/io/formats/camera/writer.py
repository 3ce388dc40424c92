"""Write a DNG: a new preview in IFD 0, and the raw image in a SubIFD of lossless tiles."""

import io
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import BinaryIO

import imagecodecs
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from denoise.core.tiling import split_row_bands
from denoise.io.formats.camera import container
from denoise.io.formats.camera.black_equalization import restore_black_levels
from denoise.io.formats.camera.development import RawDeveloper
from denoise.io.formats.camera.raw_image import MAX_SAMPLE, RawImage
from denoise.io.formats.camera.tags import (
    BYTE,
    DEFLATE,
    JPEG,
    SIGNED_RATIONAL,
    YCBCR,
    Tag,
    TagDirectory,
)
from denoise.io.formats.ifd import EXIF, LONG, RATIONAL, SHORT
from denoise.io.model import ImageFile, WriteOptions

MAX_TILE_SIZE = 256  # reduced for small images, since LibRaw misreads tiles wider than the image
TILE_SIZE_STEP = 16  # TIFF requires tile sizes to be multiples of 16
PREVIEW_QUALITY = 88
_FLOAT_FORMAT = _FLOAT_PREDICTOR = 3
_PREVIEW_SRGB = 2  # value of PreviewColorSpace


def write_file(file: BinaryIO, contents: ImageFile[RawImage], options: WriteOptions) -> None:
    raw_image = contents.require_native()
    (image,) = contents.images
    plane = image.read(0)
    main_tags, raw_tags = raw_image.main_tags.copy_without(), _scale_level_tags(raw_image)
    previous_history = main_tags.get_text(Tag.IMAGE_HISTORY)
    main_tags.set_text(
        Tag.IMAGE_HISTORY, "\n".join(filter(None, (previous_history, options.history)))
    )
    container.write_header(file, main_tags.byte_order)
    # The EXIF IFD is written first, so that a maker note can keep its offset.
    if exif_entries := main_tags.get_subdirectory(EXIF).entries:
        main_tags.set_numbers(
            EXIF,
            LONG,
            container.append_directory(file, TagDirectory(main_tags.byte_order, exif_entries)),
        )
    _append_preview(file, main_tags, RawDeveloper(raw_image).render_preview(plane, image.encoding))

    samples = _build_output_samples(raw_image, plane)
    tile_size = max(
        TILE_SIZE_STEP,
        min(MAX_TILE_SIZE, min(samples.shape[:2]) // TILE_SIZE_STEP * TILE_SIZE_STEP),
    )
    bit_depth, compression = (32, DEFLATE) if raw_image.is_float else (16, JPEG)
    container.set_layout_tags(
        raw_tags, samples.shape, bit_depth=bit_depth, compression=compression, tile_size=tile_size
    )
    if raw_image.is_float:
        raw_tags.set_numbers(Tag.SAMPLE_FORMAT, SHORT, [_FLOAT_FORMAT] * samples.shape[2])
        raw_tags.set_numbers(Tag.PREDICTOR, SHORT, _FLOAT_PREDICTOR)
        for tag in (Tag.DNG_VERSION, Tag.DNG_BACKWARD_VERSION):
            main_tags.set_numbers(tag, BYTE, max(main_tags.get_integers(tag), [1, 4, 0, 0]))
    container.append_segments(
        file,
        raw_tags,
        _encode_tiles(
            samples, tile_size, options.thread_count, is_mosaic=raw_image.cfa_pattern is not None
        ),
    )
    sub_ifd_offsets = [container.append_directory(file, raw_tags)]
    for auxiliary_image in raw_image.auxiliary_images:
        tags = auxiliary_image.tags.copy_without()
        container.append_segments(file, tags, auxiliary_image.segments)
        sub_ifd_offsets.append(container.append_directory(file, tags))
    main_tags.set_numbers(Tag.SUB_IFDS, LONG, sub_ifd_offsets)
    container.write_main_directory(file, main_tags)


def _scale_level_tags(raw_image: RawImage) -> TagDirectory:
    """Return the raw IFD's tags with the black and white levels multiplied by `output_gain`."""
    raw_tags = raw_image.raw_tags.copy_without()
    if raw_image.output_gain == 1:
        return raw_tags
    raw_tags.set_numbers(Tag.WHITE_LEVEL, LONG, raw_image.output_gain * raw_image.white_levels)
    black_levels = raw_image.output_gain * raw_image.black_levels
    raw_tags.set_numbers(
        Tag.BLACK_LEVEL, RATIONAL if (black_levels % 1).any() else LONG, black_levels
    )
    for tag in (Tag.BLACK_LEVEL_DELTA_V, Tag.BLACK_LEVEL_DELTA_H):
        if tag in raw_tags:
            raw_tags.set_numbers(
                tag, SIGNED_RATIONAL, raw_image.output_gain * raw_tags.get_floats(tag)
            )
    return raw_tags


def _build_output_samples(raw_image: RawImage, plane: NDArray) -> NDArray:
    """Return `plane` with its black offsets restored, inside the scaled masked border."""
    gain, samples = raw_image.output_gain, raw_image.samples.copy()
    for rows in split_row_bands(samples) if gain > 1 else ():
        samples[rows] = np.minimum(samples[rows], MAX_SAMPLE // gain) * gain
    restore_black_levels(raw_image, plane, samples[raw_image.active_area])
    return samples


def _encode_tiles(
    samples: NDArray, tile_size: int, thread_count: int, *, is_mosaic: bool
) -> Iterator[bytes]:
    """Yield the compressed tiles of `samples` in row-major order.

    If `is_mosaic`, each sample is predicted from the one two columns to its left.
    """

    def encode_tile(origin: tuple[int, ...]) -> bytes:
        tile = samples[origin[0] : origin[0] + tile_size, origin[1] : origin[1] + tile_size]
        tile = np.pad(
            tile, [(0, tile_size - tile.shape[0]), (0, tile_size - tile.shape[1]), (0, 0)]
        )
        if tile.dtype.kind == "f":
            return zlib.compress(imagecodecs.floatpred_encode(tile, axis=-2).tobytes(), 4)
        color_space = "rgb" if tile.shape[2] == 3 else None  # prevents YCbCr conversion
        return bytes(
            imagecodecs.jpeg8_encode(
                tile.reshape(tile_size, -1, 2) if is_mosaic else tile,
                lossless=True,
                predictor=1,  # the only one that every editor reads
                bitspersample=16,
                colorspace=color_space,
                outcolorspace=color_space,
            )
        )

    origins = product(*(range(0, length, tile_size) for length in samples.shape[:2]))
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(encode_tile, origins)


def _append_preview(file: BinaryIO, main_tags: TagDirectory, pixels: NDArray) -> None:
    shape, jpeg = (*pixels.shape[:2], 3), io.BytesIO()
    preview = PIL.Image.fromarray(np.broadcast_to(pixels, shape).copy())
    preview.save(jpeg, "JPEG", quality=PREVIEW_QUALITY, subsampling="4:2:0")
    container.set_layout_tags(main_tags, shape, bit_depth=8, compression=JPEG)
    main_tags.set_numbers(Tag.SUBFILE_TYPE, LONG, 1)
    main_tags.set_numbers(Tag.PHOTOMETRIC, SHORT, YCBCR)
    main_tags.set_numbers(Tag.SUBSAMPLING, SHORT, (2, 2))
    main_tags.set_numbers(Tag.PREVIEW_COLOR_SPACE, LONG, _PREVIEW_SRGB)
    container.append_segments(file, main_tags, [jpeg.getvalue()])
