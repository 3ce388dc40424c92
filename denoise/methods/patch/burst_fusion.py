"""The fusion of a hand-held burst of mosaics into one full-colour scene; see docs/raw.md.

Aliasing differs between shifted mosaics, so their planes can't be aligned with each other. But each
is a sample of one scene. That is estimated by gradient steps on the frames' residuals, each
followed by denoising, and is then sampled at each frame's sites.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.resample import (
    average_cells,
    make_gaussian_filter,
    make_linear_upsampler,
    resample_planes,
)
from denoise.kernels.thread_pool import ThreadPool, make_ordered_consumer
from denoise.methods.interface import Planes
from denoise.methods.patch.burst_alignment import refine_displacements, upsample_displacements
from denoise.methods.patch.flow import estimate_flow
from denoise.methods.patch.pyramid_level import compute_filtered_variance
from denoise.methods.patch.site_warping import SiteWarp, crop_scene, pad_scene

MIN_FRAME_COUNT, MAX_FRAME_COUNT = 2, 16  # a longer burst is fused in parts
MIN_SIZE = 32  # side in pixels
MIN_DISPLACEMENT = 0.25  # in pixels; below it, the frames' sites coincide
PILOT_VARIANCE = 0.1  # of the error in a pilot, which the flow treats as its noise
DETAIL_FILTER = make_gaussian_filter(2.0)  # removes detail; also interpolates the first chroma
LOW_PASS = make_gaussian_filter(1.5)
LOW_PASS_VARIANCE = compute_filtered_variance(np.ones((1, 1)), LOW_PASS.taps)
WEIGHT_CELL_SIZE = 4  # in pixels; the windows below are in these cells
# A prediction's weight falls over these ranges of its difference from the pilot: the local mean
# square in noise variances, with and without LOW_PASS, and one pixel's square.
MISMATCH_RANGE, PIXEL_MISMATCH_RANGE = (0.6, 1.2), (9, 16)
MISMATCH_WINDOW = make_gaussian_filter(1.0)
TOLERANCES = (30, 6, 1.5)  # factors on both ranges in each step: the first scene is aliased
# A frame's brightness may flicker: it follows the pilot's over this window, by a bounded offset.
BRIGHTNESS_WINDOW, MAX_BRIGHTNESS_OFFSET = make_gaussian_filter(4.0), 1
FULL_SUPPORT_FRACTION = 0.6  # of the other frames; where fewer show the scene, its weight falls
FINAL_NOISE_FACTOR = 0.92  # interpolation attenuates the finest noise
FUSED_WEIGHT = 0.8  # in the result; the pilot's errors are partly independent
OUTLIER_RANGE = (5, 7)  # of residuals over which a pixel is restored, since noise can't explain it
MAX_STEP_GAIN = 1.4  # where the frames' sites coincide, a larger gradient step would diverge


class Burst(NamedTuple):
    """Mosaics (frames, height, width) with unit white noise, and earlier estimates of them."""

    noisy: NDArray
    pilot: NDArray
    gray: NDArray  # `pilot` without its chroma


class _FrameFit(NamedTuple):
    warp: SiteWarp
    prediction: NDArray
    slopes: NDArray
    weights: NDArray  # from 0, where the scene does not explain the frame, to 1


@dataclass(frozen=True)
class BurstFuser:
    site_colors: NDArray[np.intp]  # (period, period)
    # Denoise one frame of luma and chromas with unit white noise: quickly, and at full effort.
    denoise_quickly: Callable[[Planes], Planes]
    denoise_fully: Callable[[Planes], Planes]
    thread_pool: ThreadPool

    def refine(self, burst: Burst) -> None:
        """Replace `burst.pilot` in place wherever one moving scene explains the frames."""
        frame_count, *size = burst.noisy.shape
        if frame_count < MIN_FRAME_COUNT or min(size) < MIN_SIZE:
            return
        part_count = -(-frame_count // MAX_FRAME_COUNT)
        for part in zip(*(np.array_split(frames, part_count) for frames in burst), strict=True):
            self._refine_part(Burst(*part))

    def _refine_part(self, burst: Burst) -> None:
        indices, reference = range(len(burst.noisy)), len(burst.noisy) // 2

        def estimate_cells(index: int) -> NDArray:
            pair, covariance = burst.gray[[index, reference]], np.full((1, 1), PILOT_VARIANCE)
            return estimate_flow(pair, covariance, self.thread_pool).cells[0, :2]

        cells = self.thread_pool.map(estimate_cells, indices)
        if np.median(np.linalg.norm(cells, axis=1)) < MIN_DISPLACEMENT:
            return
        scene = pad_scene(self._demosaic(burst.pilot[reference], burst.gray[reference]))
        for step_index, tolerance in enumerate(TOLERANCES, 1):
            cells, sums, counts = self._backproject_residuals(scene, burst, cells, tolerance)
            scene = self._update_scene(
                crop_scene(scene), sums, counts, len(cells), is_last=step_index == len(TOLERANCES)
            )

        other_fractions = (resample_planes(counts.sum(axis=0), LOW_PASS) - 1) / (len(cells) - 1)
        supports = pad_scene(np.broadcast_to(other_fractions / FULL_SUPPORT_FRACTION, counts.shape))

        def blend_frame(index: int) -> None:
            fit = self._fit_frame(scene, cells[index], burst.pilot[index], 1)
            weights = fit.weights * np.nan_to_num(fit.warp.sample(supports)[0]).clip(0, 1)
            burst.pilot[index] += FUSED_WEIGHT * weights * (fit.prediction - burst.pilot[index])
            residual, (start, stop) = burst.noisy[index] - burst.pilot[index], OUTLIER_RANGE
            burst.pilot[index] += residual * ((abs(residual) - start) / (stop - start)).clip(0, 1)

        self.thread_pool.map(blend_frame, indices)

    def _demosaic(self, mosaic: NDArray, gray: NDArray) -> NDArray:
        period = len(self.site_colors)
        colors = np.tile(self.site_colors, [side // period for side in mosaic.shape])
        masks = (colors == np.arange(colors.max() + 1)[:, None, None]).astype(np.float32)
        return gray + resample_planes(masks * (mosaic - gray), DETAIL_FILTER) / resample_planes(
            masks, DETAIL_FILTER
        )

    def _fit_frame(
        self, scene: NDArray, cells: NDArray, pilot: NDArray, tolerance: float
    ) -> _FrameFit:
        warp = SiteWarp(self.site_colors, upsample_displacements(cells, pilot.shape))
        samples = warp.sample(scene)
        is_inside = ~np.isnan(samples[0])
        difference = np.where(is_inside, samples[0] - pilot, 0)
        offsets = difference.clip(-MAX_BRIGHTNESS_OFFSET, MAX_BRIGHTNESS_OFFSET)
        difference -= _upsample_cells(
            average_cells(offsets, WEIGHT_CELL_SIZE, BRIGHTNESS_WINDOW), pilot.shape
        )
        weights = is_inside * _compute_agreement(difference / tolerance**0.5)
        return _FrameFit(warp, pilot + difference, np.where(is_inside, samples[1:], 0), weights)

    def _backproject_residuals(
        self, scene: NDArray, burst: Burst, cells: Sequence[NDArray], tolerance: float
    ) -> tuple[list[NDArray], NDArray, NDArray]:
        """Return the refined `cells`, and the sums of the weighted residuals and of the weights."""
        sums, counts = np.zeros((2, *scene.shape), np.float32)

        @make_ordered_consumer  # so that rounding doesn't depend on the threads
        def accumulate_frame(contribution: tuple[_FrameFit, NDArray]) -> None:
            fit, residual = contribution
            fit.warp.accumulate(fit.weights * residual, sums)
            fit.warp.accumulate(fit.weights, counts)

        def align_frame(index: int) -> NDArray:
            noisy, pilot = burst.noisy[index], burst.pilot[index]
            fit = self._fit_frame(scene, cells[index], pilot, tolerance)
            refined = refine_displacements(
                cells[index], fit.slopes, noisy - fit.prediction, fit.weights
            )
            fit = self._fit_frame(scene, refined, pilot, tolerance)
            accumulate_frame(index, (fit, noisy - fit.prediction))
            return refined

        refined_cells = self.thread_pool.map(align_frame, range(len(cells)))
        return refined_cells, crop_scene(sums), crop_scene(counts)

    def _update_scene(
        self, scene: NDArray, sums: NDArray, counts: NDArray, frame_count: int, *, is_last: bool
    ) -> NDArray:
        """Return `scene` after a gradient step and denoising, with its margin."""
        site_counts = np.bincount(self.site_colors.ravel())[:, None, None]
        fractions = (site_counts / self.site_colors.size).astype(np.float32)
        # Where frames are missing the step is partial, so that its noise has the same variance.
        densities = fractions * resample_planes(counts.sum(axis=0), LOW_PASS).clip(1, None)
        gains = np.sqrt(frame_count * fractions)
        steps = sums / np.maximum(gains * np.sqrt(densities), counts / MAX_STEP_GAIN)
        gains /= FINAL_NOISE_FACTOR if is_last else 1
        basis = _find_color_basis(gains * scene, gains.ravel())
        planes = np.tensordot(basis, gains * (scene + steps), 1)[None]
        result = (self.denoise_fully if is_last else self.denoise_quickly)(planes)[0]
        return pad_scene(np.tensordot(basis.T, result, 1) / gains)


def _compute_agreement(difference: NDArray) -> NDArray[np.float32]:
    """Return a weight that falls from 1 to 0 where `difference` exceeds a pilot's usual error."""
    squares = np.square(difference)
    fine, coarse = (
        average_cells(energies, WEIGHT_CELL_SIZE, MISMATCH_WINDOW)
        for energies in (squares, np.square(resample_planes(difference, LOW_PASS)))
    )
    cell_weights = np.interp(np.maximum(fine, coarse / LOW_PASS_VARIANCE), MISMATCH_RANGE, (1, 0))
    start, stop = PIXEL_MISMATCH_RANGE
    pixel_weights = ((stop - squares) / (stop - start)).clip(0, 1)
    return _upsample_cells(cell_weights, difference.shape) * pixel_weights


def _upsample_cells(cells: NDArray, size: tuple[int, ...]) -> NDArray[np.float32]:
    return resample_planes(cells, make_linear_upsampler(WEIGHT_CELL_SIZE), size)


def _find_color_basis(planes: NDArray, gray: NDArray) -> NDArray[np.float32]:
    """Return the principal axes of the detail in `planes`, as rows; without any, `gray` is first.

    Shading scales all colours alike, so the first axis holds far more than a fixed luma does.
    """
    detail = (planes - resample_planes(planes, DETAIL_FILTER)).reshape(len(planes), -1)
    covariance = detail @ detail.T / detail.shape[1] + 1e-3 * np.outer(gray, gray)
    return np.linalg.eigh(covariance)[1].T[::-1].astype(np.float32)
