"""Levenberg-Marquardt on batches of blocks: `denoise.hirakawa.maximise_posterior`, compiled.

The unknown is the correction ψ = x − y. Its DC coefficient is always 0, which preserves the flux.
"""

from typing import NamedTuple

from numpy.typing import NDArray

from denoise.hirakawa import posterior
from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.simd import LANES, allocate_aligned, make_zero_vector
from denoise.methods.map import likelihood
from denoise.methods.map.likelihood import NormalizedBlocks
from denoise.transforms import batched
from denoise.transforms.batched import BATCH_LENGTH, Batch, BlockBasis, Vector, load_at, store_at
from denoise.transforms.checks import check_arrays
from denoise.transforms.overlap import BLOCK_AREA

MAX_STEPS = 8
CG_STEP_COUNT = 3  # conjugate gradient steps; even a partial solution is an ascent direction
# A block has converged when its predicted gain in log-posterior is below this.
TOLERANCE = 0.05
EPSILON = 1e-30  # avoids 0/0 in a block that is already at its maximum


class _SolverState(NamedTuple):
    noisy: Batch  # y
    accepted: Batch  # the best ψ so far
    step: Batch
    trial: Batch  # the candidate ψ
    variances: Batch  # h² at each pixel f; this and the next two are evaluated at `trial`
    gradient: Batch  # d log p(y | x) / df
    fisher: Batch  # the diagonal of the Fisher information
    residual: Batch  # this and the next two are the vectors of conjugate gradients
    direction: Batch
    product: Batch
    scratch: Batch
    log_posterior: Batch  # this and the rest use only LANES entries, one for each block
    trial_log_posterior: Batch
    damping: Batch
    active: Batch  # 1 where the step is taken, else 0


def solve_corrections(
    basis: BlockBasis,
    blocks: NormalizedBlocks,
    precisions: NDArray,
    max_steps: int = MAX_STEPS,
    tolerance: float = TOLERANCE,
) -> NDArray:
    """Return each pixel's maximum a posteriori correction, in image units, as batches.

    `precisions` holds each coefficient's prior precision, in the shape of `blocks.pixels`.
    """
    basis.check()
    blocks.check()
    check_arrays(blocks.pixels.shape, precisions=precisions)
    corrections = allocate_aligned(precisions.shape)
    state = _SolverState(*allocate_aligned((len(_SolverState._fields), BATCH_LENGTH)))
    _solve_batches(basis, blocks, precisions, (max_steps, tolerance), state, corrections)
    corrections.reshape(-1, BLOCK_AREA, LANES)[...] *= blocks.stds[:, None]
    return corrections


@compile_kernel
def _solve_batches(
    basis: BlockBasis,
    blocks: NormalizedBlocks,
    precisions: NDArray,
    stopping_criteria: tuple[int, float],
    state: _SolverState,
    corrections: NDArray,
) -> None:
    max_steps, tolerance = stopping_criteria
    for batch_index in range(len(corrections)):
        batch_precisions = precisions[batch_index]
        batched.transform_without_mean(
            basis, blocks.pixels[batch_index], state.noisy, state.scratch
        )
        for index in range(BATCH_LENGTH):  # the Wiener estimate is the maximum if h is constant
            state.trial[index] = (
                -state.noisy[index] * batch_precisions[index] / (1 + batch_precisions[index])
            )
            state.accepted[index] = state.trial[index]
        _evaluate_trial(
            basis, blocks, batch_index, batch_precisions, state, corrections[batch_index]
        )
        store_at(state.damping, 0, make_zero_vector())
        for _ in range(max_steps):
            store_at(state.log_posterior, 0, load_at(state.trial_log_posterior, 0))
            if not _propose_step(basis, batch_precisions, tolerance, state):
                break
            _evaluate_trial(
                basis, blocks, batch_index, batch_precisions, state, corrections[batch_index]
            )
            if not _accept_steps(state):
                _evaluate_trial(
                    basis, blocks, batch_index, batch_precisions, state, corrections[batch_index]
                )


@compile_helper
def _evaluate_trial(
    basis: BlockBasis,
    blocks: NormalizedBlocks,
    batch_index: int,
    precisions: Batch,
    state: _SolverState,
    corrections: Batch,
) -> None:
    """Compute the pixels' `corrections`, the log-posterior and its derivatives at `state.trial`."""
    batched.transform_batch(basis, state.trial, corrections, state.scratch)
    likelihood.evaluate_variances(blocks, batch_index, corrections, state.variances, state.gradient)
    likelihood.compute_derivatives(corrections, state.variances, state.gradient, state.fisher)
    log_prior, sums = make_zero_vector(), state.trial_log_posterior
    for offset in range(0, BATCH_LENGTH, LANES):
        clean = load_at(state.noisy, offset) + load_at(state.trial, offset)
        log_prior -= load_at(precisions, offset) * clean * clean
    store_at(sums, 0, log_prior * 0.5)
    likelihood.add_log_likelihood(corrections, state.variances, state.scratch, sums)


@compile_helper
def _propose_step(
    basis: BlockBasis, precisions: Batch, tolerance: float, state: _SolverState
) -> bool:
    """Set `state.trial` one step from the accepted ψ. Return False if all blocks have converged."""
    batched.transform_batch(basis, state.gradient, state.residual, state.scratch)
    for index in range(BATCH_LENGTH):
        state.residual[index] -= precisions[index] * (state.noisy[index] + state.accepted[index])
    store_at(state.active, 0, _run_conjugate_gradients(basis, precisions, state))
    any_active = False
    for lane in range(LANES):
        state.active[lane] = state.active[lane] > tolerance
        any_active |= state.active[lane] > 0
    _add_scaled(state.trial, state.accepted, load_at(state.active, 0), state.step)
    return any_active


@compile_helper
def _accept_steps(state: _SolverState) -> bool:
    """Accept each step that raised its block's posterior. Return False if any was rejected."""
    all_accepted = True
    for lane in range(LANES):
        if state.active[lane] and state.trial_log_posterior[lane] > state.log_posterior[lane]:
            state.damping[lane] /= posterior.DAMPING_FACTOR
        elif state.active[lane]:
            state.damping[lane] = state.damping[lane] * posterior.DAMPING_FACTOR + 1
            state.active[lane], all_accepted = 0, False
    _add_scaled(state.trial, state.accepted, load_at(state.active, 0), state.step)
    for index in range(BATCH_LENGTH):
        state.accepted[index] = state.trial[index]
    return all_accepted


@compile_helper
def _run_conjugate_gradients(basis: BlockBasis, precisions: Batch, state: _SolverState) -> Vector:
    """Solve (Fisher + precisions + λI)·step = residual, and return the predicted gain."""
    diagonal, predicted_gain, previous_norm = (
        make_zero_vector(),
        make_zero_vector(),
        make_zero_vector() + 1,
    )
    for offset in range(0, BATCH_LENGTH, LANES):
        diagonal += load_at(state.fisher, offset) * (1 / BLOCK_AREA)
        store_at(state.step, offset, make_zero_vector())
        store_at(state.direction, offset, make_zero_vector())
    ridge = diagonal * load_at(state.damping, 0)
    for _ in range(CG_STEP_COUNT):
        norm = make_zero_vector()
        store_at(state.residual, 0, make_zero_vector())  # keeps the block's mean fixed
        for offset in range(0, BATCH_LENGTH, LANES):  # the system's diagonal is the preconditioner
            preconditioned = load_at(state.residual, offset) / (
                load_at(precisions, offset) + diagonal + ridge
            )
            store_at(state.product, offset, preconditioned)
            norm += preconditioned * load_at(state.residual, offset)
        _add_scaled(
            state.direction, state.product, norm / (previous_norm + EPSILON), state.direction
        )
        step_length = norm / (_multiply_system(basis, precisions, ridge, state) + EPSILON)
        _add_scaled(state.step, state.step, step_length, state.direction)
        _add_scaled(state.residual, state.residual, 0 - step_length, state.product)
        predicted_gain, previous_norm = predicted_gain + step_length * norm * 0.5, norm
    return predicted_gain


@compile_helper
def _multiply_system(
    basis: BlockBasis, precisions: Batch, ridge: Vector, state: _SolverState
) -> Vector:
    """Set product = (Fisher + precisions + ridge)·direction, and return their inner product."""
    batched.transform_batch(basis, state.direction, state.product, state.scratch)
    for index in range(BATCH_LENGTH):
        state.product[index] *= state.fisher[index]
    batched.transform_batch(basis, state.product, state.product, state.scratch)
    curvature = make_zero_vector()
    for offset in range(0, BATCH_LENGTH, LANES):
        direction = load_at(state.direction, offset)
        product = load_at(state.product, offset) + (load_at(precisions, offset) + ridge) * direction
        store_at(state.product, offset, product)
        curvature += product * direction
    return curvature


@compile_helper
def _add_scaled(target: Batch, base: Batch, factor: Vector, increment: Batch) -> None:
    """Set target = base + factor·increment."""
    for offset in range(0, BATCH_LENGTH, LANES):
        store_at(target, offset, load_at(base, offset) + factor * load_at(increment, offset))
