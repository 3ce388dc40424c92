"""Known priors, their samplers, and the least-squares estimate under them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from denoise.core.errors import DenoiseError
from denoise.coring.histograms import Float64Array

_MIN_EXPONENT = 0.05  # below this a prior's variance overflows
_NEAR_RADIUS = 32.0  # beyond this a prior is smooth, so Gauss-Hermite quadrature suffices
_NOISE_RADIUS = 8.0
_MIN_NODE = 1e-9  # relative to the prior's scale; the mass below it is ignored
_MIN_STEP = 0.01
_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
_HERMITE_WEIGHTS /= _HERMITE_WEIGHTS.sum()


class NoiseConvolution:
    """Quadrature that convolves a function of x > 0 with the noise density at `points` (eq. 32).

    The nodes are spaced geometrically near zero, where a prior has its cusp, and uniformly beyond
    1. They are accurate for exp(−(x/s)^p) with any s ≥ `scale` and p ≤ `exponent`.
    """

    def __init__(
        self, points: Float64Array, *, scale: float, exponent: float, variance: float = 1.0
    ) -> None:
        self._is_near, self._is_far = np.abs(points) <= _NEAR_RADIUS, points > _NEAR_RADIUS
        step = max(0.5 / max(exponent, 1), _MIN_STEP)  # the trapezoid rule's error is 1e-8
        start = math.log(min(scale, 1) * _MIN_NODE)
        uniform_grid = np.arange(start, points[self._is_near].max(initial=0) + _NOISE_RADIUS, step)
        nodes = np.logaddexp(0, uniform_grid)
        weights = step / (1 + np.exp(-uniform_grid)) / math.sqrt(2 * math.pi * variance)
        distances = np.minimum(np.abs(nodes[:, None] - points[self._is_near]), _NEAR_RADIUS + 1)
        self._kernel = weights[:, None] * np.exp(distances**2 / (-2 * variance))
        self._nodes = np.append(nodes, points[self._is_far, None] + _HERMITE_NODES)

    def __call__(self, function: Callable[[Float64Array], Float64Array]) -> Float64Array:
        """Convolve each row of `function(nodes)`, giving shape (row_count, point_count)."""
        values = function(self._nodes)
        near_values, far_values = values[:, : len(self._kernel)], values[:, len(self._kernel) :]
        result = np.zeros((len(values), len(self._is_near)))
        result[:, self._is_near] = near_values @ self._kernel
        result[:, self._is_far] = (
            far_values.reshape(len(values), -1, len(_HERMITE_NODES)) @ _HERMITE_WEIGHTS
        )
        return result


@dataclass(frozen=True)
class Wing:
    """Half a generalised Gaussian: exp(−(d/scale)^exponent) at distance d from `origin`.

    Parameters
    ----------
    scale : float
        Positive width, in the units of the samples.
    exponent : float
        Shape parameter, at least 0.05.
    side : {-1, 1}
        Whether the wing extends below (−1) or above (1) `origin`.
    origin : float
        Position of the peak, in the units of the samples.
    """

    scale: float
    exponent: float
    side: int  # −1 or 1
    origin: float = 0.0

    def __post_init__(self) -> None:
        is_shape_valid = 0 < self.scale < math.inf and _MIN_EXPONENT <= self.exponent < math.inf
        if not (is_shape_valid and math.isfinite(self.origin) and self.side in (-1, 1)):
            raise DenoiseError(
                f"{self} needs finite numbers: a positive scale, "
                f"an exponent from {_MIN_EXPONENT} up, and a side of -1 or 1"
            )

    def compute_falloff(self, distance: Float64Array) -> Float64Array:
        """Return the density at `distance` from `origin`, relative to that at `origin`."""
        with np.errstate(over="ignore"):
            return np.exp(-((distance / self.scale) ** self.exponent))

    def compute_moment(self, order: int) -> float:
        """Return the integral of d^order times the falloff, over d > 0."""
        return self.scale ** (order + 1) * math.gamma((order + 1) / self.exponent) / self.exponent

    def convolve_noise(self, points: Float64Array) -> Float64Array:
        """Return the falloff convolved with unit-variance noise, and its derivative, as (2, n)."""
        distances = self.side * (points - self.origin)
        convolve = NoiseConvolution(distances, scale=self.scale, exponent=self.exponent)
        mass, first_moment = convolve(
            lambda nodes: self.compute_falloff(nodes) * [np.ones_like(nodes), nodes]
        )
        return np.array([mass, self.side * (first_moment - distances * mass)])


@dataclass(frozen=True)
class Prior:
    """A probability density proportional to a sum of wings, which covers eq. 31, 34 and 35.

    Parameters
    ----------
    wings : tuple of Wing
        The terms of the sum. Each has a peak height of 1 before normalisation.

    Attributes
    ----------
    mean, variance : float
        Moments of the density, in sample units and squared sample units.
    """

    wings: tuple[Wing, ...]

    @classmethod
    def generalised_gaussian(cls, *, scale: float, exponent: float, centre: float = 0.0) -> Self:
        """Build the prior proportional to exp(−(|x − centre|/scale)^exponent) (eq. 31).

        Parameters
        ----------
        scale : float
            Positive width, in the units of the samples.
        exponent : float
            1 gives a Laplacian, and 2 a Gaussian of variance scale²/2.
        centre : float
            The mean, in the units of the samples.

        Returns
        -------
        Prior
            A prior with two symmetric wings.
        """
        return cls(tuple(Wing(scale, exponent, side, centre) for side in (-1, 1)))

    @property
    def mean(self) -> float:
        moments = (
            wing.origin * wing.compute_moment(0) + wing.side * wing.compute_moment(1)
            for wing in self.wings
        )
        return sum(moments) / self._mass

    @property
    def variance(self) -> float:
        total = 0.0
        for wing in self.wings:
            offset = wing.side * (wing.origin - self.mean)
            total += (
                offset**2 * wing.compute_moment(0)
                + 2 * offset * wing.compute_moment(1)
                + wing.compute_moment(2)
            )
        return total / self._mass

    @property
    def _mass(self) -> float:
        return sum(wing.compute_moment(0) for wing in self.wings)

    def density(self, values: ArrayLike) -> Float64Array:
        """Evaluate the normalised probability density.

        Parameters
        ----------
        values : array_like
            Clean values, of any shape.

        Returns
        -------
        ndarray of float64
            Probability per sample unit, in the shape of `values`.
        """
        total = np.zeros(np.shape(values))
        for wing in self.wings:
            distance = wing.side * (np.asarray(values, np.float64) - wing.origin)
            total += np.heaviside(distance, 0.5) * wing.compute_falloff(np.abs(distance))
        return total / self._mass

    def sample(self, count: int, rng: np.random.Generator) -> Float64Array:
        """Draw independent samples. In each wing, (d/scale)^exponent has a gamma distribution.

        Parameters
        ----------
        count : int
            Number of samples.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        ndarray of float64, shape (count,)
            The samples, in random order.
        """
        probabilities = [wing.compute_moment(0) / self._mass for wing in self.wings]
        wing_samples = [
            wing.origin
            + wing.side
            * wing.scale
            * rng.gamma(1 / wing.exponent, size=wing_count) ** (1 / wing.exponent)
            for wing, wing_count in zip(
                self.wings, rng.multinomial(count, probabilities), strict=True
            )
        ]
        return rng.permutation(np.concatenate(wing_samples))

    def rescale(self, factor: float) -> Self:
        """Return the prior of `factor` times the variable."""
        wings = (
            replace(wing, scale=wing.scale * factor, origin=wing.origin * factor)
            for wing in self.wings
        )
        return type(self)(tuple(wings))

    def compute_correction(self, points: Float64Array) -> Float64Array:
        """Return E[X | Y] − Y at `points` for unit noise (eq. 32), or 0 where Y has no density."""
        density, slope = np.sum([wing.convolve_noise(points) for wing in self.wings], axis=0)
        return np.divide(slope, density, out=np.zeros_like(slope), where=density > 0)


def _make_laplacian(center: float) -> Prior:
    return Prior.generalised_gaussian(scale=1, exponent=1, centre=center)


# The paper gives parameters only for "sparse". The others were chosen to match its Table 1.
PRIORS = {
    "laplacian": _make_laplacian(0),
    "shifted": _make_laplacian(5),
    "bimodal": Prior(_make_laplacian(-5).wings + _make_laplacian(5).wings),
    "asymmetric": Prior((Wing(1, 0.392, side=-1), Wing(11, 1.5, side=1))),
    "sparse": Prior.generalised_gaussian(scale=1, exponent=0.5),
}
