"""What stains keep when they are denoised, and how often photographs are taken for stains."""

from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np

from denoise import denoise
from denoise.core.arrays import from_array
from denoise.core.channel_detection import detect_channel_layout
from experiments import datasets
from experiments.bench.timing import print_table
from experiments.simulation.stains import measure_spots, simulate_stains

SPOT_AMPLITUDES = (2, 3, 5, 10)  # in units of σ
MODES = {"As colour": True, "Default": None}
MICROSCOPES = ("Confocal", "TwoPhoton", "WideField")
PHOTOGRAPH_SIGMAS = (5, 25, 50)


def benchmark_channels(data_directory: Path) -> None:
    print_table(
        "Spots in one of three stains",
        [
            "Peak, σ",
            *(f"{mode}: {figure}" for mode in MODES for figure in ("kept", "in other stains")),
        ],
        _generate_spot_rows(),
    )
    print_table(
        "FMD's three stains as one array, dB",
        ["Microscope", *MODES],
        _generate_microscope_rows(data_directory / "fmd"),
    )
    print_table(
        "Photographs that are taken for stains",
        ["Set", "Count"],
        _generate_photograph_rows(data_directory),
    )


def _generate_spot_rows() -> Iterator[list[object]]:
    for amplitude in SPOT_AMPLITUDES:
        stains = simulate_stains(amplitude)
        noisy = datasets.add_gaussian_noise(stains.clean, 1, 0)
        row: list[object] = [amplitude]
        for colour in MODES.values():
            errors = measure_spots(denoise(noisy, channel_axis=0, colour=colour), stains)
            row += [f"{1 + errors[0]:.0%}", f"{errors[1:].max():+.0%}"]
        yield row


def _generate_microscope_rows(directory: Path) -> Iterator[list[object]]:
    for microscope in MICROSCOPES:
        noisy, clean = (
            np.dstack(
                [
                    imagecodecs.imread(directory / f"{microscope}_BPAE_{stain}_{role}.png")
                    for stain in "RGB"
                ]
            )
            for role in ("1_noisy", "truth")
        )
        results = (denoise(noisy, colour=colour) for colour in MODES.values())
        yield [
            microscope,
            *(f"{datasets.compute_clipped_psnr(result, clean):.2f}" for result in results),
        ]


def _generate_photograph_rows(data_directory: Path) -> Iterator[list[object]]:
    clean_images = datasets.load_clean_images(data_directory / "kodak24").values()
    image_sets = {
        f"Kodak, σ = {', '.join(map(str, PHOTOGRAPH_SIGMAS))}": (
            datasets.add_gaussian_noise(clean, sigma, index)
            for sigma in PHOTOGRAPH_SIGMAS
            for index, clean in enumerate(clean_images)
        ),
        **{
            name: (noisy for noisy, _ in datasets.load_real_pairs(data_directory / name))
            for name in ("cc15", "sidd")
        },
    }
    for name, images in image_sets.items():
        layouts = [detect_channel_layout(from_array(image, "YXS")) for image in images]
        yield [name, f"{sum(image.has_independent_colors for image in layouts)} of {len(layouts)}"]
