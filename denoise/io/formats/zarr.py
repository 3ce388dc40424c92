"""OME-Zarr and plain Zarr, through zarr-python.

The store is copied without the chunks of the denoised arrays, which are then rewritten. The
lower-resolution pyramid levels are rebuilt from the result, and labels are copied.
"""

import asyncio
import base64
import json
import shutil
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.errors import UnknownCodecError

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import cf, chunked, roles, units
from denoise.io.formats.tiff import ome
from denoise.io.identification import is_zarr
from denoise.io.model import ImageFile, Metadata, Source, WriteOptions

METADATA_FILES = ("zarr.json", ".zarray", ".zattrs")
OME_XML = "OME/METADATA.ome.xml"  # in the layout of bioformats2raw
LOSSLESS_CODECS = (
    *(
        "bytes",
        "transpose",
        "sharding_indexed",
        "shuffle",
        "delta",
        "blosc",
        "zstd",
        "gzip",
        "zlib",
    ),
    *("bz2", "lzma", "lz4", "crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3"),
)


@dataclass(frozen=True)
class _Pyramid:
    level_paths: list[str]  # array paths, highest resolution first
    axis_letters: str
    image: Image
    group_path: str | None = None  # of the OME-Zarr metadata; None for a plain array


@dataclass(frozen=True)
class _Native:
    directory: Path
    pyramids: list[_Pyramid]


class _SynchronousArray:
    """An array wrapper that leaves no write pending when one fails.

    zarr's own writes would continue in the background, and recreate the removed output directory.
    """

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getattr__(self, name: str) -> Any:
        return getattr(self._array, name)

    def __setitem__(self, window: tuple[slice, ...], values: NDArray) -> None:
        asyncio.run(self._array.async_array.setitem(window, values))


def read_file(source: Source) -> ImageFile[_Native]:
    try:
        nodes = dict(_walk_nodes(zarr.open(source.path, mode="r")))
    except UnknownCodecError as error:
        raise NotImplementedError(str(error)) from error
    pyramids_by_path = {}
    for path, node in nodes.items():
        attributes = node.attrs.get("ome", node.attrs)
        if isinstance(node, zarr.Group) and attributes.get("multiscales"):
            pyramids_by_path[path] = _open_multiscale(source, node, attributes)
    is_ome = bool(pyramids_by_path)
    if not is_ome:
        arrays = {path: node for path, node in nodes.items() if _is_image_array(node)}
        pyramids_by_path = {
            path: _open_plain_array(source, array) for path, array in arrays.items()
        }
    declared_label_paths = [
        path for path in pyramids_by_path if _is_declared_label(source.path / path)
    ]
    requested_path = source.dataset and source.dataset.strip("/")
    if requested_path in declared_label_paths or 0 < len(declared_label_paths) == len(
        pyramids_by_path
    ):
        raise DenoiseError(f"{requested_path or source.name} holds labels, not intensities")
    label_paths = [
        path
        for path in pyramids_by_path
        if path in declared_label_paths or (roles.is_label_name(path) and path != requested_path)
    ]
    selected_paths = [path for path in pyramids_by_path if path not in label_paths]
    if source.dataset or not (is_ome and selected_paths):
        selected_paths = [chunked.select_dataset(selected_paths, source.dataset)]
    pyramids = [pyramids_by_path[path] for path in selected_paths]
    for pyramid in pyramids:
        level_path = pyramid.level_paths[0]
        chunked.check_declared_size(
            nodes[level_path], filter(Path.is_file, (source.path / level_path).rglob("*"))
        )
    is_lossy = any(_has_lossy_codec(nodes[pyramid.level_paths[0]]) for pyramid in pyramids)
    header = {f"/{path}": json.dumps(dict(nodes[path].attrs)) for path in selected_paths}
    return ImageFile(
        images=[pyramid.image for pyramid in pyramids],
        layers=[pyramids_by_path[path].image for path in label_paths],
        metadata=Metadata(header=header),
        native=_Native(source.path, pyramids),
        native_change_notes=["lossy compression replaced by Zstandard"] * is_lossy,
        native_only_metadata=["the rest of the Zarr store"] if len(nodes) > 1 else [],
    )


def write_directory(directory: Path, contents: ImageFile[_Native], options: WriteOptions) -> None:
    native = contents.require_native()
    replaced_paths = {
        native.directory / level_path
        for pyramid in native.pyramids
        for level_path in pyramid.level_paths
    }

    def list_chunk_files(parent: str, names: list[str]) -> list[str]:
        return (
            [name for name in names if name not in METADATA_FILES]
            if Path(parent) in replaced_paths
            else []
        )

    _copy_tree(native.directory, directory, list_chunk_files)
    for pyramid, image in zip(native.pyramids, contents.images, strict=True):
        _write_pyramid(directory, pyramid, image, options.history)
    if (xml_path := directory / OME_XML).is_file():
        input_encoding, output_encoding = (
            native.pyramids[0].image.encoding,
            contents.images[0].encoding,
        )
        xml_path.write_bytes(
            ome.update_sample_type(
                xml_path.read_bytes(), input_encoding.dtype, output_encoding.dtype
            )
        )
    root = zarr.open(directory, mode="r")
    if isinstance(root, zarr.Group) and root.metadata.consolidated_metadata:
        zarr.consolidate_metadata(directory)


def _write_pyramid(directory: Path, pyramid: _Pyramid, result: Image, history: str) -> None:
    image, encoding, is_ome = result, result.encoding, pyramid.group_path is not None
    for level_path in pyramid.level_paths:
        array: Any = zarr.open_array(directory / level_path, mode="r+")
        packing = _read_packing(array, is_ome=is_ome)
        if packing.is_changed_by(result) or _has_lossy_codec(array):
            array = _recreate_array(directory / level_path, array, packing, result)
        chunked_array = _wrap_array(_SynchronousArray(array), pyramid.axis_letters)
        level_image = _build_image(array, pyramid.axis_letters, is_ome=is_ome)
        chunked_array.write_image(
            packing.keep_samples_valid(image)
            if level_path == pyramid.level_paths[0]
            else _downsample_image(image, level_image)
        )
        array.attrs["denoise_history"] = history
        image = level_image
    old_encoding = pyramid.image.encoding
    if pyramid.group_path is not None and (encoding.scale, encoding.zero) != (
        old_encoding.scale,
        old_encoding.zero,
    ):
        _update_display_windows(directory / pyramid.group_path, old_encoding, encoding)


def _update_display_windows(
    group_directory: Path, old_encoding: SampleEncoding, encoding: SampleEncoding
) -> None:
    """Re-encode the limits in the `omero` metadata, which are stored samples."""
    group = zarr.open_group(group_directory, mode="r+")
    attributes: Any = group.attrs.asdict()
    for channel in attributes.get("ome", attributes).get("omero", {}).get("channels", ()):
        window = channel.get("window", {})
        for key in window.keys() & {"min", "max", "start", "end"}:
            window[key] = encoding.encode(
                old_encoding.decode(np.array([window[key]], float))
            ).item()
    group.attrs.put(attributes)


def _copy_tree(
    source: Path, destination: Path, ignore: Callable[[str, list[str]], list[str]]
) -> None:
    """Copy a directory tree without its file modes, which may be read-only."""
    names = [path.name for path in source.iterdir()]
    for name in set(names) - set(ignore(str(source), names)):
        if (source / name).is_dir():
            (destination / name).mkdir()
            _copy_tree(source / name, destination / name, ignore)
        else:
            shutil.copyfile(source / name, destination / name)


def _walk_nodes(node: Any) -> Iterator[tuple[str, Any]]:
    yield node.path, node
    if isinstance(node, zarr.Group):
        for _, member in sorted(node.members()):
            yield from _walk_nodes(member)


def _is_image_array(node: Any) -> bool:
    return isinstance(node, zarr.Array) and node.ndim >= 2 and node.dtype.kind in "uif"


def _is_declared_label(directory: Path) -> bool:
    """Return whether the node in `directory`, or a group above it, is declared to hold labels."""
    directory = directory.resolve()
    for node_directory in takewhile(is_zarr, (directory, *directory.parents)):
        node = zarr.open(node_directory, mode="r")
        attributes = node.attrs.get("ome", node.attrs)
        lists_labels = node_directory.name == "labels" and "labels" in attributes
        if lists_labels or any(key in attributes for key in ("image-label", *cf.FLAG_ATTRIBUTES)):
            return True
    return False


def _has_lossy_codec(array: Any) -> bool:
    codecs = (*array.filters, *array.compressors, *filter(None, [array.serializer]))
    names = (getattr(codec, "codec_id", None) or codec.to_dict()["name"] for codec in codecs)
    return any(name.removeprefix("numcodecs.") not in LOSSLESS_CODECS for name in names)


def _read_packing(array: Any, *, is_ome: bool) -> cf.Packing:
    """Return the packing of `array` as xarray reads it, which differs between the Zarr formats."""
    attributes = dict(array.attrs)
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes and not is_ome:
        attributes.setdefault("_FillValue", array.fill_value)
    elif array.dtype.kind == "f" and isinstance(text := attributes.get("_FillValue"), str):
        attributes["_FillValue"] = struct.unpack("<d", base64.b64decode(text))
    return cf.parse_packing(attributes, array.dtype)


def _build_image(array: Any, axis_letters: str, *, is_ome: bool) -> Image:
    packing = _read_packing(array, is_ome=is_ome)
    return packing.describe_image(_wrap_array(array, axis_letters).to_image(packing.encoding.dtype))


def _wrap_array(array: Any, axis_letters: str) -> chunked.ChunkedArray:
    return chunked.ChunkedArray(array, axis_letters, array.shards or array.chunks)


def _open_plain_array(source: Source, array: Any) -> _Pyramid:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    axis_letters = chunked.resolve_axis_letters(array.shape, names or (), source.axes)
    return _Pyramid(
        [array.path],
        axis_letters,
        replace(_build_image(array, axis_letters, is_ome=False), name=array.path),
    )


def _open_multiscale(source: Source, group: Any, attributes: Any) -> _Pyramid:
    multiscale = attributes["multiscales"][0]
    arrays = [group[dataset["path"]] for dataset in multiscale["datasets"]]
    if not _is_image_array(arrays[0]):
        raise DenoiseError(f"{arrays[0].path} is not an image of real numbers")
    # Before version 0.4, the axes were bare names, or always these five.
    axes = [
        axis if isinstance(axis, dict) else {"name": axis}
        for axis in multiscale.get("axes", "tczyx")
    ]
    names = [
        axis["type"] if axis.get("type") in ("time", "channel") else axis["name"] for axis in axes
    ]
    axis_letters = chunked.resolve_axis_letters(arrays[0].shape, names, None)
    scale = np.ones(len(axis_letters))
    for node in (multiscale["datasets"][0], multiscale):
        for transform in node.get("coordinateTransformations", ()):
            scale *= transform.get("scale", 1)
    steps = zip(axis_letters, scale, axes, strict=True)
    channels = attributes.get("omero", {}).get("channels", ())
    image = replace(
        _build_image(arrays[0], axis_letters, is_ome=True),
        name=group.path,
        spacing=sum(
            (
                units.convert_spacing({letter: step}, axis.get("unit"))
                for letter, step, axis in steps
            ),
            (),
        ),
        channel_names=tuple(str(channel.get("label", "")) for channel in channels),
    )
    return _Pyramid([array.path for array in arrays], axis_letters, image, group.path)


def _recreate_array(path: Path, array: Any, packing: cf.Packing, image: Image) -> Any:
    """Replace the chunkless `array` at `path` by one for `image`, with lossless codecs."""
    version, attributes = array.metadata.zarr_format, dict(array.attrs)
    encoding, updates = image.encoding, packing.update_attributes(image)
    fill_value = array.fill_value
    if "_FillValue" in updates and "_FillValue" not in attributes:  # it is `fill_value`
        fill_samples = updates.pop("_FillValue")
        fill_value = None if fill_samples is None else fill_samples[0]
    elif fill_value is not None:
        fill_value = encoding.encode(packing.encoding.decode(np.array([fill_value])))[0]
    for name, samples in updates.items():
        if samples is None:
            attributes.pop(name, None)
        elif name == "_FillValue" and version == 3 and encoding.dtype.kind == "f":
            attributes[name] = base64.b64encode(struct.pack("<d", samples[0])).decode()
        else:
            attributes[name] = samples.squeeze().tolist()
    separator = getattr(array.metadata, "dimension_separator", ".")
    return zarr.create_array(
        path,
        shape=array.shape,
        dtype=encoding.dtype,
        fill_value=fill_value,
        chunks=array.chunks,
        shards=array.shards,
        compressors="auto" if _has_lossy_codec(array) else array.compressors,
        attributes=attributes,
        zarr_format=version,
        chunk_key_encoding={"name": "v2", "separator": separator} if version == 2 else None,
        dimension_names=getattr(array.metadata, "dimension_names", None),
        overwrite=True,
    )


def _downsample_image(source: Image, target: Image) -> Image:
    """Return an image shaped like `target`, of the block means of unmasked `source` pixels."""
    outer_shapes = [[length for _, length in image.plane_axes] for image in (source, target)]
    outer_edges = list(map(_compute_block_edges, *outer_shapes, strict=True))
    row_edges, column_edges = map(
        _compute_block_edges, source.plane_shape[:2], target.plane_shape[:2], strict=True
    )

    def sum_blocks(plane: NDArray) -> NDArray:
        sums = np.add.reduceat(plane[: row_edges[-1]], row_edges[:-1], axis=0, dtype=float)
        return np.add.reduceat(sums[:, : column_edges[-1]], column_edges[:-1], axis=1)

    block_areas = np.outer(np.diff(row_edges), np.diff(column_edges))[..., None]

    def read_plane(plane_index: int) -> NDArray:
        index = np.unravel_index(plane_index, outer_shapes[1])
        block_shape = [
            edges[coordinate + 1] - edges[coordinate]
            for edges, coordinate in zip(outer_edges, index, strict=True)
        ]
        total, counts = np.zeros((2, *target.plane_shape))
        for offset in np.ndindex(*block_shape):
            source_index = [
                edges[coordinate] + step
                for edges, coordinate, step in zip(outer_edges, index, offset, strict=True)
            ]
            source_plane_index = (
                int(np.ravel_multi_index(source_index, outer_shapes[0])) if source_index else 0
            )
            plane = source.read(source_plane_index)
            is_masked = replace(source, alpha_index=None).compute_mask(source_plane_index, plane)
            total += sum_blocks(plane if is_masked is None else np.where(is_masked, 0, plane))
            counts += block_areas if is_masked is None else sum_blocks(~is_masked)
        means = np.where(counts, total / np.maximum(counts, 1), source.encoding.no_data or 0)
        return SampleEncoding(target.encoding.dtype).encode(means)

    return replace(target, read=read_plane)


def _compute_block_edges(source_length: int, target_length: int) -> NDArray:
    """Return the block edges along an axis, at an integer factor if one relates the lengths."""
    for factor in (
        round(source_length / target_length),
        -(-source_length // target_length),
        source_length // target_length,
    ):
        if factor and target_length in (source_length // factor, -(-source_length // factor)):
            return np.minimum(np.arange(target_length + 1) * factor, source_length)
    return np.arange(target_length + 1) * source_length // target_length


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_directory=write_directory)
