"""Runs the command with its parallel work marked, for `serial_share`, and prints its CPU times.

Each `ThreadPool.map` runs its items one after another, so that no thread waits for the GIL. The
command starts when standard input closes. This module imports neither numpy nor numba.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

PARALLEL_FRAME = "run_parallel_item"  # the name of the function that marks a stack as parallel
MIN_PARALLEL_ITEMS = 3  # two items, such as decoding and importing, can't use many cores
_parallel_seconds: list[float] = []  # of each outermost parallel item
_thread_seconds: list[float] = []  # of each finished Python thread
_thread_state = threading.local()


def _mark_function(function: Callable[..., Any]) -> Callable[..., Any]:
    def run_parallel_item(*arguments: Any) -> Any:
        start_time, _thread_state.is_marked = time.thread_time(), True
        try:
            return function(*arguments)
        finally:
            _thread_state.is_marked = False
            _parallel_seconds.append(time.thread_time() - start_time)

    return function if getattr(_thread_state, "is_marked", False) else run_parallel_item


def _print_seconds() -> None:
    """Print the CPU seconds of the process, of its Python threads, and of their parallel items."""
    print(time.process_time(), sum(_thread_seconds) + time.thread_time(), sum(_parallel_seconds))


def run_marked_command() -> None:
    from denoise.kernels.thread_pool import ThreadPool
    from denoise_cli.main import main

    pool_map, executor_map, run_thread = (
        ThreadPool.map,
        ThreadPoolExecutor.map,
        threading.Thread.run,
    )

    def map_serially(pool: ThreadPool, function: Any, items: Iterable[Any], **_: Any) -> list[Any]:
        items = list(items)
        function = _mark_function(function) if len(items) >= MIN_PARALLEL_ITEMS else function
        return pool_map(pool, function, items, max_concurrency=1)

    def map_marked(executor: Any, function: Any, *iterables: Any, **options: Any) -> Any:
        return executor_map(executor, _mark_function(function), *iterables, **options)

    def run_timed_thread(thread: threading.Thread) -> None:
        try:
            run_thread(thread)
        finally:
            _thread_seconds.append(time.thread_time())

    patches: list[tuple[Any, str, Any]] = [
        (ThreadPool, "map", map_serially),
        (ThreadPoolExecutor, "map", map_marked),
        (threading.Thread, "run", run_timed_thread),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
    atexit.register(_print_seconds)  # which runs after the threads are joined
    sys.stdin.read()
    main()


if __name__ == "__main__":
    run_marked_command()
