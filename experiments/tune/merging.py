"""Fit the network that merges a recipe's estimates.

A merge is linear in its gains, so a cell's squared error is a quadratic form in them. Those forms
are collected once, and the network is then trained on them without the images.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoise import NoiseModel
from denoise.core.frame import Frame
from denoise.core.options import Options
from denoise.core.tiling import FULL_WINDOW
from denoise.kernels.resample import Filter, average_cells, resample_planes
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.patch import merging, pyramid, recipes
from denoise.methods.patch.flow import estimate_flow
from denoise.methods.patch.merging import MergeCandidates, MergeNetwork
from denoise.methods.patch.pyramid_level import CELL_SIZE, DOWNSAMPLE_FILTER, UPSAMPLE_FILTER
from denoise.noise.clipping import find_channel_ranges
from denoise.noise.model import ParametricNoiseCurve
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.pipeline.planes import build_plane_transform
from experiments.adam import Adam
from experiments.tune.cases import TuningCase, add_highlight_cases, add_misspecified_cases

BATCH_SIZE, LEARNING_RATE = 1024, 6e-3
# Real correlated noise differs more from the training cases, so it gets more weight decay.
WEIGHT_DECAY = {"white": 0.02, "correlated": 0.15, "movie": 0.02, "volume": 0.02}
ERROR_FLOOR = 1e-3  # in units of the noise variance; keeps one image from dominating the loss
# Interpolation spreads a cell's gains to its neighbours.
CELL_OVERLAP_FILTER = Filter((1 / 16, 7 / 8, 1 / 16))
type Weights = dict[str, NDArray]


@dataclass(frozen=True)
class _RecordingMerge(MergeNetwork):
    """A merge that records each cell's network inputs and quadratic form."""

    clean: NDArray | None  # None if the target is to leave the estimate unchanged
    variances: NDArray  # converts each plane's squared error to the image's units
    records: list = field(default_factory=list)

    def run(self, full: MergeCandidates, half: MergeCandidates, thread_pool: ThreadPool) -> NDArray:
        inputs, damping = merging.compute_features(full, half, self.context)
        size = full.base.shape[2:]
        differences = np.array(
            [alternative - full.base for alternative in full.alternatives]
            + [
                resample_planes(alternative - half.base, UPSAMPLE_FILTER, size)
                for alternative in half.alternatives
            ]
            + [full.base - (full.base if self.clean is None else self.clean)]
        )
        row_indices, column_indices = np.triu_indices(len(differences))
        products = average_cells(
            differences[row_indices] * differences[column_indices], CELL_SIZE, CELL_OVERLAP_FILTER
        )
        forms = np.empty(
            (len(differences), *differences.shape[:1], *products.shape[1:]), np.float32
        )
        forms[row_indices, column_indices] = forms[column_indices, row_indices] = products
        factors = np.concatenate([damping, np.ones_like(damping[:1])])
        result = (
            super().run(full, half, thread_pool)
            if merging.load_weights(self.recipe_name)
            else full.base
        )
        # Dividing by the mean squared error makes the summed loss behave like the mean PSNR.
        error = (
            (full.base - full.alternatives[0]) / 2 if self.clean is None else result - self.clean
        )
        weights = self.variances / np.mean(self.variances * (error**2 + ERROR_FLOOR))
        forms *= factors * factors[:, None] * weights
        self.records.append((inputs.T, forms.reshape(len(differences), len(differences), -1).T))
        return result


def _collect_training_cells(recipe_name: str, case: TuningCase) -> list[tuple[NDArray, NDArray]]:
    """Return the (network inputs, quadratic forms) of the cells of `case`, per pyramid level."""
    noise: NoiseModel = case.options.get("noise") or NoiseModel(
        (ParametricNoiseCurve(case.options["sigma"]),)
    )
    noisy, clean = (
        image[..., None] if "axes" in case.options else np.atleast_3d(image)[None]
        for image in (case.noisy, case.clean)
    )
    frames = list(map(Frame, noisy))
    channel_ranges = find_channel_ranges(frames, list(map(noise.get_curve, range(noisy.shape[3]))))
    if not (
        transform := channel_ranges and build_plane_transform(noise, channel_ranges, Options())
    ):
        return []
    tile = NoisyPixels.from_frames(frames, range(len(frames)), FULL_WINDOW, noise)
    if tile.scale_factors is not None:
        return []
    planes, clean_levels = (
        transform.to_planes(tile),
        [transform.to_planes(tile._replace(pixels=clean))],
    )
    variances = np.square(np.linalg.inv(transform.mixing_matrix)).sum(axis=0)[:, None, None]
    detail_ratio = recipes.average_detail_ratios([case.detail_ratio])
    records: list[tuple[NDArray, NDArray]] = []

    def build_recording_recipe(level_index: int) -> pyramid.Recipe:
        clean_levels.append(resample_planes(clean_levels[level_index], DOWNSAMPLE_FILTER))
        recipe = recipes.build_recipe(recipe_name, level_index, detail_ratio)
        return replace(
            recipe,
            merge=_RecordingMerge(
                recipe_name,
                recipe.merge.context,
                None if case.is_misspecified else clean_levels[level_index],
                variances,
                records,
            ),
        )

    run_pyramid = partial(
        pyramid.denoise_pyramid,
        planes,
        [plane_noise.correlation for plane_noise in transform.plane_noise],
        core=FULL_WINDOW,
        thread_pool=ThreadPool(1),
        flow=estimate_flow(planes[:, 0], transform.plane_noise[0].correlation, ThreadPool(1))
        if recipe_name.endswith("movie")
        else None,
    )
    get_fast_recipe = partial(
        recipes.build_recipe, f"fast, {recipe_name.split()[-1]}", detail_ratio=detail_ratio
    )
    run_pyramid(
        build_recording_recipe,
        pilot=run_pyramid(get_fast_recipe)[0]
        if recipes.build_recipe(recipe_name, 0, detail_ratio).refines_pilot
        else None,
    )
    return records


def _train_network(
    inputs: NDArray, forms: NDArray, step_count: int, hidden_size: int, weight_decay: float
) -> Weights:
    """Train with Adam on standardized `inputs`, and return weights that apply to raw inputs."""
    rng = np.random.default_rng(0)
    input_min, input_max = np.quantile(inputs[::5], [0.0005, 0.9995], axis=0)[..., None]
    mean, std = inputs.mean(axis=0)[:, None], inputs.std(axis=0)[:, None] + 0.01
    inputs = (inputs - mean.T) / std.T
    weights = {
        "hidden_weights": rng.normal(0, 0.5 / len(mean) ** 0.5, (hidden_size, len(mean))),
        "hidden_bias": np.zeros((hidden_size, 1)),
        "output_weights": np.zeros((forms.shape[1] - 1, hidden_size)),
        "output_bias": np.zeros((forms.shape[1] - 1, 1)),
    }
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    limits = {"input_min": (input_min - mean) / std, "input_max": (input_max - mean) / std}
    optimizer = Adam(weights, step_count, LEARNING_RATE, weight_decay)
    for _ in range(step_count):
        batch_indices = rng.integers(len(inputs), size=BATCH_SIZE)
        batch_inputs, batch_forms = (
            np.ascontiguousarray(inputs.take(batch_indices, 0).T),
            forms.take(batch_indices, 0),
        )
        hidden, gains = merging.evaluate_network(weights | limits, batch_inputs)
        gain_gradients = (
            np.einsum("nij,nj->in", batch_forms[:, :-1, :-1], gains.T.copy())
            + batch_forms[:, :-1, -1].T
        )
        hidden_gradients = weights["output_weights"].T @ gain_gradients * (hidden > 0)
        gradients = (
            hidden_gradients @ batch_inputs.T,
            hidden_gradients.sum(axis=1, keepdims=True),
            gain_gradients @ hidden.T,
            gain_gradients.sum(axis=1, keepdims=True),
        )
        optimizer.apply_gradients(dict(zip(weights, gradients, strict=True)))
    hidden_weights = weights["hidden_weights"] / std.T
    unstandardized = {
        "hidden_weights": hidden_weights,
        "hidden_bias": weights["hidden_bias"] - hidden_weights @ mean,
    }
    weights |= unstandardized | {"input_min": input_min, "input_max": input_max}
    return {name: array.astype(np.float32) for name, array in weights.items()}


def fit_merge_network(
    recipe_name: str, cases: list[TuningCase], step_count: int, thread_pool: ThreadPool
) -> None:
    """Fit and save the network of `recipe_name` for all pyramid levels at once.

    The coarse results in the training data are computed with the current network.
    """
    records = [
        record
        for case_records in thread_pool.map(
            lambda case: _collect_training_cells(recipe_name, case),
            add_misspecified_cases(add_highlight_cases(cases)),
        )
        for record in case_records
    ]
    inputs, forms = (
        np.ascontiguousarray(np.concatenate(column)) for column in zip(*records, strict=True)
    )
    weights = _train_network(
        inputs,
        forms,
        step_count,
        32 if recipe_name.startswith("fast") else 64,
        WEIGHT_DECAY[recipe_name.split()[-1]],
    )
    with np.load(merging.WEIGHTS_PATH) as archive:
        arrays: dict[str, Any] = dict(archive) | {
            f"{recipe_name}/{key}": array for key, array in weights.items()
        }
    np.savez(merging.WEIGHTS_PATH, **arrays)
    merging.load_weights.cache_clear()
