"""AVIF, through libavif: `imagecodecs` codes still images, and Pillow codes animations."""

import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import AvifImagePlugin

from denoise.core.image import Image, build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import av1, boxes, exif, heif_container, heif_maps
from denoise.io.formats.animation import read_frames, save_frames
from denoise.io.model import (
    SRGB,
    ImageFile,
    MapMetadata,
    Source,
    WriteOptions,
    make_integer_encoding,
    parse_cicp,
)

DEFAULT_QUALITY, LOSSLESS_QUALITY = 90, 100
SPEED = 8  # of 10; slower settings take several times as long to save a few percent
IDENTITY_MATRIX = 0  # RGB without a conversion to YCbCr, which only lossless encoders choose
PRESERVED_BOXES = (b"pasp", b"clli", b"mdcv", b"amve")  # pixel aspect ratio and HDR light levels
type _Properties = list[boxes.Box]


def read_file(source: Source) -> ImageFile[_Properties]:
    data = source.path.read_bytes()
    container = heif_container.parse_container(data)
    _check_declared_sizes(container, data)
    info = _read_info(data)
    pillow_image = source.resources.enter_context(AvifImagePlugin.AvifImageFile(source.open()))
    image = _build_image(data, info)
    height, width, _ = image.plane_shape
    if _is_cropped(container, width, height):
        raise NotImplementedError("it is cropped by a clean aperture")
    # Pillow puts the container's rotation in the EXIF that it returns.
    metadata = exif.build_photo_metadata(
        exif=pillow_image.info.get("exif"), icc=info["iccprofile"], xmp=pillow_image.info.get("xmp")
    )
    metadata = replace(metadata, cicp=parse_cicp(info["primaries"], info["transfer"]))
    lossless = info["matrix"] == IDENTITY_MATRIX or av1.is_lossless(
        container.get_primary_bitstream()
    )
    if pillow_image.n_frames > 1:
        if image.encoding.dtype != np.uint8:
            raise NotImplementedError("an animation of more than 8 bits")
        image, animation = read_frames(pillow_image, mode=pillow_image.mode, play_count=0)
        metadata = replace(metadata, animation=animation)
    maps = heif_maps.list_maps(container)
    layers = []
    for name, map_container, _ in maps:
        map_data = heif_container.pack_container(map_container)
        layers.append(replace(_build_image(map_data, _read_info(map_data)), name=name))
    dropped_names = heif_maps.list_other_content(container, data)
    if metadata.animation:
        dropped_names = [name for name in dropped_names if name != heif_maps.OTHER_BOXES[b"moov"]]
        dropped_names += [f"the layer {layer.name}" for layer in layers]
    primary = container.items.get(container.primary_id)
    return ImageFile(
        images=[image],
        layers=[] if metadata.animation else layers,
        map_metadata={auxiliary.name: auxiliary.metadata for auxiliary in maps},
        metadata=metadata,
        native=primary.select_properties(*PRESERVED_BOXES) if primary else [],
        lossy=not lossless,
        # Pillow writes neither lossless RGB nor a colour space other than sRGB.
        substitute_suffix=".png" if metadata.animation and (lossless or metadata.cicp) else None,
        change_notes=[f"dropped: {name}" for name in dropped_names],
    )


def write_file(file: BinaryIO, contents: ImageFile[_Properties], options: WriteOptions) -> None:
    (image,), metadata = contents.images, contents.metadata
    quality = options.quality or (DEFAULT_QUALITY if contents.lossy else LOSSLESS_QUALITY)
    if metadata.animation:
        save_frames(file, contents, "AVIF", quality=quality, speed=SPEED, subsampling="4:4:4")
        return
    # Readers ignore the code points if there is an ICC profile.
    primaries, transfer = metadata.cicp or SRGB
    container = _encode_image(
        image, quality, primaries=primaries, transfer=transfer, iccprofile=metadata.icc
    )
    container.items[container.primary_id].properties += contents.native or []
    for layer in contents.layers:
        map_metadata = contents.map_metadata.get(layer.name, MapMetadata(auxiliary_type=layer.name))
        heif_maps.attach_map(container, _encode_image(layer, LOSSLESS_QUALITY), map_metadata)
    orientation = exif.parse_orientation(metadata.exif or b"")
    container.add_metadata(
        exif=metadata.exif,
        xmp=metadata.xmp,
        transforms=heif_container.ORIENTATION_PROPERTIES[orientation],
    )
    file.write(heif_container.pack_container(container))


def _encode_image(image: Image, quality: int, **color_options: Any) -> heif_container.Container:
    encoded = imagecodecs.avif_encode(
        np.ascontiguousarray(image.read(0)),
        quality,
        speed=SPEED,
        bitspersample=int(image.encoding.limits[1]).bit_length(),
        **color_options,
    )
    return heif_container.parse_container(bytes(encoded))


def _read_info(data: bytes) -> Mapping[str, Any]:
    try:
        return imagecodecs.avif_info(data, index=0)
    except imagecodecs.AvifError as error:
        if "Not implemented" in str(error):  # a valid feature that libavif lacks
            raise NotImplementedError(str(error)) from error
        raise


def _build_image(data: bytes, info: Mapping[str, Any]) -> Image:
    height, width, sample_count = (*info["shape"], 1)[:3]
    shape = (height, width, sample_count)
    return build_photo_image(
        shape,
        make_integer_encoding(info["bitspersample"]),
        lambda _: imagecodecs.avif_decode(data).reshape(shape),
    )


def _check_declared_sizes(container: heif_container.Container, data: bytes) -> None:
    """Raise if an item or track is larger than its frames, which libavif would scale up to it."""
    for item in container.items.values():
        if item.item_type == b"av01" and (coded_size := av1.get_max_size(item.data)):
            heif_container.check_declared_size(item.size, coded_size)
    if b"avis" in container.file_type and container.primary_id in container.items:
        tracks = boxes.iter_boxes(
            next((box[1] for box in boxes.iter_boxes(data) if box[0] == b"moov"), b"")
        )
        for track in (content for name, content in tracks if name == b"trak"):
            # The header ends with the width and height, in 16.16 fixed point.
            track_size = struct.unpack(">H2xH2x", dict(boxes.iter_boxes(track))[b"tkhd"][-8:])
            coded_size = av1.get_max_size(container.get_primary_bitstream())
            heif_container.check_declared_size(track_size, coded_size or track_size)


def _is_cropped(container: heif_container.Container, width: int, height: int) -> bool:
    """Return whether a clean aperture (`clap`) hides part of the `width`×`height` image."""
    primary = container.items.get(container.primary_id)
    aperture = dict(primary.properties).get(b"clap") if primary else None
    if aperture is None:
        return False
    numerators, denominators = np.frombuffer(aperture, ">u4", 4).reshape(2, 2).T
    return bool((numerators != denominators * np.array([width, height])).any())


ADAPTER = FormatAdapter[_Properties](read_file=read_file, write_file=write_file)
