"""Masks, units and labels survive in every container."""

import astropy.units as u
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from astropy.nddata import CCDData
from astropy.utils.masked import Masked
from astropy.wcs import WCS
from numpy.testing import assert_allclose, assert_array_equal

from denoise import DenoiseError, denoise

MASK = np.zeros((64, 64), bool)
MASK[20:30, 20:30] = True
# The masked samples are noisy too, so that they aren't recognised as fill values.
NOISY = np.random.default_rng(0).normal(100 + 60 * MASK, 10)


@pytest.fixture(scope="module")
def expected():
    result = denoise(np.ma.array(NOISY, mask=MASK), sigma=10).data
    assert_array_equal(result[MASK], NOISY[MASK])
    assert result[~MASK].std() < 1.5
    return result


def test_ccddata_keeps_its_mask_unit_header_and_wcs(expected):
    image = CCDData(NOISY, mask=MASK, unit="adu", meta={"OBJECT": "M51"}, wcs=WCS(naxis=2))
    result = denoise(image, sigma=10)
    assert (type(result), result.unit, result.meta["OBJECT"]) == (CCDData, u.adu, "M51")
    assert result.wcs.naxis == 2
    assert_array_equal(result.mask, MASK)
    assert_array_equal(result.data, expected)


@pytest.mark.parametrize("unit", [1, u.Jy])
def test_astropy_masked_keeps_its_mask_and_unit(expected, unit):
    image = Masked(NOISY * unit, mask=MASK)
    result = denoise(image, sigma=10)
    assert type(result) is type(image)
    assert_array_equal(result.mask, MASK)
    assert_array_equal(result.unmasked, expected * unit)


def test_quantity_keeps_its_unit_and_converts_sigma():
    result = denoise(NOISY * u.Jy, sigma=10_000 * u.mJy)
    assert result.unit == u.Jy
    assert_allclose(result.value, denoise(NOISY, sigma=10), atol=1e-3)
    with pytest.raises(DenoiseError, match="`sigma` is in m "):
        denoise(NOISY * u.Jy, sigma=10 * u.m)


def test_dask_masked_array_keeps_its_mask(expected):
    result = denoise(da.ma.masked_array(da.from_array(NOISY, 32), MASK), sigma=10).compute()
    assert_array_equal(result.mask, MASK)
    assert_allclose(result.data, expected, atol=0.5)


def test_data_array_backed_by_dask_stays_lazy():
    image = xr.DataArray(NOISY, dims=("y", "x"), attrs={"units": "K"}).chunk(32)
    result = denoise(image, sigma=10)
    assert (result.chunks, result.attrs) == (image.chunks, image.attrs)
    assert_allclose(result, denoise(NOISY, sigma=10), atol=1)
