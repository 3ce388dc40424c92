"""The standard error of each sample of a tile's result."""

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import split_row_bands
from denoise.kernels.resample import make_gaussian_filter, resample_planes
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.model import NoiseModel
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.pipeline.trial import DenoisingTrial
from denoise.pipeline.uncertainty import features, network

SAMPLES_PER_TASK = 1 << 20  # bounds the memory of a stack's features
RETAINED_NOISE_POOLING = make_gaussian_filter(3)  # in pixels


def estimate_std_map(trial: DenoisingTrial, values: NDArray, thread_pool: ThreadPool) -> NDArray:
    """Return the RMS error of `values`: `trial.result`, or a blend of that with the input."""
    frame_indices = np.arange(len(values))

    def estimate_frames(frames: slice) -> NDArray:
        error_features = features.compute_features(trial, frame_indices[frames])
        stds = predict_blend_std(error_features, trial.result[None, frames], values[None, frames])
        return stds[0].astype(values.dtype) * error_features.unit

    frame_slices = split_row_bands(values, SAMPLES_PER_TASK)
    return np.concatenate(thread_pool.map(estimate_frames, frame_slices))


def predict_blend_std(
    error_features: features.ErrorFeatures, result: NDArray, values: NDArray
) -> NDArray:
    """Return the RMS error of `values` (..., channels), in multiples of `error_features.unit`.

    The error of a posterior mean is orthogonal to any function of the input, so a blend with the
    input adds the square of its difference from `result`.
    """
    stds = network.predict_std(error_features)
    if (difference := values - result).any():
        retained = np.moveaxis(difference / error_features.unit, -1, -3) ** 2
        stds = np.sqrt(stds**2 + resample_planes(retained, RETAINED_NOISE_POOLING))
    return np.moveaxis(stds, -3, -1)


def compute_input_std(noisy: NoisyPixels, noise: NoiseModel) -> NDArray:
    """Return the noise standard deviation of each sample, which is its error if it is unchanged."""
    stds = features.evaluate_stds(noise, np.nan_to_num(noisy.pixels, posinf=0, neginf=0))
    stds *= np.sqrt(noise.variances.mean())
    return stds if noisy.scale_factors is None else stds * noisy.scale_factors


def finalize_std_map(stds: NDArray, missing: NDArray | None, step: float | None) -> NDArray:
    """Return `stds` as float32, with the error of rounding to `step`, and NaN where `missing`."""
    with np.errstate(over="ignore"):
        stds = (np.hypot(stds, step / 12**0.5) if step else stds).astype(np.float32)
    return stds if missing is None else np.where(missing, np.float32(np.nan), stds)
