"""Blind denoising of real noise, white noise, clean images and stars, and its run time."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from denoise import denoise, estimate_noise
from denoise.core.options import OPTION_CHOICES
from experiments.bench.timing import print_table, time_call
from experiments.datasets import (
    add_gaussian_noise,
    add_poisson_noise,
    compute_clipped_psnr,
    load_clean_images,
    load_real_pairs,
)

SKY_SIZE, STAR_SPACING, STAR_FWHM = 768, 32, 3.0  # pixels
APERTURE_RADIUS = 1.5 * STAR_FWHM  # pixels
SKY_INTENSITY = 400  # photons, so the standard deviation is 20


def benchmark_real_noise(data_directory: Path) -> None:
    def compute_row(set_name: str) -> list[str]:
        pairs = list(load_real_pairs(data_directory / set_name))
        noisy_psnrs = np.array([compute_clipped_psnr(*pair) for pair in pairs])
        psnrs_by_effort = {
            effort: [
                compute_clipped_psnr(denoise(noisy, effort=effort).round(), truth)
                for noisy, truth in pairs
            ]
            for effort in OPTION_CHOICES["effort"]
        }
        metrics = (
            noisy_psnrs.mean(),
            *map(np.mean, psnrs_by_effort.values()),
            min(psnrs_by_effort["normal"] - noisy_psnrs),
        )
        return [set_name, *map("{:.2f}".format, metrics)]

    set_names = [
        set_name
        for set_name in ("cc15", "polyu", "sidd", "fmd", "camera")
        if (data_directory / set_name).is_dir()
    ]
    print_table(
        "Real noise, dB",
        ("Set", "Noisy", *OPTION_CHOICES["effort"], "Least gain at normal"),
        map(compute_row, set_names),
    )


def benchmark_white_noise(data_directory: Path) -> None:
    def compute_row(
        label: str, set_name: str, add_noise: Callable, peak: float, **noise_options: float
    ) -> list[str]:
        psnrs = []
        for index, image in enumerate(load_clean_images(data_directory / set_name).values()):
            noisy = add_noise(image, image_index=index)
            results = denoise(noisy, **noise_options), denoise(noisy)  # type: ignore[arg-type]
            psnrs.append(
                [compute_clipped_psnr(result, image * peak / 255, peak) for result in results]
            )
        oracle_psnr, blind_psnr = np.mean(psnrs, axis=0)
        return [
            f"{set_name}, {label}",
            *(f"{value:z.2f}" for value in (oracle_psnr, blind_psnr, oracle_psnr - blind_psnr)),
        ]

    def generate_rows() -> Iterator[list[str]]:
        for sigma in (5, 15, 25, 50):
            yield compute_row(
                f"σ = {sigma}", "bsd68", partial(add_gaussian_noise, sigma=sigma), 255, sigma=sigma
            )
        for peak in (1, 4, 30, 120):
            yield compute_row(
                f"Poisson, peak {peak}",
                "set12",
                partial(add_poisson_noise, peak=peak),
                peak,
                gain=1,
            )

    print_table(
        "Known and estimated noise, dB", ("Images", "Known", "Estimated", "Loss"), generate_rows()
    )


def benchmark_clean_images(data_directory: Path) -> None:
    def compute_row(set_name: str) -> list[str]:
        # The mean squared error is floored at 1/12, the variance of rounding to integers.
        psnrs = [
            10 * np.log10(255**2 / max(np.mean((denoise(image) - image) ** 2), 1 / 12))
            for image in load_clean_images(data_directory / set_name).values()
        ]
        return [set_name, f"{np.mean(psnrs):.1f}", f"{min(psnrs):.1f}"]

    print_table(
        "Clean images, dB", ("Set", "Mean", "Worst"), map(compute_row, ("bsd68", "kodak24"))
    )


def benchmark_star_field(_: Path) -> None:
    header = ("Stars' peak", "Aperture flux kept", "Highest point away from a star")
    print_table("A simulated sky", header, map(_compute_photometry_row, (10, 5)))
    noise = np.random.default_rng(0).standard_normal((512, 512))
    images = {"white": noise, "blurred by 0.8 pixels": ndimage.gaussian_filter(noise, 0.8)}
    rows = ([name, f"{denoise(image).std() / image.std():.1%}"] for name, image in images.items())
    print_table("Pure noise", ("Noise", "Residual standard deviation"), rows)


def benchmark_estimation_time(data_directory: Path) -> None:
    def compute_row(name: str, image: NDArray, effort: str) -> list[str]:
        run_denoiser = partial(
            denoise, image, noise=estimate_noise(image), effort=effort, threads=1
        )
        run_denoiser()
        estimation_seconds = time_call(partial(estimate_noise, image, threads=1)).seconds
        denoising_seconds = time_call(run_denoiser).seconds
        return [
            name,
            f"{estimation_seconds:.3f}",
            f"{denoising_seconds:.3f}",
            f"{estimation_seconds / (estimation_seconds + denoising_seconds):.0%}",
        ]

    photo, _ = next(load_real_pairs(data_directory / "cc15"))
    gray_image = add_gaussian_noise(load_clean_images(data_directory / "set12")["08"], 25, 0)
    color_image = add_gaussian_noise(
        next(iter(load_clean_images(data_directory / "kodak24").values())), 25, 0
    )
    cases = [
        ("512×512 grey, white noise, normal", gray_image, "normal"),
        ("500×500 colour, white noise, normal", color_image, "normal"),
        ("512×512 photograph, normal", photo, "normal"),
        ("25-megapixel photograph, normal", np.tile(photo, (8, 12, 1)), "normal"),
    ]
    header = ("Image and effort", "Estimation", "Denoising", "Estimation fraction")
    print_table("Seconds on one thread", header, (compute_row(*case) for case in cases))


def _compute_photometry_row(peak_snr: int) -> list[str]:
    """Return the row for stars of amplitude `peak_snr`·σ on a jittered grid, with Poisson noise."""
    rng, sigma, grid_size = (
        np.random.default_rng(peak_snr),
        SKY_INTENSITY**0.5,
        SKY_SIZE // STAR_SPACING,
    )
    centers = STAR_SPACING / 2 + rng.uniform(-4, 4, (2, grid_size, grid_size))
    cell_coordinates = np.indices((SKY_SIZE, SKY_SIZE)) % STAR_SPACING
    distance = np.hypot(
        *(cell_coordinates - centers.repeat(STAR_SPACING, 1).repeat(STAR_SPACING, 2))
    )
    stars = peak_snr * sigma * 0.5 ** ((2 * distance / STAR_FWHM) ** 2)
    result = denoise(rng.poisson(SKY_INTENSITY + stars)) - SKY_INTENSITY
    aperture_mask, background_mask = distance <= APERTURE_RADIUS, distance > 2 * APERTURE_RADIUS
    aperture_flux = (result[aperture_mask] - result[background_mask].mean()).sum()
    flux_ratio = aperture_flux / stars[aperture_mask].sum()
    return [f"{peak_snr}σ", f"{flux_ratio:.1%}", f"{result[background_mask].max() / sigma:.1f}σ"]
