"""Raphan and Simoncelli's estimators on plain 1-D samples.

Each takes finite samples, does not modify them, and returns float64. `sigma` is the standard
deviation of their Gaussian noise. A function fitted to the samples is evaluated at the samples, or
at the values `at`. Empty samples give an empty result, and `sigma=0` is the identity.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoise.core.errors import DenoiseError
from denoise.coring import local_fit, parametric
from denoise.coring.histograms import KNOTS, Float64Array, compute_histogram
from denoise.coring.local_fit import CONVERGENT, BinRule
from denoise.coring.parametric import DEFAULT_LIMITS, FitLimits
from denoise.coring.priors import Prior
from denoise.coring.threshold import find_best_threshold

_IQR_TO_STD = 1 / 1.349  # 1 / the interquartile range of a unit Gaussian
# Gives 128 knots per standard deviation, enough for the paper's narrow bins.
_UNITS_PER_STD = 8
_OUTLIER_RADIUS_STDS = 10  # excludes 3% of a Cauchy sample, and almost none of a Laplacian
_QUARTILE_SAMPLE_COUNT = 4096  # enough to centre and scale the histogram
_OPTIMUM_KNOTS_PER_SIGMA = 32  # density of the grid on which the optimal correction is computed


def prior_free(
    samples: ArrayLike, *, sigma: float, bins: BinRule | None = None, at: ArrayLike | None = None
) -> Float64Array:
    """Estimate the clean values without a prior (eq. 4), from local exponential fits (eq. 15).

    Parameters
    ----------
    samples : array_like, shape (n,)
        Finite noisy samples.
    sigma : float
        Standard deviation of the Gaussian noise, in the units of `samples`.
    bins : BinRule, optional
        If given, use the paper's estimator with this bin rule. The default is a monotone blend of
        four bin rules, weighted to minimise Stein's risk estimate.
    at : array_like, shape (m,), optional
        Noisy values at which to evaluate the fitted estimator. Defaults to `samples`.

    Returns
    -------
    ndarray of float64, shape (n,) or (m,)
        The estimates, in the units of `samples`.
    """
    noisy = _validate_samples(samples)
    if bins is None:
        fit_correction, center = (
            local_fit.fit_blended_correction,
            _estimate_median_and_std(noisy)[0],
        )
        return _fit_and_apply(noisy, fit_correction, sigma=sigma, center=center, at=at)
    points, variance = _get_evaluation_points(noisy, at), _require_non_negative(sigma, "sigma") ** 2
    return points + variance * _estimate_log_derivative(noisy, points, bins, robust=False)


def log_derivative(
    samples: ArrayLike, *, bins: BinRule = CONVERGENT, at: ArrayLike | None = None
) -> Float64Array:
    """Estimate d/dy ln P(y), the log-derivative of the density (minus the `a` of eq. 15).

    To keep heavy tails from determining the bin widths, σ_Y is estimated from the quartiles if that
    gives a smaller value, and distant outliers are excluded from the mean width.

    Parameters
    ----------
    samples : array_like, shape (n,)
        Finite samples from P.
    bins : BinRule
        The bin width rule.
    at : array_like, shape (m,), optional
        Values at which to evaluate the log-derivative. Defaults to `samples`.

    Returns
    -------
    ndarray of float64, shape (n,) or (m,)
        The log-derivative, in reciprocal sample units; 0 if all samples are equal.
    """
    values = _validate_samples(samples)
    return _estimate_log_derivative(values, _get_evaluation_points(values, at), bins, robust=True)


def generalised_gaussian(
    samples: ArrayLike,
    *,
    sigma: float,
    limits: FitLimits = DEFAULT_LIMITS,
    at: ArrayLike | None = None,
) -> Float64Array:
    """Return posterior means under the prior from `fit_generalised_gaussian` (eq. 33).

    Parameters
    ----------
    samples : array_like, shape (n,)
        Finite noisy samples.
    sigma : float
        Standard deviation of the Gaussian noise, in the units of `samples`.
    limits : FitLimits
        Bounds on the prior's exponent and standard deviation.
    at : array_like, shape (m,), optional
        Noisy values at which to evaluate the fitted estimator. Defaults to `samples`.

    Returns
    -------
    ndarray of float64, shape (n,) or (m,)
        The estimates, in the units of `samples`.
    """
    fit_correction = partial(parametric.fit_correction, limits=limits)
    return _fit_and_apply(_validate_samples(samples), fit_correction, sigma=sigma, center=0, at=at)


def fit_generalised_gaussian(
    samples: ArrayLike, *, sigma: float, limits: FitLimits = DEFAULT_LIMITS
) -> Prior:
    """Fit the zero-mean prior of eq. 31 to noisy samples by maximum likelihood (eq. 33).

    Parameters
    ----------
    samples : array_like, shape (n,)
        At least one noisy sample, all within about 1e6·`sigma` of 0.
    sigma : float
        Positive standard deviation of the Gaussian noise, in the units of `samples`.
    limits : FitLimits
        Bounds on the prior's exponent and standard deviation.

    Returns
    -------
    Prior
        The prior of the clean values, in the units of `samples`.
    """
    noisy = _validate_samples(samples)
    if noisy.size == 0 or not np.abs(noisy).max() < KNOTS[-1] * _require_non_negative(
        sigma, "sigma"
    ):
        raise DenoiseError("samples must be non-empty and within 1e6 * sigma of 0 to fit a prior")
    histogram = compute_histogram(_standardize_values(noisy, 0, sigma))
    return parametric.fit_prior(histogram, limits=limits).rescale(sigma)


def optimum(samples: ArrayLike, *, sigma: float, prior: Prior) -> Float64Array:
    """Return posterior means, the least-squares estimates, under a known prior (eq. 32).

    Parameters
    ----------
    samples : array_like, shape (n,)
        Finite noisy samples.
    sigma : float
        Standard deviation of the Gaussian noise, in the units of `samples`.
    prior : Prior
        Density of the clean values, in the units of `samples`.

    Returns
    -------
    ndarray of float64, shape (n,)
        The estimates, in the units of `samples`.
    """
    noisy = _validate_samples(samples)
    if _require_non_negative(sigma, "sigma") == 0 or noisy.size == 0:
        return noisy.copy()
    points = noisy / sigma
    interval_indices = np.unique(np.floor(points * _OPTIMUM_KNOTS_PER_SIGMA))
    knots = np.union1d(interval_indices, interval_indices + 1) / _OPTIMUM_KNOTS_PER_SIGMA
    return noisy + sigma * np.interp(
        points, knots, prior.rescale(1 / sigma).compute_correction(knots)
    )


def soft_threshold(samples: ArrayLike, *, threshold: float) -> Float64Array:
    """Shrink each sample y to sign(y)·max(|y| − threshold, 0) (eq. 36).

    Parameters
    ----------
    samples : array_like, shape (n,)
        Finite noisy samples.
    threshold : float
        Non-negative threshold, in the units of `samples`.

    Returns
    -------
    ndarray of float64, shape (n,)
        The thresholded samples.
    """
    noisy = _validate_samples(samples)
    return noisy - np.clip(noisy, -_require_non_negative(threshold, "threshold"), threshold)


def choose_threshold(samples: ArrayLike, *, sigma: float, clean: ArrayLike | None = None) -> float:
    """Return the soft threshold (eq. 36) that minimises the squared error or its estimate.

    Parameters
    ----------
    samples : array_like, shape (n,)
        Finite noisy samples.
    sigma : float
        Standard deviation of the Gaussian noise, in the units of `samples`.
    clean : array_like, shape (n,), optional
        If given, minimise the true error against these values instead of Stein's risk estimate.

    Returns
    -------
    float
        The threshold, in the units of `samples`; 0 if `samples` is empty or `sigma` is 0.
    """
    noisy = _validate_samples(samples)
    clean_values = None if clean is None else _validate_samples(clean, "clean")
    if clean_values is not None and clean_values.size != noisy.size:
        raise DenoiseError(f"clean has {clean_values.size} values but samples has {noisy.size}")
    if _require_non_negative(sigma, "sigma") == 0 or noisy.size == 0:
        return 0.0
    values = _standardize_values(noisy, 0, sigma)
    noise_sums = (
        None
        if clean_values is None
        else compute_histogram(values, weights=(noisy - clean_values) / sigma)
    )
    return sigma * find_best_threshold(compute_histogram(values), noise_sums)


def _fit_and_apply(
    noisy: Float64Array,
    fit_correction: Callable,
    *,
    sigma: float,
    center: float,
    at: ArrayLike | None,
) -> Float64Array:
    """Call `fit_correction` on the histogram of `noisy`, and add the correction that it returns."""
    points = _get_evaluation_points(noisy, at)
    if _require_non_negative(sigma, "sigma") == 0 or points.size == 0:
        return points.copy()
    values = _standardize_values(noisy, center, sigma)
    correction = fit_correction(compute_histogram(values))
    corrections = correction(values if at is None else _standardize_values(points, center, sigma))
    estimates = corrections * np.float64(sigma)
    estimates += points
    return estimates


def _estimate_log_derivative(
    samples: Float64Array, points: Float64Array, bins: BinRule, *, robust: bool
) -> Float64Array:
    if samples.size == 0 or samples.min() == samples.max():
        return np.zeros_like(points)
    std: float = samples.std()
    center, robust_std = _estimate_median_and_std(samples)
    robust_std = min(std, robust_std or std)
    unit = robust_std / _UNITS_PER_STD
    values = _standardize_values(samples, center, unit)
    std, radius = (robust_std, _OUTLIER_RADIUS_STDS * robust_std) if robust else (std, math.inf)
    histogram = compute_histogram(values)
    slope_function = local_fit.fit_log_derivative(
        histogram, bins, std=std / unit, radius=radius / unit
    )
    slopes = slope_function(
        values if points is samples else _standardize_values(points, center, unit)
    )
    return slopes / np.float64(unit)


def _standardize_values(values: Float64Array, center: float, unit: float) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):  # an infinity is counted at the last knot
        return np.divide(values - center, unit, out=np.empty(values.shape, np.float32))


def _estimate_median_and_std(values: Float64Array) -> tuple[float, float]:
    """Estimate the median and the standard deviation from the quartiles of a subsample."""
    if values.size == 0:
        return 0.0, 0.0
    subsample = values[:: 1 + values.size // _QUARTILE_SAMPLE_COUNT]
    lower_quartile, median, upper_quartile = np.quantile(subsample, [0.25, 0.5, 0.75])
    return median, (upper_quartile - lower_quartile) * _IQR_TO_STD


def _get_evaluation_points(samples: Float64Array, at: ArrayLike | None) -> Float64Array:
    points = samples if at is None else _validate_samples(at, "at")
    if points.size and not samples.size:
        raise DenoiseError("samples is empty, so no function can be fitted to evaluate at `at`")
    return points


def _validate_samples(samples: ArrayLike, name: str = "samples") -> Float64Array:
    values = np.asarray(samples)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise DenoiseError(
            f"{name} is {values.dtype} of shape {values.shape}; expected a 1-D real array"
        )
    if np.ma.is_masked(samples) or not np.isfinite(values).all():
        raise DenoiseError(f"{name} contains NaN, infinite or masked values; remove them")
    return values.astype(np.float64, copy=False)


def _require_non_negative(value: float, name: str) -> float:
    if not 0 <= value < math.inf:
        raise DenoiseError(f"{name} is {value}; expected a finite number, 0 or more")
    return value
