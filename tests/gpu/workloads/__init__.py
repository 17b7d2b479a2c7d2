"""What the GPU's tests and its report run: a module for the layer, and one for each solver. A module has

- `COMPARISONS`: functions of (world, folder) that yield arrays, each with the tolerance between GPU and CPU;
- `PACKAGES`: those of which the comparisons launch every kernel, but for any `EXCLUDED`: another's, or the CPU's;
- `STEPS`: its `Step`s, for the report;
- if its inputs take torch to write, `write_inputs(folder)`, for an environment without it.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def load(name):
    return importlib.import_module(f"workloads.{name}")


class Step(NamedTuple):
    """A few steps of a solver on one rank, and the most that one of them may ask of the GPU on average."""

    title: str
    run: Callable
    """A function of (world, folder, mark). A step lies between two calls of `mark()`."""
    launches: float
    """Of kernels."""
    operations: float = 0
    """Of CuPy. Each is at least one more launch, or a copy."""
    waits: float = 0
    uploaded: float = 0
    """In bytes, as is `downloaded`."""
    downloaded: float = 0
    first_kernel: str = ""
    """If given, each launch of it calls `mark`."""
    exempt: tuple[tuple[str, str, str], ...] = ()
    """A kernel's name, a limit of report.py that it need not keep, and the reason."""
