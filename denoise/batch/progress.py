"""The progress of a batch, and its reports in input order."""

from collections.abc import Callable, Sequence

from denoise.batch.job import Job
from denoise.core.progress import FractionTracker
from denoise.kernels.thread_pool import make_ordered_consumer
from denoise.report.model import Report


class ProgressTracker:
    """Receives the progress and the report of each job, by index, from any thread.

    `on_progress` gets the completed fraction of the batch, with each job weighted by its file size.
    `on_report` gets each report once all earlier ones have arrived.
    """

    def __init__(
        self,
        steps: Sequence[Job | Report],
        on_progress: Callable[[float], object] | None,
        on_report: Callable[[Report], None],
    ) -> None:
        weights = [
            step.get_source_size() if on_progress and isinstance(step, Job) else 1 for step in steps
        ]
        self.advance_job = FractionTracker(weights, on_progress).advance
        self._submit_report = make_ordered_consumer(on_report)

    def finish_job(self, job_index: int, report: Report) -> None:
        self.advance_job(job_index, 1)
        self._submit_report(job_index, report)
