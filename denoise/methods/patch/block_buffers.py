"""Copies between a level's planes and the buffers of one block; `patch_buffer` has their layout.

Planes are contiguous (frames, planes, height, width), and buffers are (buffer count, planes,
frames, rows, ROW_PITCH). `origin` and `extent` are (frames, rows, columns).
"""

from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.simd import ROW_LANES, Pointer, get_pointer, load_row, store_vector, to_float32
from denoise.methods.patch.patch_buffer import ROW_PITCH, fill_range


@compile_kernel
def fill_buffers(
    noisy: NDArray,
    pilot: NDArray,
    residual_weights: NDArray,
    origin: tuple[int, int, int],
    extent: tuple[int, int, int],
    buffers: NDArray,
) -> None:
    """Write pilot + weight·(noisy − pilot) for each of `residual_weights`, with zeros around it."""
    _, plane_count, frame_count, row_count, _ = buffers.shape
    target = get_pointer(buffers)
    for weight in residual_weights:
        for plane_index in range(plane_count):
            for frame_index in range(frame_count):
                filled_count = extent[1] if frame_index < extent[0] else 0
                for row in range(filled_count):
                    offset = _get_row_offset(noisy, plane_index, origin, frame_index, row)
                    _mix_row(
                        get_pointer(noisy) + offset,
                        get_pointer(pilot) + offset,
                        weight,
                        extent[2],
                        target + row * ROW_PITCH,
                    )
                    fill_range(target + row * ROW_PITCH, extent[2], ROW_PITCH, to_float32(0))
                fill_range(target, filled_count * ROW_PITCH, row_count * ROW_PITCH, to_float32(0))
                target = target + row_count * ROW_PITCH


@compile_kernel
def add_accumulators(
    accumulators: NDArray,
    origin: tuple[int, int, int],
    extent: tuple[int, int, int],
    sums: NDArray,
    weights: NDArray,
) -> None:
    """Add the two buffers of `accumulators` to the planes `sums` and `weights`."""
    for buffer_index, totals in enumerate((get_pointer(sums), get_pointer(weights))):
        for plane_index in range(accumulators.shape[1]):
            for frame_index in range(extent[0]):
                buffer = get_pointer(accumulators[buffer_index, plane_index, frame_index])
                for row in range(extent[1]):
                    source = buffer + row * ROW_PITCH
                    target = totals + _get_row_offset(sums, plane_index, origin, frame_index, row)
                    for column in range(extent[2]):
                        target[column] += source[column]


@compile_helper
def _get_row_offset(
    planes: NDArray, plane_index: int, origin: tuple[int, int, int], frame_index: int, row: int
) -> int:
    _, plane_count, height, width = planes.shape
    first_row = ((origin[0] + frame_index) * plane_count + plane_index) * height + origin[1]
    return (first_row + row) * width + origin[2]


@compile_helper
def _mix_row(noisy: Pointer, pilot: Pointer, weight: float, length: int, out: Pointer) -> None:
    for start in range(0, length, ROW_LANES):
        column = min(start, length - ROW_LANES)
        base = load_row(pilot + column)
        store_vector(out + column, base + weight * (load_row(noisy + column) - base))
