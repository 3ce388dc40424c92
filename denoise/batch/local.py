"""Run jobs on this machine's cores."""

import functools
import logging
from collections.abc import Iterator, Mapping

from denoise.batch.job import Job
from denoise.batch.process import process_job
from denoise.batch.progress import ProgressTracker
from denoise.batch.request import Request
from denoise.batch.sequence import find_sequences, process_sequence
from denoise.batch.worker_processes import WorkerProcesses
from denoise.kernels.resources import get_available_memory
from denoise.kernels.thread_pool import ThreadPool
from denoise.pipeline.chunks import RemoteExecutor

# Memory that a job may need for each byte of its file: a JPEG decodes to 15 times its size,
# and the input, the result and the encoder's copy are held together.
_MEMORY_PER_FILE_BYTE = 50
_MEMORY_PER_PROCESS = 300 << 20  # its libraries and kernels
# A process takes about 0.7 s of a core to start, and saves about 20 ms per file.
_MIN_JOBS_PER_PROCESS = 32


def run_jobs(
    jobs: Mapping[int, Job],
    request: Request,
    thread_pool: ThreadPool,
    tracker: ProgressTracker,
    remote: RemoteExecutor | None = None,
) -> None:
    """Run `jobs` with one file per thread; idle threads process the tiles of other files.

    In a long batch, all threads but one hand their files to worker processes. If `remote` is
    given, it denoises the blocks.
    """
    independent_jobs = dict(jobs)
    for job_indices in find_sequences(jobs, request):
        sequence_jobs = {index: independent_jobs.pop(index) for index in job_indices}
        process_sequence(sequence_jobs, request, thread_pool, tracker, remote)

    def run_job(processes: WorkerProcesses, job_index: int) -> None:
        job, on_progress = jobs[job_index], functools.partial(tracker.advance_job, job_index)
        report = processes.try_job(job) or process_job(
            job, request, thread_pool, on_progress, remote
        )
        tracker.finish_job(job_index, report)

    for job_indices, concurrency in _group_by_memory(independent_jobs, thread_pool.thread_count):
        process_count = 0
        if concurrency == thread_pool.thread_count and not remote:
            process_count = _choose_process_count(
                [jobs[index] for index in job_indices], concurrency
            )
        with WorkerProcesses(process_count, request) as processes:
            run = functools.partial(run_job, processes)
            thread_pool.map(run, job_indices, max_concurrency=concurrency)


def _choose_process_count(jobs: list[Job], thread_count: int) -> int:
    """Return how many worker processes to start beside this one."""
    job_limit = sum(not job.is_complete for job in jobs) // _MIN_JOBS_PER_PROCESS
    if not job_limit or logging.getLogger("denoise").isEnabledFor(logging.DEBUG):
        return 0  # tracebacks are logged in this process only
    if not all(job.uses_regular_files for job in jobs):
        return 0
    return min(thread_count - 1, job_limit, get_available_memory() // 4 // _MEMORY_PER_PROCESS)


def _group_by_memory(jobs: Mapping[int, Job], threads: int) -> Iterator[tuple[list[int], int]]:
    """Yield (job indices, concurrency that memory allows) for small files, then for large ones."""
    if len(jobs) == 1:
        yield list(jobs), 1
        return
    memory_budget = get_available_memory() // 2
    concurrency_limits = {
        job_index: memory_budget // (_MEMORY_PER_FILE_BYTE * job.get_source_size())
        for job_index, job in jobs.items()
    }
    yield [job_index for job_index in jobs if concurrency_limits[job_index] >= threads], threads
    if large_indices := [
        job_index for job_index in jobs if concurrency_limits[job_index] < threads
    ]:
        yield (
            large_indices,
            max(1, min(concurrency_limits[job_index] for job_index in large_indices)),
        )
