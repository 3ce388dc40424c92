"""DICOM, through pydicom. A series is one volume, and its result is a new, derived series."""

from denoise.io.adapter import FormatAdapter
from denoise.io.formats.dicom.reader import Volume, read_file
from denoise.io.formats.dicom.series import group_series
from denoise.io.formats.dicom.writer import write_directory, write_file

__all__ = ["ADAPTER", "group_series"]

ADAPTER = FormatAdapter[list[Volume]](
    read_file=read_file, write_file=write_file, write_directory=write_directory
)
