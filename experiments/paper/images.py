"""The input images of both reproductions."""

from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from denoise.transforms.pyramid import pad_symmetric
from experiments.datasets import load_clean_images
from experiments.paper.page import GrayImages

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601
_MAX_SIZE, _MIN_SIZE = 512, 64  # the papers' images are 512×512; a pyramid needs 64


def load_gray_images(directory: Path) -> GrayImages:
    """Read the centre of each clean PNG file in `directory`, as grayscale from 0 to 255."""
    images = {}
    for name, pixels in load_clean_images(directory).items():
        channels = np.atleast_3d(pixels / 257 if pixels.max() > 255 else pixels)
        gray_image = (
            channels[..., :3] @ _LUMA_WEIGHTS if channels.shape[2] >= 3 else channels[..., 0]
        )
        images[name] = crop_center(gray_image, _MAX_SIZE)
        if min(gray_image.shape) < _MIN_SIZE or np.ptp(images[name]) == 0:
            raise click.UsageError(f"{name}.png is flat, or under {_MIN_SIZE} pixels per side")
    if not images:
        raise click.UsageError(f"{directory} contains no clean PNG image")
    return images


def crop_center(image: NDArray, max_size: int) -> NDArray:
    """Return the centre of `image`, at most `max_size` pixels along each axis."""
    top, left = (max(length - max_size, 0) // 2 for length in image.shape)
    return image[top : top + max_size, left : left + max_size]


def crop_central_square(image: NDArray, size: int) -> NDArray:
    """Return the central `size`×`size` square. A smaller `image` is mirror-padded first."""
    return crop_center(pad_symmetric(image, np.maximum(image.shape, size).tolist()), size)


def split_into_blocks(square: NDArray, block_size: int) -> NDArray:
    """Return the non-overlapping blocks of `square`, shaped (blocks, block_size, block_size)."""
    blocks_per_side = len(square) // block_size
    return (
        square.reshape(blocks_per_side, block_size, blocks_per_side, block_size)
        .swapaxes(1, 2)
        .reshape(-1, block_size, block_size)
    )
