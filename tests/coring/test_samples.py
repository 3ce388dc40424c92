import math
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from denoise import DenoiseError, coring
from denoise.coring import PRIORS, choose_threshold, soft_threshold

RNG = np.random.default_rng(0)
CLEAN = RNG.laplace(size=50_000)
NOISY = CLEAN + RNG.normal(size=CLEAN.size)

FITTED_ESTIMATORS = {
    "blend": coring.prior_free,
    "one rule": partial(coring.prior_free, bins=coring.CONVERGENT),
    "ggd": coring.generalised_gaussian,
    "threshold": lambda samples, sigma: soft_threshold(
        samples, threshold=choose_threshold(samples, sigma=sigma)
    ),
}
ESTIMATORS = FITTED_ESTIMATORS | {"optimum": partial(coring.optimum, prior=PRIORS["laplacian"])}
parametrize_estimators = pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)


def test_soft_threshold_is_equation_36():
    assert_array_equal(soft_threshold([-5, -1, 0, 2, 3], threshold=2), [-3, 0, 0, 0, 1])


@pytest.mark.parametrize(("clean", "max_error_ratio"), [(CLEAN, 1.001), (None, 1.005)])
def test_chosen_threshold_minimizes_squared_error(clean, max_error_ratio):
    def compute_error(threshold):
        return np.mean((soft_threshold(NOISY, threshold=threshold) - CLEAN) ** 2)

    chosen_threshold = choose_threshold(NOISY, sigma=1, clean=clean)
    assert compute_error(chosen_threshold) < max_error_ratio * min(
        map(compute_error, np.linspace(0, 2, 101))
    )


def test_oracle_threshold_depends_on_the_clean_data():
    assert choose_threshold(NOISY, sigma=1, clean=NOISY) == 0
    assert choose_threshold(NOISY, sigma=1, clean=0 * NOISY) > np.abs(NOISY).max() - 1 / 16


@pytest.mark.parametrize("factor", [1e-30, 1e30])
@pytest.mark.parametrize("estimator", FITTED_ESTIMATORS.values(), ids=FITTED_ESTIMATORS)
def test_scaling_samples_and_sigma_scales_the_result(estimator, factor):
    rescaled_estimates = estimator(NOISY * factor, sigma=factor) / factor
    assert_allclose(rescaled_estimates, estimator(NOISY, sigma=1), atol=1e-3)


def test_prior_free_is_equivariant_to_a_constant_offset():
    shifted_estimates = coring.prior_free(NOISY + 1e9, sigma=1) - 1e9
    assert_allclose(shifted_estimates, coring.prior_free(NOISY, sigma=1), atol=1e-3)


@parametrize_estimators
def test_degenerate_samples_have_a_defined_result(estimator):
    assert estimator([], sigma=1).shape == (0,)
    assert_allclose(estimator(np.zeros(50), sigma=1), 0, atol=1e-12)
    for samples in ([3], [3] * 50, [0, 1], [-1e20, 0, 1e20]):
        assert np.isfinite(estimator(samples, sigma=1)).all()


def test_prior_free_preserves_constant_samples():
    assert_array_equal(coring.prior_free([3.5] * 9, sigma=1), 3.5)
    assert_array_equal(coring.log_derivative([3.5] * 9), 0)


@parametrize_estimators
def test_zero_sigma_returns_a_copy_and_input_is_not_modified(estimator):
    read_only_samples = NOISY[:500].copy()
    read_only_samples.flags.writeable = False
    assert_array_equal(estimator(read_only_samples, sigma=0), read_only_samples)
    assert not np.shares_memory(estimator(read_only_samples, sigma=0), read_only_samples)
    assert estimator(read_only_samples, sigma=1).dtype == np.float64


@parametrize_estimators
@pytest.mark.parametrize(
    ("samples", "sigma", "message"),
    [
        ([1, math.nan], 1, "NaN"),
        ([1, math.inf], 1, "infinite"),
        (np.ma.array([1, 2], mask=[0, 1]), 1, "masked"),
        ([[1, 2]], 1, "1-D"),
        ([1j], 1, "real"),
        ([1, 2], -1, "sigma is -1"),
        ([1, 2], math.nan, "sigma is nan"),
    ],
)
def test_invalid_samples_are_rejected(estimator, samples, sigma, message):
    with pytest.raises(DenoiseError, match=message):
        estimator(samples, sigma=sigma)


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: coring.BinRule(power=-1),
        lambda: coring.BinRule(constant=0),
        lambda: coring.FitLimits(max_exponent=0),
        lambda: coring.Prior.generalised_gaussian(scale=0, exponent=1),
        lambda: coring.fit_generalised_gaussian([], sigma=1),
        lambda: coring.fit_generalised_gaussian([1], sigma=0),
        lambda: coring.prior_free([], sigma=1, at=[0]),
        lambda: choose_threshold([1, 2], sigma=1, clean=[1]),
        lambda: soft_threshold([1], threshold=-1),
    ],
)
def test_invalid_parameters_are_rejected(invalid_call):
    with pytest.raises(DenoiseError):
        invalid_call()
