import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from denoise.coring import (
    PRIORS,
    FitLimits,
    Prior,
    fit_generalised_gaussian,
    generalised_gaussian,
    optimum,
)


def draw_noisy_samples(prior, sigma, sample_count):
    rng = np.random.default_rng(0)
    return prior.sample(sample_count, rng) + sigma * rng.standard_normal(sample_count)


@pytest.mark.parametrize("std", [1e-3, 0.5, 3, 100])
def test_optimum_under_a_gaussian_prior_is_the_wiener_gain(std):
    prior = Prior.generalised_gaussian(scale=std * math.sqrt(2), exponent=2, centre=1e4)
    offsets = math.hypot(std, 2) * np.linspace(-6, 6, 41)
    estimates = optimum(1e4 + offsets, sigma=2, prior=prior)
    assert_allclose(estimates - 1e4, offsets * std**2 / (std**2 + 4), atol=1e-5)


def test_optimum_under_a_laplacian_prior_has_its_closed_form():
    noisy = np.linspace(-60, 60, 201)
    right_log_mass, left_log_mass = (
        special.log_ndtr(sign * noisy - 1) - sign * noisy for sign in (1, -1)
    )
    expected = noisy - np.tanh((right_log_mass - left_log_mass) / 2)
    assert_allclose(optimum(noisy, sigma=1, prior=PRIORS["laplacian"]), expected, atol=1e-3)


@pytest.mark.parametrize("name", PRIORS)
def test_sampler_density_moments_and_optimum_agree(name):
    prior = PRIORS[name]
    step = 0.01
    values = np.arange(-3000, 1000, step) + step / 2
    mass = prior.density(values) * step
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert mass @ values == pytest.approx(prior.mean, abs=0.01)
    assert mass @ (values - prior.mean) ** 2 == pytest.approx(prior.variance, rel=0.005)
    samples = prior.sample(20_000, np.random.default_rng(0))
    assert stats.kstest(samples, lambda x: np.interp(x, values, mass.cumsum())).pvalue > 0.01
    noisy = np.linspace(-12, 12, 7)
    posterior = mass * np.exp(-((noisy[:, None] - values) ** 2) / 8)
    expected = posterior @ values / posterior.sum(axis=1)
    assert_allclose(optimum(noisy, sigma=2, prior=prior), expected, atol=0.005)


@pytest.mark.parametrize(
    ("scale", "exponent", "sigma"), [(1, 0.5, 4), (1, 0.5, 0.05), (3, 1, 2), (5, 2, 1), (5, 8, 1)]
)
def test_fit_recovers_the_prior(scale, exponent, sigma):
    prior = Prior.generalised_gaussian(scale=scale, exponent=exponent)
    noisy = draw_noisy_samples(prior, sigma, 200_000)
    fitted_prior = fit_generalised_gaussian(noisy, sigma=sigma, limits=FitLimits(max_exponent=20))
    assert fitted_prior.wings[0].exponent == pytest.approx(exponent, rel=0.06)
    assert fitted_prior.variance == pytest.approx(prior.variance, rel=0.04)


@pytest.mark.parametrize(("name", "sigma"), [("sparse", 30), ("asymmetric", 8), ("shifted", 1)])
def test_fit_maximizes_the_likelihood_of_unbinned_samples(name, sigma):
    noisy = draw_noisy_samples(PRIORS[name], sigma, 1500) / sigma
    edges = np.sinh(np.linspace(-9, 9, 401)) / 100
    kernel = -np.diff(special.ndtr(noisy[:, None] - edges)) / np.diff(edges)

    def compute_cost(parameters):
        mass = np.diff(stats.gennorm.cdf(edges, parameters[1], scale=math.exp(parameters[0])))
        return -np.log(kernel @ mass + 1e-300).sum()

    wing = fit_generalised_gaussian(noisy, sigma=1).wings[0]
    fitted_parameters = [math.log(wing.scale), wing.exponent]
    scipy_result = optimize.minimize(compute_cost, fitted_parameters, bounds=[(-20, 3), (0.2, 2)])
    assert compute_cost(fitted_parameters) < scipy_result.fun + 0.1


def test_fitted_gaussian_gives_the_wiener_gain():
    noisy = np.random.default_rng(0).normal(0, math.hypot(3, 2), 200_000)
    at = np.linspace(-9, 9, 13)
    assert_allclose(generalised_gaussian(noisy, sigma=2, at=at), at * 9 / 13, atol=0.06)


def test_fit_respects_min_std():
    noise = np.random.default_rng(0).normal(size=50_000)
    assert fit_generalised_gaussian(noise, sigma=1).variance < 0.02
    constrained_prior = fit_generalised_gaussian(noise, sigma=1, limits=FitLimits(min_std=0.5))
    assert constrained_prior.variance == pytest.approx(0.25)
