"""A Dask array gives a lazy result that matches the one computed in memory."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

from denoise import DenoiseWarning, denoise, denoise_with_report, estimate_noise
from denoise.api import lazy, lazy_sample


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_SAMPLES", 192**2)


@pytest.fixture(scope="module")
def clean(photograph):
    return np.pad(photograph, ((0, 192), (0, 180)), "symmetric")


@pytest.fixture(scope="module")
def sigma_map(clean):
    return np.broadcast_to(np.linspace(5, 30, clean.shape[1]), clean.shape)


def compute_error_db(result, clean):
    return 10 * np.log10(np.mean((np.asarray(result) - clean) ** 2))


def assert_matches_eager(noisy, clean, chunks, **keywords):
    result = denoise(da.from_array(noisy, chunks), **keywords)
    assert isinstance(result, da.Array)
    assert result.chunks == da.from_array(noisy, chunks).chunks
    result, expected = result.compute(), denoise(noisy, **keywords)
    assert result.dtype == expected.dtype
    assert compute_error_db(result, clean) < compute_error_db(expected, clean) + 0.1
    assert compute_error_db(result, clean) < compute_error_db(noisy, clean) - 2
    return result


@pytest.mark.parametrize("method", ["patch", "priorfree", "sure"])
def test_estimated_scale_map_applies_to_every_block(clean, sigma_map, method):
    noisy = np.random.default_rng(0).normal(clean, sigma_map)
    assert estimate_noise(da.from_array(noisy, 100)).scale_map.size == clean.shape
    assert_matches_eager(noisy, clean, 100, method=method)


def test_sigma_per_pixel_applies_to_every_block(clean, sigma_map):
    assert_matches_eager(
        np.random.default_rng(0).normal(clean, sigma_map), clean, 128, sigma=sigma_map
    )


def test_block_boundaries_leave_no_seam():
    noisy = np.random.default_rng(0).normal(100, 10, (384, 384)).astype("f4")
    result = denoise(da.from_array(noisy, 192), sigma=10).compute()
    steps = np.abs(np.diff(result, axis=0)).mean(axis=1)
    assert steps[191] < 0.1
    assert result.std() < 1


def test_large_plane_is_fitted_on_a_sample(clean, monkeypatch):
    monkeypatch.setattr(lazy, "MAX_SAMPLE_SIDE", 300)
    monkeypatch.setattr(lazy, "STRIP_COUNT", 2)
    monkeypatch.setattr(lazy, "STRIP_WIDTH", 96)
    clean = clean / 4
    clean[2:8, 2:8] = 5000  # outside the sample, and far above its range
    result = assert_matches_eager(np.random.default_rng(0).poisson(clean), clean, 128, gain=1)
    assert_allclose(result[3:7, 3:7].mean(), 5000, rtol=0.02)


@pytest.mark.parametrize("axes", ["TYX", "YXT"])
def test_stack_is_denoised_jointly_with_its_frame_factors(photograph, monkeypatch, axes):
    monkeypatch.setattr(lazy, "BLOCK_SAMPLES", 1)
    clean = np.stack([photograph[index : index + 64, :64] for index in range(48)])
    noisy = np.random.default_rng(0).normal(clean, np.linspace(8, 30, 48)[:, None, None])
    order = ["TYX".index(letter) for letter in axes]
    assert_matches_eager(
        noisy.transpose(order), clean.transpose(order), 16, axes=axes, effort="fast"
    )


def test_color_and_mosaic_blocks_keep_their_layout(clean):
    color = np.dstack([clean, 0.6 * clean, 0.3 * clean])
    assert_matches_eager(np.random.default_rng(0).normal(color, 10), color, (99, 99, 1))
    mosaic = clean * np.tile([[0.5, 1], [1, 0.3]], (192, 186))
    assert_matches_eager(np.random.default_rng(0).normal(mosaic, 5), mosaic, 99, effort="fast")


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_stored_and_in_memory_chunks_give_one_result(clean, tmp_path, monkeypatch, is_in_memory):
    monkeypatch.setattr(lazy, "BLOCK_SAMPLES", 160**2)
    noisy = np.random.default_rng(0).normal(clean, 15)
    array = da.from_array(noisy, 80)
    array.to_zarr(tmp_path / "noisy.zarr")
    stored = da.from_zarr(tmp_path / "noisy.zarr")
    result = denoise(stored.persist() if is_in_memory else stored, sigma=15, effort="fast")
    assert any(name.startswith("overlap") for name in result.dask.layers) == is_in_memory
    assert np.array_equal(result.compute(), denoise(array, sigma=15, effort="fast").compute())


def test_no_block_is_denoised_before_compute(clean, monkeypatch):
    monkeypatch.setattr(lazy, "denoise_images", pytest.fail)
    noisy = da.from_array(np.random.default_rng(0).normal(clean, 10))
    result, report = denoise_with_report(noisy, estimate=False)
    assert report.noise_std == pytest.approx(10, rel=0.1)
    assert pickle.loads(pickle.dumps(result)).shape == denoise(noisy).shape == clean.shape


def test_psnr_estimate_denoises_a_small_sample_of_a_large_array():
    bounds, block_shape = [range(2000), range(8192), range(8192)], [32, 512, 512]
    regions = lazy_sample.draw_regions("TYX", bounds, block_shape, 1)
    sizes = [np.prod([span.stop - span.start for span in region]) for region in regions]
    assert sum(sizes) < 1.1 * lazy_sample.MAX_SAMPLE_COUNT
    assert np.ptp([region[0].start for region in regions]) > 1800


def test_scale_map_of_another_size_is_not_dropped_silently(clean, sigma_map):
    noisy = np.random.default_rng(0).normal(clean, sigma_map)
    with pytest.warns(DenoiseWarning, match="varies across a frame of 372×384"):
        denoise(noisy[:100, 130:230], noise=estimate_noise(noisy))
