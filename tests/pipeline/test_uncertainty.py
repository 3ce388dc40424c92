"""The standard error of each sample is calibrated, and has the result's layout."""

import dask.array as da
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from denoise import (
    DenoiseError,
    NoiseModel,
    denoise,
    denoise_file,
    denoise_files,
    denoise_with_report,
)
from denoise.noise.model import ParametricNoiseCurve
from denoise.noise.simulate import add_noise
from denoise.pipeline import chunks, partition
from denoise.pipeline.uncertainty import recording

WHITE, PHOTONS = NoiseModel.from_parameters(sigma=20), NoiseModel.from_parameters(gain=8)
CORRELATED = NoiseModel((ParametricNoiseCurve(10),), np.outer([0.4, 1, 0.4], [0.4, 1, 0.4])[None])


def make_noisy(clean, noise=WHITE):
    return add_noise(clean[..., None], noise, np.random.default_rng(0))[..., 0]


def make_color(gray):
    return gray[..., None] * [1, 0.8, 0.6] + ndimage.gaussian_filter(gray.T, 8)[..., None] * [
        0,
        0.2,
        0.4,
    ]


def make_pan(gray):
    return np.array([gray[:96, shift : shift + 96] for shift in range(12)])


def make_mosaic(gray):
    return gray * np.tile([[0.6, 1], [1, 0.4]], (96, 96))


def assert_calibrated(result, clean):
    z_scores = (result.image - clean) / result.uncertainty
    assert 0.9 < np.mean(abs(z_scores) < 1.96) < 0.985


@pytest.mark.parametrize(
    ("make_clean", "noise", "keywords"),
    [
        (np.asarray, WHITE, {}),
        (np.asarray, WHITE, {"noise": None}),
        (np.asarray, PHOTONS, {}),
        (np.asarray, CORRELATED, {}),
        (np.asarray, WHITE, {"method": "priorfree"}),
        (np.asarray, WHITE, {"strength": 0.5}),
        (np.asarray, WHITE, {"strength": 0}),
        (make_color, WHITE, {}),
        (make_color, WHITE, {"luma": 0}),
        (make_pan, WHITE, {"axes": "TYX"}),
        (make_mosaic, PHOTONS, {"mosaic": "RGGB"}),
    ],
)
def test_interval_covers_most_errors(photograph, make_clean, noise, keywords):
    clean, keywords = make_clean(photograph), {"noise": noise} | keywords
    noisy = make_noisy(clean, noise)
    result = denoise_with_report(noisy, uncertainty=True, estimate=False, **keywords)
    assert (result.uncertainty.shape, result.uncertainty.dtype) == (clean.shape, np.float32)
    assert_calibrated(result, clean)
    assert_array_equal(result.image, denoise(noisy, **keywords))


def test_uncertainty_ranks_the_errors(photograph):
    result = denoise_with_report(make_noisy(photograph), sigma=20, uncertainty=True)
    errors = (result.image - photograph).ravel()[np.argsort(result.uncertainty, axis=None)]
    lowest, *_, highest = (part.std() for part in np.array_split(errors, 10))
    assert highest > 4 * lowest


def test_uncertainty_scales_with_the_units(photograph):
    noisy = make_noisy(photograph[:64, :80])
    expected, actual = (
        denoise_with_report(offset + scale * noisy, sigma=20 * scale, uncertainty=True).uncertainty
        for offset, scale in ((0, 1), (1e-12, 1e-20))
    )
    assert_allclose(actual * 1e20, expected, rtol=0.05)


def test_missing_samples_are_nan_and_alpha_is_zero(photograph):
    noisy = np.dstack([make_noisy(make_color(photograph)), np.ones(photograph.shape)])
    noisy[40:60, 40:60, :3] = np.nan
    stds = denoise_with_report(noisy, sigma=20, uncertainty=True).uncertainty
    assert_array_equal(np.isnan(stds), np.isnan(noisy))
    assert not stds[..., 3].any()
    assert np.nanmin(stds[..., :3]) > 0 and np.nanmax(stds) < 30


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (7, 300), (2, 1, 9), (65, 33)])
def test_awkward_shapes_have_finite_uncertainty(shape):
    noisy = make_noisy(np.zeros(shape))
    result = denoise_with_report(noisy, sigma=20, axes="TYX"[-len(shape) :], uncertainty=True)
    assert result.uncertainty.shape == shape
    assert 0 < result.uncertainty.min() <= result.uncertainty.max() < 40


def test_chunked_and_spilled_stack_is_calibrated(photograph, monkeypatch):
    monkeypatch.setattr(partition, "MAX_CHUNK_LENGTH", 8)
    monkeypatch.setattr(partition, "MAX_JOINT_TILE_SAMPLES", 70_000)
    for module in (chunks, recording):
        monkeypatch.setattr(module, "MAX_IN_MEMORY_BYTES", 0)
    clean = make_pan(photograph).transpose(1, 2, 0)
    result = denoise_with_report(make_noisy(clean), sigma=20, axes="YXT", uncertainty=True)
    assert_calibrated(result, clean)


def test_dask_array_has_uncertainty_only_on_request(photograph):
    noisy = da.from_array(make_noisy(photograph), 96)
    assert denoise_with_report(noisy, sigma=20).uncertainty is None
    result = denoise_with_report(noisy, sigma=20, uncertainty=True)
    assert result.uncertainty.chunks == noisy.chunks
    assert_calibrated(result, photograph)


def test_file_matches_array_plus_rounding_error(photograph, tmp_path):
    noisy = make_noisy(1000 + make_pan(photograph) / 10, NoiseModel.from_parameters(sigma=2))
    noisy = noisy.round().astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", noisy, imagej=True, metadata={"axes": "TYX"})
    denoise_file(tmp_path / "a.tif", sigma=2, dtype="uint16", uncertainty=f"{tmp_path}/maps/")
    expected = denoise_with_report(noisy, sigma=2, axes="TYX", uncertainty=True).uncertainty
    actual = tifffile.imread(tmp_path / "maps" / "a_uncertainty.tif")
    assert_allclose(actual**2, expected**2 + 1 / 12, rtol=1e-4)


def test_each_file_of_a_sequence_has_its_uncertainty(photograph, tmp_path):
    noisy = make_noisy(make_pan(photograph)[:3]).astype(np.float32)
    paths = [tmp_path / f"{index}.npy" for index in range(3)]
    for path, frame in zip(paths, noisy, strict=True):
        np.save(path, frame)
    list(denoise_files(paths, sigma=20, frames="joint", uncertainty=tmp_path))
    actual = [tifffile.imread(tmp_path / f"{index}_uncertainty.tif") for index in range(3)]
    result = denoise_with_report(noisy, sigma=20, axes="TYX", uncertainty=True)
    assert_allclose(actual, result.uncertainty, rtol=1e-4)


def test_unchanged_file_has_the_noise_as_its_uncertainty(photograph, tmp_path):
    np.save(tmp_path / "a.npy", make_noisy(photograph))
    denoise_file(tmp_path / "a.npy", sigma=20, strength=0, uncertainty=tmp_path / "u.npy")
    assert_allclose(np.load(tmp_path / "u.npy"), 20)


def test_integer_format_is_refused_before_anything_is_written(photograph, tmp_path):
    np.save(tmp_path / "a.npy", photograph)
    with pytest.raises(DenoiseError, match="`uncertainty` needs floats"):
        denoise_file(tmp_path / "a.npy", sigma=20, uncertainty=tmp_path / "u.png")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npy"]
