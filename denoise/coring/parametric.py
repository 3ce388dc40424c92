"""Generalised Gaussian prior fit to a histogram of samples with unit noise variance (eq. 33)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from denoise.core.errors import DenoiseError
from denoise.coring.histograms import (
    KNOTS,
    ZERO_KNOT_INDEX,
    Float64Array,
    PiecewiseLinear,
    fold_histogram,
)
from denoise.coring.priors import NoiseConvolution, Prior

_MIN_EXPONENT, _MAX_EXPONENT = 0.2, 50.0  # from very sparse to nearly uniform
_MIN_STD = 1e-3
_INITIAL_EXPONENT = 0.7  # typical of the subbands of a photograph
_KNOT_STRIDE = 4  # a noisy density is smooth, so every fourth knot is enough
_COARSE_KNOTS = KNOTS[ZERO_KNOT_INDEX::_KNOT_STRIDE]
_COARSE_VARIANCE = 1 + _COARSE_KNOTS[1] ** 2 / 6  # linear binning adds to the noise's variance

_DIFFERENCE_STEP = 0.01  # finite-difference step in the log parameters
_STENCIL = _DIFFERENCE_STEP * (np.indices((3, 3)).reshape(2, -1) - 1)
_TOLERANCE = 0.01  # in log-likelihood, where one standard error costs 0.5
_MAX_STEPS = 60


@dataclass(frozen=True)
class FitLimits:
    """Bounds on the generalised Gaussian prior that a fit may return.

    Parameters
    ----------
    max_exponent : float
        Largest exponent of eq. 31, from 0.2 to 50. 2 is a Gaussian; larger values allow flat tops.
    min_std : float
        Smallest standard deviation of the prior, as a multiple of the noise standard deviation,
        from 0.001 to 1e6.
    """

    max_exponent: float = 2.0
    min_std: float = _MIN_STD

    def __post_init__(self) -> None:
        is_exponent_valid = _MIN_EXPONENT <= self.max_exponent <= _MAX_EXPONENT
        if not (is_exponent_valid and _MIN_STD <= self.min_std <= KNOTS[-1]):
            raise DenoiseError(
                f"{self} needs max_exponent from {_MIN_EXPONENT} to {_MAX_EXPONENT:g}, "
                f"and min_std from {_MIN_STD} to 1e6"
            )


DEFAULT_LIMITS = FitLimits()


def fit_prior(histogram: Float64Array, limits: FitLimits = DEFAULT_LIMITS) -> Prior:
    """Return the zero-mean generalised Gaussian that maximises the likelihood of `histogram`."""
    magnitudes, counts = _coarsen_histogram(histogram)
    convolve = NoiseConvolution(
        np.append(magnitudes, -magnitudes),
        scale=_MIN_STD,
        exponent=limits.max_exponent,
        variance=_COARSE_VARIANCE,
    )

    def compute_log_likelihood(parameters: Float64Array) -> Float64Array:
        log_scale, exponent = _to_log_scale_and_exponent(parameters[:, :, None])
        log_mass = log_scale + gammaln(1 + 1 / exponent)
        wing_densities = convolve(
            lambda x: np.exp(-np.exp(exponent * (np.log(x) - log_scale)) - log_mass)
        )
        density = wing_densities[:, : len(counts)] + wing_densities[:, len(counts) :]
        return np.log(density + np.finfo(float).tiny) @ counts

    # The difference is not positive if the noise dominates the signal or is overestimated.
    variance = max(np.average(magnitudes**2, weights=counts) - _COARSE_VARIANCE, 0.01)
    initial_parameters = np.log([math.sqrt(variance), _INITIAL_EXPONENT])
    lower_bounds, upper_bounds = np.log(
        [(limits.min_std, _MIN_EXPONENT), (KNOTS[-1], limits.max_exponent)]
    )
    log_scale, exponent = _to_log_scale_and_exponent(
        _maximize_objective(compute_log_likelihood, initial_parameters, lower_bounds, upper_bounds)
    )
    return Prior.generalised_gaussian(scale=math.exp(log_scale), exponent=float(exponent))


def fit_correction(histogram: Float64Array, limits: FitLimits = DEFAULT_LIMITS) -> PiecewiseLinear:
    """Return the correction that gives the posterior mean under the fitted prior."""
    magnitudes = _coarsen_histogram(histogram)[0]
    magnitudes = magnitudes[magnitudes > 0]
    corrections = fit_prior(histogram, limits).compute_correction(magnitudes)
    knots, ordinates = (np.r_[-half[::-1], 0, half] for half in (magnitudes, corrections))
    return PiecewiseLinear(knots, ordinates)


def _coarsen_histogram(histogram: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the occupied knots of a coarser histogram of magnitudes, and their counts."""
    triangle_window = np.bartlett(2 * _KNOT_STRIDE + 1)
    counts = np.convolve(fold_histogram(histogram), triangle_window, mode="same")[::_KNOT_STRIDE]
    return _COARSE_KNOTS[counts > 0], counts[counts > 0]


def _to_log_scale_and_exponent(parameters: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Convert from (log std, log exponent), which are fitted because they are weakly coupled."""
    log_std, exponent = parameters[0], np.exp(parameters[1])
    return log_std + (gammaln(1 / exponent) - gammaln(3 / exponent)) / 2, exponent


def _maximize_objective(
    objective: Callable[[Float64Array], Float64Array],
    initial_parameters: Float64Array,
    lower_bounds: Float64Array,
    upper_bounds: Float64Array,
) -> Float64Array:
    """Maximise `objective` over two bounded parameters by Newton's method.

    `objective` takes parameter pairs as the columns of a (2, n) array. scipy.optimize is avoided
    because importing it takes longer than denoising a photograph.
    """
    best_parameters, step, best_value = (
        np.clip(initial_parameters, lower_bounds, upper_bounds),
        np.zeros(2),
        -math.inf,
    )
    for _ in range(_MAX_STEPS):
        trial_parameters = np.clip(best_parameters + step, lower_bounds, upper_bounds)
        values = objective(trial_parameters[:, None] + _STENCIL).reshape(3, 3)
        if abs(values[1, 1] - best_value) < _TOLERANCE:
            return trial_parameters
        if values[1, 1] < best_value:
            step /= 3
        else:
            best_parameters, best_value = trial_parameters, values[1, 1]
            step = _compute_newton_step(
                values,
                at_lower_bound=best_parameters <= lower_bounds,
                at_upper_bound=best_parameters >= upper_bounds,
            )
    return best_parameters


def _compute_newton_step(
    values: Float64Array, *, at_lower_bound: NDArray, at_upper_bound: NDArray
) -> Float64Array:
    """Return an ascent step of norm at most 1, from objective `values` on the 3×3 stencil."""
    first_difference, second_difference = np.array([[-0.5, 0, 0.5], [1, -2, 1]]) / [
        [_DIFFERENCE_STEP],
        [_DIFFERENCE_STEP**2],
    ]
    gradient = np.array([first_difference @ values[:, 1], first_difference @ values[1]])
    mixed_derivative = first_difference @ values @ first_difference
    hessian = np.array(
        [
            [second_difference @ values[:, 1], mixed_derivative],
            [mixed_derivative, second_difference @ values[1]],
        ]
    )
    is_free = ~np.where(gradient > 0, at_upper_bound, at_lower_bound)
    curvatures, eigenvectors = np.linalg.eigh(hessian * np.outer(is_free, is_free))
    step = eigenvectors @ ((gradient * is_free) @ eigenvectors / (np.abs(curvatures) + _TOLERANCE))
    return step / max(1, math.hypot(*step))
