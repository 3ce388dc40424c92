"""Each wrapper rejects every array that could cause an out-of-bounds access in its kernel."""

import numpy as np
import pytest

from denoise import DenoiseError
from denoise.kernels.simd import LANES
from denoise.methods.interface import PlaneNoise
from denoise.methods.map import likelihood, solver
from denoise.methods.map.prior import fit_prior
from denoise.methods.sure.risk import estimate_excess_risks
from denoise.methods.sure.shrinkage import ShrinkageRule, sum_corrections
from denoise.transforms.batched import BATCH_LENGTH, add_grid, get_block_basis
from denoise.transforms.overlap import BLOCK_AREA, BLOCK_SIDE, OverlappedBlocks


def make_ones(*shape):
    return np.ones(shape, np.float32)


WHITE_NOISE = PlaneNoise(np.ones((1, 1)))
OVERLAP = OverlappedBlocks((48, 64), 16)
RULE = ShrinkageRule(get_block_basis("fourier"), make_ones(BLOCK_AREA), make_ones(BLOCK_AREA), 0.1)
IMAGE, BATCHES = (
    make_ones(*OVERLAP.polyphase_shape),
    make_ones(OVERLAP.block_count // LANES, BATCH_LENGTH),
)
LOOKUP = likelihood.tabulate_variance(WHITE_NOISE, IMAGE)
BLOCKS = likelihood.normalize_blocks(
    BATCHES, make_ones(len(BATCHES), LANES), WHITE_NOISE, LOOKUP, 2
)
RNG = np.random.default_rng(0)

# Each wrapper, as a function of the arguments that reach its kernel, and valid values for them.
WRAPPERS = {
    "add_grid": (
        lambda batches, out: add_grid(batches, OVERLAP, 0, out=out),
        (BATCHES, IMAGE.copy()),
    ),
    "sum_corrections": (
        lambda rule, *images: sum_corrections(rule, OVERLAP, *images),
        (RULE, IMAGE, IMAGE),
    ),
    "estimate_excess_risks": (
        lambda blocks, rule: estimate_excess_risks(
            blocks, WHITE_NOISE, None, rule, make_ones(2), RNG
        ),
        (make_ones(BLOCK_AREA, 2 * LANES), RULE),
    ),
    "fit_prior": (
        lambda rule, *images: fit_prior(rule, OVERLAP, 0, images),
        (RULE, IMAGE, IMAGE, IMAGE),
    ),
    "solve_corrections": (solver.solve_corrections, (RULE.basis, BLOCKS, BATCHES)),
}
FAULTS = {
    "short": lambda array: array[..., :-1].copy(),
    "extra axis": lambda array: array[None],
    "dtype": lambda array: array.astype(np.float16),
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
}


def generate_invalid_copies(value, fault):
    """Yield copies of the nested tuple `value`, each with `fault` applied to one array."""
    if isinstance(value, np.ndarray):
        yield fault(value)
    elif isinstance(value, tuple):
        field_names = getattr(value, "_fields", None)
        for index, element in enumerate(value):
            if field_names and field_names[index] == "subbands":  # no kernel reads it
                continue
            for invalid_element in generate_invalid_copies(element, fault):
                elements = (*value[:index], invalid_element, *value[index + 1 :])
                yield type(value)(*elements) if field_names else elements


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", WRAPPERS)
def test_any_invalid_array_is_rejected(name, fault):
    wrapper, arguments = WRAPPERS[name]
    wrapper(*arguments)
    cases = list(generate_invalid_copies(arguments, FAULTS[fault]))
    assert len(cases) >= len(arguments)
    for case in cases:
        with pytest.raises(DenoiseError, match="expected"):
            wrapper(*case)


def test_two_dimensional_threshold_factors_are_rejected():
    with pytest.raises(DenoiseError, match="factors is"):
        estimate_excess_risks(
            make_ones(BLOCK_AREA, LANES), WHITE_NOISE, None, RULE, make_ones(2, 2), RNG
        )


def test_read_only_output_is_rejected():
    read_only_image = IMAGE.copy()
    read_only_image.flags.writeable = False
    with pytest.raises(DenoiseError, match="read-only"):
        add_grid(BATCHES, OVERLAP, 0, out=read_only_image)


@pytest.mark.parametrize("shape", [(48, 50), (32, 48), (0, 48), (-48, 48)])
def test_shape_must_be_whole_blocks_with_a_border(shape):
    with pytest.raises(DenoiseError, match="whole blocks"):
        OverlappedBlocks(shape, 16)


@pytest.mark.parametrize("grid_count", [1, 16, 64, 300])
def test_every_block_of_every_grid_lies_inside_the_polyphase_array(grid_count):
    for rows, columns in np.ndindex(9, 40):
        overlap = OverlappedBlocks(
            (BLOCK_SIDE * (rows + 3), BLOCK_SIDE * (columns + 3)), grid_count
        )
        row_length = overlap.polyphase_shape[1]
        assert overlap.block_count % LANES == 0
        assert 0 <= overlap.offsets.min() <= overlap.offsets.max() < BLOCK_AREA * row_length
        assert (overlap.offsets % row_length).max() + overlap.block_count <= row_length
