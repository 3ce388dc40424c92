"""Denoising of one channel group in bounded memory, by chunks of frames and by tiles."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from threading import Event
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.frame import Frame
from denoise.core.tiling import Tile
from denoise.kernels.resources import get_available_memory
from denoise.kernels.scratch import release_thread_memory
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods import METHODS
from denoise.methods.interface import FittedDenoiser
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.pipeline import risk_probe
from denoise.pipeline.block import Block, BlockResult
from denoise.pipeline.block_errors import BlockErrors
from denoise.pipeline.fitting import fit_plan
from denoise.pipeline.measured_risk import MeasuredRiskEstimator
from denoise.pipeline.motion_guide import MotionGuide
from denoise.pipeline.partition import (
    MAX_JOINT_TILE_SAMPLES,
    Chunk,
    partition_chunk,
    partition_frames,
)
from denoise.pipeline.plan import DenoisePlan
from denoise.pipeline.planes import TransformResult
from denoise.pipeline.preprocess import InvalidPixelCounts, PreparedGroup
from denoise.pipeline.quantize import restore_saturated, store_tile
from denoise.pipeline.risk import TileRisk
from denoise.pipeline.selection import GroupSelection
from denoise.pipeline.spill import SpillBuffer
from denoise.pipeline.uncertainty import maps, sampling

# The tiles in flight; a stack has one fewer. Many threads raise that, if a quarter of the available
# memory allows each tile TILE_BYTES.
MAX_CONCURRENT_TILES, TILE_BYTES = 3, 200 << 20
MAX_BATCH_SAMPLES = 1 << 22  # small chunks are denoised concurrently, up to this total
VIDEO_MEMORY_DIVISOR = 8  # a video's planes share the memory with each other and with its codecs
MAX_IN_MEMORY_BYTES = 1 << 27  # a chunk's frames and results over all groups; more spill to disk


class RemoteExecutor(Protocol):
    """Denoises blocks on other machines, up to `slot_count` at a time."""

    slot_count: int

    def denoise_block(self, plan: DenoisePlan, block: Block) -> BlockResult: ...


class DenoisedFrame(NamedTuple):
    samples: NDArray  # (height, width, channels)
    fitted_denoiser: FittedDenoiser | None = None  # None if the frame was not denoised
    risks: Sequence[TileRisk] = ()  # for the whole chunk; set on its first frame only
    invalid_counts: InvalidPixelCounts = InvalidPixelCounts()
    joint_axes: frozenset[str] = frozenset()  # the axes along which frames were combined
    uncertainty: NDArray | None = None  # the standard error of `samples`, if requested


type _ChunkResult = tuple[SpillBuffer, list[DenoisedFrame]]


@dataclass(frozen=True, kw_only=True)
class GroupDenoiser:
    """Denoises the frames of one channel group.

    Each tile is converted to `encoding` immediately, so no float copy of a whole frame is needed.
    Pixels outside `prepared.window` are uninitialised.
    """

    prepared: PreparedGroup
    thread_pool: ThreadPool
    encoding: SampleEncoding
    estimate_risk: bool
    report_progress: Callable[[int], None]
    group_count: int = 1  # channel groups that are in memory concurrently
    remote: RemoteExecutor | None = None
    shared_plan: DenoisePlan | None = None  # see `fit_plan`
    estimate_uncertainty: bool = False
    motion_guide: MotionGuide | None = None
    selection: GroupSelection | None = None  # the samples whose risk is estimated; all by default
    measured: PreparedGroup | None = None  # with the measured noise, if it contradicts `prepared`

    def iter_frames(self) -> Iterator[DenoisedFrame]:
        """Yield the denoised frames in order, cross-fading where consecutive chunks overlap."""
        joint = (
            self.prepared.options.frames != "independent"
            and METHODS[self.prepared.options.method].supports_joint
        )
        chunks = partition_frames(self.prepared.group, joint=joint)
        overlap_frames: dict[int, DenoisedFrame] = {}
        next_starts = [chunk.frame_indices.start for chunk in chunks[1:]]
        with closing(self._iter_chunk_results(chunks)) as results:
            for chunk, next_start, (spill, denoised_frames) in zip(
                chunks, [*next_starts, math.inf], results, strict=True
            ):
                frame_indices = chunk.frame_indices
                previous_overlap, overlap_frames = overlap_frames, {}
                for frame_index, frame in zip(frame_indices, denoised_frames, strict=True):
                    frame = _copy_frame(frame) if spill.on_disk else frame
                    spill.release_pages()
                    if frame_index in previous_overlap:
                        # The number of frames along the inner axis.
                        stride = len(frame_indices) // chunk.axes[0][1]
                        step = (frame_index - frame_indices.start) // stride
                        weight = (step + 0.5) / (len(previous_overlap) // stride)
                        frame = self._crossfade_frames(previous_overlap[frame_index], frame, weight)
                    if frame_index < next_start:
                        yield frame
                    else:
                        overlap_frames[frame_index] = frame

    def _iter_chunk_results(self, chunks: list[Chunk]) -> Generator[_ChunkResult]:
        """Yield the result of each of `chunks`. Small ones are denoised in concurrent batches."""
        group, closed = self.prepared.group, Event()
        sample_count = len(chunks[0].frame_indices) * math.prod(group.plane_shape)
        remote_count = self.remote.slot_count * MAX_JOINT_TILE_SAMPLES // 2 if self.remote else 0
        batch_size = max(max(MAX_BATCH_SAMPLES, remote_count) // sample_count, 1)
        batches = list(batched(chunks, batch_size, strict=False))
        denoise_batch = partial(self.thread_pool.map, partial(self._denoise_chunk, closed=closed))
        # A video's next batch overlaps the encoding of this one. Its reader caches both, whereas
        # another format's might have to rewind for each plane that a writer copies.
        if not group.is_video:
            yield from chain.from_iterable(map(denoise_batch, batches))
            return
        with closing(self.thread_pool.map_with_prefetch(denoise_batch, batches, closed)) as results:
            yield from chain.from_iterable(results)

    def _crossfade_frames(
        self, previous: DenoisedFrame, current: DenoisedFrame, weight: float
    ) -> DenoisedFrame:
        uncertainty = current.uncertainty
        if uncertainty is not None and previous.uncertainty is not None:
            uncertainty = self._crossfade(previous.uncertainty, uncertainty, weight)
        samples = self._crossfade(previous.samples, current.samples, weight)
        return current._replace(samples=samples, uncertainty=uncertainty)

    def _crossfade(self, previous: NDArray, current: NDArray, weight: float) -> NDArray:
        """Interpolate linearly from `previous` at `weight` 0 to `current` at `weight` 1."""
        if current.dtype.kind != "f":
            dtype = np.promote_types(current.dtype, np.float32)
            return np.where(
                previous == current,
                current,
                np.rint(previous + dtype.type(weight) * (current - previous.astype(dtype))),
            ).astype(current.dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.where(previous == current, current, previous + weight * (current - previous))

    def _denoise_chunk(self, chunk: Chunk, closed: Event) -> _ChunkResult:
        """Denoise `chunk`, unless `closed` is set because its result is no longer needed."""
        frame_indices = chunk.frame_indices
        shape = (len(frame_indices), *self.prepared.group.plane_shape)
        byte_count = math.prod(shape) * (
            self.prepared.group.encoding.value_dtype.itemsize + self.encoding.dtype.itemsize
        )
        limit = MAX_IN_MEMORY_BYTES // (VIDEO_MEMORY_DIVISOR if self.prepared.group.is_video else 1)
        spill = SpillBuffer(
            on_disk=len(frame_indices) > 1 and byte_count * self.group_count > limit
        )
        frames, invalid_counts, guide_frames = self._read_chunk(chunk, spill)
        outputs = spill.allocate(shape, self.encoding.dtype)
        stds = spill.allocate(shape, np.dtype(np.float32)) if self.estimate_uncertainty else None
        plan = fit_plan(
            self.prepared,
            frames,
            frame_indices,
            self.thread_pool,
            shared_plan=self.shared_plan,
            on_frame_done=spill.release_pages,
        )
        risk_fractions = self._compute_risk_fractions(frames[0], chunk)
        measured_risk = self.measured and MeasuredRiskEstimator.fit_chunk(
            self.measured, frames, frame_indices, self.thread_pool
        )
        is_selected = None
        if self.selection and self.estimate_risk and not self.prepared.replication:
            is_selected = self.selection.read_uncropped(frame_indices, shape[1:3])

        def process_tile(tile: Tile) -> BlockResult:
            if closed.is_set():
                raise CancelledError
            noisy = NoisyPixels.from_frames(
                frames, frame_indices, tile.outer, self.prepared.noise, spill.release_pages
            )
            seed = (frame_indices[0] // len(frame_indices), tile.core[0].start, tile.core[1].start)
            block = Block(
                noisy,
                chunk.axes,
                tile.inner,
                chunk.core_frames,
                *risk_fractions,
                seed,
                self.estimate_uncertainty,
                selection=None if is_selected is None else is_selected[:, *tile.core],
            )
            if self.motion_guide and guide_frames:
                guide = np.array([frame[tile.outer] for frame in guide_frames])
                block = block._replace(motion_guide=self.motion_guide.normalize_frames(guide))
            if not plan:
                denoised_tile = self._copy_block(block)
            elif self.remote:
                denoised_tile = self.remote.denoise_block(plan, block)
            else:
                denoised_tile = plan.denoise_block(block, self.thread_pool)
            if measured_risk and (risk := denoised_tile.risk):
                risk = measured_risk.estimate_risk(risk, block, tile.core, denoised_tile.values)
                denoised_tile = denoised_tile._replace(risk=risk)
            if stds is not None and denoised_tile.uncertainty is not None:
                stds[:, *tile.core] = maps.finalize_std_map(
                    denoised_tile.uncertainty,
                    None if noisy.missing is None else block.crop_core(noisy.missing),
                    self.encoding.step if plan else None,
                )
            peak, is_mosaic = self.prepared.group.encoding.peak, bool(self.prepared.group.mosaic)
            for output, values, frame in zip(outputs, denoised_tile.values, frames, strict=True):
                channel_ranges, original = (
                    plan.channel_ranges if plan else [],
                    frame.pixels[tile.core],
                )
                restore_saturated(values, original, channel_ranges, peak, always=is_mosaic)
                store_tile(output[tile.core], values, frame, tile.core, self.encoding)
                spill.release_pages()
            self.report_progress(denoised_tile.values[chunk.core_frames, ..., 0].size)
            return denoised_tile._replace(values=np.empty(0), uncertainty=None)

        max_concurrency = self._choose_tile_concurrency(len(frame_indices))
        halo = METHODS[self.prepared.options.method].halo
        chunk_tiles = partition_chunk(
            (len(frame_indices), *frames[0].pixels.shape),
            halo,
            self.prepared.window,
            self.prepared.options.effort,
        )

        def process_and_release(tile: Tile) -> BlockResult:
            result = process_tile(tile)
            if spill.on_disk and tile in chunk_tiles[-max_concurrency:]:  # a thread's last
                release_thread_memory()
            return result

        denoised_tiles = self.thread_pool.map(
            process_and_release, chunk_tiles, max_concurrency=max_concurrency
        )
        outlier_counts = np.sum(
            [np.broadcast_to(tile.outlier_counts, len(frame_indices)) for tile in denoised_tiles], 0
        ).tolist()
        joint_axes = frozenset().union(*(tile.joint_axes for tile in denoised_tiles))
        first_frame, *other_frames = (
            DenoisedFrame(
                output,
                plan.fitted_denoiser if plan else None,
                (),
                counts._replace(outliers=outlier_count),
                joint_axes,
                None if stds is None else stds[index],
            )
            for index, (output, counts, outlier_count) in enumerate(
                zip(outputs, invalid_counts, outlier_counts, strict=True)
            )
        )
        return spill, [
            first_frame._replace(risks=[tile.risk for tile in denoised_tiles if tile.risk]),
            *other_frames,
        ]

    def _copy_block(self, block: Block) -> BlockResult:
        """Return the result of a block from which nothing is removed."""
        pixels = block.noisy.pixels
        errors = BlockErrors(block, TransformResult(pixels), self.prepared.noise)
        return BlockResult(
            block.crop_core(pixels).astype(np.result_type(pixels, np.float32)),
            errors.estimate_risk() if block.model_fraction else None,
            uncertainty=errors.estimate_uncertainty(self.thread_pool)
            if block.estimate_uncertainty
            else None,
        )

    def _choose_tile_concurrency(self, frame_count: int) -> int:
        if self.remote:
            return self.remote.slot_count
        min_count, max_count = MAX_CONCURRENT_TILES, self.thread_pool.thread_count
        if frame_count > 1:  # two threads share a tile well, which halves the memory
            min_count, max_count = min_count - 1, max_count // 2 + 1
        elif self.prepared.group.plane_count > 1:  # other frames are in flight too
            return min_count
        if max_count <= min_count:
            return min_count
        return max(min_count, min(max_count, get_available_memory() // 4 // TILE_BYTES))

    def _compute_risk_fractions(self, frame: Frame, chunk: Chunk) -> tuple[float, float]:
        """Return a `Block`'s `model_fraction` and `probe_fraction`."""
        if not self.estimate_risk:
            return 0, 0
        prepared = self.prepared
        frame_count = self.group_count * prepared.group.plane_count
        sample_count = frame_count * frame.pixels[prepared.window].size
        model_fraction = sampling.compute_sampled_fraction(sample_count)
        if self.selection or self.measured:  # Stein's estimate needs all pixels, and exact noise
            return model_fraction, 0
        return model_fraction, risk_probe.compute_probe_fraction(
            sample_count, prepared.noise, prepared.options.effort, is_joint=bool(chunk.axes)
        )

    def _read_chunk(
        self, chunk: Chunk, spill: SpillBuffer
    ) -> tuple[list[Frame], list[InvalidPixelCounts], list[NDArray]]:
        """Read and preprocess the frames of `chunk`, with the same channel count in each.

        The last list holds the frames of the motion guide, if there is one.
        """
        guide = self.motion_guide if chunk.axes else None
        frames, invalid_counts, guide_frames = [], [], []
        buffers: dict[str, NDArray] = {}

        def spill_array(name: str, index: int, array: NDArray) -> NDArray:
            key = f"{name} {array.dtype} {array.shape}"
            if key not in buffers:
                buffers[key] = spill.allocate((len(chunk.frame_indices), *array.shape), array.dtype)
            buffers[key][index] = array
            spill.release_pages()
            return buffers[key][index]

        def read_frame(frame_index: int) -> tuple[Frame, NDArray | None]:
            frame = self.prepared.group.read_frame(frame_index)
            # The guide is read now, while the decoder has the frame.
            return frame, guide.read_luma(frame_index) if guide else None

        def prepare_frame(
            item: tuple[Frame, NDArray | None],
        ) -> tuple[Frame, InvalidPixelCounts, NDArray | None]:
            frame, luma = item
            luma = guide.downsample_luma(luma) if guide and luma is not None else None
            return *self.prepared.prepare_frame(frame), luma

        # Frames are read in order, since a reader may not seek, and preprocessed in parallel.
        batch_size = max(MAX_BATCH_SAMPLES // math.prod(self.prepared.group.plane_shape), 1)
        prepared_frames = chain.from_iterable(
            self.thread_pool.map(prepare_frame, map(read_frame, frame_indices))
            for frame_indices in batched(chunk.frame_indices, batch_size, strict=False)
        )
        for index, (frame, counts, luma) in enumerate(prepared_frames):
            if spill.on_disk:
                masked = None if frame.masked is None else spill_array("mask", index, frame.masked)
                frame = Frame(spill_array("pixels", index, frame.pixels), masked)
            frames.append(frame)
            invalid_counts.append(counts)
            if luma is not None:
                guide_frames.append(spill_array("guide", index, luma) if spill.on_disk else luma)
        shape = max(frame.pixels.shape for frame in frames)
        return (
            [
                frame
                if frame.pixels.shape == shape
                else Frame(np.broadcast_to(frame.pixels, shape), frame.masked)
                for frame in frames
            ],
            invalid_counts,
            guide_frames,
        )


def _copy_frame(frame: DenoisedFrame) -> DenoisedFrame:
    uncertainty = None if frame.uncertainty is None else np.array(frame.uncertainty)
    return frame._replace(samples=np.array(frame.samples), uncertainty=uncertainty)
