"""The `map` method: Hirakawa's maximum a posteriori estimate of overlapped blocks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from denoise.core.options import Options
from denoise.core.tiling import FULL_WINDOW, Window
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods import sure
from denoise.methods.interface import FitData, Planes
from denoise.methods.map import likelihood, solver
from denoise.methods.map.prior import fit_prior
from denoise.methods.sure.shrinkage import estimate_pixel_variances
from denoise.methods.sure.strips import correct_by_strips
from denoise.transforms.batched import add_grid
from denoise.transforms.overlap import OverlappedBlocks

# 16 grids already cover all block edge positions.
GRID_COUNTS = {"fast": 16, "normal": 16, "best": 64}


@dataclass(frozen=True)
class BlockPosterior:
    """The fitted `map` denoiser."""

    pilot: sure.BlockShrinkage  # gives the initial estimate, to which the prior is fitted
    order: int | None  # Taylor order of the noise curve; None is exact
    grid_count: int

    def apply(self, planes: Planes, thread_pool: ThreadPool, core: Window = FULL_WINDOW) -> Planes:
        channels = zip(self.pilot.noise, planes.swapaxes(0, 1), strict=True)
        lookups = [likelihood.tabulate_variance(noise, pixels) for noise, pixels in channels]

        def sum_corrections(
            channel_index: int, overlap: OverlappedBlocks, *strips: NDArray
        ) -> NDArray:
            rule, noise = self.pilot.rules[channel_index], self.pilot.noise[channel_index]
            images, correction_sums = (
                (*strips, estimate_pixel_variances(strips[0], noise)),
                np.zeros_like(strips[0]),
            )
            for grid_index in range(self.grid_count):
                pixels, precisions, stds = fit_prior(rule, overlap, grid_index, images)
                blocks = likelihood.normalize_blocks(
                    pixels, stds, noise, lookups[channel_index], self.order
                )
                add_grid(
                    solver.solve_corrections(rule.basis, blocks, precisions),
                    overlap,
                    grid_index,
                    out=correction_sums,
                )
            return correction_sums

        pilot_estimate = self.pilot.apply(planes, thread_pool)
        return correct_by_strips(
            sum_corrections, self.grid_count, thread_pool, planes, pilot_estimate
        )


def fit_denoiser(fit_data: FitData, options: Options, thread_pool: ThreadPool) -> BlockPosterior:
    """Fit the `sure` pilot to `fit_data`; the prior itself is fitted per block in `apply`."""
    pilot = sure.fit_denoiser(fit_data, options, thread_pool)
    return BlockPosterior(pilot, options.order, GRID_COUNTS[options.effort])
