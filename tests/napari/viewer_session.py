"""Operates the widget in a real napari viewer. It needs a display, and fails by an assertion."""

import sys
import time
from importlib.resources import files

import napari
import npe2
import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication

PLUGIN_NAME = "priorfree-denoise"
TIMEOUT_SECONDS = 120


def open_widget(viewer):
    plugin_manager = npe2.PluginManager.instance()
    if PLUGIN_NAME not in plugin_manager:  # the package was installed before it had the plugin
        plugin_manager.register(
            npe2.PluginManifest.from_file(files("denoise_napari") / "napari.yaml")
        )
    return viewer.window.add_plugin_dock_widget(PLUGIN_NAME, "Denoise")[1]


def process_events(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        QApplication.processEvents()
        time.sleep(0.005)


def click_button(button):
    QTest.mouseClick(button, Qt.MouseButton.LeftButton)


def wait_until_idle(widget):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while widget.cancel_button.isEnabled():
        assert time.monotonic() < deadline
        process_events(0.02)


def run_session():
    errors = []
    sys.excepthook = lambda *exception_info: errors.append(sys.__excepthook__(*exception_info))
    clean = np.broadcast_to(np.linspace(60, 190, 200), (3, 160, 200))
    noisy = np.random.default_rng(0).normal(clean, 10).astype(np.float32)
    viewer = napari.Viewer()
    widget = open_widget(viewer)
    assert not widget.denoise_button.isEnabled()
    layer = viewer.add_image(noisy, name="a", scale=(2, 0.5, 0.5), axis_labels=("time", "y", "x"))
    assert widget.inputs["axes"].text() == "TYX"
    widget.inputs["effort"].setCurrentText("fast")

    widget.inputs["axes"].setText("YX")
    click_button(widget.preview_button)
    wait_until_idle(widget)
    assert "give one letter for each" in widget.message_box.toPlainText()
    widget.inputs["axes"].setText("CYX")

    viewer.scene.camera.zoom *= 4
    process_events(0.3)
    noisy_screenshot = viewer.screenshot(flash=False)
    for _ in range(2):  # the second preview replaces the first
        click_button(widget.preview_button)
        wait_until_idle(widget)
    assert [item.name for item in viewer.layers] == ["a", "a preview"]
    assert viewer.layers["a preview"].data.size < noisy[0].size / 4
    assert viewer.layers.selection.active is layer
    assert widget.inputs["axes"].text() == "CYX"
    process_events(0.3)
    noisy_roughness, roughness = (
        np.abs(np.diff(screenshot[..., 0].astype(float), axis=0)).mean()
        for screenshot in (noisy_screenshot, viewer.screenshot(flash=False))
    )
    assert roughness < noisy_roughness / 8  # so the preview covers the canvas

    click_button(widget.denoise_button)
    assert not widget.denoise_button.isEnabled()  # the click returned while the job runs
    click_button(widget.cancel_button)
    wait_until_idle(widget)
    assert (widget.message_box.toPlainText(), len(viewer.layers)) == ("cancelled", 2)

    click_button(widget.denoise_button)
    wait_until_idle(widget)
    names = [item.name for item in viewer.layers]
    assert names == ["a", "a residual", "a uncertainty", "a denoised"]
    assert np.std(viewer.layers["a denoised"].data - clean) < 2
    assert widget.progress_bar.value() == 100
    assert "(measured" in widget.message_box.toPlainText()

    viewer.window.remove_dock_widget(widget)
    widget.deleteLater()
    process_events(0.1)
    viewer.layers.selection.active = viewer.layers["a denoised"]
    viewer.close()
    assert not errors


if __name__ == "__main__":
    run_session()
