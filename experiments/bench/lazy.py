"""Zarr arrays that are larger than a memory cap, denoised through Dask. Linux only."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from denoise import denoise
from experiments.bench.scenes import SIGMA
from experiments.bench.timing import print_table

MEMORY_CAP_BYTES = 1_500_000_000  # on the data segment, which includes every allocation
# The shape, the chunks and the keywords of each case. Each holds 2 GB of float64.
CASES: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "plane": ((16_000, 16_000), (1024, 1024), {}),
    "volume": ((256, 1000, 1000), (32, 256, 256), {"axes": "ZYX"}),
}


def benchmark_lazy_arrays() -> None:
    def measure_case(name: str) -> list[str]:
        shape, chunks, _ = CASES[name]
        with tempfile.TemporaryDirectory() as directory:
            clean = _make_clean_array(shape, chunks)
            noise = da.random.default_rng(0).normal(0, SIGMA, shape, chunks=chunks)
            (clean + noise).to_zarr(Path(directory, "noisy.zarr"))
            command = [sys.executable, "-m", __name__, name, directory]
            seconds, peak = subprocess.check_output(command, text=True).split()
            error = (da.from_zarr(Path(directory, "result.zarr")) - clean).std().compute()
        size = f"{noise.nbytes / 1e6:.0f}"
        return ["×".join(map(str, shape)), size, seconds, peak, f"{error / SIGMA:.3f}"]

    print_table(
        f"Zarr to Zarr at `fast`, with the noise estimated, under {MEMORY_CAP_BYTES / 1e6:.0f} MB",
        ("Shape", "MB", "Seconds", "Peak MB", "Error / σ"),
        map(measure_case, CASES),
    )


def _make_clean_array(shape: tuple[int, ...], chunks: tuple[int, ...]) -> Any:
    def compute_waves(*indices: NDArray) -> NDArray:
        waves = (30 * np.sin(index / (9 + 4 * axis)) for axis, index in enumerate(indices))
        return np.asarray(128 + sum(waves))

    return da.fromfunction(compute_waves, shape=shape, chunks=chunks, dtype=float)


def _denoise_under_cap(name: str, directory: Path) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    start_time = time.perf_counter()
    result = denoise(da.from_zarr(directory / "noisy.zarr"), effort="fast", **CASES[name][2])
    result.to_zarr(directory / "result.zarr")
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(
        f"{time.perf_counter() - start_time:.0f} {int(status['VmHWM'].split()[0]) * 1.024e-3:.0f}"
    )


if __name__ == "__main__":
    _denoise_under_cap(sys.argv[1], Path(sys.argv[2]))
