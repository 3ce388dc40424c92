"""The small fitted network that maps a cell's statistics to the variance of its error.

It receives statistics and returns variances, so it has no effect on the result itself.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.resample import make_linear_upsampler, resample_planes
from denoise.pipeline.uncertainty.features import CELL_SIZE, ErrorFeatures

WEIGHTS_PATH = Path(__file__).with_name("weights.npz")  # `make fit-uncertainty` fits it
LAYER_COUNT = 3
BATCH_SIZE = 2048  # cells whose layers fit in the cache together
SPREAD_STRIDE = 3  # between the cells whose mean inputs give the spread
MAX_LOG_VARIANCE = 8  # of each term, relative to the noise variance
SPREAD_LIMITS = (0.15, 2.0)  # 0.65 and 8.7 dB

type Weights = Mapping[str, NDArray]


@functools.cache
def load_weights() -> Weights:
    with np.load(WEIGHTS_PATH) as archive:
        return dict(archive)


def evaluate_layers(weights: Weights, inputs: NDArray) -> list[NDArray]:
    """Return `inputs` (features, cells), followed by each layer's output.

    The last is the logarithms of two terms: the error variance relative to the noise variance is
    the first, plus the second times a sample's `ErrorFeatures.detail`.
    """
    layers = [inputs]
    for index in range(LAYER_COUNT):
        layer = weights[f"matrix{index}"] @ layers[-1]
        layer += weights[f"bias{index}"]
        is_last = index == LAYER_COUNT - 1
        limit, bound = (np.minimum, MAX_LOG_VARIANCE) if is_last else (np.maximum, 0)
        layers.append(limit(layer, bound, out=layer))
    return layers


def predict_std(features: ErrorFeatures, weights: Weights | None = None) -> NDArray[np.float32]:
    """Return the RMS error of each sample, in multiples of `features.unit`."""
    weights = weights or load_weights()
    terms = np.exp(_evaluate_columns(weights, features.columns))
    base, slope = resample_planes(
        terms, make_linear_upsampler(CELL_SIZE), features.detail.shape[-2:]
    )
    slope *= features.detail
    slope += base
    return np.sqrt(slope, out=slope) * features.noise_std


def _evaluate_columns(weights: Weights, columns: Sequence[NDArray]) -> NDArray[np.float32]:
    """Return the last of `evaluate_layers` for `ErrorFeatures.columns`, as (2, ...).

    Most columns are constant in a plane or are repeated, so they are folded into the first layer.
    """
    *leading_shape, height, width = columns[0].shape
    matrix, minima, maxima = weights["matrix0"], weights["input_min"], weights["input_max"]
    biases = np.tile(weights["bias0"][:, 0], (*leading_shape, 1, 1, 1))
    indices_by_array = defaultdict(list)
    for index, column in enumerate(columns):
        if column.shape[-2:] in ((), (1, 1)) and index:
            biases += column.clip(minima[index, 0], maxima[index, 0])[..., None] * matrix[:, index]
        else:
            indices_by_array[id(column)].append(index)
    groups = list(indices_by_array.values())
    folded_matrix = np.transpose([matrix[:, indices].sum(axis=1) for indices in groups])
    inputs = np.empty((len(groups), *columns[0].shape), np.float32)
    for values, (index, *_) in zip(inputs, groups, strict=True):
        np.clip(columns[index], minima[index, 0], maxima[index, 0], out=values)
    inputs = inputs.reshape(len(groups), -1, height * width)
    out = np.empty((2, *inputs.shape[1:]), np.float32)
    for plane, bias in enumerate(biases.reshape(-1, len(matrix), 1)):
        folded = {**weights, "matrix0": folded_matrix, "bias0": bias}
        for start in range(0, height * width, BATCH_SIZE):
            batch = np.s_[:, plane, start : start + BATCH_SIZE]
            out[batch] = evaluate_layers(folded, inputs[batch])[-1]
    return out.reshape(2, *columns[0].shape)


def predict_spread(features: ErrorFeatures) -> float:
    """Return the log of the factor within which an image's mean error matches the prediction."""
    weights = load_weights()
    mean_inputs = _clamp_inputs(weights, features.stack_columns(SPREAD_STRIDE)).mean(axis=1)
    log_spread = weights["spread_vector"] @ mean_inputs + weights["spread_bias"]
    return float(np.exp(log_spread).clip(*SPREAD_LIMITS))


def _clamp_inputs(weights: Weights, cells: NDArray) -> NDArray:
    """Return `cells` as (features, cells), within the range that was fitted."""
    inputs = np.maximum(cells.reshape(len(cells), -1), weights["input_min"])
    return np.minimum(inputs, weights["input_max"], out=inputs)
