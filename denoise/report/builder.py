"""Build the report of a file or an array: before denoising, and then from its statistics."""

from collections.abc import Sequence
from dataclasses import replace

from denoise.core.encoding import SampleEncoding
from denoise.core.options import Options
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.model import NoiseModel
from denoise.pipeline.analysis import AnalyzedImage
from denoise.pipeline.statistics import GroupStatistics, list_joint_axes, sum_invalid_counts
from denoise.report import metrics, notes
from denoise.report.model import NoiseSource, Report, Score
from denoise.report.summary import summarize_noise


def start_report(
    analyses: Sequence[AnalyzedImage],
    input_encodings: Sequence[SampleEncoding],
    source: NoiseSource,
    thread_pool: ThreadPool,
    *,
    peak: float | None,
    no_estimate_reason: str | None,
    is_file: bool = False,
    is_frame: bool = False,
) -> Report:
    """Return a report on the noise of `analyses`, with the input's estimated PSNR.

    Its `score.withheld_reason` is `no_estimate_reason`. `peak` is None if the input declares none.
    `is_frame` marks one file of a sequence.
    """
    summaries, groups = [], []
    for analysis, encoding in zip(analyses, input_encodings, strict=True):
        groups += analysis.groups
        summaries += [
            summarize_noise(
                group,
                noise,
                "stated" if analysis.source.noise_map and noise.uncertainty is None else source,
                thread_pool,
                quantization_step=encoding.step,
                # A stack's noise is slow to measure, so it gets only the quick check.
                always_estimate=no_estimate_reason is None
                and group.plane_count == 1
                and not is_frame,
            )
            for group, noise in zip(analysis.groups, analysis.noise_models, strict=True)
        ]
    mismatches = (notes.describe_noise_mismatch(summary, is_file=is_file) for summary in summaries)
    report_notes: list[str] = [*filter(None, mismatches)]
    for analysis in analyses:
        report_notes += notes.generate_noise_map_notes(analysis)
        report_notes += notes.generate_noise_notes(analysis, source)
    input_peak, input_psnr = metrics.estimate_input_psnr(summaries, groups, peak)
    score = Score(
        peak=input_peak,
        before_estimate=input_psnr,
        withheld_reason=no_estimate_reason,
    )
    return Report(noise_summaries=tuple(summaries), score=score, notes=tuple(report_notes))


def list_measured_models(report: Report) -> list[NoiseModel | None]:
    """Return each channel group's measured noise if it contradicts the stated noise, else None."""
    return list(map(notes.get_contradicting_model, report.noise_summaries))


def add_score(report: Report, score: Score) -> Report:
    """Return `report` with the result's `score`, and the input's estimate for the same peak."""
    return replace(report, score=metrics.merge_input_estimate(score, report.score))


def add_statistics(
    report: Report,
    analyses: Sequence[AnalyzedImage],
    statistics: Sequence[GroupStatistics],
    options: Options,
) -> Report:
    """Return `report` with the counts and notes of a finished run."""
    counts = sum_invalid_counts(statistics)
    return replace(
        report,
        options=options,
        is_series=any(analysis.series for analysis in analyses),
        flagged=counts.invalid,
        outliers=counts.outliers,
        joint_axes="".join(list_joint_axes(statistics)),
        notes=(*report.notes, *notes.generate_run_notes(analyses, statistics, options)),
    )
