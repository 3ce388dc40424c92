"""Round trips: a reference library writes an array, and reads back the modified values."""

import tempfile
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal
from PIL import Image

INTEGER_DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32"]
ALL_DTYPES = [*INTEGER_DTYPES, "float32", "float64"]


def write_with_pillow(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)


def read_with_pillow(path):
    with Image.open(path) as image:
        return np.asarray(image)


def make_tiff_io(**options):
    return partial(tifffile.imwrite, **options), tifffile.imread


def make_tiled_fits_io(compression_type):
    def write_pixels(path, pixels):
        image = fits.CompImageHDU(pixels, compression_type=compression_type, quantize_level=0)
        fits.HDUList([fits.PrimaryHDU(), image]).writeto(path)

    return write_pixels, fits.getdata


PILLOW_IO = (write_with_pillow, read_with_pillow)
FITS_IO = (fits.writeto, partial(fits.getdata, memmap=False))
GRAY_OPTIONS = {"photometric": "minisblack"}
# File name: (dtypes, shape before height and width, shape after them, writer, reader).
CASES = {
    "grey.png": (["uint8", "uint16"], (), (), imagecodecs.imwrite, imagecodecs.imread),
    "colour.png": (["uint8", "uint16"], (), (3,), imagecodecs.imwrite, imagecodecs.imread),
    "grey.tif": (ALL_DTYPES, (), (), *make_tiff_io(**GRAY_OPTIONS, byteorder=">")),
    "pages.tif": (
        ALL_DTYPES,
        (4,),
        (),
        *make_tiff_io(**GRAY_OPTIONS, compression="lzw", predictor=True),
    ),
    "stack.tif": (ALL_DTYPES, (2, 3), (), *make_tiff_io(**GRAY_OPTIONS, bigtiff=True)),
    "tiles.tif": (
        ALL_DTYPES,
        (),
        (3,),
        *make_tiff_io(photometric="rgb", planarconfig="contig", tile=(16, 16)),
    ),
    "planar.tif": (
        ALL_DTYPES,
        (2, 3),
        (),
        *make_tiff_io(photometric="rgb", planarconfig="separate"),
    ),
    "bands.tif": (
        ALL_DTYPES,
        (),
        (5,),
        *make_tiff_io(**GRAY_OPTIONS, planarconfig="contig", compression="zstd"),
    ),
    "cube.fits": (ALL_DTYPES, (3,), (), *FITS_IO),
    "image.fits.gz": (ALL_DTYPES, (), (), *FITS_IO),
    "rice.fits": (["uint8", "uint16", "int16", "int32"], (2,), (), *make_tiled_fits_io("RICE_1")),
    "shuffled.fits": (["int16", "float32", "float64"], (), (), *make_tiled_fits_io("GZIP_2")),
    "grey.pgm": (["uint8", "uint16"], (), (), *PILLOW_IO),
    "colour.ppm": (["uint8"], (), (3,), *PILLOW_IO),
    "grey.pfm": (["float32"], (), (), *PILLOW_IO),
    "grey.bmp": (["uint8"], (), (), *PILLOW_IO),
    "colour.bmp": (["uint8"], (), (3,), *PILLOW_IO),
    "colour.webp": (
        ["uint8"],
        (),
        (3,),
        partial(write_with_pillow, lossless=True),
        read_with_pillow,
    ),
    "frames.npy": (ALL_DTYPES, (2,), (3,), np.save, np.load),
}


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=12)
@given(data=st.data(), size=st.tuples(st.integers(1, 20), st.integers(2, 20)))
def test_output_has_modified_values_in_the_input_dtype(name, data, size, rewrite_file):
    dtypes, leading_shape, trailing_shape, write_pixels, read_pixels = CASES[name]
    pixels = data.draw(arrays(st.sampled_from(dtypes), (*leading_shape, *size, *trailing_shape)))
    if pixels.dtype.kind == "f":
        pixels[np.isnan(pixels)] = np.nan  # numpy warns when it converts a signalling NaN
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, name)
        write_pixels(source, pixels)
        output = rewrite_file(source, change=lambda values: values / 2)
        input_pixels, output_pixels = read_pixels(source), read_pixels(output.destination)
    expected = input_pixels.astype(float) / 2
    assert output_pixels.dtype == input_pixels.dtype
    assert_array_equal(
        output_pixels,
        (expected if input_pixels.dtype.kind == "f" else np.rint(expected)).astype(
            input_pixels.dtype
        ),
    )
