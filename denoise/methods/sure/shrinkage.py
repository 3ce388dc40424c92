"""The shrinkage rule: x̂ = y·r²/(1 + r²), where r = energy / (threshold × noise energy).

A coefficient's energy is pooled with that of its four neighbours in frequency.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.simd import LANES, allocate_aligned, get_pointer, load_vector, store_vector
from denoise.methods.interface import PlaneNoise
from denoise.transforms import batched
from denoise.transforms.batched import BATCH_LENGTH, Batch, BlockBasis, load_at, store_at
from denoise.transforms.checks import check_arrays
from denoise.transforms.overlap import BLOCK_AREA, BLOCK_SIDE, OverlappedBlocks

# A coefficient's weight in its pooled energy; 1, a pointwise rule, loses about 0.4 dB.
CENTER_WEIGHT = 0.3
NEIGHBOR_WEIGHT = (1 - CENTER_WEIGHT) / 4
# The noise curve h is evaluated at the mean of each square window of this side.
MEAN_WINDOW_SIDE = 4


class ShrinkageRule(NamedTuple):
    """The shrinkage rule of one channel. Arrays have one entry per coefficient."""

    basis: BlockBasis
    scales: NDArray[np.float32]  # 1 / (threshold × pooled energy of noise with unit variance)
    unit_scales: NDArray[np.float32]  # the same for a threshold of 1; all 1 for white noise
    min_variance: float  # the floor of a block's noise variance

    def check(self) -> None:
        self.basis.check()
        check_arrays((BLOCK_AREA,), scales=self.scales, unit_scales=self.unit_scales)


def estimate_pixel_variances(pixels: NDArray, noise: PlaneNoise) -> NDArray[np.float32]:
    """Estimate h(f)² for `pixels` of shape (BLOCK_AREA, n).

    The shot noise variance is estimated by the count itself (Proposition 4.1).
    """
    windows = pixels.reshape(
        -1, MEAN_WINDOW_SIDE, BLOCK_SIDE // MEAN_WINDOW_SIDE, MEAN_WINDOW_SIDE, pixels.shape[1]
    )
    intensities = windows.mean(axis=(1, 3), keepdims=True)
    variances = np.square(noise.std(intensities))
    if noise.has_photon_counts:
        return (windows + (variances - intensities.clip(0)).astype(np.float32)).reshape(
            pixels.shape
        )
    return np.broadcast_to(variances.astype(np.float32), windows.shape).reshape(pixels.shape)


def sum_corrections(
    rule: ShrinkageRule, overlap: OverlappedBlocks, noisy: NDArray, variances: NDArray
) -> NDArray:
    """Return each pixel's correction, summed over all grids. Arrays are in polyphase form."""
    rule.check()
    check_arrays(overlap.polyphase_shape, noisy=noisy, variances=variances)
    correction_sums, buffers = np.zeros_like(noisy), allocate_aligned((4, BATCH_LENGTH))
    _shrink_blocks(
        rule, noisy, variances, overlap.offsets, overlap.block_count, buffers, correction_sums
    )
    return correction_sums


@compile_kernel
def _shrink_blocks(
    rule: ShrinkageRule,
    noisy: NDArray,
    variances: NDArray,
    offsets: NDArray,
    block_count: int,
    buffers: NDArray,
    correction_sums: NDArray,
) -> None:
    batch, ratios, scratch, variance = buffers[0], buffers[1], buffers[2], buffers[3]
    for first_block in range(0, block_count, LANES):
        for grid_index in range(len(offsets)):
            batched.gather_blocks(noisy, offsets[grid_index], first_block, batch)
            batched.transform_without_mean(rule.basis, batch, batch, scratch)
            store_vector(
                get_pointer(variance),
                batched.compute_block_means(variances, offsets[grid_index], first_block),
            )
            compute_energy_ratios(rule, rule.scales, batch, variance, ratios, scratch)
            for index in range(BATCH_LENGTH):
                scratch[index] = compute_correction(batch[index], ratios[index])
            batched.transform_batch(rule.basis, scratch, batch, ratios)
            batched.scatter_add(batch, correction_sums, offsets[grid_index], first_block)


@compile_helper
def compute_correction(coefficient: np.float32, ratio: np.float32) -> np.float32:
    """Return x̂ − y, which is the paper's ψ."""
    return -coefficient / (np.float32(1) + ratio * ratio)


@compile_helper
def compute_energy_ratios(
    rule: ShrinkageRule, scales: NDArray, batch: Batch, variance: NDArray, out: Batch, energy: Batch
) -> None:
    """Write each r to `out`, given the blocks' noise `variance`. `energy` is scratch space."""
    for lane in range(LANES):
        energy[lane] = 1 / max(variance[lane], rule.min_variance)
    precision = load_vector(get_pointer(energy))
    for index in range(BLOCK_AREA):
        coefficient = load_at(batch, index * LANES)
        conjugate = load_at(batch, rule.basis.conjugates[index] * LANES)
        store_at(energy, index * LANES, (coefficient * coefficient + conjugate * conjugate) * 0.5)
    for index in range(BLOCK_AREA):
        pooled_energy = load_at(energy, index * LANES) * CENTER_WEIGHT
        for neighbor_index in range(4):
            pooled_energy += (
                load_at(energy, rule.basis.neighbors[index, neighbor_index] * LANES)
                * NEIGHBOR_WEIGHT
            )
        store_at(out, index * LANES, pooled_energy * precision * scales[index])
