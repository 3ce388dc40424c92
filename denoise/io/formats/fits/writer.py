"""FITS writer, which replaces the input's image HDUs, or creates new ones in a conversion."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import COLOR
from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.core.tiling import split_row_bands
from denoise.io.formats.fits import checksums, error_maps, tiles
from denoise.io.formats.fits.cards import BLOCK_BYTES, HeaderCards
from denoise.io.formats.fits.error_maps import ErrorExtension
from denoise.io.formats.fits.reader import Hdu, NativeFits
from denoise.io.formats.fits.samples import set_encoding_cards, to_stored
from denoise.io.gzip_streams import open_gzip_writer
from denoise.io.layout import to_planar
from denoise.io.model import ImageFile, WriteOptions

CHECKSUM_KEYWORDS = ("CHECKSUM", "DATASUM", "ZHECKSUM", "ZDATASUM")
RANGE_KEYWORDS = ("DATAMIN", "DATAMAX")
COPY_BUFFER_BYTES = 2**20
GZIP_LEVEL = 6


def write_file(file: BinaryIO, contents: ImageFile[NativeFits], options: WriteOptions) -> None:
    with open_gzip_writer(file, options.name, compression_level=GZIP_LEVEL) as uncompressed_file:
        _write_hdus(uncompressed_file, contents, options)


def _write_hdus(file: BinaryIO, contents: ImageFile[NativeFits], options: WriteOptions) -> None:
    native = contents.native
    if native is None:
        for image_index, planar in enumerate(map(to_planar, contents.images)):
            header = _build_header(planar, primary=image_index == 0)
            for line in (contents.metadata.comment or "").splitlines() if image_index == 0 else ():
                header.add_text("COMMENT", line)
            _write_image(file, header, planar, options)
        return
    images = iter(contents.images)
    for unit in native.units:
        original: Image | None
        image: Image | None
        if unit.errors:
            original, image = unit.errors.values, _update_errors(unit.errors, contents)
        else:
            original, image = unit.image, unit.image and next(images)
        if original is None or image is None:
            _copy_hdu(native, unit, file)
            continue
        header_bytes = native.source.read_array(
            unit.start_offset, np.dtype("uint8"), (unit.data_offset - unit.start_offset,)
        )
        header = HeaderCards(header_bytes.tobytes())
        if image.encoding != original.encoding:
            set_encoding_cards(
                header, image.encoding, keyword="ZBITPIX" if unit.is_compressed else "BITPIX"
            )
        if unit.is_compressed:
            tiles.prepare_table_header(header, image)
        _write_image(file, header, image, options, replace(unit, image=original))


def _update_errors(extension: ErrorExtension, contents: ImageFile[NativeFits]) -> Image | None:
    """Return the errors of the image that is written, or None if it has no uncertainty."""
    primary = contents.require_native().primary_errors[extension.image_index]
    uncertainty = contents.images[extension.image_index].uncertainty
    return primary and uncertainty and error_maps.update_extension(extension, primary, uncertainty)


def _copy_hdu(native: NativeFits, unit: Hdu, file: BinaryIO) -> None:
    with native.source.path.open("rb") as input_file:
        input_file.seek(unit.start_offset)
        for offset in range(unit.start_offset, unit.end_offset, COPY_BUFFER_BYTES):
            size = min(COPY_BUFFER_BYTES, unit.end_offset - offset)
            file.write(input_file.read(size).ljust(size, b"\0"))  # the last HDU may lack padding


def _write_image(
    file: BinaryIO,
    header: HeaderCards,
    image: Image,
    options: WriteOptions,
    unit: Hdu | None = None,
) -> None:
    has_checksum = any(keyword in header for keyword in CHECKSUM_KEYWORDS)
    header.remove("|".join(CHECKSUM_KEYWORDS))
    if has_checksum:
        header.update(checksums.PLACEHOLDERS)
    header.add_text("HISTORY", options.history)
    header_offset = file.tell()
    data_offset = header_offset + file.write(bytes(header))
    input_range, output_range = _ValueRange(), _ValueRange()
    bands = _iter_row_bands(image)
    if unit and unit.image and any(keyword in header for keyword in RANGE_KEYWORDS):
        for band in _iter_row_bands(unit.image):
            input_range.include_band(band, unit.image.encoding)
        bands = (output_range.include_band(band, image.encoding) for band in bands)
    if unit and unit.is_compressed:
        tiles.write_tiles(file, header, image, map(to_stored, bands))
    else:
        file.writelines(to_stored(band).data for band in bands)
    end_offset = file.tell() + file.write(bytes(-file.tell() % BLOCK_BYTES))
    _update_range_cards(header, input_range, output_range)
    if has_checksum:
        checksums.update_checksum_cards(header, file, data_offset, end_offset)
    file.seek(header_offset)
    file.write(bytes(header))
    file.seek(end_offset)


def _iter_row_bands(image: Image) -> Iterator[NDArray]:
    """Yield the rows of `image` in bands. In floats, no-data samples are replaced by NaN."""
    encoding = image.encoding
    has_float_no_data = encoding.dtype.kind == "f" and encoding.no_data is not None
    for plane_index in range(image.plane_count):
        plane = image.read(plane_index)[..., 0]
        for rows in split_row_bands(plane):
            band = plane[rows]
            yield np.where(band == encoding.no_data, np.nan, band) if has_float_no_data else band


@dataclass
class _ValueRange:
    minimum: float = np.inf
    maximum: float = -np.inf

    def include_band(self, band: NDArray, encoding: SampleEncoding) -> NDArray:
        """Extend the range by the valid values of `band`, and return `band`."""
        valid_samples = band[np.isfinite(band) & (band != encoding.no_data)]
        if valid_samples.size:
            values = encoding.decode(np.array([valid_samples.min(), valid_samples.max()])).tolist()
            self.minimum, self.maximum = min(self.minimum, *values), max(self.maximum, *values)
        return band


def _update_range_cards(
    header: HeaderCards, input_range: _ValueRange, output_range: _ValueRange
) -> None:
    """Update DATAMIN and DATAMAX where they describe the data's range rather than the sensor's."""
    for keyword, input_limit, output_limit in zip(
        RANGE_KEYWORDS, astuple(input_range), astuple(output_range), strict=True
    ):
        card_value = header.get(keyword)
        if (
            isinstance(card_value, int | float)
            and np.isfinite(output_limit)
            and output_limit != input_limit
        ):
            is_newly_exceeded = (
                output_range.minimum < card_value < output_range.maximum
                and not input_range.minimum < card_value < input_range.maximum
            )
            if is_newly_exceeded or np.isclose(card_value, input_limit, atol=0):
                header.update({keyword: output_limit})


def _build_header(image: Image, *, primary: bool) -> HeaderCards:
    header = HeaderCards()
    axes = [("X", image.plane_shape[1]), ("Y", image.plane_shape[0]), *reversed(image.plane_axes)]
    header.update({"SIMPLE": True} if primary else {"XTENSION": "IMAGE"})
    header.update({"BITPIX": 8, "NAXIS": len(axes)})
    header.update(
        {f"NAXIS{axis_number}": length for axis_number, (_, length) in enumerate(axes, start=1)}
    )
    header.update({"EXTEND": True} if primary else {"PCOUNT": 0, "GCOUNT": 1})
    header.update(
        {
            f"CTYPE{axis_number}": "RGB"
            for axis_number, (label, _) in enumerate(axes, 1)
            if label == COLOR
        }
    )
    set_encoding_cards(header, image.encoding)
    return header
