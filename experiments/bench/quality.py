"""PSNR on the standard sets, and the accuracy of the report's PSNR estimate."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from denoise import denoise, denoise_with_report
from denoise.core import psnr
from denoise.core.options import OPTION_CHOICES
from denoise.methods import METHODS
from denoise.noise.model import ParametricNoiseCurve
from experiments.bench.timing import print_table
from experiments.datasets import (
    add_gaussian_noise,
    add_poisson_noise,
    compute_clipped_psnr,
    load_clean_images,
)
from experiments.simulation.scenes import resize_image

SET_NAMES, PEAKS = ("set12", "bsd68", "kodak24"), (2, 10, 60)
Images = Sequence[NDArray]


def benchmark_quality(data_directory: Path) -> None:
    image_sets = {
        name: list(load_clean_images(data_directory / name).values()) for name in SET_NAMES
    }
    rows = (
        [
            effort,
            *(_measure_gaussian_psnr(images, 25, effort=effort) for images in image_sets.values()),
        ]
        for effort in OPTION_CHOICES["effort"]
    )
    print_table("Gaussian noise, σ = 25", ("Effort", *SET_NAMES), rows)
    set12 = image_sets["set12"]
    header = ("Method", "σ = 25", "σ = 50", "σ = 50, 8-bit", *(f"Peak {peak}" for peak in PEAKS))
    print_table(
        "Set12",
        (*header, "Worst flux error"),
        (_compute_method_row(set12, name) for name in METHODS),
    )


def benchmark_smooth_images(data_directory: Path) -> None:
    """Print the PSNR at σ = 25 of images with no detail at the finest scale."""
    set12 = load_clean_images(data_directory / "set12").values()
    enlarged_images = [
        resize_image(image[96:192, 96:192, None], (384, 384))[..., 0] for image in set12
    ]
    dome = 60 + 120 * np.exp(-2 * np.add.outer(*[np.linspace(-1, 1, 512) ** 2] * 2))
    noisy = add_gaussian_noise(dome, 25, 0)
    best_blur_psnr = max(
        compute_clipped_psnr(ndimage.gaussian_filter(noisy, blur_sigma), dome)
        for blur_sigma in range(8, 20)
    )

    def compute_row(effort: str) -> list[str]:
        error = denoise(noisy, sigma=25, effort=effort) - dome
        ripple = abs(error - ndimage.gaussian_filter(error, 2)).max() / 25
        psnr_gain = compute_clipped_psnr(dome + error, dome) - best_blur_psnr
        return [
            effort,
            _measure_gaussian_psnr(enlarged_images, 25, effort=effort),
            f"{psnr_gain:+.1f}",
            f"{ripple:.2f}",
        ]

    header = ("Effort", "Enlarged Set12", "A dome, over the best blur", "Its highest ripple, in σ")
    print_table("Smooth images, dB", header, map(compute_row, OPTION_CHOICES["effort"]))


def benchmark_psnr_intervals(data_directory: Path) -> None:
    images = list(load_clean_images(data_directory / "bsd68").values())
    mosaics = [
        np.hstack([image if len(image) == 321 else image.T for image in images[offset::8]])
        for offset in range(8)
    ]

    def generate_rows() -> Iterator[list[str]]:
        for sigma in (15, 25, 50):
            noisy_images = [
                add_gaussian_noise(clean, sigma, index) for index, clean in enumerate(images)
            ]
            yield [
                f"σ = {sigma}",
                *_measure_interval_coverage(images, noisy_images, ParametricNoiseCurve(sigma)),
            ]
        noisy_images = [
            _quantize_to_uint8(add_gaussian_noise(clean, 25, index))
            for index, clean in enumerate(images)
        ]
        yield [
            "σ = 25, 8-bit",
            *_measure_interval_coverage(images, noisy_images, ParametricNoiseCurve(25)),
        ]
        noisy_images = [add_gaussian_noise(clean, 25, index) for index, clean in enumerate(mosaics)]
        yield [
            "σ = 25, 8 mosaics of 1.3 MP",
            *_measure_interval_coverage(mosaics, noisy_images, ParametricNoiseCurve(25)),
        ]
        for peak in PEAKS:
            noisy_images = [
                add_poisson_noise(clean, peak, index) for index, clean in enumerate(images)
            ]
            clean_images = [clean * peak / 255 for clean in images]
            yield [
                f"Poisson, peak {peak}",
                *_measure_interval_coverage(
                    clean_images, noisy_images, ParametricNoiseCurve(gain=1)
                ),
            ]

    header = (
        "Noise",
        "Interval holds the truth",
        "Withheld",
        "Median half-width, dB",
        "Median error, dB",
    )
    print_table("The PSNR estimate on BSD68", header, generate_rows())


def _quantize_to_uint8(noisy: NDArray) -> NDArray:
    return np.clip(noisy.round(), 0, 255).astype(np.uint8)


def _measure_gaussian_psnr(
    images: Images,
    sigma: float,
    quantize: Callable[[NDArray], NDArray] = np.asarray,
    **options: Any,
) -> str:
    """Return the mean PSNR as a table cell. `quantize` is applied to each noisy input."""
    run_denoiser: Callable[[NDArray], NDArray] = partial(denoise, sigma=sigma, **options)
    psnrs = [
        compute_clipped_psnr(run_denoiser(quantize(add_gaussian_noise(clean, sigma, index))), clean)
        for index, clean in enumerate(images)
    ]
    return f"{np.mean(psnrs):.2f}"


def _compute_method_row(images: Images, method: str) -> list[str]:
    row = [method, *(_measure_gaussian_psnr(images, sigma, method=method) for sigma in (25, 50))]
    row.append(_measure_gaussian_psnr(images, 50, _quantize_to_uint8, method=method))
    flux_errors = []
    for peak in PEAKS:
        psnrs = []
        for index, clean in enumerate(images):
            noisy = add_poisson_noise(clean, peak, index)
            result = denoise(noisy, gain=1, method=method)
            psnrs.append(compute_clipped_psnr(result, clean * peak / 255, peak))
            flux_errors.append(abs(result.sum() / noisy.sum() - 1))
        row.append(f"{np.mean(psnrs):.2f}")
    return [*row, f"{max(flux_errors):.2%}"]


def _measure_interval_coverage(
    clean_images: Images, noisy_images: Images, noise_curve: ParametricNoiseCurve
) -> list[str]:
    """Return cells for the interval's coverage, omissions, median half-width and median error."""
    measurements = []
    for clean, pixels in zip(clean_images, noisy_images, strict=True):
        result, report = denoise_with_report(pixels, noise=noise_curve, peak=255)
        true_psnr = psnr.compute_psnr(np.mean((result - clean) ** 2), 255)
        if report.psnr_interval:
            lower_bound, upper_bound = report.psnr_interval
            measurements.append(
                (
                    lower_bound <= true_psnr <= upper_bound,
                    (upper_bound - lower_bound) / 2,
                    report.psnr_estimate - true_psnr,
                )
            )
    coverage_flags, half_widths, errors = np.transpose(measurements)
    return [
        f"{coverage_flags.sum():.0f} of {len(coverage_flags)}",
        f"{len(clean_images) - len(coverage_flags)}",
        f"{np.median(half_widths):.2f}",
        f"{np.median(errors):+.2f}",
    ]
