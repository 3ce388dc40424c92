"""The noisy images on which the recipes for each noise and stack type are fitted."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from denoise import estimate_noise
from denoise.methods.patch import recipes
from experiments.datasets import add_gaussian_noise, load_clean_images, load_real_pairs
from experiments.fit.training_images import collect_images, load_photographs
from experiments.simulation.camera import create_camera
from experiments.simulation.choice import draw_choice
from experiments.simulation.noise_components import convolve_periodic, draw_spatial_filter
from experiments.simulation.scenes import (
    SCENE_GENERATORS,
    blur_image,
    draw_log_uniform,
    draw_random_field,
    resize_image,
)

ZOOM_FACTORS = (1, 1, 1, 1, 1, 1.3, 1.6, 2, 3, 4, 6)  # real images are smoother than the tuning set
CROP_SIZE, MOVIE_SIZE = 256, 96


class SourceImages(NamedTuple):
    gray_images: list[NDArray]  # the tuning set
    color_images: list[NDArray]  # freely licensed photographs
    real_pairs: list[tuple[NDArray, NDArray]]  # PolyU's noisy crops, with their ground truth


def load_source_images(data_directory: Path, photograph_directory: Path) -> SourceImages:
    collect_images(photograph_directory, data_directory)
    return SourceImages(
        list(load_clean_images(data_directory / "tuning").values()),
        load_photographs(photograph_directory),
        list(load_real_pairs(data_directory / "polyu")),
    )


class TuningCase(NamedTuple):
    noisy: NDArray
    clean: NDArray
    options: dict[str, Any]
    detail_ratio: float = 1
    # The noise model in `options` differs greatly from the actual noise.
    is_misspecified: bool = False


def draw_image(sources: SourceImages, rng: np.random.Generator, source_type: str) -> NDArray:
    """Return a random image (height, width, channels) in [0, 255].

    `source_type` is "gray", "color", or "scene" for a generated image.
    """
    if source_type == "scene":
        scene = SCENE_GENERATORS[
            draw_choice(rng, [*SCENE_GENERATORS, "smooth", "sky", "cells", "cells", "pattern"])
        ]
        return 255 * scene(rng, CROP_SIZE)
    images = sources.gray_images if source_type == "gray" else sources.color_images
    image = np.rot90(np.atleast_3d(images[rng.integers(len(images))]), int(rng.integers(4)))
    size = [round(side * zoom) for zoom in [rng.choice(ZOOM_FACTORS)] for side in image.shape[:2]]
    top, left = (rng.integers(max(side - CROP_SIZE, 0) + 1) for side in size)
    return resize_image(image, (size[0], size[1]))[
        top : top + CROP_SIZE, left : left + CROP_SIZE
    ].clip(0, 255)


def make_white_cases(sources: SourceImages, case_count: int) -> list[TuningCase]:
    cases = []
    for index in range(case_count):
        rng = np.random.default_rng(index)
        clean = draw_image(sources, rng, ("gray", "color", "gray", "scene", "gray")[index % 5])
        clean = clean[..., :1] if index % 15 in (3, 6, 8) else clean
        sigma = draw_log_uniform(rng, 4, 90) if index % 2 else draw_log_uniform(rng, 12, 50)
        noisy = add_gaussian_noise(clean, sigma * rng.normal(1, 0.01), index).astype(np.float32)
        detail_ratio = recipes.measure_detail_ratio(
            noisy.mean(axis=2) * clean.shape[2] ** 0.5 / sigma
        )
        cases.append(TuningCase(noisy.squeeze(), clean.squeeze(), {"sigma": sigma}, detail_ratio))
    return cases


def make_correlated_cases(sources: SourceImages, case_count: int) -> list[TuningCase]:
    """Return cases from real and simulated cameras and filtered noise.

    The noise models are estimated, so they include their estimation errors.
    """
    cases = []
    for index in range(case_count):
        rng = np.random.default_rng(index)
        if index % 4 == 0:
            noisy, clean = sources.real_pairs[index // 4 % len(sources.real_pairs)]
        elif index % 4 == 1:
            clean = draw_image(sources, rng, draw_choice(rng, ["gray", "scene"]))[..., 0]
            noise = convolve_periodic(
                rng.standard_normal((*clean.shape, 1)), draw_spatial_filter(rng)
            )[..., 0]
            noisy = clean + rng.uniform(4, 25) * noise
        else:
            demosaic_only = index % 4 == 2
            scene = blur_image(
                draw_image(sources, rng, "scene" if demosaic_only else "color") / 255,
                0.6 + demosaic_only * rng.uniform(0, 2),
            )
            capture, _ = create_camera(rng, scene, rng, demosaic_only=demosaic_only)
            noisy, clean = 255 * capture(True), 255 * np.mean([capture(True) for _ in range(12)], 0)
            if demosaic_only and index % 16 != 2:
                noisy, clean = noisy[..., index % 3], clean[..., index % 3]
        noise_model = estimate_noise(noisy)
        if noisy.ndim == 2:  # estimates from one gray frame are imprecise, and often too low
            variance_error = np.exp(rng.normal(-0.15, 0.25))
            noise_model = replace(noise_model, covariance=noise_model.covariance * variance_error)
        if noise_model.covariance.shape[1] > 1:
            top, left = (rng.integers(max(side - CROP_SIZE, 0) + 1) for side in clean.shape[:2])
            crop = np.s_[top : top + CROP_SIZE, left : left + CROP_SIZE]
            cases.append(TuningCase(noisy[crop], clean[crop], {"noise": noise_model}))
    return cases


def make_movie_cases(sources: SourceImages, case_count: int) -> list[TuningCase]:
    """Return movies of tuning images: a background and a foreground, each with a smooth flow.

    Some have camera shake, a still background, or a foreground whose appearance changes.
    """
    cases = []
    for index in range(case_count // 6):
        rng, side = np.random.default_rng(index), MOVIE_SIZE
        background, foreground, variant = (
            draw_image(sources, rng, "gray")[..., 0] for _ in range(3)
        )
        grid = np.indices((side, side)) + 40.0
        speed = draw_choice(rng, [0.2, 0.7, 1.5, 3.0])
        flows = rng.normal(0, speed, (2, 2, 1, 1)) + [
            [0.3 * speed * draw_random_field(rng, side, 6) for _ in "yx"] for _ in range(2)
        ]
        flows[0] *= index % 3 > 0
        shake = draw_choice(rng, [0.0, 0.0, 0.3, 3.0])
        change_rate = draw_choice(rng, [0.0, 0.02, 0.06])
        foreground_mask = np.clip(20 * (draw_random_field(rng, 180, 5) - rng.random()), 0, 1)
        frames, frame_count = [], draw_choice(rng, [4, 8, 16, 16])
        for time in range(-frame_count // 2, frame_count // 2):
            rotation = 0.004 * rng.normal() * (grid[::-1] - grid.mean()) * [[[1]], [[-1]]]
            positions = grid + shake * (rng.normal(0, 1, (2, 1, 1)) + rotation)
            changed = foreground + (0.5 + change_rate * time) * (
                resize_image(variant[..., None], foreground.shape)[..., 0] - foreground
            ) * (change_rate > 0)
            back, front, alpha = (
                ndimage.map_coordinates(image, positions + time * flows[min(n, 1)], mode="mirror")
                for n, image in enumerate((background, changed, foreground_mask))
            )
            frames.append(back + alpha.clip(0, 1) * (front - back))
        cases.append(_make_stack_case(np.array(frames), "TYX", index))
    return cases


def make_volume_cases(sources: SourceImages, case_count: int) -> list[TuningCase]:
    """Return synthetic tissue volumes: a few classes with folded borders, texture and slight blur.

    Some movies are included as substitutes for the finer textures of real tissue.
    """
    movies = make_movie_cases(sources, 3 * case_count // 10)
    cases = [movie._replace(options=movie.options | {"axes": "ZYX"}) for movie in movies]
    for index in range(case_count // 30):
        rng = np.random.default_rng(index)

        def draw_random_field(sigma: float, rng: np.random.Generator = rng) -> NDArray:
            values = ndimage.gaussian_filter(rng.standard_normal((32, 56, 56)), sigma, mode="wrap")
            return values / values.std()

        classes = np.digitize(
            draw_random_field(rng.uniform(3, 6)) + 0.2 * draw_random_field(1.5), (-1, -0.3, 0.6)
        )
        clean = (
            rng.uniform(20, 200, 4)[classes] + 4 * draw_random_field(1) + 6 * draw_random_field(4)
        )
        cases.append(
            _make_stack_case(ndimage.gaussian_filter(clean, rng.uniform(0.5, 1.2)), "ZYX", index)
        )
    return cases


def _make_stack_case(clean: NDArray, axes: str, index: int) -> TuningCase:
    sigma = (10, 20, 30, 15)[index % 4]
    return TuningCase(
        add_gaussian_noise(clean, sigma, index), clean.clip(0, 255), {"sigma": sigma, "axes": axes}
    )


def add_misspecified_cases(cases: list[TuningCase]) -> list[TuningCase]:
    """Return `cases` plus copies whose noise is overstated, or understated for a grainy image.

    `--strength` and the conservative treatment of grain misstate the noise deliberately, and the
    merge must not compensate for that.
    """
    extra_cases = []
    for index, case in enumerate(cases[::7]):
        rng = np.random.default_rng(index)
        sigma_factor = (
            draw_log_uniform(rng, 1.8, 6) if index % 2 else draw_log_uniform(rng, 0.05, 0.5)
        )
        options = dict(case.options)
        if "noise" in options:
            options["noise"] = replace(
                options["noise"], covariance=options["noise"].covariance * sigma_factor**2
            )
        else:
            options["sigma"] *= sigma_factor
        noisy = case.noisy
        if index % 2 == 0:
            axes = (1, 2) if "axes" in options else (0, 1)
            grain = ndimage.gaussian_filter(
                rng.standard_normal(noisy.shape), rng.uniform(0, 1.2), axes=axes
            )
            noisy = case.clean + grain * (30 * rng.random() ** 2 / grain.std())
        detail_ratio = max(case.detail_ratio / sigma_factor, 1) if case.detail_ratio > 1 else 1
        extra_cases.append(
            TuningCase(noisy, case.clean, options, detail_ratio, is_misspecified=True)
        )
    return cases + extra_cases


def add_highlight_cases(cases: list[TuningCase]) -> list[TuningCase]:
    """Return `cases` plus copies with stars and lamps of up to 10⁵ noise standard deviations.

    Downsampling such highlights causes ringing that extends far into flat regions.
    """
    extra_cases = []
    for index, case in enumerate(cases[3::5]):
        rng, is_stack = np.random.default_rng(index), "axes" in case.options
        highlights = np.zeros(case.clean.shape[1:] if is_stack else case.clean.shape[:2])
        for _ in range(rng.integers(1, 4)):
            (top, left), side = rng.integers(highlights.shape), draw_choice(rng, [1, 1, 1, 8, 40])
            highlights[top : top + side, left : left + side] = draw_log_uniform(rng, 30, 1e5)
        noise = case.noisy - case.clean.astype(float)
        blurred = ndimage.gaussian_filter(highlights, rng.uniform(0.3, 2))
        highlights = blurred * (noise.std() * highlights.max() / blurred.max())
        highlights = highlights[..., None] if noise.ndim == 3 and not is_stack else highlights
        # Half of the copies have a constant background.
        clean = highlights + (case.clean if index % 2 else np.full(noise.shape, case.clean.mean()))
        extra_cases.append(TuningCase(clean + noise, clean, case.options, case.detail_ratio))
    return cases + extra_cases


CASE_BUILDERS = {
    "white": make_white_cases,
    "correlated": make_correlated_cases,
    "movie": make_movie_cases,
    "volume": make_volume_cases,
}
