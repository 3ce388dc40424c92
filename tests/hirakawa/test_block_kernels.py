"""The compiled block kernels against `denoise.hirakawa` and numpy reference implementations."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from scipy.signal import fftconvolve

from denoise.hirakawa import GaussianPrior, Transform, TransformNoise, maximise_posterior
from denoise.kernels.simd import LANES
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import PlaneNoise
from denoise.methods.map import likelihood, solver
from denoise.methods.map.prior import MAX_PRECISION, fit_prior
from denoise.methods.sure import BlockShrinkage, fitting, risk, shrinkage
from denoise.noise.model import ParametricNoiseCurve
from denoise.transforms.batched import build_dense_matrix, get_block_basis
from denoise.transforms.blocks import TRANSFORM_KINDS
from denoise.transforms.overlap import BLOCK_AREA, BLOCK_SIDE, OverlappedBlocks

pytestmark = pytest.mark.parametrize("kind", TRANSFORM_KINDS)
PHOTON_NOISE = PlaneNoise(np.ones((1, 1)), ParametricNoiseCurve(gain=1), has_photon_counts=True)
BLOCK_SHAPE = (BLOCK_SIDE, BLOCK_SIDE)


def make_rule(kind, threshold=2.0):
    ones = np.ones(BLOCK_AREA, np.float32)
    return shrinkage.ShrinkageRule(get_block_basis(kind), ones / threshold, ones, 1 / BLOCK_AREA)


def compute_pooled_energies(kind, blocks):
    """Return the pooled energies and the coefficients of (n, BLOCK_AREA) `blocks`."""
    basis, coefficients = get_block_basis(kind), blocks @ build_dense_matrix(get_block_basis(kind))
    coefficients[:, 0] = 0
    squares = (coefficients**2 + coefficients[:, basis.conjugates] ** 2) / 2
    return 0.3 * squares + 0.7 * squares[:, basis.neighbors].mean(axis=2), coefficients


def compute_reference_correction(kind, blocks, variance, threshold=2.0):
    pooled_energies, coefficients = compute_pooled_energies(kind, blocks)
    return (
        -coefficients
        / (1 + (pooled_energies / (threshold * variance)) ** 2)
        @ build_dense_matrix(get_block_basis(kind))
    )


def to_public_order(kind, values):
    """Reorder per-coefficient `values` from the kernels' order to that of `Transform`."""
    if kind == "hadamard":
        basis_spectra = Transform(kind, BLOCK_SHAPE).forward(
            build_dense_matrix(get_block_basis(kind)).reshape(-1, *BLOCK_SHAPE)
        )
        values = values[..., basis_spectra.reshape(BLOCK_AREA, BLOCK_AREA).argmax(axis=0)]
    return values.reshape(-1, *BLOCK_SHAPE)


def test_energies_match_the_public_transform(kind, rng):
    block = rng.standard_normal(BLOCK_AREA)
    coefficients = build_dense_matrix(get_block_basis(kind)) @ block
    squares = (coefficients**2 + coefficients[get_block_basis(kind).conjugates] ** 2) / 2
    expected = (
        np.abs(Transform(kind, BLOCK_SHAPE).forward(block.reshape(BLOCK_SHAPE))) ** 2 / BLOCK_AREA
    )
    assert_allclose(to_public_order(kind, squares)[0], expected, atol=1e-5)


@pytest.mark.parametrize("grid_count", [16, 32])
def test_shrinkage_is_the_mean_over_shifted_blocks(kind, grid_count, rng):
    counts = rng.poisson(rng.uniform(0, 9, (140, 1)) * np.ones(21)).astype(np.float32)
    padded = np.pad(counts, 2 * BLOCK_SIDE, mode="symmetric")
    expected = np.zeros(padded.shape)
    for top, left in OverlappedBlocks((48, 48), grid_count).shifts:
        for row, column in np.ndindex(11, 4):
            rows, columns = top + BLOCK_SIDE * row, left + BLOCK_SIDE * column
            window = np.s_[rows : rows + BLOCK_SIDE, columns : columns + BLOCK_SIDE]
            block = padded[window].reshape(1, BLOCK_AREA)
            expected[window] += (
                compute_reference_correction(kind, block, block.mean()).reshape(BLOCK_SHAPE)
                / grid_count
            )
    with ThreadPool(1) as thread_pool:
        denoiser = BlockShrinkage((make_rule(kind),), (PHOTON_NOISE,), grid_count)
        result = denoiser.apply(counts[None, None], thread_pool)[0, 0]
    assert_allclose(result - counts, expected[32:-32, 32:-32], atol=1e-4)


@pytest.mark.parametrize("case", ["1 count", "0.1 counts", "read noise", "correlated"])
def test_sampled_risk_is_unbiased(kind, case, rng):
    block_count, intensity = 4096, 0.1 if case == "0.1 counts" else 1.0
    rows, columns = np.indices(BLOCK_SHAPE)
    clean = intensity * np.where(rows + columns / 2 > 11, 1.8, 0.2)
    noise, noisy = PHOTON_NOISE, rng.poisson(clean, (block_count, *BLOCK_SHAPE)).astype(float)
    if case == "read noise":
        noise = PlaneNoise(
            PHOTON_NOISE.correlation, ParametricNoiseCurve(sigma=1, gain=1), has_photon_counts=True
        )
        noisy += rng.standard_normal(noisy.shape)
    if case == "correlated":
        blur_kernel = np.array([[1, 2], [0, 2]]) / 3
        noise = PlaneNoise(fftconvolve(blur_kernel, blur_kernel[::-1, ::-1]))
        white_noise = sliding_window_view(
            rng.standard_normal((block_count, 17, 17)), (2, 2), axis=(1, 2)
        )
        noisy = clean + np.tensordot(white_noise, blur_kernel)
    blocks, factors = (
        noisy.reshape(block_count, BLOCK_AREA).astype(np.float32),
        np.float32([0.5, 2]),
    )
    correlation = fitting.compute_block_correlation(noise, BLOCK_SHAPE)
    excess_risks, variance = risk.estimate_excess_risks(
        blocks.T.copy(), noise, correlation, make_rule(kind), factors, rng
    )
    variances = shrinkage.estimate_pixel_variances(blocks.T.copy(), noise).mean(axis=0)[:, None]
    errors = blocks - clean.ravel()
    for factor, estimate in zip(factors, excess_risks.sum(axis=1), strict=True):
        expected_risk = (
            (errors + compute_reference_correction(kind, blocks, variances, 2 * factor)) ** 2
            - errors**2
        ).sum()
        assert estimate == pytest.approx(expected_risk, rel=0.01)
    assert variance * BLOCK_AREA == pytest.approx((errors**2).sum(), rel=0.015)


def test_prior_is_the_geometric_mean_of_two_estimates(kind, rng):
    image, pilot = rng.poisson(5, (48, 48)), 5 + rng.normal(0, 0.5, (48, 48))
    overlap = OverlappedBlocks(image.shape, 16)
    polyphase = overlap.to_polyphase(image)
    prior_batches = fit_prior(
        make_rule(kind), overlap, 1, (polyphase, overlap.to_polyphase(pilot), polyphase)
    )
    pixels, precisions, stds = (
        array.reshape(len(array), -1, LANES)[0, :, 0] for array in prior_batches
    )
    block, pilot_block = (array[1:17, 5:21].reshape(1, BLOCK_AREA) for array in (image, pilot))
    signal_variance = (
        compute_pooled_energies(kind, block)[0]
        / 2
        * np.sqrt(compute_pooled_energies(kind, pilot_block)[0])
        / block.mean() ** 1.5
    )
    assert_allclose(pixels, block[0])
    assert_allclose(stds**2, block.mean(), rtol=1e-6)
    assert_allclose(precisions, np.minimum(1 / signal_variance[0], MAX_PRECISION), rtol=1e-3)


def run_solver(kind, noisy, std, order, precisions, max_steps):
    """Return the kernel's estimates of LANES blocks, and the equivalent `GaussianPrior`."""
    stds = std(noisy.mean(axis=(1, 2)))[None].astype(np.float32)
    pixels = noisy.reshape(LANES, BLOCK_AREA).T.astype(np.float32, "C").reshape(1, -1)
    noise = PlaneNoise(np.ones((1, 1)), std)
    lookup = likelihood.tabulate_variance(noise, noisy)
    blocks = likelihood.normalize_blocks(pixels, stds, noise, lookup, order)
    prior = np.repeat(precisions, LANES)[None].astype(np.float32)
    corrections = solver.solve_corrections(
        get_block_basis(kind), blocks, prior, max_steps, tolerance=1e-4
    )
    variances = BLOCK_AREA * stds.reshape(-1, 1, 1) ** 2 / to_public_order(kind, precisions)
    return noisy + corrections.reshape(BLOCK_AREA, LANES).T.reshape(noisy.shape), GaussianPrior(
        variances
    )


@pytest.mark.parametrize("order", [None, 0, 1, 2])
def test_solver_matches_maximise_posterior(kind, order, rng):
    std, transform = ParametricNoiseCurve(gain=1, speckle=0.1), Transform(kind, BLOCK_SHAPE)
    clean = np.where(np.arange(BLOCK_SIDE) < 8, 15.0, 40.0) * np.ones((LANES, BLOCK_SIDE, 1))
    noisy = clean + std(clean) * rng.standard_normal(clean.shape)
    precisions = get_block_basis(kind).subbands / 2 + 0.01
    precisions = (precisions + precisions[get_block_basis(kind).conjugates]) / 2
    estimate, prior = run_solver(kind, noisy, std, order, precisions, solver.MAX_STEPS)
    noise, coefficients = TransformNoise(transform, std, order), transform.forward(noisy)
    expected = maximise_posterior(coefficients, noise, prior, keep_mean=True, tolerance=1e-4)
    assert np.std(estimate - transform.inverse(expected.estimate)) < 0.01
    assert_allclose(estimate.sum(axis=(1, 2)), noisy.sum(axis=(1, 2)), rtol=1e-6)


def test_no_step_of_the_solver_lowers_the_posterior(kind, rng):
    transform = Transform(kind, BLOCK_SHAPE)
    noisy = rng.poisson(rng.uniform(0, 2, (LANES, 1, BLOCK_SIDE)), (LANES, *BLOCK_SHAPE)).astype(
        float
    )
    min_variances = likelihood.MIN_VARIANCE * noisy.mean(axis=(1, 2), keepdims=True)
    noise = TransformNoise(
        transform, lambda intensity: np.sqrt(np.maximum(intensity, min_variances))
    )
    log_posteriors = []
    for max_steps in range(solver.MAX_STEPS + 1):
        estimate, prior = run_solver(
            kind, noisy, ParametricNoiseCurve(gain=1), None, np.full(BLOCK_AREA, 0.5), max_steps
        )
        clean = transform.forward(estimate)
        log_likelihood = noise.log_likelihood(transform.forward(noisy), clean)
        log_posteriors.append(log_likelihood + prior.log_density(clean).sum(axis=(1, 2)))
    increments = np.diff(log_posteriors, axis=0)
    assert increments.min() > -1e-3  # float32 rounding
    assert (increments.sum(axis=0) > 0.05).all()
    # Some step is rejected and then followed by a shorter, accepted step.
    assert ((increments[:-1] == 0) & (increments[1:] > 0.01)).any()
