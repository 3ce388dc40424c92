"""A dataset's filter pipeline, with the third-party filters that importing hdf5plugin registers."""

from typing import Any

import h5py
import hdf5plugin
from h5py import h5z

_LOSSLESS_PLUGIN_IDS = {
    hdf5plugin.FILTERS[name] for name in ("bshuf", "blosc", "blosc2", "bzip2", "lz4", "zstd")
}
# The scale-offset filter is absent, since it truncates to a number of bits or digits.
_LOSSLESS_BUILTIN_IDS = {
    *(h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32),
    *(h5z.FILTER_SZIP, h5z.FILTER_LZF),
}


def _list_filters(dataset: h5py.Dataset) -> dict[int, tuple[int, ...]]:
    """Return the options of each filter by its ID."""
    properties = dataset.id.get_create_plist()
    filters = map(properties.get_filter, range(properties.get_nfilters()))
    return {filter_id: options for filter_id, _, options, _ in filters}


def check_filters(dataset: h5py.Dataset) -> None:
    for filter_id in _list_filters(dataset):
        if not h5z.filter_avail(filter_id):
            raise NotImplementedError(f"{dataset.name} needs filter {filter_id}")


def has_lossy_filter(dataset: h5py.Dataset) -> bool:
    return not _list_filters(dataset).keys() <= _LOSSLESS_BUILTIN_IDS | _LOSSLESS_PLUGIN_IDS


def get_filter_options(dataset: h5py.Dataset) -> dict[str, Any]:
    """Return `create_dataset` options for the filters of `dataset`, or for gzip if one is lossy."""
    options = {key: getattr(dataset, key) for key in ("shuffle", "fletcher32")}
    if has_lossy_filter(dataset):
        return options | {"compression": "gzip"}
    for filter_id, filter_options in _list_filters(dataset).items():
        if filter_id in _LOSSLESS_PLUGIN_IDS:
            return options | dict(hdf5plugin.from_filter_options(filter_id, filter_options))
    return options | {key: getattr(dataset, key) for key in ("compression", "compression_opts")}
