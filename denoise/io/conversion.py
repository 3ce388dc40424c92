"""Conversion of a file's images and metadata to another format, with notes on what is dropped."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import TIME
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import COLOR_SPACES, Image
from denoise.core.tiling import split_row_bands
from denoise.io.dtype_conversion import OutputTarget
from denoise.io.formats import JPEG, WEBP, exif, icc, jpeg_maps
from denoise.io.layout import UPRIGHT_ORIENTATION, orient_image
from denoise.io.model import CameraRawInfo, ImageFile, Metadata

METADATA_NAMES = {
    "exif": "EXIF",
    "icc": "the ICC profile",
    "cicp": "the colour space",
    "xmp": "XMP",
    "iptc": "IPTC",
    "resolution": "the resolution",
    "comment": "the description",
    "animation": "the frames' timing",
    "header": "the header",
}
MAX_JPEG_SEGMENT_BYTES = 65_500  # EXIF, XMP and IPTC must each fit in one segment


def convert_contents(contents: ImageFile, target: OutputTarget) -> tuple[ImageFile, list[str]]:
    """Return `contents` restricted to what `target.format` supports, and notes for the report.

    No pixels are read: the returned images convert their planes on demand.
    """
    notes = [
        target.report_loss(description, alternative="the input's format")
        for description in contents.native_only_pixels
    ]
    if contents.prepare_conversion:
        contents = replace(contents, images=contents.prepare_conversion(contents.images))
    if contents.camera:
        contents = _develop_raw(contents, contents.camera, target)
        notes.append("developed to sRGB, with no tone curve")
    if len(contents.images) > 1 and "series" not in target.format.features:
        notes.append(
            target.report_loss(f"{len(contents.images)} separate images (the first would stay)")
        )
        contents = replace(contents, images=contents.images[:1])
    if _is_animated(contents, target) and target.format.module == "avif":
        # Pillow writes the animation, in YCbCr and sRGB.
        features = tuple(name for name in target.format.features if name != "cicp")
        target = replace(target, format=replace(target.format, features=features))
        notes.append("an AVIF animation is never exact; .png would be")
    images, metadata = _convert_images(contents, target, notes)
    dropped_fields = _list_dropped_fields(metadata, target)
    layers = [
        layer
        for layer in contents.layers
        if _can_store_layer(layer, target, is_map=layer.name in contents.map_metadata)
    ]
    if dropped_names := _list_dropped_names(contents, target, dropped_fields, layers):
        notes.append(f"not kept in {target.format.name}: {', '.join(dropped_names)}")
    if layers:
        notes.append(f"copied as further images: {', '.join(layer.name for layer in layers)}")
    if "series" in target.format.features:
        images, layers = images + layers, []
    field_updates: dict[str, Any] = dict.fromkeys(dropped_fields)
    if metadata.xmp and "xmp" not in dropped_fields:
        field_updates["xmp"] = jpeg_maps.strip_attachment_properties(metadata.xmp)
    return ImageFile(
        images=images,
        layers=layers,
        map_metadata=contents.map_metadata,
        metadata=replace(metadata, **field_updates),
        lossy=contents.lossy and contents.substitute_suffix in target.format.suffixes,
    ), notes


def _develop_raw(contents: ImageFile, camera: CameraRawInfo, target: OutputTarget) -> ImageFile:
    """Return `contents` with its images developed to sRGB, in 16 bits where the format allows."""
    supported_dtypes = target.format.dtypes
    default_dtype = "uint16" if "uint16" in supported_dtypes else supported_dtypes[0]
    dtype = np.dtype(target.dtype or default_dtype)
    icc_profile = icc.build_profile() if "icc" in target.format.features else None
    return replace(
        contents,
        images=[camera.develop(image, dtype) for image in contents.images],
        metadata=replace(contents.metadata, icc=icc_profile),
    )


def _is_animated(contents: ImageFile, target: OutputTarget) -> bool:
    return contents.metadata.animation is not None and "animation" in target.format.features


def _convert_images(
    contents: ImageFile, target: OutputTarget, notes: list[str]
) -> tuple[list[Image], Metadata]:
    """Return the images with supported pages, channels, polarity and orientation.

    The metadata is updated to match. Changes are added to `notes`.
    """
    features, images = target.format.features, []
    for image in contents.images:
        _check_color_space_and_size(image, target)
        if image.plane_count > 1 and not _is_animated(contents, target) and "pages" not in features:
            notes.append(target.report_loss(f"{image.plane_count} pages (the first would stay)"))
            image = replace(image, plane_axes=())
        images.append(_convert_channels(image, target, notes))
    metadata = _convert_color_metadata(contents.metadata, images[0], target)
    if metadata.min_is_white and "min_is_white" not in features:
        images = list(map(_invert_image, images))
        notes.append("values inverted, since the input shows low values as bright")
    if (orientation := get_applied_orientation(contents, target)) != UPRIGHT_ORIENTATION:
        images = [orient_image(image, orientation) for image in images]
        metadata = exif.reset_orientation(metadata, transposed=orientation > 4)
        notes.append(f"turned upright, since {target.format.name} viewers ignore orientation")
    return images, metadata


def _list_dropped_fields(metadata: Metadata, target: OutputTarget) -> list[str]:
    """Return the fields of `metadata` that are set, but that the target format can't hold."""
    return [
        field
        for field in METADATA_NAMES
        if (value := getattr(metadata, field)) is not None
        and (field not in target.format.features or _is_too_large_for_jpeg(field, value, target))
    ]


def _list_dropped_names(
    contents: ImageFile, target: OutputTarget, dropped_fields: list[str], kept_layers: list[Image]
) -> list[str]:
    """Return the report's names for all that is dropped from `contents`."""
    features, images = target.format.features, contents.images
    has_time_spacing = "spacing" in features and TIME in dict(images[0].spacing)
    names = [
        METADATA_NAMES[field]
        for field in dropped_fields
        if not (field == "animation" and has_time_spacing)
    ]
    names += contents.native_only_metadata
    names += [f"the layer {layer.name}" for layer in contents.layers if layer not in kept_layers]
    if images[0].is_complex and "complex" not in features:
        names.append("the complex type (its parts become two channels)")
    if "maps" not in features:
        names += [
            f"the metadata of the layer {layer.name}"
            for layer in kept_layers
            if layer.name in contents.map_metadata
        ]
    if "no_data" not in features and any(image.encoding.no_data is not None for image in images):
        names.append("the no-data value")
    if "spacing" not in features and any(image.spacing for image in images):
        names.append("the spacing")
    return names


def get_applied_orientation(contents: ImageFile, target: OutputTarget) -> int:
    """Return the EXIF orientation that a conversion to `target` applies to the pixels."""
    should_orient = target.is_conversion and target.format.ignores_orientation
    return (
        exif.parse_orientation(contents.metadata.exif or b"")
        if should_orient
        else UPRIGHT_ORIENTATION
    )


def _convert_color_metadata(metadata: Metadata, image: Image, target: OutputTarget) -> Metadata:
    """Return `metadata` with the colour space in a form that the target format's viewers read."""
    is_cicp_unsupported = metadata.cicp and "cicp" not in target.format.features
    if (
        is_cicp_unsupported
        and metadata.cicp
        and (icc_profile := icc.build_cicp_profile(metadata.cicp) or metadata.icc)
    ):
        metadata = replace(metadata, icc=icc_profile, cicp=None)
    is_always_rgb = target.format is WEBP or target.format.module == "bmp"
    color_space = "rgb" if is_always_rgb else image.color_space
    return replace(metadata, icc=metadata.icc and icc.match_color_space(metadata.icc, color_space))


def _can_store_layer(layer: Image, target: OutputTarget, *, is_map: bool) -> bool:
    output_format = target.format
    is_supported_map = is_map and layer.alpha_index is None and "maps" in output_format.features
    return ("series" in output_format.features or is_supported_map) and (
        layer.encoding.dtype.name in output_format.dtypes
        or output_format.holds_bit_depth(layer.encoding.peak)
    )


def _invert_image(image: Image) -> Image:
    range_sum = 0 if image.encoding.dtype.kind == "f" else sum(image.encoding.limits)
    return _map_rows(image, lambda rows: range_sum - rows, image.plane_shape[2])


def _is_too_large_for_jpeg(field: str, value: object, target: OutputTarget) -> bool:
    has_size_limit = target.format is JPEG and field != "icc"
    return has_size_limit and isinstance(value, bytes | str) and len(value) > MAX_JPEG_SEGMENT_BYTES


def _check_color_space_and_size(image: Image, target: OutputTarget) -> None:
    output_format = target.format
    if image.color_space not in output_format.color_spaces:
        raise DenoiseError(
            f"{output_format.name} can't hold {image.color_space.upper()} colour; write .tif"
        )
    if max(image.plane_shape[:2]) > output_format.max_side:
        raise DenoiseError(
            f"{output_format.name} holds at most {output_format.max_side} pixels a side; write .tif"
        )


def _convert_channels(image: Image, target: OutputTarget, notes: list[str]) -> Image:
    """Return `image` without unsupported extra channels or alpha. Losses are added to `notes`."""
    capabilities = target.format.features
    kept_samples = list(range(len(COLOR_SPACES[image.color_space])))
    if image.extra_sample_count and "bands" not in capabilities:
        notes.append(target.report_loss(f"{image.extra_sample_count + len(kept_samples)} channels"))
        alpha_index = None if image.alpha_index is None else len(kept_samples)
        kept_samples += [] if image.alpha_index is None else [image.alpha_index]
        image = _map_rows(
            image, lambda rows: rows[..., kept_samples], len(kept_samples), alpha_index=alpha_index
        )
    if image.alpha_index is None:
        return image
    if image.premultiplied and "premultiplied" not in capabilities:
        unpremultiply = partial(_unpremultiply_alpha, image)
        image = _map_rows(image, unpremultiply, image.plane_shape[2], premultiplied=False)
    if "alpha" in capabilities:
        return image
    return _map_rows(
        image, partial(_composite_on_white, image), image.plane_shape[2] - 1, alpha_index=None
    )


def _map_rows(
    image: Image, transform: Callable[[NDArray], NDArray], sample_count: int, **field_overrides: Any
) -> Image:
    """Return an image that applies `transform` to each plane, one band of rows at a time."""

    def read_plane(plane_index: int) -> NDArray:
        plane = image.read(plane_index)
        return np.concatenate([transform(plane[rows]) for rows in split_row_bands(plane)])

    return replace(
        image,
        plane_shape=(*image.plane_shape[:2], sample_count),
        read=read_plane,
        **field_overrides,
    )


def _unpremultiply_alpha(image: Image, rows: NDArray) -> NDArray:
    alpha, opaque_alpha = rows[..., image.alpha_index, None], image.full_alpha
    straight_rows = SampleEncoding(rows.dtype).encode(
        rows * (opaque_alpha / np.where(alpha > 0, alpha, opaque_alpha))
    )
    straight_rows[..., image.alpha_index] = alpha[..., 0]
    return straight_rows


def _composite_on_white(image: Image, rows: NDArray) -> NDArray:
    assert image.alpha_index is not None
    opacity = rows[..., image.alpha_index, None] / image.full_alpha
    color = np.delete(rows, image.alpha_index, axis=2)
    white_value = 0 if image.color_space == "cmyk" else image.full_alpha
    return SampleEncoding(rows.dtype).encode(color * opacity + white_value * (1 - opacity))
