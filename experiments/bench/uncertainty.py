"""The calibration and the cost of the uncertainty map and of the PSNR estimate."""

import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from denoise import denoise_with_report
from denoise.core.psnr import compute_psnr
from experiments.bench.timing import print_table
from experiments.datasets import (
    add_gaussian_noise,
    add_poisson_noise,
    load_clean_images,
    load_real_pairs,
)
from experiments.simulation import raw, series

SIGMAS, PEAKS = (10, 25, 50), (4, 30, 120)  # the images of a set take these in turn
STACKS = {"carphone": "TYX", "traffic": "TYX", "colin": "ZYX", "jasper": "EYX"}
DIFFUSION_SIGMAS = (10, 30)


class Case(NamedTuple):
    noisy: NDArray
    clean: NDArray
    keywords: dict[str, Any]


def _add_white_noise(images: Iterable[NDArray]) -> Iterator[Case]:
    for index, clean in enumerate(images):
        yield Case(add_gaussian_noise(clean, SIGMAS[index % 3], index), clean, {})


def _add_photon_noise(images: Iterable[NDArray]) -> Iterator[Case]:
    for index, clean in enumerate(images):
        peak = PEAKS[index % 3]
        yield Case(add_poisson_noise(clean, peak, index), clean * peak / 255, {})


def _generate_mosaics(photographs: Iterable[NDArray]) -> Iterator[Case]:
    for index, photograph in enumerate(photographs):
        clean, sensor = (
            raw.make_clean_mosaic(photograph, "RGGB"),
            list(raw.SENSORS.values())[index % 2],
        )
        yield Case(raw.add_sensor_noise(clean, *sensor, index), clean, {"mosaic": "RGGB"})


def _generate_stacks(directory: Path) -> Iterator[Case]:
    for name, axes in STACKS.items():
        clean = np.load(directory / f"{name}.npz")["clean"]
        yield Case(add_gaussian_noise(clean, 20, 0), clean, {"axes": axes})
    for name in ("calcium", "calcium_moving"):
        clean = np.load(directory / f"{name}.npz")["clean"]
        yield Case(add_poisson_noise(clean, 255, 0), clean, {"axes": "TYX"})


def _generate_series(directory: Path) -> Iterator[Case]:
    clean = np.load(directory / "diffusion.npz")["clean"]
    for sigma in DIFFUSION_SIGMAS:
        yield Case(series.add_rician_noise(clean, sigma), clean, {"axes": "XYZT"})


def _match_reference(noisy: NDArray, reference: NDArray) -> Case:
    """Fit a gain, an offset and a subpixel shift that take the grey `reference` to `noisy`."""
    smooth = ndimage.gaussian_filter(reference.astype(float), 1)
    design = np.dstack([smooth, np.ones_like(smooth), *np.gradient(smooth)]).reshape(
        smooth.size, -1
    )
    differences = np.subtract(noisy, reference, dtype=float).ravel()
    correction = design @ np.linalg.lstsq(design, differences)[0]
    return Case(noisy, reference + correction.reshape(smooth.shape), {})


def _list_case_sets(data_directory: Path) -> dict[str, Iterable[Case]]:
    bsd68, set12, kodak24 = (
        list(load_clean_images(data_directory / name).values())
        for name in ("bsd68", "set12", "kodak24")
    )
    case_sets: dict[str, Iterable[Case]] = {
        "BSD68, white": _add_white_noise(bsd68),
        "Set12, white": _add_white_noise(set12),
        "Kodak, white": _add_white_noise(kodak24[::2]),
        "Set12, photons": _add_photon_noise(set12),
        "Kodak, mosaics": _generate_mosaics(kodak24[::2]),
    }
    if (volumes := data_directory / "volumes").is_dir():
        case_sets |= {"Stacks": _generate_stacks(volumes), "Diffusion": _generate_series(volumes)}
    case_sets |= {
        name: (Case(noisy, clean, {}) for noisy, clean in load_real_pairs(data_directory / name))
        for name in ("sidd", "cc15", "fmd")
    }
    matched_cases = itertools.starmap(_match_reference, load_real_pairs(data_directory / "fmd"))
    return case_sets | {"fmd, references matched": matched_cases}


def _compute_calibration_row(name: str, cases: Iterable[Case]) -> list[str]:
    coverages, rows = [], []
    for noisy, clean, keywords in cases:
        result = denoise_with_report(noisy, uncertainty=True, peak=255, **keywords)
        errors, is_valid = result.image - clean, np.isfinite(result.uncertainty)
        coverages.append(np.mean((abs(errors) <= 1.96 * result.uncertainty)[is_valid]))
        if interval := result.report.psnr_interval:
            psnr, (low, high) = compute_psnr(np.mean(errors**2), 255), interval
            rows.append((abs(result.report.psnr_estimate - psnr), low <= psnr <= high, high - low))
    deviations, is_covered, widths = np.transpose(rows)
    hit_counts = (np.sum(deviations <= 1), np.sum(deviations <= 2), is_covered.sum())
    return [
        name,
        f"{np.mean(coverages):.1%}",
        f"{len(rows)} of {len(coverages)}",
        *(f"{count / len(coverages):.0%}" for count in hit_counts),
        f"{np.median(widths) / 2:.1f}",
    ]


def benchmark_calibration(data_directory: Path) -> None:
    header = [
        *("Set", "Samples within 1.96 errors", "Estimated", "Within 1 dB", "Within 2 dB"),
        *("Interval holds", "Median half-width, dB"),
    ]
    rows = (_compute_calibration_row(*item) for item in _list_case_sets(data_directory).items())
    print_table("Uncertainty and estimated PSNR, with the noise measured", header, rows)


def benchmark_estimate_cost(data_directory: Path) -> None:
    gray = load_clean_images(data_directory / "set12")["08"]
    movie = np.array([gray[:384, shift : shift + 384] for shift in range(48)])

    def measure_seconds(noisy: NDArray, **keywords: Any) -> float:
        start = time.process_time()
        denoise_with_report(noisy, axes="TYX"[-noisy.ndim :], threads=1, **keywords)
        return time.process_time() - start

    def generate_rows() -> Iterator[list[str]]:
        for name, clean in {"9 megapixels": np.tile(gray, (6, 6)), "Movie": movie}.items():
            noisy = add_gaussian_noise(clean, 20, 0).astype(np.float32)
            for source, sigma in (("measured", None), ("stated", 20)):
                measure_seconds(noisy[..., :64, :64], sigma=sigma, effort="fast")
                base, estimated, mapped = (
                    measure_seconds(
                        noisy,
                        sigma=sigma,
                        effort="fast",
                        estimate=estimate,
                        uncertainty=uncertainty,
                    )
                    for estimate, uncertainty in ((False, False), (True, False), (False, True))
                )
                yield [
                    name,
                    source,
                    f"{base:.1f}",
                    *(f"{1 - base / seconds:.0%}" for seconds in (estimated, mapped)),
                ]

    header = ["Input", "Noise", "Seconds without", "PSNR estimate", "Uncertainty"]
    print_table("Fraction of a run at `fast`, on one thread", header, generate_rows())
