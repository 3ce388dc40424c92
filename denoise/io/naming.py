"""Default output names, and selection of the output format from the destination's suffix."""

import os
from contextlib import suppress
from pathlib import Path

from denoise.core.errors import DenoiseError
from denoise.io.formats import CAMERA_RAW, DNG, FORMATS, FileFormat
from denoise.io.header_pairs import DATA_SUFFIXES, HEADER_SUFFIX, find_header_pair
from denoise.io.identification import detect_format, get_format_by_suffix, get_suffix, split_name
from denoise.io.model import OUTPUT_STEM_SUFFIX
from denoise.io.reading import OpenFile, open_file

# Vendor TIFF variants. Rewriting doesn't preserve their layout, so the output gets a TIFF suffix.
_VENDOR_TIFF_SUFFIXES = (".lsm", ".stk", ".svs", ".ndpi", ".scn", ".qptiff", ".bif")


def get_default_output_name(path: Path | str) -> str:
    """Return the default output name for `path`, replacing a suffix that mismatches the content."""
    stem, suffix = split_name(Path(path).name)
    input_format = detect_format(Path(path))
    if input_format is None:
        return stem + OUTPUT_STEM_SUFFIX + suffix
    if input_format is CAMERA_RAW and _has_raw_name_collision(Path(path)):
        stem = make_qualified_stem(path)
    substitute_suffix = input_format.substitute_suffix
    if input_format.substitute_varies:
        with suppress(DenoiseError), open_file(path) as file:  # the job will report a failure
            substitute_suffix = file.substitute_suffix or substitute_suffix
    has_format_suffix = (
        get_format_by_suffix(path) is not None or suffix.lower() in _VENDOR_TIFF_SUFFIXES
    )
    if has_format_suffix and not substitute_suffix and suffix.lower() not in input_format.suffixes:
        suffix = input_format.suffixes[0]
    return stem + OUTPUT_STEM_SUFFIX + (substitute_suffix or suffix)


def make_qualified_stem(path: Path | str) -> str:
    """Return `IMG_1_CR2` for `IMG_1.CR2`, to distinguish raw files that share a stem."""
    stem, suffix = split_name(Path(path).name)
    return stem + suffix.replace(".", "_")


def _has_raw_name_collision(path: Path) -> bool:
    """Return whether another raw file in the directory of `path` has the same default output."""
    stem, input_suffix = split_name(path.name)
    other_suffixes = {*CAMERA_RAW.suffixes, *DNG.suffixes} - {input_suffix.lower()}
    names = (
        stem + cased_suffix
        for suffix in other_suffixes
        for cased_suffix in (suffix, suffix.upper())
    )
    return any(os.path.lexists(path.parent / name) for name in names)


def has_image_suffix(path: Path | str) -> bool:
    """Return whether `path` ends in the suffix of an image format."""
    return get_format_by_suffix(path) is not None


def resolve_data_destination(file: OpenFile, destination: Path | str) -> Path | str:
    """Return the data file's path if `destination` is the header of a pair, else `destination`."""
    pair = find_header_pair(file.source.path)
    if pair is None or get_suffix(destination) != HEADER_SUFFIX:
        return destination
    is_header_suffix_appended = pair.header_path.stem == pair.data_path.name and get_suffix(
        Path(destination).stem
    )
    return Path(destination).with_suffix("" if is_header_suffix_appended else pair.data_path.suffix)


def choose_output_format(file: OpenFile, destination: Path | str) -> FileFormat:
    """Return the format that the suffix of `destination` denotes, or else the input's default."""
    substitute_suffix = file.substitute_suffix or file.format.substitute_suffix
    default_format = (substitute_suffix and get_format_by_suffix(substitute_suffix)) or file.format
    suffix, suffix_format = get_suffix(destination), get_format_by_suffix(destination)
    has_no_format_suffix = suffix_format is None and (
        file.is_directory or suffix in ("", get_suffix(file.source.name))
    )
    if (
        has_no_format_suffix
        or suffix in default_format.suffixes
        or (default_format.has_separate_header and suffix in DATA_SUFFIXES)
    ):
        return default_format
    if suffix_format is None:
        writable_suffixes = ", ".join(
            file_format.suffixes[0] for file_format in FORMATS if file_format.written_from == "any"
        )
        raise DenoiseError(f"can't write {suffix} files; use one of {writable_suffixes}")
    if suffix_format.written_from == "none":
        raise DenoiseError(
            f"{suffix_format.name} is read but not written; write {suffix_format.substitute_suffix}"
        )
    if suffix_format.written_from == "native" and (
        suffix_format.module != file.format.module or suffix_format.module == "simple"
    ):
        raise DenoiseError(
            f"{file.format.name} can't be converted to {suffix_format.name}; write .tif"
        )
    return suffix_format
