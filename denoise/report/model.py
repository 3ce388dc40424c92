"""The result of one job as plain data, from which every report format is generated."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.options import Options
from denoise.noise.model import NoiseModel

type NoiseSource = Literal["stated", "measured", "added"]
type Status = Literal["done", "skipped", "failed"]


@dataclass(frozen=True, kw_only=True)
class NoiseSummary:
    """The noise used for one channel group of a file, such as one stain of a micrograph."""

    name: str  # "" if the file has only one
    source: NoiseSource
    model: NoiseModel
    median_intensity: float  # the median of the local intensities
    intensity_range: tuple[float, float]  # the minimum and maximum local intensity
    measured_model: NoiseModel | None = None  # set if a stated model was checked
    measured_over_stated: float | None = None  # the ratio of their standard deviations
    variance: float = 0.0  # the noise variance, averaged over the image
    low_counts: bool = False  # rounding to the file's sample type would degrade the result

    @property
    def std(self) -> float:
        """The noise standard deviation at the median intensity."""
        return float(self.model.std(self.median_intensity))

    @property
    def scale_map_range(self) -> tuple[float, float] | None:
        """The minimum and maximum of the noise scale map, or None without one."""
        scale_map = self.model.scale_map
        return None if scale_map is None else _compute_range(scale_map.get_preview())

    @property
    def frame_factor_range(self) -> tuple[float, float] | None:
        """The minimum and maximum per-frame factor on the std, or None without factors."""
        factors = self.model.frame_factors
        return None if factors is None else _compute_range(factors)

    @property
    def correlation(self) -> float:
        """The mean correlation of horizontal and vertical neighbours; of luma, for colour."""
        covariance = self.model.covariance[0]
        center = len(covariance) // 2
        if not center or not covariance[center, center]:
            return 0.0
        neighbor_sum = covariance[center, center + 1] + covariance[center + 1, center]
        return float(neighbor_sum / 2 / covariance[center, center])


def _compute_range(factors: NDArray) -> tuple[float, float]:
    return float(np.min(factors)), float(np.max(factors))


@dataclass(frozen=True, kw_only=True)
class Score:
    """PSNR in dB: exact against a clean image, or estimated, or withheld for a reason."""

    peak: float | None = None
    before: float | None = None
    after: float | None = None  # infinite if the result equals the reference
    before_estimate: float | None = None  # from the noise model alone
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    withheld_reason: str | None = None
    selected_estimate: float | None = None  # of the samples inside a mask alone
    rests_on_measured_noise: bool = False  # although a noise was stated
    is_sequence_mean: bool = False  # the estimate is of all files of a sequence


class PreviewFrame(NamedTuple):
    """One frame of a view, as WebP files by the names that `report/page.js` uses."""

    number: int  # the 1-based frame number that the page displays
    images: dict[str, bytes]


@dataclass(frozen=True, kw_only=True)
class View:
    """An upright picture of a channel group: a region at 100%, or all of it reduced."""

    caption: str
    width: int
    height: int
    frames: tuple[PreviewFrame, ...]  # all frames, or an evenly spaced subset
    bounds: tuple[float, ...]  # left, top, width and height, as fractions of the whole
    residual_span: float  # black and white in the residual are minus and plus this


@dataclass(frozen=True, kw_only=True)
class Preview:
    """The pictures of one channel group in the HTML report."""

    caption: str
    overview: View | None  # None if one crop is the whole image
    crops: tuple[View, ...]
    frame_count: int  # in the stack
    # The strengths at which the crops are denoised, of the components that the group has: "luma",
    # "chroma" or both. Empty if they are unknown.
    strengths: dict[str, float]
    tone_curve: str  # from values to brightness: "srgb", or a midtone gain, of which 1 is linear
    uncertainty_span: float | None  # the end of the uncertainty's colour scale; None without a map


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of denoising one file or array.

    Every key of the command's JSON is an attribute; docs/command-line.md lists them. `str(report)`
    is the command's text.

    Attributes
    ----------
    status : {"done", "skipped", "failed"}
        "skipped" means that the output existed already. A failure has its cause in `error`.
    psnr, psnr_estimate : float or None
        The result's PSNR in dB: exact if there was a reference, and otherwise estimated.
    noise_std : float or None
        The noise standard deviation at the median intensity, if there is one channel group.
    notes : tuple of str
        Changes of type, dropped metadata, warnings and advice.
    """

    input: str | None = None  # None for an array
    status: Status = "done"
    output: str | None = None
    error: str | None = None
    options: Options | None = None  # None unless the input was denoised
    seconds: float = 0.0
    noise_summaries: tuple[NoiseSummary, ...] = ()
    score: Score = Score()
    notes: tuple[str, ...] = ()
    flagged: int = 0  # samples that are saturated, dead or fill values
    outliers: int = 0
    joint_axes: str = ""  # the letters of the axes along which frames were denoised jointly
    is_series: bool = False  # it was projected along its repeats, instead of `options.method`
    previews: tuple[Preview, ...] = field(default=(), repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as the command's JSON object."""
        from denoise.report.records import make_record

        return make_record(self)

    def to_json(self) -> str:
        """Return `to_dict()` as one line of strict ASCII JSON."""
        return json.dumps(self.to_dict(), allow_nan=False)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in (record := self.to_dict()):
            return record[name]
        raise AttributeError(f"'Report' object has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self.to_dict()})

    def __str__(self) -> str:
        from denoise.report.text import format_report

        return format_report(self)
