"""Estimation of cov(x̂, y) between a result and its noisy input, by denoising a perturbed input.

This is the Monte Carlo divergence of Ramani, Blu and Unser (2008). For photon noise the
perturbation removes single photons, as Hudson's identity requires.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.noise.simulate import draw_noise
from denoise.pipeline.trial import DenoisingTrial

PERTURBATION_SCALE = 0.2  # in standard deviations of the noise
MIN_PROBE_FRACTION = 0.02  # of the pixels, including halos
# A short run is probed as far as fits in this time. The costs are nominal, for one slow core, so
# that the estimate does not depend on the machine.
SHORT_RUN_SECONDS = 0.8
SECONDS_PER_MEGASAMPLE, JOINT_COST_FACTOR = {"fast": 0.25, "normal": 0.5, "best": 3.0}, 5
CELL_SIZE, CELL_HALO = 48, 16
PADDED_CELL_SIZE = CELL_SIZE + 2 * CELL_HALO
MAX_GRADIENT = 1.5  # standard deviations per pixel; steeper edges add no more activity
CELL_BIAS = 0.04  # relative; a cell lacks its context in the image, so it retains more noise
CORRELATED_BIAS = 0.04  # relative underestimate of the covariance under correlated noise
MIN_RELATIVE_STD = 0.12  # floor on std / mean of the cells, since a few may agree by chance
MIN_CELL_COUNT = 4  # per tile, to estimate their variance

type Denoiser = Callable[[NoisyPixels], NDArray]


def compute_probe_fraction(
    sample_count: int, noise: NoiseModel, effort: str, *, is_joint: bool
) -> float:
    """Return the fraction of an image's `sample_count` samples to probe.

    It is 0 unless `noise` is exact, since an error of 2% in σ can move Stein's estimate by 3 dB.
    """
    if noise.uncertainty is not None or any(noise.banding_stds):
        return 0
    seconds = sample_count / 1e6 * SECONDS_PER_MEGASAMPLE[effort]
    seconds *= JOINT_COST_FACTOR if is_joint else 1
    if effort == "fast" and seconds > SHORT_RUN_SECONDS:  # a probe would take over a tenth of it
        return 0
    return min(max(SHORT_RUN_SECONDS / seconds - 1, MIN_PROBE_FRACTION), 1)


def estimate_covariance(
    trial: DenoisingTrial,
    core: tuple,
    denoiser: Denoiser,
    fraction: float,
    frame_index: int,
    rng: np.random.Generator,
) -> tuple[float, ...] | None:
    """Return the mean of cov(x̂, y) over `core`, its standard error and its expected bias.

    About `fraction` of the pixels are probed. Of tiles that are too small for cells, one in
    1 / `fraction` is probed in full, by `frame_index`; for the others the result is None.
    """
    cell_budget = fraction * trial.noisy.pixels[core][0, ..., 0].size / PADDED_CELL_SIZE**2
    cell_count = MIN_CELL_COUNT * round(cell_budget / MIN_CELL_COUNT) * (fraction < 1)
    corners, activity = _find_cells(trial, core) if cell_count else (np.empty(0), np.empty(0))
    if len(corners) < 4 * MIN_CELL_COUNT:
        if (frame_index + 1) % math.ceil(1 / fraction):
            return None
        products = _sample_covariance(trial.impute_samples(rng), denoiser, rng)[core]
        if trial.noisy.missing is not None:
            products = products[~trial.noisy.missing[core]]
        standard_error = products.std() * math.sqrt(
            trial.noise.mean_correlation_area / products.size
        )
        is_correlated = trial.noise.covariance.shape[1] > 1
        return products.mean(), standard_error, CORRELATED_BIAS * is_correlated * products.mean()

    # Sample cells stratified by activity. The covariance is nearly linear in activity, so a
    # regression extends the estimate to the other cells.
    ranks = (np.arange(cell_count) + rng.random()) * len(corners) / cell_count
    cell_indices = np.argsort(activity)[ranks.astype(int)]
    cell_trial = trial.map_arrays(lambda array: _assemble_cells(array, corners[cell_indices]))
    products = _sample_covariance(cell_trial.impute_samples(rng), denoiser, rng)[core[0]]
    cells = products.reshape(
        len(products), -1, PADDED_CELL_SIZE, MIN_CELL_COUNT, PADDED_CELL_SIZE, products.shape[3]
    )
    cell_means = (
        cells[:, :, CELL_HALO:-CELL_HALO, :, CELL_HALO:-CELL_HALO].mean(axis=(0, 2, 4, 5)).ravel()
    )
    design_matrix = np.stack(
        [np.ones(cell_count), activity[cell_indices] - activity.mean()], axis=1
    )
    coefficients = np.linalg.lstsq(design_matrix, cell_means)[0]
    residual_std = math.sqrt(
        np.sum((cell_means - design_matrix @ coefficients) ** 2) / (cell_count - 2)
    )
    return (
        coefficients[0],
        math.hypot(residual_std, MIN_RELATIVE_STD * coefficients[0]) / math.sqrt(cell_count),
        CELL_BIAS * coefficients[0],
    )


def _find_cells(trial: DenoisingTrial, core: tuple) -> tuple[NDArray, NDArray]:
    """Return the top-left corner and the activity (mean gradient) of each mostly valid cell."""
    tops, lefts = map(_compute_cell_starts, core[1:], trial.noisy.pixels.shape[1:3], strict=True)
    rows, columns = (
        np.add.outer(starts, range(0, CELL_SIZE, 3)).ravel() for starts in (tops, lefts)
    )

    def sample_cells(array: NDArray, row_offset: int = 0, column_offset: int = 0) -> NDArray:
        return array[core[0].start][rows + row_offset].take(columns + column_offset, axis=1)

    def average_cells(samples: NDArray) -> NDArray:
        shape = (len(tops), CELL_SIZE // 3, len(lefts), CELL_SIZE // 3, samples.shape[2])
        return samples.reshape(shape).mean(axis=(1, 3, 4))

    channel_range, result = trial.channel_ranges[0], trial.result
    std = float(trial.noise.std(channel_range.typical) or trial.noise.std(channel_range.maximum))
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):  # in the gaps
        center_values = sample_cells(result)
        gradients = (
            abs(sample_cells(result, 1, 0) - center_values)
            + abs(sample_cells(result, 0, 1) - center_values)
        ) / std
    activity = average_cells(np.minimum(np.nan_to_num(gradients), MAX_GRADIENT))
    valid = np.ones(activity.shape, bool)
    if trial.noisy.missing is not None:
        valid = average_cells(sample_cells(trial.noisy.missing)) < 0.1
    return np.dstack(np.meshgrid(tops, lefts, indexing="ij"))[valid], activity[valid]


def _compute_cell_starts(core: slice, length: int) -> NDArray:
    """Return the cell offsets along one axis, centred in `core` with room for their halos."""
    start, stop = max(core.start, CELL_HALO), min(core.stop, length - CELL_HALO)
    cell_count, remainder = divmod(max(stop - start, 0), CELL_SIZE)
    return start + remainder // 2 + CELL_SIZE * np.arange(cell_count)


def _assemble_cells(array: NDArray, corners: NDArray) -> NDArray:
    """Return the cells with their halos as one image, in rows of MIN_CELL_COUNT."""
    cells = [
        array[:, y : y + PADDED_CELL_SIZE, x : x + PADDED_CELL_SIZE] for y, x in corners - CELL_HALO
    ]
    rows = [cells[start : start + MIN_CELL_COUNT] for start in range(0, len(cells), MIN_CELL_COUNT)]
    return np.concatenate([np.concatenate(row, axis=2) for row in rows], axis=1)


def _sample_covariance(
    trial: DenoisingTrial, denoiser: Denoiser, rng: np.random.Generator
) -> NDArray:
    """Return, for each sample, a random variate whose expectation is cov(x̂, y)."""
    noisy, result, noise = trial.noisy.pixels, trial.result, trial.noise
    is_poisson = isinstance(noise.curves[0], ParametricNoiseCurve) and noise.curves[0].gain > 0
    noise_scales = 1 if trial.noisy.scale_factors is None else trial.noisy.scale_factors
    perturbation = -noise_scales * draw_noise(
        noisy if is_poisson else result, noise, rng, PERTURBATION_SCALE**2
    )
    # A method retains far more noise if the variance exceeds the model's, so `compensation` keeps
    # the variance constant. For counts, it adds as many photons as `perturbation` removes.
    if is_poisson:
        compensation = noise_scales * draw_noise(
            result, noise, rng, PERTURBATION_SCALE**2
        ) - PERTURBATION_SCALE**2 * (noisy - result)
    else:
        compensation = (math.sqrt(1 - PERTURBATION_SCALE**2) - 1) * (noisy - result)
    perturbed = (noisy + perturbation + compensation).astype(result.dtype)
    for channel, channel_range in enumerate(trial.channel_ranges):
        low, high = (
            channel_range.minimum if channel_range.is_clipped_low else None,
            channel_range.maximum if channel_range.is_clipped_high else None,
        )
        np.clip(perturbed[..., channel], low, high, out=perturbed[..., channel])
    return (
        perturbation
        * (denoiser(trial.noisy._replace(pixels=perturbed)) - result)
        / PERTURBATION_SCALE**2
    )
