"""The unit of work that threads, processes and Dask workers denoise, and its result."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import Axis
from denoise.core.tiling import Window
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.pipeline.risk import TileRisk


class Block(NamedTuple):
    """One tile of a chunk of frames, with its halo."""

    noisy: NoisyPixels
    axes: tuple[Axis, ...]  # that its frames span; empty for a single frame
    inner: Window  # the core, relative to `noisy`
    core_frames: slice  # the frames that count towards the risk
    # The fractions of the samples for the error model and for Stein's probe; 0 disables each.
    model_fraction: float = 0
    probe_fraction: float = 0
    seed: tuple[int, ...] = ()  # of both samplings; starts with the index of the chunk
    estimate_uncertainty: bool = False
    motion_guide: NDArray | None = None  # see `FittedJointDenoiser.apply_joint`
    selection: NDArray | None = None  # (frames, height, width, 1): the core's pixels in a mask

    def crop_core(self, array: NDArray) -> NDArray:
        return array[:, *self.inner]

    def find_counted_samples(self) -> NDArray | None:
        """Return the core's valid and selected samples, or None if all of them are."""
        is_counted = self.selection
        if self.noisy.missing is not None:
            is_valid = ~self.crop_core(self.noisy.missing)
            is_counted = is_valid if is_counted is None else is_valid & is_counted
        shape = self.crop_core(self.noisy.pixels).shape
        return None if is_counted is None else np.broadcast_to(is_counted, shape)


class BlockResult(NamedTuple):
    values: NDArray  # (frames, height, width, channels) of the core, as floats
    risk: TileRisk | None = None
    outlier_counts: NDArray | int = 0  # per frame
    joint_axes: frozenset[str] = frozenset()  # the axes along which frames were combined
    uncertainty: NDArray | None = None  # the standard error of `values`, if requested
