"""Refinement of a noise model by what only a stack shows: repeats, and unequal frames."""

from dataclasses import replace

import numpy as np

from denoise.core.axes import BANDS, is_temporal_axis
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.estimation import frame_factors, temporal_covariance
from denoise.noise.estimation.group_sample import MAX_FRAME_COUNT, QUICK_WINDOW_COUNT, GroupSample
from denoise.noise.estimation.inference import FrameNoiseEstimate
from denoise.noise.estimation.model_fitting import fit_classical_model
from denoise.noise.estimation.neighbors import Neighborhood
from denoise.noise.estimation.noiseless import is_synthetic
from denoise.noise.estimation.repeats import measure_repeats
from denoise.noise.model import HIGH_UNCERTAINTY, NoiseModel

ATYPICAL_WINDOW_COUNT = 16


def refine_stack_model(
    noise: NoiseModel, sample: GroupSample, thread_pool: ThreadPool
) -> tuple[NoiseModel, bool]:
    """Return the refined `noise`, and whether a classical estimate replaced the network's."""
    group, atypical_frames = sample.group, sample.atypical_frames
    if group.plane_count == 1:
        return noise, False
    if classical_noise := _estimate_from_repeats(noise, sample):
        noise = classical_noise
    elif refitted := _refit_static_scene(noise, sample):
        noise = refitted
    elif BANDS in dict(group.plane_axes) or frame_factors.has_frame_variation(
        sample.estimates, noise
    ):
        estimates = _estimate_all_frames(sample, thread_pool)
        noise = frame_factors.fit_frame_factors(estimates, group.plane_count, sample.fit_model)
    if atypical_frames:
        read_frame = sample.estimator.read_frame
        frame_estimates: dict[int, FrameNoiseEstimate | None] = {
            index: None for index in atypical_frames if is_synthetic(read_frame(index))
        }
        if not classical_noise:  # otherwise the network can't be trusted with a single frame
            indices = [index for index in atypical_frames if index not in frame_estimates]
            results = thread_pool.map(lambda index: _estimate_single_frame(sample, index), indices)
            frame_estimates.update(zip(indices, results, strict=True))
        noise = frame_factors.override_frame_factors(
            noise, group.plane_count, frame_estimates, atypical_frames
        )
    noise = replace(
        noise,
        correlation_lengths=sample.dependence.correlation_lengths,
        fixed_pattern_fraction=sample.dependence.fixed_pattern_fraction,
    )
    return noise, classical_noise is not None


def _estimate_all_frames(sample: GroupSample, thread_pool: ThreadPool) -> list[FrameNoiseEstimate]:
    if len(sample.frame_indices) == len(sample.candidates):
        return sample.estimates

    def estimate_batch(start: int) -> list[FrameNoiseEstimate]:
        return sample.estimator.estimate_frames(
            sample.candidates[start : start + MAX_FRAME_COUNT],
            sample.dependence.neighborhood,
            QUICK_WINDOW_COUNT,
            shift_windows=False,
        )

    batches = thread_pool.map(estimate_batch, range(0, len(sample.candidates), MAX_FRAME_COUNT))
    return [estimate for batch in batches for estimate in batch]


def _estimate_from_repeats(noise: NoiseModel, sample: GroupSample) -> NoiseModel | None:
    """Return the classical model of a grey stack, if `noise` is doubtful and lower."""
    group, neighborhood = sample.group, sample.dependence.neighborhood
    is_doubtful = (noise.uncertainty or 0) > HIGH_UNCERTAINTY
    if not is_doubtful or group.plane_shape[2] > 1 or not is_temporal_axis(neighborhood.axis_label):
        return None
    points = measure_repeats(sample.estimator.read_frame, neighborhood, sample.frame_indices)
    if points is None:
        return None
    minimum = min(estimate.minimum for estimate in sample.estimates)
    classical_noise = fit_classical_model(points, minimum, group)
    classical_variance, variance = (
        model.compute_mean_variance(points.intensities) for model in (classical_noise, noise)
    )
    return classical_noise if classical_variance > variance else None


def _estimate_single_frame(sample: GroupSample, frame_index: int) -> FrameNoiseEstimate | None:
    """Return the estimate for an atypical frame, or None if it has no noise.

    Noisier neighbours would dominate its residual, so the lower of two estimates is taken.
    """
    estimates = [
        estimate
        for neighborhood in (Neighborhood(), sample.dependence.neighborhood)
        for estimate in sample.estimator.estimate_frames(
            [frame_index], neighborhood, ATYPICAL_WINDOW_COUNT
        )
    ]
    if not estimates or estimates[0].is_noiseless:
        return None
    return min(estimates, key=lambda estimate: estimate.compute_log_variances(white=False).mean())


def _refit_static_scene(noise: NoiseModel, sample: GroupSample) -> NoiseModel | None:
    """Return correlated `noise` with the covariance of frame differences, if the scene is still."""
    axis_label, length, stride, *_ = sample.dependence.neighborhood
    is_white = noise.covariance.shape[1] == 1
    if length <= 2 or sample.dependence.correlation_lengths or is_white:
        return None
    if not is_temporal_axis(axis_label):
        return None
    start = sample.typical_index - sample.typical_index // stride % length * stride
    covariance = temporal_covariance.estimate_covariance(
        sample.estimator.read_frame, range(start, start + length * stride, stride), noise
    )
    if covariance is None:
        return None
    ratio = covariance.max(axis=(1, 2)).mean()
    scaled_estimates = [
        estimate._replace(log_strengths=estimate.log_strengths + np.log(ratio))
        for estimate in sample.estimates
    ]
    return replace(sample.fit_model(scaled_estimates), covariance=covariance / ratio)
