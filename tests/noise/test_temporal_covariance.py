"""Frame differences of a static scene correct an underestimate of correlated noise."""

import numpy as np
import pytest
from scipy import ndimage

from denoise.core.frame import Frame
from denoise.noise.estimation import temporal_covariance
from denoise.noise.model import NoiseModel, ParametricNoiseCurve


def make_correlated_noise(frame_count, blur_sigma, seed):
    white_noise = np.random.default_rng(seed).standard_normal((frame_count, 192, 192, 1))
    blurred = ndimage.gaussian_filter(white_noise, blur_sigma, axes=(1, 2))
    return blurred / blurred.std()


def estimate_with_added_noise(scenes, sigma=8, frame_order=(0, 1, 2, 3)):
    noisy = scenes + 10 * make_correlated_noise(4, 0.8, 0)
    return temporal_covariance.estimate_covariance(
        lambda index: Frame(noisy[frame_order[index]]),
        range(4),
        NoiseModel((ParametricNoiseCurve(sigma),)),
    )


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 0, 1, 2)])
def test_variance_and_correlation_are_estimated_despite_duplicate_frame(order):
    autocovariance = estimate_with_added_noise(
        20 * make_correlated_noise(1, 3, 1), frame_order=order
    )[0]
    assert autocovariance[15, 15] == pytest.approx((10 / 8) ** 2, rel=0.05)
    assert autocovariance[15, 16] / autocovariance[15, 15] == pytest.approx(
        np.exp(-1 / 4 / 0.8**2), abs=0.03
    )


def test_gray_movie_stored_as_rgb_gives_one_plane():
    assert estimate_with_added_noise(
        20 * make_correlated_noise(1, 3, 1).repeat(3, axis=3)
    ).shape == (1, 31, 31)


def test_time_varying_noise_gives_no_estimate():
    noisy = 20 * make_correlated_noise(1, 3, 1) + np.repeat([10, 12], 4)[
        :, None, None, None
    ] * make_correlated_noise(8, 0.8, 0)
    assert (
        temporal_covariance.estimate_covariance(
            lambda index: Frame(noisy[index]), range(8), NoiseModel((ParametricNoiseCurve(8),))
        )
        is None
    )


def test_moving_scene_gives_no_estimate():
    scene = 20 * make_correlated_noise(1, 3, 1)[0]
    assert (
        estimate_with_added_noise(
            np.array([np.roll(scene, index, 0) for index in range(4)]), sigma=9
        )
        is None
    )


def test_independent_textures_give_no_estimate():
    assert estimate_with_added_noise(5 * make_correlated_noise(4, 1, 1)) is None


def test_correct_noise_model_is_not_overridden():
    assert estimate_with_added_noise(20 * make_correlated_noise(1, 3, 1), sigma=10) is None
