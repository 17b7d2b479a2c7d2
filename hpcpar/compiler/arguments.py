"""From what a user passes to a kernel to what the compiled kernel takes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hpcpar.compiler.kernel import Kernel
from hpcpar.compiler.variant import Variant
from hpcpar.core.errors import ArgumentError

KERNEL_TYPES = "?bhilqBHILQfdFD"
"""The codes of the NumPy types that kernels compute with."""


def check_call(kernel: Kernel, indices: int, count: int) -> None:
    """Raise unless `kernel` takes so many indices, and then `count` arguments."""
    if not isinstance(kernel, Kernel):
        raise ArgumentError(f"{getattr(kernel, '__name__', kernel)} is no kernel: put @hp.kernel above its definition")
    if len(kernel.parameters) != indices + count:
        raise ArgumentError(
            f"kernel {kernel.py_func.__name__}({', '.join(kernel.parameters)}) does not take "
            f"{indices} {'index' if indices == 1 else 'indices'} and then the {count} arguments given"
        )


def variant_for(ndim: int, margin: int, kinds: set[str]) -> Variant:
    """What to compile: the precision is that of the widest of the type codes `kinds`."""
    single = bool(kinds & {"f", "F"}) and not kinds & {"d", "D"}
    return Variant(ndim, margin, single, os.environ.get("HPCPAR_DEBUG", "0") not in ("", "0"))


def kinds_of(args: Sequence[Any]) -> Iterator[str]:
    """The type code of each array among the arguments."""
    for arg in args:
        if isinstance(arg, tuple):
            yield from kinds_of(arg)
        elif getattr(arg, "ndim", 0):
            yield arg.dtype.char


def narrow(arg: Any) -> Any:
    """An argument, with its Python numbers in single precision."""
    if type(arg) is np.ndarray:
        return arg
    if isinstance(arg, float):
        return np.float32(arg)
    if isinstance(arg, complex):
        return np.complex64(arg)
    return getattr(arg, "_make", tuple)(map(narrow, arg)) if isinstance(arg, tuple) else arg


def check_arguments(kernel: Kernel, args: Sequence[Any]) -> None:
    """`ArgumentError` for the first argument that cannot be compiled for. Call it once a launch has failed."""
    for name, arg in zip(kernel.parameters[len(kernel.parameters) - len(args) :], args, strict=True):
        if fault := _fault(arg):
            raise ArgumentError(f"the argument {name!r} of the kernel {kernel.py_func.__name__} {fault}")


def _fault(arg: Any) -> str | None:
    if isinstance(arg, tuple):
        return next(filter(None, map(_fault, arg)), None)
    if hasattr(arg, "owned"):
        return "is a Field; run the kernel with grid.apply, or give it the field's `data`"
    if isinstance(arg, list | dict | set):
        return f"is a {type(arg).__name__}; give it an array, a tuple or a named tuple"
    if not (dtype := getattr(arg, "dtype", None)):
        return None
    if not getattr(dtype, "isnative", True):
        return f"is not in this machine's byte order; convert it with astype({dtype.name!r})"
    if getattr(dtype, "char", None) in ("O", "e", "g"):
        return f"holds {dtype}, and not bools, integers, or 32- or 64-bit reals or complex"
    return None
