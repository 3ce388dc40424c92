"""Decoding of a page's segments (strips or tiles), restricted to codecs known to be correct.

tifffile decodes most codecs. It ignores LERC's validity masks, assumes that three JPEG bands are
YCbCr and doesn't detect damaged JPEG data, so those two codecs are decoded here, following libtiff.
"""

from collections.abc import Callable, Iterator
from math import prod

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, FILLORDER, PHOTOMETRIC, PREDICTOR, TIFF, TiffPage

from denoise.core.errors import DenoiseError

BUFFER_BYTES = 2**25  # of compressed segments in memory at once; tifffile's default is far more
LOSSLESS_CODECS = (
    1,
    5,
    8,
    32773,
    32946,
    34925,
    50000,
)  # none, LZW, Deflate, PackBits, LZMA, Zstandard
# JPEG 2000 (three codes), PNG, WebP, JPEG XL (two codes) and JPEG XR (two codes).
IMAGE_CODECS = (33004, 33005, 34712, 34933, 50001, 50002, 52546, 22610, 34934)
FAX_CODECS = (2, 3, 4)  # for masks and 1-bit pages
SUPPORTED_CODECS = (
    *LOSSLESS_CODECS,
    *IMAGE_CODECS,
    *FAX_CODECS,
    COMPRESSION.JPEG,
    COMPRESSION.LERC,
)
MAX_DEFLATE_RATIO = 1032
type _SegmentWindow = tuple[int, int, slice, slice]
LERC_PARAMETERS, GDAL_NODATA = 50674, 42113


def check_codec(page: TiffPage) -> None:
    codec_name = getattr(page.compression, "name", page.compression)
    if page.compression not in SUPPORTED_CODECS:
        raise DenoiseError(
            f"TIFF compression {codec_name} is not supported; save it with Deflate or LZW"
        )
    if page.photometric != PHOTOMETRIC.YCBCR:
        return
    if page.compression == COMPRESSION.JPEG and page.planarconfig == 1:
        return
    if page.is_subsampled:
        raise DenoiseError("subsampled YCbCr TIFF is not supported; save it as RGB")
    if page.compression in IMAGE_CODECS:
        raise DenoiseError(
            f"YCbCr TIFF with {codec_name} compression is not supported; save it as RGB"
        )


def check_segment_count(page: TiffPage) -> None:
    """Raise EOFError if segments are missing. A GDAL file may omit empty segments."""
    present_count = sum(map(all, zip(page.dataoffsets, page.databytecounts, strict=True)))
    is_sparse = page.is_geotiff or GDAL_NODATA in page.tags
    expected_count = prod(page.chunked)
    if (
        not page.is_final
        and (len(page.dataoffsets) if is_sparse else present_count) < expected_count
    ):
        segment_type = "tiles" if page.is_tiled else "strips"
        raise EOFError(
            f"{expected_count - present_count} of its {expected_count} {segment_type} are missing"
        )


def decode_page(page: TiffPage) -> NDArray:
    """Return stored samples as (separate samples, 1, height, width, contiguous samples)."""
    if page.compression == COMPRESSION.JPEG:
        return _assemble_segments(page, _decode_jpeg)
    if page.compression == COMPRESSION.LERC:
        return _assemble_segments(page, _decode_lerc)
    if page.is_final or page.compression not in LOSSLESS_CODECS:
        return page.asarray(squeeze=False, buffersize=BUFFER_BYTES)
    # tifffile pads a segment that decompresses to too few bytes. To avoid decompressing every
    # segment twice, only those are measured that could have been padded.
    windows = dict(_iter_segment_windows(page))
    if page.nbytes > MAX_DEFLATE_RATIO * sum(page.databytecounts):  # before allocating the page
        for segment_index, window in windows.items():
            _check_segment_size(page, segment_index, window)
        windows = {}
    stored_samples = page.asarray(squeeze=False, buffersize=BUFFER_BYTES)
    for segment_index, window in windows.items():
        last_samples = stored_samples[window][-1, -2:, -1].tolist()
        is_fill = last_samples[-1] in (0, page.nodata) or np.isnan(last_samples[-1])
        # A predictor turns the padding into a repetition of the last sample, or scrambles it.
        if is_fill or page.predictor > PREDICTOR.HORIZONTAL or len(set(last_samples)) == 1:
            _check_segment_size(page, segment_index, window)
    return stored_samples


def _iter_segment_windows(page: TiffPage) -> Iterator[tuple[int, _SegmentWindow]]:
    """Yield the index of each stored segment, and its window in an array of `page.shaped`."""
    for segment_index, byte_count in enumerate(page.databytecounts[: prod(page.chunked)]):
        if byte_count and page.dataoffsets[segment_index]:
            _, (sample_index, _, top, left, _), (_, height, width, _) = page.decode(
                None, segment_index
            )
            rows = slice(top, min(top + height, page.imagelength))
            columns = slice(left, min(left + width, page.imagewidth))
            yield segment_index, (sample_index, 0, rows, columns)


def _check_segment_size(page: TiffPage, segment_index: int, window: _SegmentWindow) -> None:
    """Raise EOFError if the segment decompresses to fewer bytes than its `window` needs."""
    handle, (_, _, rows, columns) = page.parent.filehandle, window
    with handle.lock:
        handle.seek(page.dataoffsets[segment_index])
        data = handle.read(page.databytecounts[segment_index])
    if page.fillorder == FILLORDER.LSB2MSB:
        data = bytes(imagecodecs.bitorder_decode(data))
    depth = page.bitspersample
    pixel_bits = depth * page.shaped[-1] if isinstance(depth, int) else sum(depth)
    required_size = (rows.stop - rows.start) * -(-(columns.stop - columns.start) * pixel_bits // 8)
    size = len(TIFF.DECOMPRESSORS[page.compression](data))
    if size < required_size:
        raise EOFError(f"segment {segment_index} has {size:,} bytes of {required_size:,}")


def _assemble_segments(
    page: TiffPage, decode_segment: Callable[[TiffPage, bytes], NDArray]
) -> NDArray:
    stored_samples = np.full(page.shaped, page.nodata, page.dtype)
    handle = page.parent.filehandle
    for data, segment_index in handle.read_segments(
        page.dataoffsets, page.databytecounts, lock=handle.lock, buffersize=BUFFER_BYTES
    ):
        if isinstance(data, bytes) and data:
            _, (sample_index, _, top, left, _), (_, height, width, _) = page.decode(
                None, segment_index
            )
            window = stored_samples[sample_index, 0, top : top + height, left : left + width]
            row_count, column_count, _ = window.shape
            window[...] = np.atleast_3d(decode_segment(page, data))[:row_count, :column_count]
    return stored_samples


def _decode_jpeg(page: TiffPage, data: bytes) -> NDArray:
    from denoise.io.formats import jpeg_pixels

    sample_count = page.shaped[-1]
    if page.jpegheader:
        data = page.jpegheader + data + b"\xff\xd9"
    elif page.jpegtables:
        data = page.jpegtables[:-2] + data[2:]  # drop the tables' EOI and the data's SOI marker
    if not page.jpegheader:
        jpeg_pixels.validate_jpeg(data, sample_count)
    output_color_space = {3: "RGB", 4: "CMYK"}.get(sample_count)
    # The data are YCbCr only if the photometric tag or a (non-standard) JFIF segment says so.
    has_jfif = page.photometric == PHOTOMETRIC.RGB and b"JFIF\0" in data[:1024]
    needs_color_conversion = page.photometric == PHOTOMETRIC.YCBCR or has_jfif or sample_count == 4
    return imagecodecs.jpeg8_decode(
        data,
        colorspace=None if needs_color_conversion else output_color_space,
        outcolorspace=output_color_space,
    )


def _decode_lerc(page: TiffPage, data: bytes) -> NDArray:
    """Decode a LERC segment. Masked pixels become NaN in floats and 0 in integers.

    If the segment has one sample fewer than the page, its mask encodes an alpha of 0 or 255.
    """
    outer_compression = page.tags.valueof(LERC_PARAMETERS, (0, 0))[1]
    if outer_compression:
        data = bytes(
            (imagecodecs.zlib_decode, imagecodecs.zstd_decode)[outer_compression - 1](data)
        )
    values, valid_mask = imagecodecs.lerc_decode(data, masks=True)
    valid_mask = np.ones(values.shape[:2], bool) if valid_mask is None else valid_mask
    if valid_mask.ndim == 3:  # one mask per band
        values, valid_mask = np.moveaxis(values, 0, -1), np.moveaxis(valid_mask, 0, -1)
    values, valid_mask = np.atleast_3d(values), np.atleast_3d(valid_mask)
    values = np.where(valid_mask, values, np.nan if values.dtype.kind == "f" else 0)
    if values.shape[2] == page.shaped[-1] - 1:
        return np.dstack([values, valid_mask * np.uint8(255)])
    return values
