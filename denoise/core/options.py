"""Denoising options, validated in one place for the command line and the Python API."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from denoise.core.errors import UsageError
from denoise.methods import METHODS

if TYPE_CHECKING:  # `--help` must not import numpy
    from denoise.core.tiling import Window

OPTION_CHOICES = {
    "method": tuple(METHODS),
    "effort": ("fast", "normal", "best"),
    "frames": ("auto", "independent", "joint", "repeats"),
    "pyramid": ("steerable", "pyrtools"),
    "transform": ("hadamard", "fourier"),
}
MAX_STRENGTH = 100.0
MAX_ORDER = 16
type SeriesMode = Literal["auto", "always", "never"]


class AnalysisHints(NamedTuple):
    """What the user states about an image, other than its noise model."""

    mosaic: str | None = None  # a colour filter pattern, "" for none, or None to detect one
    noise_region: Window | None = None  # an area with noise and no detail
    destripe: bool = False  # row and column offsets are noise, however strong
    trust_channels: bool = False  # colour and alpha are as labelled, whatever the pixels show
    series: SeriesMode = "auto"  # whether a stack is projected along its repeats


NO_HINTS = AnalysisHints()


@dataclass(frozen=True, kw_only=True)
class Options:
    """All inputs that determine a result, other than the image and its noise model."""

    method: str = "patch"
    effort: str = "normal"
    strength: float = 1.0
    luma: float = 1.0
    chroma: float = 1.0
    hot_pixels: bool = False
    frames: str = "auto"
    pyramid: str = "steerable"
    oracle: bool = False  # choose thresholds with the clean image
    transform: str = "hadamard"
    order: int | None = None  # Taylor order of M(x); None is exact

    def __post_init__(self) -> None:
        for name, choices in OPTION_CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise UsageError(f"`{name}` is {value!r}; choose from {', '.join(choices)}")
        for name in ("strength", "luma", "chroma"):
            if not (math.isfinite(value := getattr(self, name)) and 0 <= value <= MAX_STRENGTH):
                raise UsageError(f"`{name}` is {value}; give a number from 0 to {MAX_STRENGTH:g}")
        if self.order is not None and self.order not in range(MAX_ORDER + 1):
            raise UsageError(f"`order` is {self.order}; give an integer from 0 to {MAX_ORDER}")
        if max(self.luma, self.chroma) > 1 and not METHODS[self.method].needs_stabilization:
            raise UsageError(
                f"{self.method} denoises channels separately, "
                "so `luma` and `chroma` can't be above 1"
            )
        if self.frames in ("joint", "repeats") and not METHODS[self.method].supports_joint:
            raise UsageError(
                f"`frames={self.frames!r}` applies to method patch, not to {self.method}"
            )
        for name in sorted({name for method in METHODS.values() for name in method.options}):
            valid_methods = [
                method_name for method_name, method in METHODS.items() if name in method.options
            ]
            if getattr(self, name) != getattr(Options, name) and self.method not in valid_methods:
                raise UsageError(
                    f"`{name}` applies to method {' or '.join(valid_methods)}, not to {self.method}"
                )
