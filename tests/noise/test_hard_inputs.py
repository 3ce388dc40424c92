"""Detail that resembles noise is kept, and noise that resembles detail is removed."""

import imagecodecs
import numpy as np
import pytest
from scipy import ndimage

from denoise import denoise, denoise_with_report
from denoise.io.formats.jpeg_segments import parse_jpeg
from denoise.noise.model import MIN_NOISE_RATIO
from experiments.datasets import add_gaussian_noise, load_clean_images
from experiments.simulation.camera import create_camera
from experiments.simulation.structured_scenes import HELD_OUT_SCENES, STRUCTURED_SCENES


def compute_gain_db(noisy, clean):
    return 10 * np.log10(np.mean((noisy - clean) ** 2) / np.mean((denoise(noisy) - clean) ** 2))


@pytest.mark.parametrize("family", [*STRUCTURED_SCENES, *HELD_OUT_SCENES])
def test_structured_scene_with_faint_noise_is_not_harmed(family):
    generate_scene = (STRUCTURED_SCENES | HELD_OUT_SCENES)[family]
    clean = 255 * generate_scene(np.random.default_rng(0), 160)[..., 1].astype(float)
    assert compute_gain_db(add_gaussian_noise(clean, 2, 0), clean) > -1


def test_blurred_matrix_code_is_not_taken_for_correlated_noise():
    modules = np.random.default_rng(0).integers(0, 2, (96, 96)).repeat(2, 0).repeat(2, 1)
    clean = ndimage.gaussian_filter(30 + 190.0 * modules, 0.8)
    assert compute_gain_db(add_gaussian_noise(clean, 3, 0), clean) > 0


def test_bars_of_one_pixel_lose_their_noise():
    clean = np.tile(30 + 190.0 * np.random.default_rng(0).integers(0, 2, 192), (192, 1))
    assert compute_gain_db(add_gaussian_noise(clean, 3, 0), clean) > 12


def test_film_grain_in_the_sky_is_removed_despite_a_clean_foreground():
    rng = np.random.default_rng(0)
    clean = np.linspace((230, 170, 100), (150, 80, 60), 384)[:, None] * np.ones((384, 1))
    clean[256:] = (3, 8, 16)
    grain = ndimage.gaussian_filter(rng.standard_normal((384, 384, 1)), (0.7, 0.7, 0))
    grain = grain / grain.std() + 0.2 * rng.standard_normal(clean.shape)
    noisy = clean + np.where(clean[..., :1] > 100, 5, 0.7) * grain
    assert np.std((denoise(noisy) - clean)[:240]) < 0.25 * np.std((noisy - clean)[:240])


@pytest.mark.parametrize("seed", range(4))
def test_demosaiced_noise_on_a_plain_surface_is_removed(seed):
    rng = np.random.default_rng(seed)
    scene = np.full((160, 160, 3), rng.uniform(0.3, 0.5, 3), np.float32)
    capture_image, _ = create_camera(rng, scene, rng, demosaic_only=True)
    assert compute_gain_db(255 * capture_image(True), 255 * capture_image(False)) > 10


@pytest.mark.parametrize(("quality", "expected_step"), [(50, 29), (75, 15), (100, 1)])
def test_quantizer_step_is_read_from_a_jpeg(quality, expected_step):
    jpeg = imagecodecs.jpeg8_encode(np.zeros((16, 16, 3), np.uint8), level=quality)
    assert parse_jpeg(bytes(jpeg)).quantizer_step == expected_step


def test_noise_clipped_at_black_is_not_restored_as_stars():
    rng = np.random.default_rng(0)
    noise = ndimage.gaussian_filter(rng.standard_normal((256, 256, 3)), (0.7, 0.7, 0))
    noisy = np.rint(12 * noise / noise.std() - 3).clip(0).astype(np.uint8)
    assert denoise(noisy).std(axis=(0, 1)).max() < noisy.std() / 6


@pytest.mark.parametrize("rate", [0.1, 0.3, 1])
def test_sparse_photons_are_not_restored_as_stars(rate):
    result = denoise(np.random.default_rng(0).poisson(rate, (384, 384)).astype(np.float32))
    assert np.mean(result > rate + 0.3 * rate**0.5) < 0.001


@pytest.mark.parametrize("family", ["sand", "halftone", "circuit", "composite"])
@pytest.mark.parametrize("height", [8, 96])
def test_correct_noise_that_texture_hides_is_not_contradicted(family, height):
    generate_scene = (STRUCTURED_SCENES | HELD_OUT_SCENES)[family]
    clean = 255 * generate_scene(np.random.default_rng(0), 96)[:height, :, 1].astype(float)
    result = denoise_with_report(add_gaussian_noise(clean, 1, 0), sigma=1, estimate=False)
    assert result.report.noise_summaries[0].measured_over_stated > MIN_NOISE_RATIO


@pytest.mark.parametrize("blur", [0.7, 1.0])
def test_even_grain_over_a_sharp_photograph_is_removed(blur):
    clean = load_clean_images("sample_images")["astronaut"][:256, 100:356, 1]
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(clean.shape), blur)
    noise *= 14 / noise.std()
    assert np.std(denoise(clean + noise, effort="fast") - clean) < 0.8 * 14
