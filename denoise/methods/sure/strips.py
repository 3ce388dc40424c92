"""Application of a block estimator to a tile, one strip of rows at a time."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import Planes
from denoise.transforms.overlap import BLOCK_SIDE, OverlappedBlocks

STRIP_HEIGHT = 8 * BLOCK_SIDE  # in rows; a strip fits in cache, and a small image still has several
_get_overlap = lru_cache(maxsize=16)(OverlappedBlocks)  # strips of one shape share their offsets


def correct_by_strips(
    sum_corrections: Callable, grid_count: int, thread_pool: ThreadPool, *inputs: Planes
) -> Planes:
    """Return `inputs[0]` plus the mean correction over the grids, with mirrored edges.

    `sum_corrections(channel_index, overlap, *strips)` takes one strip of each input and returns the
    corrections summed over the grids, all in polyphase form.
    """
    frame_count, channel_count, height, width = inputs[0].shape
    pad_widths = [(0, 0), (0, 0)] + [
        (BLOCK_SIDE, BLOCK_SIDE + -length % BLOCK_SIDE) for length in (height, width)
    ]
    padded_inputs = [np.pad(planes, pad_widths, mode="symmetric") for planes in inputs]
    result = np.empty_like(inputs[0])

    def correct_strip(index: tuple[int, ...]) -> None:
        frame, channel, top = index[0], index[1], index[2] * STRIP_HEIGHT
        strips = [
            planes[frame, channel, top : top + STRIP_HEIGHT + 2 * BLOCK_SIDE]
            for planes in padded_inputs
        ]
        overlap = _get_overlap(strips[0].shape, grid_count)
        correction_sums = overlap.to_image(
            sum_corrections(channel, overlap, *map(overlap.to_polyphase, strips))
        )
        strip_slice = (frame, channel, slice(top, top + STRIP_HEIGHT))
        result[strip_slice] = (
            inputs[0][strip_slice] + correction_sums[: height - top, :width] / grid_count
        )

    thread_pool.map(
        correct_strip, np.ndindex(frame_count, channel_count, -(-height // STRIP_HEIGHT))
    )
    return result
