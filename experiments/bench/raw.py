"""Simulated raw frames, compared with the Anscombe transform and the reference BM3D per site."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from denoise import denoise
from denoise.core.mosaic import BAYER, QUAD_BAYER, X_TRANS, pack_sites, unpack_sites
from denoise.kernels.resources import get_available_cores
from experiments.bench.comparison import run_peer
from experiments.bench.peers import REFERENCE_PEER
from experiments.bench.timing import print_table
from experiments.datasets import compute_clipped_psnr, load_clean_images
from experiments.simulation import raw
from experiments.simulation.bursts import simulate_handheld_burst

PATTERNS = {"Bayer": BAYER, "X-Trans": X_TRANS, "Quad-Bayer": QUAD_BAYER}
INTERIOR = np.s_[8:-8, 8:-8]


def benchmark_mosaics(data_directory: Path, peer_python: Path) -> None:
    images = [
        image[58:442, 58:442] for image in load_clean_images(data_directory / "kodak24").values()
    ][1::4]

    def compute_column(gain: float, read_variance: float) -> Iterator[tuple[str, float]]:
        for name, pattern in PATTERNS.items():
            clean_mosaics = [raw.make_clean_mosaic(image, pattern) for image in images]
            noisy_mosaics = [
                raw.add_sensor_noise(clean, gain, read_variance, seed)
                for seed, clean in enumerate(clean_mosaics)
            ]
            oracle_results = [
                denoise(frame, gain=gain, sigma=read_variance**0.5, mosaic=pattern)
                for frame in noisy_mosaics
            ]
            results = {
                "noise stated": oracle_results,
                "no options": list(map(denoise, noisy_mosaics)),
            }
            if pattern == BAYER:
                results |= {
                    "BM3D on each site": _run_bm3d_per_site(
                        noisy_mosaics, gain, read_variance, peer_python
                    )
                }
                results |= {"noisy": noisy_mosaics}
            for label, estimates in results.items():
                pairs = zip(estimates, clean_mosaics, strict=True)
                psnrs = [
                    compute_clipped_psnr(estimate[INTERIOR], clean[INTERIOR], raw.WHITE_LEVEL)
                    for estimate, clean in pairs
                ]
                yield f"{name}, {label}", float(np.mean(psnrs))

    columns = [dict(compute_column(*sensor)) for sensor in raw.SENSORS.values()]
    rows = ([name, *(f"{column[name]:.2f}" for column in columns)] for name in columns[0])
    print_table("Mosaics of six Kodak images, dB", ("", *raw.SENSORS), rows)
    benchmark_bursts(data_directory)


def benchmark_bursts(data_directory: Path) -> None:
    """Print the gain in dB of joining eight Bayer frames, from a tripod and from the hand."""
    images = list(load_clean_images(data_directory / "kodak24").values())[4::12]

    def measure_gain(views: NDArray, gain: float, read_variance: float) -> float:
        clean = np.array([raw.make_clean_mosaic(view.clip(0, 255), BAYER) for view in views])
        noisy = raw.add_sensor_noise(clean, gain, read_variance, 0)
        run = partial(denoise, noisy, axes="TYX", gain=gain, sigma=read_variance**0.5, mosaic=BAYER)
        joint, independent = (
            compute_clipped_psnr(run(frames=mode), clean, raw.WHITE_LEVEL)
            for mode in ("auto", "independent")
        )
        return joint - independent

    def compute_row(name: str) -> list[str]:
        gains = [
            [measure_gain(views, *raw.SENSORS[name]) for views in (np.array([burst[0]] * 8), burst)]
            for burst in bursts
        ]
        tripod, handheld = np.mean(gains, axis=0)
        return [name, f"{tripod:.2f}", f"{handheld:.2f}", f"{handheld / tripod:.0%}"]

    bursts = [simulate_handheld_burst(image, 256) for image in images]
    print_table(
        "Raw bursts, dB gained", ("", "Tripod", "Hand-held", "Ratio"), map(compute_row, raw.SENSORS)
    )


def _run_bm3d_per_site(
    frames: list[NDArray], gain: float, read_variance: float, peer_python: Path
) -> list[NDArray]:
    """Denoise with the generalised Anscombe transform and its asymptotically unbiased inverse."""
    variance_offset = read_variance / gain**2
    stabilized_frames = [
        2 * np.sqrt(np.maximum(frame / gain + 3 / 8 + variance_offset, 0)) for frame in frames
    ]
    sites = [
        site
        for frame in stabilized_frames
        for site in np.moveaxis(pack_sites(frame[..., None], 2), 2, 0)
    ]
    denoised_sites = run_peer(REFERENCE_PEER, sites, 1, get_available_cores(), peer_python).result
    packed_frames = (
        np.dstack(denoised_sites[start : start + 4]) for start in range(0, len(denoised_sites), 4)
    )
    return [
        gain
        * (unpack_sites(packed_frame, frames[0].shape)[..., 0] ** 2 / 4 - 1 / 8 - variance_offset)
        for packed_frame in packed_frames
    ]
