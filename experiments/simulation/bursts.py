"""Hand-held bursts, made by rotating and shifting one photograph."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

MAX_ROTATION_DEGREES, MAX_SHIFT = 1.5, 8  # the shift is in pixels


def simulate_handheld_burst(scene: NDArray, size: int, frame_count: int = 8) -> NDArray:
    """Return `frame_count` views of the centre of `scene`, grey or colour, `size` pixels a side."""
    rng, frames = np.random.default_rng(0), []
    for _ in range(frame_count):
        angle = rng.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES)
        shift = (*rng.uniform(-MAX_SHIFT, MAX_SHIFT, 2), 0)[: scene.ndim]
        frames.append(ndimage.shift(ndimage.rotate(scene, angle, reshape=False), shift))
    top, left = ((side - size) // 2 for side in scene.shape[:2])
    return np.stack(frames)[:, top : top + size, left : left + size]
