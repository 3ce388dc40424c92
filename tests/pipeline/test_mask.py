"""`mask`: the selected pixels are denoised, and all others are returned exactly."""

import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile
from numpy.testing import assert_array_equal

from denoise import DenoiseError, denoise, denoise_file, denoise_files

pytestmark = pytest.mark.filterwarnings("ignore::denoise.DenoiseWarning")
OPTIONS = {"sigma": 10, "effort": "fast"}
DISC = np.hypot(*np.indices((40, 52)) - np.array([23, 31])[:, None, None]) < 12


def make_noisy(*shape):
    return np.random.default_rng(0).normal(120, 10, shape).round().astype(np.uint8)


def check_result(result, noisy, is_selected):
    is_selected = np.broadcast_to(is_selected, noisy.shape)
    assert_array_equal(result[~is_selected], noisy[~is_selected])
    assert result[is_selected].std() < 6


@pytest.mark.parametrize(
    ("shape", "keywords", "index"),
    [
        ((40, 52), {}, np.s_[:]),
        ((40, 52), {"mosaic": "RGGB"}, np.s_[:]),
        ((40, 52), {"method": "sure"}, np.s_[:]),
        ((40, 52, 3), {}, np.s_[..., None]),
        ((3, 40, 2, 52), {"axes": "TYCX"}, np.s_[:, None]),
    ],
)
def test_plane_mask_applies_to_every_layout(shape, keywords, index):
    noisy = make_noisy(*shape)
    check_result(denoise(noisy, mask=DISC, **OPTIONS, **keywords), noisy, DISC[index])


def test_volume_mask_applies_to_all_repeats():
    noisy, mask = make_noisy(40, 52, 5, 30), DISC[..., None] & (np.arange(5) > 1)
    check_result(denoise(noisy, axes="YXZT", frames="repeats", mask=mask), noisy, mask[..., None])


def test_lazy_result_is_masked():
    dask_array, noisy = pytest.importorskip("dask.array"), make_noisy(2, 40, 52).astype(np.float32)
    lazy_input = dask_array.from_array(noisy, 20)
    result = denoise(lazy_input, axes="TYX", mask=DISC, **OPTIONS)
    assert result.chunks == lazy_input.chunks
    check_result(result.compute(), noisy, DISC)
    assert_array_equal(lazy_input.compute(), noisy)


@pytest.mark.parametrize(("mask", "message"), [(DISC.T, "has shape"), (0 * DISC, "no pixel")])
def test_unusable_mask_is_refused(tmp_path, mask, message):
    with pytest.raises(DenoiseError, match=message):
        denoise(make_noisy(40, 52), mask=mask)
    np.save(tmp_path / "a.npy", make_noisy(40, 52))
    np.save(tmp_path / "mask.npy", mask)
    with pytest.raises(DenoiseError, match="`mask`"):
        denoise_file(tmp_path / "a.npy", mask=tmp_path / "mask.npy")


def test_bilevel_mask_follows_the_displayed_orientation(tmp_path):
    noisy, exif = make_noisy(40, 52, 3), PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(noisy).save(tmp_path / "a.png", exif=exif)
    PIL.Image.fromarray(np.rot90(DISC, -1).copy()).save(tmp_path / "mask.png")
    paths = {"mask": tmp_path / "mask.png", "html": tmp_path / "page.html"}
    report = denoise_file(tmp_path / "a.png", **paths, **OPTIONS)
    check_result(np.asarray(PIL.Image.open(report.output)), noisy, DISC[..., None])
    report = denoise_file(tmp_path / "a.png", mask=paths["mask"], crop="30x40+2+10", **OPTIONS)
    window = np.s_[8:38, 10:50]
    check_result(np.asarray(PIL.Image.open(report.output)), noisy[window], DISC[window][..., None])
    with pytest.raises(DenoiseError):
        denoise_file(tmp_path / "a.png", paths["mask"], mask=paths["mask"], force=True)


def test_files_of_a_sequence_share_a_mask(tmp_path):
    noisy, paths = make_noisy(3, 40, 52), [tmp_path / f"{index}.tif" for index in range(3)]
    for path, frame in zip([*paths, tmp_path / "mask.tif"], [*noisy, DISC], strict=True):
        tifffile.imwrite(path, frame, photometric="minisblack")
    reports = denoise_files(paths, frames="joint", mask=tmp_path / "mask.tif", **OPTIONS)
    check_result(np.array([tifffile.imread(report.output) for report in reports]), noisy, DISC)


def test_nifti_mask_needs_the_same_affine(tmp_path):
    noisy, mask = make_noisy(20, 5, 40, 52), DISC & (np.arange(5) > 1)[:, None, None]
    nibabel.save(nibabel.Nifti1Image(noisy.T, np.eye(4)), tmp_path / "a.nii")
    mask_path = tmp_path / "sub-01_desc-brain_mask.nii.gz"
    nibabel.save(nibabel.Nifti1Image(mask.T.astype(np.uint8), np.eye(4)), mask_path)
    report = denoise_file(tmp_path / "a.nii", mask=mask_path)
    check_result(nibabel.load(report.output).get_fdata().T, noisy, mask)
    nibabel.save(nibabel.Nifti1Image(mask.T.astype(np.uint8), np.diag([-1, 1, 1, 1])), mask_path)
    with pytest.raises(DenoiseError, match="another affine"):
        denoise_file(tmp_path / "a.nii", mask=mask_path, force=True)
