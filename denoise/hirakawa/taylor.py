"""Taylor coefficients of any noise curve h, found from its values alone."""

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike, NDArray

from denoise.noise.model import NoiseCurve, evaluate_curve

POLYNOMIAL_DEGREE = 16  # degree of the local approximation of h²
# Chebyshev coefficients below this fraction of the first are rounding error.
ROUNDING_TOLERANCE = 1e-13
# Each retry reduces the radius; if h is still not smooth, its derivatives are set to 0.
MAX_RETRIES = 8
_NODES = chebyshev.chebpts1(POLYNOMIAL_DEGREE + 1)
_VALUES_TO_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(_NODES, POLYNOMIAL_DEGREE))
_CHEBYSHEV_TO_POWERS = np.array(
    [
        np.pad(chebyshev.cheb2poly(row), (0, POLYNOMIAL_DEGREE - k))
        for k, row in enumerate(np.eye(POLYNOMIAL_DEGREE + 1))
    ]
).T


def taylor_coefficients(std: NoiseCurve, level: ArrayLike, order: int) -> NDArray[np.float64]:
    """Return h⁽ᵏ⁾(level)/k! for k = 0..order (section 3).

    This expands h² and then takes the square root of the series, so every order is exact where the
    variance is a polynomial, as for shot noise, read noise and speckle. Other curves lose about one
    digit per order.

    Parameters
    ----------
    std : callable
        The noise curve h: maps an array of intensities to standard deviations in the same units.
    level : array_like
        Intensities about which to expand h, of any shape.
    order : int
        The highest order K.

    Returns
    -------
    ndarray of float64, shape (order + 1, *level.shape)
        The coefficients. All are 0 where h is 0.
    """
    level = np.asarray(level, dtype=np.float64)
    stds = evaluate_curve(std, level.ravel())
    series = np.zeros((order + 1, level.size))
    series[0] = stds
    if order > 0 and (has_noise := stds > 0).any():
        variance_series, radius = _fit_local_polynomial(
            std, level.ravel()[has_noise], stds[has_noise]
        )
        root_series = _compute_series_sqrt(variance_series, order)
        series[1:, has_noise] = (
            root_series[1:] * stds[has_noise] / radius ** np.arange(1, order + 1)[:, None]
        )
    return series.reshape(order + 1, *level.shape)


def _fit_local_polynomial(
    std: NoiseCurve, intensities: NDArray, stds: NDArray
) -> tuple[NDArray, NDArray]:
    """Fit h²(f + radius·u)/h²(f) in powers of u at each intensity f, with h smooth in `radius`."""
    radius = np.where(intensities == 0, stds, np.abs(intensities)) / 4
    coefficients = np.zeros((POLYNOMIAL_DEGREE + 1, len(intensities)))
    is_nonsmooth = np.ones(len(intensities), dtype=bool)
    for _ in range(MAX_RETRIES):
        values = (
            evaluate_curve(std, intensities[is_nonsmooth] + radius[is_nonsmooth] * _NODES[:, None])
            / stds[is_nonsmooth]
        )
        coefficients[:, is_nonsmooth] = _VALUES_TO_CHEBYSHEV @ values**2
        is_nonsmooth = np.abs(coefficients[-2:]).max(axis=0) > ROUNDING_TOLERANCE * coefficients[0]
        if not is_nonsmooth.any():
            break
        radius[is_nonsmooth] /= 4
    coefficients[np.abs(coefficients) < ROUNDING_TOLERANCE * coefficients[0]] = 0
    coefficients[1:, is_nonsmooth] = 0
    return _CHEBYSHEV_TO_POWERS @ coefficients, radius


def _compute_series_sqrt(series: NDArray, order: int) -> NDArray:
    """Return the power series whose square is `series`. Both have a constant term of 1."""
    series = np.pad(series, ((0, max(order - POLYNOMIAL_DEGREE, 0)), (0, 0)))
    root_series = np.ones((order + 1, series.shape[1]))
    for k in range(1, order + 1):
        root_series[k] = (
            series[k] - (root_series[1:k] * root_series[k - 1 : 0 : -1]).sum(axis=0)
        ) / 2
    return root_series
