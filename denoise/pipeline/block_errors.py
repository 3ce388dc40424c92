"""The error that remains in a block: for each sample, and as a mean."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.model import NoiseModel
from denoise.pipeline import stein
from denoise.pipeline.block import Block
from denoise.pipeline.planes import TransformResult
from denoise.pipeline.risk import TileRisk
from denoise.pipeline.risk_probe import Denoiser
from denoise.pipeline.trial import DenoisingTrial
from denoise.pipeline.uncertainty import maps, sampling


@dataclass(frozen=True)
class BlockErrors:
    """Estimates the errors of the core of `denoised`."""

    block: Block
    denoised: TransformResult
    noise: NoiseModel
    trial: DenoisingTrial | None = None  # None if no noise was removed

    def estimate_uncertainty(self, thread_pool: ThreadPool) -> NDArray:
        """Return the standard error of each sample, which is arbitrary where that is missing."""
        if self.trial is None:
            return self._compute_input_std()
        crop_core, outlier_mask = self.block.crop_core, self.denoised.outlier_mask
        stds = maps.estimate_std_map(self.trial.map_arrays(crop_core), self._values, thread_pool)
        if outlier_mask is None:
            return stds
        # An outlier rests on its own sample alone, or on none.
        return np.where(crop_core(outlier_mask), self._compute_input_std(), stds)

    def estimate_risk(self, denoiser: Denoiser | None = None) -> TileRisk | None:
        """Return the risk, or None without valid samples. The probe calls `denoiser`."""
        block, core = self.block, (self.block.core_frames, *self.block.inner)
        sample_count = block.noisy.pixels[core].size
        if self._is_counted is not None:
            sample_count = int(np.count_nonzero(self._is_counted[block.core_frames]))
        if not sample_count:
            return None
        if self.trial is None:
            return TileRisk(sample_count, self._estimate_input_error())
        risk = TileRisk(sample_count, self._sample_model(self.trial))
        noisy, values = block.noisy, self.denoised.values
        if (outlier_mask := self.denoised.outlier_mask) is not None:
            kept = values[core][outlier_mask[core]] - self.trial.result[core][outlier_mask[core]]
            risk = risk._replace(outlier_energy=float(np.square(kept, dtype=np.float64).sum()))
            noisy = noisy._replace(
                missing=outlier_mask | (noisy.missing is not None and noisy.missing)
            )
        if not (block.probe_fraction and denoiser) or (
            noisy.missing is not None and noisy.missing[core].all()
        ):
            return risk
        trial = self.trial._replace(noisy=noisy, result=values)
        return risk._replace(
            stein_terms=stein.compute_tile_terms(
                trial, core, denoiser, block.probe_fraction, block.seed
            )
        )

    @cached_property
    def _is_counted(self) -> NDArray | None:
        return self.block.find_counted_samples()

    @cached_property
    def _values(self) -> NDArray:
        """The result's core, with the method's estimate at gaps and outliers."""
        assert self.trial is not None
        crop_core = self.block.crop_core
        values = crop_core(self.denoised.values)
        for mask in (self.block.noisy.missing, self.denoised.outlier_mask):
            if mask is not None:
                values = np.where(crop_core(mask), crop_core(self.trial.result), values)
        return values

    def _sample_model(self, trial: DenoisingTrial) -> sampling.ModeledError | None:
        block = self.block
        # A block too small for one window stands for several chunks, unless a mask may omit them.
        sampled_pixels = block.model_fraction * self._values[..., 0].size
        stride = (
            1
            if len(self._values) > 1 or block.selection is not None
            else sampling.compute_frame_stride(sampled_pixels, block.model_fraction)
        )
        if block.seed[0] % stride:
            return None
        return sampling.estimate_mean_error(
            trial.map_arrays(block.crop_core),
            self._values,
            self._is_counted,
            block.core_frames,
            block.model_fraction * stride,
            np.random.default_rng(block.seed),
        )

    def _compute_input_std(self) -> NDArray:
        return maps.compute_input_std(self.block.noisy.map_arrays(self.block.crop_core), self.noise)

    def _estimate_input_error(self) -> sampling.ModeledError:
        stride = max(int(self.block.model_fraction**-0.5), 1)
        noisy = self.block.noisy.map_arrays(
            lambda array: self.block.crop_core(array)[:, ::stride, ::stride]
        )
        values = self.block.crop_core(self.denoised.values)[:, ::stride, ::stride]
        with np.errstate(invalid="ignore"):  # in the gaps
            changes = np.subtract(values, noisy.pixels, dtype=np.float64)
        errors = maps.compute_input_std(noisy, self.noise) ** 2 + np.nan_to_num(changes) ** 2
        is_counted = self._is_counted
        if is_counted is not None and (is_counted := is_counted[:, ::stride, ::stride]).any():
            errors = errors[is_counted]
        return sampling.ModeledError(
            float(np.mean(errors)) + sum(std**2 for std in self.noise.banding_stds),
            sampling.compute_noise_spread(self.noise),
        )
