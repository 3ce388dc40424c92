"""Coarse-to-fine denoising, which processes each pyramid level only where it contains signal."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import Window, scale_window
from denoise.kernels.resample import make_gaussian_filter, resample_planes, transpose_planes
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import Planes
from denoise.methods.patch.flow_field import FlowField
from denoise.methods.patch.merging import MergeCandidates, MergeNetwork
from denoise.methods.patch.pyramid_level import (
    CELL_SIZE,
    DOWNSAMPLE_FILTER,
    MIN_PLANE_SIZE,
    UPSAMPLE_FILTER,
    Covariances,
    PyramidLevel,
    Step,
    compute_local_energy,
    downsample_covariance,
    run_steps,
)
from denoise.noise.model import compute_correlation_area

MAX_LEVEL_COUNT = 5  # from full resolution to 1/16
# At the coarsest levels a faint glow is an isolated spot, which groups would attenuate. So from
# MIN_GLOW_LEVEL on, luma's residual is blurred by GLOW_SIGMA full-resolution pixels and added back.
# That retains a hundredth of white noise.
GLOW_SIGMA, MIN_GLOW_LEVEL = 24, 3
CORE_HALO = 12  # pixels around a tile's core that are also denoised, at every level


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The steps for one pyramid level. `luma_steps` and `chroma_steps` precede `shared_steps`."""

    luma_steps: tuple[Step, ...] = ()
    chroma_steps: tuple[Step, ...] = ()
    shared_steps: tuple[Step, ...] = ()
    merge: MergeNetwork  # runs last, if there is a coarser level
    min_size: float = MIN_PLANE_SIZE  # side in pixels below which the planes are not downsampled
    # The steps start from a complete estimate, and run only at full resolution.
    refines_pilot: bool = False
    # Average with the result of the same steps on the transposed planes.
    average_transposed: bool = False
    # A cell is active if the top octave of the coarse result has this standard deviation, or if the
    # noisy top octave has this much excess variance. Both are relative to the noise.
    octave_std_threshold: float = 0.1
    excess_variance_threshold: float = 0.2
    # The next two apply to correlated noise, whose correlation length exceeds a patch.
    # The covariance is multiplied by its correlation area to this power.
    correlation_area_exponent: float = 0.0
    white_noise_fraction: float = 0.0  # this fraction of the variance is added as white noise
    # Additional variance factors, since in-camera denoising leaves more noise in detailed areas.
    luma_variance_factor: float = 1.0
    chroma_variance_factor: float = 1.0
    gray_variance_factor: float = 1.0

    def run(self, level: PyramidLevel, first_pilot: Planes | None = None) -> tuple[Planes, Planes]:
        """Run the steps on `level`, and return the last two estimates: (pilot, result).

        `first_pilot` guides the first of `shared_steps`, in a recipe that has no others.
        """
        pilot, result = self._run_one_orientation(level, first_pilot)
        if self.average_transposed:
            transposed_pilot, transposed_result = self._run_one_orientation(
                level.transpose(), None if first_pilot is None else transpose_planes(first_pilot)
            )
            return (pilot + transpose_planes(transposed_pilot)) / 2, (
                result + transpose_planes(transposed_result)
            ) / 2
        return pilot, result

    def _run_one_orientation(
        self, level: PyramidLevel, first_pilot: Planes | None
    ) -> tuple[Planes, Planes]:
        if not self.luma_steps:
            return run_steps(self.shared_steps, level, first_pilot)
        estimate_pairs = [run_steps(self.luma_steps, level.select_planes(slice(1)))]
        if len(level.covariances) > 1:
            estimate_pairs.append(run_steps(self.chroma_steps, level.select_planes(slice(1, None))))

        def concatenate_planes(index: int) -> Planes:
            return (
                np.concatenate([pair[index] for pair in estimate_pairs], 1)
                if estimate_pairs[1:]
                else estimate_pairs[0][index]
            )

        return (
            run_steps(self.shared_steps, level, concatenate_planes(1))
            if self.shared_steps
            else (concatenate_planes(0), concatenate_planes(1))
        )

    def inflate_covariance(
        self, covariance: NDArray, plane_index: int, plane_count: int
    ) -> NDArray:
        """Return the inflated autocovariance that the steps assume. White noise is unchanged.

        Patches that match only by their noise make a group resemble signal. The effect grows as the
        number of independent samples in a patch falls.
        """
        if covariance.size == 1:
            return covariance
        result = (
            covariance
            * min(compute_correlation_area(covariance), 2.7) ** self.correlation_area_exponent
        )
        result[len(result) // 2, len(result) // 2] *= 1 + self.white_noise_fraction
        return result * (
            self.chroma_variance_factor
            if plane_index
            else self.luma_variance_factor
            if plane_count > 1
            else self.gray_variance_factor
        )


@dataclass(frozen=True)
class LowFrequencyBlend:
    """A step that moves the pilot's low frequencies towards the coarse result by `weight`."""

    weight: float

    def run(self, level: PyramidLevel, pilot: Planes | None) -> Planes:
        assert pilot is not None
        if level.coarse is None:
            return pilot
        correction = resample_planes(
            self.weight * (level.coarse - resample_planes(pilot, DOWNSAMPLE_FILTER)),
            UPSAMPLE_FILTER,
            pilot.shape[2:],
        )
        return np.add(pilot, correction, out=correction)


def denoise_pyramid(
    noisy: Planes,
    covariances: Covariances,
    get_recipe: Callable[[int], Recipe],
    core: Window,
    thread_pool: ThreadPool,
    level_index: int = 0,
    pilot: Planes | None = None,
    flow: FlowField | None = None,
) -> tuple[Planes, Planes | None]:
    """Denoise `noisy` (frames, planes, height, width) recursively, starting at `level_index`.

    `get_recipe` maps a level index to its recipe. A `pilot` replaces the first step at full
    resolution, or precedes it if the recipe has `refines_pilot`. Return the result, which is
    accurate only within `core`, and the upsampled coarse result, which is None at the coarsest
    level.
    """
    recipe, size = get_recipe(level_index), noisy.shape[2:]
    if pilot is not None and not recipe.refines_pilot:
        recipe = replace(recipe, shared_steps=recipe.shared_steps[1:])
    inflated_covariances = [
        recipe.inflate_covariance(covariance, plane_index, len(covariances))
        for plane_index, covariance in enumerate(covariances)
    ]
    level = PyramidLevel(noisy, inflated_covariances, thread_pool, flow=flow)
    if level_index + 1 == MAX_LEVEL_COUNT or min(size) < 2 * max(recipe.min_size, MIN_PLANE_SIZE):
        # Errors at the coarsest level spread furthest, and a second orientation costs little there.
        result = replace(
            recipe,
            average_transposed=recipe.average_transposed or level_index + 1 == MAX_LEVEL_COUNT,
        ).run(level, pilot)[1]
        if level_index >= MIN_GLOW_LEVEL and covariances[0].size == 1:
            glow = resample_planes(
                noisy[:, 0] - result[:, 0], make_gaussian_filter(GLOW_SIGMA / 2**level_index)
            )
            result = np.concatenate([result[:, :1] + glow[:, None], result[:, 1:]], axis=1)
        return result, None
    coarse_noisy, coarse_covariances = (
        resample_planes(noisy, DOWNSAMPLE_FILTER),
        list(map(downsample_covariance, covariances)),
    )
    coarse_core = scale_window(core, Fraction(1, 2))
    if recipe.refines_pilot and pilot is not None:
        coarse, coarser = resample_planes(pilot, DOWNSAMPLE_FILTER), None
    else:
        coarse, coarser = denoise_pyramid(
            coarse_noisy,
            coarse_covariances,
            get_recipe,
            coarse_core,
            thread_pool,
            level_index + 1,
            flow=flow and flow.rescale(0.5),
        )
    upsampled_coarse = resample_planes(coarse, UPSAMPLE_FILTER, size)

    variances, coarse_variances = (
        np.array([covariance.max() for covariance in level_covariances], np.float32)[:, None, None]
        for level_covariances in (covariances, coarse_covariances)
    )
    if coarser is None:
        coarser = resample_planes(
            resample_planes(coarse, DOWNSAMPLE_FILTER), UPSAMPLE_FILTER, coarse.shape[2:]
        )
    octave_variances = np.maximum(variances - coarse_variances, 0.1 * variances)
    excess_variance = (
        compute_local_energy(noisy, resample_planes(coarse_noisy, UPSAMPLE_FILTER, size), 1.0).mean(
            axis=0
        )
        / octave_variances
        - 1
    )
    octave_energy = compute_local_energy(coarse, coarser, 0.4).max(axis=0) / variances
    activity = _compute_activity(
        excess_variance / recipe.excess_variance_threshold,
        octave_energy / recipe.octave_std_threshold**2,
        core,
        size,
    )
    last_pilot, result = recipe.run(
        replace(level, coarse=coarse, upsampled_coarse=upsampled_coarse, activity=activity), pilot
    )
    full = MergeCandidates(result, (noisy, last_pilot, upsampled_coarse), variances, CELL_SIZE)
    half = MergeCandidates(
        coarse,
        (coarse_noisy, resample_planes(result, DOWNSAMPLE_FILTER), coarser),
        coarse_variances,
        CELL_SIZE // 2,
    )
    return recipe.merge.run(full, half, thread_pool), upsampled_coarse


def _compute_activity(
    excess_variance: NDArray, octave_energy: NDArray, core: Window, size: tuple[int, ...]
) -> NDArray:
    """Return the maximum of the two signal measures in each cell, or −1 beyond the halo of `core`.

    `octave_energy` comes from the coarser level, so its cells are twice as large.
    """
    _, row_count, column_count = excess_variance.shape
    activity = np.maximum(
        excess_variance,
        octave_energy.repeat(2, axis=1).repeat(2, axis=2)[:, :row_count, :column_count],
    )
    for cells, span, side in zip((activity, activity.mT), core, size, strict=True):
        start, stop, _ = span.indices(side)
        cells[:, : max(start - CORE_HALO, 0) // CELL_SIZE] = -1
        cells[:, -(-(stop + CORE_HALO) // CELL_SIZE) :] = -1
    return activity
