"""From what a user passes to a kernel to what the compiled kernel takes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hpcpar.device.base import Variant
from hpcpar.device.kernel import Kernel


def check_call(kernel: Kernel, indices: int, count: int) -> None:
    """Raise unless `kernel` takes so many indices, and then `count` arguments."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{getattr(kernel, '__name__', kernel)} is no kernel: put @hp.kernel above its definition")
    if len(kernel.parameters) != indices + count:
        raise TypeError(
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
    if isinstance(arg, float):
        return np.float32(arg)
    if isinstance(arg, complex):
        return np.complex64(arg)
    return getattr(arg, "_make", tuple)(map(narrow, arg)) if isinstance(arg, tuple) else arg
