"""Figures 1 to 3: the choice of bin widths, and the convergence of the estimator."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.coring import CONVERGENT, PRINTED, PRIORS, log_derivative, optimum, prior_free
from experiments.paper.page import CsvCell, CsvTable, Section
from experiments.paper.raphan.common import (
    SAMPLE_COUNT,
    SNRS,
    convert_snr_to_sigma,
    create_panels,
    draw_samples,
)

_BIN_POWERS = {"(a) m = 0": 0, "(b) m = ∞": math.inf, "(c) m = 2": 2}
_BIN_RULES = {"printed rule": PRINTED, "corrected rule": CONVERGENT, "blend": None}
_SAMPLE_COUNTS = (100, 300, 1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000)
_TOTAL_SAMPLES_PER_COUNT, _MAX_TRIAL_COUNT = 8_000_000, 60


def build_figure_1() -> Section:
    samples = math.sqrt(2) * np.random.default_rng(0).standard_cauchy(SAMPLE_COUNT)
    return _build_log_derivative_section(
        "1", "Cauchy", samples, lambda y: -y / (1 + y**2 / 2), x_limit=30
    )


def build_figure_2() -> Section:
    samples = PRIORS["laplacian"].sample(SAMPLE_COUNT, np.random.default_rng(0))
    return _build_log_derivative_section(
        "2", "Laplacian", samples, lambda y: -np.sign(y), x_limit=8
    )


def _build_log_derivative_section(
    figure_number: str,
    density_name: str,
    samples: NDArray,
    true_log_derivative: Callable[[NDArray], NDArray],
    *,
    x_limit: float,
) -> Section:
    samples = np.sort(samples)
    figure, panels = create_panels(len(_BIN_POWERS))
    errors: list[list[CsvCell]] = []
    for axes, (title, power) in zip(panels, _BIN_POWERS.items(), strict=True):
        estimate = log_derivative(samples, bins=replace(PRINTED, power=power))
        axes.plot(samples, estimate, linewidth=1, label="estimate")
        axes.plot(samples, true_log_derivative(samples), "k--", linewidth=1, label="true")
        axes.set(title=title, xlabel="y", xlim=(-x_limit, x_limit), ylim=(-2, 2))
        errors.append([title, math.sqrt(np.mean((estimate - true_log_derivative(samples)) ** 2))])
    panels[0].set_ylabel("log-derivative")
    panels[0].legend()
    return Section(
        f"Raphan and Simoncelli, Figure {figure_number}: "
        f"the log-derivative of a {density_name} density",
        f"{SAMPLE_COUNT:,} samples, in bins with n·h^m constant and the same mean width: nearest "
        "neighbours (m = 0), one fixed width (m = ∞) and the paper's choice (m = 2). "
        "The printed eq. 28 and 30 lack the minus sign.",
        [CsvTable(f"raphan-figure-{figure_number}", ["Bins", "RMS error"], errors)],
        [figure],
    )


def compute_snr_gains(sample_count: int, seed: int) -> list[float]:
    """Return the dB gained over the noisy samples by the optimum, then by each bin rule."""
    prior = PRIORS["sparse"]
    sigma = convert_snr_to_sigma(SNRS[1], prior.variance)
    clean, noisy = draw_samples(prior, sample_count=sample_count, sigma=sigma, seed=seed)
    estimates = [
        optimum(noisy, sigma=sigma, prior=prior),
        *(prior_free(noisy, sigma=sigma, bins=rule) for rule in _BIN_RULES.values()),
    ]
    errors = [np.mean((estimate - clean) ** 2) for estimate in (noisy, *estimates)]
    return [10 * math.log10(errors[0] / error) for error in errors[1:]]


def build_figure_3(sample_counts: tuple[int, ...] = _SAMPLE_COUNTS) -> Section:
    trial_counts = [
        min(_TOTAL_SAMPLES_PER_COUNT // sample_count, _MAX_TRIAL_COUNT)
        for sample_count in sample_counts
    ]
    gains = [
        np.array([compute_snr_gains(sample_count, seed) for seed in range(trial_count)])
        for sample_count, trial_count in zip(sample_counts, trial_counts, strict=True)
    ]
    means = np.transpose([trial_gains.mean(axis=0) for trial_gains in gains])
    stds = np.transpose([trial_gains.std(axis=0) for trial_gains in gains])
    losses = means[0] - means[1:]
    figure, (*panels, summary_axes) = create_panels(len(_BIN_RULES) + 1)
    for column, (axes, rule_name) in enumerate(zip(panels, _BIN_RULES, strict=True), start=1):
        for index, label, color in ((0, "optimum", "grey"), (column, rule_name, f"C{column - 1}")):
            mean, std = means[index], stds[index]
            axes.semilogx(sample_counts, mean, color=color, label=label)
            axes.fill_between(sample_counts, mean - std, mean + std, color=color, alpha=0.2)
        axes.set(title=rule_name, xlabel="N", ylabel="improvement, dB", ylim=(0, 4))
        axes.legend(loc="lower right")
        summary_axes.loglog(sample_counts, losses[column - 1], "o-", label=rule_name)
    summary_axes.set(title="loss against the optimum", xlabel="N", ylabel="dB")
    summary_axes.legend()
    columns = ["N", "Trials", "Optimum's gain", *(f"Loss: {rule_name}" for rule_name in _BIN_RULES)]
    rows = list(zip(sample_counts, trial_counts, means[0], *losses, strict=True))
    return Section(
        "Raphan and Simoncelli, Figure 3: convergence to the optimum",
        f"The prior is exp(−|x|^0.5), at an SNR of {SNRS[1]} dB; shading is one standard "
        "deviation over trials. The printed rule, a mean width of 20·σ_Y·N^(−1/3), stops "
        "improving. The corrected rule is 2.8·σ_Y·N^(−1/7). The blend, our default, combines four "
        "widths that narrow at the corrected rate.",
        [CsvTable("raphan-figure-3", columns, rows, decimals=4)],
        [figure],
    )
