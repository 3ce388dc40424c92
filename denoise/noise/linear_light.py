"""Detection and removal of the bias of noise that has zero mean in linear light.

A camera adds noise before clipping and a concave tone curve, so the mean of the encoded values,
which a method estimates, is not the encoded intensity. With photon noise in linear light, the
mean and the standard deviation of the encoded values determine the difference.
"""

import functools
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.core.image import Image
from denoise.core.tone_curves import CURVE_INPUTS, SRGB_CURVE
from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.noise.model import NoiseModel

FLOAT_WHITE_LEVELS = (1, 255, 65535)  # a float image uses the lowest that covers its values
# The axes of a bias table, as fractions of white.
TABLE_MEANS, TABLE_STDS = np.linspace(0, 1, 256), np.linspace(0, 0.3, 64)
QUANTILE_COUNT = 64  # for integration over the noise
# Photon noise has a skewness of 1 / SNR. Read noise and the colour matrix dilute it by the first
# factor, and stop its growth near the second. Both were chosen on half of SIDD.
PHOTON_SKEWNESS, MIN_SKEWED_SNR = 0.5, 0.5
# The residual's variance is averaged in cells of this side in pixels, then over 5×5 cells. That
# spans the 12 pixels around a tile's core that `patch` denoises. It must divide TILE_ALIGNMENT.
CELL_SIZE = 4
BLOCK_SIZE, MAX_BLOCK_COUNT = 16, 2048  # of the blocks in which the skew is measured
MEDIAN_RANKS = slice(120, 136)  # of a block's sorted samples, averaged to reduce rounding error
MIN_SKEW_Z_SCORE = 3.0


class _BiasTables(NamedTuple):
    """Differences from the mean of the encoded values, at (TABLE_MEANS, TABLE_STDS)."""

    intensity: NDArray[np.float32]
    median: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class LinearLightCorrection:
    """Maps estimates of the mean encoded value to the encoded intensity."""

    table: NDArray[np.float32]  # the correction at (TABLE_MEANS, TABLE_STDS)
    white_level: float

    def compute_offsets(self, noisy: NDArray, estimate: NDArray) -> NDArray[np.float32]:
        """Return what to add to `estimate`. All arrays are (frames, height, width, channels)."""
        means = np.ascontiguousarray(estimate / self.white_level, np.float32)
        variances = np.square(np.subtract(noisy, estimate, dtype=np.float32) / self.white_level)
        for axis in (1, 2):
            variances = _average_cells(variances, axis)
        offsets = np.empty_like(means)
        stds = np.ascontiguousarray(np.sqrt(variances), np.float32)
        _look_up_offsets(self.table, means, stds, offsets)
        offsets *= self.white_level
        return offsets


def is_demosaiced(group: Image, noise: NoiseModel) -> bool:
    """Return whether `group` is RGB with spatially correlated noise, and is not raw or scaled."""
    return (
        group.color_space == "rgb"
        and noise.covariance.shape[1] > 1
        and not (group.mosaic or group.sensor or group.encoding.is_scaled)
    )


def fit_linear_light_correction(group: Image, noise: NoiseModel) -> LinearLightCorrection | None:
    """Return the correction for `group`, or None unless its noise precedes its tone curve."""
    if not is_demosaiced(group, noise):
        return None
    frame = group.read_frame(group.plane_count // 2)
    low, high = frame.get_valid_range()
    white_level = group.encoding.peak or next(
        (level for level in FLOAT_WHITE_LEVELS if high <= level), None
    )
    if low < 0 or white_level is None:
        return None
    curve = group.read_tone_curve() if group.read_tone_curve else None
    tables = _build_tables(tuple(SRGB_CURVE if curve is None else curve), PHOTON_SKEWNESS)
    if not _has_tone_curve_skew(_sample_flat_blocks(frame) / white_level, tables.median):
        return None
    return LinearLightCorrection(tables.intensity, white_level)


@functools.lru_cache(8)
def _build_tables(curve: tuple[float, ...], photon_skewness: float) -> _BiasTables:
    """Return the tables for noise that is added before `curve`, and then clipped."""
    inputs, intensities = np.linspace(0, 1, len(curve)), np.linspace(0, 1, 128)
    linear = np.array(curve) + 1e-9 * inputs  # strictly increasing, so that it has an inverse
    normal_quantiles = np.array(
        [NormalDist().inv_cdf((rank + 0.5) / QUANTILE_COUNT) for rank in range(QUANTILE_COUNT)]
    )
    normal_quantiles /= normal_quantiles.std()
    linear_intensities = np.interp(intensities, inputs, linear)[:, None]
    rows = []
    for linear_std in np.append(1e-9, np.geomspace(1e-5, 0.5, 64)):
        skewness = photon_skewness / np.hypot(linear_intensities / linear_std, MIN_SKEWED_SNR)
        # The quantiles of a gamma distribution, to second order (Cornish and Fisher 1938).
        quantiles = normal_quantiles + skewness / 6 * (normal_quantiles**2 - 1)
        encoded = np.interp(linear_intensities + linear_std * quantiles, linear, inputs)
        medians = encoded[:, QUANTILE_COUNT // 2 - 2 : QUANTILE_COUNT // 2 + 2].mean(axis=1)
        statistics = encoded.std(axis=1), intensities, medians
        rows.append([np.interp(TABLE_MEANS, encoded.mean(axis=1), row) for row in statistics])
    stds, *statistics_by_mean = np.transpose(rows, (1, 2, 0))
    stds = np.maximum.accumulate(stds, axis=1)
    tables = [
        [np.interp(TABLE_STDS, *pair) for pair in zip(stds, statistic, strict=True)]
        for statistic in statistics_by_mean
    ]
    return _BiasTables(*(tables - TABLE_MEANS[:, None]).astype(np.float32, order="C"))


def _sample_flat_blocks(frame: Frame) -> NDArray:
    """Return the sorted samples of the flatter half of a grid of blocks, one row per channel."""
    row_count, column_count = (length // BLOCK_SIZE for length in frame.pixels.shape[:2])
    stride = int((row_count * column_count / MAX_BLOCK_COUNT) ** 0.5) + 1
    blocks = [
        frame.get_values(np.s_[top : top + BLOCK_SIZE, : column_count * BLOCK_SIZE])
        .reshape(BLOCK_SIZE, column_count, BLOCK_SIZE, frame.pixels.shape[2])[:, ::stride]
        .transpose(1, 3, 0, 2)
        for top in range(0, row_count * BLOCK_SIZE, stride * BLOCK_SIZE)
    ]
    samples = np.array(blocks, np.float32).reshape(-1, BLOCK_SIZE**2)
    samples = samples[np.ptp(samples, axis=1) > 0]  # also false if any sample is masked (NaN)
    # Image structure has more of its variance at low frequencies than noise has.
    cell_means = samples.reshape(-1, 4, BLOCK_SIZE // 4, 4, BLOCK_SIZE // 4).mean(axis=(2, 4))
    structure = cell_means.std(axis=(1, 2)) / samples.std(axis=1)
    return np.sort(samples[np.argsort(structure, stable=True)[: len(samples) // 2]])


def _has_tone_curve_skew(blocks: NDArray, median_table: NDArray) -> bool:
    """Return whether noise before the tone curve explains `blocks` better than noise after it.

    Both hypotheses predict a block's median from its mean and standard deviation.
    """
    central_samples = blocks[:, MEDIAN_RANKS]
    blocks = blocks[(central_samples[:, 0] > 0) & (central_samples[:, -1] < 1)]
    means, stds = blocks.mean(axis=1), blocks.std(axis=1)
    before, after = (
        _look_up_points(hypothesis, means, stds)
        for hypothesis in (median_table, _build_tables(tuple(CURVE_INPUTS), 0).median)
    )
    predicted = (before - after) / stds
    observed = (blocks[:, MEDIAN_RANKS].mean(axis=1) - means - after) / stds
    # The regression slope of `observed` on `predicted` is 1 or 0 under the two hypotheses.
    products = predicted * observed
    return bool(
        products.sum() > predicted @ predicted / 2
        and products.sum() > MIN_SKEW_Z_SCORE * np.linalg.norm(products)
    )


def _average_cells(values: NDArray, axis: int) -> NDArray:
    """Return the smoothed means of runs of CELL_SIZE `values` along `axis`."""
    values = np.moveaxis(values, axis, 0)
    sums = np.array(values[::CELL_SIZE], order="K")
    for offset in range(1, CELL_SIZE):
        part = values[offset::CELL_SIZE]
        sums[: len(part)] += part
    sums[-1] *= CELL_SIZE / ((len(values) - 1) % CELL_SIZE + 1)
    padded = np.pad(sums, [(2, 2)] + [(0, 0)] * (sums.ndim - 1), "symmetric")
    smoothed = padded[:-4] + padded[4:] + 2 * (padded[1:-3] + padded[2:-2] + padded[3:-1])
    return np.moveaxis(smoothed / (8 * CELL_SIZE), 0, axis)


def _look_up_points(table: NDArray, means: NDArray, stds: NDArray) -> NDArray[np.float32]:
    """Return `table` at each pair of `means` and `stds`, as the channels of one pixel."""
    pixels = np.array([means, stds, means], np.float32).reshape(3, 1, 1, 1, len(means))
    _look_up_offsets(table, *pixels)
    return pixels[2].ravel()


@compile_kernel
def _look_up_offsets(table: NDArray, means: NDArray, cell_stds: NDArray, offsets: NDArray) -> None:
    """Write `table` at `means` and the upsampled `cell_stds` to `offsets`, all bilinearly."""
    for frame in range(means.shape[0]):
        stds = cell_stds[frame]
        for row in range(means.shape[1]):
            top, bottom, down = _locate_knots((row + 0.5) / CELL_SIZE - 0.5, stds.shape[0])
            for column in range(means.shape[2]):
                left, right, across = _locate_knots((column + 0.5) / CELL_SIZE - 0.5, stds.shape[1])
                for channel in range(means.shape[3]):
                    std = _interpolate_pair(
                        _interpolate_pair(
                            stds[top, left, channel], stds[top, right, channel], across
                        ),
                        _interpolate_pair(
                            stds[bottom, left, channel], stds[bottom, right, channel], across
                        ),
                        down,
                    )
                    dark, bright, mean_weight = _locate_knots(
                        means[frame, row, column, channel] * (1 / TABLE_MEANS[1]), table.shape[0]
                    )
                    low, high, std_weight = _locate_knots(std * (1 / TABLE_STDS[1]), table.shape[1])
                    offsets[frame, row, column, channel] = _interpolate_pair(
                        _interpolate_pair(table[dark, low], table[dark, high], std_weight),
                        _interpolate_pair(table[bright, low], table[bright, high], std_weight),
                        mean_weight,
                    )


@compile_helper
def _locate_knots(position: float, length: int) -> tuple[int, int, float]:
    """Return the indices on both sides of `position`, clamped to `length`, and the fraction."""
    position = min(max(position, 0.0), length - 1.0)
    index = min(max(int(position), 0), length - 1)  # also in range for NaN
    return index, min(index + 1, length - 1), position - index


@compile_helper
def _interpolate_pair(first: float, second: float, fraction: float) -> float:
    return first + fraction * (second - first)
