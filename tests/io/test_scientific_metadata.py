"""Geospatial TIFF, OME-TIFF, ImageJ and FITS files keep their values, units and references."""

import json
import re

import numpy as np
import pytest
import tifffile
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal

from denoise import DenoiseError, io

GRAY_OPTIONS = {"photometric": "minisblack", "metadata": None}
CONTENTS_BY_CODEC = {
    "LERC": ["nan", "rgb", "cutout", "translucent", "bands"],
    "LERC_DEFLATE": ["nan"],
    "LERC_ZSTD": ["cutout"],
    "JPEG": ["grey", "rgb", "bands", "translucent"],
    "JPEG -co PHOTOMETRIC=YCBCR": ["rgb"],
    "WEBP": ["rgb", "cutout"],
    **{name: ["nan bands"] for name in ("LZW", "DEFLATE", "ZSTD", "LZMA", "PACKBITS")},
}


@pytest.mark.parametrize(
    ("codec", "content"),
    [(codec, content) for codec in CONTENTS_BY_CODEC for content in CONTENTS_BY_CODEC[codec]],
)
def test_tiff_codecs_decode_as_in_gdal(tmp_path, gradient_image, run_tool, codec, content):
    float_pixels = np.where(gradient_image % 7 == 0, np.nan, gradient_image).astype("float32")
    pixels = {
        "nan": float_pixels[..., 0],
        "nan bands": np.where(np.isnan(float_pixels[..., :1]), np.nan, gradient_image).astype(
            "float32"
        ),
        "grey": gradient_image[..., 0],
        "cutout": np.dstack([gradient_image, np.uint8(255) * (gradient_image[..., 0] > 60)]),
        "translucent": np.dstack([gradient_image, gradient_image[..., 0]]),
    }.get(content, gradient_image)
    band_options = GRAY_OPTIONS | {"planarconfig": "contig"} if "bands" in content else {}
    uncompressed_path, compressed_path, decoded_path = (
        tmp_path / f"{index}.tif" for index in range(3)
    )
    tifffile.imwrite(uncompressed_path, pixels, **band_options)
    layouts = ["BLOCKYSIZE=32", "TILED=YES -co BLOCKXSIZE=48 -co BLOCKYSIZE=32"]
    layouts += [] if codec.endswith(("YCBCR", "WEBP")) else ["INTERLEAVE=BAND"]
    for layout in layouts:
        options = f"-co COMPRESS={codec} -co {layout}" + " -co PHOTOMETRIC=MINISBLACK" * bool(
            band_options
        )
        run_tool("gdal_translate", *options.split(), uncompressed_path, compressed_path)
        run_tool("gdal_translate", "-co", "INTERLEAVE=PIXEL", compressed_path, decoded_path)
        with io.open_file(compressed_path) as file:
            actual, expected = file.images[0].read(0), np.atleast_3d(tifffile.imread(decoded_path))
        visible_mask = expected[..., 3] > 0 if content == "cutout" else ...
        assert_allclose(actual[visible_mask], expected[visible_mask], atol=0, err_msg=layout)
        assert_array_equal(actual[..., 3:], expected[..., 3:])


@pytest.mark.parametrize("codec", ["png", "jpeg2000", "jpegxl", "jpegxr", "webp"])
def test_image_codecs_in_tiff_decode(tmp_path, gradient_image, read_channel_groups, codec):
    tifffile.imwrite(tmp_path / "a.tif", gradient_image, compression=codec, tile=(32, 32))
    assert_allclose(read_channel_groups(tmp_path / "a.tif")[0][0], gradient_image, atol=4)


@pytest.mark.parametrize(
    ("tag", "value", "message"),
    [
        ("Compression", 6, "OJPEG is not supported"),
        ("StripByteCounts", (9, 0, 0), "2 of its 3 strips"),
    ],
)
def test_unsupported_codec_and_missing_strips_are_rejected(
    tmp_path, gradient_image, tag, value, message
):
    tifffile.imwrite(tmp_path / "a.tif", gradient_image, compression="zlib", rowsperstrip=16)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages[0].tags[tag].overwrite(value)
    with pytest.raises(DenoiseError, match=message):
        io.open_file(tmp_path / "a.tif")


@pytest.mark.parametrize("name", [None, "b.png", "a.png"])
def test_world_file_and_sidecars_are_copied_to_the_output(
    tmp_path, gradient_image, rewrite_file, run_tool, name
):
    tifffile.imwrite(tmp_path / "a.tif", gradient_image)
    (tmp_path / "a.TFW").write_text("2\n0\n0\n-2\n101\n499\n")
    (tmp_path / "a.prj").write_text("a projection")
    (tmp_path / "a.tif.aux.xml").write_text(
        '<PAMDataset><Metadata><MDI key="A">b</MDI><MDI key="STATISTICS_MEAN">3</MDI></Metadata>'
        "</PAMDataset>"
    )
    output_path = rewrite_file(tmp_path / "a.tif", name).destination
    assert output_path.with_suffix(".prj").read_text() == "a projection"
    info = json.loads(run_tool("gdalinfo", "-json", output_path))
    assert info["geoTransform"] == [100, 2, 0, 500, 0, -2]
    assert (info["metadata"][""]["A"], "STATISTICS_MEAN" in info["metadata"][""]) == ("b", False)


def test_overwriting_an_existing_sidecar_requires_force(tmp_path, gradient_image, rewrite_file):
    tifffile.imwrite(tmp_path / "a.tif", gradient_image)
    (tmp_path / "a.tfw").write_text("ours")
    (tmp_path / "b.tfw").write_text("theirs")
    with pytest.raises(DenoiseError, match=r"b\.tfw exists"):
        rewrite_file(tmp_path / "a.tif", "b.tif")
    assert not (tmp_path / "b.tif").exists()


@pytest.fixture(params=["companion", "first file", "every file"])
def ome_set(request, tmp_path, make_random_samples):
    """Write one two-channel file per Z slice, and return the pixels (Z, C, Y, X).

    `request.param` says where the OME-XML is stored.
    """
    pixels = make_random_samples(2, 2, 6, 7)
    root_template = (
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">'
    )
    body = (
        '<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="7" SizeY="6" '
        'SizeZ="2" SizeC="2" SizeT="1"><Channel Name="a"/><Channel Name="b"/>'
        + "".join(
            f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="2">'
            f'<UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
            for z in range(2)
        )
        + "</Pixels></Image></OME>"
    )
    metadata_file, metadata_id = (
        ("z.companion.ome", 9) if request.param == "companion" else ("z0.ome.tif", 0)
    )
    (tmp_path / metadata_file).write_text(root_template.format(metadata_id) + body)
    binary_only_xml = (
        f'<BinaryOnly MetadataFile="{metadata_file}" UUID="urn:uuid:{metadata_id}"/></OME>'
    )
    for z in range(2):
        xml = root_template.format(z) + (
            body if request.param == "every file" or z == metadata_id else binary_only_xml
        )
        tifffile.imwrite(tmp_path / f"z{z}.ome.tif", pixels[z], description=xml, **GRAY_OPTIONS)
    return pixels


def test_ome_set_output_references_only_output_files(tmp_path, ome_set, rewrite_file):
    for z in range(2):
        output = rewrite_file(
            tmp_path / f"z{z}.ome.tif", change=lambda values: values + 0.5, dtype="float32"
        )
        assert output.file.images[0].axes == (("C", 2),)
    xml = tifffile.tiffcomment(output.destination)
    metadata_file = output.destination
    if reference_match := re.search(r'MetadataFile="(.*?)" UUID="(.*?)"', xml):
        metadata_file = tmp_path / reference_match[1]
        xml = (
            metadata_file.read_text()
            if metadata_file.suffix == ".ome"
            else tifffile.tiffcomment(metadata_file)
        )
        assert f'UUID="{reference_match[2]}"' in xml
    assert 'Type="float"' in xml
    with tifffile.TiffFile(
        output.destination if metadata_file.suffix == ".ome" else metadata_file, omexml=xml
    ) as tiff:
        assert_array_equal(tiff.asarray(), ome_set + 0.5)


def test_renamed_ome_set_member_is_self_contained(tmp_path, ome_set, rewrite_file):
    output_path = rewrite_file(
        tmp_path / "z1.ome.tif", "b.ome.tif", change=lambda values: values + 9
    ).destination
    with tifffile.TiffFile(output_path) as tiff:
        assert not re.search("FileName|MetadataFile", tiff.ome_metadata)
        assert '<Channel Name="b"' in tiff.ome_metadata
        assert (tiff.series[0].kind, tiff.series[0].axes) == ("ome", "CYX")
        assert_array_equal(tiff.asarray(), ome_set[1] + 9)


def test_renamed_ome_file_ignores_its_stale_file_name(tmp_path, make_random_samples, rewrite_file):
    xml = (
        '<OME><Image><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="7" SizeY="6" SizeZ="1" '
        'SizeC="2" SizeT="1"><TiffData><UUID FileName="old.tif">urn:uuid:1</UUID></TiffData>'
        "</Pixels></Image></OME>"
    )
    tifffile.imwrite(
        tmp_path / "a.tif", make_random_samples(2, 6, 7), description=xml, **GRAY_OPTIONS
    )
    output = rewrite_file(tmp_path / "a.tif", "b.tif")
    assert output.file.images[0].axes == (("C", 2),)
    assert 'FileName="b.tif"' in tifffile.tiffcomment(output.destination)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_imagej_signed_calibration_is_preserved(tmp_path, make_random_samples, rewrite_file, dtype):
    values = make_random_samples(3, 6, 7, dtype="int32") - 50
    metadata = {"axes": "ZYX", "cf": 0, "c0": -32768.0, "c1": 1.0, "min": 32700.0}
    tifffile.imwrite(
        tmp_path / "a.tif", (values + 32768).astype("u2"), imagej=True, metadata=metadata
    )
    with tifffile.TiffFile(rewrite_file(tmp_path / "a.tif", dtype=dtype).destination) as tiff:
        offset = tiff.imagej_metadata.get("c0", 0)
        assert (offset == 0) == (dtype == "float32")
        assert_array_equal(tiff.asarray() + offset, values)
        assert tiff.imagej_metadata["min"] + offset == -68


def test_imagej_rgb_becomes_composite_channels_in_float32(
    tmp_path, make_random_samples, rewrite_file
):
    pixels = make_random_samples(2, 6, 7, 3)
    tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, metadata={"axes": "ZYXS"})
    with tifffile.TiffFile(rewrite_file(tmp_path / "a.tif", dtype="float32").destination) as tiff:
        assert (tiff.series[0].axes, tiff.imagej_metadata["mode"]) == ("ZCYX", "composite")
        assert_array_equal(tiff.asarray(), np.moveaxis(pixels, 3, 1))


@pytest.mark.parametrize("dtype", ["int16", "uint16", "uint8"])
def test_fits_integer_conversion_preserves_physical_values(
    tmp_path, make_random_samples, rewrite_file, dtype
):
    flux = (make_random_samples(6, 7, dtype="float32") - 30) * 1e-5
    fits.writeto(tmp_path / "a.fits", flux, fits.Header({"BUNIT": "Jy/beam"}))
    output_path = rewrite_file(tmp_path / "a.fits", dtype=dtype).destination
    assert_allclose(fits.getdata(output_path), flux, atol=np.ptp(flux) / np.iinfo(dtype).max)


@pytest.mark.parametrize("hdu_class", [fits.ImageHDU, fits.CompImageHDU])
def test_fits_checksums_are_verified(tmp_path, make_random_samples, hdu_class):
    path = tmp_path / "a.fits"
    fits.HDUList([fits.PrimaryHDU(), hdu_class(make_random_samples(60, 70), name="SKY")]).writeto(
        path, checksum=True
    )
    data = bytearray(path.read_bytes())
    for content, expected_note_count in ((data, 0), (data.replace(b"'SKY", b"'SEA"), 1)):
        path.write_bytes(content)
        with io.open_file(path) as file:
            assert len(file.change_notes) == expected_note_count
    data[-2880] ^= 1
    path.write_bytes(data)
    with pytest.raises(DenoiseError, match="HDU 1 fails its checksum"):
        io.open_file(path)


def test_fits_spectral_axis_is_labeled_from_ctype(tmp_path, make_random_samples):
    fits.writeto(
        tmp_path / "a.fits", make_random_samples(4, 6, 7), fits.Header({"CTYPE3": "FREQ-LSR"})
    )
    with io.open_file(tmp_path / "a.fits") as file:
        assert file.images[0].axes == (("E", 4),)
