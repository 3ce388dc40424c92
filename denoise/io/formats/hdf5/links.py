"""Links and references, through which one dataset can have several names."""

import posixpath
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5r

MAX_SOFT_LINK_DEPTH = 16  # HDF5's own limit


def list_links(file: h5py.File) -> dict[str, Any]:
    """Return each link by its path, without following soft or external links."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    return links


def resolve_path(file: h5py.File, path: str, depth: int = 0) -> str | h5py.ExternalLink | None:
    """Return `path` without soft links, the external link that it crosses, or None if it is absent.

    h5py can't follow an external link from a file object: it would reopen the same file.
    """
    resolved_path = "/"
    for name in (name for name in path.split("/") if name not in ("", ".")):
        group = file[resolved_path]
        link = group.get(name, getlink=True) if isinstance(group, h5py.Group) else None
        if link is None or depth > MAX_SOFT_LINK_DEPTH:
            return None
        if isinstance(link, h5py.ExternalLink):
            return link
        if isinstance(link, h5py.HardLink):
            resolved_path = posixpath.join(resolved_path, name)
            continue
        target = resolve_path(file, posixpath.join(resolved_path, link.path), depth + 1)
        if not isinstance(target, str):
            return target
        resolved_path = target
    return resolved_path


def replace_dataset(file: h5py.File, old_dataset: h5py.Dataset, dataset: h5py.Dataset) -> None:
    """Make every hard link and reference to `old_dataset` point to the anonymous `dataset`."""
    items = {
        path: file[path]
        for path, link in list_links(file).items()
        if isinstance(link, h5py.HardLink)
    }
    for path in (path for path, item in items.items() if item == old_dataset):
        del file[path]
        file[path] = dataset

    def redirect_references(references: np.ndarray) -> bool:
        indices = [
            index
            for index, reference in np.ndenumerate(references)
            if reference and _dereference(file, reference) == old_dataset.id
        ]
        for index in indices:
            references[index] = (
                h5r.create(
                    dataset.id, b".", h5r.DATASET_REGION, h5r.get_region(references[index], file.id)
                )
                if isinstance(references[index], h5py.RegionReference)
                else dataset.ref
            )
        return bool(indices)

    for item in (file, dataset, *(item for item in items.values() if item != old_dataset)):
        for name in _iter_reference_attributes(item):
            references = np.array(item.attrs[name], item.attrs.get_id(name).dtype)
            if redirect_references(references):
                item.attrs.modify(name, references)
        is_reference_array = isinstance(item, h5py.Dataset) and h5py.check_ref_dtype(item.dtype)
        if is_reference_array and item.size and redirect_references(references := item[...]):
            item[...] = references


def _dereference(file: h5py.File, reference: h5py.Reference) -> Any:
    try:
        return h5r.dereference(reference, file.id)
    except KeyError, ValueError:  # its object was deleted
        return None


def _iter_reference_attributes(item: Any) -> Iterator[str]:
    for name in item.attrs:
        attribute = item.attrs.get_id(name)
        if attribute.shape is not None and h5py.check_ref_dtype(attribute.dtype):
            yield name
