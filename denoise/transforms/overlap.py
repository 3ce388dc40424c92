"""Overlapped blocks of an image, stored so that one vector instruction serves several blocks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from denoise.core.errors import DenoiseError

BLOCK_SIDE = 16  # in pixels
BLOCK_AREA = BLOCK_SIDE * BLOCK_SIDE
SHIFT_SKEW = 5  # the shifts (i, 5i mod 16) are spread evenly, and use each row and column once


@dataclass(frozen=True)
class OverlappedBlocks:
    """Several grids of adjacent blocks, each with a different shift, as in cycle spinning.

    The image is stored in polyphase form: row p holds pixel p of every block of the unshifted grid.
    So in any grid, the same pixel of successive blocks is contiguous.
    """

    shape: tuple[int, int]  # image shape, including a border of one block on each side
    grid_count: int

    def __post_init__(self) -> None:
        if any(length % BLOCK_SIDE or length <= 2 * BLOCK_SIDE for length in self.shape):
            raise DenoiseError(f"shape is {self.shape}; expected 3 or more whole blocks per axis")

    @cached_property
    def shifts(self) -> NDArray[np.intp]:
        """Each grid's (row, column) shift. Any 16 consecutive grids cover all edge positions."""
        cycle_indices, rows = np.divmod(np.arange(self.grid_count), BLOCK_SIDE)
        return np.stack(
            [
                rows,
                (SHIFT_SKEW * rows + cycle_indices * BLOCK_AREA // self.grid_count) % BLOCK_SIDE,
            ],
            axis=1,
        )

    @cached_property
    def block_count(self) -> int:
        """Blocks per grid, rounded up to whole vectors. The padding blocks lie in the border."""
        rows, columns = self._grid_shape
        return -(-(rows - 1) * columns // BLOCK_SIDE) * BLOCK_SIDE

    @cached_property
    def polyphase_shape(self) -> tuple[int, int]:
        """The polyphase array's shape. An odd number of cache lines per row avoids conflicts."""
        return BLOCK_AREA, (
            (self.block_count + self._grid_shape[1]) // BLOCK_SIDE + 1 | 1
        ) * BLOCK_SIDE

    @cached_property
    def offsets(self) -> NDArray[np.intp]:
        """Flat polyphase indices of each grid's first block, as (grid_count, BLOCK_AREA)."""
        positions = self.shifts[:, :, None] + np.indices((BLOCK_SIDE, BLOCK_SIDE)).reshape(
            2, BLOCK_AREA
        )
        block_indices, phase = np.divmod(positions.swapaxes(0, 1), BLOCK_SIDE)
        rows = phase[0] * BLOCK_SIDE + phase[1]
        return (
            rows * self.polyphase_shape[1]
            + block_indices[0] * self._grid_shape[1]
            + block_indices[1]
        )

    def to_polyphase(self, image: NDArray) -> NDArray[np.float32]:
        """Convert an `image` of `shape` to a float32 array of `polyphase_shape`."""
        polyphase = np.zeros(self.polyphase_shape, np.float32)
        self._view_as_image(polyphase)[...] = image.reshape(
            self._grid_shape[0], BLOCK_SIDE, -1, BLOCK_SIDE
        )
        return polyphase

    def to_image(self, polyphase: NDArray) -> NDArray:
        """Rebuild the image, without its border."""
        return self._view_as_image(polyphase)[1:-1, :, 1:-1].reshape(
            self.shape[0] - 2 * BLOCK_SIDE, -1
        )

    @property
    def _grid_shape(self) -> tuple[int, int]:
        return self.shape[0] // BLOCK_SIDE, self.shape[1] // BLOCK_SIDE

    def _view_as_image(self, polyphase: NDArray) -> NDArray:
        blocks = polyphase[:, : math.prod(self._grid_shape)]
        return blocks.reshape(BLOCK_SIDE, BLOCK_SIDE, *self._grid_shape).transpose(2, 0, 3, 1)
