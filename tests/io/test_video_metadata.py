"""Video keeps its fields, edit list, HDR data and time codes, and stays within its input's size."""

import json
import struct
from datetime import datetime, timedelta

import av
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from denoise import DenoiseError, io

MASTERING_DISPLAY = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"


@pytest.fixture
def run_ffmpeg(tmp_path, run_tool, monkeypatch):
    """Return a function that runs ffmpeg in `tmp_path` and returns its output's path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SVT_LOG", "1")

    def run_command(arguments, *, scene="testsrc2=96x64:d=0.4"):
        scene_arguments = ["-f", "lavfi", "-i", scene] if scene else []
        run_tool("ffmpeg", "-v", "error", *scene_arguments, *arguments.split())
        return tmp_path / arguments.split()[-1]

    return run_command


@pytest.fixture
def run_ffprobe(run_tool):
    return lambda path, *arguments: json.loads(
        run_tool("ffprobe", "-v", "error", "-of", "json", *arguments, path)
    )


def decode_planes(path):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray() for frame in container.decode(video=0)], int)


@pytest.mark.parametrize(("field_order", "first_row"), [("tff", 0), ("bff", 1)])
@pytest.mark.parametrize("height", [64, 63])
def test_fields_are_read_in_temporal_order_and_woven_again(
    run_ffmpeg, rewrite_file, field_order, first_row, height
):
    source = run_ffmpeg(
        f"-vf scale=96:{height},setfield={field_order} -c:v ffv1 -pix_fmt gray a.mkv"
    )
    frames = decode_planes(source)
    with io.open_file(source) as file:
        (image,) = file.images
        assert (image.plane_count, image.spacing[0].size) == (20, pytest.approx(0.02))
        for field_index, row_index in ((6, first_row), (7, 1 - first_row)):
            expected = frames[3, row_index::2]
            assert_array_equal(image.read(field_index)[: len(expected), :, 0], expected)
    assert_array_equal(decode_planes(rewrite_file(source).destination), frames)
    assert_array_equal(tifffile.imread(rewrite_file(source, "b.tif").destination), frames)


def test_interlaced_dv_stays_dv(run_ffmpeg, run_ffprobe, rewrite_file):
    source = run_ffmpeg(
        "-vf setfield=bff -c:v dvvideo -pix_fmt yuv411p a.avi",
        scene="smptebars=720x480:r=30000/1001:d=0.1",
    )
    description = run_ffprobe(rewrite_file(source).destination, "-show_frames", "-show_streams")
    assert description["streams"][0]["codec_name"] == "dvvideo"
    flags = {
        (frame["interlaced_frame"], frame["top_field_first"]) for frame in description["frames"]
    }
    assert flags == {(1, 0)}


@pytest.mark.parametrize("codec", ["qtrle", "png", "libx264 -qp 0"])
def test_edit_list_hides_the_same_frames_and_audio(run_ffmpeg, run_tool, rewrite_file, codec):
    run_ffmpeg(f"-f lavfi -i sine=d=1 -c:v {codec} -g 12 a.mov", scene="testsrc2=96x64:d=1")
    source = run_ffmpeg("-ss 0.2 -i a.mov -c copy b.mov", scene=None)
    output = rewrite_file(source)
    output_path = output.destination
    assert any("edit list" in note for note in output.notes) or codec == "png"  # all keyframes
    assert_array_equal(decode_planes(output_path), decode_planes(source.with_name("a.mov"))[5:])
    input_audio, output_audio = (
        run_tool("ffmpeg", "-v", "error", "-i", path, "-f", "s16le", "-")
        for path in (source, output_path)
    )
    assert output_audio == input_audio


@pytest.mark.parametrize(
    ("input_name", "output_name"), [("a.mp4", "b.mp4"), ("a.mkv", "b.mp4"), ("a.mkv", "b.webm")]
)
def test_hdr_metadata_in_the_bitstream_is_preserved(
    run_ffmpeg, run_ffprobe, rewrite_file, input_name, output_name
):
    parameters = f"log-level=none:master-display={MASTERING_DISPLAY}:max-cll=1000,400"
    source = run_ffmpeg(f"-c:v libx265 -pix_fmt yuv420p10le -x265-params {parameters} {input_name}")
    first_frame = run_ffprobe(rewrite_file(source, output_name).destination, "-show_frames")[
        "frames"
    ][0]
    values = {key: value for entry in first_frame["side_data_list"] for key, value in entry.items()}
    assert (values["max_content"], values["max_average"]) == (1000, 400)
    for name, expected in {"red_x": 0.68, "green_y": 0.69, "max_luminance": 1000}.items():
        numerator, denominator = map(int, values[name].split("/"))
        assert numerator / denominator == pytest.approx(expected, rel=1e-3)
    with pytest.raises(DenoiseError, match=r"HDR metadata; write \.mkv"):
        rewrite_file(source, "b.y4m")


@pytest.mark.parametrize("codec", ["libvpx-vp9", "libx264", "prores_ks"])
def test_side_data_in_the_container_is_preserved(run_ffmpeg, run_ffprobe, rewrite_file, codec):
    source = run_ffmpeg(f"-c:v {codec} -metadata:s:v stereo_mode=left_right a.mkv")
    output_path = rewrite_file(source).destination
    stream = run_ffprobe(output_path, "-show_streams")["streams"][0]
    assert stream["side_data_list"][0]["type"] == "side by side"
    assert len(run_ffprobe(output_path, "-show_frames")["frames"]) == 10


def test_time_code_in_the_bitstream_is_preserved(run_ffmpeg, run_ffprobe, rewrite_file):
    source = run_ffmpeg("-c:v mpeg2video -gop_timecode 01:02:03:04 a.mov")
    streams = run_ffprobe(rewrite_file(source).destination, "-show_streams")["streams"]
    assert streams[1]["tags"]["timecode"] == "01:02:03:04"


def test_track_in_an_unknown_codec_is_reported_as_dropped(run_ffmpeg, rewrite_file):
    source = run_ffmpeg(
        "-f lavfi -i sine=d=0.4 -map 0 -map 1 -map 1 -c:a flac -write_crc32 0 a.mkv"
    )
    source.write_bytes(source.read_bytes().replace(b"A_FLAC", b"A_NONE", 1))
    output = rewrite_file(source)
    assert output.notes == ["dropped: audio track 1"]
    with av.open(str(output.destination)) as container:
        assert len(container.streams.audio) == 1


@pytest.mark.parametrize("codec", ["libmp3lame", "ac3"])
def test_avi_header_states_the_audio_length(run_ffmpeg, run_ffprobe, rewrite_file, codec):
    source = run_ffmpeg(f"-f lavfi -i sine=d=0.4 -c:a {codec} a.avi")
    input_stream, output_stream = (
        run_ffprobe(path, "-show_streams")["streams"][1]
        for path in (source, rewrite_file(source).destination)
    )
    for name in ("time_base", "nb_frames", "channels"):
        assert output_stream[name] == input_stream[name]


def test_encrypted_video_is_not_called_damaged(run_ffmpeg):
    keys = f"-encryption_key {'1' * 32} -encryption_kid {'2' * 32}"
    with pytest.raises(DenoiseError, match=r"not supported .*encrypted"):
        io.open_file(run_ffmpeg(f"-encryption_scheme cenc-aes-ctr {keys} a.mp4"))


@pytest.mark.parametrize("suffix", ["mov", "mp4"])
def test_time_code_track_is_preserved(run_ffmpeg, run_ffprobe, rewrite_file, suffix):
    output = rewrite_file(run_ffmpeg(f"-r 30000/1001 -timecode 01:02:03;04 a.{suffix}"))
    track = run_ffprobe(output.destination, "-show_streams")["streams"][1]
    assert (track["codec_tag_string"], track["tags"]["timecode"]) == ("tmcd", "01:02:03;04")
    assert not output.notes


def test_ser_frame_times_are_preserved(tmp_path, make_random_samples, rewrite_file):
    start_ticks = (datetime(2024, 4, 8, 18) - datetime.min) // timedelta(seconds=1) * 10**7
    ticks = start_ticks + np.array([0, 100_001, 103_000, 5_000_000], "<i8")
    header = struct.pack("<14s7i40s", b"LUCAM-RECORDER", 0, 0, 0, 24, 16, 8, 4, b"Leavitt")
    contents = header.ljust(178, b"\0") + make_random_samples(4, 16, 24).tobytes() + ticks.tobytes()
    (source := tmp_path / "a.ser").write_bytes(contents)
    with av.open(str(rewrite_file(source).destination)) as container:
        assert container.metadata["OBSERVER"] == "Leavitt"
        assert container.streams.attachments[0].data.split()[1] == b"2024-04-08T18:00:00.0100001Z"
        assert_allclose([frame.time for frame in container.decode(video=0)], [0, 0.01, 0.011, 0.5])
    assert len(decode_planes(rewrite_file(source, "b.avi").destination)) == 4
    source.write_bytes(contents[:-3])
    with pytest.raises(DenoiseError, match="truncated"):
        io.open_file(source)


@pytest.mark.parametrize("siting", ["left", "center", "topleft"])
def test_conversion_to_rgb_follows_chroma_siting(tmp_path, rewrite_file, siting):
    tag, offset = {"left": ("mpeg2", (0, 0.5)), "center": ("jpeg", (0.5, 0.5))}.get(
        siting, ("paldv", (0, 0))
    )
    y, x = 2 * np.mgrid[:8, :8]
    cb = 100 + 2 * (x + offset[0]) + 2 * (y + offset[1])
    planes = (np.full(256, 128), cb, np.full(64, 128))
    (tmp_path / "a.y4m").write_bytes(
        f"YUV4MPEG2 W16 H16 F25:1 Ip C420{tag} XCOLORRANGE=FULL\nFRAME\n".encode()
        + b"".join(plane.astype("uint8").tobytes() for plane in planes)
    )
    blue = tifffile.imread(rewrite_file(tmp_path / "a.y4m", "b.tif").destination)[..., 2]
    expected = 128 + 1.772 * (100 + 2 * np.mgrid[:16, :16].sum(axis=0) - 128)
    assert_allclose(blue[2:-2, 2:-2], expected[2:-2, 2:-2], atol=0.51)


@pytest.mark.parametrize(
    "arguments",
    ["libx264 a.mp4", "libvpx-vp9 -b:v 0 -crf 32 a.webm", "mjpeg -q:v 4 a.avi", "prores_ks a.mov"],
)
def test_lossy_output_is_no_larger_than_its_input(run_ffmpeg, rewrite_file, arguments):
    source = run_ffmpeg(f"-c:v {arguments}", scene="mandelbrot=160x96,trim=0:0.8")
    output_path = rewrite_file(source).destination
    assert output_path.stat().st_size <= source.stat().st_size
    with io.open_file(source) as input_file, io.open_file(output_path) as output_file:
        input_luma, output_luma = input_file.images[0], output_file.images[0]
        error = (input_luma.read(10) - output_luma.read(10).astype(float)).std()
        assert error < input_luma.encoding.limits[1] / 10 ** (35 / 20)


@pytest.mark.parametrize(
    "arguments", ["svq1 -q:v 4 a.mov", "libx264 -preset veryslow -crf 31 a.mp4"]
)
def test_legacy_or_heavily_compressed_video_does_not_grow(run_ffmpeg, rewrite_file, arguments):
    source = run_ffmpeg(f"-c:v {arguments}", scene="mandelbrot=160x96,trim=0:2")
    output_path = rewrite_file(source).destination
    assert output_path.stat().st_size <= source.stat().st_size
    with io.open_file(source) as input_file, io.open_file(output_path) as output_file:
        error = input_file.images[0].read(10) - output_file.images[0].read(10).astype(float)
        assert error.std() < 255 / 10 ** (33 / 20)


@pytest.mark.parametrize(
    "arguments", ["cinepak -q:v 30 a.avi", "msvideo1 a.avi", "libx264 -qp 42 a.mp4"]
)
def test_short_clip_does_not_grow_and_keeps_its_colors(run_ffmpeg, rewrite_file, arguments):
    source = run_ffmpeg(f"-c:v {arguments}", scene="mandelbrot=96x64,trim=0:0.4,gblur=1")
    paths = source, rewrite_file(source).destination
    assert paths[1].stat().st_size <= source.stat().st_size
    frames = []
    for path in paths:
        with av.open(str(path)) as container:
            frames.append([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    errors = np.subtract(*frames, dtype=float)
    assert np.mean(errors**2) < 255**2 / 10**3.1
    assert abs(errors.mean(axis=(0, 1, 2))).max() < 1


def test_size_limit_yields_to_visible_loss_and_to_quality(run_ffmpeg, rewrite_file):
    source, rng = run_ffmpeg("a.mp4"), np.random.default_rng(0)
    output = rewrite_file(source, change=lambda values: values + rng.normal(0, 8, values.shape))
    assert (decode_planes(output.destination) - decode_planes(source)).std() > 7.5
    output = rewrite_file(source, "b.mp4", quality=95)
    assert output.destination.stat().st_size > 1.5 * source.stat().st_size


@pytest.mark.parametrize(
    "arguments",
    [
        "-movflags frag_keyframe+empty_moov -g 4 a.mp4",
        "-c:v libvpx-vp9 -live 1 a.webm",
        "-c:v mpeg4 -seekable 0 a.avi",
        "-f lavfi -i sine=d=3 a.mkv",
        "-output_ts_offset 7 a.mkv",
    ],
)
def test_unusual_valid_file_is_accepted_until_it_is_cut(run_ffmpeg, rewrite_file, arguments):
    source = run_ffmpeg(arguments)
    contents = source.read_bytes()
    assert len(decode_planes(rewrite_file(source).destination)) == 10
    source.write_bytes(contents[:-21])
    with pytest.raises(DenoiseError, match="truncated"):
        io.open_file(source)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("codec", ["libx264 -x264-params open-gop=1", "mpeg2video", "mpeg4"])
def test_video_that_starts_in_an_open_gop_is_accepted(run_ffmpeg, rewrite_file, codec, suffix):
    run_ffmpeg(f"-c:v {codec} -g 12 -bf 2 -b_strategy 0 a.mkv", scene="testsrc2=96x64:d=1.2")
    source = run_ffmpeg(f"-i a.mkv -ss 0.3 -c copy b.{suffix}", scene=None)
    assert len(decode_planes(rewrite_file(source).destination)) == len(decode_planes(source))


@pytest.mark.parametrize("arguments", ["rawvideo a.mkv", "ffv1 -level 3 a.avi"])
def test_damage_that_a_checksum_reveals_is_refused(run_ffmpeg, rewrite_file, arguments):
    source = run_ffmpeg(f"-c:v {arguments}")
    contents = bytearray(source.read_bytes())
    contents[len(contents) * 3 // 4] ^= 0x10
    source.write_bytes(contents)
    with pytest.raises(DenoiseError, match="damaged"):
        rewrite_file(source)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"YUV4MPEG2 W1048576 H1048576 F25:1\nFRAME\n", "1048576×1048576"),
        (b"YUV4MPEG2 W9000 H9000 F25:1\nFRAME\n", "bytes of 81,000"),
        (struct.pack("<14s7i", b"LUCAM-RECORDER", 0, 0, 0, 10, 10, 8, 2**31 - 1), "bytes of 214"),
    ],
)
def test_impossible_declared_size_is_refused(tmp_path, header, message):
    (tmp_path / "video").write_bytes(header.ljust(500, b"\0"))
    with pytest.raises(DenoiseError, match=message):
        io.open_file(tmp_path / "video")


def read_video_packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize(
    ("arguments", "output_name"),
    [
        ("-f lavfi -i sine=d=0.4 -c:v libx264 a.mp4", "b.mkv"),
        ("-c:v libx264 a.mkv", "b.mp4"),
        ("-c:v libx265 -x265-params log-level=none a.mkv", "b.mov"),
        ("-c:v libvpx-vp9 -pix_fmt yuva420p a.webm", "b.mkv"),
        ("-c:v mjpeg a.mov", "b.avi"),
        ("-c:v prores_ks -pix_fmt yuv444p10le a.mov", "b.mkv"),
    ],
)
def test_unchanged_video_is_remuxed(run_ffmpeg, run_ffprobe, rewrite_file, arguments, output_name):
    source = run_ffmpeg(arguments)
    paths = source, rewrite_file(source, output_name, is_unchanged=True).destination
    assert read_video_packets(paths[1]) == read_video_packets(paths[0])
    input_codecs, output_codecs = (
        run_ffprobe(path, "-show_entries", "stream=codec_name")["streams"] for path in paths
    )
    assert output_codecs == input_codecs


@pytest.mark.parametrize("output_name", ["c.mkv", "c.webm", "c.avi", "c.y4m"])
def test_unchanged_video_is_exact_if_it_cannot_be_remuxed(run_ffmpeg, rewrite_file, output_name):
    run_ffmpeg("-c:v libx264 a.mp4")
    source = run_ffmpeg("-ss 0.12 -i a.mp4 -c copy b.mp4", scene=None)  # adds an edit list
    output_path = rewrite_file(source, output_name, is_unchanged=True).destination
    assert_array_equal(decode_planes(output_path), decode_planes(source))


def test_metadata_that_another_container_drops_is_reported(run_ffmpeg, rewrite_file):
    color_options = "-colorspace bt709 -color_primaries bt709 -color_trc bt709"
    source = run_ffmpeg(f"{color_options} -metadata title=Moon -c:v libx264 a.mp4")
    assert rewrite_file(source, "b.y4m").notes == [
        "not kept in .y4m: the colour matrix, the primaries, the transfer function, tags (title)"
    ]
    assert rewrite_file(source, "b.mkv").notes == []


@pytest.mark.parametrize("options", ["-level 1", "-level 3", "-level 3 -coder 1"])
def test_ffv1_with_an_enlarged_frame_size_is_rejected(run_ffmpeg, options):
    path = run_ffmpeg(f"-c:v ffv1 {options} a.avi")
    data = path.read_bytes().replace(struct.pack("<2I", 96, 64), struct.pack("<2I", 960, 640))
    path.write_bytes(data)
    with pytest.raises(DenoiseError, match="both 960×640 and 96×64"):
        io.open_file(path)
    path.write_bytes(data.replace(struct.pack("<2H", 96, 64), struct.pack("<2H", 960, 640), 1))
    with pytest.raises(DenoiseError, match="less data than its 960×640"):
        io.open_file(path)


@pytest.mark.parametrize("pixel_format", ["gray", "bgr0", "gbrp16le"])
def test_black_ffv1_is_not_mistaken_for_missing_data(run_ffmpeg, pixel_format):
    path = run_ffmpeg(f"-c:v ffv1 -pix_fmt {pixel_format} a.avi", scene="color=s=96x64:d=0.1")
    with io.open_file(path) as file:
        assert not file.images[0].read(0).any()


def test_tag_that_the_same_container_drops_is_reported(run_ffmpeg, rewrite_file):
    source = run_ffmpeg("-movflags use_metadata_tags -metadata lens=50mm -metadata title=a a.mp4")
    assert rewrite_file(source).notes == ["not kept in .mp4: tags (lens)"]


def test_avi_keeps_the_creation_time_as_its_date(run_ffmpeg, rewrite_file):
    source = run_ffmpeg("-metadata creation_time=2020-02-03T04:05:06Z -c:v ffv1 a.mkv")
    output = rewrite_file(source, "b.avi")
    with av.open(str(output.destination)) as container:
        assert container.metadata["date"].startswith("2020-02-03T04:05:06")
    assert not any("tags" in note for note in output.notes)
