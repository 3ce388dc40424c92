"""The maximum a posteriori estimate, by Levenberg-Marquardt (Hirakawa, section 4.1)."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoise.hirakawa.model import FisherInformation, TransformNoise

# Divides λ after an accepted step, and multiplies it after a rejected one.
DAMPING_FACTOR = 4.0
# For conjugate gradients; a less accurate step is still an ascent direction.
SOLVER_TOLERANCE = 1e-6


class CoefficientPrior(Protocol):
    """The protocol of a prior on each coefficient.

    `log_density` and `precision` both take clean coefficients x and return an array of the same
    shape. The gradient of the log-density must be −precision(x)·x.
    """

    def log_density(self, clean: NDArray) -> NDArray: ...

    def precision(self, clean: NDArray) -> NDArray: ...


@dataclass(frozen=True)
class GaussianPrior:
    """Independent zero-mean Gaussian coefficients.

    Parameters
    ----------
    variance : array_like
        E|x_k|², in squared coefficient units, broadcastable to the coefficients' shape. It must be
        positive, and may be infinite.
    """

    variance: ArrayLike

    def log_density(self, clean: NDArray) -> NDArray:
        """Return each coefficient's log-density, without the normalising constant."""
        return -self.precision(clean) * np.abs(clean) ** 2 / 2

    def precision(self, clean: NDArray) -> NDArray:
        """Return 1 / `variance`, in the shape of `clean`."""
        return np.broadcast_to(np.divide(1, self.variance), clean.shape)


class PosteriorMaximum(NamedTuple):
    """The result of `maximise_posterior`.

    Attributes
    ----------
    estimate : ndarray, shape (..., *transform.shape)
        The estimated coefficients x̂.
    log_posteriors : ndarray, shape (step_count + 1, ...)
        Each signal's log-posterior at the start and after each step.
    """

    estimate: NDArray
    log_posteriors: NDArray


def maximise_posterior(
    noisy: ArrayLike,
    noise: TransformNoise,
    prior: CoefficientPrior,
    *,
    keep_mean: bool = False,
    max_steps: int = 50,
    tolerance: float = 1e-9,
) -> PosteriorMaximum:
    """Maximise log p(y | x) + log p(x) for each signal, from a constant start (section 4.1).

    Each step δ solves (Fisher information + prior precision + λI)·δ = gradient, because the printed
    step is a descent direction. A step that lowers the posterior, or makes h zero, is rejected.

    Parameters
    ----------
    noisy : array_like, shape (..., *transform.shape)
        Noisy coefficients y.
    noise : TransformNoise
        The transform and the noise curve.
    prior : CoefficientPrior
        The prior on the clean coefficients x.
    keep_mean : bool
        If True, hold x₀ at y₀, which preserves each signal's sum.
    max_steps : int
        Maximum number of Levenberg-Marquardt steps.
    tolerance : float
        Stop when every signal's predicted gain in log-posterior is below this.

    Returns
    -------
    PosteriorMaximum
        The coefficients `estimate`, in the shape of `noisy`, and the history `log_posteriors`.
    """
    transform, axes = noise.transform, noise.transform.axes
    noisy = transform.unflatten(transform.flatten(noisy)).astype(np.result_type(noisy, float))
    is_detail = transform.unflatten(np.arange(transform.size) > 0)
    is_free = is_detail | (not keep_mean)

    def compute_log_posterior(clean: NDArray) -> NDArray:
        return noise.log_likelihood(noisy, clean) + prior.log_density(clean).sum(axes)

    estimate = np.where(is_detail, 0, noisy)
    history = [compute_log_posterior(estimate)]
    damping = np.zeros_like(transform.get_dc(noisy))
    for _ in range(max_steps):
        precision, information = prior.precision(estimate), noise.information(estimate)
        gradient = is_free * (noise.gradient(noisy, estimate) - precision * estimate)
        step = _solve_step(
            information, precision + damping * information.compute_diagonal(), gradient, is_free
        )
        if (gradient.conj() * step).real.sum(axes).max(initial=0) < tolerance:
            break
        trial_log_posterior = compute_log_posterior(estimate + step)
        is_accepted = np.expand_dims(trial_log_posterior > history[-1], axes)
        estimate = np.where(is_accepted, estimate + step, estimate)
        damping = np.where(is_accepted, damping / DAMPING_FACTOR, damping * DAMPING_FACTOR + 1)
        history.append(np.maximum(trial_log_posterior, history[-1]))
    return PosteriorMaximum(estimate, np.array(history))


def _solve_step(
    fisher: FisherInformation, ridge: NDArray, gradient: NDArray, is_free: NDArray
) -> NDArray:
    """Solve (F + diag(ridge))·δ = gradient for the free coefficients, by conjugate gradients."""
    from scipy.sparse.linalg import LinearOperator, cg

    diagonal = fisher.compute_diagonal() + ridge
    scale = is_free / np.sqrt(np.where(diagonal > 0, diagonal, np.inf))

    def multiply_system(flat_step: NDArray) -> NDArray:
        step = scale * flat_step.reshape(gradient.shape)
        return (scale * (fisher(step) + ridge * step)).ravel()

    system = LinearOperator((gradient.size, gradient.size), multiply_system, dtype=gradient.dtype)
    solution, _ = cg(system, (scale * gradient).ravel(), rtol=SOLVER_TOLERANCE, maxiter=200)
    return scale * solution.reshape(gradient.shape)
