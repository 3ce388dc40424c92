"""Damage that the decoders accept silently is rejected."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from denoise import DenoiseError, io
from denoise.io.formats import heif_container


@pytest.mark.parametrize("seed", range(8))
def test_heic_with_corrupt_tile_is_rejected(tmp_path, run_tool, rewrite_file, seed):
    pytest.importorskip("pi_heif")
    rng, path = np.random.default_rng(seed), tmp_path / "a.heic"
    imagecodecs.imwrite(tmp_path / "a.png", rng.integers(60, 160, (129, 193, 3), np.uint8))
    run_tool("heif-enc", "-p", f"x265:wpp={seed % 2}", tmp_path / "a.png", "-o", path)
    rewrite_file(path, "intact.png")
    data = path.read_bytes()
    tile = heif_container.parse_container(data).get_primary_bitstream()
    start = rng.integers(len(tile) // 2) if seed else 0
    path.write_bytes(data.replace(tile, tile[:start] + rng.bytes(16) + tile[start + 16 :]))
    with pytest.raises(DenoiseError, match="damaged"):
        rewrite_file(path)


def test_heic_with_invalid_item_type_is_rejected(tmp_path, gradient_image, run_tool):
    pytest.importorskip("pi_heif")
    path = tmp_path / "a.heic"
    imagecodecs.imwrite(tmp_path / "a.png", gradient_image)
    run_tool("heif-enc", tmp_path / "a.png", "-o", path)
    container = heif_container.parse_container(path.read_bytes())
    container.add_metadata_item(heif_container.Item(b"\xff\xfeab", b"data"), container.primary_id)
    path.write_bytes(heif_container.pack_container(container))
    with pytest.raises(DenoiseError, match="invalid type"):
        io.open_file(path)


@pytest.mark.parametrize("frame_count", [1, 3])
def test_avif_larger_than_its_coded_frames_is_rejected_on_opening(tmp_path, frame_count):
    data = bytes(
        imagecodecs.avif_encode(np.zeros((frame_count, 32, 40, 3), np.uint8).squeeze(), speed=10)
    )
    shift = 16 if frame_count > 1 else 0  # a track's size is in 16.16 fixed point
    old_size, new_size = (
        struct.pack(">II", width << shift, height << shift)
        for width, height in ((40, 32), (16000, 16000))
    )
    (tmp_path / "a.avif").write_bytes(data.replace(old_size, new_size))
    with pytest.raises(DenoiseError, match="declares 16000×16000 pixels, but 40×32 are coded"):
        io.open_file(tmp_path / "a.avif")


def test_animated_png_larger_than_its_first_frame_is_rejected(tmp_path):
    path = tmp_path / "a.png"
    Image.new("L", (8, 8)).save(path, save_all=True, append_images=[Image.new("L", (8, 8), 9)])
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 900, 900) + data[24:29]
    path.write_bytes(data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:])
    with pytest.raises(DenoiseError, match="damaged"):
        io.open_file(path)


def test_pcx_with_truncated_palette_is_rejected(tmp_path, gradient_image):
    path = tmp_path / "a.pcx"
    Image.fromarray(gradient_image).convert("P").save(path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(DenoiseError, match="palette is missing"):
        io.open_file(path)


@pytest.mark.parametrize("compression", ["zlib", "lzw", "zstd", "lzma"])
@pytest.mark.parametrize("predictor", [False, True])
@pytest.mark.parametrize("height", [49, 60000])
def test_tiff_with_short_strips_is_rejected(
    tmp_path, gradient_image, rewrite_file, compression, predictor, height
):
    path = tmp_path / "a.tif"
    tifffile.imwrite(
        path, gradient_image, compression=compression, predictor=predictor, metadata=None
    )
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name in ("ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[name].overwrite(height)
    with pytest.raises(DenoiseError, match="damaged"):
        rewrite_file(path)
