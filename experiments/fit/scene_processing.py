"""Random processing of a clean scene before it is exposed: dithering, blurring or sharpening."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from experiments.simulation.choice import draw_choice
from experiments.simulation.scenes import blur_image


def process_scene(rng: Generator, scene: NDArray) -> NDArray:
    """Return `scene` (height, width, 3) after one random operation."""
    operation = draw_choice(rng, [_dither_scene, _blur_scene, _blur_scene, _sharpen_scene])
    return operation(rng, scene).astype(np.float32)


def _dither_scene(rng: Generator, scene: NDArray) -> NDArray:
    """Print `scene` with a dispersed (Bayer) or a random threshold matrix."""
    ranks = np.zeros((1, 1))
    for _ in range(draw_choice(rng, [1, 2, 2, 3])):
        ranks = 4 * np.tile(ranks, (2, 2)) + np.kron([[0, 2], [3, 1]], np.ones_like(ranks))
    if rng.random() < 0.3:
        ranks = rng.permutation(ranks.ravel()).reshape(ranks.shape)
    thresholds = ((ranks + 0.5) / ranks.size)[*np.indices(scene.shape[:2]) % len(ranks)]
    ink, paper = rng.uniform(0.02, 0.3), rng.uniform(0.6, 0.97)
    dots = np.where(scene > thresholds[..., None], paper, ink)
    return blur_image(dots, draw_choice(rng, [0, rng.uniform(0.3, 0.9), rng.uniform(0.3, 0.9)]))


def _blur_scene(rng: Generator, scene: NDArray) -> NDArray:
    return blur_image(scene, rng.uniform(0.4, 1))


def _sharpen_scene(rng: Generator, scene: NDArray) -> NDArray:
    detail = scene - blur_image(scene, rng.uniform(0.6, 1.5))
    return (scene + rng.uniform(0.5, 2) * detail).clip(0)
