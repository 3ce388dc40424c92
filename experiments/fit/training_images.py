"""The clean images on which the network is fitted: generated scenes, and free photographs.

The photographs are those of the `training` set (BSD400) and of some Debian packages. None is in a
test set. Debian's are reduced at least two and a half times, which removes their own noise.
"""

import functools
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from experiments.simulation.scenes import SCENE_GENERATORS
from experiments.simulation.structured_scenes import STRUCTURED_SCENES

PHOTOGRAPH_PACKAGES = (
    *("lomiri-wallpapers-16.04", "lomiri-wallpapers-20.04", "mate-backgrounds"),
    *("palapeli-data", "plasma-workspace-wallpapers", "tuxpaint-data"),
)
TEXTURE_PACKAGE = "torcs-data"  # grass, sand, stone and foliage, from a racing game's tracks
MIN_FILE_BYTES = 100_000  # smaller files are icons and previews
IMAGE_SIZE, MAX_PHOTOGRAPH_SIZE = 288, 720  # of the shorter side
GENERATORS = SCENE_GENERATORS | STRUCTURED_SCENES
SCENES_PER_TYPE = 20  # for each part of the examples


def collect_images(directory: Path, data_directory: Path) -> None:
    """Store the reduced photographs and textures in `directory` / "images", unless they exist."""
    if (image_directory := directory / "images").exists():
        return
    images: dict[str, Image.Image] = {}
    for package in PHOTOGRAPH_PACKAGES:
        for image in _iter_package_images(directory, package, "*.jpg"):
            side = min(max(round(min(image.size) / 2.5), IMAGE_SIZE), MAX_PHOTOGRAPH_SIZE)
            images[f"photograph {len(images):03}"] = _resize_to_side(image.convert("RGB"), side)
    for image in _iter_package_images(directory, TEXTURE_PACKAGE, "*.png"):
        if image.mode == "RGB" and min(image.size) >= 256:
            images[f"texture {len(images):03}"] = _resize_to_side(image, IMAGE_SIZE)
    for path in sorted((data_directory / "training").glob("*.png")):
        images[f"natural {len(images):03}"] = Image.open(path)
    image_directory.mkdir()
    for name, image in images.items():
        image.save(image_directory / f"{name}.webp", lossless=True)


def load_photographs(directory: Path) -> list[NDArray[np.uint8]]:
    """Return each photograph that `collect_images` stored, at several sizes."""
    return [
        np.asarray(_resize_to_side(image, side))
        for image in _load_stored_images(directory, "photograph")
        for side in sorted({IMAGE_SIZE, min(440, min(image.size)), min(image.size)})
    ]


def load_training_images(directory: Path, seed: int) -> dict[str, list[NDArray]]:
    """Return images by scene type: the stored ones, and scenes that are generated from `seed`."""
    rng = np.random.default_rng([2**20, seed])  # the benchmarks' scenes have small seeds
    scenes = {
        name: [generate_scene(rng, IMAGE_SIZE) for _ in range(SCENES_PER_TYPE)]
        for name, generate_scene in GENERATORS.items()
    }
    return scenes | _load_all_stored_images(directory)


@functools.cache
def _load_all_stored_images(directory: Path) -> dict[str, list[NDArray]]:
    return {
        "photograph": load_photographs(directory),
        "texture": list(map(np.asarray, _load_stored_images(directory, "texture"))),
        "natural": list(map(np.asarray, _load_stored_images(directory, "natural"))),
    }


def _load_stored_images(directory: Path, scene_type: str) -> list[Image.Image]:
    paths = sorted((directory / "images").glob(f"{scene_type} *.webp"))
    return [Image.open(path).convert("RGB") for path in paths]


def _resize_to_side(image: Image.Image, side: int) -> Image.Image:
    width, height = (round(length * side / min(image.size)) for length in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3)


def _iter_package_images(directory: Path, package: str, pattern: str) -> Iterator[Image.Image]:
    """Yield the large images of a Debian package, which is downloaded into `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    if not (directory / package).exists():
        subprocess.run(["apt-get", "download", package], cwd=directory, check=True)
        archive = next(directory.glob(f"{package}_*.deb"))
        subprocess.run(["dpkg", "--extract", archive, directory / package], check=True)
    paths = {path.stat().st_size: path for path in sorted((directory / package).rglob(pattern))}
    for size, path in paths.items():  # one of each duplicate
        if size >= MIN_FILE_BYTES:
            with Image.open(path) as image:
                yield image
