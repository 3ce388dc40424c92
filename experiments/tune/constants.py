"""Fit the constants of `patch`'s recipes, starting from their current values.

Every float in `recipes.json` is fitted in turn, by a parabola through three trials. Integers define
geometry, and the activity thresholds trade quality for speed, so neither is fitted.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoise import denoise
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.patch import recipes
from experiments.datasets import compute_clipped_psnr
from experiments.tune.cases import TuningCase

FIXED_KEYS = ("octave_std_threshold", "excess_variance_threshold", "min_activity", "min_size")
POSITIVE_KEYS = (
    "ridge",
    "threshold",
    "input_residual_weight",
    "variance_floor",
    "luma_variance_factor",
    "chroma_variance_factor",
    "gray_variance_factor",
    "white_noise_fraction",
)
MIN_PSNR_GAIN = 3e-4  # dB


def iterate_constants(
    entry: Any, parent_name: str = ""
) -> Iterator[tuple[Any, Any, str, int | None]]:
    """Yield (container, key, field name, anchor index or None) for each float to be fitted."""
    for key, value in entry.items() if isinstance(entry, dict) else enumerate(entry):
        field_name = parent_name if key == "anchor_values" or isinstance(key, int) else key
        if key == "anchor_values" and field_name not in FIXED_KEYS:
            yield from (
                (value, anchor_index, field_name, anchor_index)
                for anchor_index in range(len(value))
            )
        elif isinstance(value, dict | list):
            yield from iterate_constants(value, field_name)
        elif isinstance(value, float) and field_name not in FIXED_KEYS:
            yield entry, key, field_name, None


def tune_constants(
    recipe_name: str, cases: list[TuningCase], relative_step: float, thread_pool: ThreadPool
) -> None:
    """Run one coordinate-descent sweep over the constants of `recipe_name`, in the cached table."""

    def evaluate_cases(case_indices: NDArray) -> NDArray:
        def evaluate_case(case: TuningCase) -> float:
            result = denoise(
                case.noisy, effort=recipe_name.split(",")[0], threads=1, **case.options
            )
            return compute_clipped_psnr(result, case.clean)

        recipes.build_recipe.cache_clear()
        return np.array(thread_pool.map(evaluate_case, [cases[index] for index in case_indices]))

    anchor_positions = np.interp(
        np.log([case.detail_ratio for case in cases]), np.log(recipes.DETAIL_ANCHORS), range(4)
    )
    best_psnrs = evaluate_cases(np.arange(len(cases)))
    print(f"{recipe_name}: {best_psnrs.mean():.3f} dB", end="", flush=True)
    for container, key, field_name, anchor_index in iterate_constants(
        recipes.load_recipe_table()[recipe_name]
    ):
        case_indices = np.flatnonzero(
            abs(anchor_positions - (anchor_positions if anchor_index is None else anchor_index))
            < 0.9
        )
        initial_value = container[key]
        step = relative_step * (
            abs(initial_value)
            if field_name in POSITIVE_KEYS
            else 0.15
            if field_name == "polynomial"
            else 0.6
        )
        psnrs_by_offset = {0.0: best_psnrs[case_indices]}
        for offset in (-1.0, 1.0, None):
            if offset is None:
                low, middle, high = (
                    psnrs_by_offset[trial_offset].sum() for trial_offset in (-1, 0, 1)
                )
                offset = float(
                    np.clip((high - low) / 2 / max(2 * middle - low - high, 1e-9), -2.5, 2.5)
                )
                if abs(offset) < 0.2:
                    break
            container[key] = initial_value + offset * step
            psnrs_by_offset[offset] = evaluate_cases(case_indices)
        offset = max(
            psnrs_by_offset,
            key=lambda trial_offset: (
                psnrs_by_offset[trial_offset].sum()
                - MIN_PSNR_GAIN * len(case_indices) * bool(trial_offset)
            ),
        )
        container[key], best_psnrs[case_indices] = (
            float(f"{initial_value + offset * step:.3g}"),
            psnrs_by_offset[offset],
        )
    print(f" to {best_psnrs.mean():.3f} dB")


def save_recipe(recipe_name: str) -> None:
    """Write the recipe `recipe_name` to `recipes.json`, with one line per step."""
    table = json.loads(recipes.RECIPES_PATH.read_text()) | {
        recipe_name: recipes.load_recipe_table()[recipe_name]
    }
    text = json.dumps(table, indent=1)
    text = re.sub(
        r'\{\s*"step"(?:[^{}]|\{[^{}]*\})*\}', lambda match: json.dumps(json.loads(match[0])), text
    )
    recipes.RECIPES_PATH.write_text(text + "\n")
