"""Video keeps its frame order, timestamps, audio and orientation, and is read in linear time."""

import errno
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from denoise import DenoiseError, denoise_file, io
from denoise.io.formats.video import frames as video_frames
from denoise.io.formats.video import plane_cache


def decode_video(path, pixel_format=None):
    """Return all frames as one array in `pixel_format`, and their times in seconds."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    return np.array([frame.to_ndarray(format=pixel_format) for frame in frames]), [
        frame.time for frame in frames
    ]


def read_audio_packets(path):
    """Return (data, time in seconds) for each audio packet."""
    with av.open(str(path)) as container:
        return [
            (bytes(packet), float(packet.pts * packet.time_base))
            for packet in container.demux(audio=0)
            if packet.size
        ]


@pytest.mark.parametrize(
    ("name", "codec", "audio_codec"),
    [
        ("a.mp4", "libx264", "aac"),
        ("a.mov", "libx265", "aac"),
        ("a.mkv", "libx264", "flac"),
        ("a.webm", "libvpx-vp9", "libopus"),
        ("a.mkv", "libsvtav1", "flac"),
        ("a.avi", "mpeg4", "pcm_s16le"),
    ],
)
def test_audio_and_variable_frame_timing_are_preserved(
    tmp_path, make_video, rewrite_file, name, codec, audio_codec, capfd, monkeypatch
):
    monkeypatch.setenv("SVT_LOG", "1")  # as the command does
    source = make_video(
        tmp_path / name, codec, audio_codec=audio_codec, timestamps=[0, 1, 2, 5, 6, 7, 9, 10]
    )
    capfd.readouterr()
    output_path = rewrite_file(source).destination
    assert capfd.readouterr() == ("", "")
    (input_frames, input_times), (output_frames, output_times) = (
        decode_video(source),
        decode_video(output_path),
    )
    assert output_times == input_times
    assert np.abs(output_frames - input_frames.astype(int)).mean() < 1
    assert read_audio_packets(output_path) == read_audio_packets(source)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mkv", "ffv1", "yuv422p10le"),
        ("a.mkv", "ffv1", "yuva420p"),
        ("a.mkv", "ffv1", "gray16le"),
        ("a.avi", "ffv1", "bgr0"),
        ("a.avi", "rawvideo", "bgr24"),
        ("a.avi", "rawvideo", "yuyv422"),
        ("a.mov", "png", "rgba"),
    ],
)
def test_lossless_video_stays_lossless(
    tmp_path, make_video, rewrite_file, name, codec, pixel_format
):
    source = make_video(tmp_path / name, codec, pixel_format=pixel_format)
    output_path = rewrite_file(source).destination
    assert_array_equal(
        decode_video(output_path, "rgba64le")[0], decode_video(source, "rgba64le")[0]
    )
    if pixel_format != "gray16le":
        converted = tifffile.imread(rewrite_file(source, "b.tif").destination)
        assert_allclose(
            converted[5, 10, 20] / (257 if "10" in pixel_format else 1), (65, 80, 150), atol=4
        )


def test_non_utf8_title_is_preserved(tmp_path, make_video, rewrite_file):
    source = make_video(tmp_path / "a.avi", "ffv1", title="caf?")
    source.write_bytes(source.read_bytes().replace(b"caf?", b"caf\xe9"))
    assert b"caf\xe9" in rewrite_file(source).destination.read_bytes()


def test_display_rotation_is_preserved(tmp_path, make_video, rewrite_file):
    source = make_video(tmp_path / "a.mp4", "libx264", rotation=-90)
    with av.open(str(rewrite_file(source).destination)) as container:
        assert next(container.decode(video=0)).rotation == -90
    with tifffile.TiffFile(rewrite_file(source, "b.tif").destination) as tiff:
        assert tiff.pages[0].tags["Orientation"].value == 6
    with av.open(str(rewrite_file(source, "b.mkv").destination)) as container:
        assert next(container.decode(video=0)).rotation == -90
    with pytest.raises(DenoiseError, match=r"rotation; write \.mkv"):
        rewrite_file(source, "b.avi")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_random_access_is_exact_and_sequential_decoding_is_linear(
    tmp_path, make_video, monkeypatch, name
):
    source = make_video(tmp_path / name, "libx264", frame_count=100, g="30", bf="2")
    expected, decode_calls = decode_video(source)[0][:, :48], []
    monkeypatch.setattr(plane_cache, "CACHE_BYTES", 0)
    monkeypatch.setattr(plane_cache, "CACHE_FRAME_COUNT", 16)
    with io.open_file(source) as file:
        luma = file.images[0]
        for frame_index in (99, 3, 61, 29, 30, 95, 0):
            assert_array_equal(luma.read(frame_index)[..., 0], expected[frame_index])
        monkeypatch.setattr(
            video_frames, "_validate_frame", lambda frame: decode_calls.append(1) or frame
        )
        for start in range(0, 100, 20):  # each plane reads more frames than the cache holds
            for image in file.images:
                for frame_index in range(max(0, start - 4), start + 20):
                    image.read(frame_index)
    assert 99 <= len(decode_calls) <= 6 * 100


def test_short_video_is_decoded_once(tmp_path, make_video, monkeypatch):
    source, decode_calls = make_video(tmp_path / "a.mp4", "libx264", frame_count=40), []
    monkeypatch.setattr(
        video_frames, "_validate_frame", lambda frame: decode_calls.append(1) or frame
    )
    denoise_file(source, tmp_path / "b.y4m", effort="fast")
    assert 40 <= len(decode_calls) < 50
    expected, result = (decode_video(path)[0] for path in (source, tmp_path / "b.y4m"))
    assert np.abs(result - expected.astype(int)).mean(axis=(1, 2)).max() < 0.5


def test_prefetched_chunks_equal_sequential_ones(tmp_path, make_video, monkeypatch):
    monkeypatch.setattr("denoise.pipeline.chunks.MAX_BATCH_SAMPLES", 1)
    source = make_video(tmp_path / "a.mp4", "libx264", frame_count=100)
    paths = {thread_count: tmp_path / f"{thread_count}.y4m" for thread_count in (1, 6)}
    for thread_count, path in paths.items():
        denoise_file(source, path, sigma=5, effort="fast", threads=thread_count, estimate=False)
    assert paths[1].read_bytes() == paths[6].read_bytes()


def test_full_disk_only_disables_the_frame_cache(tmp_path, make_video, monkeypatch):
    def raise_disk_full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = make_video(tmp_path / "a.mp4", "libx264")
    monkeypatch.setattr(plane_cache, "MAX_IN_MEMORY_BYTES", 20_000)
    monkeypatch.setattr("tempfile.TemporaryFile", raise_disk_full)
    with io.open_file(source) as file:
        frames = [file.images[0].read(frame_index)[..., 0] for frame_index in range(12)]
    assert_array_equal(frames, decode_video(source)[0][:, :48])


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9", "mpeg4"])
def test_decoder_threads_detect_the_same_damage(tmp_path, make_video, codec):
    source = make_video(tmp_path / "a.mp4", codec)
    contents, outcomes = source.read_bytes(), {1: [], 4: []}
    with av.open(str(source)) as container:
        spans = [(packet.pos, packet.size) for packet in container.demux() if packet.size]
    for start, size in spans:
        damage = b"\xff" * (size - 6)
        source.write_bytes(contents[: start + 6] + damage + contents[start + size :])
        for thread_count, are_refused in outcomes.items():
            try:
                io.open_file(source, thread_count=thread_count).close()
                are_refused.append(False)
            except DenoiseError:
                are_refused.append(True)
    assert any(outcomes[1])
    assert outcomes[4] == outcomes[1]


@pytest.mark.parametrize(("color_id", "bit_depth"), [(0, 8), (0, 16), (8, 8), (8, 16)])
def test_ser_converts_to_lossless_matroska(
    tmp_path, make_random_samples, rewrite_file, color_id, bit_depth
):
    pixels = make_random_samples(4, 16, 24, dtype=f"<u{bit_depth // 8}")
    header = struct.pack("<14s7i", b"LUCAM-RECORDER", 0, color_id, 0, 24, 16, bit_depth, 4)
    (tmp_path / "a.ser").write_bytes(header.ljust(178, b"\0") + pixels.tobytes())
    output = rewrite_file(tmp_path / "a.ser", change=lambda values: values + 20)
    assert (output.destination.suffix, bool(output.file.images[0].mosaic)) == (
        ".mkv",
        color_id == 8,
    )
    assert_array_equal(decode_video(output.destination)[0], pixels + 20)


def test_container_without_audio_support_is_rejected(tmp_path, make_video, rewrite_file):
    source = make_video(tmp_path / "a.mp4", "libx264", audio_codec="aac")
    with pytest.raises(DenoiseError, match=r"\.mkv"):
        rewrite_file(source, "b.y4m")
    assert len(read_audio_packets(rewrite_file(source, "b.mkv").destination)) == len(
        read_audio_packets(source)
    )


@pytest.mark.parametrize("pixel_format", ["pal8", "bgr24"])
def test_bottom_up_avi_stays_upright(
    tmp_path, gradient_image, make_random_samples, rewrite_file, pixel_format
):
    with av.open(str(tmp_path / "a.avi"), "w", options={"flipped_raw_rgb": "1"}) as output:
        stream = output.add_stream("rawvideo", 25, width=64, height=48, pix_fmt=pixel_format)
        palette = make_random_samples(256, 4)
        frame = av.VideoFrame.from_ndarray(
            (gradient_image[..., 1].copy(), palette) if pixel_format == "pal8" else gradient_image,
            pixel_format,
        )
        for frame.pts in range(9):
            output.mux(stream.encode(frame))
    expected = decode_video(tmp_path / "a.avi", "rgb24")[0]
    with io.open_file(tmp_path / "a.avi") as file:
        assert_array_equal(file.images[0].read(7), expected[7])
    assert_array_equal(
        decode_video(rewrite_file(tmp_path / "a.avi").destination, "rgb24")[0], expected
    )


@pytest.mark.parametrize("name", ["b.y4m", "b.mkv", "b.mp4"])
def test_sample_aspect_ratio_is_preserved(tmp_path, make_video, rewrite_file, run_tool, name):
    source = make_video(tmp_path / "a.y4m", "wrapped_avframe")
    source.write_bytes(source.read_bytes().replace(b" A0:0", b" A16:11", 1))
    output_path = rewrite_file(source, name).destination
    if name == "b.mkv":  # FFV1 stores it per frame, which PyAV doesn't expose
        assert b"sample_aspect_ratio=16:11" in run_tool("ffprobe", "-show_frames", output_path)
    else:
        with av.open(str(output_path)) as container:
            assert container.streams.video[0].sample_aspect_ratio == Fraction(16, 11)
    assert_array_equal(decode_video(output_path)[0], decode_video(source)[0])
