"""Small dense matrices inside kernels. Rows are contiguous, and sizes are multiples of LANES."""

from typing import Any

from denoise.kernels.jit import compile_helper
from denoise.kernels.simd import (
    BLOCK_VECTORS,
    LANES,
    LINE_LANES,
    PAIRED_VECTORS,
    ROW_LANES,
    Pointer,
    load_column,
    load_like,
    load_paired_column,
    load_square,
    load_vector,
    make_zero_block,
    make_zero_line,
    make_zero_paired_block,
    make_zero_vector,
    store_block,
    store_vector,
    to_float32,
    transpose_square,
)

ONE = to_float32(1)


@compile_helper
def multiply_matrices(
    left: Pointer,
    row_stride: int,
    column_stride: int,
    right: Pointer,
    out: Pointer,
    shape: tuple[int, int, int],
) -> None:
    """Compute out = left · right, for `shape` = (row_count, inner_size, column_count).

    row_count is a multiple of 8. left[i, j] is at offset i·row_stride + j·column_stride, so
    swapping the two strides multiplies by the transpose of `left`.
    """
    row_count, inner_size, column_count = shape
    for row in range(0, row_count, BLOCK_VECTORS):
        _multiply_row_block(
            left + row * row_stride,
            row_stride,
            column_stride,
            right,
            out + row * column_count,
            inner_size,
            column_count,
            column_count,
        )


@compile_helper
def compute_gram_matrix(samples: Pointer, sample_count: int, size: int, out: Pointer) -> None:
    """Compute out = samplesᵀ · samples, for `samples` of shape (sample_count, size).

    Blocks above the diagonal are copied from their transposes rather than computed.
    """
    for row in range(0, size, BLOCK_VECTORS):
        _multiply_row_block(
            samples + row,
            1,
            size,
            samples,
            out + row * size,
            sample_count,
            row + BLOCK_VECTORS,
            size,
        )
        for column in range(0, row // LANES * LANES, ROW_LANES):
            square = load_square(out + (row * size + column), size)
            store_block(out + (column * size + row), transpose_square(square), size)


@compile_helper
def _multiply_row_block(
    left: Pointer,
    row_stride: int,
    column_stride: int,
    right: Pointer,
    out: Pointer,
    inner_size: int,
    column_count: int,
    pitch: int,
) -> None:
    """Compute 8 rows of a product in registers, with `column_count` rounded up to whole vectors."""
    # Two vectors share each factor.
    paired_column_count = (column_count + LANES - 1) // (2 * LANES) * (2 * LANES)
    for top in range(0, BLOCK_VECTORS, PAIRED_VECTORS):
        for column in range(0, paired_column_count, 2 * LANES):
            first_sums = second_sums = make_zero_paired_block()
            for inner_index in range(inner_size):
                factors = load_paired_column(
                    left + (top * row_stride + inner_index * column_stride), row_stride
                )
                first_sums += factors * load_vector(right + (inner_index * pitch + column))
                second_sums += factors * load_vector(right + (inner_index * pitch + column + LANES))
            store_block(out + (top * pitch + column), first_sums, pitch)
            store_block(out + (top * pitch + column + LANES), second_sums, pitch)
    for column in range(paired_column_count, column_count, LANES):
        sums = make_zero_block()
        for inner_index in range(inner_size):
            sums += load_column(left + inner_index * column_stride, row_stride) * load_vector(
                right + (inner_index * pitch + column)
            )
        store_block(out + column, sums, pitch)


@compile_helper
def transpose_matrix(matrix: Pointer, out: Pointer, row_count: int, column_count: int) -> None:
    """Write the transpose of `matrix` (row_count, column_count) to `out`, in 8×8 squares."""
    for row in range(0, row_count, ROW_LANES):
        for column in range(0, column_count, ROW_LANES):
            square = load_square(matrix + (row * column_count + column), column_count)
            store_block(out + (column * row_count + row), transpose_square(square), row_count)


@compile_helper
def invert_matrix(matrix: Pointer, size: int, identity: Pointer) -> None:
    """Invert the positive definite `matrix` (size, size) in place, by Gauss-Jordan elimination.

    Four pivots are eliminated together, so that each row is read and written a quarter as often.
    `identity` is the identity matrix of the same size.
    """
    for pivot in range(0, size, 4):
        # Factor the 4×4 pivot block as L·D·Lᵀ: l_ij are the entries of L, and d_i those of D⁻¹.
        a0 = matrix + (pivot * size + pivot)
        a1, a2, a3 = a0 + size, a0 + 2 * size, a0 + 3 * size
        d0 = ONE / a0[0]
        l10, l20, l30 = a1[0] * d0, a2[0] * d0, a3[0] * d0
        d1, b21, b31 = ONE / (a1[1] - l10 * a1[0]), a2[1] - l20 * a1[0], a3[1] - l30 * a1[0]
        l21, l31 = b21 * d1, b31 * d1
        d2, b32 = ONE / (a2[2] - l20 * a2[0] - l21 * b21), a3[2] - l30 * a2[0] - l31 * b21
        l32 = b32 * d2
        d3 = ONE / (a3[3] - l30 * a3[0] - l31 * b31 - l32 * b32)

        factors = (l10, l20, l30, l21, l31, l32), (d0, d1, d2, d3)
        column = pivot // LINE_LANES * LINE_LANES
        # Every iteration reads the pivot columns, so they are updated last.
        for _ in range(0, size, LINE_LANES):
            column = column + LINE_LANES if column + LINE_LANES < size else 0
            if LANES == LINE_LANES or column + LINE_LANES <= size:
                _eliminate_pivots(make_zero_line(), matrix, size, identity, pivot, column, factors)
            else:
                _eliminate_pivots(
                    make_zero_vector(), matrix, size, identity, pivot, column, factors
                )


@compile_helper
def _eliminate_pivots(
    lanes: Any,
    matrix: Pointer,
    size: int,
    identity: Pointer,
    pivot: int,
    column: int,
    factors: tuple[tuple[float, ...], tuple[float, ...]],
) -> None:
    """Eliminate four pivots in the columns from `column` on, as many as the vector `lanes` has."""
    (l10, l20, l30, l21, l31, l32), (d0, d1, d2, d3) = factors
    pivot_rows, identity_rows = matrix + (pivot * size + column), identity + (pivot * size + column)
    u0, u1 = load_like(lanes, identity_rows), load_like(lanes, identity_rows + size)
    u2, u3 = load_like(lanes, identity_rows + 2 * size), load_like(lanes, identity_rows + 3 * size)
    # The pivots' columns become those of the inverse.
    non_pivot_mask = 1 - u0 - u1 - u2 - u3
    r0 = load_like(lanes, pivot_rows) * non_pivot_mask + u0
    r1 = load_like(lanes, pivot_rows + size) * non_pivot_mask + u1 - l10 * r0
    r2 = load_like(lanes, pivot_rows + 2 * size) * non_pivot_mask + u2 - l20 * r0 - l21 * r1
    r3 = load_like(lanes, pivot_rows + 3 * size) * non_pivot_mask + u3
    r3 = (r3 - l30 * r0 - l31 * r1 - l32 * r2) * d3
    r2 = r2 * d2 - l32 * r3
    r1 = r1 * d1 - l31 * r3 - l21 * r2
    r0 = r0 * d0 - l30 * r3 - l20 * r2 - l10 * r1
    # Update the next pivot rows first, so that their factorization can start.
    for start, stop in ((pivot + 4, size), (0, pivot)):
        for row in range(start, stop):
            weights, target = matrix + (row * size + pivot), matrix + (row * size + column)
            sums = load_like(lanes, target) * non_pivot_mask - weights[0] * r0 - weights[1] * r1
            store_vector(target, sums - weights[2] * r2 - weights[3] * r3)
    store_vector(pivot_rows, r0)
    store_vector(pivot_rows + size, r1)
    store_vector(pivot_rows + 2 * size, r2)
    store_vector(pivot_rows + 3 * size, r3)
