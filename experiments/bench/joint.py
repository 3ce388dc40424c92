"""Movies, volumes and cubes: PSNR, transient preservation, and time against BM4D and V-BM3D."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from denoise import denoise
from denoise.kernels.resources import get_available_cores
from experiments.bench.comparison import run_peer
from experiments.bench.peers import VIDEO_PEER, VOLUME_PEER
from experiments.bench.timing import print_table, time_call
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr, load_clean_images
from experiments.simulation.bursts import simulate_handheld_burst

# The stack axis and σ of each dataset; σ = 0 selects Poisson noise.
DATASETS = {
    "calcium": ("T", 0),
    "calcium_moving": ("T", 0),
    "carphone": ("T", 20),
    "traffic": ("T", 20),
    "colin": ("Z", 15),
    "jasper": ("E", 20),
}


class NoisyStack(NamedTuple):
    clean: NDArray
    noisy: NDArray
    peak: float
    axes: str
    noise_options: dict[str, Any]


def load_stack(data_directory: Path, name: str) -> NoisyStack:
    clean, (axis_label, sigma) = (
        np.load(data_directory / "volumes" / f"{name}.npz")["clean"],
        DATASETS[name],
    )
    if sigma:
        noisy = add_gaussian_noise(clean, sigma, 0).astype(np.float32)
        return NoisyStack(clean, noisy, 255, f"{axis_label}YX", {"sigma": sigma})
    counts = np.random.default_rng(0).poisson(clean).astype(np.float32)
    return NoisyStack(clean, counts, float(clean.max()), f"{axis_label}YX", {"gain": 1})


def make_handheld_stack(data_directory: Path) -> NoisyStack:
    scene = Image.open(data_directory / "kodak24" / "kodim05.png").convert("L")
    clean = simulate_handheld_burst(np.asarray(scene, float), 320)
    return NoisyStack(clean, add_gaussian_noise(clean, 20, 99), 255, "TYX", {"sigma": 20})


def benchmark_quality(data_directory: Path) -> None:
    def compute_row(name: str, stack: NoisyStack) -> list[str]:
        option_sets: list[dict[str, Any]] = [{"frames": "independent"}, {"effort": "fast"}, {}]
        option_sets = [*(options | stack.noise_options for options in option_sets), {}]
        results = (denoise(stack.noisy, axes=stack.axes, **options) for options in option_sets)
        return [
            name,
            *(f"{compute_clipped_psnr(result, stack.clean, stack.peak):.2f}" for result in results),
        ]

    def generate_rows() -> Iterator[list[str]]:
        yield from (compute_row(name, load_stack(data_directory, name)) for name in DATASETS)
        yield compute_row("A hand-held burst", make_handheld_stack(data_directory))
        cube = load_stack(data_directory, "jasper")
        sigmas = np.linspace(5, 40, len(cube.clean))[:, None, None]
        noisy = np.random.default_rng(0).normal(cube.clean, sigmas)
        yield compute_row(
            "jasper, σ from 5 to 40", cube._replace(noisy=noisy, noise_options={"sigma": sigmas})
        )

    header = ("Set", "Frame by frame", "`fast`", "`normal`", "`normal`, noise measured")
    print_table("dB", header, generate_rows())
    _benchmark_transients(data_directory)
    _benchmark_fmd(data_directory)


def compare_with_peers(data_directory: Path, peer_python: Path) -> None:
    """Print PSNR and time against the peers. BM4D is so slow that it runs on only one video."""

    def generate_rows() -> Iterator[list[str]]:
        for name, peers in (
            ("carphone", (VIDEO_PEER, VOLUME_PEER)),
            ("jasper", (VOLUME_PEER,)),
            ("colin", (VOLUME_PEER,)),
        ):
            yield from _generate_comparison_rows(
                name, load_stack(data_directory, name), peers, peer_python
            )
        image = max(load_clean_images(data_directory / "set12").values(), key=np.size)
        clean = np.array(
            [
                image[frame_index : frame_index + 384, 2 * frame_index : 2 * frame_index + 384]
                for frame_index in range(48)
            ]
        )
        noisy = add_gaussian_noise(clean, 20, 0).astype(np.float32)
        yield from _generate_comparison_rows(
            "a pan, 48×384×384",
            NoisyStack(clean, noisy, 255, "TYX", {"sigma": 20}),
            (),
            peer_python,
        )

    header = (
        "Set",
        "Denoiser",
        "dB",
        "s/megavoxel, 1 thread",
        f"Speed-up on {get_available_cores()}",
    )
    print_table("Comparison with the peers", header, generate_rows())


def _generate_comparison_rows(
    name: str, stack: NoisyStack, peers: Sequence[str], peer_python: Path
) -> Iterator[list[str]]:
    run_denoiser, megavoxels = (
        partial(denoise, stack.noisy, axes=stack.axes, **stack.noise_options),
        stack.noisy.size / 1e6,
    )
    run_denoiser()
    for effort in ("fast", "normal"):
        single_thread_run, all_threads_run = (
            time_call(partial(run_denoiser, effort=effort, threads=thread_count))
            for thread_count in (1, None)
        )
        metrics = (
            compute_clipped_psnr(single_thread_run.result, stack.clean),
            single_thread_run.seconds / megavoxels,
            single_thread_run.seconds / all_threads_run.seconds,
        )
        yield [name, effort, *map("{:.2f}".format, metrics)]
    for peer in peers:
        peer_run = run_peer(peer, [stack.noisy], stack.noise_options["sigma"], 1, peer_python)
        yield [
            name,
            peer,
            f"{compute_clipped_psnr(peer_run.result[0], stack.clean):.2f}",
            f"{peer_run.seconds / megavoxels:.2f}",
            "",
        ]


def _benchmark_transients(data_directory: Path) -> None:
    """Print the errors of the cells' traces, each a mean of pixels weighted by a footprint."""
    stack, archive = (
        load_stack(data_directory, "calcium"),
        np.load(data_directory / "volumes" / "calcium.npz"),
    )
    footprints = archive["footprints"].reshape(len(archive["footprints"]), -1)
    spikes = archive["spikes"] if len(archive["spikes"]) == len(footprints) else archive["spikes"].T
    cell_indices, onset_frames = np.nonzero(spikes[:, 1:])

    def extract_traces(movie: NDArray) -> NDArray:
        return footprints @ movie.reshape(len(movie), -1).T / footprints.sum(axis=1, keepdims=True)

    true_traces = extract_traces(stack.clean)
    onset_amplitudes = (
        true_traces[cell_indices, onset_frames + 1] - true_traces[cell_indices, onset_frames]
    )
    centers = footprints @ np.indices(stack.clean.shape[1:]).reshape(2, -1).T
    centers /= footprints.sum(axis=1, keepdims=True)
    neighbor_indices = np.linalg.norm(centers - centers[:, None], axis=2).argsort(axis=1)[:, 1]

    def compute_row(name: str, movie: NDArray) -> list[str]:
        errors = extract_traces(movie) - true_traces
        error_increments = np.diff(errors, axis=1)
        onset_error = error_increments[cell_indices, onset_frames].sum()
        neighbor_error = error_increments[neighbor_indices[cell_indices], onset_frames].sum()
        return [
            name,
            f"{1 + errors.mean() / true_traces.mean():.1%}",
            f"{1 + onset_error / onset_amplitudes.sum():.0%}",
            f"{errors[cell_indices, onset_frames].sum() / onset_amplitudes.sum():z.1%}",
            f"{neighbor_error / onset_amplitudes.sum():z.1%}",
            f"{np.sqrt(np.mean(errors**2)):.3f}",
        ]

    run_denoiser = partial(denoise, stack.noisy, axes=stack.axes, **stack.noise_options)
    movies = {
        "Noisy": stack.noisy,
        "Frame by frame": run_denoiser(frames="independent"),
        "Joint": run_denoiser(),
    }
    header = ("", "Brightness", "Jump", "Leak to the frame before", "To a neighbour", "Error")
    print_table(
        "Traces of calcium's cells", header, (compute_row(*pair) for pair in movies.items())
    )


def _benchmark_fmd(data_directory: Path) -> None:
    def compute_psnrs(truth_path: Path) -> list[float]:
        paths = sorted(truth_path.parent.glob(truth_path.name.replace("truth", "*_noisy")))
        frames, clean = (
            np.stack(list(map(imagecodecs.imread, paths))),
            imagecodecs.imread(truth_path),
        )
        results = (
            denoise(frames, axes="TYX", frames=frame_mode) for frame_mode in ("independent", "auto")
        )
        return [
            float(np.mean([compute_clipped_psnr(frame, clean) for frame in result]))
            for result in results
        ]

    mean_psnrs = np.mean(
        list(map(compute_psnrs, sorted(data_directory.glob("fmd/*_truth.png")))), axis=0
    )
    print_table(
        "FMD's four frames, dB", ("Frame by frame", "Joint"), [mean_psnrs.round(2).tolist()]
    )
