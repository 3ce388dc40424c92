"""Run one job on a thread of its own, with progress and cancellation."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

from denoise_napari.jobs import JobResult, ProgressFunction


class BackgroundJob:
    """Starts `run_job(progress)` at once. Poll `fraction` and `future` from any thread."""

    def __init__(self, run_job: Callable[[ProgressFunction], JobResult]) -> None:
        self.fraction = 0.0
        self._cancel_event = threading.Event()
        executor = ThreadPoolExecutor(1)
        self.future = executor.submit(run_job, self._report_progress)
        executor.shutdown(wait=False)

    def cancel(self) -> None:
        """Make the job raise `CancelledError` when it next reports progress."""
        self._cancel_event.set()

    def _report_progress(self, fraction: float) -> None:
        if self._cancel_event.is_set():
            raise CancelledError
        self.fraction = fraction
