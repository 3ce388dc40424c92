"""HEIC, AVIF, JPEG XL and JPEG 2000 keep their bit depth, orientation, colour and metadata."""

import subprocess
import sys
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageOps

from denoise import DenoiseError, io
from denoise.io.formats import av1, boxes, heif_container

XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">caption</x:xmpmeta>'
ICC = imagecodecs.cms_profile("adobergb")


def make_rotated_exif():
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Maker"})
    return exif


@pytest.mark.parametrize(("bit_depth", "suffix"), [(8, ".jpg"), (16, ".png")])
def test_heic_converts_to_jpeg_or_png_by_bit_depth(
    tmp_path, gradient_image, run_tool, rewrite_file, bit_depth, suffix
):
    pytest.importorskip("pi_heif")
    imagecodecs.imwrite(
        tmp_path / "a.png", gradient_image if bit_depth == 8 else gradient_image * np.uint16(257)
    )
    run_tool("heif-enc", "-q", "95", tmp_path / "a.png", "-o", tmp_path / "a.heic")
    output = rewrite_file(tmp_path / "a.heic")
    assert output.destination.suffix == suffix
    assert any(note.startswith("HEIC written as") for note in output.notes)
    assert_allclose(
        imagecodecs.imread(output.destination) / (2**bit_depth - 1), gradient_image / 255, atol=0.04
    )


def test_iphone_heic_keeps_auxiliary_images_and_is_rotated_once(
    find_public_data, tmp_path, rewrite_file
):
    pytest.importorskip("pi_heif")
    for name in ("iphone13_gainmap_depth.heic", "iphone8_grid_rotated.heic"):
        (tmp_path / name).symlink_to(find_public_data("more-formats") / "heic" / name)
    with Image.open(rewrite_file(tmp_path / "iphone8_grid_rotated.heic").destination) as image:
        assert ImageOps.exif_transpose(image).size == (3024, 4032)
        assert (image.getexif()[ExifTags.Base.Make], image.info["icc_profile"][4:8]) == (
            "Apple",
            b"appl",
        )
    with Image.open(rewrite_file(tmp_path / "iphone13_gainmap_depth.heic").destination) as image:
        sizes = [image.seek(frame_index) or image.size for frame_index in range(3)]
    assert sizes == [(4032, 3024), (2016, 1512), (768, 576)]


def test_avif_preserves_metadata_and_orientation(tmp_path, gradient_image, rewrite_file):
    Image.fromarray(gradient_image).save(
        tmp_path / "a.avif", exif=make_rotated_exif(), icc_profile=ICC, xmp=XMP
    )
    with Image.open(rewrite_file(tmp_path / "a.avif").destination) as image:
        assert (image.info["icc_profile"], image.info["xmp"]) == (ICC, XMP)
        assert image.getexif()[ExifTags.Base.Make] == "Maker"
        assert_allclose(ImageOps.exif_transpose(image), np.rot90(gradient_image, -1), atol=8)


@pytest.mark.parametrize("sample_count", [1, 2, 3, 4])
def test_10_bit_lossless_avif_stays_lossless(
    tmp_path, make_random_samples, rewrite_file, sample_count
):
    pixels = make_random_samples(16, 16, sample_count, dtype="uint16") * 9
    encoded = imagecodecs.avif_encode(pixels, 100, bitspersample=10, primaries=9, transfer=16)
    (tmp_path / "a.avif").write_bytes(encoded)
    output_path = rewrite_file(tmp_path / "a.avif").destination
    assert_array_equal(np.atleast_3d(imagecodecs.imread(output_path)), pixels)
    png_path = rewrite_file(output_path, "b.png").destination
    assert b"cICP\x09\x10" in png_path.read_bytes()
    assert_allclose(np.atleast_3d(imagecodecs.imread(png_path)), pixels * (65535 / 1023), atol=1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("sample_count", "bit_depth"), [(1, 8), (3, 8), (4, 10)])
def test_lossless_avif_with_metadata_stays_lossless(
    tmp_path, make_random_samples, rewrite_file, sample_count, bit_depth, orientation
):
    pixels = make_random_samples(
        16, 24, sample_count, dtype="uint8" if bit_depth == 8 else "uint16"
    )
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Make: "Maker"})
    encoded = bytes(imagecodecs.avif_encode(pixels, 100, bitspersample=bit_depth))
    container = heif_container.parse_container(encoded)
    container.add_metadata(
        exif=exif.tobytes()[6:],
        xmp=XMP,
        transforms=heif_container.ORIENTATION_PROPERTIES[orientation],
    )
    assert container.get_orientation() == orientation
    (tmp_path / "a.avif").write_bytes(heif_container.pack_container(container))
    output_path = rewrite_file(tmp_path / "a.avif").destination
    assert output_path.suffix == ".avif"
    assert_array_equal(np.atleast_3d(imagecodecs.imread(output_path)), pixels)
    with Image.open(output_path) as image:  # Pillow derives the orientation from irot and imir
        assert (dict(image.getexif()), image.info["xmp"]) == (dict(exif), XMP)


@pytest.mark.parametrize("quality", [30, 97, 100])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tile_rows": 1, "tile_cols": 2},
        {"advanced": {"tune-content": "screen", "sb-size": "128"}},
        {"save_all": True, "append_images": [Image.new("L", (300, 200))]},
    ],
)
def test_av1_header_identifies_lossless_coding(make_random_samples, quality, options):
    encoded = BytesIO()
    Image.fromarray(make_random_samples(200, 300)).save(
        encoded, "AVIF", quality=quality, speed=10, **options
    )
    bitstream = heif_container.parse_container(encoded.getvalue()).get_primary_bitstream()
    assert av1.is_lossless(bitstream) == (quality == 100)


def test_truncated_grid_heic_is_rejected(tmp_path, make_random_samples, run_tool, rewrite_file):
    pytest.importorskip("pi_heif")
    imagecodecs.imwrite(
        tmp_path / "a.png", make_random_samples(65, 97, 3)
    )  # an odd size is stored as a grid
    run_tool("heif-enc", tmp_path / "a.png", "-o", tmp_path / "a.heic")
    data = (tmp_path / "a.heic").read_bytes()
    assert b"grid" in data
    for size in (*range(40, len(data), len(data) // 20), len(data) - 1):
        (tmp_path / "a.heic").write_bytes(data[:size])
        with pytest.raises(DenoiseError, match="truncated"):
            rewrite_file(tmp_path / "a.heic")


def test_truncated_heic_with_many_tiles_is_rejected(find_public_data):
    pytest.importorskip("pi_heif")
    with pytest.raises(DenoiseError, match="truncated"):
        io.open_file(find_public_data("faults") / "formats" / "truncated_grid.heic")


def test_jpeg_xl_preserves_metadata_and_is_rotated_once(
    tmp_path, gradient_image, run_tool, rewrite_file
):
    Image.fromarray(gradient_image).save(
        tmp_path / "a.jpg", exif=make_rotated_exif(), icc_profile=ICC, xmp=XMP
    )
    run_tool("cjxl", tmp_path / "a.jpg", tmp_path / "a.jxl")
    output_path = rewrite_file(tmp_path / "a.jxl").destination
    run_tool("djxl", output_path, tmp_path / "seen.png")
    with Image.open(tmp_path / "seen.png") as image:
        assert_allclose(image, np.rot90(gradient_image, -1), atol=8)
        assert image.info["icc_profile"] == ICC
    with Image.open(rewrite_file(output_path, "b.png").destination) as image:
        assert (image.size, image.info["xmp"]) == ((48, 64), XMP)
        assert dict(image.getexif()) == dict(make_rotated_exif()) | {ExifTags.Base.Orientation: 1}


@pytest.mark.parametrize("sample_count", [1, 2, 4])
@pytest.mark.parametrize(
    ("dtype", "bit_depth"), [("u1", 8), ("u2", 10), ("u2", 16), ("f2", 16), ("f4", 32)]
)
def test_jpeg_xl_preserves_bit_depth(
    tmp_path, make_random_samples, rewrite_file, dtype, bit_depth, sample_count
):
    pixels = make_random_samples(16, 16, sample_count, dtype=dtype)
    encoded = imagecodecs.jpegxl_encode(pixels, lossless=True, bitspersample=bit_depth)
    (tmp_path / "a.jxl").write_bytes(encoded)
    output_path = rewrite_file(tmp_path / "a.jxl").destination
    result = np.atleast_3d(imagecodecs.imread(output_path))
    assert result.dtype == dtype
    assert_array_equal(result, pixels)
    assert imagecodecs.jpegxl_info(output_path.read_bytes())["bitspersample"] == bit_depth


def test_animated_jpeg_xl_is_rejected(tmp_path, make_random_samples, rewrite_file):
    (tmp_path / "a.jxl").write_bytes(imagecodecs.jpegxl_encode(make_random_samples(3, 16, 16, 3)))
    with pytest.raises(DenoiseError, match="not supported"):
        rewrite_file(tmp_path / "a.jxl")


@pytest.mark.parametrize(("dtype", "sample_count"), [("uint16", 1), ("int16", 1), ("uint16", 3)])
def test_jpeg_2000_preserves_bit_depth_and_boxes(
    tmp_path, make_random_samples, rewrite_file, dtype, sample_count
):
    pixels, uuid_box = (
        make_random_samples(40, 40, sample_count, dtype=dtype) * 9,
        boxes.pack_boxes([(b"uuid", b"G" * 40)]),
    )
    encoded = imagecodecs.jpeg2k_encode(pixels, bitspersample=12, codecformat="jp2")
    (tmp_path / "a.jp2").write_bytes(bytes(encoded) + uuid_box)
    output_bytes = rewrite_file(
        tmp_path / "a.jp2", change=lambda values: values + 1
    ).destination.read_bytes()
    assert_array_equal(np.atleast_3d(imagecodecs.jpeg2k_decode(output_bytes)), pixels + 1)
    assert output_bytes.endswith(uuid_box)
    assert output_bytes.partition(b"jp2c")[2][:45] == bytes(encoded).partition(b"jp2c")[2][:45]


@pytest.mark.parametrize("name", ["b.avif", "b.jxl"])
def test_image_with_alpha_converts_losslessly(tmp_path, make_random_samples, rewrite_file, name):
    pixels = make_random_samples(40, 40, 4)
    pixels[..., 3] = 6 * np.arange(40)  # a noisy fourth channel would be data, not alpha
    np.save(tmp_path / "a.npy", pixels)
    with io.open_file(rewrite_file(tmp_path / "a.npy", name).destination) as file:
        assert file.images[0].alpha_index == 3
        assert_array_equal(file.images[0].read(0), pixels)


def test_radiance_hdr_preserves_dynamic_range(tmp_path, gradient_image, rewrite_file):
    (tmp_path / "a.hdr").write_bytes(imagecodecs.rgbe_encode(gradient_image.astype("float32") * 8))
    assert_allclose(
        imagecodecs.imread(rewrite_file(tmp_path / "a.hdr").destination),
        gradient_image * 8.0,
        atol=8,
    )


def test_quiet_command_writes_nothing_to_stderr_at_exit(tmp_path, gradient_image):
    imagecodecs.imwrite(tmp_path / "a.jxl", gradient_image)
    command = [
        sys.executable,
        "-c",
        "from denoise_cli.main import main; main()",
        "-q",
        "--noise-only",
    ]
    assert (
        subprocess.run([*command, tmp_path / "a.jxl"], capture_output=True, check=True).stderr
        == b""
    )
