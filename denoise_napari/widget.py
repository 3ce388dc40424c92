"""The dock widget: options, a preview of the visible region, and a run with progress."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from napari.layers import Image
from qtpy.QtCore import QCoreApplication, Qt, QTimer
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QDoubleSpinBox,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QPlainTextEdit,
    QProgressBar,
    QPushButton,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)

from denoise import OPTION_CHOICES, DenoiseError, UsageError
from denoise_napari import jobs, layers
from denoise_napari.background import BackgroundJob

_POLL_MILLISECONDS = 50
_MAX_STRENGTH = 10
_PREVIEW_KEY = "denoise_preview"  # marks the preview layer in its metadata
_CHOICE_DEFAULTS = {"method": "patch", "effort": "normal", "frames": "auto"}


class DenoiseWidget(QWidget):
    """Denoises the selected image layer. `inputs` has the control for each keyword."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self._viewer, self._layer = napari_viewer, None
        self._job: BackgroundJob | None = None
        self._noise_cache = jobs.NoiseCache()
        self._timer = QTimer(self, interval=_POLL_MILLISECONDS)
        self._timer.timeout.connect(self._poll_job)
        self.inputs = _create_inputs()
        self.layer_label = QLabel(textFormat=Qt.TextFormat.PlainText)
        self.layer_label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.preview_button = QPushButton("Preview", toolTip="Denoise the visible region.")
        self.denoise_button = QPushButton("Denoise", toolTip="Denoise the whole layer.")
        self.cancel_button = QPushButton("Cancel")
        self.progress_bar = QProgressBar()
        self.message_box = QPlainTextEdit(readOnly=True)
        self._arrange_controls()
        self.preview_button.clicked.connect(self._start_preview)
        self.denoise_button.clicked.connect(self._start_denoising)
        self.cancel_button.clicked.connect(self._cancel_job)
        napari_viewer.layers.selection.events.active.connect(self._follow_selection)
        self._follow_selection()

    def _arrange_controls(self) -> None:
        form, buttons, layout = QFormLayout(), QHBoxLayout(), QVBoxLayout(self)
        form.addRow("layer", self.layer_label)
        for name, control in self.inputs.items():
            form.addRow(name.replace("_", " "), control)
        for button in (self.preview_button, self.denoise_button, self.cancel_button):
            buttons.addWidget(button)
        layout.addLayout(form)
        layout.addLayout(buttons)
        layout.addWidget(self.progress_bar)
        layout.addWidget(self.message_box)

    def _follow_selection(self, *_: object) -> None:
        layer = self._viewer.layers.selection.active
        if isinstance(layer, Image):
            if _PREVIEW_KEY not in layer.metadata and layer != self._layer:
                self._select_layer(layer)
        else:
            self._select_layer(None)
        self._update_buttons()

    def _select_layer(self, layer: Any) -> None:
        self._layer = layer
        self._noise_cache.clear()
        self.layer_label.setText("select an image layer" if layer is None else layer.name)
        if layer is not None:
            try:
                self.inputs["axes"].setText(layers.infer_axes(layer, self._viewer))
            except DenoiseError as error:
                self.inputs["axes"].clear()
                self.message_box.setPlainText(str(error))

    def _update_buttons(self) -> None:
        for button in (self.preview_button, self.denoise_button):
            button.setEnabled(self._layer is not None and self._job is None)
        self.cancel_button.setEnabled(self._job is not None)

    def _read_keywords(self) -> dict[str, Any]:
        inputs, sigma_text = self.inputs, self.inputs["sigma"].text().strip()
        try:
            sigma = float(sigma_text) if sigma_text else None
        except ValueError as error:
            raise UsageError(f"`sigma` is {sigma_text!r}; give a number, or nothing") from error
        return {
            "axes": inputs["axes"].text().strip(),
            "sigma": sigma,
            **{name: inputs[name].currentText() for name in _CHOICE_DEFAULTS},
            **{name: inputs[name].value() for name in ("strength", "luma", "chroma")},
            **{name: inputs[name].isChecked() for name in ("hot_pixels", "uncertainty")},
        }

    def _start_preview(self) -> None:
        region = layers.find_visible_region(self._layer, self._viewer)
        source = layers.take_snapshot(self._layer, [span.start for span in region])
        source.display["metadata"] = {_PREVIEW_KEY: True}
        self._start_job(partial(jobs.preview_region, source, region, self._noise_cache))

    def _start_denoising(self) -> None:
        self._start_job(partial(jobs.denoise_layer, layers.take_snapshot(self._layer)))

    def _start_job(self, run_job: Callable[..., jobs.JobResult]) -> None:
        try:
            job = self._job = BackgroundJob(partial(run_job, self._read_keywords()))
        except DenoiseError as error:
            self.message_box.setPlainText(str(error))
            return
        for signal in (self.destroyed, QCoreApplication.instance().aboutToQuit):
            signal.connect(job.cancel)
        self.message_box.setPlainText("working; the first run also compiles for this processor")
        self._timer.start()
        self._update_buttons()

    def _cancel_job(self) -> None:
        if self._job:
            self._job.cancel()
            self.message_box.setPlainText("stopping")

    def _poll_job(self) -> None:
        if (job := self._job) is None:
            return
        is_done = job.future.done()
        self.progress_bar.setMaximum(100 if job.fraction or is_done else 0)  # 0 shows activity
        self.progress_bar.setValue(round(100 * job.fraction))
        if not is_done:
            return
        for signal in (self.destroyed, QCoreApplication.instance().aboutToQuit):
            signal.disconnect(job.cancel)
        self._timer.stop()
        self._job = None
        self._update_buttons()
        self.message_box.clear()
        try:  # napari shows any other exception, with its traceback
            result = job.future.result()
        except (CancelledError, DenoiseError) as error:
            self.progress_bar.reset()
            self.message_box.setPlainText(str(error) or "cancelled")
        else:
            self._add_layers(result.layers)
            self.message_box.setPlainText(result.message)

    def _add_layers(self, layer_keywords: list[dict[str, Any]]) -> None:
        """Replace any preview by the new layers, and keep the selection and the options."""
        layer_list = self._viewer.layers
        with layer_list.selection.events.active.blocker(self._follow_selection):
            for layer in [layer for layer in layer_list if _PREVIEW_KEY in layer.metadata]:
                layer_list.remove(layer.name)
            for keywords in layer_keywords:
                self._viewer.add_image(**keywords)
            if self._layer is not None and self._layer in layer_list:
                layer_list.selection.active = layer_list[self._layer.name]
        self._follow_selection()


def _create_inputs() -> dict[str, Any]:
    inputs = {
        "axes": QLineEdit(toolTip="Y rows, X columns, T time, Z depth, E bands, C channels, S RGB"),
        "sigma": QLineEdit(placeholderText="measured", toolTip="Gaussian noise, in pixel values"),
    }
    for name, default in _CHOICE_DEFAULTS.items():
        inputs[name] = QComboBox()
        inputs[name].addItems(OPTION_CHOICES[name])
        inputs[name].setCurrentText(default)
    for name in ("strength", "luma", "chroma"):
        inputs[name] = QDoubleSpinBox(maximum=_MAX_STRENGTH, singleStep=0.1, value=1)
    inputs["hot_pixels"] = QCheckBox(toolTip="Repair isolated outliers too.")
    inputs["uncertainty"] = QCheckBox(checked=True, toolTip="Add each pixel's standard error.")
    return inputs
