"""Denoising of a series in bounded memory, by regions that each hold all of its repeats."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.frame import Frame
from denoise.core.tiling import split_axis
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods import projection
from denoise.noise import rician
from denoise.pipeline.chunks import MAX_CONCURRENT_TILES, MAX_IN_MEMORY_BYTES, DenoisedFrame
from denoise.pipeline.preprocess import PreparedGroup
from denoise.pipeline.quantize import encode_frame
from denoise.pipeline.risk import TileRisk
from denoise.pipeline.selection import GroupSelection
from denoise.pipeline.series_detection import Series
from denoise.pipeline.spill import SpillBuffer
from denoise.pipeline.uncertainty import maps
from denoise.pipeline.uncertainty.projected import ProjectedRegion

REGION_SAMPLE_COUNT = 1 << 21  # in a region's core
MIN_REGION_SIDE = 8
HALO = projection.LARGE_WINDOW // 2 + 1
SIGMA_REPEAT_COUNT = 8  # the repeats from which σ is derived from the variance of a magnitude

type _Region = tuple[tuple[slice, ...], ...]  # the outer, core and inner slices of Z, Y and X


@dataclass(frozen=True, kw_only=True)
class SeriesDenoiser:
    """Denoises a channel group that is a series. It has the interface of `GroupDenoiser`."""

    prepared: PreparedGroup
    series: Series
    thread_pool: ThreadPool
    encoding: SampleEncoding
    estimate_risk: bool
    report_progress: Callable[[int], None]
    group_count: int = 1  # channel groups that are in memory concurrently
    estimate_uncertainty: bool = False
    selection: GroupSelection | None = None  # the samples whose result is used; all by default
    measured: PreparedGroup | None = None  # with the measured noise, if it contradicts `prepared`

    def iter_frames(self) -> Iterator[DenoisedFrame]:
        """Yield the denoised frames in order."""
        group, frame_indices = self.prepared.group, self.series.frame_indices
        shape = (group.plane_count, *group.plane_shape[:2])
        dtype = np.promote_types(group.encoding.value_dtype, np.float32)
        byte_count = 2 * math.prod(shape) * dtype.itemsize * self.group_count
        spill = SpillBuffer(on_disk=byte_count > MAX_IN_MEMORY_BYTES)
        inputs, outputs = spill.allocate(shape, dtype), spill.allocate(shape, dtype)
        stds = spill.allocate(shape, np.dtype(np.float32)) if self.estimate_uncertainty else None
        masked_indices = set()
        for index in range(group.plane_count):
            frame = group.read_frame(index)
            inputs[index] = outputs[index] = frame.pixels[..., 0]
            if frame.masked is not None:
                inputs[index, frame.masked[..., 0]] = np.nan
                masked_indices.add(index)
            spill.release_pages()

        def process_region(region: _Region) -> TileRisk | None:
            outer, core, inner = region
            slices = []
            for indices in frame_indices[outer[0]]:
                slices.append(inputs[indices, *outer[1:]])
                spill.release_pages()
            values = np.ascontiguousarray(np.moveaxis(np.array(slices), 1, 3), np.float64)
            del slices
            denoised = self._denoise_region(values, outer).crop(inner)
            result = np.moveaxis(denoised.values, 3, 1)
            if stds is not None:
                region_stds = maps.finalize_std_map(
                    denoised.compute_stds(), None, self.encoding.step
                )
                stds[frame_indices[core[0]], core[1], core[2]] = np.moveaxis(region_stds, 3, 1)
            for indices, frames in zip(frame_indices[core[0]], result, strict=True):
                original = outputs[indices, *core[1:]]
                outputs[indices, *core[1:]] = np.where(np.isnan(frames), original, frames)
                spill.release_pages()
            self.report_progress(result.size)
            return self._estimate_risk(denoised, values, region) if self.estimate_risk else None

        risks = self.thread_pool.map(
            process_region, self._partition_volume(), max_concurrency=MAX_CONCURRENT_TILES
        )
        joint_axes = frozenset(letter for letter, _ in group.plane_axes)
        for index, output in enumerate(outputs):
            values = output[..., None]
            original = group.read_frame(index) if index in masked_indices else Frame(values)
            samples = encode_frame(values, original, self.encoding)
            spill.release_pages()
            yield DenoisedFrame(
                samples,
                risks=[] if index else list(filter(None, risks)),
                joint_axes=joint_axes,
                uncertainty=None if stds is None else np.array(stds[index, ..., None]),
            )

    def _estimate_risk(
        self, denoised: ProjectedRegion, values: NDArray, region: _Region
    ) -> TileRisk | None:
        """Return the risk of `denoised`, the result of the core of `values`."""
        outer, core, inner = region
        is_selected = None
        if self.selection:
            frame_indices = self.series.frame_indices[
                core[0], self.series.frame_indices.shape[1] // 2
            ]
            size = self.prepared.group.plane_shape[:2]
            is_selected = self.selection.read_uncropped(frame_indices.tolist(), size)[:, *core[1:]]
        if self.measured is None:
            return denoised.estimate_risk(is_selected)
        measured = replace(self, prepared=self.measured)._denoise_region(values, outer).crop(inner)
        return measured.estimate_risk(is_selected, denoised.values)

    def _partition_volume(self) -> list[_Region]:
        depth, repeat_count = self.series.frame_indices.shape
        voxel_count = REGION_SAMPLE_COUNT // repeat_count
        core_depth = min(max(round(math.cbrt(voxel_count)), MIN_REGION_SIDE), depth)
        side = max(math.isqrt(voxel_count // core_depth), MIN_REGION_SIDE)
        in_plane_segments = [
            split_axis(length, side, HALO, alignment=1, within=within)
            for length, within in zip(
                self.prepared.group.plane_shape[:2], self.prepared.window, strict=True
            )
        ]
        depth_segments = split_axis(depth, core_depth, HALO, alignment=1)
        if self.selection:
            is_used = self.selection.selected_frames[self.series.frame_indices].any(axis=1)
            depth_segments = [segment for segment in depth_segments if is_used[segment[1]].any()]
        return [
            tuple(zip(*segments, strict=True))
            for segments in itertools.product(depth_segments, *in_plane_segments)
        ]

    def _denoise_region(self, values: NDArray, outer: tuple[slice, ...]) -> ProjectedRegion:
        """Return the denoised `values` (depth, height, width, repeats); NaN where they are kept."""
        is_missing = ~np.isfinite(values)
        values[is_missing] = np.nan
        # A constant voxel is padding, or was masked by an earlier program.
        is_valid = np.fmax.reduce(values, axis=3) > np.fmin.reduce(values, axis=3)
        if is_missing.any():
            counts = np.maximum(np.sum(~is_missing, axis=3, keepdims=True), 1)
            np.copyto(values, np.nansum(values, axis=3, keepdims=True) / counts, where=is_missing)
        is_stated = self.prepared.noise.uncertainty is None
        if is_stated:
            variance = self._compute_stated_variance(values, outer)
        else:
            variance = projection.estimate_variance_map(values, is_valid)
        is_valid &= (variance > 0) & (variance < np.inf)
        variance[~is_valid] = 0
        strength = self.prepared.options.strength * self.prepared.options.luma
        result, noise_fractions = projection.project_series(
            values,
            variance * max(strength, 1) ** 2,
            is_valid,
            is_stationary=self.series.is_stationary,
        )
        sigma = None
        if self.series.is_magnitude:
            means = result[..., :: -(-result.shape[3] // SIGMA_REPEAT_COUNT)]
            sigma = (
                np.sqrt(variance)
                if is_stated
                else rician.solve_sigma(means, variance, is_valid, projection.LARGE_WINDOW)
            )
            for result_slice, sigma_slice in zip(result, sigma, strict=True):
                result_slice[...] = rician.invert_mean(result_slice, sigma_slice[..., None])
        if strength < 1:
            result = values + strength * (result - values)
            noise_fractions += (1 - strength) ** 2 * (1 - noise_fractions)
        result[is_missing | ~is_valid[..., None]] = np.nan
        return ProjectedRegion(result, variance * noise_fractions, sigma if strength else None)

    def _compute_stated_variance(self, values: NDArray, outer: tuple[slice, ...]) -> NDArray:
        """Return the noise model's variance at each voxel of `values`, as a mean over repeats."""
        noise = self.prepared.noise
        variance = noise.std(values.mean(axis=3)) ** 2
        if noise.scale_map is None and noise.frame_factors is None:
            return variance
        for depth_index, frame_indices in enumerate(self.series.frame_indices[outer[0]].tolist()):
            squared_sum = np.zeros(variance.shape[1:])
            for repeat_index, frame_index in enumerate(frame_indices):
                pixels = values[depth_index, ..., repeat_index, None]
                factors = noise.compute_scale_factors(frame_index, (outer[1], outer[2]), pixels)
                squared_sum += 1 if factors is None else factors[..., 0] ** 2
            variance[depth_index] *= squared_sum / len(frame_indices)
        return variance
