"""The CPU's widest vectors as a Numba type.

It is for loops that the compiler cannot vectorize by itself, or only with a scalar `exp`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from hpcpar.compiler.internals import cgutils, cpu_features

_FEATURES = cpu_features()
BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
REGISTERS = 32 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 16

_LINE = 64

I32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    """One register of floats."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = 8 * BYTES // dtype.bitwidth
        self.ir = ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)
        self.suffix = f"v{self.lanes}f{dtype.bitwidth}"
        super().__init__(f"hpcpar.{self.suffix}")

    def of(self, value: float) -> Any:
        """A constant in every lane."""
        return ir.Constant(self.ir, [value] * self.lanes)

    def fma(self, builder: Any, a: Any, b: Any, c: Any) -> Any:
        """a * b + c, in one instruction where the CPU has it."""
        return call(builder, f"llvm.fmuladd.{self.suffix}", self.ir, a, b, c)


register_model(Vector)(lambda manager, type_: models.PrimitiveModel(manager, type_, type_.ir))


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call one of LLVM's own functions."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """A scalar in every lane."""
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(I32, lanes), [0] * lanes))


def _binary(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    type_callable(function)(lambda _: lambda a, b: a if isinstance(a, Vector) and a == b else None)
    lower_builtin(function, Vector, Vector)(lambda context, builder, signature, args: emit(builder, *args))


_binary(operator.add, ir.IRBuilder.fadd)
_binary(operator.sub, ir.IRBuilder.fsub)
_binary(operator.mul, ir.IRBuilder.fmul)


@intrinsic  # type: ignore[untyped-decorator]
def larger(_: Any, a: Any, b: Any) -> Any:
    """The larger of two vectors in each lane; `b` where either is NaN."""
    return a(a, b), lambda context, builder, signature, args: builder.select(builder.fcmp_ordered(">", *args), *args)


@intrinsic  # type: ignore[untyped-decorator]
def sum_of_lanes(_: Any, vector: Any) -> Any:
    """By halves."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        half = vector.lanes
        while half := half // 2:
            picks = (ir.Constant(ir.VectorType(I32, half), list(range(n, n + half))) for n in (0, half))
            total = builder.fadd(*(builder.shuffle_vector(total, total, pick) for pick in picks))
        return builder.extract_element(total, I32(0))

    return vector.dtype(vector), emit


@intrinsic  # type: ignore[untyped-decorator]
def store_dots(_: Any, out: Any, i: Any, j: Any, a: Any, b: Any, depth: Any) -> Any:
    """Write a vector from `out[i, j]` on: the dot products of `a[i]` with the rows of `b` from `j` on.

    The `depth` is whole vectors. Beyond the last row of `b`, that one is repeated.
    """
    vector = Vector(out.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        index = cgutils.intp_t

        def row(n: int, number: Any) -> Any:
            array = context.make_array(signature.args[n])(context, builder, args[n])
            return cgutils.get_item_pointer(context, builder, signature.args[n], array, [number, index(0)])

        def at(start: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(start, [offset]), vector.ir.as_pointer())

        last = builder.sub(builder.extract_value(context.make_array(b)(context, builder, args[4]).shape, 0), index(1))
        numbers = (builder.add(args[2], index(lane)) for lane in range(vector.lanes))
        rows = [row(4, call(builder, f"llvm.smin.{index}", index, number, last)) for number in numbers]
        cells = [cgutils.alloca_once_value(builder, vector.of(0.0)) for _ in rows]
        with cgutils.for_range_slice(builder, index(0), args[5], index(vector.lanes)) as (d, _):
            of_a = builder.load(at(row(3, args[1]), d), align=1)
            for start, cell in zip(rows, cells, strict=True):
                builder.store(vector.fma(builder, of_a, builder.load(at(start, d), align=1), builder.load(cell)), cell)
        sums = [builder.load(cell) for cell in cells]
        evens, odds = (ir.Constant(ir.VectorType(I32, vector.lanes), [*range(n, 2 * vector.lanes, 2)]) for n in (0, 1))
        while len(sums) > 1:  # each pass adds neighboring lanes, and packs two vectors' results into one
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [builder.fadd(*(builder.shuffle_vector(*pair, picks) for picks in (evens, odds))) for pair in pairs]
        builder.store(sums[0], at(row(0, args[1]), args[2]), align=1)

    return types.void(out, types.intp, types.intp, a, b, types.intp), emit


def _pointer(context: Any, builder: Any, signature: Any, args: Any, to: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    i, j = (context.cast(builder, args[n], signature.args[n], types.intp) for n in (1, 2))
    row = cgutils.get_item_pointer(context, builder, signature.args[0], array, [i, j.type(0)])
    return builder.bitcast(builder.gep(row, [j]), to.as_pointer())  # a vector's elements are adjacent in any layout


@intrinsic  # type: ignore[untyped-decorator]
def lanes(_: Any, array: Any) -> Any:
    """The number of the array's elements in a vector."""
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, Vector(array.dtype).lanes)


@intrinsic  # type: ignore[untyped-decorator]
def load(_: Any, array: Any, i: Any, j: Any) -> Any:
    """The vector that begins at `array[i, j]`."""
    vector = Vector(array.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, args, vector.ir), align=1)

    return vector(array, i, j), emit


@intrinsic  # type: ignore[untyped-decorator]
def store(_: Any, array: Any, i: Any, j: Any, vector: Any) -> Any:
    """Write a vector from `array[i, j]` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _pointer(context, builder, signature, args, vector.ir), align=1)

    return types.void(array, i, j, vector), emit


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, i: Any, j: Any) -> Any:
    """Start to bring `array[i, j]`, which need not exist, into the second-level cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _pointer(context, builder, signature, args, ir.IntType(8))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return types.void(array, i, j), emit


def prefetch_row(array: Any, i: int) -> None:
    """`prefetch` for all of `array[i]`. The step is a constant, since one that is not costs a division."""
    for j in range(0, array.shape[1], lanes(array) * _LINE // BYTES):
        prefetch(array, i, j)


@functools.cache
def _polynomial(degree: int) -> list[float]:
    """The coefficients, highest first, of 2^f on [-1/2, 1/2], exact at 0. An even degree keeps the nodes off 0."""
    fit = np.polynomial.Chebyshev.interpolate(lambda f: np.expm1(np.log(2) * f) / f, degree - 1, (-0.5, 0.5))
    return [*map(float, fit.convert(kind=np.polynomial.Polynomial).coef[::-1]), 1.0]


@intrinsic  # type: ignore[untyped-decorator]
def exp(_: Any, vector: Any) -> Any:
    """e^x for x up to about 0, as 2^n 2^f with n whole.

    A result far below the type's precision is 0: products with it would be subnormal, and those are very slow.
    """
    info = np.finfo(vector.dtype.name)
    degree, cutoff = (6, -44.0) if info.bits == 32 else (12, -300.0)
    whole = ir.VectorType(ir.IntType(info.bits), vector.lanes)
    # Adding this rounds to a whole number, and leaves the biased exponent of 2^n in the lowest bits.
    shifter = vector.of(1.5 * 2.0**info.nmant + info.maxexp - 1)
    log2e = vector.of(float(np.log2(np.e)))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shifted = vector.fma(builder, args[0], log2e, shifter)
        fraction = vector.fma(builder, args[0], log2e, builder.fsub(shifter, shifted))
        coefficients = map(vector.of, _polynomial(degree))
        power = functools.reduce(lambda p, c: vector.fma(builder, p, fraction, c), coefficients)
        scale = builder.shl(builder.bitcast(shifted, whole), ir.Constant(whole, [int(info.nmant)] * vector.lanes))
        result = builder.fmul(power, builder.bitcast(scale, vector.ir))
        return builder.select(builder.fcmp_ordered("<", args[0], vector.of(cutoff)), vector.of(0.0), result)

    return vector(vector), emit
