"""Preprocessing: of a channel group as a whole, and of each frame before it is denoised."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame, gather_windows
from denoise.core.image import Image, SensorInfo
from denoise.core.options import Options
from denoise.core.replication import (
    Replication,
    find_replication,
    remove_replication,
    replicate_pixels,
)
from denoise.core.tiling import FULL_WINDOW, Window, split_tiles
from denoise.methods import METHODS
from denoise.noise import banding
from denoise.noise.clipping import mask_extreme_values
from denoise.noise.invalid_pixels import mask_invalid_pixels, select_solid_regions
from denoise.noise.linear_light import (
    LinearLightCorrection,
    fit_linear_light_correction,
    is_demosaiced,
)
from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.noise.outliers import RING_OFFSETS, has_halo, sample_at_offsets

NOMINAL_SIGMA_FRACTION = 1e-3  # a negligible σ, as a fraction of the image's value range
# Interpolating the samples below this raises pure black by only 0.004 standard deviations.
MAX_STDS_BELOW_BLACK = 3


class InvalidPixelCounts(NamedTuple):
    """Counts of the samples that the noise model does not explain."""

    invalid: int = 0
    isolated: int = 0  # the invalid samples that are isolated, as in salt-and-pepper noise
    outliers: int = 0

    def add(self, other: InvalidPixelCounts) -> InvalidPixelCounts:
        return InvalidPixelCounts(*map(operator.add, self, other, strict=True))


@dataclass(frozen=True, kw_only=True)
class PreparedGroup:
    """A channel group at its original resolution, with the noise and options that apply to it."""

    group: Image
    noise: NoiseModel
    options: Options
    clean: Image | None  # for an oracle only
    replication: Replication | None  # the pixel repetition that was removed from `group`
    output_window: Window

    @property
    def window(self) -> Window:
        """The region of `group` to compute."""
        return FULL_WINDOW if self.replication else self.output_window

    @cached_property
    def linear_light(self) -> LinearLightCorrection | None:
        """The correction for all frames, if they are a developed photograph."""
        return fit_linear_light_correction(self.group, self.noise)

    def restore_geometry(self, samples: NDArray) -> NDArray:
        """Return `output_window` of a denoised frame, with its pixels repeated as in the input."""
        if self.replication:
            samples = replicate_pixels(samples, self.replication)
        return samples[self.output_window]

    def read_frame(self, frame_index: int) -> tuple[Frame, InvalidPixelCounts]:
        return self.prepare_frame(self.group.read_frame(frame_index))

    def prepare_frame(self, frame: Frame) -> tuple[Frame, InvalidPixelCounts]:
        """Preprocess a frame of `group`, reduced to one channel if all channels are equal."""
        frame = frame.collapse_equal_channels()
        if self.noise.is_zero or not (self.options.strength or self.options.hot_pixels):
            return frame, InvalidPixelCounts()
        if self.group.sensor:
            frame = _repair_below_black(frame, self.group.sensor, self.noise)
        return preprocess_frame(
            frame, self.noise, self.options, is_demosaiced(self.group, self.noise)
        )


def prepare_group(
    group: Image,
    noise: NoiseModel,
    options: Options,
    output_window: Window = FULL_WINDOW,
    clean: Image | None = None,
) -> PreparedGroup:
    """Reduce `group` to the ordinary case: luma or colour, with noise and no repeated pixels."""
    if group.is_chroma:
        options = replace(options, luma=options.chroma)
        if group.is_video and group.plane_count > 1 and options.frames != "independent":
            efforts = dict(METHODS[options.method].video_chroma_efforts)
            options = replace(options, effort=efforts.get(options.effort, options.effort))
    if options.hot_pixels and noise.is_zero:
        # Outlier detection needs σ > 0, so assume a negligible σ with strength 0.
        options, noise = replace(options, strength=0.0), _make_nominal_noise(group)
    if replication := find_replication(group) if noise.has_repeated_pixels else None:
        group = remove_replication(group, replication)
        clean = clean and remove_replication(clean, replication)
    return PreparedGroup(
        group=group,
        noise=noise.match_shape(group.plane_count, group.plane_shape[:2]),
        options=options,
        clean=clean,
        replication=replication,
        output_window=output_window,
    )


def _make_nominal_noise(group: Image) -> NoiseModel:
    ranges = (group.read_frame(index).get_valid_range() for index in range(group.plane_count))
    range_width = next((high - low for low, high in ranges if high > low), 0)
    return NoiseModel((ParametricNoiseCurve(NOMINAL_SIGMA_FRACTION * range_width),))


def preprocess_frame(
    original: Frame, noise: NoiseModel, options: Options, is_zero_clipped: bool
) -> tuple[Frame, InvalidPixelCounts]:
    """Return the frame with invalid pixels masked or repaired and banding removed, and counts."""
    frame = mask_extreme_values(
        mask_invalid_pixels(original, is_zero_clipped=is_zero_clipped), noise.std
    )
    counts = InvalidPixelCounts()
    if frame is not original and frame.masked is not None:
        invalid_mask = frame.masked if original.masked is None else frame.masked & ~original.masked
        isolated_mask = np.zeros(invalid_mask.shape, bool)
        channels, rows, columns = _find_isolated(invalid_mask)
        if rows.size:
            std = float(noise.std(np.median(np.nan_to_num(frame.sampled_lines[0]))))
            isolated_mask[rows, columns, channels] = ~has_halo(
                frame, (channels, rows, columns), std
            )
        counts = InvalidPixelCounts(
            int(np.count_nonzero(invalid_mask)), int(np.count_nonzero(isolated_mask))
        )
        if options.hot_pixels and counts.isolated:
            frame = _repair_isolated(frame, isolated_mask, noise)
    return banding.remove_banding(
        frame, noise.banding_stds, min(options.strength * options.luma, 1)
    ), counts


def _repair_below_black(frame: Frame, sensor: SensorInfo, noise: NoiseModel) -> Frame:
    """Return `frame` with its isolated samples far below the black level interpolated.

    Read noise has long tails. A method would keep such a sample as detail, which no light can be.
    """
    if not sensor.dark_variance:
        return frame
    std = max(sensor.dark_variance**0.5, float(noise.std(sensor.black_level)))
    threshold = sensor.black_level - MAX_STDS_BELOW_BLACK * std
    if frame.get_valid_range()[0] >= threshold:
        return frame
    site_planes = np.moveaxis(frame.pixels, 2, 0)
    is_below = np.moveaxis(np.less(site_planes, threshold, order="C"), 0, 2)
    sites, rows, columns = _find_isolated(
        is_below if frame.masked is None else is_below & ~frame.masked
    )
    neighbors = sample_at_offsets(site_planes, (sites, rows, columns), RING_OFFSETS // 4)
    pixels = frame.pixels.copy()
    pixels[rows, columns, sites] = np.sort(neighbors, axis=0)[len(neighbors) // 2]
    return Frame(pixels, frame.masked)


def _find_isolated(mask: NDArray[np.bool_]) -> tuple[NDArray, ...]:
    """Return the channels, rows and columns of the samples of `mask` in no solid region."""
    planes = [plane & ~select_solid_regions(plane) for plane in np.moveaxis(mask, 2, 0)]
    return np.unravel_index(np.flatnonzero(planes), (len(planes), *mask.shape[:2]))


def _repair_isolated(frame: Frame, isolated_mask: NDArray[np.bool_], noise: NoiseModel) -> Frame:
    """Return `frame` with the samples in `isolated_mask` interpolated and unmasked."""
    pixels = frame.pixels.astype(np.result_type(frame.pixels, np.float32))
    for outer, core, inner in split_tiles(*pixels.shape[:2], size=1024, halo=16):
        filled = NoisyPixels(*gather_windows([frame], outer)).fill_missing(noise)
        np.copyto(pixels[core], filled[0][inner], where=isolated_mask[core])
    return Frame(pixels, np.logical_and(~isolated_mask, frame.masked is not None and frame.masked))
