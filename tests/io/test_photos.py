"""PNG, JPEG, WebP, GIF and BMP: their metadata, transparency and animation."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageCms, ImageSequence, PngImagePlugin

from denoise import DenoiseError
from denoise.io.formats import jpeg_segments
from denoise.io.formats.exif import build_photoshop_block

ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">caption</x:xmpmeta>'
Tag = ExifTags.Base


def add_offset(values):
    return values + 20


def make_camera_exif():
    exif = Image.Exif()
    exif.update({Tag.Orientation: 6, Tag.Make: "Maker"})
    exif.get_ifd(ExifTags.IFD.Exif)[Tag.ISOSpeedRatings] = 6400
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSAltitude] = 12.5
    return exif.tobytes()


def read_frames(path):
    """Return (RGB pixels, duration in ms or None) for each frame, as Pillow decodes it."""
    with Image.open(path) as image:
        return [
            (np.asarray(frame.convert("RGB")), frame.info.get("duration"))
            for frame in ImageSequence.Iterator(image)
        ]


@pytest.mark.parametrize(
    "suffixes",
    [("jpg", "jpg"), ("webp", "webp"), ("jpg", "png", "png", "tif", "tif", "jpg")],
)
def test_exif_icc_and_xmp_are_preserved_through_conversions(
    tmp_path, make_random_samples, rewrite_file, suffixes
):
    path = tmp_path / f"0.{suffixes[0]}"
    Image.fromarray(make_random_samples(16, 24, 3)).save(
        path, exif=make_camera_exif(), icc_profile=ICC, xmp=XMP
    )
    for step, suffix in enumerate(suffixes[1:], start=1):
        path = rewrite_file(path, f"{step}.{suffix}").destination
        with Image.open(path) as image:
            exif = image.getexif()
            assert (exif[Tag.Orientation], exif[Tag.Make]) == (6, "Maker")
            assert exif.get_ifd(ExifTags.IFD.Exif)[Tag.ISOSpeedRatings] == 6400
            assert exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSAltitude] == 12.5
            assert (image.info["icc_profile"], image.info["xmp"]) == (ICC, XMP)


def test_png_preserves_text_and_resolution_and_adds_history(
    tmp_path, make_random_samples, rewrite_file
):
    info = PngImagePlugin.PngInfo()
    info.add_text("Author", "Åsa", zip=True)
    info.add(b"gAMA", struct.pack(">I", 40000))
    Image.fromarray(make_random_samples(8, 8)).save(
        tmp_path / "a.png", pnginfo=info, dpi=(300, 150)
    )
    with (
        Image.open(tmp_path / "a.png") as input_image,
        Image.open(rewrite_file(tmp_path / "a.png").destination) as output_image,
    ):
        assert output_image.info == input_image.info | {"History": "test history"}


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
def test_alpha_and_fully_transparent_pixels_are_unchanged(
    tmp_path, make_random_samples, rewrite_file, read_channel_groups, name
):
    pixels = make_random_samples(8, 8, 4)
    pixels[:3, :, 3] = 0
    Image.fromarray(pixels).save(tmp_path / name, lossless=True, exact=True)
    assert np.isnan(read_channel_groups(tmp_path / name)[0][0, :3]).all()
    output_path = rewrite_file(tmp_path / name, change=add_offset).destination
    pixels[3:, :, :3] += 20
    npy_path = rewrite_file(output_path, "result.npy").destination
    assert_array_equal(np.load(npy_path), pixels)


def test_transparent_color_key_is_preserved(tmp_path, rewrite_file):
    Image.fromarray(np.array([[70, 50, 10]], "uint8")).save(tmp_path / "a.png", transparency=70)
    with Image.open(rewrite_file(tmp_path / "a.png", change=add_offset).destination) as image:
        assert (image.mode, image.info["transparency"]) == ("L", 70)
        assert_array_equal(image, [[70, 71, 30]])


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.bmp", "a.tif"])
def test_palette_image_is_denoised_as_rgb(tmp_path, make_random_samples, rewrite_file, name):
    palette_image = Image.fromarray(make_random_samples(8, 8, 3)).quantize(9)
    palette_image.save(tmp_path / name)
    output = rewrite_file(tmp_path / name, change=add_offset)
    assert "true colour" in output.notes[0]
    assert_array_equal(
        read_frames(output.destination)[0][0], np.asarray(palette_image.convert("RGB")) + 20
    )


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_animation_preserves_frames_and_durations(
    tmp_path, make_random_samples, rewrite_file, name
):
    first_frame, *other_frames = map(Image.fromarray, make_random_samples(3, 8, 8, 3))
    first_frame.save(
        tmp_path / name, append_images=other_frames, duration=[40, 1500, 70], lossless=True
    )
    output_path = rewrite_file(tmp_path / name, change=add_offset).destination
    assert output_path.suffix == (".webp" if name == "a.webp" else ".png")
    for (input_frame, input_duration), (output_frame, output_duration) in zip(
        read_frames(tmp_path / name), read_frames(output_path), strict=True
    ):
        assert_array_equal(output_frame, input_frame + 20)
        assert output_duration == input_duration


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_is_read_in_its_own_color_mode(tmp_path, rewrite_file, read_channel_groups, mode):
    color = (40, 90, 150, 200)[: len(mode)]
    Image.new(mode, (16, 16), color).save(tmp_path / "a.jpg", quality=95)
    assert_allclose(
        np.concatenate(read_channel_groups(tmp_path / "a.jpg"), axis=-1)[0, 0, 0], color, atol=1
    )
    with Image.open(rewrite_file(tmp_path / "a.jpg", change=add_offset).destination) as image:
        assert_allclose(image.getpixel((0, 0)), np.add(color, 20), atol=2)


def test_lossless_jpeg_stays_lossless(tmp_path, make_random_samples, rewrite_file):
    pixels = make_random_samples(9, 9, 3)
    (tmp_path / "a.jpg").write_bytes(imagecodecs.jpeg8_encode(pixels, lossless=True))
    output_path = rewrite_file(tmp_path / "a.jpg").destination
    assert_array_equal(imagecodecs.jpeg8_decode(output_path.read_bytes()), pixels)


@pytest.mark.parametrize("name", ["b.jpg", "b.webp"])
def test_inspect_callback_receives_decoded_lossy_output(
    tmp_path, make_random_samples, rewrite_file, name
):
    pixels, inspected_planes = make_random_samples(16, 16, 3), []
    np.save(tmp_path / "a.npy", pixels)
    rewrite_file(
        tmp_path / "a.npy",
        name,
        quality=30,
        inspect=lambda images: inspected_planes.append(images[0].read(0)),
    )
    assert_array_equal(inspected_planes[0], read_frames(tmp_path / name)[0][0])
    assert np.abs(inspected_planes[0] - pixels.astype(int)).mean() > 5


def test_jpeg_regenerates_thumbnail_and_preserves_iptc_and_appended_video(
    tmp_path, make_random_samples, rewrite_file
):
    preview, iptc, video = (
        b"\xff\xd8noisy preview\xff\xd9",
        b"\x1c\x02\x05\0\x03Sky",
        b"\0\0\0\x18ftypmp42",
    )
    main_ifd = struct.pack("<HHHIII", 1, Tag.Orientation, 3, 1, 8, 26)
    thumbnail_ifd = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 56, 514, 4, 1, len(preview), 0)
    photoshop_segment = jpeg_segments.pack_segments(
        [(0xED, jpeg_segments.PHOTOSHOP + build_photoshop_block(iptc))]
    )
    jpeg = io.BytesIO()
    exif = b"Exif\0\0II*\0\x08\0\0\0" + main_ifd + thumbnail_ifd + preview
    Image.fromarray(make_random_samples(8, 8)).save(
        jpeg, "JPEG", exif=exif, extra=photoshop_segment
    )
    (tmp_path / "a.jpg").write_bytes(jpeg.getvalue() + video)
    output_path = rewrite_file(tmp_path / "a.jpg").destination
    assert preview not in output_path.read_bytes()
    assert output_path.read_bytes().endswith(video)
    with Image.open(output_path) as image:
        assert image.getexif()[Tag.Orientation] == 8
        thumbnail_ifd = image.getexif().get_ifd(ExifTags.IFD.IFD1)
        thumbnail = image.info["exif"][6 + thumbnail_ifd[513] :][: thumbnail_ifd[514]]
        assert_allclose(imagecodecs.jpeg8_decode(thumbnail)[..., 0], np.asarray(image), atol=20)
        assert image.info["photoshop"][0x0404] == iptc
    with tifffile.TiffFile(rewrite_file(output_path, "b.tif").destination) as tiff:
        assert tiff.pages[0].tags["IPTCNAA"].value == iptc


def test_maker_note_keeps_its_absolute_offset(tmp_path, make_random_samples, rewrite_file):
    exif, maker_note = Image.Exif(), b"absolute offsets"
    exif[Tag.Make] = "Maker " * 9
    exif.get_ifd(ExifTags.IFD.Exif)[Tag.MakerNote] = maker_note
    Image.fromarray(make_random_samples(8, 8)).save(tmp_path / "a.jpg", exif=exif)
    expected_offset = exif.tobytes().removeprefix(b"Exif\0\0").index(maker_note)
    assert (
        rewrite_file(tmp_path / "a.jpg", "b.tif").destination.read_bytes().index(maker_note)
        == expected_offset
    )


def test_both_views_of_a_stereo_pair_are_denoised(tmp_path, rewrite_file):
    left, right = (Image.new("RGB", (16, 16), (intensity,) * 3) for intensity in (50, 100))
    left.save(tmp_path / "a.mpo", append_images=[right], save_all=True)
    views = read_frames(rewrite_file(tmp_path / "a.mpo", change=add_offset).destination)
    assert [view.mean() for view, _ in views] == [70, 120]
    with pytest.raises(DenoiseError, match="2 separate images"):
        rewrite_file(tmp_path / "a.mpo", "b.png")


def test_large_preview_is_dropped_from_mpf_index(tmp_path, rewrite_file):
    first_frame, *other_frames = (
        Image.new("RGB", (16, 16), (intensity,) * 3) for intensity in (50, 0, 100)
    )
    first_frame.save(tmp_path / "a.mpo", append_images=other_frames, save_all=True)
    jpeg = bytearray((tmp_path / "a.mpo").read_bytes())
    second_entry_offset = jpeg.index(struct.pack("<I", 0x030000), jpeg.index(b"MPF\0") + 54) + 16
    struct.pack_into("<I", jpeg, second_entry_offset, 0x010001)
    (tmp_path / "a.mpo").write_bytes(jpeg)
    assert [
        view.mean() for view, _ in read_frames(rewrite_file(tmp_path / "a.mpo").destination)
    ] == [
        50,
        100,
    ]


@pytest.mark.parametrize("suffix", [".png", ".webp"])
@pytest.mark.parametrize("has_thumbnail", [False, True])
def test_dropped_exif_thumbnail_is_reported(
    tmp_path, gradient_image, rewrite_file, suffix, has_thumbnail
):
    def pack_directory(tag, next_offset):
        return struct.pack("<HHHIII", 1, tag, 3, 1, 1, next_offset)

    exif = b"II*\0\x08\0\0\0" + pack_directory(274, 26 * has_thumbnail) + pack_directory(259, 0)
    Image.fromarray(gradient_image).save(tmp_path / f"a{suffix}", exif=exif)
    notes = rewrite_file(tmp_path / f"a{suffix}").notes
    assert any("preview" in note for note in notes) == has_thumbnail
