"""Denoise a layer's snapshot into the keywords of new layers. None of this touches the viewer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import psutil
from numpy.typing import NDArray

from denoise import DenoiseError, NoiseModel, UsageError, denoise_with_report, estimate_noise
from denoise_napari.layers import LayerSnapshot, Region

type ProgressFunction = Callable[[float], None]

_CONTEXT_PIXELS = 48  # around a preview; a multiple of every mosaic's period
_CONTEXT_FRAMES = 4  # on each side of the previewed frame
_BYTES_PER_SAMPLE = 16  # the loaded input, and the result, residual and uncertainty as float32
_MAP_PERCENTILE = 99.5  # of a residual's or uncertainty's magnitude, at the end of its colour map
_MAX_PERCENTILE_SAMPLES = 1 << 18


class JobResult(NamedTuple):
    layers: list[dict[str, Any]]  # keywords of `add_image`, from the bottom layer to the top
    message: str


class NoiseCache:
    """Remembers the noise of the last layer that was previewed."""

    def __init__(self) -> None:
        self._entry: tuple[Any, str | None, NoiseModel] | None = None

    def clear(self) -> None:
        self._entry = None

    def get_noise(self, data: Any, axes: str | None) -> NoiseModel:
        entry = self._entry
        if not (entry and entry[0] is data and entry[1] == axes):
            array = data if isinstance(data, np.ndarray) else da.asarray(data)
            entry = self._entry = data, axes, estimate_noise(array, axes=axes)
        return entry[2]


def denoise_layer(
    source: LayerSnapshot, keywords: Mapping[str, Any], progress: ProgressFunction
) -> JobResult:
    """Return the result, residual and any uncertainty, given keywords of `denoise_with_report`."""
    axes = _resolve_axes(source, keywords["axes"])
    byte_count = _BYTES_PER_SAMPLE * math.prod(source.data.shape)
    if byte_count > (available_bytes := psutil.virtual_memory().available):
        raise DenoiseError(
            f"the new layers need {byte_count / 1e9:.1f} GB, but {available_bytes / 1e9:.1f} GB of "
            "memory is available; denoise the file with the command, which streams it"
        )
    noisy = np.asanyarray(source.data)
    result = denoise_with_report(noisy, **{**keywords, "axes": axes, "progress": progress})
    color_index = np.s_[..., :3] if source.is_rgb else np.s_[...]
    residual = noisy[color_index] - result.image[color_index]
    limit = _compute_map_limit(residual)
    layers = [
        _describe_map(source, "residual", residual, (-limit, limit), "gray"),
        _describe_result(source, "denoised", result.image),
    ]
    if result.uncertainty is not None:
        stds = result.uncertainty[color_index]
        stds = np.sqrt(np.mean(stds**2, axis=-1)) if source.is_rgb else stds
        limits = 0, _compute_map_limit(stds)
        layers.insert(1, _describe_map(source, "uncertainty", stds, limits, "inferno"))
    layers[-1]["metadata"] = {"denoise": result.report.to_dict()}
    return JobResult(layers, str(replace(result.report, input=source.name)))


def preview_region(
    source: LayerSnapshot,
    region: Region,
    noise_cache: NoiseCache,
    keywords: Mapping[str, Any],
    progress: ProgressFunction,
) -> JobResult:
    """Return `region` denoised with the noise of the whole layer, and the context around it."""
    axes = _resolve_axes(source, keywords["axes"])
    letters = keywords["axes"].upper()  # which may end in S, unlike `region`
    outer = tuple(map(_add_context, region, letters, source.data.shape, strict=False))
    keywords = {**keywords, "axes": axes, "progress": progress, "uncertainty": False}
    if keywords.get("sigma") is None:
        keywords["noise"] = noise_cache.get_noise(source.data, axes)
    result = denoise_with_report(np.asanyarray(source.data[outer]), estimate=False, **keywords)
    inner = tuple(
        slice(span.start - margin.start, span.stop - margin.start)
        for span, margin in zip(region, outer, strict=True)
    )
    size = "×".join(str(span.stop - span.start) for span in reversed(region))
    stds = ", ".join(f"{summary.std:.4g}" for summary in result.report.noise_summaries)
    layer = _describe_result(source, "preview", result.image[inner])
    return JobResult([layer], f"previewed {size} pixels, with noise σ {stds}")


def _resolve_axes(source: LayerSnapshot, axes: str) -> str | None:
    """Return `axes`, or None for plain RGB, whose pixels then show whether they are stains."""
    if not (axes.isalpha() and len(axes) == len(source.data.shape)):
        raise UsageError(f"`axes` is {axes!r}; give one letter for each of {source.data.shape}")
    return None if axes.upper() == "YXS" else axes


def _add_context(span: slice, letter: str, length: int) -> slice:
    if letter in "CS":  # the noise model describes all channels
        return slice(0, length)
    if letter in "YX":
        start = max(span.start // _CONTEXT_PIXELS - 1, 0) * _CONTEXT_PIXELS
        return slice(start, span.stop + _CONTEXT_PIXELS)
    return slice(max(span.start - _CONTEXT_FRAMES, 0), span.stop + _CONTEXT_FRAMES)


def _describe_result(source: LayerSnapshot, suffix: str, values: NDArray) -> dict[str, Any]:
    dtype = np.dtype(source.data.dtype)
    if source.is_rgb and dtype.kind == "u":  # napari takes float colours and alpha to end at 1
        values = np.rint(values).clip(0, np.iinfo(dtype).max).astype(dtype)
    name = f"{source.name} {suffix}"
    return {
        "data": values,
        "name": name,
        "rgb": source.is_rgb,
        **source.transform,
        **source.display,
    }


def _describe_map(
    source: LayerSnapshot, suffix: str, values: NDArray, limits: tuple[float, float], colormap: str
) -> dict[str, Any]:
    return {
        "data": values,
        "name": f"{source.name} {suffix}",
        "rgb": source.is_rgb and values.ndim == len(source.data.shape),
        "contrast_limits": limits,
        "colormap": colormap,
        "visible": False,
        **source.transform,
    }


def _compute_map_limit(values: NDArray) -> float:
    indices = np.random.default_rng(0).integers(values.size, size=_MAX_PERCENTILE_SAMPLES)
    magnitudes = np.abs(np.ma.filled(values[np.unravel_index(indices, values.shape)], np.nan))
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    return float(np.percentile(magnitudes, _MAP_PERCENTILE) if magnitudes.size else 0) or 1.0
