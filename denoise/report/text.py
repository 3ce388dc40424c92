"""Format reports as text, for the terminal and the HTML page."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from denoise.core.escaping import escape_control_characters
from denoise.core.options import Options
from denoise.methods import METHODS, SERIES_METHOD_NAME
from denoise.noise.model import evaluate_curve
from denoise.report.model import NoiseSummary, Report, Score

_MIN_CORRELATION = 0.05  # smaller correlations are within the measurement error


def format_report(report: Report) -> str:
    """Return a heading that names the file, followed by one labelled line per entry."""
    heading = (report.input or "array") + (f" -> {report.output}" if report.output else "")
    lines = [
        heading,
        *(f"  {label:<7} {description}" for label, description in list_report_entries(report)),
    ]
    return "\n".join(map(escape_control_characters, lines))


def list_report_entries(report: Report) -> list[tuple[str, str]]:
    """Return (label, description) pairs, whose control characters are not yet escaped."""
    if report.status == "failed":
        return [("error", str(report.error))]
    entries = [("noise", describe_noise(noise_summary)) for noise_summary in report.noise_summaries]
    if report.status == "skipped":
        score = describe_score(report.score, report.noise_summaries)
        psnr_entries = [("PSNR", score)] if report.noise_summaries else []
        return [("skipped", "its output exists already"), *entries, *psnr_entries]
    entries.append(("time", f"{report.seconds:.2f} s"))
    if report.options:
        entries = [("method", describe_method(report.options, report.is_series)), *entries]
        entries.append(("PSNR", describe_score(report.score, report.noise_summaries)))
    elif report.score.before_estimate is not None:
        entries.append(("PSNR", _describe_input(report.score)))
    return entries + [("note", note) for note in report.notes]


def format_summary(reports: Sequence[Report]) -> str:
    """Return the number of reports with each status, such as "2 done, 1 failed"."""
    counts = Counter(report.status for report in reports)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def describe_method(options: Options, is_series: bool = False) -> str:
    """Describe the method, its effort and any other option that differs from its default."""
    has_efforts = METHODS[options.method].supports_effort and not is_series
    parts = [
        SERIES_METHOD_NAME if is_series else options.method,
        *[f"{options.effort} effort"] * has_efforts,
    ]
    for field in fields(options):
        value = getattr(options, field.name)
        if value != field.default and field.name not in ("method", "effort", "oracle"):
            name = field.name.replace("_", " ")
            parts.append(name if value is True else f"{name} {value}")
    if options.oracle:
        parts.append("ORACLE: tuned on the clean image, so the PSNR is unattainable without it")
    return ", ".join(parts)


def describe_noise(noise_summary: NoiseSummary) -> str:
    """Describe the model's terms, or its curve at three intensities, and its source."""
    model = noise_summary.model
    if model.terms is None:
        intensities = sorted({*noise_summary.intensity_range, noise_summary.median_intensity})
        points = (
            f"{format_number(model.std(intensity))} at intensity {format_number(intensity)}"
            for intensity in intensities
        )
        parts = ["sigma " + ", ".join(points)]
    else:
        digits = 10 if model.uncertainty is None and not model.scale_map else 4
        terms = {name: value for name, value in asdict(model.terms).items() if value}
        parts = [
            ", ".join(f"{name} {format_number(value, digits)}" for name, value in terms.items())
            or "none"
        ]
    if len(model.curves) > 1 and model.terms is None:
        stds = (
            evaluate_curve(curve, noise_summary.median_intensity)
            for curve in dict.fromkeys(model.curves)
        )
        parts.append("by channel " + " / ".join(f"{format_number(std)}" for std in stds))
    if abs(noise_summary.correlation) >= _MIN_CORRELATION:
        parts.append(f"neighbours correlate by {noise_summary.correlation:.2f}")
    for factor_range, label in (
        (noise_summary.scale_map_range, "across the frame"),
        (noise_summary.frame_factor_range, "by frame"),
    ):
        parts += (
            [f"times {factor_range[0]:.2g} to {factor_range[1]:.2g} {label}"]
            if factor_range
            else []
        )
    for std, direction in zip(model.banding_stds, ("rows", "columns"), strict=True):
        parts += [f"offsets of {format_number(std)} between {direction}"] if std else []
    for label, length in model.correlation_lengths:
        parts.append(f"shared by up to {length} frames along {label}")
    if fraction := model.fixed_pattern_fraction:
        parts.append(f"{fraction:.0%} of its variance is a fixed pattern")
    parts += ["in pixels that were repeated"] if model.has_repeated_pixels else []
    name = f"{noise_summary.name}: " if noise_summary.name else ""
    uncertainty_text = (
        f", standard error {model.uncertainty:.1%}"
        if model.uncertainty and noise_summary.std
        else ""
    )
    return f"{name}{'; '.join(parts)} ({noise_summary.source}{uncertainty_text})"


def describe_score(score: Score, noise_summaries: Sequence[NoiseSummary]) -> str:
    """Describe the PSNR, and whether it is exact or estimated."""
    if score.before is not None and score.after is not None:
        change = f"{format_decibels(score.before)} before, {format_decibels(score.after)} after"
        return f"{change} (exact; peak {format_number(score.peak or 0, 6)})"
    if score.estimate is None or score.interval is None:
        return f"{_describe_input(score)}; no PSNR for the result: {score.withheld_reason}"
    low, high = score.interval
    caveat = " if the stated noise is right"
    if score.rests_on_measured_noise:
        caveat = ", by the measured noise, which contradicts the stated noise"
    elif noise_summaries[0].source == "measured":
        caveat = ", allowing for the error of the measured noise"
    after = f"about {format_decibels(score.estimate)} after"
    if score.selected_estimate is not None:
        after += f", {format_decibels(score.selected_estimate)} inside the mask"
    return (
        f"{_describe_input(score)}, {after} (estimate{' for the sequence' * score.is_sequence_mean}"
        f"; interval {low:.2f} to {format_decibels(high)}{caveat}; peak "
        f"{format_number(score.peak or 0, 6)})"
    )


def _describe_input(score: Score) -> str:
    if score.before_estimate is None:
        return "not estimated, since the input's range is unknown"
    if math.isinf(score.before_estimate):
        return "the input has no noise"
    return f"about {score.before_estimate:.1f} dB before"


def format_number(value: Any, digits: int = 3) -> str:
    """Format `value` with `digits` significant figures, or as an integer if it has more digits."""
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def format_decibels(psnr: float) -> str:
    return f"{psnr:.2f} dB" if math.isfinite(psnr) else "infinite"
