"""A job whose input files are open, and the steps that produce its outputs and report."""

import importlib
import operator
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from denoise import __version__, io
from denoise.batch import auxiliary_outputs, cropping, inputs, masks
from denoise.batch.job import SIGNATURE, Job, read_auxiliary_file
from denoise.batch.request import Request
from denoise.core.channel_detection import copy_channel_layout
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods import METHODS
from denoise.methods.interface import FittedDenoiser
from denoise.noise.broadcast import split_noise_by_image
from denoise.pipeline.analysis import AnalyzedImage, analyze_image
from denoise.report import builder, metrics, text
from denoise.report.model import Report


@dataclass(frozen=True, kw_only=True)
class OpenJob:
    """A job's input, analysed and cropped as requested."""

    job: Job
    request: Request
    file: io.OpenFile
    analyses: list[AnalyzedImage]  # one per image of `file`
    references: list[Image] | None
    peak: float | None  # stated, or declared by the files
    initial_report: Report  # on the input's noise

    @property
    def removes_nothing(self) -> bool:
        """Whether the result equals the input, because no noise was found or none is removed."""
        options = self.request.options
        noise_models = [noise for analysis in self.analyses for noise in analysis.noise_models]
        is_disabled = not (options.strength and (options.luma or options.chroma))
        is_noiseless = all(noise.is_zero for noise in noise_models)
        return (is_disabled or is_noiseless) and not (options.hot_pixels or self.request.add_noise)

    @property
    def needs_uncertainty(self) -> bool:
        """Whether any output uses the standard error of each sample."""
        has_errors = any(image.noise_map for image in self.file.images)  # the writer updates them
        return has_errors or self.job.uncertainty is not None or self.request.collect_previews

    def plan_output(self) -> io.OutputPlan:
        """Choose the output's format and encodings, or raise `DenoiseError` if none fits."""
        request, summaries = self.request, self.initial_report.noise_summaries
        assert self.job.output is not None
        output = io.plan_output(
            self.file,
            self.job.output,
            dtype=request.dtype,
            quality=request.quality,
            allow_loss=request.allow_loss,
            low_counts=request.options.strength > 0 and any(item.low_counts for item in summaries),
            is_unchanged=self.removes_nothing and not request.is_partial,
            copy_destination=self.job.copy_output,
            force=request.force,
            inputs=self.job.inputs,
        )
        if any(item.source.is_complex for item in self.analyses) and any(
            encoding.dtype.kind != "f" or encoding.is_scaled for encoding in output.encodings
        ):
            raise DenoiseError(
                "complex samples need floats; write .npy, .nii or .tif, without `dtype`"
            )
        if request.is_partial and not (output.target.is_conversion or self.file.crop_native):
            name = "crop" if request.crop else "frame_range"
            raise DenoiseError(
                f"`{name}` can't write {output.format.name}; give `output` a .tif or .jpg"
            )
        return output

    @contextmanager
    def stage_output(
        self, output: io.OutputPlan, results: list[Image], thread_count: int
    ) -> Iterator[list[Image]]:
        """Write `results`, and publish them when the context exits.

        The context yields the images as written, each with any `uncertainty` of its result. Their
        own planes can be read only if the job has a reference, previews or a residual.
        """
        keep_planes = self.references or self.request.collect_previews or self.job.residual
        with io.stage_output(
            output,
            results,
            history=self._format_history(),
            thread_count=thread_count,
            keep_planes=bool(keep_planes),
        ) as written_images:
            yield [
                replace(written, uncertainty=result.uncertainty)
                for written, result in zip(written_images or results, results, strict=True)
            ]

    def evaluate_output(
        self, written_images: list[Image], thread_pool: ThreadPool | None = None
    ) -> Report:
        """Return the report with any exact PSNR and previews of the images as written.

        If `thread_pool` is given, previews may denoise parts of the input again, at full strength.
        """
        report = self.initial_report
        if self.references:
            score = metrics.compute_exact_score(
                self.analyses, self.references, written_images, self.peak
            )
            report = builder.add_score(report, score)
        if self.request.collect_previews:
            from denoise.report.previews import make_file_previews

            previews = make_file_previews(
                self.file,
                self.analyses,
                written_images,
                byte_budget=self.request.preview_bytes,
                options=None if self.job.is_complete else self.request.options,
                thread_pool=thread_pool,
            )
            report = replace(report, previews=tuple(previews))
        return report

    def write_auxiliary_outputs(
        self, written_images: Sequence[Image] = (), fitted_denoiser: FittedDenoiser | None = None
    ) -> list[str]:
        """Write every requested output other than the result, and return notes on them."""
        job, file, analyses, request = self.job, self.file, self.analyses, self.request
        summaries = self.initial_report.noise_summaries
        auxiliary_outputs.write_profile(job, analyses, request)
        return [
            *auxiliary_outputs.write_residual(job, file, analyses, written_images, request),
            *auxiliary_outputs.write_uncertainty(job, file, written_images, request),
            *auxiliary_outputs.write_noisy_image(job, file, analyses, request),
            *auxiliary_outputs.write_plot(job, summaries, fitted_denoiser, request),
        ]

    def _format_history(self) -> str:
        first_summary, *other_summaries = self.initial_report.noise_summaries
        noise = first_summary.source if other_summaries else text.describe_noise(first_summary)
        method = (
            "nothing removed"
            if self.removes_nothing
            else text.describe_method(
                self.request.options, any(item.series for item in self.analyses)
            )
        )
        return f"{SIGNATURE} {__version__}: {method}; noise {noise}"


def open_job(
    job: Job,
    request: Request,
    thread_pool: ThreadPool,
    resources: ExitStack,
    analyze_frame: Callable[[Image], AnalyzedImage] | None = None,
) -> OpenJob:
    """Open the inputs of `job` until `resources` closes, check its outputs, and analyse its noise.

    If the file is a frame of a sequence, `analyze_frame` supplies the sequence's analysis.
    """
    # Decoders release the GIL, so another thread imports the later stages meanwhile.
    steps: list[Callable[[], Any]] = [
        partial(_open_inputs, job, request, thread_pool.thread_count, resources),
        partial(_import_stages, job, request),
    ]
    file, references = thread_pool.map(operator.call, steps)[0]
    sigma_map = None if analyze_frame else job.open_sigma_map(resources, request.frame_range)
    images = file.images if file.images[1:] else [replace(file.images[0], name="")]
    if request.noise_only or job.saved_profile:  # a profile describes measured noise alone
        images = [replace(image, noise_map=None) for image in images]
    window = request.crop and cropping.map_to_stored_window(file, request.crop)
    if request.add_noise and request.noise:
        references = images
        images = [
            inputs.make_noisy_image(image, request.noise, request.seed, image_index)
            for image_index, image in enumerate(images)
        ]
    if analyze_frame:
        analyses = list(map(analyze_frame, images))
    else:
        noise_models = split_noise_by_image(request.stated_noise, images)
        # A profile is split among several images by their labelled channels.
        hints = request.hints._replace(trust_channels=True) if images[1:] else request.hints
        analyses = [
            analyze_image(
                image, noise, thread_pool, sigma_map, cropping.map_hints(hints, file, image)
            )
            for image, noise in zip(images, noise_models, strict=True)
        ]
    if job.mask:
        map_mask = masks.open_mask(job.mask, file, resources)
        analyses = [replace(item, read_selection=map_mask(item.source)) for item in analyses]
    sources = [analysis.source for analysis in analyses]
    file = replace(file, images=list(map(copy_channel_layout, sources, file.images, strict=True)))
    if window:
        analyses = cropping.crop_analyses(file, analyses, window)
        windows = [analysis.window for analysis in analyses]
        file = cropping.crop_file(file, windows)
        references = references and list(map(Image.crop, references, windows, strict=True))
    peak = request.peak or metrics.get_declared_peak(file.images, references or file.images)
    report = builder.start_report(
        analyses,
        [image.encoding for image in file.images],
        request.noise_source,
        thread_pool,
        peak=peak,
        is_file=True,
        is_frame=bool(analyze_frame),
        no_estimate_reason=_get_no_estimate_reason(job, request),
    )
    option_notes = _generate_option_notes(file, request, analyses[0].image)
    report = replace(report, input=str(job.source), notes=(*report.notes, *option_notes))
    return OpenJob(
        job=job,
        request=request,
        file=file,
        analyses=analyses,
        references=references,
        peak=peak,
        initial_report=report,
    )


def _open_inputs(
    job: Job, request: Request, thread_count: int, resources: ExitStack
) -> tuple[io.OpenFile, list[Image] | None]:
    """Return the source and any reference, after checking the outputs. A still is decoded too."""
    file = resources.enter_context(job.open_source(request, thread_count))
    references = None
    if job.reference is not None:
        references = resources.enter_context(
            read_auxiliary_file("reference", job.reference, request)
        ).images
        inputs.check_reference(file.images, references, job)
    if not job.is_complete:
        for directory in job.output_directories:
            directory.mkdir(parents=True, exist_ok=True)
        auxiliary_outputs.check_outputs(job, file, request)
    if [image.plane_count for image in file.images] == [1] and not request.crop:
        file.images[0].read(0)  # the file caches it
    return file, references


def _import_stages(job: Job, request: Request) -> None:
    if request.stated_noise is None:
        importlib.import_module("denoise.noise.estimation.estimator")
    if job.output and not job.is_complete:
        pkgutil.resolve_name(METHODS[request.options.method].fit_function)


def _get_no_estimate_reason(job: Job, request: Request) -> str | None:
    if job.is_complete:
        return "the output is from an earlier run"
    return None if request.estimate else "`estimate=False` was given"


def _generate_option_notes(file: io.OpenFile, request: Request, image: Image) -> Iterator[str]:
    """Yield notes on ignored or adjusted options. `image` is the first that is denoised."""
    size = cropping.get_frame_size(image)
    if request.dataset and file.format.module not in ("hdf5", "zarr"):
        yield ("`dataset` has no effect, since the file is neither HDF5 nor Zarr")
    if request.crop and sorted(size) != sorted(
        extent.stop - extent.start for extent in request.crop
    ):
        yield "the crop was adjusted to the image bounds and to any colour filter or chroma grid"
