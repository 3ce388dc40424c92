"""python -m experiments.paper.raphan.speed: time the subband methods against pyrtools."""

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray
from pyrtools.pyramids import SteerablePyramidFreq

from denoise import coring, denoise
from denoise.transforms.pyramid_filters import LEVEL_COUNT
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr
from experiments.paper.images import load_gray_images
from experiments.paper.raphan.common import draw_samples

_SIGMA = 39.0  # the paper's highest noise on lena


def _format_fastest_time(function: Callable[[], object]) -> str:
    return f"{1000 * min(timeit.repeat(function, number=1, repeat=10)):6.1f} ms"


def _run_pyrtools_round_trip(image: NDArray, order: int) -> NDArray:
    return SteerablePyramidFreq(image, LEVEL_COUNT, order).recon_pyr()


@click.command()
@click.argument("image_path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(image_path: Path) -> None:
    """Print the best of ten runs on IMAGE_PATH, a clean PNG file, and on a million samples."""
    clean = load_gray_images(image_path.parent)[image_path.stem]
    noisy = add_gaussian_noise(clean, _SIGMA, 0)
    for order in (1, 3):
        timing = _format_fastest_time(partial(_run_pyrtools_round_trip, noisy, order))
        click.echo(f"{timing}  pyrtools, {order + 1} orientations: analysis and synthesis")
    for method in ("priorfree", "ggd", "threshold"):
        run_denoiser = partial(denoise, noisy, sigma=_SIGMA, method=method)
        timings = " ".join(
            _format_fastest_time(partial(run_denoiser, threads=thread_count))
            for thread_count in (1, 2)
        )
        click.echo(
            f"{timings}  {method} on 1 and 2 threads: "
            f"{compute_clipped_psnr(run_denoiser(), clean):.2f} dB"
        )
    samples = draw_samples(coring.PRIORS["laplacian"], sample_count=10**6, sigma=1, seed=0)[1]
    click.echo(f"{_format_fastest_time(partial(np.sort, samples))}  numpy.sort")
    for estimator in (coring.prior_free, coring.generalised_gaussian, coring.choose_threshold):
        click.echo(
            f"{_format_fastest_time(partial(estimator, samples, sigma=1))}  {estimator.__name__}"
        )


if __name__ == "__main__":
    main()
