"""The single thread pool, shared by files, frames, tiles and the blocks inside a tile."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Self

from denoise.core.errors import UsageError
from denoise.kernels import blas
from denoise.kernels.resources import get_available_cores

MAX_NESTING_DEPTH = 16  # exceeds the depth of nested maps; a thread may block at each depth


def make_ordered_consumer[Result](
    consume: Callable[[Result], None], copy_result: Callable[[Result], Result] | None = None
) -> Callable[[int, Result], None]:
    """Return a thread-safe `submit_result(index, result)` that calls `consume` in index order.

    A result that may have to wait for earlier ones is passed through `copy_result`.
    """
    pending_results: dict[int, Result] = {}
    lock, next_index = threading.Lock(), 0

    def submit_result(index: int, result: Result) -> None:
        nonlocal next_index
        if copy_result and index != next_index:
            result = copy_result(result)
        with lock:
            pending_results[index] = result
            while next_index in pending_results:
                consume(pending_results.pop(next_index))
                next_index += 1

    return submit_result


class PoolClosed(BaseException):
    """Raised in a task that is still running when its `ThreadPool` closes, as after Ctrl-C."""


class ThreadPool:
    """Runs functions on at most `threads` threads. Use it as a context manager.

    The thread that calls `map` also processes items, so calls can nest without deadlock, and
    threads with no file left process tiles of the last file. BLAS is limited to one thread while
    the pool is open.
    """

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise UsageError(f"`threads` is {threads}; give 1 or more")
        self.thread_count = threads or get_available_cores()
        self._executor = ThreadPoolExecutor(MAX_NESTING_DEPTH * self.thread_count)
        self._core_semaphore = threading.Semaphore(
            self.thread_count - 1
        )  # the first caller holds one
        self._closed = False

    def __enter__(self) -> Self:
        blas.acquire_thread_limit(self)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._closed = True
        try:
            self._executor.shutdown(cancel_futures=True)
        finally:
            blas.release_thread_limit(self)

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        max_concurrency: int | None = None,
    ) -> list[Result]:
        """Return `[function(item) for item in items]`, with at most `max_concurrency` running."""
        pending_items = list(enumerate(items))[::-1]
        results: dict[int, Result] = {}
        max_futures = min(len(pending_items), max_concurrency or self.thread_count) - 1
        futures: list[Future[None]] = []

        def process_items(before_item: Callable[[], None] = lambda: None) -> None:
            try:
                while not self._closed:
                    try:
                        index, item = pending_items.pop()
                    except IndexError:
                        return
                    before_item()
                    results[index] = function(item)
                raise PoolClosed
            finally:
                pending_items.clear()

        def start_workers() -> None:
            while (
                pending_items
                and len(futures) < max_futures
                and self._core_semaphore.acquire(blocking=False)
            ):
                futures.append(self._submit(process_items))

        try:
            process_items(start_workers)
        finally:  # no item may still be running when an exception reaches the caller
            self._wait_for_futures(futures)
        for future in futures:
            future.result()
        return [results[index] for index in range(len(results))]

    def map_with_prefetch[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], closed: threading.Event
    ) -> Generator[Result]:
        """Yield `function(item)` for each item, while a free core computes the next result.

        When the generator ends, it sets `closed`, which `function` may poll, and waits for it.
        """
        futures: list[Future[Result]] = []
        try:
            for index, item in enumerate(items, 1):
                self._wait_for_futures(futures)
                results = [futures.pop().result() if futures else function(item)]
                if index < len(items) and self._core_semaphore.acquire(blocking=False):
                    futures.append(self._submit(partial(function, items[index])))
                yield results.pop()  # keeps no reference, so that the caller can free it
        finally:
            closed.set()
            self._wait_for_futures(futures)

    def _submit[Result](self, function: Callable[[], Result]) -> Future[Result]:
        """Run `function` on a core that the caller has acquired, and then release that."""
        future = self._executor.submit(function)
        future.add_done_callback(lambda _: self._core_semaphore.release())
        return future

    def _wait_for_futures(self, futures: Sequence[Future[Any]]) -> None:
        if not all(future.done() for future in futures):
            self._core_semaphore.release()  # free this thread's core while it is blocked
            for future in futures:
                with suppress(CancelledError):
                    future.exception()
            self._core_semaphore.acquire()
