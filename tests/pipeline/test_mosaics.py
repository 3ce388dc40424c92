"""Detection of colour mosaics, and joint denoising of their sites."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from denoise import DenoiseError, denoise, estimate_noise
from denoise.core import mosaic
from denoise.pipeline import partition
from experiments.datasets import compute_clipped_psnr, load_clean_images
from experiments.simulation import raw

RGB_IMAGE = load_clean_images(Path(__file__).parents[2] / "sample_images")["astronaut"][
    40:243, 120:329
]
PATTERNS = [mosaic.BAYER, mosaic.QUAD_BAYER, mosaic.X_TRANS]
GAIN, VARIANCE = raw.SENSORS["ISO 25600"]
KNOWN_NOISE = {"gain": GAIN, "sigma": VARIANCE**0.5}


def simulate_mosaic(pattern, rgb_image=RGB_IMAGE):
    clean = raw.make_clean_mosaic(rgb_image, pattern)
    return clean, raw.add_sensor_noise(clean, GAIN, VARIANCE, 0)


def compute_raw_psnr(result, clean):
    return compute_clipped_psnr(result, clean, raw.WHITE_LEVEL)


@pytest.mark.parametrize("side", [2, 6])
def test_unpack_inverts_pack_with_partial_patterns(side):
    plane = np.arange(13 * 20).reshape(13, 20, 1)
    packed = mosaic.pack_sites(plane, side)
    assert_array_equal(packed[:2, :3, 1], plane[: 2 * side : side, 1 : 3 * side : side, 0])
    assert_array_equal(mosaic.unpack_sites(packed, (13, 20)), plane)


@pytest.mark.parametrize("side", [2, 6])
@pytest.mark.parametrize("column_step", [1, 2])
def test_whole_patterns_are_packed_from_any_memory_layout(side, column_step):
    plane = np.arange(13 * 50, dtype=np.uint16).reshape(13, 50, 1)[1:, 1::column_step][:, :18]
    sites = [plane[row::side, column::side] for row, column in np.ndindex(side, side)]
    assert_array_equal(mosaic.pack_sites(plane, side), np.dstack(sites))


def test_fast_steps_for_a_low_noise_mosaic_lose_little(monkeypatch):
    clean = raw.make_clean_mosaic(RGB_IMAGE, mosaic.BAYER)
    noisy = raw.add_sensor_noise(clean, 0.15, 2, 0)
    monkeypatch.setattr("denoise.pipeline.fitting.FIT_TILE_SIZE", 128)
    monkeypatch.setattr("denoise.pipeline.fitting.FIT_TILE_COUNT", 2)  # as in a large frame
    keywords = {"gain": 0.15, "sigma": 2**0.5, "mosaic": mosaic.BAYER}
    psnr = compute_raw_psnr(denoise(noisy, **keywords), clean)
    monkeypatch.setattr("denoise.methods.patch.MAX_THOROUGH_MOSAIC_RATIO", np.inf)
    assert 0 < abs(compute_raw_psnr(denoise(noisy, **keywords), clean) - psnr) < 0.1


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("shift", [(0, 0), (1, 0), (3, 2)])
def test_pattern_is_detected_at_any_shift(pattern, shift):
    detected_pattern = mosaic.find_pattern(simulate_mosaic(pattern)[1][shift[0] :, shift[1] :])
    square = np.reshape(list(pattern), (mosaic.get_pattern_period(pattern), -1))
    letters = np.roll(square, np.negative(shift), (0, 1)).ravel()
    assert len(set(zip(detected_pattern, letters, strict=True))) == 3


def test_no_pattern_is_detected_in_gray_or_interlaced_image(photograph):
    assert not mosaic.find_pattern(photograph)
    assert not mosaic.find_pattern(photograph + 30 * (np.c_[:192] % 2))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_joint_sites_outperform_independent_sites_even_without_options(pattern):
    (clean, noisy), side = simulate_mosaic(pattern), mosaic.get_pattern_period(pattern)
    independent_result = np.empty_like(noisy)
    for row, column in np.ndindex(side, side):
        independent_result[row::side, column::side] = denoise(
            noisy[row::side, column::side], **KNOWN_NOISE
        )
    known_noise_psnr = compute_raw_psnr(denoise(noisy, mosaic=pattern, **KNOWN_NOISE), clean)
    assert (
        known_noise_psnr
        > compute_raw_psnr(independent_result, clean) + {2: 1.7, 4: 4.1, 6: 5.5}[side]
    )
    assert compute_raw_psnr(denoise(noisy), clean) > known_noise_psnr - 0.4


def test_noise_is_estimated_per_color_gain():
    gains = np.tile([[1, 1], [1, 2.5]], (100, 100))
    noise = estimate_noise(gains * np.random.default_rng(0).normal(500, 20, gains.shape))
    assert noise.std(1250, 3) == pytest.approx(50, rel=0.1)
    assert noise.std(500, 1) == pytest.approx(20, rel=0.1)


def test_shadows_are_unbiased_highlights_stay_clipped_and_hot_pixels_do_not_spread():
    clean = np.tile([[2.0, 6], [6, 3]], (96, 96))
    clean[:40, :40] = np.tile([[2000, 3900], [3900, 2500]], (20, 20))
    noisy = np.minimum(raw.add_sensor_noise(clean, 7, 40, 0), raw.WHITE_LEVEL)
    noisy[100, 100] = 3000
    result = denoise(noisy, gain=7, sigma=40**0.5, mosaic="RGGB")
    errors = (result - clean)[104:].reshape(-1, 2, 96, 2).mean(axis=(0, 2))
    assert abs(errors).max() < 0.4
    assert (result[noisy == raw.WHITE_LEVEL] == raw.WHITE_LEVEL).all()
    assert np.sort(result[96:105, 96:105], axis=None)[-2] < 12


def test_luma_and_chroma_strengths_are_independent():
    clean = np.tile([[400.0, 900], [900, 500]], (48, 48))
    noisy = np.random.default_rng(0).normal(clean, 20)

    def measure_residual_noise(**options):
        sites = mosaic.pack_sites((denoise(noisy, sigma=20, **options) - clean)[..., None], 2)
        return sites.sum(axis=2).std() / 40, (sites[..., 0] - sites[..., 3]).std() / 28

    assert measure_residual_noise(luma=0) == pytest.approx((1, 0), abs=0.15)
    assert measure_residual_noise(chroma=0) == pytest.approx((0, 1), abs=0.15)


def test_joint_burst_outperforms_independent_frames():
    clean = np.array([simulate_mosaic(mosaic.BAYER, RGB_IMAGE[:96, :96])[0]] * 4)
    noisy = raw.add_sensor_noise(clean, GAIN, VARIANCE, 0)
    joint_result, independent_result = (
        denoise(noisy, axes="TYX", frames=mode, **KNOWN_NOISE) for mode in ("auto", "independent")
    )
    assert compute_raw_psnr(joint_result, clean) > compute_raw_psnr(independent_result, clean) + 1.5


@pytest.mark.parametrize("pattern", [mosaic.BAYER, mosaic.X_TRANS])
def test_tiling_preserves_psnr(pattern, monkeypatch):
    clean, noisy = simulate_mosaic(pattern)
    untiled_psnr = compute_raw_psnr(denoise(noisy, **KNOWN_NOISE), clean)
    monkeypatch.setitem(partition.TILE_SIZES, 1, 100)
    assert compute_raw_psnr(denoise(noisy, **KNOWN_NOISE), clean) > untiled_psnr - 0.05


@pytest.mark.parametrize(("shape", "pattern"), [((8, 8), "RGB"), ((8, 8, 3), "RGGB")])
def test_invalid_pattern_is_rejected(shape, pattern):
    with pytest.raises(DenoiseError, match="mosaic"):
        denoise(np.zeros(shape), mosaic=pattern)
