"""The likelihood of a batch of blocks, pixel by pixel, as in `denoise.hirakawa.TransformNoise`.

A noisy pixel is g = f + h(f)·ε. Each block is divided by the square root of its mean noise
variance.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.hirakawa.taylor import taylor_coefficients
from denoise.kernels.jit import compile_helper
from denoise.kernels.simd import LANES, make_zero_vector
from denoise.methods.interface import PlaneNoise
from denoise.transforms.batched import BATCH_LENGTH, Batch, load_at, store_at
from denoise.transforms.checks import check_arrays
from denoise.transforms.overlap import BLOCK_AREA

# Without the floor, the likelihood of a count of 0 grows without bound as f falls to 0.
MIN_VARIANCE, MAX_VARIANCE = np.float32(0.1), np.float32(1e4)
MAX_COEFFICIENT = 1e30  # with MAX_VARIANCE, keeps a diverging Taylor series finite
FACTORS_PER_LOG = 8  # variances multiplied per logarithm, within float32's range
SEGMENT_COUNT = 2048
# The paper's Gaussian likelihood treats an isolated photon in a dark block as a bright spot. So
# variances are shrunk towards their block's mean: halfway at this mean count, and less above it.
HALF_RETENTION_COUNT = 0.3


class VarianceLookup(NamedTuple):
    """Piecewise linear h², with knots at min_intensity + (n / segment_density)², n = 0, 1, ..."""

    min_intensity: float
    segment_density: np.float32
    intercepts: NDArray[np.float32]  # each segment extrapolated to `min_intensity`
    slopes: NDArray[np.float32]


class NormalizedBlocks(NamedTuple):
    """Batches of noisy blocks, each divided by its noise's std, with their noise curve."""

    # Minus `lookup.min_intensity`, or minus the block's mean for a Taylor series.
    pixels: NDArray
    stds: NDArray
    # The retained fraction of a variance's difference from the block's mean variance.
    retention: NDArray
    series: NDArray  # the Taylor coefficients of h; if empty, `lookup` is used
    lookup: VarianceLookup

    def check(self) -> None:
        batch_count, lookup = len(self.pixels), self.lookup
        check_arrays((batch_count, BATCH_LENGTH), pixels=self.pixels)
        check_arrays((batch_count, LANES), stds=self.stds, retention=self.retention)
        check_arrays((batch_count, *self.series.shape[1:2], LANES), series=self.series)
        check_arrays((SEGMENT_COUNT,), intercepts=lookup.intercepts, slopes=lookup.slopes)


def tabulate_variance(noise: PlaneNoise, pixels: NDArray) -> VarianceLookup:
    """Tabulate h² over the range of `pixels`, most finely at low intensity, where it bends."""
    min_intensity = float(pixels.min())
    segment_density = SEGMENT_COUNT / np.sqrt(max(float(pixels.max()) - min_intensity, 1))
    intensities = (np.arange(SEGMENT_COUNT + 1) / segment_density) ** 2
    variances = np.square(noise.std(min_intensity + intensities))
    slopes = np.diff(variances) / np.diff(intensities)
    intercepts = variances[:-1] - slopes * intensities[:-1]
    return VarianceLookup(
        min_intensity, np.float32(segment_density), *np.array([intercepts, slopes], np.float32)
    )


def normalize_blocks(
    batches: NDArray, stds: NDArray, noise: PlaneNoise, lookup: VarianceLookup, order: int | None
) -> NormalizedBlocks:
    """Divide each block, and the Taylor series of h up to `order`, by the block's noise std."""
    pixels = batches.reshape(-1, BLOCK_AREA, LANES)
    if order is None:
        pixels, series = pixels - lookup.min_intensity, np.empty((len(stds), 0, LANES))
    else:
        means = pixels.mean(axis=1)
        scales = stds.astype(np.float64) ** np.arange(-1, order)[:, None, None]
        series = (taylor_coefficients(noise.std, means, order) * scales).swapaxes(0, 1)
        pixels, series = pixels - means[:, None], series.clip(-MAX_COEFFICIENT, MAX_COEFFICIENT)
    pixels /= stds[:, None]
    retention = stds**2 / (stds**2 + (HALF_RETENTION_COUNT if noise.has_photon_counts else 0))
    pixels, series = pixels.reshape(batches.shape), series.astype(np.float32, "C")
    return NormalizedBlocks(pixels, stds, retention, series, lookup)


@compile_helper
def evaluate_variances(
    blocks: NormalizedBlocks, batch_index: int, corrections: Batch, variances: Batch, slopes: Batch
) -> None:
    """Write h² and its derivative at f = g + correction, shrunk towards the block's mean of 1."""
    retention = load_at(blocks.retention[batch_index], 0)
    if blocks.series.shape[1]:
        _evaluate_series(
            blocks.series[batch_index], blocks.pixels[batch_index], corrections, variances, slopes
        )
    else:
        _look_up_variances(blocks, batch_index, corrections, variances, slopes)
    for offset in range(0, BATCH_LENGTH, LANES):
        store_at(variances, offset, load_at(variances, offset) * retention + (1 - retention))
        store_at(slopes, offset, load_at(slopes, offset) * retention)


@compile_helper
def _look_up_variances(
    blocks: NormalizedBlocks, batch_index: int, corrections: Batch, variances: Batch, slopes: Batch
) -> None:
    lookup, pixels, stds = blocks.lookup, blocks.pixels[batch_index], blocks.stds[batch_index]
    for index in range(BATCH_LENGTH):
        intensity = (pixels[index] + corrections[index]) * stds[index % LANES]
        position = np.sqrt(max(intensity, np.float32(0))) * abs(lookup.segment_density)
        segment_index = (
            np.uint32(position) if position < SEGMENT_COUNT else np.uint32(SEGMENT_COUNT - 1)
        )
        slopes[index] = lookup.slopes[segment_index]
        variances[index] = (
            lookup.intercepts[segment_index] + lookup.slopes[segment_index] * intensity
        )
    inverse_std = 1 / load_at(stds, 0)
    for offset in range(0, BATCH_LENGTH, LANES):
        store_at(variances, offset, load_at(variances, offset) * inverse_std * inverse_std)
        store_at(slopes, offset, load_at(slopes, offset) * inverse_std)


@compile_helper
def _evaluate_series(
    series: NDArray, pixels: Batch, corrections: Batch, variances: Batch, slopes: Batch
) -> None:
    for offset in range(0, BATCH_LENGTH, LANES):
        mean_offset = load_at(pixels, offset) + load_at(corrections, offset)
        std, slope = make_zero_vector(), make_zero_vector()
        for order in range(len(series) - 1, -1, -1):  # Horner's method
            slope = slope * mean_offset + std
            std = std * mean_offset + load_at(series, order * LANES)
        store_at(variances, offset, std)
        store_at(slopes, offset, 2 * std * slope)
    for index in range(BATCH_LENGTH):
        variances[index] *= abs(variances[index])  # a negative h then falls below the floor


@compile_helper
def compute_derivatives(corrections: Batch, variances: Batch, slopes: Batch, fisher: Batch) -> None:
    """Clip `variances`, replace `slopes` by d log p/df, and write the information to `fisher`."""
    for index in range(BATCH_LENGTH):
        variance, slope = variances[index], slopes[index]
        if not (MIN_VARIANCE < variance < MAX_VARIANCE and abs(slope) < MAX_VARIANCE):
            variance = min(variance, MAX_VARIANCE) if variance > MIN_VARIANCE else MIN_VARIANCE
            slope = np.float32(0)
        precision, half = np.float32(1) / variance, np.float32(0.5)
        log_slope, weighted_residual = slope * precision, -corrections[index] * precision
        variances[index] = variance
        slopes[index] = weighted_residual - half * log_slope * (
            weighted_residual * corrections[index] + np.float32(1)
        )
        fisher[index] = precision + half * log_slope * log_slope


@compile_helper
def add_log_likelihood(corrections: Batch, variances: Batch, scratch: Batch, sums: NDArray) -> None:
    """Add −Σ (log h² + (g − f)²/h²) / 2 to each block's entry in `sums`."""
    chi_square = make_zero_vector()
    for row in range(BLOCK_AREA // FACTORS_PER_LOG):
        product = make_zero_vector() + 1
        for pixel_index in range(row * FACTORS_PER_LOG, (row + 1) * FACTORS_PER_LOG):
            variance, residual = (
                load_at(variances, pixel_index * LANES),
                load_at(corrections, pixel_index * LANES),
            )
            product *= variance
            chi_square += residual * residual / variance
        store_at(scratch, row * LANES, product)
    for index in range(BATCH_LENGTH // FACTORS_PER_LOG):
        sums[index % LANES] -= np.log(scratch[index]) / 2
    store_at(sums, 0, load_at(sums, 0) - chi_square * 0.5)
