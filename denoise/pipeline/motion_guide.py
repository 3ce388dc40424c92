"""A video's luma at the resolution of its chroma, whose motion is measured on it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from denoise.pipeline.preprocess import PreparedGroup

QUANTIZATION_STD = 12**-0.5  # the least noise of integer samples


@dataclass(frozen=True)
class MotionGuide:
    luma: PreparedGroup
    chroma: PreparedGroup

    @property
    def factors(self) -> tuple[int, ...]:
        """The luma rows and columns for each chroma sample."""
        sizes = zip(self.luma.group.plane_shape[:2], self.chroma.group.plane_shape, strict=False)
        return tuple(-(-luma_side // chroma_side) for luma_side, chroma_side in sizes)

    def read_luma(self, frame_index: int) -> NDArray:
        return self.luma.group.read(frame_index)[..., 0]

    def downsample_luma(self, samples: NDArray) -> NDArray:
        """Return the mean of `samples` under each chroma sample, rounded to their dtype."""
        factors, size = self.factors, self.chroma.group.plane_shape[:2]
        padding = [
            (0, side * factor - length)
            for side, factor, length in zip(size, factors, samples.shape, strict=True)
        ]
        samples, count = np.pad(samples, padding, "edge"), math.prod(factors)
        is_integer = samples.dtype.kind != "f"  # simulated noise makes floats
        sums = np.full(size, count // 2 * is_integer, np.result_type(samples, np.uint32))
        for row, column in np.ndindex(factors):
            sums += samples[row :: factors[0], column :: factors[1]]
        return (sums // count if is_integer else sums / count).astype(samples.dtype)

    def normalize_frames(self, frames: NDArray) -> NDArray[np.float32]:
        """Return a window of `frames`, from `downsample_luma`, divided by its typical noise."""
        noise = self.luma.noise
        sample_count = max(math.prod(self.factors) / noise.mean_correlation_area, 1)
        std = float(noise.std(np.median(frames[0]))) / math.sqrt(sample_count)
        return np.divide(frames, math.hypot(std, QUANTIZATION_STD), dtype=np.float32)


def find_motion_guide(luma: PreparedGroup, chroma: PreparedGroup) -> MotionGuide | None:
    """Return the guide for `chroma`, if it and `luma` are planes of one video."""
    is_video = chroma.group.is_video and chroma.group.is_chroma and not luma.group.is_chroma
    is_aligned = luma.group.plane_axes == chroma.group.plane_axes and not (
        luma.replication or chroma.replication
    )
    return MotionGuide(luma, chroma) if is_video and is_aligned else None
