"""A denoised tile with its input, from which the remaining error is estimated."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import Axis
from denoise.core.options import Options
from denoise.noise.clipping import ChannelRange, resample_clipped_values
from denoise.noise.model import NoiseModel
from denoise.noise.noisy_pixels import NoisyPixels


class DenoisingTrial(NamedTuple):
    """A tile's noisy input and denoised result. Arrays are (frames, height, width, channels)."""

    noisy: NoisyPixels
    result: NDArray
    noise: NoiseModel
    channel_ranges: Sequence[ChannelRange]
    options: Options
    axes: tuple[Axis, ...] = ()  # that the frames span
    joint_axes: frozenset[str] = frozenset()  # the axes along which frames were combined

    def map_arrays(self, function: Callable[[NDArray], NDArray]) -> DenoisingTrial:
        return self._replace(noisy=self.noisy.map_arrays(function), result=function(self.result))

    def impute_samples(self, rng: np.random.Generator) -> DenoisingTrial:
        """Return the trial with float noisy pixels, finite values in gaps, and clipping undone."""
        noisy, result = self.noisy.pixels.astype(self.result.dtype), self.result
        if self.noisy.missing is not None:
            noisy, result = (
                np.where(self.noisy.missing, self.channel_ranges[0].typical, array)
                for array in (noisy, result)
            )
        is_quantized = self.noisy.pixels.dtype.kind != "f"
        for channel, channel_range in enumerate(self.channel_ranges):
            resample_clipped_values(
                noisy[..., channel],
                result[..., channel],
                self.noise.get_curve(channel),
                channel_range,
                is_quantized,
                rng,
            )
        return self._replace(noisy=self.noisy._replace(pixels=noisy), result=result)
