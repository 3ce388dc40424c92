"""Fit the error model, and write it into the package."""

from pathlib import Path

import click
import numpy as np

from denoise.kernels.thread_pool import ThreadPool
from denoise.pipeline.uncertainty import network
from experiments.tune.cases import load_source_images
from experiments.uncertainty import cases, training


@click.command()
@click.option(
    "--data", "data_directory", type=Path, default="data", help="Output directory of `make data`."
)
@click.option(
    "--directory",
    "photograph_directory",
    type=Path,
    default="results/fit",
    help="Cache directory for Debian's photographs.",
)
@click.option("--steps", "step_count", default=35_000)
@click.option("--threads", "thread_count", type=int)
def main(
    data_directory: Path, photograph_directory: Path, step_count: int, thread_count: int | None
) -> None:
    """Denoise simulated and real cases whose errors are known, and fit the model to them."""
    sources = load_source_images(data_directory, photograph_directory)

    def sample_case(seed: tuple[int, int]) -> training.CaseCells | None:
        make_case, _ = list(cases.CASE_KINDS.values())[seed[0]]
        rng = np.random.default_rng(seed)
        case = make_case(sources, rng)
        scored = cases.run_case(case, cases.draw_options(rng, case))
        return scored and training.sample_cells(scored, rng)

    seeds = [
        (kind_index, case_index)
        for kind_index, (_, case_count) in enumerate(cases.CASE_KINDS.values())
        for case_index in range(case_count)
    ]
    with ThreadPool(thread_count) as thread_pool:
        samples = list(filter(None, thread_pool.map(sample_case, seeds)))
    np.savez(
        network.WEIGHTS_PATH, allow_pickle=False, **training.train_network(samples, step_count)
    )


if __name__ == "__main__":
    main()
