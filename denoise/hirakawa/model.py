"""Signal-dependent noise in the transform domain: y = x + M(x)·ε̃ (Hirakawa, sections 3, 4.1).

Every matrix here is Φ·diag(·)·Φ⁻¹, so each product with one is two fast transforms.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import ArrayLike, NDArray

from denoise.core.errors import UsageError
from denoise.hirakawa.taylor import taylor_coefficients
from denoise.noise.model import NoiseCurve, evaluate_curve
from denoise.transforms.blocks import CoefficientIndex, Transform

DIFFERENCE_STEP = 1e-6  # relative; balances truncation against rounding in float64


class _LinearizedStd(NamedTuple):
    """h at each sample. A sample step df changes h by slope·df + mean_slope·mean(df)."""

    std: NDArray
    slope: NDArray
    # A Taylor series also depends on the mean about which it is expanded.
    mean_slope: NDArray | float

    def compute_precision(self) -> NDArray:
        """Return 1/h², or 0 where the model has no density."""
        return np.divide(1, self.std**2, out=np.zeros_like(self.std), where=self.std > 0)

    def apply_jacobian(self, step: NDArray, axes: tuple[int, ...]) -> NDArray:
        """Return the change in h that a `step` in the samples causes."""
        return self.slope * step + self.mean_slope * step.mean(axes, keepdims=True)

    def apply_transpose(self, gradient: NDArray, axes: tuple[int, ...]) -> NDArray:
        """Convert a `gradient` with respect to h into one with respect to the samples."""
        return self.slope * gradient + (self.mean_slope * gradient).mean(axes, keepdims=True)


@dataclass(frozen=True)
class TransformNoise:
    """The noise g = f + h(f)·ε in the transform domain: y = x + M(x)·ε̃ (eq. 2).

    In the methods, `clean` is x = Φf and `noisy` is y = Φg, and N is `transform.size`. Leading axes
    index independent signals. The paper's transposes are conjugate transposes here.

    Parameters
    ----------
    transform : Transform
        The transform Φ.
    std : callable
        The noise curve h: maps an array of intensities to standard deviations in the same units.
    order : int, optional
        If given, h is replaced by its Taylor series of this order K about each signal's mean
        (section 3). The default is exact.
    """

    transform: Transform
    std: NoiseCurve
    order: int | None = None

    def __post_init__(self) -> None:
        if self.order is not None and self.order < 0:
            raise UsageError(f"order is {self.order}; expected 0 or more, or None for exact")

    def sample_std(self, clean: ArrayLike) -> NDArray:
        """Return h(f) at each sample. These are the eigenvalues of M(x) (eq. 2).

        Parameters
        ----------
        clean : array_like, shape (..., *transform.shape)
            Clean coefficients x.

        Returns
        -------
        ndarray, shape (..., *transform.shape)
            Noise standard deviations, in sample units.
        """
        return self._linearize_std(clean).std

    def mix(self, clean: ArrayLike, white_noise: ArrayLike) -> NDArray:
        """Return M(x)·ε̃ (eq. 2) without forming a matrix.

        Parameters
        ----------
        clean : array_like, shape (..., *transform.shape)
            Clean coefficients x.
        white_noise : array_like, shape (..., *transform.shape)
            ε̃ = Φε, the transform of unit-variance white noise.

        Returns
        -------
        ndarray, shape (..., *transform.shape)
            The coefficient noise y − x.
        """
        transform = self.transform
        return (
            transform.forward(self.sample_std(clean) * transform.adjoint(white_noise))
            / transform.size
        )

    def matrix(self, clean: ArrayLike) -> NDArray:
        """Return M(x) = Φ·diag(h(f))·Φ⁻¹ (eq. 2), for N up to 1,024.

        Parameters
        ----------
        clean : array_like, shape (..., *transform.shape)
            Clean coefficients x.

        Returns
        -------
        ndarray, shape (..., N, N)
            The matrix, over flat coefficient indices.
        """
        return self._build_matrix(self.sample_std(clean))

    def matrix_derivative(self, clean: ArrayLike, index: CoefficientIndex) -> NDArray:
        """Return dM/dx_j (section 4.1). If `order` is None, it is Φ·diag(h′(f))·Φ⁻¹·P_j / N.

        Parameters
        ----------
        clean : array_like, shape (..., *transform.shape)
            Clean coefficients x.
        index : int or tuple of int
            The coefficient index j, with one entry per transform axis.

        Returns
        -------
        ndarray, shape (..., N, N)
            The derivative, over flat coefficient indices.
        """
        transform = self.transform
        unit_vector = transform.permute(transform.forward(np.ones(transform.shape)), index)
        step = transform.adjoint(unit_vector) / transform.size**2
        return self._build_matrix(self._linearize_std(clean).apply_jacobian(step, transform.axes))

    def covariance(self, clean: ArrayLike) -> NDArray:
        """Return Cov(y | x) = N·M·Mᴴ (section 4.1).

        Parameters
        ----------
        clean : array_like, shape (..., *transform.shape)
            Clean coefficients x.

        Returns
        -------
        ndarray, shape (..., N, N)
            The covariance, in squared sample units.
        """
        return self.transform.size * self._build_matrix(self.sample_std(clean) ** 2)

    def log_likelihood(self, noisy: ArrayLike, clean: ArrayLike) -> NDArray:
        """Return log p(y | x) (section 4.1).

        Parameters
        ----------
        noisy, clean : array_like, shape (..., *transform.shape)
            Coefficients y and x.

        Returns
        -------
        ndarray, shape (...)
            The natural logarithm for each signal; −∞ unless h is positive at every sample.
        """
        transform, linearized = self.transform, self._linearize_std(clean)
        residual = transform.inverse(np.subtract(noisy, clean))
        is_valid = linearized.std > 0
        variance = np.where(is_valid, linearized.std, 1) ** 2
        terms = np.log(2 * np.pi * transform.size * variance) + residual**2 / variance
        return np.where(is_valid, -terms / 2, -np.inf).sum(transform.axes)

    def gradient(self, noisy: ArrayLike, clean: ArrayLike) -> NDArray:
        """Return the gradient of log p(y | x) with respect to x (section 4.1, corrected).

        Parameters
        ----------
        noisy, clean : array_like, shape (..., *transform.shape)
            Coefficients y and x.

        Returns
        -------
        ndarray, shape (..., *transform.shape)
            G such that a step dx adds Re Σ conj(G)·dx to the log-likelihood.
        """
        transform, linearized = self.transform, self._linearize_std(clean)
        residual = transform.inverse(np.subtract(noisy, clean))
        precision = linearized.compute_precision()
        std_gradient = (residual**2 * precision - 1) * np.sqrt(precision)
        sample_gradient = residual * precision + linearized.apply_transpose(
            std_gradient, transform.axes
        )
        return transform.forward(sample_gradient) / transform.size

    def information(self, clean: ArrayLike) -> FisherInformation:
        """Return the Fisher information about x, as a linear operator.

        Parameters
        ----------
        clean : array_like, shape (..., *transform.shape)
            Clean coefficients x.

        Returns
        -------
        FisherInformation
            A callable that multiplies a step in the shape of `clean` by the information matrix.
        """
        return FisherInformation(self.transform, self._linearize_std(clean))

    def _build_matrix(self, eigenvalues: NDArray) -> NDArray:
        """Return Φ·diag(eigenvalues)·Φ⁻¹."""
        return (
            self.transform.group_matrix(self.transform.forward(eigenvalues)) / self.transform.size
        )

    def _linearize_std(self, clean: ArrayLike) -> _LinearizedStd:
        samples = self.transform.inverse(clean).astype(np.float64)
        if self.order is None:
            std = evaluate_curve(self.std, samples)
            step = DIFFERENCE_STEP * np.where(samples == 0, 1, np.abs(samples))
            std_difference = evaluate_curve(self.std, samples + step) - evaluate_curve(
                self.std, samples - step
            )
            return _LinearizedStd(std, std_difference / (2 * step), 0.0)
        mean = samples.mean(self.transform.axes, keepdims=True)
        detail = samples - mean
        series = taylor_coefficients(self.std, mean, self.order + 1)
        return _LinearizedStd(
            polynomial.polyval(detail, series[:-1], tensor=False),
            polynomial.polyval(detail, polynomial.polyder(series[:-1]), tensor=False),
            (self.order + 1) * series[-1] * detail**self.order,
        )


@dataclass(frozen=True)
class FisherInformation:
    """The Fisher information F, which is Φ·diag((1 + 2h′²)/h²)·Φᴴ / N² when M is exact."""

    transform: Transform
    linearized: _LinearizedStd

    def __call__(self, step: ArrayLike) -> NDArray:
        """Multiply a step in the coefficients by F."""
        transform, linearized = self.transform, self.linearized
        sample_step, precision = transform.inverse(step), linearized.compute_precision()
        std_term = 2 * precision * linearized.apply_jacobian(sample_step, transform.axes)
        sample_term = precision * sample_step + linearized.apply_transpose(std_term, transform.axes)
        return transform.forward(sample_term) / transform.size

    def compute_diagonal(self) -> NDArray:
        """Return F's diagonal as one value per signal; it is approximate for a Taylor series."""
        weights = (1 + 2 * self.linearized.slope**2) * self.linearized.compute_precision()
        return weights.mean(self.transform.axes, keepdims=True) / self.transform.size
