"""OpenEXR. Radiance layers are denoised; depth, normals, IDs and other data layers are copied.

The OpenEXR library reads the headers and writes. OpenImageIO decodes, because it converts
subsampled chroma to RGB, and raises on corrupt data where OpenEXR prints a message and continues.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import OpenEXR
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import Image, build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import icc, oiio, roles
from denoise.io.limits import check_plane_size
from denoise.io.model import ImageFile, Metadata, Source, WriteOptions

DEEP_STORAGE_TYPES = (OpenEXR.deepscanline, OpenEXR.deeptile)
LOSSLESS_COMPRESSIONS = ("NO", "RLE", "ZIPS", "ZIP", "PIZ", "HTJ2K256", "HTJ2K32")
STALE_ATTRIBUTES = ("channels", "preview", "chunkCount")
# Of the negative samples' sum to the positive ones'. Filter ringing stays far below it.
MAX_NEGATIVE_RATIO = 0.5
_LayerLocation = tuple[int, list[str]]  # part index and channel names


@dataclass(frozen=True)
class _Part:
    name: str
    header: dict[str, Any]
    channels: dict[str, NDArray]


@dataclass(frozen=True)
class _Native:
    parts: list[_Part]
    layer_locations: list[_LayerLocation]  # of each image


def read_file(source: Source) -> ImageFile[_Native]:
    part_headers = OpenEXR.File(source.open(), header_only=True).parts
    for part in part_headers:
        if part.header.get("type") in DEEP_STORAGE_TYPES:
            raise NotImplementedError("deep pixels")
        (left, top), (right, bottom) = np.array(part.header["dataWindow"]).tolist()
        height, width = bottom - top + 1, right - left + 1
        check_plane_size(height, width, 2 * height * width * len(part.header["channels"]))
    is_subsampled = any(
        channel.xSampling > 1 for part in part_headers for channel in part.header["channels"]
    )
    image_input = oiio.open_image(source, subsampled_exr=is_subsampled)
    parts = [
        _Part(part.name(), dict(part.header), oiio.read_channels(image_input, part_index))
        for part_index, part in enumerate(part_headers)
    ]
    layer_locations = [
        (part_index, channel_names)
        for part_index, part in enumerate(parts)
        for channel_names in _list_radiance_layers(part, len(parts))
    ]
    if not layer_locations:
        raise DenoiseError(
            "this OpenEXR file has only data layers, and no radiance in R, G and B, or in Y"
        )
    denoised_channels = {
        (part_index, name)
        for part_index, channel_names in layer_locations
        for name in channel_names
    }
    all_channels = [
        (part_index, name) for part_index, part in enumerate(parts) for name in part.channels
    ]
    changes = [
        "lossy compression replaced by ZIP" for part in parts if not _is_lossless(part.header)
    ]
    if any(
        "tiles" in part.header and part.header["tiles"].mode != OpenEXR.ONE_LEVEL for part in parts
    ):
        changes.append("reduced-size levels dropped")
    if any("preview" in part.header for part in parts):
        changes.append("dropped: the preview")
    if data_names := [
        name for index, name in all_channels if (index, name) not in denoised_channels
    ]:
        layer_names = dict.fromkeys(name.rpartition(".")[0] or name for name in data_names)
        changes.append(f"copied as data, not denoised: {', '.join(layer_names)}")
    if is_subsampled:
        changes.append("luminance and chroma written as RGB")
    images = [
        _build_image(parts[part_index], channel_names, channel_names[0].rpartition(".")[0])
        for part_index, channel_names in layer_locations
    ]
    return ImageFile(
        images=images,
        layers=[
            _build_image(parts[part_index], [name], name)
            for part_index, name in all_channels
            if (part_index, name) not in denoised_channels
        ],
        metadata=_extract_metadata(parts[0].header, images[0]),
        native=_Native(parts, layer_locations),
        native_change_notes=changes,
    )


def write_file(file: BinaryIO, contents: ImageFile[_Native], options: WriteOptions) -> None:
    native = contents.require_native()
    pixels: dict[tuple[int, str], Any] = {}
    for (part_index, channel_names), image in zip(
        native.layer_locations, contents.images, strict=True
    ):
        plane = image.read(0)
        pixels |= {
            (part_index, name): plane[..., channel_index]
            for channel_index, name in enumerate(channel_names)
        }
    parts = []
    for part_index, part in enumerate(native.parts):
        linear_names = {channel.name for channel in part.header["channels"] if channel.pLinear}
        channels = {}
        for name, input_samples in part.channels.items():
            samples = np.ascontiguousarray(pixels.get((part_index, name), input_samples))
            channels[name] = OpenEXR.Channel(name, samples, 1, 1, name in linear_names)
        header = _build_output_header(part.header) | {"denoiseHistory": options.history}
        parts.append(OpenEXR.Part(header, channels, part.name))
    try:
        OpenEXR.File(parts).write(file)
    except RuntimeError as error:  # the library reports a full disk as RuntimeError
        raise OSError(str(error)) from error


def _list_radiance_layers(part: _Part, part_count: int) -> list[list[str]]:
    """Return the channel names of each layer that holds radiance, with alpha last."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name, channel in part.channels.items():
        layer, _, role = name.rpartition(".")
        if channel.dtype.kind == "f":
            layers[layer][{"red": "R", "green": "G", "blue": "B"}.get(role, role.upper())] = name
    radiance_layers = []
    for layer, names_by_role in sorted(layers.items()):
        color_roles = (
            "RGB" if names_by_role.keys() >= set("RGB") else "" if "X" in names_by_role else "Y"
        )
        if not color_roles or color_roles[0] not in names_by_role:
            continue
        layer_name = f"{part.name if part_count > 1 else ''} {layer}".strip()
        is_data = part.header.get("colorInteropID") == "data" or roles.is_render_data_name(
            layer_name
        )
        # A render has other layers too; a lone layer may be a noisy dark frame.
        if layer_name and (part_count > 1 or len(layers) > 1):
            is_data |= any(_is_signed(part.channels[names_by_role[role]]) for role in color_roles)
        if not is_data:
            radiance_layers.append(
                [names_by_role[role] for role in color_roles + "A" if role in names_by_role]
            )
    return radiance_layers


def _is_signed(channel: NDArray) -> bool:
    """Return whether `channel` has too much negative mass to be radiance, as vectors have."""
    is_finite = np.isfinite(channel)
    negative_sum = -channel.sum(dtype=float, where=is_finite & (channel < 0))
    return negative_sum > MAX_NEGATIVE_RATIO * channel.sum(
        dtype=float, where=is_finite & (channel > 0)
    )


def _build_image(part: _Part, channel_names: list[str], name: str) -> Image:
    channels = [part.channels[channel_name] for channel_name in channel_names]
    shape = (channels[0].shape[0], channels[0].shape[1], len(channel_names))
    encoding = SampleEncoding(np.result_type(*channels))
    premultiplied = len(channel_names) % 2 == 0
    name = " ".join(filter(None, (part.name, name)))
    return build_photo_image(
        shape, encoding, lambda _: np.dstack(channels), premultiplied=premultiplied, name=name
    )


def _extract_metadata(header: dict[str, Any], image: Image) -> Metadata:
    """Return the header as text, with an ICC profile that marks the samples as linear light."""
    chromaticities = header.get("chromaticities")
    profile = icc.build_profile(
        (*chromaticities[6:], *chromaticities[:6]) if chromaticities else icc.SRGB_CHROMATICITIES,
        gamma=1,
    )
    text_fields = {key: str(value) for key, value in header.items() if key not in STALE_ATTRIBUTES}
    return Metadata(icc=icc.match_color_space(profile, image.color_space), header=text_fields)


def _is_lossless(header: dict[str, Any]) -> bool:
    return header["compression"].name.removesuffix("_COMPRESSION") in LOSSLESS_COMPRESSIONS


def _build_output_header(header: dict[str, Any]) -> dict[str, Any]:
    output_header = {key: value for key, value in header.items() if key not in STALE_ATTRIBUTES}
    if not _is_lossless(header):
        output_header["compression"] = OpenEXR.ZIP_COMPRESSION
    if "tiles" in header:
        tiles = output_header["tiles"] = OpenEXR.TileDescription()
        tiles.xSize, tiles.ySize = header["tiles"].xSize, header["tiles"].ySize
    return output_header


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_file=write_file)
