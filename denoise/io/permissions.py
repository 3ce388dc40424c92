"""File modes that make an output no more widely readable than its inputs."""

import os
import stat
from contextlib import suppress


def compute_file_mode(input_statuses: list[os.stat_result]) -> int:
    """Return a file mode that grants access only to users whom every input grants it."""
    mode = 0o666
    for status in input_statuses:
        # Read permission implies write permission here, so a read-only mode isn't inherited.
        mode &= status.st_mode | 0o600 | (status.st_mode & 0o044) >> 1
    return mode


def _compute_directory_mode(input_statuses: list[os.stat_result]) -> int:
    """Return the file mode, plus search permission wherever it has read permission."""
    mode = compute_file_mode(input_statuses)
    return mode | (mode & 0o444) >> 2


def restrict_mode(target: int | str, input_statuses: list[os.stat_result]) -> None:
    """Restrict the mode of `target`, a descriptor or path, to what `input_statuses` allow.

    Only the owner keeps access if an input that is not world-readable has a different group.
    """
    target_status = os.stat(target)  # noqa: PTH116
    mode = stat.S_IMODE(target_status.st_mode) & (
        _compute_directory_mode(input_statuses) | stat.S_ISGID
    )
    if any(
        status.st_gid != target_status.st_gid and not status.st_mode & stat.S_IROTH
        for status in input_statuses
    ):
        mode &= stat.S_IRWXU
    if os.name == "posix" and mode != stat.S_IMODE(target_status.st_mode):
        with suppress(PermissionError):  # FAT and some network shares have no modes
            os.chmod(target, mode)  # noqa: PTH101
