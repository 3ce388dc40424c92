"""The labelled image that files and arrays produce, the pipeline denoises and writers store."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import CHANNEL, COLOR, Axis, fit_axes
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.frame import Frame
from denoise.core.mosaic import parse_pattern
from denoise.core.tiling import Window

COLOR_SPACES = {
    "grey": ("grey",),
    "rgb": ("red", "green", "blue"),
    "cmyk": ("cyan", "magenta", "yellow", "black"),
    "lab": ("L*", "a*", "b*"),
    "ycbcr": ("Y", "Cb", "Cr"),
}


class Spacing(NamedTuple):
    """The distance between neighbours along an axis: in µm for X, Y and Z, and seconds for T."""

    axis: str
    size: float


class SensorInfo(NamedTuple):
    """A raw file's noise metadata, in the units of the image's values."""

    black_level: float  # the value at zero exposure
    dark_variance: float | None = None  # measured in the masked border
    noise_profile: tuple[float, float] | None = None  # variance = [0] × (value − black) + [1]


class NoiseMap(NamedTuple):
    """The noise standard deviation of each sample, as the image's file or container states it."""

    sigmas: Image  # in the image's layout; NaN where a sample has no valid error
    name: str
    is_relative: bool = False  # known only up to a factor, as weights are


@dataclass(frozen=True, kw_only=True)
class Image:
    """A sequence of planes of one size and sample type, which are read on demand.

    A pixel's samples are those of the colour space, followed by any others, such as alpha. The
    image is never fully in memory, so a stack may be larger than RAM.
    """

    plane_shape: tuple[int, int, int]  # height, width, samples
    encoding: SampleEncoding
    read: Callable[[int], NDArray]  # returns a plane's samples, given its index
    plane_axes: tuple[Axis, ...] = ()  # the source's axes over the planes, outermost first
    stated_axes: tuple[Axis, ...] | None = None  # the user's override of `axes`
    color_space: str = "grey"
    alpha_index: int | None = None  # the index of the alpha sample
    is_color_inferred: bool = False  # colour and alpha follow from an array's shape alone
    has_independent_colors: bool = False  # red, green and blue are stains, and are denoised apart
    opaque_alpha: float | None = None  # full alpha, if it is not the largest sample (1 for floats)
    premultiplied: bool = False
    # Returns a plane's no-data mask (height, width, 1 or samples), or None if all of it is valid.
    read_mask: Callable[[int], NDArray[np.bool_] | None] | None = None
    # The colour filter pattern of undemosaiced planes, in row-major order, such as "RGGB".
    mosaic: str = ""
    is_chroma: bool = False  # one chroma plane of a colour image, such as a video's Cb
    subsampling: tuple[int, int] = (1, 1)  # the displayed rows and columns for each pixel
    field_count: int = 1  # the planes of each displayed frame: 2 for interlaced video
    is_complex: bool = False  # the samples are the real and the imaginary part, or one of them
    # Returns a plane's smooth phase as unit phasors, which its channel groups are divided by.
    read_phase: Callable[[int], NDArray] | None = None
    is_video: bool = False  # from a video file, whose scene is expected to move
    sensor: SensorInfo | None = None
    # Returns the colour profile's curve, as in `core.tone_curves`, or None if there is none.
    read_tone_curve: Callable[[], NDArray | None] | None = None
    # Whether the planes are a scanner's slices, and any other axis repeats them; None if unknown.
    is_scan: bool | None = None
    # The file's evidence about its noise:
    is_compressed: bool = False  # by a lossy codec
    quantizer_step: float = 0.0  # of that codec at middle frequencies, in the image's units, or 0
    gain: float | None = None  # in the image's units per electron, if a header states it
    noise_map: NoiseMap | None = None  # of the uncropped input
    name: str = ""
    spacing: tuple[Spacing, ...] = ()  # of the axes for which the source states it
    channel_names: tuple[str, ...] = ()  # along C or E, if the source names them
    # Names metadata that refers to the stored samples and can't be updated. If it is set, an output
    # in the input's format keeps the scale and zero of `encoding`.
    fixed_scale_reason: str = ""
    # Of a result, on request: each sample's standard error, in the same layout. Alpha is copied.
    uncertainty: Image | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Every axis but Y and X: those of the planes, then that of the samples without alpha."""
        if self.stated_axes is not None:
            return self.stated_axes
        return tuple(axis for axis in (*self.plane_axes, self._sample_axis) if axis[1] > 1)

    @property
    def stored_axes(self) -> tuple[Axis, ...]:
        """The axes over the planes, as stated if the stated axes divide planes from samples."""
        for count in range(len(self.axes), -1, -1):
            if prod(length for _, length in self.axes[:count]) == self.plane_count:
                return self.axes[:count]
        return self.plane_axes

    @property
    def _sample_axis(self) -> Axis:
        return COLOR if self.color_space == "rgb" else CHANNEL, len(self.non_alpha_samples)

    @property
    def plane_count(self) -> int:
        """The number of planes."""
        return prod(length for _, length in self.plane_axes)

    @property
    def plane_bytes(self) -> int:
        return prod(self.plane_shape) * self.encoding.dtype.itemsize

    @property
    def non_alpha_samples(self) -> list[int]:
        """The indices of a pixel's samples other than alpha."""
        return [sample for sample in range(self.plane_shape[2]) if sample != self.alpha_index]

    @property
    def extra_sample_count(self) -> int:
        """The number of samples that belong neither to the colour space nor to alpha."""
        return len(self.non_alpha_samples) - len(COLOR_SPACES[self.color_space])

    @property
    def is_maskable(self) -> bool:
        """Whether any pixel may be transparent, masked or marked as no data."""
        return any(
            mask_source is not None
            for mask_source in (self.alpha_index, self.read_mask, self.encoding.no_data)
        )

    @property
    def full_alpha(self) -> float:
        return self.opaque_alpha or (
            1 if self.encoding.dtype.kind == "f" else self.encoding.limits[1]
        )

    def compute_mask(self, plane_index: int, plane: NDArray) -> NDArray[np.bool_] | None:
        """Return the transparent, masked or no-data pixels, as (height, width, 1 or samples)."""
        masks = [
            None if self.alpha_index is None else plane[..., self.alpha_index, None] == 0,
            None if self.read_mask is None else self.read_mask(plane_index),
            None if self.encoding.no_data is None else plane == self.encoding.no_data,
        ]
        nonempty_masks = [mask for mask in masks if mask is not None and mask.any()]
        return reduce(np.logical_or, nonempty_masks) if nonempty_masks else None

    def read_frame(self, plane_index: int) -> Frame:
        """Read a plane in physical units, with its transparent and no-data pixels masked."""
        plane = self.read(plane_index)
        return Frame(self.encoding.decode(plane), self.compute_mask(plane_index, plane))

    def crop(self, window: Window) -> Image:
        """Return `window` of each plane. For a mosaic, it must start on a pattern boundary."""
        height, width = (len(range(self.plane_shape[axis])[window[axis]]) for axis in (0, 1))
        read_phase = self.read_phase

        def read_mask(plane_index: int) -> NDArray[np.bool_] | None:
            full_mask = self.read_mask(plane_index) if self.read_mask else None
            return None if full_mask is None else full_mask[window]

        return replace(
            self,
            plane_shape=(height, width, self.plane_shape[2]),
            read=lambda plane_index: self.read(plane_index)[window],
            read_mask=self.read_mask and read_mask,
            read_phase=read_phase and (lambda plane_index: read_phase(plane_index)[window]),
        )

    def with_mosaic(self, text: str | None) -> Image:
        """Return the image with the colour filter pattern `text`, if that is not None."""
        if text is None:
            return self
        if self.color_space != "grey":
            raise DenoiseError(
                "a mosaic has one sample for each pixel, but this image is in colour"
            )
        return replace(self, mosaic=parse_pattern(text))

    def with_axes(self, text: str | None) -> Image:
        """Return the image with its axes relabelled by `text`, such as `TZCYX`, if not None."""
        if text is None:
            return self
        if self.is_complex:  # `text` omits the axis of the two parts, and they have no colour
            text = text.upper().replace(COLOR, CHANNEL)
            axes = fit_axes(text, self.axes[:-1], (CHANNEL, 1), self.plane_shape[:2])
            return replace(self, stated_axes=(*axes, self.axes[-1]))
        axes = fit_axes(text, self.axes, self._sample_axis, self.plane_shape[:2])
        return replace(self, stated_axes=axes)

    def with_encoding(self, encoding: SampleEncoding, read: Callable[[int], NDArray]) -> Image:
        """Return an image of the same layout, whose samples come from `read` in `encoding`.

        A float dtype scales alpha like the colours, whereas an integer's alpha spans its range.
        """
        opaque_alpha = self.full_alpha / encoding.scale if encoding.dtype.kind == "f" else None
        return replace(self, encoding=encoding, read=read, opaque_alpha=opaque_alpha)


def build_photo_image(
    shape: tuple[int, int, int],
    encoding: SampleEncoding,
    read: Callable[[int], NDArray],
    **fields: Any,
) -> Image:
    """Return a grey (1 sample), grey and alpha (2), RGB (3) or RGBA (4) image."""
    sample_count = shape[2]
    color_space, alpha_index = (
        "rgb" if sample_count > 2 else "grey",
        None if sample_count % 2 else sample_count - 1,
    )
    return Image(
        plane_shape=shape,
        encoding=encoding,
        read=read,
        color_space=color_space,
        alpha_index=alpha_index,
        **fields,
    )
