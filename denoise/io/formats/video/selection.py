"""Select the encoder for an output, by trying each candidate on one frame."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import av
import numpy as np

from denoise.core.errors import DenoiseError
from denoise.io.formats.video import encoders, fields, muxing, planes, side_data
from denoise.io.formats.video.decoding import decode_frames, open_video
from denoise.io.formats.video.encoders import EncoderSettings
from denoise.io.formats.video.native import NativeVideo
from denoise.io.model import WriteOptions

DEFAULT_QUALITY = 75  # CRF 13 for H.264, which is visually lossless
LOSSY_FALLBACK_CODECS = ("h264", "vp9", "hevc", "av1")
FINER_SUBSAMPLINGS = {"410p": "420p", "411p": "422p", "440p": "444p"}
PRORES_BIT_DEPTH = 10  # of the encoder's input; ProRes 4444 decodes to 12 bits


def requires_exact_samples(native: NativeVideo, options: WriteOptions) -> bool:
    return (native.is_lossless or options.is_unchanged) and options.quality is None


def select_encoder(native: NativeVideo, options: WriteOptions) -> EncoderSettings:
    """Return the first encoder whose output keeps the video's properties; the input's is first.

    FFmpeg's lists of supported formats are not enough: muxers drop alpha and mislabel raw pixel
    formats, and encoders reject some frame sizes.
    """
    for settings in _iter_candidates(native, options):
        try:
            if _preserves_properties(native, settings, options):
                return settings
        except av.FFmpegError, ValueError:
            continue
    is_lossless = requires_exact_samples(native, options)
    properties = [f"pixel format {native.first_frame.format.name}" + " losslessly" * is_lossless]
    properties += ["its field order"] * native.is_interlaced
    properties += ["its rotation"] * bool(native.first_frame.rotation)
    properties += ["its HDR metadata"] * bool(native.hdr_metadata)
    raise DenoiseError(
        f"no codec in {options.suffix} keeps {' and '.join(properties)}; write .mkv or .tif"
    )


def encode_trial_frame(
    frame: Any, native: NativeVideo, settings: EncoderSettings, options: WriteOptions
) -> tuple[Any, Any]:
    """Write `frame` and the input's tags to a video in memory; return `open_video` of that."""
    buffer = io.BytesIO()
    with muxing.open_tagged_output(buffer, native, options) as output:
        stream, encoder = encoders.add_video_stream(
            output, native, replace(settings, thread_count=1)
        )
        stream.metadata.update(muxing.get_video_tags(native))
        output.mux(list(muxing.encode_frames([frame], native, stream, encoder)))
    buffer.seek(0)
    return open_video(buffer)


def has_display_properties(frame: Any, stream: Any, native: NativeVideo) -> bool:
    """Return whether an output's `frame` has the input's rotation, field order and HDR metadata."""
    return (
        native.first_frame.rotation in (0, frame.rotation)
        and native.field_order in (fields.PROGRESSIVE, fields.detect_field_order(frame, stream))
        and side_data.get_hdr_metadata(frame, stream).keys() >= native.hdr_metadata.keys()
    )


def _iter_candidates(native: NativeVideo, options: WriteOptions) -> Iterator[EncoderSettings]:
    if options.suffix == ".y4m":
        yield EncoderSettings("wrapped_avframe", native.working_format.name, None, 1)
        return
    lossy_encoders = [
        name
        for codec_name in dict.fromkeys((native.codec_name, *LOSSY_FALLBACK_CODECS))
        for name in encoders.LOSSY_ENCODERS.get(codec_name, ())
    ]
    quantizers: list[tuple[str, int | None]]
    fallbacks: list[tuple[str, str, int | None]] = []  # encoder, pixel format and quantizer
    if requires_exact_samples(native, options):
        source_encoders = encoders.LOSSY_ENCODERS.get(native.codec_name, (native.codec_name,))
        muxer = muxing.get_muxer(options.suffix)
        if native.codec_name == "rawvideo" and muxer not in native.frames.container.format.name:
            source_encoders = ()  # players support raw pixel formats only in their usual containers
        # Few players read FFV1 in MP4.
        preferred_encoders = [] if options.suffix in (".mp4", ".m4v") else ["ffv1"]
        names = dict.fromkeys(
            [*source_encoders, *preferred_encoders, *lossy_encoders, "ffv1", "png"]
        )
        always_lossy = encoders.QUANTIZER_SCALES.keys() - encoders.LOSSLESS_OPTIONS.keys()
        if not native.is_lossless:  # the input's own codec may have no lossless mode
            always_lossy |= set(source_encoders) - encoders.LOSSLESS_OPTIONS.keys()
        quantizers = [(name, None) for name in names if name not in always_lossy]
    else:
        quality = options.quality or DEFAULT_QUALITY
        quantizers = [(name, encoders.compute_quantizer(name, quality)) for name in lossy_encoders]
        # Finer chroma loses nothing, and is several times smaller than FFV1.
        finer_format = _get_finer_chroma_format(native.working_format.name)
        fallbacks = [(name, finer_format, value) for name, value in quantizers if finer_format]
        fallbacks += [("ffv1", name, None) for name in _list_pixel_formats("ffv1", native)]
    for name, quantizer in quantizers:
        for pixel_format in _list_pixel_formats(name, native):
            yield EncoderSettings(name, pixel_format, quantizer, options.thread_count)
    for fallback in fallbacks:
        yield EncoderSettings(*fallback, options.thread_count)


def _get_finer_chroma_format(format_name: str) -> str | None:
    """Return the pixel format with the next subsampling that current codecs support, if any."""
    names = (format_name.replace(*pair) for pair in FINER_SUBSAMPLINGS.items())
    return next((name for name in names if name != format_name), None)


def _list_pixel_formats(encoder_name: str, native: NativeVideo) -> list[str]:
    """Return the encoder's formats that hold the working format's samples, the input's first."""
    try:
        supported_formats = av.Codec(encoder_name, "w").video_formats
    except ValueError:  # FFmpeg has only a decoder
        return []
    stored_format, working_name = native.first_frame.format, native.working_format.name
    if encoder_name == "prores_ks":
        return [working_name.replace("12", str(PRORES_BIT_DEPTH))]
    names = [
        candidate.name
        for candidate in supported_formats or (stored_format, native.working_format)
        if planes.get_planar_equivalent(candidate) == working_name
    ]
    return sorted(names, key=lambda name: name != stored_format.name)


def _preserves_properties(
    native: NativeVideo, settings: EncoderSettings, options: WriteOptions
) -> bool:
    """Return whether a frame keeps its layout and metadata, and if lossless also its samples."""
    working_format, rng = native.working_format, np.random.default_rng(0)
    is_exact = settings.quantizer is None and settings.name != "dvvideo"
    frame = next(native.iter_writable_frames())
    # Some formats reserve the extreme codes. Flat planes are quick for a lossy encoder.
    min_sample = 2 ** (working_format.components[0].bits - 2)
    max_sample = 3 * min_sample if is_exact else min_sample + 1
    expected_planes = planes.get_plane_views(frame, working_format)
    for plane in expected_planes:
        plane[...] = rng.integers(min_sample, max_sample, plane.shape, plane.dtype)
    container, stream = encode_trial_frame(frame, native, settings, options)
    with container:
        decoded_frame = next(decode_frames(container, stream), None)
        if decoded_frame is None:
            return False
        decoded_format = planes.select_working_format(decoded_frame.format)
        if settings.pixel_format == _get_finer_chroma_format(working_format.name):
            decoded_format = working_format
        decoded_planes = planes.get_plane_views(decoded_frame, decoded_format)
        return (
            [plane.shape for plane in decoded_planes] == [plane.shape for plane in expected_planes]
            and decoded_format.is_rgb == working_format.is_rgb
            and (
                not is_exact
                or all(map(np.array_equal, decoded_planes, expected_planes, strict=True))
            )
            and has_display_properties(decoded_frame, stream, native)
        )
