"""The decorators that compile and cache every numba kernel."""

import functools
import inspect
import logging
import os
import sys
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.types.misc import unliteral

# Multiply-adds may fuse, but sums are not reassociated, so a result never depends on how work is
# partitioned. No kernel allocates, so numba's runtime (NRT) is disabled, which makes compiling and
# loading faster.
_NUMBA_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}

if hasattr(os, "register_at_fork"):  # a child would deadlock on a lock that another thread held
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _LoadingContext:
    """A proxy for numba's target context that skips 0.3 s of imports needed only to compile."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def refresh(self) -> None:
        pass


class _FaultTolerantCache(FunctionCache):
    """A numba cache in which a corrupt file or a failed write only causes a recompilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, _LoadingContext(context))
        except Exception:  # unpickling a corrupt file can raise any exception
            with suppress(OSError):
                self.flush()  # empties the index, so that the new code can be saved
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # saving also reads the index, which may still be corrupt
            super().save_overload(signature, compiled)


def compile_helper(function: Callable[..., Any]) -> Any:
    """Compile a `function` that is called only from kernels, without a Python wrapper."""
    dispatcher = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_NUMBA_OPTIONS)(
        function
    )
    # Convert literal types to plain ones, or numba would recompile for each constant argument.
    get_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda argument_types, keyword_types: get_template(
        tuple(map(unliteral, argument_types)), keyword_types
    )
    return dispatcher


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile a serial `function` that releases the GIL, and cache it on disk where possible.

    Call the kernel with only one set of argument types: numba's cache can confuse signatures that
    two processes add concurrently.
    """
    # numba invalidates its cache only when the kernel's own file changes. `__qualname__` is part of
    # the cache key, so a checksum that covers the imported modules is appended to it.
    function.__qualname__ += f"_{_compute_source_checksum(function.__module__):08x}"
    dispatcher = numba.njit(no_cfunc_wrapper=True, **_NUMBA_OPTIONS)(function)
    try:
        dispatcher._cache = _FaultTolerantCache(function)  # `enable_caching` has a fixed class
    except RuntimeError:
        _CompilationLogger.frequency = (
            "on every run, until NUMBA_CACHE_DIR names a writable directory"
        )
    return dispatcher


@functools.cache
def _compute_source_checksum(module_name: str) -> int:
    """Return the CRC-32 of a module's source and of all project modules that it imports from."""
    module = sys.modules[module_name]
    dependency_names = {
        value.__name__ if inspect.ismodule(value) else str(getattr(value, "__module__", ""))
        for value in vars(module).values()
    }
    dependency_checksums = [
        _compute_source_checksum(dependency_name)
        for dependency_name in sorted(dependency_names - {module_name})
        if dependency_name.startswith("denoise.")
    ]
    return zlib.crc32(
        Path(inspect.getfile(module)).read_bytes() + repr(dependency_checksums).encode()
    )


class _CompilationLogger(event.Listener):
    """Logs the first compilation of a project kernel, to explain the delay."""

    has_logged, frequency = False, "first run only"

    def on_start(self, start_event: Any) -> None:
        if not self.has_logged and start_event.data["dispatcher"].py_func.__module__.startswith(
            "denoise."
        ):
            self.has_logged = True
            logging.getLogger("denoise").info(f"compiling for this processor ({self.frequency})")

    def on_end(self, end_event: Any) -> None:
        pass


def log_first_compilation() -> AbstractContextManager[Any]:
    """Return a context manager in which the first compilation of a kernel is logged."""
    return event.install_listener("numba:compile", _CompilationLogger())
