"""Training of the error network, on the errors of samples and on the mean errors of whole cases.

The first loss is a Gaussian likelihood, which calibrates the map. The second is the absolute error
of the estimated PSNR. Both are robust to cases whose noise model is wrong.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.pipeline.trial import DenoisingTrial
from denoise.pipeline.uncertainty import network
from denoise.pipeline.uncertainty.features import CELL_SIZE, compute_features, measure_contrast
from experiments.adam import Adam
from experiments.simulation.scenes import draw_log_uniform
from experiments.uncertainty.cases import ScoredTrial

CELLS_PER_CASE, MAX_FRAME_COUNT = 400, 6
DETAIL_FREE_ODDS = 2  # of drawing a cell without detail, relative to the mean detail's
HIDDEN_SIZES = (48, 32)
BATCH_CASE_COUNT, BATCH_CELL_COUNT = 64, 8  # the latter per case
LEARNING_RATE, WEIGHT_DECAY = 4e-3, 0.3
REWEIGHTING_INTERVAL = 1000  # steps
MAX_SQUARED_Z_SCORE = 100  # bounds the gradient of one sample
# The weight of the PSNR's loss, and the log error below which that is quadratic.
MEAN_LOSS_WEIGHT, MEAN_LOSS_KNEE = 1.2, 0.2
# In noise variances. Above this error the noise was missed altogether, which no feature shows, and
# a few such cases would teach the network to predict huge errors.
MAX_CASE_ERROR = 10
# Real images have faint texture that no statistic reveals, and most training images have none. So
# it is added to the errors, with this range of standard deviations relative to the contrast.
HIDDEN_TEXTURE_RANGE = (0.003, 0.02)
MAX_HIDDEN_VARIANCE = 0.03  # relative to the noise; stronger texture would show
# Real noise has patterns and low frequencies that its model lacks. These are their variances,
# relative to the noise. Cases with correlated noise get no texture, since they have their own.
UNMODELED_NOISE_RANGE, UNMODELED_CORRELATED_NOISE = (0.0002, 0.008), 0.011
SPREAD_QUANTILE, SPREAD_RIDGE, SPREAD_FLOOR = 0.92, 0.03, 0.02


class CaseCells(NamedTuple):
    """Cells that were sampled from one case, by row; or from all cases, with a leading axis."""

    inputs: NDArray
    details: NDArray  # of each sample in the cell
    squared_errors: NDArray  # likewise, relative to the noise variance
    # Likewise. The mean of their products with predicted errors is the ratio of the case's
    # predicted mean squared error to its actual one.
    mean_weights: NDArray


def sample_cells(scored: ScoredTrial, rng: np.random.Generator) -> CaseCells | None:
    """Return `CELLS_PER_CASE` cells without missing samples, or None if the case is unusable."""
    frame_indices = np.sort(rng.permutation(len(scored.squared_errors))[:MAX_FRAME_COUNT])
    features = compute_features(scored.trial, frame_indices)
    row_count, column_count = (size // CELL_SIZE for size in features.detail.shape[-2:])

    def split_cells(array: NDArray) -> NDArray:
        array = array[..., : row_count * CELL_SIZE, : column_count * CELL_SIZE]
        cells = array.reshape(-1, CELL_SIZE, column_count, CELL_SIZE).swapaxes(1, 2)
        return cells.reshape(-1, CELL_SIZE**2)

    details = split_cells(features.detail)
    variances = split_cells((features.unit * features.noise_std) ** 2)
    errors = split_cells(np.moveaxis(scored.squared_errors[frame_indices], 3, 1))
    errors = errors + variances * _draw_allowance(scored.trial, variances, rng)
    if not (is_valid := np.isfinite(errors).all(axis=1)).any():
        return None
    if not 0 < (mse := errors[is_valid].mean()) < MAX_CASE_ERROR * variances[is_valid].mean():
        return None
    # Cells with detail have most of the error, and on a sky they are too rare for an even draw.
    odds = details.mean(axis=1, dtype=float)
    odds = is_valid * (odds + DETAIL_FREE_ODDS * odds.mean() + 1e-12)
    indices = rng.choice(len(odds), CELLS_PER_CASE, p=odds / odds.sum())
    mean_weights = variances[indices] / mse * (odds[is_valid].mean() / odds[indices, None])
    inputs = features.stack_columns()[..., :row_count, :column_count]
    arrays = (
        inputs.reshape(len(inputs), -1).T[indices],
        details[indices],
        errors[indices] / variances[indices],
        mean_weights,
    )
    return CaseCells(*(array.astype(np.float32) for array in arrays))


def _draw_allowance(
    trial: DenoisingTrial, variances: NDArray, rng: np.random.Generator
) -> NDArray | float:
    """Return the error that a real image would have in addition, relative to `variances`."""
    if trial.noise.uncertainty is not None and trial.noise.covariance.shape[1] > 1:
        return UNMODELED_CORRELATED_NOISE
    texture_std = measure_contrast(trial) * draw_log_uniform(rng, *HIDDEN_TEXTURE_RANGE)
    # Colour channels share their texture, so it shows against the noise of their mean.
    max_fraction = MAX_HIDDEN_VARIANCE / (3 if len(trial.channel_ranges) == 3 else 1)
    texture_fractions = 1 / (variances / (texture_std**2 + 1e-12) + 1 / max_fraction)
    return texture_fractions + draw_log_uniform(rng, *UNMODELED_NOISE_RANGE)


def train_network(cases: Sequence[CaseCells], step_count: int) -> dict[str, NDArray]:
    """Return weights that apply to raw inputs."""
    cells = CaseCells(*map(np.array, zip(*cases, strict=True)))
    inputs = cells.inputs.reshape(-1, cells.inputs.shape[2])  # a view, normalised in place
    input_min, input_max = np.quantile(inputs[::7], [0.0005, 0.9995], axis=0).astype(np.float32)
    np.clip(inputs, input_min, input_max, out=inputs)
    mean, std = inputs[::7].mean(axis=0, dtype=float), inputs[::7].std(axis=0, dtype=float) + 0.05
    inputs -= mean
    inputs /= std
    weights = _optimize_weights(cells, step_count)
    vector, bias = _fit_spread(weights, cells)
    weights |= {"spread_vector": vector / std, "spread_bias": np.array(bias - vector / std @ mean)}
    weights["matrix0"] = weights["matrix0"] / std
    weights["bias0"] = weights["bias0"] - weights["matrix0"] @ mean[:, None]
    weights |= {"input_min": input_min[:, None], "input_max": input_max[:, None]}
    return {name: array.astype(np.float32) for name, array in weights.items()}


def _optimize_weights(cells: CaseCells, step_count: int) -> dict[str, NDArray]:
    rng, weights = np.random.default_rng(0), {}
    for index, (fan_in, size) in enumerate(pairwise((cells.inputs.shape[2], *HIDDEN_SIZES, 2))):
        weights[f"matrix{index}"] = rng.normal(0, 0.5 / fan_in**0.5, (size, fan_in)).astype("f4")
        weights[f"bias{index}"] = np.zeros((size, 1), np.float32)
    optimizer = Adam(weights, step_count, LEARNING_RATE, WEIGHT_DECAY)
    for step in range(step_count):
        if step % REWEIGHTING_INTERVAL == 0:
            variances = _predict_variances(weights, cells)
            case_weights = _compute_case_weights(cells.squared_errors / variances)
            cell_ratios = (variances * cells.mean_weights).mean(axis=2)
            case_ratios = cell_ratios.mean(axis=1)
        case_indices = rng.integers(len(cells.inputs), size=BATCH_CASE_COUNT)
        indices = (
            case_indices[:, None],
            rng.integers(CELLS_PER_CASE, size=(BATCH_CASE_COUNT, BATCH_CELL_COUNT)),
        )
        batch = CaseCells(*(array[indices] for array in cells))
        layers = network.evaluate_layers(weights, batch.inputs.reshape(indices[1].size, -1).T)
        terms = _compute_terms(layers[-1], batch.details)
        gradient = _compute_likelihood_gradient(terms, batch) * case_weights[indices[0]]
        # A few cells extrapolate to their case as they did at the last full evaluation.
        scales = case_ratios[case_indices] / cell_ratios[indices].mean(axis=1)
        gradient += MEAN_LOSS_WEIGHT * _compute_mean_gradient(terms, batch, scales)
        optimizer.apply_gradients(_backpropagate(weights, layers, gradient.reshape(2, -1)))
    return weights


def _compute_terms(log_terms: NDArray, details: NDArray) -> NDArray:
    """Return the two terms of each sample's variance, as (2, *details.shape)."""
    factors = np.exp(log_terms).reshape(2, *details.shape[:-1], 1)
    return factors * np.stack([np.ones_like(details), details])


def _predict_variances(weights: network.Weights, cells: CaseCells) -> NDArray:
    return np.array(
        [
            _compute_terms(network.evaluate_layers(weights, inputs.T)[-1], details).sum(axis=0)
            for inputs, details in zip(cells.inputs, cells.details, strict=True)
        ]
    )


def _compute_likelihood_gradient(terms: NDArray, batch: CaseCells) -> NDArray:
    """Return the gradient of the samples' loss in the logarithms of `terms`, by case and cell."""
    variances = terms.sum(axis=0)
    scores = (batch.squared_errors / variances).clip(-MAX_SQUARED_Z_SCORE, MAX_SQUARED_Z_SCORE)
    return ((1 - scores) / variances * terms).mean(axis=3)


def _compute_mean_gradient(terms: NDArray, batch: CaseCells, scales: NDArray) -> NDArray:
    """Return the gradient of the cases' loss. `scales` extrapolates from `batch` to each case."""
    contributions = (terms * batch.mean_weights).mean(axis=3)
    ratios = contributions.sum(axis=0).mean(axis=1)
    log_errors = np.log(ratios * scales)
    return (log_errors / np.hypot(log_errors, MEAN_LOSS_KNEE) / ratios)[:, None] * contributions


def _backpropagate(
    weights: network.Weights, layers: Sequence[NDArray], gradient: NDArray
) -> dict[str, NDArray]:
    gradients = {}
    for index in reversed(range(network.LAYER_COUNT)):
        gradients[f"matrix{index}"] = gradient @ layers[index].T
        gradients[f"bias{index}"] = gradient.sum(axis=1, keepdims=True)
        if index:
            gradient = weights[f"matrix{index}"].T @ gradient * (layers[index] > 0)
    return gradients


def _compute_case_weights(squared_z_scores: NDArray) -> NDArray:
    """Return weights under which a case counts by the logarithm of its error, as in a PSNR.

    Otherwise the few cases whose noise model is far too low would inflate every prediction.
    """
    ratios = np.minimum(squared_z_scores, MAX_SQUARED_Z_SCORE).mean(axis=(1, 2)).clip(1.01)
    return np.log(ratios) / (ratios - 1)


def _fit_spread(weights: network.Weights, cells: CaseCells) -> tuple[NDArray, float]:
    """Return a linear model, in a case's mean inputs, of the log of its interval's half-width."""
    ratios = (_predict_variances(weights, cells) * cells.mean_weights).mean(axis=(1, 2))
    deviations = abs(np.log(ratios.clip(0.05, 20)))
    design = cells.inputs.mean(axis=1, dtype=float)
    targets = np.log(deviations + SPREAD_FLOOR)
    gram = design.T @ design + SPREAD_RIDGE * len(design) * np.eye(design.shape[1])
    vector = np.linalg.solve(gram, design.T @ (targets - targets.mean()))
    return vector, float(np.log(np.quantile(deviations / np.exp(design @ vector), SPREAD_QUANTILE)))
