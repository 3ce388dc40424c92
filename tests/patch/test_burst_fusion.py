"""Fusion of hand-held raw bursts gains accuracy and keeps what differs between the frames."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from denoise import denoise
from denoise.core.mosaic import BAYER, X_TRANS
from denoise.methods.patch.burst_alignment import refine_displacements
from denoise.methods.patch.burst_fusion import BurstFuser
from denoise.methods.patch.site_warping import SiteWarp, pad_scene
from experiments.simulation.bursts import simulate_handheld_burst
from experiments.simulation.raw import make_clean_mosaic

SIGMA, SITE_COLORS = 40, np.array([[0, 1], [1, 2]], np.intp)


def make_burst(photograph, pattern=BAYER, size=120):
    views = simulate_handheld_burst(photograph[:160, :160, None] * [1, 0.9, 0.7], size, 6)
    return np.array([make_clean_mosaic(view.clip(0, 255), pattern) for view in views])


def denoise_burst(clean, pattern=BAYER, **options):
    noisy = np.random.default_rng(0).normal(clean, SIGMA)
    return denoise(noisy, sigma=SIGMA, axes="TYX", mosaic=pattern, **options)


def measure_fusion_gain(clean, pattern, monkeypatch):
    fused_error = np.std(denoise_burst(clean, pattern) - clean)
    monkeypatch.setattr(BurstFuser, "refine", lambda *_: None)
    return 20 * np.log10(np.std(denoise_burst(clean, pattern) - clean) / fused_error)


@pytest.mark.parametrize("pattern", [BAYER, X_TRANS])
def test_fusion_improves_a_handheld_burst(photograph, pattern, monkeypatch):
    assert measure_fusion_gain(make_burst(photograph, pattern), pattern, monkeypatch) > 0.6


def test_fusion_does_not_harm_unrelated_frames(photograph, monkeypatch):
    clean = make_burst(photograph)
    clean[4:] = clean[4:].mT
    assert measure_fusion_gain(clean, BAYER, monkeypatch) > 0


@pytest.mark.parametrize("frame_index", [1, 3])  # 3 is the reference
@pytest.mark.parametrize(("side", "amplitude"), [(1, 12), (10, 3)])
def test_object_in_one_frame_is_kept_and_leaves_no_ghost(photograph, frame_index, side, amplitude):
    background, change = make_burst(photograph), np.zeros((6, 120, 120))
    change[frame_index, 60 : 60 + side, 60 : 60 + side] = amplitude * SIGMA
    response = (denoise_burst(background + change) - denoise_burst(background)) / change.max()
    assert response[change > 0].mean() > 0.85
    ghosts = ndimage.uniform_filter(np.delete(response, frame_index, axis=0), (1, side, side))
    assert abs(ghosts).max() < 0.15


@pytest.mark.parametrize("size", [(120, 120), (34, 118), (18, 40)])
def test_result_is_independent_of_the_thread_count(photograph, size):
    clean = make_burst(photograph)[:3, : size[0], : size[1]]
    assert_array_equal(denoise_burst(clean, threads=1), denoise_burst(clean, threads=3))


def test_sampling_matches_a_smooth_scene_and_its_slopes():
    indices = np.indices((20, 26))
    displacements = np.random.default_rng(0).uniform(-2, 2, indices.shape).astype(np.float32)
    frequencies = np.array([0.5, 0.3])
    scene = np.sin(np.tensordot(frequencies, indices, 1) + np.arange(3)[:, None, None])
    phases = np.tensordot(frequencies, indices + displacements, 1) + np.tile(SITE_COLORS, (10, 13))
    expected = np.array([np.sin(phases), *np.multiply.outer(frequencies, np.cos(phases))])
    actual = SiteWarp(SITE_COLORS, displacements).sample(pad_scene(scene))
    assert_allclose(actual[:, 6:-6, 6:-6], expected[:, 6:-6, 6:-6], atol=0.04)


def test_accumulation_is_the_adjoint_of_sampling():
    rng = np.random.default_rng(0)
    displacements = rng.normal(0, 6, (2, 10, 14)).astype(np.float32)
    displacements[0, 0, :3] = np.nan, np.inf, -1e30
    warp, scene = SiteWarp(SITE_COLORS, displacements), pad_scene(rng.random((3, 10, 14)))
    values, sums = rng.random((10, 14)), np.zeros_like(scene)
    warp.accumulate(values, sums)
    assert np.sum(sums * scene) == pytest.approx(np.nansum(warp.sample(scene)[0] * values), 1e-4)
    with pytest.raises(ValueError, match="expected a scene of shape"):
        warp.sample(scene[:, 1:])


def test_alignment_recovers_a_rotation():
    rng, (rows, columns) = np.random.default_rng(0), np.indices((8, 8))
    expected = 0.1 * np.array([columns, -rows]) + 2
    cells, slopes = expected + rng.normal(0, 0.3, (2, 8, 8)), rng.normal(0, 3, (2, 64, 64))
    residual = (slopes * np.kron(expected - cells, np.ones((8, 8)))).sum(axis=0)
    actual = refine_displacements(cells, slopes, residual, np.ones((64, 64)))
    assert_allclose(actual, expected, atol=0.01)
