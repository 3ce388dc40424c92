import json
import shutil
import subprocess

import imagecodecs
import numpy as np
import pytest

from denoise import NoiseModel, io
from denoise.core.channels import join_channel_groups
from denoise.kernels.thread_pool import ThreadPool
from denoise.pipeline.analysis import analyze_image


def _analyze_images(file):
    with ThreadPool(1) as thread_pool:
        return [
            analyze_image(image, NoiseModel.from_parameters(sigma=1), thread_pool)
            for image in file.images
        ]


def _iter_frames(group):
    return map(group.read_frame, range(group.plane_count))


@pytest.fixture(scope="session")
def write_open_file():
    """Write an open file with `change` substituted for the denoiser; return the plan."""

    def write_result(file, destination, *, change=lambda values: values, inspect=None, **options):
        def transform_frames(group, encoding):
            return (
                encoding.encode_valid(change(frame.pixels.astype(float)))
                for frame in _iter_frames(group)
            )

        output = io.plan_output(file, destination, **options)
        images = [
            join_channel_groups(
                analysis.image,
                [transform_frames(group, encoding) for group in analysis.groups],
                encoding,
            )
            for analysis, encoding in zip(_analyze_images(file), output.encodings, strict=True)
        ]
        with io.stage_output(
            output, images, history="test history", keep_planes=bool(inspect)
        ) as written_images:
            if inspect:
                inspect(written_images)
        return output

    return write_result


@pytest.fixture(scope="session")
def rewrite_file(write_open_file):
    """Open a file and pass it to `write_open_file`, with an output `name` in its directory."""

    def rewrite_source(source, name=None, *, axes=None, dataset=None, **options):
        destination = source.with_name(name or io.get_default_output_name(source))
        with io.open_file(source, axes=axes, dataset=dataset) as file:
            return write_open_file(file, destination, **options)

    return rewrite_source


@pytest.fixture(scope="session")
def read_channel_groups():
    """Read a file's channel groups as arrays (frames, height, width, channels), NaN if masked."""

    def fill_masked_with_nan(frame):
        return (
            frame.pixels if frame.masked is None else np.where(frame.masked, np.nan, frame.pixels)
        )

    def read_groups(path, **options):
        with io.open_file(path, **options) as file:
            groups = [group for analysis in _analyze_images(file) for group in analysis.groups]
            return [
                np.stack([fill_masked_with_nan(frame) for frame in _iter_frames(group)])
                for group in groups
            ]

    return read_groups


@pytest.fixture
def make_random_samples():
    """Generate seeded samples from 10 to 99, which leaves headroom for a test to add to them."""
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="uint8": rng.integers(10, 100, shape).astype(dtype)


@pytest.fixture
def run_exiftool():
    if not shutil.which("exiftool"):
        pytest.skip("exiftool is not installed")

    def read_tags(*paths):
        command = ["exiftool", "-json", "-n", "-G1", "-a", "--System:all", *map(str, paths)]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    return read_tags


@pytest.fixture(scope="session")
def run_tool():
    """Run an external program and return its stdout, or skip the test if it is not installed."""

    def run_program(name, *arguments):
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed")
        return subprocess.run([name, *map(str, arguments)], capture_output=True, check=True).stdout

    return run_program


@pytest.fixture(scope="session")
def gradient_image():
    """A smooth 8-bit RGB image of shape (48, 64, 3), which lossy codecs preserve well."""
    y, x = np.mgrid[:48, :64]
    return np.dstack([40 + 2 * x, 60 + 2 * y, 180 - x - y]).astype("uint8")


@pytest.fixture(scope="session")
def make_sample_file(make_dicom, make_video):
    """Write a small file in the format of the path's suffix, using that format's own library."""
    import mrcfile
    import nibabel
    import OpenEXR
    import zarr
    from PIL import Image
    from spectral.io import envi

    def write_sample(path):
        stack = np.random.default_rng(0).integers(10, 100, (3, 48, 64)).astype("uint16")
        rgb, path_text = np.moveaxis(stack, 0, 2).astype("uint8", order="C"), str(path)
        match "".join(path.suffixes):
            case ".nii" | ".nii.gz":
                nibabel.save(nibabel.Nifti1Image(stack.T, np.eye(4)), path)
            case ".mrc":
                mrcfile.write(path, stack)
            case ".img":
                envi.save_image(str(path.with_suffix(".hdr")), stack.transpose(1, 2, 0))
            case ".exr":
                OpenEXR.File({}, {"RGB": rgb.astype("float32")}).write(path_text)
            case ".h5":
                with pytest.importorskip("h5py").File(path, "w") as file:
                    file.create_dataset("raw", data=stack, compression="gzip")
            case ".zarr":
                zarr.create_array(path_text, data=stack, chunks=(2, 32, 64))
            case ".dcm":
                make_dicom(path, stack)
            case ".mp4" | ".mkv" | ".avi" | ".y4m":
                codec = {".mp4": "libx264", ".y4m": "wrapped_avframe"}.get(path.suffix, "ffv1")
                make_video(path, codec, frame_count=12)
            case ".jxl" | ".jp2":
                imagecodecs.imwrite(path, rgb)
            case _:
                Image.fromarray(rgb).save(path)
        return path

    return write_sample
