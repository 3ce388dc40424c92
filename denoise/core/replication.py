"""Detection of images upscaled by pixel replication, which are denoised at their original size."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.image import Image

# The repeat count of each original row, and of each original column.
type Replication = tuple[NDArray[np.intp], NDArray[np.intp]]
MAX_REPLICATION_FACTOR = 16
MIN_RUN_COUNT = 16  # distinct rows or columns


def find_replication(group: Image) -> Replication | None:
    """Return the run lengths of a uniform upscaling that all frames share, or None."""
    rows, columns = group.read_frame(0).sampled_lines
    replication = (_compute_run_lengths(columns), _compute_run_lengths(rows))
    if all(counts.max() == 1 for counts in replication):
        return None
    for plane in map(group.read, range(group.plane_count)):  # the lines were only a subsample
        if not np.array_equal(
            replicate_pixels(_downsample_runs(plane, replication), replication),
            plane,
            equal_nan=True,
        ):
            return None
    return replication


def remove_replication(group: Image, replication: Replication) -> Image:
    def read_mask(frame_index: int) -> NDArray | None:
        masked = group.read_frame(frame_index).masked
        return None if masked is None else _downsample_runs(masked, replication)

    return replace(
        group,
        plane_shape=(len(replication[0]), len(replication[1]), group.plane_shape[2]),
        read=lambda frame_index: _downsample_runs(group.read(frame_index), replication),
        read_mask=read_mask if group.is_maskable else None,
    )


def replicate_pixels(plane: NDArray, replication: Replication) -> NDArray:
    return plane.repeat(replication[1], axis=1).repeat(replication[0], axis=0)


def _downsample_runs(plane: NDArray, replication: Replication) -> NDArray:
    rows, columns = (np.cumsum(counts) - counts for counts in replication)
    return plane[rows][:, columns]


def _compute_run_lengths(lines: NDArray) -> NDArray[np.intp]:
    """Return the lengths of the runs common to all `lines` if uniform; otherwise all ones."""
    previous_samples, next_samples = lines[:, :-1], lines[:, 1:]
    changes = (
        (previous_samples != next_samples)
        & (np.isfinite(previous_samples) | np.isfinite(next_samples))
    ).any(axis=(0, 2))
    lengths = np.diff(np.flatnonzero(np.r_[True, changes, True]))
    inner_lengths = lengths[1:-1]
    is_uniform = (
        len(inner_lengths) >= MIN_RUN_COUNT
        and np.ptp(inner_lengths) <= 1
        and 1.05 < inner_lengths.mean() <= MAX_REPLICATION_FACTOR
    )
    return lengths if is_uniform else np.ones(lines.shape[1], np.intp)
