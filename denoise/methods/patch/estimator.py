"""The estimate of one group: x̂ = y − Λ C⁻¹ (y − μ), with μ and C fitted to the group.

The rows of Y are the noisy patches and those of X the pilot's, each minus its mean patch. With
R = (XᵀX + kλΛ)⁻¹ kλΛ for k patches, the identity is Ŷ = Y·T with T = I − R. A pass may use another
polynomial in R, or swap the roles of patches and pixels: Ŷ = T·Y, from XXᵀ.
"""

from typing import NamedTuple

from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper
from denoise.kernels.simd import (
    BLOCK_VECTORS,
    LANES,
    Pointer,
    get_pointer,
    load_vector,
    make_zero_vector,
    store_vector,
    sum_lanes,
    to_float32,
)
from denoise.methods.patch.algebra import (
    compute_gram_matrix,
    invert_matrix,
    multiply_matrices,
    transpose_matrix,
)

# The fraction of the Gram matrix's trace that is added to its diagonal, which keeps it positive
# definite in float32.
DIAGONAL_LOADING = to_float32(2e-6)


class GroupFilter(NamedTuple):
    """The parameters of `estimate_group`.

    T has shape (size, size), where size is `group_size` if `filter_patch_axis`, else `pixel_count`.
    """

    pixel_count: int  # in a patch
    group_size: int  # rows of X and Y; rows after the last patch are zero
    filter_patch_axis: bool  # Ŷ = T·Y
    is_white: bool  # Λ is a multiple of I
    variance_floor: float  # added to a patch's residual noise variance, whose inverse is its weight
    polynomial: NDArray  # coefficients of T in powers of R, highest first
    ridge_matrices: NDArray  # (planes, size, size): λΛ
    identity: NDArray  # (size, size)


@compile_helper
def estimate_group(
    noisy: Pointer,
    pilot: Pointer,
    patch_count: int,
    plane_index: int,
    group_filter: GroupFilter,
    workspace: Pointer,
) -> tuple[Pointer, Pointer]:
    """Return pointers into `workspace` to Ŷ and to the weights of its `patch_count` patches.

    `noisy` is Y and `pilot` is X. A weight is the inverse of the patch's residual noise variance.
    `workspace` holds group_size·(pixel_count + 2) + 3·size² floats.
    """
    pixel_count, group_size = group_filter.pixel_count, group_filter.group_size
    result, weights = workspace, workspace + group_size * pixel_count
    workspace = weights + (group_size + 15) // 16 * 16
    if group_filter.filter_patch_axis:
        transpose_matrix(pilot, result, group_size, pixel_count)
        filter_matrix = _compute_filter_matrix(
            result, pixel_count, plane_index, group_filter, workspace
        )
        multiply_matrices(
            filter_matrix, group_size, 1, noisy, result, (group_size, group_size, pixel_count)
        )
        for patch_index in range(patch_count):
            weights[patch_index] = 1 / (
                _sum_squares(filter_matrix + patch_index * group_size, group_size)
                + group_filter.variance_floor
            )
    else:
        filter_matrix = _compute_filter_matrix(
            pilot, patch_count, plane_index, group_filter, workspace
        )
        row_count = (patch_count + BLOCK_VECTORS - 1) // BLOCK_VECTORS * BLOCK_VECTORS
        multiply_matrices(
            noisy, pixel_count, 1, filter_matrix, result, (row_count, pixel_count, pixel_count)
        )
        weight = 1 / (
            _sum_squares(filter_matrix, pixel_count * pixel_count) / pixel_count
            + group_filter.variance_floor
        )
        for patch_index in range(patch_count):
            weights[patch_index] = weight
    return result, weights


@compile_helper
def _compute_filter_matrix(
    samples: Pointer,
    sample_count: int,
    plane_index: int,
    group_filter: GroupFilter,
    workspace: Pointer,
) -> Pointer:
    """Return a pointer into `workspace` to T, computed from `sample_count` rows of `samples`."""
    size, element_count, identity = (
        len(group_filter.identity),
        group_filter.identity.size,
        get_pointer(group_filter.identity),
    )
    ridge = get_pointer(group_filter.ridge_matrices) + plane_index * element_count
    ratio, result, temporary = workspace, workspace + element_count, workspace + 2 * element_count
    compute_gram_matrix(samples, sample_count, size, ratio)
    trace = to_float32(0)
    for index in range(0, element_count, size + 1):
        trace += ratio[index]
    for index in range(0, element_count, LANES):
        regularization = load_vector(ridge + index) * sample_count + load_vector(
            identity + index
        ) * (DIAGONAL_LOADING * trace)
        store_vector(ratio + index, load_vector(ratio + index) + regularization)
    invert_matrix(ratio, size, identity)
    # R = scale·ratio, after the multiplication by λΛ below
    scale = to_float32(sample_count)
    if group_filter.is_white:
        scale *= ridge[0]
    else:
        multiply_matrices(ratio, size, 1, ridge, temporary, (size, size, size))
        ratio, temporary = temporary, ratio
    source, factor = ratio, scale * group_filter.polynomial[0]
    for power in range(1, group_filter.polynomial.size):  # Horner's rule
        if power > 1:
            multiply_matrices(result, size, 1, ratio, temporary, (size, size, size))
            source, factor = temporary, scale
        coefficient = group_filter.polynomial[power]
        for index in range(0, element_count, LANES):
            store_vector(
                result + index,
                load_vector(source + index) * factor + load_vector(identity + index) * coefficient,
            )
    return result


@compile_helper
def _sum_squares(values: Pointer, size: int) -> float:
    sums = make_zero_vector()
    for index in range(0, size, LANES):
        sums += load_vector(values + index) * load_vector(values + index)
    return sum_lanes(sums)
