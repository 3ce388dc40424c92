import numpy as np
import pytest
from numpy.testing import assert_allclose

from denoise import DenoiseError
from denoise.coring.histograms import KNOTS, PiecewiseLinear, compute_histogram

VALUES = (10 * np.random.default_rng(0).standard_cauchy(5000)).astype(np.float32)


def test_linear_binning_splits_each_weight_between_two_knots():
    weights = np.random.default_rng(1).normal(size=VALUES.size)
    knot_index, fraction = np.divmod(np.interp(VALUES / 2, KNOTS, np.arange(len(KNOTS))), 1)
    expected = np.zeros(len(KNOTS))
    np.add.at(expected, knot_index.astype(int), weights * (1 - fraction))
    np.add.at(expected, knot_index.astype(int) + 1, weights * fraction)
    assert_allclose(compute_histogram(VALUES, unit=2, weights=weights), expected, atol=1e-3)


def test_values_beyond_the_grid_are_counted_at_its_ends():
    counts = compute_histogram(np.array([-np.inf, -1e30, 1e30, np.inf]))
    assert_allclose(counts[[0, -1]], 2, atol=1e-3)


def test_function_interpolates_and_is_constant_beyond_its_knots():
    knots = KNOTS[3000:5000:7]
    curve = PiecewiseLinear(knots, np.sin(knots / 9))
    expected = 3 * np.interp(VALUES / 3, knots, curve.ordinates)
    assert_allclose(curve(VALUES, unit=3), expected, atol=1e-4)


def test_odd_part_changes_sign_with_its_argument():
    odd_part = PiecewiseLinear(np.array([-1.0, 2.0]), np.array([1.0, 4.0])).get_odd_part()
    assert_allclose(
        odd_part(np.array([-2.0, -1.0, 0.0, 1.0, 2.0])), [-1.5, -1, 0, 1, 1.5], rtol=1e-6
    )


def test_nan_is_binned_within_bounds():
    assert compute_histogram(np.array([np.nan, -np.nan])).sum() == pytest.approx(2)


@pytest.mark.parametrize("count", [0, VALUES.size - 1, VALUES.size + 1])
def test_mismatched_weight_count_is_rejected(count):
    with pytest.raises(DenoiseError, match="weights is"):
        compute_histogram(VALUES, weights=np.ones(count))


@pytest.mark.parametrize(
    "out",
    [
        np.empty(3, np.float32),
        np.empty(4, np.float64),
        np.empty(8, np.float32)[::2],
        np.frombuffer(bytes(16), np.float32),
    ],
    ids=["short", "float64", "strided", "read-only"],
)
def test_invalid_output_array_is_rejected(out):
    with pytest.raises(DenoiseError, match="out is"):
        PiecewiseLinear(KNOTS, KNOTS)(np.ones(4), out=out)
