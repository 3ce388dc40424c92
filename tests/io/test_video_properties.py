"""Generated videos keep their samples and properties, as ffmpeg reads them."""

import json
import os
import random
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from denoise import DenoiseError, io


class Codec(NamedTuple):
    arguments: str
    pixel_formats: str
    suffixes: str
    is_lossless: bool = True
    can_interlace: bool = True


CODECS = {
    "ffv1": Codec("ffv1", "yuv420p yuva444p10le yuv411p gray16le gbrp12le bgra", "mkv avi"),
    "raw": Codec("rawvideo", "uyvy422 yuyv422 rgb24 argb", "mov"),
    "raw_avi": Codec("rawvideo", "yuv420p nv12 gray bgr24 bgra", "avi", can_interlace=False),
    "y4m": Codec("wrapped_avframe -strict -1", "yuv420p yuv422p10le yuv444p gray", "y4m"),
    "v210": Codec("v210", "yuv422p10le", "mov mkv"),
    "r210": Codec("r210", "gbrp10le", "mov"),
    "v410": Codec("v410", "yuv444p10le", "mov"),
    "qtrle": Codec("qtrle", "rgb24 argb", "mov"),
    "png": Codec("png", "rgba rgb48be gray", "mov", can_interlace=False),
    "utvideo": Codec("utvideo", "yuv422p gbrap", "avi mkv", can_interlace=False),
    "huffyuv": Codec("huffyuv", "yuv422p rgb24", "avi mkv", can_interlace=False),
    "jpegls": Codec("jpegls", "gray rgb24", "avi mkv", can_interlace=False),
    "h264_lossless": Codec("libx264 -qp 0", "yuv420p yuv444p10le yuv422p", "mp4 mkv"),
    "h264_rgb": Codec("libx264rgb -qp 0", "rgb24", "mp4 mkv", can_interlace=False),
    "hevc_lossless": Codec(
        "libx265 -x265-params lossless=1:log-level=none",
        "yuv420p yuv422p10le gbrp yuv444p12le",
        "mp4 mkv",
        can_interlace=False,
    ),
    "vp9_lossless": Codec(
        "libvpx-vp9 -lossless 1", "yuv420p yuva420p yuv444p10le", "webm mkv", can_interlace=False
    ),
    "av1_lossless": Codec(
        "libaom-av1 -cpu-used 8 -crf 0 -aom-params lossless=1",
        "yuv420p yuv420p10le yuv444p",
        "mp4 mkv",
        can_interlace=False,
    ),
    "h264": Codec("libx264 -crf 8", "yuv420p yuv444p yuv422p10le", "mp4 mov mkv", False),
    "hevc": Codec(
        "libx265 -crf 8 -x265-params log-level=none", "yuv420p10le", "mp4 mkv", False, False
    ),
    "vp8": Codec("libvpx -auto-alt-ref 0 -b:v 4M", "yuv420p yuva420p", "webm", False, False),
    "vp9": Codec("libvpx-vp9 -crf 8 -b:v 0", "yuv420p yuva420p", "webm", False, False),
    "mpeg2": Codec("mpeg2video -q:v 1", "yuv420p yuv422p", "mov mkv", False),
    "mpeg4": Codec("mpeg4 -q:v 2", "yuv420p", "avi mp4", False),
    "mjpeg": Codec("mjpeg -q:v 2", "yuvj420p yuvj422p", "avi mov", False, False),
    "prores": Codec("prores_ks", "yuv422p10le yuv444p10le yuva444p10le", "mov", False),
}
FRAME_COUNT = 4
SAMPLE_OFFSET = 3
STREAM_PROPERTIES = [
    "width",
    "height",
    "sample_aspect_ratio",
    "color_space",
    "color_transfer",
    "color_primaries",
    "color_range",
    "chroma_location",
]
FRAME_PROPERTIES = ("interlaced_frame", "top_field_first")
SCENE = (
    "gradients=size={size}:seed=1:speed=0.1:c0=0x403020:c1=0xB0C0A0,format=rgba,"
    "geq=r='r(X,Y)':g='g(X,Y)':b='b(X,Y)':a='60+2*X'"
)


def draw_video_arguments(rng, codec):
    """Return a file suffix and the ffmpeg arguments that generate a video in `codec`."""

    def draw_choice(*choices):
        return rng.choice(choices)

    filters = [SCENE.format(size=draw_choice("64x64", "96x72", "80x68"))]
    filters += [f"setsar={draw_choice('1', '16/11')}"]
    arguments = f"-frames:v {FRAME_COUNT} -r {draw_choice('25', '30000/1001')} "
    pixel_format = draw_choice(*codec.pixel_formats.split())
    arguments += f"-c:v {codec.arguments} -pix_fmt {pixel_format}"
    if pixel_format.startswith("yuv"):
        arguments += draw_choice("", " -colorspace bt709 -color_primaries bt709 -color_trc bt709")
    if pixel_format == "yuv420p":
        arguments += f" -chroma_sample_location {draw_choice('left', 'center', 'topleft')}"
    if field_order := codec.can_interlace and draw_choice("", "tff", "bff"):
        filters += [f"setfield={field_order}"]
        arguments += " -flags +ildct"
    source_arguments = ["-f", "lavfi", "-i", ",".join(filters)]
    return draw_choice(*codec.suffixes.split()), [*source_arguments, *arguments.split()]


def probe_video(run_tool, path):
    """Return ffprobe's description of the stream, and of each frame."""
    output = run_tool(
        "ffprobe", "-v", "error", "-of", "json", "-show_streams", "-show_frames", path
    )
    description = json.loads(output)
    return description["streams"][0], description["frames"]


def decode_samples(run_tool, path, stream, pixel_format):
    """Return the samples in the planar `pixel_format`, one row for each frame."""
    decoder = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(stream["codec_name"])
    input_arguments = [*(["-c:v", decoder] if decoder else []), "-i", path]
    if pixel_format == "gbrap":  # ffmpeg 5 rounds alpha wrongly when it converts packed to planar
        samples = decode_samples(run_tool, path, stream, "rgba").reshape(FRAME_COUNT, -1, 4)
        return samples.swapaxes(1, 2).reshape(FRAME_COUNT, -1)
    output_arguments = f"-fps_mode passthrough -pix_fmt {pixel_format} -f rawvideo -".split()
    data = run_tool("ffmpeg", "-v", "error", *input_arguments, *output_arguments)
    dtype = "<u2" if pixel_format.endswith("le") else "u1"
    return np.frombuffer(data, dtype).reshape(FRAME_COUNT, -1).astype(int)


@pytest.mark.parametrize("seed", range(int(os.environ.get("VIDEO_SEED_COUNT", "1"))))
@pytest.mark.parametrize("codec_name", CODECS)
def test_generated_video_is_preserved_and_refused_if_truncated(
    tmp_path, run_tool, rewrite_file, codec_name, seed
):
    codec, rng = CODECS[codec_name], random.Random(f"{codec_name} {seed}")
    suffix, arguments = draw_video_arguments(rng, codec)
    print(*arguments[4:], suffix)
    source = tmp_path / f"a.{suffix}"
    run_tool("ffmpeg", "-v", "error", *arguments, source)
    output = rewrite_file(source, change=lambda values: values + SAMPLE_OFFSET)
    (input_stream, input_frames), (output_stream, output_frames) = (
        probe_video(run_tool, path) for path in (source, output.destination)
    )
    if "420" not in input_stream["pix_fmt"]:  # only 4:2:0 has a choice of siting
        input_stream.pop("chroma_location", None)
    output_stream.setdefault("color_range", "tv")  # H.264 omits its default
    for name in input_stream.keys() & STREAM_PROPERTIES:
        assert output_stream.get(name) == input_stream[name], name
    for input_frame, output_frame in zip(input_frames, output_frames, strict=True):
        assert all(output_frame[name] == input_frame[name] for name in FRAME_PROPERTIES)
    input_times, output_times = (
        [float(frame.get("best_effort_timestamp_time", "nan")) for frame in frames]
        for frames in (input_frames, output_frames)
    )
    assert_allclose(output_times, input_times, atol=1e-3)

    pixel_format = output.file.native.working_format.name
    assert pixel_format.startswith(("yuva", "gbrap")) == any(
        name in arguments for name in ("bgra", "argb", "rgba", "gbrap", "yuva420p", "yuva444p10le")
    )
    expected = decode_samples(run_tool, source, input_stream, pixel_format)
    actual = decode_samples(run_tool, output.destination, output_stream, pixel_format)
    alpha_count = len(output.file.layers) * input_stream["width"] * input_stream["height"]
    expected[:, : expected.shape[1] - alpha_count] += SAMPLE_OFFSET
    # FFmpeg has no suitable encoder for these, or no lossless one.
    if codec_name not in ("v410", "av1_lossless", "vp9_lossless", "mpeg2"):
        is_vfw = suffix == "mkv" and codec_name in ("v210", "utvideo", "huffyuv", "jpegls")
        assert output_stream["codec_name"] == ("ffv1" if is_vfw else input_stream["codec_name"])
    if codec.is_lossless:
        assert_array_equal(actual, expected)
    else:
        assert output.file.lossy
        assert np.sqrt(np.mean((actual - expected) ** 2)) < expected.max() / 80

    contents = source.read_bytes()
    for size in (*rng.sample(range(16, len(contents)), 8), len(contents) - 1):
        if not contents.startswith(b"FRAME", size):  # Y4M declares no frame count
            source.write_bytes(contents[:size])
            with pytest.raises(DenoiseError, match="truncated or damaged"):
                io.open_file(source)
