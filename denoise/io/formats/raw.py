"""Read and write uncompressed planes. Writes go in row bands, so no whole plane is copied."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import prod
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import split_row_bands
from denoise.io.limits import check_plane_size
from denoise.io.model import Source


def write_raw_planes(
    file: BinaryIO, planes: Iterable[NDArray], dtype: np.dtype, *, byte_count: int
) -> None:
    """Write `planes` as `byte_count` bytes of `dtype`. numpy's `tofile` can miss a full disk."""
    with suppress(AttributeError, OSError):  # only a hint, which saves a third of the time on ext4
        os.posix_fallocate(file.fileno(), file.tell(), byte_count)
    for plane in planes:
        file.writelines(
            np.ascontiguousarray(plane[rows], dtype).data for rows in split_row_bands(plane)
        )


def create_plane_reader(
    source: Source, offset: int, dtype: np.dtype, shape: tuple[int, int, int], *, plane_count: int
) -> Callable[[int], NDArray]:
    """Return a reader of `plane_count` consecutive planes at `offset`. Reject a truncated file."""
    plane_bytes = prod(shape) * dtype.itemsize
    check_plane_size(shape[0], shape[1], plane_bytes)
    source.require_size(offset + plane_count * plane_bytes)
    return lambda plane_index: source.read_array(offset + plane_index * plane_bytes, dtype, shape)
