"""Compare each kernel with a numpy reference implementation."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from scipy import fft, ndimage

from denoise.kernels.resample import make_gaussian_filter, resample_planes
from denoise.kernels.simd import get_pointer
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.patch import algebra, pyramid_level, spots
from denoise.methods.patch.aggregation import INACTIVE_CELL_WEIGHT, aggregate_patches
from denoise.methods.patch.cosine import CosineShrinkage
from denoise.methods.patch.passes import GroupPass, compute_patch_covariance, make_sine_window

WHITE_COVARIANCE = np.ones((1, 1))
CORRELATED_COVARIANCE = np.outer([0.4, 1, 0.4], [0.2, 1, 0.2])


def make_random_floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def run_step(step, noisy, pilot=None, covariance=WHITE_COVARIANCE):
    pilot = None if pilot is None else pilot[None]
    with ThreadPool(1) as thread_pool:
        return pyramid_level.run_steps(
            [step],
            pyramid_level.PyramidLevel(noisy[None], [covariance] * len(noisy), thread_pool),
            pilot,
        )[1][0]


@numba.njit
def run_matrix_kernels(left, right, product, transposed, gram_inverse, identity):
    shape = (*left.shape, right.shape[1])
    algebra.multiply_matrices(
        get_pointer(left), left.shape[1], 1, get_pointer(right), get_pointer(product), shape
    )
    algebra.transpose_matrix(get_pointer(product), get_pointer(transposed), shape[0], shape[2])
    algebra.compute_gram_matrix(
        get_pointer(right), len(right), len(gram_inverse), get_pointer(gram_inverse)
    )
    algebra.invert_matrix(get_pointer(gram_inverse), len(gram_inverse), get_pointer(identity))


@pytest.mark.parametrize("size", [16, 32, 48])
def test_matrix_product_transpose_and_gram_inverse_match_numpy(size):
    left, right = make_random_floats(24, 70), make_random_floats(70, size, seed=1)
    product, transposed, gram_inverse = (
        make_random_floats(24, size),
        make_random_floats(size, 24),
        make_random_floats(size, size),
    )
    expected = np.linalg.inv(right.T @ right.astype(float))
    run_matrix_kernels(
        left, right, product, transposed, gram_inverse, np.eye(size, dtype=np.float32)
    )
    assert_allclose(product, left @ right, atol=1e-4)
    assert np.array_equal(transposed, product.T)
    assert_allclose(gram_inverse, expected, atol=1e-5)


def run_reference_pass(step, noisy, pilot, covariance):
    """Compute `step` on one small block, for groups so small that the search always fills them."""
    effective_pilot = noisy if pilot is None else pilot
    values, guide = (
        effective_pilot + step.input_residual_weight * (noisy - effective_pilot),
        effective_pilot + step.matching_residual_weight * (noisy - effective_pilot),
    )
    shape, compared_columns = (
        (step.patch_height, 8),
        range(8) if pilot is None or step.matching_residual_weight > 0 else (0, 2, 5, 7),
    )
    candidates = sliding_window_view(guide[0].astype(float), shape)
    window = (
        np.outer(make_sine_window(step.patch_height), make_sine_window(8)) ** step.window_exponent
    )
    sums, weights, grouped = np.zeros(noisy.shape), np.zeros(noisy.shape), set()
    grids = [
        sorted({*range(0, n, stride), n - 1})
        for n, stride in zip(candidates.shape, step.stride, strict=False)
    ]
    for y, x in ((y, x) for y in grids[0] for x in grids[1]):
        if (y, x) in grouped:
            continue
        top, left = (
            max(min(position - size // 2, count - size), 0)
            for position, size, count in zip(
                (y, x), step.search_size, candidates.shape, strict=False
            )
        )
        window_patches = candidates[
            top : top + step.search_size[0], left : left + step.search_size[1]
        ]
        distances = np.square(window_patches - candidates[y, x])[..., compared_columns].sum(
            axis=(2, 3)
        )
        nearest = np.unravel_index(distances.argsort(axis=None)[: step.group_size], distances.shape)
        members = list(zip(nearest[0] + top, nearest[1] + left, strict=True))
        grouped.update(members)
        for channel in range(len(noisy)):
            patch_slices = [
                np.s_[channel, v : v + step.patch_height, u : u + 8] for v, u in members
            ]
            group, pilot_group = (
                np.array([planes[patch_slice].ravel() for patch_slice in patch_slices], float)
                for planes in (values, effective_pilot)
            )
            mean, pilot_group = group.mean(axis=0), pilot_group - pilot_group.mean(axis=0)
            pilot_group = pilot_group.T if step.filter_patch_axis else pilot_group
            identity = np.eye(pilot_group.shape[1])
            noise_covariance = (
                identity
                if step.filter_patch_axis
                else compute_patch_covariance(covariance, step.patch_height)
            )
            ridge = len(pilot_group) * step.ridge * step.input_residual_weight**2 * noise_covariance
            ratio = np.linalg.solve(pilot_group.T @ pilot_group + ridge, ridge)
            filter_matrix = sum(
                coefficient * np.linalg.matrix_power(ratio, n)
                for n, coefficient in enumerate(step.polynomial[::-1])
            )
            estimate = mean + (
                filter_matrix @ (group - mean)
                if step.filter_patch_axis
                else (group - mean) @ filter_matrix
            )
            residual_variances = np.square(filter_matrix).sum(axis=1)
            residual_variances = (
                residual_variances
                if step.filter_patch_axis
                else [residual_variances.mean()] * len(patch_slices)
            )
            for patch_slice, patch, residual_variance in zip(
                patch_slices, estimate, residual_variances, strict=True
            ):
                sums[patch_slice] += (
                    window * patch.reshape(shape) / (residual_variance + step.variance_floor)
                )
                weights[patch_slice] += window / (residual_variance + step.variance_floor)
    return sums / weights + step.extrapolation_factor * (sums / weights - effective_pilot)


@pytest.mark.parametrize(
    ("step", "guided", "covariance"),
    [
        (
            GroupPass(
                4,
                8,
                (3, 5),
                (16, 16),
                0.7,
                input_residual_weight=0.4,
                extrapolation_factor=0.3,
                matching_residual_weight=-0.2,
            ),
            True,
            WHITE_COVARIANCE,
        ),
        (GroupPass(6, 8, (4, 7), (8, 32), 1.5, (1, -2, 1)), True, CORRELATED_COVARIANCE),
        (GroupPass(2, 8, (2, 8), (48, 48), 0.5, (-3, 1)), False, WHITE_COVARIANCE),
    ],
)
def test_group_pass_matches_reference(step, guided, covariance):
    noisy = 2 * make_random_floats(2, 37, 45) + 100
    pilot = ndimage.gaussian_filter(noisy, (0, 0.7, 0.7)) if guided else None
    expected = run_reference_pass(step, noisy, pilot, covariance)
    assert_allclose(
        run_step(step, noisy - 100, pilot if pilot is None else pilot - 100, covariance),
        expected - 100,
        atol=2e-3,
    )


def test_patch_axis_filtering_matches_reference():
    noisy = 2 * make_random_floats(1, 13, 11)  # exactly 16 patches, so every group holds them all
    step = GroupPass(10, 16, (6, 6), (24, 32), 0.4, (-3.5, 1), filter_patch_axis=True)
    assert_allclose(
        run_step(step, noisy), run_reference_pass(step, noisy, None, WHITE_COVARIANCE), atol=1e-4
    )


@pytest.mark.parametrize("guided", [False, True])
def test_cosine_shrinkage_matches_reference(guided):
    noisy, step = 2 * make_random_floats(1, 21, 30), CosineShrinkage(1.5, 1, 3, 1)
    pilot = make_random_floats(1, 21, 30, seed=1) if guided else noisy
    values, guide = (np.pad(planes[0], 8, "symmetric").astype(float) for planes in (noisy, pilot))
    sums, weights = np.zeros((2, *values.shape))
    window = np.outer(make_sine_window(8), make_sine_window(8))
    for y, x in ((y, x) for y in range(1, 30, 3) for x in range(1, 39, 3)):
        block = np.s_[y : y + 8, x : x + 8]
        ratio = (fft.dctn(guide[block], norm="ortho") / 1.5) ** 4
        gains = ratio / (1 + ratio)
        gains[0, 0] = 1
        patch = fft.idctn(gains * fft.dctn(values[block], norm="ortho"), norm="ortho")
        sums[block] += window * patch / np.sum(gains**2)
        weights[block] += window / np.sum(gains**2)
    expected = sums[8:-8, 8:-8] / weights[8:-8, 8:-8]
    assert_allclose(run_step(step, noisy, pilot if guided else None)[0], expected, atol=1e-4)


def test_spot_refit_matches_least_squares():
    squared_radii = np.add.outer((np.arange(40) - 17) ** 2, (np.arange(50) - 30) ** 2)
    noisy = (0.2 * make_random_floats(1, 40, 50) + 8 * np.exp(-squared_radii / 3)).astype(
        np.float32
    )
    neighborhood = np.s_[11:24, 24:37]
    profiles = np.stack(
        [np.exp(-squared_radii[neighborhood] / 2 / width**2).ravel() for width in (1, 2.2)], 1
    )
    expected = np.zeros((40, 50))
    expected[neighborhood].flat = (
        profiles @ np.linalg.lstsq(profiles, noisy[0][neighborhood].ravel())[0]
    )
    with ThreadPool(1) as thread_pool:
        result = spots.refit_spots(
            noisy[None], np.zeros_like(noisy)[None], [WHITE_COVARIANCE], thread_pool
        )
    assert_allclose(result[0, 0], expected, atol=1e-5)


def test_multi_frame_pass_matches_reference():
    # Exactly 16 patches of 3×2×8, so every group holds them all.
    noisy = 2 * make_random_floats(3, 1, 9, 9)
    step = GroupPass(
        2,
        16,
        (2, 8),
        (8, 16),
        0.5,
        patch_depth=3,
        frame_stride=3,
        search_frame_count=3,
        window_exponent=0,
    )
    patches = sliding_window_view(noisy[:, 0].astype(float), (3, 2, 8)).reshape(16, 48)
    centered, ridge = patches - patches.mean(axis=0), 16 * 0.5 * np.eye(48)
    estimates = patches - centered @ np.linalg.solve(centered.T @ centered + ridge, ridge)
    sums, counts = np.zeros((2, 3, 9, 9))
    for (y, x), patch in zip(np.ndindex(8, 2), estimates, strict=True):
        sums[:, y : y + 2, x : x + 8] += patch.reshape(3, 2, 8)
        counts[:, y : y + 2, x : x + 8] += 1
    with ThreadPool(1) as thread_pool:
        result = step.run(pyramid_level.PyramidLevel(noisy, [WHITE_COVARIANCE], thread_pool), None)
    assert_allclose(result[:, 0], sums / counts, atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 1), (5, 70), (37, 45)])
def test_resampling_matches_scipy(shape):
    planes, blur_filter = make_random_floats(2, *shape), make_gaussian_filter(1.3)

    def filter_with_scipy(taps):
        vertically_filtered = ndimage.correlate1d(planes, taps, 1, origin=-(len(taps) % 2 == 0))
        return ndimage.correlate1d(vertically_filtered, taps, 2, origin=-(len(taps) % 2 == 0))

    assert_allclose(
        resample_planes(planes, blur_filter), filter_with_scipy(blur_filter.taps), atol=1e-5
    )
    assert_allclose(
        resample_planes(planes, pyramid_level.DOWNSAMPLE_FILTER),
        filter_with_scipy(pyramid_level.DOWNSAMPLE_FILTER.taps)[:, ::2, ::2],
        atol=1e-5,
    )


def test_downsampling_then_upsampling_preserves_quadratic():
    quadratic = np.add.outer((np.arange(60) - 20.0) ** 2, np.arange(61) ** 2 / 3) / 100
    reconstructed = resample_planes(
        resample_planes(quadratic, pyramid_level.DOWNSAMPLE_FILTER),
        pyramid_level.UPSAMPLE_FILTER,
        quadratic.shape,
    )
    assert_allclose(reconstructed[12:-12, 12:-12], quadratic[12:-12, 12:-12], atol=1e-3)


@pytest.mark.parametrize("taps", [[[1.0]], [[1.0, 2, 1], [0, 3, 1], [1, 0, 0]]])
def test_downsampled_and_filtered_covariances_match_simulation(taps):
    covariance = ndimage.correlate(np.pad(taps, len(taps) // 2), taps, mode="constant")
    noise = ndimage.correlate(make_random_floats(1200, 1200), taps)
    downsampled, predicted_covariance = (
        resample_planes(noise, pyramid_level.DOWNSAMPLE_FILTER),
        np.pad(pyramid_level.downsample_covariance(covariance), 1),
    )
    center = len(predicted_covariance) // 2
    measured_covariance = [downsampled.var(), np.mean(downsampled[1:] * downsampled[:-1])]
    assert_allclose(
        measured_covariance,
        predicted_covariance[center : center + 2, center],
        atol=0.01 * downsampled.var(),
    )
    expected = pyramid_level.compute_filtered_variance(covariance, make_gaussian_filter(1).taps)
    assert resample_planes(noise, make_gaussian_filter(1)).var() == pytest.approx(expected, 0.02)


def test_local_energy_is_mean_squared_difference_per_cell():
    first, second = make_random_floats(1, 2, 24, 40), make_random_floats(1, 2, 24, 40, seed=1)
    expected = np.square(first - second).reshape(1, 2, 3, 8, 5, 8).mean(axis=(3, 5))
    assert_allclose(pyramid_level.compute_local_energy(first, second, 0), expected, rtol=1e-5)


def test_fallback_weight_is_interpolated_over_inactive_cells():
    sums, weights, fallback = (
        make_random_floats(24, 40),
        1 + make_random_floats(24, 40, seed=1) ** 2,
        make_random_floats(24, 40, seed=2),
    )
    inactive, out = make_random_floats(3, 5) > 0, np.zeros((24, 40), np.float32)
    arrays = sums[None, 8:, 16:], weights[None, 8:, 16:], fallback[None], inactive[None]
    aggregate_patches(*arrays, np.s_[8:, 16:], 0.5, out[None])
    fallback_weights = INACTIVE_CELL_WEIGHT * ndimage.zoom(
        inactive * 1.0, 8, order=1, mode="nearest", grid_mode=True
    )
    expected = fallback + 1.5 * (
        (sums + fallback_weights * fallback) / (weights + fallback_weights) - fallback
    )
    assert_allclose(out[8:, 16:], expected[8:, 16:], atol=1e-4)
    assert not out[:8].any()


def test_kernels_match_references_without_avx():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not without_avx"]
    process = subprocess.run(
        command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True
    )
    assert process.returncode == 0, process.stdout.decode()


@pytest.mark.parametrize(
    "invalid_field",
    [
        {"patch_height": 5},
        {"patch_height": 18},
        {"search_size": (36, 40)},
        {"group_size": 12},
        {"stride": (5, 8)},
    ],
)
def test_pass_rejects_out_of_bounds_geometry(invalid_field):
    valid_fields = {
        "patch_height": 4,
        "group_size": 8,
        "stride": (4, 8),
        "search_size": (16, 16),
        "ridge": 1,
    }
    with pytest.raises(ValueError, match=next(iter(invalid_field))):
        GroupPass(**valid_fields | invalid_field)


@pytest.mark.parametrize("step", [GroupPass(4, 8, (4, 8), (16, 16), 1), CosineShrinkage(1, 0, 4)])
@pytest.mark.parametrize(("shape", "pilot"), [((1, 3, 40), None), ((1, 20, 20), (1, 20, 19))])
def test_steps_reject_out_of_bounds_plane_shapes(step, shape, pilot):
    with pytest.raises(ValueError, match="planes"):
        run_step(step, make_random_floats(*shape), pilot and make_random_floats(*pilot))
