"""The modified risk estimate against the true risk, as printed and as corrected."""

from itertools import product

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from denoise.hirakawa import Transform, exact_risk, pointwise_risk, soft_threshold
from denoise.transforms.blocks import TRANSFORM_KINDS
from experiments.paper.images import crop_central_square, split_into_blocks
from experiments.paper.page import CsvCell, CsvTable, Section

MEAN_COUNTS = (1, 5, 50)  # per pixel
THRESHOLDS = (0.5, 1.0, 1.5, 2.0, 3.0)  # in standard deviations of a block's coefficients
BLOCK_SIZE = 8
RISK_LABELS = ("true", "printed 2/N", "corrected 2N", "exact")
LINE_STYLES = ("k-", "C3s:", "C0^--", "C2o")


def compute_relative_risks(
    clean: NDArray, counts: NDArray, transform_kind: str, threshold: float
) -> NDArray:
    """Return a soft threshold's risk for each of RISK_LABELS, relative to that of `counts`."""
    transform = Transform(transform_kind, (BLOCK_SIZE, BLOCK_SIZE))
    is_detail = transform.unflatten(np.arange(transform.size) > 0)
    thresholds = threshold * np.sqrt(clean.sum(axis=(1, 2), keepdims=True)) * is_detail
    noisy_coefficients = transform.forward(counts)
    shrinkage = soft_threshold(noisy_coefficients, thresholds)
    risk_terms = pointwise_risk(noisy_coefficients, shrinkage, transform)
    totals = [
        np.abs(noisy_coefficients + shrinkage.change - transform.forward(clean)) ** 2,
        risk_terms.change + risk_terms.noise + risk_terms.divergence / transform.size**2,
        risk_terms.total,
        exact_risk(
            noisy_coefficients,
            lambda coefficients: soft_threshold(coefficients, thresholds).change,
            transform,
        ).total,
    ]
    return np.array([total.sum() for total in totals]) / (transform.size * clean.sum())


def build_section(image_name: str, image: NDArray) -> Section:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    panels = figure.subplots(len(TRANSFORM_KINDS), len(MEAN_COUNTS), sharex=True, sharey=True)
    rows: list[list[CsvCell]] = []
    blocks, biases = (
        split_into_blocks(np.maximum(crop_central_square(image, 384), 1), BLOCK_SIZE),
        [],
    )
    for (transform_kind, mean_count), axes in zip(
        product(TRANSFORM_KINDS, MEAN_COUNTS), panels.flat, strict=True
    ):
        clean = blocks * mean_count / blocks.mean()
        counts = np.random.default_rng(mean_count).poisson(clean)
        curves = np.array(
            [
                compute_relative_risks(clean, counts, transform_kind, threshold)
                for threshold in THRESHOLDS
            ]
        )
        rows += [
            [transform_kind, mean_count, threshold, *row]
            for threshold, row in zip(THRESHOLDS, curves, strict=True)
        ]
        biases.append(curves[:, 1:] - curves[:, :1])
        for curve, style, label in zip(curves.T, LINE_STYLES, RISK_LABELS, strict=True):
            axes.plot(THRESHOLDS, curve, style, label=label)
        axes.set(
            title=f"{transform_kind}, mean count {mean_count}",
            xlabel="threshold / σ",
            ylabel="relative risk",
        )
        axes.label_outer()
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    printed_error, corrected_error, exact_error = np.abs(biases).max(axis=(0, 1))
    text = (
        f"Soft thresholds on the {BLOCK_SIZE}×{BLOCK_SIZE} blocks of {image_name}, with one "
        "Poisson draw. Each risk is divided by that of the noisy counts. "
        "Corollary 4.2 prints 2/N where 2N is right. The exact estimate removes a photon where "
        "the corollary takes a derivative.\n\n"
        f"The largest errors are {printed_error:.3f} as printed, {corrected_error:.3f} when "
        f"corrected, and {exact_error:.3f} for the exact estimate, whose error is that of the one "
        "draw. As printed, the risk only rises with the threshold, so it would choose to leave the "
        "noise in."
    )
    table = CsvTable(
        "hirakawa-risk", ["transform", "mean count", "threshold / σ", *RISK_LABELS], rows
    )
    return Section("Hirakawa: estimated against true risk", text, [table], [figure])
