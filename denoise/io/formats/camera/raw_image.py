"""A raw image in DNG's data model, whichever format it was read from."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import Window
from denoise.io.formats.camera import opcodes
from denoise.io.formats.camera.tags import CFA, FILTER_LETTERS, Tag, TagDirectory

MAX_SAMPLE = 2**16 - 1


@dataclass(frozen=True)
class AuxiliaryImage:
    """An additional image of a DNG, such as a mask or a depth map, which is copied unchanged."""

    tags: TagDirectory
    segments: list[bytes]


@dataclass(frozen=True, kw_only=True)
class RawImage:
    """The sensor's linear samples, with the tags that remain valid after denoising."""

    samples: NDArray  # (height, width, samples), with any masked border; uint16 or float32
    main_tags: TagDirectory  # IFD 0: camera, colour calibration and EXIF
    raw_tags: TagDirectory  # the raw IFD: CFA pattern, levels, crop and opcodes
    noise_profile: tuple[float, float] | None = None  # (slope, offset), for values in [0, 1]
    auxiliary_images: list[AuxiliaryImage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the output DNG omits

    @property
    def is_float(self) -> bool:
        return self.samples.dtype.kind == "f"

    @property
    def active_area(self) -> Window:
        """The window of `samples` that excludes the masked border."""
        full_area = (0, 0, *self.samples.shape[:2])
        top, left, bottom, right = self.raw_tags.get_integers(Tag.ACTIVE_AREA, full_area)
        return slice(top, bottom), slice(left, right)

    @property
    def crop_area(self) -> Window:
        """The default crop, as a window of the active area."""
        height, width, _ = self.samples[self.active_area].shape
        left, top = self.raw_tags.get_integers(Tag.CROP_ORIGIN, (0, 0))
        crop_width, crop_height = self.raw_tags.get_integers(Tag.CROP_SIZE, (width, height))
        if not (0 <= top < height and 0 <= left < width and crop_width > 0 and crop_height > 0):
            return slice(0, height), slice(0, width)
        return slice(top, min(top + crop_height, height)), slice(
            left, min(left + crop_width, width)
        )

    @cached_property
    def cfa_pattern(self) -> NDArray[np.intp] | None:
        """The colour plane index of each site in one square CFA period; None if not a mosaic.

        The period starts at the top left corner of the active area.
        """
        if self.raw_tags.get_integer(Tag.PHOTOMETRIC) != CFA:
            return None
        row_count, column_count = self.raw_tags.get_integers(Tag.CFA_REPEAT_PATTERN_DIM, (2, 2))
        plane_colors = self.raw_tags.get_integers(Tag.CFA_PLANE_COLOR, (0, 1, 2))
        cell = np.reshape(
            [*map(plane_colors.index, self.raw_tags.get_integers(Tag.CFA_PATTERN))],
            (row_count, column_count),
        )
        period = math.lcm(row_count, column_count)
        return np.tile(cell, (period // row_count, period // column_count)) if cell.any() else None

    @property
    def color_count(self) -> int:
        """The number of colour planes."""
        return (
            self.samples.shape[2] if self.cfa_pattern is None else int(self.cfa_pattern.max()) + 1
        )

    @property
    def mosaic(self) -> str:
        """The filter letters of `cfa_pattern` in row-major order, such as "RGGB"; else empty."""
        if self.cfa_pattern is None:
            return ""
        plane_colors = self.raw_tags.get_integers(Tag.CFA_PLANE_COLOR, (0, 1, 2))
        return "".join(
            FILTER_LETTERS[plane_colors[plane_index]] for plane_index in self.cfa_pattern.flat
        )

    @cached_property
    def black_levels(self) -> NDArray[np.float64]:
        """The black levels that repeat over the active area, as (rows, columns, samples)."""
        shape = (
            *self.raw_tags.get_integers(Tag.BLACK_LEVEL_REPEAT_DIM, (1, 1)),
            self.samples.shape[2],
        )
        return np.resize(self.raw_tags.get_floats(Tag.BLACK_LEVEL, 0), shape)

    @cached_property
    def black_deltas(self) -> tuple[NDArray[np.float64], ...]:
        """What each row and each column of the active area adds to `black_levels`."""
        tags, size = (
            (Tag.BLACK_LEVEL_DELTA_V, Tag.BLACK_LEVEL_DELTA_H),
            self.samples[self.active_area].shape[:2],
        )
        deltas = tuple(
            self.raw_tags.get_floats(tag, [0] * length)
            for tag, length in zip(tags, size, strict=True)
        )
        if (counts := tuple(map(len, deltas))) != size:
            raise ValueError(f"BlackLevelDeltaV and H have {counts} values, for a shape of {size}")
        return deltas

    @property
    def mean_black_delta(self) -> float:
        """The mean per-row black level delta plus the mean per-column one."""
        return float(sum(deltas.mean() for deltas in self.black_deltas))

    @property
    def white_levels(self) -> NDArray[np.float64]:
        """The white level of each sample of a pixel."""
        return np.resize(self.raw_tags.get_floats(Tag.WHITE_LEVEL, 1), self.samples.shape[2])

    @property
    def white_level(self) -> float:
        return float(self.white_levels.max())

    @cached_property
    def bad_pixel_value(self) -> int | None:
        """The sample value that marks pixels for a raw editor to interpolate, if any."""
        return opcodes.find_bad_pixel_value(self.raw_tags.get_bytes(Tag.OPCODE_LIST_1))

    @property
    def output_gain(self) -> int:
        """The power of two that scales the output samples to fill 16 bits."""
        if self.is_float or opcodes.has_value_dependent_opcodes(
            self.raw_tags.get_bytes(Tag.OPCODE_LIST_1)
        ):
            return 1
        return 2 ** max(0, int(math.log2(MAX_SAMPLE / self.white_level)))
