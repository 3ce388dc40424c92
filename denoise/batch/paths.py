"""Resolve every job's paths, and reject conflicts between them before any work starts."""

import contextlib
import filecmp
import mmap
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from denoise import io
from denoise.batch.job import SIGNATURE, STREAM, Job, Location, format_error
from denoise.batch.request import Request
from denoise.batch.sources import (
    ReferenceDirectory,
    SourceFile,
    find_sources,
    is_plain_directory,
    parse_location,
    split_earlier_outputs,
)
from denoise.core.errors import DenoiseError, UsageError
from denoise.io.formats import CAMERA_RAW, DNG, ZARR
from denoise.io.identification import detect_format, get_format_by_suffix, is_zarr
from denoise.io.model import OUTPUT_STEM_SUFFIX
from denoise.io.naming import make_qualified_stem
from denoise.io.passthrough import get_copy_path
from denoise.report.model import Report

# Appended to the input's stem when an auxiliary output goes to a directory. TIFF stores floats.
_AUXILIARY_SUFFIXES = {
    "residual": "_residual.tif",
    "uncertainty": "_uncertainty.tif",
    "noisy": "_noisy.tif",
    "plot": "_plot.png",
    "saved_profile": "_noise.json",
}


@dataclass(frozen=True, kw_only=True)
class PathArguments:
    """The path arguments as typed, since a trailing slash denotes a directory."""

    images: Sequence[str]
    reference: str | None = None
    noise_map: str | None = None
    mask: str | None = None
    output: str | None = None
    residual: str | None = None
    uncertainty: str | None = None
    noisy: str | None = None
    plot: str | None = None
    saved_profile: str | None = None
    loaded_profile: str | None = None
    reports: Sequence[str] = ()
    recursive: bool = False
    skip_existing: bool = False


def plan_jobs(paths: PathArguments, request: Request) -> list[Job | Report]:
    """Return, for each input in order, its `Job`, or a `Report` if it has failed."""
    output_arguments = {role: getattr(paths, role) for role in ("output", *_AUXILIARY_SUFFIXES)}
    excluded = [path for path in (*output_arguments.values(), paths.reference) if path]
    sources, earlier_outputs = split_earlier_outputs(
        find_sources(paths.images, recursive=paths.recursive, excluded=excluded)
    )
    has_multiple_inputs = len(paths.images) > 1 or is_plain_directory(
        parse_location(paths.images[0])
    )
    is_single_series = len(sources) == 1 and bool(sources[0].member_names)
    destinations = {
        role: _Destination.from_argument(
            text, has_multiple_inputs and not (is_single_series and io.has_image_suffix(text))
        )
        for role, text in output_arguments.items()
        if text
    }
    if not request.noise_only:
        output = destinations.get("output", _Destination(None, is_directory=False))
        destinations["output"] = replace(output, is_cropped=request.is_partial)
    reference = _parse_reference(paths.reference)
    steps = [_plan_job(source, destinations, reference) for source in sources]

    shared_inputs: dict[str, Any] = {
        role: Path(path) for role in ("noise_map", "mask") if (path := getattr(paths, role))
    }
    steps = [replace(step, **shared_inputs) if isinstance(step, Job) else step for step in steps]

    jobs = [step for step in steps if isinstance(step, Job)]
    protected_paths = [Path(source.location) for source in sources if source.location != STREAM]
    protected_paths += [path for job in jobs for path in job.inputs]
    protected_paths += [Path(paths.loaded_profile)] if paths.loaded_profile else []
    if request.force and not paths.skip_existing:
        copies = {job.copy_output or job.output: job.source for job in jobs}
        protected_paths += [
            path
            for path in earlier_outputs
            if not (_has_output_signature(path) or _is_copy(path, copies.get(path)))
        ]
    _check_conflicts(
        jobs, [parse_location(report_path) for report_path in paths.reports], protected_paths
    )
    if paths.skip_existing:
        return [_resume_job(step) if isinstance(step, Job) else step for step in steps]
    return steps


@dataclass(frozen=True)
class _Destination:
    """The destination of one output role: a file, a directory, or (None) the input's directory."""

    location: Location | None
    is_directory: bool
    is_cropped: bool = False  # the output is a crop of the image

    @classmethod
    def from_argument(cls, text: str, has_multiple_inputs: bool) -> _Destination:
        location = parse_location(text)
        if is_plain_directory(location):
            return cls(location, is_directory=True)
        has_trailing_slash = (
            text.endswith(("/", os.sep)) and get_format_by_suffix(location) is not ZARR
        )
        if not (has_multiple_inputs or has_trailing_slash):
            return cls(location, is_directory=False)
        if (
            location == STREAM
            or os.path.lexists(location)
            or (not has_trailing_slash and io.has_image_suffix(location))
        ):
            hint = "; several images need one" if has_multiple_inputs else ""
            raise UsageError(f"{text} is not a directory{hint}")
        return cls(location, is_directory=True)

    def resolve_location(self, source: SourceFile, role: str) -> Location:
        if self.location is not None and not self.is_directory:
            return self.location
        if source.location == STREAM:
            if self.is_directory:
                raise UsageError(
                    f"standard input has no name to use in {self.location}; name a file"
                )
            return STREAM
        path = Path(source.location)
        directory = (
            path.parent if self.location is None else Path(self.location, source.relative_directory)
        )
        if role == "output" and source.member_names:  # a DICOM series is written as a directory
            stem = io.split_name(path.name)[0] if io.has_image_suffix(path) else path.name
            return directory / (stem + OUTPUT_STEM_SUFFIX)
        if role == "output":
            name = io.get_default_output_name(path)
            return directory / (_make_crop_name(name) if self.is_cropped else name)
        if get_format_by_suffix(path) in (CAMERA_RAW, DNG):  # a JPEG often has the same stem
            return directory / (make_qualified_stem(path) + _AUXILIARY_SUFFIXES[role])
        return directory / (io.split_name(path.name)[0] + _AUXILIARY_SUFFIXES[role])


def _make_crop_name(name: str) -> str:
    """Return the output name for a crop, with `_crop` to distinguish it from the full result.

    A format that copies the input's layout cannot store a crop, so it is replaced by TIFF,
    unless it is a video.
    """
    stem, suffix = io.split_name(name)
    needs_tiff = (
        (file_format := get_format_by_suffix(name)) is not None
        and file_format.written_from != "any"
        and file_format.module != "video"
    )
    input_stem = stem.removesuffix(OUTPUT_STEM_SUFFIX)
    return f"{input_stem}_crop{OUTPUT_STEM_SUFFIX}{'.tif' if needs_tiff else suffix}"


def _parse_reference(text: str | None) -> Location | ReferenceDirectory | None:
    if text is None:
        return None
    return (
        ReferenceDirectory(Path(text))
        if is_plain_directory(parse_location(text))
        else parse_location(text)
    )


def _plan_job(
    source: SourceFile,
    destinations: dict[str, _Destination],
    reference: Location | ReferenceDirectory | None,
) -> Job | Report:
    try:
        if source.error:
            raise DenoiseError(source.error)
        locations: dict[str, Any] = {
            role: destination.resolve_location(source, role)
            for role, destination in destinations.items()
        }
        output = destinations.get("output")
        if output and (output.is_directory or not output.location) and source.location != STREAM:
            locations["copy_output"] = get_copy_path(Path(source.location), locations["output"])
        return Job(
            source=source.location,
            member_names=source.member_names,
            reference=reference.find_reference(source)
            if isinstance(reference, ReferenceDirectory)
            else reference,
            output_directories=tuple(
                Path(locations[role]).parent
                for role in destinations
                if destinations[role].is_directory
            ),
            **locations,
        )
    except UsageError:
        raise
    except (DenoiseError, OSError) as error:
        return Report(input=str(source.location), status="failed", error=format_error(error))


def _check_conflicts(
    jobs: Sequence[Job], report_locations: Sequence[Location], protected_paths: Iterable[Path]
) -> None:
    """Raise `UsageError` if outputs share a path, or one is an input under any name or link."""
    inputs = {_get_file_identity(path): path for path in protected_paths}
    zarr_stores = {path.resolve(): path for path in inputs.values() if is_zarr(path)}
    job_outputs = [(str(job.source), location) for job in jobs for location in job.outputs]
    writers: dict[str, str] = {}
    for writer, location in [
        *job_outputs,
        *(("a report", report_location) for report_location in report_locations),
    ]:
        if isinstance(location, Path) and _get_file_identity(location) in inputs:
            raise UsageError(
                f"{location} is the input {inputs[_get_file_identity(location)]}, "
                "and an input is never replaced; choose another output, "
                "or leave earlier outputs out of the inputs"
            )
        for store in zarr_stores.keys() & Path(location).resolve().parents if zarr_stores else ():
            raise UsageError(f"{location} is inside the input {zarr_stores[store]}; choose another")
        key = STREAM if location == STREAM else os.path.realpath(location)
        if key in writers:
            writer_names = (
                f"{writers[key]} and {writer}" if writers[key] != writer else "two outputs"
            )
            raise UsageError(
                f"{writer_names} would both be written to {location}; use distinct paths"
            )
        writers[key] = writer


def _get_file_identity(path: Path) -> object:
    """Return (device, inode), or a unique object if `path` cannot be accessed."""
    try:
        status = path.stat()
    except OSError:
        return object()
    return status.st_dev, status.st_ino


def _has_output_signature(path: Path) -> bool:
    """Return whether the file contains `SIGNATURE`, and is not merely named like an output."""
    with (
        contextlib.suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(SIGNATURE.encode()) >= 0
    return False


def _is_copy(path: Path, source: Location | None) -> bool:
    return source is not None and filecmp.cmp(path, source, shallow=False)


def _is_existing_output(path: Path) -> bool:
    return path.is_file() or detect_format(path) is not None


def _resume_job(job: Job) -> Job:
    """Return `job` without its existing outputs, or marked as complete.

    The main output is published last, so a job that has one is complete.
    """

    def drop_if_existing(location: Location | None) -> Location | None:
        return None if isinstance(location, Path) and _is_existing_output(location) else location

    if job.copy_output and drop_if_existing(job.copy_output) is None:
        job = replace(job, output=job.copy_output)
    if job.outputs and drop_if_existing(job.outputs[0]) is None:
        return replace(job, is_complete=True)
    return replace(
        job,
        residual=drop_if_existing(job.residual),
        uncertainty=drop_if_existing(job.uncertainty),
        noisy=drop_if_existing(job.noisy),
        plot=drop_if_existing(job.plot),
        saved_profile=drop_if_existing(job.saved_profile),
    )
