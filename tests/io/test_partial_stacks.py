"""`crop` on video, and `frame_range` on video and other stacks."""

import av
import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from denoise import DenoiseError, denoise_file, io
from denoise.io.formats.video import frames as video_frames

UNCHANGED = {"sigma": 3, "strength": 0}


def read_planes(path):
    """Return (planes, height, width, samples) for each image and layer of a file."""
    with io.open_file(path) as file:
        images = (*file.images, *file.layers)
        return [np.array(list(map(image.read, range(image.plane_count)))) for image in images]


def read_sound(path):
    """Return the samples, and the time of the first in seconds."""
    with av.open(str(path)) as container:
        frames = list(container.decode(audio=0))
    return np.hstack([frame.to_ndarray() for frame in frames])[0], frames[0].time


def write_noise_video(path, *, field_order=1, pixel_format="yuv420p", **tags):
    rng = np.random.default_rng(0)
    with av.open(str(path), "w") as output:
        output.metadata.update(tags)
        stream = output.add_stream("ffv1", 25, width=64, height=48, pix_fmt=pixel_format)
        stream.codec_context.field_order = field_order
        chapter = {
            "time_base": stream.codec_context.time_base or 1 / stream.codec_context.framerate
        }
        output.set_chapters(
            [
                chapter | {"id": index, "start": 2 * index, "end": 2 * index + 2, "metadata": {}}
                for index in range(3)
            ]
        )
        for frame_index in range(6):
            frame = av.VideoFrame(64, 48, pixel_format)
            for plane in frame.planes:
                plane.update(rng.normal(120, 10, plane.buffer_size).astype(np.uint8))
            frame.pts = frame_index
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec", "audio_codec"),
    [
        ("a.mp4", "libx264", "aac"),
        ("a.mov", "libx265", "pcm_s24le"),
        ("a.webm", "libvpx", "libopus"),
        ("a.avi", "mpeg4", "pcm_s16le"),
        ("a.avi", "libx264", "pcm_s16le"),
        ("a.mkv", "mjpeg", "pcm_s16le"),
    ],
)
def test_frame_range_has_its_frames_and_sound(tmp_path, make_video, name, codec, audio_codec):
    pixel_format = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    source = make_video(
        tmp_path / name, codec, audio_codec=audio_codec, pixel_format=pixel_format, g="4"
    )
    denoise_file(source, tmp_path / "all.tif", **UNCHANGED)
    denoise_file(source, tmp_path / "part.tif", frame_range="5:9", **UNCHANGED)
    assert_array_equal(
        *(
            tifffile.imread(tmp_path / f"{stem}.tif")[span]
            for stem, span in (("all", slice(5, 9)), ("part", slice(None)))
        )
    )
    report = denoise_file(source, frame_range="5:9", quality=100, **UNCHANGED)
    assert report.output.endswith(f"a_crop_denoised{source.suffix}")
    assert abs(read_planes(report.output)[0] - read_planes(source)[0][5:9].astype(int)).mean() < 0.3
    samples, start_time = read_sound(report.output)
    if audio_codec.startswith("pcm"):
        assert_array_equal(samples, read_sound(source)[0][1600:2880])
    with av.open(report.output) as container:
        assert container.duration / av.time_base == pytest.approx(0.16, abs=0.13)
    assert 0 <= start_time < 0.13


def test_frame_range_decodes_only_its_neighborhood(tmp_path, make_video, monkeypatch):
    source = make_video(tmp_path / "a.mp4", "libx264", frame_count=150, g="10")
    decoded_times, decode_frames = set(), video_frames.decode_frames

    def record_frames(container, stream):
        for frame in decode_frames(container, stream):
            decoded_times.add(frame.pts)
            yield frame

    monkeypatch.setattr(video_frames, "decode_frames", record_frames)
    denoise_file(source, frame_range="123:127", effort="fast")
    assert len(decoded_times) <= 15


@pytest.mark.parametrize(("field_order", "pixel_format"), [(1, "yuva420p"), (3, "yuv420p")])
def test_video_crop_and_range_count_whole_frames(tmp_path, field_order, pixel_format):
    source = write_noise_video(
        tmp_path / "a.mkv", field_order=field_order, pixel_format=pixel_format
    )
    report = denoise_file(source, crop="31x19+9+5", frame_range="2:5", **UNCHANGED)
    fields = 1 if field_order == 1 else 2
    for actual, full in zip(read_planes(report.output), read_planes(source), strict=True):
        row_step, column_step = 48 // full.shape[1], 64 // full.shape[2]
        window = np.s_[4 // row_step : 24 // row_step, 8 // column_step : 40 // column_step]
        assert_array_equal(actual, full[2 * fields : 5 * fields, *window])


def test_video_crop_is_denoised_and_scored_like_the_whole(tmp_path):
    source, options = write_noise_video(tmp_path / "a.mkv"), {"sigma": 10, "effort": "fast"}
    whole = denoise_file(source, **options).output
    report = denoise_file(source, crop="32x16+16+16", reference=whole, **options)
    assert report.psnr > report.score.before + 15
    denoise_file(source, tmp_path / "part.tif", crop="32x16+16+16", **options)
    assert tifffile.imread(tmp_path / "part.tif").shape == (6, 16, 32, 3)


def test_video_mask_leaves_other_pixels_exact(tmp_path):
    source = write_noise_video(tmp_path / "a.mkv", field_order=2)
    PIL.Image.fromarray(np.pad(np.ones((23, 31), bool), ((0, 25), (0, 33)))).save(
        tmp_path / "m.png"
    )
    report = denoise_file(source, mask=tmp_path / "m.png", sigma=10, effort="fast")
    for actual, noisy in zip(read_planes(report.output), read_planes(source), strict=True):
        row_step, column_step = 48 // noisy.shape[1], 64 // noisy.shape[2]
        window = np.s_[:, : 23 // row_step, : 31 // column_step]
        assert actual[window].std() < 5
        actual[window] = noisy[window]
        assert_array_equal(actual, noisy)


def test_frame_range_keeps_times_true(tmp_path):
    tags = {"creation_time": "2020-01-02T03:04:05Z", "timecode": "01:00:00:00"}
    source = write_noise_video(tmp_path / "a.mkv", **tags)
    report = denoise_file(source, frame_range="3:", **UNCHANGED)
    assert "dropped: the time code" in report.notes
    with av.open(report.output) as container:
        assert {key.lower() for key in container.metadata}.isdisjoint({"timecode"})
        assert container.metadata["creation_time"].startswith("2020-01-02T03:04:05.12")
        spans = [
            [item[key] * item["time_base"] for key in ("start", "end")]
            for item in container.chapters()
        ]
        assert_allclose(np.array(spans, float), [[0, 0.04], [0.04, 0.12]])
        assert [frame.time for frame in container.decode(video=0)] == [0, 0.04, 0.08]


def test_frame_range_selects_time_in_a_stack(tmp_path):
    stack = np.random.default_rng(0).integers(0, 255, (6, 3, 2, 16, 20), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "TZCYX"})
    report = denoise_file(
        tmp_path / "a.tif", frame_range="2:4", reference=tmp_path / "a.tif", **UNCHANGED
    )
    assert_array_equal(tifffile.imread(report.output), stack[2:4])
    nibabel.save(nibabel.Nifti1Image(stack[:, :, 0].T, np.eye(4)), tmp_path / "b.nii")
    report = denoise_file(tmp_path / "b.nii", frame_range="5:99", crop="8x4", **UNCHANGED)
    assert_array_equal(tifffile.imread(report.output), stack[5, :, 0, :4, :8])


def test_frame_range_keeps_the_durations_of_an_animation(tmp_path):
    first, *others = (PIL.Image.new("L", (16, 16), 50 * index) for index in range(4))
    first.save(tmp_path / "a.png", append_images=others, duration=[10, 20, 30, 40])
    with io.open_file(
        denoise_file(tmp_path / "a.png", frame_range="1:3", **UNCHANGED).output
    ) as file:
        assert file.metadata.animation.durations == (20, 30)


@pytest.mark.parametrize(
    ("name", "frame_range", "message"),
    [
        ("a.mkv", "6:", "0 to 5"),
        ("a.mkv", "3:3", "give A:B"),
        ("a.mkv", "-2:", "give A:B"),
        ("a.tif", ":1", "one frame"),
    ],
)
def test_invalid_frame_range_is_refused(tmp_path, name, frame_range, message):
    write_noise_video(tmp_path / "a.mkv")
    tifffile.imwrite(tmp_path / "a.tif", np.ones((16, 16), np.uint8))
    with pytest.raises(DenoiseError, match=message):
        denoise_file(tmp_path / name, frame_range=frame_range)
