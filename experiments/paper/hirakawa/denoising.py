"""PSNR against the peak count, and the PSNR gain of the higher Taylor orders."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from denoise import denoise
from experiments.datasets import add_poisson_noise, compute_clipped_psnr
from experiments.paper.hirakawa import baselines
from experiments.paper.images import crop_central_square
from experiments.paper.page import CsvTable, GrayImages, Section

PEAKS = (0.5, 1, 2, 5, 10, 30, 60, 200)
IMAGE_SIZE, MAX_IMAGE_COUNT = 512, 6
ORDERS = {"K = 0": 0, "K = 1": 1, "K = 2": 2, "exact": None}
MIN_SIGNIFICANT_GAIN_DB = 0.1
Y_TICKS_DB = (-1, -0.5, -0.2, -0.1, 0, 0.1, 0.2, 0.5, 1, 2)

_denoise_poisson = partial(denoise, gain=1)
METHODS: dict[str, Callable[[NDArray], NDArray]] = {
    "Anscombe": baselines.denoise_anscombe,
    "Haar-Fisz": baselines.denoise_haar_fisz,
    "local white": baselines.denoise_local_white,
    "sure": partial(_denoise_poisson, method="sure"),
    **{
        f"map, {name}": partial(_denoise_poisson, method="map", order=order)
        for name, order in ORDERS.items()
    },
    "sure, Fourier": partial(_denoise_poisson, method="sure", transform="fourier"),
    "map, Fourier": partial(_denoise_poisson, method="map", transform="fourier"),
    "patch": _denoise_poisson,
}


def build_peaks_section(images: GrayImages) -> Section:
    clean_images = _crop_images(images)
    psnrs_by_method = {
        name: np.array([_compute_mean_psnr(method, clean_images, peak) for peak in PEAKS])
        for name, method in METHODS.items()
    }
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    for index, (name, psnrs) in enumerate(psnrs_by_method.items()):
        axes.semilogx(
            PEAKS, psnrs - psnrs_by_method["sure"], "o-" if index < 10 else "ks-", label=name
        )
    axes.set(xlabel="peak count", ylabel="PSNR over sure (dB)")
    axes.set_xticks(PEAKS, map(str, PEAKS))
    axes.set_yscale("symlog", linthresh=0.25)
    axes.set_yticks(Y_TICKS_DB, map(str, Y_TICKS_DB))
    axes.minorticks_off()
    figure.legend(loc="outside right center")
    columns = zip(PEAKS, *psnrs_by_method.values(), strict=True)
    rows = [[f"{peak:g}", *row] for peak, *row in columns]
    text = (
        f"Mean PSNR in dB over {', '.join(islice(images, MAX_IMAGE_COUNT))}. "
        "Blocks are Walsh-Hadamard unless marked. The three baselines use the shrinkage of sure, "
        "so that only the treatment of the noise differs: Anscombe's transform with an unbiased "
        "inverse; Haar-Fisz over four shifts; and a variance taken as known in each block.\n\n"
        + " ".join(
            f"{method_name} over {baseline_name}: "
            f"{_format_range(psnrs_by_method[method_name] - psnrs_by_method[baseline_name])}."
            for method_name, baseline_name in (
                ("sure", "Anscombe"),
                ("sure", "Haar-Fisz"),
                ("sure", "local white"),
                ("map, exact", "map, K = 0"),
                ("patch", "map, exact"),
            )
        )
    )
    table = CsvTable("hirakawa-psnr", ["peak", *METHODS], rows, decimals=2)
    return Section("Hirakawa: PSNR against the peak count", text, [table], [figure])


def build_orders_section(images: GrayImages) -> Section:
    scenes = _generate_scenes(_crop_images(images)[:2])
    psnrs_by_scene = {
        name: _compute_order_psnrs(clean, noisy, noise_options)
        for name, clean, noisy, noise_options in scenes
    }
    gains = {name: psnrs[-1] - psnrs[0] for name, psnrs in psnrs_by_scene.items()}
    scenes_by_outcome = {
        "gains on": [name for name, gain in gains.items() if gain >= MIN_SIGNIFICANT_GAIN_DB],
        f"is within {MIN_SIGNIFICANT_GAIN_DB} dB on": [
            name for name, gain in gains.items() if abs(gain) < MIN_SIGNIFICANT_GAIN_DB
        ],
        "loses on": [name for name, gain in gains.items() if gain <= -MIN_SIGNIFICANT_GAIN_DB],
    }
    text = (
        "The PSNR of map at K = 0, and what each order adds to it, in dB. K = 0 is white noise in "
        "each block. The higher orders matter only where h changes much inside a block, and a "
        "Taylor series fails where it changes most, as around a star.\n\n"
        + " ".join(
            f"The exact likelihood {outcome}: {'; '.join(names)}."
            for outcome, names in scenes_by_outcome.items()
            if names
        )
    )
    rows = [[name, psnrs[0], *(psnrs[1:] - psnrs[0])] for name, psnrs in psnrs_by_scene.items()]
    table = CsvTable("hirakawa-orders", ["scene", *ORDERS], rows, decimals=2)
    return Section("Hirakawa: where the higher orders gain", text, [table])


def _crop_images(images: GrayImages) -> list[NDArray]:
    size_multiple = 2**baselines.FISZ_LEVEL_COUNT
    selected_images = islice(images.values(), MAX_IMAGE_COUNT)
    return [
        crop_central_square(image, min(IMAGE_SIZE, *image.shape) // size_multiple * size_multiple)
        for image in selected_images
    ]


def _compute_mean_psnr(
    method: Callable[[NDArray], NDArray], clean_images: Sequence, peak: float
) -> float:
    psnrs = [
        compute_clipped_psnr(
            method(add_poisson_noise(clean, peak, index)), clean * peak / 255, peak
        )
        for index, clean in enumerate(clean_images)
    ]
    return float(np.mean(psnrs))


def _format_range(differences: NDArray) -> str:
    return f"{differences.min():+z.2f} to {differences.max():+z.2f} dB"


def _generate_scenes(
    clean_images: Sequence[NDArray],
) -> Iterator[tuple[str, NDArray, NDArray, dict]]:
    """Yield each scene's name, its clean and noisy pixels, and the noise options of `denoise`."""
    rng = np.random.default_rng(0)
    photographs = np.hstack([crop_central_square(image, IMAGE_SIZE) for image in clean_images])
    rows, columns = np.indices((IMAGE_SIZE, IMAGE_SIZE))
    shapes = np.sin(columns / 9 + rows / 23) * np.sin(rows / 11) > 0.3
    stars = np.zeros((IMAGE_SIZE, IMAGE_SIZE))
    stars[tuple(rng.integers(IMAGE_SIZE, size=(2, 300)))] = 10 ** rng.uniform(1.5, 3.5, 300)
    photon_scenes = {
        **{f"photographs at peak {peak}": photographs * peak / 255 for peak in (0.3, 2, 30)},
        "shapes of 100 counts on 1": 1 + 99.0 * shapes,
        "stars on a sky of 0.3 counts": 0.3 + gaussian_filter(stars, 1.2),
    }
    for name, clean in photon_scenes.items():
        yield name, clean, rng.poisson(clean), {"gain": 1}
    white_noise = rng.standard_normal(photographs.shape)
    for speckle in (0.3, 0.8):
        noisy = photographs * (1 + speckle * white_noise)
        yield f"photographs with speckle {speckle}", photographs, noisy, {"speckle": speckle}
    yield (
        "photographs with Gaussian noise",
        photographs,
        photographs + 25 * white_noise,
        {"sigma": 25},
    )


def _compute_order_psnrs(clean: NDArray, noisy: NDArray, noise_options: dict) -> NDArray:
    results = (
        denoise(noisy, method="map", order=order, **noise_options) for order in ORDERS.values()
    )
    return np.array([compute_clipped_psnr(result, clean, clean.max()) for result in results])
