"""Worker processes for batches of small files, where threads would wait for the GIL.

`multiprocessing` is not used: its workers import the caller's main module, and outlive a parent
that is killed. A worker here is `python -m` of this module, and exits when its input pipe closes.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any, Self

from denoise.batch.job import Job
from denoise.batch.process import process_job
from denoise.batch.request import Request
from denoise.kernels.blas import SINGLE_THREAD_ENVIRONMENT
from denoise.kernels.thread_pool import ThreadPool
from denoise.report.model import Report

EXIT_TIMEOUT_SECONDS = 3  # for a stopped worker to remove its unfinished files


class WorkerProcesses:
    """Runs jobs in up to `count` single-threaded processes. Use it as a context manager."""

    def __init__(self, count: int, request: Request) -> None:
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._processes: list[Any] = []
        # A noise function from the caller's main module can't be sent; threads then do all jobs.
        with suppress(pickle.PicklingError, AttributeError, OSError):
            message = pickle.dumps(request)
            for _ in range(count):
                self._processes.append(_start_process())
                arguments = self._processes[-1], message
                threading.Thread(target=self._initialize, args=arguments, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for process in self._processes:
            with suppress(OSError):
                process.stdin.close()
        for process in self._processes:
            process.wait()
            process.stdout.close()

    def try_job(self, job: Job) -> Report | None:
        """Run `job` in an idle process, or return None if none is ready."""
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            return None
        try:
            report: Report = _exchange_message(process, pickle.dumps(job))
        except EOFError, OSError, ValueError, pickle.UnpicklingError:
            return job.make_report("failed", "its worker process died; check the free memory")
        self._idle.put(process)
        return report

    def _initialize(self, process: Any, message: bytes) -> None:
        with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
            _exchange_message(process, message)
            self._idle.put(process)


def _start_process() -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "denoise.batch.worker_processes"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | SINGLE_THREAD_ENVIRONMENT | {"PYTHONPATH": search_path},
        start_new_session=True,  # the parent handles the terminal's signals
    )


def _exchange_message(process: Any, message: bytes) -> Any:
    process.stdin.write(message)
    process.stdin.flush()
    return pickle.load(process.stdout)


def _serve_jobs() -> None:
    """Read a request and then jobs from standard input, and reply with one report per job."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library that prints must not corrupt the replies
    warnings.simplefilter("ignore")
    request = pickle.load(sys.stdin.buffer)
    jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def run_jobs() -> None:
        try:
            reply = None  # the first reply means that the worker is ready
            while True:
                pickle.dump(reply, replies)
                replies.flush()
                if (job := jobs.get()) is None:
                    return
                reply = process_job(job, request, thread_pool)
        finally:
            os._exit(0)

    # This thread only reads, so that it notices at once when the parent stops or dies.
    with ThreadPool(1) as thread_pool, suppress(EOFError):
        job_thread = threading.Thread(target=run_jobs)
        job_thread.start()
        while True:
            jobs.put(pickle.load(sys.stdin.buffer))
    jobs.put(None)
    job_thread.join(EXIT_TIMEOUT_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    _serve_jobs()
