"""Ask for the memory that a sweep will need next, so that it arrives while the present row is computed.

A core's own prefetcher loses the thread at each page and each edge of a tile, and among many arrays.
Whether this pays is left to `device.tuning`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from hpcpar.compiler.internals import cgutils

_RUN = 128
"""The cells that are computed between two bursts of requests."""
_WHOLE_ROW = 1 << 30
_LINE = 64
_MOST_COMPONENTS = 4
"""Of more, a kernel may well use only a few."""
_CACHED_BYTES = 1 << 19
"""An array up to this size is taken to be in the cache."""
_I32 = ir.IntType(32)
_BYTES = ir.IntType(8).as_pointer()
_READ = _I32(0)
_SECOND_LEVEL = _I32(2)
_DATA = _I32(1)


@contextlib.contextmanager
def runs(
    context: Any,
    builder: Any,
    args: Sequence[tuple[Any, Any]],
    row: Sequence[Any],
    span: tuple[Any, Any],
    reach: int,
    is_on: Any,
) -> Iterator[tuple[Any, Any]]:
    """Emit a loop over the runs of a row's `span`, and give each one's ends. `args` are types with their values.

    If `is_on`, a run first asks for its cells in the next row or plane that a stencil of that `reach` has yet to touch.
    """
    if not row:
        yield span
        return
    whole = row[0].type
    (start, stop) = span
    run = builder.select(is_on, whole(_RUN), whole(_WHOLE_ROW))
    with cgutils.for_range_slice(builder, start, stop, run) as (first, _):
        left = builder.sub(stop, first)
        count = builder.select(builder.icmp_signed("<", left, run), left, run)
        ahead = [builder.add(row[0], whole(reach + 1)), *row[1:], first]
        with builder.if_then(is_on):
            for kind, value in args:
                if isinstance(kind, types.Array) and kind.layout == "C" and kind.ndim - len(ahead) in (0, 1):
                    _ask(context, builder, kind, context.make_array(kind)(context, builder, value), ahead, count)
        yield first, builder.add(first, count)


def _ask(context: Any, builder: Any, kind: Any, array: Any, first: Sequence[Any], count: Any) -> None:
    """Prefetch `count` cells of each component. No address can fault, so they may lie beyond the array."""
    signature = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    whole = count.type
    width = context.get_abi_sizeof(context.get_data_type(kind.dtype))
    leading = cgutils.unpack_tuple(builder, array.shape)[: kind.ndim - len(first)]
    components = leading[0] if leading else whole(1)
    size = builder.mul(count, whole(width))
    large = builder.icmp_signed(">", array.nitems, whole(_CACHED_BYTES // width))
    few = builder.icmp_signed("<=", components, whole(_MOST_COMPONENTS))
    with builder.if_then(builder.and_(large, few)), cgutils.for_range(builder, components) as component:
        start = cgutils.get_item_pointer(context, builder, kind, array, [component.index] * len(leading) + list(first))
        with cgutils.for_range_slice(builder, whole(0), size, whole(_LINE)) as (byte, _):
            builder.call(prefetch, [builder.gep(builder.bitcast(start, _BYTES), [byte]), _READ, _SECOND_LEVEL, _DATA])
