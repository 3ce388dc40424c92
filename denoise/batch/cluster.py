"""Run jobs on a Dask cluster whose machines share the client's file system."""

import asyncio
import functools
import logging
import os
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from denoise import io
from denoise.batch import local
from denoise.batch.job import Job
from denoise.batch.process import process_job
from denoise.batch.progress import ProgressTracker
from denoise.batch.request import Request
from denoise.core.errors import DenoiseError
from denoise.io.atomic import publish_listener
from denoise.kernels.thread_pool import ThreadPool
from denoise.pipeline.block import Block, BlockResult
from denoise.pipeline.plan import DenoisePlan
from denoise.report.model import Report

CONNECT_TIMEOUT_SECONDS = 3
MAX_PENDING_TILES = 16  # the client holds each pending tile in memory


def prepare_jobs(
    jobs: Mapping[int, Job],
    request: Request,
    threads: int | None,
    tracker: ProgressTracker,
    address: str,
    resources: ExitStack,
) -> Callable[[], None]:
    """Connect to the scheduler at `address`, and return the function that runs `jobs` there.

    There is one task per file, or one per block for a single file or a sequence. Each gets
    `threads` threads: by default one, or more if there are fewer files than cores. Closing
    `resources` stops the run.
    """
    client = resources.enter_context(_connect_client(address))
    resources.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "Sending large graph")  # tasks embed the block's pixels
    if not (worker_thread_counts := list(client.nthreads().values())):
        logging.getLogger("denoise").info("waiting for a worker to join %s", address)
    if len(jobs) == 1 or request.options.frames == "joint":
        slot_count = min(max(sum(worker_thread_counts), 2), MAX_PENDING_TILES)
        executor = _RemoteTileExecutor(client, slot_count, threads or 1)
        thread_pool = resources.enter_context(ThreadPool(slot_count + 1))
        return functools.partial(local.run_jobs, jobs, request, thread_pool, tracker, executor)
    spare_threads = max(1, min([sum(worker_thread_counts) // len(jobs), *worker_thread_counts]))
    return functools.partial(_run_jobs, client, jobs, request, threads or spare_threads, tracker)


def _run_jobs(
    client: Any, jobs: Mapping[int, Job], request: Request, threads: int, tracker: ProgressTracker
) -> None:
    """Submit one task per job, and wait for all. Dask reruns the tasks of a dead worker."""
    import distributed

    job_indices = {}
    for job_index, job in jobs.items():
        try:
            _check_existing_outputs(job, request)
        except DenoiseError as error:
            tracker.finish_job(job_index, job.make_report("failed", str(error)))
        else:
            attempt_key = f"denoise-{uuid.uuid4()}"
            task = functools.partial(_attempt_job, _make_paths_absolute(job), request, attempt_key)
            job_indices[client.submit(_run_with_thread_pool, task, threads, pure=False)] = job_index
    for future in distributed.as_completed(list(job_indices), loop=client.loop):
        job_index = job_indices.pop(future)
        tracker.finish_job(job_index, _collect_report(future, jobs[job_index]))


@dataclass
class _RemoteTileExecutor:
    """Denoises blocks on the cluster, for a file that the client reads and writes."""

    client: Any
    slot_count: int
    threads: int

    def denoise_block(self, plan: DenoisePlan, block: Block) -> BlockResult:
        task = functools.partial(plan.denoise_block, block)
        return _get_result(
            self.client.submit(_run_with_thread_pool, task, self.threads, pure=False)
        )


def _attempt_job(job: Job, request: Request, attempt_key: str, thread_pool: ThreadPool) -> Report:
    """Run a job on a worker, which may be a retry after another worker died.

    Each attempt records the identity of its files on the scheduler, under `attempt_key`, before
    they are published. A retry removes exactly those files, and never one that another process
    wrote.
    """
    import distributed

    client = distributed.get_client()
    for path, identity in client.get_metadata([attempt_key], {}).items():
        with suppress(FileNotFoundError):
            if _format_identity(Path(path).lstat()) == identity:
                Path(path).unlink()

    def record_output(path: Path, status: os.stat_result) -> None:
        client.set_metadata([attempt_key, str(path)], _format_identity(status))

    with publish_listener.set(record_output):
        return process_job(job, request, thread_pool)


def _format_identity(status: os.stat_result) -> str:
    """Identify one version of a file. The device number differs between machines."""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def _run_with_thread_pool(task: Callable[[ThreadPool], Any], threads: int) -> Any:
    with ThreadPool(threads) as thread_pool:
        return task(thread_pool)


def _connect_client(address: str) -> Any:
    try:
        import distributed
    except ImportError as error:
        raise DenoiseError(
            "`cluster` needs Dask: install this package with its [cluster] extra"
        ) from error
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # failures become DenoiseErrors

    async def probe_scheduler() -> None:
        """Send one request, since a Client hangs on a port that accepts but never replies."""
        security = distributed.Security().get_connection_args("client")
        async with distributed.rpc(address, connection_args=security) as scheduler:
            await scheduler.ncores()

    try:
        asyncio.run(asyncio.wait_for(probe_scheduler(), CONNECT_TIMEOUT_SECONDS))
        return distributed.Client(address)
    except Exception as error:  # a service other than Dask can cause any exception
        raise DenoiseError(
            f"no Dask scheduler answers at {address}; give the address that `dask scheduler` "
            "prints, such as tcp://host:8786"
        ) from error


def _check_existing_outputs(job: Job, request: Request) -> None:
    for location in filter(os.path.lexists, () if job.is_complete else job.outputs):
        io.check_destination(location, force=request.force, inputs=job.inputs)


def _make_paths_absolute(job: Job) -> Job:
    """Return `job` with absolute paths, since workers have other working directories."""
    paths: dict[str, Any] = {
        name: path.absolute() for name, path in vars(job).items() if isinstance(path, Path)
    }
    return replace(
        job,
        output_directories=tuple(directory.absolute() for directory in job.output_directories),
        **paths,
    )


def _get_result(future: Any) -> Any:
    """Return the result of `future`, converting Dask's errors to `DenoiseError`."""
    import distributed

    try:
        return future.result()
    except distributed.KilledWorker as error:
        raise DenoiseError(
            "every worker that ran this task died; check the workers' memory"
        ) from error
    except distributed.CancelledError as error:
        raise DenoiseError(
            "the scheduler connection was lost; `skip_existing=True` resumes"
        ) from error
    except DenoiseError:
        raise
    except Exception as error:
        raise DenoiseError(
            f"a worker could not start the task ({error}); install the same version on all workers"
        ) from error


def _collect_report(future: Any, job: Job) -> Report:
    """Return the task's report, with the paths as the user gave them."""
    try:
        report = _get_result(future)
    except DenoiseError as error:
        return job.make_report("failed", str(error))
    output = report.output and str(Path(job.output or "").with_name(Path(report.output).name))
    return replace(report, input=str(job.source), output=output)
