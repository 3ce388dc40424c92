"""Broadcasting of a user-specified noise model or σ map to an image's channel groups."""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, takewhile, zip_longest

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import BANDS
from denoise.core.channels import split_channel_groups
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.core.tiling import FULL_WINDOW
from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from denoise.noise.scale_map import SigmaMap


def split_noise_model(noise: NoiseModel, groups: list[Image]) -> list[NoiseModel]:
    """Return one model per group, from `noise` with one curve in total or one per channel."""
    channel_offsets = np.cumsum([0, *(group.plane_shape[2] for group in groups)]).tolist()
    if len(groups) == 1 and groups[0].plane_axes[-1:] == ((BANDS, len(noise.curves)),):
        # Many channels are denoised as bands, so their curves become one curve and scale factors.
        intensity, group = np.nanmedian(groups[0].read_frame(0).sampled_lines[0]), groups[0]
        stds = np.array([noise.std(intensity, channel) for channel in range(len(noise.curves))])
        noisiest_model = noise.select_channels(
            range(noisiest_channel := int(stds.argmax()), noisiest_channel + 1)
        )
        return [
            replace(
                noisiest_model, frame_factors=np.resize(stds / (stds.max() or 1), group.plane_count)
            )
        ]
    if len(noise.curves) not in (1, channel_offsets[-1]):
        raise DenoiseError(
            f"the noise has {len(noise.curves)} channels but the image has {channel_offsets[-1]}"
        )
    if len(groups) == 1:
        return [noise]
    return [noise.select_channels(range(start, stop)) for start, stop in pairwise(channel_offsets)]


def split_noise_by_image(noise: NoiseModel | None, images: list[Image]) -> list[NoiseModel | None]:
    """Return the model for each of a file's `images`, such as the luma and chroma of a video."""
    group_counts = [len(split_channel_groups(image)) for image in images if images[1:]]
    if noise is None or not group_counts or len(noise.group_models) != sum(group_counts):
        return [noise] * len(images)
    bounds = pairwise(np.cumsum([0, *group_counts]).tolist())
    parts = [noise.group_models[start:stop] for start, stop in bounds]
    return [NoiseModel.from_channel_groups(part) if part[1:] else part[0] for part in parts]


def attach_sigma_maps(
    noise_models: list[NoiseModel], groups: list[Image], sigma_maps: list[Image]
) -> list[NoiseModel]:
    """Return each group's noise model with per-pixel σ from `sigma_maps`, a map's groups."""
    return list(
        map(_attach_sigma_map, noise_models, _broadcast_maps(groups, sigma_maps), strict=True)
    )


def _broadcast_maps(groups: list[Image], sigma_maps: list[Image]) -> list[Image]:
    """Return one σ map per group. A single frame or a single channel is broadcast."""
    sigma_maps = sigma_maps * max(len(groups) // len(sigma_maps), 1)
    for group, sigma_map in zip_longest(groups, sigma_maps):
        shape_matches = (
            group
            and sigma_map
            and sigma_map.plane_shape in (group.plane_shape, (*group.plane_shape[:2], 1))
        )
        if not (shape_matches and sigma_map.plane_count in (1, group.plane_count)):
            map_size, image_size = (
                f"{image.plane_count}×{image.plane_shape[1]}×{image.plane_shape[0]}×{image.plane_shape[2]}"
                for image in (sigma_maps[0], groups[0])
            )
            raise DenoiseError(
                f"the noise map is {map_size} (frames, width, height, channels) but the "
                f"image is {image_size}; give one value for each pixel"
            )
    return sigma_maps


def _attach_sigma_map(noise: NoiseModel, sigma_map: Image) -> NoiseModel:
    @lru_cache(2)
    def read_sigmas(frame_index: int) -> NDArray:
        values = sigma_map.read_frame(frame_index).get_values(FULL_WINDOW)
        if (values < 0).any():
            raise DenoiseError("the noise map has negative values; give standard deviations")
        return values

    has_other_terms = (
        replace(noise.terms or ParametricNoiseCurve(), sigma=0) != ParametricNoiseCurve()
    )
    if sigma_map.plane_count > 1 and not has_other_terms:
        uniform_frames = takewhile(
            lambda frame: not np.ptp(frame), map(read_sigmas, range(sigma_map.plane_count))
        )
        stds = np.array([frame.flat[0] for frame in uniform_frames], np.float64)
        if len(stds) == sigma_map.plane_count and stds.all():  # one σ per frame or band
            return NoiseModel(
                (ParametricNoiseCurve(stds.mean()),), frame_factors=stds / stds.mean()
            )
    positive_sigmas = read_sigmas(0)[read_sigmas(0) > 0]
    rms_sigma = (
        float(np.sqrt(np.mean(np.square(positive_sigmas, dtype=np.float64))))
        if positive_sigmas.size
        else 1.0
    )
    stride = 1 + max(sigma_map.plane_shape) // 256
    relative_sigmas = np.nan_to_num(
        read_sigmas(0)[::stride, ::stride].mean(axis=2) / rms_sigma, posinf=0
    )
    scale_map = SigmaMap(
        lambda frame_index: read_sigmas(frame_index % sigma_map.plane_count),
        rms_sigma,
        sigma_map.plane_shape[:2],
        relative_sigmas,
    )
    return NoiseModel(
        (replace(noise.terms or ParametricNoiseCurve(), sigma=rms_sigma),), scale_map=scale_map
    )
