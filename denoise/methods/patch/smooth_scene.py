"""The choice between joint and independent frames in a smooth scene that changes.

The steps for single frames adapt better to smooth content than trajectories do. If the frames
differ too much for joining to make up for that, their independent estimates are more accurate.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.resample import make_gaussian_filter, resample_planes
from denoise.methods.patch.baselines import compute_flash_evidence
from denoise.methods.patch.flow_field import FlowField

DETAIL_FILTER = make_gaussian_filter(1.5)
# In noise variances: the mean square of a result's detail, and of its change along the flow.
MAX_DETAIL_ENERGY, MIN_CHANGE_ENERGY = 0.003, 0.02
SAMPLE_SHAPE = (8, 192, 192)  # the frames, rows and columns on which estimators are compared
PROBE_AMPLITUDE = 0.3  # in standard deviations of the noise


def is_smooth_and_changing(result: NDArray, flow: FlowField, noise_variance: float) -> bool:
    """Return whether the middle frames of `result` (frames, height, width) are both."""
    frames = slice(len(result) // 2 - 1, len(result) // 2 + 1)
    first = result[frames.start]
    detail = (first - resample_planes(first, DETAIL_FILTER))[4:-4, 4:-4]
    if np.mean(np.square(detail)) > MAX_DETAIL_ENERGY * noise_variance:
        return False
    change = compute_flash_evidence(result[frames], result[frames], flow.select_frames(frames))[0]
    return bool(change.var() > MIN_CHANGE_ENERGY * noise_variance)


def estimate_blend_weight(
    planes: NDArray,
    covariance: NDArray,
    denoise_first: Callable[[NDArray], NDArray],
    denoise_second: Callable[[NDArray], NDArray],
) -> float:
    """Return the weight of the second estimator that minimises Stein's risk estimate in luma.

    `planes` (frames, planes, height, width) are sampled at their centre. The divergences are Monte
    Carlo estimates. Smooth estimates depend only on the noise's lowest
    frequencies, whose power is the sum of `covariance`.
    """
    window = tuple(
        slice(start := max(length - size, 0) // 2, start + size)
        for length, size in zip(planes[:, 0].shape, SAMPLE_SHAPE, strict=True)
    )
    sample = np.ascontiguousarray(planes[window[0], :, *window[1:]])
    probe = np.random.default_rng(0).standard_normal(sample[:, 0].shape, np.float32)
    first = denoise_first(sample)[:, 0]
    # The total noise variance is kept, since an excess would pass for detail.
    perturbed, step = sample.copy(), PROBE_AMPLITUDE * float(covariance.max()) ** 0.5
    perturbed[:, 0] = first + (1 - PROBE_AMPLITUDE**2) ** 0.5 * (sample[:, 0] - first)
    perturbed[:, 0] += step * probe
    difference = denoise_second(sample)[:, 0] - first
    response = (denoise_second(perturbed) - denoise_first(perturbed))[:, 0] - difference
    divergence = np.mean(probe * response) / step
    gain = np.mean((sample[:, 0] - first) * difference) - covariance.sum() * divergence
    return float(np.clip(gain / max(np.mean(np.square(difference)), 1e-12), 0, 1))
