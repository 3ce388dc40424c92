"""The report's notes on what a video output's container and codec don't keep."""

import re
from dataclasses import replace

from denoise.io.formats.video import muxing, selection, side_data, trimming
from denoise.io.formats.video.decoding import decode_frames
from denoise.io.formats.video.native import NativeVideo
from denoise.io.model import UNSPECIFIED_CODE_POINT, WriteOptions

# These tags describe the input's container, not its content.
CONTAINER_TAG_PATTERN = re.compile(
    "(?i)major_brand|minor_version|compatible_brands|handler_name|vendor_id|encoded_by|software"
)
UNSET_TAGS = {("language", "und"), ("creation_time", "1970-01-01T00:00:00.000000Z")}
# The description of each frame attribute, and its value if it is unspecified.
FRAME_ATTRIBUTES = {
    "colorspace": ("the colour matrix", UNSPECIFIED_CODE_POINT),
    "color_primaries": ("the primaries", UNSPECIFIED_CODE_POINT),
    "color_trc": ("the transfer function", UNSPECIFIED_CODE_POINT),
    "color_range": ("the sample range", 0),
    "chroma_location": ("the chroma siting", 0),
}


def describe_output_changes(native: NativeVideo, options: WriteOptions) -> list[str]:
    """Return notes on the output. Those on dropped metadata come from writing one frame."""
    notes = []
    is_reduced_prores = (
        native.codec_name == "prores"
        and native.working_format.components[0].bits > selection.PRORES_BIT_DEPTH
        and not selection.requires_exact_samples(native, options)
    )
    if is_reduced_prores:
        notes.append("ProRes is encoded from 10 of its 12 bits; .tif keeps all")
    input_stream = native.frames.stream
    if native.can_copy_side_data:
        notes += [
            f"dropped if the container or codec changes: {name}"
            for name in side_data.list_container_only_names(input_stream)
        ]
    is_same_container = native.source.name.lower().endswith(options.suffix)
    needs_trial = not is_same_container or _get_content_tags(native)
    if needs_trial and (names := _list_dropped_metadata(native, options)):
        notes.append(f"not kept in {options.suffix}: {', '.join(names)}")
    return notes


def _list_dropped_metadata(native: NativeVideo, options: WriteOptions) -> list[str]:
    # A remux keeps the input's codec, which is also the first choice for a changed video.
    settings = selection.select_encoder(native, replace(options, is_unchanged=False))
    trial_frame = next(native.iter_writable_frames())
    container, stream = selection.encode_trial_frame(trial_frame, native, settings, options)
    with container:
        frame = next(decode_frames(container, stream))
        is_ycbcr = len(native.working_format.components) > 1 and not native.working_format.is_rgb
        names = [
            name
            for attribute, (name, unspecified_value) in FRAME_ATTRIBUTES.items()
            if getattr(native.first_frame, attribute)
            not in (unspecified_value, getattr(frame, attribute))
            and (is_ycbcr or attribute in ("color_primaries", "color_trc"))
        ]
        if (native.frames.stream.sample_aspect_ratio or 1) != (stream.sample_aspect_ratio or 1):
            names.append("the pixel aspect ratio")
        chapters = trimming.trim_chapters(
            native.frames.container.chapters(), native.frames.time_span
        )
        if chapters and not container.chapters():
            names.append("the chapters")
        # A muxer may rename a tag or reformat its value.
        output_texts = {
            text.lower()
            for owner in (container, *container.streams)
            for text in (*owner.metadata, *owner.metadata.values())
        }
        tag_names = [
            key
            for key, value in _get_content_tags(native).items()
            if output_texts.isdisjoint((key.lower(), value.lower()))
        ]
        if tag_names:
            names.append(f"tags ({', '.join(tag_names)})")
    return names


def _get_content_tags(native: NativeVideo) -> dict[str, str]:
    tags = trimming.trim_tags(native.frames.container.metadata, native.frames.time_span)
    tags |= muxing.get_video_tags(native)
    return {
        key: value
        for key, value in tags.items()
        if (key, value) not in UNSET_TAGS
        and not (CONTAINER_TAG_PATTERN.match(key) or muxing.STALE_TAG_PATTERN.match(key))
    }
