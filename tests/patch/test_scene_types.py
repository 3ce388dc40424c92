"""Constant scenes get the gain of their mean frame, and smooth ones lose nothing by joining."""

import numpy as np
import pytest
from scipy import ndimage

from denoise import denoise
from denoise.methods.patch.constant_scene import find_changes
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr
from experiments.simulation.calcium import simulate_transients

SIGMA = 20


def denoise_fast(noisy):
    return denoise(noisy, sigma=SIGMA, axes="TYX", effort="fast")


@pytest.mark.parametrize("frame_count", [12, 32])
def test_fast_matches_the_mean_frame_of_a_still_scene(photograph, frame_count):
    scene = photograph[:128, :128]
    noisy = add_gaussian_noise(np.array([scene] * frame_count), SIGMA, 0)
    mean_result = denoise(noisy.mean(axis=0), sigma=SIGMA / frame_count**0.5, effort="fast")
    expected = compute_clipped_psnr(mean_result, scene)
    assert compute_clipped_psnr(denoise_fast(noisy)[3], scene) > expected - 0.3


@pytest.mark.parametrize("amplitude", [1.5, 5])
def test_fast_keeps_a_small_moving_object_in_a_still_scene(photograph, amplitude):
    rows, columns = np.indices((160, 160))
    distances = np.array([np.hypot(rows - 70, columns - 40 - index) for index in range(24)])
    change = amplitude * SIGMA * np.exp(-(distances**2) / 12)
    clean = photograph[:160, :160] + change
    error = denoise_fast(add_gaussian_noise(clean, SIGMA, 0)) - clean
    assert np.sum(error * change) / np.sum(change**2) > -0.2


def test_changes_are_found_only_where_frames_differ():
    rng, covariance = np.random.default_rng(0), np.ones((1, 1))
    frames = rng.standard_normal((16, 100, 300), np.float32)
    assert not find_changes(frames, covariance).any()
    frames[::2, :32, :32] += 0.6 * rng.standard_normal((32, 32), np.float32)
    weights = find_changes(frames, covariance)
    assert weights[:32, :32].min() == 1
    assert not weights[:, 200:].any()


def test_fast_keeps_the_peaks_of_decaying_transients(photograph):
    movie = add_gaussian_noise(np.array([photograph[:160, :160]] * 20), SIGMA, 0)
    background, fractions = denoise_fast(movie), []
    for seed in range(3):
        transients = simulate_transients(movie, 6, 1, seed)
        peaks = transients.measure_peaks(denoise_fast(movie + transients.signal) - background)
        fractions.append(peaks / transients.measure_peaks(transients.signal))
    assert np.mean(fractions) > 0.9


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize(("width", "duration"), [(16, 0), (32, 0), (20, 0.7)])
def test_joining_smooth_frames_that_change_loses_nothing(effort, width, duration):
    field = np.random.default_rng(1).standard_normal((6, 160, 160))
    field = ndimage.gaussian_filter(field, (duration, width, width))
    clean = 128 + 25 * field / field.std()
    noisy = add_gaussian_noise(clean, SIGMA, 0)
    joint, independent = (
        compute_clipped_psnr(
            denoise(noisy, sigma=SIGMA, axes="TYX", effort=effort, frames=mode), clean
        )
        for mode in ("auto", "independent")
    )
    assert joint > independent - 0.2
