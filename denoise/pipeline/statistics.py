"""The statistics that denoising returns beside the pixels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

from denoise.methods.interface import FittedDenoiser
from denoise.pipeline.preprocess import InvalidPixelCounts
from denoise.pipeline.risk import TileRisk
from denoise.pipeline.series_detection import Series


@dataclass(frozen=True, kw_only=True)
class GroupStatistics:
    """The statistics of one channel group."""

    frame_sample_count: int  # the samples in one frame
    frame_counts: tuple[InvalidPixelCounts, ...]  # one per frame
    fitted_denoiser: FittedDenoiser | None  # of the first frame; None if that was not denoised
    risks: tuple[TileRisk, ...]
    joint_axes: frozenset[str]  # the axes along which frames were combined
    result_range: tuple[float, float]  # measured only for a risk estimate without a declared peak
    series: Series | None = None  # set if the group was projected along its repeats

    def select_frame(self, frame_index: int) -> GroupStatistics:
        """Return the statistics with the counts of one frame alone."""
        return replace(self, frame_counts=self.frame_counts[frame_index : frame_index + 1])

    def drop_stein_terms(self) -> GroupStatistics:
        """Return the statistics without the terms that hold only for exactly the probed samples."""
        return replace(self, risks=tuple(risk._replace(stein_terms=None) for risk in self.risks))


def sum_invalid_counts(statistics: Iterable[GroupStatistics]) -> InvalidPixelCounts:
    frame_counts = (counts for group in statistics for counts in group.frame_counts)
    return reduce(InvalidPixelCounts.add, frame_counts, InvalidPixelCounts())


def list_joint_axes(statistics: Iterable[GroupStatistics]) -> list[str]:
    return sorted({axis for group in statistics for axis in group.joint_axes})
