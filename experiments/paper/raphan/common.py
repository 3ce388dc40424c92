"""Shared helpers: the paper's printed results, seeded sampling and figure layout."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from denoise.coring import Prior
from experiments.paper.page import CsvCell

SNRS = (1.8, 4.8, 7.8, 10.8)  # the noise levels of both tables, in dB
SAMPLE_COUNT = 9_000  # the paper's number of samples


def read_printed_rows(name: str) -> list[list[float]]:
    """Read the paper's rows for the prior or image `name`: the noise in dB, then three results."""
    lines = Path(__file__).with_name("printed.csv").read_text(encoding="utf-8").splitlines()
    return [list(map(float, values)) for key, *values in csv.reader(lines) if key == name]


def make_comparison_columns(names: Iterable[str]) -> list[str]:
    return [f"{name}: {suffix}" for name in names for suffix in ("printed", "ours", "difference")]


def make_comparison_cells(
    printed_values: Sequence[float] | None, measured_values: Sequence[float]
) -> list[CsvCell]:
    if printed_values is None:
        return [cell for value in measured_values for cell in (None, value, None)]
    pairs = zip(printed_values, measured_values, strict=True)
    return [
        cell
        for printed_value, value in pairs
        for cell in (printed_value, value, value - printed_value)
    ]


def convert_snr_to_sigma(snr: float, variance: float) -> float:
    """Return the noise σ at which a signal of `variance` has an SNR of `snr` dB."""
    return (variance / 10 ** (snr / 10)) ** 0.5


def draw_samples(
    prior: Prior, *, sample_count: int, sigma: float, seed: int
) -> tuple[NDArray, NDArray]:
    """Draw clean samples, and return them without and with noise."""
    rng = np.random.default_rng(seed)
    clean = prior.sample(sample_count, rng)
    return clean, clean + sigma * rng.standard_normal(sample_count)


def create_panels(panel_count: int, *, panel_inches: float = 3.6) -> tuple[Figure, NDArray]:
    """Create a figure with one row of `panel_count` square axes."""
    figure = Figure(figsize=(panel_inches * panel_count, panel_inches), layout="constrained")
    return figure, figure.subplots(1, panel_count)
