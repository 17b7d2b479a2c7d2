"""Choose how kernels are compiled for the CPU: by `loops`, or if Numba's internals have changed, by `plain_loops`."""

from __future__ import annotations

import functools
import os
import warnings
from typing import Any

import numpy as np

from hpcpar.compiler.kernel import Kernel
from hpcpar.compiler.primitives import atomic_add, local_array
from hpcpar.compiler.variant import Variant
from hpcpar.core.garbage import collected_rarely


@functools.cache
@collected_rarely()
def loops() -> Any:
    """The module with `compile_kernel`, `compile_function` and `compile_together`. The first call loads Numba."""
    import numba

    from hpcpar.compiler import plain_loops

    if os.environ.get("HPCPAR_PLAIN_LOOPS", "0") not in ("", "0"):
        return plain_loops
    try:
        from hpcpar.compiler import internals

        internals.require()
        from hpcpar.compiler import loops

        _probe(loops)
    except Exception as error:
        warnings.warn(
            f"hpcpar cannot use the internals of Numba {numba.__version__} ({error!r:.200}), so kernels run as plain "
            "loops, which are slower and not cached; install the Numba that hpcpar requires",
            RuntimeWarning,
            stacklevel=1,
        )
        return plain_loops
    return loops


def _probe_kernel(i: int, j: int, total: Any, u: Any) -> None:
    scratch = local_array(1, np.float64)
    scratch[0] = u[i, j - 1]
    atomic_add(total, 0, scratch[0])


def _probe(candidate: Any) -> None:
    """Raise unless a small kernel compiles, or loads from the cache, and gives the right result."""
    total = np.zeros(1)
    launch = candidate.compile_kernel(Kernel(_probe_kernel), Variant(2, 1))
    launch(np.array([[(1, 3), (1, 4)]]), True, total, np.arange(12.0).reshape(3, 4))
    if total[0] != 4 + 5 + 6 + 8 + 9 + 10:
        raise ArithmeticError("a test kernel gave a wrong result")
