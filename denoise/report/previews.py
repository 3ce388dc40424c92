"""Build a file's previews for the HTML report, within a byte budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from denoise.core.channels import split_channel_groups
from denoise.core.image import Image
from denoise.core.options import Options
from denoise.core.tiling import FULL_WINDOW, shift_window
from denoise.io.formats.exif import parse_orientation
from denoise.io.layout import UPRIGHT_ORIENTATION, orient_window
from denoise.io.model import CameraRawInfo, ImageFile
from denoise.kernels.thread_pool import ThreadPool
from denoise.pipeline.analysis import AnalyzedImage
from denoise.report import blending
from denoise.report.model import Preview, View
from denoise.report.overview import fit_size, resize_image
from denoise.report.page_limits import MAX_PREVIEW_BYTES
from denoise.report.preview_encoding import encode_frames
from denoise.report.preview_rendering import (
    GroupPair,
    RenderedGroup,
    RenderedView,
    render_group,
    sample_indices,
)

MAX_STACK_FRAMES = 8  # evenly spaced
_MAX_TOTAL_FRAMES = 24  # over all of a file's channel groups
_MIN_FRAME_BYTES = 30_000  # a smaller budget shows fewer frames and groups
_MARKUP_BYTES = 300  # for each image, with its share of its view's caption and controls
_MAX_RECOMPUTED_FRAMES = 400  # in a longer stack, the sliders end at the run's strengths


def make_file_previews(
    file: ImageFile,
    analyses: Sequence[AnalyzedImage],
    written_images: Sequence[Image],
    *,
    byte_budget: int,
    options: Options | None,
    thread_pool: ThreadPool | None,
) -> list[Preview]:
    """Return previews of a file's channel groups, from the denoiser's input and the written output.

    `options` are those of the run, or None if they are unknown. Without `thread_pool`, no crop is
    denoised again, so the sliders end at the run's strengths.
    """
    pairs = []
    for analysis, written, image in zip(analyses, written_images, file.images, strict=True):
        results = _split_for_display(analysis.copy_layout(written))
        if written.uncertainty:
            maps = _split_for_display(analysis.copy_layout(written.uncertainty))
            results = [
                replace(pair[0], uncertainty=pair[1]) for pair in zip(results, maps, strict=True)
            ]
        for group, result in zip(_split_analysis(analysis), results, strict=True):
            denoise_window = None
            is_repeatable = options and not options.oracle  # an oracle needs the clean image
            if thread_pool and is_repeatable and result.plane_count <= _MAX_RECOMPUTED_FRAMES:
                denoise_window = partial(blending.denoise_window, group, thread_pool=thread_pool)
            pairs.append(GroupPair(group.image, result, image.encoding.peak, denoise_window))
    return make_previews(
        pairs,
        byte_budget=byte_budget,
        options=options,
        orientation=parse_orientation(file.metadata.exif or b""),
        camera=file.camera,
    )


def _split_analysis(analysis: AnalyzedImage) -> Iterator[AnalyzedImage]:
    """Yield an analysis for each of the groups that `_split_for_display` returns."""
    masks = _split_for_display(analysis.selection_image) if analysis.selection_image else None
    indices = range(0)  # of the channel groups that are displayed together
    for display_index, source in enumerate(_split_for_display(analysis.source)):
        indices = range(indices.stop, indices.stop + len(split_channel_groups(source)))
        yield replace(
            analysis,
            source=source,
            noise_models=[analysis.noise_models[index] for index in indices],
            series={
                index - indices.start: series
                for index, series in analysis.series.items()
                if index in indices
            },
            read_selection=masks[display_index].read if masks else None,
        )


def _split_for_display(image: Image) -> list[Image]:
    """Return the channel groups, but with a mosaic unpacked and with stains as one RGB picture."""
    groups = split_channel_groups(replace(image, mosaic="", has_independent_colors=False))
    return [
        replace(group, mosaic=image.mosaic, has_independent_colors=image.has_independent_colors)
        for group in groups
    ]


def make_previews(
    pairs: Sequence[GroupPair],
    *,
    byte_budget: int = MAX_PREVIEW_BYTES,
    options: Options | None = None,
    orientation: int = UPRIGHT_ORIENTATION,
    camera: CameraRawInfo | None = None,
) -> list[Preview]:
    """Return an overview and unscaled crops of each group, or of evenly spaced groups.

    Crops are encoded losslessly, since lossy compression would alter the noise. All pictures are
    reduced until they take `byte_budget` bytes of the page, or are a pixel each.
    """
    frame_count = min(_MAX_TOTAL_FRAMES, max(1, byte_budget // _MIN_FRAME_BYTES))
    pairs = [pairs[index] for index in sample_indices(len(pairs), frame_count)]
    max_frames = min(MAX_STACK_FRAMES, frame_count // len(pairs))
    groups = [
        render_group(pair, max_frames, byte_budget / len(pairs), options, camera) for pair in pairs
    ]
    max_area = max(math.prod(pair.noisy.plane_shape[:2]) for pair in pairs)
    area_fraction = 1.0
    while True:
        previews = [_encode_group(group, area_fraction, orientation) for group in groups]
        byte_count = sum(
            4 * len(image) / 3 + _MARKUP_BYTES
            for preview in previews
            for view in filter(None, (preview.overview, *preview.crops))
            for frame in view.frames
            for image in frame.images.values()
        )
        if byte_count <= byte_budget or area_fraction * max_area < 1:
            return previews
        area_fraction *= 0.95 * byte_budget / byte_count


def _encode_group(rendered: RenderedGroup, area_fraction: float, orientation: int) -> Preview:
    """Encode the pictures of one group, with `area_fraction` of their pixels."""
    group = rendered.group
    size = group.plane_shape[:2]
    crops = [_encode_crop(crop, size, area_fraction, orientation) for crop in rendered.crops]
    height, width = orient_window(rendered.overview.window, size, orientation)[1]
    overview = None
    if (crops[0].height, crops[0].width) != (height, width):
        scale = rendered.overview_scale * math.sqrt(area_fraction)
        overview = _encode_overview(rendered.overview, size, scale, orientation)
    return Preview(
        caption=_join_phrases(group.name, f"{width}×{height}"),
        overview=overview,
        crops=tuple(crops),
        frame_count=group.plane_count,
        strengths=rendered.strengths,
        tone_curve=rendered.tone_curve,
        uncertainty_span=rendered.uncertainty_span,
    )


def _encode_overview(
    overview: RenderedView, frame_size: tuple[int, int], scale: float, orientation: int
) -> View:
    height, width = (max(1, round(scale * side)) for side in frame_size)
    ((frame_index, layers),) = overview.frames.items()
    layers = {name: resize_image(values, height, width) for name, values in layers.items()}
    frames, residual_span = encode_frames(
        {frame_index: layers}, FULL_WINDOW, orientation, lossless=False
    )
    height, width = orient_window(overview.window, (height, width), orientation)[1]
    return View(
        caption=_join_phrases("whole image as written, reduced and compressed", overview.note),
        width=width,
        height=height,
        frames=frames,
        bounds=(0, 0, 1, 1),
        residual_span=residual_span,
    )


def _encode_crop(
    crop: RenderedView, frame_size: tuple[int, int], area_fraction: float, orientation: int
) -> View:
    """Encode the centre of `crop`."""
    full_size = [span.stop - span.start for span in crop.window]
    size = fit_size(full_size, area_fraction * math.prod(full_size))
    top, left = ((full_side - side) // 2 for full_side, side in zip(full_size, size, strict=True))
    inner = slice(top, top + size[0]), slice(left, left + size[1])
    frames, residual_span = encode_frames(crop.frames, inner, orientation, lossless=True)
    window = shift_window(inner, crop.window[0].start, crop.window[1].start)
    (rows, columns), (frame_height, frame_width) = orient_window(window, frame_size, orientation)
    height, width = rows.stop - rows.start, columns.stop - columns.start
    position = f"{crop.label or 'middle'} at 100%, x {columns.start}, y {rows.start}"
    return View(
        caption=_join_phrases("whole image at 100%" if size == frame_size else position, crop.note),
        width=width,
        height=height,
        frames=frames,
        bounds=(
            columns.start / frame_width,
            rows.start / frame_height,
            width / frame_width,
            height / frame_height,
        ),
        residual_span=residual_span,
    )


def _join_phrases(*phrases: str) -> str:
    return "; ".join(filter(None, phrases))
