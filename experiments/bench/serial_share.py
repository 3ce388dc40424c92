"""The share of the command's CPU time that more cores can't shorten. Linux only.

CPU clocks give the time outside any `map` of three or more items, which is serial; the threads
that a codec starts outside Python count as parallel. py-spy gives the part of the maps that holds
the GIL.
"""

import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import tifffile

from experiments.bench import marked_command
from experiments.bench.command import DENOISE_EXECUTABLE, make_large_photograph
from experiments.bench.timing import print_table
from experiments.datasets import load_clean_images

SAMPLES_PER_SECOND = 100
PY_SPY_EXECUTABLE = Path(sys.executable).with_name("py-spy")


class Profile(NamedTuple):
    # Sample counts by call stack, which is its frames joined by semicolons:
    running: Counter[str]
    holding_gil: Counter[str]
    # CPU seconds:
    process_seconds: float
    python_thread_seconds: float
    parallel_seconds: float  # of the Python threads

    def compute_shares(self) -> tuple[float, float]:
        """Return the fractions of the time that are serial, and parallel but hold the GIL."""
        running_count, gil_count = (
            sum(count for stack, count in samples.items() if marked_command.PARALLEL_FRAME in stack)
            for samples in (self.running, self.holding_gil)
        )
        serial_seconds = self.python_thread_seconds - self.parallel_seconds
        gil_seconds = self.parallel_seconds * gil_count / running_count
        return serial_seconds / self.process_seconds, gil_seconds / self.process_seconds


def benchmark_serial_share(data_directory: Path) -> None:
    """Print the shares for a large JPEG, a raw file, a stack of photon counts and a video."""

    def generate_rows(directory: Path) -> Iterator[tuple[str, ...]]:
        cases = [
            (make_large_photograph(data_directory, directory), "normal"),
            *((path, "normal") for path in data_directory.glob("raw/sony*")),
            (_write_stack(directory / "100 frames of 512×512.tif"), "fast"),
            (_write_video(directory / "24 frames of 720p.mp4"), "fast"),
        ]
        for path, effort in cases:
            arguments = [str(path), f"--effort={effort}", f"--output={directory}/out/"]
            subprocess.run([DENOISE_EXECUTABLE, *arguments, "-fq"], check=True)  # compiles kernels
            shares = profile_command(*arguments).compute_shares()
            yield path.name, effort, *(f"{share:.1%}" for share in (*shares, sum(shares)))

    header = ("File", "Effort", "Serial", "Parallel, with the GIL", "Sum")
    with tempfile.TemporaryDirectory() as directory:
        print_table("Time that more cores can't shorten", header, generate_rows(Path(directory)))


def _write_stack(path: Path, frame_count: int = 100) -> Path:
    intensities = load_clean_images("sample_images")["astronaut"][..., 1] / 8
    counts = np.random.default_rng(0).poisson(intensities, (frame_count, *intensities.shape))
    tifffile.imwrite(path, counts.astype(np.uint16), photometric="minisblack")
    return path


def _write_video(path: Path, frame_count: int = 24) -> Path:
    """Write a scene that pans by one pixel in each frame, with noise of σ = 10."""
    scene = np.tile(load_clean_images("sample_images")["astronaut"], (2, 3, 1))[:720]
    rng = np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 24, {"crf": "16"}, width=1280, height=720)
        for offset in range(frame_count):
            pixels = rng.normal(scene[:, offset : offset + 1280], 10).clip(0, 255).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def profile_command(*arguments: object) -> Profile:
    """Run the command under two samplers, one of which counts only threads that hold the GIL."""
    command = [
        sys.executable,
        "-P",
        marked_command.__file__,
        *map(str, arguments),
        "--threads=2",
        "-fq",
    ]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
    ):
        paths = [Path(directory, name) for name in ("running", "holding_gil")]
        options = [f"--pid={process.pid}", f"--rate={SAMPLES_PER_SECOND}", "--format=raw"]
        samplers = [
            subprocess.Popen(
                [PY_SPY_EXECUTABLE, "record", *options, "--nonblocking", "-o", path, *flags],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            for path, flags in zip(paths, ([], ["--gil"]), strict=True)
        ]
        for sampler in samplers:
            assert sampler.stdout
            sampler.stdout.readline()  # it has attached
        seconds = process.communicate()[0].split()
        for sampler in samplers:
            sampler.communicate()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        running, holding_gil = map(_read_samples, paths)
        return Profile(running, holding_gil, *map(float, seconds))


def _read_samples(path: Path) -> Counter[str]:
    pairs = (line.rpartition(" ")[::2] for line in path.read_text().splitlines())
    return Counter({stack: int(count) for stack, count in pairs})
