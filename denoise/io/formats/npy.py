"""NumPy's .npy. A last axis of length 3 or 4 is colour, and axes before Y and X are frames."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched
from math import prod
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from denoise.core.arrays import (
    build_labeled_image,
    compute_axis_order,
    infer_axis_letters,
    is_likely_spectral_cube,
)
from denoise.core.axes import CHANNEL, COLOR, parse_axes
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.core.phase import to_complex
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import BILEVEL_ERROR_MESSAGE
from denoise.io.formats.raw import write_raw_planes
from denoise.io.model import ImageFile, Source, WriteOptions


@dataclass(frozen=True)
class _Native:
    shape: tuple[int, ...]
    byte_order: str
    # If the file is complex, the product of the lengths after X. Each of those indices is a plane.
    complex_channel_count: int | None = None


def read_file(source: Source) -> ImageFile[_Native]:
    memory_map = np.load(source.path, mmap_mode="r")  # rejects pickles and truncated files
    shape, dtype = memory_map.shape, _validate_dtype(memory_map, source)
    letters = _resolve_axis_letters(shape, source)
    row_axis = letters.index("Y")
    plane_shape = (shape[row_axis], shape[row_axis + 1], prod(shape[row_axis + 2 :]))
    is_complex = dtype.kind == "c"
    native = _Native(shape, dtype.byteorder, plane_shape[2] if is_complex else None)
    samples = memory_map
    if is_complex:  # a pixel's samples are its two parts, so any other axis precedes Y
        letters, plane_shape = letters.replace(COLOR, CHANNEL), (*plane_shape[:2], 1)
        samples = memory_map.transpose(compute_axis_order(letters))
        letters = letters.replace("YX", "") + "YX"

    def read_plane(plane_index: int) -> NDArray:
        if samples.flags.c_contiguous:
            offset = memory_map.offset + plane_index * prod(plane_shape) * dtype.itemsize
            return source.read_array(offset, dtype, plane_shape)
        strided_plane = samples[np.unravel_index(plane_index, samples.shape[: letters.index("Y")])]
        return np.array(strided_plane, dtype.newbyteorder("="), order="C").reshape(plane_shape)

    return ImageFile(
        images=[build_labeled_image(samples.shape, letters, dtype, read_plane)],
        native=native,
    )


def _validate_dtype(array: NDArray, source: Source) -> np.dtype:
    """Return the dtype as which `array` is read, or raise if it can't be an image."""
    shape, dtype = array.shape, array.dtype
    if dtype.kind == "b" and source.is_mask:
        dtype = np.dtype(np.uint8)
    if dtype.kind == "b":
        raise DenoiseError(BILEVEL_ERROR_MESSAGE)
    is_complex = dtype.kind == "c" and not source.is_mask
    if (
        not (dtype.kind in "uif" or is_complex)
        or dtype.itemsize > 8 << is_complex
        or len(shape) < 2
    ):
        kind = "real" if source.is_mask else "real or complex"
        raise DenoiseError(
            f"an image needs two axes of {kind} numbers, not shape {shape} of {dtype}"
        )
    return dtype


def _resolve_axis_letters(shape: tuple[int, ...], source: Source) -> str:
    if source.axes is None and not source.is_mask and is_likely_spectral_cube(shape):
        raise DenoiseError(
            f"an array of {'×'.join(map(str, shape))} may be a cube with its bands last or a stack "
            "of frames; say which with `axes='YXE'`, `axes='TYX'` or `axes='ZYX'`"
        )
    letters = "".join(letter for letter, _ in parse_axes(source.axes or "YX"))
    return letters if len(letters) == len(shape) else infer_axis_letters(shape)


def write_file(file: BinaryIO, contents: ImageFile[_Native], options: WriteOptions) -> None:
    (image,) = contents.images
    native = contents.native or _describe_layout(image)
    dtype = image.encoding.dtype
    planes: Iterable[NDArray] = map(image.read, range(image.plane_count))
    if native.complex_channel_count:
        dtype = np.result_type(dtype, np.complex64)
        planes = (
            to_complex(np.concatenate(channels, 2, dtype=np.finfo(dtype).dtype))
            for channels in batched(planes, native.complex_channel_count, strict=True)
        )
    dtype = dtype.newbyteorder(native.byte_order)  # type: ignore[arg-type]
    header = {"descr": dtype.str, "fortran_order": False, "shape": native.shape}
    npy_format.write_array_header_1_0(file, header)
    write_raw_planes(file, planes, dtype, byte_count=prod(native.shape) * dtype.itemsize)


def _describe_layout(image: Image) -> _Native:
    """Return the layout for an `image` that was converted or cropped."""
    has_samples = image.plane_shape[2] > 1 and not image.is_complex
    shape = (*(length for _, length in image.plane_axes), *image.plane_shape[: 2 + has_samples])
    return _Native(shape, "=", 1 if image.is_complex else None)


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_file=write_file)
