from functools import reduce

import numpy as np
import pytest
import scipy.linalg

from denoise.hirakawa import Transform


@pytest.fixture(
    params=[("hadamard", (8,)), ("hadamard", (2, 4)), ("fourier", (8,)), ("fourier", (3, 4))],
    ids=str,
)
def transform(request):
    return Transform(*request.param)


@pytest.fixture
def phi(transform):
    """The explicit matrix Φ, as section 2 defines it."""
    build_axis_matrix = scipy.linalg.hadamard if transform.kind == "hadamard" else scipy.linalg.dft
    return reduce(np.kron, map(build_axis_matrix, transform.shape))


@pytest.fixture
def rng():
    return np.random.default_rng(0)
