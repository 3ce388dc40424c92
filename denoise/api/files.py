"""The public functions for files. The command is a client of `denoise_files`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from denoise import io
from denoise.api.keywords import (
    FileKeywords,
    PathArgument,
    build_options,
    check_keywords,
    check_peak,
    check_type,
    resolve_hints,
    resolve_noise,
)
from denoise.batch.job import STREAM
from denoise.batch.paths import PathArguments, plan_jobs
from denoise.batch.request import Request
from denoise.batch.runner import BatchRun
from denoise.core.axes import parse_axes
from denoise.core.errors import DenoiseError, UsageError
from denoise.core.frame_range import parse_frame_range
from denoise.core.tiling import parse_geometry
from denoise.report.model import Report

_NOISE_TERMS = ("sigma", "gain", "offset", "speckle")
# Each keyword requires at least one of the listed keywords.
_REQUIRED_KEYWORDS = {
    "add_noise": ("sigma", "gain", "speckle", "noise"),
    "seed": ("add_noise",),
    "save_noisy": ("add_noise",),
    "oracle": ("reference", "add_noise"),
}
# Each keyword cannot be combined with any of the listed keywords.
_CONFLICTING_KEYWORDS = {
    "add_noise": ("reference", "noise_map"),
    "noise_map": ("sigma", "noise", "noise_only", "save_noise"),
    "noise_only": (
        "output",
        "residual",
        "uncertainty",
        "reference",
        "dtype",
        "quality",
        "crop",
        "mask",
    ),
    "crop": ("oracle",),
    "noise_region": ("noise_map",),
}
_REQUEST_KEYWORDS = (
    *("add_noise", "seed", "noise_only", "estimate", "peak", "axes", "dtype", "quality"),
    *("allow_loss", "force", "recursive", "dataset", "measure_skipped"),
)


def denoise_files(
    paths: PathArgument | Iterable[PathArgument],
    output_directory: PathArgument | None = None,
    *,
    output: PathArgument | None = None,
    **keywords: Unpack[FileKeywords],
) -> BatchRun:
    """Denoise image files, as the command does, keeping their formats and metadata.

    Arguments are validated at once. The work runs while the result is iterated, and stops, leaving
    no partial file, when the iterator is closed.

    Parameters
    ----------
    paths : path or iterable of paths
        Files, directories to search, or "-" for standard input.
    output_directory : path, optional
        Where `NAME_denoised.EXT` is written; beside each input by default.
    output : path, optional
        Instead of `output_directory`: a file, whose suffix picks the format, or a directory.
    sigma, gain, offset, speckle, noise, method, effort, strength, luma, chroma, hot_pixels
        As for `denoise`, in the file's own units. `sigma` is a number, and `noise` may be the path
        of a noise profile.
    noise_region, destripe, axes, mosaic, frames, threads, pyramid, transform, order, progress
        As for `denoise`. With `frames="joint"`, files of one shape are a sequence.
    noise_map : path, optional
        An image of σ for each pixel.
    mask : path, optional
        An image that is nonzero where the input is denoised: one plane, one volume or all planes.
    noise_only : bool
        Measure the noise, and write no result.
    crop : str, optional
        Denoise only the region "WxH+X+Y".
    frame_range : str, optional
        Denoise only the frames "A:B" of a stack or video, counted from 0 and excluding B.
    dataset : str, optional
        The array to denoise in an HDF5 or Zarr file.
    force, skip_existing : bool
        Replace existing outputs, or skip their inputs. An input is never replaced.
    measure_skipped : bool
        Measure the noise, and any exact PSNR, of skipped files too. True by default.
    recursive : bool
        Search subdirectories, and keep their tree in the output directory.
    dtype : str, optional
        The output's sample type.
    quality : int, optional
        From 1 to 100, for lossy formats.
    allow_loss : bool
        Convert even if depth, alpha or pages are lost.
    reference : path, optional
        The clean file, or a directory of them, for an exact PSNR.
    add_noise, oracle : bool
        Take the input as clean and add the stated noise; let "threshold" see the clean image.
    seed : int, optional
        For `add_noise`; 0 by default.
    peak : float, optional
        The PSNR's peak; by default the file's maximum.
    estimate : bool
        Estimate the result's PSNR if there is no clean image. True by default.
    residual, save_noisy, plot, save_noise : path, optional
        A file or directory for what was removed, the image that `add_noise` made, a plot, and the
        noise profile.
    uncertainty : path, optional
        A file or directory for the standard error of each sample of the result, as floats.
    csv, html : path, optional
        Reports on all files, which are written after the last.
    cluster : str, optional
        The address of a Dask scheduler that runs the jobs.
    format_message : callable, optional
        Rewrites each note and error in the reports, which name parameters in backticks.

    Returns
    -------
    BatchRun
        An iterator of one `Report` per input, in order; `len()` gives their number.
        A file that fails has the status "failed", and stops no other.

    Raises
    ------
    DenoiseError
        If the arguments are invalid, or outputs conflict. Nothing is written then.
    """
    check_type("output_directory", output_directory, PathArgument | None)
    check_type("output", output, PathArgument | None)
    if output_directory is not None:
        if output is not None:
            raise UsageError("give either `output` or `output_directory`, not both")
        output = os.fsdecode(output_directory) + "/"  # the slash marks a directory
    return _plan_run(paths, output, keywords)


def denoise_file(
    path: PathArgument, output_path: PathArgument | None = None, **keywords: Unpack[FileKeywords]
) -> Report:
    """Denoise one image file, keeping its format and metadata.

    Parameters
    ----------
    path : path
        The input. A DICOM series or a Zarr store is one image.
    output_path : path, optional
        Its suffix picks the format. By default it is `NAME_denoised.EXT` beside the input.
    **keywords
        Any keyword of `denoise_files`.

    Returns
    -------
    Report
        The noise, the PSNR, the output's path and any notes.

    Raises
    ------
    DenoiseError
        If the arguments are invalid or the file fails. Nothing is written then.
    """
    check_type("path", path, PathArgument)
    check_type("output_path", output_path, PathArgument | None)
    run = _plan_run([path], output_path, keywords)
    if len(run) != 1:
        raise UsageError(f"{path} holds {len(run)} images; use denoise_files")
    (report,) = run
    if report.status == "failed":
        raise DenoiseError(f"{report.input}: {report.error}")
    return report


def _plan_run(paths: Any, output: PathArgument | None, keywords: Mapping[str, Any]) -> BatchRun:
    check_keywords(keywords, FileKeywords)
    arguments: dict[str, Any] = {
        name: _format_path(value) if isinstance(value, os.PathLike) else value
        for name, value in {**keywords, "output": output}.items()
        if value is not None
    }
    images = _parse_paths(paths)
    _check_combinations(arguments, images)
    request = _build_request(arguments)
    report_paths: dict[str, str] = {
        name: arguments[name] for name in ("csv", "html") if name in arguments
    }
    path_arguments = PathArguments(
        images=images,
        noisy=arguments.get("save_noisy"),
        saved_profile=arguments.get("save_noise"),
        loaded_profile=noise if isinstance(noise := arguments.get("noise"), str) else None,
        reports=list(report_paths.values()),
        recursive=request.recursive,
        skip_existing=arguments.get("skip_existing", False),
        **{
            name: arguments.get(name)
            for name in (
                "reference",
                "noise_map",
                "mask",
                "output",
                "residual",
                "uncertainty",
                "plot",
            )
        },
    )
    return BatchRun(
        plan_jobs(path_arguments, request) if images else [],
        request,
        report_paths=report_paths,
        arguments={**arguments, "paths": images},
        threads=arguments.get("threads"),
        cluster_address=arguments.get("cluster"),
        on_progress=arguments.get("progress"),
        format_message=arguments.get("format_message", str),
    )


def _format_path(path: PathArgument) -> str:
    """Return `path` as text. Only the string "-" is a standard stream; a `Path` is a file."""
    text = os.fsdecode(path)
    return f"./{text}" if text == STREAM and not isinstance(path, str) else text


def _parse_paths(paths: Any) -> list[str]:
    paths = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    for path in paths:
        check_type("paths", path, PathArgument)
    return list(map(_format_path, paths))


def _check_combinations(arguments: Mapping[str, Any], images: list[str]) -> None:
    given_names = {name for name, value in arguments.items() if value is not False}
    for name in sorted(given_names):
        if name in _REQUIRED_KEYWORDS and given_names.isdisjoint(_REQUIRED_KEYWORDS[name]):
            required = " or ".join(f"`{other}`" for other in _REQUIRED_KEYWORDS[name])
            raise UsageError(f"`{name}` needs {required}")
        for other in sorted(given_names.intersection(_CONFLICTING_KEYWORDS.get(name, ()))):
            raise UsageError(f"`{name}` and `{other}` are incompatible; drop one")
    if STREAM in images and len(images) > 1:
        raise UsageError("standard input (-) must be the only input")
    if arguments.get("reference") == STREAM and images == [STREAM]:
        raise UsageError("the image and its reference can't both come from standard input")


def _build_request(arguments: Mapping[str, Any]) -> Request:
    if "axes" in arguments:
        parse_axes(arguments["axes"])
    if (dtype := arguments.get("dtype")) not in (None, *io.DTYPES):
        raise UsageError(f"`dtype` is {dtype}; choose from {', '.join(io.DTYPES)}")
    if not 1 <= (quality := arguments.get("quality", 1)) <= 100:
        raise UsageError(f"`quality` is {quality}; give an integer from 1 to 100")
    for name, minimum in (("seed", 0), ("threads", 1)):
        if arguments.get(name, minimum) < minimum:
            raise UsageError(f"`{name}` is {arguments[name]}; give {minimum} or more")
    check_peak(arguments.get("peak"))
    return Request(
        options=build_options(arguments, oracle=arguments.get("oracle", False)),
        noise=resolve_noise(arguments, 0 if "noise_map" in arguments else arguments.get("sigma")),
        hints=resolve_hints(arguments),
        crop=parse_geometry(arguments["crop"], "crop") if "crop" in arguments else None,
        frame_range=parse_frame_range(text) if (text := arguments.get("frame_range")) else None,
        collect_previews="html" in arguments,
        **{name: arguments[name] for name in _REQUEST_KEYWORDS if name in arguments},
    )
