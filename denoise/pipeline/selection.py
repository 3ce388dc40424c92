"""The pixels that a user's mask selects. The others serve as context, and are returned as read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.core.tiling import Window, shift_window


@dataclass(frozen=True)
class GroupSelection:
    """The selected samples of one channel group."""

    group: Image
    mask: Image  # has the layout of `group`, and is true at the selected samples
    origin: Window  # of `group` in the uncropped group

    @cached_property
    def _projections(self) -> tuple[NDArray, NDArray, NDArray]:
        """Whether each frame, each row and each column has a selected sample."""
        frames = np.zeros(self.mask.plane_count, bool)
        pixels = np.zeros(self.mask.plane_shape[:2], bool)
        for frame_index in range(len(frames)):
            is_selected = self.mask.read(frame_index).any(axis=2)
            frames[frame_index] = is_selected.any()
            pixels |= is_selected
        return frames, pixels.any(axis=1), pixels.any(axis=0)

    @property
    def selected_frames(self) -> NDArray[np.bool_]:
        return self._projections[0]

    @cached_property
    def bounds(self) -> Window:
        """The smallest window of `group` that holds the selection, and at least one pixel."""
        rows, columns = (
            slice(int(indices[0]), int(indices[-1]) + 1) if indices.size else slice(0, 1)
            for indices in map(np.flatnonzero, self._projections[1:])
        )
        return rows, columns

    @property
    def uncropped_bounds(self) -> Window:
        return shift_window(self.bounds, *(span.start or 0 for span in self.origin))

    def read_uncropped(self, frame_indices: Sequence[int], size: tuple[int, ...]) -> NDArray:
        """Return the selected pixels of uncropped frames of `size`: (frames, height, width, 1)."""
        is_selected = np.zeros((len(frame_indices), *size, 1), bool)
        for frame, frame_index in zip(is_selected, frame_indices, strict=True):
            frame[*self.uncropped_bounds, 0] = self.mask.read(frame_index)[self.bounds].any(axis=2)
        return is_selected

    def merge_frame(self, frame_index: int, result: NDArray, encoding: SampleEncoding) -> NDArray:
        """Return a frame in `encoding`, with the selected samples of `result` in `bounds`."""
        samples = self.group.read(frame_index)
        if encoding != self.group.encoding:
            samples = encoding.encode_valid(self.group.encoding.decode(samples))
        return self._copy_selected(frame_index, result, samples.copy())

    def pad_with_nan(self, frame_index: int, values: NDArray) -> NDArray:
        """Return a frame of NaN, with the selected samples of `values`, which has `bounds`."""
        frame = np.full(self.group.plane_shape, np.nan, values.dtype)
        return self._copy_selected(frame_index, values, frame)

    def _copy_selected(self, frame_index: int, values: NDArray, frame: NDArray) -> NDArray:
        np.copyto(frame[self.bounds], values, where=self.mask.read(frame_index)[self.bounds])
        return frame
