"""The merge of a pyramid level's estimates: kernels against numpy, and fitted networks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from denoise.kernels.resample import make_linear_upsampler, resample_planes
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.patch import merging, recipes


def make_candidates(shape, cell_size, scale=1.0):
    base, *alternatives = scale * np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    return merging.MergeCandidates(
        base, tuple(alternatives), np.ones((shape[1], 1, 1), np.float32), cell_size
    )


@pytest.mark.parametrize("cell_size", [4, 8])
def test_difference_products_are_averaged_per_cell(cell_size):
    candidates, out = (
        make_candidates((2, 3, 24, 40), cell_size),
        np.empty((6, 2, 3, 24 // cell_size, 40 // cell_size), "f4"),
    )
    candidates.compute_products(out)
    a, b, c = (alternative - candidates.base for alternative in candidates.alternatives)
    products = np.array([a * a, b * b, c * c, a * b, b * c, c * a])
    cells = products.reshape(6, 2, 3, 24 // cell_size, cell_size, 40 // cell_size, cell_size)
    assert_allclose(out, cells.mean(axis=(4, 6)), atol=1e-5)


@pytest.mark.parametrize("cell_size", [4, 8])
@pytest.mark.parametrize("size", [(8, 8), (21, 35), (32, 17)])
def test_gains_are_interpolated_between_cells(cell_size, size):
    candidates = make_candidates((2, 1, *size), cell_size)
    grid = [-(-side // cell_size) for side in size]
    gains = np.random.default_rng(1).random((3, 2, 1, *grid), np.float32)
    differences = np.array(candidates.alternatives) - candidates.base
    expected = np.sum(
        resample_planes(gains, make_linear_upsampler(cell_size), size) * differences, axis=0
    )
    assert_allclose(candidates.compute_correction(gains), expected, atol=1e-5)


def test_mismatched_cell_grid_is_rejected():
    with pytest.raises(ValueError, match="don't fit"):
        make_candidates((1, 1, 16, 16), 8).compute_correction(np.zeros((3, 1, 1, 3, 2), np.float32))


@pytest.mark.parametrize("name", recipes.load_recipe_table())
def test_differences_far_above_noise_are_damped(name):
    full, half = make_candidates((1, 1, 32, 32), 8, 1e3), make_candidates((1, 1, 16, 16), 4, 1e3)
    result = recipes.build_recipe(name, 0, 2.0).merge.run(full, half, ThreadPool(1))
    assert 0 < abs(result - full.base).max() < 0.1
