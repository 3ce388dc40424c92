import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from denoise.hirakawa import GaussianPrior, TransformNoise, maximise_posterior


def make_detail_prior(transform, variance):
    return GaussianPrior(transform.unflatten(np.r_[np.inf, [variance] * (transform.size - 1)]))


@pytest.mark.parametrize("order", [None, 2])
def test_maximum_matches_scipy_minimize(transform, order, rng):
    counts = rng.poisson(rng.uniform(10, 30, transform.shape))
    noise, noisy = TransformNoise(transform, np.sqrt, order), transform.forward(counts)
    prior = make_detail_prior(transform, 200.0)

    def compute_loss(samples):
        clean = transform.forward(transform.unflatten(samples))
        return -noise.log_likelihood(noisy, clean) - prior.log_density(clean).sum()

    expected = minimize(compute_loss, counts.ravel())
    result = maximise_posterior(noisy, noise, prior)
    assert_allclose(transform.inverse(result.estimate).ravel(), expected.x, atol=2e-3)
    assert_allclose(result.log_posteriors[-1], -expected.fun)


def test_no_step_lowers_the_posterior_at_low_counts(transform, rng):
    noisy = transform.forward(rng.poisson(rng.uniform(0.2, 4, (30, *transform.shape))))
    noise, prior = TransformNoise(transform, np.sqrt), make_detail_prior(transform, 30.0)
    estimates = [
        maximise_posterior(noisy, noise, prior, max_steps=max_steps).estimate
        for max_steps in range(7)
    ]
    log_posteriors = [
        noise.log_likelihood(noisy, x) + prior.log_density(x).sum(transform.axes) for x in estimates
    ]
    increments = np.diff(log_posteriors, axis=0)
    assert (increments >= 0).all()
    # Some step is rejected and then followed by a shorter, accepted step.
    assert ((increments[:-1] == 0) & (increments[1:] > 0.01)).any()
    assert (increments.sum(axis=0) > 0).all()
    assert (transform.inverse(estimates[-1]) > 0).all()


def test_gaussian_noise_gives_the_wiener_estimate(transform, rng):
    noisy = transform.forward(rng.normal(0, 3, transform.shape))
    noise = TransformNoise(transform, lambda f: np.full_like(f, 2.0))
    estimate = maximise_posterior(noisy, noise, GaussianPrior(50.0)).estimate
    assert_allclose(estimate, noisy * 50 / (50 + 4 * transform.size), atol=1e-6)


def test_keep_mean_preserves_flux_and_zero_signals(transform, rng):
    counts = np.stack([rng.poisson(9, transform.shape), np.zeros(transform.shape)])
    noise, prior = TransformNoise(transform, np.sqrt), make_detail_prior(transform, 30.0)
    result = maximise_posterior(transform.forward(counts), noise, prior, keep_mean=True)
    samples = transform.inverse(result.estimate)
    assert_allclose(samples[0].sum(), counts.sum())
    assert samples[0].std() > 0
    assert not samples[1].any()
