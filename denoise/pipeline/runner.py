"""Denoising of analysed images, whose planes are passed to a consumer as they are computed.

Each channel group is preprocessed (`preprocess`), partitioned into chunks of frames and into tiles
(`partition`), and denoised block by block (`chunks`) under a fitted plan (`plan`). The groups are
then joined into an image with the input's layout.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.channels import join_channel_groups, split_channel_groups
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import UsageError
from denoise.core.frame import Frame, ValueRange
from denoise.core.image import Image
from denoise.core.options import Options
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.model import NoiseModel
from denoise.pipeline.analysis import AnalyzedImage
from denoise.pipeline.chunks import GroupDenoiser, RemoteExecutor
from denoise.pipeline.measured_risk import prepare_measured_group
from denoise.pipeline.motion_guide import find_motion_guide
from denoise.pipeline.plan import DenoisePlan
from denoise.pipeline.preprocess import PreparedGroup, prepare_group
from denoise.pipeline.risk import TileRisk
from denoise.pipeline.selection import GroupSelection
from denoise.pipeline.series import SeriesDenoiser
from denoise.pipeline.statistics import GroupStatistics
from denoise.pipeline.uncertainty.recording import UncertaintyRecorder

type ProgressCallback = Callable[[float], None]  # receives each increment of the completed fraction


class DenoiseTask(NamedTuple):
    """One image to denoise."""

    analysis: AnalyzedImage
    encoding: SampleEncoding | None = None  # of the result; floats by default
    clean: Image | None = None  # read only if `Options.oracle` is set
    # One plan per channel group, if the image is a block of a larger one.
    shared_plans: Sequence[DenoisePlan | None] = ()


def denoise_images[Result](
    tasks: Sequence[DenoiseTask],
    options: Options,
    thread_pool: ThreadPool,
    consume: Callable[[list[Image]], Result],
    *,
    estimate_risk: bool = False,
    measured_models: Sequence[NoiseModel | None] = (),
    estimate_uncertainty: bool = False,
    on_progress: ProgressCallback | None = None,
    remote: RemoteExecutor | None = None,
) -> tuple[Result, list[GroupStatistics]]:
    """Denoise `tasks`; return the result of `consume` and the statistics of every channel group.

    `consume` receives one denoised image per task, and may read each plane once. Planes are
    computed on demand and then released, so a stack need not fit in memory. If `estimate_risk`, the
    statistics hold each tile's estimated error. That rests on a group's entry in `measured_models`,
    if it has one. If `estimate_uncertainty`, each image has an `uncertainty`, which stays readable
    afterwards. `remote` denoises the blocks if given.
    """
    all_groups = [group for task in tasks for group in task.analysis.groups]
    pixel_count = sum(group.plane_count * math.prod(group.plane_shape[:2]) for group in all_groups)
    statistics: dict[int, GroupStatistics] = {}
    streams: list[Generator[NDArray]] = []

    def report_pixels(tile_pixel_count: int) -> None:
        if on_progress:
            on_progress(tile_pixel_count / pixel_count)

    def store_statistics(
        stream_index: int, frames: Generator[NDArray, None, GroupStatistics]
    ) -> Generator[NDArray]:
        statistics[stream_index] = yield from frames

    images, recorders, luma = [], [], None
    for task in tasks:
        image, first_stream = task.analysis.image, len(streams)
        encoding = task.encoding or get_float_encoding(image)
        prepared_groups = _prepare_groups(task, options)
        queues = [deque[NDArray]() for _ in prepared_groups]
        selections = task.analysis.list_selections()
        for index, prepared in enumerate(prepared_groups):
            luma = luma if luma and prepared.group.is_chroma else prepared
            if selection := selections[index] if selections else None:
                prepared = replace(prepared, output_window=selection.uncropped_bounds)
            measured = None
            if estimate_risk and measured_models and (noise := measured_models[len(streams)]):
                measured = prepare_measured_group(prepared, noise)
            denoiser = _select_denoiser(task, index, prepared, luma, remote)(
                prepared=prepared,
                thread_pool=thread_pool,
                encoding=encoding,
                estimate_risk=estimate_risk,
                report_progress=report_pixels,
                group_count=len(prepared_groups),
                estimate_uncertainty=estimate_uncertainty,
                selection=selection,
                measured=measured,
            )
            frames = _generate_frames(
                denoiser,
                task.analysis.groups[index],
                queues[index] if estimate_uncertainty else None,
                selection,
            )
            streams.append(store_statistics(len(streams), frames))
        images.append(join_channel_groups(image, streams[first_stream:], encoding))
        if estimate_uncertainty:
            recorders.append(UncertaintyRecorder(image, images[-1], queues))
    try:
        result = consume([recorder.image for recorder in recorders] or images)
        for recorder in recorders:
            recorder.store_remaining_planes()
        for stream in streams:  # finishes any frames that `consume` did not read
            deque(stream, maxlen=0)
    finally:  # after an error, no prefetching thread may still read the input
        for stream in streams:
            stream.close()
    return result, [statistics[index] for index in range(len(streams))]


def get_float_encoding(image: Image) -> SampleEncoding:
    """Return float32, or float64 if the values of `image` have more digits than that."""
    return SampleEncoding(np.promote_types(image.encoding.value_dtype, np.float32))


def _prepare_groups(task: DenoiseTask, options: Options) -> list[PreparedGroup]:
    analysis = task.analysis
    groups = split_channel_groups(analysis.source)
    clean_groups: Sequence[Image | None] = [None] * len(groups)
    if options.oracle:
        if task.clean is None:
            raise UsageError("`oracle` needs the clean image")
        clean_groups = analysis.split_groups(task.clean)
    return [
        prepare_group(group, noise, options, analysis.group_window, clean_group)
        for group, noise, clean_group in zip(
            groups, analysis.noise_models, clean_groups, strict=True
        )
    ]


def _select_denoiser(
    task: DenoiseTask,
    group_index: int,
    prepared: PreparedGroup,
    luma: PreparedGroup,
    remote: RemoteExecutor | None,
) -> Callable[..., GroupDenoiser | SeriesDenoiser]:
    """Return the class that denoises a group, bound to the arguments that only it takes."""
    is_disabled = prepared.noise.is_zero or not prepared.options.strength * prepared.options.luma
    if (series := task.analysis.series.get(group_index)) and not is_disabled:
        return partial(SeriesDenoiser, series=series)
    return partial(
        GroupDenoiser,
        remote=remote,
        shared_plan=task.shared_plans[group_index] if task.shared_plans else None,
        motion_guide=find_motion_guide(luma, prepared),
    )


def _generate_frames(
    denoiser: GroupDenoiser | SeriesDenoiser,
    cropped_group: Image,
    uncertainties: deque[NDArray] | None,
    selection: GroupSelection | None,
) -> Generator[NDArray, None, GroupStatistics]:
    """Yield the denoised frames of one channel group, and return its statistics.

    Each frame's standard error is appended to `uncertainties`, if that is given.
    """
    risks: list[TileRisk] = []
    frame_counts, fitted_denoiser = [], None
    joint_axes, result_range = frozenset[str](), ValueRange()
    for frame_index, frame in enumerate(denoiser.iter_frames()):
        if frame_index == 0:
            fitted_denoiser = frame.fitted_denoiser
        frame_counts.append(frame.invalid_counts)
        risks += frame.risks
        joint_axes |= frame.joint_axes
        samples = denoiser.prepared.restore_geometry(frame.samples)
        if selection:
            samples = selection.merge_frame(frame_index, samples, denoiser.encoding)
        if denoiser.estimate_risk and cropped_group.encoding.peak is None:
            is_maskable = cropped_group.is_maskable
            masked = cropped_group.read_frame(frame_index).masked if is_maskable else None
            result_range.include(Frame(denoiser.encoding.decode(samples), masked))
        if uncertainties is not None and frame.uncertainty is not None:
            stds = denoiser.prepared.restore_geometry(frame.uncertainty)
            uncertainties.append(selection.pad_with_nan(frame_index, stds) if selection else stds)
        yield samples
    return GroupStatistics(
        frame_sample_count=math.prod(cropped_group.plane_shape),
        frame_counts=tuple(frame_counts),
        fitted_denoiser=fitted_denoiser,
        risks=tuple(risks),
        joint_axes=joint_axes,
        series=denoiser.series if isinstance(denoiser, SeriesDenoiser) else None,
        result_range=(result_range.low, result_range.high),
    )
