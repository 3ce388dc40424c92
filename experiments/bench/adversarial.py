"""A seeded search for the inputs on which noise estimation does the most harm or the least good."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage, signal

from denoise import DenoiseWarning, NoiseModel, denoise
from denoise.noise.model import ParametricNoiseCurve
from experiments.bench.timing import print_table
from experiments.datasets import load_clean_images
from experiments.simulation.camera import compress_jpeg
from experiments.simulation.choice import draw_choice
from experiments.simulation.scenes import SCENE_GENERATORS, draw_log_uniform
from experiments.simulation.structured_scenes import HELD_OUT_SCENES, STRUCTURED_SCENES

RANDOM_TRIAL_COUNT, MUTATION_COUNT = 24, 12  # per family, and per family and objective
SIGMA_RANGE, SIZE_RANGE = (0.5, 30), (48, 256)
HARM_DB = 1.0  # a result this far below its input is made worse
FITTED_FAMILIES = ("fibres", "tissue", "cells", "sky", "text", "terrain")
type SceneGenerator = Callable[[Generator, int], NDArray]
# The clean image, the noisy image, and the true noise if a model can state it.
type Exposure = tuple[NDArray, NDArray, NoiseModel | None]


class Trial(NamedTuple):
    chain: str
    sigma: float
    size: int
    seed: int

    def __str__(self) -> str:
        return f"{self.chain}, σ {self.sigma:.2g}, {self.size} px"


class Outcome(NamedTuple):
    trial: Trial
    harm: float  # dB by which the result is worse than its input
    regret: float  # dB by which it is worse than with the true noise stated


def _add_white_noise(rng: Generator, scene: NDArray, sigma: float) -> Exposure:
    return scene, rng.normal(scene, sigma), NoiseModel.from_parameters(sigma=sigma)


def _filter_noise(rng: Generator, scene: NDArray, sigma: float, taps: NDArray) -> Exposure:
    """Pass the scene and its noise through the filter `taps`."""
    clean, noisy = (ndimage.convolve(array, taps) for array in (scene, rng.normal(scene, sigma)))
    energy = np.sum(taps**2)
    curve = ParametricNoiseCurve(sigma * float(energy) ** 0.5)
    return clean, noisy, NoiseModel((curve,), signal.correlate(taps, taps)[None] / energy)


def _count_photons(rng: Generator, scene: NDArray, sigma: float) -> Exposure:
    clean = (scene.clip(0) + 1) * 128 / sigma**2
    return clean, rng.poisson(clean).astype(float), NoiseModel.from_parameters(gain=1)


def _compress(rng: Generator, scene: NDArray, sigma: float) -> Exposure:
    scene = scene.clip(0, 255)
    noisy = np.dstack([rng.normal(scene, sigma) / 255] * 3)
    return scene, 255 * compress_jpeg(noisy, int(rng.integers(70, 98)))[..., 1], None


def _bin_pixels(scene: NDArray, factor: int) -> NDArray:
    side = min(scene.shape) // factor
    return scene[: side * factor, : side * factor].reshape(side, factor, side, factor).mean((1, 3))


def _halftone(scene: NDArray) -> NDArray:
    thresholds = (
        np.array([[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]]) + 0.5
    ) * 16
    is_paper = scene > thresholds[*np.indices(scene.shape) % 4]
    return ndimage.gaussian_filter(30 + 190.0 * is_paper, 0.6)


_SHARPENING_TAPS = np.array([[0, -0.3, 0], [-0.3, 2.2, -0.3], [0, -0.3, 0]])
_FILTER_TAPS = np.array([-0.04, 0.25, 0.58, 0.25, -0.04])
_RECONSTRUCTION_TAPS = np.outer(_FILTER_TAPS, _FILTER_TAPS)
CHAINS: dict[str, Callable[[Generator, NDArray, float], Exposure]] = {
    "plain": _add_white_noise,
    "binned": lambda rng, scene, sigma: _add_white_noise(rng, _bin_pixels(scene, 2), sigma),
    "strip": lambda rng, scene, sigma: _add_white_noise(rng, scene[: rng.integers(4, 24)], sigma),
    "halftoned": lambda rng, scene, sigma: _add_white_noise(rng, _halftone(scene), sigma),
    "sharpened": lambda rng, scene, sigma: _filter_noise(rng, scene, sigma, _SHARPENING_TAPS),
    "reconstructed": lambda rng, scene, sigma: _filter_noise(
        rng, scene, sigma, _RECONSTRUCTION_TAPS
    ),
    "photon counts": _count_photons,
    "JPEG": _compress,
}


def _measure_gain(clean: NDArray, noisy: NDArray, noise: NoiseModel | None = None) -> float:
    with warnings.catch_warnings(action="ignore", category=DenoiseWarning):
        errors = [np.mean((image - clean) ** 2) for image in (noisy, denoise(noisy, noise=noise))]
    return float(10 * np.log10(errors[0] / errors[1]))


def run_trial(generate_scene: SceneGenerator, trial: Trial) -> Outcome:
    rng = np.random.default_rng(trial.seed)
    scene = 255 * generate_scene(rng, trial.size)[..., 1].astype(float)
    clean, noisy, true_noise = CHAINS[trial.chain](rng, scene, trial.sigma)
    gain = _measure_gain(clean, noisy)
    best_gain = _measure_gain(clean, noisy, true_noise) if true_noise else 0
    return Outcome(trial, -gain, max(best_gain, 0) - gain)


def search_family(generate_scene: SceneGenerator, rng: Generator) -> list[Outcome]:
    """Return the outcomes of random trials, and then those of mutations of the worst so far."""
    outcomes = []
    for index in range(RANDOM_TRIAL_COUNT):
        sigma, size = draw_log_uniform(rng, *SIGMA_RANGE), int(draw_log_uniform(rng, *SIZE_RANGE))
        trial = Trial(list(CHAINS)[index % len(CHAINS)], sigma, size, int(rng.integers(2**32)))
        outcomes.append(run_trial(generate_scene, trial))
    for objective in ("harm", "regret") * MUTATION_COUNT:
        worst = max(outcomes, key=lambda outcome: getattr(outcome, objective)).trial
        mutated = Trial(
            draw_choice(rng, [worst.chain, worst.chain, draw_choice(rng, list(CHAINS))]),
            float(np.clip(worst.sigma * rng.lognormal(0, 0.5), *SIGMA_RANGE)),
            int(
                draw_choice(
                    rng, [worst.size, np.clip(worst.size * rng.lognormal(0, 0.3), *SIZE_RANGE)]
                )
            ),
            draw_choice(rng, [worst.seed, worst.seed, int(rng.integers(2**32))]),
        )
        outcomes.append(run_trial(generate_scene, mutated))
    return outcomes


def benchmark_adversarial(data_directory: Path) -> None:
    photographs = list(load_clean_images(data_directory / "bsd68").values())

    def crop_photograph(rng: Generator, size: int) -> NDArray:
        photograph = draw_choice(rng, photographs)
        top, left = rng.integers(np.subtract(photograph.shape, size))
        return np.dstack([photograph[top : top + size, left : left + size] / 255] * 3)

    families_by_title: dict[str, dict[str, SceneGenerator]] = {
        "Families kept out of the fit": {**HELD_OUT_SCENES, "BSD68": crop_photograph},
        "Families in the fit": {
            **STRUCTURED_SCENES,
            **{name: SCENE_GENERATORS[name] for name in FITTED_FAMILIES},
        },
    }

    def compute_row(name: str, generate_scene: SceneGenerator) -> list[str]:
        outcomes = search_family(generate_scene, np.random.default_rng(list(name.encode())))
        unbiased = outcomes[:RANDOM_TRIAL_COUNT]
        most_harmed = max(outcomes, key=lambda outcome: outcome.harm)
        most_regretted = max(outcomes, key=lambda outcome: outcome.regret)
        return [
            name,
            f"{np.mean([outcome.harm > HARM_DB for outcome in unbiased]):.0%}",
            f"{np.median([outcome.regret for outcome in unbiased]):z.1f}",
            f"{most_harmed.harm:z.1f} ({most_harmed.trial})",
            f"{most_regretted.regret:z.1f} ({most_regretted.trial})",
        ]

    header = ("Family", "Made worse", "Median regret", "Worst harm", "Worst regret")
    for title, families in families_by_title.items():
        print_table(f"{title}, dB", header, (compute_row(*pair) for pair in families.items()))


def benchmark_faint_noise(data_directory: Path) -> None:
    """Print how often BSD68 is made worse where its texture is far stronger than the noise."""
    photographs = list(load_clean_images(data_directory / "bsd68").values())
    exposures: dict[str, Callable[[Generator, NDArray], Exposure]] = {
        "binned 4 × 4, σ = 1": lambda rng, scene: _add_white_noise(rng, _bin_pixels(scene, 4), 1),
        "15 rows, σ = 2": lambda rng, scene: _add_white_noise(rng, scene[150:165], 2),
        "50,000 photons": lambda rng, scene: _count_photons(rng, scene[50:306, 50:306], 0.8),
    }

    def compute_row(name: str) -> list[str]:
        gains = [
            _measure_gain(*exposures[name](np.random.default_rng(0), scene.astype(float))[:2])
            for scene in photographs
        ]
        harmed_fraction = np.mean(np.less(gains, -HARM_DB))
        return [name, f"{harmed_fraction:.1%}", f"{min(gains):z.1f}", f"{np.mean(gains):z.2f}"]

    header = ("Input", "Made worse", "Least gain", "Mean gain")
    print_table("BSD68 with faint noise, dB", header, map(compute_row, exposures))
