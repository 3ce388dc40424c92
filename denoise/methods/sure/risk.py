"""The risk of each coefficient at each threshold, estimated from noisy blocks alone.

`denoise.hirakawa.exact_risk` removes each photon of a block in turn. Here one photon, drawn at
random, is removed. That is still unbiased at any count, and needs only two evaluations of the rule.
For Gaussian noise, the same step is a Monte Carlo estimate of the divergence in Stein's formula.
"""

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_kernel
from denoise.kernels.simd import LANES, allocate_aligned
from denoise.methods.interface import PlaneNoise
from denoise.methods.sure.shrinkage import (
    ShrinkageRule,
    compute_correction,
    compute_energy_ratios,
    estimate_pixel_variances,
)
from denoise.transforms import batched
from denoise.transforms.batched import BATCH_LENGTH
from denoise.transforms.checks import check_arrays
from denoise.transforms.overlap import BLOCK_AREA, BLOCK_SIDE

DIFFERENCE_STEP = 0.25  # of a pixel's standard deviation, and so 1/64 of a coefficient's


def estimate_excess_risks(
    blocks: NDArray,
    noise: PlaneNoise,
    correlation: NDArray | None,
    rule: ShrinkageRule,
    factors: NDArray,
    rng: np.random.Generator,
) -> tuple[NDArray, float]:
    """Return the risk minus that of the noisy data, and the noise variance, summed over blocks.

    `blocks` has shape (BLOCK_AREA, n), with n a multiple of LANES. The risks have shape
    (len(factors), BLOCK_AREA), for the thresholds of `rule` times each of `factors`. `correlation`
    is the result of `fitting.compute_block_correlation`.
    """
    rule.check()
    check_arrays((BLOCK_AREA, blocks.shape[-1] // LANES * LANES), blocks=blocks)
    check_arrays((factors.size,), factors=factors)
    variances = estimate_pixel_variances(blocks, noise)
    variance = variances.mean(axis=0)
    pixel_indices, weights = _draw_pixels(variances, rng)
    std = np.sqrt(np.maximum(variance, rule.min_variance))
    steps = np.maximum(DIFFERENCE_STEP * std, noise.has_photon_counts)  # at least one whole photon
    original, perturbed, impulses = inputs = allocate_aligned((3, *blocks.shape))
    drawn_indices = pixel_indices, np.arange(len(pixel_indices))
    original[...] = perturbed[...] = blocks
    if correlation is None:
        perturbed[drawn_indices] -= steps
    else:
        perturbed -= steps * correlation[:, pixel_indices]
    impulses[drawn_indices] = 2 * weights / steps  # their transform weights each difference in ψ
    # Mean noise variances of the original blocks and of the perturbed blocks.
    mean_variances = np.stack([variance, variance - noise.has_photon_counts * steps / BLOCK_AREA])
    risks = allocate_aligned((len(factors), BATCH_LENGTH))
    offsets = np.arange(BLOCK_AREA) * inputs.shape[2]
    _add_risks(
        rule,
        inputs,
        offsets,
        mean_variances,
        1 / factors,
        allocate_aligned((6, BATCH_LENGTH)),
        risks,
    )
    return risks.reshape(-1, BLOCK_AREA, LANES).sum(axis=2, dtype=float), float(variance.sum())


def _draw_pixels(variances: NDArray, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
    """Draw a pixel of each block, with a weight w such that w·u[pixel] estimates Σ variances·u."""
    magnitudes, block_indices = (
        np.abs(variances).reshape(BLOCK_SIDE, BLOCK_SIDE, -1),
        np.arange(variances.shape[1]),
    )
    row_sums = magnitudes.sum(axis=1)
    rows = _draw_rows(row_sums, rng)
    pixel_indices = rows * BLOCK_SIDE + _draw_rows(magnitudes[rows, :, block_indices].T, rng)
    return pixel_indices, row_sums.sum(axis=0) * np.sign(variances[pixel_indices, block_indices])


def _draw_rows(weights: NDArray, rng: np.random.Generator) -> NDArray:
    """Draw one row for each column, with probabilities in proportion to `weights`."""
    cumulative_weights = weights.cumsum(axis=0)
    return (
        cumulative_weights[:-1]
        <= rng.random(cumulative_weights.shape[1], np.float32) * cumulative_weights[-1]
    ).sum(axis=0)


@compile_kernel
def _add_risks(
    rule: ShrinkageRule,
    inputs: NDArray,
    offsets: NDArray,
    variances: NDArray,
    inverse_factors: NDArray,
    buffers: NDArray,
    risks: NDArray,
) -> None:
    """Add ψ(y)² + impulse·(ψ(y) − ψ(perturbed y)) to each lane, where ψ is the correction."""
    block_count, batches, ratios, scratch = inputs.shape[2], buffers[:3], buffers[3:5], buffers[5]
    for first_block in range(0, block_count, LANES):
        for input_index in range(3):
            batched.gather_blocks(inputs[input_index], offsets, first_block, batches[input_index])
            batched.transform_without_mean(
                rule.basis, batches[input_index], batches[input_index], scratch
            )
        for input_index in range(2):
            variance = variances[input_index][first_block:]
            compute_energy_ratios(
                rule, rule.scales, batches[input_index], variance, ratios[input_index], scratch
            )
        for factor_index in range(len(risks)):
            inverse_factor = inverse_factors[factor_index]
            for index in range(BATCH_LENGTH):
                psi = compute_correction(batches[0, index], ratios[0, index] * inverse_factor)
                perturbed_psi = compute_correction(
                    batches[1, index], ratios[1, index] * inverse_factor
                )
                risks[factor_index, index] += psi * psi + batches[2, index] * (psi - perturbed_psi)
