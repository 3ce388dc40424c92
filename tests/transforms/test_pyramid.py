import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyrtools.pyramids import SteerablePyramidFreq
from scipy import ndimage

from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import PlaneNoise
from denoise.transforms.pyramid import SteerablePyramid
from denoise.transforms.pyramid_pyrtools import PyrtoolsPyramid

THREAD_POOL = ThreadPool(1)
WHITE_NOISE = PlaneNoise(np.ones((1, 1)))
# The mean of each pixel and its lower right neighbour, which distinguishes 45° from 135°.
DIAGONAL_NOISE = PlaneNoise(np.diag([0.5, 1, 0.5]))


def generate_noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", [(1, 1), (1, 200), (2, 3), (7, 300), (127, 33), (255, 257)])
@pytest.mark.parametrize("pyramid_class", [SteerablePyramid, PyrtoolsPyramid])
def test_synthesis_inverts_analysis(pyramid_class, shape):
    plane, pyramid = generate_noise(shape), pyramid_class(shape)
    reconstruction = pyramid.synthesize(pyramid.analyze(plane, THREAD_POOL), THREAD_POOL)
    assert_allclose(reconstruction, plane, atol=1e-5 if pyramid_class is SteerablePyramid else 1e-4)


@pytest.mark.parametrize("level", range(5))
def test_coefficients_match_pyrtools_on_the_mirrored_image(level):
    """Coefficients are centred on their 2^level pixels, and scaled as a tight frame."""
    plane = generate_noise((64, 96))
    mirrored_plane = np.pad(plane.astype(float), [(0, 64), (0, 96)], "symmetric")
    centered_plane = np.fft.ifft2(
        ndimage.fourier_shift(np.fft.fft2(mirrored_plane), (1 - 2**level) / 2)
    ).real
    expected_bands = SteerablePyramidFreq(centered_plane, height=4, order=3).pyr_coeffs.values()
    actual_bands = SteerablePyramid(plane.shape).analyze(plane, THREAD_POOL)
    pairs = [
        pair
        for pair in zip(actual_bands, expected_bands, strict=True)
        if len(pair[0]) == 64 >> level
    ]
    assert pairs
    for band, expected in pairs:
        assert_allclose(band, expected[: 64 >> level, : 96 >> level] / 2**level, atol=3e-4)


def test_boundaries_are_not_periodic():
    plane = np.zeros((256, 256), np.float32)
    plane[:, :3] = 1
    for band in SteerablePyramid(plane.shape).analyze(plane, THREAD_POOL):
        assert np.abs(band[:, -1]).max() <= 0.01 * np.abs(band).max() + 1e-6


@pytest.mark.parametrize("is_correlated", [False, True])
@pytest.mark.parametrize("pyramid_class", [SteerablePyramid, PyrtoolsPyramid])
def test_noise_of_each_band_matches_a_simulation(pyramid_class, is_correlated):
    white_noise = generate_noise((769, 769))
    plane = (
        (white_noise[1:, 1:] + white_noise[:-1, :-1]) / np.float32(2**0.5)
        if is_correlated
        else white_noise[1:, 1:]
    )
    pyramid = pyramid_class(plane.shape)
    measured_stds = [band.std() for band in pyramid.analyze(plane, THREAD_POOL)[:-1]]
    expected = pyramid.compute_noise_stds(
        (DIAGONAL_NOISE if is_correlated else WHITE_NOISE).compute_power_spectrum
    )
    assert_allclose(measured_stds[:5], expected[:5], rtol=0.015)
    assert_allclose(measured_stds, expected, rtol=0.05)


@pytest.mark.parametrize("shape", [(1, 200), (3, 100), (20, 9)])
def test_band_noise_of_a_thin_image_matches_impulse_responses(shape):
    pyramid = SteerablePyramid(shape)
    impulses = np.eye(np.prod(shape), dtype=np.float32).reshape(-1, *shape)
    energies = [
        [np.mean(band**2) for band in pyramid.analyze(impulse, THREAD_POOL)] for impulse in impulses
    ]
    expected = np.sqrt(np.sum(energies, axis=0))[:-1]
    assert_allclose(
        pyramid.compute_noise_stds(WHITE_NOISE.compute_power_spectrum),
        expected,
        rtol=0.03,
        atol=1e-6,
    )
