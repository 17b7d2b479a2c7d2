"""The fallback for `loops`: the same kernels in ordinary `njit` loops, by Numba's documented interfaces alone.

The results have the same bits. But these loops are rarely vectorized, never fused, and compiled anew in each process.
They keep the GIL, so threads take turns, and `atomic_add` can be a plain sum. For a 2D kernel with two arguments:

    def launch(tiles, prefetches, a0, a1):
        for box in tiles:
            for i0 in range(box[0, 0], box[0, 1]):
                for i1 in range(box[1, 0], box[1, 1]):
                    cell(i0, i1, a0, a1)
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from hpcpar.compiler import internals, intrinsics
from hpcpar.compiler.kernel import Kernel
from hpcpar.compiler.source import Function, Translation, define
from hpcpar.compiler.variant import Variant

CAN_FUSE = False
_jit = numba.njit(error_model="numpy")


def _local_array(shape: Any, dtype: Any) -> Any:
    return np.empty(shape, dtype)


def _atomic_add(array: Any, index: Any, value: Any) -> Any:
    old = array[index]
    array[index] = old + value
    return old


_PRIMITIVES = {"_hp_local_array": _jit(_local_array), "_hp_atomic_add": _jit(_atomic_add)}


def _translation(variant: Variant) -> Translation:
    jit = numba.njit(error_model="numpy", boundscheck=variant.checked)
    return Translation(variant, jit, intrinsics.COMPILED | intrinsics.CPU_ARITHMETIC | _PRIMITIVES)


def compile_function(function: Function) -> Any:
    """A function that holds its own loops, compiled with its helpers."""
    return internals.timed_as_compiling(_jit(_translation(Variant(0))(function)))


def compile_together(*functions: Function) -> list[Any]:
    """As `compile_function` for each."""
    return list(map(compile_function, functions))


def compile_kernel(kernel: Kernel, variant: Variant) -> Any:
    """A function of (tiles, prefetches, *args) that runs the kernel on an (n, ndim, 2) array of boxes."""
    translation = _translation(variant._replace(fma=kernel.fma))
    cell = translation(kernel.py_func)
    indices = [f"i{axis}" for axis in range(variant.ndim)]
    args = [f"a{n}" for n in range(len(kernel.parameters) - variant.ndim)]
    lines = [f"def launch({', '.join(['tiles', 'prefetches', *args])}):", "for box in tiles:"]
    lines += [f"for {index} in range(box[{axis}, 0], box[{axis}, 1]):" for axis, index in enumerate(indices)]
    lines += [f"cell({', '.join([*indices, *args])})"]
    source = "\n".join("    " * depth + line for depth, line in enumerate(lines))
    launch = define(source, f"{cell.__qualname__}_plain", {"cell": translation.jit(cell)})
    return internals.timed_as_compiling(_jit(launch))
