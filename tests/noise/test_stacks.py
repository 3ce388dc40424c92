"""Noise that frames share, and frames that differ from the rest of their stack."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from denoise import denoise, estimate_noise, load_noise
from denoise.core.mosaic import BAYER, X_TRANS
from denoise.noise.estimation.classical import fit_marchenko_pastur
from denoise.noise.estimation.neighbors import Neighborhood, estimate_shift
from experiments.simulation.raw import make_clean_mosaic

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_images"
CAMERA = ndimage.gaussian_filter(
    np.asarray(Image.open(SAMPLE_DIRECTORY / "camera.png"), float), 0.7
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_pan(frame_count, speed=0):
    return np.array([CAMERA[80:176, 150 + speed * index :][:, :96] for index in range(frame_count)])


def compute_rmse(result, clean):
    return np.sqrt(np.mean((result - clean) ** 2))


def denoise_stack(noisy, axes="TYX"):
    return denoise(noisy, axes=axes, effort="fast")


@pytest.mark.parametrize("axes", ["TYX", "ZYX"])
def test_noise_that_adjacent_frames_share_is_measured_in_full(rng, axes, tmp_path):
    clean = make_pan(30)
    noise = ndimage.uniform_filter1d(rng.normal(0, 10 * 3**0.5, clean.shape), 3, 0, mode="wrap")
    model = estimate_noise(clean + noise, axes=axes)
    assert model.std(100) == pytest.approx(10, rel=0.12)
    assert dict(model.correlation_lengths)[axes[0]] in (2, 3, 4)
    single_frames = [denoise(frame, effort="fast") for frame in clean + noise]
    assert compute_rmse(denoise_stack(clean + noise, axes), clean) < compute_rmse(
        single_frames, clean
    )
    model.save(tmp_path / "noise.json")
    assert load_noise(tmp_path / "noise.json").correlation_lengths == model.correlation_lengths


def test_fixed_pattern_counts_as_noise_when_the_scene_moves(rng):
    clean = make_pan(16, speed=3)
    noisy = rng.normal(clean, 6) + rng.normal(0, 8, clean.shape[1:])
    model = estimate_noise(noisy, axes="TYX")
    assert model.std(100) == pytest.approx(10, rel=0.12)
    assert model.fixed_pattern_fraction == pytest.approx(0.64, abs=0.15)


@pytest.mark.parametrize("speed", [0, 2])
def test_grain_that_stays_with_the_scene_is_signal(rng, speed):
    scene = CAMERA + rng.normal(0, 8, CAMERA.shape)
    clean = np.array([scene[80:176, 150 + speed * index :][:, :96] for index in range(16)])
    model = estimate_noise(rng.normal(clean, 4), axes="TYX")
    assert model.std(100) == pytest.approx(4, rel=0.2)


def test_repeats_are_compared_rather_than_slices(rng):
    anatomy = rng.normal(100, 20, (6, 48, 48))
    model = estimate_noise(rng.normal(anatomy, 3, (12, *anatomy.shape)), axes="TZYX")
    assert model.std(100) == pytest.approx(3, rel=0.1)
    assert model.frame_factors is None


def test_bimodal_noise_of_a_photomultiplier_is_measured(rng):
    probability = 0.2 + make_pan(20) / 640
    noisy = rng.normal(50, 15, probability.shape) + (
        rng.random(probability.shape) < probability
    ) * rng.normal(2000, 150, (20, 96, 96))
    model = estimate_noise(noisy, axes="TYX")
    assert model.std(noisy.mean()) == pytest.approx(
        np.std(np.diff(noisy, axis=0)) / 2**0.5, rel=0.15
    )


def test_mask_frame_is_unchanged_and_costs_the_others_nothing(rng):
    clean = make_pan(13)
    noisy = rng.normal(clean, 12)
    expected = compute_rmse(denoise_stack(np.delete(noisy, 4, 0)), clean[1:])
    noisy[4] = clean[4] // 60
    result = denoise_stack(noisy)
    assert np.array_equal(result[4], noisy[4])
    assert compute_rmse(np.delete(result, 4, 0), clean[1:]) < 1.03 * expected


def test_clean_frame_is_not_smoothed_like_the_others(rng):
    clean = make_pan(40)
    noisy = rng.normal(clean, 20)
    clean[13] = CAMERA[300:396, 200:296]
    noisy[13] = rng.normal(clean[13], 1)
    assert compute_rmse(denoise_stack(noisy)[13], clean[13]) < 1.2


def test_bright_artefacts_do_not_cost_the_other_frames(rng):
    clean = make_pan(16)
    noisy, others = rng.normal(clean, 10), np.delete(np.arange(16), [3, 9])
    expected = compute_rmse(denoise_stack(noisy[others]), clean[others])
    noisy[[3, 9], 20:60, 30:70] += 5000
    assert compute_rmse(denoise_stack(noisy)[others], clean[others]) < 1.15 * expected


def test_marchenko_pastur_fit_ignores_a_signal_of_low_rank(rng):
    signal = rng.normal(0, 30, (200, 20, 3)) @ rng.standard_normal((200, 3, 36))
    variances, noise_fractions = fit_marchenko_pastur(rng.normal(signal, 2))
    assert variances.mean() == pytest.approx(4, rel=0.05)
    assert np.median(noise_fractions) == 17 / 20


def test_neighbors_stay_within_their_axis():
    assert Neighborhood("T", length=5, stride=3, lag=2).list_neighbors(19) == [25]


def test_shift_is_found_despite_a_fixed_pattern(rng):
    pattern = rng.normal(0, 8, (64, 64))
    first, second = CAMERA[100:164, 200:264] + pattern, CAMERA[97:161, 205:269] + pattern
    assert estimate_shift(first[None, None], second[None, None]).tolist() == [3, -5]


def test_repeats_of_a_tiny_textured_frame_give_its_noise(rng):
    clean = np.repeat(rng.uniform(0, 255, (1, 14, 14)), 60, axis=0)
    assert estimate_noise(rng.normal(clean, 2), axes="TYX").std(100) == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("pattern", [BAYER, X_TRANS])
def test_texture_in_a_still_raw_burst_is_not_measured_as_noise(rng, pattern):
    scene = rng.normal(120, 6, (192, 192, 1)).repeat(3, axis=2)
    clean = np.array([make_clean_mosaic(scene, pattern)] * 5)
    noise = estimate_noise(rng.normal(clean, 20), axes="TYX", mosaic=pattern)
    assert noise.std(clean.mean()) == pytest.approx(20, rel=0.1)


def test_frame_factors_of_a_raw_burst_do_not_depend_on_its_color_balance(rng):
    clean = make_clean_mosaic(CAMERA[80:208, 150:278, None] * [1, 0.6, 0.5], BAYER)
    stds = 10 * np.linspace(1, 2, 6)
    noisy = rng.normal(clean, stds[:, None, None])
    noise = estimate_noise(noisy, axes="TYX", mosaic=BAYER)
    assert noise.frame_factors * noise.std(clean.mean()) == pytest.approx(stds, rel=0.2)
