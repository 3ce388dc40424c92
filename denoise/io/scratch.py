"""Temporary files that libraries can open by path."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import IO

DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")  # on Linux, has a path for each open descriptor


@contextmanager
def create_scratch_file() -> Iterator[Path]:
    """Yield the path of an empty, private temporary file that exists for the `with` block.

    On Linux the file has no directory entry, so even SIGKILL does not leak it. Elsewhere it is
    closed before its path is yielded, since Windows can't reopen an open temporary file.
    """
    if DESCRIPTOR_DIRECTORY.is_dir():
        with tempfile.TemporaryFile() as file:
            yield DESCRIPTOR_DIRECTORY / str(file.fileno())
        return
    descriptor, name = tempfile.mkstemp(prefix="denoise-")
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink()


def copy_to_scratch_file(stream: IO[bytes] | BufferedIOBase, resources: ExitStack) -> Path:
    """Copy `stream` to a temporary file that exists until `resources` closes; return its path."""
    path = resources.enter_context(create_scratch_file())
    with path.open("wb") as scratch_file:
        shutil.copyfileobj(stream, scratch_file)
    return path
