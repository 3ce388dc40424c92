"""Write a job's auxiliary outputs: residual, uncertainty, noisy image, plot and noise profile."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from denoise import __version__, io
from denoise.batch.job import Job, Location
from denoise.batch.request import Request
from denoise.core.channels import join_channel_groups
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.io.formats import DNG
from denoise.io.naming import choose_output_format
from denoise.methods.interface import FittedDenoiser
from denoise.noise.profile import format_profile
from denoise.pipeline.analysis import AnalyzedImage, combine_noise_models
from denoise.report.model import NoiseSummary

PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_MATPLOTLIB_LOCK = threading.Lock()  # all threads share Matplotlib's fonts and mathtext parser


def check_outputs(job: Job, file: io.OpenFile, request: Request) -> None:
    """Raise `DenoiseError` before denoising starts if any output cannot be written."""
    for location in job.outputs:
        io.check_destination(location, force=request.force, inputs=job.inputs)
    for auxiliary_location, signed in ((job.residual, True), (job.noisy, False)):
        if auxiliary_location is not None:
            io.plan_auxiliary_output(
                file, auxiliary_location, signed=signed, force=request.force, inputs=job.inputs
            )
    if job.uncertainty is not None:
        _plan_uncertainty_output(job.uncertainty, job, file, request)


def _plan_uncertainty_output(
    location: Location, job: Job, file: io.OpenFile, request: Request
) -> io.OutputPlan:
    file_format = choose_output_format(file, location)
    if "float32" not in file_format.dtypes or (file.camera and file_format is DNG):
        raise DenoiseError(
            f"`uncertainty` needs floats, which {file_format.name} can't hold; write .tif"
        )
    return io.plan_auxiliary_output(
        file, location, signed=True, force=request.force, inputs=job.inputs
    )


def write_uncertainty(
    job: Job, file: io.OpenFile, results: Sequence[Image], request: Request
) -> list[str]:
    """Write the uncertainty of the denoised `results`, and return notes on conversion losses."""
    if job.uncertainty is None:
        return []
    output = _plan_uncertainty_output(job.uncertainty, job, file, request)

    def encode_uncertainty(result: Image, encoding: SampleEncoding) -> Image:
        uncertainty = result.uncertainty
        assert uncertainty is not None
        return replace(
            uncertainty,
            encoding=encoding,
            read=lambda plane_index: encoding.encode(uncertainty.read(plane_index)),
        )

    io.write_output(
        output,
        list(map(encode_uncertainty, results, output.encodings, strict=True)),
        history=f"Uncertainty of priorfree-denoise {__version__}: the result's standard error",
    )
    return output.notes


def write_noisy_image(
    job: Job, file: io.OpenFile, analyses: Sequence[AnalyzedImage], request: Request
) -> list[str]:
    """Write the image that `add_noise` made, and return notes on format conversion losses."""
    if job.noisy is None:
        return []
    output = io.plan_auxiliary_output(
        file, job.noisy, signed=False, force=request.force, inputs=job.inputs
    )
    images = [
        join_channel_groups(
            analysis.image,
            [map(encoding.encode_valid, _iter_frame_pixels(group)) for group in analysis.groups],
            encoding,
        )
        for analysis, encoding in zip(analyses, output.encodings, strict=True)
    ]
    io.write_output(
        output,
        images,
        history=f"Noise added by priorfree-denoise {__version__} with seed {request.seed}",
    )
    return output.notes


def write_residual(
    job: Job,
    file: io.OpenFile,
    analyses: Sequence[AnalyzedImage],
    written_images: Sequence[Image],
    request: Request,
) -> list[str]:
    """Write the noisy image minus `written_images`, and return notes on conversion losses."""
    if job.residual is None:
        return []
    output = io.plan_auxiliary_output(
        file, job.residual, signed=True, force=request.force, inputs=job.inputs
    )
    images = []
    for analysis, result, encoding in zip(analyses, written_images, output.encodings, strict=True):
        pairs = zip(analysis.groups, analysis.split_groups(result), strict=True)
        residuals = [
            map(
                encoding.encode_valid,
                map(_subtract_pixels, *map(_iter_frame_pixels, pair), strict=True),
            )
            for pair in pairs
        ]
        images.append(join_channel_groups(analysis.image, residuals, encoding, keep_masked=False))
    io.write_output(
        output,
        images,
        history=f"Residual of priorfree-denoise {__version__}: the input minus the result",
    )
    return output.notes


def _iter_frame_pixels(group: Image) -> Iterator[NDArray]:
    return (group.read_frame(index).pixels for index in range(group.plane_count))


def _subtract_pixels(before: NDArray, after: NDArray) -> NDArray:
    with np.errstate(invalid="ignore"):  # infinity minus itself
        return np.subtract(before, after, dtype=np.result_type(before, after, np.float32))


def write_profile(job: Job, analyses: list[AnalyzedImage], request: Request) -> None:
    if job.saved_profile is not None:
        content = format_profile(combine_noise_models(analyses))
        with io.open_atomic_file(job.saved_profile, force=request.force, inputs=job.inputs) as file:
            file.write(content.encode())


def write_plot(
    job: Job,
    summaries: Sequence[NoiseSummary],
    fitted_denoiser: FittedDenoiser | None,
    request: Request,
) -> list[str]:
    """Plot the first channel group's coring functions, or else its noise model. Return notes."""
    if job.plot is None:
        return []
    from denoise.methods.subband import SubbandCoring
    from denoise.report import coring_plot, noise_plot

    summary = summaries[0]
    suffix = Path(job.plot).suffix.lower() or ".png"
    with (
        _MATPLOTLIB_LOCK,
        io.open_atomic_file(job.plot, force=request.force, inputs=job.inputs) as file,
    ):
        if isinstance(fitted_denoiser, SubbandCoring):
            figure = coring_plot.plot_coring_functions(fitted_denoiser)
        else:
            figure = noise_plot.plot_noise_model(summary.model, summary.intensity_range)
        figure.savefig(file, format=suffix[1:])
    return [f"{job.plot} shows {summary.name} only"] if len(summaries) > 1 else []
