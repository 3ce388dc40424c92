"""The parts of `make paper` that implement their own mathematics."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from denoise.hirakawa import Transform, TransformNoise
from experiments.paper.hirakawa import baselines, denoising, risk, taylor


def test_fisz_transform_stabilizes_variance_and_is_invertible(rng):
    counts = rng.poisson(np.repeat([3, 300], 64) * np.ones((64, 1))).astype(float)
    stabilized_counts = baselines.apply_fisz_transform(counts)
    assert_allclose(
        [stabilized_counts[:, :64].std(), stabilized_counts[:, 64:].std()], 1, atol=0.05
    )
    assert_allclose(
        baselines.apply_fisz_transform(stabilized_counts, inverse=True), counts, atol=1e-9
    )


@pytest.mark.parametrize(
    "function_name", ["denoise_anscombe", "denoise_haar_fisz", "denoise_local_white"]
)
def test_baselines_are_unbiased_at_low_counts(function_name, rng):
    counts = rng.poisson(0.5, (96, 96)).astype(float)
    estimate = getattr(baselines, function_name)(counts)
    assert estimate.mean() == pytest.approx(counts.mean(), rel=0.02)
    assert estimate.std() < counts.std() / 5


def test_taylor_error_matches_explicit_matrices(rng):
    pixels, fourier = rng.uniform(1, 9, (1, 4, 4)), Transform("fourier", (4, 4))
    exact_matrix, series_matrix = (
        TransformNoise(fourier, np.sqrt, order).matrix(fourier.forward(pixels))
        for order in (None, 2)
    )
    expected = np.linalg.norm(series_matrix - exact_matrix) / np.linalg.norm(exact_matrix)
    assert_allclose(taylor.compute_relative_errors(pixels, 2), expected)


def test_only_the_printed_risk_estimate_is_strongly_biased(rng):
    clean = rng.uniform(1, 9, (300, 8, 8))
    true_risk, printed_risk, corrected_risk, exact_risk = risk.compute_relative_risks(
        clean, rng.poisson(clean), "hadamard", 1.0
    )
    assert_allclose([corrected_risk, exact_risk], true_risk, rtol=0.05)
    assert printed_risk > 2 * true_risk


def test_comparison_table_has_a_psnr_for_every_method_and_peak(monkeypatch):
    monkeypatch.setattr(denoising, "PEAKS", (5, 200))
    ramp = np.linspace(50, 250, 70) * np.ones((64, 1))
    low_peak_row, high_peak_row = denoising.build_peaks_section({"ramp": ramp}).tables[0].rows
    assert len(low_peak_row) == 1 + len(denoising.METHODS)
    assert (np.subtract(high_peak_row[1:], low_peak_row[1:]) > 5).all()
