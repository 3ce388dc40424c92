"""The transform from a tile's pixels to the planes that a method denoises, and its inverse."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.color import OPPONENT_BASIS
from denoise.core.mosaic import compute_chroma_projector, get_pattern_period
from denoise.core.options import Options
from denoise.methods import METHODS
from denoise.methods.interface import MethodResult, PlaneNoise, Planes
from denoise.noise import outliers
from denoise.noise.clipping import ChannelRange
from denoise.noise.linear_light import LinearLightCorrection
from denoise.noise.model import NoiseCurve, NoiseModel, ParametricNoiseCurve, evaluate_curve
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.noise.stabilizer_selection import add_clipping_correction, create_stabilizer
from denoise.noise.stabilizers import LinearStabilizer, Stabilizer

MAX_POISSON_COUNT = 1e4  # photons; above this, Poisson noise is treated as Gaussian
MIN_PLANE_VARIANCE = 1e-4  # the estimated variance of a chroma plane may be 0
LOCAL_MEAN_WIDTH = 9  # side in pixels of the box filter, which is applied twice


class TransformResult(NamedTuple):
    values: NDArray  # the denoised pixels, as floats
    outlier_mask: NDArray | None = None
    joint_axes: frozenset[str] = frozenset()  # the axes along which frames were combined
    # The input and the estimate at full strength, both with gaps and outliers filled.
    filled_pair: tuple[NDArray, NDArray] | None = None


@dataclass(frozen=True)
class PlaneTransform:
    """Transforms pixels (frames, height, width, channels), in the input's units and dtype."""

    noise_model: NoiseModel
    stabilizers: Sequence[Stabilizer | None]  # None for a channel without noise
    mixing_matrix: NDArray  # (channels, channels): from stabilised channels to planes
    blend_matrix: NDArray | None  # (channels, channels): multiplies the change; None for identity
    plane_noise: tuple[PlaneNoise, ...]
    outlier_stabilizers: Sequence[Stabilizer | None] | None  # to unit noise, for outlier detection
    repair_outliers: bool  # replace outliers if true; otherwise preserve them
    mosaic_period: int  # 0 unless the channels are the sites of a mosaic
    linear_light: LinearLightCorrection | None  # None unless the noise precedes a tone curve

    def to_planes(self, tile: NoisyPixels) -> Planes:
        stabilized = self._stabilize_tile(tile)[1]
        return _mix_channels(self.mixing_matrix, equalize_noise(stabilized, tile.scale_factors))

    def apply_denoiser(
        self, method: Callable[[Planes], MethodResult], tile: NoisyPixels
    ) -> TransformResult:
        """Apply `method` to the planes of `tile`, and transform its result back to pixels."""
        values, stabilized, outlier_mask = self._stabilize_tile(tile)
        joint_axes, filled_pair = frozenset[str](), None
        if self.blend_matrix is not None and not self.blend_matrix.any():
            result = values.astype(np.result_type(tile.pixels, np.float32))
        else:
            result, joint_axes = self._denoise_stabilized(method, tile, values, stabilized)
            filled_pair = values, result
            if self.blend_matrix is not None:
                change = np.einsum("fyxc,cd->fyxd", result - values, self.blend_matrix)
                result = (values + change).astype(result.dtype)
        for restore_mask in (tile.missing, None if self.repair_outliers else outlier_mask):
            if restore_mask is not None:
                result = np.where(restore_mask, tile.pixels, result)
        return TransformResult(result, outlier_mask, joint_axes, filled_pair)

    def _denoise_stabilized(
        self,
        method: Callable[[Planes], MethodResult],
        tile: NoisyPixels,
        values: NDArray,
        stabilized: Planes,
    ) -> tuple[NDArray, frozenset[str]]:
        equalized = equalize_noise(stabilized, tile.scale_factors)
        estimate, joint_axes = method(_mix_channels(self.mixing_matrix, equalized))
        estimate = _mix_channels(np.linalg.inv(self.mixing_matrix), estimate)
        if tile.scale_factors is not None:
            estimate = stabilized + (estimate - equalized) * np.moveaxis(tile.scale_factors, 3, 1)
        result = np.empty(values.shape, np.result_type(tile.pixels, np.float32))
        for channel, channel_stabilizer in enumerate(self.stabilizers):
            channel_values, out = values[..., channel], result[..., channel]
            if channel_stabilizer is None:
                out[...] = channel_values
            else:
                channel_stabilizer.apply_inverse(
                    estimate[:, channel], stabilized[:, channel], channel_values, out
                )
        if self.linear_light:
            result += self.linear_light.compute_offsets(values, result)
        return result, joint_axes

    def _stabilize_tile(self, tile: NoisyPixels) -> tuple[NDArray, Planes, NDArray | None]:
        """Return the pixels with gaps and outliers filled, their planes, and the outlier mask."""
        values = tile.fill_missing(self.noise_model)
        stabilized = _stabilize_channels(self.stabilizers, values)
        if self.outlier_stabilizers is None:
            return values, stabilized, None
        reuse_stabilized = self.outlier_stabilizers is self.stabilizers
        unit_noise_planes = equalize_noise(
            stabilized
            if reuse_stabilized
            else _stabilize_channels(self.outlier_stabilizers, values),
            tile.scale_factors,
        )
        outlier_mask = outliers.find_outliers(
            unit_noise_planes,
            outliers.SENSITIVE_THRESHOLDS if self.repair_outliers else outliers.STRICT_THRESHOLDS,
        )
        if outlier_mask is not None and self.mosaic_period:
            outlier_mask = outliers.exclude_stars(
                outlier_mask, unit_noise_planes, self.mosaic_period
            )
        if outlier_mask is None:
            return values, stabilized, None
        outlier_mask = np.moveaxis(outlier_mask, 1, 3)
        values = NoisyPixels(values, outlier_mask, tile.scale_factors).fill_missing(
            self.noise_model
        )
        return values, _stabilize_channels(self.stabilizers, values), outlier_mask


def build_plane_transform(
    noise: NoiseModel,
    channel_ranges: Sequence[ChannelRange],
    options: Options,
    mosaic: str = "",
    linear_light: LinearLightCorrection | None = None,
) -> PlaneTransform | None:
    """Return the transform for these `channel_ranges`, or None if the output equals the input.

    A strength below 1 applies that fraction of the change, which leaves a natural grain. A strength
    above 1 multiplies the noise standard deviation that the method assumes.
    """
    basis = (
        OPPONENT_BASIS
        if len(channel_ranges) == len(OPPONENT_BASIS)
        else np.eye(len(channel_ranges))
    )
    # The projector onto the chroma subspace of the planes.
    chroma_projection = (
        compute_chroma_projector(mosaic) if mosaic else np.diag(np.arange(len(basis)) > 0)
    )
    strengths = options.strength * np.array([options.luma, options.chroma])[: len(basis)]

    def build_luma_chroma_matrix(gains: NDArray) -> NDArray:
        return gains[0] * np.eye(len(basis)) + (gains[-1] - gains[0]) * chroma_projection

    covariances = [noise.covariance[plane % len(noise.covariance)] for plane in range(len(basis))]
    channel_ranges = [
        channel_range._replace(has_correlated_noise=len(covariances[0]) > 1)
        for channel_range in channel_ranges
    ]
    if linear_light:  # it includes the bias of clipping, so the stabilisers must not remove that
        channel_ranges = [
            channel_range._replace(is_clipped_low=False, is_clipped_high=False)
            for channel_range in channel_ranges
        ]
    curves = [
        ParametricNoiseCurve() if channel_range.is_constant else noise.get_curve(channel)
        for channel, channel_range in enumerate(channel_ranges)
    ]
    stabilizers: list[Stabilizer | None] = list(
        map(functools.cache(create_stabilizer), curves, channel_ranges, strict=True)
    )
    # A filter that correlates the noise also blurs outliers, which then resemble image detail.
    outlier_stabilizers = stabilizers if options.hot_pixels or len(covariances[0]) == 1 else None
    if METHODS[options.method].needs_stabilization:
        stds, correlations = zip(*map(_normalize_covariance, covariances), strict=True)
        mixing_matrix = (
            build_luma_chroma_matrix(1 / np.maximum(strengths, 1)) @ basis / np.array(stds)[:, None]
        )
        plane_noise = tuple(map(PlaneNoise, correlations))
    else:
        std, correlation = _normalize_covariance(np.mean(covariances, axis=0))
        std_factor = std * max(options.strength, 1)
        pairs = [
            _build_linear_scaler(*pair, correlation, std_factor)
            for pair in zip(curves, channel_ranges, strict=True)
        ]
        stabilizers, plane_noise = [pair[0] for pair in pairs], tuple(pair[1] for pair in pairs)
        mixing_matrix = np.eye(len(basis))
    if not (strengths.any() or options.hot_pixels) or not any(stabilizers):
        return None
    blend_matrix = (
        basis.T @ build_luma_chroma_matrix(np.minimum(strengths, 1)) @ basis
        if strengths.min() < 1
        else None
    )
    return PlaneTransform(
        noise,
        stabilizers,
        mixing_matrix,
        blend_matrix,
        plane_noise,
        outlier_stabilizers,
        options.hot_pixels,
        get_pattern_period(mosaic),
        linear_light,
    )


def equalize_noise(planes: Planes, noise_scales: NDArray | None) -> Planes:
    """Return `planes` with spatially uniform noise.

    `noise_scales` (frames, height, width, channels) multiplies the noise standard deviation. Only
    the difference from the local mean is divided by it, or its pattern would appear in the image.
    """
    if noise_scales is None:
        return planes
    noise_scales = np.moveaxis(noise_scales, 3, 1)
    if noise_scales.shape[2:] == (1, 1):
        return planes / noise_scales
    from scipy import ndimage

    def compute_local_mean(values: NDArray) -> NDArray:
        first_pass = ndimage.uniform_filter(values, LOCAL_MEAN_WIDTH, axes=(2, 3))
        return ndimage.uniform_filter(first_pass, LOCAL_MEAN_WIDTH, axes=(2, 3))

    local_mean = compute_local_mean(planes / noise_scales) / compute_local_mean(1 / noise_scales)
    return (planes - local_mean) / noise_scales + local_mean / np.exp(np.log(noise_scales).mean())


def _normalize_covariance(covariance: NDArray) -> tuple[float, NDArray]:
    """Return the standard deviation and the autocorrelation of an autocovariance by lag."""
    variance = covariance[len(covariance) // 2, len(covariance) // 2]
    if variance < MIN_PLANE_VARIANCE:
        return MIN_PLANE_VARIANCE**0.5, np.ones((1, 1))
    return variance**0.5, covariance / variance


def _build_linear_scaler(
    curve: NoiseCurve, channel_range: ChannelRange, correlation: NDArray, std_factor: float
) -> tuple[Stabilizer | None, PlaneNoise]:
    """Return a linear map to photon counts or to σ near 1, and the noise in the mapped units."""
    stds = evaluate_curve(
        curve, [channel_range.typical, channel_range.minimum, channel_range.maximum]
    )
    if not stds.any():
        return None, PlaneNoise(correlation)
    is_photon_count = (
        isinstance(curve, ParametricNoiseCurve) and stds[0] < MAX_POISSON_COUNT**0.5 * curve.gain
    )
    if isinstance(curve, ParametricNoiseCurve) and is_photon_count:
        linear_map = LinearStabilizer(curve.offset, curve.gain)
    else:
        linear_map = LinearStabilizer(
            channel_range.typical, std_factor * float(stds[0] or stds.max())
        )

    def compute_std(intensity: NDArray) -> NDArray:
        values = linear_map.origin + linear_map.scale * np.asarray(intensity, dtype=np.float64)
        return evaluate_curve(curve, values) * (std_factor / linear_map.scale)

    return add_clipping_correction(curve, channel_range, linear_map), PlaneNoise(
        correlation, compute_std, is_photon_count
    )


def _stabilize_channels(stabilizers: Sequence[Stabilizer | None], pixels: NDArray) -> Planes:
    planes = [
        np.zeros(pixels.shape[:3], np.float32)
        if channel_stabilizer is None
        else channel_stabilizer.apply_forward(pixels[..., channel])
        for channel, channel_stabilizer in enumerate(stabilizers)
    ]
    return np.stack(planes, axis=1) if planes[1:] else planes[0][:, None]


def _mix_channels(matrix: NDArray, planes: Planes) -> Planes:
    """Multiply each pixel's channel vector by `matrix`."""
    if matrix.tolist() == np.eye(len(matrix)).tolist():
        return planes
    return (matrix.astype(np.float32) @ planes.reshape(*planes.shape[:2], -1)).reshape(planes.shape)
