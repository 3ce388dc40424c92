"""Figures 4 and 5 and Table 1: the estimators on samples from four known priors."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from denoise import coring
from denoise.coring import PRIORS
from experiments.paper.page import CsvCell, CsvTable, Section
from experiments.paper.raphan import common
from experiments.paper.raphan.common import (
    SAMPLE_COUNT,
    SNRS,
    convert_snr_to_sigma,
    create_panels,
    draw_samples,
)

_PRIOR_NAMES = ("laplacian", "shifted", "bimodal", "asymmetric")
_SEED_COUNTS = {SAMPLE_COUNT: 100, 10 * SAMPLE_COUNT: 16}  # by sample count
_FLAT_TOPPED_LIMITS = coring.FitLimits(max_exponent=20)  # needed for the printed bimodal row


def _build_estimators(prior_name: str) -> dict[str, Callable[..., NDArray]]:
    limits = _FLAT_TOPPED_LIMITS if prior_name == "bimodal" else coring.FitLimits()
    return {
        "Opt": partial(coring.optimum, prior=PRIORS[prior_name]),
        "GGD": partial(coring.generalised_gaussian, limits=limits),
        "Prior-free": partial(coring.prior_free, bins=coring.PRINTED),
        "Blend": coring.prior_free,
    }


def _make_value_grid(prior_name: str) -> NDArray:
    """Return a grid of 3.5 standard deviations on each side of the prior's mean."""
    prior = PRIORS[prior_name]
    return prior.mean + prior.variance**0.5 * np.linspace(-3.5, 3.5, 1001)


def build_figure_4() -> Section:
    figure, panels = create_panels(len(_PRIOR_NAMES))
    for axes, prior_name in zip(panels, _PRIOR_NAMES, strict=True):
        axes.plot(
            _make_value_grid(prior_name), PRIORS[prior_name].density(_make_value_grid(prior_name))
        )
        axes.set(title=prior_name, xlabel="x", ylabel="density")
    return Section(
        "Raphan and Simoncelli, Figure 4: the priors",
        "The paper doesn't print their parameters. These fit its Table 1: a Laplacian of unit "
        "scale; the same moved by 5; two at ±5; and exponents 0.392 and 1.5, with scales 1 and 11.",
        figures=[figure],
    )


def build_figure_5() -> Section:
    figure, panels = create_panels(len(_PRIOR_NAMES))
    for axes, prior_name in zip(panels, _PRIOR_NAMES, strict=True):
        sigma = convert_snr_to_sigma(SNRS[1], PRIORS[prior_name].variance)
        noisy = np.sort(
            draw_samples(PRIORS[prior_name], sample_count=SAMPLE_COUNT, sigma=sigma, seed=0)[1]
        )
        axes.plot(noisy, noisy, ":", color="grey")
        styles = ("k-", "C1--", "C0-", "C2-.")
        for (label, estimator), style in zip(
            _build_estimators(prior_name).items(), styles, strict=True
        ):
            axes.plot(noisy, estimator(noisy, sigma=sigma), style, linewidth=1, label=label)
        axis_limits = _make_value_grid(prior_name)[[0, -1]]
        axes.set(
            title=prior_name, xlabel="y", ylabel="estimate", xlim=axis_limits, ylim=axis_limits
        )
    panels[0].legend()
    return Section(
        "Raphan and Simoncelli, Figure 5: coring functions",
        f"Learned from {SAMPLE_COUNT:,} samples at an SNR of {SNRS[1]} dB. The identity is dotted.",
        figures=[figure],
    )


def compute_denoised_snrs(
    prior_name: str, snr: float, *, sample_count: int, seed_count: int
) -> list[float]:
    """Return the prior's variance over each estimator's mean squared error, in dB."""
    prior = PRIORS[prior_name]
    sigma = convert_snr_to_sigma(snr, prior.variance)
    draws = [
        draw_samples(prior, sample_count=sample_count, sigma=sigma, seed=seed)
        for seed in range(seed_count)
    ]
    errors = [
        np.mean([(estimator(noisy, sigma=sigma) - clean) ** 2 for clean, noisy in draws])
        for estimator in _build_estimators(prior_name).values()
    ]
    return list(10 * np.log10(prior.variance / np.array(errors)))


def build_table_1(seed_counts: dict[int, int] = _SEED_COUNTS) -> Section:
    return Section(
        "Raphan and Simoncelli, Table 1: denoised SNR, in dB",
        "Errors are averaged over "
        + ", then ".join(
            f"{seed_count} draws of {sample_count:,}"
            for sample_count, seed_count in seed_counts.items()
        )
        + ". The paper states 9,000, but its gaps to the optimum are those of about 90,000. "
        "Prior-free is the paper's own estimator, with the printed bin rule. Blend is this "
        "program's default, which combines four bin rules. A loss is the gap to the optimum.",
        [
            _build_snr_table(sample_count, seed_count)
            for sample_count, seed_count in seed_counts.items()
        ],
    )


def _build_snr_table(sample_count: int, seed_count: int) -> CsvTable:
    rows: list[list[CsvCell]] = []
    for prior_name in _PRIOR_NAMES:
        for snr, *printed_snrs in common.read_printed_rows(prior_name):
            *measured_snrs, blend_snr = compute_denoised_snrs(
                prior_name, snr, sample_count=sample_count, seed_count=seed_count
            )
            losses = (
                printed_snrs[0] - printed_snrs[2],
                measured_snrs[0] - measured_snrs[2],
                measured_snrs[0] - blend_snr,
            )
            rows.append(
                [
                    prior_name,
                    sample_count,
                    snr,
                    *common.make_comparison_cells(printed_snrs, measured_snrs),
                    blend_snr,
                    *losses,
                ]
            )
    comparison_columns = common.make_comparison_columns(["Opt", "GGD", "Prior-free"])
    loss_columns = ["Loss: printed", "Loss: prior-free", "Loss: blend"]
    columns = ["Prior", "N", "Noise SNR", *comparison_columns, "Blend", *loss_columns]
    return CsvTable(f"raphan-table-1-n{sample_count}", columns, rows)
