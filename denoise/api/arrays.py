"""The public functions for arrays."""

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoise.api.containers import Unwrapped, convert_unit, is_lazy, unwrap_array
from denoise.api.keywords import (
    ArrayKeywords,
    ProgressFunction,
    build_options,
    check_keywords,
    check_peak,
    check_type,
    resolve_hints,
    resolve_noise,
)
from denoise.api.layout import ArrayLayout, resolve_layout
from denoise.core.arrays import to_array
from denoise.core.axes import CHANNEL, COLOR
from denoise.core.errors import DenoiseError, DenoiseWarning, UsageError
from denoise.core.image import Image, NoiseMap
from denoise.core.options import AnalysisHints, Options
from denoise.core.progress import FractionTracker
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.estimation.screening import screen_stated_noise
from denoise.noise.model import NoiseCurve, NoiseModel
from denoise.pipeline.analysis import AnalyzedImage, analyze_image, combine_noise_models
from denoise.pipeline.runner import DenoiseTask, denoise_images, get_float_encoding
from denoise.pipeline.statistics import GroupStatistics
from denoise.report import builder, metrics, notes
from denoise.report.model import NoiseSource, Report
from denoise.report.summary import summarize_noise


@dataclass(frozen=True, eq=False)
class DenoiseResult:
    """What `denoise_with_report` returns. It unpacks as `image, report`.

    Attributes
    ----------
    image : array
        The result, as `denoise` returns it.
    report : Report
        The noise, the PSNR and the notes that the command would print.
    uncertainty : array or None
        If requested, the standard error of each sample of `image`: float32, in its shape and
        units. It is NaN for missing and invalid samples, and 0 for alpha.
    """

    image: Any
    report: Report
    uncertainty: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.image, self.report))


def denoise(
    image: ArrayLike,
    *,
    sigma: ArrayLike | None = None,
    gain: float | None = None,
    offset: float | None = None,
    speckle: float | None = None,
    noise: NoiseModel | NoiseCurve | None = None,
    noise_region: str | None = None,
    destripe: bool = False,
    method: str = Options.method,
    effort: str = Options.effort,
    strength: float = Options.strength,
    luma: float = Options.luma,
    chroma: float = Options.chroma,
    hot_pixels: bool = Options.hot_pixels,
    mask: ArrayLike | None = None,
    axes: str | None = None,
    channel_axis: int | None = None,
    frame_axis: int | None = None,
    colour: bool | None = None,
    mosaic: str | bool | None = None,
    frames: str = Options.frames,
    threads: int | None = None,
    pyramid: str = Options.pyramid,
    oracle: ArrayLike | None = None,
    transform: str = Options.transform,
    order: int | None = Options.order,
    progress: ProgressFunction | None = None,
) -> Any:
    """Remove the noise from an image.

    Parameters
    ----------
    image : array_like
        A NumPy or Dask array, masked or not, an xarray `DataArray`, or astropy's `Quantity`,
        `Masked` or `CCDData`. A last axis of length 3 is RGB, and of length 4 RGB and alpha, unless
        its pixels show separate channels. Any other extra axis must be named. NaN, infinite and
        masked samples are returned unchanged. Complex samples give a complex result, and their
        `sigma` is that of each part.
    sigma, gain, offset, speckle : float, optional
        The noise variance at pixel value f is sigma² + gain·(f − offset) + (speckle·f)², in the
        image's units. `sigma` may be an array with one value per pixel. If neither these nor
        `noise` is given, the noise is estimated from the image.
    noise : NoiseModel or callable, optional
        A model from `estimate_noise` or `load_noise`, or any function from pixel values to
        standard deviations.
    noise_region : str, optional
        A flat area, as "WxH+X+Y" in pixels, from which the noise's level and spectrum are taken.
    destripe : bool
        Remove row and column offsets even where they are much stronger than the pixel noise.
    method : {"patch", "priorfree", "ggd", "threshold", "sure", "map"}
        The estimator. "patch" is the cleanest; the others are the two papers' methods.
    effort : {"normal", "fast", "best"}
        The trade between time and quality, for "patch", "sure" and "map".
    strength, luma, chroma : float
        Up to 1, the fraction of the change that is applied; above 1, a factor on the noise
        standard deviation. `luma` and `chroma` multiply `strength` for brightness and for colour.
    hot_pixels : bool
        Repair isolated outliers too.
    mask : array_like, optional
        True or nonzero where `image` is denoised. Other pixels serve as context, and are returned
        exactly. It may lack the channel axis, the axis of repeats, or all but rows and columns.
    axes : str, optional
        One letter per axis: Y rows, X columns, T time, Z depth, E bands, C channels, S RGB.
    channel_axis, frame_axis : int, optional
        The index of the channel axis and of the frame axis, instead of `axes`.
    colour : bool, optional
        Whether the channels are RGB. By default, their number and their pixels decide.
    mosaic : str or bool, optional
        The colour filter pattern of an undemosaiced frame, such as "RGGB". By default it is
        detected; False turns detection off.
    frames : {"auto", "independent", "joint", "repeats"}
        Whether frames are denoised together. "repeats" projects a series, such as diffusion or
        functional MRI, along its repeats; "auto" does so if it recognises one.
    threads : int, optional
        All cores by default, or one per block of a Dask array.
    pyramid : {"steerable", "pyrtools"}
        The pyramid of the subband methods.
    oracle : array_like, optional
        The clean image, from which "threshold" then chooses its thresholds.
    transform : {"hadamard", "fourier"}
        The block transform of "sure" and "map".
    order : int, optional
        The Taylor order of the noise matrix in "map"; exact by default.
    progress : callable, optional
        Called from any thread with the completed fraction, from 0 to 1. Not used for a Dask array.

    Returns
    -------
    array
        Floats in the shape, units and container of `image`: float32, or float64 if the input has
        more digits. For a Dask array the noise is estimated at once, and the result is lazy.

    Raises
    ------
    DenoiseError
        If an argument has a wrong type or value.

    Warns
    -----
    DenoiseWarning
        If the stated noise contradicts the image, the estimate is zero or uncertain, or an
        option has no effect.

    Examples
    --------
    >>> noisy = 100 + 10 * np.random.default_rng(0).standard_normal((64, 64))
    >>> bool(denoise(noisy, sigma=10).std() < 1)
    True
    """
    keywords = dict(locals())
    call = _parse_call(keywords.pop("image"), keywords)
    with ThreadPool(threads) as thread_pool:
        analysis = call.analyze(thread_pool)
        for note in _generate_warnings(call, analysis, thread_pool):
            warnings.warn(note, DenoiseWarning, stacklevel=2)
        run = call.run(analysis, thread_pool)
    return call.wrap_result(run.result, run.uncertainty)


def denoise_with_report(
    image: ArrayLike,
    *,
    reference: ArrayLike | None = None,
    peak: float | None = None,
    estimate: bool = True,
    uncertainty: bool = False,
    **keywords: Unpack[ArrayKeywords],
) -> DenoiseResult:
    """Remove the noise from an image, and report on the noise and the result.

    Parameters
    ----------
    image : array_like
        As for `denoise`.
    reference : array_like, optional
        The clean image, for an exact PSNR. It never changes the result.
    peak : float, optional
        The PSNR's peak. By default it is the maximum of an unsigned dtype, and otherwise the range
        of the reference or the result.
    estimate : bool
        Estimate the result's PSNR if there is no `reference`.
    uncertainty : bool
        Estimate the standard error of each sample too. A Dask array is then computed at once.
    **keywords
        Any keyword of `denoise`.

    Returns
    -------
    DenoiseResult
        The `image` that `denoise` returns, and a `report`, whose `notes` replace its warnings. The
        PSNR of a lazy result is estimated from a sample, which the call denoises.
    """
    start_time = time.perf_counter()
    check_peak(peak)
    check_type("estimate", estimate, bool)
    check_type("uncertainty", uncertainty, bool)
    call = _parse_call(image, keywords, uncertainty=uncertainty)
    if call.is_lazy and reference is not None:
        raise UsageError("`reference` needs a computed result; call `compute()` on `image` first")
    references = [] if reference is None else [call.load_counterpart(reference, "reference")]
    no_estimate_reason = None if estimate else "`estimate=False` was given"
    with ThreadPool(keywords.get("threads")) as thread_pool:
        analyses = [call.analyze(thread_pool)]
        source = analyses[0].source
        peak = peak or metrics.get_declared_peak([source], references or [source])
        report = builder.start_report(
            analyses,
            [source.encoding],
            call.noise_source,
            thread_pool,
            peak=peak,
            no_estimate_reason=no_estimate_reason,
        )
        should_estimate = not (references or report.score.withheld_reason)
        measured_models = builder.list_measured_models(report)
        result, stds, statistics = call.run(
            analyses[0], thread_pool, estimate_risk=should_estimate, measured_models=measured_models
        )
    if references:
        denoised = call.layout.to_image(result)
        score = metrics.compute_exact_score(analyses, references, [denoised], peak)
        report = builder.add_score(report, score)
    elif should_estimate:
        estimator = metrics.ScoreEstimator.from_analyses(
            analyses, measured_models, [get_float_encoding(source)], call.options, peak
        )
        report = builder.add_score(report, estimator.estimate_score(statistics))
    # The counts of a lazy result's sample are not those of the array.
    counted_statistics = () if call.is_lazy else statistics
    report = builder.add_statistics(report, analyses, counted_statistics, call.options)
    report = replace(
        report, notes=report.notes + call.data.notes, seconds=time.perf_counter() - start_time
    )
    return DenoiseResult(
        call.wrap_result(result, stds), report, call.wrap_result(stds) if uncertainty else None
    )


def estimate_noise(
    image: ArrayLike,
    *,
    noise_region: str | None = None,
    destripe: bool = False,
    axes: str | None = None,
    channel_axis: int | None = None,
    frame_axis: int | None = None,
    colour: bool | None = None,
    mosaic: str | bool | None = None,
    threads: int | None = None,
) -> NoiseModel:
    """Estimate the noise of an image.

    Parameters
    ----------
    image, noise_region, destripe, axes, channel_axis, frame_axis, colour, mosaic, threads
        As for `denoise`. Of a Dask array, only a bounded sample is in memory at a time.

    Returns
    -------
    NoiseModel
        The model that `denoise` would estimate, for inspection, for saving, or as its `noise`.
    """
    keywords = dict(locals())
    call = _parse_call(keywords.pop("image"), keywords)
    call = replace(call, data=call.data._replace(sigmas=None))
    with ThreadPool(threads) as thread_pool:
        analysis = call.analyze(thread_pool)
    if call.is_lazy:
        return call.open_lazy().get_full_noise(analysis)
    return combine_noise_models([analysis])


class _ArrayRun(NamedTuple):
    """The arrays of a finished call, without their container."""

    result: Any
    uncertainty: NDArray | None = None
    statistics: Sequence[GroupStatistics] = ()  # of a lazy result, those of a sample, if any


@dataclass(frozen=True, kw_only=True)
class _ArrayCall:
    """The validated arguments of a call."""

    data: Unwrapped
    layout: ArrayLayout
    options: Options
    noise: NoiseModel | None
    sigma_array: Any  # σ per pixel, or None
    selection: Any  # where to denoise, in the image's shape, or None
    hints: AnalysisHints
    keywords: Mapping[str, Any]
    estimate_uncertainty: bool = False

    @property
    def is_lazy(self) -> bool:
        """Whether the result is computed block by block, which some options prevent."""
        array = self.data.array
        needs_whole_array = (
            self.options.oracle or self.estimate_uncertainty or array.dtype.kind == "c"
        )
        return is_lazy(array) and not (needs_whole_array or self.layout.reshaping_axes)

    @property
    def noise_source(self) -> NoiseSource:
        return "stated" if self.noise else "measured"

    def open_lazy(self) -> Any:
        from denoise.api.lazy import LazyImage

        return LazyImage(self.data.array, self.layout, self.sigma_array)

    def analyze(self, thread_pool: ThreadPool) -> AnalyzedImage:
        """Analyse the image, or a bounded sample of a lazy one."""
        if self.is_lazy:
            lazy_image = self.open_lazy()
            return lazy_image.analyze_sample(self.noise, self.hints, thread_pool, self.selection)
        array, sigma_map = _compute_array(self.data.array), None
        if self.sigma_array is not None:
            sigma = _compute_array(self.sigma_array) * (1 + 1j if array.dtype.kind == "c" else 1)
            sigma_map = self.layout.to_sigma_map(sigma, array.shape)
        image = self.layout.to_image(array)
        if self.data.sigmas is not None and not image.is_complex:
            noise_map = NoiseMap(self.layout.to_image(self.data.sigmas), "the uncertainty")
            image = replace(image, noise_map=noise_map)
        analysis = analyze_image(image, self.noise, thread_pool, sigma_map, self.hints)
        if self.selection is None:
            return analysis
        return replace(analysis, read_selection=self.layout.to_image(self.selection).read)

    def run(
        self,
        analysis: AnalyzedImage,
        thread_pool: ThreadPool,
        *,
        estimate_risk: bool = False,
        measured_models: Sequence[NoiseModel | None] = (),
    ) -> _ArrayRun:
        if self.is_lazy:
            threads = self.keywords.get("threads") or 1
            lazy_image = self.open_lazy()
            denoiser = lazy_image.fit_denoiser(
                analysis, self.noise, self.options, thread_pool, threads
            )
            result, sample_statistics = lazy_image.denoise(denoiser, analysis), []
            if estimate_risk:
                sample_statistics = lazy_image.sample_statistics(
                    denoiser, measured_models, self.selection, thread_pool
                )
            if self.selection is not None:
                result = lazy_image.restore_unselected(result, self.selection)
            return _ArrayRun(result, statistics=sample_statistics)
        oracle, progress = self.keywords.get("oracle"), self.keywords.get("progress")
        clean = None if oracle is None else self.load_counterpart(oracle, "oracle")
        tracker = FractionTracker([1], progress)
        (result, uncertainty), statistics = denoise_images(
            [DenoiseTask(analysis, clean=clean)],
            self.options,
            thread_pool,
            lambda images: self._collect_arrays(images[0]),
            estimate_risk=estimate_risk,
            measured_models=measured_models,
            estimate_uncertainty=self.estimate_uncertainty,
            on_progress=lambda fraction: tracker.advance(0, fraction),
        )
        tracker.advance(0, 1)
        return _ArrayRun(result, uncertainty, statistics)

    def _collect_arrays(self, image: Image) -> tuple[NDArray, NDArray | None]:
        """Return the samples of the denoised `image`, and those of any uncertainty."""
        letters, shape = self.layout.letters, self.data.array.shape
        result = to_array(image, letters, shape)
        if (uncertainty := image.uncertainty) is None:
            return result, None

        def read_plane(plane_index: int) -> NDArray:
            plane = uncertainty.read(plane_index)
            if uncertainty.alpha_index is not None:
                plane[..., uncertainty.alpha_index] = 0
            return plane

        return result, to_array(replace(uncertainty, read=read_plane), letters, shape)

    def load_counterpart(self, value: Any, name: str) -> Image:
        """Return the argument `name`, which is the clean version of the image."""
        array = unwrap_array(convert_unit(value, self.data.unit, name), name).array
        if array.shape != self.data.array.shape:
            raise DenoiseError(
                f"`image` has shape {self.data.array.shape} but `{name}` has shape {array.shape}"
            )
        if (array.dtype.kind == "c") != (self.data.array.dtype.kind == "c"):
            raise DenoiseError(f"`image` and `{name}` must both be complex, or neither")
        return self.layout.to_image(_compute_array(array))

    def wrap_result(self, result: Any, stds: NDArray | None = None) -> Any:
        array = self.data.array
        if is_lazy(array) and not self.is_lazy:
            from denoise.api.lazy import wrap_computed_result

            result = wrap_computed_result(result, array)
        elif isinstance(array, np.ma.MaskedArray):
            result = np.ma.array(result, mask=array.mask)
        wrapped = self.data.wrap(result)
        if self.data.set_uncertainty and stds is not None:
            self.data.set_uncertainty(wrapped, stds)
        return wrapped


def _parse_call(
    image: Any, keywords: Mapping[str, Any], *, uncertainty: bool = False
) -> _ArrayCall:
    data, keywords = unwrap_array(image, "image"), dict(keywords)
    for name in keywords.keys() & {"sigma", "gain", "offset"}:
        unit = data.unit
        if unit and name == "gain":
            from astropy.units import electron

            unit = unit / electron
        keywords[name] = convert_unit(keywords[name], unit, name)
    check_keywords(keywords, ArrayKeywords)
    sigma, sigma_array = keywords.get("sigma"), None
    if sigma is not None and (sigma := unwrap_array(sigma, "sigma").array).ndim:
        sigma, sigma_array = 0, sigma
    hints = resolve_hints(keywords)
    layout = resolve_layout(image, data.array.shape, keywords)
    if data.array.dtype.kind == "c":
        layout = layout._replace(letters=layout.letters.replace(COLOR, CHANNEL))
    if (selection := keywords.get("mask")) is not None:
        mask = _compute_array(unwrap_array(selection, "mask").array)
        selection = layout.broadcast_mask(mask, data.array.shape)
    hints = hints._replace(trust_channels=hints.trust_channels or layout.has_named_color)
    return _ArrayCall(
        data=data,
        options=build_options(keywords, oracle=keywords.get("oracle") is not None),
        noise=resolve_noise(keywords, sigma),
        layout=layout,
        sigma_array=sigma_array,
        selection=selection,
        hints=hints,
        keywords=keywords,
        estimate_uncertainty=uncertainty or data.set_uncertainty is not None,
    )


def _compute_array(array: Any) -> Any:
    return array.compute() if is_lazy(array) else array


def _generate_warnings(
    call: _ArrayCall, analysis: AnalyzedImage, thread_pool: ThreadPool
) -> Iterator[str]:
    """Yield the warnings that a report would hold, without the cost of building one."""
    for group, noise in zip(analysis.groups, analysis.noise_models, strict=True):
        if call.noise and not screen_stated_noise(group, noise):
            summary = summarize_noise(group, noise, "stated", thread_pool, always_estimate=True)
            yield from filter(None, [notes.describe_noise_mismatch(summary)])
    yield from notes.generate_noise_notes(analysis, call.noise_source)
    yield from notes.generate_option_notes(analysis.groups, call.options)
    yield from call.data.notes
