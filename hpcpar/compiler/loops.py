"""Compile a kernel into a vectorized loop nest for the CPU, which threads can run side by side.

The loops around a kernel are written as Python source, since their depth and arguments depend on it. For a 2D kernel
`cell(i, j, a0, a1)`, `compile_kernel` writes

    def launch(tiles, prefetches, a0, a1):
        for t in range(len(tiles)):
            tile(tiles[t], prefetches, a0, a1)

    def tile(box, prefetches, a0, a1):
        for i0 in range(box[0, 0], box[0, 1]):
            row((i0,), box[-1, 0], box[-1, 1], prefetches, (a0, a1))

where `row` is the innermost loop, `for j in range(start, stop): cell(i0, j, a0, a1)`, in LLVM's own terms.

For two fused 2D kernels, of which the first writes a scratch and also runs one cell below the tile, `compile_fused`
writes a `tile` that allocates the scratch's ring buffer and calls

    def sweep(box, prefetches, memory0, a0, a1):
        j0, j1, i0, i1 = box[0, 0], box[0, 1], box[-1, 0], box[-1, 1]
        if j0 == j1:
            return
        ring0 = open0(memory0, 0, i0 - 1)
        for j in range(j0 - 1, j1):
            if j >= j0 - 1:
                row0((j + 0,), i0 - 1, i1 + 0, prefetches, (ring0, a0))
            if j >= j0 - 0:
                row1((j + 0,), i0 - 0, i1 + 0, prefetches, (a1, ring0))
"""

from __future__ import annotations

import hashlib
import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from hpcpar.compiler import cpu_primitives, internals, intrinsics, prefetch, ring_buffers, vectors
from hpcpar.compiler.internals import cgutils
from hpcpar.compiler.kernel import Kernel
from hpcpar.compiler.source import Function, Translation, define
from hpcpar.compiler.variant import Ring, Stage, Variant

CAN_FUSE = True
# No fast-math, not even fused multiply-adds: the compiler would be free to treat a loop's vector body and its
# remainder differently, and results would then depend on where blocks end.
_OPTIONS = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
_INNER = _OPTIONS | internals.HELPER_OPTIONS | internals.NO_REFERENCE_COUNTS
_LARGEST_INDEX = 1 << 48
_helpers: dict[tuple[str, bool], Any] = {}
"""By digest, and whether it is called or inlined. Kernels share them, so that each is compiled once."""


def _translation(variant: Variant) -> Translation:
    def jit(function: Function) -> Any:
        is_called = function in translation.called
        if (key := (function.__qualname__, is_called)) not in _helpers:
            options = {"forceinline": not is_called, "boundscheck": variant.checked}
            helper = numba.njit(pipeline_class=internals.pipeline(lambda: True), **options, **_INNER)(function)
            _helpers[key] = helper if is_called else internals.for_any_value(helper)
        return _helpers[key]

    translation = Translation(variant, jit, intrinsics.COMPILED | intrinsics.CPU_ARITHMETIC | cpu_primitives.COMPILED)
    return translation


def _entry(function: Function) -> Any:
    """A function that Python calls. These are what the disk cache holds."""
    return internals.timed_as_compiling(internals.cached(numba.njit(**_OPTIONS)(function), function.__qualname__))


def _listed(words: Iterable[str]) -> str:
    """Arguments, or the items of a tuple, each with a comma after it."""
    return "".join(f"{word}, " for word in words)


def _nested(*lines: str) -> str:
    """Source in which each line is the body of the one before."""
    return "\n".join("    " * depth + line for depth, line in enumerate(lines))


def compile_function(function: Function) -> Any:
    """A function that holds its own loops, compiled with its helpers and cached."""
    return _entry(_translation(Variant(0))(function))


def compile_together(*functions: Function) -> list[Any]:
    """As `compile_function` for each, compiling the helpers that they share only once."""
    return list(map(_entry, map(_translation(Variant(0)), functions)))


def compile_kernel(kernel: Kernel, variant: Variant) -> Any:
    """A function of (tiles, prefetches, *args) that runs the kernel on an (n, ndim, 2) array of boxes."""
    translate = _translation(variant._replace(fma=kernel.fma))
    cell = translate(kernel.py_func)
    args = _listed(f"a{n}" for n in range(len(kernel.parameters) - variant.ndim))
    outer_axes = range(variant.ndim - 1)
    source = _nested(
        f"def tile(box, prefetches, {args}):",
        *(f"for i{axis} in range(box[{axis}, 0], box[{axis}, 1]):" for axis in outer_axes),
        f"row(({_listed(f'i{axis}' for axis in outer_axes)}), box[-1, 0], box[-1, 1], prefetches, ({args}))",
    )
    row = _row_loop(translate.jit(cell), variant, independent=not translate.shares_memory)
    tile = define(source, f"{cell.__qualname__}_tile", {"row": row})
    pipeline = internals.pipeline(lambda: bool(translate.called), packed=translate.shares_memory)
    return _launcher(numba.njit(pipeline_class=pipeline, **_INNER)(tile), args)


def compile_fused(stages: Sequence[Stage], rings: Sequence[Ring], variant: Variant) -> Any:
    """As `compile_kernel`, for 2D or 3D stages whose arguments, other than rings, follow one another in *args.

    The sweep goes up a tile by rows or planes, with each stage as far ahead as later ones may read its results.
    """
    translations = {fma: _translation(variant._replace(fma=fma)) for fma in (False, True)}
    cells = [translations[stage.kernel.fma](stage.kernel.py_func) for stage in stages]
    namespace: dict[str, Any] = {"np": np}
    for n, ring in enumerate(rings):
        namespace[f"open{n}"] = ring_buffers.opener(ring)
    for n, (stage, cell) in enumerate(zip(stages, cells, strict=True)):
        translate = translations[stage.kernel.fma]
        namespace[f"row{n}"] = _row_loop(translate.jit(cell), variant, independent=not translate.shares_memory)
    args = _listed(f"a{n}" for n in range(sum(stage.rings.count(None) for stage in stages)))
    source = sweep_source(stages, len(rings), variant.ndim, args)
    digest = hashlib.sha256(repr((source, rings, [cell.__qualname__ for cell in cells])).encode()).hexdigest()
    raw = internals.pipeline(lambda: True)  # `launch` optimizes them both
    namespace["sweep"] = numba.njit(pipeline_class=raw, **_INNER)(define(source, f"sweep_{digest[:32]}", namespace))
    memory = _listed(f"np.empty({ring_buffers.size(ring)}, np.{np.dtype(ring.dtype).type.__name__})" for ring in rings)
    tile = define(
        _nested(f"def tile(box, prefetches, {args}):", f"sweep(box, prefetches, {memory}{args})"),
        f"fused_{digest[:32]}",
        namespace,
    )
    return _launcher(numba.njit(pipeline_class=raw, **_OPTIONS | internals.HELPER_OPTIONS)(tile), args)


def sweep_source(stages: Sequence[Stage], rings: int, ndim: int, args: str) -> str:
    """The function `sweep` that this module's docstring shows. In 3D each row becomes a loop `m` over a plane."""
    body = ["j0, j1, i0, i1 = box[0, 0], box[0, 1], box[-1, 0], box[-1, 1]", _nested("if j0 == j1:", "return")]
    for n in range(rings):
        low = max(stage.low for stage in stages if n in stage.rings)
        first_line = f"box[1, 0] - {low}" if ndim == 3 else "0"
        body.append(f"ring{n} = open{n}(memory{n}, {first_line}, i0 - {low})")
    numbers = itertools.count()
    calls = []
    for n, (_, its_rings, low, high) in enumerate(stages):
        given = _listed(f"a{next(numbers)}" if ring is None else f"ring{ring}" for ring in its_rings)
        plane = [f"for m in range(box[1, 0] - {low}, box[1, 1] + {high}):"] if ndim == 3 else []
        row = f"row{n}((j + {high}, {'m' if plane else ''}), i0 - {low}, i1 + {high}, prefetches, ({given}))"
        calls.append(_nested(f"if j >= j0 - {low + high}:", *plane, row))
    lead = max(stage.low + stage.high for stage in stages)
    body.append(_block(f"for j in range(j0 - {lead}, j1):", calls))
    return _block(f"def sweep(box, prefetches, {_listed(f'memory{n}' for n in range(rings))}{args}):", body)


def _block(head: str, body: Iterable[str]) -> str:
    return "\n".join([head, *(textwrap.indent(statement, "    ") for statement in body)])


def _launcher(tile: Any, args: str) -> Any:
    source = _nested(
        f"def launch(tiles, prefetches, {args}):", "for t in range(len(tiles)):", f"tile(tiles[t], prefetches, {args})"
    )
    return _entry(define(source, f"{tile.__qualname__}_launch", {"tile": tile}))


def _row_loop(cell: Any, variant: Variant, *, independent: bool) -> Any:
    """The innermost loop, written in LLVM's own terms so as to tell it two things that Python cannot.

    Indices are at least the margin, which removes the checks for negative indices that stop vectorization.
    And cells are independent, as a kernel promises; without that LLVM tests all pairs of arrays for overlap
    at run time, and gives up beyond a handful.
    """

    def row(typing: Any, outer: Any, start: Any, stop: Any, prefetches: Any, args: Any) -> Any:
        cell_type = typing.resolve_value_type(cell)
        cell_signature = cell_type.get_call_type(typing, (*outer, numba.intp, *args), {})

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def constant(n: int) -> Any:
                return context.get_constant(numba.intp, n)

            internals.use_widest_vectors(builder.function)
            run_cell = context.get_function(cell_type, cell_signature)
            row, given = (cgutils.unpack_tuple(builder, values[n]) for n in (0, 4))
            arrays = list(zip(args, given, strict=True))
            (_, low, high, is_on, _) = values
            with (
                prefetch.runs(context, builder, arrays, row, (low, high), variant.margin, is_on) as (first, last),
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

        return numba.void(outer, start, stop, prefetches, args), emit

    return intrinsic(row)


def _declare_parallel(module: Any, body: Any, latch: Any) -> None:
    """Mark the calls in `body` as independent between iterations; inlining hands that on to their accesses."""
    accesses = internals.distinct_metadata(module)
    loop = internals.distinct_metadata(module)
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
