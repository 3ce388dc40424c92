"""Simulated magnetic resonance series, and the measurements that are made on them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

BLOCK_LENGTH = 10  # volumes of rest, and then of the task
RESPONSE_SIDE, RESPONSE_SPACING = 2, 8  # voxels
SIGNIFICANCE = 0.001


class FunctionalSeries(NamedTuple):
    clean: NDArray  # (repeats, depth, height, width)
    design: NDArray  # (repeats,): 1 during the task, and otherwise 0
    is_active: NDArray  # (depth, height, width)


def add_rician_noise(clean: NDArray, sigma: float | NDArray, seed: int = 0) -> NDArray:
    real, imaginary = sigma * np.random.default_rng(seed).standard_normal((2, *clean.shape))
    return np.hypot(clean + real, imaginary).astype(np.float32)


def simulate_functional_series(
    anatomy: NDArray, is_tissue: NDArray, response: float, repeat_count: int = 120
) -> FunctionalSeries:
    """Return `anatomy` with a block response of the relative size `response` in small cubes."""
    design = (np.arange(repeat_count) // BLOCK_LENGTH % 2).astype(float)
    is_on_grid = (np.indices(anatomy.shape) - 3) % RESPONSE_SPACING < RESPONSE_SIDE
    is_active = is_on_grid.all(axis=0) & is_tissue
    return FunctionalSeries(
        anatomy * (1 + response * np.multiply.outer(design, is_active)), design, is_active
    )


def detect_activation(series: NDArray, design: NDArray) -> tuple[NDArray, NDArray]:
    """Return where a one-sided t-test finds a response to `design`, and its amplitude."""
    task, rest = series[design > 0].astype(float), series[design == 0].astype(float)
    p_values = stats.ttest_ind(task, rest, alternative="greater").pvalue
    return p_values < SIGNIFICANCE, task.mean(axis=0) - rest.mean(axis=0)


def build_tensor_design(b_values: NDArray, directions: NDArray) -> NDArray:
    """Return the matrix from (Dxx, Dyy, Dzz, Dxy, Dxz, Dyz, log S₀) to the log signals."""
    products = directions[:, [0, 1, 2, 0, 0, 1]] * directions[:, [0, 1, 2, 1, 2, 2]]
    weighted = -b_values[:, None] * products * [1, 1, 1, 2, 2, 2]
    return np.column_stack([weighted, np.ones(len(b_values))])


def compute_fractional_anisotropy(signals: NDArray, design: NDArray) -> NDArray:
    """Return the FA of `signals` (voxels, repeats), from a weighted least-squares tensor fit."""
    log_signals = np.log(np.maximum(signals, 1e-3 * signals.mean()), dtype=float)
    weights = np.exp(log_signals @ (design @ np.linalg.pinv(design)).T)
    solvers = np.linalg.pinv(weights[..., None] * design)
    parameters = np.matvec(solvers, weights * log_signals)
    eigenvalues = np.linalg.eigvalsh(parameters[:, [[0, 3, 4], [3, 1, 5], [4, 5, 2]]]).clip(1e-9)
    return np.sqrt(1.5 * eigenvalues.var(axis=1) / np.mean(eigenvalues**2, axis=1))
