"""The test images, noise and PSNR definition that all experiments share."""

from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
from numpy.typing import NDArray


def load_clean_images(directory: Path | str) -> dict[str, NDArray[np.float64]]:
    """Return the clean PNG images in `directory` by file stem, sorted by file name."""
    paths = sorted(Path(directory).glob("*.png"))
    return {
        path.stem: imagecodecs.png_decode(path.read_bytes()).astype(np.float64)
        for path in paths
        if not path.stem.endswith(("_noisy", "_denoised"))
    }


def add_gaussian_noise(clean: NDArray, sigma: float, image_index: int) -> NDArray[np.float64]:
    """Return `clean` plus white noise seeded by `image_index`, neither rounded nor clipped."""
    return clean + sigma * np.random.default_rng(image_index).standard_normal(clean.shape)


def add_poisson_noise(clean: NDArray, peak: float, image_index: int) -> NDArray[np.float64]:
    """Return photon counts seeded by `image_index`, with `clean` scaled from 0..255 to 0..peak."""
    return np.random.default_rng(image_index).poisson(clean * peak / 255).astype(np.float64)


def compute_clipped_psnr(result: NDArray, clean: NDArray, peak: float = 255) -> float:
    """Return the PSNR in dB of `result`, clipped to 0..peak, against `clean` in the same units."""
    error = np.clip(result, 0, peak).astype(np.float64) - clean
    return float(10 * np.log10(peak**2 / np.mean(error**2)))


def load_real_pairs(directory: Path) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield each noisy image with its ground truth, which several frames of a scene may share."""
    for path in sorted(directory.glob("*_noisy.*")):
        scene_name = path.stem.removesuffix("_noisy")
        truth_names = (
            f"{stem}_truth{path.suffix}" for stem in (scene_name, scene_name.rpartition("_")[0])
        )
        truth_path = next(directory / name for name in truth_names if (directory / name).exists())
        yield imagecodecs.imread(path), imagecodecs.imread(truth_path)
