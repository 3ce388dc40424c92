"""TIFF writer, which preserves the input's page order and tags except in a conversion."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TiffPage, TiffWriter

from denoise.core.encoding import SampleEncoding
from denoise.core.image import COLOR_SPACES, Image
from denoise.io.formats.ifd import ASCII, ByteLayout, Directory, Entry
from denoise.io.formats.tiff import descriptions, imagej, ome, tags
from denoise.io.formats.tiff.batches import PageBatch, write_batch
from denoise.io.formats.tiff.chain import PageChain
from denoise.io.formats.tiff.pixels import PixelFormat
from denoise.io.formats.tiff.reader import NativeTiff, Series
from denoise.io.formats.tiff.segments import GDAL_NODATA, LOSSLESS_CODECS
from denoise.io.layout import to_planar
from denoise.io.model import ImageFile, WriteOptions

MAX_CLASSIC_BYTES = 2**32 - 2**25  # pixel data within 32-bit offsets, leaving room for tags
MAX_COMPRESSION_GROWTH = 1.5  # LZW enlarges noise by this factor
PAGE_OVERHEAD_BYTES = 2**10
PHOTOMETRICS = {"rgb": PHOTOMETRIC.RGB, "cmyk": PHOTOMETRIC.SEPARATED}


def write_file(file: BinaryIO, contents: ImageFile[NativeTiff], options: WriteOptions) -> None:
    native = contents.native
    size_bytes = sum(
        image.plane_count * (image.plane_bytes + PAGE_OVERHEAD_BYTES) for image in contents.images
    )
    if native is None:
        directory, byte_order = tags.build_tags(contents.metadata)
        layout = ByteLayout(byte_order, is_bigtiff=size_bytes > MAX_CLASSIC_BYTES)
        batches = _iter_converted_batches(contents, directory, options.name)
    else:
        first_page = native.chain.get_page(0)
        size_bytes = (
            size_bytes
            if first_page.compression == COMPRESSION.NONE
            else int(size_bytes * MAX_COMPRESSION_GROWTH)
        )
        # ImageJ can't read BigTIFF: above MAX_CLASSIC_BYTES it writes one IFD and then raw planes.
        truncated = (
            size_bytes > MAX_CLASSIC_BYTES
            and first_page.is_imagej
            and not first_page.is_ome
            and first_page.is_final
        )
        is_bigtiff = native.chain.tiff.is_bigtiff or (
            size_bytes > MAX_CLASSIC_BYTES and not truncated
        )
        layout = ByteLayout(native.chain.layout.order, is_bigtiff)
        batches = _iter_native_batches(native, contents.images, options, truncated=truncated)
    with TiffWriter(file, bigtiff=layout.is_bigtiff, byteorder=layout.order, ome=False) as writer:  # type: ignore[arg-type]
        for batch_index, batch in enumerate(batches):
            if batch_index == 0:
                tags.add_history(batch.directory, options.history)
            write_batch(writer, file, batch, layout)


def _iter_converted_batches(
    contents: ImageFile, first_directory: Directory, output_name: str
) -> Iterator[PageBatch]:
    description_entries = descriptions.build_descriptions(contents, output_name)
    for image_index, (image, description) in enumerate(
        zip(contents.images, description_entries, strict=True)
    ):
        directory = dict(first_directory) if image_index == 0 else {}
        _set_no_data_tag(directory, image)
        writer_options = _get_sample_options(image) | {"resolution": contents.metadata.resolution}
        if contents.metadata.min_is_white:
            writer_options["photometric"] = PHOTOMETRIC.MINISWHITE
        comment = tags.get_tag_bytes(directory, tags.DESCRIPTION)
        if description:
            directory[tags.DESCRIPTION] = description
        yield PageBatch(
            planes=map(image.read, range(image.plane_count)),
            shape=(image.plane_count, *image.plane_shape),
            dtype=image.encoding.dtype,
            directory=directory,
            writer_options=writer_options,
            second_description=comment if description else None,
        )


def _iter_native_batches(
    native: NativeTiff, images: list[Image], options: WriteOptions, *, truncated: bool
) -> Iterator[PageBatch]:
    """Yield the denoised and copied pages in input order. `truncated` writes one IFD per stack."""
    chain = native.chain
    batch_sources = {}
    for series, image, input_encoding in zip(native.series, images, native.encodings, strict=True):
        # ImageJ opens RGB only at 8 bits; deeper colour must be stored as composite channels.
        is_composite = (
            _is_imagej(chain) and image.color_space == "rgb" and image.encoding != input_encoding
        )
        if is_composite or _can_write_as_batch(chain, series):
            image = to_planar(image) if is_composite else image
            batch_sources[series.page_indices[0]] = (
                series,
                image,
                input_encoding,
                range(image.plane_count),
            )
        else:
            for plane_index, page_index in enumerate(series.page_indices):
                batch_sources[page_index] = (
                    series,
                    image,
                    input_encoding,
                    range(plane_index, plane_index + 1),
                )
    for page_index in sorted([*batch_sources, *native.copied_pages]):
        if page_index not in batch_sources:
            yield _make_copied_batch(chain, page_index)
            continue
        series, image, input_encoding, plane_indices = batch_sources[page_index]
        batch = _make_denoised_batch(
            chain, page_index, series.pixel_format, image, input_encoding, plane_indices
        )
        if len(plane_indices) > 1:
            truncate = truncated or (series.data_offset is not None and not chain.tiff.is_stk)
            batch.writer_options.update(tile=None, truncate=truncate)
            second_page_tags = (
                chain.read_tags(series.page_indices[1]) if series.page_indices[1:] else {}
            )
            first_page_tags = chain.read_tags(page_index)
            batch = replace(
                batch,
                repeated_tags=[
                    tag
                    for tag in second_page_tags
                    if second_page_tags[tag] == first_page_tags.get(tag)
                ],
            )
        _update_description(
            chain, page_index, batch.directory, series.pixel_format, image, input_encoding, options
        )
        yield batch


def _is_imagej(chain: PageChain) -> bool:
    return chain.tiff.is_imagej and not chain.tiff.is_ome


def _can_write_as_batch(chain: PageChain, series: Series) -> bool:
    """Return whether `series` can be written with one page's tags in one call, which is faster."""
    first_index, *other_indices = series.page_indices
    if series.data_offset is not None:
        return True
    if not other_indices or other_indices != list(
        range(first_index + 1, first_index + len(series.page_indices))
    ):
        return False
    if series.is_contiguous:
        return True
    if len(other_indices) < 2 or not chain.repeated_pages.keys() >= set(other_indices[1:]):
        return False
    first_page_tags, second_page_tags = (
        tags.select_relocatable_tags(chain.read_tags(page_index))
        for page_index in (first_index, other_indices[0])
    )
    has_same_resolution = tags.get_resolution(
        chain.get_template(first_index)
    ) == tags.get_resolution(chain.get_template(other_indices[0]))
    return has_same_resolution and all(
        first_page_tags.get(tag) == entry for tag, entry in second_page_tags.items()
    )


def _make_denoised_batch(
    chain: PageChain,
    page_index: int,
    pixel_format: PixelFormat,
    image: Image,
    input_encoding: SampleEncoding,
    plane_indices: range,
) -> PageBatch:
    page, directory = (
        chain.get_template(page_index),
        tags.remove_stale_tags(chain.read_tags(page_index)),
    )
    planes: Iterator[NDArray] = map(image.read, plane_indices)
    writer_options = _get_storage_options(page, image.encoding.dtype) | _get_sample_options(image)
    stale_tags = [*tags.YCBCR] if page.photometric != pixel_format.photometric else []
    if pixel_format.is_indexed or (
        pixel_format.photometric == PHOTOMETRIC.PALETTE and image.encoding != input_encoding
    ):
        stale_tags += [tags.COLOR_MAP, *tags.SAMPLE_RANGE]
    if image.encoding == input_encoding:
        # tifffile packs or compresses, but not both.
        if pixel_format.is_packed and pixel_format.widening_factor == 1:
            writer_options.update(
                bitspersample=pixel_format.bit_depth, compression=None, predictor=None, tile=None
            )
        planes = map(pixel_format.flip_sample_bits, planes)
        writer_options["photometric"] = pixel_format.photometric
        if pixel_format.photometric == PHOTOMETRIC.PALETTE:
            writer_options["colormap"] = page.colormap
            stale_tags.append(tags.COLOR_MAP)
    else:
        stale_tags += tags.SAMPLE_RANGE
        _set_no_data_tag(directory, image)
    if page.planarconfig == 2 and page.samplesperpixel > 1 and image.plane_shape[2] > 1:
        writer_options["planarconfig"] = "separate"
    return PageBatch(
        planes=planes,
        shape=(len(plane_indices), *image.plane_shape),
        dtype=image.encoding.dtype,
        directory={tag: entry for tag, entry in directory.items() if tag not in stale_tags},
        writer_options=writer_options,
        second_description=page.description1.encode(),
    )


def _make_copied_batch(chain: PageChain, page_index: int) -> PageBatch:
    page, plane = (
        chain.get_template(page_index),
        np.dstack(list(chain.decode_page(page_index)[:, 0])),
    )
    return PageBatch(
        planes=iter([plane]),
        shape=(1, *plane.shape),  # type: ignore[arg-type]
        dtype=plane.dtype,
        directory=tags.remove_stale_tags(chain.read_tags(page_index)),
        writer_options=_get_storage_options(page, plane.dtype)
        | {
            "photometric": page.photometric,
            "planarconfig": "contig" if plane.shape[2] > 1 else None,
        },
    )


def _get_storage_options(page: TiffPage, dtype: np.dtype) -> dict[str, Any]:
    """Return the tiling, resolution and compression options. Deflate replaces a lossy codec."""
    is_lossless = page.compression in LOSSLESS_CODECS
    supports_predictor = dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize <= 4)
    is_compressed = page.compression not in (COMPRESSION.NONE, COMPRESSION.PACKBITS)
    is_tiled = page.is_tiled and page.tilelength % 16 == page.tilewidth % 16 == 0
    resolution = tags.get_resolution(page)
    if (
        page.compression == COMPRESSION.NONE
        and (page.tilelength, page.tilewidth) == page.shaped[2:4]
    ):
        is_tiled = False  # one uncompressed tile is the same as a strip
    compression = page.compression if is_lossless else COMPRESSION.ADOBE_DEFLATE
    return {
        "compression": None if compression == COMPRESSION.NONE else compression,
        "predictor": supports_predictor
        and is_compressed
        and (page.predictor > 1 or not is_lossless),
        "tile": (page.tilelength, page.tilewidth) if is_tiled else None,
        "resolution": resolution,
        "resolutionunit": page.resolutionunit
        if resolution and page.resolutionunit in list(RESUNIT)
        else RESUNIT.NONE,
    }


def _get_sample_options(image: Image) -> dict[str, Any]:
    """Return tifffile's sample options. Lab and YCbCr in a new dtype become plain bands."""
    sample_count = image.plane_shape[2]
    alpha_type = EXTRASAMPLE.ASSOCALPHA if image.premultiplied else EXTRASAMPLE.UNASSALPHA
    extra_indices = range(len(COLOR_SPACES[image.color_space]), sample_count)
    return {
        "photometric": PHOTOMETRICS.get(image.color_space, PHOTOMETRIC.MINISBLACK),
        "planarconfig": "contig" if sample_count > 1 else None,
        "extrasamples": [alpha_type if index == image.alpha_index else 0 for index in extra_indices]
        or None,
    }


def _set_no_data_tag(directory: Directory, image: Image) -> None:
    if image.encoding.no_data is not None:
        directory[GDAL_NODATA] = Entry(ASCII, f"{image.encoding.no_data:.17g}".encode())


def _update_description(
    chain: PageChain,
    page_index: int,
    directory: Directory,
    pixel_format: PixelFormat,
    image: Image,
    input_encoding: SampleEncoding,
    options: WriteOptions,
) -> None:
    """Update the file names, sample type and shape in the description tag of `directory`."""
    tiff, page = chain.tiff, chain.get_template(page_index)
    description = tags.get_tag_bytes(directory, tags.DESCRIPTION) or b""
    if page.is_ome:
        if chain.membership is None:
            description = ome.update_file_references(description, options.name)
        elif ome.is_default_member_name(chain.source.name, options.name):
            description = ome.update_file_references(description)
        else:
            description = chain.membership.standalone_xml.encode()
        del directory[tags.DESCRIPTION]
        if description:
            directory[tags.DESCRIPTION] = Entry(
                ASCII,
                ome.update_sample_type(description, input_encoding.dtype, image.encoding.dtype),
            )
    elif page.is_imagej and image.encoding != input_encoding:
        color_count = pixel_format.sample_count // image.plane_shape[2]
        description = imagej.update_sample_type(
            description, input_encoding, image.encoding, color_count=color_count
        )
        directory[tags.DESCRIPTION] = Entry(ASCII, description)
        for tag in tags.IMAGEJ if color_count > 1 else ():
            directory.pop(tag, None)  # its labels and display ranges refer to the input planes
    elif page.is_shaped and pixel_format.is_indexed:
        directory[tags.DESCRIPTION] = descriptions.build_shaped_description(image, planar=False)
    elif page_index == 0 and (tiff.is_lsm or tiff.is_stk or tiff.is_fluoview):
        vendor_metadata = tiff.lsm_metadata or tiff.stk_metadata or tiff.fluoview_metadata or {}
        scalar_fields = {
            key: value
            for key, value in vendor_metadata.items()
            if isinstance(value, int | float | str)
        }
        is_separate = page.planarconfig == 2
        scalar_fields["description"] = page.description
        directory[tags.DESCRIPTION] = descriptions.build_shaped_description(
            image, planar=is_separate, **scalar_fields
        )
