"""The denoising trials, with known errors, on which the error model is fitted."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage

from denoise import NoiseModel
from denoise.core.arrays import from_array
from denoise.core.options import AnalysisHints, Options
from denoise.core.tiling import FULL_WINDOW
from denoise.core.tone_curves import CURVE_INPUTS, SRGB_CURVE
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.model import ParametricNoiseCurve
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.noise.simulate import add_noise
from denoise.pipeline.analysis import analyze_image
from denoise.pipeline.block import Block
from denoise.pipeline.fitting import fit_plan
from denoise.pipeline.partition import partition_frames
from denoise.pipeline.preprocess import prepare_group
from denoise.pipeline.trial import DenoisingTrial
from experiments.simulation import raw
from experiments.simulation.camera import COLOR_MATRIX, create_camera, demosaic_linearly
from experiments.simulation.cases import CASE_FACTORIES
from experiments.simulation.choice import draw_choice
from experiments.simulation.noise_components import convolve_periodic, draw_spatial_filter
from experiments.simulation.scenes import (
    blur_image,
    draw_log_uniform,
    draw_random_field,
    generate_point_sources,
    generate_sky,
)
from experiments.tune.cases import SourceImages, draw_image

SMALL_SIZE, STACK_SIZE = 128, 80  # sides in pixels
CAPTURE_COUNT = 4  # in each of a processing camera's two references
# Simulated colour cameras leave larger errors than real ones do with the same features. These
# factors on them were chosen on SIDD.
CAMERA_ERROR_SCALE, PHONE_ERROR_SCALE = 0.7, 0.55


class ErrorCase(NamedTuple):
    noisy: NDArray
    # Two references with independent errors, so that the product of the differences from them is an
    # unbiased squared error. A clean image is given once.
    references: tuple[NDArray, ...]
    axes: str
    noise: NoiseModel | None = None  # None to measure it
    mosaic: str = ""
    sigmas: NDArray | None = None  # stated for each sample
    error_scale: float = 1  # on the squared errors


class ScoredTrial(NamedTuple):
    trial: DenoisingTrial
    squared_errors: NDArray[np.float32]  # in the shape of `trial.result`; NaN where it is missing


def run_case(case: ErrorCase, options: Options) -> ScoredTrial | None:
    """Denoise the first channel group of `case` as one block. Return None if nothing is removed."""
    thread_pool = ThreadPool(1)
    hints = AnalysisHints(mosaic=case.mosaic)
    sigma_map = None if case.sigmas is None else from_array(case.sigmas, case.axes)
    analysis = analyze_image(
        from_array(case.noisy, case.axes), case.noise, thread_pool, sigma_map, hints
    )
    noise = analysis.noise_models[0]
    noise = replace(noise, uncertainty=case.noise.uncertainty) if case.noise else noise
    prepared = prepare_group(analysis.groups[0], noise, options)
    chunk = partition_frames(prepared.group, joint=True)[0]
    frames = [prepared.read_frame(index)[0] for index in chunk.frame_indices]
    plan = fit_plan(prepared, frames, chunk.frame_indices, thread_pool)
    if plan is None or prepared.replication:
        return None
    noisy = NoisyPixels.from_frames(frames, chunk.frame_indices, FULL_WINDOW, prepared.noise)
    block = Block(noisy, chunk.axes, FULL_WINDOW, chunk.core_frames)
    denoised = plan.denoise_pixels(noisy, block, thread_pool)
    if (trial := plan.build_trial(block, denoised)) is None:
        return None
    errors = []
    for reference in case.references:
        group = analysis.split_groups(from_array(reference, case.axes))[0]
        clean = np.array([group.read(index) for index in chunk.frame_indices])
        errors.append(trial.result - clean[..., : trial.result.shape[3]])
    masks = [mask for mask in (noisy.missing, denoised.outlier_mask) if mask is not None]
    is_missing = np.any(masks, axis=0)
    squared_errors = np.where(is_missing, np.nan, errors[0] * errors[-1]).astype(np.float32)
    return ScoredTrial(trial, case.error_scale * squared_errors)


def draw_options(rng: Generator, case: ErrorCase) -> Options:
    """Return mostly the defaults, and sometimes another effort, strength or method."""
    if case.axes.startswith("YX") and case.noise and rng.random() < 0.2:
        return Options(method=draw_choice(rng, ["priorfree", "ggd", "threshold", "sure", "map"]))
    return Options(
        effort=draw_choice(rng, ["normal"] * 14 + ["fast"] * 5 + ["best"] * (case.axes == "YX")),
        strength=rng.uniform(1, 3) if rng.random() < 0.04 else 1,
    )


def _draw_scene(sources: SourceImages, rng: Generator, size: int, *, is_color: bool) -> NDArray:
    """Return (height, width, 3) if `is_color`, else (height, width), with values from 0 to 255."""
    source_type = draw_choice(rng, ["color", "scene", "color" if is_color else "gray", "gray"])
    image = draw_image(sources, rng, source_type)
    if is_color and image.shape[2] == 1:  # tint it
        tint = np.dstack([draw_random_field(rng, 256, 3) for _ in "RGB"])
        image = (image * np.exp(0.15 * tint[: len(image), : image.shape[1]])).clip(0, 255)
    top, left = (rng.integers(max(side - size, 0) + 1) for side in image.shape[:2])
    image = image[top : top + size, left : left + size]
    return image if is_color else image[..., rng.integers(image.shape[2])]


def _add_white_noise(
    rng: Generator, clean: NDArray, axes: str, measured_fraction: float
) -> ErrorCase:
    """Add Gaussian or photon noise, which is measured, stated, or known with an error."""
    if rng.random() < 0.6:
        curve = ParametricNoiseCurve(draw_log_uniform(rng, 3, 70))
    else:
        gain = 255 / draw_log_uniform(rng, 2, 1000)
        curve = ParametricNoiseCurve(gain * draw_choice(rng, [0, rng.uniform(0, 2)]), gain)
    noisy = add_noise(clean, NoiseModel((curve,)), rng).astype(np.float32)
    if rng.random() < 0.2:
        noisy = np.rint(noisy).clip(0, 255).astype(np.uint8)
    if rng.random() < measured_fraction:
        return ErrorCase(noisy, (clean,), axes)
    uncertainty = draw_choice(rng, [None, None, draw_log_uniform(rng, 0.01, 0.08)])
    curve = curve.scale(np.exp(rng.normal(0, uncertainty or 0.015)))
    return ErrorCase(noisy, (clean,), axes, NoiseModel((curve,), uncertainty=uncertainty))


def make_white_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    is_color = rng.random() < 0.25
    clean = _draw_scene(sources, rng, SMALL_SIZE, is_color=is_color)
    return _add_white_noise(rng, clean, "YXS" if is_color else "YX", 0)


def make_measured_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    is_color = rng.random() < 0.15
    clean = _draw_scene(sources, rng, 256, is_color=is_color)
    return _add_white_noise(rng, clean, "YXS" if is_color else "YX", 1)


def make_sky_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    scene = draw_choice(rng, [generate_sky, generate_point_sources])(rng, 192)[..., 1]
    clean = scene * draw_log_uniform(rng, 1, 1000)
    if rng.random() < 0.5:  # a flat sky, on which most stars are near the detection limit
        points, width = np.zeros(clean.shape), rng.uniform(0.8, 2)
        positions = rng.integers(len(points), size=(2, rng.integers(20, 150)))
        points[*positions] = rng.uniform(5, 12) * width * (1 + rng.pareto(1, positions.shape[1]))
        clean = ndimage.gaussian_filter(points, width)
    noisy = rng.normal(clean, 1).astype(np.float32)
    return ErrorCase(
        noisy, (clean,), "YX", draw_choice(rng, [None, NoiseModel.from_parameters(sigma=1)])
    )


def make_mapped_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    """Noise with a stated map: the shot noise of stars, or exposures that vary by position."""
    if rng.random() < 0.5:
        clean = generate_sky(rng, SMALL_SIZE)[..., 1] * draw_log_uniform(rng, 3, 1000)
        sigmas = np.sqrt(1 + clean.clip(0) * draw_log_uniform(rng, 0.01, 0.3))
    else:
        clean = _draw_scene(sources, rng, SMALL_SIZE, is_color=False)
        pattern = draw_random_field(rng, SMALL_SIZE, rng.uniform(0, 4))[
            : len(clean), : clean.shape[1]
        ]
        sigmas = draw_log_uniform(rng, 5, 40) * np.exp(rng.uniform(0.1, 0.5) * np.rint(pattern))
    noisy = rng.normal(clean, sigmas).astype(np.float32)
    uncertainty = draw_choice(rng, [None, draw_log_uniform(rng, 0.005, 0.04)])
    noise = NoiseModel((ParametricNoiseCurve(),), uncertainty=uncertainty)
    return ErrorCase(noisy, (clean,), "YX", noise, sigmas=sigmas * rng.normal(1, uncertainty or 0))


def make_filtered_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    """Correlated noise in a grey image, as from a scanning microscope or a reconstruction."""
    clean = _draw_scene(sources, rng, 256, is_color=False)
    noise = convolve_periodic(rng.standard_normal((*clean.shape, 1)), draw_spatial_filter(rng))
    std = draw_log_uniform(rng, 3, 30) * draw_choice(rng, [1, np.sqrt(clean / 100 + 0.02)])
    return ErrorCase((clean + std * noise[..., 0]).astype(np.float32), (clean,), "YX")


def make_assorted_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    factories = [factory for name, factory in CASE_FACTORIES.items() if name != "camera"]
    case = draw_choice(rng, factories)(rng, _draw_scene(sources, rng, 224, is_color=True))
    return ErrorCase(case.noisy, (case.clean,), case.axes)


def make_camera_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    """A developed photograph, often dark. A camera that processes it has no clean capture."""
    scene = blur_image(_draw_scene(sources, rng, 208, is_color=True) / 255, rng.uniform(0.5, 2))
    scene = (scene * draw_choice(rng, [1, rng.uniform(0.15, 1)])).astype(np.float32)
    demosaic_only = rng.random() < 0.6
    capture, _ = create_camera(rng, scene, rng, demosaic_only=demosaic_only)
    references = (
        [255 * capture(False)]
        if demosaic_only
        else [
            255 * np.mean([capture(True) for _ in range(CAPTURE_COUNT)], axis=0) for _ in range(2)
        ]
    )
    noisy = np.rint(255 * capture(True)).clip(0, 255).astype(np.uint8)
    if demosaic_only and rng.random() < 0.25:  # one channel of a microscope's colour camera
        channel = rng.integers(3)
        return ErrorCase(noisy[..., channel], (references[0][..., channel],), "YX")
    return ErrorCase(noisy, tuple(references), "YXS", error_scale=CAMERA_ERROR_SCALE)


def make_phone_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    """A crop of a small sensor's raw photograph, developed to sRGB without noise reduction."""
    scene = blur_image(_draw_scene(sources, rng, 208, is_color=True) / 255, rng.uniform(0.8, 3))
    # A crop of many megapixels has little contrast, and may have a fine texture.
    mean = scene.mean(axis=(0, 1))
    scene = (mean + draw_log_uniform(rng, 0.05, 1) * (scene - mean)) * rng.uniform(0.2, 1)
    texture = blur_image(rng.standard_normal((*scene.shape[:2], 1)), rng.uniform(0.6, 2.5))
    scene *= np.exp(draw_log_uniform(rng, 0.003, 0.06) * texture / texture.std())
    gains = np.array([rng.uniform(1.4, 2.5), 1, rng.uniform(1.3, 2.5)])
    color_matrix = np.eye(3) + (COLOR_MATRIX - np.eye(3)) * rng.uniform(0.5, 1.3)
    sites = np.add.outer(*(np.arange(side) % 2 for side in scene.shape[:2]))
    linear = np.interp(scene, CURVE_INPUTS, SRGB_CURVE) @ np.linalg.inv(color_matrix).T / gains
    mosaic = np.take_along_axis(linear, sites[..., None], 2)[..., 0].clip(0)
    gain = draw_log_uniform(rng, 1e-4, 1.2e-2)
    noisy_mosaic = gain * rng.normal(rng.poisson(mosaic / gain), rng.uniform(0.3, 2))

    def develop_mosaic(samples: NDArray) -> NDArray:
        colors = demosaic_linearly(samples * gains[sites], sites, 1) @ color_matrix.T
        return 255 * np.interp(colors, SRGB_CURVE, CURVE_INPUTS)

    noisy = np.rint(develop_mosaic(noisy_mosaic)).astype(np.uint8)
    return ErrorCase(noisy, (develop_mosaic(mosaic),), "YXS", error_scale=PHONE_ERROR_SCALE)


def make_real_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    noisy, clean = sources.real_pairs[rng.integers(len(sources.real_pairs))]
    top, left = rng.integers(len(noisy) - 320, size=2)
    crop = np.s_[top : top + 320, left : left + 320]
    return ErrorCase(noisy[crop], (clean[crop],), "YXS")


def make_mosaic_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    x_trans = "GGRGGBGGBGGRBRGRBGGGBGGRGGRGGBRBGBRG"
    pattern = draw_choice(rng, ["RGGB", "GRBG", "BGGR", x_trans])
    clean = raw.make_clean_mosaic(_draw_scene(sources, rng, 180, is_color=True), pattern)
    gain = draw_log_uniform(rng, 1, 80)
    sigma = gain * rng.uniform(0.5, 2)
    noisy = raw.add_sensor_noise(clean, gain, sigma**2, int(rng.integers(2**31)))
    noise = draw_choice(rng, [None, NoiseModel.from_parameters(sigma=sigma, gain=gain)])
    return ErrorCase(noisy.astype(np.float32), (clean,), "YX", noise, pattern)


def _draw_movie(sources: SourceImages, rng: Generator, frame_count: int) -> NDArray:
    """Return two layers that are still, drift or deform."""
    speed = draw_choice(rng, [0, 0, 0.2, 0.7, 2])
    grid = np.indices((STACK_SIZE, STACK_SIZE)) + 40.0
    layers = [_draw_scene(sources, rng, 160, is_color=False) for _ in range(2)]
    alpha = np.clip(20 * draw_random_field(rng, 160, 5) - rng.uniform(0, 40), 0, 1)
    flows = rng.normal(0, 1, (2, 2, 1, 1)) * [[[[speed]]], [[[speed or rng.integers(2)]]]]
    flows = flows + rng.uniform(0, 0.4) * speed * draw_random_field(rng, STACK_SIZE, 6)
    frames = []
    for time in np.arange(frame_count) - frame_count / 2:
        background, foreground, weight = (
            ndimage.map_coordinates(image, grid + time * flow, order=1, mode="mirror")
            for image, flow in zip((*layers, alpha), flows[[0, 1, 1]], strict=True)
        )
        frames.append(background + weight * (foreground - background))
    return np.array(frames)


def _draw_mixture(sources: SourceImages, rng: Generator, frame_count: int) -> NDArray:
    """Return images with weights that vary by frame: spectra, or the activity of cells."""
    count = rng.integers(2, 9)
    images = np.array([_draw_scene(sources, rng, STACK_SIZE, is_color=False) for _ in range(count)])
    weights = rng.exponential(1, (frame_count, count)) ** rng.uniform(1, 3)
    weights = ndimage.gaussian_filter1d(weights, draw_log_uniform(rng, 0.7, 8), axis=0)
    weights *= draw_log_uniform(rng, 0.2, 0.8) ** np.arange(count)
    mixture = np.tensordot(weights, images, 1)
    return 255 * mixture / mixture.max()


def _draw_volume(sources: SourceImages, rng: Generator, frame_count: int) -> NDArray:
    """Return a few classes of tissue with folded borders, texture and blur."""

    def draw_field(sigma: float) -> NDArray:
        values = rng.standard_normal((frame_count, STACK_SIZE, STACK_SIZE), np.float32)
        values = ndimage.gaussian_filter(values, sigma, mode="wrap")
        return values / values.std()

    classes = np.digitize(draw_field(rng.uniform(2, 6)) + 0.2 * draw_field(1.5), (-1, -0.3, 0.6))
    tissue = rng.uniform(20, 200, 4)[classes] + rng.uniform(0, 10) * draw_field(1)
    return ndimage.gaussian_filter(tissue, rng.uniform(0.4, 1.5)).clip(0)


def make_stack_case(sources: SourceImages, rng: Generator) -> ErrorCase:
    draw_stack, axes = draw_choice(
        rng,
        [(_draw_movie, "TYX")] * 4
        + [(_draw_mixture, "TYX"), (_draw_mixture, "EYX"), (_draw_volume, "ZYX")],
    )
    frame_count = round(
        draw_log_uniform(rng, *((8, 120) if draw_stack is _draw_mixture else (2, 48)))
    )
    clean = draw_stack(sources, rng, frame_count)
    if frame_count <= 12 and (variant := rng.random()) < 0.4:
        if variant < 0.25:
            clean, axes = clean[..., None] * rng.uniform(0.5, 1, 3), f"{axes}S"
        elif axes == "TYX":
            volume = _draw_volume(sources, rng, 6)
            clean, axes = 0.7 * volume + 0.3 * clean[:, None], "TZYX"
    case = _add_white_noise(rng, clean, axes, 0.35)
    if rng.random() < 0.12:
        noise = ndimage.gaussian_filter(
            case.noisy - clean, rng.uniform(0.5, 1), axes=(axes.index("Y"), axes.index("X"))
        )
        return case._replace(noisy=(clean + 2 * noise).astype(np.float32), noise=None)
    return case


# Each kind of case, with its count.
CASE_KINDS: dict[str, tuple[Callable[[SourceImages, Generator], ErrorCase], int]] = {
    "white": (make_white_case, 700),
    "measured": (make_measured_case, 400),
    "sky": (make_sky_case, 400),
    "filtered": (make_filtered_case, 240),
    "assorted": (make_assorted_case, 160),
    "camera": (make_camera_case, 340),
    "real": (make_real_case, 200),
    "mosaic": (make_mosaic_case, 100),
    "stack": (make_stack_case, 320),
    "mapped": (make_mapped_case, 160),
    "phone": (make_phone_case, 400),
}
