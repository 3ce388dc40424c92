"""Estimation of correlated noise in a static scene, from the differences of its frames.

The network cannot tell whether low-frequency residuals are noise or motion, so it underestimates
them. But differences from motion grow with the time between two frames, and those from noise do
not.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from denoise.core.color import OPPONENT_BASIS
from denoise.core.frame import Frame
from denoise.noise.estimation import sampling
from denoise.noise.estimation.spectrum import LAGS, TAPER
from denoise.noise.model import NoiseModel

WINDOW_COUNT = 48
MAX_VARIANCE_RATIO = 1.06  # between the variances of the pairwise differences of three frames
MIN_SHARED_VARIANCE = 0.1  # covariance between frames, relative to the noise variance
# Within this range of ratios to the network's variance, the temporal estimate replaces it.
OVERRIDE_RATIO_RANGE = (1.1, 2.5)
MAX_Z_SCORE = 4  # the range is widened by this many standard errors of the network


def estimate_covariance(
    read_frame: Callable[[int], Frame], frame_indices: range, noise: NoiseModel
) -> NDArray | None:
    """Return the noise autocovariance in units of `noise`, or None to keep that model.

    Both ends of `frame_indices` must agree that `noise` is an underestimate.
    """
    covariances = []
    for end_indices in dict.fromkeys((frame_indices[:4], frame_indices[-4:])):
        if (
            end_covariance := _estimate_from_frames(
                [read_frame(index).collapse_equal_channels() for index in end_indices], noise
            )
        ) is None:
            return None
        covariances.append(end_covariance)
    first, last = covariances[0], covariances[-1]
    is_consistent = abs(np.log(first.max() / last.max())) <= np.log(OVERRIDE_RATIO_RANGE[0])
    return (first + last) / 2 if is_consistent else None


def _estimate_from_frames(frames: Sequence[Frame], noise: NoiseModel) -> NDArray | None:
    """Return that autocovariance from a few consecutive `frames`; one may be a duplicate."""
    if any(frame.pixels.shape[2] != len(noise.covariance) for frame in frames):
        return None
    window_corners = sampling.select_window_corners(frames[0].pixels.shape[:2], WINDOW_COUNT)
    frame_windows = [
        sampling.extract_windows(frame, window_corners).astype(np.float64) for frame in frames
    ]
    frame_windows = [np.where(np.isfinite(windows), windows, np.nan) for windows in frame_windows]
    # Drop duplicated frames.
    frame_windows[1:] = [
        windows
        for previous, windows in pairwise(frame_windows)
        if (abs(windows - previous) > 0).any()
    ]
    is_complete = np.isfinite(sum(frame_windows, np.zeros_like(frame_windows[0]))).all(
        axis=(0, 2, 3)
    )
    if len(frame_windows) < 3 or not is_complete.any():
        return None
    values = np.array(frame_windows[:3])[
        :, :, is_complete
    ]  # (frames, channels, windows, rows, columns)
    stds = noise.std(values.mean(axis=0))
    if not stds.all():
        return None
    stds = np.sqrt(np.mean(stds**2, axis=(0, 2, 3)))[:, None, None]
    if noise.scale_map is not None:
        stds *= noise.scale_map.sample_at(
            *(window_corners[is_complete] + sampling.WINDOW_SIZE // 2).T
        )[:, None, None]
    values = (values - values.mean(axis=(3, 4), keepdims=True)) / stds
    differences = (values - np.roll(values, 1, axis=0)) / 2**0.5  # one per pair of frames
    variances = np.mean(differences**2, axis=(1, 3, 4))
    pair_variances, shared_variance = np.median(variances, axis=1), np.mean(values[0] * values[2])
    ratio = pair_variances.mean()
    is_static = (
        pair_variances.max() < MAX_VARIANCE_RATIO * pair_variances.min()
        and shared_variance > MIN_SHARED_VARIANCE * ratio
    )
    max_ratio = OVERRIDE_RATIO_RANGE[1] * (1 + MAX_Z_SCORE * min(noise.uncertainty or 0, 0.4)) ** 2
    if not (is_static and OVERRIDE_RATIO_RANGE[0] < ratio < max_ratio):
        return None
    # Exclude windows with motion, which have the largest differences.
    variances = variances.mean(axis=0)
    differences = differences[:, :, variances <= OVERRIDE_RATIO_RANGE[0] * np.median(variances)]
    if differences.shape[1] == len(OPPONENT_BASIS):
        differences = np.einsum("pc,fc...->fp...", OPPONENT_BASIS, differences)
    powers = np.mean(abs(np.fft.fft2(differences)) ** 2, axis=(0, 2))
    autocovariance = np.fft.ifft2(powers).real[:, LAGS][:, :, LAGS] / sampling.WINDOW_SIZE**2
    return autocovariance * np.outer(TAPER, TAPER)
