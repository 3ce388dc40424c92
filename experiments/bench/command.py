"""The command's start-up time, batch throughput and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

from denoise import denoise
from denoise.kernels.resources import get_available_cores
from experiments.bench.scenes import SIGMA, make_noisy_image
from experiments.bench.timing import print_table, time_call

DENOISE_EXECUTABLE = Path(sys.executable).with_name("denoise")
BATCH_FILE_COUNT = 200


def time_command(*command: object, max_run_count: int = 5, **environment: str) -> float:
    """Return the wall-clock seconds of the fastest run of `command`."""
    run_process = partial(
        subprocess.run, check=True, capture_output=True, env=os.environ | environment
    )
    return time_call(lambda: run_process(list(map(str, command))), max_run_count).seconds


def benchmark_startup() -> None:
    def generate_rows(directory: Path) -> Iterator[tuple[str, str]]:
        for code in ("import click", "import numba, scipy.fft"):
            yield (
                f'`python -c "{code}"`',
                f"{time_command(sys.executable, '-c', code, max_run_count=15):.3f}",
            )
        yield (
            "`denoise --help`",
            f"{time_command(DENOISE_EXECUTABLE, '--help', max_run_count=15):.3f}",
        )
        imagecodecs.imwrite(
            path := directory / "photo.png", make_noisy_image((512, 512), color=True)
        )
        time_denoise_command = partial(
            time_command, DENOISE_EXECUTABLE, path, "-f", NUMBA_CACHE_DIR=str(directory / "cache")
        )
        yield (
            "`denoise photo.png`, 512×512 RGB, first run",
            f"{time_denoise_command(max_run_count=1):.1f}",
        )
        yield "The same, later runs", f"{time_denoise_command():.3f}"

    with tempfile.TemporaryDirectory() as directory:
        print_table("Start-up", ("Command", "Seconds"), generate_rows(Path(directory)))


def benchmark_batch() -> None:
    image = make_noisy_image((512, 512))
    run_denoiser = partial(denoise, image, sigma=SIGMA, threads=1)
    run_denoiser()
    ideal_seconds = (
        time_call(lambda: [run_denoiser() for _ in range(BATCH_FILE_COUNT)]).seconds
        / get_available_cores()
    )

    def compute_row(suffix: str) -> tuple[str, ...]:
        with tempfile.TemporaryDirectory() as directory:
            for index in range(BATCH_FILE_COUNT):
                imagecodecs.imwrite(Path(directory, f"{index}.{suffix}"), image)
            elapsed_seconds = time_command(
                DENOISE_EXECUTABLE, directory, "--sigma", SIGMA, "--no-estimate", max_run_count=1
            )
        return suffix, f"{elapsed_seconds:.2f}", f"{elapsed_seconds / ideal_seconds:.2f}"

    header = (
        "Format",
        "Seconds",
        "Ratio to the single-threaded call time divided by the core count",
    )
    print_table(
        f"{BATCH_FILE_COUNT} grey files of 512×512", header, map(compute_row, ("png", "tif"))
    )


def benchmark_memory() -> None:
    def generate_rows(directory: Path) -> Iterator[tuple[str, ...]]:
        imagecodecs.imwrite(
            path := directory / "photo.jpg", make_noisy_image((4000, 6000), color=True), level=95
        )
        yield "24 MP RGB JPEG", *measure_time_and_memory(path)
        gray_uint16 = make_noisy_image((10_000, 10_000)).astype(np.uint16) * 257
        for size in (3162, 10_000):
            tifffile.imwrite(path := directory / f"{size}.tif", gray_uint16[:size, :size])
            yield f"{size**2 / 1e6:.0f} MP 16-bit TIFF", *measure_time_and_memory(path)
        rng = np.random.default_rng(0)
        for frame_count in (300, 900):
            frames = (
                rng.poisson(gray_uint16[:512, :512] / 1000).astype(np.uint16)
                for _ in range(frame_count)
            )
            tifffile.imwrite(path, frames, shape=(frame_count, 512, 512), dtype=np.uint16)
            label = f"{frame_count} frames of 512×512, `--effort fast`"
            yield label, *measure_time_and_memory(path, "--effort=fast", "-f")

    with tempfile.TemporaryDirectory() as directory:
        print_table("Large files", ("File", "Seconds", "Peak MB"), generate_rows(Path(directory)))


def make_large_photograph(data_directory: Path, output_directory: Path) -> Path:
    """Write a JPEG of 24 megapixels, tiled from the `camera` frames, and return its path."""
    frame_paths = sorted(data_directory.glob("camera/*_noisy.jpg"))
    tiles = np.concatenate([imagecodecs.imread(path)[:1680, :2784] for path in frame_paths])
    large_image = np.ascontiguousarray(np.tile(tiles, (3, 3, 1))[:4000, :6000])
    imagecodecs.imwrite(path := output_directory / "24 MP.jpg", large_image, level=95)
    return path


def benchmark_photographs(data_directory: Path) -> None:
    """Print time and memory for real files, and for 24 megapixels tiled from `camera` frames."""
    frame_paths = sorted(data_directory.glob("camera/*_noisy.jpg"))

    def generate_rows(directory: Path) -> Iterator[tuple[str, ...]]:
        tiled_path = make_large_photograph(data_directory, directory)
        small_paths = (
            min(data_directory.glob("fmd/*_noisy.png")),
            min(data_directory.glob("cc15/*_noisy.png")),
        )
        for path in (
            *small_paths,
            *frame_paths,
            tiled_path,
            *sorted(data_directory.glob("raw/*.CR2")),
            *data_directory.glob("raw/sony*"),
        ):
            measurements = [
                measure_time_and_memory(path, "-o", f"{directory}/out/", "-fq") for _ in range(2)
            ]
            yield path.name, *min(measurements, key=lambda measurement: float(measurement[0]))
        crop_options = ("--crop", "800x600+2000+1500")
        yield (
            f"{tiled_path.name}, `{' '.join(crop_options)}`",
            *measure_time_and_memory(tiled_path, *crop_options),
        )

    with tempfile.TemporaryDirectory() as directory:
        print_table(
            "Real files, with no options",
            ("File", "Seconds", "Peak MB"),
            generate_rows(Path(directory)),
        )


def measure_time_and_memory(
    *arguments: object, executable: Path = DENOISE_EXECUTABLE
) -> tuple[str, str]:
    """Return the command's seconds and peak resident MB as table cells. Linux only.

    A small launcher process starts the command, since a child inherits its parent's peak memory.
    """
    launcher_script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start_time = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", launcher_script, executable, *map(str, arguments)]
    )
    return f"{time.perf_counter() - start_time:.2f}", f"{int(output.split()[-1]) * 1024 / 1e6:.0f}"
