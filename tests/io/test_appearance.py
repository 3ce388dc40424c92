"""Rewritten photographs render the same in standards-compliant viewers."""

import struct
import zlib
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from denoise import DenoiseError, io
from denoise.io.formats import jpeg_segments


def pack_png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def read_as_srgb(path):
    with Image.open(path) as image:
        profile = BytesIO(image.info["icc_profile"])
        srgb = ImageCms.createProfile("sRGB")
        return np.asarray(ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB"))


@pytest.mark.parametrize("keep_rgb", [False, True])
def test_jpeg_is_always_ycbcr(tmp_path, gradient_image, rewrite_file, keep_rgb):
    Image.fromarray(gradient_image).save(tmp_path / "a.jpg", keep_rgb=keep_rgb, quality=95)
    output_path = rewrite_file(tmp_path / "a.jpg").destination
    with Image.open(output_path) as image:
        assert "adobe" not in image.info
        assert [component[0] for component in image.layer] == [1, 2, 3]
        assert_allclose(image, gradient_image, atol=6)


@pytest.mark.parametrize("quality", [60, 85])
def test_jpeg_size_grows_by_at_most_30_percent(
    tmp_path, make_random_samples, rewrite_file, quality
):
    Image.fromarray(make_random_samples(256, 256, 3)).save(tmp_path / "a.jpg", quality=quality)
    input_size = (tmp_path / "a.jpg").stat().st_size
    assert (
        input_size < rewrite_file(tmp_path / "a.jpg").destination.stat().st_size <= 1.3 * input_size
    )
    assert (
        rewrite_file(tmp_path / "a.jpg", "b.jpg", quality=99).destination.stat().st_size
        > 2 * input_size
    )


def test_ultra_hdr_output_decodes(tmp_path, gradient_image, rewrite_file):
    linear = np.dstack([gradient_image / 64, np.ones(gradient_image.shape[:2])]).astype("float16")
    (tmp_path / "a.jpg").write_bytes(imagecodecs.ultrahdr_encode(linear))
    output_path = rewrite_file(tmp_path / "a.jpg").destination
    assert_allclose(imagecodecs.ultrahdr_decode(output_path.read_bytes()), linear, atol=0.3)


def test_stale_c2pa_signature_is_dropped(tmp_path, gradient_image, rewrite_file):
    c2pa_payloads = [b"JP\0\1\0\0\0\1\0\0\0\x40jumb\0\0\0\x1ejumdc2pa", b"JP\0\1\0\0\0\2more of it"]
    extra_segments = jpeg_segments.pack_segments(
        [(0xEB, data) for data in (*c2pa_payloads, b"JP\0\2\0\0\0\1other")]
    )
    Image.fromarray(gradient_image).save(tmp_path / "a.jpg", extra=extra_segments)
    output = rewrite_file(tmp_path / "a.jpg")
    with Image.open(output.destination) as image:
        assert [data[8:] for name, data in image.applist if name == "APP11"] == [b"other"]
    assert "C2PA" in output.notes[0]


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_file_with_a_lost_sector_is_rejected(tmp_path, make_random_samples, rewrite_file, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(make_random_samples(128, 128, 3)).save(path)
    data = path.read_bytes()
    replacement = b"" if suffix == ".jpg" else bytes(512)
    path.write_bytes(data[:2048] + replacement + data[2560:])
    with pytest.raises(DenoiseError, match="damaged"):
        rewrite_file(path)


def test_padding_before_jpeg_end_marker_is_accepted(tmp_path, gradient_image, read_channel_groups):
    jpeg = bytes(imagecodecs.jpeg8_encode(gradient_image))
    (tmp_path / "a.jpg").write_bytes(jpeg[:-2] + bytes(100) + jpeg[-2:])
    assert_array_equal(
        read_channel_groups(tmp_path / "a.jpg")[0][0], imagecodecs.jpeg8_decode(jpeg)
    )


def test_apng_default_image_is_not_an_animation_frame(tmp_path, make_random_samples, rewrite_file):
    pixels = make_random_samples(3, 8, 8, 3)
    default_image, *frames = map(Image.fromarray, pixels)
    default_image.save(tmp_path / "a.png", append_images=frames, default_image=True, duration=50)
    with Image.open(
        rewrite_file(tmp_path / "a.png", change=lambda values: values + 9).destination
    ) as image:
        assert image.default_image
        for frame_index in range(3):
            image.seek(frame_index)
            assert_array_equal(image, pixels[frame_index] + 9)
    assert_array_equal(np.load(rewrite_file(tmp_path / "a.png", "b.npy").destination), pixels[1:])


def test_png_chunks_after_idat_stay_after_it(tmp_path, gradient_image, rewrite_file):
    png = bytes(imagecodecs.png_encode(gradient_image))
    trailing_chunks = pack_png_chunk(b"eXIf", b"MM\0*\0\0\0\x08\0\0") + pack_png_chunk(
        b"tIME", b"\x07\xd1\1\1\0\0\0"
    )
    (tmp_path / "a.png").write_bytes(png[:-12] + trailing_chunks + png[-12:])
    output_bytes = rewrite_file(tmp_path / "a.png").destination.read_bytes()
    assert output_bytes.index(b"IDAT") < output_bytes.index(b"eXIf")
    assert int.from_bytes(output_bytes.partition(b"tIME")[2][:2]) > 2020


def test_apng_with_sbit_chunk_passes_pngcheck(
    tmp_path, make_random_samples, rewrite_file, run_tool
):
    first_frame, *other_frames = map(Image.fromarray, make_random_samples(2, 8, 8, 3))
    info = PngImagePlugin.PngInfo()
    info.add(b"sBIT", b"\5\6\5")
    first_frame.save(
        tmp_path / "a.png", append_images=other_frames, pnginfo=info, transparency=(1, 2, 3)
    )
    assert run_tool("pngcheck", rewrite_file(tmp_path / "a.png").destination).startswith(b"OK")


def test_fourth_byte_of_32_bit_bmp_is_not_treated_as_alpha(
    tmp_path, make_random_samples, rewrite_file
):
    pixels = make_random_samples(8, 8, 4)
    pixels[1:, :, 3] = 0
    header = struct.pack("<2sIIIIiiHH24x", b"BM", 54 + 256, 0, 54, 40, 8, 8, 1, 32)
    (tmp_path / "a.bmp").write_bytes(header + pixels[::-1, :, [2, 1, 0, 3]].tobytes())
    output_path = rewrite_file(tmp_path / "a.bmp", change=lambda values: values + 9).destination
    stored_samples = np.frombuffer(output_path.read_bytes()[-256:], "uint8").reshape(8, 8, 4)
    assert_array_equal(stored_samples[::-1, :, [2, 1, 0, 3]], pixels + np.array([9, 9, 9, 0]))


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.bmp", "a.tif"])
def test_gray_palette_stays_single_channel(tmp_path, make_random_samples, rewrite_file, name):
    palette_image = Image.fromarray(make_random_samples(8, 8)).convert("RGB").quantize(40)
    palette_image.save(tmp_path / name)
    with Image.open(rewrite_file(tmp_path / name).destination) as image:
        assert image.mode == "L"
        assert_array_equal(image, palette_image.convert("L"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["b.webp", "b.bmp"])
def test_orientation_is_applied_for_formats_without_the_tag(
    tmp_path, gradient_image, rewrite_file, name, orientation
):
    exif, inspected_planes = Image.Exif(), []
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(gradient_image).save(tmp_path / "a.png", exif=exif)
    rewrite_file(
        tmp_path / "a.png", name, inspect=lambda images: inspected_planes.append(images[0].read(0))
    )
    with Image.open(tmp_path / "a.png") as input_image, Image.open(tmp_path / name) as output_image:
        assert_array_equal(output_image, ImageOps.exif_transpose(input_image))
        assert output_image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    assert_array_equal(inspected_planes[0], gradient_image)


def test_gray_icc_profile_renders_the_same_in_webp(tmp_path, gradient_image, rewrite_file):
    profile = imagecodecs.cms_profile("gray", gamma=1.5)
    Image.fromarray(gradient_image[..., 0]).save(tmp_path / "a.png", icc_profile=profile)
    output_path = rewrite_file(tmp_path / "a.png", "b.webp").destination
    assert_allclose(read_as_srgb(output_path), read_as_srgb(tmp_path / "a.png"), atol=1)


@pytest.mark.parametrize(
    ("chunk_type", "data"), [(b"gAMA", (100_000).to_bytes(4)), (b"cICP", b"\1\10\0\1")]
)
def test_linear_transfer_function_is_preserved_in_conversion(
    tmp_path, rewrite_file, chunk_type, data
):
    png = bytes(imagecodecs.png_encode(np.full((4, 4, 3), 55, "uint8")))
    (tmp_path / "a.png").write_bytes(png[:33] + pack_png_chunk(chunk_type, data) + png[33:])
    assert_allclose(
        read_as_srgb(rewrite_file(tmp_path / "a.png", "b.tif").destination), 128, atol=1
    )


def test_read_only_format_defaults_to_its_substitute_suffix(tmp_path, gradient_image, rewrite_file):
    Image.fromarray(gradient_image).save(tmp_path / "a.gif")
    assert io.get_default_output_name(tmp_path / "a.gif") == "a_denoised.png"
    with pytest.raises(DenoiseError, match=r"GIF is read but not written; write \.png"):
        rewrite_file(tmp_path / "a.gif", "b.gif")
