"""Convert camera colours to sRGB using the tags of a DNG (DNG 1.7, chapter 6)."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from denoise.io.formats.camera.tags import Tag, TagDirectory

D65_ILLUMINANT = 21  # EXIF LightSource code
_DAYLIGHT_ILLUMINANTS = (D65_ILLUMINANT, 20, 22, 23, 1, 9, 10, 4)  # closest to D65 first
SRGB_TO_XYZ = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)


def compute_color_transform(main_tags: TagDirectory, color_count: int) -> tuple[NDArray, NDArray]:
    """Return the white balance gains and the matrix from balanced colours to linear sRGB.

    Their shapes are (color_count,) and (3, color_count), or (1, 1) for a monochrome sensor. The
    smallest gain is 1, so that clipped highlights are white. If `main_tags` has two calibrations,
    the one for daylight is used.
    """
    matrices = {
        main_tags.get_integer(illuminant_tag): main_tags.get_floats(matrix_tag)
        for illuminant_tag, matrix_tag in (
            (Tag.ILLUMINANT_1, Tag.COLOR_MATRIX_1),
            (Tag.ILLUMINANT_2, Tag.COLOR_MATRIX_2),
        )
        if main_tags.get_floats(matrix_tag).size == 3 * color_count
    }
    if color_count == 1:
        return np.ones(1), np.ones((1, 1))
    xyz_to_camera = np.eye(color_count, 3) @ np.linalg.inv(SRGB_TO_XYZ)
    if matrices:
        xyz_to_camera = matrices[
            next(code for code in (*_DAYLIGHT_ILLUMINANTS, *matrices) if code in matrices)
        ].reshape(-1, 3)
    xyz_to_camera = (
        np.resize(main_tags.get_floats(Tag.ANALOG_BALANCE, 1), (color_count, 1)) * xyz_to_camera
    )
    srgb_to_camera = xyz_to_camera @ SRGB_TO_XYZ
    daylight_neutral, neutral = (
        srgb_to_camera.sum(axis=1),
        main_tags.get_floats(Tag.AS_SHOT_NEUTRAL),
    )
    if main_tags.get_floats(Tag.AS_SHOT_WHITE_XY).size == 2 and not neutral.size:
        x, y = main_tags.get_floats(Tag.AS_SHOT_WHITE_XY)
        neutral = xyz_to_camera @ (x, y, 1 - x - y)
    daylight_neutral = np.where(daylight_neutral > 0, daylight_neutral, 1)
    if neutral.size != color_count or neutral.min() <= 0:
        neutral = daylight_neutral
    return neutral.max() / neutral, np.linalg.pinv(srgb_to_camera / daylight_neutral[:, None])


def encode_srgb(linear: NDArray) -> NDArray[np.float32]:
    """Clip `linear` to [0, 1] and apply the sRGB transfer function (IEC 61966-2-1)."""
    table = _build_srgb_table()
    return table[(np.clip(linear, 0, 1) * (len(table) - 1) + 0.5).astype(np.int32)]


@cache
def _build_srgb_table() -> NDArray[np.float32]:
    linear = np.linspace(0, 1, 2**18, dtype=np.float32)
    return np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
