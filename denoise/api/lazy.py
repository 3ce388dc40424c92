"""Dask arrays: one plan is fitted to a bounded sample, and blocks are denoised under it lazily."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import dask.array as da
import numpy as np
from dask.blockwise import Blockwise
from numpy.typing import NDArray

from denoise.api.layout import ArrayLayout
from denoise.api.lazy_sample import draw_regions, merge_region_statistics
from denoise.core.arrays import compute_axis_order, to_array
from denoise.core.axes import CHANNEL, COLOR, DEPTH
from denoise.core.channels import MIN_SPECTRAL_BANDS
from denoise.core.errors import UsageError
from denoise.core.image import Image
from denoise.core.mosaic import get_pattern_period
from denoise.core.options import AnalysisHints, Options
from denoise.core.tiling import TILE_ALIGNMENT, Window, scale_window
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods import METHODS
from denoise.noise.model import NoiseModel
from denoise.noise.scale_map import NoiseScaleMap
from denoise.pipeline.analysis import (
    AnalyzedImage,
    analyze_image,
    assign_noise,
    combine_noise_models,
)
from denoise.pipeline.fitting import fit_shared_plan
from denoise.pipeline.partition import MAX_CHUNK_LENGTH
from denoise.pipeline.plan import DenoisePlan
from denoise.pipeline.preprocess import prepare_group
from denoise.pipeline.runner import DenoiseTask, denoise_images, get_float_encoding
from denoise.pipeline.series_detection import Series, arrange_frames
from denoise.pipeline.statistics import GroupStatistics

# A longer side is sampled in so many evenly spaced strips. Their width is a multiple of every
# mosaic's period.
MAX_SAMPLE_SIDE, STRIP_COUNT, STRIP_WIDTH = 2304, 8, 288
SLAB_BYTES = 1 << 24  # consecutive planes of the sample are computed together, up to this size
BLOCK_SAMPLES = 1 << 22  # the target size of a block's core
MIN_BLOCK_SIDE, MIN_SERIES_BLOCK_SIDE = 128, 32
MIN_BLOCK_FRAMES = 32
FRAME_HALO, STACK_HALO = 6, 32  # in frames, and in pixels for frames that are denoised jointly


@dataclass(frozen=True)
class LazyImage:
    """A Dask array with its layout, and any σ per pixel."""

    array: Any
    layout: ArrayLayout
    sigma_array: Any

    def analyze_sample(
        self,
        noise: NoiseModel | None,
        hints: AnalysisHints,
        thread_pool: ThreadPool,
        selection: NDArray | None = None,
    ) -> AnalyzedImage:
        """Analyse all frames of the image, reduced to a montage of strips if they are large."""
        sample, sigma_map = self._open_sample(self.array), None
        if self.sigma_array is not None:
            sigma_map = self._open_sample(self._broadcast_sigma())
        if hints.noise_region and sample.plane_shape[:2] != self._get_size():
            raise UsageError(
                f"`noise_region` needs lazy frames of at most {MAX_SAMPLE_SIDE} pixels a side; "
                "call `estimate_noise` with it on a crop, and give the result as `noise`"
            )
        if noise:
            noise = _resize_scale_maps(noise, self._get_size(), sample.plane_shape[:2])
        analysis = analyze_image(sample, noise, thread_pool, sigma_map, hints)
        if selection is None:
            return analysis
        mask = self._open_sample(da.from_array(selection, name=False, asarray=False))
        return replace(analysis, read_selection=mask.read)

    def get_full_noise(self, analysis: AnalyzedImage) -> NoiseModel:
        """Return the noise model of the sample in `analysis`, for frames of the full size."""
        period = get_pattern_period(analysis.source.mosaic) or 1
        height, width = (-(-side // period) for side in self._get_size())
        sample_size = analysis.groups[0].plane_shape[:2]
        return _resize_scale_maps(combine_noise_models([analysis]), sample_size, (height, width))

    def fit_denoiser(
        self,
        analysis: AnalyzedImage,
        stated_noise: NoiseModel | None,
        options: Options,
        thread_pool: ThreadPool,
        block_threads: int,
    ) -> _BlockDenoiser:
        """Return the task that denoises each block. `analysis` is from `analyze_sample`."""
        plans = [
            None
            if index in analysis.series
            else fit_shared_plan(
                prepare_group(group, analysis.noise_models[index], options), thread_pool
            )
            for index, group in enumerate(analysis.groups)
        ]
        lengths, halos = self._choose_blocks(analysis, options)
        has_sigma_map = self.sigma_array is not None
        return _BlockDenoiser(
            layout=self.layout,
            shape=self.array.shape,
            noise=stated_noise if stated_noise and has_sigma_map else self.get_full_noise(analysis),
            plans=plans,
            series=analysis.series,
            options=options,
            mosaic=analysis.source.mosaic,
            has_independent_colors=analysis.source.has_independent_colors,
            alpha_index=analysis.source.alpha_index,
            chunks=tuple(map(_split_length, self.array.shape, lengths, halos, strict=True)),
            halos=halos,
            thread_count=block_threads,
        )

    def denoise(self, denoise_block: _BlockDenoiser, analysis: AnalyzedImage) -> Any:
        """Return the lazy result, in the input's chunks."""
        letters, arrays = self.layout.letters, self._list_arrays()
        meta = self.array._meta.astype(get_float_encoding(analysis.source).dtype)
        name = "denoise-" + da.core.tokenize(self.array, self.sigma_array, denoise_block, letters)
        map_blocks = functools.partial(
            da.map_blocks, chunks=denoise_block.chunks, meta=meta, name=name
        )

        def read_and_denoise(block_id: tuple[int, ...] = ()) -> NDArray:
            outer, _ = denoise_block.locate_block(block_id)
            blocks = (array[*outer].compute(scheduler="synchronous") for array in arrays)
            return denoise_block(*blocks, block_id=block_id)

        if all(map(_has_independent_chunks, arrays)):
            # Dask's overlap would hold a whole slab of blocks for their neighbours' sake.
            result = map_blocks(read_and_denoise)
        else:
            depths = dict(enumerate(denoise_block.halos))
            blocks = (
                da.overlap.overlap(array.rechunk(denoise_block.chunks), depths, "none")
                for array in arrays
            )
            result = map_blocks(denoise_block, *blocks)
        return result.rechunk(self.array.chunks)

    def sample_statistics(
        self,
        denoiser: _BlockDenoiser,
        measured_models: Sequence[NoiseModel | None],
        selection: NDArray | None,
        thread_pool: ThreadPool,
    ) -> list[GroupStatistics]:
        """Return each channel group's risks and range, in a sample of regions that is denoised."""
        bounds = (slice(None),) * self.array.ndim if selection is None else _find_bounds(selection)
        regions = draw_regions(
            self.layout.letters,
            [range(length)[span] for length, span in zip(self.array.shape, bounds, strict=True)],
            [lengths[0] for lengths in denoiser.chunks],
            get_pattern_period(denoiser.mosaic) or 1,
        )

        def denoise_region(region: list[slice]) -> list[GroupStatistics]:
            blocks = [array[*region].compute() for array in self._list_arrays()]
            return denoise_images(
                [denoiser.build_task(region, *blocks)],
                denoiser.options,
                thread_pool,
                lambda images: None,
                estimate_risk=True,
                measured_models=measured_models,
            )[1]

        sample_count = sum(math.prod(self.array[*region].shape) for region in regions)
        fraction = sample_count / self.array.size
        by_group = zip(*map(denoise_region, regions), strict=True)
        return [merge_region_statistics(statistics, fraction) for statistics in by_group]

    def restore_unselected(self, result: Any, selection: NDArray) -> Any:
        """Return `result` where `selection` is true, and else the input.

        Blocks outside the bounding box of `selection` are never computed.
        """
        selection, bounds = _reduce_broadcast_axes(selection), _find_bounds(selection)
        merged = self.array.astype(result.dtype).copy()
        selected = da.broadcast_to(da.asarray(selection[bounds]), result[bounds].shape)
        merged[bounds] = da.map_blocks(
            _merge_selected,
            result[bounds],
            merged[bounds],
            selected.rechunk(result[bounds].chunks),
            meta=result._meta,
        )
        return merged

    def _list_arrays(self) -> list[Any]:
        return [self.array, *([] if self.sigma_array is None else [self._broadcast_sigma()])]

    def _get_size(self) -> tuple[int, int]:
        height, width = (self.array.shape[self.layout.letters.index(letter)] for letter in "YX")
        return height, width

    def _broadcast_sigma(self) -> Any:
        return self.layout.broadcast_sigma(da.asarray(self.sigma_array), self.array.shape)

    def _open_sample(self, array: Any) -> Image:
        """Return the sample as an image whose planes are computed on demand."""
        letters = self.layout.letters
        for axis in map(letters.index, "YX"):
            if (length := array.shape[axis]) > MAX_SAMPLE_SIDE:
                # Each strip is centred in an equal share of the side, so a scale map still fits.
                centers = (np.arange(STRIP_COUNT) + 0.5) * length / STRIP_COUNT
                starts = (centers - STRIP_WIDTH / 2).astype(int) // 48 * 48
                strips = [
                    (slice(None),) * axis + (slice(start, start + STRIP_WIDTH),) for start in starts
                ]
                array = da.concatenate([array[strip] for strip in strips], axis)
        template = self.layout.to_image(np.broadcast_to(np.zeros((), array.dtype), array.shape))
        planes = array.transpose(compute_axis_order(letters))
        leading_shape = [length for _, length in template.plane_axes] or [1]
        planes = planes if template.plane_axes else planes[None]
        slab_length = max(1, SLAB_BYTES // template.plane_bytes)

        @functools.lru_cache(3)
        def compute_slab(*index: int) -> NDArray:
            start = index[-1] * slab_length
            return planes[*index[:-1], start : start + slab_length].compute()

        def read_plane(plane_index: int) -> NDArray:
            *outer_index, inner_index = map(int, np.unravel_index(plane_index, leading_shape))
            slab = compute_slab(*outer_index, inner_index // slab_length)
            return slab[inner_index % slab_length].reshape(template.plane_shape)

        def read_mask(plane_index: int) -> NDArray | None:
            plane = read_plane(plane_index)
            return np.ma.getmaskarray(plane) if np.ma.is_masked(plane) else None

        return replace(
            template, read=lambda index: np.ma.getdata(read_plane(index)), read_mask=read_mask
        )

    def _choose_blocks(
        self, analysis: AnalyzedImage, options: Options
    ) -> tuple[list[int], tuple[int, ...]]:
        """Return the core length and the halo of a block along each axis."""
        letters, shape, method = self.layout.letters, self.array.shape, METHODS[options.method]
        frame_axes = [
            axis for axis, letter in enumerate(letters) if letter not in f"YX{CHANNEL}{COLOR}"
        ]
        is_joint = options.frames != "independent" and method.supports_joint
        joint_axes = [axis for axis in frame_axes if shape[axis] > 1][-2:] if is_joint else []
        lengths = [1 if axis in frame_axes else length for axis, length in enumerate(shape)]
        chunk_area = math.prod(self.layout.get_plane_size(self.array.chunksize))
        max_frames = min(max(BLOCK_SAMPLES // chunk_area, MIN_BLOCK_FRAMES), MAX_CHUNK_LENGTH)
        for axis in joint_axes:
            limit = max_frames if len(joint_axes) == 1 else MIN_BLOCK_FRAMES
            lengths[axis] = self._align_to_chunks(axis, limit, 1)
        if analysis.series:  # each block holds all repeats
            joint_axes = [axis for axis in frame_axes if letters[axis] == DEPTH]
            for axis in frame_axes:
                is_depth = axis in joint_axes
                lengths[axis] = (
                    self._align_to_chunks(axis, MIN_BLOCK_FRAMES, 1) if is_depth else shape[axis]
                )
        halos = [
            FRAME_HALO * (lengths[axis] < shape[axis] and axis in joint_axes)
            for axis in range(len(shape))
        ]
        period = get_pattern_period(analysis.source.mosaic) or 1
        alignment = TILE_ALIGNMENT * period
        pixel_sample_count = math.prod(lengths) // math.prod(self._get_size())
        min_side, halo = MIN_BLOCK_SIDE, min(method.halo, STACK_HALO) if joint_axes else method.halo
        if len(analysis.series) == len(analysis.groups):
            min_side, halo, alignment = MIN_SERIES_BLOCK_SIDE, FRAME_HALO, 1
        side = max(math.isqrt(BLOCK_SAMPLES // pixel_sample_count), min_side)
        for axis in map(letters.index, "YX"):
            lengths[axis] = self._align_to_chunks(axis, side, alignment)
            halos[axis] = -(-halo // alignment) * alignment * (lengths[axis] < shape[axis])
        return lengths, tuple(halos)

    def _align_to_chunks(self, axis: int, target_length: int, alignment: int) -> int:
        """Return a block length near `target_length`, in whole input chunks where that is possible.

        A result chunk that spans blocks keeps them in memory until all of them are done.
        """
        length, chunk_length = self.array.shape[axis], self.array.chunksize[axis]
        chunk_count = round(target_length / chunk_length)
        if length > target_length and chunk_count and not chunk_count * chunk_length % alignment:
            return chunk_count * chunk_length
        return -(-length // (-(-length // target_length) * alignment)) * alignment


@dataclass(frozen=True, kw_only=True)
class _BlockDenoiser:
    """The task that denoises one block with its halo, and returns the core."""

    layout: ArrayLayout
    shape: tuple[int, ...]  # of the whole array
    noise: NoiseModel  # of the whole array
    plans: list[DenoisePlan | None]  # one per channel group
    series: Mapping[int, Series]
    options: Options
    mosaic: str
    has_independent_colors: bool
    alpha_index: int | None
    chunks: tuple[tuple[int, ...], ...]  # the cores' lengths along each axis
    halos: tuple[int, ...]
    thread_count: int

    def __call__(
        self, block: NDArray, sigma_block: NDArray | None = None, *, block_id: tuple[int, ...] = ()
    ) -> NDArray:
        outer, inner = self.locate_block(block_id)
        with ThreadPool(self.thread_count) as thread_pool:
            result, _ = denoise_images(
                [self.build_task(outer, block, sigma_block)],
                self.options,
                thread_pool,
                lambda images: to_array(images[0], self.layout.letters, block.shape),
            )
        if isinstance(block, np.ma.MaskedArray):
            result = np.ma.array(result, mask=np.ma.getmaskarray(block))
        return result[*inner].copy()

    def build_task(
        self, region: list[slice], block: NDArray, sigma_block: NDArray | None = None
    ) -> DenoiseTask:
        """Return the task for `block`, which is `region` of the array."""
        image = replace(
            self.layout.to_image(block),
            mosaic=self.mosaic,
            has_independent_colors=self.has_independent_colors,
            alpha_index=self.alpha_index,
        )
        sigma_map = None if sigma_block is None else self.layout.to_image(sigma_block)
        noise = self._crop_noise(self.noise, region)
        analysis = assign_noise(image, noise, sigma_map)
        series = {
            index: series._replace(frame_indices=arrange_frames(analysis.groups[index]))
            for index, series in self.series.items()
        }
        return DenoiseTask(replace(analysis, series=series), shared_plans=self.plans)

    def locate_block(self, block_id: tuple[int, ...]) -> tuple[list[slice], list[slice]]:
        """Return a block with its halo in the array, and its core within that."""
        outer, inner = [], []
        for index, lengths, halo in zip(block_id, self.chunks, self.halos, strict=True):
            start, lead = sum(lengths[:index]), halo if index else 0
            outer.append(slice(start - lead, min(start + lengths[index] + halo, sum(lengths))))
            inner.append(slice(lead, lead + lengths[index]))
        return outer, inner

    def _crop_noise(self, noise: NoiseModel, region: list[slice]) -> NoiseModel:
        """Return `noise` with the scale map and frame factors of one `region` of the array."""
        letters, period = self.layout.letters, get_pattern_period(self.mosaic) or 1
        scale_map, factors = noise.scale_map, noise.frame_factors
        full_size = tuple(-(-self.shape[letters.index(letter)] // period) for letter in "YX")
        if isinstance(scale_map, NoiseScaleMap):
            rows, columns = (region[letters.index(letter)] for letter in "YX")
            window: Window = scale_window((rows, columns), Fraction(1, period))
            scale_map = scale_map.crop(window) if scale_map.size == full_size else None
        if factors is not None:
            frame_axes = [
                axis
                for axis, letter in enumerate(letters)
                if letter not in f"YX{COLOR}"
                and (letter != CHANNEL or self.shape[axis] >= MIN_SPECTRAL_BANDS)
            ]
            frame_shape = [self.shape[axis] for axis in frame_axes]
            factors = (
                factors.reshape(frame_shape)[*(region[axis] for axis in frame_axes)].ravel()
                if len(factors) == math.prod(frame_shape)
                else None
            )
        group_models = tuple(self._crop_noise(model, region) for model in noise.group_models)
        return replace(noise, scale_map=scale_map, frame_factors=factors, group_models=group_models)


def _reduce_broadcast_axes(array: NDArray) -> NDArray:
    """Return `array` with one element along its broadcast axes, so that a copy of it is small."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _find_bounds(selection: NDArray) -> tuple[slice, ...]:
    selection = _reduce_broadcast_axes(selection)
    return tuple(
        slice(int(indices.min()), int(indices.max()) + 1) if length > 1 else slice(None)
        for length, indices in zip(selection.shape, _list_selected_indices(selection), strict=True)
    )


def _list_selected_indices(selection: NDArray) -> list[NDArray]:
    axes = set(range(selection.ndim))
    return [np.flatnonzero(selection.any(axis=tuple(axes - {axis}))) for axis in sorted(axes)]


def _merge_selected(result: NDArray, original: NDArray, is_selected: NDArray) -> NDArray:
    merged = original.copy()  # keeps the mask of a masked array
    np.copyto(np.ma.getdata(merged), np.ma.getdata(result), where=is_selected)
    return merged


def _has_independent_chunks(array: Any) -> bool:
    """Return whether no chunk of `array` depends on another, as when it is read from storage."""
    layers = array.dask.layers.values()
    return array.npartitions > 1 and all(
        isinstance(layer, Blockwise) or len(layer) == 1 for layer in layers
    )


def wrap_computed_result(result: NDArray, original: Any) -> Any:
    """Return `result` as a Dask array with the chunks and the mask of `original`."""
    array = da.from_array(result, chunks=original.chunks)
    if isinstance(original._meta, np.ma.MaskedArray):
        return da.ma.masked_array(array, da.ma.getmaskarray(original))
    return array


def _split_length(length: int, core_length: int, halo: int) -> tuple[int, ...]:
    """Return the cores' lengths along an axis. Dask needs each to be at least as long as `halo`."""
    count, remainder = divmod(length, core_length)
    if count and 0 < remainder < halo:
        return (*[core_length] * (count - 1), core_length + remainder)
    return (*[core_length] * count, *[remainder] * bool(remainder))


def _resize_scale_maps(
    noise: NoiseModel, old_size: tuple[int, ...], new_size: tuple[int, int]
) -> NoiseModel:
    """Return `noise` with each scale map for frames of `old_size` stretched to `new_size`."""
    scale_map = noise.scale_map
    if isinstance(scale_map, NoiseScaleMap) and scale_map.size == old_size:
        scale_map = replace(scale_map, size=new_size)
    models = tuple(_resize_scale_maps(model, old_size, new_size) for model in noise.group_models)
    return replace(noise, scale_map=scale_map, group_models=models)
