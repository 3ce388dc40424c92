"""Render reports as one self-contained HTML page."""

import base64
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jinja2
import numpy as np

from denoise.core.escaping import escape_control_characters
from denoise.report import text
from denoise.report.blending import get_strengths
from denoise.report.model import NoiseSummary, Report
from denoise.report.page_limits import MAX_PAGE_BYTES
from denoise.report.preview_encoding import UNCERTAINTY_COLORS

_CURVE_POINT_COUNT = 32
_MAX_CHARTS = 8  # for one file
_PART_MARGIN_BYTES = 8  # for a line break, and the digits of the counts of parts
_COLOR_CHANNELS = ("red", "green", "blue")


class _Slider(NamedTuple):
    name: str  # "luma" or "chroma"
    value: float  # the run's total strength
    maximum: float  # above 1, the slider is fixed


class _Chart(NamedTuple):
    """Noise curves as SVG points by line colour, in a unit square whose top is `max_std`."""

    lines: dict[str, str]
    max_std: float


def render_page(
    reports: Sequence[Report], commands: Sequence[str] = (), max_bytes: int = MAX_PAGE_BYTES
) -> str:
    """Return HTML with a summary table, then each file's pictures, sliders and noise curves.

    `commands` repeat each report's run, but for its strengths. Files that don't fit in `max_bytes`
    lose their section, and then their row; failures and earlier files have priority.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("denoise.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_value,
    )
    environment.filters["base64"] = lambda image: base64.b64encode(image).decode()
    environment.globals.update(
        text=text,
        make_chart=_make_chart,
        max_charts=_MAX_CHARTS,
        uncertainty_colors=UNCERTAINTY_COLORS,
        list_sliders=_list_sliders,
    )
    template = environment.get_template("page.html")
    macros: Any = environment.get_template("page_parts.html").module
    commands = commands or [""] * len(reports)
    # One copy of a command that all files share, since it may name them all.
    shared_command = commands[0] if reports[1:] and len(set(commands)) == 1 else ""
    render_frame = partial(template.render, reports=reports, shared_command=shared_command)
    free_bytes = max_bytes - len(render_frame(rows={}, sections={}).encode())
    failed_indices = [index for index, report in enumerate(reports) if report.status == "failed"]
    other_indices = [index for index, report in enumerate(reports) if report.status != "failed"]

    def render_section(report: Report, number: int) -> str:
        return macros.render_section(report, number, "" if shared_command else commands[number - 1])

    rows: dict[int, str] = {}
    sections: dict[int, str] = {}
    for indices in (failed_indices, other_indices):
        for parts, render_part in ((rows, macros.render_row), (sections, render_section)):
            for index in indices:
                part = render_part(reports[index], index + 1)
                if (byte_count := len(part.encode()) + _PART_MARGIN_BYTES) > free_bytes:
                    break
                parts[index], free_bytes = part, free_bytes - byte_count
    return render_frame(rows=rows, sections=sections)


def _list_sliders(report: Report) -> list[_Slider]:
    """Return a slider for each component of which all previews know the strength."""
    if not report.options:
        return []
    sliders = []
    for name, value in get_strengths(report.options).items():
        limits = [item.strengths[name] for item in report.previews if name in item.strengths]
        sliders += [_Slider(name, value, min(limits))] if limits else []
    return sliders


def _escape_value(value: Any) -> Any:
    return (
        escape_control_characters(value)
        if type(value) is str and not value.isprintable()  # rendered markup is a subclass
        else value
    )


def _make_chart(summary: NoiseSummary) -> _Chart:
    x_positions, intensities = (
        np.linspace(0, 1, _CURVE_POINT_COUNT),
        np.linspace(*summary.intensity_range, _CURVE_POINT_COUNT),
    )
    names = _COLOR_CHANNELS if len(summary.model.curves) == len(_COLOR_CHANNELS) else ("grey",)
    curves = {name: summary.model.std(intensities, channel) for channel, name in enumerate(names)}
    max_std = 1.2 * max(stds.max() for stds in curves.values()) or 1.0
    lines = {
        name: " ".join(
            f"{x:.3f},{1 - y / max_std:.3f}" for x, y in zip(x_positions, stds, strict=True)
        )
        for name, stds in curves.items()
    }
    return _Chart(lines, float(max_std))
