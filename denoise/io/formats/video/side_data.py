"""A video stream's side data: HDR mastering data, projection, stereo layout and Dolby Vision."""

import struct
from typing import Any

import av

MASTERING_DISPLAY, LIGHT_LEVEL = "mastering_display_metadata", "content_light_level"
DOLBY_VISION, AMBIENT_ENVIRONMENT = "dovi_conf", "ambient_viewing_environment"
DOLBY_VISION_IPT_PROFILE = 5  # has no base layer that is viewable without the metadata
# The writer sets these itself, or they describe only the input's bitstream.
REGENERATED_TYPES = {"display_matrix", "palette", "cpb_properties"}
DYNAMIC_HDR_NAMES = {
    "DYNAMIC_HDR_PLUS": "HDR10+",
    "DYNAMIC_HDR_VIVID": "HDR Vivid",
    "DOVI_RPU_BUFFER": "Dolby Vision",
}


def get_hdr_metadata(frame: Any, stream: Any) -> dict[str, bytes]:
    """Return the static HDR metadata by type, from the bitstream or else from the container."""
    container_data = stream.codec_context.coded_side_data
    return {
        name: bytes(data)
        for name in (MASTERING_DISPLAY, LIGHT_LEVEL)
        if (data := frame.side_data.get(name.upper()) or container_data.get(name))
    }


def format_hdr_parameters(hdr_metadata: dict[str, bytes], encoder_name: str) -> list[str]:
    """Return the `name=value` parameters that make an encoder write `hdr_metadata`."""
    display_name, light_level_name, chromaticity_scale, luminance_scale = {
        "libx264": ("mastering-display", "cll", 50_000, 10_000),
        "libx265": ("master-display", "max-cll", 50_000, 10_000),
        "libsvtav1": ("mastering-display", "content-light", 1, 1),
    }[encoder_name]
    number_format = ".5f" if chromaticity_scale == 1 else ".0f"
    parameters = []
    if MASTERING_DISPLAY in hdr_metadata:
        # AVMasteringDisplayMetadata: x and y of red, green, blue and white, then the minimum and
        # maximum luminance, as fractions.
        terms = struct.unpack_from("20i", hdr_metadata[MASTERING_DISPLAY])
        scales = [chromaticity_scale] * 8 + [luminance_scale] * 2
        values = [
            format(scale * numerator / (denominator or 1), number_format)
            for scale, numerator, denominator in zip(scales, terms[::2], terms[1::2], strict=True)
        ]
        display = "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(*values)
        parameters.append(f"{display_name}={display}")
    if LIGHT_LEVEL in hdr_metadata:
        content_level, average_level = struct.unpack_from("2I", hdr_metadata[LIGHT_LEVEL])
        parameters.append(f"{light_level_name}={content_level},{average_level}")
    return parameters


def can_copy_side_data(stream: Any) -> bool:
    """Return whether the container has side data, all of which is true of a re-encoded `stream`."""
    return bool(_list_container_types(stream)) and not _has_enhancement_layer(stream)


def describe_dropped_side_data(frame: Any, stream: Any) -> list[str]:
    """Return the names of the side data that no output keeps.

    Raise NotImplementedError if the colors would be wrong without it.
    """
    dolby_vision = stream.codec_context.coded_side_data.get(DOLBY_VISION)
    if dolby_vision and dolby_vision[2] == DOLBY_VISION_IPT_PROFILE:
        raise NotImplementedError(f"Dolby Vision profile {DOLBY_VISION_IPT_PROFILE}")
    names = [
        f"{name} metadata" for key, name in DYNAMIC_HDR_NAMES.items() if frame.side_data.get(key)
    ]
    is_in_container = AMBIENT_ENVIRONMENT in stream.codec_context.coded_side_data
    if frame.side_data.get(AMBIENT_ENVIRONMENT.upper()) and not is_in_container:
        names.append("the ambient viewing environment")
    if stream.disposition & av.stream.Disposition.multilayer:
        names.append("the second view")
    if _has_enhancement_layer(stream):
        names += list_container_only_names(stream)
    return names


def list_container_only_names(stream: Any) -> list[str]:
    """Return the names of the side data that is kept only if `can_copy_side_data`."""
    types = _list_container_types(stream) - {MASTERING_DISPLAY, LIGHT_LEVEL, DOLBY_VISION}
    return [f"the {name.replace('_', ' ')} record" for name in sorted(types)]


def _list_container_types(stream: Any) -> set[str]:
    return stream.codec_context.coded_side_data.keys() - REGENERATED_TYPES


def _has_enhancement_layer(stream: Any) -> bool:
    is_multilayer = bool(stream.disposition & av.stream.Disposition.multilayer)
    return is_multilayer or DOLBY_VISION in stream.codec_context.coded_side_data
