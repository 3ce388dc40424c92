"""TIFF reader, which classifies pages as image planes, masks or previews."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from denoise.core.axes import UNLABELED, Axis, make_page_axes
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.io.formats import BILEVEL_ERROR_MESSAGE
from denoise.io.formats.palette import format_palette_note
from denoise.io.formats.tiff import imagej, ome, segments, tags
from denoise.io.formats.tiff.chain import PageChain
from denoise.io.formats.tiff.pixels import PixelFormat
from denoise.io.limits import check_plane_size
from denoise.io.model import ImageFile, Source
from denoise.io.raw_tiff import RAW_COMPRESSIONS, RAW_PHOTOMETRICS

DNG_VERSION = 50706
RAW_ADVICE = "this looks like a raw camera file of an unknown kind; convert it to DNG"
SET_NOTE = (
    "one file of an OME set: under its default name it needs the others' results beside it, "
    "and under any other name it stands alone"
)
MICROSCOPY_VARIANTS = ("imagej", "ome", "lsm", "stk", "fluoview")
LABELED_VARIANTS = (*MICROSCOPY_VARIANTS, "shaped")  # tifffile parses their axis labels


@dataclass(frozen=True)
class Series:
    """The pages of one image."""

    pixel_format: PixelFormat
    page_indices: list[int]
    axes: tuple[Axis, ...]
    # The variant's readers seek from the first page, so the planes must be stored consecutively.
    is_contiguous: bool = False
    data_offset: int | None = None  # of the consecutive planes, if only the first has an IFD


@dataclass(frozen=True)
class NativeTiff:
    """The open file, with the pages to denoise and to copy. All other pages are dropped."""

    chain: PageChain
    series: list[Series]
    copied_pages: list[int]  # masks and 1-bit pages
    encodings: list[SampleEncoding]  # the input encoding of each series


@dataclass(frozen=True)
class _PageRoles:
    pixel_formats: dict[int, PixelFormat] = field(default_factory=dict)  # of the pages to denoise
    mask_pages: dict[int, int] = field(default_factory=dict)  # mask's index by page index
    copied: list[int] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)


def read_file(source: Source) -> ImageFile[NativeTiff]:
    chain = PageChain(source)
    roles = _classify_pages(chain)
    series_list = _find_labeled_series(chain.tiff, roles.pixel_formats)
    labeled_pages = {page_index for series in series_list for page_index in series.page_indices}
    pages_by_format = defaultdict(list)
    for page_index, pixel_format in roles.pixel_formats.items():
        if page_index not in labeled_pages:
            pages_by_format[pixel_format].append(page_index)
    series_list += [
        Series(pixel_format, page_indices, make_page_axes(len(page_indices)))
        for pixel_format, page_indices in pages_by_format.items()
    ]
    series_list.sort(key=lambda series: min(series.page_indices))
    images = [_make_image(chain, series, roles.mask_pages) for series in series_list]
    if len(images) > 1:
        images = [
            replace(image, name=f"series {series_number}")
            for series_number, image in enumerate(images, start=1)
        ]
    first_index = series_list[0].page_indices[0]
    first_page = chain.get_template(first_index)
    metadata, native_metadata = tags.extract_metadata(first_page, chain.read_tags(first_index))
    companion_path = chain.membership and chain.membership.companion_path
    dtype = images[0].encoding.dtype
    return ImageFile(
        sidecars=[ome.make_companion_sidecar(source, companion_path, dtype)]
        if companion_path
        else [],
        native_change_notes=[SET_NOTE] if chain.membership else [],
        images=images,
        metadata=metadata,
        lossy=first_page.compression not in segments.LOSSLESS_CODECS,
        refers_to_other_files=chain.membership is not None,
        is_calibrated=first_page.is_geotiff or _has_variant(chain.tiff, MICROSCOPY_VARIANTS),
        native=NativeTiff(chain, series_list, roles.copied, [image.encoding for image in images]),
        change_notes=list(dict.fromkeys(roles.changes)),
        native_only_metadata=native_metadata,
        native_only_pixels=["masks and 1-bit pages"] if roles.copied else [],
    )


def _has_variant(tiff: TiffFile, variants: tuple[str, ...]) -> bool:
    return any(getattr(tiff, f"is_{variant}") for variant in variants)


def _classify_pages(chain: PageChain) -> _PageRoles:
    tiff, roles = chain.tiff, _PageRoles()
    pixel_formats = roles.pixel_formats
    # Reduced-size pages are kept in OME files, whose XML refers to page indices, and in files that
    # have no other pages.
    keep_reduced = tiff.is_ome or all(
        chain.get_template(page_index).is_reduced for page_index in range(len(chain))
    )
    for page_index in range(len(chain)):
        page, repeated_page = chain.get_template(page_index), chain.repeated_pages.get(page_index)
        if repeated_page and repeated_page.template_index in pixel_formats:
            pixel_formats[page_index] = pixel_formats[repeated_page.template_index]
            continue
        _check_page(chain.source, page)
        is_dropped = page.is_reduced and not keep_reduced
        if is_dropped or page.subifds:
            roles.changes.append("reduced-size pages dropped")
        if is_dropped:
            continue
        roles.changes.extend(tags.describe_dropped_tags(page))
        if page.is_mask or page.photometric == PHOTOMETRIC.MASK:
            roles.copied.append(page_index)
            previous_index = next(reversed(pixel_formats), None)
            if (
                previous_index is not None
                and (pixel_formats[previous_index].height, pixel_formats[previous_index].width, 1)
                == page.shaped[2:]
            ):
                roles.mask_pages[previous_index] = page_index
        elif page.bitspersample == 1 and page.photometric != PHOTOMETRIC.PALETTE:
            roles.copied.append(page_index)
        else:
            pixel_formats[page_index] = PixelFormat.from_page(
                page, is_scientific=tiff.is_imagej or tiff.is_ome
            )
            roles.changes.extend(_list_change_notes(page, pixel_formats[page_index]))
    if not pixel_formats:
        raise DenoiseError(BILEVEL_ERROR_MESSAGE)
    if last_repeated_page := max(
        chain.repeated_pages.values(),
        key=lambda repeated_page: repeated_page.data_offset,
        default=None,
    ):
        chain.source.require_size(
            last_repeated_page.data_offset
            + chain.get_page(last_repeated_page.template_index).nbytes
        )
    return roles


def _check_page(source: Source, page: TiffPage) -> None:
    """Raise if `page` is camera raw data, too large, truncated or unsupported."""
    sub_pages = [child.aspage() for child in page.pages or ()]
    if DNG_VERSION in page.tags or any(
        candidate.photometric in RAW_PHOTOMETRICS or candidate.compression in RAW_COMPRESSIONS
        for candidate in (page, *sub_pages)
    ):
        raise DenoiseError(RAW_ADVICE)
    if any(child.imagewidth > page.imagewidth for child in sub_pages):
        raise DenoiseError(RAW_ADVICE)  # the page is a preview of a larger SubIFD
    if any(child.imagewidth == page.imagewidth and not child.is_reduced for child in sub_pages):
        raise DenoiseError("full-size images nested in SubIFDs are not supported; save as pages")
    if not page.is_reduced:
        check_plane_size(page.imagelength, page.imagewidth, page.nbytes or 1)
        segment_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        end_offset = page.dataoffsets[0] + page.nbytes if page.is_final else max(segment_ends)
        source.require_size(end_offset)
        segments.check_codec(page)
        segments.check_segment_count(page)


def _list_change_notes(page: TiffPage, pixel_format: PixelFormat) -> list[str]:
    notes = [format_palette_note(pixel_format.color_space)] if pixel_format.is_indexed else []
    if pixel_format.widening_factor > 1:
        notes.append(f"{pixel_format.bit_depth}-bit samples widened to 8 bits, 0 to 255")
    elif pixel_format.is_packed and page.compression != COMPRESSION.NONE:
        return [f"{pixel_format.bit_depth}-bit samples written uncompressed"]
    if page.compression not in segments.LOSSLESS_CODECS:
        codec_name = getattr(page.compression, "name", page.compression)
        notes.append(f"{codec_name} compression replaced by a lossless one")
    return notes


def _find_labeled_series(tiff: TiffFile, pixel_formats: dict[int, PixelFormat]) -> list[Series]:
    """Return the disjoint series whose axes are labelled by the file's metadata."""
    if not _has_variant(tiff, LABELED_VARIANTS):
        return []
    series_list: list[Series] = []
    unassigned_pages = set(pixel_formats)
    for tiff_series in tiff.series:
        series = (
            _convert_series(tiff_series, pixel_formats)
            if tiff_series.kind in LABELED_VARIANTS
            else None
        )
        if (
            series
            and unassigned_pages.issuperset(series.page_indices)
            and len(set(series.page_indices)) == len(series.page_indices)
        ):
            unassigned_pages.difference_update(series.page_indices)
            series_list.append(series)
    declared_plane_count = (tiff.imagej_metadata or {}).get("images", 0) if not tiff.is_ome else 0
    if len(pixel_formats) == 1 and declared_plane_count > 1 and not series_list:
        raise EOFError(f"it contains fewer than the declared {declared_plane_count} planes")
    return series_list


def _convert_series(
    tiff_series: TiffPageSeries, pixel_formats: dict[int, PixelFormat]
) -> Series | None:
    """Convert a tifffile series; return None unless it consists of whole pages of one format."""
    page = tiff_series.keyframe
    all_axes = zip(tiff_series.axes, tiff_series.shape, strict=True)
    axes = [(UNLABELED if label == "Q" else label, size) for label, size in all_axes]
    while axes and prod(size for _, size in axes) * page.size > tiff_series.size:
        axes.pop()
    axes = [(label, size) for label, size in axes if size > 1]
    lengths = [size for _, size in axes]
    if page.index not in pixel_formats or prod(lengths) * page.size != tiff_series.size:
        return None
    if tiff_series.kind == "shaped" and not axes:
        return None  # frames appended one at a time are grouped into a stack by the caller
    pixel_format = pixel_formats[page.index]
    if tiff_series.is_truncated:
        return Series(pixel_format, [page.index], tuple(axes), True, tiff_series.dataoffset)
    is_contiguous = tiff_series.kind in ("imagej", "shaped")
    if is_contiguous and len(tiff_series) == prod(lengths) == len(pixel_formats):
        # The pages are in plane order, so none needs to be parsed for its index.
        pages_by_plane = dict(enumerate(pixel_formats))
    else:
        pages_by_plane = {
            plane_index: series_page.index
            for plane_index, series_page in enumerate(tiff_series)
            if series_page is not None
        }
    if [pixel_formats.get(page_index) for page_index in pages_by_plane.values()].count(
        pixel_format
    ) < len(pages_by_plane):
        return None
    if len(pages_by_plane) != prod(lengths):  # the file is one member of a set
        present_lengths = [
            len(set(indices)) for indices in np.unravel_index(list(pages_by_plane), lengths)
        ]
        axes = [
            (label, length)
            for (label, _), length in zip(axes, present_lengths, strict=True)
            if length > 1
        ]
        if prod(present_lengths) != len(pages_by_plane):
            return None
    return Series(pixel_format, list(pages_by_plane.values()), tuple(axes), is_contiguous)


def _make_image(chain: PageChain, series: Series, mask_pages: dict[int, int]) -> Image:
    pixel_format, first_page = series.pixel_format, chain.get_template(series.page_indices[0])

    def read_plane(plane_index: int) -> NDArray:
        if series.data_offset is not None:
            return pixel_format.to_plane(
                first_page,
                chain.read_raw(first_page, series.data_offset + plane_index * first_page.nbytes),
            )
        page_index = series.page_indices[plane_index]
        return pixel_format.to_plane(chain.get_template(page_index), chain.decode_page(page_index))

    def read_mask(plane_index: int) -> NDArray:
        page_index = mask_pages.get(series.page_indices[plane_index])
        shape = (pixel_format.height, pixel_format.width, 1)
        return (
            np.zeros(shape, bool)
            if page_index is None
            else chain.decode_page(page_index)[0, 0] == 0
        )

    alpha_index, encoding = pixel_format.alpha_index, pixel_format.encoding
    if chain.tiff.is_imagej and pixel_format.photometric in (
        PHOTOMETRIC.MINISBLACK,
        PHOTOMETRIC.PALETTE,
    ):
        encoding = imagej.apply_calibration(encoding, chain.tiff.imagej_metadata or {})
    image = Image(
        plane_shape=(pixel_format.height, pixel_format.width, pixel_format.sample_count),
        encoding=encoding,
        read=read_plane,
        plane_axes=series.axes,
        color_space=pixel_format.color_space,
        alpha_index=alpha_index,
        premultiplied=alpha_index is not None
        and EXTRASAMPLE.ASSOCALPHA in pixel_format.extra_sample_types,
        read_mask=read_mask if mask_pages.keys() & series.page_indices else None,
    )
    if series.data_offset is not None:
        chain.source.require_size(series.data_offset + image.plane_count * first_page.nbytes)
    return image
