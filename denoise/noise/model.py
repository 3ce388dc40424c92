"""The noise model g = f + h(f)·ε (Hirakawa, eq. 1), where ε may be spatially correlated.

g is the noisy pixel, f its true intensity, h the noise curve and ε the normalised noise.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoise.core.errors import DenoiseError, UsageError
from denoise.core.tiling import Window
from denoise.noise.scale_map import NoiseScaleMap, SigmaMap

HIGH_UNCERTAINTY = 0.09  # a `NoiseModel.uncertainty` above which the report warns
# Accepted range of measured / stated noise std. Texture inflates the measurement, so the upper
# tolerance is wider.
MIN_NOISE_RATIO, MAX_NOISE_RATIO = 0.7, 1.5
# h(f): standard deviation at intensity f
type NoiseCurve = Callable[[NDArray[np.float64]], ArrayLike]


@dataclass(frozen=True)
class ParametricNoiseCurve:
    """The curve h(f)² = sigma² + gain·(f − offset) + (speckle·f)², in the image's units.

    Attributes
    ----------
    sigma : float
        Standard deviation of the signal-independent noise.
    gain : float
        Image units per electron.
    offset : float
        Intensity at zero photons. Below it, the `gain` term is 0.
    speckle : float
        Standard deviation of the multiplicative noise, relative to the intensity.
    """

    sigma: float = 0.0
    gain: float = 0.0
    offset: float = 0.0
    speckle: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not math.isfinite(value):
                raise UsageError(f"`{name}` is {value}; give a finite number")
            if value < 0 and name != "offset":
                raise UsageError(f"`{name}` is {value:g}; give 0 or more")

    def __call__(self, intensity: NDArray[np.float64]) -> NDArray[np.float64]:
        if not self.gain:
            return self.compute_gaussian_std(intensity)
        shot_std = math.sqrt(self.gain) * np.sqrt(np.maximum(intensity - self.offset, 0))
        return np.hypot(self.compute_gaussian_std(intensity), shot_std)

    def scale(self, factor: float) -> ParametricNoiseCurve:
        """Return the curve with its standard deviations multiplied by `factor`."""
        return ParametricNoiseCurve(
            self.sigma * factor, self.gain * factor**2, self.offset, self.speckle * factor
        )

    def compute_gaussian_std(self, intensity: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the standard deviation of the `sigma` and `speckle` terms, without shot noise."""
        if self.speckle:
            return np.hypot(self.sigma, self.speckle * intensity)
        return np.full(np.shape(intensity), self.sigma)


@dataclass(frozen=True, eq=False)
class TabulatedNoiseCurve:
    """A noise curve that interpolates `stds` at `intensities`, and is constant beyond its ends."""

    intensities: NDArray[np.float64]
    stds: NDArray[np.float64]

    def __call__(self, intensity: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.interp(intensity, self.intensities, self.stds)

    def scale(self, factor: float) -> TabulatedNoiseCurve:
        return replace(self, stds=self.stds * factor)


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The noise of an image: its strength by intensity, position and frame, and its correlation.

    `estimate_noise` returns a `NoiseModel`, and `denoise` accepts one as `noise`.

    Attributes
    ----------
    curves : tuple of callable
        The standard deviation h as a function of intensity, in the image's units: one curve per
        channel, or one for all channels.
    covariance : ndarray, shape (planes, S, S)
        Spatial autocovariance of ε, with S odd and lag 0 at the centre. There is one plane per
        channel (for colour, per row of `OPPONENT_BASIS`: luma and two chromas), or one for all.
        S is 1 for white noise.
    uncertainty : float or None
        Relative standard error of `std` for an estimated model; None if the user specified it.
    terms : ParametricNoiseCurve or None
        `sigma`, `gain`, `offset` and `speckle`, if one set of them describes every channel.
    scale_map : NoiseScaleMap, SigmaMap or None
        A factor on h at each position in the frame.
    frame_factors : ndarray, shape (frames,), or None
        A factor on h for each frame.
    banding_stds : tuple of float
        Standard deviations of the row offsets and of the column offsets.
    correlation_lengths : tuple of (str, int)
        For each axis along which adjacent frames share noise, its letter and the distance in frames
        at which they no longer do.
    fixed_pattern_fraction : float
        The fraction of the variance that is the same in every frame while the scene moves.
    has_repeated_pixels : bool
        Whether the image was enlarged by pixel repetition. If so, the model describes the image
        before enlargement.
    group_models : tuple of NoiseModel
        The models that `from_channel_groups` combined, if any.
    """

    curves: tuple[NoiseCurve, ...]
    covariance: NDArray[np.float64] = dataclasses.field(default_factory=lambda: np.ones((1, 1, 1)))
    uncertainty: float | None = None
    scale_map: NoiseScaleMap | SigmaMap | None = None
    frame_factors: NDArray[np.float64] | None = None
    banding_stds: tuple[float, float] = (0.0, 0.0)
    has_repeated_pixels: bool = False
    group_models: tuple[NoiseModel, ...] = ()
    correlation_lengths: tuple[tuple[str, int], ...] = ()
    fixed_pattern_fraction: float = 0.0

    @classmethod
    def from_parameters(
        cls,
        *,
        sigma: float | None = None,
        gain: float | None = None,
        offset: float | None = None,
        speckle: float | None = None,
    ) -> NoiseModel | None:
        """Return a white noise model from the parameters of `ParametricNoiseCurve`.

        Parameters that are None count as 0. Return None if all of them are None.
        """
        if offset is not None and gain is None:
            raise UsageError("`offset` needs `gain`: it is the intensity at zero photons")
        terms = (sigma, gain, offset, speckle)
        if all(term is None for term in terms):
            return None
        if any(np.ndim(term) for term in terms if term is not None):
            raise UsageError(
                "gain, offset and speckle must be scalars, which apply to all channels"
            )
        return cls((ParametricNoiseCurve(*(float(term or 0) for term in terms)),))

    @classmethod
    def from_channel_groups(cls, group_models: Sequence[NoiseModel]) -> NoiseModel:
        """Combine the models of independent channel groups, each with one curve per channel."""
        covariance_size = max(model.covariance.shape[1] for model in group_models)
        planes = [
            np.pad(plane, (covariance_size - len(plane)) // 2)
            for model in group_models
            for plane in model.covariance
        ]
        curves = tuple(curve for model in group_models for curve in model.curves)
        uncertainty = max(model.uncertainty or 0 for model in group_models)
        return cls(curves, np.stack(planes), uncertainty, group_models=tuple(group_models))

    def select_channels(self, channels: range) -> NoiseModel:
        """Return the model of the given `channels`, with one curve per channel."""
        start = 0
        for model in self.group_models:
            if channels == range(start, start := start + len(model.curves)):
                return model
        planes = self.covariance[np.array(channels) % len(self.covariance)]
        return replace(
            self, curves=tuple(map(self.get_curve, channels)), covariance=planes, group_models=()
        )

    def match_shape(self, frame_count: int, frame_size: tuple[int, ...]) -> NoiseModel:
        """Return the model without a scale map or frame factors that belong to another shape."""
        scale_map, frame_factors = self.scale_map, self.frame_factors
        return replace(
            self,
            scale_map=scale_map if scale_map is not None and scale_map.size == frame_size else None,
            frame_factors=frame_factors
            if frame_factors is not None and len(frame_factors) == frame_count
            else None,
        )

    def compute_scale_factors(
        self, frame_index: int, window: Window, pixels: NDArray
    ) -> NDArray[np.float32] | None:
        """Return the factor on h for the `pixels` in `window` of a frame, or None if uniform.

        The result broadcasts to (height, width, channels). A `SigmaMap` scales only the `sigma`
        term, so its factor also depends on `pixels`.
        """
        if self.scale_map is None and self.frame_factors is None:
            return None
        factors = (
            np.ones((1, 1, 1), np.float32)
            if self.scale_map is None
            else self.scale_map.compute_window_factors(frame_index, window)
        )
        if (
            isinstance(self.scale_map, SigmaMap)
            and (terms := self.terms)
            and terms != ParametricNoiseCurve(terms.sigma)
        ):
            sigma_fraction = (terms.sigma / terms(np.nan_to_num(pixels, posinf=0, neginf=0))) ** 2
            factors = np.sqrt(1 + sigma_fraction * (factors**2 - 1)).astype(np.float32)
        return (
            factors
            if self.frame_factors is None
            else factors * np.float32(self.frame_factors[frame_index])
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as a noise profile, which `load_noise` and `--noise` read.

        Parameters
        ----------
        path : path
            The JSON file. An existing profile is replaced; any other file is refused.
        """
        from denoise.noise.profile import save_noise

        save_noise(self, path)

    def get_curve(self, channel: int) -> NoiseCurve:
        return self.curves[channel % len(self.curves)]

    def std(
        self, intensity: ArrayLike, channel: int | None = None, *, at: Sequence[ArrayLike] = ()
    ) -> NDArray[np.float64]:
        """Return the noise standard deviation at an intensity.

        Parameters
        ----------
        intensity : array_like
            Pixel values, in the image's units.
        channel : int, optional
            Channel index. By default, the result is the RMS over all channels.
        at : tuple of array_like, optional
            The position, as (row, column) or (frame, row, column). By default, the result is
            typical of the whole image.

        Returns
        -------
        ndarray
            Standard deviation in the image's units, with the broadcast shape of `intensity` and the
            entries of `at`.
        """
        if self.group_models and at:
            channel_sources = [
                (model, model_channel)
                for model in self.group_models
                for model_channel in range(len(model.curves))
            ]
            selected_sources = channel_sources if channel is None else [channel_sources[channel]]
            stds = [
                model.std(intensity, model_channel, at=at)
                for model, model_channel in selected_sources
            ]
        else:
            curves = self.curves if channel is None else (self.get_curve(channel),)
            stds = [evaluate_curve(curve, intensity) for curve in curves]
        std = np.hypot.reduce(stds, axis=0) / math.sqrt(len(stds))
        if at and self.scale_map is not None:
            std = std * self.scale_map.sample_at(*at[-2:])
        if len(at) > 2 and self.frame_factors is not None:
            std = std * self.frame_factors[np.asarray(at[0])]
        return std

    def compute_mean_variance(self, intensities: NDArray) -> float:
        """Return the mean noise variance, with banding, of an image with these `intensities`."""
        with np.errstate(over="ignore"):
            variance = np.mean(self.std(intensities) ** 2) * self.variances.mean()
        if isinstance(self.scale_map, NoiseScaleMap):
            variance *= np.mean(self.scale_map.grid**2)
        if self.frame_factors is not None:
            variance *= np.mean(self.frame_factors**2)
        return float(variance + np.sum(np.square(self.banding_stds)))

    @property
    def is_zero(self) -> bool:
        """Whether there is no noise."""
        return self.terms == ParametricNoiseCurve()

    @property
    def is_white_and_uniform(self) -> bool:
        """Whether the noise is white and depends only on intensity."""
        is_nonuniform = self.scale_map is not None or self.frame_factors is not None
        is_shared = bool(self.correlation_lengths or self.fixed_pattern_fraction)
        return self.covariance.shape[1] == 1 and not (
            is_nonuniform or is_shared or any(self.banding_stds) or self.has_repeated_pixels
        )

    @property
    def terms(self) -> ParametricNoiseCurve | None:
        """The parametric curve that describes every channel, if there is one.

        Returns
        -------
        ParametricNoiseCurve or None
            An object with `sigma`, `gain`, `offset` and `speckle`. None if the channels differ or
            the curve is not parametric.
        """
        first_curve = self.curves[0]
        is_shared = all(curve == first_curve for curve in self.curves)
        return first_curve if is_shared and isinstance(first_curve, ParametricNoiseCurve) else None

    @property
    def mean_correlation_area(self) -> float:
        """The correlation area over all planes, weighted by their squared variances."""
        areas = [
            compute_correlation_area(plane) * plane.max() ** 2
            for plane in self.covariance
            if plane.any()
        ]
        return float(sum(areas) / len(self.covariance) / self.variances.mean() ** 2)

    @property
    def variances(self) -> NDArray[np.float64]:
        """The variance of ε in each plane."""
        center = self.covariance.shape[1] // 2
        return self.covariance[:, center, center]


def evaluate_curve(curve: NoiseCurve, intensity: ArrayLike) -> NDArray[np.float64]:
    """Return h(`intensity`), and raise `DenoiseError` if it is negative or not finite.

    A negative intensity outside the domain of h, as for h = √f, gives 0.
    """
    intensity = np.asarray(intensity, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        std = np.asarray(curve(intensity), dtype=np.float64)
    if std.shape == intensity.shape and std.size and std.min() >= 0 and std.max() < np.inf:
        return std
    std = np.where((intensity < 0) & ~(std >= 0), 0, std)
    if not (is_valid := np.isfinite(std) & (std >= 0)).all():
        raise DenoiseError(
            f"the noise function gives {std[~is_valid][0]:g} at intensity "
            f"{intensity[~is_valid][0]:g}; it must return a finite standard deviation, 0 or more"
        )
    return std


def compute_correlation_area(covariance: NDArray) -> float:
    """Return how many correlated samples equal one independent sample in a mean of squares."""
    return float(np.sum(covariance**2) / covariance.max() ** 2)


def compute_power_spectrum(
    covariance: NDArray, row_frequencies: NDArray, column_frequencies: NDArray
) -> NDArray[np.float64]:
    """Return the power spectrum of an (S, S) autocovariance, as (rows, columns).

    `row_frequencies` and `column_frequencies` are 1-D arrays in radians per pixel.
    """
    lags = np.arange(len(covariance)) - len(covariance) // 2
    row_basis, column_basis = (
        np.exp(1j * np.outer(frequencies, lags))
        for frequencies in (row_frequencies, column_frequencies)
    )
    return np.maximum((row_basis @ covariance @ column_basis.T).real, 0)
