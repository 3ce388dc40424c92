"""XMP sidecars follow the photograph, and describe the output."""

from xml.etree import ElementTree as ET

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

PACKET = b"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:t="http://ns.adobe.com/tiff/1.0/"
 xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:darktable="http://darktable.sf.net/"
 xmlns:crs="http://ns.adobe.com/camera-raw-settings/1.0/"
 xmlns:rs="http://www.metadataworkinggroup.com/schemas/regions/"
 xmlns:area="http://ns.adobe.com/xmp/sType/Area#"
 xmp:Rating="4" t:Orientation="%d" crs:Exposure2012="1" darktable:history_end="3">
<dc:format>image/jpeg</dc:format><xmp:Thumbnails>noisy</xmp:Thumbnails>
<dc:subject><rdf:Bag><rdf:li>Z\xc3\xbcrich</rdf:li></rdf:Bag></dc:subject>
<rs:Area area:x="0.1" area:y="0.3" area:w="0.05" area:h="0.2"/>
</rdf:Description></rdf:RDF></x:xmpmeta>"""


def read_properties(path):
    nodes = list(ET.parse(path).iter())
    pairs = [(node.tag, (node.text or "").strip()) for node in nodes]
    pairs += [pair for node in nodes for pair in node.attrib.items()]
    return {name.partition("}")[2]: value for name, value in pairs}


@pytest.fixture
def jpeg_path(tmp_path, gradient_image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(gradient_image).save(tmp_path / "a.jpg", exif=exif)
    return tmp_path / "a.jpg"


@pytest.mark.parametrize(
    ("name", "expected_name"), [("a.xmp", "b.xmp"), ("a.XMP", "b.xmp"), ("a.jpg.xmp", "b.tif.xmp")]
)
def test_sidecar_follows_without_stale_properties(jpeg_path, rewrite_file, name, expected_name):
    jpeg_path.with_name(name).write_bytes(PACKET % 6)
    rewrite_file(jpeg_path, "b.tif")
    expected = read_properties(jpeg_path.with_name(name))
    del expected["format"], expected["Thumbnails"]
    assert read_properties(jpeg_path.with_name(expected_name)) == expected


@pytest.mark.parametrize(("orientation", "expected"), [(6, "1"), (3, "6"), (1, "8")])
def test_rotation_updates_orientation_and_regions(jpeg_path, rewrite_file, orientation, expected):
    jpeg_path.with_suffix(".xmp").write_bytes(PACKET % orientation)
    output = rewrite_file(jpeg_path, "b.webp")
    properties = read_properties(jpeg_path.with_name("b.xmp"))
    assert (properties["Orientation"], properties["Rating"]) == (expected, "4")
    assert [float(properties[name]) for name in "xywh"] == [0.7, 0.1, 0.2, 0.05]
    assert "Exposure2012" not in properties
    assert any("editing settings" in note for note in output.notes)


def test_shared_sidecar_leaves_its_name_to_the_raw_file(jpeg_path, rewrite_file):
    jpeg_path.with_suffix(".CR2").touch()
    jpeg_path.with_suffix(".xmp").write_bytes(PACKET % 6)
    (path,) = rewrite_file(jpeg_path).sidecars
    assert path.name == "a_denoised.jpg.xmp"
    assert read_properties(path).keys() & {"Rating", "Exposure2012"} == {"Rating"}


def test_output_with_the_input_stem_does_not_replace_the_sidecar(jpeg_path, rewrite_file):
    jpeg_path.with_suffix(".xmp").write_bytes(PACKET % 6)
    rewrite_file(jpeg_path, "a.tif", force=True)
    assert jpeg_path.with_suffix(".xmp").read_bytes() == PACKET % 6
    assert read_properties(jpeg_path.with_name("a.tif.xmp"))["Rating"] == "4"


@pytest.mark.parametrize(("name", "expected"), [("b.dng", {"Exposure2012"}), ("b.tif", set())])
def test_raw_sidecar_keeps_the_settings_that_still_apply(tmp_path, rewrite_file, name, expected):
    dng_tags = [
        (50706, "B", 4, (1, 4, 0, 0)),
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
    ]
    tifffile.imwrite(
        tmp_path / "a.dng", np.full((32, 32), 900, "u2"), photometric="cfa", extratags=dng_tags
    )
    (tmp_path / "a.xmp").write_bytes(PACKET % 1)
    rewrite_file(tmp_path / "a.dng", name)
    names = read_properties(tmp_path / "b.xmp").keys()
    assert names & {"Rating", "Exposure2012", "history_end"} == {"Rating", *expected}
