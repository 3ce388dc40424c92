"""Conversion of values to stored samples: rounding, clipping and reserved values."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from denoise.core.encoding import SampleEncoding


def store_values(values, dtype, **options):
    return (
        SampleEncoding(np.dtype(dtype), **options)
        .encode_valid(np.reshape(values, (1, -1, 1)))
        .ravel()
    )


def test_integers_are_rounded_and_clipped():
    assert_array_equal(store_values([-3.0, 0.4, 0.6, 254.7, 300], "uint8"), [0, 0, 1, 255, 255])
    assert_array_equal(store_values([5000.0], "uint16", maximum=4095), [4095])


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("float_dtype", ["float32", "float64"])
def test_out_of_range_values_saturate_without_overflow(dtype, float_dtype):
    low, high = store_values(np.array([-1e30, 1e30], float_dtype), dtype)
    assert low == np.iinfo(dtype).min
    assert high > 0.999 * np.iinfo(dtype).max


def test_floats_are_not_clipped():
    values = np.array([-5.5, 1e9, np.nan, np.inf])
    assert_array_equal(store_values(values, "float32"), values)


def test_valid_pixel_is_never_stored_as_no_data():
    assert_array_equal(store_values([-2.0, 0.3], "uint8", no_data=0), [1, 1])
    assert_array_equal(store_values([99.8, 100.2], "uint8", no_data=100), [99, 101])
    assert_array_equal(store_values([400.0], "uint8", no_data=255), [254])
    assert 0 < store_values([0.0], "float32", no_data=0)[0] < 1e-30


def test_valid_pixel_is_never_stored_as_transparent_color():
    encoding = SampleEncoding(np.dtype("uint8"), color_key=(255, 0, 0))
    assert_array_equal(
        encoding.encode_valid(np.array([[[255.0, 0, 0], [255, 0, 9]]])),
        [[[254, 1, 1], [255, 0, 9]]],
    )
