"""The `sure` method: shrinkage of overlapped blocks, tuned by Hirakawa's risk estimate."""

from dataclasses import dataclass

from numpy.typing import NDArray

from denoise.core.options import Options
from denoise.core.tiling import FULL_WINDOW, Window
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import FitData, PlaneNoise, Planes
from denoise.methods.sure.fitting import fit_shrinkage_rule
from denoise.methods.sure.shrinkage import ShrinkageRule, estimate_pixel_variances, sum_corrections
from denoise.methods.sure.strips import correct_by_strips
from denoise.transforms.overlap import OverlappedBlocks

GRID_COUNTS = {"fast": 16, "normal": 32, "best": 64}  # each pixel is in one block of each grid


@dataclass(frozen=True)
class BlockShrinkage:
    """The fitted `sure` denoiser."""

    rules: tuple[ShrinkageRule, ...]  # one for each channel
    noise: tuple[PlaneNoise, ...]
    grid_count: int

    def apply(self, planes: Planes, thread_pool: ThreadPool, core: Window = FULL_WINDOW) -> Planes:
        def sum_strip_corrections(
            channel_index: int, overlap: OverlappedBlocks, noisy: NDArray
        ) -> NDArray:
            variances = estimate_pixel_variances(noisy, self.noise[channel_index])
            return sum_corrections(self.rules[channel_index], overlap, noisy, variances)

        return correct_by_strips(sum_strip_corrections, self.grid_count, thread_pool, planes)


def fit_denoiser(fit_data: FitData, options: Options, thread_pool: ThreadPool) -> BlockShrinkage:
    """Fit one shrinkage rule per channel to the frames of `fit_data`."""
    frames = [frame for tile in fit_data.tiles for frame in tile]
    rules = tuple(
        fit_shrinkage_rule(
            [frame[channel_index] for frame in frames], noise, options.transform, thread_pool
        )
        for channel_index, noise in enumerate(fit_data.noise)
    )
    return BlockShrinkage(rules, fit_data.noise, GRID_COUNTS[options.effort])
