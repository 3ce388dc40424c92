"""`destripe` and `noise_region`, and the evidence that a file gives about its noise."""

import numpy as np
import pytest
from astropy.io import fits
from PIL import Image
from scipy import ndimage

from denoise import DenoiseError, denoise, denoise_file, estimate_noise
from denoise.io import open_file


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("keywords", [{}, {"sigma": 2}])
def test_strong_line_offsets_are_content_unless_destripe_is_given(rng, keywords):
    lines = np.broadcast_to(rng.normal(0, 10, 160), (128, 160))
    noisy = rng.normal(100 + lines, 2)
    assert np.std(denoise(noisy, effort="fast", **keywords) - lines) < 1
    assert np.std(denoise(noisy, effort="fast", destripe=True, **keywords)) < 4


@pytest.mark.parametrize("shape", [(1, 900), (6, 300), (300, 9), (14, 200)])
def test_thin_image_is_denoised_if_smooth_and_unharmed_if_detailed(rng, shape):
    waves = 100 + 40 * np.sin(np.indices(shape).sum(axis=0) / 14)
    assert np.std(denoise(rng.normal(waves, 5), effort="fast") - waves) < 3.5
    bars = 30 + 190.0 * (np.sin(np.indices(shape).sum(axis=0) ** 1.3 / 9) > 0)
    assert np.std(denoise(rng.normal(bars, 2), effort="fast") - bars) < 2.3


@pytest.mark.parametrize("channel_count", [1, 3])
def test_region_gives_the_level_and_spectrum_of_coarse_grain(rng, channel_count):
    grain = ndimage.gaussian_filter(rng.standard_normal((200, 240, channel_count)), 2, axes=(0, 1))
    clean = np.linspace(50, 90, 240)[:, None] + 80 * (np.arange(200) > 150)[:, None, None]
    noisy = (clean + 6 * grain / grain.std()).squeeze()
    clean = np.broadcast_to(clean, grain.shape)
    model = estimate_noise(noisy, noise_region="200x140+20+0")
    assert model.std(70) == pytest.approx(6, rel=0.15)
    covariance = model.covariance[0]
    assert covariance[15, 16] / covariance[15, 15] == pytest.approx(np.exp(-1 / 16), abs=0.03)
    assert np.std(denoise(noisy, noise_region="200x140+20+0") - clean.squeeze()) < 3.5


def test_region_of_white_noise_is_white(rng):
    model = estimate_noise(rng.normal(50, 3, (90, 90)), noise_region="40x40+5+5")
    assert model.covariance.shape == (1, 1, 1)
    assert model.std(50) == pytest.approx(3, rel=0.06)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"noise_region": "flat"}, "WxH"),
        ({"noise_region": "20x20+500+0"}, "inside the image"),
        ({"noise_region": "10x10+0+0"}, "constant|masked"),
        ({"noise_region": "20x20+30+30", "sigma": 1}, "also be stated"),
    ],
)
def test_unusable_region_is_refused(rng, keywords, message):
    image = rng.normal(50, 3, (64, 64))
    image[:12, :12] = 50
    with pytest.raises(DenoiseError, match=message):
        denoise(image, **keywords)


def test_region_of_a_file_is_in_displayed_coordinates(rng, tmp_path):
    stds = np.where(np.arange(128) < 64, 2, 12)
    exif = Image.Exif()
    exif[0x112] = 3  # turned by 180°
    pixels = rng.normal(128, stds, (64, 128)).round().astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "turned.png", exif=exif)
    report = denoise_file(tmp_path / "turned.png", noise_region="48x64+0+0", noise_only=True)
    assert report.noise_summaries[0].model.std(128, at=(30, 110)) == pytest.approx(12, rel=0.15)


def test_lossy_codec_is_known_to_the_estimator(tmp_path):
    for name, expected in (("gray.jpg", True), ("gray.png", False)):
        Image.new("L", (16, 16)).save(tmp_path / name)
        with open_file(tmp_path / name) as file:
            assert file.images[0].is_compressed == expected


@pytest.mark.parametrize(("card", "expected_gain"), [(0.25, 4), (0.01, None)])
def test_gain_card_counts_only_if_the_pixels_agree(rng, tmp_path, card, expected_gain):
    sky = 4.0 * rng.poisson(300 + np.linspace(0, 20, 256), (256, 256))
    fits.writeto(tmp_path / "sky.fits", sky, fits.Header({"GAIN": card}))
    model = denoise_file(tmp_path / "sky.fits", noise_only=True).noise_summaries[0].model
    assert model.std(1240) == pytest.approx(4 * 310**0.5, rel=0.05)
    assert model.terms.gain == expected_gain if expected_gain else model.terms.gain < 10
