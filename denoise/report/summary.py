"""Summarise the noise of each channel group, and check a stated model against the pixels."""

import numpy as np

from denoise.core.image import Image
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.estimation.screening import screen_stated_noise
from denoise.noise.model import MAX_NOISE_RATIO, MIN_NOISE_RATIO, NoiseModel
from denoise.report.intensity import compute_local_intensities, has_low_counts
from denoise.report.model import NoiseSource, NoiseSummary

_SAMPLED_FRAME_COUNT = 5  # frames of a stack from which intensities are sampled


def summarize_noise(
    group: Image,
    noise: NoiseModel,
    source: NoiseSource,
    thread_pool: ThreadPool,
    *,
    quantization_step: float | None = None,
    always_estimate: bool = False,
) -> NoiseSummary:
    """Return the summary of `noise` in `group`.

    `quantization_step` is the spacing of the values that the file can store, or None for floats. A
    stated model is compared with an estimated one if it fails a quick check, or if
    `always_estimate`.
    """
    frame_indices = np.unique(
        np.linspace(0, group.plane_count - 1, _SAMPLED_FRAME_COUNT).astype(int)
    ).tolist()
    frame_intensities = [
        compute_local_intensities(group.read_frame(index)) for index in frame_indices
    ]
    intensities, is_color = np.concatenate(frame_intensities), group.color_space == "rgb"
    ratio, measured_model = None, None
    if source == "stated" and (always_estimate or not (ratio := screen_stated_noise(group, noise))):
        from denoise.noise.estimation.estimator import compare_specified_noise

        ratio, measured_model = compare_specified_noise(group, noise, intensities, thread_pool)
    return NoiseSummary(
        name=group.name,
        source=source,
        model=noise,
        median_intensity=float(np.median(intensities)),
        intensity_range=(float(intensities.min()), float(intensities.max())),
        measured_model=measured_model,
        measured_over_stated=ratio,
        variance=(
            measured_model
            if measured_model and not MIN_NOISE_RATIO < (ratio or 0) < MAX_NOISE_RATIO
            else noise
        ).compute_mean_variance(intensities),
        low_counts=quantization_step is not None
        and any(
            has_low_counts(values, noise, quantization_step, is_color)
            for values in frame_intensities
        ),
    )
