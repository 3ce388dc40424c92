"""Properties of every family of general image formats, over generated files.

Each file is decoded by a reader that does not share the adapter's parsing of the container.
"""

import gzip
import tempfile
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import OpenImageIO
import pytest
import tifffile
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from denoise import DenoiseError, io
from denoise_cli.main import invoke_cli

SEEDED = settings(max_examples=10, derandomize=True, deadline=None, database=None)


class Sample(NamedTuple):
    suffix: str
    data: bytes
    white: float | None  # the value of white in a photograph; None for measurements
    is_lossy: bool = False


def draw_choice(draw, *options):
    return draw(st.sampled_from(options))


def draw_pixels(draw, sample_counts, bit_depth=8, dtype=None):
    shape = (draw(st.integers(9, 33)), draw(st.integers(9, 33)), draw_choice(draw, *sample_counts))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    pixels = rng.integers(1, 2**bit_depth, shape).astype(dtype or f"u{1 + (bit_depth > 8)}")
    return pixels if shape[2] > 1 else pixels[..., 0]


def get_white(pixels, bit_depth):
    is_color = pixels.ndim == 3 and pixels.shape[2] > 2
    return 2**bit_depth - 1 if is_color or bit_depth == 8 else None


def encode_with(write_stream, *arguments, **options):
    stream = BytesIO()
    write_stream(stream, *arguments, **options)
    return stream.getvalue()


def draw_png(draw):
    bit_depth = draw_choice(draw, 8, 16)
    pixels = draw_pixels(draw, (1, 2, 3, 4), bit_depth)
    return Sample(".png", imagecodecs.png_encode(pixels), get_white(pixels, bit_depth))


def draw_jpeg(draw):
    options = {
        "quality": draw(st.integers(30, 100)),
        "subsampling": draw(st.integers(0, 2)),
        "progressive": draw(st.booleans()),
        "restart_marker_rows": draw(st.integers(0, 1)),
    }
    image = Image.fromarray(draw_pixels(draw, (1, 3)))
    return Sample(".jpg", encode_with(image.save, "JPEG", **options), 255, is_lossy=True)


def draw_webp(draw):
    image, lossless = Image.fromarray(draw_pixels(draw, (3, 4))), draw(st.booleans())
    return Sample(".webp", encode_with(image.save, "WEBP", lossless=lossless), 255, not lossless)


def draw_avif(draw):
    bit_depth, quality = draw_choice(draw, 8, 10, 12), draw_choice(draw, 100, 60)
    pixels = draw_pixels(draw, (1, 3, 4), bit_depth)
    data = imagecodecs.avif_encode(pixels, quality, bitspersample=bit_depth, speed=10)
    return Sample(".avif", data, get_white(pixels, bit_depth), quality < 100)


def draw_jpeg_xl(draw):
    bit_depth, quality = draw_choice(draw, 8, 10, 12, 16), draw_choice(draw, None, 80)
    pixels = draw_pixels(draw, (1, 2, 3, 4), bit_depth)
    data = imagecodecs.jpegxl_encode(
        pixels, quality, bitspersample=bit_depth, effort=1, usecontainer=draw(st.booleans())
    )
    return Sample(".jxl", data, get_white(pixels, bit_depth), bool(quality))


def draw_jpeg_2000(draw):
    bit_depth, codec_format = draw_choice(draw, 8, 12, 16), draw_choice(draw, "jp2", "j2k")
    pixels, psnr = draw_pixels(draw, (1, 3), bit_depth), draw_choice(draw, None, 40)
    data = imagecodecs.jpeg2k_encode(
        pixels, psnr, bitspersample=bit_depth, codecformat=codec_format
    )
    return Sample(f".{codec_format}", data, get_white(pixels, bit_depth), bool(psnr))


def draw_tiff(draw):
    dtype = draw_choice(draw, "uint8", "uint16", "int16", "float32")
    pixels = draw_pixels(draw, (1, 3), dtype=dtype)
    options = {
        "compression": draw_choice(draw, None, "lzw", "zlib", "zstd", "packbits"),
        "tile": draw_choice(draw, None, (16, 16)),
        "byteorder": draw_choice(draw, "<", ">"),
        "bigtiff": draw(st.booleans()),
        "ome": draw(st.booleans()),
        "photometric": "rgb" if pixels.ndim == 3 else "minisblack",
    }
    is_photograph = pixels.ndim == 3 and dtype[0] == "u" and not options["ome"]
    white = np.iinfo(dtype).max if is_photograph else None
    return Sample(".tif", encode_with(tifffile.imwrite, pixels, **options), white)


def draw_netpbm(draw):
    bit_depth = draw_choice(draw, 8, 16)
    pixels = draw_pixels(draw, (1, 3), bit_depth)
    magic, suffix = (6, ".ppm") if pixels.ndim == 3 else (5, ".pgm")
    header = f"P{magic}\n# a\n{pixels.shape[1]} {pixels.shape[0]}\n{2**bit_depth - 1}\n"
    data = header.encode() + pixels.astype(pixels.dtype.newbyteorder(">")).tobytes()
    return Sample(suffix, data, get_white(pixels, bit_depth))


def draw_simple(draw):
    name, sample_counts, options = draw_choice(
        draw,
        ("BMP", (1, 3), {}),
        ("TGA", (1, 3, 4), {}),
        ("TGA", (1, 3, 4), {"compression": "tga_rle"}),
        ("PCX", (1, 3), {}),
        ("QOI", (3, 4), {}),
    )
    image = Image.fromarray(draw_pixels(draw, sample_counts))
    return Sample(f".{name.lower()}", encode_with(image.save, name, **options), 255)


def draw_fits(draw):
    pixels = draw_pixels(draw, (1,), dtype=draw_choice(draw, "u1", "i2", "u2", "i4", "f4", "f8"))
    units = [fits.PrimaryHDU(pixels)]
    if pixels.dtype.kind != "f" and draw(st.booleans()):
        units = [fits.PrimaryHDU(), fits.CompImageHDU(pixels)]
    data = encode_with(fits.HDUList(units).writeto, checksum=draw(st.booleans()))
    if draw(st.booleans()):
        return Sample(".fits.gz", gzip.compress(data, mtime=0), None)
    return Sample(".fits", data, None)


def draw_npy(draw):
    pixels = draw_pixels(draw, (1, 2, 3), dtype=draw_choice(draw, "u1", ">u2", "i4", "f2", ">f8"))
    pixels = np.asarray(pixels, order=draw_choice(draw, "C", "F"))
    return Sample(".npy", encode_with(np.save, pixels), None)


FAMILIES = (
    *(draw_png, draw_jpeg, draw_webp, draw_avif, draw_jpeg_xl, draw_jpeg_2000),
    *(draw_tiff, draw_netpbm, draw_simple, draw_fits, draw_npy),
)


def read_independently(path):
    match path.suffix:
        case ".fits" | ".gz":
            return fits.getdata(path, memmap=False)
        case ".npy":
            return np.load(path)
        case ".avif" | ".jxl" | ".jp2" | ".j2k" | ".webp":
            return imagecodecs.imread(path)
        case ".tif":  # libtiff
            return imagecodecs.tiff_decode(path.read_bytes())
        case ".png" | ".pgm" | ".ppm":
            config = OpenImageIO.ImageSpec()
            config.attribute("oiio:UnassociatedAlpha", 1)
            reader = OpenImageIO.ImageInput.open(str(path), config)
            return reader.read_image("unknown").squeeze()
    with Image.open(path) as image:
        return np.asarray(image)


def save_sample(directory, sample):
    path = Path(directory, "a" + sample.suffix)
    path.write_bytes(sample.data)
    return path


def run_at_strength_0(path, output_name, *options):
    output = path.with_name(output_name)
    arguments = [str(path), "-o", str(output), "-q", "--sigma", "3", "--strength", "0", *options]
    assert invoke_cli([*arguments, "--threads", "1", "--no-estimate"]) == 0
    return output


@pytest.mark.parametrize("draw_sample", FAMILIES)
@SEEDED
@given(data=st.data())
def test_pixels_are_exact_in_the_input_format(rewrite_file, draw_sample, data):
    sample = draw_sample(data.draw)
    with tempfile.TemporaryDirectory() as directory:
        path = save_sample(directory, sample)
        outputs = [run_at_strength_0(path, "b" + sample.suffix)]
        if not sample.is_lossy:  # through the encoder, which a copy would bypass
            outputs.append(rewrite_file(path).destination)
        for output in outputs:
            assert_array_equal(read_independently(output), read_independently(path), strict=True)


@pytest.mark.parametrize("draw_sample", FAMILIES)
@SEEDED
@given(data=st.data())
def test_dtype_preserves_brightness_or_units(write_open_file, draw_sample, data):
    sample = draw_sample(data.draw)
    with tempfile.TemporaryDirectory() as directory:
        path = save_sample(directory, sample)
        pixels = np.atleast_3d(read_independently(path)).astype(float)
        with io.open_file(path) as file:
            for dtype in io.DTYPES:
                write_open_file(file, path.with_name(f"{dtype}.tif"), dtype=dtype)
        for dtype in io.DTYPES:
            result = tifffile.imread(path.with_name(f"{dtype}.tif"))
            assert result.dtype == dtype
            result = np.atleast_3d(result)
            white, tolerance = (1, 1e-6) if dtype[0] == "f" else (np.iinfo(dtype).max, 0.501)
            if sample.white:
                assert_allclose(result, pixels * (white / sample.white), rtol=0, atol=tolerance)
            elif dtype[0] == "f" or pixels.max() <= white:
                fills_16_bits = dtype == "uint16" and sample.suffix in (".avif", ".jxl")
                if not fills_16_bits:
                    assert_array_equal(result[..., 0], pixels[..., 0])


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
@pytest.mark.parametrize("draw_sample", FAMILIES)
@SEEDED
@given(data=st.data())
def test_truncation_is_rejected_unless_it_spares_every_pixel(rewrite_file, draw_sample, data):
    sample = draw_sample(data.draw)
    rng = np.random.default_rng(len(sample.data))
    with tempfile.TemporaryDirectory() as directory:
        path = save_sample(directory, sample)
        expected = tifffile.imread(rewrite_file(path, "complete.tif").destination)
        rejected_count = 0
        for size in {*rng.integers(0, len(sample.data), 8), 20, len(sample.data) - 1}:
            path.write_bytes(sample.data[:size])
            try:
                output = rewrite_file(path, f"{size}.tif").destination
            except DenoiseError:
                rejected_count += 1
                assert not path.with_name(f"{size}.tif").exists()
            else:  # only padding or an optional footer is missing
                assert sample.suffix in (".bmp", ".tga", ".qoi", ".fits")
                assert_array_equal(tifffile.imread(output), expected)
        assert rejected_count
