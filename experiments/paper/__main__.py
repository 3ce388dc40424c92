"""python -m experiments.paper --images DIR: regenerate both papers' results into one page."""

import itertools
import time
from pathlib import Path

import click

from experiments.paper import hirakawa, page, raphan
from experiments.paper.images import load_gray_images


@click.command()
@click.option(
    "--images",
    "image_directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="sample_images",
    help="Directory of clean PNG images.",
)
@click.option(
    "--output",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="results/paper",
)
def main(image_directory: Path, output_directory: Path) -> None:
    """Regenerate the papers' tables and figures as index.html and CSV files."""
    images, start_time, sections = load_gray_images(image_directory), time.monotonic(), []
    for section in itertools.chain(
        raphan.generate_sections(images), hirakawa.generate_sections(images)
    ):
        click.echo(f"{time.monotonic() - start_time:4.0f} s  {section.heading}", err=True)
        sections.append(section)
    click.echo(page.write_page(sections, output_directory))


if __name__ == "__main__":
    main()
