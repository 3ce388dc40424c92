"""Re-encode a lossy output that is larger than its input, with a coarser quantizer.

Frames are denoised only once, so each attempt encodes the first, visually lossless, output again.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from math import inf, log2, log10, prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from denoise.io.formats.video import muxing, planes
from denoise.io.formats.video.decoding import decode_frames, open_video
from denoise.io.formats.video.encoders import QUANTIZER_SCALES, EncoderSettings, QuantizerScale
from denoise.io.formats.video.native import NativeVideo
from denoise.io.model import WriteOptions
from denoise.io.scratch import create_scratch_file

MIN_PSNR = 38.0  # in dB against the first output; the size limit yields to this
# An input that needs a coarser encoding has coarser artefacts itself, which mask the loss. So this
# PSNR is accepted too, but only if the result then fits.
MIN_FITTING_PSNR = 34.0
DB_PER_HALVING = 4.0  # the approximate loss of PSNR when the size halves
MAX_THOROUGH_PIXELS = 10**7  # over all frames; a longer video keeps the first encoding's preset
YCBCR_FORMAT = "yuv444p"
TOLERANCE = 0.25  # in halvings: the search ends at 84% of the input's size or more


class _Attempt(NamedTuple):
    """One encoding. `excess` is in halvings of the size: positive if the file is too large."""

    quantizer: int
    excess: float
    psnr: float = inf
    path: Path | None = None


def limit_size(
    file: BinaryIO, native: NativeVideo, settings: EncoderSettings, options: WriteOptions
) -> None:
    """Replace the video in `file`, encoded with `settings`, if it is larger than the input."""
    first_path, max_size = Path(file.name), native.source.path.stat().st_size
    if settings.quantizer is None or first_path.stat().st_size <= max_size:
        return
    first = _Attempt(settings.quantizer, log2(first_path.stat().st_size / max_size))
    pixel_count = len(native.frames) * prod(native.size)
    settings = replace(settings, is_thorough=pixel_count <= MAX_THOROUGH_PIXELS)
    # Codecs such as Cinepak decode to RGB, whose planes repeat each other's detail.
    if should_convert := settings.name == "libx264rgb" and native.codec_name != "h264":
        settings = replace(settings, name="libx264", pixel_format=YCBCR_FORMAT)
    scale = QUANTIZER_SCALES[settings.name]
    with ExitStack() as resources:

        @cache
        def encode_attempt(quantizer: int) -> _Attempt:
            path = resources.enter_context(create_scratch_file())
            with path.open("w+b") as attempt_file:
                attempt_settings = replace(settings, quantizer=quantizer)
                frames = _iter_frames(first_path, options.thread_count)
                frames = map(_convert_to_ycbcr, frames) if should_convert else frames
                muxing.write_container(attempt_file, frames, native, attempt_settings, options)
            psnr = _measure_psnr(path, first_path, native.working_format, options.thread_count)
            return _Attempt(quantizer, log2(path.stat().st_size / max_size), psnr, path)

        best = _search_quantizer(encode_attempt, first, scale, MIN_PSNR)
        if best.excess > 0 and best.psnr - DB_PER_HALVING * best.excess > MIN_FITTING_PSNR:
            # A search may end this far above its minimum, before the file fits.
            search_psnr = MIN_FITTING_PSNR - TOLERANCE * DB_PER_HALVING
            smaller = _search_quantizer(encode_attempt, best, scale, search_psnr)
            best = smaller if smaller.excess <= 0 and smaller.psnr >= MIN_FITTING_PSNR else best
        best_path = best.path
        # Missing the limit must at least save space, which it doesn't if headers dominate the size.
        useful_size = max(max_size, first_path.stat().st_size / 2**TOLERANCE)
        if best_path and best_path.stat().st_size <= useful_size:
            file.seek(0)
            file.truncate()
            with best_path.open("rb") as best_file:
                shutil.copyfileobj(best_file, file)


def _search_quantizer(
    encode_attempt: Callable[[int], _Attempt],
    start: _Attempt,
    scale: QuantizerScale,
    min_psnr: float,
) -> _Attempt:
    """Return an attempt after `start` that just fits, or else the smallest with `min_psnr`."""
    attempts = {start.quantizer: start}
    # The result is bracketed by `finer` and `coarser`, whose excess also counts the spare PSNR.
    finer, coarser = start, _Attempt(scale.maximum + 1, -inf, psnr=0)
    while coarser.quantizer - finer.quantizer > 1 and coarser.excess < -TOLERANCE:
        quantizer = _interpolate(finer, coarser, scale.steps_per_halving)
        attempt = attempts[quantizer] = encode_attempt(quantizer)
        psnr_excess = (attempt.psnr - min_psnr) / DB_PER_HALVING - TOLERANCE
        attempt = attempt._replace(excess=min(attempt.excess, psnr_excess))
        finer, coarser = (attempt, coarser) if attempt.excess > 0 else (finer, attempt)
    return attempts[(coarser if coarser.psnr >= min_psnr else finer).quantizer]


def _interpolate(finer: _Attempt, coarser: _Attempt, steps_per_halving: float) -> int:
    """Return the quantizer strictly between two attempts that should be within the tolerance."""
    if coarser.path:
        steps_per_halving = (coarser.quantizer - finer.quantizer) / (finer.excess - coarser.excess)
    step_count = round((finer.excess + TOLERANCE / 2) * steps_per_halving)
    return min(finer.quantizer + max(step_count, 1), coarser.quantizer - 1)


def _convert_to_ycbcr(frame: Any) -> Any:
    return frame.reformat(format=YCBCR_FORMAT, dst_colorspace="ITU601", dst_color_range="MPEG")


def _iter_frames(path: Path, thread_count: int) -> Iterator[Any]:
    with path.open("rb") as file:
        container, stream = open_video(file, thread_count)
        with container:
            yield from decode_frames(container, stream)


def _measure_psnr(
    path: Path, reference_path: Path, working_format: Any, thread_count: int
) -> float:
    """Return the PSNR in dB over all samples of two videos."""
    squared_error, sample_count = 0.0, 0
    videos = (_iter_frames(video_path, thread_count) for video_path in (path, reference_path))
    for frames in zip(*videos, strict=True):
        views = (planes.get_plane_views(frame, working_format) for frame in frames)
        for plane, reference_plane in zip(*views, strict=True):
            errors = np.subtract(plane, reference_plane, dtype=np.float32)
            squared_error += float(np.vecdot(errors, errors).sum())
            sample_count += plane.size
    peak = 2 ** working_format.components[0].bits - 1
    return 10 * log10(peak**2 * sample_count / squared_error) if squared_error else inf
