"""Denoising with no options."""

import imagecodecs
import numpy as np
import pytest
from scipy import ndimage

from denoise import denoise
from experiments.datasets import compute_clipped_psnr


def make_correlated_noise(shape, blur_sigma=0.8):
    noise = np.random.default_rng(0).standard_normal(shape)
    noise = ndimage.gaussian_filter(noise, blur_sigma, axes=(0, 1))
    return noise / noise.std()


@pytest.mark.parametrize("effort", ["fast", "normal", "best"])
@pytest.mark.parametrize("shape", [(131, 157), (96, 97, 3)])
def test_correlated_noise_is_removed_and_edge_is_preserved(effort, shape):
    clean = np.full(shape, 100.0)
    clean[:, 61:] = 180
    error = denoise(clean + 8 * make_correlated_noise(shape), effort=effort) - clean
    assert error.std() < 0.3 * 8
    assert abs(error[:, 60:62].mean(axis=0)).max() < 7


def test_result_is_independent_of_thread_count():
    image = make_correlated_noise((200, 300))
    assert np.array_equal(denoise(image, threads=1), denoise(image, threads=3))


@pytest.mark.parametrize(
    ("noisy_name", "reference_name", "min_gain_db"),
    [
        ("cc15/d800_iso6400_1_noisy.png", "cc15/d800_iso6400_1_truth.png", 5),
        ("cc15/d600_iso3200_1_noisy.png", "cc15/d600_iso3200_1_truth.png", 1.5),
        ("fmd/Confocal_BPAE_R_1_noisy.png", "fmd/Confocal_BPAE_R_truth.png", 4.5),
        ("fmd/WideField_BPAE_G_1_noisy.png", "fmd/WideField_BPAE_G_truth.png", 7),
    ],
)
def test_psnr_improves_on_real_noise(find_public_data, noisy_name, reference_name, min_gain_db):
    noisy, clean = (
        imagecodecs.imread(find_public_data(name)) for name in (noisy_name, reference_name)
    )
    assert (
        compute_clipped_psnr(denoise(noisy), clean)
        > compute_clipped_psnr(noisy, clean) + min_gain_db
    )


def test_clean_textured_images_are_nearly_unchanged(find_public_data):
    paths = sorted(find_public_data("bsd68").glob("*.png"))
    for index in (0, 12, 21, 28, 35, 67):
        image = imagecodecs.imread(paths[index])
        assert np.std(denoise(image) - image) < 2.6
