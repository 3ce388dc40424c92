"""Machine-readable reports: one JSON line or CSV row per file."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from denoise import __version__
from denoise.core.escaping import escape_control_characters
from denoise.methods import SERIES_METHOD_NAME
from denoise.noise.model import ParametricNoiseCurve
from denoise.report.model import NoiseSummary, Report

_CURVE_POINT_COUNT = 9
_FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet evaluates cells with these prefixes
_TERM_NAMES = [term.name for term in fields(ParametricNoiseCurve)]


def make_record(report: Report) -> dict[str, Any]:
    """Return `report` as JSON values. Every record has the same keys."""
    noise_records = [_make_noise_record(summary) for summary in report.noise_summaries]
    return _make_flat_record(report) | {"noise": noise_records}


def format_csv_table(reports: Sequence[Report]) -> str:
    """Return CSV with a header and one row per report. The columns are the flat JSON keys."""
    rows = [_make_csv_row(report) for report in reports]
    table = io.StringIO()
    writer = csv.DictWriter(table, list(rows[0]), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(rows)
    return table.getvalue()


def _make_flat_record(report: Report) -> dict[str, Any]:
    options, score = report.options, report.score
    single_summary = report.noise_summaries[0] if len(report.noise_summaries) == 1 else None
    interval = [_get_finite_or_none(bound) for bound in score.interval] if score.interval else None
    return {
        "input": report.input,
        "output": report.output,
        "status": report.status,
        "method": options and (SERIES_METHOD_NAME if report.is_series else options.method),
        "effort": None if report.is_series else options and options.effort,
        "oracle": options and options.oracle,
        "seconds": round(report.seconds, 4),
        "psnr": _get_finite_or_none(score.after),
        "psnr_before": _get_finite_or_none(score.before),
        "psnr_before_estimate": _get_finite_or_none(score.before_estimate),
        "psnr_estimate": _get_finite_or_none(score.estimate),
        "psnr_interval": interval,
        "psnr_withheld": "the result equals the reference"
        if score.after == math.inf
        else score.withheld_reason,
        "peak": _get_finite_or_none(score.peak),
        "noise_source": report.noise_summaries[0].source if report.noise_summaries else None,
        "noise_std": single_summary and single_summary.std,
        **_get_curve_terms(single_summary),
        "flagged": report.flagged,
        "outliers": report.outliers,
        "joint_axes": report.joint_axes,
        "notes": list(report.notes),
        "error": report.error,
        "version": __version__,
    }


def _get_curve_terms(summary: NoiseSummary | None) -> dict[str, float | None]:
    terms = summary.model.terms if summary else None
    if terms is None:
        return dict.fromkeys(_TERM_NAMES)
    return {name: float(value) for name, value in asdict(terms).items()}


def _make_noise_record(summary: NoiseSummary) -> dict[str, Any]:
    intensities = np.linspace(*summary.intensity_range, _CURVE_POINT_COUNT)
    channels = range(len(summary.model.curves))
    return {
        "picture": summary.name,
        **_get_curve_terms(summary),
        "level": summary.median_intensity,
        "std": summary.std,
        "correlation": summary.correlation,
        "uncertainty": _get_finite_or_none(summary.model.uncertainty),
        "measured_over_stated": _get_finite_or_none(summary.measured_over_stated),
        "field_range": summary.scale_map_range,
        "frame_range": summary.frame_factor_range,
        "stripes": summary.model.banding_stds,
        "curve_levels": intensities.tolist(),
        "curve_stds": [summary.model.std(intensities, channel).tolist() for channel in channels],
    }


def _make_csv_row(report: Report) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in _make_flat_record(report).items():
        if name == "psnr_interval":
            row["psnr_low"], row["psnr_high"] = value or (None, None)
        else:
            row[name] = _escape_cell("; ".join(value) if name == "notes" else value)
    return row


def _escape_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return "'" + text if text.lstrip().startswith(_FORMULA_PREFIXES) else text


def _get_finite_or_none(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
