"""The entry point of noise estimation, and the check of a specified noise."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.image import Image
from denoise.core.replication import find_replication, remove_replication
from denoise.core.tiling import Window
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise import banding
from denoise.noise.estimation.group_sample import QUICK_WINDOW_COUNT, Offsets, sample_group
from denoise.noise.estimation.region import measure_region_noise
from denoise.noise.estimation.screening import bound_noise_ratio
from denoise.noise.estimation.stacks import refine_stack_model
from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from denoise.noise.scale_map import SigmaMap

MIN_PIXEL_COUNT = 100  # with fewer pixels, noise cannot be separated from signal
ACCEPTED_RATIO_RANGE = (0.8, 1.25)  # estimated over specified noise; needs no full estimate
COMPARISON_QUANTILE = 0.9  # estimated and specified noise are compared below this quantile
# Removing less than e⁻² of the variance that may be there gains a small fraction of a decibel.
NEGLIGIBLE_LOG_SHRINKAGE = 2.0
MIN_REMOVABLE_FRACTION = 0.1  # a Wiener filter gains less than 0.5 dB below this
ZERO_NOISE = NoiseModel((ParametricNoiseCurve(),), uncertainty=0.0)


class _GroupEstimate(NamedTuple):
    noise: NoiseModel = ZERO_NOISE
    is_negligible: bool = False  # there is too little to gain from removing it


def estimate_group_noise(
    group: Image, thread_pool: ThreadPool, region: Window | None = None, *, destripe: bool = False
) -> NoiseModel:
    """Estimate the noise of a channel group.

    `region` is an area with no detail. If `destripe`, strong line offsets count as noise too.
    """
    noise, is_negligible = _estimate_group(group, thread_pool, None, "all" if destripe else "weak")
    if region:
        return measure_region_noise(group, region, noise)
    return ZERO_NOISE if is_negligible and not destripe else noise


def compare_specified_noise(
    group: Image, specified_noise: NoiseModel, intensities: NDArray, thread_pool: ThreadPool
) -> tuple[float | None, NoiseModel | None]:
    """Return the ratio of estimated to specified std at `intensities`, and the estimated model.

    The estimate errs on the low side, so a ratio below 1 is raised towards 1 by its uncertainty,
    and as far as the image's fine detail could hide the specified noise.
    Both are None if the specified noise is zero or `group` has too few pixels.
    """
    # A few bright stars would outweigh the sky, the only area where noise is measurable.
    intensities = intensities[intensities <= np.quantile(intensities, COMPARISON_QUANTILE)]
    expected_variance = specified_noise.compute_mean_variance(intensities)
    if isinstance(specified_noise.scale_map, SigmaMap):
        factors = specified_noise.scale_map.sampled_factors
        expected_variance *= float(
            np.mean(factors[factors <= np.quantile(factors, COMPARISON_QUANTILE)] ** 2)
        )
    if not expected_variance or _count_pixels(group) < MIN_PIXEL_COUNT:
        return None, None
    offsets: Offsets = "all" if any(specified_noise.banding_stds) else "weak"
    for window_count in (QUICK_WINDOW_COUNT, None):
        noise = _estimate_group(group, thread_pool, window_count, offsets).noise
        ratio = min(noise.compute_mean_variance(intensities) / expected_variance, 1e300) ** 0.5
        if ACCEPTED_RATIO_RANGE[0] < ratio < ACCEPTED_RATIO_RANGE[1] and noise.is_white_and_uniform:
            break
    if (bound := bound_noise_ratio(group, specified_noise)) is None:
        bound = 1
    return max(ratio, min(1, max(bound, ratio * (1 + (noise.uncertainty or 0))))), noise


def _count_pixels(group: Image) -> int:
    return group.plane_count * math.prod(group.plane_shape[:2])


def _estimate_group(
    group: Image, thread_pool: ThreadPool, window_count: int | None, offsets: Offsets
) -> _GroupEstimate:
    """Estimate from `window_count` windows. By default, their number depends on the size."""
    if _count_pixels(group) < MIN_PIXEL_COUNT:
        return _GroupEstimate()
    if not group.mosaic and (repeats := find_replication(group)):
        original = remove_replication(group, repeats)
        noise, is_negligible = _estimate_group(original, thread_pool, window_count, offsets)
        return _GroupEstimate(replace(noise, has_repeated_pixels=True), is_negligible)
    if (sample := sample_group(group, window_count, offsets)) is None:
        return _GroupEstimate()
    estimates = sample.estimates
    noise = sample.fit_model(estimates)
    # Detail may have passed for pixel noise when the offsets were first compared with it.
    pixel_variance = noise.compute_mean_variance(estimates[len(estimates) // 2].intensities.ravel())
    pixel_std = pixel_variance**0.5 * (1 + (noise.uncertainty or 0))
    if max(sample.banding_stds) > banding.MAX_BANDING_RATIO * pixel_std and offsets == "weak":
        return _estimate_group(group, thread_pool, window_count, "none")
    noise, is_classical = refine_stack_model(noise, sample, thread_pool)
    log_doubt = np.median([item.log_shrinkage + item.median_error for item in estimates])
    removable_fraction = np.mean([item.removable_fraction for item in estimates])
    is_negligible = bool(
        log_doubt > NEGLIGIBLE_LOG_SHRINKAGE or removable_fraction < MIN_REMOVABLE_FRACTION
    )
    return _GroupEstimate(
        replace(noise, banding_stds=sample.banding_stds), is_negligible and not is_classical
    )
