"""PSNR and time of each effort level and of the peers, measured in the same run."""

import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from denoise import denoise
from denoise.core.options import OPTION_CHOICES
from denoise.kernels.resources import get_available_cores
from experiments.bench.peers import COLOR_PEERS, PEERS, REFERENCE_PEER
from experiments.bench.timing import TimedResult, measure_in_rounds, print_table, time_image_set
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr

SIGMA, SWEEP_SIGMAS = 25, (5, 15, 50, 75)


class DenoiserResult(NamedTuple):
    name: str
    psnr: float
    single_thread_seconds: float  # per megapixel
    all_threads_seconds: float  # per megapixel, with one thread per core


def compare_on_gray_images(images: Sequence[NDArray], peer_python: Path, plot_path: Path) -> None:
    """Print the table for grayscale images at σ = 25, and save its plot to `plot_path`."""
    noisy_images = _make_noisy_images(images, SIGMA)
    megapixels = sum(image.size for image in images) / 1e6
    names, thread_counts = (*OPTION_CHOICES["effort"], *PEERS), (1, get_available_cores())
    runs = measure_in_rounds(
        {
            (name, count): partial(_run_denoiser, name, noisy_images, SIGMA, count, peer_python)
            for count in thread_counts
            for name in names
        }
    )
    results = [
        DenoiserResult(
            name,
            _compute_mean_psnr(runs[name, 1], images),
            *(runs[name, count].seconds / megapixels for count in thread_counts),
        )
        for name in names
    ]
    rows = (
        (name, f"{psnr:.2f}", *map("{:.3f}".format, seconds)) for name, psnr, *seconds in results
    )
    header = ("Denoiser", "dB", "s/MP, 1 thread", f"s/MP, {get_available_cores()} threads")
    print_table(f"{len(images)} grey images, σ = {SIGMA}", header, rows)
    plot_path.parent.mkdir(parents=True, exist_ok=True)
    _plot_psnr_against_time(results).savefig(plot_path, dpi=110)
    print(f"\nThe plot is {plot_path}")


def compare_on_color_images(images: Sequence[NDArray], peer_python: Path) -> None:
    """Print the table for colour images at σ = 25, on one thread."""
    noisy_images, megapixels = (
        _make_noisy_images(images, SIGMA),
        sum(image[..., 0].size for image in images) / 1e6,
    )

    runs = measure_in_rounds(
        {
            name: partial(_run_denoiser, name, noisy_images, SIGMA, 1, peer_python)
            for name in (*OPTION_CHOICES["effort"], *COLOR_PEERS)
        }
    )
    rows = (
        (name, f"{_compute_mean_psnr(run, images):.2f}", f"{run.seconds / megapixels:.3f}")
        for name, run in runs.items()
    )
    header = ("Denoiser", "dB", "s/MP, 1 thread")
    print_table(f"{len(images)} colour images, σ = {SIGMA}", header, rows)


def compare_across_sigmas(images: Sequence[NDArray], peer_python: Path) -> None:
    """Print the PSNR of each effort level and of the reference BM3D at SWEEP_SIGMAS."""

    def compute_row(name: str) -> list[str]:
        runs = (
            _run_denoiser(
                name, _make_noisy_images(images, sigma), sigma, get_available_cores(), peer_python
            )
            for sigma in SWEEP_SIGMAS
        )
        return [name, *(f"{_compute_mean_psnr(run, images):.2f}" for run in runs)]

    header = ("dB at σ =", *SWEEP_SIGMAS)
    print_table(
        f"{len(images)} grey images",
        header,
        map(compute_row, (*OPTION_CHOICES["effort"], REFERENCE_PEER)),
    )


def _make_noisy_images(images: Sequence[NDArray], sigma: float) -> list[NDArray]:
    return [
        add_gaussian_noise(image, sigma, index).astype(np.float32)
        for index, image in enumerate(images)
    ]


def _compute_mean_psnr(run: TimedResult[list[NDArray]], images: Sequence[NDArray]) -> float:
    return float(
        np.mean([compute_clipped_psnr(*pair) for pair in zip(run.result, images, strict=True)])
    )


def _run_denoiser(
    name: str, noisy_images: list[NDArray], sigma: float, thread_count: int, peer_python: Path
) -> TimedResult[list[NDArray]]:
    if name not in PEERS:
        denoise(noisy_images[0], sigma=sigma, effort=name)
        return time_image_set(
            partial(denoise, sigma=sigma, effort=name, threads=1), noisy_images, thread_count
        )
    return run_peer(name, noisy_images, sigma, thread_count, peer_python)


def run_peer(
    name: str, noisy_images: list[NDArray], sigma: float, thread_count: int, peer_python: Path
) -> TimedResult[list[NDArray]]:
    """Run and time the peer `name` in a subprocess of the interpreter `peer_python`."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "noisy.npz"), Path(directory, "results.npz")
        np.savez(input_path, *noisy_images)
        arguments = (
            peer_python,
            "-m",
            "experiments.bench.peers",
            name,
            sigma,
            thread_count,
            input_path,
            output_path,
        )
        subprocess.run(list(map(str, arguments)), check=True)
        with np.load(output_path) as archive:
            results = [archive[f"arr_{index}"] for index in range(len(noisy_images))]
            return TimedResult(results, float(archive["seconds"]))


def _plot_psnr_against_time(results: Sequence[DenoiserResult]) -> Figure:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="seconds per megapixel, on one thread")
    axes.set(ylabel=f"PSNR at σ = {SIGMA}, dB", xmargin=0.2, ymargin=0.09)
    axes.grid(alpha=0.25)
    axes.xaxis.set_major_formatter("{x:g}")
    our_results = [result for result in results if result.name not in PEERS]
    axes.plot(
        [result.single_thread_seconds for result in our_results],
        [result.psnr for result in our_results],
        color="C3",
    )
    for result in results:
        is_ours = result in our_results
        color, point = "C3" if is_ours else "0.3", (result.single_thread_seconds, result.psnr)
        axes.plot(*point, "o", color=color)
        label, label_offset = (
            (f"denoise, {result.name}", (0, 8)) if is_ours else (result.name, (7, -9))
        )
        style: dict[str, Any] = {
            "color": color,
            "fontsize": 9,
            "ha": "right" if is_ours else "left",
        }
        axes.annotate(label, point, label_offset, textcoords="offset points", **style)
    return figure
