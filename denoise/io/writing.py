"""Writing of a planned output, one plane at a time."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from io import BufferedRandom
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoise.core.image import COLOR_SPACES, Image
from denoise.io import sidecars
from denoise.io.atomic import create_atomic_directory, open_atomic_file
from denoise.io.conversion import get_applied_orientation
from denoise.io.layout import undo_orientation
from denoise.io.model import Source
from denoise.io.output_plan import OutputPlan


def write_output(output: OutputPlan, images: list[Image], *, history: str) -> None:
    """Write `images` atomically; see `stage_output`."""
    with stage_output(output, images, history=history):
        pass


@contextmanager
def stage_output(
    output: OutputPlan,
    images: list[Image],
    *,
    history: str,
    thread_count: int = 1,
    keep_planes: bool = False,
) -> Iterator[list[Image]]:
    """Write `images` to a hidden file, which is published if the `with` block succeeds.

    `images` must be in `output.encodings`, and each plane is read once. `history` is a line that
    describes the processing. If `keep_planes`, the block receives the images as written, including
    the effect of lossy compression; otherwise it receives an empty list.
    """
    if output.is_copy:
        with _stage_copy(output):
            yield output.file.images if keep_planes else []
        return
    destination, adapter = output.destination, output.format.adapter
    options = output.build_options(history=_to_ascii_line(history), thread_count=thread_count)
    overwrite_options: dict[str, Any] = {"force": output.force, "inputs": output.inputs}
    with ExitStack() as publish_stack, ExitStack() as resources:
        stores = [
            _PlaneStore(image, resources.enter_context(tempfile.TemporaryFile()))
            for image in (images if keep_planes else ())
        ]
        images = [replace(store.image, read=store.read) for store in stores] or images
        contents = output.build_contents(images)[0]
        if output.is_directory:
            directory = publish_stack.enter_context(
                create_atomic_directory(Path(destination), **overwrite_options)
            )
            assert adapter.write_directory is not None
            adapter.write_directory(directory, contents, options)
        else:
            file = publish_stack.enter_context(open_atomic_file(destination, **overwrite_options))
            assert adapter.write_file is not None
            adapter.write_file(file, contents, options)
            file.flush()
            if stores and output.format.lossy:
                written_source = Source(Path(file.name), options.name, None, resources)
                _load_lossy_colors(stores, output, written_source)
        yield images if keep_planes else []
        _write_sidecars(output)  # the image is published last


@contextmanager
def _stage_copy(output: OutputPlan) -> Iterator[None]:
    """Copy the input's bytes, which keeps its previews and any signature valid."""
    with open_atomic_file(output.destination, force=output.force, inputs=output.inputs) as file:
        shutil.copyfileobj(output.file.source.open(), file)
        yield
        _write_sidecars(output)


def _write_sidecars(output: OutputPlan) -> None:
    for path, content in output.sidecars.items():
        sidecars.write_sidecar(path, content, force=output.force, inputs=output.inputs)


def _load_lossy_colors(
    stores: list[_PlaneStore], output: OutputPlan, written_source: Source
) -> None:
    """Replace the colour samples in `stores` by those decoded from `written_source`."""
    decoded_images = output.format.adapter.read_file(written_source).images
    orientation = get_applied_orientation(output.file, output.target)
    if output.target.is_conversion and (output.file.prepare_conversion or output.file.camera):
        return  # the converted images don't correspond to the stored planes
    for store, image in zip(stores, decoded_images, strict=False):
        store.replace_colors(undo_orientation(image, orientation))


def _to_ascii_line(text: str) -> str:
    """Return `text` as one line of printable ASCII, which FITS and TIFF require."""
    line = " ".join(text.replace("σ", "sigma").split())
    return "".join(character if " " <= character <= "~" else "?" for character in line)


class _PlaneStore:
    """A disk cache of an image's planes, so that they can be read again without recomputation."""

    def __init__(self, image: Image, file: BufferedRandom) -> None:
        self.image, self._file = image, file
        self._offsets: dict[int, int] = {}
        self._lock = Lock()

    def read(self, plane_index: int) -> NDArray:
        with self._lock:
            if plane_index not in self._offsets:
                return self._write_plane(plane_index, self.image.read(plane_index))
            plane = np.empty(self.image.plane_shape, self.image.encoding.dtype)
            self._file.seek(self._offsets[plane_index])
            self._file.readinto(plane.data)
            return plane

    def replace_colors(self, decoded_image: Image) -> None:
        """Replace the colour samples by those of `decoded_image`, read from a lossy output."""
        if decoded_image.plane_count not in (1, self.image.plane_count):
            return  # WebP merges identical consecutive frames, so the indices don't match
        if decoded_image.plane_shape[:2] != self.image.plane_shape[:2]:
            return  # a video's chroma was encoded at a finer resolution
        color_slice = np.s_[..., : len(COLOR_SPACES[self.image.color_space])]
        for plane_index in range(decoded_image.plane_count):
            plane = self.read(plane_index)
            plane[color_slice] = decoded_image.read(plane_index)[color_slice]
            self._write_plane(plane_index, plane)

    def _write_plane(self, plane_index: int, plane: NDArray) -> NDArray:
        self._offsets[plane_index] = self._file.seek(0, os.SEEK_END)
        self._file.write(np.ascontiguousarray(plane).data)
        return plane
