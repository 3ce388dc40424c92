"""The error of the Taylor series of M(x), relative to the exact matrix."""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from denoise.hirakawa import Transform, TransformNoise
from experiments.paper.images import crop_central_square, split_into_blocks
from experiments.paper.page import CsvTable, Section

ORDERS = (0, 1, 2, 3, 4, 6, 8, 12, 16)
BLOCK_SIZES = (8, 16)
PERCENTILES = (50, 90, 99)


def compute_relative_errors(blocks: NDArray, order: int) -> NDArray:
    """Compute each block's ‖M_K − M‖ / ‖M‖ in the Frobenius norm, from the eigenvalues."""
    transform = Transform("hadamard", blocks.shape[1:])
    series_stds = TransformNoise(transform, np.sqrt, order).sample_std(transform.forward(blocks))
    return np.sqrt(
        ((series_stds - np.sqrt(blocks)) ** 2).sum(axis=(1, 2)) / blocks.sum(axis=(1, 2))
    )


def build_section(image_name: str, image: NDArray) -> Section:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    columns, divergent_fractions = [], []
    for block_size, axes in zip(
        BLOCK_SIZES, figure.subplots(1, len(BLOCK_SIZES), sharey=True), strict=True
    ):
        blocks = split_into_blocks(np.maximum(crop_central_square(image, 512), 1), block_size)
        errors = np.percentile(
            [compute_relative_errors(blocks, order) for order in ORDERS], PERCENTILES, axis=1
        )
        columns += list(errors)
        divergent_fractions.append(np.mean(blocks.max(axis=(1, 2)) > 2 * blocks.mean(axis=(1, 2))))
        axes.semilogy(
            ORDERS,
            errors.T,
            "o-",
            label=[f"{percentile}th percentile" for percentile in PERCENTILES],
        )
        axes.set(
            title=f"{block_size}×{block_size} blocks",
            xlabel="order K",
            ylabel="relative error of M(x)",
        )
        axes.legend()
    table = CsvTable(
        "hirakawa-taylor-error",
        [
            "K",
            *(
                f"{block_size}×{block_size}, {percentile}th percentile"
                for block_size in BLOCK_SIZES
                for percentile in PERCENTILES
            ),
        ],
        [
            [order, *(f"{error:.1e}" for error in errors)]
            for order, errors in zip(ORDERS, np.transpose(columns), strict=True)
        ],
    )
    text = (
        f"The error of M(x) for h = √f, over the blocks of {image_name}, relative to the exact "
        "matrix in Frobenius' norm. It is the same for Walsh-Hadamard and Fourier, and at every "
        "peak.\n\n"
        "The series converges only where no pixel exceeds twice its block's mean. That fails in "
        f"{divergent_fractions[0]:.1%} of the 8×8 blocks and {divergent_fractions[1]:.1%} of the "
        "16×16 blocks, and there a high order is worse than a low one. The exact matrix costs no "
        "more to apply."
    )
    return Section("Hirakawa: the error of M(x) against the order K", text, [table], [figure])
