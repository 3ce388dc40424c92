"""What is measured on a denoised movie: the peaks of transients, and the error of a still scene."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

from denoise import denoise, estimate_noise
from experiments.bench.timing import print_table
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr, load_clean_images
from experiments.simulation.calcium import simulate_transients

TRACE_SNRS = (5, 7, 10)
PHOTON_GAIN = 420  # of the two-photon movie: the slope of its temporal variance against its mean
STILL_SIGMA, STILL_FRAME_COUNTS = 20, (2, 8, 32)


def benchmark_movies(data_directory: Path) -> None:
    header = ("Trace SNR", "Frame by frame", "`fast`", "`normal`")
    print_table(
        "Peak kept of transients added to a two-photon movie",
        header,
        _generate_transient_rows(data_directory),
    )
    header = ("Still scene", "Frames", "`fast`", "`normal`")
    print_table("dB relative to denoising the mean frame", header, _generate_still_rows())


def _generate_transient_rows(data_directory: Path) -> Iterator[list[object]]:
    movie = tifffile.imread(data_directory / "real-stacks" / "two_photon.tif").astype(np.float32)
    run = partial(denoise, axes="TYX", noise=estimate_noise(movie, axes="TYX"))
    denoisers = partial(run, frames="independent"), partial(run, effort="fast"), run
    backgrounds = [denoiser(movie) for denoiser in denoisers]
    for seed, snr in enumerate(TRACE_SNRS):
        transients = simulate_transients(movie, snr, PHOTON_GAIN, seed)
        expected = transients.measure_peaks(transients.signal)
        peaks = (
            transients.measure_peaks(denoiser(movie + transients.signal) - background)
            for denoiser, background in zip(denoisers, backgrounds, strict=True)
        )
        yield [snr, *(f"{np.mean(actual / expected):.0%}" for actual in peaks)]


def _generate_still_rows() -> Iterator[list[object]]:
    rows, columns = np.indices((192, 192))
    scenes = {
        "Smooth": 128 + 60 * np.sin(columns / 15) * np.cos(rows / 21),
        "Photograph": load_clean_images("sample_images")["camera"][64:256, 160:352],
    }
    for name, scene in scenes.items():
        for frame_count in STILL_FRAME_COUNTS:
            clean = np.array([scene] * frame_count)
            noisy, differences = add_gaussian_noise(clean, STILL_SIGMA, 0), []
            for effort in ("fast", "normal"):
                joint = denoise(noisy, sigma=STILL_SIGMA, axes="TYX", effort=effort)
                mean = denoise(
                    noisy.mean(axis=0), sigma=STILL_SIGMA / frame_count**0.5, effort=effort
                )
                differences.append(
                    compute_clipped_psnr(joint, clean) - compute_clipped_psnr(mean, scene)
                )
            yield [name, frame_count, *(f"{difference:+z.2f}" for difference in differences)]
