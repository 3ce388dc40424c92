"""Prepare a job's inputs: check references, and add simulated noise."""

import functools
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.batch.job import Job
from denoise.core.channels import split_channel_groups
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.core.tiling import split_row_bands
from denoise.noise.model import NoiseModel
from denoise.noise.simulate import add_noise
from denoise.report.intensity import compute_local_intensities
from denoise.report.text import format_number

_MAX_REFERENCE_RATIO = 20  # a larger ratio of intensities implies different units
_STRIP_SAMPLES = 2**22  # samples per strip, which bounds the float64 temporaries


def check_reference(images: list[Image], references: list[Image], job: Job) -> None:
    """Raise `DenoiseError` unless `references` match `images` in size and units."""
    groups, reference_groups = (
        [group for image in image_list for group in split_channel_groups(replace(image, mosaic=""))]
        for image_list in (images, references)
    )
    if _format_sizes(reference_groups) != _format_sizes(groups) or len(images) != len(references):
        raise DenoiseError(
            f"{job.reference} is {_format_sizes(reference_groups)} "
            f"but this image is {_format_sizes(groups)}; "
            "`reference` needs the same size"
        )
    for noisy, clean in zip(groups, reference_groups, strict=True):
        if noisy.encoding.peak and noisy.encoding.peak == clean.encoding.peak:
            continue
        if noisy.sensor and clean.sensor:
            raise DenoiseError(
                f"{job.reference} has a different white level; `reference` needs the same units"
            )
        noisy_maximum, clean_maximum = (
            np.abs(compute_local_intensities(group.read_frame(0))).max() for group in (noisy, clean)
        )
        if (
            max(noisy_maximum, clean_maximum)
            > _MAX_REFERENCE_RATIO * min(noisy_maximum, clean_maximum)
            > 0
        ):
            raise DenoiseError(
                f"{job.reference} has intensities up to {format_number(clean_maximum)} "
                f"but this image up to {format_number(noisy_maximum)}; "
                "`reference` needs the same units"
            )


def _format_sizes(groups: list[Image]) -> str:
    def format_size(group: Image) -> str:
        height, width, channel_count = group.plane_shape
        prefix = f"{group.plane_count} frames of " if group.plane_count > 1 else ""
        return f"{prefix}{width}×{height}{' in colour' if channel_count > 1 else ''}"

    return " and ".join(map(format_size, groups))


def make_noisy_image(clean: Image, noise: NoiseModel, seed: int, image_index: int) -> Image:
    """Return `clean` plus simulated noise, unrounded and identical on every read.

    `image_index` is the image's index in its file. The file's first plane draws from
    `default_rng(seed)`, and every other plane from an independent stream.
    """
    dtype, visible = (
        np.promote_types(clean.encoding.value_dtype, np.float32),
        clean.non_alpha_samples,
    )

    @functools.lru_cache(maxsize=2)
    def read_plane(plane_index: int) -> NDArray:
        spawn_key = (image_index, plane_index) if image_index or plane_index else ()
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))
        frame = clean.read_frame(plane_index)
        pixels = frame.pixels.astype(dtype)
        for rows in split_row_bands(pixels, _STRIP_SAMPLES):
            strip, missing = pixels[rows][..., visible], frame.find_missing((rows, slice(None)))
            is_valid = True if missing is None else ~missing[..., visible]
            noisy = add_noise(np.where(is_valid, strip, 0).astype(np.float64), noise, rng)
            pixels[rows, :, visible] = np.where(is_valid, noisy, strip)
        return pixels

    mask = (lambda plane_index: clean.read_frame(plane_index).masked) if clean.is_maskable else None
    return replace(clean.with_encoding(SampleEncoding(dtype), read_plane), read_mask=mask)
