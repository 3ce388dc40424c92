"""The meaning of an array's axes, from keywords, dimension names or its shape."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.arrays import from_array, infer_axis_letters, map_dimension_names
from denoise.core.axes import CHANNEL, COLOR, UNLABELED, list_mask_axes, parse_axes
from denoise.core.errors import DenoiseError, UsageError
from denoise.core.image import Image


class ArrayLayout(NamedTuple):
    """One letter per axis of an array."""

    letters: str
    reshaping_axes: str | None = None  # `axes` with lengths, which reshapes the array's planes
    has_named_color: bool = False  # a dimension's name says that it is RGB

    def to_image(self, array: NDArray) -> Image:
        return from_array(array, self.letters).with_axes(self.reshaping_axes)

    def to_sigma_map(self, sigma: NDArray, shape: tuple[int, ...]) -> Image:
        """Return per-pixel σ as an image. `sigma` has only Y and X, or broadcasts to `shape`."""
        if sigma.shape == self.get_plane_size(shape):
            return from_array(sigma, "".join(letter for letter in self.letters if letter in "YX"))
        return self.to_image(self.broadcast_sigma(sigma, shape))

    def get_plane_size(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the lengths of Y and X, in the array's order."""
        return tuple(
            size for size, letter in zip(shape, self.letters, strict=True) if letter in "YX"
        )

    def broadcast_sigma(self, sigma: Any, shape: tuple[int, ...]) -> Any:
        """Return the NumPy or Dask array `sigma` broadcast to the image's `shape`."""
        if sigma.shape == self.get_plane_size(shape):
            sigma = sigma[tuple(slice(None) if letter in "YX" else None for letter in self.letters)]
        try:
            return np.broadcast_to(sigma, shape)
        except ValueError as error:
            raise DenoiseError(
                f"`sigma` has shape {sigma.shape} but the image has shape {shape}"
            ) from error

    def broadcast_mask(self, mask: NDArray, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        """Return where `mask` is neither 0 nor NaN, in the image's `shape`."""
        is_selected = np.ma.filled(abs(mask) > 0, False)
        if not is_selected.any():
            raise DenoiseError("`mask` selects no pixel; it must be true where `image` is denoised")
        for axes in list_mask_axes(self.letters):
            if len(axes) == mask.ndim and all(
                length in (1, shape[axis]) for length, axis in zip(mask.shape, axes, strict=True)
            ):
                index = tuple(slice(None) if axis in axes else None for axis in range(len(shape)))
                return np.broadcast_to(is_selected[index], shape)
        raise DenoiseError(
            f"`mask` has shape {mask.shape} but the image has shape {shape}; give that shape, or "
            "leave out the channels, the repeats, or all axes but rows and columns"
        )


def resolve_layout(image: Any, shape: tuple[int, ...], keywords: Mapping[str, Any]) -> ArrayLayout:
    """Return the layout that `keywords` state, or else that of `image`'s dimensions or `shape`."""
    axes = keywords.get("axes")
    positions = [keywords.get(name) for name in ("channel_axis", "frame_axis", "colour")]
    by_position = positions != [None, None, None]
    if axes is None:
        named_letters = None if by_position else map_dimension_names(getattr(image, "dims", ()))
        if named_letters:
            return ArrayLayout(named_letters, has_named_color=COLOR in named_letters)
        return ArrayLayout(_infer_letters_by_position(shape, *positions))
    if by_position:
        raise UsageError(
            "give either `axes`, or `channel_axis`, `frame_axis` and `colour`, not both"
        )
    if axes.isalpha() and len(axes) == len(shape):
        parse_axes("".join(sorted(axes.upper(), key="YX".find)))  # any order is allowed
        return ArrayLayout(axes.upper())
    return ArrayLayout(infer_axis_letters(shape), axes)


def _infer_letters_by_position(
    shape: tuple[int, ...], channel_axis: int | None, frame_axis: int | None, colour: bool | None
) -> str:
    """Return the axis letters implied by `shape`, `channel_axis`, `frame_axis` and `colour`."""
    last_axis_indices = (-1, len(shape) - 1)
    extra_axis_count = len(shape) - 2 - (frame_axis is not None)
    if (
        channel_axis is None
        and extra_axis_count == 1
        and shape[-1] in (3, 4)
        and frame_axis not in last_axis_indices
    ):
        channel_axis = -1
    if extra_axis_count != (channel_axis is not None):
        raise DenoiseError(
            f"the image's shape is {shape}; it needs two axes of pixels, and any other axis "
            "named by axes, channel_axis or frame_axis"
        )
    named_axes = [axis for axis in (frame_axis, channel_axis) if axis is not None]
    if len({axis % len(shape) for axis in named_axes if -len(shape) <= axis < len(shape)}) < len(
        named_axes
    ):
        raise UsageError(f"channel_axis and frame_axis must be different axes of shape {shape}")
    channel_count = 1 if channel_axis is None else shape[channel_axis]
    if colour is None:
        colour = channel_count == 3 or (channel_count == 4 and channel_axis in last_axis_indices)
    if colour and channel_count not in (3, 4):
        raise UsageError(f"colour needs 3 channels, or 4 with alpha; the image has {channel_count}")
    pairs = ((frame_axis, UNLABELED), (channel_axis, COLOR if colour else CHANNEL))
    letter_by_axis, spatial_letters = (
        {axis % len(shape): letter for axis, letter in pairs if axis is not None},
        iter("YX"),
    )
    return "".join(letter_by_axis.get(axis) or next(spatial_letters) for axis in range(len(shape)))
