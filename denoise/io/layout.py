"""Pixel layout changes for formats that need them: EXIF orientation and planar samples."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import CHANNEL, COLOR
from denoise.core.image import Image
from denoise.core.tiling import Window

UPRIGHT_ORIENTATION = 1
INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other orientation is its own inverse
# For each EXIF orientation: whether the plane is transposed, and the axes that are then reversed.
_ORIENTATION_TRANSFORMS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


def orient_plane(plane: NDArray, orientation: int) -> NDArray:
    """Return a view of `plane` as displayed under the EXIF `orientation` (1 to 8)."""
    is_transposed, reversed_axes = _ORIENTATION_TRANSFORMS.get(orientation, (False, ()))
    return np.flip(plane.swapaxes(0, 1) if is_transposed else plane, reversed_axes)


def orient_window(
    window: Window, size: tuple[int, int], orientation: int
) -> tuple[Window, tuple[int, int]]:
    """Return `window` and the plane's (height, width) `size` after applying `orientation`."""
    is_transposed, reversed_axes = _ORIENTATION_TRANSFORMS.get(orientation, (False, ()))
    slices, size = (list(window[::-1]), size[::-1]) if is_transposed else (list(window), size)
    for axis in reversed_axes:
        slices[axis] = slice(size[axis] - slices[axis].stop, size[axis] - slices[axis].start)
    return (slices[0], slices[1]), size


def orient_image(image: Image, orientation: int) -> Image:
    """Return `image` as displayed under the EXIF `orientation` (1 to 8)."""
    if orientation not in _ORIENTATION_TRANSFORMS:
        return image
    is_transposed, _ = _ORIENTATION_TRANSFORMS[orientation]

    def read_plane(plane_index: int) -> NDArray:
        return orient_plane(image.read(plane_index), orientation).copy()

    height, width, sample_count = image.plane_shape
    shape = (width, height, sample_count) if is_transposed else image.plane_shape
    return replace(image, plane_shape=shape, read=read_plane)


def undo_orientation(image: Image, orientation: int) -> Image:
    """Apply the inverse of `orient_image`."""
    return orient_image(image, INVERSE_ORIENTATIONS.get(orientation, orientation))


def to_planar(image: Image) -> Image:
    """Return `image` with one sample per pixel, by making the samples the innermost plane axis."""
    height, width, sample_count = image.plane_shape
    if sample_count == 1:
        return image
    read_cached_plane = lru_cache(1)(image.read)
    axis_label = COLOR if image.color_space == "rgb" and sample_count == 3 else CHANNEL
    return replace(
        image,
        plane_shape=(height, width, 1),
        plane_axes=(*image.plane_axes, (axis_label, sample_count)),
        read=lambda plane_index: read_cached_plane(plane_index // sample_count)[
            ..., plane_index % sample_count, None
        ],
        color_space="grey",
        alpha_index=None,
    )
