"""Table 2 and Figures 6 to 8: the estimators on the bands of the authors' own pyramid."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise import coring, denoise
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import PlaneNoise
from denoise.transforms.pyramid_pyrtools import PyrtoolsPyramid
from experiments.datasets import add_gaussian_noise, compute_clipped_psnr
from experiments.paper.page import CsvCell, CsvTable, GrayImages, Section
from experiments.paper.raphan import common
from experiments.paper.raphan.common import SNRS, convert_snr_to_sigma, create_panels

_PEAK = 255
_SEED_COUNT = 3
_HISTOGRAM_BIN_DB = 0.025
_WHITE_NOISE = PlaneNoise(np.ones((1, 1)))
_STD_FLOOR_LIMITS = coring.FitLimits(min_std=0.3)  # chosen to match the printed GGD column
_PRODUCT_METHODS = ("priorfree", "patch")

# Each takes a band's noisy coefficients and their `sigma`. The oracle also needs the clean ones.
_ORACLE = "Opt. Thr."
_ESTIMATORS: dict[str, Callable[..., NDArray]] = {
    "GGD": coring.generalised_gaussian,
    "Prior-free": partial(coring.prior_free, bins=coring.PRINTED),
    "GGD, std floor": partial(coring.generalised_gaussian, limits=_STD_FLOOR_LIMITS),
    "Blend": coring.prior_free,
}
_PAPER_ESTIMATORS = (_ORACLE, "GGD", "Prior-free")


def _apply_coring(estimator: str, noisy: NDArray, sigma: float, clean: NDArray) -> NDArray:
    if estimator != _ORACLE:
        return _ESTIMATORS[estimator](noisy.ravel(), sigma=sigma).reshape(noisy.shape)
    threshold = coring.choose_threshold(noisy.ravel(), sigma=sigma, clean=clean.ravel())
    return coring.soft_threshold(noisy.ravel(), threshold=threshold).reshape(noisy.shape)


class NoisyPyramid:
    """One noisy image, decomposed by pyrtools' pyramid."""

    def __init__(self, clean: NDArray, sigma: float, seed: int = 0) -> None:
        self.noisy = add_gaussian_noise(clean, sigma, seed)
        self._pyramid, self._thread_pool = PyrtoolsPyramid(clean.shape), ThreadPool(1)
        clean_bands = self._pyramid.analyze(clean.astype(np.float32), self._thread_pool)[:-1]
        *noisy_bands, self._lowpass = self._pyramid.analyze(
            self.noisy.astype(np.float32), self._thread_pool
        )
        sigmas = [
            sigma * std
            for std in self._pyramid.compute_noise_stds(_WHITE_NOISE.compute_power_spectrum)
        ]
        self.bands = list(zip(noisy_bands, sigmas, clean_bands, strict=True))

    def denoise_bands(self, estimator: str) -> NDArray:
        cored_bands = [_apply_coring(estimator, *band) for band in self.bands]
        return self._pyramid.synthesize([*cored_bands, self._lowpass], self._thread_pool)


class PsnrRow(NamedTuple):
    image_name: str
    noise_psnr: float
    printed_psnrs: list[float] | None  # the paper's PSNRs for this row of Table 2
    psnrs: dict[str, float]  # by estimator or method


def generate_sections(images: GrayImages) -> Iterator[Section]:
    paper_images = {name: match_paper_resolution(name, pixels) for name, pixels in images.items()}
    name = "feynman" if "feynman" in paper_images else next(iter(paper_images))
    clean = paper_images[name]
    pyramid = NoisyPyramid(clean, _convert_psnr_to_sigma(_list_noise_levels(name, clean)[0][0]))
    yield _build_figure_6(name, pyramid)
    yield _build_figure_7(name, pyramid, clean)
    results = [result for item in paper_images.items() for result in measure_psnrs(*item)]
    yield _build_table_2(results, paper_images)
    yield _build_figure_8(results)


def measure_psnrs(name: str, clean: NDArray, seed_count: int = _SEED_COUNT) -> Iterator[PsnrRow]:
    for noise_psnr, printed_psnrs in _list_noise_levels(name, clean):
        psnrs_by_seed = [
            _compute_psnrs(clean, _convert_psnr_to_sigma(noise_psnr), seed)
            for seed in range(seed_count)
        ]
        mean_psnrs = {
            key: float(np.mean([psnrs[key] for psnrs in psnrs_by_seed])) for key in psnrs_by_seed[0]
        }
        yield PsnrRow(name, noise_psnr, printed_psnrs, mean_psnrs)


def _compute_psnrs(clean: NDArray, sigma: float, seed: int) -> dict[str, float]:
    pyramid = NoisyPyramid(clean, sigma, seed)
    results = {estimator: pyramid.denoise_bands(estimator) for estimator in (_ORACLE, *_ESTIMATORS)}
    results |= {name: denoise(pyramid.noisy, sigma=sigma, method=name) for name in _PRODUCT_METHODS}
    return {key: compute_clipped_psnr(result, clean) for key, result in results.items()}


def match_paper_resolution(name: str, pixels: NDArray) -> NDArray:
    """Downsample the usual 512×512 bridge by 2, which gives the variance that the paper implies."""
    if name == "bridge" and pixels.shape == (512, 512):
        return pixels.reshape(256, 2, 256, 2).mean(axis=(1, 3))
    return pixels


def _list_noise_levels(name: str, clean: NDArray) -> list[tuple[float, list[float] | None]]:
    """List each noise level as a PSNR, with the paper's results if it has the image `name`."""
    if rows := common.read_printed_rows(name):
        return [(noise_psnr, printed_psnrs) for noise_psnr, *printed_psnrs in rows]
    return [(20 * np.log10(_PEAK / convert_snr_to_sigma(snr, clean.var())), None) for snr in SNRS]


def _convert_psnr_to_sigma(noise_psnr: float) -> float:
    return _PEAK / 10 ** (noise_psnr / 20)


def _build_figure_6(name: str, pyramid: NoisyPyramid) -> Section:
    figure, panels = create_panels(2, panel_inches=4.5)
    for axes, index in zip(panels, (1, 3), strict=True):
        noisy, sigma, clean = pyramid.bands[index]
        order = np.argsort(noisy, axis=None)
        values = noisy.ravel()[order]
        axes.plot(values, values, ":", color="grey")
        for label, style in zip(_PAPER_ESTIMATORS, ("-.", "--", "-"), strict=True):
            axes.plot(
                values,
                _apply_coring(label, values, sigma, clean.ravel()[order]),
                style,
                label=label,
            )
        axes.axvspan(-sigma, sigma, color="grey", alpha=0.15, label="±σ")
        axis_limits = (-6 * sigma, 6 * sigma)
        title = str(PyrtoolsPyramid.bands[index])
        axes.set(title=title, xlabel="y", ylabel="estimate", xlim=axis_limits, ylim=axis_limits)
    panels[0].legend()
    return Section(
        "Raphan and Simoncelli, Figure 6: coring functions of two bands",
        f"From {name}, at its highest noise level. The identity is dotted.",
        figures=[figure],
    )


def _build_figure_7(name: str, pyramid: NoisyPyramid, clean: NDArray) -> Section:
    displayed_images = {"original": clean, "noisy": pyramid.noisy}
    displayed_images |= {label: pyramid.denoise_bands(label) for label in _PAPER_ESTIMATORS}
    figure, panels = create_panels(len(displayed_images))
    for axes, (label, pixels) in zip(panels, displayed_images.items(), strict=True):
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=_PEAK)
        psnr_suffix = (
            f": {compute_clipped_psnr(pixels, clean):.2f} dB" if label in _PAPER_ESTIMATORS else ""
        )
        axes.set_title(label + psnr_suffix)
        axes.set_axis_off()
    return Section(
        "Raphan and Simoncelli, Figure 7: an image denoised three ways",
        f"The image is {name}, at its highest noise level.",
        figures=[figure],
    )


def _build_table_2(results: list[PsnrRow], images: GrayImages) -> Section:
    other_labels = ["GGD, std floor", "Blend", *_PRODUCT_METHODS]
    rows: list[list[CsvCell]] = []
    for image_name, noise_psnr, printed_psnrs, psnrs in results:
        cells = common.make_comparison_cells(
            printed_psnrs, [psnrs[key] for key in _PAPER_ESTIMATORS]
        )
        rows.append([image_name, noise_psnr, *cells, *(psnrs[key] for key in other_labels)])
    columns = [
        "Image",
        "Noise PSNR",
        *common.make_comparison_columns(_PAPER_ESTIMATORS),
        *other_labels,
    ]
    return Section(
        "Raphan and Simoncelli, Table 2: denoised PSNR, in dB",
        f"Means of {_SEED_COUNT} draws, on pyrtools' pyramid of 4 levels and 2 orientations. "
        "Prior-free uses the printed bin rule, and Blend our four. The last two columns are this "
        "program's methods. "
        'Printed values appear for the images that "make data" puts in data/classic, '
        "where bridge is averaged over 2×2 pixels to match the paper's.\n\n"
        f"The printed noise levels are SNRs of {SNRS[0]} dB and up, so they give each image's "
        "standard deviation. Where ours differs, it is another image or another crop.",
        [CsvTable("raphan-table-2", columns, rows, decimals=2), _build_image_std_table(images)],
    )


def _build_image_std_table(images: GrayImages) -> CsvTable:
    rows = []
    for name, clean in images.items():
        noise_psnr, printed_psnrs = _list_noise_levels(name, clean)[0]
        implied_stds = (
            [_convert_psnr_to_sigma(noise_psnr) * 10 ** (SNRS[0] / 20)] if printed_psnrs else None
        )
        rows.append([name, *common.make_comparison_cells(implied_stds, [clean.std()])])
    columns = ["Image", *common.make_comparison_columns(["Standard deviation"])]
    return CsvTable("raphan-table-2-pictures", columns, rows, decimals=2)


def _build_figure_8(results: list[PsnrRow]) -> Section:
    figure, panels = create_panels(3, panel_inches=4)
    printed_psnrs = np.reshape(
        [result.printed_psnrs for result in results if result.printed_psnrs], (-1, 3)
    )
    rows: list[list[CsvCell]] = []
    for axes, baseline in zip(panels, ("GGD", _ORACLE, "GGD, std floor"), strict=True):
        gains = {"Printed": printed_psnrs[:, 2] - printed_psnrs[:, 0 if baseline == _ORACLE else 1]}
        for key in ("Prior-free", "Blend"):
            gains[key] = np.array(
                [result.psnrs[key] - result.psnrs[baseline] for result in results]
            )
        gains = {key: gain for key, gain in gains.items() if gain.size}
        rows += [
            [key, baseline, len(gain), np.sum(gain > 0), np.mean(gain)]
            for key, gain in gains.items()
        ]
        bin_indices = np.floor(np.concatenate(list(gains.values())) / _HISTOGRAM_BIN_DB)
        edges = _HISTOGRAM_BIN_DB * np.arange(
            bin_indices.min(), bin_indices.max() + 2
        )  # no bar straddles zero
        axes.hist(list(gains.values()), edges, label=list(gains))
        axes.axvline(0, color="black", linewidth=1)
        axes.set(title=f"Gain over {baseline}", xlabel="dB", ylabel="rows of Table 2")
    panels[0].legend()
    return Section(
        "Raphan and Simoncelli, Figure 8: the prior-free estimator against the other two",
        "Differences in PSNR, with each row of Table 2 counted once. Printed is the paper's own "
        "difference for those rows, where it has them.\n\n"
        "On the paper's images our prior-free estimator trails the GGD, while the printed one is "
        "about equal. It is the GGD that differs: ours is better than the printed one at high "
        "noise. The finest bands then hold almost no signal. A full maximum-likelihood fit removes "
        "nearly all of their noise, whereas the printed rule's narrow bins give a noisy coring "
        "function. The blend closes that gap. The third panel keeps the GGD's standard "
        f"deviation above {_STD_FLOOR_LIMITS.min_std} of the noise's, a value chosen to match the "
        "printed column. It explains only part of the gap, and how the authors fitted theirs is "
        "unknown.",
        [CsvTable("raphan-figure-8", ["Estimator", "Against", "Rows", "Ahead", "Mean dB"], rows)],
        [figure],
    )
