"""Test cases for each type of noise, added to a clean scene with values from 0 to 255.

Each case includes an oracle, which denoises it with the true noise parameters.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage

from denoise import NoiseModel, denoise
from denoise.core.color import OPPONENT_BASIS
from denoise.noise.model import ParametricNoiseCurve, TabulatedNoiseCurve
from experiments.simulation import noise_components
from experiments.simulation.camera import compress_jpeg, create_camera
from experiments.simulation.choice import draw_choice
from experiments.simulation.scenes import blur_image, draw_log_uniform


class NoiseCase(NamedTuple):
    clean: NDArray
    noisy: NDArray
    run_oracle: Callable[[], NDArray]
    axes: str = "YX"


def _draw_sigma(rng: Generator) -> float:
    return draw_log_uniform(rng, 5, 30)


def _to_uint8(image: NDArray) -> NDArray:
    return np.rint(image).clip(0, 255).astype(np.uint8)


def _make_specified_case(
    clean: NDArray, noisy: NDArray, axes: str = "YX", **noise_options: object
) -> NoiseCase:
    return NoiseCase(clean, noisy, partial(denoise, noisy, axes=axes, **noise_options), axes)  # type: ignore[arg-type]


def _compute_autocovariance(noise: NDArray) -> NDArray:
    """Return the autocovariance of `noise` (height, width, planes), for lags up to 8 pixels."""
    power = abs(np.fft.fft2(noise - noise.mean(axis=(0, 1)), axes=(0, 1))) ** 2 / noise[..., 0].size
    lags = np.fft.ifft2(power, axes=(0, 1)).real[np.r_[-8:9]][:, np.r_[-8:9]]
    taper = np.minimum(2 * np.hanning(19)[1:-1], 1)
    return np.moveaxis(lags, 2, 0) * np.outer(taper, taper)


def _make_correlated_case(
    clean: NDArray, noisy: NDArray, curve: ParametricNoiseCurve, axes: str = "YX"
) -> NoiseCase:
    unit_noise = np.atleast_3d((noisy - clean) / curve(clean))
    covariance = _compute_autocovariance(
        unit_noise @ OPPONENT_BASIS.T if axes == "YXS" else unit_noise
    )
    return _make_specified_case(clean, noisy, axes, noise=NoiseModel((curve,), covariance))


def make_white_case(rng: Generator, scene: NDArray) -> NoiseCase:
    sigma = _draw_sigma(rng)
    return _make_specified_case(scene, rng.normal(scene, sigma), "YXS", sigma=sigma)


def make_faint_case(rng: Generator, scene: NDArray) -> NoiseCase:
    return _make_specified_case(scene[..., 1], _to_uint8(rng.normal(scene[..., 1], 3)), sigma=3)


def make_photon_case(rng: Generator, scene: NDArray) -> NoiseCase:
    clean = scene[..., 1] * draw_log_uniform(rng, 20, 2000) / 255
    noisy = 100 + 2 * rng.poisson(clean) + rng.normal(0, 3, clean.shape)
    return _make_specified_case(100 + 2 * clean, noisy, gain=2, offset=100, sigma=3)


def make_low_count_case(rng: Generator, scene: NDArray) -> NoiseCase:
    clean = scene[..., 1] * draw_log_uniform(rng, 1, 10) / 255
    return _make_specified_case(clean, rng.poisson(clean).astype(np.float32), gain=1)


def make_tone_curve_case(rng: Generator, scene: NDArray) -> NoiseCase:
    intensities, stds = noise_components.draw_tone_curve_stds(rng, _draw_sigma(rng))
    curve, clean = TabulatedNoiseCurve(255 * intensities, stds), scene[..., 1]
    return _make_specified_case(clean, rng.normal(clean, curve(clean)), noise=curve)


def _make_scale_map_case(draw_scale_map: Callable, rng: Generator, scene: NDArray) -> NoiseCase:
    sigmas = _draw_sigma(rng) / 2 * draw_scale_map(rng, scene.shape)
    return _make_specified_case(scene[..., 1], rng.normal(scene[..., 1], sigmas), sigma=sigmas)


def make_frame_factor_case(rng: Generator, scene: NDArray) -> NoiseCase:
    side = min(*scene.shape[:2], 256)
    clean = np.array(
        [
            np.rot90(scene[:side, :side, 1], frame_index * int(rng.integers(2)))
            for frame_index in range(6)
        ]
    )
    sigmas = rng.uniform(5, 30, (6, 1, 1))
    return _make_specified_case(clean, rng.normal(clean, sigmas), "IYX", sigma=sigmas)


def make_static_movie_case(rng: Generator, scene: NDArray) -> NoiseCase:
    textured_scene = rng.normal(scene[:256, :256, 1], 12)
    clean = np.array([textured_scene] * 6)
    return _make_specified_case(clean, rng.normal(clean, 3), "TYX", sigma=3)


def make_fine_speckle_case(rng: Generator, scene: NDArray) -> NoiseCase:
    clean, look_count = scene[..., 1] + 10, int(draw_choice(rng, [1, 1, 4, 16]))
    return _make_specified_case(
        clean,
        clean * noise_components.draw_speckle_factors(rng, clean.shape, look_count, 0),
        speckle=look_count**-0.5,
    )


def make_coarse_speckle_case(rng: Generator, scene: NDArray) -> NoiseCase:
    clean = scene[..., 1] + 10
    noisy = clean * noise_components.draw_speckle_factors(rng, clean.shape, 4, rng.uniform(0.6, 1))
    return _make_correlated_case(clean, noisy, ParametricNoiseCurve(speckle=0.5))


def make_compressed_case(rng: Generator, scene: NDArray) -> NoiseCase:
    clean, sigma = scene[..., 1], rng.uniform(7, 20)
    noisy = _to_uint8(
        255
        * compress_jpeg(rng.normal(clean, sigma)[..., None] / 255, int(rng.integers(70, 92)))[
            ..., 0
        ]
    )
    return _make_specified_case(clean, noisy, sigma=sigma)


def make_resampled_case(rng: Generator, scene: NDArray) -> NoiseCase:
    shift = partial(ndimage.shift, shift=rng.uniform(0.2, 0.8, 2), order=1, mode="nearest")
    sigma, clean = _draw_sigma(rng), scene[..., 1]
    return _make_correlated_case(
        shift(clean), shift(rng.normal(clean, sigma)), ParametricNoiseCurve(0.6 * sigma)
    )


def make_enlarged_case(rng: Generator, scene: NDArray) -> NoiseCase:
    zoom, sigma = (
        partial(noise_components.enlarge_corner, factor=rng.uniform(1.5, 3)),
        _draw_sigma(rng),
    )
    clean = scene[..., 1:2]
    return _make_correlated_case(
        zoom(clean)[..., 0], zoom(rng.normal(clean, sigma))[..., 0], ParametricNoiseCurve(sigma)
    )


def make_repeated_pixel_case(rng: Generator, scene: NDArray) -> NoiseCase:
    repeat_count, sigma = int(rng.integers(2, 5)), _draw_sigma(rng)
    clean = scene[: len(scene) // 2, : scene.shape[1] // 2, 1]
    noisy, block = rng.normal(clean, sigma), np.ones((repeat_count, repeat_count))
    return NoiseCase(
        np.kron(clean, block),
        np.kron(noisy, block),
        lambda: np.kron(denoise(noisy, sigma=sigma), block),
    )


def make_clipped_channel_case(rng: Generator, scene: NDArray) -> NoiseCase:
    sigma, limits = _draw_sigma(rng), [np.inf, np.percentile(scene[..., 1], 85), np.inf]
    clean, noisy = np.minimum(scene, limits), np.minimum(rng.normal(scene, sigma), limits)
    return _make_specified_case(clean, noisy, "YXS", sigma=sigma)


def _make_banding_case(axis: int, rng: Generator, scene: NDArray) -> NoiseCase:
    """The oracle subtracts the high-pass part of the median line profile, as is common practice."""
    clean, sigma = scene[..., 1], _draw_sigma(rng)
    noisy = rng.normal(clean, sigma) + np.expand_dims(
        rng.normal(0, sigma * rng.uniform(0.3, 1), clean.shape[axis]), 1 - axis
    )
    profile = np.cumsum(np.append(0, np.median(np.diff(noisy, axis=axis), axis=1 - axis)))
    corrected = noisy - np.expand_dims(profile - ndimage.gaussian_filter1d(profile, 4), 1 - axis)
    return NoiseCase(clean, noisy, partial(denoise, corrected, sigma=sigma))


def _make_invalid_pixel_case(
    rng: Generator, scene: NDArray, invalid_mask: NDArray, sentinel: float
) -> NoiseCase:
    clean, sigma = scene[..., 1] + 400, _draw_sigma(rng)
    noisy = np.where(invalid_mask, sentinel, np.rint(rng.normal(clean, sigma)))
    return NoiseCase(
        np.where(invalid_mask, sentinel, clean),
        noisy,
        lambda: denoise(np.ma.array(noisy, mask=invalid_mask), sigma=sigma).data,
    )


def make_fill_value_case(rng: Generator, scene: NDArray) -> NoiseCase:
    random_values: NDArray = blur_image(
        rng.standard_normal(scene.shape[:2]), draw_choice(rng, [0, 2, 10])
    )
    return _make_invalid_pixel_case(
        rng,
        scene,
        random_values < np.quantile(random_values, rng.uniform(0.02, 0.3)),
        draw_choice(rng, [-9999, 0]),
    )


def make_saturated_case(rng: Generator, scene: NDArray) -> NoiseCase:
    return _make_invalid_pixel_case(
        rng, scene, rng.random(scene.shape[:2]) < draw_log_uniform(rng, 1e-3, 0.03), 65535
    )


def make_module_gap_case(rng: Generator, scene: NDArray) -> NoiseCase:
    rows, columns = np.mgrid[: len(scene), : scene.shape[1]]
    return _make_invalid_pixel_case(rng, scene, (rows % 90 > 82) | (columns % 70 > 66), -1)


def make_camera_case(rng: Generator, scene: NDArray) -> NoiseCase:
    """The reference is the mean of eight more exposures, as in the public data sets."""
    capture_image, _ = create_camera(
        rng, blur_image(scene[:400, :400] / 255, 0.8).astype(np.float32), rng
    )
    clean = 255 * np.mean([capture_image(True) for _ in range(8)], axis=0)
    noisy = _to_uint8(255 * capture_image(True))
    return _make_correlated_case(
        clean, noisy, ParametricNoiseCurve(float(np.std(noisy - clean))), "YXS"
    )


CASE_FACTORIES: dict[str, Callable[[Generator, NDArray], NoiseCase]] = {
    "white, colour": make_white_case,
    "faint, 8 bits": make_faint_case,
    "photons": make_photon_case,
    "few photons": make_low_count_case,
    "tone curve": make_tone_curve_case,
    "vignetting": partial(_make_scale_map_case, noise_components.draw_vignetting_map),
    "two exposures": partial(_make_scale_map_case, noise_components.draw_seam_map),
    "changing by frame": make_frame_factor_case,
    "still movie of grain": make_static_movie_case,
    "fine speckle": make_fine_speckle_case,
    "coarse speckle": make_coarse_speckle_case,
    "compressed": make_compressed_case,
    "resampled": make_resampled_case,
    "enlarged": make_enlarged_case,
    "repeated pixels": make_repeated_pixel_case,
    "one channel clipped": make_clipped_channel_case,
    "row banding": partial(_make_banding_case, 0),
    "column banding": partial(_make_banding_case, 1),
    "fill values": make_fill_value_case,
    "saturated pixels": make_saturated_case,
    "module gaps": make_module_gap_case,
    "camera": make_camera_case,
}
