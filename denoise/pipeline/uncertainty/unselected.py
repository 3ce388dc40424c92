"""The error of the samples outside a user's mask, which keep their noise."""

from typing import NamedTuple

import numpy as np

from denoise.kernels.resample import make_gaussian_filter, resample_planes
from denoise.noise.model import NoiseModel
from denoise.pipeline.selection import GroupSelection
from denoise.pipeline.uncertainty.sampling import ModeledError, compute_noise_spread

SAMPLED_FRAME_COUNT, SAMPLES_PER_FRAME = 5, 20_000
# In σ. A magnitude with a lower local mean is background, whose mean square is 2σ².
MAX_BACKGROUND_MEAN, LOCAL_MEAN_FILTER = 1.35, make_gaussian_filter(2)


class UnselectedError(NamedTuple):
    fraction: float  # of a channel group's samples
    modeled: ModeledError


def estimate_unselected_error(
    selection: GroupSelection, noise: NoiseModel, *, is_magnitude: bool
) -> UnselectedError:
    """Return the error outside `selection`. If `is_magnitude`, it includes the Rician bias."""
    frame_fractions = [
        1 - np.count_nonzero(mask) / mask.size
        for mask in map(selection.mask.read, range(selection.mask.plane_count))
    ]
    bounds = np.cumsum(frame_fractions)
    quantiles = (np.arange(SAMPLED_FRAME_COUNT) + 0.5) / SAMPLED_FRAME_COUNT
    samples = []
    for frame_index in np.unique(np.searchsorted(bounds, quantiles * bounds[-1])).tolist():
        frame = selection.group.read_frame(frame_index)
        is_counted = ~selection.mask.read(frame_index)
        if (missing := frame.find_missing()) is not None:
            is_counted &= ~missing
        pixels = frame.pixels
        if is_magnitude:
            pixels = resample_planes(np.nan_to_num(pixels[..., 0]), LOCAL_MEAN_FILTER)[..., None]
        values = pixels[is_counted]
        samples.append(values[:: len(values) // SAMPLES_PER_FRAME + 1])
    intensities = np.concatenate(samples, dtype=np.float64)
    if not intensities.size:
        return UnselectedError(0, ModeledError(0, 0))
    mse = noise.compute_mean_variance(intensities)
    if is_magnitude:
        mse *= 1 + float(np.mean(intensities < MAX_BACKGROUND_MEAN * mse**0.5))
    error = ModeledError(mse, compute_noise_spread(noise))
    return UnselectedError(float(np.mean(frame_fractions)), error)
