"""The pixel format of a TIFF page, and conversion between its stored samples and a plane."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffPage

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import COLOR_SPACES
from denoise.io.formats import COMPLEX_ERROR_MESSAGE
from denoise.io.formats.palette import is_gray
from denoise.io.formats.tiff.segments import GDAL_NODATA

COLOR_SPACES_BY_PHOTOMETRIC = {
    PHOTOMETRIC.RGB: "rgb",
    PHOTOMETRIC.SEPARATED: "cmyk",
    PHOTOMETRIC.YCBCR: "ycbcr",
    PHOTOMETRIC.CIELAB: "lab",
    PHOTOMETRIC.ICCLAB: "lab",
    PHOTOMETRIC.ITULAB: "lab",
}
GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
FLIPPED_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.CIELAB)
PHOTOMETRIC_TAG = 262
# The largest mean difference between adjacent entries of a display lookup table, as a fraction of
# its maximum.
MAX_SMOOTH_PALETTE_STEP = 0.03


@dataclass(frozen=True, kw_only=True)
class PixelFormat:
    """A page's dimensions and sample format, which all planes of an image must share."""

    height: int
    width: int
    sample_count: int  # after decoding
    dtype: np.dtype  # after decoding
    bit_depth: int  # as stored
    photometric: int  # after decoding: RGB for a palette or for JPEG's YCbCr
    extra_sample_types: tuple[int, ...]
    is_indexed: bool
    no_data: str | None

    @classmethod
    def from_page(cls, page: TiffPage, *, is_scientific: bool) -> Self:
        """Return the pixel format of `page`.

        If `is_scientific` (ImageJ or OME), a smooth palette is treated as a display lookup table,
        and the samples as intensities.
        """
        _check_supported(page)
        assert page.dtype is not None
        photometric = page.photometric if PHOTOMETRIC_TAG in page.tags else PHOTOMETRIC.MINISBLACK
        dtype, sample_count = page.dtype, page.samplesperpixel
        palette = _get_palette(page) if photometric == PHOTOMETRIC.PALETTE else None
        is_indexed = palette is not None and not (is_scientific and _is_smooth_palette(palette))
        if palette is not None and is_indexed:
            photometric = PHOTOMETRIC.RGB if palette.shape[1] == 3 else PHOTOMETRIC.MINISBLACK
            dtype, sample_count = palette.dtype, sample_count + palette.shape[1] - 1
        if photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG:
            photometric = PHOTOMETRIC.RGB if page.planarconfig == 1 else photometric
        if sample_count < TIFF.PHOTOMETRIC_SAMPLES.get(photometric, 1):
            photometric = PHOTOMETRIC.MINISBLACK
        uses_full_dtype = is_indexed or dtype.kind != "u" or not isinstance(page.bitspersample, int)
        extra_count = sample_count - TIFF.PHOTOMETRIC_SAMPLES.get(photometric, 1)
        default_extra_type = (
            EXTRASAMPLE.UNASSALPHA if (photometric, extra_count) == (PHOTOMETRIC.RGB, 1) else 0
        )
        return cls(
            height=page.imagelength,
            width=page.imagewidth,
            sample_count=sample_count,
            dtype=dtype,
            bit_depth=8 * dtype.itemsize if uses_full_dtype else page.bitspersample,
            photometric=photometric,
            extra_sample_types=(*[0] * extra_count, *(page.extrasamples or [default_extra_type]))[
                -extra_count:
            ]
            if extra_count
            else (),
            is_indexed=is_indexed,
            no_data=page.tags.valueof(GDAL_NODATA),
        )

    @property
    def color_space(self) -> str:
        return COLOR_SPACES_BY_PHOTOMETRIC.get(self.photometric, "grey")  # type: ignore[call-overload]

    @property
    def alpha_index(self) -> int | None:
        alpha_indices = [
            index
            for index, sample_type in enumerate(self.extra_sample_types)
            if sample_type != EXTRASAMPLE.UNSPECIFIED
        ]
        return len(COLOR_SPACES[self.color_space]) + alpha_indices[0] if alpha_indices else None

    @property
    def is_packed(self) -> bool:
        return self.dtype.kind == "u" and self.bit_depth != 8 * self.dtype.itemsize

    @property
    def widening_factor(self) -> int:
        """The factor that scales 2-bit or 4-bit samples to 0 to 255; 1 for other bit depths."""
        return 255 // (2**self.bit_depth - 1) if self.bit_depth in (2, 4) else 1

    @property
    def encoding(self) -> SampleEncoding:
        maximum = 2**self.bit_depth - 1 if self.is_packed and self.widening_factor == 1 else None
        no_data = self._parse_no_data()
        if no_data is not None and self.photometric == PHOTOMETRIC.MINISWHITE:
            no_data = self.flip_sample_bits(np.full((1, 1, 1), no_data, self.dtype)).item()
        return SampleEncoding(self.dtype, maximum=maximum, no_data=no_data)

    def flip_sample_bits(self, plane: NDArray) -> NDArray:
        """Convert min-is-white to min-is-black, or signed a* and b* to offset; self-inverse."""
        if self.dtype.kind != "u" or self.photometric not in FLIPPED_PHOTOMETRICS:
            return plane
        xor_masks = np.zeros(plane.shape[2], self.dtype)
        if self.photometric == PHOTOMETRIC.MINISWHITE:
            xor_masks[0] = (2**self.bit_depth - 1) * self.widening_factor
        else:
            xor_masks[1:3] = 2 ** (self.bit_depth - 1)
        return plane ^ xor_masks

    def to_plane(self, page: TiffPage, stored_samples: NDArray) -> NDArray:
        """Return the (height, width, samples) plane of `stored_samples`, with any palette applied.

        `stored_samples` has shape (separate samples, 1, height, width, contiguous samples).
        """
        plane = (
            stored_samples[0, 0]
            if len(stored_samples) == 1
            else stored_samples[:, 0, ..., 0].transpose(1, 2, 0)
        )
        if self.is_indexed:
            colors = _get_palette(page)[plane[..., 0].astype(np.uint16, copy=False)]
            if plane.shape[2] == 1:
                return colors
            widening_factor = np.iinfo(self.dtype).max // (2**page.bitspersample - 1)
            return np.dstack([colors, plane[..., 1:].astype(self.dtype) * widening_factor])
        return self.flip_sample_bits(
            plane if self.widening_factor == 1 else plane * np.uint8(self.widening_factor)
        )

    def _parse_no_data(self) -> float | None:
        """Return GDAL's no-data value as a sample, or None if no sample can equal it."""
        try:
            value = float(str(self.no_data).replace(",", "."))
        except ValueError:
            return None
        if self.is_indexed or not np.isfinite(value):
            return None
        sample = SampleEncoding(self.dtype).encode(np.array([value])).item()
        return sample if self.dtype.kind == "f" or sample == value else None


def _check_supported(page: TiffPage) -> None:
    if page.dtype is None or page.dtype.kind == "c":
        raise DenoiseError(COMPLEX_ERROR_MESSAGE)
    if page.imagedepth > 1:
        raise DenoiseError("volumetric TIFF pages are not supported; save each plane as a page")
    if page.photometric not in (*COLOR_SPACES_BY_PHOTOMETRIC, *GRAY_PHOTOMETRICS):
        raise DenoiseError(
            f"TIFF colour space {page.photometric!r} is not supported; save it as RGB"
        )


def _get_palette(page: TiffPage) -> NDArray:
    """Return the palette as (entries, 3), or (entries, 1) if grey; uint8 if that is lossless."""
    palette = np.asarray(page.colormap).T
    palette = palette[:, :1] if is_gray(palette) else palette
    high_bytes, low_bytes = np.divmod(palette, 256)
    if not high_bytes.any():  # 8-bit entries, an error of old writers that libtiff accepts too
        return low_bytes.astype(np.uint8)
    return (
        high_bytes.astype(np.uint8)
        if not low_bytes.any() or (low_bytes == high_bytes).all()
        else palette.astype("uint16")
    )


def _is_smooth_palette(palette: NDArray) -> bool:
    """Return whether `palette` is a smooth ramp, unlike that of a colour-quantised photograph."""
    steps = np.abs(np.diff(palette.astype(float), axis=0)).max(axis=1)
    return bool(
        steps[steps > 0].sum() <= MAX_SMOOTH_PALETTE_STEP * palette.max() * np.count_nonzero(steps)
    )
