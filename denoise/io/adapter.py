"""The interface that every file format implements."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from denoise.io.model import ImageFile, Source, WriteOptions


@dataclass(frozen=True, kw_only=True)
class FormatAdapter[Native]:
    """The functions of a format, which its module in `denoise.io.formats` exports as `ADAPTER`.

    `Native` is the type of `ImageFile.native`, the state that `read_file` passes to the writers.
    A writer reads each plane once, in ascending order. Its caller makes the output atomic.
    """

    read_file: Callable[[Source], ImageFile[Native]]
    # None if the format is read-only, or if its images are always directories.
    write_file: Callable[[BinaryIO, ImageFile[Native], WriteOptions], None] | None = None
    # Rewrites an input that is a directory: a Zarr store or a DICOM series.
    write_directory: Callable[[Path, ImageFile[Native], WriteOptions], None] | None = None
