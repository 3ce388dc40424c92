"""Optical flow, and denoising along it: its accuracy, its gain, and the absence of ghosts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, ndimage

from denoise import denoise, denoise_file
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.patch import joint, registration
from denoise.methods.patch.flow import estimate_flow
from denoise.methods.patch.flow_field import FlowField
from denoise.methods.patch.passes import GroupPass
from denoise.methods.patch.pyramid_level import PyramidLevel
from denoise.methods.patch.subpixel import PHASE_COUNT, build_shift_matrices
from denoise.methods.patch.trajectory_shrinkage import TrajectoryShrinkage
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr
from experiments.simulation.bursts import simulate_handheld_burst
from experiments.simulation.calcium import simulate_transients

WHITE_COVARIANCE = np.ones((1, 1))


def make_texture(side, seed=0, width=1.5):
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(side, side)), width)
    return 128 + 40 * texture / texture.std()


def run_step(step, noisy, pilot=None, flow=None):
    with ThreadPool(1) as thread_pool:
        level = PyramidLevel(noisy[:, None], [WHITE_COVARIANCE], thread_pool, flow=flow)
        return step.run(level, None if pilot is None else pilot[:, None])[:, 0]


def test_flow_finds_a_large_shift_and_a_rotation_in_noise():
    scene, (rows, columns) = make_texture(200, width=2), np.indices((128, 128)) - 63.5
    expected = np.array([11.3 + 0.03 * columns, -7.6 - 0.03 * rows])
    first = ndimage.map_coordinates(scene, np.array([rows, columns]) + 99.5 + expected)
    noisy = add_gaussian_noise(np.array([first, scene[36:164, 36:164]]), 15, 0)
    with ThreadPool(1) as thread_pool:
        flow = estimate_flow((noisy / 15).astype(np.float32), WHITE_COVARIANCE, thread_pool)
    errors = (flow.cells[0, :2] - expected[:, 4::8, 4::8])[:, :-3, 2:]
    assert np.sqrt(np.mean(errors**2)) < 0.3


def test_shift_matrices_interpolate_a_smooth_signal():
    positions = np.arange(8) + (np.arange(PHASE_COUNT) / PHASE_COUNT - 0.5)[:, None]
    shifted = build_shift_matrices(8) @ (100 + np.sin(0.7 * np.arange(8)))
    assert_allclose(shifted[:, 1:-1], 100 + np.sin(0.7 * positions[:, 1:-1]), atol=0.03)


def test_trajectory_shrinkage_matches_reference_without_motion():
    noisy = np.random.default_rng(0).normal(0, 2, (4, 16, 24)).astype(np.float32)
    expected = np.empty_like(noisy)
    for row, column in np.ndindex(2, 3):
        block = np.s_[:, 8 * row : 8 * row + 8, 8 * column : 8 * column + 8]
        coefficients = fft.dctn(noisy[block], norm="ortho")
        gains = 1 - 1 / (1 + (coefficients / 2) ** 4)
        gains[0, 0, 0] = 1
        expected[block] = fft.idctn(coefficients * gains, norm="ortho")
    assert_allclose(run_step(TrajectoryShrinkage(2, 1, 8), noisy), expected, atol=0.01)


@pytest.mark.parametrize("scale", [0.7, 30, np.nan])
@pytest.mark.parametrize("size", [(16, 16), (17, 75), (150, 19)])
@pytest.mark.parametrize(
    "step",
    [
        TrajectoryShrinkage(1e-4, 0, 6),
        GroupPass(
            4, 16, (4, 8), (8, 16), 1, (0, 1), patch_depth=2, frame_stride=2, search_frame_count=5
        ),
    ],
)
def test_steps_without_shrinkage_reconstruct_their_input_under_any_flow(step, size, scale):
    rng = np.random.default_rng(0)
    noisy = rng.normal(0, 1, (7, *size)).astype(np.float32)
    cells = rng.normal(0, 1, (6, 3, *(-(-side // 8) for side in size))) * np.reshape(
        [scale, scale, 0.1], (3, 1, 1)
    )
    result = run_step(step, noisy, noisy + 0.5, FlowField(cells.astype(np.float32)))
    is_reconstructed = abs(result - noisy) < 0.01
    assert is_reconstructed.mean() > (0.5 if np.isnan(scale) else 0.85)
    assert abs(result - noisy).max() < 0.51  # an uncovered pixel keeps the pilot's value


@pytest.mark.parametrize(("effort", "min_gain"), [("fast", 2.5), ("normal", 2.5)])
def test_rotating_burst_gains_over_single_frames(effort, min_gain):
    clean = simulate_handheld_burst(make_texture(140, width=1.2), 112)
    noisy = add_gaussian_noise(clean, 20, 0)
    joint_psnr, independent_psnr = (
        compute_clipped_psnr(
            denoise(noisy, sigma=20, axes="TYX", effort=effort, frames=mode), clean
        )
        for mode in ("auto", "independent")
    )
    assert joint_psnr > independent_psnr + min_gain


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_small_fast_object_in_a_pan_keeps_its_contrast_and_leaves_no_ghost(photograph, effort):
    background = np.array([photograph[40:104, 2 * index : 2 * index + 96] for index in range(8)])
    balls = np.zeros(background.shape)
    for index in range(8):
        balls[index, 30:35, 85 - 11 * index : 90 - 11 * index] = 60
    noisy = add_gaussian_noise(background + balls, 10, 0)
    changes = denoise(noisy, sigma=10, axes="TYX", effort=effort) - background
    assert np.vdot(changes, balls) > 0.9 * np.vdot(balls, balls)
    ghosts = np.roll(balls[:-1], -2, axis=2)  # where the background has carried the last position
    assert abs(np.vdot(changes[1:], ghosts)) < 0.05 * np.vdot(ghosts, ghosts)


def test_flash_in_a_pan_is_preserved(photograph):
    clean = np.array([photograph[40:104, 3 * index : 3 * index + 64] for index in range(9)])
    flash = np.zeros((64, 64))
    flash[12::20, 12::20] = 1
    flash = ndimage.gaussian_filter(flash, 1.5)
    flash *= 60 / flash.max()
    noisy = add_gaussian_noise(clean, 10, 0)
    noisy[4] += flash
    changes = denoise(noisy, sigma=10, axes="TYX", effort="fast") - clean
    assert np.vdot(changes[4], flash) > 0.9 * np.vdot(flash, flash)


@pytest.mark.parametrize("frame_count", [2, 8])
def test_still_scene_is_within_1_db_of_the_denoised_mean_frame(frame_count):
    scene = make_texture(96, width=12)
    noisy = add_gaussian_noise(np.array([scene] * frame_count), 20, 0)
    expected = compute_clipped_psnr(denoise(noisy.mean(axis=0), sigma=20 / frame_count**0.5), scene)
    assert compute_clipped_psnr(denoise(noisy, sigma=20, axes="TYX"), scene) > expected - 1


def test_faint_flicker_of_a_still_scene_is_preserved():
    offsets = 1.2 * (-1.0) ** np.arange(8)
    clean = make_texture(96, width=12) + offsets[:, None, None]
    errors = denoise(add_gaussian_noise(clean, 20, 0), sigma=20, axes="TYX") - clean
    assert abs(errors.mean(axis=(1, 2))).max() < 0.6


def test_registration_improves_a_long_movie_with_subpixel_jitter(monkeypatch):
    scene, shifts = make_texture(64), np.random.default_rng(0).normal(0, 0.7, (64, 2))
    clean = np.array([ndimage.shift(scene, shift, mode="reflect") for shift in shifts])
    noisy = add_gaussian_noise(clean, 60, 0)
    registered = denoise(noisy, sigma=60, axes="TYX", effort="fast")
    monkeypatch.setattr(registration, "MIN_FRAME_COUNT", len(clean) + 1)
    unregistered = denoise(noisy, sigma=60, axes="TYX", effort="fast")
    assert compute_clipped_psnr(registered, clean) > compute_clipped_psnr(unregistered, clean) + 1


def test_weak_decaying_transients_keep_their_peaks():
    movie = add_gaussian_noise(np.array([make_texture(112, width=4)] * 16), 20, 0)
    transients = simulate_transients(movie, 6, 1e-3, 0)
    background, result = (
        denoise(frames, sigma=20, axes="TYX") for frames in (movie, movie + transients.signal)
    )
    expected = transients.measure_peaks(transients.signal)
    assert np.mean(transients.measure_peaks(result - background) / expected) > 0.9


def test_chroma_follows_the_motion_of_luma(tmp_path, monkeypatch):
    luma = add_gaussian_noise(
        np.array([make_texture(80)[:64, 4 * n : 4 * n + 64] for n in range(4)]), 10, 0
    )
    chroma = add_gaussian_noise(np.full((4, 2 * 32 * 32), 128), 10, 1)
    frames = np.hstack([luma.reshape(4, -1), chroma]).clip(0, 255).astype(np.uint8)
    path = tmp_path / "pan.y4m"
    path.write_bytes(
        b"YUV4MPEG2 W64 H64 F25:1 Ip C420jpeg\n"
        + b"".join(b"FRAME\n" + frame.tobytes() for frame in frames)
    )
    speeds = []

    def record_flow(*arguments):
        flow = estimate_flow(*arguments)
        speeds.append(np.median(flow.cells[:, 1]))
        return flow

    monkeypatch.setattr(joint, "estimate_flow", record_flow)
    denoise_file(path, sigma=10, effort="fast", estimate=False, mosaic=False)
    assert_allclose(sorted(speeds), [-4, -2, -2], atol=0.2)


def test_moving_color_frames_are_independent_of_the_thread_count():
    clean = simulate_handheld_burst(
        np.dstack([make_texture(180, seed) for seed in range(3)]), 150, 3
    )
    noisy = add_gaussian_noise(clean, 20, 0)
    assert_array_equal(*(denoise(noisy, sigma=20, axes="TYXS", threads=count) for count in (1, 3)))


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize(
    ("scene_type", "sigma"), [("turbulence", 1), ("unrelated", 50), ("pan", 100)]
)
def test_joining_is_no_worse_than_single_frames(photograph, scene_type, sigma, effort):
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(6, 80, 80)), (0.6, 2, 2))
    clean = {
        "turbulence": 128 + 30 * field / field.std(),
        "unrelated": np.array([np.rot90(photograph[40:120, 40:120], index) for index in range(4)]),
        "pan": np.array([photograph[40:120, 2 * index : 2 * index + 80] for index in range(8)]),
    }[scene_type]
    noisy = add_gaussian_noise(clean, sigma, 0)
    joint_psnr, independent_psnr = (
        compute_clipped_psnr(
            denoise(noisy, sigma=sigma, axes="TYX", effort=effort, frames=mode), clean
        )
        for mode in ("auto", "independent")
    )
    assert joint_psnr > independent_psnr - 0.05
