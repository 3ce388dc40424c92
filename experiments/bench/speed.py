"""Run time by effort, method, noise model and size, and the kernel's fraction of peak FLOP/s."""

import math
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import imagecodecs
import numba
import numpy as np
from numpy.typing import NDArray

from denoise import denoise
from denoise.core.options import OPTION_CHOICES
from denoise.kernels.resources import get_available_cores
from denoise.kernels.simd import (
    BLOCK_VECTORS,
    LANES,
    ROW_LANES,
    allocate_aligned,
    get_pointer,
    load_vector,
    make_zero_block,
    store_block,
)
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods import METHODS
from denoise.methods.patch import passes
from denoise.methods.patch.algebra import multiply_matrices
from denoise.methods.patch.groups import denoise_groups
from denoise.methods.patch.pyramid_level import PyramidLevel, run_steps
from denoise.methods.patch.recipes import build_recipe, measure_detail_ratio
from experiments.bench.command import DENOISE_EXECUTABLE, time_command
from experiments.bench.scenes import SIGMA, make_noisy_image
from experiments.bench.timing import print_table, time_call

SMALL_SHAPE, MEDIUM_SHAPE, LARGE_SHAPE = (256, 256), (2000, 2000), (4000, 6000)
OPTION_SETS: list[dict[str, Any]] = [
    *({"effort": effort, "sigma": SIGMA} for effort in OPTION_CHOICES["effort"]),
    *({"method": method, "sigma": SIGMA} for method in METHODS if method != "patch"),
    {"gain": 1},
    {"speckle": 0.1},
    {},
    {"effort": "fast"},
]


def benchmark_scaling() -> None:
    header = ("Effort", "Grey, 1 thread, s/MP", "Speed-up on all cores", "Colour over grey")
    print_table("The call at 4 MP", header, map(_compute_scaling_row, OPTION_CHOICES["effort"]))
    print_table("Arithmetic, one thread", ("Loop", "GFLOP/s", "Of peak"), _generate_gflops_rows())


def benchmark_methods() -> None:
    header = ("Options", "Call, 256×256, ms", "Command, s", "Call, 24 MP, s", "Command, s")
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            "8-bit grey PNG, all cores", header, _generate_method_rows(Path(directory, "case.png"))
        )


def _compute_scaling_row(effort: str) -> tuple[str, ...]:
    def time_denoiser(image: NDArray, thread_count: int) -> float:
        return time_call(
            lambda: denoise(image, sigma=SIGMA, effort=effort, threads=thread_count)
        ).seconds

    gray_image, color_image = (
        make_noisy_image(MEDIUM_SHAPE),
        make_noisy_image(MEDIUM_SHAPE, color=True),
    )
    time_denoiser(color_image[:64, :64], 1)
    single_thread_seconds, all_threads_seconds = (
        time_denoiser(gray_image, 1),
        time_denoiser(gray_image, get_available_cores()),
    )
    ratios = (
        single_thread_seconds / all_threads_seconds,
        time_denoiser(color_image, get_available_cores()) / all_threads_seconds,
    )
    return (
        effort,
        f"{single_thread_seconds / gray_image.size * 1e6:.3f}",
        *(f"{ratio:.2f}" for ratio in ratios),
    )


def _generate_method_rows(path: Path) -> Iterator[list[str]]:
    for options in OPTION_SETS:
        flags = [f"--{name}={value}" for name, value in options.items()]
        row = [f"`{' '.join(flags)}`" if flags else "none"]
        for shape, time_scale in ((SMALL_SHAPE, 1e3), (LARGE_SHAPE, 1)):
            image = make_noisy_image(shape, noise_type=next(iter(options), "sigma"))
            path.write_bytes(imagecodecs.png_encode(image, level=1))
            denoise(image[: SMALL_SHAPE[0], : SMALL_SHAPE[1]], **options)
            row.append(
                f"{time_call(partial(denoise, image, **options), 3).seconds * time_scale:.1f}"
            )
            row.append(
                f"{time_command(DENOISE_EXECUTABLE, path, '-f', *flags, max_run_count=2):.2f}"
            )
        yield row


@numba.njit
def _repeat_multiply_add(values: NDArray, iteration_count: int) -> None:
    factor = load_vector(get_pointer(values))
    sums = make_zero_block()
    for _ in range(iteration_count):
        sums = sums * factor + factor
    store_block(get_pointer(values), sums, LANES)


@numba.njit
def _repeat_matrix_product(
    values: NDArray, iteration_count: int, patch_count: int, pixel_count: int
) -> None:
    group = get_pointer(values)
    for _ in range(iteration_count):
        multiply_matrices(
            group,
            pixel_count,
            1,
            group,
            group + patch_count * pixel_count,
            (patch_count, pixel_count, pixel_count),
        )


def _measure_kernel_gflops() -> float:
    """Return the kernel's GFLOP/s, counting only search, Gram matrices, inverses and products."""
    planes = (make_noisy_image((1024, 1024)) / np.float32(SIGMA))[None, None]
    recipe = build_recipe("normal, white", 0, measure_detail_ratio(planes[0, 0]))
    (last_pass,), calls = recipe.shared_steps, []
    assert isinstance(last_pass, passes.GroupPass)

    def record_call(*arguments: Any) -> None:
        calls.append(time_call(partial(denoise_groups, *arguments), max_run_count=1))

    with ThreadPool(1) as thread_pool:
        _, pilot = run_steps(
            recipe.luma_steps, pyramid_level := PyramidLevel(planes, [np.ones((1, 1))], thread_pool)
        )
        with mock.patch.object(passes, "denoise_groups", record_call):
            last_pass.run(pyramid_level, pilot)
    group_count, patch_count = np.sum([call.result for call in calls], axis=0)
    pixel_count = last_pass.patch_height * ROW_LANES
    multiply_adds_per_group = math.prod(last_pass.search_size) * pixel_count / 2 + pixel_count**3
    multiply_adds_per_patch = pixel_count * (pixel_count + LANES) / 2 + pixel_count**2
    return (
        2e-9
        * (group_count * multiply_adds_per_group + patch_count * multiply_adds_per_patch)
        / sum(call.seconds for call in calls)
    )


def _generate_gflops_rows() -> Iterator[tuple[str, ...]]:
    """Yield the GFLOP/s of a register-only loop (the peak), the matrix product and the kernel."""
    values, iteration_count, patch_count, pixel_count = allocate_aligned((4096,)), 100_000, 48, 32
    loops = {
        "Multiply-adds in registers": (
            partial(_repeat_multiply_add, values, 400 * iteration_count),
            400 * BLOCK_VECTORS * LANES,
        ),
        "A group's product Y·T": (
            partial(_repeat_matrix_product, values, iteration_count, patch_count, pixel_count),
            patch_count * pixel_count**2,
        ),
    }
    rates = {
        name: 2e-9 * iteration_count * multiply_add_count / time_call(loop).seconds
        for name, (loop, multiply_add_count) in loops.items()
    }
    rates["The whole kernel, in `normal`'s last pass"] = _measure_kernel_gflops()
    for name, rate in rates.items():
        yield name, f"{rate:.0f}", f"{rate / max(rates.values()):.0%}"
