"""What the plugin reads from a napari viewer: a layer's data, axes, transform and visible part."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from denoise import map_dimension_names

type Region = tuple[slice, ...]  # one slice for each axis of a layer, other than RGB

_UNLABELED = "I"
_DEFAULT_LETTERS = {2: "TZ", 3: "TCZ"}  # by the number of extra axes, as in OME-Zarr
_SPARE_LETTERS = "IJKLMNOPQR"  # frames of no stated kind
_MAX_PREVIEW_SIDES = {2: 1024, 3: 160}  # in pixels, by the number of displayed axes
_TRANSFORM_PROPERTIES = ("scale", "translate", "rotate", "shear", "units", "axis_labels")
_DISPLAY_PROPERTIES = ("contrast_limits", "colormap", "gamma", "rendering")


class LayerSnapshot(NamedTuple):
    """The state of an image layer, which another thread may read while the layer changes."""

    name: str
    data: Any  # at full resolution; possibly lazy
    is_rgb: bool
    transform: dict[str, Any]  # keywords of `add_image` that position a layer like this one
    display: dict[str, Any]  # those that render it alike


def take_snapshot(layer: Any, origin: Sequence[int] | None = None) -> LayerSnapshot:
    """Return the state of `layer`, with a transform for data that starts at the index `origin`."""
    transform = {name: getattr(layer, name) for name in _TRANSFORM_PROPERTIES}
    transform["affine"] = layer.affine.affine_matrix
    if origin is not None:
        transform["translate"] = layer.affine.inverse(layer.data_to_world(origin))
    display = {name: getattr(layer, name) for name in _DISPLAY_PROPERTIES}
    display["colormap"] = display["colormap"].model_dump()
    data = layer.data[0] if layer.multiscale else layer.data
    return LayerSnapshot(layer.name, data, layer.rgb, transform, display)


def infer_axes(layer: Any, viewer: Any) -> str:
    """Return the `axes` of `layer`, from its labels or the viewer's, or else its units."""
    labels = (layer.axis_labels, viewer.dims.axis_labels[-layer.ndim :])
    default_letters = "YX".rjust(layer.ndim, _UNLABELED)
    letters = list(next(filter(None, map(map_dimension_names, labels)), default_letters))
    for axis, unit in enumerate(layer.units):
        for letter, reference_unit in (("T", "second"), ("Z", "meter")):
            is_free = letters[axis] == _UNLABELED and letter not in letters
            if is_free and unit.is_compatible_with(reference_unit):
                letters[axis] = letter
    defaults = _DEFAULT_LETTERS.get(layer.ndim - 2, "") + _SPARE_LETTERS
    named_letters = set(letters) - {_UNLABELED}
    unused_letters = (letter for letter in defaults if letter not in named_letters)
    axes = "".join(next(unused_letters) if letter == _UNLABELED else letter for letter in letters)
    return axes + "S" * layer.rgb


def find_visible_region(layer: Any, viewer: Any) -> Region:
    """Return the full-resolution indices of `layer` that are on the canvas, or their middle."""
    shape, corners = layer.level_shapes[0], np.array(layer.corner_pixels) + np.c_[:2]
    if layer.multiscale:
        corners = corners * layer.downsample_factors[layer.data_level]
    point = layer.world_to_data(viewer.dims.point)
    displayed_axes = [axis - (viewer.dims.ndim - layer.ndim) for axis in viewer.dims.displayed]
    max_side, region = _MAX_PREVIEW_SIDES[viewer.dims.ndisplay], []
    for axis in range(layer.ndim):
        if axis not in displayed_axes:
            start = int(np.clip(round(point[axis]), 0, shape[axis] - 1))
            region.append(slice(start, start + 1))
            continue
        bounds = corners[:, axis] if viewer.dims.ndisplay == 2 else (0, shape[axis])
        start, stop = np.clip(bounds, (0, 1), (shape[axis] - 1, shape[axis])).astype(int).tolist()
        start += max(stop - start - max_side, 0) // 2
        region.append(slice(start, min(stop, start + max_side)))
    return tuple(region)
