"""python -m experiments.fetch DIR: download the public test images from their git repositories.

sources.csv lists the repositories of each set, and checksums.csv holds the SHA-256 of each image's
pixels. Images are identified by that checksum, so a file that is renamed or recompressed upstream
is still found, and one whose pixels were altered is never installed.
"""

import csv
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click
import numpy as np
from PIL import Image

_DEFAULT_HOST = "https://github.com/"
_MANIFEST_DIRECTORY = Path(__file__).parent


def compute_checksum(path: Path) -> str | None:
    """Return the SHA-256 of an image's shape and RGB values, or None if `path` is unreadable."""
    try:
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB"))
    except OSError:
        return None
    return hashlib.sha256(str(pixels.shape).encode() + pixels.tobytes()).hexdigest()


def fetch_images(url: str, patterns: Sequence[str], expected_checksums: Mapping[Path, str]) -> None:
    """Clone the files of `url` that match `patterns`, and install those with an expected checksum.

    `expected_checksums` maps each destination path to the checksum of its image.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        clone_directory = Path(temporary_directory)
        _run_git(
            "clone",
            "--depth=1",
            "--filter=blob:none",
            "--no-checkout",
            "--",
            url,
            temporary_directory,
        )
        _run_git("-C", temporary_directory, "sparse-checkout", "set", "--no-cone", *patterns)
        _run_git("-C", temporary_directory, "checkout")
        paths_by_checksum = {
            compute_checksum(path): path for path in sorted(clone_directory.rglob("*.*"))
        }
        for destination, checksum in expected_checksums.items():
            if checksum in paths_by_checksum:
                _install_image(paths_by_checksum[checksum], destination)


def _run_git(*arguments: str) -> None:
    # Git would otherwise prompt for a login if the repository no longer exists.
    environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    subprocess.run(["git", *arguments], check=True, capture_output=True, text=True, env=environment)


def _install_image(source: Path, destination: Path) -> None:
    """Copy an image atomically, converting BMP and PGM to PNG."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial_path = destination.with_suffix(".part")
    if source.suffix.lower() == destination.suffix:
        partial_path.write_bytes(source.read_bytes())
    else:
        with Image.open(source) as image:
            image.convert("L").save(partial_path, "PNG")
    partial_path.replace(destination)


def _read_csv_rows(file_name: str) -> Iterator[dict[str, str]]:
    return csv.DictReader(
        (_MANIFEST_DIRECTORY / file_name).read_text(encoding="utf-8").splitlines()
    )


def _find_missing_images(expected_checksums: Mapping[Path, str]) -> dict[Path, str]:
    """Return the entries of `expected_checksums` whose file is missing or has another checksum."""
    return {
        path: checksum
        for path, checksum in expected_checksums.items()
        if compute_checksum(path) != checksum
    }


@click.command()
@click.argument(
    "output_directory", type=click.Path(file_okay=False, path_type=Path), default="data"
)
@click.argument(
    "set_names",
    nargs=-1,
    type=click.Choice(sorted({row["set"] for row in _read_csv_rows("sources.csv")})),
)
@click.option(
    "--host", default=_DEFAULT_HOST, show_default=True, help="Prefix of each repository's URL."
)
def main(output_directory: Path, set_names: tuple[str, ...], host: str) -> None:
    """Fetch SET_NAMES, or all sets, into OUTPUT_DIRECTORY. Images with valid checksums are kept."""
    rows = [
        row for row in _read_csv_rows("checksums.csv") if not set_names or row["set"] in set_names
    ]
    pending_checksums = _find_missing_images(
        {output_directory / row["set"] / row["file"]: row["sha256"] for row in rows}
    )
    for source in _read_csv_rows("sources.csv"):
        set_checksums = {
            path: checksum
            for path, checksum in pending_checksums.items()
            if path.parent.name == source["set"]
        }
        if not set_checksums:
            continue
        click.echo(f"{source['set']}: fetching from {source['repository']}", err=True)
        try:
            fetch_images(host + source["repository"], source["patterns"].split(), set_checksums)
        except subprocess.CalledProcessError as error:
            click.echo(f"  git failed: {' '.join(error.stderr.split())}", err=True)
        except OSError as error:
            raise click.ClickException(str(error)) from error
        pending_checksums = {
            path: checksum
            for path, checksum in pending_checksums.items()
            if path not in set_checksums
        } | _find_missing_images(set_checksums)
    if pending_checksums:
        raise click.ClickException(
            f"{len(pending_checksums)} of {len(rows)} images were not fetched, or differ from "
            f"their checksums; the first is {min(pending_checksums)}"
        )
    click.echo(f"{output_directory}: {len(rows)} images match their checksums")


if __name__ == "__main__":
    main()
