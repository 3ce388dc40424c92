"""Shared code of the microscope vendor formats. They are read-only, and output is OME-TIFF."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import BANDS, CHANNEL, DEPTH, TIME
from denoise.core.image import Image

PLANE_AXES = (TIME, DEPTH, CHANNEL, BANDS)  # in an order that OME-TIFF can store
type Position = dict[str, int]  # an index for each of the library's dimensions


def build_images(
    template: Image,
    sizes: Mapping[str, int],
    read_position: Callable[[Position], NDArray],
    *,
    axis_letters: Mapping[str, str] | None = None,
) -> list[Image]:
    """Return the images of an acquisition, as copies of `template` with plane axes and a reader.

    `sizes` has every dimension outside a plane, and `axis_letters` maps the library's dimension
    names to axis letters. A dimension other than time, depth, channel and wavelength, such as the
    stage position, yields one image per index.
    """
    names_by_letter = {
        (axis_letters or {}).get(name, name): name for name, size in sizes.items() if size > 1
    }
    plane_dimensions = {
        names_by_letter[letter]: letter for letter in PLANE_AXES if letter in names_by_letter
    }
    image_dimensions = [
        name for name, size in sizes.items() if size > 1 and name not in plane_dimensions
    ]
    axes = tuple((letter, sizes[name]) for name, letter in plane_dimensions.items())

    def read_plane(image_position: Position, plane_index: int) -> NDArray:
        index = map(int, np.unravel_index(plane_index, [length for _, length in axes]))
        position = (
            dict.fromkeys(sizes, 0)
            | image_position
            | dict(zip(plane_dimensions, index, strict=True))
        )
        return np.array(read_position(position), order="C").reshape(template.plane_shape)

    acquisition_images = []
    for index in np.ndindex(*(sizes[name] for name in image_dimensions)):
        image_position = dict(zip(image_dimensions, index, strict=True))
        name = " ".join(
            [
                template.name,
                *(f"{key}{coordinate + 1}" for key, coordinate in image_position.items()),
            ]
        ).strip()
        acquisition_images.append(
            replace(template, plane_axes=axes, read=partial(read_plane, image_position), name=name)
        )
    return acquisition_images
