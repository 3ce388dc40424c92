"""Generators of clean scenes, as float32 (height, width, 3) with values from 0 to 1."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from scipy import fft, ndimage

from experiments.simulation.choice import draw_choice


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def blur_image(image: NDArray, sigma: float | tuple[float, float]) -> NDArray:
    return ndimage.gaussian_filter(image, sigma, axes=(0, 1), truncate=3)


def resize_image(
    image: NDArray, size: tuple[int, int], kernel: int = Image.Resampling.LANCZOS
) -> NDArray:
    """Resize `image` (height, width, channels) to `size`, without rounding."""
    planes = (Image.fromarray(plane) for plane in np.moveaxis(image.astype(np.float32), 2, 0))
    return np.dstack([np.asarray(plane.resize(size[::-1], kernel)) for plane in planes])


def draw_random_field(
    rng: Generator, image_size: int, slope: float, scale: float = np.inf
) -> NDArray:
    """Return a unit Gaussian field with power ∝ frequency^−`slope` at wavelengths below `scale`."""
    squared_frequencies = (
        np.add.outer(fft.fftfreq(image_size) ** 2, fft.rfftfreq(image_size) ** 2) + scale**-2.0
    )
    squared_frequencies[0, 0] = np.inf
    spectrum = fft.rfft2(rng.standard_normal((image_size, image_size))) * squared_frequencies ** (
        -slope / 4
    )
    field = fft.irfft2(spectrum, (image_size, image_size))
    return (field / field.std()).astype(np.float32)


def _mix_to_rgb(rng: Generator, *planes: NDArray) -> NDArray:
    image = np.dstack(planes) @ rng.uniform(0.2, 1, (len(planes), 3))
    low, high = np.percentile(image[::4, ::4], (0.2, 99.8))
    return np.clip(0.05 + 0.9 * (image - low) / (high - low + 1e-9), 0, 1).astype(np.float32)


def _render_shapes(
    rng: Generator, image_size: int, draw_shapes: Callable[[ImageDraw.ImageDraw, int], None]
) -> NDArray:
    canvas = Image.new("RGB", (2 * image_size, 2 * image_size), tuple(rng.integers(0, 256, 3)))
    draw_shapes(ImageDraw.Draw(canvas), 2 * image_size)
    image = (
        np.asarray(canvas.resize((image_size, image_size), Image.Resampling.LANCZOS), np.float32)
        / 255
    )
    shading = np.exp(rng.uniform(0, 0.3) * draw_random_field(rng, image_size, rng.uniform(2.5, 4)))
    return np.clip(image * shading[..., None], 0, 1)


def _draw_colors(rng: Generator, count: int) -> list[tuple[int, ...]]:
    hue = rng.uniform(0.5, 1, 3) + rng.uniform(0, 0.2) * rng.standard_normal((count, 3))
    intensities = rng.uniform(rng.uniform(0, 0.7), 1, (count, 1))
    return list(map(tuple, np.clip(255 * hue * intensities, 0, 255).astype(int).tolist()))


def generate_leaves(rng: Generator, image_size: int) -> NDArray:
    """Generate a dead-leaves image, from gravel to pebbles."""

    def draw_shapes(draw: ImageDraw.ImageDraw, canvas_size: int) -> None:
        min_radius = draw_log_uniform(rng, 2, 12)
        count = min(int(canvas_size**2 / min_radius**2 / 4), 40_000)
        radii = np.minimum(
            min_radius * rng.random(count) ** -rng.uniform(0.15, 0.5), canvas_size / 8
        )
        semi_axes = radii[:, None] * rng.uniform(0.6, 1.4, (count, 2))
        centers = rng.uniform(0, canvas_size, (count, 2))
        boxes = np.hstack([centers - semi_axes, centers + semi_axes]).tolist()
        for box, color in zip(boxes, _draw_colors(rng, count), strict=True):
            draw.ellipse(box, color)

    return _render_shapes(rng, image_size, draw_shapes)


def generate_fibers(rng: Generator, image_size: int) -> NDArray:
    """Generate straw, grass or fur."""

    def draw_shapes(draw: ImageDraw.ImageDraw, canvas_size: int) -> None:
        length, width = draw_log_uniform(rng, 10, 150), int(rng.integers(1, 7))
        count = min(int(2 * canvas_size**2 / length / width), 60_000)
        starts = rng.uniform(0, canvas_size, (count, 2))
        flow = draw_random_field(rng, 32, 5)[*(starts * 32 / canvas_size).astype(int).T]
        angles = flow + draw_log_uniform(rng, 0.1, 3) * rng.standard_normal(count)
        steps = length * rng.random((count, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
        lines = np.hstack([starts - steps, starts + steps]).tolist()
        for line, color in zip(lines, _draw_colors(rng, count), strict=True):
            draw.line(line, color, width)

    return _render_shapes(rng, image_size, draw_shapes)


def generate_tissue(rng: Generator, image_size: int) -> NDArray:
    """Generate a micrograph of a section with two stains: dense nuclei and warped fibres."""
    grid = np.indices((image_size, image_size), np.float32)
    grid[0] *= rng.uniform(0.3, 1)
    warped = grid + [
        rng.uniform(3, 25) * draw_random_field(rng, image_size, 5, 150) for _ in range(2)
    ]
    scale = draw_log_uniform(rng, 6, 40)
    strands = draw_random_field(rng, image_size, rng.uniform(2.5, 5), scale)
    strands = ndimage.map_coordinates(strands, warped, order=1, mode="grid-wrap")
    strands = np.exp(rng.uniform(0.2, 0.7) * (strands if rng.random() < 0.6 else -2 * abs(strands)))
    strands *= np.clip(rng.uniform(1, 3) + draw_random_field(rng, image_size, 4, 200), 0.05, 1.5)
    nuclei = 1 / (
        1 + np.exp(-4 * (draw_random_field(rng, image_size, 7, 2 * scale) - rng.uniform(0.5, 1.5)))
    )
    nuclei *= 1 + 0.25 * draw_random_field(rng, image_size, 3, scale / 2)
    density = np.dstack([strands, nuclei]) @ rng.uniform(0.1, 0.9, (2, 3))
    return blur_image(0.95 * np.exp(-density.clip(0)).astype(np.float32), rng.uniform(0.3, 1.3))


def _draw_points(rng: Generator, image_size: int, density: float, pareto_shape: float) -> NDArray:
    points, count = np.zeros((image_size, image_size), np.float32), int(density * image_size**2) + 1
    np.add.at(
        points,
        tuple(rng.integers(0, image_size, (2, count))),
        rng.pareto(pareto_shape, count) + 0.2,
    )
    return points


def generate_sky(rng: Generator, image_size: int) -> NDArray:
    """Generate a sparse or crowded star field on a diffuse background."""
    psf_sigma = rng.uniform(0.3, 2.2)
    stars = blur_image(
        _draw_points(rng, image_size, draw_log_uniform(rng, 2e-4, 0.1), 1.2), psf_sigma
    ) * (1 + 6 * psf_sigma**2)
    glow = np.exp(draw_random_field(rng, image_size, rng.uniform(3, 5))) * draw_log_uniform(
        rng, 1e-3, 0.04
    )
    image = rng.uniform(0.01, 0.2) + np.dstack([stars * draw_log_uniform(rng, 0.02, 0.3), glow]) @ (
        rng.uniform(0.6, 1, (2, 3))
    )
    return np.minimum(image, 1).astype(np.float32)


def generate_point_sources(rng: Generator, image_size: int) -> NDArray:
    """Generate point sources, from single molecules to a star cluster, often on black."""
    points, count = (
        np.zeros((image_size, image_size), np.float32),
        int(draw_log_uniform(rng, 5e-4, 0.25) * image_size**2) + 1,
    )
    amplitudes = np.exp(-rng.uniform(0, rng.uniform(0, 5), count))
    np.add.at(points, tuple(rng.integers(0, image_size, (2, count))), amplitudes)
    image = blur_image(points, draw_choice(rng, [0, 0.5, rng.uniform(0.4, 2), rng.uniform(0.4, 2)]))
    background = draw_choice(rng, [0, 1, 1]) * draw_log_uniform(rng, 1e-4, 0.5)
    return np.dstack([background + (1 - background) * image / image.max()] * 3).astype(np.float32)


def generate_cells(rng: Generator, image_size: int) -> NDArray:
    """Generate fluorescent cell bodies, filaments and puncta on a dark background."""
    bodies = np.clip(
        draw_random_field(rng, image_size, 7, draw_log_uniform(rng, 30, 300)) - rng.uniform(-1, 1),
        0,
        0.5,
    )
    grain = np.exp(rng.uniform(0.1, 0.6) * draw_random_field(rng, image_size, 3, 25))
    filaments = np.exp(
        -((draw_random_field(rng, image_size, 6, draw_log_uniform(rng, 20, 200)) / 0.12) ** 2)
    )
    puncta = 10 * np.minimum(_draw_points(rng, image_size, draw_log_uniform(rng, 1e-3, 0.05), 3), 3)
    components = np.dstack([grain, filaments, puncta]) * (
        bodies[..., None] + draw_log_uniform(rng, 1e-4, 0.1)
    )
    image = blur_image(
        components @ (rng.random((3, 1)) * rng.uniform(0.1, 1, (3, 3))), rng.uniform(0.7, 2.5)
    )
    return np.minimum(image / np.percentile(image, 99.8), 1).astype(np.float32)


def generate_text(rng: Generator, image_size: int) -> NDArray:
    """Generate a page of text, sometimes with the lines of a chart."""
    tints = rng.integers(0, [[80], [66]], (2, 3)) * rng.integers(2)  # or pure black and white
    paper, ink = rng.permutation([tints[0], 255 - tints[1]]).tolist()
    page, font_size = (
        Image.new("RGB", (image_size, image_size), tuple(paper)),
        int(draw_log_uniform(rng, 9, 32)),
    )
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(font_size)
    for top in range(0, image_size, int(font_size * draw_log_uniform(rng, 1.1, 3))):
        line = "".join(
            rng.choice(list("abcdefghijklmnopqrstuvwxyzAET019     "), 2 * image_size // font_size)
        )
        draw.text((0, top), line, tuple(ink), font)
    for color in _draw_colors(rng, int(draw_choice(rng, [0, 0, 5, 40]))):
        draw.line(rng.uniform(0, image_size, 8).tolist(), color, int(rng.integers(1, 4)))
    return blur_image(np.asarray(page, np.float32) / 255, draw_choice(rng, [0, 0.4, 0.8]))


def generate_terrain(rng: Generator, image_size: int) -> NDArray:
    """Generate a height map or its shaded relief."""
    heights = draw_random_field(rng, image_size, rng.uniform(3.2, 4.4))
    if rng.random() < 0.5:
        heights = abs(heights) + 0.4 * abs(draw_random_field(rng, image_size, 3.8, 100))  # ridges
    if rng.random() < 0.5:
        return _mix_to_rgb(rng, heights)
    roughness = np.exp(0.5 * draw_random_field(rng, image_size, 4))
    return _mix_to_rgb(rng, np.tanh(8 * roughness * np.gradient(heights, axis=0)), heights / 3)


def generate_grain(rng: Generator, image_size: int) -> NDArray:
    """Generate sand, bark or foliage: nearly Gaussian, but non-uniform and coarser than noise."""
    slope, scale = rng.uniform(0.8, 2.6), draw_log_uniform(rng, 8, 200)
    field = blur_image(
        draw_random_field(rng, image_size, slope, scale), tuple(rng.uniform(0.35, 0.9, 2))
    )
    skew = rng.uniform(-0.3, 0.3)
    field = np.exp(skew * field / field.std()) * np.sign(skew)
    field = (
        (field - field.mean())
        / field.std()
        * np.exp(rng.uniform(0.1, 0.5) * draw_random_field(rng, image_size, rng.uniform(2, 4)))
    )
    return 0.5 + rng.uniform(0.3, 1) * (
        _mix_to_rgb(rng, field, rng.uniform(0, 2) * draw_random_field(rng, image_size, 3.5)) - 0.5
    )


def generate_smooth_shading(rng: Generator, image_size: int) -> NDArray:
    """Generate low-frequency shading without detail."""
    image = _mix_to_rgb(
        rng, *(draw_random_field(rng, image_size, rng.uniform(5, 8)) for _ in range(2))
    )
    return 0.4 + (image - 0.4) * draw_log_uniform(rng, 0.02, 1)


def generate_pattern(rng: Generator, image_size: int) -> NDArray:
    """Generate a periodic pattern, such as a weave, a mesh or blinds."""
    grid = np.indices((image_size, image_size)) + [
        rng.uniform(0, 3) * draw_random_field(rng, image_size, 5) for _ in "yx"
    ]
    angle, period = draw_choice(rng, [0, rng.uniform(0, np.pi)]), draw_log_uniform(rng, 2.5, 20)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    vertical, horizontal = np.tanh(2 * np.sin(np.tensordot(rotation, grid, 1) * 2 * np.pi / period))
    weave = (
        vertical
        + draw_choice(rng, [0, 1]) * horizontal
        + draw_choice(rng, [0, 1]) * vertical * horizontal
    )
    return _mix_to_rgb(
        rng,
        weave * np.exp(0.3 * draw_random_field(rng, image_size, 3)),
        draw_random_field(rng, image_size, 4),
    )


def generate_labels(rng: Generator, image_size: int) -> NDArray:
    """Generate a label map, which is noiseless however fine its regions are."""
    class_count = int(draw_log_uniform(rng, 2, 60))
    field = draw_random_field(rng, image_size, 6, draw_log_uniform(rng, 3, 200))
    classes = np.digitize(field, np.quantile(field, np.sort(rng.random(class_count - 1))))
    return (rng.integers(0, 256, (class_count, 3)) / np.float32(255))[classes].astype(np.float32)


SCENE_GENERATORS = {
    "leaves": generate_leaves,
    "fibres": generate_fibers,
    "tissue": generate_tissue,
    "sky": generate_sky,
    "cells": generate_cells,
    "text": generate_text,
    "terrain": generate_terrain,
    "grain": generate_grain,
    "smooth": generate_smooth_shading,
    "pattern": generate_pattern,
    "labels": generate_labels,
}
