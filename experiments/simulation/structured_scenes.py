"""Clean scenes whose detail resembles noise: codes, spectra, lattices, speckle and fractals.

Each is float32 (size, size, 3) from 0 to 1. `HELD_OUT_SCENES` are never used for fitting.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft, ndimage

from experiments.simulation.choice import draw_choice
from experiments.simulation.scenes import (
    blur_image,
    draw_log_uniform,
    draw_random_field,
    generate_leaves,
    generate_point_sources,
)


def _normalize_plane(rng: Generator, plane: NDArray) -> NDArray:
    """Return `plane` as a tinted image of random contrast, without clipping."""
    unit_plane = (plane - plane.min()) / (np.ptp(plane) + 1e-30)
    contrast = rng.uniform(0.25, 0.9)
    gray = rng.uniform(0.03, 0.97 - contrast) + contrast * unit_plane
    return (gray[..., None] * rng.uniform(0.7, 1, 3)).astype(np.float32)


def _draw_coordinates(rng: Generator, image_size: int, max_warp: float) -> NDArray:
    """Return the row and column of each pixel on a grid that may be rotated and warped."""
    warp, angle = draw_choice(rng, [0, 0, max_warp]), draw_choice(rng, [0, 0, rng.uniform(0, 1.5)])
    grid = np.indices((image_size, image_size)) + [
        warp * rng.random() * draw_random_field(rng, image_size, 6) for _ in "yx"
    ]
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return np.tensordot(rotation, grid, 1)


def generate_lines(rng: Generator, image_size: int) -> NDArray:
    """A profile that is nearly constant along one axis: bars, spectral lines or wood."""
    length = 4 * image_size
    profile = draw_choice(
        rng,
        [
            np.repeat(np.arange(length) % 2, rng.integers(1, rng.integers(3, 9), length))[:length],
            rng.standard_normal(length),
            rng.exponential(1, length) * (rng.random(length) < rng.uniform(0.05, 0.5)),
        ],
    ).astype(float)
    profile = ndimage.gaussian_filter1d(profile, draw_choice(rng, [0.1, rng.uniform(0.3, 1.2)]))
    columns = _draw_coordinates(rng, image_size, 3)[1] + 2 * image_size
    plane = np.interp(columns, np.arange(length), profile)
    if rng.random() < 0.4:
        drift = rng.standard_normal((image_size, image_size))
        drift = blur_image(drift, (draw_log_uniform(rng, 5, 90), rng.uniform(0.3, 1.2)))
        plane = rng.random() * plane / plane.std() + drift / drift.std()
    return _normalize_plane(rng, plane)


def generate_modules(rng: Generator, image_size: int) -> NDArray:
    """Random cells of a few grey values, as in a matrix code, a microarray or a porous solid."""
    module_size = draw_choice(rng, [2, 2, 3, 4, rng.uniform(1.5, 6)])
    values = rng.integers(0, draw_choice(rng, [2, 2, 2, 4]), (image_size, image_size))
    indices = (_draw_coordinates(rng, image_size, 2) // module_size).astype(int) % image_size
    plane = values[*indices].astype(float)
    return _normalize_plane(rng, blur_image(plane, draw_choice(rng, [0, rng.uniform(0.4, 1.3)])))


def generate_lattice(rng: Generator, image_size: int) -> NDArray:
    """A few sharp waves and their products: moiré, fringes or an atomic lattice."""
    grid = _draw_coordinates(rng, image_size, 1)
    max_frequency = rng.uniform(0.6, np.pi)
    waves = [
        np.cos(np.tensordot(rng.uniform(-1, 1, 2) * max_frequency, grid, 1) + rng.uniform(0, 7))
        for _ in range(rng.integers(1, 4))
    ]
    plane = draw_choice(rng, [np.sum(waves, 0), np.prod(waves, 0), np.exp(np.sum(waves, 0) / 2)])
    envelope = np.exp(draw_choice(rng, [0, 0.3]) * draw_random_field(rng, image_size, 5))
    return _normalize_plane(rng, plane * envelope)


def generate_diffraction(rng: Generator, image_size: int) -> NDArray:
    """The speckle of coherent light behind a rough aperture, often with a bright core."""
    radius = np.hypot(*np.indices((image_size, image_size)) - image_size / 2)
    roughness = blur_image(rng.standard_normal(radius.shape), draw_choice(rng, [0, 0.6, 1, 2]))
    aperture = (radius < image_size * rng.uniform(0.04, 0.25)) * (
        draw_choice(rng, [0, 1]) + roughness / roughness.std()
    )
    intensity = abs(fft.fftshift(fft.fft2(aperture))) ** 2
    intensity /= np.quantile(intensity, draw_choice(rng, [0.9, 0.99, 0.999])) * 3
    return np.dstack([np.minimum(intensity, 1e3)] * 3).astype(np.float32)


def generate_fractal(rng: Generator, image_size: int) -> NDArray:
    """A Gaussian field with a power-law or a band-limited spectrum: relief, cloud or turbulence."""
    if rng.random() < 0.65:
        plane = draw_random_field(rng, image_size, rng.uniform(2, 3.6))
    else:
        plane = blur_image(rng.standard_normal((image_size,) * 2), draw_log_uniform(rng, 1.8, 4))
    return _normalize_plane(rng, plane)


def generate_sand(rng: Generator, image_size: int) -> NDArray:
    """Even, pixel-sized grain with dark specks, as in sand, asphalt or paper, around objects."""
    shape = (image_size, image_size)
    is_speck = rng.random(shape) < draw_log_uniform(rng, 0.08, 0.6)
    specks = blur_image(rng.exponential(1, shape) * is_speck, rng.uniform(0.3, 0.7))
    grain = blur_image(rng.standard_normal(shape), rng.uniform(0.4, 0.7))
    plane = (specks.mean() - specks) / specks.std()
    plane += rng.uniform(0, 1.3) * grain / grain.std()
    plane += rng.uniform(0, 1.5) * draw_random_field(rng, image_size, rng.uniform(2, 4))
    is_object = draw_random_field(rng, image_size, 6, 150) > rng.uniform(1, 3.5)
    objects = rng.uniform(5, 20) * (generate_leaves(rng, image_size)[..., 1] - 0.5)
    return _normalize_plane(rng, np.where(is_object, objects, plane))


def generate_halftone(rng: Generator, image_size: int) -> NDArray:
    """A printed dot screen."""
    tones = blur_image(generate_leaves(rng, image_size)[..., 1], rng.uniform(2, 5))
    rows, columns = _draw_coordinates(rng, image_size, 0) * 2 * np.pi / rng.uniform(2.8, 7)
    is_inked = (np.cos(rows) + np.cos(columns)) / 4 + 0.5 > tones
    return _normalize_plane(rng, blur_image(is_inked.astype(float), rng.uniform(0, 0.8)))


def generate_ridges(rng: Generator, image_size: int) -> NDArray:
    """A labyrinth with one wavelength, as in a fingerprint or magnetic domains."""
    plane, sigma = rng.standard_normal((image_size, image_size)), rng.uniform(0.7, 2)
    for _ in range(8):
        plane = blur_image(plane, sigma) - blur_image(plane, 1.6 * sigma)
        plane = np.tanh(2 * plane / plane.std())
    return _normalize_plane(rng, plane)


def generate_grains(rng: Generator, image_size: int) -> NDArray:
    """Voronoi cells of random brightness, as in an etched metal."""
    is_seed = rng.random((image_size, image_size)) < draw_log_uniform(rng, 0.003, 0.1)
    nearest = ndimage.distance_transform_edt(~is_seed, return_distances=False, return_indices=True)
    return _normalize_plane(
        rng, blur_image(rng.random(is_seed.shape)[*nearest], rng.uniform(0, 0.8))
    )


def generate_rings(rng: Generator, image_size: int) -> NDArray:
    """A zone plate, whose frequency rises to the Nyquist limit."""
    offsets = np.indices((image_size, image_size)) - rng.uniform(0, image_size, (2, 1, 1))
    phase = np.sum(offsets**2, axis=0) * rng.uniform(0.5, 2) / image_size
    return _normalize_plane(rng, np.cos(phase))


def generate_motif(rng: Generator, image_size: int) -> NDArray:
    """A small random tile, repeated: a fabric, a mesh, a screen or a chip."""
    height, width = rng.integers(2, rng.integers(4, 17), 2)
    tile = draw_choice(rng, [rng.random((height, width)), rng.random((height, width)).round()])
    grid = _draw_coordinates(rng, image_size, 2) / draw_choice(rng, [1, rng.uniform(1, 2)])
    plane = ndimage.map_coordinates(tile, grid, order=1, mode="grid-wrap")
    shading = draw_random_field(rng, image_size, rng.uniform(3, 5))
    plane = plane * np.exp(rng.uniform(0, 0.4) * shading) + rng.uniform(0, 0.4) * shading
    return _normalize_plane(rng, blur_image(plane, draw_choice(rng, [0, rng.uniform(0.3, 0.9)])))


def generate_composite(rng: Generator, image_size: int) -> NDArray:
    """A random field after one to three random filters, each followed by a nonlinearity."""
    plane = rng.standard_normal((image_size, image_size))
    for _ in range(rng.integers(1, 4)):
        sigmas = draw_log_uniform(rng, 0.9, 3.5) * np.exp(rng.normal(0, 0.4, 2) * rng.integers(2))
        plane = blur_image(plane, tuple(sigmas.clip(0.7)))
        plane -= draw_choice(rng, [0, 0, 1]) * blur_image(plane, tuple(1.5 * sigmas))
        plane = (plane - plane.mean()) / (plane.std() + 1e-30) + rng.normal(0, 0.5)
        plane = draw_choice(rng, _NONLINEARITIES)(plane * draw_log_uniform(rng, 1, 3))
    plane += rng.uniform(0, 1) * plane.std() * draw_random_field(rng, image_size, 4)
    return _normalize_plane(rng, blur_image(plane, draw_choice(rng, [0, rng.uniform(0.3, 0.9)])))


_NONLINEARITIES: tuple[Callable[[NDArray], NDArray], ...] = (
    np.sign,
    np.abs,
    np.floor,
    np.sin,
    lambda plane: np.tanh(2 * plane),
    lambda plane: np.exp(-(plane**2)),
    lambda plane: plane.clip(0),
    lambda plane: ndimage.maximum_filter(plane, 3),
)


def generate_circuit(rng: Generator, image_size: int) -> NDArray:
    """Thin horizontal and vertical segments, as in a circuit or a street map."""
    plane = np.zeros((image_size, image_size))
    max_length, width = int(draw_log_uniform(rng, 5, 50)), rng.integers(1, 3)
    for _ in range(int(rng.uniform(0.3, 1.5) * image_size**2 / max_length / width)):
        (top, left), length = rng.integers(0, image_size, 2), rng.integers(3, max_length)
        layer, brightness = draw_choice(rng, [(plane, 0.6), (plane.T, 1)])
        layer[top : top + width, left : left + length] = brightness
    return _normalize_plane(rng, blur_image(plane, rng.uniform(0, 0.9)))


def generate_foam(rng: Generator, image_size: int) -> NDArray:
    """Shaded bubbles that fill the frame, as in a foam, a powder or a fibre bundle."""
    is_seed = rng.random((image_size, image_size)) < draw_log_uniform(rng, 0.005, 0.08)
    plane = ndimage.distance_transform_edt(~is_seed) ** rng.uniform(0.7, 2)
    return _normalize_plane(rng, blur_image(plane, rng.uniform(0, 0.7)))


def generate_strata(rng: Generator, image_size: int) -> NDArray:
    """Folded and faulted layers with a band-limited pulse, as in a seismic section."""
    sigma = rng.uniform(0.8, 2)
    trace = ndimage.gaussian_filter1d(rng.laplace(size=4 * image_size), sigma, order=2)
    faults = np.floor(draw_random_field(rng, image_size, 7, 200)) * rng.uniform(2, 9)
    depths = _draw_coordinates(rng, image_size, 15)[0] + faults + 2 * image_size
    return _normalize_plane(rng, np.interp(depths, np.arange(len(trace)), trace))


STRUCTURED_SCENES = {
    "lines": generate_lines,
    "modules": generate_modules,
    "lattice": generate_lattice,
    "diffraction": generate_diffraction,
    "fractal": generate_fractal,
    "stars": generate_point_sources,
    "sand": generate_sand,
    "halftone": generate_halftone,
    "ridges": generate_ridges,
    "grains": generate_grains,
    "rings": generate_rings,
    "motif": generate_motif,
    "composite": generate_composite,
}
HELD_OUT_SCENES = {"circuit": generate_circuit, "foam": generate_foam, "strata": generate_strata}
