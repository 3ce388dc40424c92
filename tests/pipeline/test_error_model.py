"""The error model's kernel and folded network match references, and its training converges."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from denoise import NoiseModel
from denoise.core.options import Options
from denoise.pipeline.uncertainty import network
from denoise.pipeline.uncertainty.cell_means import average_products
from denoise.pipeline.uncertainty.features import compute_features
from experiments.uncertainty import cases, training


def run_white_case(clean, sigma, axes="YX", stated_sigma=None):
    noisy = np.random.default_rng(0).normal(clean, sigma)
    noise = NoiseModel.from_parameters(sigma=stated_sigma or sigma)
    return cases.run_case(cases.ErrorCase(noisy, (clean,), axes, noise), Options(effort="fast"))


@pytest.mark.parametrize("side", [1, 2, 4])
@pytest.mark.parametrize("size", [(1, 1), (7, 30), (16, 9)])
def test_average_products_matches_numpy(size, side):
    first, second, weights = np.random.default_rng(0).normal(size=(3, 2, *size))
    scales = np.array([0.5, 3])[:, None, None]
    products = (first * second * weights * scales).clip(-1, 1)
    padded = np.pad(products, [(0, 0), *((0, -length % side) for length in size)], "edge")
    expected = padded.reshape(2, -1, side, padded.shape[2] // side, side).mean(axis=(2, 4))
    assert_allclose(average_products(first, second, weights, scales, side, 1), expected, atol=1e-6)


@pytest.mark.parametrize("axes", ["YX", "YXS", "TYX"])
def test_folded_network_matches_the_dense_one(photograph, monkeypatch, axes):
    monkeypatch.setattr(network, "BATCH_SIZE", 100)
    gray = photograph[:64, :72]
    clean = {"YX": gray, "YXS": gray[..., None] * [1, 0.8, 0.6], "TYX": np.array([gray] * 3)}[axes]
    trial, weights = run_white_case(clean, 15, axes).trial, network.load_weights()
    features = compute_features(trial, np.arange(len(trial.result)))
    inputs = network._clamp_inputs(weights, features.stack_columns())
    actual = network._evaluate_columns(weights, features.columns).reshape(2, -1)
    assert_allclose(actual, network.evaluate_layers(weights, inputs)[-1], atol=1e-3)


def test_training_omits_a_case_whose_noise_was_missed(photograph):
    scored = run_white_case(photograph[:64, :64], 20, stated_sigma=2)
    assert training.sample_cells(scored, np.random.default_rng(0)) is None


def test_training_is_deterministic_and_fits_the_mean_errors(photograph, monkeypatch):
    monkeypatch.setattr(training, "REWEIGHTING_INTERVAL", 50)
    rng = np.random.default_rng(0)
    trials = [run_white_case(photograph[:96, :96], sigma) for sigma in (5, 20, 50)]
    samples = [training.sample_cells(scored, rng) for scored in trials]
    weights, repeated_weights = (training.train_network(samples, 400) for _ in range(2))
    assert_array_equal(weights["matrix0"], repeated_weights["matrix0"])
    for trial, squared_errors in trials:
        features = compute_features(trial, np.arange(1))
        mse = np.mean((network.predict_std(features, weights) * features.unit) ** 2)
        assert mse == pytest.approx(squared_errors.mean(), rel=0.3)
