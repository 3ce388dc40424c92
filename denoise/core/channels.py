"""Splitting of an image into channel groups, and joining of their results into an image.

A channel group is a set of channels that share one noise model and are denoised together: red,
green and blue, or else a single channel or ink. It is itself an `Image`, whose planes are its
frames. A mosaic's group has one channel per site of the pattern.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import BANDS, CHANNEL, COLOR, Axis
from denoise.core.encoding import SampleEncoding
from denoise.core.image import COLOR_SPACES, Image
from denoise.core.mosaic import get_pattern_period, pack_sites, unpack_sites
from denoise.core.phase import restore_phase, rotate_plane
from denoise.core.tiling import FULL_WINDOW

MIN_SPECTRAL_BANDS = 12  # fewer channels may be stains, which must be denoised separately


@dataclass(frozen=True, kw_only=True)
class _GroupLayout:
    """The plane and sample indices of a channel group's samples in the image."""

    name: str
    axes: tuple[Axis, ...]  # of its frames
    plane_indices: NDArray[np.intp]  # (frames, channels)
    sample_indices: NDArray[np.intp]  # (frames, channels)

    def locate_frame(self, frame_index: int) -> list[tuple[int, tuple[slice, ...]]]:
        """Return (plane index, slices) per channel, or one pair if the channels share a plane."""
        plane_indices, sample_indices = (
            self.plane_indices[frame_index].tolist(),
            self.sample_indices[frame_index].tolist(),
        )
        if len(set(plane_indices)) == 1:
            step = sample_indices[1] - sample_indices[0] if sample_indices[1:] else 1
            return [
                (
                    plane_indices[0],
                    (*FULL_WINDOW, slice(sample_indices[0], sample_indices[-1] + 1, step)),
                )
            ]
        pairs = zip(plane_indices, sample_indices, strict=True)
        return [
            (plane_index, (*FULL_WINDOW, slice(sample_index, sample_index + 1)))
            for plane_index, sample_index in pairs
        ]


def split_channel_groups(image: Image) -> list[Image]:
    """Return the channel groups, which together cover every sample except alpha."""

    def read_plane(plane_index: int) -> NDArray:
        plane = image.read(plane_index)
        return (
            rotate_plane(plane, image.read_phase(plane_index).conj()) if image.read_phase else plane
        )

    def read_frame(layout: _GroupLayout, frame_index: int) -> NDArray:
        parts = [
            read_plane(plane_index)[slices]
            for plane_index, slices in layout.locate_frame(frame_index)
        ]
        return parts[0] if len(parts) == 1 else np.dstack(parts)

    def read_mask(layout: _GroupLayout, frame_index: int) -> NDArray:
        parts = []
        for plane_index, slices in layout.locate_frame(frame_index):
            masked = image.compute_mask(plane_index, image.read(plane_index))
            parts.append(np.broadcast_to(masked is not None and masked, image.plane_shape)[slices])
        return parts[0] if len(parts) == 1 else np.dstack(parts)

    def build_group(layout: _GroupLayout) -> Image:
        channel_count = layout.plane_indices.shape[1]
        return Image(
            plane_shape=(*image.plane_shape[:2], channel_count),
            encoding=image.encoding,
            read=partial(read_frame, layout),
            plane_axes=layout.axes,
            color_space="rgb" if channel_count == 3 else "grey",
            read_mask=partial(read_mask, layout)
            if image.read_mask or image.alpha_index is not None
            else None,
            is_chroma=image.is_chroma,
            is_video=image.is_video,
            sensor=image.sensor,
            read_tone_curve=image.read_tone_curve,
            is_scan=image.is_scan,
            is_complex=image.is_complex,
            spacing=image.spacing,
            is_compressed=image.is_compressed,
            quantizer_step=image.quantizer_step,
            gain=image.gain,
            name=", ".join(filter(None, (image.name, layout.name))),
        )

    groups = list(map(build_group, _compute_group_layouts(image)))
    return [_pack_mosaic_group(group, image.mosaic) for group in groups] if image.mosaic else groups


def _pack_mosaic_group(group: Image, pattern: str) -> Image:
    side, size = get_pattern_period(pattern), group.plane_shape[:2]

    def read_mask(frame_index: int) -> NDArray:
        masked = group.read_mask(frame_index) if group.read_mask else None
        return pack_sites(np.zeros((*size, 1), bool) if masked is None else masked, side, True)

    return replace(
        group,
        plane_shape=(-(-size[0] // side), -(-size[1] // side), side**2),
        read=lambda frame_index: pack_sites(group.read(frame_index), side),
        read_mask=read_mask if group.read_mask or any(length % side for length in size) else None,
        mosaic=pattern,
    )


def join_channel_groups(
    source: Image,
    results: Sequence[Iterable[NDArray]],
    encoding: SampleEncoding,
    *,
    keep_masked: bool = True,
) -> Image:
    """Return an image with the layout and alpha of `source`, from each group's `results`.

    Frames are consumed as planes are read, and then released, so each plane can be read only once.
    If `keep_masked`, masked pixels retain their values from `source`.
    """
    layouts, streams = _compute_group_layouts(source), [iter(frames) for frames in results]
    consumed_counts = [0] * len(layouts)
    pending_parts: dict[int, list[tuple[tuple[slice, ...], NDArray]]] = defaultdict(list)
    required_counts: dict[int, dict[int, int]] = defaultdict(dict)  # frames, by plane and group
    for group_index, layout in enumerate(layouts):
        for frame_index, plane_indices in enumerate(layout.plane_indices.tolist()):
            for plane_index in plane_indices:
                required_counts[plane_index][group_index] = frame_index + 1

    def consume_frame(group_index: int) -> None:
        frame, locations = (
            next(streams[group_index]),
            layouts[group_index].locate_frame(consumed_counts[group_index]),
        )
        frame = unpack_sites(frame, source.plane_shape[:2]) if source.mosaic else frame
        consumed_counts[group_index] += 1
        # After the last frame, exhaust the stream so that it frees its buffers.
        if consumed_counts[group_index] == len(layouts[group_index].plane_indices):
            next(streams[group_index], None)
        for channel, (plane_index, slices) in enumerate(locations):
            pending_parts[plane_index].append(
                (slices, frame if len(locations) == 1 else frame[..., channel, None])
            )

    def read_plane(plane_index: int) -> NDArray:
        for group_index, frame_count in required_counts[plane_index].items():
            while consumed_counts[group_index] < frame_count:
                consume_frame(group_index)
        plane_parts = pending_parts.pop(plane_index)
        if plane_parts[0][1].shape == source.plane_shape:
            plane = np.ascontiguousarray(plane_parts[0][1], encoding.dtype)
        else:
            plane = np.empty(source.plane_shape, encoding.dtype)
            for slices, samples in plane_parts:
                plane[slices] = samples
        if source.read_phase:
            phasors = source.read_phase(plane_index)
            plane = (
                restore_phase(plane, source.read(plane_index), phasors)
                if keep_masked
                else rotate_plane(plane, phasors)
            )
        if source.is_maskable:
            plane = np.require(plane, requirements="W")
            _copy_alpha_and_masked(source, plane_index, plane, encoding, keep_masked)
        return plane

    result = source.with_encoding(encoding, read_plane)
    # The source's valid ranges and calibrations don't apply to a residual.
    return result if keep_masked else replace(result, fixed_scale_reason="")


def _copy_alpha_and_masked(
    source: Image, plane_index: int, plane: NDArray, encoding: SampleEncoding, keep_masked: bool
) -> None:
    """Copy alpha and, if `keep_masked`, the masked pixels from `source` to `plane`."""
    original = source.read(plane_index)
    if keep_masked and (masked := source.compute_mask(plane_index, original)) is not None:
        masked = np.broadcast_to(masked, plane.shape)
        masked_samples = original[masked]
        is_same_encoding = encoding == source.encoding
        plane[masked] = (
            masked_samples
            if is_same_encoding
            else encoding.encode(source.encoding.decode(masked_samples))
        )
        if source.encoding.no_data is not None and encoding.no_data is not None:
            plane[original == source.encoding.no_data] = encoding.no_data
    if source.alpha_index is None:
        return
    alpha, is_integer = original[..., source.alpha_index], encoding.dtype.kind != "f"
    if is_integer and encoding.limits[1] != source.full_alpha:
        alpha = SampleEncoding(encoding.dtype).encode(
            alpha * (encoding.limits[1] / source.full_alpha)
        )
    elif not is_integer and encoding.scale != 1:
        alpha = alpha / encoding.scale
    elif is_integer and source.premultiplied and not encoding.is_scaled:
        # Premultiplied colour can't exceed its alpha, unless it already did.
        color_slice = np.s_[..., : len(COLOR_SPACES[source.color_space])]
        plane[color_slice] = np.minimum(
            plane[color_slice], np.maximum(original[color_slice], alpha[..., None])
        )
    plane[..., source.alpha_index] = alpha


def _compute_group_layouts(image: Image) -> list[_GroupLayout]:
    sample_indices = np.array(image.non_alpha_samples)
    axes = [
        (BANDS if axis[0] == CHANNEL and axis[1] >= MIN_SPECTRAL_BANDS else axis[0], axis[1])
        for axis in image.axes
    ]
    channel_axes = [index for index, (letter, _) in enumerate(axes) if letter == CHANNEL]
    color_axes = [index for index, (letter, _) in enumerate(axes) if letter == COLOR]
    frame_axes = [index for index in range(len(axes)) if index not in channel_axes + color_axes]
    # Index every non-alpha sample of every plane in storage order, and arrange the indices as
    # (channels, frames, colours). Each sample after the third colour forms a separate group.
    lengths = [length for _, length in axes]
    flat_indices = (
        np.arange(prod(lengths)).reshape(lengths).transpose(channel_axes + frame_axes + color_axes)
    )
    flat_indices = flat_indices.reshape(
        [
            prod(lengths[index] for index in axis_indices)
            for axis_indices in (channel_axes, frame_axes, color_axes)
        ]
    )
    color_count = 1 if image.has_independent_colors else 3
    groups = [
        part
        for indices in flat_indices
        for part in np.split(indices, range(color_count, indices.shape[1]), axis=1)
    ]
    names: Sequence[str] = (
        ("real", "imaginary") if image.is_complex else COLOR_SPACES[image.color_space]
    )
    if len(groups) == 1:
        names = [""]
    elif len(groups) != len(names):
        names = [f"channel {index + 1}" for index in range(len(groups))]
    return [
        _GroupLayout(
            name=name,
            axes=tuple(axes[index] for index in frame_axes if lengths[index] > 1),
            plane_indices=group // len(sample_indices),
            sample_indices=sample_indices[group % len(sample_indices)],
        )
        for name, group in zip(names, groups, strict=True)
    ]
