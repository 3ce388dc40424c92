"""The error of a result whose stated noise the image contradicts.

Sampled windows are denoised again under the measured noise. The error of that second result is
orthogonal to any function of the input, so the first has that error plus their squared difference.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.core.options import Options
from denoise.core.tiling import FULL_WINDOW, Window, shift_window
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.model import NoiseModel
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.pipeline.block import Block
from denoise.pipeline.block_errors import BlockErrors
from denoise.pipeline.fitting import fit_plan
from denoise.pipeline.plan import DenoisePlan
from denoise.pipeline.planes import TransformResult
from denoise.pipeline.preprocess import PreparedGroup, prepare_group
from denoise.pipeline.risk import TileRisk
from denoise.pipeline.uncertainty import sampling


def prepare_measured_group(stated: PreparedGroup, measured_noise: NoiseModel) -> PreparedGroup:
    """Return `stated` with `measured_noise` and default options, in the same geometry."""
    measured = prepare_group(stated.group, measured_noise, Options(effort=stated.options.effort))
    if not measured.replication:
        return measured
    # The noise of repeated pixels has a triangular autocovariance.
    factor = round(max(np.divide(stated.group.plane_shape, measured.group.plane_shape)))
    profile = np.bartlett(2 * factor + 1)[1:-1]
    covariance = measured_noise.variances[:, None, None] * np.outer(profile, profile)
    noise = replace(measured_noise, covariance=covariance, has_repeated_pixels=False)
    return prepare_group(stated.group, noise, measured.options)


@dataclass(frozen=True)
class MeasuredRiskEstimator:
    """Estimates the risks of the blocks of one chunk."""

    noise: NoiseModel
    plan: DenoisePlan | None  # None if no noise was measured
    frames: Sequence[Frame]
    frame_indices: Sequence[int]
    thread_pool: ThreadPool

    @classmethod
    def fit_chunk(
        cls,
        measured: PreparedGroup,
        frames: Sequence[Frame],
        frame_indices: Sequence[int],
        thread_pool: ThreadPool,
    ) -> MeasuredRiskEstimator:
        plan = fit_plan(measured, frames, frame_indices, thread_pool)
        return cls(measured.noise, plan, frames, frame_indices, thread_pool)

    def estimate_risk(
        self, risk: TileRisk, block: Block, core: Window, values: NDArray
    ) -> TileRisk:
        """Return `risk` with the error of `values`, the result of `block` at `core` of a frame."""
        if risk.modeled is None:  # the block is not in the sample
            return risk
        is_counted = block.find_counted_samples()
        windows, weights = sampling.draw_windows(
            block.crop_core(block.noisy.pixels),
            values,
            is_counted,
            block.model_fraction,
            np.random.default_rng(block.seed),
        )
        rows = []
        for window, weight in zip(windows, weights, strict=True):
            window_risk = self._estimate_window_risk(block, core, window, values)
            if window_risk and window_risk.modeled:
                rows.append((weight * window_risk.sample_count, *window_risk.modeled[:2]))
        if not rows:
            return risk._replace(modeled=None)
        counts, errors, spreads = np.transpose(rows)
        # A stated model does not remove the banding that was measured.
        banding_variance = sum(std**2 for std in self.noise.banding_stds) * bool(self.plan)
        return risk._replace(
            modeled=risk.modeled._replace(
                mse=float(np.average(errors, weights=counts)) + banding_variance,
                spread=float(np.average(spreads, weights=counts)),
            )
        )

    def _estimate_window_risk(
        self, block: Block, core: Window, window: Window, values: NDArray
    ) -> TileRisk | None:
        frame_window = shift_window(window, core[0].start, core[1].start)
        noisy = NoisyPixels.from_frames(self.frames, self.frame_indices, frame_window, self.noise)
        selection = None if block.selection is None else block.selection[:, *window]
        frame_fraction = sampling.MIN_SAMPLE_COUNT / noisy.pixels.size
        block = Block(
            noisy,
            block.axes,
            FULL_WINDOW,
            block.core_frames,
            model_fraction=min(frame_fraction, 1),
            seed=(0,),
            selection=selection,
        )
        denoised, trial = TransformResult(noisy.pixels), None
        if self.plan:
            denoised = self.plan.denoise_pixels(noisy, block, self.thread_pool)
            trial = self.plan.build_trial(block, denoised)
        denoised = denoised._replace(values=values[:, *window])
        return BlockErrors(block, denoised, self.noise, trial).estimate_risk()
