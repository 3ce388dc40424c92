"""Fitting of a plan to all of a small image, or to sampled tiles of a large one."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from denoise.core.frame import Frame
from denoise.core.image import Image
from denoise.core.mosaic import get_pattern_period, get_site_colors
from denoise.core.tiling import FULL_WINDOW, Window, split_tiles
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods import METHODS
from denoise.methods.interface import FitData, FitFunction, Planes
from denoise.noise.clipping import extend_channel_range, find_channel_ranges, pool_channel_ranges
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.pipeline.plan import DenoisePlan
from denoise.pipeline.planes import PlaneTransform, build_plane_transform
from denoise.pipeline.preprocess import PreparedGroup

FIT_TILE_SIZE, FIT_TILE_COUNT = 256, 24  # the size is the side in pixels


def fit_plan(
    prepared: PreparedGroup,
    frames: Sequence[Frame],
    frame_indices: Sequence[int],
    thread_pool: ThreadPool,
    *,
    shared_plan: DenoisePlan | None = None,
    is_shared: bool = False,
    on_frame_done: Callable[[], None] = lambda: None,
) -> DenoisePlan | None:
    """Return the plan for the preprocessed `frames`, or None if the output equals the input.

    If `frames` are a block of a larger image, `shared_plan` is the plan of that image, and only its
    intensity ranges are extended. `is_shared` marks the fit of such a plan.
    """
    curves = list(map(prepared.noise.get_curve, range(frames[0].pixels.shape[2])))
    if not (channel_ranges := find_channel_ranges(frames, curves, on_frame_done)):
        return None
    if mosaic := prepared.group.mosaic if len(curves) > 1 else "":
        channel_ranges = pool_channel_ranges(channel_ranges, get_site_colors(mosaic))
    fitted_denoiser = None
    if shared_plan and len(shared_plan.channel_ranges) == len(channel_ranges):
        fitted_denoiser = shared_plan.fitted_denoiser
        channel_ranges = list(
            map(extend_channel_range, shared_plan.channel_ranges, channel_ranges, strict=True)
        )
    linear_light = (
        shared_plan.plane_transform.linear_light if shared_plan else prepared.linear_light
    )
    transform = build_plane_transform(
        prepared.noise, channel_ranges, prepared.options, mosaic, linear_light
    )
    if transform is None:
        return None
    if fitted_denoiser is None:
        fit_data = _sample_fit_data(transform, prepared.clean, frames, frame_indices, mosaic)
        fit_data = replace(fit_data, spans_tiles=fit_data.spans_tiles or is_shared)
        method = METHODS[prepared.options.method]
        fit_function: FitFunction = pkgutil.resolve_name(method.fit_function)
        fitted_denoiser = fit_function(fit_data, prepared.options, thread_pool)
    return DenoisePlan(transform, fitted_denoiser, channel_ranges, prepared.options)


def fit_shared_plan(prepared: PreparedGroup, thread_pool: ThreadPool) -> DenoisePlan | None:
    """Return the plan for all blocks of an image, from the middle frame of its sample."""
    frame_index = prepared.group.plane_count // 2
    frame, _ = prepared.read_frame(frame_index)
    return fit_plan(prepared, [frame], [frame_index], thread_pool, is_shared=True)


def _sample_fit_data(
    plane_transform: PlaneTransform,
    clean: Image | None,
    frames: Sequence[Frame],
    frame_indices: Sequence[int],
    mosaic: str,
) -> FitData:
    height, width, channel_count = frames[0].pixels.shape
    windows = [FULL_WINDOW]
    tile_size = max(FIT_TILE_SIZE // (get_pattern_period(mosaic) or 1), 64)
    if height * width > FIT_TILE_COUNT * tile_size**2:
        candidate_tiles = split_tiles(height, width, size=tile_size, halo=0)
        # Without jitter, all the sampled tiles could fall in one column.
        positions = (
            (np.arange(FIT_TILE_COUNT) + np.random.default_rng(0).random(FIT_TILE_COUNT))
            * len(candidate_tiles)
            / FIT_TILE_COUNT
        )
        windows = [candidate_tiles[int(position)].core for position in positions]
    clean_tiles = None
    if clean:
        pairs = zip(frames, map(clean.read_frame, frame_indices), strict=True)
        masked_clean_frames = [
            replace(frame, pixels=clean_frame.pixels[..., :channel_count])
            for frame, clean_frame in pairs
        ]
        clean_tiles = _LazyTiles(plane_transform, masked_clean_frames, frame_indices, windows)
    return FitData(
        _LazyTiles(plane_transform, frames, frame_indices, windows),
        plane_transform.plane_noise,
        clean_tiles,
        mosaic,
        spans_tiles=len(windows) > 1 and len(frames) == 1,
    )


@dataclass(frozen=True)
class _LazyTiles(Sequence[Planes]):
    """The planes of each of `windows`, transformed only when a method indexes them."""

    plane_transform: PlaneTransform
    frames: Sequence[Frame]
    frame_indices: Sequence[int]
    windows: list[Window]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: Any) -> Any:
        return self.plane_transform.to_planes(
            NoisyPixels.from_frames(
                self.frames,
                self.frame_indices,
                self.windows[index],
                self.plane_transform.noise_model,
            )
        )
