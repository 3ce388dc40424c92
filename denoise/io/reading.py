"""Opening of a file in any format. Headers are read immediately, and pixels on demand."""

import errno
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from threading import Lock
from typing import Any, Self

from numpy.typing import NDArray

from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.io import gdal_mask, sidecars
from denoise.io.atomic import STANDARD_STREAM
from denoise.io.formats import FileFormat, icc
from denoise.io.identification import identify_format, is_zarr, list_dicom_files
from denoise.io.limits import check_plane_size
from denoise.io.model import ImageFile, Source
from denoise.io.scratch import copy_to_scratch_file
from denoise.io.xmp_sidecars import find_xmp_sidecars

CACHE_BYTES = 2**25  # for decoded planes, shared by an image's channel groups and its writer
MAX_DETAIL_LENGTH = 120  # characters quoted from a decoder's error message
type Decoder = Callable[[int], Any]


@dataclass(frozen=True, kw_only=True)
class OpenFile(ImageFile):
    """An image file that is open for reading. Call `close`, or use it as a context manager."""

    format: FileFormat
    source: Source
    origin: Path | str  # the path as the user specified it
    xmp_sidecars: tuple[Path, ...] = ()

    @property
    def is_directory(self) -> bool:
        """Whether the input is a Zarr store or DICOM series, whose output is a directory too."""
        return self.source.path.is_dir() or bool(self.source.member_paths)

    @property
    def inputs(self) -> tuple[Path | str, ...]:
        """The paths of all files that make up the input, which must not be overwritten."""
        return (
            self.origin,
            *self.source.member_paths,
            *self.xmp_sidecars,
            *(sidecar.path for sidecar in self.sidecars),
        )

    def close(self) -> None:
        self.source.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_file(
    path: Path | str,
    *,
    axes: str | None = None,
    dataset: str | None = None,
    member_paths: Sequence[Path] = (),
    is_mask: bool = False,
    frame_range: slice | None = None,
    thread_count: int | None = None,
) -> OpenFile:
    """Open an image file, or a directory that is one image, detecting the format by content.

    `axes` relabels the axes of its images. `dataset` selects an array in HDF5 or Zarr.
    `member_paths` lists the files of a DICOM series; the default is every DICOM file in the
    directory `path`. If `is_mask`, the file may hold labels. `frame_range` selects frames of a
    video, without decoding the others. A decoder may use `thread_count` threads.
    """
    with ExitStack() as resources:
        with _translate_read_errors("image"):
            seekable_path = _get_seekable_path(path, resources)
            if not member_paths and seekable_path.is_dir() and not is_zarr(seekable_path):
                member_paths = list_dicom_files(seekable_path)
            source = Source(
                seekable_path,
                Path(path).name,
                axes,
                ExitStack(),
                dataset,
                tuple(member_paths),
                is_mask,
                frame_range,
                thread_count,
            )
            resources.enter_context(source.resources)
            file_format = identify_format(
                member_paths[0] if member_paths else seekable_path, source.name
            )
        with _translate_read_errors(file_format.name):
            contents = file_format.adapter.read_file(source)
        for image in contents.images:
            check_plane_size(image.plane_shape[0], image.plane_shape[1], image.plane_bytes)
        xmp_sidecars = []
        if seekable_path == Path(path) and seekable_path.is_file() and not member_paths:
            xmp_sidecars = find_xmp_sidecars(seekable_path)
            contents = _attach_sidecars(contents, seekable_path, file_format)
        contents = _wrap_images(contents, file_format, axes, resources)
        return OpenFile(
            **vars(contents),
            format=file_format,
            source=replace(source, resources=resources.pop_all()),
            origin=path,
            xmp_sidecars=tuple(xmp_sidecars),
        )


def _attach_sidecars(contents: ImageFile, path: Path, file_format: FileFormat) -> ImageFile:
    """Return `contents` with the sidecars of `path`, and with GDAL's external mask applied."""
    adjacent_sidecars = sidecars.find_sidecars(path, file_format)
    first_image, *other_images = contents.images
    for sidecar in adjacent_sidecars:
        if sidecar.path.suffix.lower() == gdal_mask.SUFFIX:
            with _translate_read_errors(sidecar.path.name):
                first_image = gdal_mask.apply_external_mask(first_image, sidecar.path)
    return replace(
        contents,
        images=[first_image, *other_images],
        sidecars=[*contents.sidecars, *adjacent_sidecars],
    )


def _wrap_images(
    contents: ImageFile, file_format: FileFormat, axes: str | None, resources: ExitStack
) -> ImageFile:
    """Return `contents` with thread-safe decoders, and the file's properties in each image."""
    decoders = _SharedDecoders(file_format, contents.images, resources)
    read_tone_curve = partial(icc.read_tone_curve, contents.metadata)
    images = [
        replace(
            decoders.wrap_image(image),
            read_tone_curve=read_tone_curve,
            is_compressed=contents.lossy,
        ).with_axes(axes)
        for image in contents.images
    ]
    return replace(contents, images=images, layers=list(map(decoders.wrap_image, contents.layers)))


def _get_seekable_path(path: Path | str, resources: ExitStack) -> Path:
    """Return `path`, or a temporary copy if it is a stream, since decoders must seek."""
    if path == STANDARD_STREAM:
        return copy_to_scratch_file(sys.stdin.buffer, resources)
    if Path(path).is_file() or Path(path).is_dir():
        return Path(path)
    if Path(path).is_char_device():  # a terminal, or an unbounded stream like /dev/zero
        raise DenoiseError("this is a device, not an image file")
    with Path(path).open("rb") as stream:
        return copy_to_scratch_file(stream, resources)


class _SharedDecoders:
    """Wraps a file's plane decoders with one lock, one LRU cache and error translation."""

    def __init__(self, file_format: FileFormat, images: list[Image], resources: ExitStack) -> None:
        self._format_name = file_format.name
        self._lock = Lock()
        cache_size = max(1, CACHE_BYTES // max(image.plane_bytes for image in images))
        # Several channel groups may read the same plane. If none do, caching more than one plane
        # only costs time.
        are_planes_shared = any(
            image.is_maskable or image.mosaic or image.plane_shape[2] > 1 for image in images
        )
        self._decode_cached = lru_cache(cache_size if are_planes_shared else 1)(_decode_read_only)
        resources.callback(self._decode_cached.cache_clear)

    def wrap_image(self, image: Image) -> Image:
        mask = image.read_mask and partial(self._read_locked, image.read_mask, _decode_read_only)
        return replace(
            image, read=partial(self._read_locked, image.read, self._decode_cached), read_mask=mask
        )

    def _read_locked(
        self, decode: Decoder, call_decoder: Callable[..., NDArray], plane_index: int
    ) -> NDArray:
        with self._lock, _translate_read_errors(self._format_name):
            return call_decoder(decode, plane_index)


def _decode_read_only(decode: Decoder, plane_index: int) -> NDArray:
    plane = decode(plane_index)
    plane.flags.writeable = False
    return plane


@contextmanager
def _translate_read_errors(format_name: str) -> Iterator[None]:
    """Convert any exception to a one-line DenoiseError; decoders raise many types on bad data."""
    try:
        yield
    except DenoiseError:
        raise
    except MemoryError as error:
        raise DenoiseError("there is not enough free memory to decode the image") from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror and error.errno != errno.EINVAL:
            raise DenoiseError(f"can't read the file: {error.strerror}") from error
        detail = " ".join(str(error).split())[:MAX_DETAIL_LENGTH] or type(error).__name__
        # Pillow's class is matched by name, since most formats don't import Pillow.
        if (
            isinstance(error, NotImplementedError)
            or type(error).__name__ == "DecompressionBombError"
        ):
            raise DenoiseError(
                f"this kind of {format_name} file is not supported ({detail})"
            ) from error
        raise DenoiseError(f"the {format_name} file is truncated or damaged ({detail})") from error
