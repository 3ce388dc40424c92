"""The validated options that all files of a batch share."""

from dataclasses import dataclass

from denoise.core.options import NO_HINTS, AnalysisHints, Options
from denoise.core.tiling import Window
from denoise.noise.model import NoiseModel
from denoise.report.model import NoiseSource


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `denoise_files`, other than paths."""

    options: Options
    noise: NoiseModel | None = None  # None: estimate it from the image
    add_noise: bool = False
    seed: int = 0
    noise_only: bool = False
    estimate: bool = True  # estimate the result's PSNR if there is no reference
    peak: float | None = None
    axes: str | None = None
    dtype: str | None = None
    quality: int | None = None
    allow_loss: bool = False
    force: bool = False
    recursive: bool = False  # if True, sequences are formed per directory
    dataset: str | None = None
    hints: AnalysisHints = NO_HINTS  # its region is in displayed coordinates
    crop: Window | None = None  # the only window to denoise, in displayed coordinates
    frame_range: slice | None = None  # the only frames to read
    collect_previews: bool = False  # for the HTML report
    preview_bytes: int = 0  # that each file's previews may take in the page
    measure_skipped: bool = True  # give figures for files whose output exists already

    @property
    def is_partial(self) -> bool:
        """Whether the output holds only a part of the input."""
        return bool(self.crop or self.frame_range)

    @property
    def noise_source(self) -> NoiseSource:
        if self.noise is None or self.noise_only:
            return "measured"
        return "added" if self.add_noise else "stated"

    @property
    def stated_noise(self) -> NoiseModel | None:
        """The noise model to denoise with, or None if it must be estimated."""
        return None if self.noise_only else self.noise
