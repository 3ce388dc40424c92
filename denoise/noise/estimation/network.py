"""The small network that estimates which blocks and bands of a frame contain only noise.

Each block proposes a noise variance and a weight. The proposals are averaged over all blocks, over
blocks of similar intensity and over nearby blocks. Each block then receives its difference from
those averages, and updates its proposal. This is an iteratively reweighted robust fit with learned
weights. The inputs are statistics and the outputs are variances, so the network cannot generate
image content.

`experiments/fit` trains the weights, by calling `run_network` on PyTorch tensors.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.noise.estimation.features import (
    BAND_SIZES,
    LUMA_BAND_COUNT,
    ROBUST_POWER_COUNT,
    BlockFeatures,
)

WEIGHTS_PATH = Path(__file__).with_name("weights.npz")
ITERATION_COUNT = 3
BAND_COUNT = len(BAND_SIZES)
# The leading features that may estimate the noise power: the bands, and robust measures.
POWER_FEATURE_COUNT = BAND_COUNT + ROBUST_POWER_COUNT
WHITE_BOUND_INDEX = POWER_FEATURE_COUNT - 3  # the feature with the smallest patch eigenvalue
MAX_LOG_SHRINKAGE = 6
# The number of hat functions over which blocks are averaged, by intensity and by position.
INTENSITY_KNOT_COUNT, POSITION_KNOT_COUNT = 10, 6
Array = Any  # a numpy array or a PyTorch tensor, whose first axis is the frame


class NetworkInputs(NamedTuple):
    features: Array  # (frames, blocks, features)
    log_power: Array  # (frames, blocks, 1), relative to the frame's mean
    usable: Array  # (frames, blocks, 1), as 0 or 1
    coordinates: Array  # (frames, blocks, 3): intensity, row and column, each from 0 to 1


class NetworkOutputs(NamedTuple):
    """The network's estimates. A block's noise has log power `strength + spectrum` in each band."""

    strength: Array  # (frames, blocks)
    log_precision: Array  # (frames, blocks): of the strength
    spectrum: Array  # (frames, bands)
    white_logit: Array  # (frames,): the log odds that neighbouring pixels have independent noise
    noiseless_logit: Array  # (frames,): the log odds that there is no noise
    log_error: Array  # (frames,): the log of the median error of the log variance
    # The next two are the decisions that minimise the expected loss; see `apply_decisions`.
    trust: Array  # (frames,): from 0 to 1
    log_shrinkage: Array  # (frames,): 0 or more


def build_inputs(blocks: BlockFeatures, positions: NDArray) -> tuple[NetworkInputs, float]:
    """Return a frame's inputs and mean log power. `positions` is (blocks, 2), from 0 to 1."""
    intensities, usable = blocks.intensities.mean(axis=0), blocks.usable
    reference_log_power, sorted_intensities = (
        float(blocks.log_power[usable].mean()),
        np.sort(intensities[usable]),
    )
    # Blend rank and value, so that both a dominant background and rare highlights get knots.
    rank = np.searchsorted(sorted_intensities, intensities) / len(sorted_intensities)
    range_fraction = np.clip(
        (intensities - sorted_intensities[0])
        / (sorted_intensities[-1] - sorted_intensities[0] + 1e-20),
        0,
        1,
    )
    coordinates = np.column_stack([(rank + range_fraction) / 2, positions])
    log_power = np.clip(blocks.log_power - reference_log_power, -15, 15)
    arrays = (blocks.features.T, log_power[:, None], usable[:, None], coordinates)
    return NetworkInputs(*(array.astype(np.float32) for array in arrays)), reference_log_power


@functools.cache
def load_weights() -> dict[str, NDArray[np.float32]]:
    with np.load(WEIGHTS_PATH) as archive:
        return {name: values.astype(np.float32) for name, values in archive.items()}


def run_network(
    weights: Mapping[str, Array], inputs: NetworkInputs, xp: ModuleType = np
) -> NetworkOutputs:
    """Run the forward pass on each frame independently. `xp` is numpy or torch."""

    def apply_dense(name: str, values: Array) -> Array:
        return values @ weights[name] + weights[f"{name} bias"]

    def apply_relu(values: Array) -> Array:
        return np.maximum(values, 0) if xp is np else values.relu()

    def apply_softmax(logits: Array) -> Array:
        exponentials = xp.exp(logits - xp.amax(logits, axis=-1, keepdims=True))
        return exponentials / exponentials.sum(axis=-1, keepdims=True)

    def to_block_weights(logits: Array) -> Array:
        return xp.exp(8 * xp.tanh(logits / 8)) * inputs.usable

    def compute_hat_basis(coordinate: int, knot_count: int) -> Array:
        distances = inputs.coordinates[..., coordinate, None] * (knot_count - 1) - xp.arange(
            knot_count, dtype=xp.float32
        )
        return apply_relu(1 - abs(distances)) + 1e-3

    row_basis, column_basis = (
        compute_hat_basis(1, POSITION_KNOT_COUNT),
        compute_hat_basis(2, POSITION_KNOT_COUNT),
    )
    spatial_basis = (row_basis[..., None] * column_basis[..., None, :]).reshape(
        *row_basis.shape[:2], -1
    )
    kernels = (inputs.usable, compute_hat_basis(0, INTENSITY_KNOT_COUNT), spatial_basis)
    powers = inputs.features[..., :POWER_FEATURE_COUNT] + inputs.log_power
    usable_count = inputs.usable.sum(axis=1, keepdims=True)
    state = apply_dense("features", inputs.features) + inputs.log_power * weights["power"]
    state = state + apply_dense("embedding", apply_relu(state))
    for iteration in range(ITERATION_COUNT + 1):
        hidden = apply_relu(state)
        outputs = apply_dense(f"proposal {iteration}", hidden)
        mixture, offset, confidence = (
            apply_softmax(outputs[..., :POWER_FEATURE_COUNT]),
            outputs[..., POWER_FEATURE_COUNT, None],
            outputs[..., -3:],
        )
        proposal = (mixture * powers).sum(axis=-1, keepdims=True) + offset
        # Average the proposal, the block's log brightness and a learned message.
        brightness = inputs.features[..., POWER_FEATURE_COUNT, None] + inputs.log_power
        messages = xp.concatenate(
            [proposal, brightness, outputs[..., POWER_FEATURE_COUNT + 1 : -3]], axis=-1
        )
        means, supports = [], []
        for index, kernel in enumerate(kernels):
            weighted_kernel = kernel * to_block_weights(confidence[..., index, None])
            weight_sum = kernel @ weighted_kernel.sum(axis=1)[..., None] + 1e-6
            means.append(kernel @ (weighted_kernel.mT @ messages) / weight_sum)
            supports.append(xp.log(weight_sum) / 4)
        context = [messages[..., :2] - mean[..., :2] for mean in means]
        context += [mean[..., 2:] for mean in means] + supports
        context += [inputs.log_power - means[0][..., :1], xp.log(usable_count) / 4 + 0 * offset]
        # An unweighted mean gives every block a summary of the whole frame.
        frame_mean = inputs.usable.mT @ hidden / usable_count
        update = apply_dense(f"update {iteration}", xp.concatenate([hidden, *context], axis=-1))
        state = state + apply_dense(
            f"output {iteration}", apply_relu(update + frame_mean @ weights[f"overall {iteration}"])
        )
    outputs = apply_dense("block", apply_relu(state))
    candidates = xp.concatenate([proposal, *(mean[..., :1] for mean in means)], axis=-1)
    strength = (apply_softmax(outputs[..., :4]) * candidates).sum(axis=-1, keepdims=True) + outputs[
        ..., 4:5
    ]
    confidence = to_block_weights(outputs[..., 6 : 6 + BAND_COUNT]) + 1e-9
    block_spectra = powers[..., :BAND_COUNT] - strength + outputs[..., 6 + BAND_COUNT :]
    spectrum = (confidence * block_spectra).sum(axis=1) / confidence.sum(axis=1)
    frame_outputs = apply_dense(
        "frame",
        apply_relu(
            apply_dense("summary", (inputs.usable.mT @ apply_relu(state) / usable_count)[:, 0])
        ),
    )
    return NetworkOutputs(
        strength[..., 0],
        outputs[..., 5],
        spectrum,
        frame_outputs[:, 0],
        frame_outputs[:, 1],
        frame_outputs[:, 2],
        (1 + xp.tanh(frame_outputs[:, 3])) / 2,
        MAX_LOG_SHRINKAGE * (1 + xp.tanh(frame_outputs[:, 4] - 2)) / 2,
    )


def apply_decisions(inputs: NetworkInputs, outputs: NetworkOutputs, xp: ModuleType = np) -> Array:
    """Return the log spectrum (frames, bands) of the noise that is worth removing.

    The smallest patch eigenvalue bounds the white part of the noise. Luma power above that bound
    may be texture, so it counts only as far as `trust` says; at 0, the classical value remains.
    `log_shrinkage` lowers the whole spectrum where an error would cost more than there is to gain.
    """
    excess = compare_with_white_bound(inputs, outputs, xp).clip(0, None)
    is_luma = xp.arange(BAND_COUNT) < LUMA_BAND_COUNT
    doubt = (1 - outputs.trust[:, None]) * is_luma
    return outputs.spectrum - doubt * excess - outputs.log_shrinkage[:, None]


def compare_with_white_bound(
    inputs: NetworkInputs, outputs: NetworkOutputs, xp: ModuleType = np
) -> Array:
    """Return the log of the estimated power (frames, bands) over the smallest patch eigenvalue."""
    usable = inputs.usable[..., 0]
    log_bounds = inputs.features[..., WHITE_BOUND_INDEX] + inputs.log_power[..., 0]
    ratios = xp.exp((outputs.strength - log_bounds).clip(-20, 20))
    mean_ratio = (ratios * usable).sum(axis=1) / usable.sum(axis=1)
    return outputs.spectrum + xp.log(mean_ratio)[:, None]
