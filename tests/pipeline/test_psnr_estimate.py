from typing import NamedTuple

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

from denoise import NoiseModel, denoise_files, denoise_with_report
from denoise.core import psnr
from denoise.core.arrays import from_array, to_array
from denoise.core.options import Options
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.model import ParametricNoiseCurve
from denoise.noise.simulate import add_noise
from denoise.pipeline import plan, risk
from denoise.pipeline.analysis import analyze_image
from denoise.pipeline.runner import DenoiseTask, denoise_images
from denoise.pipeline.uncertainty import sampling
from experiments.simulation import series

CORRELATED_COVARIANCE = np.outer([0.4, 1, 0.4], [0.4, 1, 0.4])[None]


class Estimate(NamedTuple):
    psnr: float
    interval: tuple[float, float]


def compute_true_and_estimated_psnr(
    clean, noise, *, seed=0, distort=np.asarray, assumed_noise=None, **options
):
    """Return the true PSNR and its estimate, for `clean` of shape (frames, height, width)."""
    clean = clean[..., None]
    noisy, assumed_noise = (
        distort(add_noise(clean, noise, np.random.default_rng(seed))),
        assumed_noise or noise,
    )
    with ThreadPool() as thread_pool:
        analysis = analyze_image(from_array(noisy, "TYXC"), assumed_noise, thread_pool)
        result, statistics = denoise_images(
            [DenoiseTask(analysis)],
            Options(**options),
            thread_pool,
            lambda images: to_array(images[0], "TYXC", clean.shape),
            estimate_risk=True,
        )
    total, count = psnr.sum_squared_error(result, clean)
    error = risk.estimate_error(statistics[0].risks)
    return psnr.compute_psnr(total / count, 255), Estimate(
        psnr.compute_psnr(error.mse, 255),
        (psnr.compute_psnr(error.high, 255), psnr.compute_psnr(error.low, 255)),
    )


def insert_nan_columns(noisy):
    return np.where(np.arange(noisy.shape[2])[:, None] < 40, np.nan, noisy)


@pytest.mark.parametrize(
    ("noise", "options"),
    [
        (NoiseModel((ParametricNoiseCurve(20),)), {}),
        (NoiseModel((ParametricNoiseCurve(20),)), {"method": "priorfree"}),
        (
            NoiseModel((ParametricNoiseCurve(20),)),
            {"distort": lambda noisy: noisy.round().clip(0, 255)},
        ),
        (NoiseModel((ParametricNoiseCurve(20),)), {"distort": insert_nan_columns}),
        (NoiseModel((ParametricNoiseCurve(gain=8),)), {}),
        (NoiseModel((ParametricNoiseCurve(speckle=0.1),)), {}),
        (NoiseModel((ParametricNoiseCurve(10),), CORRELATED_COVARIANCE), {}),
    ],
)
def test_confidence_interval_covers_true_psnr(photograph, noise, options):
    runs = [
        compute_true_and_estimated_psnr(photograph[None], noise, seed=seed, **options)
        for seed in range(30)
    ]
    # A true 95% interval passes 98 times in 100, and a 70% one 3 times.
    assert (
        sum(estimate.interval[0] < true_psnr < estimate.interval[1] for true_psnr, estimate in runs)
        >= 26
    )
    assert abs(np.mean([estimate.psnr - true_psnr for true_psnr, estimate in runs])) < 0.35


@pytest.mark.parametrize("tiling", [(1, 5, 5), (25, 1, 1)])
def test_subsampled_probe_covers_true_psnr_of_large_input(photograph, tiling):
    true_psnr, estimate = compute_true_and_estimated_psnr(
        np.tile(photograph, tiling), NoiseModel((ParametricNoiseCurve(20),))
    )
    assert estimate.interval[0] < true_psnr < estimate.interval[1]


def assert_estimate_is_close(noisy, clean, tolerance, **keywords):
    result, report = denoise_with_report(noisy, peak=255, **keywords)
    true_psnr = psnr.compute_psnr(np.mean((np.asarray(result) - clean) ** 2), 255)
    low, high = report.psnr_interval
    assert low < true_psnr < high < low + 10
    assert abs(report.psnr_estimate - true_psnr) < tolerance
    return report


@pytest.mark.parametrize(
    ("true_sigma", "blur_sigma", "stated_sigma"),
    [(4, 0, 20), (0, 0, 20), (25, 0, 8), (15, 1, 15)],
)
def test_contradicted_noise_is_estimated_by_the_measured_noise(
    photograph, true_sigma, blur_sigma, stated_sigma
):
    clean = ndimage.gaussian_filter(photograph, 1)
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=clean.shape), blur_sigma)
    noisy = clean + true_sigma * noise / noise.std()
    report = assert_estimate_is_close(noisy, clean, 1.5, sigma=stated_sigma)
    assert "contradicts the stated noise" in str(report)


@pytest.mark.parametrize(("tiling", "axes"), [((4, 4), "YX"), ((12, 1, 1), "TYX")])
def test_contradicted_noise_is_sampled_in_large_inputs(photograph, tiling, axes):
    clean = np.tile(photograph, tiling)
    noisy = np.random.default_rng(0).normal(clean, 25)
    assert_estimate_is_close(noisy, clean, 1.5, sigma=8, axes=axes, effort="fast")


@pytest.mark.parametrize("sigma", [None, 20])
def test_mask_has_estimates_of_the_whole_result_and_of_its_region(photograph, sigma):
    clean = np.tile(photograph, (4, 4))
    clean[:, 200:] = ndimage.gaussian_filter(clean[:, 200:], 8)  # with a far lower error
    mask = np.zeros(clean.shape, bool)
    mask[:, :192] = mask[-1, -1] = True
    noisy, keywords = np.random.default_rng(0).normal(clean, 20), {"mask": mask, "sigma": sigma}
    assert_estimate_is_close(noisy, clean, 0.3, effort="fast", **keywords)
    result, report = denoise_with_report(noisy, peak=255, effort="fast", **keywords)
    expected = psnr.compute_psnr(np.mean((result - clean)[mask] ** 2), 255)
    assert report.score.selected_estimate == pytest.approx(expected, abs=1.5)
    assert "inside the mask" in str(report)


@pytest.mark.parametrize(
    ("tiling", "keywords"),
    [
        ((5, 5), {}),
        ((5, 5), {"sigma": 6}),
        ((5, 5), {"mask": np.tri(960, dtype=bool)}),
        ((16, 1, 1), {"axes": "TYX"}),
    ],
)
def test_lazy_result_has_an_estimate(photograph, tiling, keywords):
    clean = np.tile(photograph, tiling)
    noisy = da.from_array(np.random.default_rng(0).normal(clean, 20), chunks=400)
    assert_estimate_is_close(noisy, clean, 2, effort="fast", **keywords)


@pytest.mark.parametrize("keywords", [{}, {"sigma": 20}, {"sigma": 6}])
def test_each_file_of_a_sequence_has_an_estimate(photograph, tmp_path, keywords):
    frames = np.array([photograph[:128, shift : shift + 128] for shift in range(6)])
    paths = [tmp_path / f"frame{index}.npy" for index in range(len(frames))]
    for path, noisy in zip(paths, np.random.default_rng(0).normal(frames, 20), strict=True):
        np.save(path, noisy)
    reports = denoise_files(paths, frames="joint", effort="fast", peak=255, **keywords)
    for report, clean in zip(reports, frames, strict=True):
        true_psnr = psnr.compute_psnr(np.mean((np.load(report.output) - clean) ** 2), 255)
        assert report.psnr_interval[0] < true_psnr < report.psnr_interval[1]
        assert report.psnr_estimate == pytest.approx(true_psnr, abs=2)
        assert "for the sequence" in str(report)


@pytest.mark.parametrize(
    ("blur_sigma", "banding_std", "tolerance", "keywords"),
    [
        (0, 0, 1, {}),
        (0.7, 0, 2, {}),
        (0, 8, 2, {}),
        (0, 0, 1, {"strength": 0.4}),
        (0, 0, 1, {"strength": 0}),
    ],
)
def test_measured_noise_has_an_estimate(photograph, blur_sigma, banding_std, tolerance, keywords):
    rng = np.random.default_rng(0)
    noise = ndimage.gaussian_filter(rng.standard_normal(photograph.shape), blur_sigma)
    noisy = photograph + 15 * noise / noise.std() + rng.normal(0, banding_std, (192, 1))
    assert_estimate_is_close(noisy, photograph, tolerance, **keywords)


def test_interval_allows_for_outliers_being_defects(photograph):
    clean = ndimage.gaussian_filter(photograph, 6)
    noisy = np.random.default_rng(0).normal(clean, 5)
    noisy[10::20, 10::20] += 300
    result, report = denoise_with_report(noisy, sigma=5, peak=255)
    true_psnr = psnr.compute_psnr(np.mean((result - clean) ** 2), 255)
    assert report.psnr_interval[0] < true_psnr < report.psnr_estimate - 5


@pytest.mark.parametrize(("sigma", "tolerance"), [(3, 1.5), (12, 3)])
def test_projected_series_has_an_estimate_and_an_uncertainty(photograph, sigma, tolerance):
    decay_rates = np.multiply.outer(photograph[:32, 100:132] / 255, np.linspace(0, 2, 24))
    clean = np.array([photograph[60 + depth : 92 + depth, :32, None] for depth in range(6)])
    clean = (30 + clean) * np.exp(-decay_rates)
    noisy, keywords = series.add_rician_noise(clean, sigma), {"axes": "ZYXT", "frames": "repeats"}
    assert_estimate_is_close(noisy, clean, tolerance, **keywords)
    assert_estimate_is_close(noisy, clean, tolerance, sigma=sigma / 3, **keywords)
    mask = np.broadcast_to(np.tri(32, dtype=bool)[..., None], clean.shape)
    assert_estimate_is_close(noisy, clean, tolerance, mask=mask, **keywords)
    result = denoise_with_report(noisy, uncertainty=True, **keywords)
    assert 0.85 < np.mean(abs(result.image - clean) < 1.96 * result.uncertainty) < 0.99


def test_uncertainty_covers_the_empty_background_of_a_series(photograph):
    clean = np.multiply.outer(np.tile(photograph[:32, :32], (6, 1, 1)), np.linspace(1, 0.4, 24))
    clean[:, :, 16:] = 0
    result = denoise_with_report(
        series.add_rician_noise(clean, 10), axes="ZYXT", frames="repeats", uncertainty=True
    )
    assert np.mean((result.image <= 1.96 * result.uncertainty)[:, :, 16:]) > 0.92
    assert np.mean(result.uncertainty[:, :, 16:] ** 2) < 2 * np.mean(result.image[:, :, 16:] ** 2)


@pytest.mark.parametrize(("tiling", "axes"), [((5, 5), "YX"), ((24, 1, 1), "TYX")])
def test_sampled_model_matches_the_mean_of_the_map(photograph, monkeypatch, tiling, axes):
    monkeypatch.setattr(sampling, "MIN_SAMPLE_COUNT", 150_000)
    noisy = np.random.default_rng(0).normal(np.tile(photograph, tiling), 20)
    result = denoise_with_report(noisy, axes=axes, effort="fast", peak=255, uncertainty=True)
    expected = psnr.compute_psnr(np.mean(result.uncertainty**2), 255)
    assert result.report.psnr_estimate == pytest.approx(expected, abs=0.4)


def test_movie_is_not_denoised_twice(photograph, monkeypatch):
    sample_counts, denoise_pixels = [], plan.DenoisePlan.denoise_pixels

    def count_samples(self, noisy, *arguments):
        sample_counts.append(noisy.pixels.size)
        return denoise_pixels(self, noisy, *arguments)

    monkeypatch.setattr(plan.DenoisePlan, "denoise_pixels", count_samples)
    clean = np.array([photograph[:128, shift : shift + 128] for shift in range(48)])
    noisy = np.random.default_rng(0).normal(clean, 20)
    assert_estimate_is_close(noisy, clean, 2, sigma=20, axes="TYX", effort="fast")
    assert sum(sample_counts) < 1.05 * noisy.size


def test_squared_error_excludes_missing_samples_and_does_not_overflow():
    image, reference = np.array([[0, 255, 7]], np.uint8), np.array([[255, 0, 9]], np.uint8)
    assert psnr.sum_squared_error(image, reference, np.array([[False, False, True]])) == (
        2 * 255**2,
        2,
    )
    assert psnr.sum_squared_error(np.array([np.nan, 3]), np.array([1, 1])) == (4, 1)
    assert psnr.compute_psnr(1, 10) == 20
