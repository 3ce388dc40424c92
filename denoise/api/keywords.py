"""The keywords of the public functions, and their validation. The command relies on it too."""

import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypedDict, get_type_hints

import numpy as np
from numpy.typing import ArrayLike

from denoise.core.axes import COLOR
from denoise.core.errors import UsageError
from denoise.core.mosaic import parse_pattern
from denoise.core.options import AnalysisHints, Options, SeriesMode
from denoise.core.tiling import parse_geometry
from denoise.methods import METHODS
from denoise.noise.model import NoiseCurve, NoiseModel
from denoise.noise.profile import load_noise

type PathArgument = str | os.PathLike[str]
type ProgressFunction = Callable[[float], object]  # receives the completed fraction, from 0 to 1


class CommonKeywords(TypedDict, total=False):
    """The keywords that apply to arrays and files alike; `denoise` documents them."""

    gain: float | None
    offset: float | None
    speckle: float | None
    noise_region: str | None
    destripe: bool
    method: str
    effort: str
    strength: float
    luma: float
    chroma: float
    hot_pixels: bool
    axes: str | None
    mosaic: str | bool | None
    frames: str
    threads: int | None
    pyramid: str
    transform: str
    order: int | None
    progress: ProgressFunction | None


class ArrayKeywords(CommonKeywords, total=False):
    """The keywords of `denoise`."""

    sigma: ArrayLike | None
    noise: NoiseModel | NoiseCurve | None
    channel_axis: int | None
    frame_axis: int | None
    colour: bool | None
    oracle: ArrayLike | None
    mask: ArrayLike | None


class FileKeywords(CommonKeywords, total=False):
    """The keywords of `denoise_file` and `denoise_files`, which documents them."""

    sigma: float | None
    noise: NoiseModel | NoiseCurve | PathArgument | None
    save_noise: PathArgument | None
    noise_map: PathArgument | None
    mask: PathArgument | None
    noise_only: bool
    oracle: bool
    crop: str | None
    frame_range: str | None
    dataset: str | None
    force: bool
    dtype: str | None
    quality: int | None
    allow_loss: bool
    reference: PathArgument | None
    add_noise: bool
    seed: int | None
    save_noisy: PathArgument | None
    peak: float | None
    estimate: bool
    residual: PathArgument | None
    uncertainty: PathArgument | None
    plot: PathArgument | None
    csv: PathArgument | None
    html: PathArgument | None
    recursive: bool
    skip_existing: bool
    measure_skipped: bool
    cluster: str | None
    format_message: Callable[[str], str] | None


def _is_number(value: object, kind: type = numbers.Real) -> bool:
    value = value[()] if isinstance(value, np.ndarray) else value
    return isinstance(value, kind) and not isinstance(value, bool)


# The test and the description of each type that a keyword's annotation may list.
_TYPE_CHECKS: dict[object, tuple[Callable[[Any], bool], str]] = {
    float: (_is_number, "a number"),
    int: (lambda value: _is_number(value, numbers.Integral), "an integer"),
    bool: (lambda value: isinstance(value, int | np.bool_) and value in (0, 1), "True or False"),
    str: (lambda value: isinstance(value, str), "a string"),
    PathArgument: (lambda value: isinstance(value, str | os.PathLike), "a path"),
    NoiseModel: (lambda value: isinstance(value, NoiseModel), "a NoiseModel"),
}
_CALLABLE_CHECK = (callable, "a function")
_KEYWORD_TYPES = {table: get_type_hints(table) for table in (ArrayKeywords, FileKeywords)}


def check_keywords(keywords: Mapping[str, Any], table: Any) -> None:
    """Raise `UsageError` unless each keyword has the type that the TypedDict `table` gives."""
    annotations = _KEYWORD_TYPES[table]
    for name, value in keywords.items():
        if name not in annotations:
            raise UsageError(f"{name!r} is not a keyword; choose from {', '.join(annotations)}")
        if table is not ArrayKeywords or name not in (
            "sigma",
            "oracle",
            "mask",
        ):  # checked as arrays
            check_type(name, value, annotations[name])


def check_type(name: str, value: object, annotation: Any) -> None:
    """Raise `UsageError` unless `value` has one of the types in `annotation`."""
    allowed_types = getattr(annotation, "__args__", (annotation,))
    if value is None and type(None) in allowed_types:
        return
    checks = [
        _TYPE_CHECKS.get(allowed_type, _CALLABLE_CHECK)
        for allowed_type in allowed_types
        if allowed_type is not type(None)
    ]
    if not any(is_valid(value) for is_valid, _ in checks):
        expected = " or ".join(description for _, description in checks)
        raise UsageError(f"`{name}` has type {type(value).__name__}; give {expected}")
    if isinstance(value, str) and not value:
        raise UsageError(f"`{name}` is empty")


def check_peak(peak: float | None) -> None:
    check_type("peak", peak, float | None)
    if peak is not None and not 0 < peak < np.inf:
        raise UsageError(f"`peak` is {peak:g}; give a finite number above 0")


def build_options(keywords: Mapping[str, Any], *, oracle: bool) -> Options:
    values = {**keywords, "oracle": oracle}
    names = values.keys() & {field.name for field in fields(Options)}
    return Options(**{name: values[name] for name in names})


def resolve_noise(keywords: Mapping[str, Any], sigma: float | None) -> NoiseModel | None:
    """Return the model that `noise`, or `sigma` and the other terms, state; None if none does."""
    terms = {name: keywords.get(name) for name in ("gain", "offset", "speckle")}
    parametric_model, noise = (
        NoiseModel.from_parameters(sigma=sigma, **terms),
        keywords.get("noise"),
    )
    if keywords.get("noise_region") and (parametric_model or noise is not None):
        raise UsageError("`noise_region` measures the noise, so it can't also be stated; drop one")
    if noise is None:
        return parametric_model
    if parametric_model:
        raise UsageError(
            "give either `noise`, or `sigma`, `gain`, `offset` and `speckle`, not both"
        )
    if isinstance(noise, str):
        return load_noise(noise)
    return noise if isinstance(noise, NoiseModel) else NoiseModel((noise,))


def resolve_hints(keywords: Mapping[str, Any]) -> AnalysisHints:
    mosaic, region = keywords.get("mosaic"), keywords.get("noise_region")
    detection = None if mosaic is None or mosaic else ""
    return AnalysisHints(
        mosaic=parse_pattern(mosaic) if isinstance(mosaic, str) else detection,
        noise_region=parse_geometry(region, "noise_region") if region else None,
        destripe=bool(keywords.get("destripe")),
        trust_channels=bool(keywords.get("colour"))
        or COLOR in (keywords.get("axes") or "").upper()
        or keywords.get("luma", 1) != keywords.get("chroma", 1),
        series=_resolve_series_mode(keywords),
    )


def _resolve_series_mode(keywords: Mapping[str, Any]) -> SeriesMode:
    """Return "never" if a keyword would have no effect on a series."""
    options = build_options(keywords, oracle=False)
    if options.frames == "repeats":
        return "always"
    needs_frames = options.hot_pixels or keywords.get("destripe") or keywords.get("noise_region")
    is_allowed = options.frames == "auto" and METHODS[options.method].supports_joint
    return "auto" if is_allowed and not needs_frames else "never"
