"""Evidence of brief events: the noisy frames minus a baseline from the other frames.

A result contains part of such an event, so the event has less contrast in the residual.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.simd import (
    ROW_LANES,
    get_pointer,
    load_square,
    select_max,
    select_min,
    store_block,
    to_float32,
)
from denoise.methods.patch.flow import sample_block
from denoise.methods.patch.flow_field import FlowField, track_point
from denoise.methods.patch.trajectories import BLOCK_CENTER

DECAY_PER_FRAME = 0.7  # of the matched filter for an event that fades, as a calcium transient does
DECAY_TIME_COURSE = tuple(DECAY_PER_FRAME**age for age in range(5))
# In noise variances: the mean over a still scene of each pixel's median squared deviation.
MAX_STILL_DEVIATION = 0.05
STILL_AREA_FRACTION, MAX_STILL_SPEED = 0.8, 0.5  # the speed is in pixels per frame
MAX_BASELINE_FRAMES = 15  # the median of a longer scene is taken over a sample


def compute_flash_evidence(noisy: NDArray, result: NDArray, flow: FlowField) -> NDArray:
    """Return `noisy` minus the median of `result` and its two neighbours along `flow`.

    Both arrays are (frames, height, width), with at least two frames.
    """
    if (
        noisy.shape != result.shape
        or len(noisy) != len(flow.cells) + 1
        or min(noisy.shape[1:]) <= ROW_LANES
    ):
        raise ValueError(
            f"shapes {noisy.shape} and {result.shape} don't fit the flow {flow.cells.shape}"
        )
    evidence = np.empty(noisy.shape, np.float32)
    _subtract_medians(np.ascontiguousarray(noisy), np.ascontiguousarray(result), flow, evidence)
    return evidence


def is_still_scene(result: NDArray, flow: FlowField, noise_variance: float) -> bool:
    """Return whether the pixels of `result` (frames, height, width) are constant in most frames."""
    # Under heavy noise, moving detail deviates little, but its flow is still coherent.
    if not np.quantile(flow.compute_net_speeds(), STILL_AREA_FRACTION) < MAX_STILL_SPEED:
        return False
    samples = result[:, ::7, ::7]
    deviations = np.median(np.square(samples - np.median(samples, axis=0)), axis=0)
    return bool(deviations.mean() < MAX_STILL_DEVIATION * noise_variance)


def compute_decay_evidence(noisy: NDArray, result: NDArray) -> NDArray:
    """Return the matched filter for an abrupt rise and a decay, at each frame of a still scene.

    The baseline is the temporal median of `result`. The noise keeps its variance.
    """
    samples = np.sort(result[:: -(-len(result) // MAX_BASELINE_FRAMES)], axis=0)
    evidence = noisy - samples[len(samples) // 2]
    for frame_index in range(len(evidence) - 2, -1, -1):
        evidence[frame_index] += np.float32(DECAY_PER_FRAME) * evidence[frame_index + 1]
    variances = np.cumsum(DECAY_PER_FRAME ** (2 * np.arange(len(evidence))))[::-1]
    evidence /= np.sqrt(variances, dtype=np.float32)[:, None, None]
    return evidence


@compile_kernel
def _subtract_medians(noisy: NDArray, result: NDArray, flow: FlowField, out: NDArray) -> None:
    frame_count, height, width = noisy.shape
    for frame_index in range(frame_count):
        for row in range(0, height, ROW_LANES):
            for column in range(0, width, ROW_LANES):
                top, left = min(row, height - ROW_LANES), min(column, width - ROW_LANES)
                offset = (frame_index * height + top) * width + left
                # The first and the last frame use their only neighbour twice.
                earlier = _sample_neighbor(
                    result, flow, frame_index, -1 if frame_index else 1, top, left
                )
                later = _sample_neighbor(
                    result, flow, frame_index, 1 if frame_index < frame_count - 1 else -1, top, left
                )
                center = load_square(get_pointer(result) + offset, width)
                low, high = select_min(earlier, later), select_max(earlier, later)
                median = select_min(select_max(center, low), high)
                store_block(
                    get_pointer(out) + offset,
                    load_square(get_pointer(noisy) + offset, width) - median,
                    width,
                )


@compile_helper
def _sample_neighbor(
    frames: NDArray, flow: FlowField, frame_index: int, direction: int, top: int, left: int
) -> Any:
    """Return the block of the adjacent frame to which `flow` carries that at (`top`, `left`)."""
    y, x, _ = track_point(
        flow,
        frame_index,
        direction,
        to_float32(top) + BLOCK_CENTER,
        to_float32(left) + BLOCK_CENTER,
    )
    return sample_block(frames[frame_index + direction], y - BLOCK_CENTER, x - BLOCK_CENTER)
