"""The PSNR lost by estimating the noise, for every type of scene and of noise.

The command is run with no options. The `held-out` cases use separate seeds and photographs, and
nothing may be tuned on them.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise import denoise, denoise_with_report
from experiments.bench.timing import print_table
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr, load_clean_images
from experiments.simulation.cases import CASE_FACTORIES, NoiseCase
from experiments.simulation.scenes import SCENE_GENERATORS, draw_log_uniform

SCENE_TYPES = (
    "photograph",
    "photograph",
    "photograph",
    "fibres",
    "leaves",
    "tissue",
    "cells",
    "sky",
    "text",
    "terrain",
    "smooth",
)
DEGRADATION_THRESHOLD_DB = 0.5  # a result this far below the input's PSNR counts as degraded
MAX_SCENE_SIZE = 1000  # pixels per side


class CaseResult(NamedTuple):
    scene_name: str
    regret: float  # PSNR with the true noise parameters minus blind PSNR, in dB
    gain: float  # blind PSNR minus the input's PSNR, in dB
    is_covered: bool | None  # whether the report's interval, if any, contains the true PSNR


def benchmark_blind_denoising(data_directory: Path, *, held_out: bool = True) -> None:
    results_by_noise_type = {
        noise_type: list(evaluate_noise_type(data_directory, noise_type, held_out))
        for noise_type in CASE_FACTORIES
    }
    results_by_noise_type["all"] = [
        result for case_results in results_by_noise_type.values() for result in case_results
    ]

    def format_row(noise_type: str, case_results: list[CaseResult]) -> list[str]:
        worst_result, coverage_flags = (
            max(case_results, key=lambda result: result.regret),
            [result.is_covered for result in case_results if result.is_covered is not None],
        )
        return [
            noise_type,
            f"{np.mean([result.regret for result in case_results]):z.2f}",
            f"{np.mean([result.gain < -DEGRADATION_THRESHOLD_DB for result in case_results]):.0%}",
            f"{worst_result.regret:z.1f} ({worst_result.scene_name})",
            f"{min(result.gain for result in case_results):z.1f}",
            f"{sum(coverage_flags)} of {len(coverage_flags)}",
        ]

    header = ("Noise", "Mean regret", "Made worse", "Worst regret", "Least gain", "Interval holds")
    split_name = "held-out" if held_out else "development"
    print_table(
        f"{len(results_by_noise_type['all'])} {split_name} cases, dB",
        header,
        (format_row(*pair) for pair in results_by_noise_type.items()),
    )


def benchmark_corner_crops(data_directory: Path) -> None:
    """Print the regret on BSD68's top-left and bottom-right crops, with weak noise, in 8 bits."""
    images = load_clean_images(data_directory / "bsd68").values()
    crops = [
        (index, crop)
        for index, image in enumerate(images)
        for crop in (image[:160, :160], image[-160:, -160:])
    ]

    def compute_row(sigma: float) -> list[str]:
        psnrs = []
        for index, clean in crops:
            noisy = add_gaussian_noise(clean, sigma, index).round().clip(0, 255).astype(np.uint8)
            psnrs.append(
                [
                    compute_clipped_psnr(image, clean)
                    for image in (noisy, denoise(noisy, sigma=sigma), denoise(noisy))
                ]
            )
        noisy_psnr, oracle_psnr, blind_psnr = np.transpose(psnrs)
        return [
            f"{sigma}",
            f"{np.mean(oracle_psnr - blind_psnr):.2f}",
            f"{np.mean(blind_psnr < noisy_psnr - DEGRADATION_THRESHOLD_DB):.1%}",
            f"{min(blind_psnr - noisy_psnr):.1f}",
        ]

    print_table(
        "BSD68's corners, dB",
        ("σ", "Mean regret", "Made worse", "Least gain"),
        map(compute_row, (3, 12)),
    )


def evaluate_noise_type(
    data_directory: Path, noise_type: str, held_out: bool
) -> Iterator[CaseResult]:
    for scene_name, case in generate_cases(data_directory, noise_type, held_out):
        result, report = denoise_with_report(case.noisy, axes=case.axes, peak=255)
        noisy_psnr, oracle_psnr, blind_psnr = (
            10 * np.log10(255**2 / np.mean((image - case.clean) ** 2))
            for image in (case.noisy, case.run_oracle(), result)
        )
        interval = report.score.interval
        yield CaseResult(
            scene_name,
            oracle_psnr - blind_psnr,
            blind_psnr - noisy_psnr,
            interval and bool(interval[0] <= blind_psnr <= interval[1]),
        )


def generate_cases(
    data_directory: Path, noise_type: str, held_out: bool
) -> Iterator[tuple[str, NoiseCase]]:
    """Yield a label and a noisy case for each entry of SCENE_TYPES."""
    directory = (
        data_directory / "kodak24"
        if (data_directory / "kodak24").is_dir()
        else Path("sample_images")
    )
    photographs = list(load_clean_images(directory).values())[held_out::2]
    for index, scene_type in enumerate(SCENE_TYPES):
        rng = np.random.default_rng([held_out, list(CASE_FACTORIES).index(noise_type), index])
        size = round(draw_log_uniform(rng, 100, MAX_SCENE_SIZE if rng.random() < 0.25 else 400))
        if scene_type == "photograph":
            scene = _crop_randomly(rng, photographs[rng.integers(len(photographs))], size)
        else:
            scene = 255 * SCENE_GENERATORS[scene_type](rng, size).astype(np.float64)
        yield f"{scene_type}, {len(scene)} px", CASE_FACTORIES[noise_type](rng, scene)


def _crop_randomly(rng: np.random.Generator, image: NDArray, size: int) -> NDArray:
    """Return a random three-channel crop of `image`, at most `size` pixels per side."""
    top, left = (rng.integers(max(length - size, 0) + 1) for length in image.shape[:2])
    return np.atleast_3d(image[top : top + size, left : left + size]) * np.ones(3)
