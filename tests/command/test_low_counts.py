"""Detection of photon counts that are too low for integer output."""

import numpy as np
import pytest

from denoise.core.frame import Frame
from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from denoise.report.intensity import compute_local_intensities, has_low_counts

RAMP = np.linspace(0, 1, 256) * np.ones((256, 1))
FLAT = np.ones_like(RAMP)
STARS = np.zeros_like(RAMP)
STARS[::40, ::40] = 3000


def detect_low_counts(image, noise, is_color=False):
    return has_low_counts(compute_local_intensities(Frame(image[..., None])), noise, 1, is_color)


@pytest.mark.parametrize("uncertainty", [None, 0.05])
@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (0.3 * FLAT, True),
        (0.3 + STARS, True),
        (3.3 * FLAT, True),
        (2 * RAMP, True),
        (30 * RAMP, False),
        (100.3 * FLAT, False),
        (200 * (RAMP > 0.8), False),
        (np.where(RAMP > 0.7, 200, 1.5), False),
        (0.3 * (RAMP > 0.6), True),
        (np.where(RAMP > 0.5, 200, 0.3), True),
        (0 * FLAT, False),
    ],
)
def test_low_photon_counts_are_detected(mean, expected, uncertainty):
    counts = np.random.default_rng(0).poisson(mean)
    assert (
        detect_low_counts(
            counts, NoiseModel((ParametricNoiseCurve(gain=1),), uncertainty=uncertainty)
        )
        is expected
    )


def test_counts_are_relative_to_offset():
    counts = 100 + np.random.default_rng(0).poisson(0.3 * FLAT)
    assert detect_low_counts(counts, NoiseModel.from_parameters(gain=1, offset=100))


def test_weak_gaussian_noise_is_not_low_count():
    noise = np.random.default_rng(0).standard_normal(RAMP.shape)
    assert not detect_low_counts(np.rint(255 * RAMP + noise), NoiseModel.from_parameters(sigma=1))
    assert not detect_low_counts(
        np.rint(2.3 + noise).clip(0), NoiseModel.from_parameters(sigma=1.2), is_color=True
    )


def test_local_intensities_exclude_missing_pixels():
    pixels = np.full((48, 48, 1), 7.0)
    pixels[:12], pixels[-12:] = np.nan, 1e9
    assert set(compute_local_intensities(Frame(pixels, masked=pixels > 7))) == {7}


def test_local_intensities_exclude_padding():
    pixels = np.random.default_rng(0).normal(1000, 30, (500, 300, 1)).astype("uint16")
    pixels[:, 100:] = 0
    assert compute_local_intensities(Frame(pixels)).min() > 950
