"""The sections and tables of the results page, and their HTML and CSV output."""

import base64
import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

GrayImages = Mapping[str, NDArray[np.float64]]  # clean grayscale images, 0..255, by file stem
type CsvCell = str | int | float | None  # None is shown as a dash


@dataclass(frozen=True)
class CsvTable:
    """A table that is shown on the page and saved as `name`.csv, with floats rounded in both."""

    name: str
    columns: Sequence[str]
    rows: Sequence[Sequence[CsvCell]]
    decimals: int = 3

    def format_cells(self) -> list[list[str]]:
        return [[self._format_cell(cell) for cell in row] for row in self.rows]

    def _format_cell(self, cell: CsvCell) -> str:
        if isinstance(cell, float | np.floating):
            return f"{cell:z.{self.decimals}f}"
        return "" if cell is None else str(cell)


@dataclass(frozen=True)
class Section:
    """A heading, plain text in which a blank line ends a paragraph, then figures and tables."""

    heading: str
    text: str
    tables: Sequence[CsvTable] = ()
    figures: Sequence[Figure] = ()


def write_page(sections: Sequence[Section], output_directory: Path) -> Path:
    """Write a CSV file per table and index.html, which embeds the figures; return the latter."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for table in (table for section in sections for table in section.tables):
        with (output_directory / f"{table.name}.csv").open(
            "w", newline="", encoding="utf-8"
        ) as file:
            csv.writer(file).writerows([table.columns, *table.format_cells()])
    template_source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    html = jinja2.Template(template_source, autoescape=True).render(
        sections=sections, encode_png=_encode_base64_png
    )
    page_path = output_directory / "index.html"
    page_path.write_text(html, encoding="utf-8")
    return page_path


def _encode_base64_png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return base64.b64encode(buffer.getvalue()).decode()
