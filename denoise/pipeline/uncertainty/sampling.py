"""The error model's mean over a tile, from a sample of its frames and windows."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from denoise.pipeline.trial import DenoisingTrial
from denoise.pipeline.uncertainty import features, maps, network

SAMPLED_FRACTION = 0.02  # of a large image's samples
MIN_SAMPLE_COUNT = 200_000  # a smaller image is evaluated in full
WINDOW_SIZE = 96  # side in pixels
MIN_WINDOW_COUNT = 2  # in one evaluation, which has a fixed cost
# 4.1 dB. A measured noise with any structure is a real sensor's, whose drift and fixed pattern are
# errors that one image does not reveal.
SENSOR_SPREAD = 0.95
JOINT_SPREAD = 0.35  # 1.5 dB; the training stacks are generated, and less varied than real ones
PROXY_STRIDE = 8  # between the pixels from which a window's error is guessed


class ModeledError(NamedTuple):
    """A prediction of the mean squared error."""

    mse: float
    spread: float  # half-width of its interval, as a natural logarithm
    draw_count: float = math.inf  # the windows that were sampled


def compute_sampled_fraction(sample_count: int) -> float:
    """Return the fraction of an image's `sample_count` samples at which to evaluate the model."""
    return min(max(SAMPLED_FRACTION, MIN_SAMPLE_COUNT / sample_count), 1)


def compute_frame_stride(pixel_count: float, fraction: float) -> int:
    """Return how many frames share one evaluation, if `fraction` of one is only `pixel_count`."""
    return max(int(min(MIN_WINDOW_COUNT * WINDOW_SIZE**2 / pixel_count, 1 / fraction)), 1)


def compute_noise_spread(noise: NoiseModel) -> float:
    """Return the `ModeledError.spread` of an error that is proportional to the noise variance."""
    return math.hypot(network.SPREAD_LIMITS[0], 4 * (noise.uncertainty or 0))


def estimate_mean_error(
    trial: DenoisingTrial,
    values: NDArray,
    is_counted: NDArray | None,
    frames: slice,
    fraction: float,
    rng: np.random.Generator,
) -> ModeledError | None:
    """Return the mean error of `frames` of `values` where `is_counted`, or None if that is nowhere.

    `values` is as for `maps.estimate_std_map`. About `fraction` of the samples are evaluated.
    """
    candidates = np.arange(len(values))[frames]
    if is_counted is not None:
        candidates = candidates[is_counted[frames].any(axis=(1, 2, 3))]
    frame_count = math.ceil(fraction * len(candidates))
    positions = (np.arange(frame_count) + 0.5) * len(candidates) / frame_count
    frame_indices = candidates[positions.astype(int)]
    middle_frame = np.s_[frame_indices[frame_count // 2], None]
    windows, weights = draw_windows(
        trial.noisy.pixels[middle_frame],
        trial.result[middle_frame],
        None if is_counted is None else is_counted[frame_indices],
        fraction * len(candidates) / frame_count,
        rng,
    )

    def select_windows(array: NDArray) -> NDArray:
        if len(windows) == 1:
            return array[None, :, *windows[0]]
        return np.array([array[:, *window] for window in windows])

    error_features = features.compute_features(trial, frame_indices, select_windows)
    stds = maps.predict_blend_std(
        error_features,
        *(select_windows(array[frame_indices]) for array in (trial.result, values)),
    )
    is_valid = np.ones(stds.shape, bool)
    if is_counted is not None:
        is_valid = select_windows(is_counted[frame_indices])
    if not (valid_count := weights @ is_valid.reshape(len(windows), -1).sum(axis=1)):
        return None
    sums = np.where(is_valid, stds**2, 0).reshape(len(windows), -1).sum(axis=1, dtype=np.float64)
    return ModeledError(
        float(weights @ sums / valid_count) * error_features.unit * error_features.unit,
        math.hypot(
            network.predict_spread(error_features),
            _get_sensor_spread(trial.noise),
            JOINT_SPREAD * bool(trial.joint_axes),
        ),
        math.inf if fraction == 1 else stds[..., 0].size / WINDOW_SIZE**2,
    )


def _get_sensor_spread(noise: NoiseModel) -> float:
    is_plain = noise.terms is not None and noise.terms == ParametricNoiseCurve(noise.terms.sigma)
    return (
        0
        if noise.uncertainty is None or (is_plain and noise.is_white_and_uniform)
        else SENSOR_SPREAD
    )


def draw_windows(
    noisy: NDArray,
    result: NDArray,
    is_counted: NDArray | None,
    fraction: float,
    rng: np.random.Generator,
) -> tuple[list[tuple[slice, slice]], NDArray]:
    """Return windows that cover about `fraction` of a frame, and the inverses of their odds.

    Errors gather where the result has detail and the noise is strong, so windows are drawn in
    proportion to a proxy for both, in the middle frame. Each has some counted samples.
    """
    height, width = result.shape[1:3]
    row_slices, column_slices = (
        [
            slice(start, start + min(WINDOW_SIZE, size))
            for start in np.linspace(
                0, max(size - WINDOW_SIZE, 0), -(-size // WINDOW_SIZE), dtype=int
            )
        ]
        for size in (height, width)
    )
    windows = [(rows, columns) for rows in row_slices for columns in column_slices]
    count = math.ceil(fraction * height * width / WINDOW_SIZE**2)
    if fraction > 0.7 or count >= len(windows) or min(height, width) <= PROXY_STRIDE:
        return [(slice(0, height), slice(0, width))], np.ones(1)
    noisy, result = noisy[len(noisy) // 2], result[len(result) // 2]
    grid = np.s_[:-1:PROXY_STRIDE, :-1:PROXY_STRIDE]
    with np.errstate(invalid="ignore"):  # in the gaps
        gradients = abs(result[1::PROXY_STRIDE, :-1:PROXY_STRIDE] - result[grid])
        gradients += abs(result[:-1:PROXY_STRIDE, 1::PROXY_STRIDE] - result[grid])
        proxies = np.minimum(gradients, abs(noisy[grid] - result[grid]), dtype=np.float64)
    proxies = np.nan_to_num(proxies, posinf=0)
    proxies = (proxies / (proxies.max() or 1)) ** 2
    sizes = proxies.sum(axis=2)
    for axis, slices in enumerate((row_slices, column_slices)):
        sizes = np.add.reduceat(sizes, [part.start // PROXY_STRIDE for part in slices], axis)
    sizes = sizes.ravel()
    sizes += 0.5 * sizes.mean() or 1
    if is_counted is not None:
        is_used = is_counted.any(axis=0)
        sizes *= [is_used[window].mean() for window in windows]
    order = np.argsort(sizes)
    bounds = np.cumsum(sizes[order]) / sizes.sum()
    drawn = order[np.searchsorted(bounds[:-1], (np.arange(count) + rng.random()) / count)]
    return [windows[index] for index in drawn], 1 / sizes[drawn]
