import doctest
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from denoise import DenoiseError, NoiseModel, denoise, estimate_noise
from denoise.api import arrays
from denoise.core.color import OPPONENT_BASIS
from experiments.datasets import add_gaussian_noise


@pytest.fixture
def color_image(photograph):
    return add_gaussian_noise(
        np.dstack([photograph * gain for gain in (1, 0.8, 0.5)])[:64, :80], 10, 0
    )


def test_documented_examples_pass():
    document_path = Path(__file__).parents[2] / "docs" / "library.md"
    for failed, attempted in (
        doctest.testmod(arrays),
        doctest.testfile(document_path, module_relative=False),
    ):
        assert attempted and not failed


def test_channel_and_frame_axes_accept_any_position(color_image):
    expected = denoise(color_image, sigma=10)
    assert np.array_equal(
        denoise(color_image.transpose(2, 0, 1), sigma=10, channel_axis=0),
        expected.transpose(2, 0, 1),
    )
    stack = denoise(
        np.stack([color_image[::-1], color_image], axis=2),
        sigma=10,
        frame_axis=2,
        frames="independent",
    )
    assert np.array_equal(stack[:, :, 1], expected)


@pytest.mark.parametrize(
    "options", [{"frame_axis": -1, "frames": "independent"}, {"colour": False}]
)
def test_last_axis_of_length_three_can_be_non_color(color_image, options):
    assert np.array_equal(
        denoise(color_image, sigma=10, **options)[..., 1], denoise(color_image[..., 1], sigma=10)
    )


def test_alpha_is_preserved_and_transparent_pixels_are_ignored(color_image):
    image = np.dstack([color_image, np.tile(np.arange(80), (64, 1)) // 10])
    altered_image = image.copy()
    altered_image[:, :10, :3] = 1000
    result = denoise(altered_image, sigma=10)
    assert np.array_equal(result[..., 3], image[..., 3])
    assert np.array_equal(result[:, :10], altered_image[:, :10])
    assert np.array_equal(result[:, 10:], denoise(image, sigma=10)[:, 10:])


def test_masked_arrays_keep_their_mask(color_image):
    masked = np.ma.masked_greater(color_image[..., 0], 215)
    result = denoise(masked, sigma=10)
    assert np.array_equal(result.mask, masked.mask)
    assert np.array_equal(result.data[masked.mask], masked.data[masked.mask])


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i2", "i8", "f2", ">f4"])
def test_result_is_independent_of_input_dtype(color_image, dtype):
    rounded = np.clip(color_image, 0, 255).round()
    assert np.std(denoise(rounded.astype(dtype), sigma=10) - denoise(rounded, sigma=10)) < 0.2


def test_strength_and_chroma_scale_the_change(color_image):
    full_change = denoise(color_image, sigma=10) - color_image
    assert_allclose(
        denoise(color_image, sigma=10, strength=0.25) - color_image, full_change / 4, atol=1e-6
    )
    assert np.std(denoise(color_image, sigma=10, strength=2) - color_image) > full_change.std()
    luma_only = (denoise(color_image, sigma=10, chroma=0) - color_image) @ OPPONENT_BASIS.T
    assert_allclose(luma_only, full_change @ OPPONENT_BASIS.T * [1, 0, 0], atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"colour": False}])
def test_estimated_noise_model_reproduces_blind_result(color_image, options):
    noise = estimate_noise(color_image, **options)
    assert isinstance(noise, NoiseModel)
    assert np.array_equal(
        denoise(color_image, noise=noise, **options), denoise(color_image, **options)
    )


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.ones((5, 9, 9)), {}, "channel_axis or frame_axis"),
        (np.ones(9), {}, "two axes"),
        (np.ones((0, 9)), {}, "no pixel"),
        (np.ones((9, 9), bool), {}, "integers or floats"),
        (np.ones((9, 9, 2)), {"channel_axis": 5}, "different axes"),
        (np.eye(9), {"sigma": -1}, "0 or more"),
        (np.eye(9), {"sigma": np.nan}, "finite"),
        (np.eye(9), {"offset": 3}, "needs `gain`"),
        (np.eye(9), {"sigma": 1, "noise": np.sqrt}, "not both"),
        (np.eye(9), {"noise": lambda intensity: -intensity}, "noise function gives"),
        (np.eye(9), {"method": "bm3d"}, "choose from patch"),
        (np.eye(9), {"order": 2}, "applies to method map"),
        (np.eye(9), {"threads": 0}, "1 or more"),
    ],
)
def test_errors_name_the_cause(image, options, message):
    with pytest.raises(DenoiseError, match=message):
        denoise(image, **options)
