"""From what a user passes to a kernel to what the compiled kernel takes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcpar.device.base import Variant
from hpcpar.device.kernel import Kernel
from hpcpar.grid.field import Field

if TYPE_CHECKING:
    from hpcpar.grid.grid import Grid


def prepare(
    grid: Grid, calls: Sequence[tuple[Kernel, Sequence[Any], int]], margin: int, kinds: set[str]
) -> tuple[Variant, list[list[Any]]]:
    """The variant to compile, and each call's arguments, in the precision of the widest field among them.

    A call is a kernel, arguments, and how many it will get in all. `kinds` has the type codes of the others.
    """
    for kernel, _, count in calls:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"{getattr(kernel, '__name__', kernel)} is no kernel: put @hp.kernel above its definition")
        if len(kernel.parameters) != grid.ndim + count:
            raise TypeError(
                f"kernel {kernel.py_func.__name__}({', '.join(kernel.parameters)}) does not take "
                f"{grid.ndim} indices and then the {count} arguments given"
            )
    plain = [_unwrap(grid, args, kinds) for _, args, _ in calls]
    single = bool(kinds & {"f", "F"}) and not kinds & {"d", "D"}
    variant = Variant(grid.ndim, margin, single, os.environ.get("HPCPAR_DEBUG", "0") not in ("", "0"))
    return variant, [[_narrow(arg) for arg in args] for args in plain] if single else plain


def _unwrap(grid: Grid, args: Sequence[Any], kinds: set[str]) -> list[Any]:
    """The arguments with arrays in place of fields, whose type codes are added to `kinds`."""
    plain = []
    for arg in args:
        if isinstance(arg, Field):
            grid._check(arg)
            kinds.add(arg.dtype.char)
            plain.append(arg.data)
        elif isinstance(arg, tuple):
            plain.append(getattr(arg, "_make", tuple)(_unwrap(grid, arg, kinds)))
        else:
            plain.append(arg)
    return plain


def _narrow(arg: Any) -> Any:
    if isinstance(arg, float):
        return np.float32(arg)
    if isinstance(arg, complex):
        return np.complex64(arg)
    return getattr(arg, "_make", tuple)(map(_narrow, arg)) if isinstance(arg, tuple) else arg
