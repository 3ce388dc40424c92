"""Each risk estimate against the true risk, in seeded simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from denoise.core.errors import UsageError
from denoise.hirakawa import (
    Transform,
    TransformNoise,
    exact_pointwise_risk,
    exact_risk,
    modified_risk,
    pointwise_risk,
    poisson_covariance,
    soft_threshold,
)


def simulate_coefficients(transform, mean, rng, draw_count=30_000):
    signal = mean * np.linspace(0.1, 1.9, transform.size).reshape(transform.shape)
    counts = rng.poisson(signal, (draw_count, *transform.shape))
    return transform.forward(signal), transform.forward(counts)


def compute_true_risk(transform, clean, estimate):
    return (np.abs(estimate - clean) ** 2).sum(transform.axes).mean()


def test_poisson_covariance_satisfies_proposition_4_1(transform, rng):
    clean, noisy = simulate_coefficients(transform, 2, rng)
    noise = TransformNoise(transform, lambda f: np.sqrt(np.abs(f)))
    matrix = noise.matrix(noisy[0])
    estimates = poisson_covariance(noisy, transform)
    assert_allclose(estimates[0], transform.size * matrix.conj().T @ matrix, atol=1e-9)
    assert_allclose(estimates.mean(axis=0), noise.covariance(clean), atol=0.1)


def test_modified_risk_is_unbiased_for_a_linear_estimator(transform, phi, rng):
    clean, noisy = simulate_coefficients(transform, 1, rng)
    jacobian = phi @ rng.normal(0, 0.3, phi.shape) @ np.linalg.inv(phi)
    change = transform.unflatten(transform.flatten(noisy) @ jacobian.T)
    estimate = modified_risk(noisy, change, jacobian, transform).total.mean()
    assert_allclose(estimate, compute_true_risk(transform, clean, noisy + change), rtol=0.015)


def test_pointwise_risk_is_unbiased_at_high_counts_but_not_as_printed(transform, rng):
    clean, noisy = simulate_coefficients(transform, 50, rng)
    shrinkage = soft_threshold(noisy, 2 * np.sqrt(50 * transform.size))
    risk = pointwise_risk(noisy, shrinkage, transform)
    true_risk = compute_true_risk(transform, clean, noisy + shrinkage.change)
    assert_allclose(risk.total.mean(), true_risk, rtol=0.02)
    assert (risk.change + risk.noise + risk.divergence / transform.size**2).mean() > 1.1 * true_risk


def test_pointwise_risk_matches_the_trace_formula(transform, phi, rng):
    noisy = simulate_coefficients(transform, 5, rng, draw_count=1)[1][0]

    def compute_change(noisy):
        return soft_threshold(noisy, 1.1 * np.sqrt(transform.get_dc(noisy))).change

    steps = 1e-6 * transform.unflatten(phi)
    sample_jacobian = (
        transform.flatten(compute_change(noisy + steps) - compute_change(noisy - steps)).T / 2e-6
    )
    expected = modified_risk(
        noisy, compute_change(noisy), sample_jacobian @ np.linalg.inv(phi), transform
    )
    photon_count = transform.get_dc(noisy)
    shrinkage = soft_threshold(noisy, 1.1 * np.sqrt(photon_count))
    dc_slope = np.where(
        np.abs(noisy) > 1.1 * np.sqrt(photon_count), shrinkage.change / (2 * photon_count), 0
    )
    risk = pointwise_risk(noisy, shrinkage._replace(dc_slope=dc_slope), transform)
    assert_allclose(risk, expected, rtol=1e-6)


@pytest.mark.parametrize("mean", [0.2, 1])
def test_exact_risk_is_unbiased_at_low_counts(transform, mean, rng):
    clean, noisy = simulate_coefficients(transform, mean, rng, draw_count=20_000)

    def compute_change(noisy):
        return soft_threshold(noisy, np.sqrt(transform.get_dc(noisy))).change

    true_risk = compute_true_risk(transform, clean, noisy + compute_change(noisy))
    assert_allclose(exact_risk(noisy, compute_change, transform).total.mean(), true_risk, rtol=0.04)


def test_exact_pointwise_risk_matches_exact_risk(rng):
    transform = Transform("hadamard", (4, 4))
    noisy = simulate_coefficients(transform, 0.2, rng, draw_count=200)[1]

    def compute_change(noisy, photon_count):
        return soft_threshold(noisy, np.sqrt(photon_count)).change

    expected = exact_risk(
        noisy, lambda noisy: compute_change(noisy, transform.get_dc(noisy)), transform
    )
    assert_allclose(exact_pointwise_risk(noisy, compute_change, transform), expected, atol=1e-9)
    with pytest.raises(UsageError, match="use exact_risk"):
        exact_pointwise_risk(noisy, compute_change, Transform("fourier", (4, 4)))
