"""Network inference on selected frames, which gives the noise variance of each block."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.noise.estimation import features, network, sampling
from denoise.noise.estimation.neighbors import Neighborhood, estimate_shift
from denoise.noise.estimation.spectrum import compute_autocovariances

WHITE_BOUND_TOLERANCE = 1.15  # covers the sampling error of the smallest patch eigenvalue
MAX_MISSING_FRACTION = 0.88  # emptier windows have too few patches for that bound
MAX_ERROR_MULTIPLE = 5  # of the median error, which a heavy-tailed error rarely exceeds
type FramePair = tuple[int, int]  # the estimated frame, and the frame that the windows come from


class FrameNoiseEstimate(NamedTuple):
    """The network's estimate for one frame. Variances and intensities are in the image's units."""

    frame_index: int
    intensities: NDArray[np.float64]  # (channels, blocks), for usable blocks only
    positions: NDArray[np.float64]  # (blocks, 2): centres, as fractions of height and width
    log_strengths: NDArray[np.float64]  # (blocks,): log variance; `spectrum` is relative to it
    log_detail_powers: NDArray[np.float64]  # (blocks,): robust power at high frequencies
    channel_log_ratios: NDArray[np.float64]  # (channels, blocks): relative log variance
    weights: NDArray[np.float64]  # (blocks,)
    spectrum: NDArray[np.float64]  # (bands,): log power of the noise that is worth removing
    likely_spectrum: NDArray[np.float64]  # (bands,): the best guess, without regard to harm
    log_shrinkage: float  # the part of their difference that is common to all bands
    white_logit: float  # log odds that the noise is white
    is_noiseless: bool  # there is probably no noise
    removable_fraction: float  # of the least predictable detail, which limits the gain
    median_error: float  # of the log variance
    minimum: float  # the lowest sample value
    channel_maxima: NDArray[np.float64]  # (channels,): the highest sample values
    frame_fractions: dict[int, float]  # by frame index: that frame's weight in `log_strengths`

    def compute_log_variances(self, *, white: bool) -> NDArray[np.float64]:
        """Return each block's log variance, over all frequencies and channels."""
        return self.log_strengths + self._integrate_spectrum(self.spectrum, white)

    def compute_log_caution(self, *, white: bool) -> float:
        """Return the log of the likely variance over the variance that is worth removing."""
        return self._integrate_spectrum(self.likely_spectrum, white) - self._integrate_spectrum(
            self.spectrum, white
        )

    def _integrate_spectrum(self, spectrum: NDArray, white: bool) -> float:
        covariances = compute_autocovariances(spectrum, len(self.intensities), white=white)
        return float(np.log(covariances.max(axis=(1, 2)).mean()))


@dataclass(frozen=True)
class FrameEstimator:
    """Runs the network on frames of one channel group."""

    read_frame: Callable[[int], Frame]
    evidence: features.FrameEvidence
    # In a still scene, aligned and unaligned neighbours give the same estimate.
    _estimates: dict[tuple, FrameNoiseEstimate | None] = field(default_factory=dict, init=False)

    def estimate_frames(
        self,
        frame_indices: Sequence[int],
        neighborhood: Neighborhood,
        window_count: int,
        *,
        shift_windows: bool = True,
    ) -> list[FrameNoiseEstimate]:
        """Return an estimate for each non-constant frame, from about `window_count` windows of it.

        If `shift_windows`, the windows are at different positions in each frame.
        """
        frame_size = self._get_size(self.read_frame(frame_indices[0]))
        select_corners = functools.cache(
            functools.partial(sampling.select_window_corners, frame_size, window_count)
        )
        corners = {
            index: select_corners(order * shift_windows)
            for order, index in enumerate(frame_indices)
        }
        neighbors = {index: neighborhood.list_neighbors(index) for index in frame_indices}
        pairs = [(index, other) for index in frame_indices for other in (index, *neighbors[index])]
        windows = self._read_windows({pair: corners[pair[0]] for pair in pairs})
        shifted_corners = {
            (index, other): corners[index] + shift
            for index, other in (pairs if neighborhood.is_aligned else ())
            if other != index
            and (shift := estimate_shift(windows[index, index], windows[index, other])).any()
        }
        windows |= self._read_windows(shifted_corners)
        estimates = []
        for index in frame_indices:
            indices = [index, *neighbors[index]]
            is_still = not any((index, other) in shifted_corners for other in indices)
            key = (*indices, is_still, corners[index].tobytes())
            if key not in self._estimates:
                pixels, *others = (windows[index, other] for other in indices)
                centers = corners[index][:, None] + features.compute_block_offsets()
                self._estimates[key] = self._estimate_windows(
                    indices, pixels, others, centers / frame_size
                )
            estimates.append(self._estimates[key])
        return list(filter(None, estimates))

    def _read_windows(self, corners: Mapping[FramePair, NDArray]) -> dict[FramePair, NDArray]:
        """Return the windows at `corners`. Each frame is read once, since decoding may be slow."""
        windows: dict[FramePair, NDArray] = {}
        for source_index, pairs in groupby(sorted(corners, key=itemgetter(1)), itemgetter(1)):
            frame = self.read_frame(source_index)
            windows |= {pair: self._extract_windows(frame, corners[pair]) for pair in pairs}
        return windows

    def _get_size(self, frame: Frame) -> tuple[int, ...]:
        return frame.pixels.shape[:2]

    def _extract_windows(self, frame: Frame, corners: NDArray) -> NDArray:
        return sampling.extract_windows(frame, corners)

    def _estimate_windows(
        self, indices: list[int], pixels: NDArray, neighbors: list[NDArray], positions: NDArray
    ) -> FrameNoiseEstimate | None:
        if not (windows := _normalize_frame(pixels, neighbors)):
            return None
        blocks = features.compute_block_features(windows, self.evidence)
        return run_inference(indices, windows, blocks, positions)


def _normalize_frame(
    pixels: NDArray, neighbors: list[NDArray]
) -> sampling.NormalizedWindows | None:
    """Normalise the windows, with blank channels filled and equal channels reduced to one."""
    if (is_blank := np.isnan(pixels).all(axis=(1, 2, 3))).any() and not is_blank.all():
        pixels = np.where(is_blank[:, None, None, None], np.nanmin(pixels), pixels)
    if all(np.array_equal(pixels[0], channel, equal_nan=True) for channel in pixels[1:]):
        pixels, neighbors = pixels[:1], [values[:1] for values in neighbors]
    return sampling.normalize_windows(pixels, neighbors)


def _compute_bound_correction(
    log_excess: float, median_error: float, blocks: features.BlockFeatures, values: NDArray
) -> float:
    """Return the change in log variance that keeps white noise within its classical bounds.

    `log_excess` is the log of the estimate over the bound, for a frame whose windows are `values`.
    """
    tolerance = np.log(WHITE_BOUND_TOLERANCE)
    if log_excess > 0:  # the estimate is of the noise before clipping, which loosens the bound
        clipped_fraction = np.mean((values == values.min()) | (values == values.max()))
        return min(tolerance - 3 * np.log(max(1 - clipped_fraction, 1e-3)) - log_excess, 0)
    # If half of the eigenvalues are equal, the bound is exact, unless the scene itself is white.
    # The network is left to rule that out, by a larger disagreement than its error explains.
    bounds, _, medians = blocks.features[
        network.WHITE_BOUND_INDEX : network.POWER_FEATURE_COUNT, blocks.usable
    ]
    is_exact = np.median(medians - bounds) < tolerance
    is_explained = tolerance < -log_excess < MAX_ERROR_MULTIPLE * median_error
    return -log_excess if is_exact and is_explained else 0


def _compute_removable_fraction(
    blocks: features.BlockFeatures, log_strengths: NDArray, spectrum: NDArray
) -> float:
    """Return the noise's mean share of each usable block's lowest power, in its strongest band."""
    log_floors = blocks.features[[network.WHITE_BOUND_INDEX, features.QUIET_POWER_INDEX]].min(0)
    bands = slice(features.LUMA_BAND_COUNT if len(blocks.intensities) == 1 else None)
    log_ratios = (
        log_strengths + spectrum[bands].max() - (log_floors + blocks.log_power)[blocks.usable]
    )
    return float(np.exp(log_ratios.clip(None, 0)).mean())


def run_inference(
    frame_indices: list[int],
    windows: sampling.NormalizedWindows,
    blocks: features.BlockFeatures,
    positions: NDArray,
    *,
    is_filtered: bool = False,
) -> FrameNoiseEstimate | None:
    """Run the network on one frame, and convert its outputs to the image's units; None if blank.

    `frame_indices` are those of the frame and of its neighbours. `positions` is (windows, 16, 2).
    If `is_filtered`, some frequencies were removed, so patch eigenvalues don't bound the noise.
    """
    if not (usable := blocks.usable).any():
        return None
    positions = positions.reshape(-1, 2)
    inputs, reference_log_power = network.build_inputs(blocks, positions)
    batch = network.NetworkInputs(*(array[None] for array in inputs))
    batch_outputs = network.run_network(network.load_weights(), batch)
    outputs = network.NetworkOutputs(*(array[0].astype(float) for array in batch_outputs))
    log_strengths = outputs.strength[usable] + reference_log_power
    # Divide the variance among channels by their power in the rings that noise dominates.
    powers = blocks.channel_powers[:, 1:, usable] + features.POWER_EPSILON
    noise_powers = np.exp(log_strengths + features.compute_ring_means(outputs.spectrum)[:, None])
    ring_weights = (
        np.minimum(noise_powers / powers.mean(axis=0), 1) ** 3 * features.RING_SIZES[1:, None]
        + 1e-30
    )
    channel_ratios = np.average(
        powers / powers.mean(axis=0), axis=1, weights=np.broadcast_to(ring_weights, powers.shape)
    )
    log_excesses = network.compare_with_white_bound(batch, batch_outputs)[0]
    log_excess = float(np.median(log_excesses[: features.LUMA_BAND_COUNT]))
    median_error = float(np.exp(outputs.log_error))
    is_sparse = windows.missing is not None and windows.missing.mean() > MAX_MISSING_FRACTION
    if outputs.white_logit > 0 and not (is_sparse or is_filtered):
        log_strengths += _compute_bound_correction(log_excess, median_error, blocks, windows.values)
    frame_weights, log_scale = np.append(1, windows.coefficients**2), 2 * np.log(windows.scale)
    log_detail_powers = blocks.features[features.DETAIL_POWER_INDEX] + blocks.log_power
    return FrameNoiseEstimate(
        frame_index=frame_indices[0],
        intensities=windows.origin + windows.scale * blocks.intensities[:, usable].astype(float),
        positions=positions[usable],
        log_strengths=log_strengths + log_scale,
        log_detail_powers=log_detail_powers[usable] + log_scale,
        channel_log_ratios=np.log(channel_ratios),
        weights=np.exp(outputs.log_precision[usable].clip(-8, 8)),
        spectrum=network.apply_decisions(batch, batch_outputs)[0].astype(float),
        likely_spectrum=outputs.spectrum,
        log_shrinkage=float(outputs.log_shrinkage),
        white_logit=float(outputs.white_logit),
        is_noiseless=bool(outputs.noiseless_logit > 0),
        removable_fraction=_compute_removable_fraction(blocks, log_strengths, outputs.spectrum),
        median_error=median_error,
        minimum=windows.minimum,
        channel_maxima=windows.origin
        + windows.scale * windows.values.max(axis=(1, 2, 3)).astype(float),
        frame_fractions=dict(zip(frame_indices, frame_weights / frame_weights.sum(), strict=False)),
    )
