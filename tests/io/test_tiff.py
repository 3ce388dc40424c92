import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from denoise import DenoiseError, io
from denoise.io.formats.tiff import writer

GRAY_OPTIONS = {"photometric": "minisblack"}


def brighten_values(values):
    return values + 20


@pytest.fixture
def tiff_path(tmp_path):
    return tmp_path / "a.tif"


def test_three_gray_pages_are_read_as_frames(tiff_path, make_random_samples, read_channel_groups):
    pixels = make_random_samples(3, 6, 7)
    tifffile.imwrite(tiff_path, pixels, **GRAY_OPTIONS, metadata=None)
    (frames,) = read_channel_groups(tiff_path)
    assert_array_equal(frames[..., 0], pixels)


@pytest.mark.parametrize("truncate", [False, True])
def test_imagej_channels_are_separate_groups_and_calibration_is_preserved(
    tiff_path, make_random_samples, rewrite_file, read_channel_groups, truncate
):
    pixels = make_random_samples(2, 4, 3, 6, 7, dtype="uint16")
    metadata = {"axes": "TZCYX", "unit": "um", "spacing": 0.5, "Info": "objective"}
    tifffile.imwrite(
        tiff_path, pixels, imagej=True, metadata=metadata, resolution=(2.5, 4), truncate=truncate
    )
    assert_array_equal(read_channel_groups(tiff_path)[1].reshape(2, 4, 6, 7), pixels[:, :, 1])
    output = rewrite_file(tiff_path, change=brighten_values)
    assert output.file.images[0].axes == (("T", 2), ("Z", 4), ("C", 3))
    with (
        tifffile.TiffFile(tiff_path) as input_tiff,
        tifffile.TiffFile(output.destination) as output_tiff,
    ):
        assert output_tiff.imagej_metadata == input_tiff.imagej_metadata
        assert output_tiff.pages[0].resolution == (2.5, 4)
    assert_array_equal(tifffile.memmap(output.destination, mode="r"), pixels + 20)  # contiguous


@pytest.mark.parametrize("imagej", [False, True])
def test_stack_above_classic_size_limit_is_readable(
    tiff_path, make_random_samples, rewrite_file, monkeypatch, imagej
):
    pixels = make_random_samples(5, 6, 7)
    tifffile.imwrite(tiff_path, pixels, imagej=imagej)
    monkeypatch.setattr(writer, "MAX_CLASSIC_BYTES", 100)
    with tifffile.TiffFile(rewrite_file(tiff_path).destination) as output_tiff:
        assert (output_tiff.is_bigtiff, len(output_tiff.pages)) == (
            (False, 1) if imagej else (True, 5)
        )
        assert_array_equal(output_tiff.asarray(), pixels)


def test_imagej_lookup_table_is_not_applied_to_intensities(
    tiff_path, make_random_samples, rewrite_file
):
    pixels, green_colormap = (
        make_random_samples(6, 7),
        np.outer([0, 256, 0], range(256)).astype("uint16"),
    )
    tifffile.imwrite(tiff_path, pixels, imagej=True, colormap=green_colormap)
    with tifffile.TiffFile(
        rewrite_file(tiff_path, change=brighten_values).destination
    ) as output_tiff:
        assert_array_equal(output_tiff.asarray(), pixels + 20)
        assert_array_equal(output_tiff.pages[0].colormap, green_colormap)


def test_ome_series_are_preserved_and_pixel_type_is_updated(
    tmp_path, make_random_samples, rewrite_file
):
    ome_path, cells, label = (
        tmp_path / "a.ome.tif",
        make_random_samples(2, 3, 32, 32),
        make_random_samples(6, 7, 3),
    )
    with tifffile.TiffWriter(ome_path) as tiff:
        tiff.write(
            cells, **GRAY_OPTIONS, subifds=1, metadata={"axes": "CZYX", "PhysicalSizeX": 0.3}
        )
        tiff.write(cells[..., ::2, ::2], **GRAY_OPTIONS, subfiletype=1)
        tiff.write(label)
    output = rewrite_file(ome_path, dtype="float32", change=lambda values: values + 0.25)
    assert output.destination.name == "a_denoised.ome.tif"
    assert "reduced-size pages dropped" in output.notes
    with tifffile.TiffFile(output.destination) as output_tiff:
        assert 'PhysicalSizeX="0.3"' in output_tiff.ome_metadata
        assert output_tiff.ome_metadata.count('Type="float"') == 2
        assert [series.axes for series in output_tiff.series] == ["CZYX", "YXS"]
        assert_array_equal(output_tiff.series[0].asarray(), cells + 0.25)


def test_ome_set_member_references_denoised_files(tmp_path, make_random_samples, rewrite_file):
    tiff_data_xml = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="2">'
        f'<UUID FileName="c{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c in range(2)
    )
    pixels = make_random_samples(2, 2, 6, 7)
    for c in range(2):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{c}"><Image><Pixels DimensionOrder="XYZCT" '
            f'Type="uint8" SizeX="7" SizeY="6" SizeZ="2" SizeC="2" SizeT="1">'
            f"{tiff_data_xml}</Pixels></Image></OME>"
        )
        tifffile.imwrite(tmp_path / f"c{c}.ome.tif", pixels[c], description=xml, metadata=None)
    for c in range(2):
        rewrite_file(tmp_path / f"c{c}.ome.tif", change=brighten_values)
    assert_array_equal(tifffile.imread(tmp_path / "c0_denoised.ome.tif"), pixels + 20)


def test_appended_frames_are_read_as_one_stack(tiff_path, make_random_samples, rewrite_file):
    pixels = make_random_samples(4, 6, 7)
    for frame in pixels:
        tifffile.imwrite(tiff_path, frame, append=True)
    output = rewrite_file(tiff_path, change=brighten_values)
    assert [(image.plane_count, *image.plane_shape) for image in output.file.images] == [
        (4, 6, 7, 1)
    ]
    with tifffile.TiffFile(output.destination) as output_tiff:
        assert_array_equal([series.asarray() for series in output_tiff.series], pixels + 20)


def test_page_tags_and_order_are_preserved(tiff_path, make_random_samples, rewrite_file):
    pages = [
        make_random_samples(6, 7),
        make_random_samples(6, 7),
        make_random_samples(3, 4, 3),
        make_random_samples(6, 7),
        make_random_samples(5, 5) > 50,
    ]
    with tifffile.TiffWriter(tiff_path) as tiff:
        for page_index, page in enumerate(pages):
            tiff.write(page, description=f"page {page_index}", metadata=None)
    with tifffile.TiffFile(
        rewrite_file(tiff_path, change=brighten_values).destination
    ) as output_tiff:
        for page_index, (page, input_pixels) in enumerate(
            zip(output_tiff.pages, pages, strict=True)
        ):
            assert page.description == f"page {page_index}"
            assert_array_equal(
                page.asarray(), input_pixels if input_pixels.dtype == bool else input_pixels + 20
            )


def test_geotiff_tags_mask_and_no_data_are_preserved(
    tiff_path, make_random_samples, rewrite_file, read_channel_groups
):
    pixels, mask = make_random_samples(6, 7, dtype="int16"), np.ones((6, 7), bool)
    pixels[0], mask[1] = -9999, False
    gdal_metadata = (
        '<GDALMetadata><Item name="STATISTICS_MEAN">3</Item><Item name="A">b</Item></GDALMetadata>'
    )
    tags = [
        (33550, "d", 3, (30.0, 30.0, 0.0)),
        (42113, "s", 0, "-9999"),
        (42112, "s", 0, gdal_metadata),
    ]
    with tifffile.TiffWriter(tiff_path) as tiff:
        tiff.write(pixels, extratags=tags, metadata=None)
        tiff.write(mask, subfiletype=4, metadata=None)
        tiff.write(pixels[::2, ::2], subfiletype=1, metadata=None)
    assert_array_equal(
        np.isnan(read_channel_groups(tiff_path)[0]).any(axis=(0, 2, 3)), [1, 1, 0, 0, 0, 0]
    )
    pixels[2:] += 20
    with tifffile.TiffFile(
        rewrite_file(tiff_path, change=brighten_values).destination
    ) as output_tiff:
        image_page, mask_page = output_tiff.pages
        assert_array_equal(image_page.asarray(), pixels)
        assert_array_equal(mask_page.asarray(), mask)
        assert (image_page.tags[33550].value, image_page.nodata) == ((30, 30, 0), -9999)
        assert (
            image_page.tags[42112].value == '<GDALMetadata><Item name="A">b</Item></GDALMetadata>'
        )


def test_min_is_white_is_denoised_as_intensity(
    tiff_path, make_random_samples, rewrite_file, read_channel_groups
):
    stored_samples = make_random_samples(6, 7) + 20
    tifffile.imwrite(tiff_path, stored_samples, photometric="miniswhite")
    assert_array_equal(read_channel_groups(tiff_path)[0].squeeze(), 255 - stored_samples)
    with tifffile.TiffFile(
        rewrite_file(tiff_path, change=brighten_values).destination
    ) as output_tiff:
        assert output_tiff.pages[0].photometric == tifffile.PHOTOMETRIC.MINISWHITE
        assert_array_equal(output_tiff.asarray(), stored_samples - 20)


def test_lab_chroma_is_continuous_across_zero(tiff_path, rewrite_file, read_channel_groups):
    lab = np.array([[[90, -1, 1], [90, 0, 0]]], "int8")
    tifffile.imwrite(tiff_path, lab.view("uint8"), photometric="cielab")
    assert [list(channel.ravel()) for channel in read_channel_groups(tiff_path)] == [
        [90, 90],
        [127, 128],
        [129, 128],
    ]
    output_path = rewrite_file(tiff_path, change=brighten_values).destination
    assert_array_equal(tifffile.imread(output_path).view("int8"), lab + 20)


@pytest.mark.parametrize("byte_order", "<>")
def test_12_bit_depth_is_preserved(tiff_path, rewrite_file, byte_order):
    packed_strips = iter([bytes([0x00, 0x1F, 0xFA])])  # 1 and 4090
    tifffile.imwrite(
        tiff_path,
        packed_strips,
        shape=(1, 2),
        dtype="uint16",
        bitspersample=12,
        byteorder=byte_order,
    )
    output = rewrite_file(tiff_path, change=brighten_values)
    assert output.file.images[0].encoding.peak == 4095
    with tifffile.TiffFile(output.destination) as output_tiff:
        assert output_tiff.pages[0].bitspersample == 12
        assert_array_equal(output_tiff.asarray(), [[21, 4095]])


def test_premultiplied_color_is_clipped_to_alpha(tiff_path, rewrite_file):
    tifffile.imwrite(
        tiff_path, np.array([[[10, 45, 50, 51]]], "uint8"), extrasamples=["assocalpha"]
    )
    assert_array_equal(
        tifffile.imread(rewrite_file(tiff_path, change=brighten_values).destination),
        [[[30, 51, 51, 51]]],
    )
    assert_array_equal(
        np.load(rewrite_file(tiff_path, "b.npy").destination), [[[50, 225, 250, 51]]]
    )


def test_jpeg_compression_is_not_applied_twice(tiff_path, make_random_samples, rewrite_file):
    tifffile.imwrite(tiff_path, make_random_samples(16, 16, 3), compression="jpeg")
    assert_array_equal(
        tifffile.imread(rewrite_file(tiff_path).destination), tifffile.imread(tiff_path)
    )


def test_raw_file_preview_is_not_read_as_the_image(tiff_path, make_random_samples):
    with tifffile.TiffWriter(tiff_path) as tiff:
        tiff.write(make_random_samples(6, 7, 3), subfiletype=1, subifds=1)
        tiff.write(make_random_samples(24, 28, dtype="uint16"), photometric="cfa")
    with pytest.raises(DenoiseError, match="names no camera"):
        io.open_file(tiff_path)


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"bigtiff": True}])
def test_tvips_header_follows_its_pointer(tiff_path, make_random_samples, rewrite_file, options):
    header = np.zeros(1, [*tifffile.TIFF.TVIPS_HEADER_V1, ("V2", tifffile.TIFF.TVIPS_HEADER_V2)])
    header["Version"], header["V2"]["Magic"], header["V2"]["PixelSizeX"] = 2, 0xAAAAAAAA, 0.25
    placeholder = b"\xfe\xca\xfe\xca"
    pointer_tag = (37706, "I", 1, int.from_bytes(placeholder, "little"))
    tifffile.imwrite(tiff_path, make_random_samples(6, 7), extratags=[pointer_tag], **options)
    content = tiff_path.read_bytes()
    tiff_path.write_bytes(
        content.replace(placeholder, len(content).to_bytes(4, "little")) + header.tobytes()
    )
    with tifffile.TiffFile(rewrite_file(tiff_path).destination) as tiff:
        assert tiff.tvips_metadata["PixelSizeX"] == 0.25


def test_tags_dropped_from_a_later_page_are_reported(tiff_path, make_random_samples, rewrite_file):
    with tifffile.TiffWriter(tiff_path) as tiff:
        tiff.write(make_random_samples(6, 7, 3), metadata=None)
        tiff.write(make_random_samples(6, 7), metadata=None, extratags=[(33560, "I", 1, 8)])
    assert any("Olympus SIS" in note for note in rewrite_file(tiff_path).notes)


@pytest.mark.parametrize("band_count", [1, 3])
def test_external_gdal_mask_is_applied_and_copied(
    tiff_path, make_random_samples, rewrite_file, band_count
):
    pixels = make_random_samples(6, 7, 3)
    mask = 255 * (make_random_samples(band_count, 6, 7) > 50).astype("uint8")
    mask_path = tiff_path.with_name("a.tif.msk")
    tifffile.imwrite(tiff_path, pixels)
    planar_options = {"planarconfig": "separate"} if band_count > 1 else {}
    tifffile.imwrite(mask_path, mask, **GRAY_OPTIONS, **planar_options)
    output_path = rewrite_file(tiff_path, change=brighten_values).destination
    assert_array_equal(tifffile.imread(output_path), pixels + 20 * (np.dstack(mask) > 0))
    assert tiff_path.with_name("a_denoised.tif.msk").read_bytes() == mask_path.read_bytes()


def test_external_gdal_mask_of_another_size_is_refused(tiff_path, make_random_samples):
    tifffile.imwrite(tiff_path, make_random_samples(6, 7))
    tifffile.imwrite(tiff_path.with_name("a.tif.msk"), make_random_samples(5, 7))
    with pytest.raises(DenoiseError, match=r"a\.tif\.msk has shape"):
        io.open_file(tiff_path)


@pytest.mark.parametrize("element", ["xmp:Thumbnails", "xmp:Label"])
def test_dropped_xmp_preview_is_reported(tiff_path, make_random_samples, rewrite_file, element):
    xmp = f"<x:xmpmeta><{element}>data</{element}></x:xmpmeta>".encode()
    tifffile.imwrite(tiff_path, make_random_samples(6, 7), extratags=[(700, "B", len(xmp), xmp)])
    is_reported = any("preview" in note for note in rewrite_file(tiff_path).notes)
    assert is_reported == (element == "xmp:Thumbnails")
