"""What is measured on a denoised series: diffusion anisotropy, and functional activation."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from denoise import denoise
from experiments.bench.channels import benchmark_channels
from experiments.bench.comparison import run_peer
from experiments.bench.movies import benchmark_movies
from experiments.bench.peers import SERIES_PEER
from experiments.bench.timing import TimedResult, print_table, time_call
from experiments.simulation import series

DIFFUSION_SNRS = (30, 10)
RESPONSES, FUNCTIONAL_NOISE, FUNCTIONAL_REPEAT_COUNT = (0.02, 0.04), 0.02, 40


def benchmark_measurements(data_directory: Path, peer_python: Path) -> None:
    benchmark_channels(data_directory)
    benchmark_movies(data_directory)
    benchmark_series(data_directory, peer_python)


def benchmark_series(data_directory: Path, peer_python: Path) -> None:
    data = dict(np.load(data_directory / "volumes" / "diffusion.npz"))
    print_table(
        "Diffusion",
        ["SNR", "Denoiser", "Signal RMSE", "White-matter FA bias", "FA RMSE", "Seconds"],
        _generate_diffusion_rows(data, peer_python),
    )
    print_table(
        "Simulated functional MRI",
        ["Response", "Denoiser", "Gain, dB", "False positives", "Detected", "Amplitude"],
        _generate_functional_rows(data, peer_python),
    )


def _run_denoisers(noisy: NDArray, peer_python: Path) -> Iterator[tuple[str, TimedResult[NDArray]]]:
    """Yield each denoiser's name and result for `noisy` (X, Y, Z, repeats), on one thread."""
    yield "None", TimedResult(noisy, 0)
    (result,), seconds = run_peer(SERIES_PEER, [noisy], 0, 1, peer_python)
    yield SERIES_PEER, TimedResult(result, seconds)
    yield "Ours", time_call(partial(denoise, noisy, axes="XYZT", threads=1), max_run_count=2)


def _generate_diffusion_rows(data: dict[str, NDArray], peer_python: Path) -> Iterator[list[object]]:
    clean, brain = data["clean"], data["brain"]
    is_white_matter = data["white_matter"][brain]
    design = series.build_tensor_design(data["bvals"], data["bvecs"])
    expected = series.compute_fractional_anisotropy(clean[brain], design)
    unweighted_signal = np.median(clean[data["white_matter"]][:, data["bvals"] == 0])
    for snr in DIFFUSION_SNRS:
        noisy = series.add_rician_noise(clean, unweighted_signal / snr)
        for name, (result, seconds) in _run_denoisers(noisy, peer_python):
            actual = series.compute_fractional_anisotropy(result[brain], design)
            yield [
                snr,
                name,
                f"{_compute_rms((result - clean)[brain]):.2f}",
                f"{actual[is_white_matter].mean() / expected[is_white_matter].mean() - 1:+.1%}",
                f"{_compute_rms(actual - expected):.4f}",
                f"{seconds:.2f}",
            ]


def _generate_functional_rows(
    data: dict[str, NDArray], peer_python: Path
) -> Iterator[list[object]]:
    anatomy, brain = data["clean"][..., 0].T, data["brain"].T
    sigma = FUNCTIONAL_NOISE * np.median(anatomy[brain])
    for response in RESPONSES:
        clean, design, is_active = series.simulate_functional_series(
            anatomy, brain, response, FUNCTIONAL_REPEAT_COUNT
        )
        noisy = series.add_rician_noise(clean, sigma)
        for name, (result, _) in _run_denoisers(noisy.T, peer_python):
            is_detected, amplitudes = series.detect_activation(result.T, design)
            yield [
                f"{response:.0%}",
                name,
                f"{20 * np.log10(sigma / _compute_rms((result.T - clean)[:, brain])):.1f}",
                f"{is_detected[brain & ~is_active].mean():.2%}",
                f"{is_detected[is_active].mean():.0%}",
                f"{amplitudes[is_active].sum() / (response * anatomy[is_active].sum()):.0%}",
            ]


def _compute_rms(values: NDArray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
