"""The benchmarks' command line."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from experiments.bench import (
    adversarial,
    blind,
    command,
    comparison,
    joint,
    lazy,
    measurements,
    noise,
    photometry,
    quality,
    raw,
    serial_share,
    speed,
    uncertainty,
    video,
)
from experiments.datasets import load_clean_images

# The benchmarks by name, grouped by their arguments: none, the data directory, or that directory
# and the peers' interpreter.
SAMPLE_IMAGE_PARTS = {
    "scaling": speed.benchmark_scaling,
    "methods": speed.benchmark_methods,
    "start-up": command.benchmark_startup,
    "batch": command.benchmark_batch,
    "memory": command.benchmark_memory,
    "stack-speed": video.benchmark_stack_speed,
    "lazy": lazy.benchmark_lazy_arrays,
}
PUBLIC_DATA_PARTS = {
    "quality": quality.benchmark_quality,
    "smooth": quality.benchmark_smooth_images,
    "real": noise.benchmark_real_noise,
    "white": noise.benchmark_white_noise,
    "clean": noise.benchmark_clean_images,
    "sky": noise.benchmark_star_field,
    "measuring": noise.benchmark_estimation_time,
    "intervals": quality.benchmark_psnr_intervals,
    "uncertainty": uncertainty.benchmark_calibration,
    "estimate-cost": uncertainty.benchmark_estimate_cost,
    "photometry": photometry.benchmark_photometry,
    "adversarial": adversarial.benchmark_adversarial,
    "faint": adversarial.benchmark_faint_noise,
    "corners": blind.benchmark_corner_crops,
    "joint": joint.benchmark_quality,
    "photographs": command.benchmark_photographs,
    "serial": serial_share.benchmark_serial_share,
}
PEER_PARTS = {
    "colour": lambda data_directory, peer_python: comparison.compare_on_color_images(
        list(load_clean_images(data_directory / "kodak24").values())[::3], peer_python
    ),
    "joint-race": joint.compare_with_peers,
    "measurements": measurements.benchmark_measurements,
    "raw": raw.benchmark_mosaics,
    "video": video.benchmark_video_quality,
}
PART_NAMES = (
    "race",
    "sweep",
    "blind",
    "blind-development",
    *PUBLIC_DATA_PARTS,
    *PEER_PARTS,
    *SAMPLE_IMAGE_PARTS,
)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PART_NAMES))
@click.option(
    "--data", "data_directory", type=Path, default="data", help="Output directory of `make data`."
)
@click.option(
    "--peers",
    "peer_python",
    type=Path,
    default=".venv-peers/bin/python",
    help="Python interpreter of the peers' environment.",
)
@click.option("--plot", "plot_path", type=Path, default="results/race.png")
def main(parts: tuple[str, ...], data_directory: Path, peer_python: Path, plot_path: Path) -> None:
    """Print the tables of docs/benchmarks.md; by default `race`, the comparison with the peers."""
    image_directory = data_directory / "set12"
    if not image_directory.is_dir():
        if {*PUBLIC_DATA_PARTS, *PEER_PARTS} & set(parts):
            raise click.UsageError(f"{image_directory} is missing; run `make data`")
        image_directory = Path("sample_images")
        click.echo(f"Using {image_directory}. The figures in the docs need `make data`.")
    gray_images = [
        image for image in load_clean_images(image_directory).values() if image.ndim == 2
    ]
    benchmarks: dict[str, Callable[[], None]] = {
        "race": lambda: comparison.compare_on_gray_images(gray_images, peer_python, plot_path),
        "sweep": lambda: comparison.compare_across_sigmas(gray_images, peer_python),
        "blind": lambda: blind.benchmark_blind_denoising(data_directory),
        "blind-development": lambda: blind.benchmark_blind_denoising(
            data_directory, held_out=False
        ),
        **{
            name: partial(benchmark, data_directory)
            for name, benchmark in PUBLIC_DATA_PARTS.items()
        },
        **{
            name: partial(benchmark, data_directory, peer_python)
            for name, benchmark in PEER_PARTS.items()
        },
        **SAMPLE_IMAGE_PARTS,
    }
    for part in parts or ("race",):
        benchmarks[part]()


if __name__ == "__main__":
    main()
