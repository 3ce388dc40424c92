"""Explicit float32 SIMD vectors for numba kernels, which LLVM lowers for any processor.

A value is one vector, or a block of BLOCK_VECTORS vectors that stays in registers. The four
arithmetic operators are elementwise, and broadcast a scalar or a single vector as numpy does; a
multiplication and an addition fuse. Memory is accessed through pointers (`get_pointer(array) +
offset`), with no bounds check.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

BLOCK_VECTORS = 8  # vectors in a block: enough independent sums to saturate two FMA units
ROW_LANES = 8  # lanes in a short vector, which holds one row of a patch
LINE_LANES = 16  # lanes in a cache line, which is one or two full vectors
_CPU_FEATURES = config.CPU_FEATURES
if _CPU_FEATURES is None:
    _CPU_FEATURES = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _CPU_FEATURES else 8  # lanes in a full vector
# Vectors per block when two blocks must fit in registers together.
PAIRED_VECTORS = BLOCK_VECTORS if LANES == 16 else BLOCK_VECTORS // 2
MASK_BITS = 64  # values that `mask_less_than` compares at once

to_float32: Any = np.float32  # a cast inside kernels, where Python's floats would be doubles
Pointer = Any  # to float32, inside a kernel
_FLOAT, _INDEX = ir.FloatType(), ir.IntType(32)


def allocate_aligned(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return float32 zeros aligned to a cache line, so that no full vector straddles two lines."""
    size = math.prod(shape)
    buffer = np.zeros(size + 16, np.float32)
    return buffer[-buffer.ctypes.data // 4 % 16 :][:size].reshape(shape)


class FloatPointer(types.CPointer):
    """A distinct pointer type, so that its arithmetic is not registered for every `CPointer`."""

    def __init__(self) -> None:
        super().__init__(types.float32)
        self.name = "FloatPointer"


register_model(FloatPointer)(models.PointerModel)
_POINTER = FloatPointer()


class Vectors(types.Type):
    """The numba type of `count` vectors of `lanes` float32 values each."""

    def __init__(self, count: int, lanes: int) -> None:
        self.count, self.lanes = count, lanes
        super().__init__(f"Vectors({count}, {lanes})")


@register_model(Vectors)
class _VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vectors) -> None:
        super().__init__(
            manager,
            vector_type,
            ir.ArrayType(ir.VectorType(_FLOAT, vector_type.lanes), vector_type.count),
        )


def _emit_vector_pointer(
    builder: Any, pointer: Any, lanes: int, pitch: Any = None, index: int = 0
) -> Any:
    """Emit a pointer to the vector at pointer + index·pitch."""
    if index:
        pointer = builder.gep(pointer, [builder.mul(pitch, pitch.type(index))])
    return builder.bitcast(pointer, ir.VectorType(_FLOAT, lanes).as_pointer())


def _emit_shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(order))(order))


def _emit_broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    single_lane = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), scalar, _INDEX(0))
    return _emit_shuffle(builder, single_lane, single_lane, [0] * lanes)


def _unpack_vectors(
    context: Any, builder: Any, value: Any, value_type: Any, result_type: Vectors
) -> list[Any]:
    """Broadcast a scalar, vector or block to the list of vectors that `result_type` holds."""
    if isinstance(value_type, Vectors):
        return cgutils.unpack_tuple(builder, value, value_type.count) * (
            result_type.count // value_type.count
        )
    scalar = context.cast(builder, value, value_type, types.float32)
    return [_emit_broadcast(builder, scalar, result_type.lanes)] * result_type.count


def _find_widest_type(*operand_types: Any) -> Vectors | None:
    return max(
        (operand for operand in operand_types if isinstance(operand, Vectors)),
        key=lambda operand: operand.count,
        default=None,
    )


def _register_elementwise(function: Callable[..., Any], emit_ir: Callable[..., Any]) -> None:
    type_callable(function)(lambda context: lambda left, right: _find_widest_type(left, right))

    def lower_operation(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(arguments, signature.args, strict=True)
        vector_lists = [
            _unpack_vectors(context, builder, *operand, signature.return_type)
            for operand in operands
        ]
        return cgutils.pack_array(
            builder, [emit_ir(builder, *pair) for pair in zip(*vector_lists, strict=True)]
        )

    for operand_types in ((Vectors, Vectors), (Vectors, types.Number), (types.Number, Vectors)):
        lower_builtin(function, *operand_types)(lower_operation)


for _functions, _name in (
    ((operator.add, operator.iadd), "fadd"),
    ((operator.sub, operator.isub), "fsub"),
    ((operator.mul, operator.imul), "fmul"),
    ((operator.truediv,), "fdiv"),
):
    for _function in _functions:
        _register_elementwise(
            _function,
            lambda builder, x, y, name=_name: getattr(builder, name)(x, y, flags=("contract",)),
        )


def select_max(first: Any, second: Any) -> Any:
    """Return the elementwise maximum of two vectors. Only callable inside kernels."""


def select_min(first: Any, second: Any) -> Any:
    """Return the elementwise minimum of two vectors. Only callable inside kernels."""


for _function, _name in ((select_max, ">"), (select_min, "<")):
    _register_elementwise(
        _function,
        lambda builder, x, y, name=_name: builder.select(builder.fcmp_ordered(name, x, y), x, y),
    )


@type_callable(operator.add)
def _infer_pointer_add(context: Any) -> Any:
    return lambda left, right: left if left == _POINTER and right in types.integer_domain else None


@lower_builtin(operator.add, FloatPointer, types.Integer)
def _lower_pointer_add(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(
        arguments[0], [context.cast(builder, arguments[1], signature.args[1], types.intp)]
    )


@intrinsic
def get_pointer(typing_context: Any, array: Any) -> Any:
    """Return a pointer to a C-contiguous float32 `array`, which the caller keeps alive."""
    if array.dtype != types.float32 or array.layout != "C":
        return None
    return (
        _POINTER(array),
        lambda context, builder, signature, arguments: (
            context.make_array(array)(context, builder, arguments[0]).data
        ),
    )


@intrinsic
def allocate_on_stack(typing_context: Any) -> Any:
    """Return a pointer to 4×8×8 floats on the stack, valid until the calling function returns."""
    return _POINTER(), lambda context, builder, *_: cgutils.alloca_once(
        builder, _FLOAT, 4 * ROW_LANES * ROW_LANES
    )


def _make_load_intrinsic(count: int, lanes: int, *, repeat: bool = False) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, pitch = (*arguments, None)[:2]
        pointers = [
            _emit_vector_pointer(builder, pointer, 1 if repeat else lanes, pitch, index)
            for index in range(count)
        ]
        vectors = [builder.load(source, align=4) for source in pointers]
        if repeat:
            vectors = [_emit_shuffle(builder, vector, vector, [0] * lanes) for vector in vectors]
        return cgutils.pack_array(builder, vectors)

    vector_type = Vectors(count, lanes)
    if count == 1:
        return intrinsic(lambda typing_context, pointer: (vector_type(pointer), emit_ir))
    return intrinsic(
        lambda typing_context, pointer, pitch: (vector_type(pointer, types.intp), emit_ir)
    )


def _make_zero_intrinsic(count: int, lanes: int) -> Any:
    vector_type = Vectors(count, lanes)
    return intrinsic(
        lambda typing_context: (
            vector_type(),
            lambda context, *_: context.get_value_type(vector_type)(None),
        )
    )


load_vector = _make_load_intrinsic(1, LANES)  # load(pointer)
load_row = _make_load_intrinsic(1, ROW_LANES)
# load_block(pointer, pitch): vectors `pitch` floats apart
load_block = _make_load_intrinsic(BLOCK_VECTORS, LANES)
load_square = _make_load_intrinsic(ROW_LANES, ROW_LANES)
# Scalars `pitch` floats apart, each broadcast to a vector.
load_column = _make_load_intrinsic(BLOCK_VECTORS, LANES, repeat=True)
load_paired_column = _make_load_intrinsic(PAIRED_VECTORS, LANES, repeat=True)
load_square_column = _make_load_intrinsic(ROW_LANES, ROW_LANES, repeat=True)
make_zero_vector, make_zero_block = (
    _make_zero_intrinsic(1, LANES),
    _make_zero_intrinsic(BLOCK_VECTORS, LANES),
)
make_zero_line = _make_zero_intrinsic(1, LINE_LANES)
make_zero_square, make_zero_paired_block = (
    _make_zero_intrinsic(ROW_LANES, ROW_LANES),
    _make_zero_intrinsic(PAIRED_VECTORS, LANES),
)


@intrinsic
def load_like(typing_context: Any, example: Any, pointer: Any) -> Any:
    """Load a vector with as many lanes as the vector `example`."""
    return example(example, pointer), lambda context, builder, _, arguments: cgutils.pack_array(
        builder, [builder.load(_emit_vector_pointer(builder, arguments[1], example.lanes), align=4)]
    )


def _emit_store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    pointer, vectors, pitch = (*arguments, None)[:3]
    for index, vector in enumerate(cgutils.unpack_tuple(builder, vectors)):
        builder.store(
            vector, _emit_vector_pointer(builder, pointer, vector.type.count, pitch, index), align=4
        )


@intrinsic
def store_vector(typing_context: Any, pointer: Any, vector: Any) -> Any:
    return types.void(pointer, vector), _emit_store


@intrinsic
def store_block(typing_context: Any, pointer: Any, block: Any, pitch: Any) -> Any:
    return types.void(pointer, block, types.intp), _emit_store


@intrinsic
def sum_lanes(typing_context: Any, vectors: Any) -> Any:
    """Return the sum of all lanes of a vector or a block."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = functools.reduce(builder.fadd, cgutils.unpack_tuple(builder, arguments[0]))
        lanes = vectors.lanes
        while lanes := lanes // 2:
            halves = [
                _emit_shuffle(builder, sums, sums, [*range(start, start + lanes)])
                for start in (0, lanes)
            ]
            sums = builder.fadd(*halves)
        return builder.extract_element(sums, _INDEX(0))

    return types.float32(vectors), emit_ir


@intrinsic
def transpose_square(typing_context: Any, square: Any) -> Any:
    """Return the transpose of an 8×8 `square`, by three rounds of shuffles.

    Only the first round crosses 128-bit lanes, which is slower.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, arguments[0], ROW_LANES)
        halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
        interleavings = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
        rows = [
            _emit_shuffle(builder, rows[n], rows[n + 4], order)
            for order in halves
            for n in range(4)
        ]
        for _ in range(2):
            rows = [
                _emit_shuffle(builder, rows[n], rows[n + 2], order)
                for n in (0, 1, 4, 5)
                for order in interleavings
            ]
        return cgutils.pack_array(builder, rows)

    return square(square), emit_ir


@intrinsic
def mask_less_than(typing_context: Any, pointer: Any, threshold: Any) -> Any:
    """Return a bit mask in which bit n is set if pointer[n] < threshold, for n < MASK_BITS."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.load(_emit_vector_pointer(builder, arguments[0], MASK_BITS), align=4)
        is_less = builder.fcmp_ordered(
            "<", vector, _emit_broadcast(builder, arguments[1], MASK_BITS)
        )
        return builder.bitcast(is_less, ir.IntType(MASK_BITS))

    return types.int64(pointer, types.float32), emit_ir


@intrinsic
def mask_greater_than(typing_context: Any, vector: Any, threshold: Any) -> Any:
    """Return a bit mask in which bit n is set if lane n of `vector` exceeds `threshold`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = builder.extract_value(arguments[0], 0)
        is_greater = builder.fcmp_ordered(
            ">", lanes, _emit_broadcast(builder, arguments[1], vector.lanes)
        )
        return builder.zext(
            builder.bitcast(is_greater, ir.IntType(vector.lanes)), ir.IntType(MASK_BITS)
        )

    return types.int64(vector, types.float32), emit_ir


@intrinsic
def count_set_bits(typing_context: Any, mask: Any) -> Any:
    """Return the number of set bits in the 64-bit `mask`."""
    return types.int64(types.int64), lambda context, builder, _, arguments: builder.ctpop(
        arguments[0]
    )


@intrinsic
def count_trailing_zeros(typing_context: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit in the 64-bit `mask`."""
    return types.int64(types.int64), lambda context, builder, _, arguments: builder.cttz(
        arguments[0], cgutils.false_bit
    )
