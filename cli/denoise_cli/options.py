"""The command's options, in the groups that `--help` shows. This imports nothing heavy."""

from typing import Any

import click

from denoise import OPTION_CHOICES


def _make_option(names: str, metavar: str, help: str, **attributes: Any) -> click.Option:
    return click.Option(names.split(), metavar=metavar, help=help, **attributes)


def _make_flag(names: str, help: str) -> click.Option:
    return click.Option(names.split(), is_flag=True, help=help)


def _make_float_option(names: str, metavar: str, help: str) -> click.Option:
    return _make_option(names, metavar, help, type=float)


def _make_choice_option(name: str, help: str) -> click.Option:
    return _make_option(f"--{name}", "NAME", help, type=click.Choice(OPTION_CHOICES[name]))


# Each option is passed to `denoise_files`, which has the defaults and validates the values.
OPTION_GROUPS = {
    "Output": [
        _make_option(
            "-o --output", "FILE|DIR", "Its suffix picks the format; - is standard output."
        ),
        _make_flag("-f --force", "Replace existing outputs. Never replaces an input."),
        _make_option("--dtype", "TYPE", "The sample type: uint8, uint16, float32..."),
        _make_option(
            "--quality",
            "1..100",
            "For JPEG, video and other lossy formats.",
            type=int,
        ),
        _make_flag("--allow-loss", "Convert even if depth, alpha or pages are lost."),
    ],
    "Noise (measured, unless you state its variance, S² + G·(f - B) + (C·f)²)": [
        _make_float_option("--sigma", "S", "Gaussian noise, in the file's own units."),
        _make_float_option("--gain", "G", "File units per electron: 1 / FITS's GAIN."),
        _make_float_option("--offset", "B", "The pixel value at which no photon arrives."),
        _make_float_option("--speckle", "C", "Noise in proportion to the pixel value f."),
        _make_option("--noise-region", "WxH+X+Y", "Measure the noise in this flat area."),
        _make_option("--noise-map", "FILE", "An image of S for each pixel."),
        _make_option("--noise", "FILE.json", "A noise profile from --save-noise."),
        _make_option("--save-noise", "FILE|DIR", "Keep the noise model as a profile."),
        _make_flag("--noise-only", "Measure and report the noise; write no image."),
    ],
    "Denoising": [
        _make_choice_option("method", f"{', '.join(OPTION_CHOICES['method'])}."),
        _make_choice_option("effort", "fast, normal (the default) or best."),
        _make_float_option("--strength", "K", "Scale the reduction: 0 is none, 1 the default."),
        _make_float_option("--luma", "K", "The same for brightness alone; less keeps grain."),
        _make_float_option("--chroma", "K", "The same for colour alone."),
        _make_flag("--hot-pixels", "Repair isolated outliers too."),
        _make_flag("--destripe", "Remove row and column offsets, however strong."),
        _make_choice_option("frames", "auto, independent, repeats, or joint: files too."),
        _make_option("--crop", "WxH+X+Y", "Only this part, to try settings quickly."),
        _make_option("--frame-range", "A:B", "Only frames A to B-1, counted from 0."),
        _make_option("--mask", "FILE", "Only where this image is nonzero."),
        _make_option("--axes", "TZCYX", "T time, Z depth, E bands, C channels, S colour."),
        _make_option("--dataset", "PATH", "Which array of an HDF5 or Zarr file."),
        _make_option("--mosaic", "RGGB", "The filters of an undemosaiced frame, or none."),
    ],
    "Evaluation": [
        _make_option("--reference", "FILE|DIR", "Clean image(s), for the exact PSNR."),
        _make_flag("--add-noise", "Take IMAGE as clean, and add the stated noise."),
        _make_option("--seed", "N", "For --add-noise; 0 by default.", type=int),
        _make_option("--save-noisy", "FILE|DIR", "Keep the image that --add-noise made."),
        _make_float_option("--peak", "P", "PSNR's peak; by default the file's maximum."),
        click.Option(
            ["--no-estimate", "estimate"],
            flag_value=False,
            default=True,
            is_flag=True,
            help="Skip the PSNR estimate, which takes time.",
        ),
        _make_option("--residual", "FILE|DIR", "Write what was removed."),
        _make_option("--uncertainty", "FILE|DIR", "Write each pixel's standard error."),
        _make_option("--plot", "FILE|DIR", "Draw the coring functions, or else the noise."),
    ],
    "Reports": [
        _make_flag("--json", "Print one JSON object a line, for each file."),
        _make_option("--csv", "FILE", "Write a table of the results."),
        _make_option("--html", "FILE", "Write a page with before-and-after sliders."),
        _make_flag("-q --quiet", "Print only errors."),
        _make_flag("--debug", "Show a traceback for each error."),
    ],
    "Running": [
        _make_flag("-r --recursive", "Search subdirectories; keep the tree under -o."),
        _make_flag("--skip-existing", "Skip inputs whose output exists, to resume."),
        _make_option("--threads", "N", "All cores by default.", type=int),
        _make_option("--cluster", "ADDRESS", "Run on the Dask scheduler at this address."),
    ],
}
# Options of the papers' methods, which `--help` lists without descriptions.
PAPER_OPTIONS = [
    _make_choice_option("pyramid", ""),
    _make_choice_option("transform", ""),
    _make_option("--order", "K", "", type=int),
    _make_flag("--oracle", ""),
]
ALL_OPTIONS = [option for group in (*OPTION_GROUPS.values(), PAPER_OPTIONS) for option in group]
