"""Check that raw editors render a DNG written with `--strength 0` as they render the original.

It needs Debian's darktable, rawtherapee and libimage-exiftool-perl.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path

import click
import numpy as np
import rawpy
import tifffile
from numpy.typing import NDArray

from denoise import io
from denoise.io.formats import CAMERA_RAW, DNG
from denoise.io.identification import detect_format

MAX_MEAN_DIFFERENCE = 0.5  # mean absolute difference, on a scale of 0 to 255
MAX_SHIFT = 24  # pixels, since an editor may crop a camera raw file and a DNG differently
REQUIRED_PROGRAMS = ("darktable-cli", "rawtherapee-cli", "exiftool")
DENOISE_COMMAND = (sys.executable, "-c", "from denoise_cli.main import main; main()")


def run_command(*command: object) -> str:
    arguments = list(map(str, command))
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


def render_with_libraw(raw_path: Path, _: Path) -> NDArray:
    """Render with LibRaw's default of automatic brightness."""
    with rawpy.imread(str(raw_path)) as raw_image:
        return raw_image.postprocess(use_camera_wb=True, output_bps=16)


def render_with_darktable(raw_path: Path, output_path: Path) -> NDArray:
    settings = ("plugins/imageio/format/tiff/bpp=16", "plugins/imageio/format/tiff/compress=0")
    config_options = [argument for setting in settings for argument in ("--conf", setting)]
    directory_options = (
        "--configdir",
        output_path.parent / "darktable",
        "--cachedir",
        output_path.parent / "cache",
    )
    run_command(
        "darktable-cli", raw_path, output_path, "--core", *directory_options, *config_options
    )
    return tifffile.imread(output_path, key=0)


def render_with_rawtherapee(raw_path: Path, output_path: Path) -> NDArray:
    """Render with the neutral profile, since the default copies the embedded preview's tones."""
    run_command("rawtherapee-cli", "-o", output_path, "-t", "-b16", "-c", raw_path)
    return tifffile.imread(output_path, key=0)


RENDERERS = {
    "LibRaw": render_with_libraw,
    "darktable": render_with_darktable,
    "RawTherapee": render_with_rawtherapee,
}


def compute_aligned_difference(first_image: NDArray, second_image: NDArray) -> float:
    """Return the mean absolute difference of two 16-bit images at their best alignment.

    The result is on a scale of 0 to 255, and infinite if the shapes differ by over 2·MAX_SHIFT.
    """
    if np.abs(np.subtract(first_image.shape, second_image.shape)).max() > 2 * MAX_SHIFT:
        return np.inf
    height, width = np.minimum(first_image.shape[:2], second_image.shape[:2]) - 2 * MAX_SHIFT

    def compute_mean_difference(shift: tuple[int, ...], stride: int) -> float:
        first_crop, second_crop = (
            image[top : top + height : stride, left : left + width : stride]
            for image, (top, left) in ((first_image, (MAX_SHIFT,) * 2), (second_image, shift))
        )
        return float(np.abs(np.subtract(first_crop, second_crop, dtype=np.float32)).mean() / 257)

    shifts = product(range(2 * MAX_SHIFT + 1), repeat=2)
    return compute_mean_difference(
        min(shifts, key=lambda shift: compute_mean_difference(shift, 37)), 1
    )


def compare_renderings(
    render: Callable[[Path, Path], NDArray], raw_path: Path, copy_path: Path
) -> tuple[str, bool]:
    """Return the table cell for one editor, and whether the check passes."""
    images = []
    for index, path in enumerate((raw_path, copy_path)):
        try:
            images.append(render(path, copy_path.with_name(f"{render.__name__}{index}.tif")))
        except subprocess.CalledProcessError, rawpy.LibRawError, FileNotFoundError:
            images.append(np.empty(0))
    is_original_rendered, is_copy_rendered = (image.size > 0 for image in images)
    if is_original_rendered and is_copy_rendered:
        mean_difference = compute_aligned_difference(*images)
        return f"{mean_difference:.2f}", mean_difference <= MAX_MEAN_DIFFERENCE
    if is_original_rendered:
        return "rejects the copy", False
    return "opens only the copy" if is_copy_rendered else "opens neither", True


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(paths: tuple[Path, ...]) -> None:
    if missing_programs := [name for name in REQUIRED_PROGRAMS if not shutil.which(name)]:
        raise click.ClickException(f"install {', '.join(missing_programs)} first")
    file_paths = [file_path for path in paths for file_path in (sorted(path.glob("*")) or [path])]
    all_passed = True
    click.echo(f"| File | {' | '.join(RENDERERS)} | exiftool |\n{'|---' * 5}|")
    for raw_path in (path for path in file_paths if detect_format(path) in (CAMERA_RAW, DNG)):
        with tempfile.TemporaryDirectory() as directory:
            copy_path = Path(directory, io.get_default_output_name(raw_path))
            run_command(
                *DENOISE_COMMAND,
                raw_path,
                "--strength",
                0,
                "--sigma",
                1,
                "--no-estimate",
                "-o",
                copy_path,
            )
            cells, pass_flags = zip(
                *(compare_renderings(render, raw_path, copy_path) for render in RENDERERS.values()),
                strict=True,
            )
            validation_output = run_command("exiftool", "-s3", "-validate", copy_path).strip()
        click.echo(f"| {raw_path.name} | {' | '.join(cells)} | {validation_output} |")
        all_passed &= all(pass_flags) and "Error" not in validation_output
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
