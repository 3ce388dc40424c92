"""Detection of noise that frames share, which prediction from neighbours would cancel.

Interpolation, reconstruction and video codecs spread noise over adjacent frames, and a sensor's
fixed pattern is in every frame. The noise that a frame shows against a neighbour then grows with
their distance, up to what the frame shows alone. A specimen's grain is different: it cancels at
any distance, once the frames are aligned.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from denoise.core.axes import BANDS, DEPTH, Axis, is_temporal_axis
from denoise.noise.estimation.inference import FrameEstimator
from denoise.noise.estimation.neighbors import Neighborhood

PROBE_FRAME_COUNT, PROBE_WINDOW_COUNT = 2, 4
LAGS = (1, 2, 3, 4, 6, 10)
# Log variances within this distance count as equal. Leaving that much noise costs about 0.3 dB.
LOG_TOLERANCE = math.log(1.35)
SIGNIFICANT_ERROR_MULTIPLE = 3  # of the median error: two standard deviations


class FrameDependence(NamedTuple):
    """How the noise of a stack's frames is related."""

    neighborhood: Neighborhood  # the neighbours that share signal with a frame, but no noise
    correlation_lengths: tuple[Axis, ...] = ()  # see `NoiseModel`
    fixed_pattern_fraction: float = 0.0


class _Probe(NamedTuple):
    """A quick estimate of the noise against one neighbourhood."""

    log_variance: float
    is_white: bool
    median_error: float

    @property
    def margin(self) -> float:
        """The smallest significant difference from `log_variance`."""
        return max(LOG_TOLERANCE, SIGNIFICANT_ERROR_MULTIPLE * self.median_error)

    def is_below(self, other: _Probe) -> bool:
        """Return whether `other` shows more noise, by more than this probe's error explains."""
        return self.log_variance + self.margin < other.log_variance

    def is_more_certain(self, other: _Probe) -> bool:
        """Return whether this probe has less than half the error of `other`."""
        return 2 * self.median_error < other.median_error


def find_frame_dependence(
    estimator: FrameEstimator,
    axes: Sequence[Axis],
    frame_indices: Sequence[int],
    *,
    is_mosaic: bool,
) -> FrameDependence:
    """Compare the noise of some of `frame_indices` alone and against neighbours along `axes`.

    A mosaic's frames share no noise, unless a codec copies it. Motion changes their aliasing, which
    no neighbour predicts, so they are measured alone if that leaves much doubt, or if compressed.
    """
    if not axes or (is_mosaic and estimator.evidence.is_compressed):
        return FrameDependence(Neighborhood())
    positions = (np.arange(PROBE_FRAME_COUNT) + 0.5) * len(frame_indices) / PROBE_FRAME_COUNT
    probe_indices = sorted({frame_indices[int(position)] for position in positions})
    run_probe = functools.cache(functools.partial(_run_probe, estimator, probe_indices))
    analyze_axis = functools.partial(_analyze_axis, run_probe, estimator.evidence.is_compressed)
    neighborhoods = [
        Neighborhood(label, length, math.prod(inner for _, inner in axes[index + 1 :]))
        for index, (label, length) in enumerate(axes)
    ][-2:]
    # Repeats predict a frame better than slices do, whose anatomy differs.
    neighborhoods.sort(key=lambda other: (other.axis_label == DEPTH, other.axis_label != BANDS))
    if is_mosaic:
        alone, aligned = Neighborhood(), neighborhoods[0]._replace(is_aligned=True)
        near = run_probe(aligned)
        is_unpredictable = near.margin > LOG_TOLERANCE and run_probe(alone).is_more_certain(near)
        return FrameDependence(alone if is_unpredictable else aligned)
    best = analyze_axis(neighborhoods[0])
    for adjacent in neighborhoods[1:]:
        if run_probe(adjacent).is_below(run_probe(best.neighborhood)):
            lengths = best.correlation_lengths + analyze_axis(adjacent).correlation_lengths
            best = best._replace(correlation_lengths=lengths)
    return best


def _run_probe(
    estimator: FrameEstimator, frame_indices: Sequence[int], neighborhood: Neighborhood
) -> _Probe:
    estimates = estimator.estimate_frames(frame_indices, neighborhood, PROBE_WINDOW_COUNT)
    if not estimates:
        return _Probe(-math.inf, True, 0)
    log_variances = [
        np.average(estimate.compute_log_variances(white=False), weights=estimate.weights)
        for estimate in estimates
    ]
    white_logit = np.mean([estimate.white_logit for estimate in estimates])
    median_error = np.mean([estimate.median_error for estimate in estimates])
    return _Probe(float(np.mean(log_variances)), bool(white_logit > 0), float(median_error))


def _analyze_axis(
    run_probe: Callable[[Neighborhood], _Probe], is_compressed: bool, adjacent: Neighborhood
) -> FrameDependence:
    """Return the dependence along the axis of `adjacent`, the neighbourhood of lag 1."""
    is_temporal = is_temporal_axis(adjacent.axis_label)
    aligned = adjacent._replace(is_aligned=is_temporal)
    with_shift, without_shift = run_probe(aligned), run_probe(adjacent)
    # Doubt about a moving scene's residual lowers its estimate. Outside a codec, a higher estimate
    # after alignment may instead be a fixed pattern, which is measured below.
    is_more_certain = is_compressed and with_shift.is_more_certain(without_shift)
    if is_more_certain or with_shift.log_variance < without_shift.log_variance - LOG_TOLERANCE / 2:
        adjacent = aligned
    alone, near = run_probe(Neighborhood()), run_probe(adjacent)
    # Motion can leave a residual that is harder to judge than the frame itself.
    is_similar = near.log_variance > alone.log_variance - 2 * LOG_TOLERANCE
    if alone.is_white and is_similar and alone.is_more_certain(near):
        return FrameDependence(Neighborhood())
    # Noise that lasts over time keeps its spatial spectrum, unless a codec reshapes it.
    is_texture = is_temporal and near.is_white and not (alone.is_white or is_compressed)
    if is_texture or not near.is_below(alone):
        return FrameDependence(adjacent)
    candidates = [aligned._replace(lag=lag) for lag in LAGS if lag <= max(adjacent.length // 2, 1)]
    # A codec copies the noise of a still scene from frame to frame, for any distance.
    farthest = Neighborhood() if is_compressed else candidates[-1]
    if not near.is_below(run_probe(farthest)):
        return FrameDependence(adjacent)
    farthest = min(farthest, Neighborhood(), key=lambda other: run_probe(other).median_error)
    threshold = min(run_probe(farthest).log_variance, alone.log_variance) - LOG_TOLERANCE
    independent = next(
        (other for other in candidates if run_probe(other).log_variance > threshold), None
    )
    if independent is None:
        return FrameDependence(Neighborhood(), ((adjacent.axis_label, adjacent.length),))
    if run_probe(independent).log_variance > alone.log_variance + LOG_TOLERANCE:
        return FrameDependence(Neighborhood())  # the excess is signal that changes
    if independent.lag > 1:
        return FrameDependence(farthest, ((adjacent.axis_label, independent.lag),))
    # Alignment alone brought the noise back, so it stays in place while the scene moves.
    excess = run_probe(independent).log_variance - near.log_variance
    fraction = -math.expm1(-excess) if excess > LOG_TOLERANCE / 2 and not is_compressed else 0.0
    return FrameDependence(independent, fixed_pattern_fraction=fraction)
