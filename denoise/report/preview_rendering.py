"""Render one channel group's overview and crops as brightness, before they are encoded."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.core.image import Image
from denoise.core.mosaic import get_pattern_period, pack_sites, unpack_sites
from denoise.core.options import Options
from denoise.core.tiling import FULL_WINDOW, Window, shift_window
from denoise.io.model import CameraRawInfo
from denoise.report import blending
from denoise.report.display import DisplayTransform, get_window_values, make_display_transform
from denoise.report.overview import fit_size, reduce_frame, select_windows
from denoise.report.preview_encoding import MAP_NAMES, Layers

_MAX_UNCROPPED_SIDE = 700  # a smaller image is shown whole at 100% if it fits the byte budget
_MAX_CROP_SIDE, _MIN_CROP_SIDE = 448, 160  # below the minimum, there are fewer crops instead
_MAX_CROP_COUNT = 3
_MAX_OVERVIEW_SIDE = 1400
_MIN_SELECTION_SIDE = 400  # of the reduced frame from which crops are chosen
_OVERVIEW_SHARE = 0.25  # of the byte budget
# Initial estimates for all layers of a noisy image, as base64:
_CROP_BYTES_PER_SAMPLE, _OVERVIEW_BYTES_PER_PIXEL = 1.35, 1.0
_DEMOSAIC_HALO = 24  # pixels
# The uncertainty's colour scale ends above this percentile of the overview, which averages peaks.
_SPAN_PERCENTILE, _SPAN_MARGIN = 99.5, 1.2


class GroupPair(NamedTuple):
    """A channel group before and after denoising. A mosaic is not packed."""

    noisy: Image
    written: Image  # with any `uncertainty`
    peak: float | None = None  # the declared white value
    # As `blending.denoise_window`, with a window, frame indices and options.
    denoise_window: Callable[[Window, Sequence[int], Options], list[NDArray]] | None = None


class RenderedView(NamedTuple):
    label: str
    window: Window  # of the frame
    note: str  # on the display transform
    frames: dict[int, Layers]  # by frame index


class RenderedGroup(NamedTuple):
    group: Image
    overview: RenderedView  # of one frame, with reduced layers
    overview_scale: float  # relative to the frame, at which it is expected to fit the budget
    crops: list[RenderedView]
    strengths: dict[str, float]  # as in `Preview`
    tone_curve: str
    uncertainty_span: float | None


def sample_indices(count: int, max_count: int) -> list[int]:
    """Return the centres of `max_count` equal parts of `range(count)`, without duplicates."""
    return np.unique(((np.arange(max_count) + 0.5) * count / max_count).astype(int)).tolist()


def render_group(
    pair: GroupPair,
    max_frames: int,
    byte_budget: float,
    options: Options | None,
    camera: CameraRawInfo | None,
) -> RenderedGroup:
    """Render an overview of `pair`, and crops in up to `max_frames` frames."""
    noisy, size = pair.noisy, pair.noisy.plane_shape[:2]
    frame_indices = sample_indices(noisy.plane_count, max_frames)
    middle_index = frame_indices[len(frame_indices) // 2]
    middle_frames = _read_frames(pair, middle_index)
    fit_transform = make_display_transform(middle_frames["before"], noisy.mosaic, pair.peak, camera)

    overview_area = _OVERVIEW_SHARE * byte_budget / _OVERVIEW_BYTES_PER_PIXEL
    side = min(_MAX_OVERVIEW_SIDE, int(math.sqrt(overview_area * max(size) / min(size))))
    reduced = {
        name: reduce_frame(frame, max(side, _MIN_SELECTION_SIDE), noisy.mosaic)
        for name, frame in middle_frames.items()
    }
    transform = fit_transform(reduced["before"])
    uncertainty_span = None
    if "uncertainty" in reduced:
        stds = _combine_stds(reduced["uncertainty"], noisy.mosaic)
        stds = stds[np.isfinite(stds)]
        uncertainty_span = _SPAN_MARGIN * float(
            np.percentile(stds if stds.size else 0, _SPAN_PERCENTILE)
        )

    def prepare_maps(layers: Layers) -> Layers:
        maps = {"residual": layers["before"] - layers["after"]}
        if "uncertainty" in layers:
            stds = _combine_stds(layers["uncertainty"], noisy.mosaic)
            maps["uncertainty"] = stds / (uncertainty_span or 1)
        return layers | maps

    overview = _render_layers(prepare_maps(reduced), transform, FULL_WINDOW)
    sample_count = len(frame_indices) * (3 if noisy.mosaic else noisy.plane_shape[2])
    windows = _select_crops(overview, size, byte_budget / (_CROP_BYTES_PER_SAMPLE * sample_count))

    outer_windows = [_expand_window(window, noisy) for window in windows.values()]
    patches: list[dict[int, Layers]] = [{} for _ in windows]
    for index in frame_indices:
        frames = middle_frames if index == middle_index else _read_frames(pair, index)
        for patch, outer in zip(patches, outer_windows, strict=True):
            layers = {name: get_window_values(frame, outer) for name, frame in frames.items()}
            patch[index] = prepare_maps(layers)

    strengths, variants = blending.plan_variants(options, noisy, bool(pair.denoise_window))
    crops = []
    for (label, window), outer, patch in zip(windows.items(), outer_windows, patches, strict=True):
        for name, variant in variants.items():
            assert pair.denoise_window
            results = pair.denoise_window(outer, frame_indices, variant)
            for layers, values in zip(patch.values(), results, strict=True):
                layers[name] = np.where(np.isnan(layers["before"]), np.nan, values)
        inner = shift_window(window, -outer[0].start, -outer[1].start)
        crop_transform = fit_transform(patch[middle_index]["before"])
        for index, layers in patch.items():
            # The page can separate luma from chroma only if it displays the group's own channels.
            if len(strengths) > 1 and (noisy.mosaic or camera):
                layers |= blending.split_components(layers, noisy.mosaic)
            patch[index] = _render_layers(layers, crop_transform, inner)
        crops.append(RenderedView(label, window, crop_transform.note, patch))
    full_window = slice(0, size[0]), slice(0, size[1])
    return RenderedGroup(
        noisy,
        RenderedView("", full_window, transform.note, {middle_index: overview}),
        min(side, max(reduced["before"].shape[:2])) / max(size),
        crops,
        strengths,
        transform.tone_curve,
        uncertainty_span,
    )


def _read_frames(pair: GroupPair, frame_index: int) -> dict[str, Frame]:
    before = pair.noisy.read_frame(frame_index)
    after = Frame(pair.written.read_frame(frame_index).pixels, before.masked)
    if not (uncertainty := pair.written.uncertainty):
        return {"before": before, "after": after}
    stds = Frame(uncertainty.read(frame_index), before.masked)
    return {"before": before, "after": after, "uncertainty": stds}


def _combine_stds(stds: NDArray, mosaic: str) -> NDArray:
    """Return the RMS over each pixel's channels, or over each period of a mosaic."""
    if not mosaic:
        return np.sqrt(np.mean(stds**2, axis=2, keepdims=True))
    sites = pack_sites(stds, get_pattern_period(mosaic))
    return unpack_sites(np.broadcast_to(_combine_stds(sites, ""), sites.shape), stds.shape[:2])


def _render_layers(layers: Layers, transform: DisplayTransform, window: Window) -> Layers:
    return {
        name: (values if name in MAP_NAMES else transform.render(values))[window]
        for name, values in layers.items()
    }


def _select_crops(overview: Layers, size: tuple[int, int], max_area: float) -> dict[str, Window]:
    """Return windows of a frame of `size`, by label, with about `max_area` pixels in all."""
    if max(size) <= _MAX_UNCROPPED_SIDE and math.prod(size) <= max_area:
        return {"": (slice(0, size[0]), slice(0, size[1]))}
    max_area *= 1 - _OVERVIEW_SHARE
    count = int(
        np.clip(min(max_area, math.prod(size) / 4) // _MIN_CROP_SIDE**2, 1, _MAX_CROP_COUNT)
    )
    max_side = min(_MAX_CROP_SIDE, max(size) // count)
    crop_size = fit_size([min(side, max_side) for side in size], max_area / count)
    return select_windows(overview["before"], overview["after"], size, crop_size, count)


def _expand_window(window: Window, group: Image) -> Window:
    """Return `window` with the margin that demosaicing reads, starting on a mosaic's period."""
    period, halo = (get_pattern_period(group.mosaic), _DEMOSAIC_HALO) if group.mosaic else (1, 0)
    rows, columns = (
        slice(
            max(span.start - halo, 0) // period * period,
            min(math.ceil((span.stop + halo) / period) * period, length),
        )
        for span, length in zip(window, group.plane_shape, strict=False)
    )
    return rows, columns
