"""Whether three channels are denoised as colour or apart, and a fourth as alpha or as data."""

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

from denoise import denoise, denoise_file, estimate_noise
from denoise.core.arrays import from_array
from denoise.core.channel_detection import detect_channel_layout
from experiments.simulation.stains import measure_spots, simulate_stains

pytestmark = pytest.mark.filterwarnings("ignore::denoise.DenoiseWarning")
SIDE = 96


def add_noise(clean, sigma=1):
    return clean + sigma * np.random.default_rng(0).standard_normal(clean.shape)


def make_stains(channel_count=3):
    return np.moveaxis(add_noise(simulate_stains(5, channel_count, SIDE).clean), 0, 2)


def make_photograph():
    """Return shaded patches of different colours, with noise of σ = 5."""
    fields = ndimage.gaussian_filter(add_noise(np.zeros((4, SIDE, SIDE))), (0, 6, 6))
    shading = np.where(fields[3] > 0, 1, 0.5) + ndimage.gaussian_filter(add_noise(fields[0]), 1) / 3
    return add_noise(np.dstack([(130 + 30 * np.sign(field)) * shading for field in fields[:3]]), 5)


def detect_in_array(array):
    return detect_channel_layout(from_array(array, "YXS"))


def test_spots_stay_in_their_stain():
    stains = simulate_stains(5, side=SIDE)
    noisy = add_noise(stains.clean)
    errors, joint_errors = (
        measure_spots(denoise(noisy, sigma=1, channel_axis=0, colour=colour), stains)
        for colour in (None, True)
    )
    assert errors[0] > max(-0.2, joint_errors[0] + 0.03)
    assert abs(errors[1:]).max() < 0.04


@pytest.mark.parametrize("channel_count", [3, 4])
@pytest.mark.parametrize("keywords", [{}, {"sigma": 1}])
def test_stains_last_are_denoised_as_separate_channels(channel_count, keywords):
    noisy = make_stains(channel_count)
    expected = denoise(noisy, axes="YXC", effort="fast", **keywords)
    assert_array_equal(denoise(noisy, effort="fast", **keywords), expected)


def test_measured_model_keeps_its_layout():
    noisy = make_stains(4)
    expected = denoise(noisy, effort="fast")
    assert_array_equal(denoise(noisy, noise=estimate_noise(noisy), effort="fast"), expected)
    noisy *= [1, 2, 4, 1]
    color_model = estimate_noise(noisy, colour=True)
    assert_array_equal(denoise(noisy, noise=color_model, effort="fast")[..., 3], noisy[..., 3])


def test_stated_colour_is_trusted():
    noisy = make_stains(4)
    for keywords in ({"colour": True}, {"axes": "YXS"}, {"chroma": 2}):
        result = denoise(noisy, sigma=1, effort="fast", **keywords)
        assert_array_equal(result[..., 3], noisy[..., 3])


def test_lazy_stains_are_denoised_apart():
    dask_array, noisy = pytest.importorskip("dask.array"), make_stains(4)
    result = denoise(dask_array.from_array(noisy, 48), sigma=1, effort="fast").compute()
    assert abs(result - denoise(noisy, sigma=1, effort="fast", axes="YXC")).mean() < 0.02


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_detection_ignores_units_and_missing_samples(scale):
    for array, are_stains in ((make_stains(), True), (make_photograph(), False)):
        array[:9, :20] = np.nan
        assert detect_in_array(scale * array).has_independent_colors == are_stains
    assert not detect_in_array(add_noise(np.zeros((SIDE, SIDE, 3)), scale)).has_independent_colors


def test_only_a_noisy_fourth_channel_is_data():
    rows, columns = np.indices((SIDE, SIDE))
    disc = np.hypot(rows - 50, columns - 40) < 30
    feathered = 255 * ndimage.gaussian_filter(disc.astype(float), 5)
    ramp = np.rint(0.37 * rows + 0.61 * columns)
    for alpha in (
        0 * ramp + 255,
        disc,
        255 * disc,
        feathered,
        np.rint(feathered),
        ramp,
        ramp / 255,
    ):
        assert detect_in_array(np.dstack([make_photograph(), alpha])).alpha_index == 3
    assert detect_in_array(np.dstack([make_stains(), disc])).alpha_index == 3
    counts = np.random.default_rng(0).poisson(0.02 + disc)
    for channel in (add_noise(feathered, 3), add_noise(0 * ramp, 1e-6), counts):
        image = detect_in_array(np.dstack([make_photograph(), channel]))
        assert (image.alpha_index, image.has_independent_colors) == (None, False)


def test_files_of_stains_keep_their_layout_and_declared_alpha(tmp_path):
    samples = np.rint(5 * make_stains(4)).astype(np.uint8)
    clean = np.moveaxis(np.rint(5 * simulate_stains(5, 4, SIDE).clean), 0, 2).astype(np.uint8)
    for name, array in (("noisy", samples), ("clean", clean)):
        np.save(tmp_path / f"{name}.npy", array)
        imagecodecs.imwrite(tmp_path / f"{name}.png", array)
    for suffix, read_array in ((".npy", np.load), (".png", imagecodecs.imread)):
        report = denoise_file(
            tmp_path / f"noisy{suffix}",
            tmp_path / f"result{suffix}",
            reference=tmp_path / f"clean{suffix}",
            residual=tmp_path / f"residual{suffix}.tif",
            html=tmp_path / f"page{suffix}.html",
            effort="fast",
        )
        assert report.psnr > report.score.before + 6
        assert any("denoised apart" in note for note in report.notes)
        fourth_channel = read_array(tmp_path / f"result{suffix}")[..., 3]
        assert np.array_equal(fourth_channel, samples[..., 3]) == (suffix == ".png")
