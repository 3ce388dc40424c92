"""Training examples: network inputs and targets for random scenes under random noise."""

import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from denoise.core.frame import Frame
from denoise.noise.estimation import features, network, sampling
from denoise.noise.estimation.folding import MIN_FRAME_SIDE, fold_lines
from denoise.noise.estimation.jpeg_history import MIDDLE_FREQUENCY_STEP
from experiments.fit.exposures import NoisyImage, simulate_exposure, simulate_point_sources
from experiments.fit.scene_processing import process_scene
from experiments.fit.training_images import GENERATORS, load_training_images
from experiments.simulation import noise_components
from experiments.simulation.camera import compress_jpeg
from experiments.simulation.choice import draw_choice
from experiments.simulation.scenes import blur_image, draw_log_uniform
from experiments.simulation.structured_scenes import STRUCTURED_SCENES

# Relative frequencies of the scene types, and (SIZE_WEIGHTS) of the window counts per side.
SCENE_WEIGHTS = {
    **{"photograph": 24, "binned": 16, "natural": 16, "texture": 8, "grain": 5, "leaves": 3},
    **{"fibres": 4, "tissue": 8, "sky": 6, "cells": 11, "text": 8, "terrain": 2, "smooth": 8},
    **{"pattern": 2, "labels": 2, "lines": 4, "modules": 3, "lattice": 3, "diffraction": 3},
    **{"fractal": 4, "stars": 4, "sand": 4, "halftone": 3, "ridges": 2, "grains": 2, "rings": 1},
    **{"motif": 3, "composite": 6},
}
# These scenes are used without further processing, and often have faint noise.
STRUCTURED_TYPES = ("binned", *STRUCTURED_SCENES)
# These have little fine detail, as in microscopy, where noise is often demosaiced or resampled.
SMOOTH_TYPES = ("cells", "smooth", "tissue")
PART_SIZE = 5000
THIN_PROBABILITY = 0.07  # that a frame has at most 24 rows
CODEC_EVIDENCE_PROBABILITY = 0.6  # that a JPEG is still in its original file
POINT_SOURCE_PROBABILITY = 0.06  # that an example is point sources under photon noise
PROCESSING_PROBABILITY = 0.12  # that a scene is dithered, blurred or sharpened
# That a scene of any type is binned, if it is generated, and treated like the structured ones.
BINNING_PROBABILITY = 0.08
SIZE_WEIGHTS = {1: 20, 2: 53, 3: 17, 4: 9, 6: 1}


class TrainingTargets(NamedTuple):
    """The true noise. Log powers are relative to the frame's mean, like the network's outputs."""

    strength: NDArray  # (blocks,)
    spectrum: NDArray  # (bands,)
    frame_labels: NDArray  # is white, is noiseless, is colour, and the log variance of rounding


class ExampleGenerator:
    part_name = "part"  # of the files that hold its examples

    def __init__(self, scenes: dict[str, list[NDArray]], seed: int) -> None:
        self.rng, self.scenes = np.random.default_rng(seed), scenes

    def draw_example(self) -> tuple[network.NetworkInputs, TrainingTargets] | None:
        """Return one example, or None if its image is blank."""
        rng = self.rng
        windows_per_side = _draw_weighted_key(rng, SIZE_WEIGHTS)
        size = sampling.WINDOW_SIZE * windows_per_side - rng.integers(0, 44, 2) * (
            rng.random() < 0.5
        )
        if rng.random() < THIN_PROBABILITY:
            size[0] = max(int(draw_log_uniform(rng, 1, 25)), 100 // size[1] + 1)
            size[1] = size[1] if rng.random() < 0.8 else max(size[0], 12)
        exposures = self.draw_exposures(np.maximum(size, 32), windows_per_side > 1)
        first_exposure = exposures[0]
        arrays = [[array[: size[0], : size[1]] for array in exposure[:2]] for exposure in exposures]
        evidence = features.FrameEvidence(is_folded=bool(size[0] < MIN_FRAME_SIDE))
        if evidence.is_folded:
            arrays = [list(map(fold_lines, arrays[0]))]
        elif rng.random() < 0.5 and not first_exposure.jpeg_quality:
            arrays = [[array.swapaxes(0, 1) for array in pair] for pair in arrays]
        if first_exposure.jpeg_quality and rng.random() < CODEC_EVIDENCE_PROBABILITY:
            quantizer_step = _get_quantizer_step(first_exposure.jpeg_quality) * (rng.random() < 0.7)
            evidence = evidence._replace(is_compressed=True, quantizer_step=quantizer_step)
        elif first_exposure.is_video and rng.random() < 0.85:
            evidence = evidence._replace(is_compressed=True)
        size = np.array(arrays[0][0].shape[:2])
        window_corners = sampling.select_window_corners(size.tolist(), 36)
        masked = _draw_missing_mask(rng, size) if rng.random() < 0.08 else None
        view_windows = [
            [sampling.extract_windows(Frame(array, masked), window_corners) for array in pair]
            for pair in arrays
        ]
        windows = sampling.normalize_windows(
            view_windows[0][0], [noisy for noisy, _ in view_windows[1:]]
        )
        if windows is None:
            return None
        if not (blocks := features.compute_block_features(windows, evidence)).usable.any():
            return None
        positions = (window_corners[:, None] + features.compute_block_offsets()).reshape(
            -1, 2
        ) / size
        inputs, reference_log_power = network.build_inputs(blocks, positions)
        noise, *neighbor_noises = (
            np.nan_to_num([noise for _, noise in view_windows]) / windows.scale
        )
        if windows.residual is not None:
            noise = sampling.subtract_prediction(
                noise, np.array(neighbor_noises), windows.coefficients
            )
        valid_mask = np.isfinite(view_windows[0][0][:1]).astype(np.float32)
        valid_fractions = features.compute_block_means(valid_mask)[0].clip(0.1)
        strength, spectrum = _factorize_powers(
            features.compute_band_powers(noise) / valid_fractions, blocks.usable
        )
        quantization_step = (
            np.diff(np.unique(first_exposure.noisy[::3])).min(initial=windows.scale) / windows.scale
        )
        log_rounding = (
            np.log(np.clip(quantization_step, 1e-3, 0.05) ** 2 / 12) - reference_log_power
        )
        is_noiseless, is_color = not first_exposure.noise.any(), first_exposure.noisy.shape[2] > 1
        frame_labels = np.array(
            [first_exposure.is_white, is_noiseless, is_color, log_rounding], "f4"
        )
        return inputs, TrainingTargets(
            np.maximum(strength - reference_log_power, -30), spectrum, frame_labels
        )

    def draw_exposures(self, size: NDArray, is_large: bool) -> list[NoisyImage]:
        """Return a noisy frame of `size`, followed by any neighbouring frames."""
        rng = self.rng
        if rng.random() < POINT_SOURCE_PROBABILITY:
            return [simulate_point_sources(rng, size)]
        scene_type = _draw_weighted_key(rng, SCENE_WEIGHTS)
        scene, half_width = self.draw_scene(size[0], size[1], scene_type), size[1] // 2
        if is_large and rng.random() < 0.2:  # the windows of a large image differ in content
            scene[:, half_width:] = self.draw_scene(size[0], size[1] - half_width)
        is_structured = scene_type in STRUCTURED_TYPES or (
            scene_type == "natural" and rng.random() < 0.6
        )
        if scene_type in GENERATORS and rng.random() < BINNING_PROBABILITY:
            large_scene = self._draw_crop(2 * size[0], 2 * size[1], scene_type)
            scene, is_structured = large_scene.reshape(size[0], 2, -1, 2, 3).mean((1, 3)), True
        elif rng.random() < PROCESSING_PROBABILITY:
            scene, is_structured = process_scene(rng, scene), True
        channel_count = 3 if rng.random() < (0.15 if is_structured else 0.52) else 1
        parameter_seed = rng.integers(2**62)
        views = [scene, *(self._draw_neighbor_frames(scene) if rng.random() < 0.15 else ())]
        return [
            simulate_exposure(
                view,
                channel_count,
                np.random.default_rng(parameter_seed),
                rng,
                is_structured=is_structured,
                is_smooth=scene_type in SMOOTH_TYPES,
            )
            for view in views
        ]

    def _draw_crop(self, height: int, width: int, scene_type: str) -> NDArray:
        """Return a random crop of a stored image, which is mirrored if it is too small."""
        images = self.scenes[scene_type]
        source = np.rot90(images[self.rng.integers(len(images))], int(self.rng.integers(4)))
        shortfall = np.subtract((height, width, 0), source.shape).clip(0)
        if shortfall.any():
            source = np.pad(source, [(0, length) for length in shortfall], "symmetric")
        top, left = self.rng.integers(0, np.subtract(source.shape[:2], (height, width)) + 1)
        return source[top : top + height, left : left + width]

    def _draw_binned_scene(self, height: int, width: int) -> NDArray:
        """Return photographs with detail up to the Nyquist limit: binned, or only decimated."""
        rng = self.rng
        factor, scene_type = (
            int(rng.integers(2, 5)),
            draw_choice(rng, ["natural", "natural", "photograph", "texture"]),
        )
        if is_decimated := rng.random() < 0.25:
            factor, scene_type = draw_choice(rng, [(factor, scene_type), (2 * factor, "texture")])
        side = min(self.scenes[scene_type][0].shape[:2]) // factor

        def draw_tile() -> NDArray:
            crop = self._draw_crop(side * factor, side * factor, scene_type) / np.float32(255)
            cells = crop.reshape(side, factor, side, factor, 3)
            return cells[:, 0, :, 0] if is_decimated else cells.mean(axis=(1, 3))

        rows = [
            np.hstack([draw_tile() for _ in range(0, width, side)]) for _ in range(0, height, side)
        ]
        return np.vstack(rows)[:height, :width]

    def draw_scene(self, height: int, width: int, scene_type: str | None = None) -> NDArray:
        rng = self.rng
        scene_type = scene_type or _draw_weighted_key(rng, SCENE_WEIGHTS)
        if scene_type == "binned":
            return self._draw_binned_scene(height, width)
        crop_count = draw_choice(rng, [1, 2, 4]) if scene_type in ("photograph", "natural") else 1
        # Images without flat areas are the hardest, so select the most textured of several crops.
        textured_crop = max(
            (self._draw_crop(height, width, scene_type) for _ in range(crop_count)),
            key=lambda crop: np.median(abs(np.diff(crop[::4, :, 1].astype("f4")))),
        )
        scene: NDArray = textured_crop[..., rng.permutation(3)].astype(np.float32)
        if scene_type in STRUCTURED_TYPES:
            return scene
        if scene_type == "natural" or (scene_type in ("text", "texture") and rng.random() < 0.4):
            return scene / (255 if textured_crop.dtype == np.uint8 else 1)
        if scene_type == "labels":
            return noise_components.enlarge_corner(
                scene, draw_choice(rng, [1, 1, 2, 3, 6]), Image.Resampling.NEAREST
            )
        if textured_crop.dtype == np.uint8:
            scene = scene / 255
            if rng.random() < 0.3:
                scene += rng.uniform(0.2, 1) * (scene - blur_image(scene, 0.8))
        if rng.random() < 0.3:
            scene = noise_components.enlarge_corner(scene, draw_log_uniform(rng, 1.1, 4))
        elif scene_type == "texture" or (scene_type == "photograph" and rng.random() < 0.3):
            scene = blur_image(scene, rng.uniform(0.3, 0.7))
        scene = scene.clip(0, 1) ** draw_log_uniform(rng, 0.7, 1.4) * min(rng.uniform(0.3, 2), 1)
        saturation = rng.uniform(0.2, 1)
        scene = saturation * scene + (1 - saturation) * scene[..., 1:2]
        if scene_type != "smooth" and rng.random() < 0.3:  # most clean images were compressed once
            return compress_jpeg(scene, int(rng.integers(70, 99)))
        return scene

    def _draw_neighbor_frames(self, scene: NDArray) -> list[NDArray]:
        """Return neighbouring frames: static, jittering, moving, changing or unrelated."""
        rng = self.rng
        if rng.random() < 0.3:  # static texture that only the time axis separates from noise
            texture = rng.standard_normal((*scene.shape[:2], 1), np.float32)
            scene += draw_log_uniform(rng, 0.01, 0.1) * blur_image(
                texture, draw_choice(rng, [0, 0.6, 1])
            )
        motion, change = (
            draw_choice(rng, [0, 0, 0.3, 1, 5]),
            draw_choice(rng, [0, 0, 0, 0.1, 0.4, 1]),
        )
        views = []
        for _ in range(draw_choice(rng, [1, 2, 2, 4])):
            view = scene
            if motion:
                view = ndimage.shift(view, (*rng.normal(0, motion, 2), 0), order=1, mode="nearest")
            views.append(
                view + change * (self.draw_scene(*scene.shape[:2]) - view) if change else view
            )
        return [view.astype(np.float32) for view in views]


def write_examples(
    directory: Path, generator_type: type[ExampleGenerator], part_index: int
) -> Path:
    """Write one part of the examples, grouped by block count, unless it exists; return its path."""
    if not (path := directory / f"{generator_type.part_name} {part_index}.pickle").exists():
        generator = generator_type(load_training_images(directory, part_index), part_index)
        examples_by_size = defaultdict(list)
        for inputs, targets in filter(None, (generator.draw_example() for _ in range(PART_SIZE))):
            arrays = [array.astype(np.float16) for array in (*inputs, *targets)]
            examples_by_size[len(targets.strength)].append(arrays)
        groups = [
            list(map(np.array, zip(*rows, strict=True))) for rows in examples_by_size.values()
        ]
        path.write_bytes(pickle.dumps(groups))
    return path


def _draw_weighted_key(rng: Generator, weights: dict) -> Any:
    frequencies = np.array(list(weights.values()))
    return list(weights)[rng.choice(len(weights), p=frequencies / frequencies.sum())]


def _get_quantizer_step(quality: int) -> float:
    """Return the step of libjpeg's luma table at middle frequencies, for values from 0 to 1."""
    return max(MIDDLE_FREQUENCY_STEP * (2 - quality / 50), 1) / 255


def _draw_missing_mask(rng: Generator, size: NDArray) -> NDArray:
    random_values = blur_image(rng.standard_normal((*size, 1)), draw_choice(rng, [0, 0, 1.5, 8]))
    return random_values < np.quantile(random_values, rng.uniform(0.01, 0.35))


def _factorize_powers(powers: NDArray, usable: NDArray) -> tuple[NDArray, NDArray]:
    """Fit `powers` (bands, blocks) by a product; return the log strengths and the log spectrum."""
    powers, band_sizes = powers.astype(np.float64) + 1e-30, features.BAND_SIZES
    strength = band_sizes @ powers / band_sizes.sum()
    spectrum = powers[:, usable] @ strength[usable] ** -0.5 / (strength[usable] ** 0.5).sum()
    weights = band_sizes / (spectrum + 0.1)  # whitening uses every band that contains noise
    return np.log(weights @ powers / (weights @ spectrum)), np.log(spectrum)
