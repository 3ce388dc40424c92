"""What is measured on a denoised sky: the flux of faint stars, and false detections."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray
from scipy import ndimage

from denoise import denoise, denoise_with_report
from experiments.bench.timing import print_table

# Real frames, with the FWHM in pixels of the stars that are added to them.
SKIES = {
    "instruments/sky_saao_ccd.fits": 4.0,
    "instruments/sky_m13_amateur_ccd.fits": 3.5,
}
SKY_SIZE, STAR_SPACING = 512, 48
STAR_SNRS = (3, 5, 10)
FWHM_PER_STD = 2.355
APERTURE_RADIUS = 1.5  # in FWHM
DETECTION_THRESHOLDS = (3, 4, 5)


def load_sky(path: Path) -> NDArray:
    return fits.getdata(path)[:SKY_SIZE, -SKY_SIZE:].astype(np.float32)


def measure_kept_flux(
    sky: NDArray, fwhm: float, snrs: tuple[float, ...], sigma: float | None = None
) -> list[float]:
    """Return the fraction of their aperture flux that stars keep, for each matched-filter SNR.

    The stars are added to `sky`, and measured in the difference that they make to the result.
    """
    rng, width = np.random.default_rng(0), fwhm / FWHM_PER_STD
    cell_counts = (2, *(-(-size // STAR_SPACING) for size in sky.shape))
    centers = STAR_SPACING / 2 + rng.uniform(-8, 8, cell_counts)
    rows, columns = indices = np.indices(sky.shape)
    distances = np.hypot(
        *(indices % STAR_SPACING - centers[:, rows // STAR_SPACING, columns // STAR_SPACING])
    )
    # The filtered sky's lower half gives its noise, with any correlation, and has no stars.
    response = ndimage.gaussian_filter(sky, width)
    response -= ndimage.median_filter(response[::4, ::4], 9)[rows // 4, columns // 4]
    response_std = np.diff(np.quantile(response, [0.159, 0.5])).item()
    # A matched Gaussian filter halves a star's peak.
    stars = 2 * response_std * np.exp(-((distances / width) ** 2) / 2)
    aperture, baseline = distances <= APERTURE_RADIUS * fwhm, denoise(sky, sigma=sigma)
    return [
        (denoise(sky + snr * stars, sigma=sigma) - baseline)[aperture].sum()
        / (snr * stars[aperture].sum())
        for snr in snrs
    ]


def count_false_sources(seed: int, thresholds: tuple[float, ...]) -> list[tuple[int, int]]:
    """Return the false sources in a simulated sky and in its result, above each threshold."""
    rng, points = np.random.default_rng(seed), np.zeros((SKY_SIZE, SKY_SIZE))
    points[*rng.integers(SKY_SIZE, size=(2, 200))] = 14 * (1 + rng.pareto(1, 200))
    stars = ndimage.gaussian_filter(points, 1.3)
    noisy = rng.normal(stars, 1)
    result = denoise_with_report(noisy, uncertainty=True, estimate=False)

    def count_false(is_detected: NDArray) -> int:
        labels, count = ndimage.label(is_detected, np.ones((3, 3)))
        return count - int(np.count_nonzero(np.unique(labels[stars > 0.05])))

    return [
        (count_false(noisy > threshold), count_false(result.image > threshold * result.uncertainty))
        for threshold in thresholds
    ]


def benchmark_photometry(data_directory: Path) -> None:
    def generate_flux_rows() -> Iterator[list[str]]:
        for name, fwhm in SKIES.items():
            if (path := data_directory / name).exists():
                fractions = measure_kept_flux(load_sky(path), fwhm, STAR_SNRS)
                yield [path.name, *(f"{fraction:.0%}" for fraction in fractions)]

    header = ["Sky", *(f"SNR {snr}" for snr in STAR_SNRS)]
    print_table("Aperture flux that added stars keep", header, generate_flux_rows())
    counts = np.sum([count_false_sources(seed, DETECTION_THRESHOLDS) for seed in range(8)], axis=0)
    rows = np.column_stack([DETECTION_THRESHOLDS, counts]).tolist()
    print_table("False sources in 8 simulated skies", ["Threshold", "Input", "Result"], rows)
