"""Grouping of DICOM files into series, each of which is denoised as one volume."""

from collections.abc import Sequence
from pathlib import Path


def group_series(paths: Sequence[Path]) -> list[list[Path]]:
    """Group the DICOM files of one directory by series, omitting files without pixel data."""
    try:
        from denoise.io.formats import dicom
    except ModuleNotFoundError:  # pydicom is missing; a single job will report what to install
        return [list(paths)]
    return dicom.group_series(paths)
