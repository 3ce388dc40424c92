"""The last step at each pyramid level: merging its estimates with those of the coarser level.

At full resolution, the result is corrected by its differences from the noisy planes, its pilot and
the upsampled coarse result. Three more differences are used at half resolution. A small fitted
network computes a gain for each difference in each cell, from their energies and correlations. It
receives only those statistics and returns only gains, so it cannot generate image content.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import split_row_bands
from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.resample import make_gaussian_filter, resample_planes
from denoise.kernels.simd import (
    ROW_LANES,
    Pointer,
    allocate_on_stack,
    get_pointer,
    load_row,
    load_square,
    store_block,
    store_vector,
    to_float32,
    transpose_square,
)
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import Planes
from denoise.methods.patch.pyramid_level import UPSAMPLE_FILTER, get_cell_grid_shape

WEIGHTS_PATH = Path(__file__).with_name("merging.npz")  # `make tune` fits it
# Filters that pool the statistics; widths in cells.
NARROW_POOLING, WIDE_POOLING = make_gaussian_filter(0.6), make_gaussian_filter(2.2)
ENERGY_FLOOR = 1e-4  # added to each energy, in units of the noise variance
MIN_DETAIL_ENERGY = 0.01  # in the same units; below it, the gain on the noisy planes is damped
MAX_GAIN = 1.5
SAMPLES_PER_TASK = 1 << 17  # samples of a stack in one thread pool task


class MergeCandidates(NamedTuple):
    """An estimate `base`, and three `alternatives` towards which the merge may move it."""

    base: Planes
    alternatives: tuple[Planes, Planes, Planes]
    variances: NDArray[np.float32]  # noise variance of each plane, with shape (planes, 1, 1)
    cell_size: int  # in pixels

    def select_frames(self, frame_slice: slice) -> MergeCandidates:
        first, second, third = (alternative[frame_slice] for alternative in self.alternatives)
        return self._replace(base=self.base[frame_slice], alternatives=(first, second, third))

    def compute_products(self, out: NDArray) -> None:
        """Write the cell means of a², b², c², ab, bc and ca, over the noise variance, to `out`.

        a, b and c are the `alternatives` minus `base`. `out` has shape (6, frames, planes, cell
        rows, cell columns).
        """
        _compute_cell_products(*self._get_checked_arrays(out), self.cell_size, out)
        out /= self.variances

    def compute_correction(self, gains: NDArray) -> Planes:
        """Return Σ gains·(alternative − base), with `gains` interpolated between cells."""
        out = np.empty(self.base.shape, np.float32)
        gain_rows = np.empty((2, 3, (gains.shape[-1] + 3) * ROW_LANES), np.float32)
        _compute_correction(*self._get_checked_arrays(gains), self.cell_size, gains, gain_rows, out)
        return out

    def _get_checked_arrays(self, cell_values: NDArray) -> list[Planes]:
        """Check the shapes, since kernels check no bounds, and return four contiguous arrays."""
        shape = self.base.shape
        grid_shape = get_cell_grid_shape(self.base, self.cell_size)
        shapes_match = all(alternative.shape == shape for alternative in self.alternatives)
        if not (
            shapes_match and cell_values.shape[1:] == grid_shape and min(shape[2:]) >= ROW_LANES
        ):
            raise ValueError(
                f"estimates of shape {shape} don't fit a cell grid of {cell_values.shape}"
            )
        return [np.ascontiguousarray(estimate) for estimate in (self.base, *self.alternatives)]


@dataclass(frozen=True)
class MergeNetwork:
    """The merging network of one recipe. `context` encodes the pyramid level and detail ratio."""

    recipe_name: str
    context: tuple[float, ...]

    def run(self, full: MergeCandidates, half: MergeCandidates, thread_pool: ThreadPool) -> Planes:
        """Return `full.base` plus the corrections at `full` and `half` resolution."""
        frame_slices = split_row_bands(full.base, SAMPLES_PER_TASK)
        results = thread_pool.map(
            lambda frame_slice: self._merge_frames(
                full.select_frames(frame_slice), half.select_frames(frame_slice)
            ),
            frame_slices,
        )
        return np.concatenate(results) if results[1:] else results[0]

    def _merge_frames(self, full: MergeCandidates, half: MergeCandidates) -> Planes:
        statistics, damping = compute_features(full, half, self.context)
        gains = evaluate_network(load_weights(self.recipe_name), statistics)[1].reshape(
            damping.shape
        )
        gains *= damping
        result = resample_planes(
            half.compute_correction(gains[3:]), UPSAMPLE_FILTER, full.base.shape[2:]
        )
        result += full.compute_correction(gains[:3])
        result += full.base
        return result


def compute_features(
    full: MergeCandidates, half: MergeCandidates, context: tuple[float, ...]
) -> tuple[NDArray, NDArray]:
    """Return the network's inputs (features, cells), and a damping factor for each of its gains.

    Features 0 to 23 are three log energies and three correlations, for both pooling filters and
    both resolutions. They are followed by luma's two detail energies, a chroma indicator, the
    noise's departure from white, and `context`.

    The damping factors fall as a difference exceeds the noise, which bounds the effect of an error
    in a gain. Where an estimate has no detail, they suppress the gain on the noisy planes, which
    could only add noise.
    """
    grid_shape = get_cell_grid_shape(full.base)
    products = np.empty((2, 6, *grid_shape), np.float32)
    full.compute_products(products[0])
    half.compute_products(products[1])
    inputs = np.empty((28 + len(context), *grid_shape), np.float32)
    pooled = inputs[:24].reshape(2, *products.shape)
    pooled[0], pooled[1] = (
        resample_planes(products, NARROW_POOLING),
        resample_planes(products, WIDE_POOLING),
    )
    energies = pooled[:, :, :3]
    damping = 1 / (1 + energies[0].reshape(6, *grid_shape))
    damping[::3] *= energies[0, :, 2] / (energies[0, :, 2] + MIN_DETAIL_ENERGY)
    energies += ENERGY_FLOOR
    rms_values = np.sqrt(energies)
    pooled[:, :, 3:] /= rms_values * rms_values[:, :, [1, 2, 0]]
    np.log(energies, out=energies)
    # Chroma edges coincide with luma edges.
    inputs[24:26] = energies[0, :, 2, :, :1]
    inputs[26] = np.arange(grid_shape[1])[:, None, None] > 0
    inputs[27] = np.log(4 * half.variances / full.variances)  # 0 for white noise
    inputs[28:] = np.reshape(context, (-1, 1, 1, 1, 1))
    return inputs.reshape(len(inputs), -1), damping


def evaluate_network(weights: Mapping[str, NDArray], inputs: NDArray) -> tuple[NDArray, NDArray]:
    """Return the hidden layer and the gains. Clamp `inputs` in place to the fitted range."""
    np.maximum(inputs, weights["input_min"], out=inputs)
    np.minimum(inputs, weights["input_max"], out=inputs)
    hidden = weights["hidden_weights"] @ inputs
    hidden += weights["hidden_bias"]
    np.maximum(hidden, 0, out=hidden)
    gains = weights["output_weights"] @ hidden
    gains += weights["output_bias"]
    return hidden, gains.clip(-MAX_GAIN, MAX_GAIN, out=gains)


@functools.cache
def load_weights(recipe_name: str) -> dict[str, NDArray[np.float32]]:
    """Return the network arrays of `recipe_name`, or an empty dict if it has not been fitted."""
    with np.load(WEIGHTS_PATH) as archive:
        return {
            key.split("/")[1]: archive[key] for key in archive if key.startswith(f"{recipe_name}/")
        }


@compile_kernel
def _compute_cell_products(
    base: NDArray, first: NDArray, second: NDArray, third: NDArray, cell_size: int, out: NDArray
) -> None:
    frame_count, plane_count, height, width = base.shape
    row_count, column_count = out.shape[3:]
    by_product, cells = allocate_on_stack(), get_pointer(out)
    by_column, product_pitch = by_product + ROW_LANES**2, out[0].size
    inverse_area = to_float32(1 / cell_size**2)
    for cell_row in range(frame_count * plane_count * row_count):
        top = cell_row // row_count * height + min(
            cell_row % row_count * cell_size, height - cell_size
        )
        for start in range(0, width, ROW_LANES):
            origin = top * width + min(start, width - ROW_LANES)
            aa = bb = cc = ab = bc = ca = load_row(get_pointer(base)) * 0
            for offset in range(origin, origin + cell_size * width, width):
                base_values = load_row(get_pointer(base) + offset)
                a, b = (
                    load_row(get_pointer(first) + offset) - base_values,
                    load_row(get_pointer(second) + offset) - base_values,
                )
                c = load_row(get_pointer(third) + offset) - base_values
                aa, bb, cc = aa + a * a, bb + b * b, cc + c * c
                ab, bc, ca = ab + a * b, bc + b * c, ca + c * a
            for product_index, sums in enumerate((aa, bb, cc, ab, bc, ca, ca, ca)):
                store_vector(by_product + product_index * ROW_LANES, sums)
            # After the transposition, each lane holds one product.
            store_block(by_column, transpose_square(load_square(by_product, ROW_LANES)), ROW_LANES)
            left_sums = _add_four_rows(by_column) * inverse_area
            right_sums = _add_four_rows(by_column + 4 * ROW_LANES) * inverse_area
            target = cells + (cell_row * column_count + start // cell_size)
            if cell_size == ROW_LANES:
                _store_lanes(left_sums + right_sums, by_column, target, product_pitch)
            else:
                _store_lanes(left_sums, by_column, target, product_pitch)
                _store_lanes(
                    right_sums, by_column, target + int(start + cell_size < width), product_pitch
                )


@compile_helper
def _add_four_rows(rows: Pointer) -> Any:
    first_pair = load_row(rows) + load_row(rows + ROW_LANES)
    return first_pair + (load_row(rows + 2 * ROW_LANES) + load_row(rows + 3 * ROW_LANES))


@compile_helper
def _store_lanes(products: Any, temporary: Pointer, out: Pointer, pitch: int) -> None:
    """Write the first six lanes of `products` to `out`, `pitch` floats apart."""
    store_vector(temporary, products)
    for lane in range(6):
        out[lane * pitch] = temporary[lane]


@compile_kernel
def _compute_correction(
    base: NDArray,
    first: NDArray,
    second: NDArray,
    third: NDArray,
    cell_size: int,
    gains: NDArray,
    gain_rows: NDArray,
    out: NDArray,
) -> None:
    frame_count, plane_count, height, width = base.shape
    row_count, column_count = gains.shape[3:]
    pitch, ramp = gain_rows.shape[2], allocate_on_stack()
    for lane in range(ROW_LANES):
        ramp[lane] = (lane + 0.5) / cell_size
    for plane_index in range(frame_count * plane_count):
        # Covers the pixels between the previous cell row and this one.
        for cell_row in range(-1, row_count + 1):
            lower_row = get_pointer(gain_rows) + (cell_row & 1) * 3 * pitch
            upper_row = get_pointer(gain_rows) + (~cell_row & 1) * 3 * pitch
            for gain_index in range(3):
                cell_gains = get_pointer(gains) + (
                    (
                        (gain_index * frame_count * plane_count + plane_index) * row_count
                        + min(max(cell_row, 0), row_count - 1)
                    )
                    * column_count
                )
                for cell_column in range(column_count + 1):
                    left_gain, right_gain = (
                        cell_gains[max(cell_column - 1, 0)],
                        cell_gains[min(cell_column, column_count - 1)],
                    )
                    target = lower_row + (gain_index * pitch + cell_column * cell_size)
                    store_vector(target, left_gain + (right_gain - left_gain) * load_row(ramp))
            top = cell_row * cell_size - cell_size // 2
            for y in range(max(top, 0), min(top + cell_size, height)):
                for start in range(0, width, ROW_LANES):
                    x = min(start, width - ROW_LANES)
                    offset, correction = (
                        (plane_index * height + y) * width + x,
                        load_row(get_pointer(base)) * 0,
                    )
                    base_values = load_row(get_pointer(base) + offset)
                    for gain_index, alternative in enumerate(
                        (get_pointer(first), get_pointer(second), get_pointer(third))
                    ):
                        gain_offset = gain_index * pitch + x + cell_size // 2
                        upper_gain = load_row(upper_row + gain_offset)
                        gain = (
                            upper_gain
                            + (load_row(lower_row + gain_offset) - upper_gain) * ramp[y - top]
                        )
                        correction += gain * (load_row(alternative + offset) - base_values)
                    store_vector(get_pointer(out) + offset, correction)
