"""Develop a raw image to sRGB with the camera's white balance and no tone curve."""

import io
import math
from collections.abc import Iterator

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from denoise.core.demosaic import interpolate_colors, tile_pattern
from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.core.tiling import Window, split_axis, split_row_bands
from denoise.io.formats.camera import container
from denoise.io.formats.camera.black_equalization import compute_common_black_level
from denoise.io.formats.camera.color import compute_color_transform, encode_srgb
from denoise.io.formats.camera.raw_image import MAX_SAMPLE, RawImage
from denoise.io.formats.camera.tags import BYTE, CFA, UNCOMPRESSED, Tag, TagDirectory
from denoise.io.formats.ifd import SHORT

_BAND_ROW_COUNT = 512  # rows developed at a time, since LibRaw needs 20 bytes per pixel
_HALO = 24  # pixels around a window that demosaicing reads or treats as an edge
_MIN_SIDE = 516  # LibRaw rejects smaller X-Trans mosaics, so they are padded to this size
_MAX_PREVIEW_SIDE = 1600  # pixels
_X_TRANS_GREEN_COUNT = 20


class RawDeveloper:
    """Converts the active area of a `RawImage` to sRGB. Its black levels must be equalised."""

    def __init__(self, raw_image: RawImage) -> None:
        self._raw_image, self._black_level = raw_image, compute_common_black_level(raw_image)
        balance_gains, matrix = compute_color_transform(raw_image.main_tags, raw_image.color_count)
        self._gains = (balance_gains / (raw_image.white_levels - self._black_level)).astype(
            np.float32
        )
        exposure_gain = 2 ** raw_image.main_tags.get_floats(Tag.BASELINE_EXPOSURE, 0)[0]
        self._matrix = (exposure_gain * matrix.T).astype(np.float32)
        scales = raw_image.raw_tags.get_floats(Tag.DEFAULT_SCALE, (1, 1))[::-1]
        self.stretch_factors = scales / scales.min() if scales.min() > 0 else np.ones(2)

    def develop_image(self, image: Image, dtype: np.dtype, *, uncropped: bool = False) -> Image:
        """Return `image` in sRGB with square pixels, cropped to `crop_area` unless `uncropped`.

        Samples span the range of an integer `dtype`, or 0 to 1 for a float one.
        """
        full_window = (slice(0, side) for side in image.plane_shape[:2])
        rows, columns = full_window if uncropped else self._raw_image.crop_area
        size = (rows.stop - rows.start, columns.stop - columns.start)
        height, width = np.rint(self.stretch_factors * size).astype(int).tolist()
        sample_count, encoding = self._matrix.shape[1], SampleEncoding(dtype)
        white_level = 1 if dtype.kind == "f" else encoding.limits[1]

        def read_plane(plane_index: int) -> NDArray:
            plane, pixels = image.read(plane_index), np.empty((*size, sample_count), dtype)
            for _, band, _ in split_axis(size[0], _BAND_ROW_COUNT, 0):
                window = slice(rows.start + band.start, rows.start + band.stop), columns
                pixels[band] = encoding.encode(
                    white_level * self.develop_window(plane, image.encoding, window)
                )
            return _resize_pixels(pixels, height, width)

        color_space = "rgb" if sample_count == 3 else "grey"
        return Image(
            plane_shape=(height, width, sample_count),
            encoding=encoding,
            read=read_plane,
            color_space=color_space,
        )

    def develop_window(
        self, plane: NDArray, encoding: SampleEncoding, window: Window, gain: float = 1
    ) -> NDArray[np.float32]:
        """Return `window` of `plane` as sRGB in [0, 1], with linear values scaled by `gain`."""
        top, left = (max(0, span.start - _HALO) for span in window)
        samples_with_halo = plane[top : window[0].stop + _HALO, left : window[1].stop + _HALO]
        values = np.nan_to_num(encoding.decode(samples_with_halo).astype(np.float32), copy=False)
        core_window = tuple(
            slice(span.start - start, span.stop - start)
            for span, start in zip(window, (top, left), strict=True)
        )
        if (pattern := self._raw_image.cfa_pattern) is None:
            return self._convert_to_srgb(
                self._apply_white_balance(values[core_window], self._gains), gain
            )
        color_indices = tile_pattern(pattern, values.shape, (top, left))
        balanced = self._apply_white_balance(values[..., 0], self._gains[color_indices])
        return self._convert_to_srgb(
            self._demosaic_window(balanced, color_indices)[core_window], gain
        )

    def render_preview(self, plane: NDArray, encoding: SampleEncoding) -> NDArray[np.uint8]:
        """Return the cropped `plane` as sRGB at half size or less, by averaging colour blocks."""
        pattern, crop = self._raw_image.cfa_pattern, self._raw_image.crop_area
        plane, period = plane[crop], 2 if pattern is None else len(pattern)
        if min(plane.shape[:2]) < period:
            return np.zeros((1, 1, self._matrix.shape[1]), np.uint8)
        period_count = math.ceil(max(plane.shape) / _MAX_PREVIEW_SIDE / period)
        block_size = period * min(period_count, min(plane.shape[:2]) // period)
        color_indices = np.zeros((block_size, block_size), int)
        if pattern is not None:
            color_indices = tile_pattern(
                pattern, color_indices.shape, (crop[0].start, crop[1].start)
            )
        means = np.dstack(list(_compute_block_means(plane, color_indices)))
        values = np.nan_to_num(encoding.zero + encoding.scale * means, copy=False)
        pixels = np.empty((*values.shape[:2], self._matrix.shape[1]), np.uint8)
        for rows in split_row_bands(values):
            pixels[rows] = np.rint(
                255 * self._convert_to_srgb(self._apply_white_balance(values[rows], self._gains))
            )
        return _resize_pixels(
            pixels, *np.rint(self.stretch_factors * pixels.shape[:2]).astype(int).tolist()
        )

    def _apply_white_balance(self, values: NDArray, gains: NDArray) -> NDArray:
        return np.minimum((values - np.float32(self._black_level)) * gains, 1)

    def _convert_to_srgb(self, balanced: NDArray, gain: float = 1) -> NDArray[np.float32]:
        return encode_srgb(balanced @ (np.float32(gain) * self._matrix))

    def _demosaic_window(self, balanced: NDArray, color_indices: NDArray) -> NDArray:
        """Demosaic Bayer and X-Trans with LibRaw; interpolate others, which it handles poorly."""
        mosaic = self._raw_image.mosaic
        is_bayer = mosaic in ("RGGB", "BGGR", "GRBG", "GBRG")
        is_x_trans = len(mosaic) == 36 and mosaic.count("G") == _X_TRANS_GREEN_COUNT
        period, (height, width) = math.isqrt(len(mosaic)), balanced.shape
        if not (is_bayer or is_x_trans) or min(height, width) < period:
            return interpolate_colors(balanced, color_indices, self._raw_image.color_count)
        if is_x_trans or min(height, width) < _HALO:
            balanced = balanced[
                np.ix_(
                    _compute_padding_indices(height, period),
                    _compute_padding_indices(width, period),
                )
            ]
        return _demosaic_with_libraw(balanced, color_indices[:period, :period])[:height, :width]


def _compute_padding_indices(length: int, period: int) -> NDArray[np.intp]:
    """Return indices that pad an axis of `length` to `_MIN_SIDE` by repeating its last `period`."""
    padding_indices = length - period + np.arange(max(0, _MIN_SIDE - length)) % period
    return np.concatenate([np.arange(length), padding_indices])


def _compute_block_means(plane: NDArray, color_indices: NDArray) -> Iterator[NDArray]:
    """Yield each colour's mean in every block of `plane`; `color_indices` maps one square block."""
    block_size = len(color_indices)
    height, width = (length // block_size * block_size for length in plane.shape[:2])
    for color_index in np.unique(color_indices):
        sites = np.argwhere(color_indices == color_index)
        total = np.zeros((height // block_size, width // block_size, plane.shape[2]), np.float32)
        for row, column in sites:
            total += plane[row:height:block_size, column:width:block_size]
        yield total / len(sites)


def _demosaic_with_libraw(balanced: NDArray, pattern: NDArray) -> NDArray[np.float32]:
    """Demosaic a white-balanced mosaic as a minimal DNG, with LibRaw's colour processing off."""
    import rawpy

    samples = np.rint(balanced.clip(0, 1) * MAX_SAMPLE).astype("<u2")
    tags, file = TagDirectory(), io.BytesIO()
    tags.set_numbers(Tag.DNG_VERSION, BYTE, (1, 4, 0, 0))
    tags.set_numbers(Tag.PHOTOMETRIC, SHORT, CFA)
    tags.set_numbers(Tag.CFA_REPEAT_PATTERN_DIM, SHORT, pattern.shape)
    tags.set_numbers(Tag.CFA_PATTERN, BYTE, pattern)
    container.set_layout_tags(tags, (*samples.shape, 1), bit_depth=16, compression=UNCOMPRESSED)
    container.write_header(file, tags.byte_order)
    container.append_segments(file, tags, [samples.tobytes()])
    container.write_main_directory(file, tags)
    file.seek(0)
    with rawpy.imread(file) as decoded:
        rgb = decoded.postprocess(
            demosaic_algorithm=rawpy.DemosaicAlgorithm.PPG if len(pattern) > 2 else None,
            output_color=rawpy.ColorSpace.raw,
            output_bps=16,
            gamma=(1, 1),
            no_auto_bright=True,
            no_auto_scale=True,
            user_flip=0,
        )
    return rgb * np.float32(1 / MAX_SAMPLE)


def _resize_pixels(pixels: NDArray, height: int, width: int) -> NDArray:
    if pixels.shape[:2] == (height, width):
        return pixels
    resized = np.empty((height, width, pixels.shape[2]), pixels.dtype)
    for channel_index in range(pixels.shape[2]):
        plane = PIL.Image.fromarray(pixels[..., channel_index].astype(np.float32))
        resized_plane = plane.resize((width, height), PIL.Image.Resampling.BILINEAR)
        resized[..., channel_index] = SampleEncoding(pixels.dtype).encode(np.asarray(resized_plane))
    return resized
