"""Compute a file's PSNR over all channels and frames: exactly, or by an estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.frame import ValueRange
from denoise.core.image import Image
from denoise.core.options import Options
from denoise.core.psnr import compute_psnr, sum_squared_error
from denoise.noise.model import NoiseModel
from denoise.pipeline import risk
from denoise.pipeline.analysis import AnalyzedImage
from denoise.pipeline.risk import TileRisk
from denoise.pipeline.statistics import GroupStatistics, sum_invalid_counts
from denoise.pipeline.uncertainty.unselected import UnselectedError, estimate_unselected_error
from denoise.report.model import NoiseSummary, Score


def get_declared_peak(images: Sequence[Image], references: Sequence[Image]) -> float | None:
    """Return the largest declared peak, or None if an image and its reference both lack one."""
    peaks = [
        image.encoding.peak or reference.encoding.peak or 0
        for image, reference in zip(images, references, strict=True)
    ]
    return max(peaks) if all(peaks) else None


def _compute_range_width(ranges: Sequence[tuple[float, float]]) -> float | None:
    width = max(high for _, high in ranges) - min(low for low, _ in ranges)
    return width if width > 0 else None


def estimate_input_psnr(
    summaries: Sequence[NoiseSummary], groups: Sequence[Image], peak: float | None
) -> tuple[float | None, float | None]:
    """Return (peak, input PSNR in dB) from the noise variance, or (None, None) without a peak.

    `peak` defaults to the range of the local intensities.
    """
    peak = peak or max(summary.intensity_range[1] for summary in summaries) - min(
        summary.intensity_range[0] for summary in summaries
    )
    sample_counts = [group.plane_count * math.prod(group.plane_shape) for group in groups]
    return (
        (
            peak,
            compute_psnr(
                float(
                    np.average([summary.variance for summary in summaries], weights=sample_counts)
                ),
                peak,
            ),
        )
        if peak
        else (None, None)
    )


def compute_exact_score(
    analyses: Sequence[AnalyzedImage],
    references: Sequence[Image],
    written_images: Sequence[Image],
    peak: float | None,
) -> Score:
    """Return the PSNR before and after denoising, over samples valid in both input and reference.

    `peak` defaults to the value range of `references`.
    """
    totals, clean_range = np.zeros((2, 2)), ValueRange()
    for analysis, *counterparts in zip(analyses, references, written_images, strict=True):
        for groups in zip(analysis.groups, *map(analysis.split_groups, counterparts), strict=True):
            for frame_index in range(groups[0].plane_count):
                noisy, clean, result = (group.read_frame(frame_index) for group in groups)
                masks = [
                    mask
                    for mask in (clean.find_missing(), noisy.find_missing())
                    if mask is not None
                ]
                missing = np.logical_or.reduce(masks) if masks else None
                totals += [
                    sum_squared_error(frame.pixels, clean.pixels, missing)
                    for frame in (noisy, result)
                ]
                if peak is None:
                    clean_range.include(clean)
    peak = peak or _compute_range_width([(clean_range.low, clean_range.high)])
    if not totals[0, 1]:
        return Score(withheld_reason="the image and its reference have no valid pixel in common")
    if peak is None:
        return Score(withheld_reason="the clean image is constant, so it has no peak; give `peak`")
    before, after = (
        compute_psnr(error_sum / sample_count, peak) for error_sum, sample_count in totals
    )
    return Score(peak=peak, before=before, after=after)


class _GroupContext(NamedTuple):
    noise: NoiseModel  # the best knowledge of the input's noise
    step: float  # of the output's quantization; 0 for floats
    unselected: UnselectedError | None  # None without a mask


@dataclass(frozen=True)
class ScoreEstimator:
    """Estimates the PSNR from a run's statistics. It reads no pixels, so it can outlive a file."""

    groups: Sequence[_GroupContext]
    peak: float | None  # the value range of the result by default
    repairs_outliers: bool
    rests_on_measured_noise: bool

    @classmethod
    def from_analyses(
        cls,
        analyses: Sequence[AnalyzedImage],
        measured_models: Sequence[NoiseModel | None],
        encodings: Sequence[SampleEncoding],
        options: Options,
        peak: float | None,
    ) -> ScoreEstimator:
        """Return the estimator for results in `encodings`; see `builder.list_measured_models`."""
        groups: list[_GroupContext] = []
        for analysis, encoding in zip(analyses, encodings, strict=True):
            selections = analysis.list_selections()
            for index, stated_noise in enumerate(analysis.noise_models):
                noise, unselected = measured_models[len(groups)] or stated_noise, None
                if selections:
                    is_magnitude = index in analysis.series and analysis.series[index].is_magnitude
                    unselected = estimate_unselected_error(
                        selections[index], noise, is_magnitude=is_magnitude
                    )
                groups.append(_GroupContext(noise, encoding.step or 0, unselected))
        return cls(groups, peak, options.hot_pixels, any(measured_models))

    def estimate_score(self, statistics: Sequence[GroupStatistics]) -> Score:
        """Return the estimated PSNR of the whole result, including its quantization error.

        Channel groups are pooled by mean squared error, and so are their interval bounds. Groups in
        which no noise was found have zero error. The estimate takes outliers for image content; the
        interval allows for their being defects.
        """
        peak = self.peak or _compute_range_width([group.result_range for group in statistics])
        if peak is None:
            return Score(withheld_reason="the result is constant, so it has no peak; give `peak`")
        if all(group.noise.is_zero for group in self.groups) and not self.rests_on_measured_noise:
            return Score(peak=peak, withheld_reason="the image has no noise")
        selected_rows, unselected_rows = [], []
        for context, group in zip(self.groups, statistics, strict=True):
            count = group.frame_sample_count * len(group.frame_counts)
            errors = _compute_relative_errors(group.risks, peak)
            if errors.any():
                errors += (context.step / peak) ** 2 / 12
                if not self.repairs_outliers:  # an isolated invalid sample may be off by the peak
                    errors[1] += sum_invalid_counts([group]).isolated / count
            fraction = context.unselected.fraction if context.unselected else 0
            selected_rows.append((count * (1 - fraction), *errors))
            if context.unselected:
                errors = _compute_relative_errors([TileRisk(1, context.unselected.modeled)], peak)
                unselected_rows.append((count * fraction, *errors))
        if (psnrs := _pool_psnrs(selected_rows + unselected_rows)) is None:
            return Score(peak=peak, withheld_reason="no valid sample has a finite error")
        selected_psnrs = _pool_psnrs(selected_rows) if unselected_rows else None
        return Score(
            peak=peak,
            estimate=psnrs[0],
            interval=(psnrs[1], psnrs[2]),
            selected_estimate=selected_psnrs[0] if selected_psnrs else None,
            rests_on_measured_noise=self.rests_on_measured_noise,
        )


def _compute_relative_errors(risks: Sequence[TileRisk], peak: float) -> NDArray:
    """Return the mean squared error and its upper and lower bounds, divided by `peak`²."""
    if (error := risk.estimate_error(risks)) is None:
        return np.zeros(3)
    return np.array([error.mse, error.high, error.low]) / peak / peak


def _pool_psnrs(rows: Sequence[tuple[float, ...]]) -> list[float] | None:
    """Return the PSNRs of rows of (count, relative errors...), or None unless they are finite."""
    counts, errors = np.array(rows)[:, 0], np.array(rows)[:, 1:]
    if not (np.isfinite(errors).all() and (counts @ errors).all()):
        return None
    return [compute_psnr(error, 1) for error in counts @ errors / counts.sum()]


def merge_input_estimate(score: Score, input_score: Score) -> Score:
    """Return `score` with the `before_estimate` of `input_score`, converted to the same peak."""
    peak, before_estimate = score.peak or input_score.peak, input_score.before_estimate
    if peak and input_score.peak and before_estimate is not None:
        before_estimate += 20 * math.log10(peak / input_score.peak)
    return replace(score, peak=peak, before_estimate=before_estimate)
