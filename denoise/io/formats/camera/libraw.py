"""Decode a vendor raw file with LibRaw, and convert its metadata to DNG tags."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoise.io.formats.camera import capture_metadata
from denoise.io.formats.camera.color import D65_ILLUMINANT, SRGB_TO_XYZ
from denoise.io.formats.camera.levels import estimate_clipping_level, refine_black_levels
from denoise.io.formats.camera.raw_image import RawImage
from denoise.io.formats.camera.tags import (
    BYTE,
    CFA,
    FILTER_LETTERS,
    LINEAR_RAW,
    SIGNED_RATIONAL,
    Tag,
    TagDirectory,
)
from denoise.io.formats.exif import LAYOUTS_BY_HEADER
from denoise.io.formats.ifd import LONG, RATIONAL, SHORT
from denoise.io.model import Source

DIAGONAL_SENSOR_MESSAGE = (
    "its sensor has diagonal rows, as Fujifilm's SuperCCD does; develop it to TIFF first"
)
_UNSUPPORTED_FILE_MESSAGE = (
    "unknown to LibRaw (camera or compression), or truncated; convert it to DNG"
)
# LibRaw corrects these formats during development; a DNG of their samples would lack that step.
_UNSUPPORTED_SIGNATURES = {
    rb"FOVb": "a Foveon sensor needs its maker's colour processing; develop it to TIFF first",
    rb".{0,28}(IIII.waR|MMMMRaw)": "Phase One's calibration can't be preserved; convert it to DNG",
}
_CFA_PERIODS = (1, 2, 4, 6, 8, 16)
_EXIF_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # indexed by LibRaw's `flip`
# Clipping levels of cameras that don't record one, and for which LibRaw assumes the full range.
_WHITE_LEVELS = {"Canon EOS 30D": 3398}  # as measured for darktable


@contextmanager
def open_with_libraw(source: Source) -> Iterator[Any]:
    """Open and unpack `source`, and yield its `rawpy.RawPy`."""
    import rawpy

    with rawpy.RawPy() as decoded:
        try:
            decoded.open_buffer(source.open())  # `open_file` fails on a name that isn't UTF-8
            decoded.unpack()
        except rawpy.LibRawFileUnsupportedError as error:
            raise NotImplementedError(_UNSUPPORTED_FILE_MESSAGE) from error
        except rawpy.LibRawError as error:
            message = error.args[0].decode() if isinstance(error.args[0], bytes) else error.args[0]
            raise ValueError(f"LibRaw: {message}") from error
        yield decoded


def read_with_libraw(source: Source) -> RawImage:
    content = source.path.read_bytes()
    for magic, message in _UNSUPPORTED_SIGNATURES.items():
        if re.match(magic, content, re.DOTALL):
            raise NotImplementedError(message)
    with open_with_libraw(source) as decoded:
        sizes = decoded.sizes
        samples = np.atleast_3d(decoded.raw_image_visible)
        is_super_ccd = content.startswith(b"FUJIFILM") and sizes.width == sizes.height + 1
        if is_super_ccd or samples.shape[:2] != (sizes.height, sizes.width):
            raise NotImplementedError(DIAGONAL_SENSOR_MESSAGE)
        if samples.shape[2] > 1 and decoded.num_colors > 3:
            raise NotImplementedError("four samples per pixel; convert it to DNG")
        main_tags, notes = capture_metadata.extract_main_tags(content, decoded)
        if content[:4] in LAYOUTS_BY_HEADER and not main_tags.get_text(
            Tag.MAKE
        ) + main_tags.get_text(Tag.MODEL):
            raise NotImplementedError("it names no camera, so LibRaw would guess its colours")
        raw_tags = TagDirectory(main_tags.byte_order)
        color_count = _set_cfa_tags(raw_tags, decoded)
        _set_level_tags(raw_tags, main_tags, decoded, samples[..., :color_count])
        _set_geometry_tags(raw_tags, sizes)
        stored_samples = np.atleast_3d(decoded.raw_image)[..., :color_count].copy()
        notes += _set_color_tags(main_tags, decoded, color_count) if color_count > 1 else []
        main_tags.set_numbers(Tag.DNG_VERSION, BYTE, (1, 4, 0, 0))
        main_tags.set_numbers(Tag.DNG_BACKWARD_VERSION, BYTE, (1, 1, 0, 0))
        main_tags.set_numbers(Tag.ORIENTATION, SHORT, _EXIF_ORIENTATIONS[sizes.flip & 7])
        if source.name != "-":
            main_tags.set_text(Tag.ORIGINAL_RAW_FILE_NAME, source.name)
        return RawImage(samples=stored_samples, main_tags=main_tags, raw_tags=raw_tags, notes=notes)


def _get_cfa_channels(decoded: Any) -> NDArray[np.intp] | None:
    """Return LibRaw's channel index at each site of one square CFA period; None without a CFA."""
    if decoded.raw_image.ndim > 2 or decoded.num_colors == 1:
        return None
    top, left, side = decoded.sizes.top_margin, decoded.sizes.left_margin, 48
    # `raw_pattern` starts in the masked border, and is too short for some cameras.
    grid = np.array([decoded.raw_color(top + y, left + x) for y, x in np.ndindex(side, side)])
    grid = grid.reshape(side, side)
    period = next(
        size
        for size in _CFA_PERIODS
        if (np.tile(grid[:size, :size], [side // size] * 2) == grid).all()
    )
    return grid[:period, :period]


def _set_cfa_tags(raw_tags: TagDirectory, decoded: Any) -> int:
    """Set the CFA tags in `raw_tags`, and return the number of colour planes."""
    channels = _get_cfa_channels(decoded)
    raw_tags.set_numbers(Tag.PHOTOMETRIC, SHORT, LINEAR_RAW if channels is None else CFA)
    if channels is None:
        return int(decoded.num_colors)
    letters = decoded.color_desc.decode().replace("E", "C").replace("T", "C")  # emerald, teal
    color_codes = [FILTER_LETTERS.index(letter) for letter in letters]
    plane_colors = list(dict.fromkeys(color_codes[: decoded.num_colors]))
    raw_tags.set_numbers(Tag.CFA_REPEAT_PATTERN_DIM, SHORT, channels.shape)
    raw_tags.set_numbers(Tag.CFA_PATTERN, BYTE, np.take(color_codes, channels))
    raw_tags.set_numbers(Tag.CFA_PLANE_COLOR, BYTE, plane_colors)
    raw_tags.set_numbers(Tag.CFA_LAYOUT, SHORT, 1)
    return len(plane_colors)


def _set_level_tags(
    raw_tags: TagDirectory, main_tags: TagDirectory, decoded: Any, samples: NDArray
) -> None:
    channels, sample_count = _get_cfa_channels(decoded), samples.shape[2]
    black_levels = np.array(decoded.black_level_per_channel)
    black_levels = (
        black_levels[None, None, :sample_count]
        if channels is None
        else black_levels[channels, None]
    )
    if main_tags.get_text(Tag.MAKE) == "Canon" and black_levels.shape == (2, 2, 1):
        top, left = decoded.sizes.top_margin, decoded.sizes.left_margin
        rows = decoded.raw_image[top : top + len(samples)]
        black_levels = refine_black_levels(rows, slice(left, left + samples.shape[1]), black_levels)
    if sample_count == 1 and not np.ptp(black_levels):
        black_levels = black_levels[:1, :1]
    raw_tags.set_numbers(Tag.BLACK_LEVEL_REPEAT_DIM, SHORT, black_levels.shape[:2])
    raw_tags.set_numbers(
        Tag.BLACK_LEVEL, RATIONAL if (black_levels % 1).any() else LONG, black_levels
    )
    white_level = _WHITE_LEVELS.get(main_tags.get_text(Tag.MODEL), decoded.white_level)
    # Canon records the clipping level for each ISO. Other vendors record the linearity limit.
    recorded_white_level = min(decoded.camera_white_level_per_channel or [0])
    if (
        main_tags.get_text(Tag.MAKE) == "Canon"
        and sample_count == 1
        and white_level / 2 < recorded_white_level < white_level
    ):
        white_level = recorded_white_level
    raw_tags.set_numbers(
        Tag.WHITE_LEVEL,
        LONG,
        [estimate_clipping_level(samples, int(black_levels.max()), white_level)] * sample_count,
    )


def _set_geometry_tags(raw_tags: TagDirectory, sizes: Any) -> None:
    top, left, pixel_aspect = sizes.top_margin, sizes.left_margin, sizes.pixel_aspect
    raw_tags.set_numbers(Tag.ACTIVE_AREA, LONG, (top, left, top + sizes.height, left + sizes.width))
    raw_tags.set_numbers(
        Tag.DEFAULT_SCALE, RATIONAL, (max(pixel_aspect, 1), max(1 / pixel_aspect, 1))
    )
    full_size, crop_size = (sizes.width, sizes.height), (sizes.crop_width, sizes.crop_height)
    crop_origin = (sizes.crop_left_margin - left, sizes.crop_top_margin - top)
    is_crop_valid = (
        min(crop_origin) >= 0
        and min(crop_size) > 0
        and (np.add(crop_origin, crop_size) <= full_size).all()
    )
    raw_tags.set_numbers(Tag.CROP_ORIGIN, LONG, crop_origin if is_crop_valid else (0, 0))
    raw_tags.set_numbers(Tag.CROP_SIZE, LONG, crop_size if is_crop_valid else full_size)


def _set_color_tags(main_tags: TagDirectory, decoded: Any, color_count: int) -> list[str]:
    """Set the colour matrix and white balance tags; return a note if the balance is unknown."""
    daylight_gains, camera_gains = (
        np.array(multipliers[:color_count])
        for multipliers in (decoded.daylight_whitebalance, decoded.camera_whitebalance)
    )
    matrix = decoded.rgb_xyz_matrix[:color_count]
    if not matrix.any():
        matrix = np.linalg.pinv(SRGB_TO_XYZ @ _estimate_color_matrix(decoded, color_count))
        matrix /= daylight_gains[:, None] if daylight_gains.min() > 0 else 1
    main_tags.set_numbers(Tag.COLOR_MATRIX_1, SIGNED_RATIONAL, matrix)
    main_tags.set_numbers(Tag.ILLUMINANT_1, SHORT, D65_ILLUMINANT)
    if camera_gains.min() <= 0:
        return ["the camera's white balance is unknown, so each editor will choose one"]
    main_tags.set_numbers(Tag.AS_SHOT_NEUTRAL, RATIONAL, camera_gains[1] / camera_gains)
    return []


def _estimate_color_matrix(decoded: Any, color_count: int) -> NDArray:
    """Estimate LibRaw's matrix from balanced colours to sRGB, which rawpy omits for some cameras.

    The samples of `decoded` are overwritten with random low-saturation colours, and the matrix is a
    least-squares fit between their developments in camera space and in sRGB.
    """
    import rawpy

    black_level, samples = max(decoded.black_level_per_channel), decoded.raw_image
    low, high = np.interp((0.4, 0.5), (0, 1), (black_level, decoded.white_level)).astype(int)
    samples[...] = np.random.default_rng(0).integers(low, high, samples.shape, np.uint16)
    linear_options = {"gamma": (1, 1), "no_auto_bright": True, "output_bps": 16, "user_wb": [1] * 4}
    camera_pixels, srgb_pixels = (
        decoded.postprocess(half_size=True, output_color=color_space, **linear_options)[
            ::4, ::4
        ].copy()
        for color_space in (rawpy.ColorSpace.raw, rawpy.ColorSpace.sRGB)
    )
    return np.linalg.lstsq(
        camera_pixels[..., :color_count].reshape(-1, color_count), srgb_pixels.reshape(-1, 3)
    )[0].T
