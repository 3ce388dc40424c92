"""Read a DNG: tags are kept byte for byte, and samples are linearised."""

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray

from denoise.io.formats import exif
from denoise.io.formats.camera import libraw, opcodes
from denoise.io.formats.camera.raw_image import MAX_SAMPLE, AuxiliaryImage, RawImage
from denoise.io.formats.camera.tags import (
    BYTE,
    CFA,
    JPEG,
    JPEG_XL,
    LINEAR_RAW,
    UNCOMPRESSED,
    Tag,
    TagDirectory,
)
from denoise.io.formats.ifd import LONG, ByteLayout, Entry, read_directory
from denoise.io.formats.tiff.segments import LOSSLESS_CODECS, check_segment_count, decode_page
from denoise.io.formats.tiff.tags import NON_RELOCATABLE_TAGS, POINTER_TYPES
from denoise.io.limits import check_plane_size
from denoise.io.model import Source

PREVIEW_BIT, ENHANCED_BIT = 1, 16  # bits of the subfile type
_IDENTITY_TAGS = (50781, 50972, 51111)  # the unique ID and both digests
_STALE_TAGS = (
    # Storage layout of the input's samples and preview.
    *(254, 255, 256, 257, 258, 259, 266, 273, 277, 278, 279, 280, 281, 284, 317, 322, 323, 324),
    *(325, 330, 338, 339, 347, 513, 514, 529, 530, 531, 532, 50974, 52553, 52554, 52555),
    *(Tag.LINEARIZATION_TABLE, Tag.ROW_INTERLEAVE, Tag.COLUMN_INTERLEAVE),
    *range(50966, 50972),  # the preview's application, settings and date
    *_IDENTITY_TAGS,
    51114,  # the cache's version
    *(Tag.NOISE_PROFILE, 50935, 52550),  # with NoiseReductionApplied and ImageStats
)
_NON_RELOCATABLE_TAGS = NON_RELOCATABLE_TAGS | {50933: "the extra camera profiles"}
# These describe the raw image, even when it shares IFD 0 with the camera's tags.
_RAW_IMAGE_TAGS = (
    *(
        Tag.PHOTOMETRIC,
        Tag.CFA_REPEAT_PATTERN_DIM,
        Tag.CFA_PATTERN,
        *range(Tag.CFA_PLANE_COLOR, Tag.COLOR_MATRIX_1),
    ),
    *(Tag.ACTIVE_AREA, Tag.OPCODE_LIST_1, Tag.OPCODE_LIST_2, Tag.OPCODE_LIST_3),
    *(50733, 50737, 50738, 50780),  # hints for demosaicing and scaling
    *(50830, 51125, 52525),  # the masked areas, the user's crop and the profile's gain map
)


def read_dng(source: Source) -> RawImage:
    """Read the first raw frame of `source`, with its tags and auxiliary images."""
    file = source.open()
    with tifffile.TiffFile(file, name="raw.dng") as tiff:
        layout = ByteLayout(tiff.byteorder, tiff.is_bigtiff)
        top_pages = [page.aspage() for page in tiff.pages]
        pages = [
            page.aspage() for top_page in top_pages for page in (top_page, *(top_page.pages or ()))
        ]
        page_tags = [
            TagDirectory(layout.order, read_directory(file, page.offset, layout, strict=True))
            for page in pages
        ]
        raw_indices = [
            page_index
            for page_index, page in enumerate(pages)
            if page.photometric in (CFA, LINEAR_RAW) and not page.subfiletype
        ]
        if not raw_indices:
            raise ValueError("no IFD contains a raw image")
        main_tags, raw_tags = page_tags[0], page_tags[raw_indices[0]]
        samples = _read_samples(source, pages[raw_indices[0]], raw_tags)
        notes = [
            f"dropped: {name}" for tag, name in _NON_RELOCATABLE_TAGS.items() if tag in main_tags
        ]
        auxiliary_images = []
        for page_index, page in enumerate(pages):
            if page_index in raw_indices[1:]:
                notes.append("dropped: the raw frames after the first")
            elif page.subfiletype & ENHANCED_BIT:
                notes.append("dropped: the enhanced image, which was made from the noisy one")
            elif page.subfiletype and not page.subfiletype & PREVIEW_BIT:
                auxiliary_images.append(
                    _read_auxiliary_image(source, file, page, page_tags[page_index])
                )
    if any(tag in main_tags for tag in _IDENTITY_TAGS):
        notes.append("dropped: the unique ID and digests of the noisy samples")
    if any(page.subfiletype & PREVIEW_BIT for page in pages):
        notes.append("the previews are replaced by one of the result")
    noise_profile = raw_tags.get_floats(Tag.NOISE_PROFILE, main_tags.get_floats(Tag.NOISE_PROFILE))
    if noise_profile.size:
        notes.append("dropped: the noise profile, which is invalid after denoising")
    raw_image = RawImage(
        samples=samples,
        main_tags=_build_main_tags(main_tags, raw_tags),
        raw_tags=_build_raw_tags(raw_tags, samples, is_main_ifd=raw_tags is main_tags),
        noise_profile=(noise_profile[::2].mean(), noise_profile[1::2].mean())
        if noise_profile.size > 1
        else None,
        auxiliary_images=auxiliary_images,
        notes=notes,
    )
    return _apply_polynomials(raw_image)


def _drop_stale_tags(tags: TagDirectory) -> TagDirectory:
    """Return `tags` without those that become invalid when the file is rewritten."""
    pointer_tags = [
        tag
        for tag, entry in tags.entries.items()
        if isinstance(entry, Entry) and entry.type in POINTER_TYPES
    ]
    return tags.copy_without(*_STALE_TAGS, *_NON_RELOCATABLE_TAGS, *pointer_tags)


def _build_main_tags(main_tags: TagDirectory, raw_tags: TagDirectory) -> TagDirectory:
    output_tags = _drop_stale_tags(main_tags).copy_without(*_RAW_IMAGE_TAGS)
    if xmp := output_tags.get_bytes(Tag.XMP):
        output_tags.entries[Tag.XMP] = Entry(BYTE, exif.strip_xmp_preview(xmp))
    # The output is not JPEG XL, so older readers can open it.
    if raw_tags.get_integer(Tag.COMPRESSION) == JPEG_XL:
        opcode_lists = map(
            raw_tags.get_bytes, (Tag.OPCODE_LIST_1, Tag.OPCODE_LIST_2, Tag.OPCODE_LIST_3)
        )
        max_opcode_id = max(
            (opcode.opcode_id for data in opcode_lists for opcode in opcodes.parse_opcodes(data)),
            default=0,
        )
        minor_version = 4 if max_opcode_id <= opcodes.MAX_OPCODE_ID_IN_DNG_1_4 else 6
        output_tags.set_numbers(Tag.DNG_BACKWARD_VERSION, BYTE, (1, minor_version, 0, 0))
    # DNG 1.0 has a bug in 16-bit JPEG.
    for tag in (Tag.DNG_VERSION, Tag.DNG_BACKWARD_VERSION):
        if output_tags.get_integers(tag)[:2] == [1, 0]:
            output_tags.set_numbers(tag, BYTE, (1, 1, 0, 0))
    return output_tags


def _build_raw_tags(raw_tags: TagDirectory, samples: NDArray, *, is_main_ifd: bool) -> TagDirectory:
    """Return the raw IFD's tags for the output. `is_main_ifd` means that it is also IFD 0."""
    output_tags = _drop_stale_tags(raw_tags)
    if is_main_ifd:
        output_tags = output_tags.copy_without(*output_tags.entries.keys() - _RAW_IMAGE_TAGS)
    if Tag.WHITE_LEVEL not in output_tags:  # the default depends on how the samples are stored
        bit_depth = (
            16 if Tag.LINEARIZATION_TABLE in raw_tags else raw_tags.get_integer(Tag.BITS_PER_SAMPLE)
        )
        white_level = 1 if samples.dtype.kind == "f" else 2**bit_depth - 1
        output_tags.set_numbers(Tag.WHITE_LEVEL, LONG, [white_level] * samples.shape[2])
    return output_tags


def _read_samples(source: Source, page: tifffile.TiffPage, raw_tags: TagDirectory) -> NDArray:
    """Return the linearised samples (height, width, samples), including any masked border."""
    shape = (page.imagelength, page.imagewidth, page.samplesperpixel)
    check_plane_size(*shape[:2], page.nbytes)
    source.require_size(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))))
    check_segment_count(page)
    stored_bytes, sample_bytes = sum(page.databytecounts), prod(shape) * page.bitspersample // 8
    if page.compression == UNCOMPRESSED and stored_bytes < sample_bytes:
        raise EOFError(f"the raw image has {stored_bytes:,} bytes of {sample_bytes:,}")
    lookup_table = raw_tags.get_floats(Tag.LINEARIZATION_TABLE).astype(np.uint16)
    if raw_tags.get_integer(Tag.CFA_LAYOUT, 1) != 1:
        raise NotImplementedError(libraw.DIAGONAL_SENSOR_MESSAGE)
    if page.dtype is None or (page.dtype.kind != "f" and page.bitspersample > 16):
        raise NotImplementedError(f"{page.bitspersample}-bit integer samples; the maximum is 16")
    if lookup_table.size and opcodes.has_value_dependent_opcodes(
        raw_tags.get_bytes(Tag.OPCODE_LIST_1)
    ):
        raise NotImplementedError("OpcodeList1 modifies samples before the linearisation table")
    interleave_factors = (
        raw_tags.get_integer(Tag.ROW_INTERLEAVE, 1),
        raw_tags.get_integer(Tag.COLUMN_INTERLEAVE, 1),
    )
    # Only LibRaw detects corruption in lossless JPEG, but misreads tiles wider than the image.
    if page.compression == JPEG and interleave_factors == (1, 1) and page.tilewidth <= shape[1]:
        with suppress(NotImplementedError), libraw.open_with_libraw(source) as decoded:
            samples = np.atleast_3d(decoded.raw_image)[..., : shape[2]]
            if samples.shape == shape:
                return samples.copy()
    samples = (
        decode_page(page)
        if page.compression in LOSSLESS_CODECS
        else page.asarray(squeeze=False, maxworkers=source.thread_count)
    )
    samples = np.moveaxis(samples, 0, -1).reshape(shape)
    for axis, factor in enumerate(interleave_factors):
        if factor > 1:  # rows or columns are stored grouped by index modulo `factor`
            storage_order = np.argsort(np.arange(shape[axis]) % factor, kind="stable")
            samples = samples.take(np.argsort(storage_order), axis)
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    if lookup_table.size:
        return np.pad(lookup_table, (0, 2**16 - len(lookup_table)), "edge")[samples]
    return samples.astype(np.uint16, copy=False)


def _apply_polynomials(raw_image: RawImage) -> RawImage:
    """Apply the MapPolynomial opcodes of a lossy DNG, which LibRaw ignores in a lossless one."""
    raw_tags, active_samples = raw_image.raw_tags, raw_image.samples[raw_image.active_area]
    plane_coefficients = opcodes.extract_polynomials(
        raw_tags.get_bytes(Tag.OPCODE_LIST_2), active_samples.shape
    )
    has_uniform_black = raw_image.black_levels.shape[:2] == (1, 1) and not any(
        map(np.any, raw_image.black_deltas)
    )
    if (
        not plane_coefficients
        or raw_image.is_float
        or not has_uniform_black
        or Tag.OPCODE_LIST_1 in raw_tags
    ):
        return raw_image
    samples = np.empty_like(raw_image.samples)
    for plane_index, coefficients in enumerate(plane_coefficients):
        levels = (raw_image.black_levels[0, 0, plane_index], raw_image.white_levels[plane_index])
        normalized_values = np.interp(np.arange(2**16), levels, (0, 1))
        lookup_table = (
            np.polynomial.polynomial.polyval(normalized_values, coefficients).clip(0, 1)
            * MAX_SAMPLE
        )
        samples[..., plane_index] = np.rint(lookup_table).astype(np.uint16)[
            raw_image.samples[..., plane_index]
        ]
    raw_tags = raw_tags.copy_without(Tag.OPCODE_LIST_2, Tag.BLACK_LEVEL, Tag.BLACK_LEVEL_REPEAT_DIM)
    raw_tags.set_numbers(Tag.WHITE_LEVEL, LONG, [MAX_SAMPLE] * len(plane_coefficients))
    return replace(raw_image, samples=samples, raw_tags=raw_tags)


def _read_auxiliary_image(
    source: Source, file: BinaryIO, page: tifffile.TiffPage, tags: TagDirectory
) -> AuxiliaryImage:
    segments = []
    for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=True):
        source.require_size(offset + byte_count)
        file.seek(offset)
        segments.append(file.read(byte_count))
    return AuxiliaryImage(tags.copy_without(Tag.SUB_IFDS), segments)
