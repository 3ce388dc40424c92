"""The fitted plan under which blocks are denoised, by threads, processes and Dask workers alike."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from denoise.core.options import Options
from denoise.core.tiling import FULL_WINDOW
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import FittedDenoiser, FittedJointDenoiser, MethodResult, Planes
from denoise.noise.clipping import ChannelRange
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.pipeline.block import Block, BlockResult
from denoise.pipeline.block_errors import BlockErrors
from denoise.pipeline.planes import PlaneTransform, TransformResult
from denoise.pipeline.shared_noise import denoise_frames
from denoise.pipeline.trial import DenoisingTrial


@dataclass(frozen=True)
class DenoisePlan:
    """Everything that was fitted to a channel group. It is immutable and can be pickled."""

    plane_transform: PlaneTransform
    fitted_denoiser: FittedDenoiser
    channel_ranges: list[ChannelRange]
    options: Options

    def denoise_block(self, block: Block, thread_pool: ThreadPool) -> BlockResult:
        """Return the denoised core of `block`, with its statistics."""
        denoised = self.denoise_pixels(block.noisy, block, thread_pool)
        outlier_counts: NDArray | int = 0
        if denoised.outlier_mask is not None:
            outlier_counts = np.count_nonzero(
                block.crop_core(denoised.outlier_mask), axis=(1, 2, 3)
            )
        risk = uncertainty = None
        if block.model_fraction or block.estimate_uncertainty:
            errors = BlockErrors(
                block, denoised, self.plane_transform.noise_model, self.build_trial(block, denoised)
            )
            if block.model_fraction:
                risk = errors.estimate_risk(
                    lambda probed: self.denoise_pixels(probed, block, thread_pool).values
                )
            if block.estimate_uncertainty:
                uncertainty = errors.estimate_uncertainty(thread_pool)
        values = block.crop_core(denoised.values)
        return BlockResult(values, risk, outlier_counts, denoised.joint_axes, uncertainty)

    def build_trial(self, block: Block, denoised: TransformResult) -> DenoisingTrial | None:
        """Return the method's input and full-strength estimate, or None if it was not run."""
        if denoised.filled_pair is None:
            return None
        pixels, estimate = denoised.filled_pair
        return DenoisingTrial(
            block.noisy._replace(pixels=pixels),
            estimate,
            self.plane_transform.noise_model,
            self.channel_ranges,
            self.options,
            block.axes,
            denoised.joint_axes,
        )

    def denoise_pixels(
        self, noisy: NoisyPixels, block: Block, thread_pool: ThreadPool
    ) -> TransformResult:
        """Denoise `noisy`, which is all of `block` or the risk probe's sample of it."""
        if noisy.missing is not None and noisy.missing.all():
            return TransformResult(noisy.pixels.astype(np.result_type(noisy.pixels, np.float32)))
        is_whole = noisy.pixels.shape == block.noisy.pixels.shape
        core, guide = (block.inner, block.motion_guide) if is_whole else (FULL_WINDOW, None)
        is_blank = np.zeros(1, bool) if noisy.missing is None else noisy.missing.all(axis=(1, 2, 3))

        def apply_method(planes: Planes) -> MethodResult:
            if not block.axes:
                return MethodResult(self.fitted_denoiser.apply(planes, thread_pool, core))
            joint_denoiser = cast(FittedJointDenoiser, self.fitted_denoiser)
            return denoise_frames(
                lambda subset, axes, subset_guide: joint_denoiser.apply_joint(
                    subset, axes, thread_pool, core, subset_guide
                ),
                planes,
                block.axes,
                self.plane_transform.noise_model,
                is_blank,
                guide,
            )

        return self.plane_transform.apply_denoiser(apply_method, noisy)
