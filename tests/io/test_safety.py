"""Invalid input raises a one-line error, and no failure destroys an existing file."""

import errno
import os
import resource
import stat
import struct
import subprocess
import sys
import tracemalloc
import zlib
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import tifffile
from astropy.io import fits
from PIL import Image

from denoise import DenoiseError, io


@pytest.fixture
def png_path(tmp_path, make_random_samples):
    Image.fromarray(make_random_samples(40, 40, 3)).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyUserWarning")
@pytest.mark.parametrize("kept_fraction", [0.1, 0.6])
@pytest.mark.parametrize(
    "suffix", [".png", ".jpg", ".tif", ".fits", ".webp", ".bmp", ".ppm", ".npy"]
)
def test_truncated_file_is_rejected(png_path, rewrite_file, suffix, kept_fraction):
    path = rewrite_file(png_path, "b" + suffix).destination
    os.truncate(path, int(kept_fraction * path.stat().st_size))
    with pytest.raises(DenoiseError, match=r"^the \w+ file is truncated or damaged [^\n]*$"):
        io.open_file(path)


def test_stack_truncated_between_pages_is_rejected(tmp_path, make_random_samples):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for page in make_random_samples(3, 6, 7):
            tiff.write(page, metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        last_page_offset = tiff.pages[2].offset
    os.truncate(tmp_path / "a.tif", last_page_offset)
    with pytest.raises(DenoiseError, match="page 3 is missing"):
        io.open_file(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"Plain text", "not an image"),
        (b"P4 8 1 \xff", "1-bit"),
        (b"II*\0\x10\0\0\0CR\x02\0", "camera raw"),
        (b"8BPS\0\1", "Photoshop"),
        (b"CDF\1\0\0\0\0", "classic NetCDF"),
        (b"\x0e\x03\x13\x01\0\x10", "HDF4"),
        (b"\0\0\1\xba\x21", "ffmpeg"),
        ((bytes(4) + b"G" + bytes(187)) * 5, "ffmpeg"),
        (b"P5 900000 900000 255 ", "limit of 50 gigapixels"),
        (b"P6 200000 200000 65535 ", "GB of memory"),
    ],
)
def test_error_message_names_the_cause(tmp_path, content, cause):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(DenoiseError, match=cause):
        io.open_file(tmp_path / "a.png")


def test_oversized_png_is_rejected_from_its_header(png_path):
    png_bytes = bytearray(png_path.read_bytes())
    struct.pack_into(">II", png_bytes, 16, 500_000, 500_000)
    struct.pack_into(">I", png_bytes, 29, zlib.crc32(png_bytes[12:29]))
    png_path.write_bytes(png_bytes)
    with pytest.raises(DenoiseError, match="500000×500000"):
        io.open_file(png_path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("-é x.PNG", "-é x_denoised.PNG"),
        ("really.png.jpg", "really.png_denoised.png"),
        ("frame.001", "frame_denoised.001"),
        ("bare", "bare_denoised"),
    ],
)
def test_output_suffix_matches_detected_format(png_path, rewrite_file, name, expected):
    output_path = rewrite_file(png_path.rename(png_path.with_name(name))).destination
    assert output_path.name == expected
    assert output_path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("create_link", [None, Path.symlink_to, Path.hardlink_to])
def test_input_is_not_overwritten_through_any_path(png_path, rewrite_file, create_link):
    original_bytes = png_path.read_bytes()
    if create_link:
        create_link(png_path.with_name("link.png"), png_path)
    with pytest.raises(DenoiseError, match="is an input"):
        rewrite_file(png_path, "link.png" if create_link else png_path.name, force=True)
    assert png_path.read_bytes() == original_bytes


def test_replacing_existing_output_requires_force(png_path, rewrite_file):
    rewrite_file(png_path)
    with pytest.raises(DenoiseError, match="force=True"):
        rewrite_file(png_path)
    rewrite_file(png_path, force=True)


def test_missing_output_directory_is_detected_during_planning(png_path):
    with io.open_file(png_path) as file, pytest.raises(DenoiseError, match="can't write"):
        io.plan_output(file, png_path.parent / "missing" / "b.png")


@pytest.mark.parametrize("has_tmpfile", [True, False])
@pytest.mark.parametrize(
    ("failure", "expected_error"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), DenoiseError)],
)
def test_failed_write_preserves_existing_output(
    tmp_path, monkeypatch, has_tmpfile, failure, expected_error
):
    if not has_tmpfile:
        monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)  # as on a network share without it
    with io.open_atomic_file(tmp_path / "out") as file:
        file.write(b"earlier")
    with (
        pytest.raises(expected_error),
        io.open_atomic_file(tmp_path / "out", force=True) as file,
    ):
        file.write(b"partial")
        raise failure
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(
    "suffix", [".png", ".jpg", ".tif", ".fits", ".webp", ".bmp", ".ppm", ".npy"]
)
def test_write_failure_at_last_byte_leaves_no_file(png_path, rewrite_file, suffix):
    output_size = rewrite_file(png_path, "whole" + suffix).destination.stat().st_size
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (output_size - 1, original_limits[1]))
    try:
        with pytest.raises(DenoiseError, match="can't write"):
            rewrite_file(png_path, "cut" + suffix)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert {path.stem for path in png_path.parent.iterdir()} == {"a", "whole"}


@pytest.mark.parametrize(
    ("input_mode", "expected_mode"), [(0o600, 0o600), (0o440, 0o640), (0o777, 0o644)]
)
def test_output_is_no_more_widely_readable_than_input(
    png_path, rewrite_file, input_mode, expected_mode
):
    png_path.chmod(input_mode)
    umask = os.umask(0o022)
    try:
        assert get_mode(rewrite_file(png_path).destination) == expected_mode
    finally:
        os.umask(umask)


def test_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    read_descriptor = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with io.open_atomic_file(tmp_path / "pipe") as file:
        file.write(b"whole")
    assert os.read(read_descriptor, 9) == b"whole"
    os.close(read_descriptor)


def test_png_through_standard_streams_imports_no_other_format_library(png_path):
    script = """
import sys
from denoise import io
with io.open_file("-") as file:
    (image,) = file.images
    result = image.with_encoding(image.encoding, lambda index: image.read(index) + 1)
    io.write_output(io.plan_output(file, "-"), [result], history="")
assert not sys.modules.keys() & {"PIL", "tifffile", "astropy", "psutil"}
"""
    process = subprocess.run(
        [sys.executable, "-c", script], input=png_path.read_bytes(), capture_output=True, check=True
    )
    with Image.open(png_path) as input_image:
        assert np.array_equal(Image.open(BytesIO(process.stdout)), np.asarray(input_image) + 1)


@pytest.mark.parametrize(
    ("name", "write_array"),
    [("a.tif", tifffile.imwrite), ("a.fits", fits.writeto), ("a.npy", np.save)],
)
def test_stack_is_streamed_in_bounded_memory(tmp_path, rewrite_file, name, write_array):
    pixels = np.zeros((100, 256, 256), "int32")
    write_array(tmp_path / name, pixels)
    io.open_file(tmp_path / name).close()  # imports are not counted
    tracemalloc.start()
    rewrite_file(tmp_path / name, axes="TC2YX", change=lambda values: values + 1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < pixels.nbytes / 8


def test_text_with_an_image_suffix_is_not_called_damaged(tmp_path):
    (tmp_path / "bundle.js.map").write_text('{"version": 3}' * 100)
    with pytest.raises(DenoiseError, match="not an image"):
        io.open_file(tmp_path / "bundle.js.map")
