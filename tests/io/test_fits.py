import numpy as np
import pytest
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal

from denoise import DenoiseError, io


def brighten_values(values):
    return values + 20


@pytest.fixture
def fits_path(tmp_path):
    return tmp_path / "a.fits"


def test_only_science_images_are_modified(fits_path, make_random_samples, rewrite_file):
    names = ["SCI", "ERR", "DQ", "VAR_POISSON", "SCI"]
    images = [
        fits.ImageHDU(make_random_samples(6, 7, dtype="float32"), name=name) for name in names
    ]
    images[2].data[:] = 0  # no pixel is flagged
    images[0].header["EXPTIME"] = (30.0, "seconds")
    table = fits.BinTableHDU.from_columns([fits.Column("flux", "PE()", array=[[1], [2, 3]])])
    fits.HDUList([fits.PrimaryHDU(), *images, table]).writeto(fits_path, checksum=True)
    output_path = rewrite_file(fits_path, change=brighten_values).destination
    with fits.open(fits_path) as input_hdus, fits.open(output_path) as output_hdus:
        for input_hdu, output_hdu in zip(input_hdus, output_hdus, strict=True):
            if input_hdu.name == "SCI":
                assert_array_equal(output_hdu.data, input_hdu.data + 20)
                assert output_hdu.header["HISTORY"][0] == "test history"
            assert output_hdu.verify_checksum() == output_hdu.verify_datasum() == 1
        assert (
            output_hdus[1].header.cards["EXPTIME"].image
            == input_hdus[1].header.cards["EXPTIME"].image
        )


@pytest.mark.parametrize("name", ["MASK", "UNCERT", "WHT", "IVAR", "CCD1.ERR", "VARIANCE"])
def test_ancillary_images_are_detected_by_extension_name(
    fits_path, make_random_samples, read_channel_groups, name
):
    extensions = [fits.ImageHDU(make_random_samples(6, 7), name=label) for label in (name, "CCD2")]
    fits.HDUList([fits.PrimaryHDU(make_random_samples(6, 7)), *extensions]).writeto(fits_path)
    assert_array_equal(read_channel_groups(fits_path)[1].squeeze(), extensions[1].data)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_scaled_integers_are_denoised_in_physical_units(
    fits_path, rewrite_file, read_channel_groups, dtype
):
    image = fits.PrimaryHDU(np.array([[-99, 0, 10]], "int16"))
    image.header.update(BSCALE=0.5, BZERO=100, BLANK=-99)
    image.writeto(fits_path)
    assert_array_equal(read_channel_groups(fits_path)[0].ravel(), [np.nan, 100, 105])
    output_path = rewrite_file(
        fits_path, change=lambda values: values + 0.4, dtype=dtype
    ).destination
    assert fits.getval(output_path, "BITPIX") == (-32 if dtype else 16)
    assert_allclose(
        fits.getdata(output_path), [[np.nan, *np.add([100, 105], 0.4 if dtype else 0.5)]]
    )


@pytest.mark.parametrize("name", ["b.fits", "b.fits.gz"])
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_checksums_of_tiles_are_renewed(fits_path, make_random_samples, rewrite_file, name, dtype):
    image = fits.CompImageHDU(make_random_samples(20, 30, dtype="int16"))
    fits.HDUList([fits.PrimaryHDU(), image]).writeto(fits_path, checksum=True)
    output_path = rewrite_file(fits_path, name, change=brighten_values, dtype=dtype).destination
    with fits.open(output_path, disable_image_compression=True) as hdus:
        assert hdus[1].verify_checksum() == hdus[1].verify_datasum() == 1


def test_quantized_tiles_are_rewritten_losslessly(fits_path, rewrite_file):
    sky = np.random.default_rng(0).normal(100, 5, (20, 30)).astype("float32")
    sky[3, 4] = np.nan
    fits.HDUList([fits.PrimaryHDU(), fits.CompImageHDU(sky, name="SKY")]).writeto(fits_path)
    output = rewrite_file(fits_path, change=lambda values: values / 4)
    assert "lossless" in output.notes[0]
    with fits.open(output.destination) as output_hdus:
        assert isinstance(output_hdus["SKY"], fits.CompImageHDU)
        assert_array_equal(output_hdus["SKY"].data, fits.getdata(fits_path) / 4)


def test_data_range_cards_are_updated_and_sensor_limits_are_preserved(fits_path, rewrite_file):
    fits.writeto(
        fits_path, np.array([[3, 9]], "int16"), fits.Header({"DATAMIN": 3, "DATAMAX": 4095})
    )
    header = fits.getheader(rewrite_file(fits_path, change=brighten_values).destination)
    assert (header["DATAMIN"], header["DATAMAX"]) == (23, 4095)


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyUserWarning")
def test_nonstandard_cards_are_preserved(fits_path, make_random_samples, rewrite_file):
    nonstandard_cards = [
        b"OBSERVER= 'J\xe9r\xf4me'",
        b"lower   = 3",
        b"SKEW    = 1.2, 3",
        b"COMMENT a\tb \x01",
    ]
    cards = b"".join(card.ljust(80) for card in nonstandard_cards)
    fits.writeto(fits_path, make_random_samples(6, 7))
    fits_path.write_bytes(
        fits_path.read_bytes().replace(b"END".ljust(80 + len(cards)), cards + b"END".ljust(80))
    )
    output_path = rewrite_file(fits_path).destination
    assert cards in output_path.read_bytes()
    assert_array_equal(fits.getdata(output_path), fits.getdata(fits_path))


def test_file_without_image_is_rejected(fits_path, make_random_samples):
    fits.writeto(fits_path, make_random_samples(9))
    with pytest.raises(DenoiseError, match="no image of two or more axes"):
        io.open_file(fits_path)


def test_pixels_flagged_in_dq_are_unchanged(tmp_path, make_random_samples, rewrite_file):
    pixels, flags = make_random_samples(2, 6, 7, dtype="float32"), np.zeros((2, 6, 7), "uint16")
    flags[0, 1, 2] = flags[1, 3, 4] = 4
    units = [
        fits.ImageHDU(planes[index], name=name, ver=index + 1)
        for index in range(2)
        for name, planes in (("SCI", pixels), ("ERR", pixels), ("DQ", flags))
    ]
    fits.HDUList([fits.PrimaryHDU(), *units]).writeto(tmp_path / "a.fits")
    output = rewrite_file(tmp_path / "a.fits", change=lambda values: values + 1)
    result = [fits.getdata(output.destination, "SCI", version) for version in (1, 2)]
    assert_array_equal(result, pixels + (flags == 0))
    assert any(note.startswith("ERR now describes") for note in output.notes)
