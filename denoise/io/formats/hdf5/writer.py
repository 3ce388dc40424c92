"""Copy an HDF5 file, and write the result to the selected dataset of the copy."""

import shutil
from typing import BinaryIO

import h5py
import numpy as np

from denoise.core.image import Image
from denoise.io.formats import cf, chunked
from denoise.io.formats.hdf5 import filters, links
from denoise.io.formats.hdf5.reader import Selection
from denoise.io.model import ImageFile, WriteOptions

MATLAB_CLASSES = {"float32": "single", "float64": "double"}  # integers have numpy's names


def write_file(file: BinaryIO, contents: ImageFile[Selection], options: WriteOptions) -> None:
    (image,), selection = contents.images, contents.require_native()
    with selection.source.path.open("rb") as input_file:
        shutil.copyfileobj(input_file, file)
    with h5py.File(file, "r+") as output_file:
        dataset, packing = output_file[selection.name], selection.packing
        if packing.is_changed_by(image) or filters.has_lossy_filter(dataset):
            dataset = _recreate_dataset(output_file, dataset, packing, image)
        chunked.ChunkedArray(dataset, selection.axis_letters, dataset.chunks).write_image(
            packing.keep_samples_valid(image)
        )
        dataset.attrs["denoise_history"] = np.bytes_(options.history)


def _recreate_dataset(
    file: h5py.File, old_dataset: h5py.Dataset, packing: cf.Packing, image: Image
) -> h5py.Dataset:
    """Replace `old_dataset` by an empty one for `image`, keeping attributes, scales and links."""
    encoding, updates = image.encoding, packing.update_attributes(image)
    fill_samples = updates.get("_FillValue")
    dataset = file.create_dataset(
        None,
        old_dataset.shape,
        encoding.dtype,
        chunks=old_dataset.chunks,
        maxshape=old_dataset.maxshape if old_dataset.chunks else None,
        fillvalue=None if fill_samples is None else fill_samples[0],
        track_order=True,  # which NetCDF requires, and which permits attributes above 64 KiB
        **filters.get_filter_options(old_dataset),
    )
    for name in old_dataset.attrs:
        if name not in (*updates, "DIMENSION_LIST"):
            attribute_dtype = old_dataset.attrs.get_id(name).dtype
            dataset.attrs.create(name, old_dataset.attrs[name], dtype=attribute_dtype)
    dataset.attrs.update({name: value for name, value in updates.items() if value is not None})
    if "MATLAB_class" in dataset.attrs:
        dtype_name = encoding.dtype.name
        dataset.attrs["MATLAB_class"] = np.bytes_(MATLAB_CLASSES.get(dtype_name, dtype_name))
    scales = [
        (axis, scale)
        for axis in range(old_dataset.ndim)
        for scale in old_dataset.dims[axis].values()
    ]
    for axis, scale in scales:
        old_dataset.dims[axis].detach_scale(scale)
    links.replace_dataset(file, old_dataset, dataset)
    for axis, scale in scales:
        dataset.dims[axis].attach_scale(scale)
    return dataset
