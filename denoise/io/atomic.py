"""Atomic writing of files and directories, with protection against overwriting an input."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from denoise.core.errors import DenoiseError
from denoise.io import permissions
from denoise.io.identification import is_zarr, list_dicom_files
from denoise.io.scratch import DESCRIPTOR_DIRECTORY, create_scratch_file

STANDARD_STREAM = "-"
type ProtectedInput = Path | str | os.stat_result
# Called with the destination and the stat result of the complete temporary file, just before the
# rename.
publish_listener: ContextVar[Callable[[Path, os.stat_result], None] | None] = ContextVar(
    "publish_listener", default=None
)


def check_destination(
    destination: Path | str, *, force: bool = False, inputs: Iterable[ProtectedInput] = ()
) -> None:
    """Raise if `destination` is one of `inputs`, exists without `force`, or is not writable."""
    inputs = list(inputs)
    destination_status = _try_stat(destination, standard_fd=1)
    if (
        destination_status
        and stat.S_ISDIR(destination_status.st_mode)
        and not _is_replaceable(Path(destination))
    ):
        raise DenoiseError(f"{destination} is a directory; name a file in it")
    if destination_status and any(
        os.path.samestat(destination_status, status) for status in _stat_inputs(inputs)
    ):
        raise DenoiseError(f"{destination} is an input, which is never replaced; name another file")
    _check_nesting(destination, [source for source in inputs if isinstance(source, Path)])
    if is_stream(destination):
        return
    if not force and os.path.lexists(destination):
        raise DenoiseError(
            f"{destination} exists; use `force=True` to replace it, or `skip_existing=True`"
        )
    directory = Path(destination).parent
    with _translate_write_errors(destination), tempfile.TemporaryFile(dir=directory):
        pass


@contextmanager
def open_atomic_file(
    destination: Path | str, *, force: bool = False, inputs: Iterable[ProtectedInput] = ()
) -> Iterator[BinaryIO]:
    """Yield a named, seekable temporary file that becomes `destination` if the block succeeds.

    Its permissions are no wider than those of any of `inputs`, or of the file that it replaces.
    """
    inputs = list(inputs)
    check_destination(destination, force=force, inputs=inputs)
    if is_stream(destination):
        with _translate_write_errors(destination), _spool_to_stream(destination) as file:
            yield file
        return
    temporary_path = _make_temporary_path(Path(destination))
    try:
        with _translate_write_errors(destination):
            descriptor, open_path = _create_temporary_file(
                temporary_path, _stat_inputs([*inputs, destination])
            )
            with open(open_path, "r+b", opener=lambda *_: descriptor) as file:
                yield file
                file.flush()
                # The listener may wait on a network, so it runs before the file gets a name.
                if listener := publish_listener.get():
                    listener(Path(destination), os.fstat(descriptor))
                if open_path != str(temporary_path):
                    # Passing `src_dir_fd` makes os.link follow the symlink in /proc.
                    os.link(open_path, temporary_path, src_dir_fd=descriptor)
            _recheck_destination(destination, force=force)
            temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_atomic_directory(
    destination: Path, *, force: bool = False, inputs: Iterable[ProtectedInput] = ()
) -> Iterator[Path]:
    """Yield a temporary directory that becomes `destination` if the block succeeds.

    This is the directory counterpart of `open_atomic_file`. Only the owner can access the directory
    before the rename.
    """
    inputs = list(inputs)
    check_destination(destination, force=force, inputs=inputs)
    staging_directory = _make_temporary_path(destination)
    new_directory, backup_directory = staging_directory / "new", staging_directory / "old"
    try:
        with _translate_write_errors(destination):
            staging_directory.mkdir(0o700)
            new_directory.mkdir()
            yield new_directory
            statuses = _stat_inputs([*inputs, destination])
            input_statuses = list(
                {(status.st_mode, status.st_gid): status for status in statuses}.values()
            )
            for path in (new_directory, *new_directory.rglob("*")):
                permissions.restrict_mode(str(path), input_statuses)
            _recheck_destination(destination, force=force)
            if os.path.lexists(destination):
                # No system call replaces a non-empty directory.
                destination.rename(backup_directory)
            new_directory.rename(destination)
    finally:
        if os.path.lexists(backup_directory) and not os.path.lexists(destination):
            backup_directory.rename(destination)
        shutil.rmtree(staging_directory, ignore_errors=True)


def _is_replaceable(directory: Path) -> bool:
    """Return whether `directory` holds one image and nothing else, so that -f may delete it."""
    return is_zarr(directory) or 0 < len(list_dicom_files(directory)) == len(
        list(directory.iterdir())
    )


def _check_nesting(destination: Path | str, inputs: list[Path]) -> None:
    """Raise if `destination` contains an input, or is inside an input's Zarr store."""
    output_path, is_directory = Path(os.path.realpath(destination)), Path(destination).is_dir()
    for path in inputs:
        if is_directory and output_path in path.resolve().parents:
            raise DenoiseError(f"{destination} contains the input {path}; name another output")
        if is_zarr(path) and path.resolve() in output_path.parents:
            raise DenoiseError(f"{destination} is inside the input {path}; name another output")


def _recheck_destination(destination: Path | str, *, force: bool) -> None:
    if not force and os.path.lexists(destination):
        raise DenoiseError(f"{destination} appeared meanwhile; use `force=True` to replace it")


def _make_temporary_path(destination: Path) -> Path:
    """Return a hidden sibling path of `destination`, whose name has a fixed, short length."""
    return destination.with_name(f".denoise-{os.urandom(8).hex()}.part")


def _create_temporary_file(
    temporary_path: Path, input_statuses: list[os.stat_result]
) -> tuple[int, str]:
    """Create a file with permissions no wider than `input_statuses`; return (descriptor, path).

    Where O_TMPFILE is supported, the file has no directory entry until it is complete, so even
    SIGKILL leaves no partial file. Otherwise it is created at `temporary_path`.
    """
    mode = permissions.compute_file_mode(input_statuses)
    try:
        descriptor = os.open(temporary_path.parent, os.O_TMPFILE | os.O_RDWR, mode)
        open_path = str(DESCRIPTOR_DIRECTORY / str(descriptor))
    except AttributeError, OSError:  # O_TMPFILE is unsupported: not Linux, or a network share
        with open(
            temporary_path, "x+b", opener=lambda path, flags: os.open(path, flags, mode)
        ) as named_file:
            descriptor, open_path = os.dup(named_file.fileno()), str(temporary_path)
    permissions.restrict_mode(descriptor, input_statuses)
    return descriptor, open_path


@contextmanager
def _spool_to_stream(destination: Path | str) -> Iterator[BinaryIO]:
    """Yield a temporary file that is copied to the stream `destination` if the block succeeds.

    Writers need to seek, and the stream must not receive a partial file.
    """
    with create_scratch_file() as path, path.open("r+b") as spool:
        yield spool
        spool.seek(0)
        if destination == STANDARD_STREAM:
            shutil.copyfileobj(spool, sys.stdout.buffer)
            sys.stdout.buffer.flush()
        else:
            with Path(destination).open("wb") as stream:
                shutil.copyfileobj(spool, stream)


@contextmanager
def _translate_write_errors(destination: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = "standard output" if destination == STANDARD_STREAM else destination
        raise DenoiseError(f"can't write {name}: {error.strerror or error}") from error


def is_stream(destination: Path | str) -> bool:
    """Return whether `destination` is standard output, a pipe or a device (never replaced)."""
    if destination == STANDARD_STREAM or str(destination).startswith(("/dev/std", "/dev/fd/")):
        return True
    status = _try_stat(destination, standard_fd=1)
    return status is not None and not _is_file_or_directory(status)


def _is_file_or_directory(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)


def _stat_inputs(inputs: Iterable[ProtectedInput]) -> list[os.stat_result]:
    """Return the stat result of each input that is a regular file or a directory."""
    statuses = (_try_stat(source, standard_fd=0) for source in inputs)
    return [status for status in statuses if status and _is_file_or_directory(status)]


def _try_stat(source: ProtectedInput, *, standard_fd: int) -> os.stat_result | None:
    """Return the stat result of `source`, or None on failure. "-" denotes `standard_fd`."""
    if isinstance(source, os.stat_result):
        return source
    try:
        return os.fstat(standard_fd) if source == STANDARD_STREAM else Path(source).stat()
    except OSError:
        return None
