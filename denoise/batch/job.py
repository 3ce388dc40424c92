"""The paths of one file's job."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from denoise import io
from denoise.batch.cropping import select_file_frames
from denoise.batch.request import Request
from denoise.core.errors import DenoiseError
from denoise.core.frame_range import select_frames
from denoise.core.image import Image
from denoise.io.atomic import STANDARD_STREAM, is_stream
from denoise.report.model import Report, Status

STREAM = STANDARD_STREAM  # a string, whereas a file that is named "-" is a Path
type Location = Path | str
# Prefix of the history line in an output's metadata, which also identifies earlier outputs.
SIGNATURE = "Denoised by priorfree-denoise"


@dataclass(frozen=True, kw_only=True)
class Job:
    """The paths of one input and its related files. Those not requested are None."""

    source: Location
    reference: Location | None = None
    noise_map: Path | None = None  # an image of each pixel's σ
    mask: Path | None = None  # an image that is nonzero where the source is denoised
    output: Location | None = None
    copy_output: Path | None = None  # replaces `output` if the input is copied in its own format
    residual: Location | None = None
    uncertainty: Location | None = None
    noisy: Location | None = None
    plot: Location | None = None
    saved_profile: Location | None = None  # the noise model
    output_directories: tuple[Path, ...] = ()  # created after the input has been opened
    member_names: tuple[str, ...] = ()  # of the files of a DICOM series
    is_complete: bool = False  # an earlier run wrote the outputs, so nothing is written

    @property
    def member_paths(self) -> list[Path]:
        """The files of a DICOM series, whose `source` is their directory or first file."""
        source = Path(self.source)
        directory = source if self.member_names and source.is_dir() else source.parent
        return [directory / name for name in self.member_names]

    @property
    def inputs(self) -> list[Path]:
        locations = (self.source, self.reference, self.noise_map, self.mask, *self.member_paths)
        return [location for location in locations if isinstance(location, Path)]

    @property
    def outputs(self) -> list[Location]:
        locations = (
            self.output,
            self.residual,
            self.uncertainty,
            self.noisy,
            self.plot,
            self.saved_profile,
        )
        return [location for location in locations if location is not None]

    @property
    def uses_regular_files(self) -> bool:
        """Whether no input or output is a stream, which only this process could use."""
        inputs = (self.source, self.reference, self.noise_map, self.mask)
        return not any(is_stream(location) for location in (*inputs, *self.outputs) if location)

    def make_report(self, status: Status, error: str | None = None) -> Report:
        """Return a report without figures."""
        output = str(self.output) if self.output and status != "failed" else None
        return Report(input=str(self.source), output=output, status=status, error=error)

    def open_sigma_map(
        self, resources: ExitStack, frame_range: slice | None = None
    ) -> Image | None:
        if self.noise_map is None:
            return None
        image = resources.enter_context(read_auxiliary_file("noise map", self.noise_map)).images[0]
        return select_frames(image, frame_range) if frame_range else image

    def open_source(self, request: Request, thread_count: int | None = None) -> io.OpenFile:
        return _open_requested_part(self.source, request, self.member_paths, thread_count)

    def get_source_size(self) -> int:
        """Return the input's size in bytes, at least 1, as a proxy for the job's cost."""
        try:
            return max(
                1, sum(path.stat().st_size for path in self.member_paths or [Path(self.source)])
            )
        except OSError:
            return 1


def _open_requested_part(
    location: Location,
    request: Request,
    member_paths: Sequence[Path] = (),
    thread_count: int | None = None,
) -> io.OpenFile:
    with ExitStack() as resources:
        file = io.open_file(
            location,
            axes=request.axes,
            dataset=request.dataset,
            member_paths=member_paths,
            frame_range=request.frame_range,
            thread_count=thread_count,
        )
        selection = select_file_frames(resources.enter_context(file))
        resources.pop_all()
    return selection


def read_auxiliary_file(
    role: str, location: Location, request: Request | None = None
) -> io.OpenFile:
    """Open a reference or noise map, prefixing any error with `role` and `location`."""
    try:
        return _open_requested_part(location, request) if request else io.open_file(location)
    except DenoiseError as error:
        raise DenoiseError(f"{role} {location}: {error}") from error


def format_error(error: Exception) -> str:
    """Return a one-line message for any exception."""
    if isinstance(error, MemoryError):
        return "not enough memory to process this file"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, DenoiseError):
        return str(error)
    return f"unexpected {type(error).__name__}: {error}; the debug log has the traceback"
