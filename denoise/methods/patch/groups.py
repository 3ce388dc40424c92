"""The kernel of a pass: match, gather, estimate and accumulate the groups of one block."""

import math

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_kernel
from denoise.kernels.simd import ROW_LANES, get_pointer, to_float32
from denoise.methods.patch.estimator import GroupFilter, estimate_group
from denoise.methods.patch.matching import (
    BlockMotion,
    SearchGeometry,
    compute_patch_norms,
    find_nearest_patches,
)
from denoise.methods.patch.patch_buffer import (
    ROW_PITCH,
    correlate_in_place,
    fill_range,
    gather_patches,
    scatter_patches,
)


def compute_scratch_size(
    buffer_shape: tuple[int, ...], geometry: SearchGeometry, group_filter: GroupFilter
) -> int:
    """Return the number of scratch floats that `denoise_groups` needs for `buffer_shape`."""
    estimation_size = (
        3 * (group_filter.group_size + 2) * (group_filter.pixel_count + 2)
        + 3 * group_filter.identity.size
    )
    return math.prod(buffer_shape[1:]) + max(
        estimation_size, geometry.candidate_codes.size + group_filter.pixel_count
    )


@compile_kernel
def denoise_groups(
    noisy: NDArray,
    pilot: NDArray,
    guide: NDArray,
    extent: tuple[int, int, int],
    references: tuple[NDArray, NDArray, NDArray],
    active: NDArray,
    geometry: SearchGeometry,
    motion: BlockMotion,
    group_filter: GroupFilter,
    windows: tuple[NDArray, ...],
    accumulators: NDArray,
    scratch: NDArray,
    offsets: NDArray,
    grouped_masks: NDArray,
) -> tuple[int, int]:
    """Accumulate the group estimates for a grid of reference patches.

    `references` holds the grid's frame, row and column indices. `noisy` and `pilot` are patch
    buffers (planes, frames, rows, ROW_PITCH), and may be the same array. Patches are matched on the
    first plane of `guide`. All three are zero outside `extent`. `active` (planes, reference rows,
    reference columns) selects the planes to estimate.

    `accumulators` holds two more buffers, initially zero, for the sums and the weights. `offsets`
    has shape (slices, group size). A reference that belonged to an earlier group is skipped;
    `grouped_masks` records that in one byte per buffer offset, initially zero.

    Return the number of groups and the total number of patches in them.
    """
    plane_size, guided = noisy[0].size, pilot.ctypes.data != noisy.ctypes.data
    sums = get_pointer(accumulators)
    weights = sums + noisy.size
    last_position = (
        extent[0] - geometry.patch_depth,
        extent[1] - geometry.patch_height,
        extent[2] - ROW_LANES,
    )
    norms, pixel_count = get_pointer(scratch), group_filter.pixel_count
    mean, group_float_count = norms + plane_size, group_filter.group_size * pixel_count
    noisy_group = mean + pixel_count
    pilot_group = noisy_group + group_float_count if guided else noisy_group
    workspace = noisy_group + 2 * group_float_count
    patch_height, slice_size = geometry.patch_height, geometry.patch_height * ROW_LANES

    compute_patch_norms(get_pointer(guide), last_position, geometry, norms)
    distance_threshold, group_count, total_patch_count = to_float32(pixel_count), 0, 0
    for frame_index in references[0]:
        for row_index, row in enumerate(references[1]):
            for column_index, column in enumerate(references[2]):
                plane_mask = 0  # a bit for each plane
                for plane_index in range(len(noisy)):
                    plane_mask |= active[plane_index, row_index, column_index] << plane_index
                if not plane_mask & ~np.intp(
                    grouped_masks[frame_index * geometry.frame_pitch + row * ROW_PITCH + column]
                ):
                    continue
                patch_count, distance_threshold = find_nearest_patches(
                    get_pointer(guide),
                    norms,
                    (frame_index, row, column),
                    last_position,
                    geometry,
                    motion,
                    distance_threshold,
                    offsets,
                    mean,
                )
                used_float_count = patch_count * pixel_count
                group_count, total_patch_count = group_count + 1, total_patch_count + patch_count
                for patch_index in range(patch_count):
                    grouped_masks[offsets[0, patch_index]] |= plane_mask
                for plane_index in range(len(noisy)):
                    if not plane_mask >> plane_index & 1:
                        continue
                    plane_offset = plane_index * plane_size
                    for is_pilot in range(int(guided), -1, -1):  # `mean` ends as that of `noisy`
                        group = pilot_group if is_pilot else noisy_group
                        for slice_index in range(geometry.patch_depth):
                            gather_patches(
                                get_pointer(pilot if is_pilot else noisy) + plane_offset,
                                offsets[slice_index, :patch_count],
                                patch_height,
                                pixel_count,
                                group + slice_index * slice_size,
                                mean + slice_index * slice_size,
                            )
                        fill_range(group, used_float_count, group_float_count, to_float32(0))
                    result, patch_weights = estimate_group(
                        noisy_group, pilot_group, patch_count, plane_index, group_filter, workspace
                    )
                    for slice_index in range(geometry.patch_depth):
                        scatter_patches(
                            result + slice_index * slice_size,
                            mean + slice_index * slice_size,
                            patch_weights,
                            offsets[slice_index, :patch_count],
                            patch_height,
                            pixel_count,
                            get_pointer(windows[3]),
                            windows[0][slice_index],
                            sums + plane_offset,
                            weights + plane_offset,
                        )

    for plane_index in range(len(noisy)):
        for axis, tap_stride in enumerate((ROW_PITCH, 1), 1):
            correlate_in_place(
                weights + plane_index * plane_size,
                windows[axis],
                tap_stride,
                extent,
                geometry.frame_pitch,
            )
    return group_count, total_patch_count
