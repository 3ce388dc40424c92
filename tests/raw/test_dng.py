"""Reading DNG files, and the samples and tags of rewritten ones."""

import struct
from pathlib import Path

import numpy as np
import pytest
import rawpy
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from denoise import DenoiseError, io

X_TRANS = "GGRGGBGGBGGRBRGRBGGGBGGRGGRGGBRBGBRG"
QUAD_BAYER = "RRGGRRGGGGBBGGBB"


def rewrite_dng(source="a.dng", destination="b.dng", change=lambda values: values):
    """Rewrite `source` with `change` substituted for the denoiser, and return the notes."""
    with io.open_file(Path(source)) as file:
        output = io.plan_output(file, Path(destination))
        (image,), (encoding,) = file.images, output.encodings
        result = encoding.encode(change(image.read(0).astype(np.float64)))
        io.write_output(
            output, [image.with_encoding(encoding, lambda _: result)], history="test history"
        )
    return output.notes


def read_image(path="a.dng"):
    with io.open_file(Path(path)) as file:
        return file.images[0], file.images[0].read(0)


def render_with_libraw(path):
    with rawpy.imread(str(path)) as raw:
        return raw.postprocess(use_camera_wb=True, no_auto_bright=True).astype(float)


def make_opcode_list_tag(*opcodes):
    parts = [
        struct.pack(">4I", opcode_id, 0x01030000, 0, len(data)) + data
        for opcode_id, data in opcodes
    ]
    data = struct.pack(">I", len(parts)) + b"".join(parts)
    return 7, len(data), data


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("mosaic", ["RGGB", "GBRG", X_TRANS, QUAD_BAYER])
def test_mosaic_is_scaled_to_16_bits_and_keeps_fractional_values(raw_helpers, mosaic, byte_order):
    samples = raw_helpers.make_noisy_mosaic(mosaic, (301, 263))
    samples[:9, :9], samples[20, 20] = 4095, 100
    raw_helpers.save_dng("a.dng", samples, mosaic, byteorder=byte_order)
    image, values = read_image()
    assert (image.mosaic, image.encoding.maximum, image.sensor.black_level) == (mosaic, 4095, 256)
    assert_array_equal(values[..., 0], samples)
    rewrite_dng(change=lambda values: values + 0.25)
    output_samples, tags = raw_helpers.load_dng("b.dng")
    assert (tags[50714], tags[50717], tags[259]) == (4096, 65520, 7)
    assert_array_equal(output_samples, np.minimum(16 * samples + 4, 65520))
    assert_array_equal(rawpy.imread("b.dng").raw_image, output_samples)
    assert_array_equal(read_image("b.dng")[1][..., 0], output_samples)


@pytest.mark.parametrize("mosaic", ["GRBG", X_TRANS, "grey", "linear"])
def test_libraw_renders_output_like_input(raw_helpers, mosaic):
    if mosaic == "linear":
        raw_helpers.save_dng(
            "a.dng",
            np.dstack([raw_helpers.make_noisy_mosaic("G", seed=seed) for seed in range(3)]),
            "",
        )
    elif mosaic == "grey":
        raw_helpers.save_dng("a.dng", raw_helpers.make_noisy_mosaic("G"), "")
    else:
        raw_helpers.save_dng("a.dng", raw_helpers.make_noisy_mosaic(mosaic, (520, 530)), mosaic)
    rewrite_dng()
    assert np.abs(render_with_libraw("a.dng") - render_with_libraw("b.dng")).mean() < 0.2


def test_four_color_cfa_is_preserved_and_develops_neutral_gray(raw_helpers):
    neutral = {"G": 0.1, "M": 0.15, "C": 0.2, "Y": 0.25}
    color_matrix = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 1], [1, 1, 0]])
    tags = {
        50710: ("B", 4, (1, 4, 3, 5)),
        50721: raw_helpers.make_rational_tag(color_matrix, "2i"),
        50728: raw_helpers.make_rational_tag([4 * level for level in neutral.values()]),
    }
    raw_helpers.save_dng(
        "a.dng", raw_helpers.make_flat_mosaic("GMYC", levels=neutral), "GMYC", tags
    )
    assert read_image()[0].mosaic == "GMYC"
    rewrite_dng(), rewrite_dng(destination="b.tif")
    assert np.abs(render_with_libraw("a.dng") - render_with_libraw("b.dng")).mean() < 0.2
    assert_allclose(tifffile.imread("b.tif") / 257, 137, atol=1)


def test_black_levels_are_equalized_on_read_and_restored_on_write(raw_helpers):
    black_levels = np.array([[250, 256], [262, 270]])
    samples = (np.tile(black_levels, (40, 40)) + 100).astype(np.uint16)
    samples[:2, :2] = 4095
    row_deltas = raw_helpers.make_rational_tag(np.full(80, -1.5), "2i")
    tags = {
        50713: ("H", 2, (2, 2)),
        50714: raw_helpers.make_rational_tag(black_levels),
        50716: row_deltas,
    }
    raw_helpers.save_dng("a.dng", samples, tags=tags)
    image, values = read_image()
    assert (values[2:] == image.sensor.black_level + 101.5).all()
    assert (values[:2, :2] == 4095).all()
    rewrite_dng()
    output_samples, tags = raw_helpers.load_dng("b.dng")
    assert_array_equal(output_samples, 16 * samples)
    assert tags[50714] == tuple(16 * black_levels.ravel())
    assert tags[50716][:2] == (-24, 1)


def test_masked_border_gives_dark_variance_and_is_preserved(raw_helpers):
    samples = np.rint(np.random.default_rng(1).normal(256, 3, (151, 233))).astype(np.uint16)
    samples[7:, 41:] = raw_helpers.make_noisy_mosaic("GRBG")
    tags = {50829: ("I", 4, (7, 41, 151, 233)), 51041: ("d", 2, (1e-4, 1e-6))}
    raw_helpers.save_dng("a.dng", samples, "GRBG", tags)
    image, values = read_image()
    assert_array_equal(values[..., 0], samples[7:, 41:])
    assert image.mosaic == "GRBG"
    assert image.sensor.dark_variance == pytest.approx(9, rel=0.1)
    assert image.sensor.noise_profile == pytest.approx((1e-4 * 3839, 1e-6 * 3839**2))
    rewrite_dng()
    assert_array_equal(raw_helpers.load_dng("b.dng")[0], 16 * samples)


@pytest.mark.parametrize("border", ["blank", "lit", "clipped"])
def test_invalid_masked_border_gives_no_dark_variance(raw_helpers, border):
    noise = np.random.default_rng(1).normal(256, 3, (144, 192))
    samples = {"blank": 0 * noise + 256, "lit": noise + 50, "clipped": noise.clip(256)}[border]
    raw_helpers.save_dng(
        "a.dng", np.rint(samples).astype(np.uint16), tags={50829: ("I", 4, (0, 40, 144, 192))}
    )
    assert read_image()[0].sensor.dark_variance is None


def test_valid_tags_are_preserved_and_stale_tags_are_dropped(raw_helpers):
    valid_tags = {
        51009: make_opcode_list_tag((9, bytes(range(80)))),
        315: ("s", 0, "Ann"),
        274: ("H", 1, 8),
    }
    stale_tags = {51041: ("d", 2, (1e-4, 1e-6)), 51111: ("B", 16, bytes(16)), 50933: ("I", 1, 8)}
    raw_helpers.save_dng("a.dng", raw_helpers.make_noisy_mosaic(), tags=valid_tags | stale_tags)
    notes = "; ".join(rewrite_dng())
    tags = raw_helpers.load_dng("b.dng")[1]
    assert {tag: tags[tag] for tag in valid_tags} == {
        tag: value[2] for tag, value in valid_tags.items()
    }
    assert not tags.keys() & stale_tags.keys()
    assert "noise profile" in notes and "extra camera profiles" in notes
    assert tags[37395] == "test history"


def test_depth_map_is_copied_and_preview_is_regenerated(raw_helpers):
    raw_helpers.save_dng("a.dng", raw_helpers.make_flat_mosaic())
    depth_map = np.arange(600, dtype=np.uint16).reshape(20, 30)
    tifffile.imwrite("a.dng", depth_map, append="force", extratags=[(65000, "s", 0, "depth")])
    with tifffile.TiffFile("a.dng") as tiff, Path("a.dng").open("r+b") as file:
        file.seek(tiff.pages[1].tags[65000].offset)  # tifffile won't write a depth map's type
        file.write(struct.pack("<HHII", 254, 4, 1, 8))
    rewrite_dng(change=lambda values: 0 * values + 4095)
    with tifffile.TiffFile("b.dng") as tiff:
        assert_array_equal(tiff.pages[0].pages[1].asarray(), depth_map)
        assert tiff.pages[0].shape == (72, 96, 3)
        assert tiff.pages[0].asarray().min() > 250


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_linearization_table_is_applied_once(raw_helpers, compression):
    table = (np.arange(256) ** 2 // 16).astype(np.uint16)
    codes = np.random.default_rng(0).integers(70, 256, (64, 96)).astype(np.uint8)
    jpeg_options = {"compressionargs": {"lossless": True}, "tile": (64, 96)} if compression else {}
    raw_helpers.save_dng(
        "a.dng", codes, tags={50712: ("H", 256, table)}, compression=compression, **jpeg_options
    )
    rewrite_dng()
    output_samples, tags = raw_helpers.load_dng("b.dng")
    assert_array_equal(output_samples, 16 * table[codes])
    assert 50712 not in tags


def test_lossy_dng_polynomials_are_applied(raw_helpers):
    samples = np.dstack([raw_helpers.make_noisy_mosaic("G", seed=seed) for seed in range(3)])
    squaring_opcodes = make_opcode_list_tag(
        (8, struct.pack(">9I3d", 0, 0, 144, 192, 0, 3, 1, 1, 2, 0, 0, 1))
    )
    raw_helpers.save_dng("a.dng", samples, "", {51009: squaring_opcodes})
    rewrite_dng()
    output_samples, tags = raw_helpers.load_dng("b.dng")
    assert_allclose(output_samples, 65535 * ((samples - 256) / 3839) ** 2, atol=0.51)
    assert 51009 not in tags


@pytest.mark.parametrize(("bad_pixel_value", "gain"), [(0, 16), (7, 1)])
def test_bad_pixel_value_is_preserved(raw_helpers, run_command, bad_pixel_value, gain):
    samples = raw_helpers.make_noisy_mosaic()
    samples[50, 61] = bad_pixel_value
    raw_helpers.save_dng(
        "a.dng",
        samples,
        tags={51008: make_opcode_list_tag((4, struct.pack(">II", bad_pixel_value, 0)))},
    )
    run_command("a.dng --sigma 20 -o b.dng")
    output_samples, tags = raw_helpers.load_dng("b.dng")
    assert tags[50717] == 4095 * gain
    assert np.argwhere(output_samples == bad_pixel_value).tolist() == [[50, 61]]


def test_float_samples_are_preserved_without_clipping(raw_helpers):
    samples = (raw_helpers.make_noisy_mosaic() / 500).astype(np.float32)
    raw_helpers.save_dng("a.dng", samples, tags={50714: None, 50717: None})
    rewrite_dng()
    assert_array_equal(raw_helpers.load_dng("b.dng")[0], samples)
    assert_array_equal(render_with_libraw("a.dng"), render_with_libraw("b.dng"))


def test_interleaved_jpeg_xl_unsupported_by_libraw_is_read(raw_helpers):
    samples = raw_helpers.make_noisy_mosaic(shape=(65, 96))
    interleaved_samples = np.block([[samples[y::2, x::2] for x in (0, 1)] for y in (0, 1)])
    tags = {50975: ("H", 1, 2), 52547: ("H", 1, 2), 50707: ("B", 4, (1, 7, 0, 0))}
    raw_helpers.save_dng(
        "a.dng",
        interleaved_samples,
        tags=tags,
        compression=52546,
        compressionargs={"lossless": True},
    )
    rewrite_dng()
    assert_array_equal(rawpy.imread("b.dng").raw_image, 16 * samples)
    assert raw_helpers.load_dng("b.dng")[1][50707] == bytes((1, 4, 0, 0))


@pytest.mark.parametrize("mosaic", ["RGGB", "GBRG", X_TRANS, QUAD_BAYER])
def test_development_applies_white_balance_crop_and_pixel_aspect(raw_helpers, mosaic):
    tags = {
        50719: ("I", 2, (5, 3)),
        50720: ("I", 2, (150, 600)),
        50718: raw_helpers.make_rational_tag((2, 1)),
    }
    raw_helpers.save_dng("a.dng", raw_helpers.make_flat_mosaic(mosaic, (610, 160)), mosaic, tags)
    rewrite_dng(destination="b.tif"), rewrite_dng()
    developed = tifffile.imread("b.tif")
    assert (developed.shape, developed.dtype) == ((600, 300, 3), np.uint16)
    expected_srgb = 255 * (1.055 * np.array([0.4, 0.2, 0.1]) ** (1 / 2.4) - 0.055)
    assert np.abs(developed[8:-8, 16:-16] / 257 - expected_srgb).max() < 0.5
    assert np.abs(tifffile.imread("b.dng", key=0) - expected_srgb).max() < 3


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({50711: ("H", 1, 2)}, "diagonal rows"),
        ({50717: ("I", 1, 100)}, "black 256, white 100"),
        (
            {50712: ("H", 2, (0, 9)), 51008: make_opcode_list_tag((7, b""))},
            "before the linearisation",
        ),
    ],
)
def test_unsupported_dng_error_names_the_cause(raw_helpers, tags, message):
    raw_helpers.save_dng("a.dng", raw_helpers.make_noisy_mosaic(), tags=tags)
    with pytest.raises(DenoiseError, match=message):
        read_image()


def test_truncated_dng_is_rejected(raw_helpers):
    raw_helpers.save_dng("a.dng", raw_helpers.make_noisy_mosaic())
    rewrite_dng()
    for path in (Path("a.dng"), Path("b.dng")):
        path.write_bytes(path.read_bytes()[:-3000])
        with pytest.raises(DenoiseError, match="truncated or damaged"):
            read_image(path)
