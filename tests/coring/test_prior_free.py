import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq, isotonic_regression

from denoise import DenoiseError
from denoise.coring import (
    CONVERGENT,
    PRINTED,
    PRIORS,
    BinRule,
    local_fit,
    log_derivative,
    optimum,
    prior_free,
)
from denoise.coring.histograms import compute_histogram


def measure_loss_db(name, snr, *, sample_count, seed_count, bins=None):
    """Return the squared error of `prior_free` relative to that of `optimum`, in dB."""
    prior, errors = PRIORS[name], []
    sigma = math.sqrt(prior.variance / 10 ** (snr / 10))
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        clean = prior.sample(sample_count, rng)
        noisy = clean + sigma * rng.standard_normal(sample_count)
        estimates = (
            prior_free(noisy, sigma=sigma, bins=bins),
            optimum(noisy, sigma=sigma, prior=prior),
        )
        errors.append(np.mean((estimates - clean) ** 2, axis=1))
    return 10 * math.log10(np.divide(*np.sum(errors, axis=0)))


@pytest.mark.parametrize("bins", [None, CONVERGENT])
def test_gaussian_prior_gives_the_wiener_gain(bins):
    noisy = np.random.default_rng(0).normal(7, math.hypot(3, 2), 400_000)
    at = np.linspace(0, 14, 15)
    expected = 7 + (at - 7) * 9 / 13
    assert_allclose(prior_free(noisy, sigma=2, bins=bins, at=at), expected, atol=0.12)


def test_two_point_prior_gives_a_hyperbolic_tangent():
    rng = np.random.default_rng(0)
    noisy = rng.choice([-2.0, 2.0], 400_000) + rng.standard_normal(400_000)
    at = np.linspace(-3.5, 3.5, 15)
    assert_allclose(prior_free(noisy, sigma=1, at=at), 2 * np.tanh(2 * at), atol=0.12)


@pytest.mark.parametrize("snr", [1.8, 10.8])
@pytest.mark.parametrize("name", PRIORS)
def test_blend_error_is_close_to_the_optimum(name, snr):
    assert measure_loss_db(name, snr, sample_count=90_000, seed_count=1) < 0.05
    assert measure_loss_db(name, snr, sample_count=9_000, seed_count=8) < 0.09


def test_only_the_corrected_rule_converges():
    printed_loss, corrected_loss = (
        measure_loss_db("laplacian", 1.8, sample_count=1_000_000, seed_count=1, bins=bins)
        for bins in (PRINTED, CONVERGENT)
    )
    assert corrected_loss < 0.005 < 0.02 < printed_loss


def test_binned_fit_matches_the_paper_on_raw_samples():
    samples = 8 * np.random.default_rng(0).laplace(size=40_000)
    bins = local_fit.CenteredBins(compute_histogram(samples))
    widths = bins.find_widths(2, 1e6)
    for center, width, slope in list(zip(bins.centers, widths, bins.fit(widths)[0], strict=True))[
        200:-200:40
    ]:
        bin_samples = samples[np.abs(samples - center) < width / 2]
        assert bin_samples.size * width**2 == pytest.approx(1e6, rel=0.02)
        offset = (bin_samples.mean() - center) / (width / 2)  # eq. 14
        root = brentq(lambda z, u=offset: 1 / math.tanh(z) - 1 / z - u, -50, 49)
        assert slope == pytest.approx(2 / width * root, abs=0.003)


@pytest.mark.parametrize("power", [0, 2, math.inf])
def test_every_bin_rule_has_the_requested_mean_width(power):
    bins = local_fit.CenteredBins(
        compute_histogram(5 * np.random.default_rng(0).laplace(size=9000))
    )
    widths = bins.find_widths_with_mean(power, 4, radius=math.inf)
    assert np.average(widths, weights=bins.counts) == pytest.approx(4, rel=0.01)
    assert (np.ptp(widths) == 0) == (power == math.inf)


@pytest.mark.parametrize("power", [0, 2, math.inf])
def test_log_derivative_of_a_laplacian_and_a_cauchy(power):
    rng, at, bins = np.random.default_rng(0), np.array([-3, -2, 2, 3]), BinRule(power=power)
    laplacian, cauchy = rng.laplace(size=300_000), math.sqrt(2) * rng.standard_cauchy(300_000)
    assert_allclose(log_derivative(laplacian, bins=bins, at=at), -np.sign(at), atol=0.15)
    assert_allclose(log_derivative(cauchy, bins=bins, at=at), -at / (1 + at**2 / 2), atol=0.08)


def test_monotone_kernel_is_isotonic_regression():
    rng = np.random.default_rng(0)
    values, weights = np.linspace(0, 5, 200) + rng.normal(size=200), rng.uniform(0.1, 9, 200)
    expected = isotonic_regression(values, weights=weights).x
    assert_allclose(local_fit.fit_isotonic_regression(values, weights), expected)


def test_mismatched_array_lengths_are_rejected():
    histogram = compute_histogram(np.arange(9.0))
    with pytest.raises(DenoiseError, match="histogram is"):
        local_fit.CenteredBins(histogram[:-1])
    with pytest.raises(DenoiseError, match="widths is"):
        local_fit.CenteredBins(histogram).fit(np.ones(8))
    with pytest.raises(DenoiseError, match="weights is"):
        local_fit.fit_isotonic_regression(np.ones(9), np.ones(8))


@pytest.mark.parametrize("sigma", [2, 10, 1000])
def test_overestimated_sigma_does_not_amplify_noise(sigma):
    assert prior_free(np.random.default_rng(0).normal(size=9000), sigma=sigma).std() < 0.05


def test_outlier_is_preserved_without_degrading_other_estimates():
    noisy = np.append(np.random.default_rng(0).normal(size=9000), 1e12)
    estimates = prior_free(noisy, sigma=1)
    assert estimates[-1] == pytest.approx(1e12, abs=1)
    assert estimates[:-1].std() < 0.1
