"""Read and write the planes of a chunked array, as in HDF5 and Zarr.

A chunk may span many planes. Planes are read and written in chunk-aligned blocks, so that a
sequential pass over the array decodes each chunk once.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import ceil, prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoise.core.arrays import build_labeled_image, infer_axis_letters, map_dimension_names
from denoise.core.axes import COLOR, parse_axes
from denoise.core.errors import DenoiseError
from denoise.core.image import Image

MAX_BLOCK_BYTES = 2**28  # of all active blocks; above it, chunks are decoded repeatedly
# Absent chunks read as the fill value, so a small file can declare an array of any size. Zstandard,
# at 4 bytes for a block of 128 KiB, compresses constant data by a factor of 32,768.
MAX_COMPRESSION_RATIO = 10**5
MAX_UNCHECKED_ARRAY_BYTES = 2**30
_Index = tuple[int, ...]


def resolve_axis_letters(
    shape: Sequence[int], dimension_names: Sequence[str], axes: str | None
) -> str:
    """Return axis letters from `axes`, else from `dimension_names`, else from `shape`."""
    explicit_letters = "".join(letter for letter, _ in parse_axes(axes)) if axes else ""
    if len(explicit_letters) == len(shape):
        return explicit_letters
    inferred_letters = (
        map_dimension_names(dimension_names) if len(dimension_names) == len(shape) else None
    )
    return inferred_letters or infer_axis_letters(shape)


def select_dataset(candidates: Sequence[str], requested_name: str | None) -> str:
    """Return `requested_name` if it is in `candidates`, or the only candidate if it is None."""
    if requested_name is None and len(candidates) == 1:
        return candidates[0]
    if requested_name is not None and requested_name.strip("/") in candidates:
        return requested_name.strip("/")
    if not candidates:
        raise DenoiseError("the file has no image dataset (a real-valued array of 2 or more axes)")
    candidate_list = ", ".join(candidates[:8]) + (", ..." if candidates[8:] else "")
    reason = (
        f"the file has {len(candidates)} image datasets"
        if requested_name is None
        else f"{requested_name} is not an image dataset in the file"
    )
    raise DenoiseError(f"{reason}; choose with `dataset` from {candidate_list}")


def check_declared_size(array: Any, storage_paths: Iterable[Path]) -> None:
    """Raise if `array` is far larger than the files at `storage_paths` can hold."""
    declared_bytes = prod(array.shape) * array.dtype.itemsize
    stored_byte_counts = accumulate(path.stat().st_size for path in storage_paths)
    if declared_bytes > MAX_UNCHECKED_ARRAY_BYTES and not any(
        byte_count * MAX_COMPRESSION_RATIO >= declared_bytes for byte_count in stored_byte_counts
    ):
        raise DenoiseError(
            f"the header declares {'×'.join(map(str, array.shape))} samples "
            f"({declared_bytes / 1e9:,.1f} GB), but almost none of them are stored"
        )


class ChunkedArray:
    """A sliceable array with one letter per axis, in any order. `chunks` is None if contiguous."""

    def __init__(self, array: Any, axis_letters: str, chunks: Sequence[int] | None) -> None:
        self._array = array
        self._axis_order = sorted(
            range(len(axis_letters)), key=lambda axis: f"YX{COLOR}".find(axis_letters[axis])
        )
        self._letters = "".join(axis_letters[axis] for axis in self._axis_order)
        self._shape = [array.shape[axis] for axis in self._axis_order]
        outer_axes = self._axis_order[: self._letters.index("Y")]
        self._outer_shape = self._shape[: len(outer_axes)]
        if chunks is None:  # contiguous: the axes after Y are interleaved with the rows
            chunks = [
                1 if axis < axis_letters.index("Y") else size
                for axis, size in enumerate(array.shape)
            ]
        self._block_shape = [min(chunks[axis], array.shape[axis]) for axis in outer_axes]
        plane_bytes = prod(self._shape[len(outer_axes) :]) * array.dtype.itemsize
        for axis in range(len(outer_axes)):
            while (
                self._block_shape[axis] > 1
                and self._count_active_planes() * plane_bytes > MAX_BLOCK_BYTES
            ):
                self._block_shape[axis] = ceil(self._block_shape[axis] / 2)

    def to_image(self, dtype: np.dtype | None = None) -> Image:
        """Return the array as an image. `dtype` reinterprets integers with the other signedness."""
        # Cache twice the active blocks, since neighbouring frames straddle block boundaries.
        cache_size = (
            2 * self._count_active_planes() // prod(self._block_shape)
            if prod(self._block_shape) > 1
            else 0
        )
        stored_dtype = self._array.dtype.newbyteorder("=")
        sample_dtype = stored_dtype if dtype is None else dtype

        @lru_cache(cache_size)
        def read_block(block_origin: _Index) -> NDArray:
            block = np.asarray(self._array[self._build_window(block_origin)], stored_dtype)
            return block.view(sample_dtype).transpose(self._axis_order)

        def read_plane(plane_index: int) -> NDArray:
            block_origin, index_in_block = self._locate_plane(plane_index)
            return np.atleast_3d(
                np.array(
                    read_block(block_origin)[index_in_block], order="C", copy=cache_size > 0 or None
                )
            )

        return build_labeled_image(self._shape, self._letters, sample_dtype, read_plane)

    def write_image(self, image: Image) -> None:
        pending_blocks: dict[_Index, NDArray] = {}
        for plane_index in range(image.plane_count):
            block_origin, index_in_block = self._locate_plane(plane_index)
            block_shape = (
                np.minimum(self._block_shape, np.subtract(self._outer_shape, block_origin))
                .astype(int)
                .tolist()
            )
            if block_origin not in pending_blocks:
                pending_blocks[block_origin] = np.empty(
                    [*block_shape, *self._shape[len(block_shape) :]], image.encoding.dtype
                )
            pending_blocks[block_origin][index_in_block] = image.read(plane_index).reshape(
                self._shape[len(block_shape) :]
            )
            if [coordinate + 1 for coordinate in index_in_block] == block_shape:
                block = pending_blocks.pop(block_origin).view(self._array.dtype.newbyteorder("="))
                self._array[self._build_window(block_origin)] = block.transpose(
                    np.argsort(self._axis_order)
                )

    def _count_active_planes(self) -> int:
        """Return the maximum plane count of the blocks that a sequential pass holds at once."""
        for axis, size in enumerate(self._block_shape):
            if size > 1:
                return size * prod(self._outer_shape[axis + 1 :])
        return 1

    def _locate_plane(self, plane_index: int) -> tuple[_Index, _Index]:
        """Return the origin of the block that contains `plane_index`, and the index within it."""
        index = [int(coordinate) for coordinate in np.unravel_index(plane_index, self._outer_shape)]
        index_in_block = tuple(
            coordinate % size for coordinate, size in zip(index, self._block_shape, strict=True)
        )
        return tuple(
            coordinate - offset for coordinate, offset in zip(index, index_in_block, strict=True)
        ), index_in_block

    def _build_window(self, block_origin: _Index) -> tuple[slice, ...]:
        window = [slice(None)] * len(self._axis_order)
        for axis, start, size in zip(
            self._axis_order, block_origin, self._block_shape, strict=False
        ):
            window[axis] = slice(start, start + size)
        return tuple(window)
