"""Read the file that `mask` names, and map it to the planes of an input's images."""

import ast
import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from denoise import io
from denoise.batch.cropping import get_stored_orientation
from denoise.core.arrays import from_array
from denoise.core.axes import list_mask_axes
from denoise.core.errors import DenoiseError
from denoise.core.frame_range import select_frames
from denoise.core.image import Image
from denoise.io.formats import BILEVEL_ERROR_MESSAGE
from denoise.io.layout import orient_image, undo_orientation

BILEVEL_FORMATS = ("PNG", "TIFF", "BMP", "PPM")
AFFINE_TOLERANCE = 0.01  # in the header's units, usually mm


def open_mask(
    path: Path, file: io.OpenFile, resources: ExitStack
) -> Callable[[Image], Callable[[int], NDArray]]:
    """Return a function from an image of `file` to a reader of each plane's selected pixels."""
    try:
        mask_file = resources.enter_context(io.open_file(path, is_mask=True))
    except DenoiseError as error:
        if str(error) != BILEVEL_ERROR_MESSAGE:
            raise DenoiseError(f"mask {path}: {error}") from error
        mask = _read_bilevel_image(path)
    else:
        _check_geometry(mask_file, file)
        mask = orient_image(mask_file.images[0], get_stored_orientation(mask_file))
    mask = undo_orientation(mask, get_stored_orientation(file))
    if (frame_range := file.source.frame_range) and not _match_axes(
        file.images[0], mask.plane_count
    ):
        mask = select_frames(mask, frame_range)

    @functools.lru_cache(2)
    def read_pixels(plane_index: int) -> NDArray:
        values = mask.read_frame(plane_index).get_values((slice(None), slice(None)))
        is_selected = (abs(values[..., mask.non_alpha_samples]) > 0).any(axis=2)
        if file.camera:  # a mask of the developed picture lacks the sensor's borders
            sensor_pixels = np.zeros(file.images[0].plane_shape[:2], bool)
            if sensor_pixels[file.camera.visible_window].shape == is_selected.shape:
                sensor_pixels[file.camera.visible_window] = is_selected
                return sensor_pixels
        return is_selected

    if not any(read_pixels(index).any() for index in range(mask.plane_count)):
        raise DenoiseError(f"`mask` selects no pixel, since {path} is 0 everywhere")
    return functools.partial(_map_to_planes, read_pixels, mask.plane_count)


def _read_bilevel_image(path: Path) -> Image:
    """Read a file of one bit per pixel, which the format adapters refuse."""
    import PIL.Image
    import PIL.ImageSequence

    try:
        with PIL.Image.open(path, formats=BILEVEL_FORMATS) as image:
            pages = [np.asarray(page.convert("L")) for page in PIL.ImageSequence.Iterator(image)]
        return from_array(np.array(pages), "IYX")
    except (OSError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise DenoiseError(f"mask {path} can't be read; save it with 8 bits") from error


def _check_geometry(mask_file: io.OpenFile, file: io.OpenFile) -> None:
    """Raise `DenoiseError` if the headers show that the voxels of the two don't correspond."""
    mask_header, header = (item.metadata.header or {} for item in (mask_file, file))
    if "affine" not in mask_header:
        return
    if "ImageOrientationPatient" in header:
        raise DenoiseError("a NIfTI `mask` may be flipped against DICOM; denoise the NIfTI image")
    if "affine" in header:
        affines = (ast.literal_eval(item["affine"]) for item in (mask_header, header))
        if not np.allclose(next(affines), next(affines), atol=AFFINE_TOLERANCE):
            raise DenoiseError("`mask` has another affine than the image; resample it to the image")


def _get_frame_lengths(image: Image) -> list[int]:
    """Return the lengths of the axes over the planes, counting frames instead of fields."""
    lengths = [length for _, length in image.stored_axes] or [1]
    return [lengths[0] // image.field_count, *lengths[1:]]


def _match_axes(image: Image, mask_plane_count: int) -> list[int] | None:
    """Return the mask's length along each axis over the planes, or None if no choice fits."""
    candidates = (
        [length if axis in axes else 1 for axis, length in enumerate(_get_frame_lengths(image))]
        for axes in list_mask_axes([letter for letter, _ in image.stored_axes])
    )
    return next((item for item in candidates if math.prod(item) == mask_plane_count), None)


def _map_to_planes(
    read_pixels: Callable[[int], NDArray], mask_plane_count: int, image: Image
) -> Callable[[int], NDArray]:
    (height, width, _), (row_step, column_step) = image.plane_shape, image.subsampling
    mask_height, mask_width = read_pixels(0).shape
    frame_lengths, mask_lengths = _get_frame_lengths(image), _match_axes(image, mask_plane_count)
    has_size = (-(-mask_height // row_step), -(-mask_width // column_step)) == (height, width)
    if mask_lengths is None or not has_size:
        raise DenoiseError(
            f"`mask` has {mask_plane_count} planes of {mask_width}×{mask_height} but the image has "
            f"{math.prod(frame_lengths)} of {width * column_step}×{height * row_step}; give one "
            "plane, one volume or all planes, of the image's size"
        )
    mask_indices = np.arange(mask_plane_count).reshape(mask_lengths)
    mask_indices = np.broadcast_to(mask_indices, frame_lengths).repeat(image.field_count)

    def read_plane(plane_index: int) -> NDArray:
        pixels = read_pixels(int(mask_indices[plane_index]))
        # A subsampled sample is selected only if all of its pixels are.
        padding = (0, -mask_height % row_step), (0, -mask_width % column_step)
        blocks = np.pad(pixels, padding, "edge").reshape(height, row_step, width, column_step)
        return blocks.all(axis=(1, 3))[..., None]

    return read_plane
