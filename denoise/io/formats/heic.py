"""HEIC, through libheif. It is read-only, since the free HEVC encoder is under the GPL.

The default output is TIFF for a file with several images, and JPEG for a lossy 8-bit image without
alpha. Any other image becomes PNG, or AVIF if it has a gain map, which PNG can't hold.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pi_heif
from numpy.typing import NDArray

from denoise.core.image import Image, build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import exif, heif_container, heif_maps, hevc
from denoise.io.model import ImageFile, Metadata, Source, make_integer_encoding, parse_cicp


def read_file(source: Source) -> ImageFile[None]:
    data = source.path.read_bytes()
    container = heif_container.parse_container(data)  # libheif would skip truncated tiles
    for item in container.items.values():  # pi-heif crashes on a type that is not UTF-8
        content_type = item.description.partition(b"\0")[2]
        if not (item.item_type + content_type).isascii():
            raise ValueError(f"an item has the invalid type {item.item_type + content_type!r}")
    heif = _open_heif(data)
    primary = heif[heif.primary_index]
    info, validate_tiles = primary.info, cache(partial(_validate_tiles, container))
    heif_images = [primary, *(heif_image for heif_image in heif if heif_image is not primary)]
    images = [
        _build_image(heif_image, f"picture {index + 1}" if heif_images[1:] else "", validate_tiles)
        for index, heif_image in enumerate(heif_images)
    ]
    layers, map_metadata = [], {}
    dropped_names = heif_maps.list_other_content(container, data)
    for name, map_container, metadata in heif_maps.list_maps(container):
        # pi-heif lists no image if it can't decode the sample type.
        if map_file := _open_heif(heif_container.pack_container(map_container)):
            layers.append(_build_image(map_file[0], name, validate_tiles))
            map_metadata[name] = metadata
        else:
            dropped_names.append(f"the layer {name}, which the decoder can't read")
    lossy = info.get("chroma") != 444
    has_gain_map = any(metadata.is_gain_map for metadata in map_metadata.values())
    fits_jpeg = lossy and all(
        image.encoding.dtype == np.uint8 and image.alpha_index is None
        for image in (images[0], *layers[:has_gain_map])
    )
    suffix = ".jpg" if fits_jpeg else ".avif" if has_gain_map else ".png"
    if any(image.info["aux"] or image.info["depth_images"] for image in heif_images[1:]):
        dropped_names.append("the maps of the other pictures")
    return ImageFile(
        images=images,
        layers=layers,
        map_metadata=map_metadata,
        metadata=exif.reset_orientation(_extract_metadata(info)),
        decoded_orientation=container.get_orientation(),
        lossy=lossy,
        substitute_suffix=".tif" if images[1:] else suffix,
        native_only_metadata=dropped_names,
    )


def _open_heif(data: bytes) -> pi_heif.HeifFile:
    return pi_heif.open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False)


def _validate_tiles(container: heif_container.Container) -> None:
    """Raise if a coded image is damaged, unless it is a thumbnail, which is not used."""
    thumbnail_ids = container.list_sources(b"thmb", container.primary_id)
    for item_id, item in container.items.items():
        if item.item_type == b"hvc1" and item_id not in thumbnail_ids:
            hevc.validate_image(dict(item.properties)[b"hvcC"], item.data)


def _extract_metadata(info: dict[str, Any]) -> Metadata:
    metadata = exif.build_photo_metadata(
        exif=info["exif"], icc=info.get("icc_profile"), xmp=info.get("xmp")
    )
    if not (profile := info.get("nclx_profile")):
        return metadata
    cicp = parse_cicp(profile["color_primaries"], profile["transfer_characteristics"])
    return replace(metadata, cicp=cicp)


def _build_image(heif_image: Any, name: str, validate_tiles: Callable[[], None]) -> Image:
    channels, _, bit_depth = heif_image.mode.partition(";")  # such as RGBA;10
    shape = (heif_image.size[1], heif_image.size[0], len(channels))

    def read_plane(_: int) -> NDArray:
        validate_tiles()
        return np.array(heif_image).reshape(shape)  # a copy, since `heif_image` owns its buffer

    encoding = make_integer_encoding(int(bit_depth or 8))
    return build_photo_image(
        shape, encoding, read_plane, premultiplied=channels[-1] == "a", name=name
    )


ADAPTER = FormatAdapter[None](read_file=read_file)
