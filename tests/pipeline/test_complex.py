"""Complex images and series, from arrays and from NIfTI."""

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from denoise import DenoiseError, denoise, denoise_file, denoise_with_report

pytestmark = pytest.mark.filterwarnings("ignore::denoise.DenoiseWarning")
SIDE = 48


def make_field(seed, shape=(SIDE, SIDE), width=3):
    noise = np.random.default_rng(seed).standard_normal(shape)
    field = ndimage.gaussian_filter(noise, width, axes=(-2, -1))
    return field / field.std()


def add_noise(clean, sigma=1):
    real, imaginary = sigma * np.random.default_rng(0).standard_normal((2, *clean.shape))
    return (clean + real + 1j * imaginary).astype(np.complex64)


def compute_rms(values):
    """Return the root mean square of each part."""
    return np.sqrt(np.mean(abs(values) ** 2) / 2)


def make_image():
    phase = make_field(2, width=10) + 1.3 * np.arange(SIDE)
    return (6 + 3 * np.sign(make_field(1))) * np.exp(1j * phase)


def make_series():
    """Return decays to below the noise, with another smooth phase in each slice of each echo."""
    shape = (12, 4, SIDE, SIDE)
    rates = 0.3 + 0.03 * make_field(3, shape[1:])
    magnitudes = (15 + 3 * make_field(4, shape[1:], 1)) * np.exp(
        -np.multiply.outer(range(12), rates)
    )
    return magnitudes * np.exp(1j * make_field(5, shape, 12))


@pytest.mark.parametrize("keywords", [{}, {"sigma": 1}, {"sigma": np.ones((SIDE, SIDE))}])
def test_image_with_a_phase_ramp_is_denoised(keywords):
    clean = make_image()
    output = denoise_with_report(add_noise(clean), reference=clean, **keywords)
    result, report = output.image, output.report
    assert result.dtype == np.complex64
    assert compute_rms(result - clean) < 0.5
    assert report.psnr - report.score.before > 6


def test_uncertainty_covers_each_selected_part():
    clean, mask = make_image(), np.tri(SIDE, k=-9, dtype=bool)
    result = denoise_with_report(add_noise(clean), sigma=1, mask=mask, uncertainty=True)
    errors, stds = (
        values[mask].astype(complex).view(float)
        for values in (result.image - clean, result.uncertainty)
    )
    assert np.mean(abs(errors) < 1.96 * stds) == pytest.approx(0.93, abs=0.06)
    assert np.isnan(result.uncertainty[~mask]).all()


def test_result_follows_a_global_phase():
    noisy, phasor = add_noise(make_image()).astype(complex), np.exp(0.7j)
    assert_allclose(denoise(noisy * phasor, sigma=1), denoise(noisy, sigma=1) * phasor, atol=0.02)


def test_series_has_no_noise_floor():
    clean = make_series()
    noisy = add_noise(clean)
    output = denoise_with_report(noisy, axes="TZYX")
    result, report = output.image, output.report
    assert report.method == "projection"
    assert not any("Rician" in note or "texture" in note for note in report.notes)
    assert compute_rms(result - clean) < 0.45
    noisy_bias, bias = (
        abs(series[-1]).mean() - abs(clean[-1]).mean() for series in (noisy, result)
    )
    assert noisy_bias > 0.6
    assert abs(bias) < 0.15


def test_series_with_a_rough_static_phase_is_denoised():
    clean = abs(make_series()) * np.exp(2j * np.pi * np.random.default_rng(1).random((SIDE, SIDE)))
    assert compute_rms(denoise(add_noise(clean), axes="TZYX") - clean) < 0.55


def test_missing_and_unselected_samples_are_exact():
    noisy, mask = add_noise(make_image()), np.tri(SIDE, dtype=bool)
    noisy[30, 5], noisy[40, 9] = complex(np.nan, 2), complex(1, np.inf)
    result = denoise(noisy, sigma=1, mask=mask)
    is_kept = ~mask | ~np.isfinite(noisy)
    assert_array_equal(result[is_kept].view(np.float32), noisy[is_kept].view(np.float32))
    assert compute_rms((result - make_image())[~is_kept]) < 0.5
    with pytest.raises(DenoiseError, match="`sigma` has dtype complex"):
        denoise(noisy, sigma=noisy)


@pytest.mark.parametrize("dtype", ["<c8", ">c16"])
def test_nifti_stays_complex(tmp_path, dtype):
    clean = make_series()
    header = nibabel.Nifti1Header(endianness=dtype[0])
    header.set_data_dtype(dtype)
    nibabel.save(nibabel.Nifti1Image(add_noise(clean).T, np.eye(4), header), tmp_path / "a.nii")
    report = denoise_file(tmp_path / "a.nii", tmp_path / "b.nii", residual=tmp_path / "r.nii")
    assert report.method == "projection"
    result, residual = (
        np.asarray(nibabel.load(tmp_path / f"{name}.nii").dataobj).T for name in "br"
    )
    assert result.dtype == dtype
    assert compute_rms(result - clean) < 0.45
    assert_allclose(result + residual, add_noise(clean), atol=1e-4)
    denoise_file(tmp_path / "a.nii", tmp_path / "b.npy")
    assert_array_equal(np.load(tmp_path / "b.npy"), result)
    with pytest.raises(DenoiseError, match="complex samples need floats"):
        denoise_file(tmp_path / "a.nii", tmp_path / "c.nii", dtype="int16")


@pytest.mark.parametrize(
    ("dtype", "order", "shape", "axes"),
    [
        ("<c8", "C", (SIDE, SIDE), None),
        (">c16", "F", (SIDE, SIDE), None),
        ("<c8", "C", (SIDE, SIDE, 3), "YXS"),
        ("<c8", "C", (2, SIDE, SIDE), "CYX"),
        ("<c16", "C", (3, SIDE, SIDE, 2), "TYXC"),
        ("<c8", "F", (6, 2, SIDE, SIDE), "TZYX"),
    ],
)
def test_npy_file_gives_the_result_of_its_array(tmp_path, dtype, order, shape, axes):
    image_shape = [length if length == SIDE else 1 for length in shape]
    clean = np.broadcast_to(make_image().reshape(image_shape), shape)
    noisy = np.array(add_noise(clean), dtype, order=order)
    paths = {name: tmp_path / f"{name}.npy" for name in ("residual", "uncertainty")}
    np.save(tmp_path / "a.npy", noisy)
    denoise_file(tmp_path / "a.npy", tmp_path / "b.npy", axes=axes, sigma=1, **paths)
    result = np.load(tmp_path / "b.npy")
    assert result.dtype == dtype
    assert compute_rms(result - clean) < 0.7
    assert_allclose(result, denoise(noisy, axes=axes, sigma=1), atol=1e-4)
    assert_allclose(result + np.load(paths["residual"]), noisy, atol=1e-4)
    assert np.load(paths["uncertainty"]).shape == shape


def test_npy_file_is_refused_as_a_mask_and_as_integers(tmp_path):
    np.save(path := tmp_path / "a.npy", add_noise(make_image()))
    with pytest.raises(DenoiseError, match="two axes of real numbers"):
        denoise_file(path, tmp_path / "b.npy", mask=path)
    with pytest.raises(DenoiseError, match="complex samples need floats"):
        denoise_file(path, tmp_path / "b.npy", dtype="int16")
