"""The regions of a lazy array that are denoised at once, to estimate the PSNR of all of it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from denoise.pipeline.statistics import GroupStatistics
from denoise.pipeline.uncertainty import sampling

MAX_SAMPLE_COUNT = 1 << 24  # in all regions, unless `MIN_REGION_COUNT` of them have more
MIN_REGION_COUNT, MAX_REGION_COUNT = 3, 32
MIN_REGION_SIDE, MAX_REGION_SIDE = 48, 192  # in pixels


def draw_regions(
    letters: str, bounds: Sequence[range], block_shape: Sequence[int], period: int
) -> list[list[slice]]:
    """Return regions within `bounds`, as a Latin hypercube sample.

    They have the frames and channels of `block_shape`, and start at multiples of a mosaic's
    `period`.
    """
    total_count = math.prod(map(len, bounds))
    budget = min(sampling.compute_sampled_fraction(total_count) * total_count, MAX_SAMPLE_COUNT)
    shape = [min(length, len(span)) for length, span in zip(block_shape, bounds, strict=True)]
    plane_axes = [letters.index(letter) for letter in "YX"]
    samples_per_pixel = math.prod(shape) // math.prod(shape[axis] for axis in plane_axes)
    side = math.isqrt(int(budget / MAX_REGION_COUNT / samples_per_pixel))
    side = min(
        max(side, MIN_REGION_SIDE, sampling.WINDOW_SIZE * (samples_per_pixel < 8)), MAX_REGION_SIDE
    )
    for axis in plane_axes:
        shape[axis] = min(side, len(bounds[axis]))
    region_size = math.prod(shape)
    count = min(max(round(budget / region_size), MIN_REGION_COUNT), MAX_REGION_COUNT)
    count = min(count, math.ceil(total_count / region_size))
    rng, spans = np.random.default_rng(0), []
    for axis, (span, length) in enumerate(zip(bounds, shape, strict=True)):
        centers = span.start + (rng.permutation(count) + 0.5) / count * len(span)
        starts = (centers - length / 2).clip(span.start, span.stop - length).astype(int)
        starts -= starts % (period if axis in plane_axes else 1)
        spans.append([slice(start, start + length) for start in starts.tolist()])
    return list(map(list, zip(*spans, strict=True)))


def merge_region_statistics(
    regions: Sequence[GroupStatistics], sampled_fraction: float
) -> GroupStatistics:
    """Return one channel group's statistics, with the risks and the range of all `regions`."""
    risks = []
    for region in regions:
        modeled = [(risk, risk.modeled) for risk in region.drop_stein_terms().risks if risk.modeled]
        for risk, error in modeled:  # a region counts as one draw
            draw_count = 1 / len(modeled) if sampled_fraction < 1 else math.inf
            risks.append(risk._replace(modeled=error._replace(draw_count=draw_count)))
    minima, maxima = zip(*(region.result_range for region in regions), strict=True)
    return replace(regions[0], risks=tuple(risks), result_range=(min(minima), max(maxima)))
