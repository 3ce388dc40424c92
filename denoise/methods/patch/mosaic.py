"""Denoising of a colour filter array mosaic as one image; see docs/raw.md."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import Axis, is_temporal_axis
from denoise.core.mosaic import compute_color_bins, get_pattern_period, get_site_colors
from denoise.core.tiling import FULL_WINDOW, Window, scale_window
from denoise.kernels.resample import (
    Filter,
    average_cells,
    make_gaussian_filter,
    make_linear_upsampler,
    resample_planes,
)
from denoise.kernels.simd import ROW_LANES
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import FittedDenoiser, FittedJointDenoiser, MethodResult, Planes
from denoise.methods.patch.burst_fusion import Burst, BurstFuser
from denoise.methods.patch.cosine import CosineShrinkage
from denoise.methods.patch.pyramid_level import PyramidLevel

CHROMA_BLUR_SIGMA = 1.4  # in bins
# The regression of chroma on luma: its cell size in bins, the low-pass filter whose residual is the
# detail, and the regression window. Filter widths are in cells.
SLOPE_CELL_SIZE, DETAIL_FILTER, REGRESSION_WINDOW = (
    4,
    make_gaussian_filter(2.0),
    make_gaussian_filter(4.0),
)
SLOPE_RIDGE = 0.03  # in units of the noise variance
PILOT_STEP = CosineShrinkage(threshold=2.8, squaring_count=2, stride=8)


@dataclass(frozen=True)
class MosaicDenoiser:
    """Denoises chroma at bin resolution, then the mosaic minus chroma as a full-size gray image."""

    pattern: str
    color_denoiser: FittedJointDenoiser  # for the planes that `bin_sites` returns
    gray_denoiser: FittedJointDenoiser
    # The quick and the full denoiser of a burst's fused scene; empty if bursts are not fused.
    scene_denoisers: tuple[FittedDenoiser, ...] = ()

    def apply(self, planes: Planes, thread_pool: ThreadPool, core: Window = FULL_WINDOW) -> Planes:
        """Denoise `planes` (frames, sites, height, width), which has one plane per pattern site."""
        return self.apply_joint(planes, (), thread_pool, core).planes

    def apply_joint(
        self,
        planes: Planes,
        axes: tuple[Axis, ...],
        thread_pool: ThreadPool,
        core: Window,
        guide: NDArray | None = None,
    ) -> MethodResult:
        """Like `apply`, for frames that span `axes`. A mosaic is its own `guide`."""
        bin_masks, pattern_size = compute_color_bins(self.pattern), get_pattern_period(self.pattern)
        denoised_bins, color_axes = self.color_denoiser.apply_joint(
            bin_sites(planes, self.pattern), axes, thread_pool, scale_window(core, len(bin_masks))
        )
        color_means = (
            np.linalg.inv(_compute_color_transform(self.pattern))
            / bin_masks[0, 0].sum(axis=1)[:, None]
        )
        color_means = np.einsum("cp,fpyx->fcyx", color_means.astype(np.float32), denoised_bins)
        blur_filter = make_gaussian_filter(CHROMA_BLUR_SIGMA * pattern_size / len(bin_masks))
        chroma = _interpolate_chroma(color_means, self.pattern, blur_filter)
        gray = _interleave_sites(planes[:, :, None], pattern_size) - chroma
        if min(gray.shape[2:]) >= ROW_LANES:
            fine_chroma = PILOT_STEP.run(PyramidLevel(gray, [np.ones((1, 1))], thread_pool), None)
            fine_chroma -= resample_planes(fine_chroma, blur_filter)
            fine_chroma *= _fit_chroma_slopes(color_means, self.pattern)
            chroma += fine_chroma
            gray -= fine_chroma
        result, gray_axes = self.gray_denoiser.apply_joint(
            gray, axes, thread_pool, scale_window(core, pattern_size)
        )
        if len(axes) == 1 and is_temporal_axis(axes[0][0]) and gray_axes and self.scene_denoisers:
            burst = Burst((gray + chroma)[:, 0], (result + chroma)[:, 0], result[:, 0])
            self._make_fuser(thread_pool).refine(burst)
            result = burst.pilot[:, None]
        else:
            result += chroma
        sites = np.ndindex(pattern_size, pattern_size)
        site_planes = [result[:, 0, y::pattern_size, x::pattern_size] for y, x in sites]
        return MethodResult(np.stack(site_planes, axis=1), color_axes | gray_axes)

    def _make_fuser(self, thread_pool: ThreadPool) -> BurstFuser:
        quick, full = (
            functools.partial(denoiser.apply, thread_pool=thread_pool, core=FULL_WINDOW)
            for denoiser in self.scene_denoisers
        )
        site_colors = get_site_colors(self.pattern).reshape(get_pattern_period(self.pattern), -1)
        return BurstFuser(site_colors.astype(np.intp), quick, full, thread_pool)


def bin_sites(planes: Planes, pattern: str) -> Planes:
    """Return the luma and chroma of each bin of `planes`. White noise keeps its variance."""
    weights = (_compute_color_transform(pattern) @ compute_color_bins(pattern)).astype(np.float32)
    frame_count, site_count, height, width = planes.shape
    luma_chroma = weights.reshape(-1, site_count) @ planes.reshape(frame_count, site_count, -1)
    return _interleave_sites(
        luma_chroma.reshape(frame_count, len(weights) ** 2, -1, height, width), len(weights)
    )


@functools.cache
def _compute_color_transform(pattern: str) -> NDArray:
    """Return the matrix that maps a bin's per-colour sums to its luma and chroma."""
    root_site_counts = np.sqrt(compute_color_bins(pattern)[0, 0].sum(axis=1))
    basis = np.linalg.qr(
        np.column_stack([root_site_counts, np.eye(len(root_site_counts))[:, :-1]])
    )[0].T
    return basis * np.sign(basis[0, 0]) / root_site_counts


def _interleave_sites(site_planes: NDArray, factor: int) -> Planes:
    """Interleave (frames, factor², planes, height, width) into planes `factor` times the size."""
    frame_count, _, plane_count, height, width = site_planes.shape
    interleaved = np.empty((frame_count, plane_count, height * factor, width * factor), np.float32)
    for site_index, (row, column) in enumerate(np.ndindex(factor, factor)):
        interleaved[..., row::factor, column::factor] = site_planes[:, site_index]
    return interleaved


def _fit_chroma_slopes(color_means: Planes, pattern: str) -> Planes:
    """Return the regression slope of each pixel's chroma on luma detail.

    Shading scales all colours equally, so an edge has more contrast at the sites that receive more
    light.
    """
    pattern_size, site_colors = get_pattern_period(pattern), get_site_colors(pattern)
    bin_size, size = pattern_size // len(compute_color_bins(pattern)), color_means.shape[2:]
    detail = color_means - resample_planes(
        average_cells(color_means, SLOPE_CELL_SIZE, DETAIL_FILTER),
        make_linear_upsampler(SLOPE_CELL_SIZE),
        size,
    )
    color_fractions = (np.bincount(site_colors) / site_colors.size).astype(np.float32)
    luma = np.einsum("c,fcyx->fyx", color_fractions, detail)[:, None]
    covariance, luma_variance = (
        average_cells(component * luma, SLOPE_CELL_SIZE, REGRESSION_WINDOW)
        for component in (detail - luma, luma)
    )
    cell_slopes = np.clip(covariance / (luma_variance + SLOPE_RIDGE), -1, 1)
    bin_slopes = resample_planes(cell_slopes, make_linear_upsampler(SLOPE_CELL_SIZE), size)
    slopes = np.empty((len(color_means), 1, size[0] * bin_size, size[1] * bin_size), np.float32)
    for (row, column), color_index in np.ndenumerate(
        site_colors.reshape(pattern_size, pattern_size)
    ):
        bin_slices = (
            np.s_[row // bin_size :: pattern_size // bin_size],
            np.s_[column // bin_size :: pattern_size // bin_size],
        )
        slopes[:, 0, row::pattern_size, column::pattern_size] = bin_slopes[
            :, color_index, *bin_slices
        ]
    return slopes


def _interpolate_chroma(color_means: Planes, pattern: str, blur_filter: Filter) -> Planes:
    """Return each pixel's colour minus luma, interpolated from the per-bin `color_means`."""
    pattern_size, bin_masks = get_pattern_period(pattern), compute_color_bins(pattern)
    bin_size, site_colors = (
        pattern_size // len(bin_masks),
        get_site_colors(pattern).reshape(pattern_size, pattern_size),
    )
    size = color_means.shape[2] * bin_size, color_means.shape[3] * bin_size
    sparse = np.zeros((*color_means.shape[:2], *size), np.float32)
    for (row, column), color_index in np.ndenumerate(site_colors):
        sparse[:, color_index, row::pattern_size, column::pattern_size] = color_means[
            :, color_index, row // bin_size :: len(bin_masks), column // bin_size :: len(bin_masks)
        ]
    dense = resample_planes(sparse, blur_filter)
    dense /= _compute_color_coverage(pattern, size, blur_filter)
    color_fractions = (np.bincount(site_colors.ravel()) / site_colors.size).astype(np.float32)
    chroma = np.einsum("c,fcyx->fyx", -color_fractions, dense)
    for (row, column), color_index in np.ndenumerate(site_colors):
        chroma[:, row::pattern_size, column::pattern_size] += dense[
            :, color_index, row::pattern_size, column::pattern_size
        ]
    return chroma[:, None]


@functools.lru_cache(2)
def _compute_color_coverage(pattern: str, size: tuple[int, int], blur_filter: Filter) -> NDArray:
    """Return the blurred mask of each colour, with shape (colours, *size).

    It is periodic away from the borders, so it is computed at a reduced size and then expanded.
    """
    pattern_size, site_colors = get_pattern_period(pattern), get_site_colors(pattern)
    border = -(-len(blur_filter.taps) // pattern_size) * pattern_size
    reduced_size = [min(length, 2 * border + pattern_size) for length in size]
    masks = np.tile(
        (site_colors == np.c_[: site_colors.max() + 1]).reshape(-1, pattern_size, pattern_size),
        np.floor_divide(reduced_size, pattern_size),
    )
    coverage = resample_planes(masks.astype(np.float32), blur_filter)
    for axis, (length, reduced_length) in enumerate(zip(size, reduced_size, strict=True), 1):
        indices = np.arange(length)
        periodic_indices = np.where(indices < border, indices, border + indices % pattern_size)
        coverage = coverage.take(
            np.where(
                indices < length - border, periodic_indices, indices - length + reduced_length
            ),
            axis,
        )
    return coverage
