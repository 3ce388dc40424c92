"""Group the DICOM files of a directory into series."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from denoise.io.formats.dicom.instances import is_image, read_header

# Attributes that are constant in a series, in the order in which a file stores them.
SERIES_ATTRIBUTES = (
    *("SOPClassUID", "StudyDate", "StudyTime", "Modality", "PatientID"),
    *("StudyInstanceUID", "SeriesInstanceUID"),
)


def group_series(paths: Sequence[Path]) -> list[list[Path]]:
    """Return the paths of each series, omitting intact files that contain no image.

    A damaged file joins every series that it may belong to, so that reading such a series fails
    instead of omitting a slice. If it matches none, it forms a separate series.
    """
    series: dict[str, tuple[list[str], list[Path]]] = {}
    damaged_files: dict[Path, list[str]] = {}
    for path in paths:
        try:
            header, is_truncated = read_header(path)
            identifiers = _get_identifiers(header)
        except Exception:  # pydicom raises many types; the reader reports the cause
            damaged_files[path] = []
            continue
        if is_truncated:
            damaged_files[path] = identifiers
        elif is_image(header):
            series.setdefault(identifiers[-1] or str(path), (identifiers, []))[1].append(path)
    unmatched_series = []
    for path, prefixes in damaged_files.items():  # truncation may have shortened the last value
        candidates = [
            members
            for identifiers, members in series.values()
            if all(map(str.startswith, identifiers, prefixes, strict=False))
        ]
        for members in candidates:
            members.append(path)
        unmatched_series += [] if candidates else [[path]]
    return [members for _, members in series.values()] + unmatched_series


def _get_identifiers(header: Any) -> list[str]:
    return [str(header.get(keyword) or "") for keyword in SERIES_ATTRIBUTES]
