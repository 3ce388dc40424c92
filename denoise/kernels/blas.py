"""Limit BLAS to one thread during a call, and restore its thread count afterwards.

Threaded BLAS adds its partial sums in an order that depends on the thread count, and OpenBLAS can
hang if the process forks during a threaded call.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

SINGLE_THREAD_ENVIRONMENT = {
    f"{name}_NUM_THREADS": "1" for name in ("OPENBLAS", "MKL", "BLIS", "OMP")
}
_lock = threading.Lock()
_holders: set[object] = set()
_limit_stack = ExitStack()


def set_single_thread_environment() -> None:
    """Limit BLAS to one thread through environment variables, which skips the library search.

    Call it before numpy is imported, and only in a process that the denoiser owns.
    """
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    _holders.add("the whole process")


def acquire_thread_limit(holder: object) -> None:
    """Limit BLAS to one thread until `release_thread_limit` is called for every `holder`."""
    with _lock:
        if not _holders:
            _limit_stack.enter_context(_limit_to_one_thread())
        _holders.add(holder)


def release_thread_limit(holder: object) -> None:
    """Unregister `holder`, and restore the BLAS thread counts if it was the last holder."""
    with _lock:
        _holders.discard(holder)
        if not _holders:
            _limit_stack.close()


@contextmanager
def _limit_to_one_thread() -> Iterator[None]:
    original_counts = [
        (library, library.num_threads) for library in _find_blas_libraries().lib_controllers
    ]
    for library, _ in original_counts:
        _set_thread_count(library, 1)
    try:
        yield
    finally:
        for library, thread_count in original_counts:
            _set_thread_count(library, thread_count)


def _set_thread_count(library: Any, thread_count: int) -> None:
    """Set the thread count of the BLAS `library` from any thread.

    threadpoolctl accepts changes only from the thread that first set OpenBLAS's count, unless that
    controlling thread is cleared.
    """
    from threadpoolctl import OpenBLASController

    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread(force=True)


@functools.cache
def _find_blas_libraries() -> Any:
    """Return a controller for numpy's BLAS. It is cached because the search takes milliseconds."""
    import numpy  # noqa: F401  # loads the library that is searched for
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _release_in_child() -> None:
    """Remove the limit in a forked child, where the threads that held it don't exist."""
    _holders.clear()
    _limit_stack.close()
    _lock.release()


if hasattr(os, "register_at_fork"):  # a fork waits until a change of the limit is complete
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_release_in_child
    )
