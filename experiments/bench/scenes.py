"""Noisy 8-bit images of any size, made from a sample image."""

import numpy as np
from numpy.typing import NDArray

from experiments.datasets import load_clean_images

SIGMA = 20


def make_noisy_image(
    shape: tuple[int, int], *, color: bool = False, noise_type: str = "sigma"
) -> NDArray:
    """Return the astronaut image, mirror-padded or cropped to `shape`, with noise.

    `noise_type` is "sigma" (σ = 20), "gain" (a gain of 1) or "speckle" (a speckle of 0.1).
    """
    image = load_clean_images("sample_images")["astronaut"][: shape[0], : shape[1]].astype(
        np.float32
    )
    image = image if color else image[..., 1]
    padding = [
        (0, size - image_size) for size, image_size in zip((*shape, 3), image.shape, strict=False)
    ]
    clean = np.pad(image, padding, "symmetric")
    std = (
        np.sqrt(clean)
        if noise_type == "gain"
        else 0.1 * clean
        if noise_type == "speckle"
        else SIGMA
    )
    clean += std * np.random.default_rng(0).standard_normal(clean.shape, np.float32)
    return clean.round().clip(0, 255).astype(np.uint8)
