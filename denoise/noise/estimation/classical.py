"""Classical noise estimators. They need no prior, and signal can only raise what they measure."""

import functools
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from denoise.noise.marchenko_pastur import fit_eigenvalues

PATCH_SIZE, PATCH_STRIDE = 5, 2
MIN_PATCH_COUNT = 40  # fewer patches than this say little about 25 eigenvalues
FLOOR_RING_EDGES = (0.12, 0.3, 0.55, 0.85, 1.5)  # fractions of the Nyquist frequency
SPACING_STRIDE = 8  # samples between the order statistics from which a density is estimated


def compute_patch_eigenvalues(windows: NDArray, missing: NDArray[np.bool_] | None) -> NDArray:
    """Return three estimates of the white noise variance in each of `windows`, as (3, windows).

    They are the smallest, the fifth smallest and the median eigenvalue of the covariance of 5×5
    patches (Pyatykh, Hesser and Zheng 2013). The first is corrected for its bias under pure noise,
    and is an upper bound. `windows` and `missing` have shape (windows, height, width). A window
    with too few complete patches gets its mean patch variance.
    """

    def extract_patches(array: NDArray) -> NDArray:
        patches = sliding_window_view(array, (PATCH_SIZE, PATCH_SIZE), axis=(1, 2))
        patches = patches[:, ::PATCH_STRIDE, ::PATCH_STRIDE].transpose(0, 3, 4, 1, 2)
        return patches.reshape(len(array), PATCH_SIZE**2, -1)

    # Float32 would lose noise that is 60 dB below the signal.
    patches = extract_patches((windows - windows.mean(axis=(1, 2), keepdims=True)).astype(float))
    counts = np.full(len(windows), patches.shape[2])
    if missing is not None:
        is_complete = ~extract_patches(missing).any(axis=1)
        has_enough = is_complete.sum(axis=1) >= MIN_PATCH_COUNT
        is_complete |= ~has_enough[:, None]
        patches, counts = patches * is_complete[:, None], is_complete.sum(axis=1)
    eigenvalues = np.linalg.eigvalsh(patches @ patches.mT / counts[:, None, None]).clip(0)
    lower_edge = (1 - PATCH_SIZE / np.sqrt(counts)) ** 2  # of the Marchenko-Pastur law
    estimates = np.array([eigenvalues[:, 0] / lower_edge, eigenvalues[:, 4], eigenvalues[:, 12]])
    return (
        estimates if missing is None else np.where(has_enough, estimates, eigenvalues.mean(axis=1))
    )


def compute_spectral_floors(windows: NDArray) -> NDArray:
    """Return the geometric mean power of square `windows` in four rings, as (rings, windows).

    It bounds the noise's own from above, and ignores the few peaks of a periodic scene.
    """
    taper, weights = _build_floor_weights(windows.shape[-1])
    centered = windows - windows.mean(axis=(1, 2), keepdims=True)
    log_amplitudes = np.log(abs(np.fft.rfft2(centered * taper)) + np.float32(1e-10))
    return np.exp(2 * weights @ log_amplitudes.reshape(len(windows), -1).T + np.euler_gamma)


@functools.cache
def _build_floor_weights(size: int) -> tuple[NDArray, NDArray]:
    """Return a unit-energy Hann taper (size, size), and each ring's weights on `rfft2`'s output."""
    taper = np.sin(np.pi * (np.arange(size, dtype=np.float32) + 0.5) / size) ** 2
    radii = 2 * np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)).ravel()
    rings = np.array([(low <= radii) & (radii < high) for low, high in pairwise(FLOOR_RING_EDGES)])
    weights = (rings / rings.sum(axis=1, keepdims=True)).astype(np.float32)
    return np.outer(taper, taper) / np.sum(taper**2), weights


def compute_entropy_powers(samples: NDArray, quantization_step: float) -> NDArray:
    """Return the variance of a Gaussian with the entropy of each row of `samples`.

    By the entropy power inequality it bounds additive Gaussian noise from above, and it is far
    below the variance if the scene has few distinct values. The density comes from the spacings of
    the sorted samples (Vasicek 1976).
    """
    spacings = np.diff(np.sort(samples)[:, SPACING_STRIDE // 2 :: SPACING_STRIDE])
    bin_count = samples.shape[1] / SPACING_STRIDE
    widths = np.maximum(spacings * bin_count, np.float32(quantization_step + 1e-10))
    return np.exp(2 * np.log(widths).mean(axis=1)) / (2 * np.pi * np.e)


def fit_marchenko_pastur(matrices: NDArray) -> tuple[NDArray, NDArray]:
    """Return the noise variance of `matrices`, and the fraction of their components that is noise.

    `matrices` has shape (count, rows, columns), with fewer rows than columns.
    """
    _, row_count, column_count = matrices.shape
    centered = matrices - matrices.mean(axis=2, keepdims=True)
    eigenvalues = np.linalg.eigvalsh(centered @ centered.mT)
    variances, ranks = fit_eigenvalues(eigenvalues, column_count - 1, row_count)
    return variances, 1 - ranks / row_count
