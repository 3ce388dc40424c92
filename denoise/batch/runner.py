"""Run a planned batch in the background, and yield its reports in input order."""

import logging
import queue
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

from denoise import io
from denoise.batch import local
from denoise.batch.auxiliary_outputs import PLOT_SUFFIXES
from denoise.batch.job import STREAM, Job
from denoise.batch.progress import ProgressTracker
from denoise.batch.request import Request
from denoise.batch.sources import parse_location
from denoise.core.errors import DenoiseError, UsageError
from denoise.core.options import Options
from denoise.kernels.jit import log_first_compilation
from denoise.kernels.thread_pool import ThreadPool
from denoise.report.model import Report
from denoise.report.page_limits import compute_preview_bytes
from denoise.report.records import format_csv_table

_CLEANUP_TIMEOUT_SECONDS = 3  # for stopped jobs to remove files; a pipe read may block forever


class BatchRun(Iterator[Report]):
    """An iterator of one `Report` per input. Jobs start at the first iteration and stop at `close`.

    As a context manager, it closes on exit.

    Each of `steps` is a job to run, or the report of an input that needs none. `report_paths` maps
    "csv" and "html" to the files that are written after the last report. `arguments` are those of
    `denoise_files`, from which the HTML report derives its commands.
    """

    def __init__(
        self,
        steps: Sequence[Job | Report],
        request: Request,
        *,
        report_paths: Mapping[str, str],
        arguments: Mapping[str, Any],
        threads: int | None,
        cluster_address: str | None,
        on_progress: Callable[[float], object] | None,
        format_message: Callable[[str], str],
    ) -> None:
        request = replace(request, preview_bytes=compute_preview_bytes(len(steps)))
        self._steps, self._request, self._report_paths = steps, request, report_paths
        self._arguments = arguments
        self._jobs = {index: step for index, step in enumerate(steps) if isinstance(step, Job)}
        self._threads, self._cluster_address = threads, cluster_address
        self._on_progress, self._format_message = on_progress, format_message
        self._check_locations()
        self._check_reports()
        _log_ignored_options(request)
        self._reports = self._generate_reports()

    def __len__(self) -> int:
        return len(self._steps)

    def __next__(self) -> Report:
        return next(self._reports)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the jobs that are running, and remove their unfinished files."""
        self._reports.close()

    @property
    def uses_standard_output(self) -> bool:
        """Whether an image or a report is written to standard output."""
        locations = [location for job in self._jobs.values() for location in job.outputs]
        return STREAM in (*locations, *map(parse_location, self._report_paths.values()))

    def _generate_reports(self) -> Generator[Report]:
        # The caller's thread only waits. Ctrl-C raises KeyboardInterrupt at an arbitrary point of
        # that thread, and inside numba's compiler it would be swallowed, or leave a lock held.
        finished: queue.SimpleQueue[Report | Exception | None] = queue.SimpleQueue()

        def report_progress(fraction: float) -> None:
            try:
                if self._on_progress:
                    self._on_progress(fraction)
            except Exception as error:  # the caller's own, so it must not count as a failed job
                finished.put(error)

        tracker = ProgressTracker(self._steps, self._on_progress and report_progress, finished.put)
        executor, pending, reports = futures.ThreadPoolExecutor(1), [], []
        try:
            with ExitStack() as resources:
                resources.enter_context(log_first_compilation())
                pending.append(executor.submit(self._prepare_jobs(tracker, resources)))
                pending[0].add_done_callback(lambda _: finished.put(None))
                while report := finished.get():
                    if isinstance(report, Exception):
                        raise report
                    report = self._format_messages(report)
                    reports += [report] if self._report_paths else []
                    yield report
                pending[0].result()
        finally:
            futures.wait(pending, timeout=_CLEANUP_TIMEOUT_SECONDS)
            executor.shutdown(wait=False)
        for report_format, path in self._report_paths.items() if reports else ():
            self._write_report(report_format, path, reports)

    def _prepare_jobs(self, tracker: ProgressTracker, resources: ExitStack) -> Callable[[], None]:
        """Return the function that runs all jobs. Closing `resources` stops it."""
        for index, step in enumerate(self._steps):
            if isinstance(step, Report):
                tracker.finish_job(index, step)
        if self._cluster_address and self._jobs:
            from denoise.batch import cluster

            return cluster.prepare_jobs(
                self._jobs, self._request, self._threads, tracker, self._cluster_address, resources
            )
        thread_pool = resources.enter_context(ThreadPool(self._threads))
        return lambda: local.run_jobs(self._jobs, self._request, thread_pool, tracker)

    def _format_messages(self, report: Report) -> Report:
        format_message, reason = self._format_message, report.score.withheld_reason
        return replace(
            report,
            error=report.error and format_message(report.error),
            notes=tuple(map(format_message, report.notes)),
            score=replace(report.score, withheld_reason=reason and format_message(reason)),
        )

    def _check_locations(self) -> None:
        for job in self._jobs.values():
            if isinstance(job.plot, Path) and job.plot.suffix.lower() not in PLOT_SUFFIXES:
                raise UsageError(
                    f"`plot` is {job.plot}; its suffix must be one of {', '.join(PLOT_SUFFIXES)}"
                )
            if STREAM in job.outputs and sys.stdout.isatty():
                raise UsageError("standard output is a terminal; redirect it, or give `output`")
            if self._cluster_address and STREAM in (job.source, job.reference, *job.outputs):
                raise UsageError("a cluster can't access standard input or output; name files")

    def _check_reports(self) -> None:
        """Check that the reports can be written, and create an output directory that holds one."""
        directories = {
            ancestor
            for job in self._jobs.values()
            for directory in job.output_directories
            for ancestor in (directory, *directory.parents)
        }
        for location in map(parse_location, self._report_paths.values()):
            if Path(location).parent in directories:
                Path(location).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(location, Path) and location.is_file() and not self._request.force:
                raise DenoiseError(
                    f"{location} exists; name a new report, or use `force=True` to replace it"
                )
            io.check_destination(location, force=self._request.force, inputs=())

    def _write_report(self, report_format: str, path: str, reports: Sequence[Report]) -> None:
        if report_format == "csv":
            content = format_csv_table(reports)
        else:
            from denoise.batch.commands import format_commands
            from denoise.report.page import render_page

            content = render_page(reports, format_commands(self._steps, self._arguments))
        # The HTML page embeds the images, so it gets permissions as restrictive as theirs.
        inputs = [source for job in self._jobs.values() for source in job.inputs if source.exists()]
        location, force = parse_location(path), self._request.force
        with io.open_atomic_file(location, force=force, inputs=inputs) as file:
            file.write(content.encode())


def _log_ignored_options(request: Request) -> None:
    """Log each option that has no effect because `noise_only` is set."""
    if not request.noise_only:
        return
    names = [
        field.name
        for field in fields(Options)
        if getattr(request.options, field.name) != field.default
    ]
    names += ["allow_loss"] * request.allow_loss + ["estimate=False"] * (not request.estimate)
    if request.noise and not request.add_noise:
        terms = vars(request.noise.terms) if request.noise.terms else {}
        names += [name for name, value in terms.items() if value] or ["noise"]
    for name in names:
        logging.getLogger("denoise").warning(
            "`%s` has no effect, since `noise_only` only measures", name
        )
