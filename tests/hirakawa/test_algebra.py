"""The noise model against explicit matrices, finite differences and simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import binom
from scipy.stats import norm

from denoise.core.errors import UsageError
from denoise.hirakawa import Transform, TransformNoise, taylor_coefficients
from denoise.noise.model import ParametricNoiseCurve

ORDERS = [None, 0, 1, 3]


def build_permutation_matrix(transform, flat_index):
    unit_vectors = transform.unflatten(np.eye(transform.size))
    index = np.unravel_index(flat_index, transform.shape)
    return transform.flatten(transform.permute(unit_vectors, index)).T


@pytest.fixture
def signal(transform, rng):
    return rng.uniform(6, 14, transform.shape)


def test_fast_transform_matches_the_explicit_matrix(transform, phi, rng):
    signals = rng.integers(0, 256, (2, 3, *transform.shape), dtype=np.uint8)
    coefficients = transform.forward(signals)
    assert_allclose(transform.flatten(coefficients), signals.reshape(2, 3, -1) @ phi, atol=1e-9)
    assert_allclose(transform.inverse(coefficients), signals, atol=1e-9)


def test_permutation_satisfies_corollary_2_3(transform, phi):
    for j in range(transform.size):
        expected = phi @ np.diag(phi[:, j].conj())
        assert_allclose(build_permutation_matrix(transform, j) @ phi, expected, atol=1e-12)


def test_exact_noise_matrix_matches_its_definition(transform, phi, signal, rng):
    noise, clean = TransformNoise(transform, np.sqrt), transform.forward(signal)
    expected = phi @ np.diag(np.sqrt(signal).ravel()) @ np.linalg.inv(phi)
    assert_allclose(noise.matrix(clean), expected, atol=1e-12)
    white_noise = rng.standard_normal(transform.shape)
    assert_allclose(
        noise.mix(clean, white_noise).ravel(), expected @ white_noise.ravel(), atol=1e-12
    )


@pytest.mark.parametrize("order", [0, 1, 2, 7])
def test_taylor_matrix_matches_the_published_polynomial(transform, signal, order):
    clean, size, mean = transform.forward(signal), transform.size, signal.mean()
    detail = sum(clean.flat[j] * build_permutation_matrix(transform, j) for j in range(1, size))
    expected = sum(
        binom(0.5, k) * mean ** (0.5 - k) * np.linalg.matrix_power(detail / size, k)
        for k in range(order + 1)
    )
    assert_allclose(TransformNoise(transform, np.sqrt, order).matrix(clean), expected, atol=1e-10)


@pytest.mark.parametrize(
    ("std", "level", "order", "expected_term"),
    [
        (np.sqrt, 1e-3, 16, lambda k: binom(0.5, k) * 1e-3 ** (0.5 - k)),
        # Just above the offset, where h′ is discontinuous.
        (ParametricNoiseCurve(gain=1, offset=100), 101.0, 16, lambda k: binom(0.5, k)),
        (lambda f: f**0.8, 5.0, 4, lambda k: binom(0.8, k) * 5 ** (0.8 - k)),
        (ParametricNoiseCurve(sigma=3), -2.0, 3, lambda k: 3.0 * (k == 0)),
        (np.sqrt, 0.0, 2, lambda k: 0.0 * k),
    ],
)
def test_taylor_coefficients_match_closed_forms(std, level, order, expected_term):
    assert_allclose(
        taylor_coefficients(std, level, order), expected_term(np.arange(order + 1)), rtol=1e-5
    )


@pytest.mark.parametrize("order", ORDERS)
def test_matrix_derivative_matches_finite_differences(transform, signal, order, rng):
    noise, clean = TransformNoise(transform, np.sqrt, order), transform.forward(signal)
    step = transform.forward(1e-4 * rng.standard_normal(transform.shape))
    matrix_change = sum(
        step[j] * noise.matrix_derivative(clean, j) for j in np.ndindex(transform.shape)
    )
    expected = (noise.matrix(clean + step) - noise.matrix(clean - step)) / 2
    assert_allclose(matrix_change, expected, atol=1e-11)


def test_covariance_matches_simulated_noise(transform, signal, rng):
    noise, clean = TransformNoise(transform, lambda f: f / 4), transform.forward(signal)
    noise_samples = signal / 4 * rng.standard_normal((40_000, *transform.shape))
    errors = transform.flatten(transform.forward(noise_samples))
    covariance = noise.covariance(clean)
    assert_allclose(
        covariance, errors.T @ errors.conj() / 40_000, atol=0.02 * covariance[0, 0].real
    )


@pytest.mark.parametrize("order", ORDERS)
def test_likelihood_matches_the_multivariate_gaussian_density(transform, signal, order, rng):
    noise, clean = TransformNoise(transform, np.sqrt, order), transform.forward(signal)
    noisy = transform.forward(rng.poisson(signal))
    matrix, error = noise.matrix(clean), (noisy - clean).ravel()
    covariance = transform.size * matrix @ matrix.conj().T
    quadratic = (error.conj() @ np.linalg.solve(covariance, error)).real
    expected = -(np.linalg.slogdet(2 * np.pi * covariance)[1] + quadratic) / 2
    assert_allclose(noise.log_likelihood(noisy, clean), expected)


@pytest.mark.parametrize("order", ORDERS)
def test_gradient_matches_finite_differences(transform, signal, order, rng):
    noise = TransformNoise(transform, ParametricNoiseCurve(sigma=1, gain=2, speckle=0.3), order)
    clean, noisy = transform.forward(signal), transform.forward(rng.poisson(signal))
    steps = transform.forward(1e-4 * rng.standard_normal((20, *transform.shape)))
    difference = noise.log_likelihood(noisy, clean + steps) - noise.log_likelihood(
        noisy, clean - steps
    )
    predicted_difference = (noise.gradient(noisy, clean).conj() * steps).real.sum(transform.axes)
    assert_allclose(predicted_difference, difference / 2, atol=1e-11)


@pytest.mark.parametrize("order", [None, 1])
def test_information_equals_the_gradient_covariance(transform, signal, order, rng):
    noise, clean = TransformNoise(transform, lambda f: f, order), transform.forward(signal)
    white_noise, step = (
        transform.forward(rng.standard_normal((n, *signal.shape))) for n in (50_000, 1)
    )
    gradients = noise.gradient(clean + noise.mix(clean, white_noise), clean)
    projections = (gradients.conj() * step).real.sum(transform.axes, keepdims=True)
    expected = (gradients * projections).mean(axis=0)
    assert_allclose(noise.information(clean)(step[0]), expected, atol=0.06 * abs(expected).max())


def test_likelihood_is_zero_outside_the_noise_curve_domain():
    transform = Transform("hadamard", (4,))
    noise, clean = TransformNoise(transform, np.sqrt), transform.forward([[1, 2, 0, -1], [1] * 4])
    assert np.isfinite(noise.log_likelihood(clean, clean)).tolist() == [False, True]
    assert np.isfinite(noise.gradient(clean, clean)).all()


@pytest.mark.parametrize("kind", ["hadamard", "fourier"])
def test_full_image_likelihood_does_not_form_a_matrix(kind, rng):
    transform = Transform(kind, (256, 256))
    image = rng.uniform(5, 9, transform.shape)
    counts = rng.poisson(image)
    noise, clean = TransformNoise(transform, np.sqrt), transform.forward(image)
    expected = norm.logpdf(counts, image, np.sqrt(image)).sum() - image.size * np.log(256)
    assert_allclose(noise.log_likelihood(transform.forward(counts), clean), expected)
    with pytest.raises(UsageError, match="at most 1024"):
        noise.matrix(clean)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Transform("dct", (8,)), "hadamard, fourier"),
        (lambda: Transform("hadamard", (6,)), "powers of two"),
        (lambda: Transform("fourier", (0,)), "1 or more"),
        (lambda: Transform("fourier", (8,)).forward(np.ones(9)), "must end in"),
        (lambda: TransformNoise(Transform("fourier", (8,)), np.sqrt, -1), "0 or more"),
    ],
)
def test_invalid_arguments_are_rejected(invalid_call, message):
    with pytest.raises(UsageError, match=message):
        invalid_call()
