"""For every type of noise, blind denoising is nearly as good as with the true noise parameters."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw
from scipy import ndimage

from denoise import DenoiseError, denoise, estimate_noise
from denoise_cli.main import invoke_cli
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr, load_clean_images
from experiments.simulation import scenes
from experiments.simulation.cases import CASE_FACTORIES

ASTRONAUT = load_clean_images(Path(__file__).parents[2] / "sample_images")["astronaut"]


def compute_mse_db(result, clean):
    return 10 * np.log10(np.mean((result - clean) ** 2))


@pytest.mark.parametrize("case_name", CASE_FACTORIES)
def test_blind_error_is_close_to_oracle_error(case_name):
    case = CASE_FACTORIES[case_name](np.random.default_rng(0), ASTRONAUT[:256, 100:356])
    blind_mse_db = compute_mse_db(denoise(case.noisy, axes=case.axes), case.clean)
    # The tone curve peaks at intensities found only in the hair, where less noise is removed.
    assert blind_mse_db < compute_mse_db(case.run_oracle(), case.clean) + {
        "tone curve": 2.5,
        "coarse speckle": 1.3,
    }.get(case_name, 1)
    assert blind_mse_db < compute_mse_db(case.noisy, case.clean) - 1


@pytest.mark.parametrize("scene_name", ["fibres", "leaves", "tissue", "terrain", "text", "sky"])
@pytest.mark.parametrize("seed", [0, 1])
def test_denoising_does_not_degrade_texture_with_faint_noise(scene_name, seed):
    clean = 255.0 * scenes.SCENE_GENERATORS[scene_name](np.random.default_rng(seed), 160)[..., 1]
    noisy = add_gaussian_noise(clean, 3, seed).round().clip(0, 255)
    assert compute_clipped_psnr(denoise(noisy), clean) > compute_clipped_psnr(noisy, clean) - 0.3


@pytest.mark.parametrize("noise_options", [{}, {"sigma": 10}])
@pytest.mark.parametrize("case_name", ["fill values", "saturated pixels", "module gaps"])
def test_invalid_pixels_are_preserved_exactly(case_name, noise_options):
    case = CASE_FACTORIES[case_name](np.random.default_rng(1), ASTRONAUT[:200, :200])
    invalid_mask = (case.noisy < 100) | (case.noisy > 1000)
    assert invalid_mask.any()
    assert_array_equal(denoise(case.noisy, **noise_options)[invalid_mask], case.noisy[invalid_mask])


def test_gaps_adjacent_to_low_counts_are_invalid_pixels():
    counts = np.random.default_rng(0).poisson(4, (160, 160))
    counts[70:82] = counts[:, 50:60] = -1
    result = denoise(counts)
    assert (result[counts < 0] == -1).all()
    assert result[[69, 82]][counts[[69, 82]] >= 0].mean() == pytest.approx(4, abs=0.15)


def _render_chart():
    image = Image.new("RGB", (600, 450), "white")
    for color in ("red", "green", "navy"):
        heights = np.random.default_rng(len(color)).integers(0, 450, 20)
        ImageDraw.Draw(image).line(
            list(zip(range(0, 600, 30), heights.tolist(), strict=True)), color, 4
        )
    return np.asarray(image.resize((300, 225), Image.Resampling.BOX))


def _make_label_map():
    return ndimage.label(
        ndimage.gaussian_filter(add_gaussian_noise(np.zeros((200, 200)), 1, 0), 2) > 0.1
    )[0]


@pytest.mark.parametrize(
    "make_image",
    [
        lambda: np.random.default_rng(0).random((128, 128)) < 0.02,
        lambda: np.digitize(
            ndimage.gaussian_filter(add_gaussian_noise(np.zeros((128, 128)), 1, 0), 1.5),
            [-0.2, -0.05, 0.05, 0.2],
        ),
        lambda: np.kron(np.random.default_rng(0).integers(0, 7, (40, 40)), np.ones((3, 3))),
        _make_label_map,
        _render_chart,
    ],
    ids=["mask", "classes", "code", "objects", "chart"],
)
def test_noiseless_image_is_unchanged(make_image):
    image = make_image().astype(np.uint16)
    assert_array_equal(denoise(image), image)


@pytest.mark.parametrize(
    "profile",
    [
        40 * (np.arange(256) % 9 < 3),
        60 * (np.arange(256) > 100),
        ndimage.gaussian_filter1d(300 * (np.random.default_rng(0).random(256) < 0.1) * 1.0, 1.2),
    ],
    ids=["blinds", "horizon", "spectrum"],
)
@pytest.mark.parametrize("banding_std", [0, 5])
def test_banding_removal_preserves_scene_lines(profile, banding_std):
    rng, clean = np.random.default_rng(0), np.outer(80 + profile, np.ones(256))
    noisy = rng.normal(clean, 10) + rng.normal(0, banding_std, (256, 1))
    assert (estimate_noise(noisy).banding_stds[0] > 0) == (banding_std > 0)
    assert np.std((denoise(noisy) - clean).mean(axis=1)) < max(0.95 * banding_std, 1)


def test_sigma_map_specifies_noise_per_pixel(photograph):
    sigmas = np.where(np.arange(192) < 96, 4.0, 25) * np.ones((192, 1))
    sigmas[:10] = 0
    noisy = np.random.default_rng(0).normal(photograph, sigmas)
    result = denoise(noisy, sigma=sigmas)
    assert_array_equal(result[:10], noisy[:10])
    for half, sigma in ((np.s_[20:, :90], 4), (np.s_[20:, 102:], 25)):
        assert (
            compute_clipped_psnr(result[half], photograph[half])
            > compute_clipped_psnr(denoise(noisy[half], sigma=sigma), photograph[half]) - 0.5
        )
    for invalid_map in (sigmas[:50], -sigmas):
        with pytest.raises(DenoiseError, match=r"shape|negative"):
            denoise(noisy, sigma=invalid_map)


@pytest.mark.parametrize("blank", [0, 255])
def test_blank_frame_does_not_bias_stack_estimate(photograph, blank):
    noisy = add_gaussian_noise(np.array([photograph[:96, :96]] * 9), 10, 0)
    noisy[4] = blank
    assert estimate_noise(noisy, axes="TYX").std(100) == pytest.approx(10, rel=0.1)


def test_noisier_frame_gets_a_larger_frame_factor(photograph):
    sigmas = np.where(np.arange(8) == 3, 30, 3)[:, None, None]
    noisy = np.random.default_rng(0).normal(photograph[:128, :128], sigmas)
    estimated_stds = estimate_noise(noisy, axes="TYX").std(100, at=([2, 3], 0, 0))
    assert estimated_stds == pytest.approx([3, 30], rel=0.2)


def test_low_count_image_with_scale_bar_is_not_a_label_map(photograph):
    counts = np.random.default_rng(0).poisson(photograph / 24).astype(np.uint8)
    counts[170:174, 20:100] = 255
    assert estimate_noise(counts).std(4) == pytest.approx(2, rel=0.1)


def test_saturated_star_cores_are_preserved():
    y, x = np.indices((128, 128)) % 32 - 16
    intensity = 500 + 4e5 * np.exp(-(x**2 + y**2) / 5)
    noisy = np.minimum(np.random.default_rng(0).poisson(intensity), 65535).astype(np.uint16)
    assert (denoise(noisy, gain=1)[noisy == 65535] == 65535).all()


def test_integer_output_preserves_mean_of_dim_frame(tmp_path, photograph):
    noisy = np.rint(100 + np.random.default_rng(0).poisson(np.where(photograph > 90, 2.3, 0.3)))
    Image.fromarray(noisy.astype(np.uint8)).save(tmp_path / "a.png")
    assert invoke_cli([str(tmp_path / "a.png"), "--dtype", "uint8", "-q"]) == 0
    result = np.asarray(Image.open(tmp_path / "a_denoised.png"))
    assert result.mean() - 100 == pytest.approx(noisy.mean() - 100, rel=0.02)
