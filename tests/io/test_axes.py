"""How a file is split into channel groups: by its axes, by --axes, and by Bayer sites."""

import numpy as np
import pytest
import tifffile
from astropy.io import fits
from numpy.testing import assert_array_equal
from PIL import Image

from denoise import DenoiseError, io
from denoise.core.axes import parse_axes
from denoise.core.errors import UsageError


@pytest.mark.parametrize(
    ("shape", "axes", "expected_shapes"),
    [
        ((6, 8, 9), None, [(6, 8, 9, 1)]),
        ((8, 9, 3), None, [(1, 8, 9, 3)]),
        ((8, 9, 3), "YXC", [(1, 8, 9, 1)] * 3),
        ((8, 9, 5), "YXT", [(5, 8, 9, 1)]),
        ((3, 8, 9), "syx", [(1, 8, 9, 3)]),
        ((2, 5, 8, 9), "CZYX", [(5, 8, 9, 1)] * 2),
        ((12, 8, 9), "TZ3C2YX", [(6, 8, 9, 1)] * 2),
        ((2, 8, 9, 3), "TYX", [(2, 8, 9, 3)]),
    ],
)
def test_channel_group_split_and_join_preserve_sample_positions(
    tmp_path, make_random_samples, rewrite_file, read_channel_groups, shape, axes, expected_shapes
):
    pixels = make_random_samples(*shape)
    np.save(tmp_path / "a.npy", pixels)
    output = rewrite_file(tmp_path / "a.npy", axes=axes, change=lambda values: values + 1)
    assert [
        group.shape for group in read_channel_groups(tmp_path / "a.npy", axes=axes)
    ] == expected_shapes
    assert_array_equal(np.load(output.destination), pixels + 1)


def test_axis_lengths_reshape_unlabeled_pages(tmp_path, make_random_samples, read_channel_groups):
    pixels = make_random_samples(6, 8, 9)
    tifffile.imwrite(tmp_path / "a.tif", pixels, metadata=None)
    assert_array_equal(
        read_channel_groups(tmp_path / "a.tif", axes="TC2YX")[1][..., 0], pixels[1::2]
    )
    for axes in ("TZCYX", "C4YX", "YX"):
        with pytest.raises(DenoiseError, match="doesn't fit 6 planes"):
            io.open_file(tmp_path / "a.tif", axes=axes)


@pytest.mark.parametrize("axes", ["", "XY", "TTYX", "T0YX", "T,YX"])
def test_malformed_axes_raise_usage_error(axes):
    with pytest.raises(UsageError):
        parse_axes(axes)


def test_bayer_mosaic_is_detected_from_pixels(
    tmp_path, make_random_samples, rewrite_file, read_channel_groups
):
    pixels = make_random_samples(65, 67) // 4
    Image.fromarray(pixels).save(tmp_path / "grey.png")
    pixels[::2, ::2] += 60
    Image.fromarray(pixels).save(tmp_path / "bayer.png")
    assert len(read_channel_groups(tmp_path / "grey.png")) == 1
    assert_array_equal(
        read_channel_groups(tmp_path / "bayer.png")[0][..., 0].squeeze(), pixels[::2, ::2]
    )
    output = rewrite_file(tmp_path / "bayer.png", change=lambda values: values + 1)
    assert_array_equal(Image.open(output.destination), pixels + 1)


def test_bayer_mosaic_is_detected_from_header(tmp_path, make_random_samples, read_channel_groups):
    fits.writeto(tmp_path / "a.fits", make_random_samples(8, 8), fits.Header({"BAYERPAT": "RGGB"}))
    assert read_channel_groups(tmp_path / "a.fits")[0].shape[-3:] == (4, 4, 4)
