"""Find the images that the arguments name, and their references."""

import functools
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from denoise import io
from denoise.batch.job import STREAM, Location
from denoise.core.errors import DenoiseError
from denoise.io.formats import CAMERA_RAW, DICOM
from denoise.io.header_pairs import find_header_pair
from denoise.io.identification import detect_format, get_format_by_suffix, has_signature, is_zarr
from denoise.io.model import OUTPUT_STEM_SUFFIX
from denoise.io.naming import make_qualified_stem
from denoise.io.series import group_series

# Non-image files also use these suffixes, so such a file must have an image signature.
AMBIGUOUS_SUFFIXES = (".hdr", ".nc", ".hdf", ".map", ".rec", ".st", ".ali", ".ima")


class SourceFile(NamedTuple):
    """An input file or DICOM series, or the error that its discovery caused."""

    location: Location
    relative_directory: Path = Path()  # its parent, relative to the search root
    error: str | None = None
    member_names: tuple[str, ...] = ()  # the names of the files, if it is a DICOM series


def parse_location(argument: str) -> Location:
    return STREAM if argument in (STREAM, "/dev/stdin", "/dev/stdout") else Path(argument)


def is_plain_directory(location: Location) -> bool:
    """Return whether `location` is a directory other than a Zarr store."""
    return isinstance(location, Path) and location.is_dir() and not is_zarr(location)


def find_sources(
    arguments: Sequence[str], *, recursive: bool, excluded: Collection[str]
) -> list[SourceFile]:
    """Return each input once, in order. Searches skip the directories in `excluded`."""
    excluded_paths = {os.path.realpath(directory) for directory in excluded}
    unique_sources: dict[object, SourceFile] = {}
    for location in map(parse_location, arguments):
        sources = [SourceFile(location)]
        if is_plain_directory(location):
            sources = list(_search_directory(Path(location), Path(), recursive, excluded_paths))
            hint = "" if recursive else "; `recursive=True` searches subdirectories too"
            error_message = f"directory has no images other than earlier outputs{hint}"
            sources = sources or [SourceFile(location, error=error_message)]
        for source in sources:
            directory, name = os.path.split(source.location)
            unique_sources.setdefault((os.path.realpath(directory), name), source)
    return _merge_dicom_series(_drop_paired_headers(list(unique_sources.values())))


def _drop_paired_headers(sources: list[SourceFile]) -> list[SourceFile]:
    """Drop each .hdr file whose data file is also in `sources`."""
    paths = {source.location for source in sources if isinstance(source.location, Path)}
    pairs = filter(
        None, (find_header_pair(path) for path in paths if path.suffix.lower() == ".hdr")
    )
    formats = {pair: detect_format(pair.data_path) for pair in pairs if pair.data_path in paths}
    headers = {
        pair.header_path
        for pair, file_format in formats.items()
        if file_format and file_format.has_separate_header
    }
    return [source for source in sources if source.location not in headers]


def _merge_dicom_series(sources: list[SourceFile]) -> list[SourceFile]:
    """Replace the files of each DICOM series by one source.

    Its location is their directory if that has no other series, and otherwise the first file.
    """
    sources_by_directory: dict[Path, dict[Path, SourceFile]] = defaultdict(dict)
    for source in sources if sources[1:] else ():
        path = source.location
        if isinstance(path, Path) and not source.error and detect_format(path) is DICOM:
            sources_by_directory[path.parent][path] = source
    replacements: dict[Location, SourceFile | None] = {}
    for directory, sources_by_path in sources_by_directory.items():
        series = group_series(list(sources_by_path)) if len(sources_by_path) > 1 else []
        replacements |= dict.fromkeys(sources_by_path if series else ())
        for paths in series:
            source = sources_by_path[paths[0]]
            if paths[1:]:
                source = source._replace(member_names=tuple(path.name for path in paths))
            if paths[1:] and len(series) == 1 and directory.name not in ("", ".."):
                source = source._replace(
                    location=directory, relative_directory=source.relative_directory.parent
                )
            replacements[paths[0]] = source
    return list(filter(None, (replacements.get(source.location, source) for source in sources)))


def _search_directory(
    directory: Path, relative_directory: Path, recursive: bool, excluded_paths: set[str]
) -> Iterator[SourceFile]:
    try:
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except OSError as error:
        yield SourceFile(directory, error=error.strerror)
        return
    for path in paths:
        if not is_plain_directory(path):
            if _is_input(path):
                yield SourceFile(path, relative_directory)
        elif recursive and not path.is_symlink() and os.path.realpath(path) not in excluded_paths:
            is_earlier_output = path.name.endswith(OUTPUT_STEM_SUFFIX) and detect_format(path)
            if not is_earlier_output:
                yield from _search_directory(
                    path, relative_directory / path.name, recursive, excluded_paths
                )


def _is_input(path: Path) -> bool:
    """Return whether a search includes `path`. A non-image with an image suffix fails later."""
    if io.split_name(path.name)[0].endswith(OUTPUT_STEM_SUFFIX):
        return False
    if is_zarr(path):
        return True
    if not path.is_file():  # reading a named pipe would block
        return path.is_symlink() and io.has_image_suffix(path)
    if path.suffix.lower() in AMBIGUOUS_SUFFIXES:
        return has_signature(path)
    return io.has_image_suffix(path) or io.is_image(path)


def split_earlier_outputs(sources: Sequence[SourceFile]) -> tuple[list[SourceFile], list[Path]]:
    """Return the true inputs, and the paths named like the output of another source.

    A wildcard such as `*.png` matches both.
    """

    def get_absolute_stem(source: SourceFile) -> str:
        directory, name = os.path.split(source.location)
        return str(Path(os.path.realpath(directory), io.split_name(name)[0]))

    output_stems = {get_absolute_stem(source) + OUTPUT_STEM_SUFFIX for source in sources}
    output_stems |= {
        str(
            Path(get_absolute_stem(source)).with_name(
                make_qualified_stem(source.location) + OUTPUT_STEM_SUFFIX
            )
        )
        for source in sources
        if get_format_by_suffix(source.location) is CAMERA_RAW
    }
    earlier_outputs = [
        Path(source.location) for source in sources if get_absolute_stem(source) in output_stems
    ]
    if earlier_outputs:
        logging.getLogger("denoise").info(
            "ignored %d earlier output(s), such as %s", len(earlier_outputs), earlier_outputs[0]
        )
    return [
        source for source in sources if get_absolute_stem(source) not in output_stems
    ], earlier_outputs


class ReferenceDirectory:
    """A directory of clean images, matched to the inputs by name or else by stem."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._get_names_by_stem = functools.cache(_group_names_by_stem)

    def find_reference(self, source: SourceFile) -> Path:
        directory, name = self._directory / source.relative_directory, Path(source.location).name
        if (directory / name).exists():
            return directory / name
        if (
            source.member_names
            and not source.relative_directory.parts
            and detect_format(directory) is DICOM
        ):
            return directory
        candidates = self._get_names_by_stem(directory).get(io.split_name(name)[0], [])
        if len(candidates) != 1:
            description = f"several: {', '.join(candidates)}" if candidates else "none"
            raise DenoiseError(
                f"{directory} needs one reference of the same name, and has {description}"
            )
        return directory / candidates[0]


def _group_names_by_stem(directory: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for path in sorted(filter(io.has_image_suffix, directory.glob("*"))):
        names.setdefault(io.split_name(path.name)[0], []).append(path.name)
    return names
