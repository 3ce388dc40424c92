"""The plan of one output, which planning produces and writing executes."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.io.atomic import ProtectedInput
from denoise.io.conversion import convert_contents
from denoise.io.dtype_conversion import OutputTarget
from denoise.io.formats import (
    FileFormat,
)
from denoise.io.identification import get_suffix
from denoise.io.model import ImageFile, WriteOptions
from denoise.io.reading import OpenFile


@dataclass(frozen=True, kw_only=True)
class OutputPlan:
    """The format, encodings and paths with which an input's result will be written."""

    file: OpenFile
    destination: Path | str
    target: OutputTarget
    encodings: list[SampleEncoding]  # one for each of `file.images`
    notes: list[str]  # for the report: dtype changes and dropped content
    quality: int | None = None
    is_unchanged: bool = False  # nothing is removed, so the result equals the input
    is_copy: bool = False  # the input's bytes are written
    force: bool = False
    inputs: tuple[ProtectedInput, ...] = ()
    sidecars: dict[Path, bytes] = field(default_factory=dict)  # content by output path

    @property
    def format(self) -> FileFormat:
        return self.target.format

    @property
    def is_directory(self) -> bool:
        return self.file.is_directory and not self.target.is_conversion

    def build_options(self, *, history: str = "", thread_count: int = 1) -> WriteOptions:
        name, suffixes = Path(self.destination).name, self.format.suffixes
        candidates = (get_suffix(name), get_suffix(self.file.source.name))
        return WriteOptions(
            name=name,
            suffix=next((suffix for suffix in candidates if suffix in suffixes), suffixes[0]),
            history=history,
            quality=self.quality,
            thread_count=thread_count,
            is_unchanged=self.is_unchanged,
        )

    def build_contents(self, images: list[Image]) -> tuple[ImageFile, list[str]]:
        """Return the writer's input for `images`, and notes on any format conversion."""
        contents = replace(
            self.file, images=images, lossy=self.file.lossy and not self.is_unchanged
        )
        return (
            convert_contents(contents, self.target) if self.target.is_conversion else (contents, [])
        )
