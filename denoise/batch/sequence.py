"""Denoise files jointly as the frames of a sequence. Each keeps its job, output and metadata."""

import functools
import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from denoise import io
from denoise.batch.cropping import map_hints
from denoise.batch.job import Job, format_error
from denoise.batch.open_job import OpenJob, open_job
from denoise.batch.process import evaluate_existing_output, measure_noise, run_guarded
from denoise.batch.progress import ProgressTracker
from denoise.batch.request import Request
from denoise.core.axes import TIME
from denoise.core.channels import join_channel_groups, split_channel_groups
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError, UsageError
from denoise.core.frame import Frame
from denoise.core.image import Image
from denoise.core.options import AnalysisHints
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.model import NoiseModel
from denoise.pipeline.analysis import AnalyzedImage, analyze_image
from denoise.pipeline.chunks import RemoteExecutor
from denoise.pipeline.quantize import encode_frame
from denoise.pipeline.runner import DenoiseTask, denoise_images
from denoise.pipeline.uncertainty import maps
from denoise.pipeline.uncertainty.recording import UNCERTAINTY_ENCODING
from denoise.report import builder, metrics
from denoise.report.model import Report


def find_sequences(jobs: Mapping[int, Job], request: Request) -> list[list[int]]:
    """Group the indices of jobs whose files are single frames of one layout and value range.

    Each group has at least two jobs, in natural order of their paths.
    """
    if request.options.frames != "joint" or len(jobs) < 2:
        return []
    if request.add_noise:
        raise UsageError(
            "`add_noise` gives every file the same noise; drop it, or `frames='joint'`"
        )
    if request.is_partial:
        name = "crop" if request.crop else "frame_range"
        raise UsageError(f"`{name}` processes files separately; drop it, or `frames='joint'`")
    indices_by_layout = defaultdict(list)
    for job_index, job in jobs.items():
        try:
            with job.open_source(request) as file:
                image, *other_images = file.images
                groups = split_channel_groups(image)
        except DenoiseError:
            continue  # the file's job reports the error
        if not (other_images or image.is_complex) and groups[0].plane_count == 1:
            directory = Path(job.source).parent if request.recursive else None
            layout = (
                image.plane_shape,
                image.axes,
                image.encoding.value_dtype,
                image.alpha_index,
                image.mosaic,
                image.noise_map and image.noise_map.is_relative,
            )
            value_range = (
                image.encoding.maximum,
                image.sensor and round(image.sensor.black_level / 16),
            )
            indices_by_layout[directory, layout, value_range].append(job_index)

    return [
        sorted(
            job_indices, key=lambda job_index: _make_natural_sort_key(str(jobs[job_index].source))
        )
        for job_indices in indices_by_layout.values()
        if job_indices[1:]
    ]


def _make_natural_sort_key(name: str) -> list[Any]:
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(parts)]


def process_sequence(
    jobs: Mapping[int, Job],
    request: Request,
    thread_pool: ThreadPool,
    tracker: ProgressTracker,
    remote: RemoteExecutor | None,
) -> None:
    """Denoise the files of `jobs`, in frame order, as one movie, and write each file's frame.

    Complete jobs still supply their frames, so a resumed run gives the same results.
    """
    frame_jobs, start_time = list(jobs.values()), time.perf_counter()
    reports: list[Report] = []
    estimators: dict[int, metrics.ScoreEstimator] = {}  # by frame index
    measured_models: list[NoiseModel | None] = []

    def write_frame(job: Job, result: Image | None, resources: ExitStack) -> Report:
        opened = _open_frame(job, request, thread_pool, analysis, resources)
        if job.is_complete:
            return evaluate_existing_output(opened, resources)
        if result is None:
            return measure_noise(opened)
        output = opened.plan_output()
        if request.estimate and not opened.references:
            estimators[len(reports)] = metrics.ScoreEstimator.from_analyses(
                opened.analyses, measured_models, output.encodings, request.options, opened.peak
            )
        return _write_frame(opened, output, result, thread_pool)

    def write_frames(results: list[Image] | None) -> None:
        for frame_index, (job_index, job) in enumerate(jobs.items()):
            result = None
            if results:  # read eagerly, so that an error stops the whole sequence
                result = _extract_frame(results[0], frame_index, len(jobs))
            reports.append(run_guarded(job, request, functools.partial(write_frame, job, result)))
            tracker.advance_job(job_index, 1)

    try:
        with ExitStack() as resources:
            analysis = _analyze_sequence(frame_jobs, request, thread_pool, resources)
            if request.noise_only or all(job.is_complete for job in frame_jobs):
                write_frames(None)
            else:
                should_estimate = request.estimate and not all(job.reference for job in frame_jobs)
                if should_estimate:
                    measured_models += _list_measured_models(analysis, request, thread_pool)
                _, statistics = denoise_images(
                    [DenoiseTask(analysis)],
                    request.options,
                    thread_pool,
                    write_frames,
                    estimate_risk=should_estimate,
                    measured_models=measured_models,
                    estimate_uncertainty=request.collect_previews
                    or bool(analysis.source.noise_map)
                    or any(job.uncertainty for job in frame_jobs),
                    remote=remote,
                )
                statistics = [group.drop_stein_terms() for group in statistics]
                for index, report in enumerate(reports):
                    if report.status == "done":
                        frame_statistics = [group.select_frame(index) for group in statistics]
                        if estimator := estimators.get(index):
                            score = estimator.estimate_score(frame_statistics)
                            report = builder.add_score(
                                report, replace(score, is_sequence_mean=True)
                            )
                        reports[index] = builder.add_statistics(
                            report, [analysis], frame_statistics, request.options
                        )
    except Exception as error:
        logging.getLogger("denoise").debug("a sequence failed", exc_info=True)
        reports += [
            job.make_report("skipped")
            if job.is_complete
            else job.make_report("failed", format_error(error))
            for job in frame_jobs[len(reports) :]
        ]
    seconds = (time.perf_counter() - start_time) / len(jobs)  # the frames share the work
    for job_index, report in zip(jobs, reports, strict=True):
        is_done = report.status == "done"
        tracker.finish_job(job_index, replace(report, seconds=seconds) if is_done else report)


def _analyze_sequence(
    jobs: list[Job], request: Request, thread_pool: ThreadPool, resources: ExitStack
) -> AnalyzedImage:
    sequence, hints = _open_sequence(jobs, request)
    if request.noise_only or any(job.saved_profile for job in jobs):
        sequence = replace(sequence, noise_map=None)
    sigma_map = jobs[0].open_sigma_map(resources)
    return analyze_image(sequence, request.stated_noise, thread_pool, sigma_map, hints)


def _list_measured_models(
    sequence: AnalyzedImage, request: Request, thread_pool: ThreadPool
) -> list[NoiseModel | None]:
    report = builder.start_report(
        [sequence],
        [sequence.source.encoding],
        request.noise_source,
        thread_pool,
        peak=None,
        no_estimate_reason=None,
    )
    return builder.list_measured_models(report)


def _open_sequence(jobs: list[Job], request: Request) -> tuple[Image, AnalysisHints]:
    """Return an image whose leading time axis spans the files of `jobs`, and its hints."""

    with jobs[0].open_source(request) as first_file:
        image = first_file.images[0]
        hints = map_hints(request.hints, first_file, image)
    sequence = _stack_files(jobs, request, image, lambda image: image)
    if (noise_map := image.noise_map) is None:
        return sequence, hints
    sigmas = _stack_files(jobs, request, noise_map.sigmas, _get_sigmas)
    return replace(sequence, noise_map=noise_map._replace(sigmas=sigmas)), hints


def _get_sigmas(image: Image) -> Image:
    assert image.noise_map, "the files of a sequence have noise maps alike"
    return image.noise_map.sigmas


def _stack_files(
    jobs: list[Job], request: Request, image: Image, select_image: Callable[[Image], Image]
) -> Image:
    """Return the images that `select_image` takes from each file, of which `image` is the first."""

    @functools.lru_cache(2)
    def read_file(file_index: int) -> list[Frame]:
        job = jobs[file_index]
        try:
            with job.open_source(request) as file:
                selected = select_image(file.images[0])
                return list(map(selected.read_frame, range(selected.plane_count)))
        except DenoiseError as error:
            raise DenoiseError(f"{job.source}, a frame of the same sequence: {error}") from error

    def read_frame(plane_index: int) -> Frame:
        return read_file(plane_index // image.plane_count)[plane_index % image.plane_count]

    maximum = None if image.encoding.is_scaled else image.encoding.maximum
    return replace(
        image,
        name="",
        encoding=SampleEncoding(image.encoding.value_dtype, maximum=maximum),
        read=lambda plane_index: read_frame(plane_index).pixels,
        read_mask=lambda plane_index: read_frame(plane_index).masked,
        plane_axes=((TIME, len(jobs)), *image.plane_axes),
        stated_axes=((TIME, len(jobs)), *image.axes),
    )


def _extract_frame(sequence: Image, frame_index: int, frame_count: int) -> Image:
    """Read one file's planes from `sequence` into an image without the time axis."""
    plane_count = sequence.plane_count // frame_count
    planes = [sequence.read(frame_index * plane_count + index) for index in range(plane_count)]
    return replace(
        sequence,
        read=planes.__getitem__,
        read_mask=None,
        plane_axes=sequence.plane_axes[1:],
        stated_axes=sequence.axes[1:],
        uncertainty=sequence.uncertainty
        and _extract_frame(sequence.uncertainty, frame_index, frame_count),
    )


def _open_frame(
    job: Job,
    request: Request,
    thread_pool: ThreadPool,
    sequence: AnalyzedImage,
    resources: ExitStack,
) -> OpenJob:
    """Open the file of `job` with the analysis of its `sequence`."""

    def analyze_frame(image: Image) -> AnalyzedImage:
        return replace(
            sequence,
            source=replace(sequence.copy_layout(image), noise_map=sequence.source.noise_map),
        )

    return open_job(job, request, thread_pool, resources, analyze_frame)


def _write_frame(
    opened: OpenJob, output: io.OutputPlan, result: Image, thread_pool: ThreadPool
) -> Report:
    """Write the file's float `result` in its output encoding, and return its report."""
    (analysis,), (encoding,) = opened.analyses, output.encodings
    frames = [
        [encode_frame(denoised.read(0), noisy.read_frame(0), encoding)]
        for denoised, noisy in zip(analysis.split_groups(result), analysis.groups, strict=True)
    ]
    for index, selection in enumerate(analysis.list_selections()):
        frames[index] = [selection.merge_frame(0, frames[index][0][selection.bounds], encoding)]
    encoded = join_channel_groups(analysis.image, frames, encoding)
    if result.uncertainty:
        stds = [
            [maps.finalize_std_map(group.read(0), None, encoding.step)]
            for group in analysis.split_groups(result.uncertainty)
        ]
        joined = join_channel_groups(analysis.image, stds, UNCERTAINTY_ENCODING, keep_masked=False)
        encoded = replace(encoded, uncertainty=replace(joined, read=functools.cache(joined.read)))
    with opened.stage_output(output, [encoded], thread_pool.thread_count) as written_images:
        report = opened.evaluate_output(written_images)
        notes = [*report.notes, *opened.write_auxiliary_outputs(written_images), *output.notes]
    return replace(
        report, output=str(output.destination), options=opened.request.options, notes=tuple(notes)
    )
