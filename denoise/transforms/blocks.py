"""Walsh-Hadamard and Fourier transforms of signals and blocks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoise.core.errors import UsageError

TRANSFORM_KINDS = ("hadamard", "fourier")
MAX_MATRIX_SIZE = 1024  # a 32×32 block; a larger N×N matrix would take too much memory

type CoefficientIndex = int | tuple[int, ...]  # one integer for a signal, two for a block


@dataclass(frozen=True)
class Transform:
    """Hirakawa's transform Φ (section 2) of a signal or a block of N samples.

    Φ is not normalised: ΦΦᴴ = N·I, and coefficient 0 is the sum. Walsh-Hadamard coefficients are in
    natural order. Arrays have shape (..., *shape), with one signal per leading index.

    Parameters
    ----------
    kind : {"hadamard", "fourier"}
        The transform family.
    shape : tuple of int
        (n,) for a signal, or (rows, columns) for a block. Walsh-Hadamard needs powers of two.
    """

    kind: str
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.kind not in TRANSFORM_KINDS:
            raise UsageError(
                f"transform is {self.kind!r}; choose from {', '.join(TRANSFORM_KINDS)}"
            )
        if not self.shape or min(self.shape) < 1:
            raise UsageError(f"shape is {self.shape}; expected 1 or more axes, none empty")
        if self.kind == "hadamard" and self.size.bit_count() != 1:
            raise UsageError(f"shape is {self.shape}; Walsh-Hadamard needs powers of two")

    @property
    def size(self) -> int:
        """N, the number of samples."""
        return math.prod(self.shape)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.shape), 0))

    def forward(self, samples: ArrayLike) -> NDArray:
        """Return x = Φf, in O(N log N) (section 2).

        Parameters
        ----------
        samples : array_like, shape (..., *shape)
            The samples f.

        Returns
        -------
        ndarray, shape (..., *shape)
            The coefficients x, in sample units; complex for Fourier.
        """
        flat = self.flatten(samples)
        if self.kind == "fourier":
            return np.fft.fftn(self.unflatten(flat), axes=self.axes)
        for _ in range(self.size.bit_length() - 1):
            even, odd = flat[..., ::2], flat[..., 1::2]
            flat = np.concatenate([even + odd, even - odd], axis=-1)
        return self.unflatten(flat)

    def adjoint(self, coefficients: ArrayLike) -> NDArray:
        """Return Φᴴx, which is complex unless x is the transform of real samples."""
        return self.forward(np.conj(coefficients)).conj()

    def inverse(self, coefficients: ArrayLike) -> NDArray:
        """Return the real samples f = Φᴴx / N (section 2).

        Parameters
        ----------
        coefficients : array_like, shape (..., *shape)
            The coefficients x.

        Returns
        -------
        ndarray, shape (..., *shape)
            The samples f. Any imaginary part is discarded.
        """
        return self.adjoint(coefficients).real / self.size

    def permute(self, coefficients: ArrayLike, index: CoefficientIndex) -> NDArray:
        """Return P_j·x, where Φ·diag(conj φ_j) = P_j·Φ (Corollary 2.3).

        Parameters
        ----------
        coefficients : array_like, shape (..., *shape)
            The coefficients x.
        index : int or tuple of int
            The coefficient index j, with one entry per transform axis.

        Returns
        -------
        ndarray, shape (..., *shape)
            Entry k is x[k XOR j] for Walsh-Hadamard, and x[k − j] for Fourier (printed as k + j).
        """
        flat_index = np.ravel_multi_index(tuple(np.atleast_1d(index)), self.shape, mode="wrap")
        source_indices = self.subtract_indices(np.arange(self.size), flat_index)
        return self.unflatten(self.flatten(coefficients)[..., source_indices])

    def subtract_indices(self, first: ArrayLike, second: ArrayLike) -> NDArray[np.intp]:
        """Return k − j in the group of Φ's columns (Propositions 2.1 and 2.2), on flat indices."""
        if self.kind == "hadamard":
            return np.bitwise_xor(first, second)
        positions = (np.unravel_index(np.asarray(flat), self.shape) for flat in (first, second))
        lags = tuple(map(np.subtract, *positions, strict=True))
        return np.asarray(np.ravel_multi_index(lags, self.shape, mode="wrap"))

    def group_matrix(self, coefficients: ArrayLike) -> NDArray:
        """Return Σ x_j·P_j = Φ·diag(f)·Φᴴ (Corollary 2.3), for N up to 1,024.

        Parameters
        ----------
        coefficients : array_like, shape (..., *shape)
            The coefficients x.

        Returns
        -------
        ndarray, shape (..., N, N)
            Entry (k, l) is x[k − l], with the subtraction of `subtract_indices`.
        """
        if self.size > MAX_MATRIX_SIZE:
            raise UsageError(
                f"shape is {self.shape}; a matrix is formed for at most {MAX_MATRIX_SIZE} samples"
            )
        indices = np.arange(self.size)
        return self.flatten(coefficients)[..., self.subtract_indices(indices[:, None], indices)]

    def get_dc(self, coefficients: ArrayLike) -> NDArray:
        """Return x₀, the sum of the samples, with its axes kept so that it broadcasts."""
        sums = self.flatten(coefficients)[..., 0].real
        return np.expand_dims(sums, self.axes)

    def flatten(self, signals: ArrayLike) -> NDArray:
        """Reshape (..., *shape) to (..., N), and convert integers to floats."""
        signals = np.asarray(signals)
        if signals.shape[-len(self.shape) :] != self.shape:
            raise UsageError(f"an array has shape {signals.shape}; it must end in {self.shape}")
        flat = signals.reshape(*signals.shape[: -len(self.shape)], self.size)
        return flat if np.issubdtype(flat.dtype, np.inexact) else flat.astype(np.float64)

    def unflatten(self, flat: NDArray) -> NDArray:
        """Reshape (..., N) to (..., *shape)."""
        return flat.reshape(*flat.shape[:-1], *self.shape)
