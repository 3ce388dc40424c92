"""The contract between the pipeline and a method: fit a denoiser, then apply it to tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import Axis
from denoise.core.options import Options
from denoise.core.tiling import FULL_WINDOW, Window
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.model import compute_power_spectrum

# Shape (frames, channels, height, width), contiguous and finite, of any size from 1×1. There is one
# frame, unless the method has `supports_joint`.
Planes = NDArray[np.float32]


@dataclass(frozen=True)
class PlaneNoise:
    """The noise of one channel of the planes, in the planes' units.

    A method with `needs_stabilization` sees unit variance at every intensity. For the others, the
    planes are in photon counts if `has_photon_counts`, and otherwise scaled to a variance near 1.
    """

    # (S, S) autocorrelation by lag, with S odd and 1 at the centre; S = 1 is white noise.
    correlation: NDArray[np.float64]
    std: Callable[[NDArray], NDArray] = np.ones_like  # Hirakawa's h(f), finite for every f
    # If True, the term f of the variance h(f)² comes from Poisson draws.
    has_photon_counts: bool = False

    @property
    def is_white(self) -> bool:
        return self.correlation.size == 1

    def compute_power_spectrum(self, rows: NDArray, columns: NDArray) -> NDArray[np.float64]:
        """Return the power at frequencies `rows` × `columns`, in radians per pixel; 1 if white."""
        return compute_power_spectrum(self.correlation, rows, columns)


@dataclass(frozen=True)
class FitData:
    """The data that a denoiser is fitted to: a whole small image, or tiles from a large one."""

    tiles: Sequence[Planes]
    noise: tuple[PlaneNoise, ...]  # one for each channel
    clean: Sequence[Planes] | None = None  # the same tiles without noise, for an oracle only
    mosaic: str = ""  # the mosaic pattern, if the channels are its sites
    # True if `tiles` are samples of one frame that is denoised in several tiles, which must agree.
    spans_tiles: bool = False


class MethodResult(NamedTuple):
    planes: Planes
    joint_axes: frozenset[str] = frozenset()  # the axes along which frames were combined


class FittedDenoiser(Protocol):
    """A denoiser whose parameters have been fitted to one image's `FitData`."""

    def apply(self, planes: Planes, thread_pool: ThreadPool, core: Window = FULL_WINDOW) -> Planes:
        """Denoise one tile into a new array. Several threads call this concurrently.

        Only the `core` window and a few pixels around it are used, so the rest may be inaccurate.
        """


class FittedJointDenoiser(FittedDenoiser, Protocol):
    """The fitted denoiser of a method with `supports_joint`."""

    def apply_joint(
        self,
        planes: Planes,
        axes: tuple[Axis, ...],
        thread_pool: ThreadPool,
        core: Window,
        guide: NDArray | None = None,
    ) -> MethodResult:
        """Like `apply`, for frames that span `axes`.

        `guide` (frames, height, width) shows the same motion more clearly, as a video's luma does
        for its chroma. It has white noise of unit variance, and the method need not use it.
        """


type FitFunction = Callable[[FitData, Options, ThreadPool], FittedDenoiser]
