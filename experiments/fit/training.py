"""The loss and the training loop of the noise estimation network, in PyTorch."""

import functools
import math
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import softplus

from denoise.noise.estimation import features, network
from denoise.noise.estimation.network import (
    BAND_COUNT,
    ITERATION_COUNT,
    POWER_FEATURE_COUNT,
    NetworkInputs,
    NetworkOutputs,
)
from experiments.fit.examples import TrainingTargets

HIDDEN_SIZE, MESSAGE_SIZE = 128, 10
REPORT_INTERVAL = 1000  # steps
WEIGHT_DECAY = 0.15
# noise below this fraction of a band's typical power is negligible
NEGLIGIBLE_POWER_FRACTION = 0.03
OVERESTIMATE_WEIGHT = 1.15  # cost of overestimating the noise, relative to underestimating it
# Making an image worse than its input, beyond HARMLESS_DB, costs this many times more per dB than
# leaving noise in it.
HARM_WEIGHT, HARMLESS_DB = 2.0, 0.4
type Weights = dict[str, torch.Tensor]
# The fields of NetworkInputs and TrainingTargets, for all examples of one block count.
type Dataset = Sequence[torch.Tensor]


def load_datasets(paths: Sequence[Path]) -> list[Dataset]:
    """Return the examples that `write_examples` stored at `paths`, grouped by block count."""
    parts_by_size = defaultdict(list)
    for path in paths:
        for arrays in pickle.loads(path.read_bytes()):
            parts_by_size[arrays[0].shape[1]].append(list(map(torch.tensor, arrays)))
    return [
        list(map(torch.cat, zip(*parts_by_size.pop(size), strict=True)))
        for size in sorted(parts_by_size)
    ]


def initialize_weights(feature_count: int) -> Weights:
    context_size = 3 * (2 + MESSAGE_SIZE + 1) + 2
    layers = {
        "features": (feature_count, HIDDEN_SIZE, 0.4),
        "embedding": (HIDDEN_SIZE, HIDDEN_SIZE, 0.7),
    }
    weights = {"power": 0.1 * torch.randn(HIDDEN_SIZE)}
    for iteration in range(ITERATION_COUNT + 1):
        layers[f"proposal {iteration}"] = (
            HIDDEN_SIZE,
            POWER_FEATURE_COUNT + 1 + MESSAGE_SIZE + 3,
            0.2,
        )
        layers[f"update {iteration}"] = (HIDDEN_SIZE + context_size, HIDDEN_SIZE, 1)
        layers[f"output {iteration}"] = (HIDDEN_SIZE, HIDDEN_SIZE, 0.3)
        weights[f"overall {iteration}"] = 0.03 * torch.randn(HIDDEN_SIZE, HIDDEN_SIZE)
    layers |= {
        "block": (HIDDEN_SIZE, 6 + 2 * BAND_COUNT, 0.05),
        "summary": (HIDDEN_SIZE, 64, 1),
        "frame": (64, 5, 0.3),
    }
    for name, (input_size, output_size, scale) in layers.items():
        weights[name] = scale * torch.randn(input_size, output_size) / math.sqrt(input_size)
        weights[f"{name} bias"] = torch.zeros(output_size)
    return weights


@functools.cache
def _get_band_sizes() -> torch.Tensor:
    return torch.tensor(features.BAND_SIZES, dtype=torch.float32)


def compute_losses(
    outputs: NetworkOutputs, inputs: NetworkInputs, targets: TrainingTargets
) -> dict[str, torch.Tensor]:
    """Return each term of the loss, per example."""
    is_white, is_noiseless, is_color, log_rounding = torch.as_tensor(targets.frame_labels).T
    block_weights = inputs.usable / inputs.usable.sum(1, keepdim=True)
    is_luma = torch.arange(BAND_COUNT) < features.LUMA_BAND_COUNT
    band_weights = _get_band_sizes() * (is_luma + ~is_luma * is_color[:, None])
    band_weights = (band_weights / band_weights.sum(1, keepdim=True))[:, None]
    log_observed = inputs.features[..., :BAND_COUNT] + inputs.log_power
    true_strength = torch.as_tensor(targets.strength)[..., None]
    true_power = torch.exp(true_strength + torch.as_tensor(targets.spectrum)[:, None])
    estimated_power = torch.exp(
        (outputs.strength[..., None] + outputs.spectrum[:, None]).clamp(-40, 30)
    )
    rounding_variance = torch.exp(log_rounding)[:, None, None]

    # The error in log power, in each band in which the noise matters.
    variance = (true_power * band_weights).sum(2, keepdim=True)
    typical_power = torch.exp((log_observed * block_weights).sum(1, keepdim=True))
    tolerance = (
        NEGLIGIBLE_POWER_FRACTION
        * (torch.minimum(typical_power, 30 * (variance + rounding_variance)) + variance)
        + rounding_variance / 2
    )
    errors = torch.log((estimated_power + tolerance) / (true_power + tolerance))
    importance = band_weights.sqrt() / band_weights.sqrt().sum(2, keepdim=True) * block_weights

    def compute_cost(error: torch.Tensor) -> torch.Tensor:
        return (error**2 + 0.02**2).sqrt() * torch.where(error > 0, OVERESTIMATE_WEIGHT, 1)

    band_errors = (errors * block_weights).sum(1, keepdim=True)
    block_errors = (errors * importance).sum(2) / (block_weights[..., 0] + 1e-9)
    overall_error = (errors * importance).sum((1, 2))

    # The decisions learn from the error of a Wiener filter alone, and change no other output.
    detached = outputs._replace(
        strength=outputs.strength.detach(), spectrum=outputs.spectrum.detach()
    )
    decided_spectrum = network.apply_decisions(inputs, detached, torch)
    decided_power = torch.exp(
        (detached.strength[..., None] + decided_spectrum[:, None]).clamp(-40, 30)
    )
    observed_power = torch.maximum(torch.exp(log_observed), true_power / 2)
    # Patches of a periodic or sparse scene span few dimensions, so more noise can be removed than
    # the band powers suggest.
    log_median_eigenvalue = inputs.features[..., POWER_FEATURE_COUNT - 1, None] + inputs.log_power
    compact_power = torch.minimum(
        observed_power, torch.maximum(2 * log_median_eigenvalue.exp(), true_power)
    )

    def sum_bands(power: torch.Tensor) -> torch.Tensor:
        return (power * band_weights * block_weights).sum((1, 2))

    def compute_excess_mse(power: torch.Tensor) -> torch.Tensor:
        total = torch.where(power < true_power, compact_power, observed_power)
        return sum_bands(
            (torch.minimum(power, total) - torch.minimum(true_power, total)) ** 2 / total
        )

    error_floor = 3 * rounding_variance[:, 0, 0]
    optimal_mse = sum_bands(true_power * (1.05 - true_power / observed_power).clamp(min=0.05))
    regret, decided_regret = (
        10 * torch.log10(1 + compute_excess_mse(power) / (0.6 * optimal_mse + error_floor))
        for power in (estimated_power, decided_power)
    )
    decided_mse = optimal_mse + compute_excess_mse(decided_power) + error_floor
    harm = 10 * torch.log10(decided_mse / (sum_bands(true_power) + error_floor))

    # The network also learns to predict the magnitude of its errors.
    squared_errors = (block_errors - overall_error[:, None]).detach() ** 2 + 0.003
    log_precision = outputs.log_precision
    variance_errors = torch.log(
        ((estimated_power + tolerance / 3) * band_weights).sum(2)
        / ((true_power + tolerance / 3) * band_weights).sum(2)
    )
    absolute_error = (variance_errors * block_weights[..., 0]).sum(1).detach().abs() + 0.003
    return {
        "log error": (compute_cost(errors) * importance).sum((1, 2)),
        "band error": (compute_cost(band_errors) * importance).sum((1, 2)),
        "overall error": 0.7 * compute_cost(overall_error),
        "regret": 0.3 * regret,
        "decided regret": 0.4 * decided_regret,
        "harm": 0.4 * HARM_WEIGHT * (harm - HARMLESS_DB).relu(),
        "needless caution": 0.01 * (outputs.log_shrinkage + 1 - outputs.trust),
        "precision": 0.02
        * (
            (softplus(squared_errors.log() + log_precision) * 2 - log_precision)
            * block_weights[..., 0]
        ).sum(1),
        "error prediction": 0.02
        * (2 * softplus(absolute_error.log() - outputs.log_error) + outputs.log_error),
        "white": 0.15
        * cross_entropy(outputs.white_logit, is_white, reduction="none")
        * (1 - is_noiseless),
        "noiseless": 0.1 * cross_entropy(outputs.noiseless_logit, is_noiseless, reduction="none"),
    }


def train_network(
    weights: Weights,
    datasets: Sequence[Dataset],
    step_count: int,
    blocks_per_step: int,
    learning_rate: float,
) -> None:
    """Train `weights` in place: matrices by Muon (orthogonalised momentum), vectors by Adam."""
    matrices = [tensor.requires_grad_() for tensor in weights.values() if tensor.ndim == 2]
    vectors = [tensor.requires_grad_() for tensor in weights.values() if tensor.ndim == 1]
    for tensor in weights.values():
        tensor.grad = torch.zeros_like(tensor)
    optimizers = [
        torch.optim.Muon(
            matrices, learning_rate, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.Adam(vectors, learning_rate),
    ]
    # Each step takes examples of one block count, so that every example is drawn equally often.
    batch_sizes = [min(blocks_per_step // dataset[0].shape[1], 768) for dataset in datasets]
    odds = np.array([len(dataset[0]) for dataset in datasets]) / batch_sizes
    choices = np.random.default_rng(0).choice(len(datasets), step_count, p=odds / odds.sum())
    loss_sum = torch.zeros(())
    gradient_functions = [
        _capture_graph(functools.partial(_compute_gradients, weights, dataset, size, loss_sum))
        for dataset, size in zip(datasets, batch_sizes, strict=True)
    ]
    start_time = time.perf_counter()
    for step, index in enumerate(choices.tolist(), start=1):
        gradient_functions[index]()
        schedule = min(step / 100, 1, 1.5 * (1 - step / step_count))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate * schedule
            optimizer.step()
        if step % REPORT_INTERVAL == 0:
            seconds, loss = time.perf_counter() - start_time, loss_sum.item() / REPORT_INTERVAL
            print(f"Step {step} of {step_count}, {seconds:.0f} s: loss {loss:.3f}", flush=True)
            loss_sum.zero_()


@torch.no_grad()
def compute_mean_losses(weights: Weights, datasets: Sequence[Dataset]) -> dict[str, float]:
    """Return each term of the loss, averaged over all examples of `datasets`."""
    parts = []
    for dataset in datasets:
        inputs, targets = _split_tensors(dataset)
        parts.append(compute_losses(network.run_network(weights, inputs, torch), inputs, targets))
    return {name: torch.cat([part[name] for part in parts]).mean().item() for name in parts[0]}


def _split_tensors(tensors: Dataset) -> tuple[NetworkInputs, TrainingTargets]:
    tensors = [tensor.float() for tensor in tensors]
    return NetworkInputs(*tensors[:4]), TrainingTargets(*tensors[4:])


def _drop_windows(usable: torch.Tensor) -> torch.Tensor:
    """Return `usable` without some random windows of 16 blocks, which limits overfitting."""
    example_count, block_count, _ = usable.shape
    drop_probabilities = torch.rand(example_count, 1, 1, 1) - 0.5
    is_kept = torch.rand(example_count, block_count // 16, 1, 1) > drop_probabilities
    remaining = (usable.reshape(example_count, -1, 16, 1) * is_kept).reshape(usable.shape)
    return torch.where(remaining.sum(1, keepdim=True) > 0, remaining, usable)


def _compute_gradients(
    weights: Weights, dataset: Dataset, batch_size: int, loss_sum: torch.Tensor
) -> None:
    """Set the gradients of `weights` from a random batch of `dataset`; add its loss to the sum."""
    rows = torch.randint(len(dataset[0]), (batch_size,))
    inputs, targets = _split_tensors([tensor[rows] for tensor in dataset])
    inputs = inputs._replace(usable=_drop_windows(inputs.usable))
    loss_terms = compute_losses(network.run_network(weights, inputs, torch), inputs, targets)
    loss = torch.stack(list(loss_terms.values())).mean(1).sum()
    gradients = torch.autograd.grad(loss, list(weights.values()))
    for tensor, gradient in zip(weights.values(), gradients, strict=True):
        tensor.grad.copy_(gradient.nan_to_num(0, 0, 0))
    torch.nn.utils.clip_grad_norm_(weights.values(), 2)
    loss_sum += loss.detach().nan_to_num(0, 0, 0)


def _capture_graph(function: Callable[[], None]) -> Callable[[], None]:
    """Return `function` as a CUDA graph if there is a GPU, since its kernels are small and many."""
    if not torch.cuda.is_available():
        return function
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay
