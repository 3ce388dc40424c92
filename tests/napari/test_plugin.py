"""The plugin's logic on napari's own layers, and the widget in a real viewer under Xvfb."""

import ast
import os
import shutil
import subprocess
import sys
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from denoise import DenoiseError, denoise_with_report

ViewerModel = pytest.importorskip("napari.components").ViewerModel

import dask.array as da  # noqa: E402

from denoise_napari import jobs, layers  # noqa: E402
from denoise_napari.background import BackgroundJob  # noqa: E402

ROOT = Path(__file__).parents[2]
TRANSFORM = {"scale": (2, 0.5, 0.25), "translate": (4, 9, -3), "rotate": 30}


def make_noisy(shape):
    """Return a clean ramp of `shape`, and a copy with noise of σ = 10."""
    clean = np.broadcast_to(np.linspace(60, 190, shape[-1]), shape)
    return clean, np.rint(np.random.default_rng(0).normal(clean, 10)).astype(np.uint8)


def ignore_progress(fraction):
    pass


@pytest.mark.parametrize(
    ("shape", "keywords", "viewer_labels", "expected"),
    [
        ((8, 8), {}, None, "YX"),
        ((5, 8, 8, 3), {"rgb": True}, None, "IYXS"),
        ((5, 8, 8), {"units": ("um", "um", "um")}, None, "ZYX"),
        ((5, 5, 8, 8), {"units": ("um", "ms", "um", "um")}, None, "ZTYX"),
        ((5, 5, 8, 8), {}, None, "TZYX"),
        ((8, 8, 5), {"axis_labels": ("y", "x", "wavelength")}, None, "YXE"),
        ((5, 2, 8, 8), {}, ("position", "channel", "row", "col"), "TCYX"),
        ((2, 2, 2, 2, 8, 8), {}, None, "IJKLYX"),
    ],
)
def test_axes_follow_labels_and_units(shape, keywords, viewer_labels, expected):
    viewer = ViewerModel()
    layer = viewer.add_image(np.zeros(shape), **keywords)
    if viewer_labels:
        viewer.dims.axis_labels = viewer_labels
    assert layers.infer_axes(layer, viewer) == expected


def test_new_layers_hold_the_library_result_at_the_source_position():
    viewer, (_, noisy) = ViewerModel(), make_noisy((3, 40, 48))
    layer = viewer.add_image(da.from_array(noisy), name="a", units=("um",) * 3, **TRANSFORM)
    keywords = {"axes": "ZYX", "sigma": 10, "effort": "fast", "uncertainty": True}
    result = jobs.denoise_layer(layers.take_snapshot(layer), keywords, ignore_progress)
    new_layers = [viewer.add_image(**layer_keywords) for layer_keywords in result.layers]
    expected = denoise_with_report(noisy, **keywords)
    assert_array_equal(viewer.layers["a denoised"].data, expected.image)
    assert_array_equal(viewer.layers["a residual"].data, noisy - expected.image)
    assert_array_equal(viewer.layers["a uncertainty"].data, expected.uncertainty)
    assert viewer.layers["a denoised"].contrast_limits == layer.contrast_limits
    for new_layer in new_layers:
        assert_allclose(new_layer.data_to_world((1, 2, 3)), layer.data_to_world((1, 2, 3)))
        assert new_layer.units == layer.units


def test_rgba_result_keeps_its_type_and_alpha():
    viewer, (_, noisy) = ViewerModel(), make_noisy((4, 40, 48))
    noisy[3] = 200
    layer = viewer.add_image(np.moveaxis(noisy, 0, 2), name="a", rgb=True)
    keywords = {"axes": "YXS", "sigma": 10, "effort": "fast", "uncertainty": True}
    result = jobs.denoise_layer(layers.take_snapshot(layer), keywords, ignore_progress)
    residual, uncertainty, denoised = (viewer.add_image(**item).data for item in result.layers)
    assert (denoised.dtype, residual.shape, uncertainty.shape) == ("uint8", (40, 48, 3), (40, 48))
    assert (denoised[..., 3] == 200).all()
    assert_allclose(denoised[..., :3] + residual, layer.data[..., :3], atol=0.501)
    assert residual.std() > 8


@pytest.mark.parametrize("is_multiscale", [False, True])
def test_preview_covers_the_visible_region_of_the_current_slice(is_multiscale):
    viewer, (clean, noisy) = ViewerModel(), make_noisy((2, 160, 200))
    affine = np.diag([1, 3, 2, 1.0]) + np.eye(4, k=1) * [0, 0, 0, 7]
    data = [noisy, noisy[:, ::2, ::2]] if is_multiscale else noisy
    layer = viewer.add_image(data, affine=affine, **TRANSFORM)
    viewer.dims.set_point(0, layer.data_to_world((1, 0, 0))[0])
    # The canvas sets the inclusive corners, in the pixels of the displayed level.
    corners = [[0, 55, 60], [0, 69, 89]] if is_multiscale else [[0, 110, 120], [0, 139, 179]]
    layer.corner_pixels = np.array(corners)
    region = layers.find_visible_region(layer, viewer)
    assert region == np.s_[1:2, 110:140, 120:180]
    source = layers.take_snapshot(layer, (1, 110, 120))
    keywords = {"axes": "CYX", "effort": "fast"}
    result = jobs.preview_region(source, region, jobs.NoiseCache(), keywords, ignore_progress)
    preview = viewer.add_image(**result.layers[0])
    assert np.std(preview.data - clean[region]) < 2
    assert_allclose(preview.data_to_world((0, 5, 6)), layer.data_to_world((1, 115, 126)))


def test_huge_lazy_layer_is_previewed_in_part_and_refused_whole():
    viewer = ViewerModel()
    data = da.zeros((10**6, 10**6), chunks=10**5, dtype="uint8")
    level = np.zeros((100, 100), "uint8")
    layer = viewer.add_image([data, level], contrast_limits=(0, 1))
    region = layers.find_visible_region(layer, viewer)
    assert [span.stop - span.start for span in region] == [1024, 1024]
    with pytest.raises(DenoiseError, match=r"need 16000\.0 GB"):
        jobs.denoise_layer(layers.take_snapshot(layer), {"axes": "YX"}, ignore_progress)


def test_cancelled_job_stops_at_its_next_progress_report():
    source = layers.take_snapshot(ViewerModel().add_image(make_noisy((5, 40, 48))[1]))
    run_job = partial(jobs.denoise_layer, source, {"axes": "CYX", "sigma": 10, "effort": "fast"})
    has_progressed, is_cancelled = Event(), Event()

    def report_and_wait(report_progress, fraction):
        report_progress(fraction)
        has_progressed.set()
        is_cancelled.wait(60)

    job = BackgroundJob(lambda report_progress: run_job(partial(report_and_wait, report_progress)))
    assert has_progressed.wait(120)
    job.cancel()
    is_cancelled.set()
    with pytest.raises(CancelledError):
        job.future.result(60)
    assert job.fraction == pytest.approx(1 / 5)


def test_plugin_imports_only_the_public_api():
    import denoise

    for path in (ROOT / "denoise_napari").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "denoise":
                assert node.module == "denoise"
                assert {alias.name for alias in node.names} <= set(denoise.__all__)


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="xvfb-run is not on PATH")
def test_widget_in_a_real_viewer(tmp_path):
    command = ["xvfb-run", "--auto-servernum", sys.executable, "-m", "tests.napari.viewer_session"]
    # napari keeps its settings and its icons in these directories.
    directories = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_CACHE_HOME"), str(tmp_path))
    environment = os.environ | directories | {"QT_QPA_PLATFORM": "xcb"}
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=300)
