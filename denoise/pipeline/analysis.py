"""The first stage of the pipeline: an image's mosaic pattern, channel groups and noise models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from denoise.core.channel_detection import (
    convert_alpha_to_channel,
    copy_channel_layout,
    detect_channel_layout,
)
from denoise.core.channels import split_channel_groups
from denoise.core.image import Image, NoiseMap
from denoise.core.mosaic import find_pattern, get_pattern_period
from denoise.core.options import NO_HINTS, AnalysisHints
from denoise.core.phase import make_phase_reader
from denoise.core.tiling import FULL_WINDOW, Window, scale_window
from denoise.kernels.scratch import raise_mmap_threshold
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.banding import estimate_banding
from denoise.noise.broadcast import attach_sigma_maps, split_noise_model
from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from denoise.pipeline.selection import GroupSelection
from denoise.pipeline.series_detection import Series, detect_series


@dataclass(frozen=True)
class AnalyzedImage:
    """An image, the noise model of each of its channel groups, and the region to denoise."""

    source: Image  # uncropped; its `mosaic` is final
    noise_models: list[NoiseModel]
    # In the groups' pixels, which are whole periods of a mosaic. The pixels outside it serve as
    # context, so the result matches that of the full image.
    group_window: Window = FULL_WINDOW
    series: Mapping[int, Series] = field(default_factory=dict)  # by the index of the group
    # Returns where a plane of `source` is to be denoised, as (height, width, 1 or samples).
    read_selection: Callable[[int], NDArray] | None = None

    @property
    def window(self) -> Window:
        """The region to denoise, in the pixels of `source`."""
        return scale_window(self.group_window, get_pattern_period(self.source.mosaic) or 1)

    @cached_property
    def image(self) -> Image:
        """The part of `source` in `window`."""
        return self.source if self.group_window == FULL_WINDOW else self.source.crop(self.window)

    @cached_property
    def groups(self) -> list[Image]:
        """The channel groups of `image`."""
        return split_channel_groups(self.image)

    @property
    def selection_image(self) -> Image | None:
        """The mask in the layout of `source`, if there is one."""
        if not (read_selection := self.read_selection):
            return None
        return replace(
            self.source,
            read=lambda index: np.broadcast_to(read_selection(index), self.source.plane_shape),
            read_mask=None,
            read_phase=None,
        )

    def list_selections(self) -> list[GroupSelection]:
        """Return the selected samples of each of `groups`, or nothing if there is no mask."""
        if not (mask := self.selection_image):
            return []
        masks = split_channel_groups(mask.crop(self.window))
        return [
            GroupSelection(group, group_mask, self.group_window)
            for group, group_mask in zip(self.groups, masks, strict=True)
        ]

    def crop(self, window: Window) -> AnalyzedImage:
        """Restrict the region to `window`, expanded to whole mosaic periods."""
        period = get_pattern_period(self.source.mosaic) or 1
        return replace(self, group_window=scale_window(window, Fraction(1, period)))

    def copy_layout(self, other: Image) -> Image:
        """Return another version of the image with the detected mosaic and channel layout."""
        return replace(_copy_layout(self.source, other), read_phase=self.image.read_phase)

    def split_groups(self, other: Image) -> list[Image]:
        """Return the channel groups of another version of the image, such as its reference."""
        return split_channel_groups(self.copy_layout(other))


def analyze_image(
    image: Image,
    noise: NoiseModel | None,
    thread_pool: ThreadPool,
    sigma_map: Image | None = None,
    hints: AnalysisHints = NO_HINTS,
) -> AnalyzedImage:
    """Assign `noise` to the channel groups of `image`, or estimate their noise if it is None.

    `sigma_map` has the σ of each pixel. The image's own `noise_map` is used in place of an
    estimate, and is otherwise removed.
    """
    raise_mmap_threshold()
    pattern = "" if hints.mosaic == "" else _detect_mosaic_pattern(image.with_mosaic(hints.mosaic))
    uses_embedded_map = noise is None and not hints.noise_region
    image = replace(image, mosaic=pattern, noise_map=image.noise_map if uses_embedded_map else None)
    if image.is_complex:
        image = replace(image, read_phase=make_phase_reader(image))
    elif not hints.trust_channels:
        image = _resolve_channel_layout(image, noise)
    if image.noise_map:
        return _apply_noise_map(image, image.noise_map, thread_pool, destripe=hints.destripe)
    if noise is not None:
        analysis = assign_noise(image, noise, sigma_map)
        series = _detect_all_series(analysis.groups, analysis.noise_models, hints)
        analysis = replace(analysis, series=series)
        if not hints.destripe:
            return analysis
        return replace(
            analysis,
            noise_models=list(
                map(_add_banding, analysis.groups, analysis.noise_models, strict=True)
            ),
        )
    from denoise.noise.estimation.estimator import estimate_group_noise

    groups = split_channel_groups(image)
    series = _detect_all_series(groups, [None] * len(groups), hints)
    region = hints.noise_region and scale_window(
        hints.noise_region, Fraction(1, get_pattern_period(pattern) or 1)
    )
    noise_models = [
        (series[index].noise if index in series else None)
        or estimate_group_noise(group, thread_pool, region, destripe=hints.destripe)
        for index, group in enumerate(groups)
    ]
    return AnalyzedImage(image, noise_models, series=series)


def _detect_all_series(
    groups: list[Image], noise_models: Sequence[NoiseModel | None], hints: AnalysisHints
) -> dict[int, Series]:
    return {
        index: series
        for index, (group, noise) in enumerate(zip(groups, noise_models, strict=True))
        if (series := detect_series(group, noise, hints.series))
    }


def _resolve_channel_layout(image: Image, noise: NoiseModel | None) -> Image:
    """Return `image` with the channel layout in which `noise` was measured, or else detect it."""
    if noise is None or len(noise.curves) == len(noise.covariance) == 1:
        return detect_channel_layout(image)
    if image.is_color_inferred and len(noise.curves) == image.plane_shape[2]:
        image = convert_alpha_to_channel(image)
    are_stains = image.color_space == "rgb" and len(noise.group_models) == len(noise.curves)
    return replace(image, has_independent_colors=are_stains)


def _copy_layout(source: Image, image: Image) -> Image:
    return replace(copy_channel_layout(source, image), mosaic=source.mosaic)


def _apply_noise_map(
    image: Image, noise_map: NoiseMap, thread_pool: ThreadPool, *, destripe: bool
) -> AnalyzedImage:
    from denoise.pipeline.noise_maps import reconcile_noise_map

    sigmas = replace(noise_map.sigmas, plane_axes=image.plane_axes, stated_axes=image.stated_axes)
    stated = assign_noise(image, NoiseModel((ParametricNoiseCurve(),)), sigmas)
    noise_models = [
        reconcile_noise_map(
            group, noise, thread_pool, is_relative=noise_map.is_relative, destripe=destripe
        )
        for group, noise in zip(stated.groups, stated.noise_models, strict=True)
    ]
    return AnalyzedImage(image, noise_models)


def _add_banding(group: Image, noise: NoiseModel) -> NoiseModel:
    frame = group.read_frame(group.plane_count // 2)
    return replace(noise, banding_stds=estimate_banding(frame, group.mosaic, destripe=True))


def assign_noise(image: Image, noise: NoiseModel, sigma_map: Image | None = None) -> AnalyzedImage:
    """Distribute a known `noise` over the channel groups of `image`, whose mosaic is final."""
    groups = split_channel_groups(image)
    noise_models = split_noise_model(noise, groups)
    if sigma_map is not None:
        sigma_groups = split_channel_groups(_copy_layout(image, sigma_map))
        noise_models = attach_sigma_maps(noise_models, groups, sigma_groups)
    return AnalyzedImage(image, noise_models)


def combine_noise_models(analyses: list[AnalyzedImage]) -> NoiseModel:
    """Return one model for all channel groups of `analyses`, which `split_noise_model` inverts."""
    pairs = [
        pair
        for analysis in analyses
        for pair in zip(analysis.noise_models, analysis.groups, strict=True)
    ]
    if len(pairs) == 1:
        return pairs[0][0]
    return NoiseModel.from_channel_groups(
        [noise.select_channels(range(group.plane_shape[2])) for noise, group in pairs]
    )


def _detect_mosaic_pattern(image: Image) -> str:
    """Return the mosaic pattern, or "" if there is none.

    A raw file's pattern is trusted; any other is checked against the pixels.
    """
    first_group = split_channel_groups(replace(image, mosaic=""))[0]
    height, width, channel_count = first_group.plane_shape
    if (
        image.is_complex
        or image.is_chroma
        or channel_count > 1
        or min(height, width) < get_pattern_period(image.mosaic)
    ):
        return ""
    if image.sensor:
        return image.mosaic
    planes = (
        first_group.read(frame_index)[..., 0]
        for frame_index in sorted({0, first_group.plane_count // 2})
    )
    return next(filter(None, (find_pattern(plane, image.mosaic) for plane in planes)), "")
