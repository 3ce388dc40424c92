"""Joint denoising of stacks gives a higher PSNR than per frame, and no more bias."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

from denoise import denoise
from denoise.pipeline import chunks, partition
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr


def measure_joint_gain(clean, axes="TYX", sigma=20, **options):
    """Return the PSNR gain in dB of the default mode over `frames="independent"`."""
    noisy = add_gaussian_noise(clean, sigma, 0)
    joint, independent = (
        denoise(noisy, sigma=sigma, axes=axes, frames=frame_mode, **options)
        for frame_mode in ("auto", "independent")
    )
    return compute_clipped_psnr(joint, clean) - compute_clipped_psnr(independent, clean)


def crop_frames(photograph, origins, side=96):
    return np.array([photograph[y : y + side, x : x + side] for y, x in origins])


@pytest.mark.parametrize("effort", ["fast", "normal", "best"])
@pytest.mark.parametrize("axes", ["TYX", "ZYX", "IYX"])
def test_joint_denoising_improves_psnr_of_drifting_scene(photograph, axes, effort):
    assert (
        measure_joint_gain(
            crop_frames(photograph, [(n, 2 * n) for n in range(8)], 64), axes, effort=effort
        )
        > 1.5
    )


def test_handheld_burst_is_aligned_without_shifting_output(photograph):
    assert (
        measure_joint_gain(
            crop_frames(photograph, [(20, 20), (3, 31), (28, 5), (12, 16), (30, 33)], 150)
        )
        > 1.5
    )


def test_joint_denoising_improves_psnr_of_two_color_frames(photograph):
    assert (
        measure_joint_gain(crop_frames(photograph, [(0, 0)] * 2)[..., None] * [1, 0.8, 0.6], "TYXS")
        > 0.7
    )


def test_unrelated_frames_and_scene_cuts_do_not_reduce_psnr(photograph):
    views = [np.rot90(photograph, rotation_count)[:96, :96] for rotation_count in range(4)]
    assert measure_joint_gain(np.array(views)) > -0.05
    assert (
        measure_joint_gain(np.repeat(views[:2], 4, axis=0))
        > measure_joint_gain(np.array([views[0]] * 4)) - 0.5
    )


def test_duplicate_frames_do_not_reduce_psnr(photograph):
    noisy = add_gaussian_noise(photograph, 20, 0)
    joint = denoise(np.stack([noisy] * 3), sigma=20, frame_axis=0)
    assert (
        compute_clipped_psnr(joint[1], photograph)
        > compute_clipped_psnr(denoise(noisy, sigma=20), photograph) - 0.05
    )


def test_joining_time_and_depth_outperforms_either_axis(photograph):
    clean = np.array([crop_frames(photograph, [(n, n) for n in range(6)], 48)] * 14)
    noisy = add_gaussian_noise(clean, 20, 0)
    joint_psnr = compute_clipped_psnr(denoise(noisy, sigma=20, axes="TZYX"), clean)
    assert joint_psnr > compute_clipped_psnr(denoise(noisy[0], sigma=20, axes="ZYX"), clean[0]) + 1
    assert (
        joint_psnr
        > compute_clipped_psnr(denoise(noisy[:, 0], sigma=20, axes="TYX"), clean[:, 0]) + 1
    )
    assert compute_clipped_psnr(
        denoise(noisy.swapaxes(0, 1), sigma=20, axes="ZTYX"), clean.swapaxes(0, 1)
    ) == pytest.approx(joint_psnr)


def test_fluorescence_channels_are_denoised_independently(photograph):
    noisy = add_gaussian_noise(np.array([photograph, photograph.T]), 20, 0)
    assert_array_equal(denoise(noisy, sigma=20, axes="CYX")[1], denoise(noisy[1], sigma=20))


@pytest.fixture(scope="module")
def cube(photograph):
    spectra = 0.5 + 0.4 * np.sin(np.outer(np.arange(40), [0.05, 0.2, 0.33]))
    return np.tensordot(spectra, [np.rot90(photograph[60:108, 60:108], n) / 2 for n in range(3)], 1)


def test_noise_is_per_band_and_many_channels_are_treated_as_bands(cube):
    sigmas = np.linspace(4, 30, len(cube))[:, None, None]
    noisy = np.random.default_rng(0).normal(cube, sigmas)
    known_sigma_psnr = compute_clipped_psnr(denoise(noisy, axes="EYX", sigma=sigmas), cube)
    assert known_sigma_psnr > compute_clipped_psnr(noisy, cube) + 12
    assert (
        compute_clipped_psnr(np.moveaxis(denoise(np.moveaxis(noisy, 0, 2), axes="YXC"), 2, 0), cube)
        > known_sigma_psnr - 0.4
    )


def test_narrow_spectral_line_in_few_pixels_is_preserved(cube):
    cube_with_line = cube.copy()
    cube_with_line[20, 20:23, 20:23] += 50
    result = denoise(add_gaussian_noise(cube_with_line, 10, 0), sigma=10, axes="EYX")
    assert (result - cube)[20, 20:23, 20:23].mean() > 0.7 * 50


@pytest.mark.parametrize(("amplitude", "width"), [(6, 1.5), (12, 0)])
def test_flash_is_preserved_without_leaking_to_adjacent_frames(photograph, amplitude, width):
    clean, flash = crop_frames(photograph, [(40, 40)] * 30, 64), np.zeros((64, 64))
    flash[12::20, 12::20] = 1
    flash = ndimage.gaussian_filter(flash, width)
    flash *= 10 * amplitude / flash.max()
    noisy = add_gaussian_noise(clean, 10, 0)
    noisy[15] += flash
    retained_fractions = np.sum(
        (denoise(noisy, sigma=10, axes="TYX") - clean) * flash, axis=(1, 2)
    ) / np.sum(flash**2)
    assert retained_fractions[15] > 0.9
    assert abs(retained_fractions[[14, 16]]).max() < 0.05


def test_joint_denoising_preserves_transient_amplitude():
    rng, (y, x) = np.random.default_rng(0), np.indices((48, 48))
    centers = [(cy, cx) for cy in (8, 19, 30, 40) for cx in (8, 19, 30, 40)]
    cells = np.array([np.exp(-((y - cy) ** 2 + (x - cx) ** 2) / 12) for cy, cx in centers])
    spikes = rng.random((16, 200)) < 0.02
    traces = 3 + 6 * ndimage.convolve1d(
        spikes * 1.0, np.r_[np.zeros(40), 0.88 ** np.arange(41)], mode="constant"
    )
    counts = rng.poisson(3 + np.tensordot(traces, cells, (0, 0)))
    unmixing_matrix = np.linalg.pinv(cells.reshape(16, -1))
    noisy_traces, denoised_traces = (
        ((movie - 3.0).reshape(200, -1) @ unmixing_matrix).T
        for movie in (counts, denoise(counts, axes="TYX", gain=1))
    )
    cell, onset = np.nonzero(spikes[:, 2:])
    true_jump, jump = (
        np.mean(trace_set[cell, onset + 2] - trace_set[cell, onset + 1])
        for trace_set in (traces, denoised_traces)
    )
    assert denoised_traces.mean() == pytest.approx(traces.mean(), rel=0.01)
    assert jump > 0.9 * true_jump
    assert np.mean((denoised_traces - traces)[cell, onset + 1]) < 0.03 * true_jump
    assert np.std(denoised_traces - traces) < 0.9 * np.std(noisy_traces - traces)


def test_chunking_has_no_seams_and_is_independent_of_threads_and_disk(photograph, monkeypatch):
    clean = crop_frames(photograph, [(n, 0) for n in range(40)], 128)
    noisy = add_gaussian_noise(clean, 20, 0)
    unchunked_error = denoise(noisy, sigma=20, axes="TYX", effort="fast") - clean
    monkeypatch.setattr(partition, "MAX_CHUNK_LENGTH", 20)
    monkeypatch.setattr(partition, "MAX_JOINT_TILE_SAMPLES", 23 * 100**2)
    chunked_result = denoise(noisy, sigma=20, axes="TYX", effort="fast", threads=1)
    monkeypatch.setattr(chunks, "MAX_IN_MEMORY_BYTES", 0)
    assert_array_equal(
        denoise(noisy, sigma=20, axes="TYX", effort="fast", threads=3), chunked_result
    )
    for seam in (np.s_[19:21], np.s_[:, 62:66], np.s_[..., 62:66]):
        assert np.std((chunked_result - clean)[seam]) < 1.05 * np.std(unchunked_error[seam])


@pytest.mark.parametrize(("amplitude", "tolerance"), [(6, 0.015), (3, 0.05)])
def test_faint_moving_cells_keep_their_intensity(amplitude, tolerance):
    rng, grid = np.random.default_rng(0), np.indices((96, 96))[:, None]
    starts, velocities = rng.uniform(0, 96, (2, 24, 1, 1)), rng.normal(0, 1, (2, 24, 1, 1))
    squared_distances = (
        np.sum((grid - (starts + t * velocities) % 96) ** 2, axis=0) for t in range(40)
    )
    cells = np.array(
        [np.exp(-squared_distance / 6.5).sum(axis=0) for squared_distance in squared_distances]
    )
    counts = rng.poisson(2 + amplitude * cells)
    result = denoise(counts, gain=1, axes="TYX")
    assert np.sum(result * cells) == pytest.approx(np.sum(counts * cells), rel=tolerance)


@pytest.mark.parametrize("size", [(65, 16), (16, 65)])
def test_patches_stay_in_bounds_in_frames_narrower_than_search_window(size):
    texture = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(size), 3)
    clean = np.array([300 * texture] * 4)
    assert np.std(denoise(add_gaussian_noise(clean, 10, 0), sigma=10, axes="ZYX") - clean) < 3
