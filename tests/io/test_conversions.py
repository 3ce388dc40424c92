import imagecodecs
import numpy as np
import pytest
import tifffile
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from denoise import DenoiseError, io


@pytest.fixture
def save_npy(tmp_path):
    def save_pixels(pixels, dtype=None):
        np.save(tmp_path / "a.npy", np.asarray(pixels, dtype))
        return tmp_path / "a.npy"

    return save_pixels


@pytest.mark.parametrize("suffix", [".png", ".tif", ".fits", ".ppm", ".pam", ".npy"])
def test_conversion_preserves_values(
    save_npy, make_random_samples, rewrite_file, read_channel_groups, suffix
):
    pixels = make_random_samples(6, 7, 3, dtype="uint16") * 500
    output = rewrite_file(save_npy(pixels), "b" + suffix)
    assert output.notes == []
    assert_array_equal(read_channel_groups(output.destination)[0][0], pixels)


@pytest.mark.parametrize(
    ("shape", "dtype", "name", "loss_text"),
    [
        ((6, 7), "uint16", "b.jpg", "depth"),
        ((6, 7), "float32", "b.png", "depth"),
        ((6, 7), "int16", "b.pgm", "range"),
        ((6, 7, 4), "uint8", "b.jpg", "transparency"),
        ((5, 6, 7), "uint8", "b.png", "5 pages"),
        ((6, 7, 2), "uint8", "b.png", "2 channels"),
    ],
)
def test_lossy_conversion_requires_allow_loss_and_is_reported(
    save_npy, make_random_samples, rewrite_file, shape, dtype, name, loss_text
):
    input_path = save_npy(make_random_samples(*shape, dtype=dtype))
    with pytest.raises(DenoiseError, match=f"{loss_text}.*allow_loss"):
        rewrite_file(input_path, name)
    assert list(input_path.parent.iterdir()) == [input_path]
    output = rewrite_file(input_path, name, allow_loss=True)
    assert any(loss_text in note for note in output.notes)
    with Image.open(output.destination) as image:
        assert image.size == (7, 6)


def test_opaque_alpha_is_dropped_and_transparency_is_composited_on_white(
    save_npy, rewrite_file, read_channel_groups
):
    opaque_output = rewrite_file(save_npy([[[1, 2, 3, 255]]], "uint8"), "b.ppm")
    assert_array_equal(read_channel_groups(opaque_output.destination)[0].ravel(), [1, 2, 3])
    translucent_output = rewrite_file(
        save_npy([[[0, 0, 255, 51]]], "uint8"), "c.ppm", allow_loss=True
    )
    assert_array_equal(
        read_channel_groups(translucent_output.destination)[0].ravel(), [204, 204, 255]
    )


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0, 25700, 65535], "uint16", [0, 100, 255]),
        ([0, 7, 200], "uint16", [0, 7, 200]),
        ([0, 0.2, 1.01], "float32", [0, 51, 255]),
        ([-20, 99.6, 280], "float32", [0, 100, 255]),
        ([-1000, 0, 4000], "int16", [0, 51, 255]),
    ],
)
def test_narrower_dtype_is_scaled_only_if_values_are_out_of_range(
    save_npy, rewrite_file, values, dtype, expected
):
    assert_array_equal(
        np.load(rewrite_file(save_npy([values], dtype), dtype="uint8").destination), [expected]
    )


@pytest.mark.parametrize(("tiff_options", "factor"), [({}, 257), ({"imagej": True}, 1)])
def test_rgb_tiff_is_scaled_unless_it_is_calibrated(
    tmp_path, gradient_image, rewrite_file, tiff_options, factor
):
    tifffile.imwrite(tmp_path / "a.tif", gradient_image, **tiff_options)
    output = rewrite_file(tmp_path / "a.tif", "b.npy", dtype="uint16")
    assert_array_equal(np.load(output.destination), gradient_image.astype(int) * factor)


def test_nan_to_integer_conversion_is_rejected(save_npy, rewrite_file):
    with pytest.raises(DenoiseError, match="NaN"):
        rewrite_file(save_npy([[np.nan, 5]]), dtype="uint16")


def test_float32_output_preserves_precision_and_units(save_npy, rewrite_file):
    output = rewrite_file(
        save_npy([[3, 200]], "uint8"), "b.tif", dtype="float32", change=lambda values: values + 0.25
    )
    assert_array_equal(tifffile.imread(output.destination), [[3.25, 200.25]])
    assert output.notes == ["uint8 written as float32"]


def test_low_counts_are_written_as_floats_or_rejected(save_npy, rewrite_file):
    input_path = save_npy([[0, 1]], "uint8")
    output = rewrite_file(
        input_path, "b.fits", low_counts=True, change=lambda values: values * 0.25
    )
    assert_array_equal(fits.getdata(output.destination), [[0, 0.25]])
    assert "float32" in output.notes[0]
    with pytest.raises(DenoiseError, match=r"too low.*\.tif"):
        rewrite_file(input_path, "b.png", low_counts=True)
    assert rewrite_file(input_path, "b.png", low_counts=True, dtype="uint8").destination.exists()


def test_dropped_metadata_is_reported(tmp_path, make_random_samples, rewrite_file):
    geo_tags = [(33550, "d", 3, (30.0, 30.0, 0.0))]
    tifffile.imwrite(
        tmp_path / "a.tif", make_random_samples(6, 7), iccprofile=b"profile", extratags=geo_tags
    )
    assert rewrite_file(tmp_path / "a.tif", "b.pgm").notes == [
        "not kept in PGM: the ICC profile, geo tags"
    ]


def test_conversion_to_tiff_preserves_cube_shape(save_npy, make_random_samples, rewrite_file):
    pixels = make_random_samples(2, 3, 6, 7)
    assert_array_equal(tifffile.imread(rewrite_file(save_npy(pixels), "b.tif").destination), pixels)


@pytest.mark.parametrize(("name", "zero_offset"), [("r.tif", 0), ("r.png", 128)])
def test_residual_preserves_sign(save_npy, tmp_path, name, zero_offset):
    residual = np.array([[[-3.0], [4.0]]])
    with io.open_file(save_npy([[10, 20]], "uint8")) as file:
        output = io.plan_auxiliary_output(file, tmp_path / name, signed=True)
        (encoding,) = output.encodings
        io.write_output(
            output,
            [file.images[0].with_encoding(encoding, lambda _: encoding.encode_valid(residual))],
            history="",
        )
    assert_allclose(imagecodecs.imread(tmp_path / name), residual[..., 0] + zero_offset)
