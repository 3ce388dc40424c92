"""An image's own errors are its noise map, and are updated to describe the result."""

import numpy as np
import pytest
from astropy import nddata
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from denoise import DenoiseWarning, denoise, denoise_file, denoise_files, denoise_with_report

# Interleaved exposures, whose pattern is too fine to measure.
SIGMAS = np.where(np.indices((192, 192))[1] % 6 < 3, 8.0, 24.0)


@pytest.fixture(scope="module")
def noisy(photograph):
    return np.random.default_rng(0).normal(photograph, SIGMAS).astype(np.float32)


@pytest.fixture(scope="module")
def expected(noisy):
    return denoise_with_report(noisy, sigma=SIGMAS, uncertainty=True, estimate=False)


def write_fits(path, **extensions):
    hdus = [fits.ImageHDU(data, name=name) for name, data in extensions.items()]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path, checksum=True)
    return path


def compute_coverage(path, clean, name="ERR", power=1):
    errors = fits.getdata(path, "SCI") - clean
    return np.mean(abs(errors) < 1.96 * fits.getdata(path, name) ** (1 / power))


@pytest.mark.parametrize(("name", "power"), [("ERR", 1), ("VAR", 2), ("IVAR", -2)])
def test_error_extension_is_used_and_updated(tmp_path, noisy, expected, name, power):
    report = denoise_file(write_fits(tmp_path / "a.fits", SCI=noisy, **{name: SIGMAS**power}))
    assert report.noise_source == "stated"
    with fits.open(report.output) as hdus:
        assert_allclose(hdus["SCI"].data, expected.image, atol=0.5)
        assert_allclose(hdus[name].data ** (1 / power), expected.uncertainty, rtol=0.05)
        assert hdus[name].verify_checksum() == 1


@pytest.mark.parametrize(("name", "power", "scale"), [("WHT", -2, 1000), ("ERR", 1, 5)])
def test_level_of_weights_or_of_wrong_errors_is_measured(
    tmp_path, photograph, noisy, expected, name, power, scale
):
    path = write_fits(tmp_path / "a.fits", SCI=noisy, **{name: scale * SIGMAS**power})
    output = denoise_file(path).output
    assert np.std(fits.getdata(output) - photograph) < 1.05 * np.std(expected.image - photograph)
    assert 0.9 < compute_coverage(output, photograph, name, power) < 0.98


def test_correlation_of_resampled_image_is_measured(tmp_path, photograph):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 30, (192, 192)), 0.7)
    path = write_fits(tmp_path / "a.fits", SCI=photograph + noise, ERR=np.full((192, 192), 30.0))
    output = denoise_file(path).output
    assert np.std(fits.getdata(output) - photograph) < 0.75 * noise.std()
    assert 0.88 < compute_coverage(output, photograph) < 0.99


def test_other_extensions_follow_and_flagged_pixels_keep_their_error(tmp_path, photograph, noisy):
    flags = np.zeros(noisy.shape, np.int16)
    flags[50:53, 60:70] = 4
    path = write_fits(
        tmp_path / "a.fits",
        ERR=SIGMAS.astype(np.int16),  # before its image, and unable to hold the result's error
        SCI=noisy,
        DQ=flags,
        VAR_POISSON=0.25 * SIGMAS**2,
    )
    output = denoise_file(path).output
    errors = fits.getdata(output, "ERR")
    assert 0.9 < compute_coverage(output, photograph) < 0.98
    assert_allclose(fits.getdata(output, "VAR_POISSON"), 0.25 * errors**2, rtol=1e-5)
    assert_array_equal(errors[flags > 0], SIGMAS[flags > 0])
    assert_array_equal(fits.getdata(output, "SCI")[flags > 0], noisy[flags > 0])


def test_empty_error_extension_is_ignored(tmp_path, noisy):
    report = denoise_file(write_fits(tmp_path / "a.fits", SCI=noisy, ERR=0 * noisy))
    assert_array_equal(fits.getdata(report.output, "SCI"), denoise(noisy))
    assert not fits.getdata(report.output, "ERR").any()


def test_stated_noise_overrides_the_extension(tmp_path, photograph):
    noisy = np.random.default_rng(0).normal(photograph, 20)
    output = denoise_file(write_fits(tmp_path / "a.fits", SCI=noisy, ERR=SIGMAS), sigma=20).output
    assert_array_equal(fits.getdata(output, "SCI"), denoise(noisy, sigma=20))
    assert 0.9 < compute_coverage(output, photograph) < 0.98


def test_each_file_of_a_sequence_has_its_own_errors(tmp_path, photograph):
    rng, clean = np.random.default_rng(0), photograph[:96, :96]
    paths = [
        write_fits(tmp_path / f"{index}.fits", SCI=rng.normal(clean, sigmas), ERR=sigmas)
        for index, sigmas in enumerate(
            np.multiply.outer([1, 1.5, 1, 2], 8 + np.indices(clean.shape)[1] / 12)
        )
    ]
    for report in denoise_files(paths, frames="joint"):
        assert report.joint_axes == "T"
        assert 0.88 < compute_coverage(report.output, clean) < 0.99


@pytest.mark.parametrize(
    ("error_class", "power"),
    [(nddata.StdDevUncertainty, 1), (nddata.VarianceUncertainty, 2), (nddata.InverseVariance, -2)],
)
def test_ccddata_uncertainty_is_used_and_updated(tmp_path, noisy, expected, error_class, power):
    image = nddata.CCDData(noisy, unit="adu", uncertainty=error_class(SIGMAS**power))
    image.write(tmp_path / "a.fits")
    for result in (denoise(image), nddata.CCDData.read(denoise_file(tmp_path / "a.fits").output)):
        assert type(result.uncertainty) is error_class
        assert_allclose(result.data, expected.image, atol=0.5)
        assert_allclose(result.uncertainty.array ** (1 / power), expected.uncertainty, rtol=0.05)


def test_uncertainty_of_unknown_type_is_dropped_with_a_warning(noisy):
    with pytest.warns(DenoiseWarning, match="unknown type"):
        result = denoise(nddata.NDData(noisy, uncertainty=nddata.UnknownUncertainty(SIGMAS)))
    assert result.uncertainty is None
