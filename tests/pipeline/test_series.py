"""Series of scans: their recognition, and the measurements that their projection preserves."""

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, stats

from denoise import DenoiseError, denoise, denoise_file, denoise_with_report
from denoise.core.arrays import from_array
from denoise.core.channels import split_channel_groups
from denoise.methods import projection
from denoise.methods.projection.windows import project_windows
from denoise.noise import rician
from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from denoise.pipeline import series as series_module
from denoise.pipeline.series_detection import detect_series
from experiments.simulation.series import (
    add_rician_noise,
    build_tensor_design,
    compute_fractional_anisotropy,
    detect_activation,
    simulate_functional_series,
)

SHAPE = (8, 24, 24)
IS_TISSUE = np.hypot(*np.indices(SHAPE)[1:] - 11.5) < 10
# A measured model that is far too low: the projection must measure the noise itself.
MEASURED_NOISE = NoiseModel((ParametricNoiseCurve(1.0),), uncertainty=0.05)
pytestmark = pytest.mark.filterwarnings("ignore::denoise.DenoiseWarning")


def make_smooth_field(seed, shape=SHAPE):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 1.5)
    return field / field.std()


def make_anatomy():
    return IS_TISSUE * (300 + 60 * make_smooth_field(0))


def make_diffusion_series():
    """Return the signals (repeats, depth, height, width) of fibres, and the design matrix."""
    directions = np.random.default_rng(1).standard_normal((31, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    b_values = np.r_[0, np.full(30, 1000)]
    fibers = np.array([make_smooth_field(seed) for seed in (2, 3, 4)])
    cosines = np.tensordot(directions, fibers / np.linalg.norm(fibers, axis=0), 1)
    exponents = b_values[:, None, None, None] * (0.5e-3 + 0.9e-3 * cosines**2)
    return make_anatomy() * np.exp(-exponents), build_tensor_design(b_values, directions)


def detect_in_array(array, axes="TZYX", noise=None, mode="auto"):
    (group,) = split_channel_groups(from_array(array, axes))
    return detect_series(group, noise, mode)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def test_rician_mean_is_inverted():
    signals = np.array([0.5, 1, 2, 5, 20])
    assert_allclose(rician.invert_mean(3 * stats.rice.mean(signals), 3), 3 * signals, rtol=0.01)
    assert_array_equal(rician.invert_mean(np.array([-1, 0, 1.2]), 1), 0)


@pytest.mark.parametrize("repeat_count", [6, 40, 200])
def test_variance_map_follows_the_noise(repeat_count):
    rng, sigma = np.random.default_rng(0), np.linspace(2, 4, SHAPE[2])
    clean = make_anatomy()[..., None] * rng.random(repeat_count)
    noisy = clean + sigma[:, None] * rng.standard_normal(clean.shape)
    variance = projection.estimate_variance_map(noisy, np.ones(SHAPE, bool))
    assert_allclose(np.sqrt(variance.mean(axis=(0, 1))), sigma, rtol=0.12)


@pytest.mark.parametrize("keywords", [{"noise": MEASURED_NOISE}, {"sigma": 30}])
def test_diffusion_anisotropy_and_signal_are_unbiased(keywords):
    clean, design = make_diffusion_series()
    noisy = add_rician_noise(clean, 30)
    result = denoise(noisy, axes="TZYX", **keywords)
    expected, actual = (
        compute_fractional_anisotropy(series[:, IS_TISSUE].T, design).mean()
        for series in (clean, result)
    )
    assert actual == pytest.approx(expected, rel=0.03)
    assert compute_rms((result - clean)[:, IS_TISSUE]) < 0.5 * 30
    is_faint = IS_TISSUE & (clean < 90)
    assert (noisy - clean)[is_faint].mean() > 5
    assert result[:, ~IS_TISSUE].mean() < 0.5 * noisy[:, ~IS_TISSUE].mean()
    assert abs((result - clean)[1:, IS_TISSUE].mean()) < 1


@pytest.mark.parametrize("noise_level", [3, 0.3, 1e-4])
@pytest.mark.parametrize("repeat_count", [5, 20, 40])
def test_projection_kernel_matches_the_eigenvectors(repeat_count, noise_level):
    rng = np.random.default_rng(0)
    signal = 10 * rng.standard_normal((27, 2)) @ rng.standard_normal((2, repeat_count))
    voxels = 100 + signal + noise_level * rng.standard_normal(signal.shape)
    is_valid = np.arange(27) % 5 > 0
    means = voxels[is_valid].mean(axis=0)
    basis = np.linalg.svd(voxels[is_valid] - means)[2][:2]
    expected = (voxels[is_valid] - means) @ basis.T @ basis + means
    voxels[~is_valid] = np.nan
    variance = np.full((3, 3, 3), 1.5 * noise_level**2)
    actual, _ = project_windows(
        voxels.reshape(3, 3, 3, -1), variance, is_valid.reshape(3, 3, 3), 3, 1
    )
    assert_allclose(actual.reshape(27, -1)[is_valid], expected, atol=max(noise_level / 100, 5e-4))


def test_strong_response_makes_few_false_positives():
    functional = simulate_functional_series(make_anatomy(), IS_TISSUE, 0.06, repeat_count=60)
    result = denoise(add_rician_noise(functional.clean, 8), axes="TZYX")
    is_detected, _ = detect_activation(result, functional.design)
    assert is_detected[functional.is_active].all()
    assert is_detected[IS_TISSUE & ~functional.is_active].mean() < 0.005


def test_functional_response_is_detected_with_few_false_positives():
    anatomy = make_anatomy()
    functional = simulate_functional_series(anatomy, IS_TISSUE, 0.02, repeat_count=60)
    noisy = add_rician_noise(functional.clean, 8)
    result = denoise(noisy, axes="TZYX", noise=MEASURED_NOISE)
    before, after = (detect_activation(series, functional.design)[0] for series in (noisy, result))
    assert after[functional.is_active].mean() > before[functional.is_active].mean() + 0.25
    assert after[IS_TISSUE & ~functional.is_active].mean() < 0.01


@pytest.mark.parametrize("photon_count", [0.3, 3, 9, 40, 2000])
@pytest.mark.parametrize("background_fraction", [0, 0.4, 5])
@pytest.mark.parametrize("offset", [0, 100])
def test_photon_counts_are_not_a_series(photon_count, background_fraction, offset):
    rng = np.random.default_rng(0)
    for scene in (make_anatomy() / 300, np.exp(2 * make_smooth_field(1)) / 20):
        counts = rng.poisson(photon_count * (scene + background_fraction), (30, *SHAPE))
        assert detect_in_array(counts + offset) is None


def test_only_static_volumes_with_thermal_noise_are_a_series():
    rng = np.random.default_rng(0)
    clean = np.repeat(make_anatomy()[None], 30, axis=0)
    magnitude, additive = add_rician_noise(clean, 10), rng.normal(clean, 10)
    assert detect_in_array(magnitude)[1:3] == (True, True)
    assert detect_in_array(additive)[1:3] == (False, True)
    assert detect_in_array(add_rician_noise(make_diffusion_series()[0], 60))[1:3] == (True, False)
    moving = np.array([np.roll(frame, index, axis=2) for index, frame in enumerate(clean)])
    assert detect_in_array(rng.normal(moving, 10)) is None
    assert detect_in_array(additive[:10]) is None
    assert detect_in_array(magnitude[:, 0], "TYX") is None
    assert detect_in_array(magnitude[:, 0], "TYX", mode="always")
    assert detect_in_array(magnitude, mode="never") is None
    assert detect_in_array(magnitude, noise=NoiseModel.from_parameters(gain=1)) is None
    with pytest.raises(DenoiseError, match="at least 4 repeats"):
        detect_in_array(magnitude[:3], mode="always")


def test_missing_and_constant_voxels_are_kept():
    clean, _ = make_diffusion_series()
    noisy = add_rician_noise(clean, 10) * IS_TISSUE
    noisy[5, 3, 12, 12], noisy[:, 4, 10, 10] = np.nan, np.inf
    result = denoise(noisy, axes="TZYX", noise=MEASURED_NOISE, frames="repeats")
    is_kept = ~np.isfinite(noisy) | ~IS_TISSUE
    assert_array_equal(result[is_kept], noisy[is_kept])
    assert compute_rms((result - clean)[~is_kept]) < 6


def test_regions_spilling_threads_and_axis_order_agree(monkeypatch):
    clean, _ = make_diffusion_series()
    noisy = add_rician_noise(clean, 10)
    whole = denoise(noisy, axes="TZYX", sigma=10)
    assert_array_equal(denoise(noisy.T, axes="XYZT", sigma=10).T, whole)
    monkeypatch.setattr(series_module, "REGION_SAMPLE_COUNT", 31 * 8 * 12**2)
    expected = denoise(noisy, axes="TZYX", sigma=10, threads=1)
    monkeypatch.setattr(series_module, "MAX_IN_MEMORY_BYTES", 0)
    assert_array_equal(denoise(noisy, axes="TZYX", sigma=10, threads=3), expected)
    assert compute_rms(expected - clean) < 1.03 * compute_rms(whole - clean)


@pytest.mark.parametrize("shape", [(4, 1, 1), (5, 2, 40), (4, 2, 3, 2), (70, 1, 9, 9)])
def test_small_series_are_denoised(shape):
    noisy = np.random.default_rng(0).normal(0, 1, shape)
    result = denoise(noisy, axes="TYX" if len(shape) == 3 else "TZYX", sigma=1, frames="repeats")
    assert compute_rms(result) <= compute_rms(noisy) * (0.8 if noisy.size > 4 else 1.001)


def test_dask_array_is_projected_lazily(monkeypatch):
    dask_array = pytest.importorskip("dask.array")
    clean, _ = make_diffusion_series()
    noisy = add_rician_noise(clean, 10)
    result = denoise(dask_array.from_array(noisy, 12), axes="TZYX")
    expected = denoise(noisy, axes="TZYX")
    assert_array_equal(result.compute(), expected)
    monkeypatch.setattr("denoise.api.lazy.BLOCK_SAMPLES", 1)
    monkeypatch.setattr("denoise.api.lazy.MIN_SERIES_BLOCK_SIDE", 12)
    result = denoise(dask_array.from_array(noisy, 12), axes="TZYX").compute()
    assert not np.array_equal(result, expected)
    assert compute_rms(result - clean) < 1.03 * compute_rms(expected - clean)


def test_report_names_the_series():
    noisy = add_rician_noise(make_diffusion_series()[0], 10)
    report = denoise_with_report(noisy, axes="TZYX").report
    assert (report.method, report.effort) == ("projection", None)
    assert "patch" not in str(report)
    assert report.noise_std == pytest.approx(10, rel=0.05)
    assert any("31 repeats, and its Rician bias" in note for note in report.notes)


def make_echo_series():
    decay_rates = 0.2 + 0.03 * make_smooth_field(5)
    clean = make_anatomy() * np.exp(-np.multiply.outer(np.arange(6), decay_rates))
    return clean, np.rint(add_rician_noise(clean, 15)).astype(np.int16)


def test_multi_echo_nifti_is_a_series(tmp_path):
    clean, noisy = make_echo_series()
    nibabel.save(nibabel.Nifti1Image(noisy.T, np.eye(4)), tmp_path / "echoes.nii")
    report = denoise_file(tmp_path / "echoes.nii", tmp_path / "result.nii")
    assert any("6 repeats, and its Rician bias" in note for note in report.notes)
    result = nibabel.load(tmp_path / "result.nii").get_fdata().T
    assert compute_rms((result - clean)[:, IS_TISSUE]) < 0.65 * 15


def test_multi_echo_dicom_is_a_series(tmp_path, make_dicom):
    _, noisy = make_echo_series()
    (tmp_path / "scan").mkdir()
    for index, (echo_index, depth) in enumerate(np.ndindex(6, 3)):
        make_dicom(
            tmp_path / "scan" / f"{index}.dcm",
            noisy[echo_index, depth].astype(np.uint16),
            Modality="MR",
            SeriesInstanceUID="1.2.3",
            InstanceNumber=index + 1,
            EchoTime=5 * (echo_index + 1),
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            ImagePositionPatient=[0, 0, depth],
        )
    report = denoise_file(tmp_path / "scan", tmp_path / "result")
    assert any("6 repeats, and its Rician bias" in note for note in report.notes)
