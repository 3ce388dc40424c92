"""The steps of each effort. They are listed in `recipes.json`, which `make tune` fits."""

import functools
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from denoise.methods.patch.cosine import CosineShrinkage
from denoise.methods.patch.merging import MergeNetwork
from denoise.methods.patch.passes import GroupPass
from denoise.methods.patch.pyramid import LowFrequencyBlend, Recipe
from denoise.methods.patch.trajectory_shrinkage import TrajectoryShrinkage

RECIPES_PATH = Path(__file__).with_name("recipes.json")
STEP_CLASSES = {
    step.__name__: step
    for step in (GroupPass, CosineShrinkage, TrajectoryShrinkage, LowFrequencyBlend)
}
# A constant may be given as {"anchor_values": [...]}: its values at these detail ratios, between
# which it is interpolated. They are the ratios of a typical photograph with σ near 90, 40, 20 and 6
# of 255.
DETAIL_ANCHORS = (1.28, 1.8, 2.9, 7.5)
# For a movie's first estimate, if no later step refines it. They leave 60% of the trajectories at
# full resolution, and cost 0.14 dB.
SPARSE_FRAME_STRIDES = (8, 6)


def measure_detail_ratio(plane: NDArray) -> float:
    """Return the ratio of the variation in `plane` to unit white noise: 1 for pure noise.

    It is the geometric mean, over 16×16 blocks, of the standard deviation among 4×4 means, relative
    to that of the noise. At that scale, an error in σ has little effect.
    """
    row_count, column_count = (size // 16 for size in plane.shape)
    if not row_count * column_count:
        return DETAIL_ANCHORS[2]
    blocks = plane[: 16 * row_count, : 16 * column_count].reshape(row_count, 4, 4, -1)[
        :: 1 + row_count // 12
    ]
    row_sums = blocks.sum(axis=2).reshape(len(blocks), 4, column_count, 4, 4)
    means = (row_sums.transpose(1, 3, 0, 2, 4) @ np.full(4, 0.25, np.float32)).reshape(16, -1)
    return float(np.exp(np.log(np.maximum(means.var(axis=0, ddof=1), 1)).mean() / 2))


def average_detail_ratios(detail_ratios: list[float]) -> float:
    """Return the geometric mean of `detail_ratios`, rounded so that cached recipes are reused."""
    return math.exp(round(sum(map(math.log, detail_ratios)) / len(detail_ratios), 1))


@functools.cache
def load_recipe_table() -> dict[str, Any]:
    """Return the cached contents of `recipes.json`: one list of level entries per recipe name."""
    return json.loads(RECIPES_PATH.read_text())


@functools.lru_cache(256)
def build_recipe(name: str, level_index: int, detail_ratio: float) -> Recipe:
    """Return the recipe `name` for `level_index`; its last entry applies to all coarser levels."""
    entries = load_recipe_table()[name]
    entry = entries[min(level_index, len(entries) - 1)]
    if isinstance(entry, str):  # the name of another recipe, whose steps are reused
        entry = load_recipe_table()[entry][min(level_index, len(load_recipe_table()[entry]) - 1)]
    merge = MergeNetwork(name, (level_index > 0, min(level_index, 3), math.log(detail_ratio)))
    return Recipe(merge=merge, **_build_entry(entry, detail_ratio))


def build_sparse_recipe(name: str, level_index: int, detail_ratio: float) -> Recipe:
    """Like `build_recipe` for two trajectory steps, but with SPARSE_FRAME_STRIDES at level 0."""
    recipe = build_recipe(name, level_index, detail_ratio)
    if level_index:
        return recipe
    steps = cast(tuple[TrajectoryShrinkage, ...], recipe.shared_steps)
    pairs = zip(steps, SPARSE_FRAME_STRIDES, strict=True)
    return replace(
        recipe, shared_steps=tuple(replace(step, frame_stride=stride) for step, stride in pairs)
    )


def _build_entry(entry: Any, detail_ratio: float) -> Any:
    """Convert a JSON `entry` to step objects, with constants interpolated at `detail_ratio`."""
    if isinstance(entry, list):
        return tuple(_build_entry(item, detail_ratio) for item in entry)
    if not isinstance(entry, dict):
        return entry
    if "anchor_values" in entry:
        return float(
            np.interp(np.log(detail_ratio), np.log(DETAIL_ANCHORS), entry["anchor_values"])
        )
    fields = {
        name: _build_entry(value, detail_ratio) for name, value in entry.items() if name != "step"
    }
    return STEP_CLASSES[entry["step"]](**fields) if "step" in entry else fields
