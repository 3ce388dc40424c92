"""Vendor raw formats, which LibRaw decodes."""

from datetime import datetime
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import rawpy

from denoise import DenoiseError, io
from denoise.io.formats import CAMERA_RAW, DNG, TIFF
from denoise.io.formats.camera import capture_metadata
from denoise.io.formats.camera.levels import estimate_clipping_level, refine_black_levels
from denoise.io.formats.ifd import EXIF
from denoise.io.identification import detect_format

PASSTHROUGH_OPTIONS = "--strength 0 --sigma 1 --no-estimate"


def render_with_libraw(path):
    with rawpy.imread(str(path)) as raw:
        return raw.postprocess(use_camera_wb=True, half_size=True).astype(float)


def test_tiff_based_raw_is_identified_by_content_and_suffix(raw_helpers):
    raw_helpers.save_vendor_raw("maker.tif", raw_helpers.make_noisy_mosaic())
    raw_helpers.save_dng("dng.tif", raw_helpers.make_noisy_mosaic())
    for name in ("plain.tif", "thumbnail.NEF"):
        PIL.Image.new("RGB", (8, 8)).save(name, "TIFF")
    names = ["maker.tif", "dng.tif", "plain.tif", "thumbnail.NEF"]
    assert [detect_format(Path(name)) for name in names] == [CAMERA_RAW, DNG, TIFF, CAMERA_RAW]
    assert io.get_default_output_name("dng.tif") == "dng_denoised.dng"


def test_vendor_raw_converts_to_dng_with_the_same_rendering(raw_helpers, run_command):
    raw_helpers.save_vendor_raw("a.nef", raw_helpers.make_noisy_mosaic())
    (record,) = run_command(f"a.nef {PASSTHROUGH_OPTIONS}")
    tags = raw_helpers.load_dng(record["output"])[1]
    assert (tags[272], tags[274], tags[50827]) == ("NIKON D700", 6, "a.nef")
    assert np.abs(render_with_libraw("a.nef") - render_with_libraw("a_denoised.dng")).mean() < 0.5


@pytest.mark.parametrize(("max_intensity", "expected"), [(3900, 3400), (3300, 4095)])
def test_clipping_level_is_the_saturation_peak(max_intensity, expected):
    rng = np.random.default_rng(0)
    scene = rng.normal(np.minimum(np.linspace(0, 5000, 400), max_intensity), 15, (300, 400))
    samples = scene.clip(0, 3400).astype(np.uint16)
    samples[0, :3] = 4095
    assert estimate_clipping_level(samples, 128, 4095) == expected


@pytest.mark.parametrize("container", ["CR3", "RAF"])
def test_exif_is_extracted_from_non_tiff_container(container):
    main_ifd, exif_ifd = PIL.Image.Exif(), PIL.Image.Exif()
    main_ifd.update({271: "Maker", 272: "One"})
    exif_ifd[42036] = "A lens"
    if container == "CR3":
        content = (
            b"\0\0\0\x18ftypcrx CMT1" + main_ifd.tobytes()[6:] + b"CMT2" + exif_ifd.tobytes()[6:]
        )
    else:
        main_ifd[EXIF], jpeg = dict(exif_ifd), BytesIO()
        PIL.Image.new("RGB", (8, 8)).save(jpeg, "JPEG", exif=main_ifd)
        content = b"FUJIFILMCCD-RAW " + jpeg.getvalue()
    shot_info = SimpleNamespace(
        shutter_speed=0.01, aperture=2, focal_length=0, iso_speed=800, timestamp=datetime.min
    )
    main_tags, _ = capture_metadata.extract_main_tags(
        content, SimpleNamespace(other=shot_info, lens=SimpleNamespace(model=""))
    )
    assert main_tags.get_text(50708) == "Maker One"
    assert (
        main_tags.get_subdirectory(EXIF).get_text(42036),
        main_tags.get_subdirectory(EXIF).get_integer(34855),
    ) == (
        "A lens",
        800,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"FOVb" + bytes(99), "Foveon"),
        (b"II*\0\0\0\0\0IIIICwaR" + bytes(99), "Phase One"),
        (b"\0\0\0\x18ftypcrx " + bytes(9999), "LibRaw"),
    ],
)
def test_unsupported_vendor_raw_error_names_the_cause(content, message):
    Path("a").write_bytes(content)
    with pytest.raises(DenoiseError, match=message):
        io.open_file(Path("a"))


@pytest.mark.parametrize("name", ["CRW_0117.CRW", "kodak_dc120_chart.kdc"])
def test_real_files_render_the_same_after_dng_conversion(find_public_data, run_command, name):
    Path(name).symlink_to(find_public_data("raw") / name)
    run_command(f"{name} {PASSTHROUGH_OPTIONS} -o a.dng")
    with rawpy.imread(name) as original, rawpy.imread("a.dng") as converted:
        expected, actual = (raw.postprocess(use_camera_wb=True) for raw in (original, converted))
    assert np.abs(expected.astype(float) - actual).mean() < 0.5


def test_real_cr2_provides_levels_dark_variance_and_lens(find_public_data):
    with io.open_file(find_public_data("raw") / "IMG_5952.CR2") as file:
        (image,) = file.images
    assert (image.mosaic, image.encoding.maximum) == ("RGGB", 3398)
    assert image.sensor.black_level == pytest.approx(128, abs=0.1)
    assert image.sensor.dark_variance**0.5 == pytest.approx(2.26, rel=0.15)
    assert b"EF-S18-55mm" in file.metadata.exif


def test_truncated_cr2_is_rejected(find_public_data):
    Path("a.CR2").write_bytes((find_public_data("raw") / "IMG_5952.CR2").read_bytes()[:2_000_000])
    with pytest.raises(DenoiseError, match="truncated or damaged"):
        io.open_file(Path("a.CR2"))


def test_rounded_black_levels_are_refined_from_masked_border():
    rows = np.random.default_rng(0).normal(127.95, 2, (800, 200)).round()
    rows[:, 61:] += 500
    rounded_levels = np.array([[[128], [128]], [[128], [127]]])
    assert abs(refine_black_levels(rows, slice(61, 200), rounded_levels) - 127.95).max() < 0.1
    assert refine_black_levels(rows + 9, slice(61, 200), rounded_levels) is rounded_levels
