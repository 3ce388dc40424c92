"""Compiled transforms of a *batch*: a flat (BLOCK_AREA, LANES) array with one block per SIMD lane.

Both transforms are real, orthonormal and their own inverses. The Hartley transform, Re y − Im y,
replaces the Fourier transform, so |y_k|² is the mean square of coefficients k and −k.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.simd import (
    LANES,
    get_pointer,
    load_column,
    load_vector,
    make_zero_block,
    make_zero_vector,
    store_block,
    store_vector,
)
from denoise.transforms.blocks import Transform
from denoise.transforms.checks import check_arrays
from denoise.transforms.overlap import BLOCK_AREA, BLOCK_SIDE, OverlappedBlocks

BATCH_LENGTH = BLOCK_AREA * LANES
HALF_SIDE = BLOCK_SIDE // 2

Batch = NDArray[np.float32]
Vector = Any  # a SIMD register with one value per block of a batch


class BlockBasis(NamedTuple):
    """The tables of one transform. Indices are uint8, so none can point outside a block."""

    # The 1-D transform; odd rows change sign after half a block.
    matrix: NDArray[np.float32]
    is_hartley: bool
    # Index of each coefficient's conjugate; the identity for Walsh-Hadamard.
    conjugates: NDArray[np.uint8]
    # The four nearest coefficients in frequency, excluding the DC coefficient.
    neighbors: NDArray[np.uint8]
    subbands: NDArray[np.intp]  # a label for each pair of vertical and horizontal octaves

    def check(self) -> None:
        check_arrays((BLOCK_SIDE, BLOCK_SIDE), matrix=self.matrix)
        check_arrays((BLOCK_AREA,), np.uint8, conjugates=self.conjugates)
        check_arrays((BLOCK_AREA, 4), np.uint8, neighbors=self.neighbors)


@cache
def get_block_basis(kind: str) -> BlockBasis:
    """Return the cached basis for `kind`, which is "hadamard" or "fourier"."""
    indices = np.arange(BLOCK_SIDE)
    matrix = Transform(kind, (BLOCK_SIDE,)).forward(np.eye(BLOCK_SIDE)) / np.sqrt(BLOCK_SIDE)
    if kind == "fourier":
        matrix, conjugate_indices = matrix.real - matrix.imag, -indices % BLOCK_SIDE
        sequency = np.minimum(2 * np.minimum(indices, conjugate_indices), BLOCK_SIDE - 1)
        lower_neighbors, upper_neighbors = np.roll(indices, 1), np.roll(indices, -1)
    else:
        # Reversing the bits of the row indices gives Paley's order of the basis functions.
        matrix, conjugate_indices = matrix[indices.reshape(2, 2, 2, 2).T.ravel()], indices
        sequency = np.count_nonzero(np.diff(matrix), axis=1)
        by_sequency = np.pad(np.argsort(sequency), 1, mode="reflect")
        lower_neighbors, upper_neighbors = by_sequency[sequency], by_sequency[sequency + 2]
    rows, columns = np.indices((BLOCK_SIDE, BLOCK_SIDE)).reshape(2, BLOCK_AREA)
    vertical = [
        neighbor_indices[rows] * BLOCK_SIDE + columns
        for neighbor_indices in (lower_neighbors, upper_neighbors)
    ]
    horizontal = [
        rows * BLOCK_SIDE + neighbor_indices[columns]
        for neighbor_indices in (lower_neighbors, upper_neighbors)
    ]
    neighbors = np.stack(vertical + horizontal, axis=1)
    octaves = np.ceil(np.log2(sequency + 1)).astype(np.intp)
    return BlockBasis(
        np.ascontiguousarray(matrix, np.float32),
        kind == "fourier",
        (conjugate_indices[rows] * BLOCK_SIDE + conjugate_indices[columns]).astype(np.uint8),
        np.where(neighbors == 0, neighbors[:, [1, 0, 3, 2]], neighbors).astype(np.uint8, "C"),
        octaves[rows] * (octaves.max() + 1) + octaves[columns],
    )


def build_dense_matrix(basis: BlockBasis) -> NDArray[np.float32]:
    """Return the (BLOCK_AREA, BLOCK_AREA) matrix that `transform_batch` applies to a block."""
    if not basis.is_hartley:
        return np.kron(basis.matrix, basis.matrix)
    spectra = Transform("fourier", (BLOCK_SIDE, BLOCK_SIDE)).forward(
        np.eye(BLOCK_AREA).reshape(-1, BLOCK_SIDE, BLOCK_SIDE)
    )
    return (
        ((spectra.real - spectra.imag) / BLOCK_SIDE)
        .reshape(BLOCK_AREA, BLOCK_AREA)
        .astype(np.float32)
    )


def add_grid(batches: NDArray, overlap: OverlappedBlocks, grid_index: int, *, out: NDArray) -> None:
    """Add the blocks in `batches` to the polyphase image `out`, at the shift of `grid_index`."""
    check_arrays((overlap.block_count // LANES, BATCH_LENGTH), batches=batches)
    check_arrays(overlap.polyphase_shape, out=out)
    _add_grid(batches, out, overlap.offsets[grid_index])


@compile_kernel
def _add_grid(batches: NDArray, polyphase: NDArray, offsets: NDArray) -> None:
    for batch_index in range(len(batches)):
        scatter_add(batches[batch_index], polyphase, offsets, batch_index * LANES)


@compile_helper
def load_at(array: NDArray, offset: int) -> Vector:
    return load_vector(get_pointer(array) + offset)


@compile_helper
def store_at(array: NDArray, offset: int, vector: Vector) -> None:
    store_vector(get_pointer(array) + offset, vector)


@compile_helper
def gather_blocks(polyphase: NDArray, offsets: NDArray, first_block: int, batch: Batch) -> None:
    """Copy LANES blocks of a grid into `batch`, starting at block index `first_block`."""
    for pixel_index in range(BLOCK_AREA):
        store_at(batch, pixel_index * LANES, load_at(polyphase, first_block + offsets[pixel_index]))


@compile_helper
def compute_block_means(polyphase: NDArray, offsets: NDArray, first_block: int) -> Vector:
    """Return the mean of each block that `gather_blocks` would copy."""
    source, sums = get_pointer(polyphase) + first_block, make_zero_vector()
    for pixel_index in range(BLOCK_AREA):
        sums += load_vector(source + offsets[pixel_index])
    return sums * (1 / BLOCK_AREA)


@compile_helper
def scatter_add(batch: Batch, polyphase: NDArray, offsets: NDArray, first_block: int) -> None:
    """Add `batch` to `polyphase` at the offsets that `gather_blocks` reads."""
    for pixel_index in range(BLOCK_AREA):
        target = get_pointer(polyphase) + first_block + offsets[pixel_index]
        store_vector(target, load_vector(target) + load_at(batch, pixel_index * LANES))


@compile_helper
def transform_without_mean(basis: BlockBasis, source: Batch, target: Batch, scratch: Batch) -> None:
    """Transform with the DC coefficient set to 0. Any constant block gives exactly 0."""
    first_pixel = load_at(source, 0)
    for offset in range(0, BATCH_LENGTH, LANES):
        store_at(target, offset, load_at(source, offset) - first_pixel)
    transform_batch(basis, target, target, scratch)
    store_at(target, 0, make_zero_vector())


@compile_helper
def transform_batch(basis: BlockBasis, source: Batch, target: Batch, scratch: Batch) -> None:
    """Apply the transform, which is also its inverse. `target` may alias `source`."""
    _transform_rows(basis.matrix, source, scratch)
    _transform_rows(basis.matrix, scratch, target)
    if basis.is_hartley:
        _separate_diagonals(target)


@compile_helper
def _transform_rows(matrix: NDArray, source: Batch, target: Batch) -> None:
    """Transform the rows and transpose, by one butterfly and two 8×8 matrix products."""
    for row in range(BLOCK_SIDE):
        row_address = get_pointer(source) + row * BLOCK_SIDE * LANES
        for parity in range(2):
            sums, sign = make_zero_block(), 1 - 2 * parity
            for column in range(HALF_SIDE):
                folded = (
                    load_vector(row_address + column * LANES)
                    + load_vector(row_address + (column + HALF_SIDE) * LANES) * sign
                )
                sums += (
                    load_column(get_pointer(matrix) + parity * BLOCK_SIDE + column, 2 * BLOCK_SIDE)
                    * folded
                )
            store_block(
                get_pointer(target) + (parity * BLOCK_SIDE + row) * LANES,
                sums,
                2 * BLOCK_SIDE * LANES,
            )


@compile_helper
def _separate_diagonals(batch: Batch) -> None:
    """Convert the separable Hartley transform to the true 2-D one, which separates diagonals."""
    for row in range(1, HALF_SIDE):
        top = get_pointer(batch) + row * BLOCK_SIDE * LANES
        bottom = get_pointer(batch) + (BLOCK_SIDE - row) * BLOCK_SIDE * LANES
        for column in range(1, HALF_SIDE):
            left, right = column * LANES, (BLOCK_SIDE - column) * LANES
            top_left, top_right = load_vector(top + left), load_vector(top + right)
            bottom_left, bottom_right = load_vector(bottom + left), load_vector(bottom + right)
            half_sum = (top_left + top_right + bottom_left + bottom_right) * 0.5
            store_vector(top + left, half_sum - bottom_right)
            store_vector(top + right, half_sum - bottom_left)
            store_vector(bottom + left, half_sum - top_right)
            store_vector(bottom + right, half_sum - top_left)
