"""FITS reader, which selects the science images among the header-data units (HDUs)."""

import gzip
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray

from denoise.core.axes import BANDS, CHANNEL, COLOR, TIME, UNLABELED
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.io.formats.fits import checksums, error_maps
from denoise.io.formats.fits.cards import BLOCK_BYTES
from denoise.io.formats.fits.error_maps import ROLE_KEYWORDS, ErrorExtension
from denoise.io.formats.fits.samples import from_stored, get_stored_dtype, parse_encoding
from denoise.io.gzip_streams import decompress_source, is_gzipped
from denoise.io.limits import check_plane_size
from denoise.io.model import ImageFile, Source

# Words that identify an ancillary image: errors, weights, data quality or calibration.
ANCILLARY_NAME_PATTERN = re.compile(
    r"E?(ERR(S|ORS?)?|I?VAR(IANCE)?|INVVAR|SIG(MA)?|STD(D?EV)?|STAT|UNC(ERT(AINTY)?)?|RMS|NOISE"
    r"|WHT|WGT|WT|WEIGHTS?|CONF|COV(ERAGE)?|(GROUP|PIXEL)?DQ|QUAL(ITY)?|\w*MASKS?|MSK|BPM|BADPIX\w*"
    r"|FLAGS?|CTX|CON|CONTEXT|SEG(MAP|MENTATION)?|SAMP|TIME|EXP(MAP|OSURE|TIME)?|AREA"
    r"|WAVE(LENGTH)?|PSF|APERTURE|D2IMARR|WCSDVARR)(MAP)?"
)
GAIN_KEYWORDS = ("EGAIN", "GAIN")  # where both exist, GAIN is a camera setting
BAYER_KEYWORDS = ("BAYERPAT", "COLORTYP", "BAYER")
# Axis labels by the first four letters of CTYPE (FITS Standard 4.0, tables 25 and 30).
AXIS_TYPES = {
    "RGB": COLOR,
    "STOK": CHANNEL,
    **dict.fromkeys(("TIME", "UTC", "TAI", "TT"), TIME),
    **dict.fromkeys(("FREQ", "ENER", "WAVN", "VRAD", "WAVE", "VOPT", "ZOPT", "AWAV"), BANDS),
    **dict.fromkeys(("VELO", "FELO", "BETA"), BANDS),
}


@dataclass(frozen=True, kw_only=True)
class Hdu:
    """A header-data unit, with its byte offsets in the file."""

    start_offset: int
    data_offset: int
    end_offset: int
    header: fits.Header  # as stored: a compressed image's is that of its table
    is_compressed: bool
    image: Image | None = None  # None unless it is denoised
    errors: ErrorExtension | None = None  # set if it holds the errors of a denoised image


@dataclass(frozen=True)
class NativeFits:
    source: Source
    units: list[Hdu]
    primary_errors: list[ErrorExtension | None]  # the source of each image's noise map


def read_file(source: Source) -> ImageFile[NativeFits]:
    if is_gzipped(source):
        with gzip.open(source.path) as stream:  # check the image size before decompressing
            _check_header(fits.Header.fromfile(stream))
    source = decompress_source(source)
    hdus = source.resources.enter_context(
        fits.open(
            source.open(), memmap=False, do_not_scale_image_data=True, ignore_missing_end=False
        )
    )
    units = _locate_hdus(source, hdus)
    image_indices = [hdu_index for hdu_index, hdu in enumerate(hdus) if _is_image(hdu)]
    science_indices = _select_science_indices(hdus, image_indices)
    images, notes = [], _verify_checksums(source, units)
    for hdu_index in set(image_indices) - set(science_indices):
        hdu, unit = hdus[hdu_index], units[hdu_index]
        image_index = error_maps.find_science_image(hdus, hdu_index, science_indices)
        if (role := error_maps.identify_error_role(hdu.header)) and image_index is not None:
            extension = ErrorExtension(hdu.name, role, _make_image(source, unit, hdu), image_index)
            units[hdu_index] = replace(unit, errors=extension)
    extensions = [unit.errors for unit in units if unit.errors]
    primary_errors = [
        error_maps.select_primary_extension(
            [extension for extension in extensions if extension.image_index == image_index]
        )
        for image_index in range(len(science_indices))
    ]
    for hdu_index, primary in zip(science_indices, primary_errors, strict=True):
        image = _make_image(source, units[hdu_index], hdus[hdu_index])
        name_parts = (f"HDU {hdu_index}", hdus[hdu_index].name)
        images.append(
            replace(
                image,
                read_mask=_find_quality_mask(source, units, hdus, hdu_index),
                name=" ".join(name_parts).strip(),
                mosaic=_get_mosaic_pattern(hdus, hdu_index),
                gain=_get_gain(hdus, hdu_index),
                noise_map=primary and error_maps.build_noise_map(primary),
            )
        )
        units[hdu_index] = replace(units[hdu_index], image=image)
        if _is_quantized(units[hdu_index].header):
            notes.append("lossy tile compression replaced by a lossless one")
    has_tables = any(
        unit.end_offset > unit.data_offset
        for hdu_index, unit in enumerate(units)
        if hdu_index not in image_indices
    )
    return ImageFile(
        images=images,
        native=NativeFits(source, units, primary_errors),
        change_notes=notes,
        native_change_notes=_describe_error_extensions(hdus, units, primary_errors),
        native_only_metadata=["FITS headers and tables" if has_tables else "FITS headers"],
        native_only_pixels=["FITS error and quality images"]
        if len(image_indices) > len(science_indices)
        else [],
    )


def _select_science_indices(hdus: fits.HDUList, image_indices: list[int]) -> list[int]:
    """Return those of `image_indices` that are to be denoised. Raise if there are none."""
    science_indices = [
        hdu_index for hdu_index in image_indices if not _is_ancillary(hdus[hdu_index].header)
    ]
    # If there is a SCI extension, extensions with other names are ancillary.
    if any(hdus[hdu_index].name == "SCI" for hdu_index in science_indices):
        science_indices = [
            hdu_index
            for hdu_index in science_indices
            if hdu_index == 0 or hdus[hdu_index].name.startswith("SCI")
        ]
    if not science_indices:
        content_description = (
            "only error, weight or quality maps"
            if image_indices
            else "no image of two or more axes"
        )
        raise DenoiseError(f"this FITS file holds {content_description}")
    return science_indices


def _describe_error_extensions(
    hdus: fits.HDUList, units: list[Hdu], primary_errors: list[ErrorExtension | None]
) -> list[str]:
    """Return notes on which error extensions the output updates, and which it copies."""
    updated_names, copied_names = set(), set()
    for hdu, unit in zip(hdus, units, strict=True):
        if unit.errors and primary_errors[unit.errors.image_index]:
            updated_names.add(hdu.name)
        elif _is_image(hdu) and error_maps.identify_error_role(hdu.header):
            copied_names.add(hdu.name)
    return [f"{name} now describes the result's error" for name in sorted(updated_names)] + [
        f"{name} is copied, and describes the input's noise, not the result's"
        for name in sorted(copied_names)
    ]


def _get_gain(hdus: fits.HDUList, hdu_index: int) -> float | None:
    """Return the file units per electron, if a card states their inverse."""
    headers = (hdus[hdu_index].header, hdus[0].header)
    values = (header.get(keyword) for keyword in GAIN_KEYWORDS for header in headers)
    return next(
        (1 / value for value in values if type(value) in (int, float) and 1e-6 < value < 1e6), None
    )


def _find_quality_mask(
    source: Source, units: list[Hdu], hdus: fits.HDUList, hdu_index: int
) -> Callable[[int], NDArray[np.bool_]] | None:
    """Return a reader of the pixels flagged in the DQ extension of the same version and shape."""
    expected = ("DQ", hdus[hdu_index].ver, hdus[hdu_index].shape)
    for unit, hdu in zip(units, hdus, strict=True):
        if _is_image(hdu) and (hdu.name, hdu.ver, hdu.shape) == expected:
            return partial(_read_flagged_pixels, _make_image(source, unit, hdu))
    return None


def _read_flagged_pixels(flags: Image, plane_index: int) -> NDArray[np.bool_]:
    return flags.read_frame(plane_index).pixels != 0


def _verify_checksums(source: Source, units: list[Hdu]) -> list[str]:
    """Raise if an HDU's data fail their checksum; return notes where only the header fails.

    Many programs edit a header without updating CHECKSUM. DATASUM then still verifies the pixels.
    """
    notes = []
    for hdu_index, unit in enumerate(units):
        declared_data_sum = str(unit.header.get("DATASUM", "")).strip()
        declared_checksum = str(unit.header.get("CHECKSUM", "")).strip("0 ")
        if not (declared_data_sum.isdecimal() or declared_checksum):
            continue
        data_sum = checksums.compute_checksum(source.path, unit.data_offset, unit.end_offset)
        hdu_sum = checksums.compute_checksum(
            source.path, unit.start_offset, unit.data_offset, initial=data_sum
        )
        is_intact = not declared_checksum or hdu_sum == checksums.VALID_CHECKSUM
        if (
            int(declared_data_sum) != data_sum
            if declared_data_sum.isdecimal()
            else not is_intact and unit.end_offset > unit.data_offset
        ):
            raise ValueError(f"HDU {hdu_index} fails its checksum")
        if not is_intact:
            notes.append(
                f"the header of HDU {hdu_index} has changed since its CHECKSUM was written"
            )
    return notes


def _check_header(header: fits.Header) -> None:
    if header.get("NAXIS", 0) >= 2 and header["NAXIS1"] and header["NAXIS2"]:
        height, width = header["NAXIS2"], header["NAXIS1"]
        check_plane_size(height, width, height * width * abs(header["BITPIX"]) // 8)


def _locate_hdus(source: Source, hdus: fits.HDUList) -> list[Hdu]:
    """Return the byte offsets of each HDU. Raise on a truncated file, where astropy only warns."""
    units = []
    with source.path.open("rb") as file:
        start_offset = 0
        for hdu in hdus:
            file.seek(start_offset)
            header = fits.Header.fromfile(file)
            if _is_image(hdu):
                _check_header(hdu.header)
            data_offset, data_size = file.tell(), _compute_data_size(header)
            source.require_size(data_offset + data_size)
            end_offset = data_offset + data_size + -data_size % BLOCK_BYTES
            is_compressed = isinstance(hdu, fits.CompImageHDU)
            units.append(
                Hdu(
                    start_offset=start_offset,
                    data_offset=data_offset,
                    end_offset=end_offset,
                    header=header,
                    is_compressed=is_compressed,
                )
            )
            start_offset = end_offset
        file.seek(start_offset)
        # Some writers omit the last padding. A part of it means that later HDUs may be lost.
        if source.path.stat().st_size > data_offset + data_size:
            source.require_size(end_offset)
        if file.read(1) == b"X":
            raise EOFError(f"the header of HDU {len(units)} is incomplete")
    return units


def _compute_data_size(header: fits.Header) -> int:
    """Return an HDU's data size in bytes (FITS Standard 4.0, equations 1, 2 and 4)."""
    lengths = [header[f"NAXIS{axis + 1}"] for axis in range(header["NAXIS"])]
    if not lengths:
        return 0
    sample_count = prod(lengths[1:] if header.get("GROUPS") and not lengths[0] else lengths)
    return (
        abs(header["BITPIX"])
        // 8
        * header.get("GCOUNT", 1)
        * (header.get("PCOUNT", 0) + sample_count)
    )


def _is_image(hdu: fits.ImageHDU) -> bool:
    is_image_hdu = isinstance(hdu, fits.PrimaryHDU | fits.ImageHDU) and not isinstance(
        hdu, fits.GroupsHDU
    )
    return is_image_hdu and len(hdu.shape) >= 2 and all(hdu.shape)


def _is_ancillary(header: fits.Header) -> bool:
    roles = " ".join(str(header.get(keyword, "")) for keyword in ROLE_KEYWORDS)
    return any(map(ANCILLARY_NAME_PATTERN.fullmatch, re.findall(r"D2IMARR|[A-Z]+", roles.upper())))


def _get_mosaic_pattern(hdus: fits.HDUList, hdu_index: int) -> str:
    """Return the Bayer pattern from the HDU's header or the primary header, or "".

    Three-plane cubes are exempt: stacking programs leave the keyword in place after demosaicing.
    """
    patterns = [
        str(hdus[header_index].header.get(keyword, ""))
        for header_index in (hdu_index, 0)
        for keyword in BAYER_KEYWORDS
    ]
    valid_patterns = [
        pattern.strip().upper() for pattern in patterns if re.fullmatch("(?i)[RGB]{4} *", pattern)
    ]
    return valid_patterns[0] if valid_patterns and hdus[hdu_index].shape[:-2] != (3,) else ""


def _is_quantized(header: fits.Header) -> bool:
    is_scaled = any(value == "ZSCALE" for value in header["TTYPE*"].values()) or "ZSCALE" in header
    is_smoothed = header.get("ZCMPTYPE") == "HCOMPRESS_1" and header.get("ZVAL1")
    return bool(header.get("ZIMAGE") and (is_scaled or is_smoothed))


def _make_image(source: Source, unit: Hdu, hdu: fits.ImageHDU) -> Image:
    *outer_shape, height, width = hdu.shape
    encoding = parse_encoding(
        unit.header, unit.header["ZBITPIX" if unit.is_compressed else "BITPIX"]
    )
    stored_dtype = get_stored_dtype(encoding.dtype)

    def read_plane(plane_index: int) -> NDArray:
        if unit.is_compressed:
            outer_indices = tuple(map(int, np.unravel_index(plane_index, outer_shape)))
            samples = hdu.section[*outer_indices, :, :].astype(
                stored_dtype.newbyteorder("="), copy=False
            )
        else:
            offset = unit.data_offset + plane_index * height * width * stored_dtype.itemsize
            samples = source.read_array(offset, stored_dtype, (height, width))
        return from_stored(samples, encoding.dtype)[..., None]

    axes = []
    for axis_number, length in zip(range(len(hdu.shape), 2, -1), outer_shape, strict=True):
        label = AXIS_TYPES.get(
            str(unit.header.get(f"CTYPE{axis_number}"))[:4].strip(" -"), UNLABELED
        )
        axes.append((CHANNEL if label == COLOR and length != 3 else label, length))
    return Image(
        plane_shape=(height, width, 1), encoding=encoding, read=read_plane, plane_axes=tuple(axes)
    )
