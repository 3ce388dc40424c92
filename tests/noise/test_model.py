"""Specification, simulation and variance stabilisation of noise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from denoise import NoiseModel, denoise
from denoise.core.frame import Frame
from denoise.noise.clipping import find_channel_ranges
from denoise.noise.model import ParametricNoiseCurve
from denoise.noise.piecewise import LookupTable
from denoise.noise.simulate import add_noise
from denoise.noise.stabilizer_selection import create_stabilizer

CURVES = [
    ParametricNoiseCurve(4),
    ParametricNoiseCurve(gain=2, offset=10),
    ParametricNoiseCurve(3, 0.5),
    ParametricNoiseCurve(speckle=0.2),
    lambda f: 1 + f / 20,
]
INTENSITIES = np.array([14.0, 30, 200])


def simulate_flat_frames(curve):
    clean = np.broadcast_to(INTENSITIES[:, None, None], (3, 300, 300))
    return add_noise(clean, NoiseModel((curve,)), np.random.default_rng(0))


def test_terms_add_in_variance():
    noise = NoiseModel.from_parameters(sigma=2, gain=3, offset=10, speckle=0.1)
    assert_allclose(noise.std([0, 50]) ** 2, [4, 4 + 3 * 40 + 25])


@pytest.mark.parametrize("curve", CURVES)
def test_simulation_follows_the_model(curve):
    noisy = simulate_flat_frames(curve)
    assert_allclose(noisy.mean(axis=(1, 2)), INTENSITIES, rtol=0.005)
    assert_allclose(noisy.std(axis=(1, 2)), curve(INTENSITIES), rtol=0.01)


def test_simulated_photon_counts_are_integers():
    counts = (simulate_flat_frames(ParametricNoiseCurve(gain=2, offset=10)) - 10) / 2
    assert_allclose(counts, counts.round(), atol=1e-9)


def test_simulation_follows_the_covariance():
    covariance = np.outer([0.4, 1, 0.4], [0, 1, 0])[None]
    noise = add_noise(
        np.zeros((400, 400, 1)),
        NoiseModel((ParametricNoiseCurve(1),), covariance),
        np.random.default_rng(0),
    )
    autocovariances = [
        noise.var(),
        np.mean(noise[1:] * noise[:-1]),
        np.mean(noise[:, 1:] * noise[:, :-1]),
    ]
    assert_allclose(autocovariances, [1, 0.4, 0], atol=0.02)


@pytest.mark.parametrize("curve", CURVES)
def test_stabilizer_gives_unit_variance_and_unbiased_inverse(curve):
    noisy = simulate_flat_frames(curve)
    (channel_range,) = find_channel_ranges([Frame(noisy.reshape(-1, 300, 1))], [curve])
    stabilizer, result = create_stabilizer(curve, channel_range), np.empty_like(noisy)
    stabilized = stabilizer.apply_forward(noisy)
    assert_allclose(stabilized.std(axis=(1, 2)), 1, atol=0.07)
    means = np.broadcast_to(stabilized.mean(axis=(1, 2), keepdims=True), noisy.shape)
    stabilizer.apply_inverse(means.copy(), stabilized, noisy, result)
    assert_allclose(result.mean(axis=(1, 2)), INTENSITIES, rtol=0.005)


def test_lookup_table_matches_np_interp():
    points, positions = np.linspace(-3, 40, 44), np.linspace(-9, 50, 999, dtype=np.float32)
    assert_allclose(
        LookupTable(points, points**2)(positions),
        np.interp(positions, points, points**2),
        atol=0.03,
    )


def test_overestimated_sigma_preserves_mean_of_clipped_shadows():
    noisy = np.clip(np.random.default_rng(0).normal(8, 6, (128, 128)).round(), 0, None)
    assert denoise(noisy, sigma=20).mean() == pytest.approx(8, abs=0.5)
