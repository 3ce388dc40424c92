"""Fit `patch`'s recipes and their merging networks, and write them into the package."""

from pathlib import Path

import click

from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.patch import recipes
from experiments.tune import constants, merging
from experiments.tune.cases import CASE_BUILDERS, load_source_images


@click.command()
@click.argument("names", nargs=-1)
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
@click.option(
    "--images",
    "image_count",
    default=100,
    help="Number of images to fit the constants on; 0 skips that fit.",
)
@click.option(
    "--size", "relative_step", default=0.2, help="Trial step size, relative to each constant."
)
@click.option("--threads", "thread_count", type=int)
def main(
    names: tuple[str, ...],
    data_directory: Path,
    photograph_directory: Path,
    image_count: int,
    relative_step: float,
    thread_count: int | None,
) -> None:
    """Tune the recipes whose names contain any of NAMES, or all of them, and save them."""
    sources = load_source_images(data_directory, photograph_directory)
    with ThreadPool(thread_count) as thread_pool:
        for recipe_name in recipes.load_recipe_table():
            if not names or any(substring in recipe_name for substring in names):
                cases = CASE_BUILDERS[recipe_name.split()[-1]](sources, 600)
                if image_count:
                    constants.tune_constants(
                        recipe_name,
                        cases[: len(cases) * image_count // 600],
                        relative_step,
                        thread_pool,
                    )
                    constants.save_recipe(recipe_name)
                for step_count in (5_000, 20_000):
                    merging.fit_merge_network(recipe_name, cases, step_count, thread_pool)


if __name__ == "__main__":
    main()
