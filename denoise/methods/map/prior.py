"""The prior: a Gaussian for each coefficient of each block, fitted to the image."""

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_kernel
from denoise.kernels.simd import LANES, allocate_aligned, get_pointer, store_vector
from denoise.methods.sure.shrinkage import ShrinkageRule, compute_energy_ratios
from denoise.transforms import batched
from denoise.transforms.batched import BATCH_LENGTH
from denoise.transforms.checks import check_arrays
from denoise.transforms.overlap import OverlappedBlocks

MAX_PRECISION = np.float32(1e4)  # shrinks a coefficient to 0.01% of its value


def fit_prior(
    rule: ShrinkageRule, overlap: OverlappedBlocks, grid_index: int, images: tuple[NDArray, ...]
) -> tuple[NDArray, NDArray, NDArray]:
    """Return one grid's pixels and prior precisions as batches, and each block's noise std.

    `images` are the noisy pixels, the pilot estimate and the noise variances, in polyphase form. A
    coefficient's ratio of signal variance to noise variance is the geometric mean of the rule's r²
    and the pilot's pooled energy.
    """
    rule.check()
    check_arrays(overlap.polyphase_shape, noisy=images[0], pilot=images[1], variances=images[2])
    batch_count = overlap.block_count // LANES
    batches, variances = (
        allocate_aligned((2, batch_count, BATCH_LENGTH)),
        allocate_aligned((batch_count, LANES)),
    )
    _fit_precisions(
        rule,
        overlap.offsets[grid_index],
        images,
        allocate_aligned((3, BATCH_LENGTH)),
        batches,
        variances,
    )
    return batches[0], batches[1], np.sqrt(np.maximum(variances, rule.min_variance))


@compile_kernel
def _fit_precisions(
    rule: ShrinkageRule,
    offsets: NDArray,
    images: tuple[NDArray, NDArray, NDArray],
    buffers: NDArray,
    batches: NDArray,
    block_variances: NDArray,
) -> None:
    noisy, pilot, variances = images
    coefficients, ratios, scratch = buffers[0], buffers[1], buffers[2]
    for batch_index in range(len(block_variances)):
        pixels, precisions = batches[0, batch_index], batches[1, batch_index]
        first_block, variance = batch_index * LANES, block_variances[batch_index]
        store_vector(
            get_pointer(variance), batched.compute_block_means(variances, offsets, first_block)
        )
        batched.gather_blocks(noisy, offsets, first_block, pixels)
        batched.transform_without_mean(rule.basis, pixels, coefficients, scratch)
        compute_energy_ratios(rule, rule.scales, coefficients, variance, ratios, scratch)
        batched.gather_blocks(pilot, offsets, first_block, coefficients)
        batched.transform_without_mean(rule.basis, coefficients, coefficients, scratch)
        compute_energy_ratios(rule, rule.unit_scales, coefficients, variance, precisions, scratch)
        for index in range(BATCH_LENGTH):
            signal_variance = ratios[index] * np.sqrt(precisions[index])
            precisions[index] = min(MAX_PRECISION, np.float32(1) / signal_variance)
