"""Temporary-file storage for a chunk of frames that is too large for memory."""

import math
import mmap
import tempfile

import numpy as np
from numpy.typing import NDArray

from denoise.core.errors import DenoiseError


class SpillBuffer:
    """Allocates arrays in memory or, if `on_disk`, in memory-mapped temporary files.

    The files are anonymous, and are deleted when the arrays are freed.
    """

    def __init__(self, on_disk: bool) -> None:
        self.on_disk = on_disk
        self._memory_maps: list[mmap.mmap] = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
        if not self.on_disk:
            return np.empty(shape, dtype)
        byte_count = math.prod(shape) * dtype.itemsize
        try:
            with tempfile.TemporaryFile() as file:
                # Writing zeros detects a full disk now; in a mapped write it would be fatal.
                for start in range(0, byte_count, 1 << 22):
                    file.write(bytes(min(byte_count - start, 1 << 22)))
                file.flush()
                self._memory_maps.append(mmap.mmap(file.fileno(), 0))
        except OSError as error:
            raise DenoiseError(
                f"can't write frames to the temporary directory: {error.strerror}; "
                "set TMPDIR to one with free space, or use `frames='independent'`"
            ) from error
        return np.ndarray(shape, dtype, self._memory_maps[-1])

    def release_pages(self) -> None:
        """Let the operating system reclaim the resident pages of the mapped files."""
        for memory_map in self._memory_maps if hasattr(mmap, "MADV_DONTNEED") else ():
            memory_map.madvise(mmap.MADV_DONTNEED)
