"""The encoders' options, and the video stream of an output container."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import av

from denoise.io.formats.video import fields, side_data
from denoise.io.formats.video.decoding import COLOR_ATTRIBUTES
from denoise.io.formats.video.native import NativeVideo


class QuantizerScale(NamedTuple):
    """The values of a lossy encoder's quantizer."""

    at_min_quality: int
    at_max_quality: int
    maximum: int
    steps_per_halving: int  # of the file size, approximately


# A linear quantizer halves the size in few steps; a rate factor is logarithmic.
QUANTIZER_SCALES = {
    "libx264": QuantizerScale(51, 0, 51, 6),
    "libx264rgb": QuantizerScale(51, 0, 51, 6),
    "libx265": QuantizerScale(51, 0, 51, 6),
    "libvpx": QuantizerScale(63, 4, 63, 14),
    "libvpx-vp9": QuantizerScale(63, 0, 63, 12),
    "libsvtav1": QuantizerScale(63, 1, 63, 12),
    "mjpeg": QuantizerScale(6, 1, 31, 4),
    "mpeg4": QuantizerScale(6, 1, 31, 3),
    "prores_ks": QuantizerScale(6, 1, 64, 6),
}
LOSSY_ENCODERS = {
    "h264": ("libx264", "libx264rgb"),
    "hevc": ("libx265",),
    "vp8": ("libvpx",),
    "vp9": ("libvpx-vp9",),
    "av1": ("libsvtav1",),
    "mjpeg": ("mjpeg",),
    "mpeg4": ("mpeg4",),
    "prores": ("prores_ks",),
    "dvvideo": ("dvvideo",),
}
# Within 0.2 dB of the default preset at the same size. Each frame of lookahead takes memory.
X264_OPTIONS = {"preset": "faster", "rc-lookahead": "12"}
ENCODER_OPTIONS = {
    "libx264": X264_OPTIONS,
    "libx264rgb": X264_OPTIONS,
    "libx265": {"preset": "fast", "a53cc": "1", "x265-params": "log-level=none:info=0"},
    "libvpx": {"b": str(10**9), "auto-alt-ref": "0"},  # alpha excludes alternate references
    "libvpx-vp9": {"b": "0", "cpu-used": "4"},
    "ffv1": {"level": "3"},  # version 3 has checksums
}
# These gain about 1 dB at the same size, in three times the time.
THOROUGH_OPTIONS = {
    name: {"preset": "slower", "tune": "psnr"} for name in ("libx264", "libx264rgb")
}
# SVT-AV1's lossless mode is absent, since it changes a few samples of some 10-bit videos.
LOSSLESS_OPTIONS = {
    "libx264": {"qp": "0"},
    "libx264rgb": {"qp": "0"},
    "libx265": {"x265-params": "log-level=none:info=0:lossless=1"},
    "libvpx-vp9": {"lossless": "1"},
}
PARAMETER_OPTIONS = {
    "libx264": "x264-params",
    "libx265": "x265-params",
    "libsvtav1": "svtav1-params",
}
INTERLACING_FLAGS = {"libx264": "+ildct+ilme", "mpeg4": "+ildct+ilme", "prores_ks": "+ildct"}
PRORES_PROFILES = {"Proxy": "proxy", "LT": "lt", "Standard": "standard", "XQ": "4444xq"}
CONSTANT_RATE_MUXERS = ("avi", "yuv4mpegpipe")  # their time base is one frame
QUICKTIME_MUXERS = ("mp4", "mov", "3gp")
LAMBDA_PER_QUANTIZER = 118  # FFmpeg's FF_QP2LAMBDA
BT601_MATRIX, LIMITED_RANGE = 6, 1  # the ITU-T H.273 code, and FFmpeg's AVColorRange
# The NAL unit in which x264 lists its options, in 700 bytes. No decoder needs it.
X264_OPTIONS_PATTERN = re.compile(rb"\0\0\x01\x06\x05\xff*.{17}x264 - core [^\0]*\0\x80", re.DOTALL)
MAX_THREAD_COUNT = 16  # x265 rejects more
# The codec parameters that a muxer reads, and that differ between an input and its output.
ENCODED_ATTRIBUTES = (
    *(
        "extradata",
        "width",
        "height",
        "pix_fmt",
        "codec_tag",
        "level",
        "field_order",
    ),
    *("reorder_depth", "bits_per_coded_sample", "framerate", *COLOR_ATTRIBUTES),
)


@dataclass(frozen=True)
class EncoderSettings:
    name: str
    pixel_format: str
    quantizer: int | None  # None if the encoder is lossless or has a fixed rate
    thread_count: int
    is_thorough: bool = False  # spend more time for a smaller file


def compute_quantizer(encoder_name: str, quality: int) -> int | None:
    """Return the quantizer for a `quality` from 1 to 100, or None if the encoder has none."""
    if encoder_name not in QUANTIZER_SCALES:
        return None
    worst_quantizer, best_quantizer, *_ = QUANTIZER_SCALES[encoder_name]
    return round(worst_quantizer + quality / 100 * (best_quantizer - worst_quantizer))


def add_video_stream(
    output: Any, native: NativeVideo, settings: EncoderSettings
) -> tuple[Any, Any]:
    """Add a stream that is described like the input's to `output`; return it and its encoder."""
    input_stream, muxer = native.frames.stream, output.format.name
    codec_name = av.Codec(settings.name, "w").canonical_name
    if codec_name == native.codec_name and native.can_copy_side_data:
        # PyAV passes side data to a muxer only through a template, whose stream can't encode.
        stream = output.add_stream_from_template(input_stream, opaque=True)
        encoder = av.CodecContext.create(settings.name, "w")
        encoder.flags |= stream.codec_context.flags & av.codec.context.Flags.global_header
        _configure_encoder(encoder, native, settings, muxer)
        encoder.open()
        for attribute in ENCODED_ATTRIBUTES:
            setattr(stream.codec_context, attribute, getattr(encoder, attribute))
        stream.codec_context.bit_rate = 0  # the muxer measures it
    else:
        stream = output.add_stream(settings.name)
        encoder = stream.codec_context
        _configure_encoder(encoder, native, settings, muxer)
    stream.time_base, stream.disposition = encoder.time_base, input_stream.disposition.value
    stream.disposition &= ~av.stream.Disposition.multilayer
    stream.set_display_matrix(native.display_matrix)
    return stream, encoder


def remove_x264_options(packet: Any) -> Any:
    """Return `packet` without the list of options, which can be a tenth of a small file."""
    data, removed_count = X264_OPTIONS_PATTERN.subn(b"", bytes(packet), 1)
    if not removed_count:
        return packet
    result = av.Packet(data)
    for attribute in ("pts", "dts", "duration", "time_base", "is_keyframe"):
        setattr(result, attribute, getattr(packet, attribute))
    return result


def set_codec_tag(codec_context: Any, muxer: str) -> None:
    if codec_context.codec.canonical_name == "hevc" and muxer in QUICKTIME_MUXERS:
        codec_context.codec_tag = "hvc1"  # the only tag that Apple's players accept


def _configure_encoder(
    encoder: Any, native: NativeVideo, settings: EncoderSettings, muxer: str
) -> None:
    frames, first_frame = native.frames, native.first_frame
    encoder.height, encoder.width = native.size
    encoder.pix_fmt, encoder.framerate = settings.pixel_format, frames.frame_rate
    is_constant_rate = muxer in CONSTANT_RATE_MUXERS
    encoder.time_base = 1 / frames.frame_rate if is_constant_rate else frames.time_base
    encoder.bit_rate = 0
    encoder.thread_type, encoder.thread_count = "AUTO", min(settings.thread_count, MAX_THREAD_COUNT)
    for attribute in COLOR_ATTRIBUTES:
        setattr(encoder, attribute, getattr(first_frame, attribute))
    if native.working_format.is_rgb and not av.VideoFormat(settings.pixel_format).is_rgb:
        encoder.colorspace, encoder.color_range = BT601_MATRIX, LIMITED_RANGE
    encoder.chroma_sample_location = first_frame.chroma_location
    if frames.stream.sample_aspect_ratio:
        encoder.sample_aspect_ratio = frames.stream.sample_aspect_ratio
    stated_order = frames.stream.codec_context.field_order
    encoder.field_order = stated_order if stated_order > fields.PROGRESSIVE else native.field_order
    set_codec_tag(encoder, muxer)
    # AVI has no timestamps by which to reorder frames.
    encoder.options = _build_options(native, settings) | ({"bf": "0"} if muxer == "avi" else {})


def _build_options(native: NativeVideo, settings: EncoderSettings) -> dict[str, str]:
    name, quantizer = settings.name, settings.quantizer
    is_thorough = settings.is_thorough and name in THOROUGH_OPTIONS
    options = dict((THOROUGH_OPTIONS if is_thorough else ENCODER_OPTIONS).get(name, {}))
    if quantizer is None:
        options |= LOSSLESS_OPTIONS.get(name, {})
    elif name == "prores_ks":
        options["global_quality"] = str(quantizer * LAMBDA_PER_QUANTIZER)
        options["profile"] = PRORES_PROFILES.get(native.frames.stream.profile, "auto")
    elif name in ("mjpeg", "mpeg4"):
        options |= {"qmin": str(quantizer), "qmax": str(quantizer)}
    else:
        options["crf"] = str(quantizer)
    if native.is_interlaced and name in INTERLACING_FLAGS:
        options["flags"] = INTERLACING_FLAGS[name]
    if native.hdr_metadata and (key := PARAMETER_OPTIONS.get(name)):
        parameters = side_data.format_hdr_parameters(native.hdr_metadata, name)
        options[key] = ":".join(filter(None, [options.get(key), *parameters]))
    return options
