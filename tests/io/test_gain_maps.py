"""Gain maps still work in the output, as libultrahdr renders it."""

import struct
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from denoise import io
from denoise.io.formats import heif_container, heif_maps
from denoise.io.model import MapMetadata

APPLE, SAMSUNG = (
    f"urn:com:{name}:aux:hdrgainmap" for name in ("apple:photo:2020", "samsung:photo:2024")
)
# ISO 21496-1: versions, flags, then fractions: two headrooms, minimum, maximum, gamma, two offsets.
ISO_METADATA = struct.pack(">HHB14I", 0, 0, 0x40, 0, 1, 2, 1, 0, 1, 2, 1, 1, 1, 0, 1, 0, 1)
PACKET = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" {}>{}</rdf:Description></rdf:RDF></x:xmpmeta>'
)
ADOBE_XMP = PACKET.format(
    'xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:Version="1.0" hdrgm:GainMapMax="2" '
    'hdrgm:HDRCapacityMax="2" hdrgm:OffsetSDR="0" hdrgm:OffsetHDR="0"',
    "",
).encode()
APPLE_XMP = PACKET.format(
    'xmlns:HDRGainMap="http://ns.apple.com/HDRGainMap/1.0/"',
    "<HDRGainMap:HDRGainMapVersion>65536</HDRGainMap:HDRGainMapVersion>",
).encode()
# Apple's maker note, whose tags 33 and 48 give a headroom of two stops if both are 1.
APPLE_MAKER_NOTE = b"Apple iOS\0\0\1MM" + struct.pack(
    ">H HHII HHII I 4I", 2, 33, 10, 1, 44, 48, 10, 1, 52, 0, 1, 1, 1, 1
)
GAIN = np.zeros((64, 96), np.uint8)
GAIN[:, 48:] = 255  # the right half is two stops brighter


@pytest.fixture
def make_heif(tmp_path, run_tool):
    def encode_plane(plane, suffix):
        if suffix == ".avif":
            return heif_container.parse_container(bytes(imagecodecs.avif_encode(plane, speed=10)))
        pytest.importorskip("pi_heif")
        imagecodecs.imwrite(tmp_path / "plane.png", plane)
        run_tool("heif-enc", "-q", "90", tmp_path / "plane.png", "-o", tmp_path / "plane.heic")
        return heif_container.parse_container((tmp_path / "plane.heic").read_bytes())

    def write_heif(metadata, *, suffix=".heic", orientation=1, dtype=np.uint8):
        container = encode_plane(np.full((128, 192, 3), np.iinfo(dtype).max // 2, dtype), suffix)
        heif_maps.attach_map(container, encode_plane(GAIN, suffix), metadata)
        transforms = heif_container.ORIENTATION_PROPERTIES[orientation]
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.MakerNote] = APPLE_MAKER_NOTE
        container.add_metadata(exif=exif.tobytes()[6:], xmp=None, transforms=transforms)
        path = tmp_path / f"a{suffix}"
        path.write_bytes(heif_container.pack_container(container))
        return path

    return write_heif


def render_hdr(path):
    return imagecodecs.ultrahdr_decode(path.read_bytes())[..., :3].astype(float)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    "metadata",
    [
        MapMetadata(auxiliary_type=APPLE, xmp=APPLE_XMP),
        MapMetadata(auxiliary_type=SAMSUNG, xmp=ADOBE_XMP),
        MapMetadata(auxiliary_type=SAMSUNG, xmp=ADOBE_XMP, iso_gain_map=ISO_METADATA),
        MapMetadata(iso_gain_map=ISO_METADATA),
    ],
)
def test_heic_gain_map_renders_in_jpeg(make_heif, rewrite_file, metadata, orientation):
    path = rewrite_file(make_heif(metadata, orientation=orientation)).destination
    hdr = np.rot90(render_hdr(path), orientation // 6)
    assert hdr.shape == (128, 192, 3)
    assert_allclose(hdr[:, 120:].mean() / hdr[:, :72].mean(), 4, rtol=0.03)
    assert_allclose(
        render_hdr(rewrite_file(path, "b.jpg").destination), render_hdr(path), rtol=0.03
    )


def test_ultra_hdr_directory_states_the_gain_map_length(make_heif, rewrite_file, run_exiftool):
    source = make_heif(MapMetadata(auxiliary_type=SAMSUNG, xmp=ADOBE_XMP))
    (tags,) = run_exiftool(rewrite_file(source).destination)
    values = {name.partition(":")[2]: value for name, value in tags.items()}
    assert values["DirectoryItemLength"] == tags["MPImage2:MPImageLength"]
    assert (values["DirectoryItemMime"], tags["XMP-hdrgm:Version"]) in [
        ("image/jpeg", 1.0),
        (["image/jpeg"] * 2, 1.0),
    ]


@pytest.mark.parametrize(("suffix", "dtype"), [(".heic", np.uint16), (".avif", np.uint8)])
def test_gain_map_is_kept_in_avif(make_heif, rewrite_file, suffix, dtype):
    metadata = MapMetadata(iso_gain_map=ISO_METADATA)
    path = rewrite_file(make_heif(metadata, suffix=suffix, dtype=dtype)).destination
    assert imagecodecs.avif_decode(path.read_bytes()).dtype == dtype
    with io.open_file(path) as file:
        assert replace(file.map_metadata["gain map"], alternate_properties=()) == metadata
        assert_allclose(file.layers[0].read(0)[..., 0], GAIN, atol=2)


def test_ultra_hdr_jpeg_keeps_its_gain_map_or_stops_declaring_it(tmp_path, rewrite_file):
    hdr = np.dstack([0.2 + GAIN / 85] * 3 + [np.ones_like(GAIN)]).astype(np.float16)
    source = tmp_path / "a.jpg"
    source.write_bytes(imagecodecs.ultrahdr_encode(hdr))
    output = rewrite_file(source).destination
    assert_allclose(render_hdr(output), render_hdr(source), rtol=0.05)
    assert_array_equal(
        *(
            imagecodecs.jpeg8_decode(imagecodecs.ultrahdr_decode_jpeg(path.read_bytes())[1])
            for path in (source, output)
        )
    )
    converted = rewrite_file(source, "b.png")
    assert any("gain map" in note for note in converted.notes)
    assert b"hdrgm:Version" not in converted.destination.read_bytes()


@pytest.mark.parametrize(
    ("name", "stops"), [("galaxy_iso1600_gainmap.heic", 2.3), ("iphone13_gainmap_depth.heic", 1.8)]
)
def test_phone_heic_keeps_its_headroom(find_public_data, tmp_path, name, stops):
    pytest.importorskip("pi_heif")
    with io.open_file(find_public_data("more-formats") / "heic" / name) as file:
        io.write_output(io.plan_output(file, tmp_path / "a.jpg"), file.images, history="")
    *_, metadata = imagecodecs.ultrahdr_decode_jpeg((tmp_path / "a.jpg").read_bytes())
    assert_allclose(np.log2(metadata["boostmax"]), stops, atol=0.01)
