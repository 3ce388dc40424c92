from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from experiments.datasets import load_clean_images

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def find_public_data():
    """Return a function that locates a public data set, or skips the test if it is absent.

    It searches `data/`, then `shared/data/` beside the checkout.
    """
    root = Path(__file__).parents[1]

    def find_dataset(name):
        for directory in (root / "data", root.parent / "shared" / "data"):
            if (directory / name).exists():
                return directory / name
        pytest.skip(f"{name} is missing; `make data` fetches the public sets")

    return find_dataset


@pytest.fixture(scope="session")
def photograph():
    """A clean 192×192 grey image, as floats from 0 to 255."""
    return load_clean_images(Path(__file__).parents[1] / "sample_images")["camera"][64:256, 160:352]


@pytest.fixture(scope="session")
def make_dicom():
    """Return a function that writes grey CT `pixels` with additional DICOM `attributes`."""
    from pydicom import Dataset, uid

    def write_dicom(path, pixels, **attributes):
        dataset = Dataset()
        dataset.SOPClassUID, dataset.SeriesInstanceUID = uid.CTImageStorage, "1.2.3"
        dataset.PatientName, dataset.ImageType = "Doe^Jane", ["ORIGINAL", "PRIMARY", "AXIAL"]
        dataset.set_pixel_data(pixels, "MONOCHROME2", 12)
        dataset.update(attributes)
        Path(path).parent.mkdir(exist_ok=True, parents=True)
        dataset.save_as(path, enforce_file_format=True)
        return dataset

    return write_dicom


@pytest.fixture(scope="session")
def make_video():
    """Return a function that writes a drifting scene at 25 frames/s, with optional audio."""
    import av

    def write_video(
        path,
        codec,
        *,
        frame_count=12,
        pixel_format="yuv420p",
        audio_codec=None,
        timestamps=None,
        rotation=0,
        title="",
        **options,
    ):
        y, x = np.mgrid[:48, :64]
        with av.open(str(path), "w") as output:
            audio = audio_codec and output.add_stream(audio_codec, 8000, layout="mono")
            video = output.add_stream(codec, 25, options, width=64, height=48, pix_fmt=pixel_format)
            if title:
                output.metadata["title"] = title
            if rotation:
                video.set_display_rotation(rotation)
            for frame_index, timestamp in enumerate(timestamps or range(frame_count)):
                scene = np.dstack([40 + x + frame_index, 60 + 2 * y, 180 - x - y]).astype("uint8")
                frame = av.VideoFrame.from_ndarray(scene, "rgb24")
                frame.pts = timestamp
                output.mux(video.encode(frame))
            output.mux(video.encode())
            if audio:
                tone = (9000 * np.sin(np.arange(3200)))[None].astype("int16")
                frame = av.AudioFrame.from_ndarray(tone, "s16", "mono")
                frame.sample_rate, frame.pts = 8000, 0
                output.mux(audio.encode(frame) + audio.encode())
        return path

    return write_video
