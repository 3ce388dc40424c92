"""Conversion between arrays and images, for the Python API and formats that store one array."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import BANDS, CHANNEL, COLOR, DEPTH, TIME, UNLABELED
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.core.phase import to_complex, to_parts

# The usual names of dimensions in xarray, NetCDF, OME-Zarr and bioimage libraries.
_DIMENSION_NAMES = {
    "Y": "y row rows height lat latitude northing",
    "X": "x col cols column columns width lon longitude easting",
    TIME: "t time frame frames",
    DEPTH: "z depth slice slices plane planes",
    BANDS: "e band bands wavelength wavenumber energy lambda spectral",
    CHANNEL: "c ch channel channels",
    COLOR: "s rgb rgba samples color colour",
}
_LETTER_BY_NAME = {
    name: letter for letter, names in _DIMENSION_NAMES.items() for name in names.split()
}


def map_dimension_names(names: Sequence[Hashable]) -> str | None:
    """Return the axis letters that `denoise` gives to the dimensions of a `DataArray`.

    Parameters
    ----------
    names : sequence of str
        One name per dimension, such as "time", "z", "band", "y" or "x".

    Returns
    -------
    str or None
        One letter per name, with I for an unknown one, or None if all are unknown. If Y and X are
        not named, they are the last two unknown dimensions. In an array of two dimensions, such as
        a kymograph, time, depth and bands count as unknown.

    Raises
    ------
    DenoiseError
        If the names don't give exactly one axis of rows and one of columns.
    """
    letters = [_LETTER_BY_NAME.get(str(name).lower(), UNLABELED) for name in names]
    if set(letters) <= {UNLABELED}:
        return None
    if len(letters) == 2:
        letters = [UNLABELED if letter in (TIME, DEPTH, BANDS) else letter for letter in letters]
    for spatial_letter in "XY":
        if spatial_letter not in letters and UNLABELED in letters:
            letters[len(letters) - 1 - letters[::-1].index(UNLABELED)] = spatial_letter
    if letters.count("Y") != 1 or letters.count("X") != 1:
        raise DenoiseError(
            f"the dimensions {tuple(names)} don't name rows and columns; give `axes`"
        )
    return "".join(letters)


def infer_axis_letters(shape: Sequence[int]) -> str:
    """Return the default axis letters for `shape`.

    A last axis of length 3 or 4 is colour, a shorter one is channels, and leading axes are frames.
    """
    if len(shape) < 2:
        raise DenoiseError(f"the image's shape is {tuple(shape)}; it needs two axes of pixels")
    last_letter = "" if len(shape) == 2 or shape[-1] > 4 else COLOR if shape[-1] >= 3 else CHANNEL
    return f"YX{last_letter}".rjust(len(shape), UNLABELED)


def is_likely_spectral_cube(shape: Sequence[int]) -> bool:
    """Return whether `shape` is more likely (height, width, bands) than a stack of frames."""
    if len(shape) != 3 or shape[2] <= 4 or shape[1] == shape[2]:
        return False
    short_side, long_side = sorted(shape[:2])
    return short_side == long_side or (
        long_side <= 2 * short_side
        and not short_side / 2 < shape[2] < 2 * long_side
        and short_side >= 16
    )


def build_labeled_image(
    shape: Sequence[int], letters: str, dtype: np.dtype, read: Callable[[int], NDArray]
) -> Image:
    """Return the image of an array in which X follows Y. Axes after X hold a pixel's samples.

    A complex array has no such axes: its samples are the real and the imaginary part.
    """
    if dtype.kind == "c":
        image = build_labeled_image(shape, letters, np.finfo(dtype).dtype, read)
        return replace(
            image,
            plane_shape=(*image.plane_shape[:2], 2),
            read=lambda plane_index: to_parts(read(plane_index)),
            stated_axes=(*image.axes, (CHANNEL, 2)),
            is_complex=True,
            is_scan=True if DEPTH in letters else None,
        )
    row_axis = letters.index("Y")
    axes = tuple(zip(letters, shape, strict=True))
    sample_count = int(np.prod(shape[row_axis + 2 :]))
    is_color = letters[row_axis + 2 :] == COLOR
    if COLOR in letters and shape[letters.index(COLOR)] < 3:
        raise DenoiseError("in `axes`, S needs one axis of red, green and blue; use C for channels")
    return Image(
        plane_shape=(shape[row_axis], shape[row_axis + 1], sample_count),
        encoding=SampleEncoding(dtype.newbyteorder("=")),
        read=read,
        plane_axes=axes[:row_axis],
        stated_axes=None
        if is_color
        else tuple(axis for axis in axes if axis[0] not in "YX" and axis[1] > 1),
        color_space="rgb" if is_color else "grey",
        alpha_index=3 if is_color and sample_count == 4 else None,
        is_color_inferred=is_color,
    )


def from_array(array: NDArray, letters: str) -> Image:
    """Return the image of a plain or masked array, given one letter per axis in any order."""
    order = compute_axis_order(letters)
    samples, mask = np.ma.getdata(array).transpose(order), np.ma.getmask(array)
    letters = "".join(letters[axis] for axis in order)

    def make_plane_reader(source_array: NDArray) -> Callable[[int], NDArray]:
        leading_shape = source_array.shape[: letters.index("Y")]
        return lambda plane_index: np.atleast_3d(
            source_array[np.unravel_index(plane_index, leading_shape)]
        )

    read_samples = make_plane_reader(samples)
    image = build_labeled_image(samples.shape, letters, samples.dtype, read_samples)
    return (
        replace(image, read_mask=make_plane_reader(np.transpose(mask, order)))
        if np.any(mask)
        else image
    )


def to_array(image: Image, letters: str, shape: tuple[int, ...]) -> NDArray:
    """Return `image` as an array of `shape` with axes `letters`: the inverse of `from_array`."""
    order = compute_axis_order(letters)

    def read_plane(plane_index: int) -> NDArray:
        return to_complex(image.read(plane_index)) if image.is_complex else image.read(plane_index)

    if image.plane_count == 1 and order == sorted(order):
        return read_plane(0).reshape(shape)
    array = np.empty(
        shape, np.result_type(image.encoding.dtype, *[np.complex64] * image.is_complex)
    )
    planes = array.transpose(order)
    for plane_index, index in enumerate(np.ndindex(planes.shape[: len(image.plane_axes)])):
        planes[index] = read_plane(plane_index).reshape(planes[index].shape)
    return array


def compute_axis_order(letters: str) -> list[int]:
    """Return the axis permutation that puts rows, columns and colour last."""
    return sorted(range(len(letters)), key=lambda axis: f"YX{COLOR}".find(letters[axis]))
