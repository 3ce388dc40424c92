"""Means over square cells of the products of two bands, in one pass."""

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_kernel


def average_products(
    first: NDArray,
    second: NDArray,
    weights: NDArray,
    scales: NDArray | float,
    side: int,
    limit: float,
) -> NDArray[np.float32]:
    """Return the means of `first`·`second`·`weights`·`scales`, clipped to ±`limit`, in cells.

    The first three have one shape (..., height, width), and `scales` broadcasts to (..., 1, 1).
    `side` is 1, 2 or 4. A cell at an edge repeats the last row or column.
    """
    *leading_shape, height, width = first.shape
    if not first.shape == second.shape == weights.shape or side not in (1, 2, 4):
        raise ValueError(f"shapes {first.shape}, {second.shape}, {weights.shape} and {side=}")
    out = np.empty((*leading_shape, -(-height // side), -(-width // side)), np.float32)
    _average_products(
        *(
            np.require(array, np.float32, ["C", "W"]).reshape(-1, height, width)
            for array in (first, second, weights)
        ),
        np.full((*leading_shape, 1, 1), scales, np.float32).ravel(),
        side,
        np.float32(limit),
        np.empty(side * out.shape[-1], np.float32),
        out.reshape(-1, *out.shape[-2:]),
    )
    return out


@compile_kernel
def _average_products(
    first: NDArray,
    second: NDArray,
    weights: NDArray,
    scales: NDArray,
    side: int,
    limit: float,
    sums: NDArray,
    out: NDArray,
) -> None:
    plane_count, height, width = first.shape
    factor = np.float32(1 / side**2)
    for plane in range(plane_count):
        scale = scales[plane]
        for cell_row in range(out.shape[1]):
            for column in range(width):
                sums[column] = 0
            for offset in range(side):
                row = min(cell_row * side + offset, height - 1)
                first_row, second_row = first[plane, row], second[plane, row]
                weight_row = weights[plane, row]
                for column in range(width):
                    product = first_row[column] * second_row[column] * weight_row[column] * scale
                    sums[column] += min(max(product, -limit), limit)
            for column in range(width, len(sums)):
                sums[column] = sums[width - 1]
            for halving in range(side // 2):
                for column in range(len(sums) >> (halving + 1)):
                    sums[column] = sums[2 * column] + sums[2 * column + 1]
            out_row = out[plane, cell_row]
            for column in range(len(out_row)):
                out_row[column] = factor * sums[column]
