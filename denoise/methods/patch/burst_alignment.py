"""The displacement of each frame of a burst to a reference, on the flow's grid of 8×8 cells.

A displacement is an affine map plus a smooth remainder, which is far more accurate than a chain of
flows where the camera causes the motion. Cell arrays have shape (2, rows, columns).
"""

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.resample import (
    make_box_filter,
    make_gaussian_filter,
    make_linear_upsampler,
    resample_planes,
)
from denoise.methods.patch.pyramid_level import CELL_SIZE

REMAINDER_WINDOW = make_gaussian_filter(2.0)  # in cells
REMAINDER_PRECISION = 0.5  # of the prior that the remainder is zero, per cell and squared pixel
OUTLIER_DISTANCE = 0.5  # in pixels from the affine map, at which a cell's weight is halved
AFFINE_ITERATION_COUNT = 4


def refine_displacements(
    cells: NDArray, slopes: NDArray, residual: NDArray, weights: NDArray
) -> NDArray[np.float32]:
    """Return `cells` after one Lucas-Kanade step.

    `residual` (height, width) is the frame minus its prediction, whose derivatives with respect to
    the displacement are `slopes` (2, height, width). The noise has unit variance.
    """
    weighted = slopes * (weights * CELL_SIZE**2)
    box = make_box_filter(CELL_SIZE, CELL_SIZE)
    yy, yx, xx, *gradient = (
        resample_planes(weighted[axis] * factor, box).astype(np.float64)
        for axis, factor in (
            (0, slopes[0]),
            (0, slopes[1]),
            (1, slopes[1]),
            (0, residual),
            (1, residual),
        )
    )
    hessians = np.array([[yy, yx], [yx, xx]])
    targets = _multiply_cells(hessians, cells) + gradient
    affine = _fit_affine(cells, hessians, targets)
    (yy, yx), (_, xx) = resample_planes(hessians, REMAINDER_WINDOW).astype(np.float64)
    # Relative damping bounds the condition number at an edge far above the noise.
    damping = REMAINDER_PRECISION + 1e-4 * (yy + xx)
    yy, xx = yy + damping, xx + damping
    remainders = resample_planes(targets - _multiply_cells(hessians, affine), REMAINDER_WINDOW)
    inverses = np.array([[xx, -yx], [-yx, yy]]) / (yy * xx - yx * yx)
    return (affine + _multiply_cells(inverses, remainders)).astype(np.float32)


def upsample_displacements(cells: NDArray, size: tuple[int, ...]) -> NDArray[np.float32]:
    """Return `cells` at each pixel of a frame of `size`, extrapolated linearly at its edges."""
    padded = np.pad(cells, [(0, 0), (1, 1), (1, 1)], "reflect", reflect_type="odd")
    pixels = resample_planes(padded, make_linear_upsampler(CELL_SIZE))
    return np.ascontiguousarray(pixels[:, CELL_SIZE:, CELL_SIZE:][:, : size[0], : size[1]])


def _multiply_cells(matrices: NDArray, vectors: NDArray) -> NDArray:
    return (matrices * vectors).sum(axis=1)


def _fit_affine(cells: NDArray, hessians: NDArray, targets: NDArray) -> NDArray:
    """Return the affine map that best solves `hessians` · v = `targets`, ignoring outliers."""
    basis = np.concatenate([np.ones((1, *cells.shape[1:])), np.indices(cells.shape[1:])])
    basis = basis.reshape(3, -1)
    affine = np.median(cells, axis=(1, 2), keepdims=True)
    # So that one sharp object can't outvote the background.
    precisions = hessians[0, 0] + hessians[1, 1]
    limits = 1 / (1 + precisions / (np.quantile(precisions, 0.75) + 1e-6))
    for iteration in reversed(range(AFFINE_ITERATION_COUNT)):
        distances = np.square(cells - affine).sum(axis=0) / (OUTLIER_DISTANCE * 2**iteration) ** 2
        weights = limits / (1 + distances)
        matrix = ((weights * hessians).reshape(2, 2, 1, -1) * basis) @ basis.T
        vector = (weights * targets).reshape(2, -1) @ basis.T
        matrix = matrix.transpose(0, 2, 1, 3).reshape(6, 6) + 1e-3 * np.eye(6)
        coefficients = np.linalg.solve(matrix, vector.ravel())
        affine = (coefficients.reshape(2, 3) @ basis).reshape(cells.shape)
    return affine
