"""Separable linear filters with optional resampling: blur, downsampling and upsampling."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.simd import (
    ROW_LANES,
    Pointer,
    get_pointer,
    load_row,
    load_square,
    load_square_column,
    make_zero_square,
    store_block,
    transpose_square,
)

# A symmetric low-pass filter that is orthogonal to its even shifts within 0.002, so that white
# noise stays white when downsampled by 2. Downsampling and then upsampling reproduces any
# quadratic.
_LEADING_TAPS = (-0.0060392, 0.0229097, -0.0029206, -0.0945659, 0.1002124, 0.4804036)
HALF_BAND_TAPS = (*_LEADING_TAPS, *_LEADING_TAPS[::-1])


class Filter(NamedTuple):
    """A 1-D filter: symmetric `taps` that sum to 1, followed by decimation by `step`.

    A `step` of 1/n upsamples by n instead; the tap count is then a multiple of n.
    """

    taps: tuple[float, ...]
    step: float = 1


IDENTITY_FILTER = Filter((1.0,))


@functools.lru_cache(64)
def make_gaussian_filter(sigma: float) -> Filter:
    """Return a Gaussian filter with a standard deviation of `sigma` samples, truncated at 2.7 σ."""
    radius = max(round(2.7 * sigma), 1)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(sigma, 0.1)) ** 2)
    return Filter(tuple((taps / taps.sum()).tolist()))


def make_box_filter(width: int, step: int = 1) -> Filter:
    """Return a filter that averages `width` samples and decimates by `step`."""
    return Filter((1 / width,) * width, step)


def make_linear_upsampler(factor: int) -> Filter:
    """Return a filter that upsamples by `factor` with linear interpolation."""
    ramp = np.r_[0.5:factor, factor - 0.5 : 0 : -1] / factor**2
    return Filter(tuple(ramp.tolist()), 1 / factor)


def resample_planes(
    planes: NDArray, axis_filter: Filter, size: tuple[int, ...] | None = None
) -> NDArray[np.float32]:
    """Apply `axis_filter` to both axes of `planes` (..., height, width), with mirrored edges.

    `size` is the output's (height, width). Downsampling rounds an odd length up, so upsampling
    needs `size` to restore the original shape.
    """
    *leading_shape, height, width = planes.shape
    size = size or tuple(-int(-side // axis_filter.step) for side in (height, width))
    if width < ROW_LANES:
        planes = np.pad(planes, [(0, 0)] * (planes.ndim - 1) + [(0, ROW_LANES - width)])
    planes = np.ascontiguousarray(planes, np.float32).reshape(-1, *planes.shape[-2:])
    out = np.empty((len(planes), max(size[0], ROW_LANES), max(size[1], ROW_LANES)), np.float32)
    _resample_bands(
        planes,
        *_build_tap_table(axis_filter, height, size[0]),
        *_build_banded_matrix(axis_filter, width, size[1]),
        np.empty((ROW_LANES, planes.shape[2]), np.float32),
        out,
    )
    return out[:, : size[0], : size[1]].reshape(*leading_shape, *size)


def average_cells(planes: NDArray, cell_size: int, blur_filter: Filter) -> NDArray[np.float32]:
    """Return the mean of each square of `cell_size` pixels, blurred across cells by `blur_filter`.

    `make_linear_upsampler(cell_size)` interpolates the result back to pixels.
    """
    return resample_planes(
        resample_planes(planes, make_box_filter(cell_size, cell_size)), blur_filter
    )


def transpose_planes(planes: NDArray) -> NDArray[np.float32]:
    """Return a copy of `planes` with the last two axes swapped, several times faster than numpy."""
    *leading_shape, height, width = planes.shape
    if min(height, width) < ROW_LANES:
        return np.ascontiguousarray(planes.mT, np.float32)
    out = np.empty((*leading_shape, width, height), np.float32)
    _transpose_planes(
        np.ascontiguousarray(planes, np.float32).reshape(-1, height, width), out.reshape(-1)
    )
    return out


@functools.lru_cache(256)
def _build_tap_table(
    axis_filter: Filter, input_length: int, output_length: int
) -> tuple[NDArray, NDArray]:
    """Return the input indices and weights, both (max(output_length, 8), taps), of each output."""
    output_indices, taps = (
        np.arange(max(output_length, ROW_LANES))[:, None],
        np.array(axis_filter.taps),
    )
    if axis_filter.step < 1:
        factor = round(1 / axis_filter.step)
        centered_indices = output_indices + (len(taps) - factor) // 2
        phases = centered_indices % factor + np.arange(0, len(taps), factor)
        source_indices, weights = (centered_indices - phases) // factor, factor * taps[phases]
    else:
        step = int(axis_filter.step)
        source_indices = step * output_indices + np.arange(len(taps)) - (len(taps) - step) // 2
        weights = np.broadcast_to(taps, source_indices.shape)
    source_indices %= 2 * input_length
    return np.minimum(source_indices, 2 * input_length - 1 - source_indices), weights.astype(
        np.float32, order="C"
    )


@functools.lru_cache(256)
def _build_banded_matrix(
    axis_filter: Filter, input_length: int, output_length: int
) -> tuple[NDArray, NDArray]:
    """Return the first input index of each vector of 8 outputs, and weights (vectors, inputs, 8).

    The last vector ends at the last output, so it may overlap the one before.
    """
    indices, weights = _build_tap_table(axis_filter, input_length, output_length)
    lanes = np.arange(ROW_LANES)
    outputs = np.minimum(np.c_[0 : len(indices) : ROW_LANES], len(indices) - ROW_LANES) + lanes
    indices, weights = indices[outputs], weights[outputs]
    span = np.ptp(indices, axis=(1, 2)).max() + 1
    starts = np.minimum(indices.min(axis=(1, 2)), input_length - span)
    matrix = np.zeros((len(starts), span, ROW_LANES), np.float32)
    vector_indices = np.arange(len(starts))[:, None, None]
    np.add.at(matrix, (vector_indices, indices - starts[:, None, None], lanes[:, None]), weights)
    return starts, matrix


@compile_kernel
def _resample_bands(
    planes: NDArray,
    row_indices: NDArray,
    row_weights: NDArray,
    column_starts: NDArray,
    column_matrix: NDArray,
    band: NDArray,
    out: NDArray,
) -> None:
    """Filter the columns of eight output rows into `band`, and then its rows into `out`."""
    plane_count, height, width = planes.shape
    _, output_height, output_width = out.shape
    span = column_matrix.shape[1]
    for plane_index in range(plane_count):
        source = get_pointer(planes) + plane_index * height * width
        for band_start in range(0, output_height, ROW_LANES):
            top = min(band_start, output_height - ROW_LANES)
            for row in range(ROW_LANES):
                target = get_pointer(band) + row * width
                _sum_rows(source, width, row_indices[top + row], row_weights[top + row], target)
            target = get_pointer(out) + (plane_index * output_height + top) * output_width
            for vector_index in range(len(column_starts)):
                inputs = get_pointer(band) + column_starts[vector_index]
                weights = get_pointer(column_matrix) + vector_index * span * ROW_LANES
                sums = make_zero_square()
                for tap in range(span):
                    sums += load_square_column(inputs + tap, width) * load_row(
                        weights + tap * ROW_LANES
                    )
                left = min(vector_index * ROW_LANES, output_width - ROW_LANES)
                store_block(target + left, sums, output_width)


@compile_helper
def _sum_rows(values: Pointer, width: int, rows: NDArray, weights: NDArray, out: Pointer) -> None:
    """Compute out[x] = Σ weights[k] · values[rows[k], x]. The last vectors may overlap."""
    # Eight independent sums hide the FMA latency. In a narrow plane they lie closer together.
    pitch = min((width - ROW_LANES) // (ROW_LANES - 1), ROW_LANES)
    run_length = (ROW_LANES - 1) * pitch + ROW_LANES
    for start in range(0, width, run_length):
        left = min(start, width - run_length)
        sums = make_zero_square()
        for tap in range(len(rows)):
            sums += load_square(values + (rows[tap] * width + left), pitch) * weights[tap]
        store_block(out + left, sums, pitch)


@compile_kernel
def _transpose_planes(planes: NDArray, out: NDArray) -> None:
    plane_count, height, width = planes.shape
    for plane_index in range(plane_count):
        source, target = (
            get_pointer(planes) + plane_index * height * width,
            get_pointer(out) + plane_index * height * width,
        )
        for column in range(0, width, 2 * ROW_LANES):  # a whole cache line is read at a time
            for row in range(0, height, ROW_LANES):
                for vector_index in range(2):
                    top, left = (
                        min(row, height - ROW_LANES),
                        min(column + vector_index * ROW_LANES, width - ROW_LANES),
                    )
                    square = load_square(source + (top * width + left), width)
                    store_block(target + (left * height + top), transpose_square(square), height)
