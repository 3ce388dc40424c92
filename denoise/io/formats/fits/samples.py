"""Conversion between numpy dtypes and FITS sample types.

FITS stores unsigned bytes and signed big-endian integers. An offset in BZERO represents the
opposite signedness.
"""

import numpy as np
from astropy.io.fits import Header
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.io.formats.fits.cards import HeaderCards

DTYPES_BY_BITPIX = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}


def _get_bitpix(dtype: np.dtype) -> int:
    return dtype.itemsize * (-8 if dtype.kind == "f" else 8)


def get_stored_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(DTYPES_BY_BITPIX[_get_bitpix(dtype)])


def parse_encoding(header: Header, bitpix: int) -> SampleEncoding:
    """Return the sample encoding that `bitpix` and the BSCALE, BZERO and BLANK cards define."""
    stored_dtype = np.dtype(DTYPES_BY_BITPIX[bitpix]).newbyteorder("=")
    scale, zero = header.get("BSCALE", 1), header.get("BZERO", 0)
    if stored_dtype.kind == "f":
        return SampleEncoding(stored_dtype, scale, zero)
    blank = header.get("BLANK", header.get("ZBLANK"))
    if (
        not isinstance(blank, int)
        or not np.iinfo(stored_dtype).min <= blank <= np.iinfo(stored_dtype).max
    ):
        blank = None
    opposite_sign_dtype = np.dtype(
        f"{'i' if stored_dtype.kind == 'u' else 'u'}{stored_dtype.itemsize}"
    )
    if scale == 1 and zero == _get_sign_offset(opposite_sign_dtype):
        return SampleEncoding(
            opposite_sign_dtype,
            no_data=None if blank is None else blank + _get_sign_offset(opposite_sign_dtype),
        )
    return SampleEncoding(stored_dtype, scale, zero, no_data=blank)


def set_encoding_cards(
    header: HeaderCards, encoding: SampleEncoding, *, keyword: str = "BITPIX"
) -> None:
    """Set the BITPIX (`keyword`), BSCALE, BZERO and BLANK cards that declare `encoding`."""
    header.remove("BSCALE|BZERO|Z?BLANK")
    header.update({keyword: _get_bitpix(encoding.dtype)})
    sign_offset = _get_sign_offset(encoding.dtype)
    if encoding.is_scaled:
        header.update(
            {"BSCALE": encoding.scale, "BZERO": encoding.zero + encoding.scale * sign_offset}
        )
    elif sign_offset:
        header.update({"BSCALE": 1, "BZERO": sign_offset})
    if encoding.no_data is not None and encoding.dtype.kind != "f":
        header.update({"BLANK": int(encoding.no_data) - sign_offset})


def from_stored(samples: NDArray, dtype: np.dtype) -> NDArray:
    """Convert stored `samples`, which must be in native byte order, to `dtype` in place."""
    if not _get_sign_offset(dtype):
        return samples
    shifted_samples = samples.view(dtype)
    shifted_samples ^= dtype.type(_get_sign_offset(dtype))
    return shifted_samples


def to_stored(samples: NDArray) -> NDArray:
    """Return `samples` as a contiguous big-endian array of the FITS sample type."""
    if sign_offset := _get_sign_offset(samples.dtype):
        samples = (samples ^ samples.dtype.type(sign_offset)).view(
            get_stored_dtype(samples.dtype).str[1:]
        )
    return np.ascontiguousarray(samples, get_stored_dtype(samples.dtype))


def _get_sign_offset(dtype: np.dtype) -> int:
    """Return the BZERO value that represents `dtype`; 0 if FITS stores it directly."""
    if dtype.kind == get_stored_dtype(dtype).kind:
        return 0
    return -128 if dtype.kind == "i" else 2 ** (8 * dtype.itemsize - 1)
