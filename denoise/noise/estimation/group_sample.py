"""Selection of a channel group's frames and windows, and the network's estimates for them."""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from denoise.core.frame import Frame
from denoise.core.image import Image
from denoise.noise import banding
from denoise.noise.estimation.features import FrameEvidence
from denoise.noise.estimation.folding import MIN_FRAME_SIDE, fold_group
from denoise.noise.estimation.inference import FrameEstimator, FrameNoiseEstimate
from denoise.noise.estimation.jpeg_history import detect_quantizer_step
from denoise.noise.estimation.model_fitting import fit_noise_model
from denoise.noise.estimation.mosaics import MosaicEstimator
from denoise.noise.estimation.noiseless import find_typical_frame
from denoise.noise.estimation.screening import find_atypical_frames
from denoise.noise.estimation.shared_noise import FrameDependence, find_frame_dependence
from denoise.noise.invalid_pixels import mask_invalid_pixels
from denoise.noise.model import NoiseModel

BASE_WINDOW_COUNT, MAX_WINDOW_COUNT = 48, 128  # for a small frame, and for a large one
PIXELS_PER_WINDOW = 50_000  # sets the window count between those limits
QUICK_WINDOW_COUNT = 4  # per frame if all frames are estimated, and to check specified noise
QUICK_LINE_COUNT = 128  # lines in which that check looks for banding
BASE_FRAME_COUNT = 8  # the minimum sampled from a stack, at BASE_WINDOW_COUNT windows or more
MAX_FRAME_COUNT = 32  # sampled from a stack, and estimated by one thread at a time
MAX_CACHED_SAMPLES = 1 << 22  # of the frames that are kept, since each may neighbour several
type Offsets = Literal["none", "weak", "all"]  # the row and column offsets that count as noise


class GroupSample(NamedTuple):
    """The estimates for some frames of a channel group, and the means to estimate others."""

    group: Image  # folded if it is thin
    estimates: list[FrameNoiseEstimate]
    frame_indices: list[int]  # of the sampled frames, some of which may have no estimate
    candidates: list[int]  # all frames except the atypical ones
    atypical_frames: dict[int, float]  # from `find_atypical_frames`
    typical_index: int
    estimator: FrameEstimator  # its frames have no banding
    dependence: FrameDependence
    banding_stds: tuple[float, float]
    fit_model: Callable[[list[FrameNoiseEstimate]], NoiseModel]


def sample_group(group: Image, window_count: int | None, offsets: Offsets) -> GroupSample | None:
    """Run the network on `window_count` windows of `group`; None if it has no noise."""
    evidence = FrameEvidence(group.is_compressed, group.quantizer_step)
    if min(group.plane_shape[:2]) < MIN_FRAME_SIDE:
        group, evidence, offsets = fold_group(group), FrameEvidence(is_folded=True), "none"
    is_quick = window_count == QUICK_WINDOW_COUNT
    atypical_frames = {} if is_quick else find_atypical_frames(group)
    candidates = np.delete(np.arange(group.plane_count), list(atypical_frames)).tolist()
    if (selection := find_typical_frame(group, candidates)) is None:
        return None
    typical_index, typical_frame, histogram = selection
    may_be_decoded_jpeg = not (evidence.is_compressed or evidence.is_folded or group.mosaic)
    if may_be_decoded_jpeg and (step := detect_quantizer_step(typical_frame)):
        evidence = FrameEvidence(is_compressed=True, quantizer_step=step)
    banding_stds = (0.0, 0.0)
    if offsets != "none":
        max_lines = QUICK_LINE_COUNT if is_quick else banding.MAX_LINE_COUNT
        banding_stds = banding.estimate_banding(
            typical_frame, group.mosaic, max_lines, destripe=offsets == "all"
        )

    @functools.lru_cache(max(MAX_CACHED_SAMPLES // math.prod(group.plane_shape), 2))
    def read_frame(index: int) -> Frame:
        is_typical = index == typical_index
        frame = typical_frame if is_typical else mask_invalid_pixels(group.read_frame(index))
        return banding.remove_banding(frame, banding_stds)

    frame_indices, frame_window_count = _select_frames(group, candidates, window_count)
    estimator = FrameEstimator(read_frame, evidence)
    if group.mosaic:
        estimator = MosaicEstimator(read_frame, evidence, group.mosaic)
    dependence = find_frame_dependence(
        estimator, group.plane_axes, frame_indices, is_mosaic=bool(group.mosaic)
    )
    estimates = estimator.estimate_frames(
        frame_indices, dependence.neighborhood, frame_window_count
    )
    if not estimates or np.mean([estimate.is_noiseless for estimate in estimates]) > 0.5:
        return None
    fit_model = functools.partial(
        fit_noise_model,
        histogram=histogram,
        group=group,
        typical_frame=read_frame(typical_index),
        is_folded=evidence.is_folded,
    )
    return GroupSample(
        group,
        estimates,
        frame_indices,
        candidates,
        atypical_frames,
        typical_index,
        estimator,
        dependence,
        banding_stds,
        fit_model,
    )


def _select_frames(
    group: Image, candidates: list[int], window_count: int | None
) -> tuple[list[int], int]:
    """Return the `candidates` to sample, and the number of windows in each."""
    area = math.prod(group.plane_shape[:2])
    window_count = window_count or min(
        max(BASE_WINDOW_COUNT, area // PIXELS_PER_WINDOW), MAX_WINDOW_COUNT
    )
    frame_count = min(
        len(candidates),
        max(BASE_FRAME_COUNT * window_count // BASE_WINDOW_COUNT, window_count * 4096 // area, 2),
        MAX_FRAME_COUNT,
    )
    frame_indices = [
        candidates[(2 * index + 1) * len(candidates) // (2 * frame_count)]
        for index in range(frame_count)
    ]
    return frame_indices, max(window_count // frame_count, QUICK_WINDOW_COUNT)
