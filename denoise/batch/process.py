"""Process one job: read a file, estimate its noise, denoise it, write it and score the result."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from denoise import io
from denoise.batch.job import Job, format_error
from denoise.batch.open_job import OpenJob, open_job
from denoise.batch.request import Request
from denoise.core.errors import DenoiseError
from denoise.io.photographs import is_photograph
from denoise.kernels.thread_pool import ThreadPool
from denoise.pipeline.chunks import RemoteExecutor
from denoise.pipeline.runner import DenoiseTask, ProgressCallback, denoise_images
from denoise.report import builder, metrics
from denoise.report.model import Report


def process_job(
    job: Job,
    request: Request,
    thread_pool: ThreadPool,
    on_progress: ProgressCallback | None = None,
    remote: RemoteExecutor | None = None,
) -> Report:
    """Run `job` and return its report. If `remote` is given, it denoises the blocks."""

    def run_job(resources: ExitStack) -> Report:
        opened = open_job(job, request, thread_pool, resources)
        if job.is_complete:
            return evaluate_existing_output(opened, resources)
        if job.output is None:
            return measure_noise(opened)
        return _denoise_file(opened, thread_pool, on_progress, remote)

    return run_guarded(job, request, run_job)


def run_guarded(job: Job, request: Request, run_job: Callable[[ExitStack], Report]) -> Report:
    """Return the timed report of `run_job`. Errors go in the report, so they stop no other job."""
    if job.is_complete and not request.measure_skipped:
        return job.make_report("skipped")
    start_time = time.perf_counter()
    try:
        with ExitStack() as resources:
            report = run_job(resources)
    except Exception as error:
        logging.getLogger("denoise").debug("%s failed", job.source, exc_info=True)
        report = job.make_report("failed", format_error(error))
    if job.is_complete:  # figures are optional here, so a failure to measure them is none
        return job.make_report("skipped") if report.error else replace(report, status="skipped")
    return replace(report, seconds=time.perf_counter() - start_time)


def measure_noise(opened: OpenJob) -> Report:
    """Write the auxiliary outputs of a job that has no result, and return its report."""
    report, notes = opened.initial_report, opened.write_auxiliary_outputs()
    score = replace(report.score, withheld_reason=None)
    return replace(report, score=score, notes=(*report.notes, *notes))


def evaluate_existing_output(opened: OpenJob, resources: ExitStack) -> Report:
    """Return the figures that can be measured from the input and an earlier run's output."""
    job, request, report = opened.job, opened.request, opened.initial_report
    if job.output is None:
        return report
    if opened.references or request.collect_previews:
        try:
            output = io.open_file(job.output, axes=request.axes, dataset=request.dataset)
            written_images = resources.enter_context(output).images
        except DenoiseError:
            written_images = []
        # A conversion may have changed the geometry or the units.
        if written_images and _has_input_geometry_and_units(output, opened.file):
            report = opened.evaluate_output(written_images)
    return replace(report, output=str(job.output), notes=())


def _has_input_geometry_and_units(output: io.OpenFile, file: io.OpenFile) -> bool:
    may_fill_range = output.format is not file.format and file.format.white_is_maximum
    return (
        not may_fill_range
        and len(output.images) == len(file.images)
        and all(
            (written.plane_shape, written.plane_count) == (image.plane_shape, image.plane_count)
            and (written.encoding.peak == image.encoding.peak or not is_photograph(file, image))
            for written, image in zip(output.images, file.images, strict=True)
        )
    )


def _denoise_file(
    opened: OpenJob,
    thread_pool: ThreadPool,
    on_progress: ProgressCallback | None,
    remote: RemoteExecutor | None,
) -> Report:
    output, options, references = opened.plan_output(), opened.request.options, opened.references
    tasks = [
        DenoiseTask(analysis, output.encodings[index], references[index] if references else None)
        for index, analysis in enumerate(opened.analyses)
    ]
    should_estimate = not (references or opened.initial_report.score.withheld_reason)
    measured_models = builder.list_measured_models(opened.initial_report)
    with ExitStack() as publication:  # the result appears last, so that it marks a complete job
        written_images, statistics = denoise_images(
            tasks,
            options,
            thread_pool,
            lambda results: publication.enter_context(
                opened.stage_output(output, results, thread_pool.thread_count)
            ),
            estimate_risk=should_estimate,
            measured_models=measured_models,
            estimate_uncertainty=opened.needs_uncertainty,
            on_progress=on_progress,
            remote=remote,
        )
        report = opened.evaluate_output(written_images, thread_pool)
        notes = opened.write_auxiliary_outputs(written_images, statistics[0].fitted_denoiser)
    if should_estimate:
        estimator = metrics.ScoreEstimator.from_analyses(
            opened.analyses, measured_models, output.encodings, options, opened.peak
        )
        report = builder.add_score(report, estimator.estimate_score(statistics))
    notes = [*report.notes, *notes, *output.notes]
    report = replace(report, output=str(output.destination), notes=tuple(notes))
    return builder.add_statistics(report, opened.analyses, statistics, options)
