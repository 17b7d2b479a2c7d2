"""Compile a kernel into a vectorized loop nest for the CPU, which threads can run side by side."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from hpcpar.device import cpu_primitives, helpers, intrinsics, prefetch, vectors
from hpcpar.device.base import Ring, Stage, Variant
from hpcpar.device.cache import DiskCache
from hpcpar.device.kernel import Kernel
from hpcpar.device.rings import opener, size
from hpcpar.device.source import Function, Translation, define, off_the_clock

# No fast-math, not even fused multiply-adds: the compiler would be free to treat a loop's vector body and its
# remainder differently, and results would then depend on where blocks end. Reference counts are off because
# they stop vectorization, and kernels allocate nothing.
_OPTIONS = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
_INNER = _OPTIONS | {"_nrt": False, "no_cpython_wrapper": True}
_LARGEST_INDEX = 1 << 48


def _translation(variant: Variant) -> Translation:
    def jit(function: Function) -> Any:
        pipeline = helpers.pipeline(lambda: bool(translation.called))
        options = {"forceinline": function not in translation.called, "boundscheck": variant.checked}
        return numba.njit(pipeline_class=pipeline, **options, **_INNER)(function)

    translation = Translation(variant, jit, intrinsics.COMPILED | cpu_primitives.COMPILED)
    return translation


def _entry(function: Function) -> Any:
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = DiskCache(function.__qualname__)
    return off_the_clock(dispatcher)


def compile_function(function: Function) -> Any:
    """A function that holds its own loops, compiled with its helpers and cached."""
    return _entry(_translation(Variant(0))(function))


def compile_together(*functions: Function) -> list[Any]:
    """As `compile_function` for each, compiling the helpers that they share only once."""
    return list(map(_entry, map(_translation(Variant(0)), functions)))


def compile_kernel(kernel: Kernel, variant: Variant) -> Any:
    """A function of (tiles, *args) that runs the kernel on every cell of an (n, ndim, 2) array of boxes."""
    translate = _translation(variant._replace(fma=kernel.fma))
    cell = translate(kernel.py_func)
    args = "".join(f"a{n}, " for n in range(len(kernel.parameters) - variant.ndim))
    outer = range(variant.ndim - 1)
    lines = [f"def tile(box, {args}):"]
    lines += [f"{' ' * d} for i{d} in range(box[{d}, 0], box[{d}, 1]):" for d in outer]
    indices = "".join(f"i{d}, " for d in outer)
    lines += [f"{' ' * variant.ndim}row(({indices}), box[-1, 0], box[-1, 1], ({args}))"]
    row = _row_loop(translate.jit(cell), variant, independent=not translate.shares_memory)
    pipeline = helpers.pipeline(lambda: bool(translate.called), packed=translate.shares_memory)
    tile = define("\n".join(lines), f"{cell.__qualname__}_tile", {"row": row})
    tile = numba.njit(pipeline_class=pipeline, **_INNER)(tile)
    return _launcher(tile, args)


def compile_fused(stages: Sequence[Stage], rings: Sequence[Ring], variant: Variant) -> Any:
    """As `compile_kernel`, for 2D or 3D stages whose arguments, other than rings, follow one another in *args.

    The sweep goes up a tile by rows or planes, with each stage as far ahead as later ones may read its results.
    """
    translations, numbers = [_translation(variant._replace(fma=fma)) for fma in (False, True)], itertools.count()
    cells = [translations[stage.kernel.fma](stage.kernel.py_func) for stage in stages]
    namespace: dict[str, Any] = {"np": np}
    lines = [" j0, j1, i0, i1 = box[0, 0], box[0, 1], box[-1, 0], box[-1, 1]", " if j0 == j1:", "  return"]
    deep = variant.ndim == 3
    for n, ring in enumerate(rings):
        namespace[f"open{n}"], low = opener(ring), max(stage.low for stage in stages if n in stage.rings)
        lines += [f" ring{n} = open{n}(memory{n}, {f'box[1, 0] - {low}' if deep else 0}, i0 - {low})"]
    lines += [f" for j in range(j0 - {max(stage.low + stage.high for stage in stages)}, j1):"]
    for s, (stage, cell) in enumerate(zip(stages, cells, strict=True)):
        translate = translations[stage.kernel.fma]
        namespace[f"row{s}"] = _row_loop(translate.jit(cell), variant, independent=not translate.shares_memory)
        given = "".join(f"a{next(numbers)}, " if n is None else f"ring{n}, " for n in stage.rings)
        lines += [
            f"  if j >= j0 - {stage.low + stage.high}:",
            *[f"   for m in range(box[1, 0] - {stage.low}, box[1, 1] + {stage.high}):"] * deep,
            f"    row{s}((j + {stage.high}, {'m' * deep}), i0 - {stage.low}, i1 + {stage.high}, ({given}))",
        ]
    args = "".join(f"a{n}, " for n in range(next(numbers)))
    memory = "".join(f"memory{n}, " for n in range(len(rings)))
    source = "\n".join([f"def sweep(box, {memory}{args}):", *lines])
    digest = hashlib.sha256(repr((source, rings, [cell.__qualname__ for cell in cells])).encode()).hexdigest()
    namespace["sweep"] = numba.njit(**_INNER)(define(source, f"sweep_{digest[:32]}", namespace))
    memory = "".join(f"np.empty({size(ring)}, np.{np.dtype(ring.dtype).type.__name__}), " for ring in rings)
    tile = define(f"def tile(box, {args}):\n sweep(box, {memory}{args})", f"fused_{digest[:32]}", namespace)
    return _launcher(numba.njit(no_cpython_wrapper=True, **_OPTIONS)(tile), args)


def _launcher(tile: Any, args: str) -> Any:
    source = f"def launch(tiles, {args}):\n for t in range(len(tiles)):\n  tile(tiles[t], {args})"
    return _entry(define(source, f"{tile.__qualname__}_launch", {"tile": tile}))


class _Distinct(ir.MDValue):  # type: ignore[misc]
    """LLVM's `distinct` metadata, which llvmlite does not offer."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(self, module: Any) -> None:
        super().__init__(module, (), name=str(len(module.metadata)))

    def descr(self, buffer: list[str]) -> None:
        buffer.append("distinct ")
        super().descr(buffer)


def _row_loop(cell: Any, variant: Variant, *, independent: bool) -> Any:
    """The innermost loop, written in LLVM's own terms so as to tell it two things that Python cannot.

    Indices are at least the margin, which removes the checks for negative indices that stop vectorization.
    And cells are independent, as a kernel promises; without that LLVM tests all pairs of arrays for overlap
    at run time, and gives up beyond a handful.
    """

    def row(typing: Any, outer: Any, start: Any, stop: Any, args: Any) -> Any:
        cell_type = typing.resolve_value_type(cell)
        cell_signature = cell_type.get_call_type(typing, (*outer, numba.intp, *args), {})

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def constant(n: int) -> Any:
                return context.get_constant(numba.intp, n)

            helpers.use_widest_vectors(builder.function)
            run_cell = context.get_function(cell_type, cell_signature)
            row, given = (cgutils.unpack_tuple(builder, values[n]) for n in (0, 3))
            arrays, (_, low, high, _) = list(zip(args, given, strict=True)), values
            with (
                prefetch.runs(context, builder, arrays, row, (low, high), variant.margin) as (first, last),
                cgutils.for_range(builder, last, start=first) as loop,
            ):
                for index in [*row, loop.index]:
                    builder.assume(builder.icmp_signed(">=", index, constant(variant.margin)))
                    builder.assume(builder.icmp_signed("<", index, constant(_LARGEST_INDEX)))
                body = builder.block
                run_cell(builder, [*row, loop.index, *given])
                latch = builder.block
            if independent:
                _declare_parallel(builder.module, body, latch)
            return context.get_dummy_value()

        return numba.void(outer, start, stop, args), emit

    return intrinsic(row)


def _declare_parallel(module: Any, body: Any, latch: Any) -> None:
    """Mark the calls in `body` as independent between iterations; inlining hands that on to their accesses."""
    accesses, loop = _Distinct(module), _Distinct(module)
    for instruction in body.instructions:
        if isinstance(instruction, ir.CallInstr):
            instruction.set_metadata("llvm.access.group", accesses)
    # With AVX-512 a row's last cells are a masked vector. AVX2's masks are several times slower than plain loads and
    # stores; its vectors are short, so it takes two at a time, which keeps it busy while a root or quotient is due.
    if vectors.BYTES == 64:
        hint = ["llvm.loop.vectorize.predicate.enable", ir.IntType(1)(1)]
    else:
        hint = ["llvm.loop.interleave.count", ir.IntType(32)(2)]
    loop.operands = (loop, *map(module.add_metadata, [["llvm.loop.parallel_accesses", accesses], hint]))
    latch.terminator.set_metadata("llvm.loop", loop)
