"""Write a solver once; run it on any number of MPI ranks, on CPU or GPU, with the same answer.

Importing hpcpar does not start MPI: `init` does, once it has chosen the rank's GPU.
"""

from __future__ import annotations

import importlib
import time
from typing import TYPE_CHECKING, Any

from hpcpar import _moved
from hpcpar.compiler.primitives import atomic_add, fma, local_array, select
from hpcpar.core.errors import InputError, RunError

if TYPE_CHECKING:
    from hpcpar.comm.exchange import Exchange
    from hpcpar.comm.ring import ring
    from hpcpar.comm.scan import scan
    from hpcpar.comm.start import init
    from hpcpar.comm.transport import Pending
    from hpcpar.comm.tree import tree_reduce
    from hpcpar.comm.world import World
    from hpcpar.compiler.host import compiled
    from hpcpar.compiler.kernel import kernel
    from hpcpar.core.box import Box
    from hpcpar.core.layout import Layout
    from hpcpar.core.shard import Shard
    from hpcpar.grid.field import Field
    from hpcpar.grid.grid import Grid
    from hpcpar.grid.nest import Nest
    from hpcpar.grid.storage import save
    from hpcpar.linalg.fft import FFT
    from hpcpar.linalg.gmres import gmres
    from hpcpar.linalg.krylov import cg
    from hpcpar.linalg.poisson import Poisson
    from hpcpar.particles.particles import Particles
    from hpcpar.particles.tree import Tree
    from hpcpar.run.ensemble import ensemble
    from hpcpar.run.profile import profile
    from hpcpar.run.run import Run, Stopped
    from hpcpar.run.series import TimeSeries
    from hpcpar.run.statistics import save_statistics

__version__ = "0.1.0"
__all__ = [
    "FFT",
    "Box",
    "Exchange",
    "Field",
    "Grid",
    "InputError",
    "Layout",
    "Nest",
    "Particles",
    "Pending",
    "Poisson",
    "Run",
    "RunError",
    "Shard",
    "Stopped",
    "TimeSeries",
    "Tree",
    "World",
    "atomic_add",
    "cg",
    "compiled",
    "ensemble",
    "fma",
    "gmres",
    "init",
    "kernel",
    "local_array",
    "profile",
    "ring",
    "save",
    "save_statistics",
    "scan",
    "select",
    "tree_reduce",
]

_STARTED = time.time()
_moved.install()

_MODULES = {
    "Box": "core.box",
    "Exchange": "comm.exchange",
    "FFT": "linalg.fft",
    "Field": "grid.field",
    "Grid": "grid.grid",
    "Layout": "core.layout",
    "Nest": "grid.nest",
    "Pending": "comm.transport",
    "Particles": "particles.particles",
    "Poisson": "linalg.poisson",
    "Run": "run.run",
    "Shard": "core.shard",
    "Stopped": "run.run",
    "TimeSeries": "run.series",
    "Tree": "particles.tree",
    "World": "comm.world",
    "cg": "linalg.krylov",
    "compiled": "compiler.host",
    "ensemble": "run.ensemble",
    "gmres": "linalg.gmres",
    "init": "comm.start",
    "kernel": "compiler.kernel",
    "profile": "run.profile",
    "ring": "comm.ring",
    "save": "grid.storage",
    "save_statistics": "run.statistics",
    "scan": "comm.scan",
    "tree_reduce": "comm.tree",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'hpcpar' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"hpcpar.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
