"""Files, arrays and labelled arrays convert to the same `Image`, and give identical results."""

import subprocess
import sys

import numpy as np
import pytest
import tifffile
import xarray
from numpy.testing import assert_array_equal

from denoise import DenoiseError, denoise, estimate_noise
from denoise_cli.main import invoke_cli


def make_noisy_array(photograph, shape, axes):
    scene = photograph[: shape[axes.index("Y")], : shape[axes.index("X")]]
    scene = scene.reshape(
        [length if letter in "YX" else 1 for length, letter in zip(shape, axes, strict=True)]
    )
    return np.random.default_rng(0).normal(scene, 10, shape).astype(np.float32)


@pytest.mark.parametrize("suffix", ["npy", "tif"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 5, 48, 56), "TZYX"),
        ((2, 5, 48, 56), "CZYX"),
        ((3, 48, 56), "SYX"),
        ((2, 48, 56, 3), "TYXS"),
        ((48, 56, 3), "YXC"),
    ],
)
def test_cli_and_api_results_are_identical(tmp_path, photograph, shape, axes, suffix):
    pixels, path = make_noisy_array(photograph, shape, axes), tmp_path / f"a.{suffix}"
    if suffix == "npy":
        np.save(path, pixels)
    else:
        tifffile.imwrite(path, pixels, photometric="rgb" if shape[-1] == 3 else "minisblack")
    assert invoke_cli([str(path), "--axes", axes, "-o", str(tmp_path / "b.npy"), "-q"]) == 0
    result = denoise(pixels, axes=axes)
    assert np.std(result - pixels) > 5
    assert_array_equal(np.load(tmp_path / "b.npy"), result)


def test_cli_and_api_detect_the_same_mosaic(tmp_path, photograph):
    pixels = make_noisy_array(photograph, (96, 96), "YX") + np.tile(
        np.float32([[0, 60], [60, 25]]), (48, 48)
    )
    np.save(tmp_path / "a.npy", pixels)
    assert invoke_cli([str(tmp_path / "a.npy"), "-q"]) == 0
    assert_array_equal(np.load(tmp_path / "a_denoised.npy"), denoise(pixels))
    assert_array_equal(denoise(pixels, noise=estimate_noise(pixels)), denoise(pixels))


def test_axes_accept_any_order_and_explicit_lengths(photograph):
    pixels = make_noisy_array(photograph, (3, 2, 48, 56), "TCYX")
    expected = denoise(pixels, axes="TCYX")
    assert_array_equal(denoise(pixels.T, axes="xyct"), expected.T)
    assert_array_equal(
        denoise(pixels.reshape(6, 48, 56), axes="TC2YX"), expected.reshape(6, 48, 56)
    )


@pytest.mark.parametrize(
    "options", [{"axes": "ZZYX"}, {"axes": "YX"}, {"axes": "ZYX", "frame_axis": 0}, {"axes": "SYX"}]
)
def test_mismatched_axes_are_rejected(options):
    with pytest.raises(DenoiseError, match="axes"):
        denoise(np.ones((2, 9, 9)), **options)


@pytest.mark.parametrize("dims", [("time", "channel", "y", "x"), ("t", "c", "dim_2", "dim_3")])
def test_data_array_labels_are_preserved(photograph, dims):
    pixels = make_noisy_array(photograph, (3, 2, 48, 56), "TCYX")
    data_array = xarray.DataArray(pixels, {dims[0]: [5, 6, 8]}, dims, "cells", {"units": "ADU"})
    xarray.testing.assert_identical(
        denoise(data_array), data_array.copy(data=denoise(pixels, axes="TCYX"))
    )
    assert len(estimate_noise(data_array).curves) == 2


def test_import_has_no_global_side_effects():
    script = """
import logging, tracemalloc, warnings
import astropy.io.fits, numba, numpy, scipy.fft, scipy.ndimage, tifffile

def get_global_state():
    return list(warnings.filters), list(logging.getLogger("tifffile").handlers)

before = get_global_state()
tracemalloc.start()
import denoise.api, denoise.io.formats.fits, denoise.methods.patch
assert tracemalloc.get_traced_memory()[1] < 16 << 20, "a large block would retune malloc"
assert get_global_state() == before
try:
    numba.njit("float32(CPointer(float32))")(lambda pointer: (pointer + 1)[0])
except numba.TypingError:
    print("no pointer arithmetic")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "no pointer arithmetic\n", process.stderr
