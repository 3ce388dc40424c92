"""Estimates of E‖x − x̂‖² from Poisson counts alone (Hirakawa, section 4.2).

The estimator is x̂ = y + ψ(y), and `change` is the correction ψ. Divide a risk by N² for the mean
squared error of a sample.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoise.core.errors import UsageError
from denoise.transforms.blocks import Transform


class RiskTerms(NamedTuple):
    """The three terms of Corollary 4.2, each with one value per signal, in squared counts.

    Attributes
    ----------
    change : ndarray
        ‖ψ‖².
    noise : ndarray
        N·Tr(MᴴM) = N·y₀.
    divergence : ndarray
        2N·Tr(MᴴM·dψ/dy). The paper prints 2/N instead of 2N.
    total : ndarray
        Their sum, the risk estimate.
    """

    change: NDArray
    noise: NDArray
    divergence: NDArray

    @property
    def total(self) -> NDArray:
        return self.change + self.noise + self.divergence


class PointwiseShrinkage(NamedTuple):
    """A pointwise correction ψ at y and its derivatives, each in the shape of y or a scalar.

    Attributes
    ----------
    change : ndarray
        ψ = x̂ − y.
    slope : array_like
        ∂ψ_k/∂y_k.
    conjugate_slope : array_like
        ∂ψ_k/∂conj(y_k).
    dc_slope : array_like
        ∂ψ_k/∂y₀, which is non-zero if a threshold depends on the signal's sum.
    """

    change: NDArray
    slope: ArrayLike
    conjugate_slope: ArrayLike = 0.0
    dc_slope: ArrayLike = 0.0


def soft_threshold(noisy: ArrayLike, threshold: ArrayLike) -> PointwiseShrinkage:
    """Reduce the magnitude of each coefficient by `threshold`, to a minimum of 0.

    Parameters
    ----------
    noisy : array_like
        Real or complex coefficients y, of any shape.
    threshold : array_like
        Non-negative, in the units of `noisy`, and broadcastable to its shape.

    Returns
    -------
    PointwiseShrinkage
        The correction x̂ − y and its derivatives, with `threshold` treated as constant.
    """
    noisy = np.asarray(noisy)
    exceeds_threshold = np.abs(noisy) >= threshold
    magnitude = np.where(exceeds_threshold & (noisy != 0), np.abs(noisy), 1)
    fraction = np.where(exceeds_threshold, np.divide(threshold, magnitude), 1)
    slope = np.where(exceeds_threshold, -fraction / 2, -1)
    conjugate_slope = exceeds_threshold * fraction / 2 * (noisy / magnitude) ** 2
    return PointwiseShrinkage(-fraction * noisy, slope, conjugate_slope)


def poisson_covariance(noisy: ArrayLike, transform: Transform) -> NDArray:
    """Return N·M(y)ᴴ·M(y) for h = √f, an unbiased estimate of Cov(y | x) (Proposition 4.1).

    Parameters
    ----------
    noisy : array_like, shape (..., *transform.shape)
        Coefficients y of Poisson counts.
    transform : Transform
        The transform Φ, of size N up to 1,024.

    Returns
    -------
    ndarray, shape (..., N, N)
        The covariance, in squared counts. Entry (k, l) is y[k − l].
    """
    return transform.group_matrix(noisy)


def modified_risk(
    noisy: ArrayLike, change: ArrayLike, jacobian: ArrayLike, transform: Transform
) -> RiskTerms:
    """Evaluate Corollary 4.2 for any estimator, given its Jacobian.

    Parameters
    ----------
    noisy : array_like, shape (..., *transform.shape)
        Coefficients y of Poisson counts.
    change : array_like, shape (..., *transform.shape)
        The correction ψ(y) = x̂ − y.
    jacobian : array_like, shape (..., N, N)
        Entry (k, l) is dψ_k/dy_l.
    transform : Transform
        The transform Φ, of size N up to 1,024.

    Returns
    -------
    RiskTerms
        The terms of each signal's risk estimate, of shape (...).
    """
    trace = np.einsum("...kl,...lk", np.asarray(jacobian), poisson_covariance(noisy, transform))
    return _build_risk_terms(noisy, change, trace, transform)


def pointwise_risk(
    noisy: ArrayLike, shrinkage: PointwiseShrinkage, transform: Transform
) -> RiskTerms:
    """Evaluate Corollary 4.2 for pointwise shrinkage, in O(N). It is biased at low counts.

    Parameters
    ----------
    noisy : array_like, shape (..., *transform.shape)
        Coefficients y of Poisson counts.
    shrinkage : PointwiseShrinkage
        The correction ψ(y) and its derivatives.
    transform : Transform
        The transform Φ.

    Returns
    -------
    RiskTerms
        The terms of each signal's risk estimate, of shape (...).
    """
    indices = np.arange(transform.size)
    doubled_indices = transform.subtract_indices(indices, transform.subtract_indices(0, indices))
    terms = (
        transform.get_dc(noisy) * np.asarray(shrinkage.slope)
        + transform.unflatten(transform.flatten(noisy)[..., doubled_indices]).conj()
        * shrinkage.conjugate_slope
        + np.conj(noisy) * shrinkage.dc_slope
    )
    return _build_risk_terms(noisy, shrinkage.change, terms.sum(transform.axes), transform)


def exact_risk(
    noisy: ArrayLike, change: Callable[[NDArray], NDArray], transform: Transform
) -> RiskTerms:
    """Estimate any estimator's risk without bias at any count, by N evaluations of `change`.

    For Poisson draws E[f_m·u(g)] = E[g_m·u(g − e_m)], so the derivative in Corollary 4.2 becomes
    the finite difference from removing one photon from sample m.

    Parameters
    ----------
    noisy : array_like, shape (..., *transform.shape)
        Coefficients y of Poisson counts.
    change : callable
        Maps y to the correction ψ(y) = x̂ − y, of the same shape.
    transform : Transform
        The transform Φ.

    Returns
    -------
    RiskTerms
        The terms of each signal's risk estimate, of shape (...).
    """
    counts, original_change = transform.inverse(noisy).round(), change(np.asarray(noisy))
    trace = np.zeros(transform.flatten(counts).shape[:-1])
    for sample_index in range(transform.size):
        photon = transform.unflatten(np.arange(transform.size) == sample_index)
        perturbed_change = change(transform.forward(np.maximum(counts - photon, 0)))
        products = (transform.forward(photon).conj() * (original_change - perturbed_change)).real
        trace += transform.flatten(counts)[..., sample_index] * products.sum(transform.axes)
    return _build_risk_terms(noisy, original_change, trace, transform)


def exact_pointwise_risk(
    noisy: ArrayLike, change: Callable[[NDArray, NDArray], NDArray], transform: Transform
) -> RiskTerms:
    """Compute `exact_risk` in O(N), for pointwise shrinkage of Walsh-Hadamard coefficients.

    Of the y₀ photons, (y₀ + y_k)/2 each add 1 to y_k, and the rest each subtract 1.

    Parameters
    ----------
    noisy : array_like, shape (..., *transform.shape)
        Coefficients y of Poisson counts.
    change : callable
        Maps (y_k, y₀) elementwise to the correction ψ_k = x̂_k − y_k.
    transform : Transform
        The transform Φ, whose `kind` must be "hadamard".

    Returns
    -------
    RiskTerms
        The terms of each signal's risk estimate, of shape (...).
    """
    if transform.kind != "hadamard":
        raise UsageError("exact_pointwise_risk is for Walsh-Hadamard; use exact_risk for Fourier")
    noisy, photon_count = np.asarray(noisy), transform.get_dc(noisy)
    original_change, reduced_count = change(noisy, photon_count), np.maximum(photon_count - 1, 0)
    terms = (photon_count + noisy) / 2 * (original_change - change(noisy - 1, reduced_count))
    terms += (photon_count - noisy) / 2 * (change(noisy + 1, reduced_count) - original_change)
    return _build_risk_terms(noisy, original_change, terms.sum(transform.axes), transform)


def _build_risk_terms(
    noisy: ArrayLike, change: ArrayLike, trace: NDArray, transform: Transform
) -> RiskTerms:
    photon_count = transform.flatten(noisy)[..., 0].real
    squared_norm = (np.abs(change) ** 2).sum(transform.axes)
    return RiskTerms(squared_norm, transform.size * photon_count, 2 * trace.real)
