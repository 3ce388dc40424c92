"""The estimate of a still scene or a spectral cube from its mean and its eigen-images."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.resample import (
    IDENTITY_FILTER,
    average_cells,
    make_linear_upsampler,
    resample_planes,
)
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import Planes
from denoise.methods.patch import constant_scene, eigen, moving_objects
from denoise.methods.patch.pyramid_level import Covariances, compute_filtered_variance
from denoise.methods.patch.registration import register_frames
from denoise.transforms.cosine import build_dct_matrix

MIN_FRAMES_PER_EIGENVECTOR = 7  # along time, counting the mean frame as one
# Side in pixels of the blocks that share eigenvectors.
TEMPORAL_BLOCK_SIZE, SPECTRAL_BLOCK_SIZE = 32, 48
# Smooth changes are measured in cells of this side in pixels, and kept if their energy exceeds that
# of noise by this many standard deviations.
SMOOTH_CELL_SIZE, SMOOTH_Z_SCORE = 8, 4


class LowRankEstimate(NamedTuple):
    estimate: NDArray
    # From 0 to 1, the weight that another estimate should have because this one misses motion.
    fallback_weights: NDArray = np.zeros((), np.float32)


@dataclass(frozen=True)
class LowRankDenoiser:
    """Denoises stacks of shape (frames, inner frames, planes, height, width)."""

    covariances: Covariances
    # Denoises an array (inner frames, planes, height, width) with the given noise.
    denoise_images: Callable[[Planes, Covariances], Planes]
    thread_pool: ThreadPool
    allow_changes: bool  # if False, a scene in time is left to other steps unless it is constant

    def denoise(
        self, stack: NDArray, pilot: NDArray, *, is_temporal: bool
    ) -> LowRankEstimate | None:
        """Return the estimate in the eigenvectors of `pilot`; None if too much moves."""
        if not is_temporal:
            return LowRankEstimate(self._denoise_components(stack, pilot, is_temporal=False))
        middle = np.s_[:, stack.shape[1] // 2, 0]
        registration = register_frames(
            stack[middle], pilot[middle], self.covariances[0], self.thread_pool
        )
        pilot = registration.align(pilot)
        rank = eigen.estimate_median_rank(
            pilot[:, :, 0], self.covariances[0].max(), TEMPORAL_BLOCK_SIZE
        )
        max_rank = max(len(stack) / MIN_FRAMES_PER_EIGENVECTOR - 1, 0)
        if rank > max_rank * self.allow_changes:
            return None
        estimate = registration.restore(self._denoise_still_scene(registration.align(stack), pilot))
        return LowRankEstimate(estimate, self._estimate_missed_signal(stack, estimate))

    def denoise_constant_scene(self, stack: NDArray) -> LowRankEstimate | None:
        """Return the estimate from the mean frame, which needs no pilot; None if much changes."""
        if not constant_scene.is_mostly_constant(
            stack[:, stack.shape[1] // 2, 0], self.covariances[0]
        ):
            return None
        changes = [
            [
                constant_scene.find_changes(planes[:, plane_index], covariance)
                for plane_index, covariance in enumerate(self.covariances)
            ]
            for planes in stack.swapaxes(0, 1)
        ]
        estimate = self._denoise_still_scene(stack, None)
        weights = self._estimate_missed_signal(stack, estimate, require_significance=True)
        return LowRankEstimate(
            estimate, np.maximum(weights, np.max(changes, axis=1, keepdims=True))
        )

    def _estimate_missed_signal(
        self, stack: NDArray, estimate: NDArray, *, require_significance: bool = False
    ) -> NDArray:
        weights = [
            moving_objects.estimate_missed_signal(
                stack[:, index, 0],
                estimate[:, index, 0],
                self.covariances[0],
                require_significance=require_significance,
            )
            for index in range(stack.shape[1])
        ]
        return np.stack(weights, axis=1)[:, :, None]

    def _denoise_still_scene(self, stack: NDArray, pilot: NDArray | None) -> NDArray:
        """Denoise the mean frame as one image, and with a `pilot` the deviations from it too."""
        mean: NDArray = stack.mean(axis=0)
        gain = np.float32(math.sqrt(len(stack)))
        deviations = stack - mean
        if pilot is None:
            estimate = np.zeros_like(stack)
        else:
            estimate = self._denoise_components(
                deviations, pilot - pilot.mean(axis=0), is_temporal=True
            )
            deviations -= estimate
        for plane_index, covariance in enumerate(self.covariances):
            estimate[:, :, plane_index] += _extract_smooth_changes(
                deviations[:, :, plane_index], covariance
            )
        estimate += self.denoise_images(gain * mean, self.covariances) / gain
        return estimate

    def _denoise_components(self, stack: NDArray, pilot: NDArray, *, is_temporal: bool) -> NDArray:
        result = np.empty_like(stack)
        block_size = TEMPORAL_BLOCK_SIZE if is_temporal else SPECTRAL_BLOCK_SIZE
        for plane_index, covariance in enumerate(self.covariances):

            def denoise_montage(montage: NDArray, covariance: NDArray = covariance) -> NDArray:
                return self.denoise_images(np.ascontiguousarray(montage[:, None]), [covariance])[
                    :, 0
                ]

            variance = covariance.max()
            blocks = eigen.find_bases(
                pilot[:, :, plane_index], variance, block_size, self.thread_pool
            )
            result[:, :, plane_index] = eigen.denoise_eigenimages(
                stack[:, :, plane_index],
                blocks,
                denoise_montage,
                variance,
                self.thread_pool,
                refit=is_temporal,
            )
        return result


def _extract_smooth_changes(residual: NDArray, covariance: NDArray) -> NDArray:
    """Return the significant low spatial frequencies of `residual` (frames, ..., height, width).

    A change of illumination can be too faint for the eigenvectors of any one block.
    """
    cells = average_cells(residual, SMOOTH_CELL_SIZE, IDENTITY_FILTER)
    rows, columns = (build_dct_matrix(side).astype(np.float32) for side in cells.shape[-2:])
    coefficients = rows @ cells @ columns.T
    noise_variance = compute_filtered_variance(
        covariance, [1 / SMOOTH_CELL_SIZE] * SMOOTH_CELL_SIZE
    )
    # Wilson and Hilferty's approximation of a quantile of the chi-squared distribution.
    spread = 2 / (9 * (len(residual) - 1))
    threshold = noise_variance * (1 - spread + SMOOTH_Z_SCORE * math.sqrt(spread)) ** 3
    energies = np.square(coefficients).sum(axis=0) / (len(residual) - 1)
    coefficients *= (energies > threshold) * (1 - noise_variance / np.maximum(energies, threshold))
    return resample_planes(
        rows.T @ coefficients @ columns,
        make_linear_upsampler(SMOOTH_CELL_SIZE),
        residual.shape[-2:],
    )
