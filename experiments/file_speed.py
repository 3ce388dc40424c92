"""Compare the CPU time of reading and writing each format with that of direct library calls."""

import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from shutil import rmtree

import av
import h5py
import imagecodecs
import mrcfile
import nibabel
import numpy as np
import OpenEXR
import pydicom
import tifffile
import zarr
from astropy.io import fits
from numpy.typing import NDArray
from PIL import Image
from spectral.io import envi

from denoise import io
from denoise.core.channels import join_channel_groups, split_channel_groups
from denoise.io.formats import avif, jpeg_pixels, jpegxl, webp

SAMPLE_PATH = Path(__file__).parents[1] / "sample_images" / "astronaut_noisy.png"
REPEAT_COUNT = 3
type FormatCase = tuple[str, NDArray, Callable[[Path], NDArray], Callable[[Path, NDArray], object]]


def generate_cases() -> Iterator[FormatCase]:
    """Yield each format's file name and pixels, and its library's read and write functions."""
    photo = np.tile(_read_with_pillow(SAMPLE_PATH), (4, 4, 1))
    gray_uint16 = np.tile(photo[..., 1], (2, 2)) * np.uint16(16)
    stack = np.stack([np.roll(gray_uint16[:512, :512], shift) for shift in range(200)])
    small_photo, video = photo[:1024, :1024], (stack[:40] // 16).astype(np.uint8)
    write_jpeg = partial(_write_with_pillow, quality=jpeg_pixels.DEFAULT_QUALITY, subsampling=0)
    yield "photo.png", photo, imagecodecs.imread, imagecodecs.imwrite
    yield "photo.jpg", photo, _read_with_pillow, write_jpeg
    yield (
        "photo.webp",
        photo[:1024],
        _read_with_pillow,
        partial(_write_with_pillow, quality=webp.DEFAULT_QUALITY),
    )
    yield "photo.bmp", photo, _read_with_pillow, _write_with_pillow
    yield "photo.ppm", photo, _read_with_pillow, _write_with_pillow
    yield "deflate.tif", photo, tifffile.imread, partial(tifffile.imwrite, compression="zlib")
    yield "deep.tif", gray_uint16, tifffile.imread, tifffile.imwrite
    yield "stack.tif", stack, tifffile.imread, tifffile.imwrite
    yield "deep.fits", gray_uint16, fits.getdata, partial(fits.writeto, overwrite=True)
    yield "stack.fits", stack, fits.getdata, partial(fits.writeto, overwrite=True)
    yield "deep.npy", gray_uint16, np.load, np.save
    write_avif = partial(imagecodecs.imwrite, level=avif.DEFAULT_QUALITY, speed=avif.SPEED)
    yield "photo.avif", small_photo, imagecodecs.imread, write_avif
    write_jxl = partial(imagecodecs.imwrite, lossless=True, effort=jpegxl.EFFORT)
    yield "photo.jxl", small_photo, imagecodecs.imread, write_jxl
    yield "photo.jp2", small_photo, imagecodecs.imread, imagecodecs.imwrite
    yield "photo.exr", photo.astype(np.float16), _read_exr, _write_exr
    yield "stack.nii", stack, _read_nifti, _write_nifti
    yield "stack.mrc", stack, mrcfile.read, mrcfile.write
    yield "stack.img", stack, _read_envi, _write_envi
    yield "stack.dcm", stack, pydicom.pixels.pixel_array, _write_dicom
    yield "stack.h5", stack[:50], _read_hdf5, _write_hdf5
    yield "stack.zarr", stack, lambda path: zarr.open_array(path)[...], _write_zarr
    yield "clip.mkv", video, _read_video, partial(_write_video, "ffv1", {"level": "3"})
    h264_options = {"crf": "13", "preset": "fast"}
    yield "clip.mp4", video, _read_video, partial(_write_video, "libx264", h264_options)


def copy_file(source: Path, destination: Path) -> None:
    with io.open_file(source) as file:
        images = [
            join_channel_groups(
                image,
                [
                    map(group.read, range(group.plane_count))
                    for group in split_channel_groups(image)
                ],
                image.encoding,
            )
            for image in file.images
        ]
        io.write_output(io.plan_output(file, destination), images, history="copied")


def time_round_trips(case: FormatCase, directory: Path) -> tuple[float, float]:
    """Return the CPU seconds of a read and a write with `denoise.io`, then with the library."""
    file_name, pixels, read_pixels, write_pixels = case
    source, destination = directory / file_name, directory / "copies" / file_name
    write_pixels(source, pixels)

    def reset_output_directory() -> None:
        rmtree(destination.parent, ignore_errors=True)
        destination.parent.mkdir()

    def time_fastest_run(function: Callable[[], object]) -> float:
        return min(
            timeit.repeat(
                function, reset_output_directory, time.process_time, repeat=REPEAT_COUNT, number=1
            )
        )

    return time_fastest_run(lambda: copy_file(source, destination)), time_fastest_run(
        lambda: write_pixels(destination, read_pixels(source))
    )


def _read_with_pillow(path: Path) -> NDArray:
    with Image.open(path) as image:
        return np.asarray(image)


def _write_with_pillow(path: Path, pixels: NDArray, **options: int) -> None:
    Image.fromarray(pixels).save(path, None, **options)


def _read_exr(path: Path) -> NDArray:
    return OpenEXR.File(str(path)).channels()["RGB"].pixels


def _write_exr(path: Path, pixels: NDArray) -> None:
    OpenEXR.File({}, {"RGB": pixels}).write(str(path))


def _read_nifti(path: Path) -> NDArray:
    return np.asarray(nibabel.load(path, mmap=False).dataobj).T


def _write_nifti(path: Path, pixels: NDArray) -> None:
    nibabel.Nifti1Image(pixels.T, np.eye(4)).to_filename(path)


def _read_envi(path: Path) -> NDArray:
    return np.array(envi.open(path.with_suffix(".hdr")).open_memmap(interleave="bsq"))


def _write_envi(path: Path, pixels: NDArray) -> None:
    envi.save_image(str(path.with_suffix(".hdr")), pixels.transpose(1, 2, 0), interleave="bil")


def _write_dicom(path: Path, pixels: NDArray) -> None:
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.EnhancedCTImageStorage
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    dataset.save_as(path, enforce_file_format=True)


def _read_hdf5(path: Path) -> NDArray:
    with h5py.File(path) as file:
        return file["raw"][...]


def _write_hdf5(path: Path, pixels: NDArray) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("raw", data=pixels, compression="gzip")


def _write_zarr(path: Path, pixels: NDArray) -> None:
    zarr.create_array(path, data=pixels, chunks=(16, 256, 256))


def _read_video(path: Path) -> NDArray:
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray() for frame in container.decode(video=0)])


def _write_video(codec: str, options: dict[str, str], path: Path, pixels: NDArray) -> None:
    """Encode `pixels` as yuv420p: each frame holds the rows of Y, then those of Cb and Cr."""
    pixels = pixels[:, : pixels.shape[1] // 6 * 6]
    height, width = pixels.shape[1] * 2 // 3, pixels.shape[2]
    with av.open(str(path), "w") as output:
        stream = output.add_stream(codec, 25, options, width=width, height=height)
        for planes in pixels:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        output.mux(stream.encode())


def main() -> None:
    print(f"{'file':12} {'ours, ms':>9} {'library':>9} {'ratio':>6}")
    for case in generate_cases():
        with tempfile.TemporaryDirectory() as directory:
            our_seconds, library_seconds = time_round_trips(case, Path(directory))
        print(
            f"{case[0]:12} {1000 * our_seconds:9.0f} {1000 * library_seconds:9.0f} "
            f"{our_seconds / library_seconds:6.2f}"
        )


if __name__ == "__main__":
    main()
