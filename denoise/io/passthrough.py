"""Passthrough of a file from which nothing is removed, since encoding it again would add loss."""

from pathlib import Path

from denoise.io.formats import JPEG, TIFF
from denoise.io.identification import detect_format, get_format_by_suffix, get_suffix, split_name
from denoise.io.reading import OpenFile

COPY_NOTE = "nothing was removed, so the file is copied byte for byte"


def can_copy_file(file: OpenFile, destination: Path | str) -> bool:
    """Return whether a rewrite would change `file`, and `destination` denotes its container.

    It would if the codec is lossy, if palette indices, which may be classes, would become colours,
    or if anything would be dropped. Any other file is rewritten, which adds a history entry.
    """
    file_format, suffix = file.format, get_suffix(destination)
    is_rewrite_exact = not (file.lossy or file_format.lossy or file.change_notes)
    if is_rewrite_exact or file.is_directory or file.camera or file.refers_to_other_files:
        return False
    if file_format.substitute_suffix and not file_format.substitute_varies:
        return False
    if get_format_by_suffix(destination) is None:
        return suffix in ("", get_suffix(file.source.name))
    if file_format is JPEG or (file_format is TIFF and not suffix.startswith(".ome")):
        return suffix in file_format.suffixes  # synonyms, unlike .mkv and .webm
    input_suffix = get_suffix(file.source.name)
    return suffix == (
        input_suffix if input_suffix in file_format.suffixes else file_format.suffixes[0]
    )


def get_copy_path(input_path: Path, default_output: Path) -> Path | None:
    """Return the path of a copy of `input_path`, if `default_output` has a substitute format."""
    file_format = detect_format(input_path)
    if file_format is None or not file_format.substitute_varies:
        return None
    suffix = split_name(input_path.name)[1]
    if suffix.lower() not in file_format.suffixes:
        suffix = file_format.suffixes[0]
    return default_output.with_name(split_name(default_output.name)[0] + suffix)
