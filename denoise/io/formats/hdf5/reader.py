"""Select the dataset to denoise in an HDF5 file, and read it as an image."""

import json
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np

from denoise.core.errors import DenoiseError
from denoise.core.image import Image, Spacing
from denoise.io.formats import cf, chunked, roles
from denoise.io.formats.hdf5 import filters, links
from denoise.io.model import ImageFile, Metadata, Source

MIN_IMAGE_SIDE = 5  # a narrower array counts as a table, unless --dataset selects it


@dataclass(frozen=True)
class Selection:
    """The dataset to denoise."""

    source: Source
    name: str
    axis_letters: str
    packing: cf.Packing


def read_file(source: Source) -> ImageFile[Selection]:
    file = source.resources.enter_context(h5py.File(source.open(), "r"))
    arrays: dict[str, h5py.Dataset] = {}
    file.visititems(lambda name, item: arrays.update({name: item} if _is_image_array(item) else {}))
    candidate_names = [
        name for name, array in arrays.items() if sorted(array.shape)[-2] >= MIN_IMAGE_SIDE
    ]
    label_names = [
        name
        for name in candidate_names
        if roles.is_label_name(name) or _is_categorical(arrays[name])
    ]
    image_names = [name for name in candidate_names if name not in label_names]
    if source.dataset:
        name = chunked.select_dataset(list(arrays), _resolve_name(file, arrays, source.dataset))
    else:
        _check_external_links(file, image_names)
        if label_names and not image_names:
            raise DenoiseError(
                f"the file's images, such as {label_names[0]}, hold labels, not intensities"
            )
        name = chunked.select_dataset(image_names, None)
    dataset = arrays[name]
    _check_dataset(name, dataset, source)
    axis_letters = chunked.resolve_axis_letters(
        dataset.shape, _get_dimension_names(dataset), source.axes
    )
    label_datasets = [
        arrays[label_name]
        for label_name in label_names
        if label_name != name and not _list_storage_files(arrays[label_name])
    ]
    return ImageFile(
        images=[_build_image(dataset, axis_letters)],
        layers=[
            _build_image(
                labels,
                chunked.resolve_axis_letters(labels.shape, _get_dimension_names(labels), None),
            )
            for labels in label_datasets
        ],
        metadata=Metadata(header={key: str(value) for key, value in dataset.attrs.items()} or None),
        native=Selection(source, name, axis_letters, _read_packing(dataset)),
        native_change_notes=["lossy compression replaced by gzip"]
        * filters.has_lossy_filter(dataset),
        native_only_metadata=["the rest of the HDF5 file"],
    )


def _resolve_name(file: h5py.File, arrays: dict[str, h5py.Dataset], requested_name: str) -> str:
    """Return the key in `arrays` of the dataset that `requested_name` links to, if there is one."""
    target = links.resolve_path(file, requested_name)
    if isinstance(target, h5py.ExternalLink):
        raise DenoiseError(_describe_external_link(requested_name, target))
    item = target and file[target]
    return next((name for name, array in arrays.items() if array == item), requested_name)


def _check_external_links(file: h5py.File, image_names: list[str]) -> None:
    """Raise if `file` links to another file, since its own arrays may be only calibration data."""
    for name, link in links.list_links(file).items():
        if isinstance(link, h5py.ExternalLink):
            alternative = (
                f", or choose an array here with `dataset`, such as {image_names[0]}"
                if image_names
                else ""
            )
            raise DenoiseError(_describe_external_link(name, link) + alternative)


def _describe_external_link(name: str, link: h5py.ExternalLink) -> str:
    return f"{name} is a link to {link.path} in {link.filename}; denoise that file"


def _check_dataset(name: str, dataset: h5py.Dataset, source: Source) -> None:
    if file_names := _list_storage_files(dataset):
        raise DenoiseError(
            f"the pixels of {name} are in other files or datasets, "
            f"such as {file_names[0]}; denoise those"
        )
    if _is_categorical(dataset):
        raise DenoiseError(f"{name} holds labels, not intensities")
    filters.check_filters(dataset)
    chunked.check_declared_size(dataset, [source.path])


def _list_storage_files(dataset: h5py.Dataset) -> list[str]:
    """Return the files of a virtual or external dataset, or the source's name within this file."""
    if dataset.is_virtual:
        return [
            item.dset_name if item.file_name == "." else item.file_name
            for item in dataset.virtual_sources()
        ]
    return [file_name for file_name, _, _ in dataset.external or ()]


def _is_categorical(dataset: h5py.Dataset) -> bool:
    """Return whether `dataset` declares an enumeration, CF flags or palette indices."""
    return bool(h5py.check_enum_dtype(dataset.dtype)) or (
        any(name in dataset.attrs for name in cf.FLAG_ATTRIBUTES)
        or "IMAGE_INDEXED" in str(dataset.attrs.get("IMAGE_SUBCLASS"))
    )


def _read_packing(dataset: h5py.Dataset) -> cf.Packing:
    attributes = _read_odim_attributes(dataset) | dict(dataset.attrs)
    # Without the attribute, NetCDF masks its default fill value, except in bytes.
    if "_NCProperties" in dataset.file.attrs and dataset.dtype.itemsize > 1 and dataset.fillvalue:
        attributes.setdefault("_FillValue", dataset.fillvalue)
    return cf.parse_packing(attributes, dataset.dtype)


def _read_odim_attributes(dataset: h5py.Dataset) -> dict[str, Any]:
    """Return the attributes of the `what` groups above `dataset`, as in ODIM_H5 weather radar.

    They hold its gain, offset and missing values. The nearest group takes precedence.
    """
    attributes: dict[str, Any] = {}
    for group_path in reversed(PurePosixPath(dataset.name).parents):
        if isinstance(what_group := dataset.file.get(str(group_path / "what")), h5py.Group):
            attributes |= what_group.attrs
    return attributes


def _is_image_array(item: Any) -> bool:
    if not isinstance(item, h5py.Dataset) or item.ndim < 2 or not item.size:
        return False
    return item.dtype.kind in "uif" and item.dtype.itemsize <= 8


def _get_dimension_names(dataset: h5py.Dataset) -> list[str]:
    """Return axis names from ilastik tags, `axes`, `element_size_um`, labels or scales."""
    if "axistags" in dataset.attrs:
        return [axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"]]
    if isinstance(axes := dataset.attrs.get("axes"), str) and axes.isalpha():
        return list(axes)
    if np.size(dataset.attrs.get("element_size_um")) == dataset.ndim == 3:
        return list("ZYX")
    return [
        axis.label or (axis[0].name.rpartition("/")[2] if len(axis) else "")
        for axis in dataset.dims
    ]


def _build_image(dataset: h5py.Dataset, axis_letters: str) -> Image:
    packing = _read_packing(dataset)
    array = chunked.ChunkedArray(dataset, axis_letters, dataset.chunks)
    image = packing.describe_image(array.to_image(packing.encoding.dtype))
    steps = np.ravel(dataset.attrs.get("element_size_um", []))
    axis_steps = zip("XYZ", steps[::-1], strict=False)
    spacing = tuple(Spacing(axis, float(step)) for axis, step in axis_steps if step > 0)
    return replace(image, spacing=spacing, name=dataset.name.lstrip("/"))
