"""The default method: the prior-free identity on vectors, fitted to groups of similar patches.

Related methods are NL-Bayes (Lebrun, Buades and Morel 2013), NL-Ridge and LIChI (Herbreteau and
Kervrann). docs/patch.md has the mathematics.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import Axis
from denoise.core.options import Options
from denoise.core.tiling import FULL_WINDOW, Window
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import FitData, FittedDenoiser, MethodResult, Planes
from denoise.methods.patch import pyramid, recipes
from denoise.methods.patch.pyramid_level import MIN_PLANE_SIZE, Covariances
from denoise.methods.patch.spots import refit_spots
from denoise.methods.patch.transients import TransientModel, restore_transients

MAX_PATCH_SIDE = 12  # in pixels
# Above this detail ratio nearly every cell is active, so `normal` is at its slowest, while the
# planes of a mosaic below full resolution are nearly noiseless. They then get the `fast` steps.
MAX_THOROUGH_MOSAIC_RATIO = 2 * recipes.DETAIL_ANCHORS[-1]


@dataclass(frozen=True)
class PatchDenoiser:
    """The fitted `patch` method, for single frames and for stacks."""

    effort: str
    covariances: Covariances
    # From `recipes.measure_detail_ratio`; None to measure each tile separately.
    detail_ratio: float | None
    first_fast_level: int = pyramid.MAX_LEVEL_COUNT  # from it on, single frames use `fast` steps

    def apply(self, planes: Planes, thread_pool: ThreadPool, core: Window = FULL_WINDOW) -> Planes:
        """Denoise `planes` (frames, channels, height, width); only `core` must be accurate."""
        return self.apply_joint(planes, (), thread_pool, core).planes

    def apply_joint(
        self,
        planes: Planes,
        axes: tuple[Axis, ...],
        thread_pool: ThreadPool,
        core: Window,
        guide: NDArray | None = None,
    ) -> MethodResult:
        """Like `apply`, for frames that span `axes` and move as those of `guide` do."""
        height, width = planes.shape[2:]
        if min(height, width) < MIN_PLANE_SIZE:
            padding = [(0, max(MIN_PLANE_SIZE - size, 0)) for size in (height, width)]
            padded = np.pad(planes, [(0, 0), (0, 0), *padding], "symmetric")
            # Mirror padding duplicates noise samples, so within a patch the noise occupies fewer
            # dimensions, with a higher variance in each.
            noise_scale = math.sqrt(
                max(MAX_PATCH_SIDE / height, 1) * max(MAX_PATCH_SIDE / width, 1)
            )
            result = self.apply_joint(padded / noise_scale, axes, thread_pool, FULL_WINDOW)
            return result._replace(planes=result.planes[..., :height, :width] * noise_scale)
        if len(planes) == 1:
            return MethodResult(self._denoise_frame(thread_pool, planes, self.covariances, core))
        from denoise.methods.patch.joint import JointDenoiser

        # The frames of a stack may differ, so each is measured separately.
        denoise_frame = functools.partial(
            replace(self, detail_ratio=None)._denoise_frame, thread_pool
        )
        denoiser = JointDenoiser(
            self.effort, self.covariances, thread_pool, core, denoise_frame, guide is not None
        )
        return MethodResult(denoiser.denoise(planes, axes, guide), frozenset(denoiser.joint_axes))

    def _denoise_frame(
        self, thread_pool: ThreadPool, planes: Planes, covariances: Covariances, core: Window
    ) -> Planes:
        is_white = all(covariance.size == 1 for covariance in covariances)
        detail_ratio = self.detail_ratio or (
            recipes.average_detail_ratios([recipes.measure_detail_ratio(planes[0, 0])])
            if is_white
            else 1
        )

        def get_recipe(level_index: int) -> pyramid.Recipe:
            effort = self.effort if level_index < self.first_fast_level else "fast"
            name = f"{effort}, {'white' if is_white else 'correlated'}"
            return recipes.build_recipe(name, level_index, detail_ratio=detail_ratio)

        result, _ = pyramid.denoise_pyramid(planes, covariances, get_recipe, core, thread_pool)
        if is_white:  # a process that correlates the noise also blurs point sources
            restore_transients(
                planes[:, :1], result[:, :1], covariances[:1], TransientModel([0]), thread_pool
            )
        return refit_spots(planes, result, covariances, thread_pool)


def fit_denoiser(fit_data: FitData, options: Options, thread_pool: ThreadPool) -> FittedDenoiser:
    """Return a denoiser for `fit_data`. Only the detail ratio is fitted, and only for white noise.

    A shared ratio keeps the tiles of a large image consistent.
    """
    tiles = fit_data.tiles if fit_data.spans_tiles else []
    if fit_data.mosaic:
        from denoise.methods.patch.mosaic import MosaicDenoiser, bin_sites

        white_covariances = (np.ones((1, 1)),) * len(set(fit_data.mosaic))
        detail_ratio = _measure_mean_detail_ratio(
            lambda index: bin_sites(tiles[index], fit_data.mosaic), len(tiles), thread_pool
        )
        color_denoiser = PatchDenoiser(options.effort, white_covariances, detail_ratio)
        gray_denoiser = replace(
            color_denoiser,
            covariances=white_covariances[:1],
            detail_ratio=detail_ratio and (detail_ratio + 1) / 2,
        )
        if options.effort == "normal" and (detail_ratio or 0) > MAX_THOROUGH_MOSAIC_RATIO:
            color_denoiser = replace(color_denoiser, first_fast_level=0)
            gray_denoiser = replace(gray_denoiser, first_fast_level=1)
        scene_denoisers = tuple(
            PatchDenoiser(effort, white_covariances, None)
            for effort in ("fast", options.effort)
            if options.effort != "fast"
        )
        return MosaicDenoiser(fit_data.mosaic, color_denoiser, gray_denoiser, scene_denoisers)
    tile_count = len(tiles) * all(noise.is_white for noise in fit_data.noise)
    covariances = [noise.correlation for noise in fit_data.noise]
    detail_ratio = _measure_mean_detail_ratio(tiles.__getitem__, tile_count, thread_pool)
    return PatchDenoiser(options.effort, covariances, detail_ratio)


def _measure_mean_detail_ratio(
    get_tile: Callable[[int], Planes], tile_count: int, thread_pool: ThreadPool
) -> float | None:
    detail_ratios = thread_pool.map(
        lambda index: recipes.measure_detail_ratio(get_tile(index)[0, 0]), range(tile_count)
    )
    return recipes.average_detail_ratios(detail_ratios) if detail_ratios else None
