"""Reusable thread-local buffers, since page faults on new memory cost as much as a pass."""

import ctypes
import functools
import math
import sys
import threading

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.simd import allocate_aligned

MAX_RETAINED_FLOATS = 1 << 23  # per buffer; a larger buffer is freed after use
_thread_local = threading.local()


def get_scratch_arrays(
    buffer_name: str, *shapes: tuple[int, ...], zero_fill: bool = True
) -> list[NDArray[np.float32]]:
    """Return an aligned float32 array for each of `shapes`, cleared if `zero_fill` is set.

    The arrays are valid until the calling thread next requests the same `buffer_name`.
    """
    sizes = [math.prod(shape) for shape in shapes]
    required_size, buffer = sum(sizes) + 16 * len(sizes), getattr(_thread_local, buffer_name, None)
    if buffer is None or len(buffer) < required_size:
        buffer = allocate_aligned((required_size * 5 // 4,))
        if required_size <= MAX_RETAINED_FLOATS:
            setattr(_thread_local, buffer_name, buffer)
    elif zero_fill:
        buffer[:required_size].view(np.uint8).fill(0)
    arrays, offset = [], 0
    for size, shape in zip(sizes, shapes, strict=True):
        arrays.append(buffer[offset : offset + size].reshape(shape))
        offset += -(-size // 16) * 16
    return arrays


def release_thread_memory() -> None:
    """Free the calling thread's scratch arrays, and return the heap's free pages to the system.

    glibc gives each thread an arena, which keeps its peak size while the thread is idle. Without
    this, memory grows with the number of threads that have ever denoised a tile.
    """
    vars(_thread_local).clear()
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(ctypes.c_size_t(0))


@functools.cache
def raise_mmap_threshold() -> None:
    """Allocate and free 31 MB without touching it, so that glibc reuses freed arrays.

    glibc reuses freed memory only up to the size of the largest block freed so far, 32 MB at most
    (mallopt(3)). Denoising any large image raises that threshold. Without it, a small image spends
    a fifth of its time on page faults for temporary arrays.
    """
    np.empty(31 << 20, np.uint8)
