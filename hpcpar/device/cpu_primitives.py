"""`primitives`, for Numba's CPU compiler."""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array


def _local_array(_: Any, shape: Any, dtype: Any) -> Any:
    lengths = list(shape) if isinstance(shape, types.BaseTuple) else [shape]
    if not all(isinstance(length, types.IntegerLiteral) for length in lengths):
        return None
    sizes, array_type = [length.literal_value for length in lengths], types.Array(dtype.dtype, len(lengths), "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_data_type(dtype.dtype)
        width, array = context.get_abi_sizeof(element), context.make_array(array_type)(context, builder)
        with builder.goto_entry_block():  # so that a loop does not grow the stack
            memory = builder.alloca(ir.ArrayType(element, math.prod(sizes)))
            memory.align = 64
        populate_array(
            array,
            data=builder.bitcast(memory, element.as_pointer()),
            shape=[context.get_constant(types.intp, size) for size in sizes],
            strides=[context.get_constant(types.intp, width * math.prod(sizes[a + 1 :])) for a in range(len(sizes))],
            itemsize=width,
            meminfo=None,
        )
        return array._getvalue()

    return array_type(shape, dtype), emit


def _atomic_add(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        many = isinstance(index, types.BaseTuple)
        given = zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True) if many else [(args[1], index)]
        indices = [context.cast(builder, *each, types.intp) for each in given]
        memory = context.make_array(array)(context, builder, args[0])
        element = cgutils.get_item_pointer(context, builder, array, memory, indices)
        operation = "fadd" if isinstance(array.dtype, types.Float) else "add"
        return builder.atomic_rmw(operation, element, context.cast(builder, args[2], value, array.dtype), "monotonic")

    return array.dtype(array, index, value), emit


def _fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    real = typing.unify_types(a, b, c, types.float32)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fma(*args)

    return real(real, real, real), emit


def _select(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    either = typing.unify_types(a, b)
    return either(types.boolean, either, either), lambda context, builder, signature, args: builder.select(*args)


COMPILED = {
    "_hp_select": intrinsic(_select),
    "_hp_local_array": intrinsic(prefer_literal=True)(_local_array),
    "_hp_atomic_add": intrinsic(_atomic_add),
    "_hp_fma": intrinsic(_fma),
}
