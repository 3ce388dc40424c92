"""Overlapping windows of a volume, and the kernel that projects each on its principal components.

No eigenvector is computed. With G a window's Gram matrix in units of the noise edge,
S = I − 2(G + I)⁻¹ has eigenvalues in (−1, 1) that are positive just for the components above the
edge. The projector is (I + sign S) / 2, and the sign takes only matrix products.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.simd import (
    LANES,
    Pointer,
    allocate_aligned,
    get_pointer,
    load_vector,
    make_zero_vector,
    store_vector,
    to_float32,
)
from denoise.methods.patch.algebra import (
    compute_gram_matrix,
    invert_matrix,
    multiply_matrices,
    transpose_matrix,
)
from denoise.noise.marchenko_pastur import compute_noise_edge

# A component within twice this fraction of the edge is partly kept.
MIN_SIGN_MAGNITUDE, SIGN_TOLERANCE = 0.04, 1e-5
# The trace of G above which float32 can't resolve the edge. Such a window is kept as it is.
MAX_TRACE = 2e5


class Windows(NamedTuple):
    """Windows of one shape, as indices into a flattened volume."""

    corners: NDArray[np.intp]  # (windows,)
    offsets: NDArray[np.intp]  # (voxels,), from a window's corner


class Projection(NamedTuple):
    """A projected series, and the fraction of each voxel's noise variance that it retains."""

    values: NDArray  # (depth, height, width, columns)
    noise_fractions: NDArray  # (depth, height, width)


def list_windows(volume_shape: tuple[int, ...], side: int, stride: int) -> Windows:
    """Return cubes that cover the volume. In few slices they are wider than `side`."""
    depth = min(side, volume_shape[0])
    width = round(math.sqrt(side**3 / depth))
    shape = np.minimum((depth, width, width), volume_shape)
    in_plane_stride = stride * width // side
    starts = [
        np.unique([*range(0, length - size, step), length - size])
        for length, size, step in zip(
            volume_shape, shape, (stride, in_plane_stride, in_plane_stride), strict=True
        )
    ]
    corners = np.asarray(np.ravel_multi_index(np.ix_(*starts), volume_shape))
    is_used = np.ones(corners.shape, bool)
    if stride == 1:  # a chequerboard is as accurate, and with its edges it still covers the volume
        is_used[:, 1:-1] = (np.indices(corners.shape).sum(axis=0) % 2 == 0)[:, 1:-1]
    return Windows(
        corners[is_used],
        np.ravel_multi_index(tuple(np.indices(tuple(shape))), volume_shape).ravel(),
    )


def project_windows(
    series: NDArray, variance: NDArray, is_valid: NDArray, side: int, stride: int
) -> Projection:
    """Return the mean of the projections of overlapping windows, weighted by 1 / (1 + rank).

    `series` is (depth, height, width, columns). `variance` and `is_valid` are (depth, height,
    width). The result is 0 at invalid voxels.
    """
    corners, offsets = list_windows(is_valid.shape, side, stride)
    column_count = series.shape[3]
    height, width = (-(-count // LANES) * LANES for count in (len(offsets), column_count))
    voxels, sums = (allocate_aligned((is_valid.size, width)) for _ in range(2))
    unit = math.sqrt(variance.max(where=is_valid, initial=0)) or 1.0  # keeps squares in range
    np.divide(series.reshape(-1, column_count), unit, out=voxels[:, :column_count])
    weight_sums, size = np.zeros(is_valid.size, np.float32), min(height, width)
    matrices = allocate_aligned((4, size, size))
    matrices[0] = np.eye(size)
    # Centring takes one degree of freedom.
    edges = compute_noise_edge(np.maximum(np.arange(len(offsets) + 1) - 1, 0), column_count)
    _accumulate_projections(
        voxels,
        np.where(is_valid, variance / unit**2, -1).astype(np.float32, order="C").ravel(),
        corners,
        offsets,
        edges.astype(np.float32),
        _compute_sign_coefficients(),
        allocate_aligned((3, height, width)),
        matrices,
        sums,
        weight_sums,
    )
    sums /= np.where(weight_sums > 0, weight_sums, 1)[:, None]
    values = np.multiply(sums[:, :column_count], unit, dtype=series.dtype).reshape(series.shape)
    window_counts = np.bincount(np.add.outer(corners, offsets).ravel(), minlength=is_valid.size)
    ranks = np.maximum(window_counts / np.where(weight_sums > 0, weight_sums, np.inf) - 1, 0)
    # The degrees of freedom of a mean and `ranks` components, over the samples of a window.
    freedom = column_count + ranks * np.maximum(len(offsets) - 1 + column_count - ranks, 0)
    fractions = np.minimum(freedom / (len(offsets) * column_count), 1)
    return Projection(values, fractions.reshape(is_valid.shape))


def _compute_sign_coefficients() -> NDArray[np.float32]:
    """Return (a, b) for each step S ← S(aI − bS²) of the scaled Newton-Schulz iteration.

    Each step maps the magnitudes from `lower_bound` to 1 onto the narrowest range that ends at 1.
    """
    lower_bound, coefficients = MIN_SIGN_MAGNITUDE, []
    while lower_bound < 1 - SIGN_TOLERANCE:
        scale = math.sqrt(3 / (1 + lower_bound + lower_bound**2))
        linear, cubic = 1.5 * scale, 0.5 * scale**3
        coefficients.append((linear, cubic))
        lower_bound *= linear - cubic * lower_bound**2
    return np.array(coefficients, np.float32)


@compile_kernel
def _accumulate_projections(
    voxels: NDArray,
    variances: NDArray,  # negative at invalid voxels
    corners: NDArray,
    offsets: NDArray,
    edges: NDArray,  # for unit variance, by the number of valid voxels
    sign_coefficients: NDArray,
    buffers: NDArray,
    matrices: NDArray,  # the identity, and three more of its size
    sums: NDArray,
    weight_sums: NDArray,
) -> None:
    _, height, width = buffers.shape
    size = matrices.shape[1]
    centered, identity = get_pointer(buffers), get_pointer(matrices)
    projected, means = centered + height * width, centered + 2 * height * width
    projector = identity + size * size
    for corner in corners:
        valid_count, variance_sum = 0, 0.0
        for offset in offsets:
            if variances[corner + offset] >= 0:
                valid_count += 1
                variance_sum += variances[corner + offset]
        if valid_count == 0:
            continue
        for column in range(0, width, LANES):
            mean = make_zero_vector()
            for offset in offsets:
                if variances[corner + offset] >= 0:
                    mean += load_vector(get_pointer(voxels) + ((corner + offset) * width + column))
            mean *= to_float32(1 / valid_count)
            store_vector(means + column, mean)
            for row in range(height):
                values = make_zero_vector()
                if row < len(offsets) and variances[corner + offsets[row]] >= 0:
                    start = (corner + offsets[row]) * width + column
                    values = load_vector(get_pointer(voxels) + start) - mean
                store_vector(centered + (row * width + column), values)
        edge = variance_sum / valid_count * edges[valid_count]
        if width <= height:
            compute_gram_matrix(centered, len(offsets), size, projector)
        else:
            transpose_matrix(centered, projected, height, width)
            compute_gram_matrix(projected, width, size, projector)
        _convert_gram_to_projector(identity, size, edge, sign_coefficients)
        if width <= height:
            multiply_matrices(centered, width, 1, projector, projected, (height, size, width))
        else:
            multiply_matrices(projector, size, 1, centered, projected, (height, size, width))
        weight = to_float32(1 / (1 + _compute_trace(projector, size)))
        for row in range(len(offsets)):
            voxel_index = corner + offsets[row]
            if variances[voxel_index] >= 0:
                weight_sums[voxel_index] += weight
                for column in range(0, width, LANES):
                    target = get_pointer(sums) + (voxel_index * width + column)
                    values = load_vector(projected + (row * width + column))
                    values += load_vector(means + column)
                    store_vector(target, load_vector(target) + weight * values)


@compile_helper
def _convert_gram_to_projector(
    identity: Pointer, size: int, edge: float, sign_coefficients: NDArray
) -> None:
    """Replace the Gram matrix that follows `identity`; the next two matrices are scratch."""
    area = size * size
    matrix, square, cube = identity + area, identity + 2 * area, identity + 3 * area
    trace = _compute_trace(matrix, size)
    if not trace < MAX_TRACE * edge:
        _combine_matrices(matrix, 0.0, identity, 1.0, area)
        return
    _combine_matrices(matrix, 1 / edge, identity, 0.0, area)
    if trace < size * edge:  # most windows hold only noise, which the trace of G⁸ proves sooner
        compute_gram_matrix(matrix, size, size, square)
        compute_gram_matrix(square, size, size, cube)
        compute_gram_matrix(cube, size, size, square)
        if _compute_trace(square, size) < 1:
            _combine_matrices(matrix, 0.0, identity, 0.0, area)
            return
    _combine_matrices(matrix, 1.0, identity, 1.0, area)
    invert_matrix(matrix, size, identity)
    _combine_matrices(matrix, -2.0, identity, 1.0, area)
    for step in range(len(sign_coefficients)):
        compute_gram_matrix(matrix, size, size, square)
        multiply_matrices(matrix, size, 1, square, cube, (size, size, size))
        linear, cubic = float(sign_coefficients[step, 0]), float(sign_coefficients[step, 1])
        _combine_matrices(matrix, linear, cube, -cubic, area)
    _combine_matrices(matrix, 0.5, identity, 0.5, area)


@compile_helper
def _combine_matrices(
    target: Pointer, target_factor: float, other: Pointer, other_factor: float, area: int
) -> None:
    for index in range(0, area, LANES):
        values = load_vector(target + index) * target_factor
        store_vector(target + index, values + load_vector(other + index) * other_factor)


@compile_helper
def _compute_trace(matrix: Pointer, size: int) -> float:
    trace = 0.0
    for index in range(size):
        trace += matrix[index * (size + 1)]
    return trace
