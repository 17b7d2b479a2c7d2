"""Write a solver once; run it on any number of MPI ranks, on CPU or GPU, with the same answer.

Importing hpcpar does not start MPI: `init` does, once it has chosen the rank's GPU.
"""

from __future__ import annotations

import importlib
import time
from typing import TYPE_CHECKING, Any

from hpcpar.device.primitives import atomic_add, fma, local_array, select
from hpcpar.io.errors import InputError, RunError

if TYPE_CHECKING:
    from hpcpar.comm.exchange import Exchange
    from hpcpar.comm.ring import ring
    from hpcpar.comm.start import init
    from hpcpar.comm.tree import tree_reduce
    from hpcpar.comm.world import World
    from hpcpar.device.kernel import compiled, kernel
    from hpcpar.grid.field import Field
    from hpcpar.grid.grid import Grid
    from hpcpar.grid.krylov import cg
    from hpcpar.grid.storage import save
    from hpcpar.io.box import Box
    from hpcpar.io.shard import Shard
    from hpcpar.particles.particles import Particles
    from hpcpar.particles.tree import Tree
    from hpcpar.run.ensemble import ensemble
    from hpcpar.run.maps import save_statistics
    from hpcpar.run.profile import profile
    from hpcpar.run.run import Run, Stopped

__version__ = "0.1.0"
__all__ = [
    "Box",
    "Exchange",
    "Field",
    "Grid",
    "InputError",
    "Particles",
    "Run",
    "RunError",
    "Shard",
    "Stopped",
    "Tree",
    "World",
    "atomic_add",
    "cg",
    "compiled",
    "ensemble",
    "fma",
    "init",
    "kernel",
    "local_array",
    "profile",
    "ring",
    "save",
    "save_statistics",
    "select",
    "tree_reduce",
]

_STARTED = time.time()

_HOMES = {
    "Box": "io.box",
    "Exchange": "comm.exchange",
    "Field": "grid.field",
    "Grid": "grid.grid",
    "Particles": "particles.particles",
    "Run": "run.run",
    "Shard": "io.shard",
    "Stopped": "run.run",
    "Tree": "particles.tree",
    "World": "comm.world",
    "cg": "grid.krylov",
    "compiled": "device.kernel",
    "ensemble": "run.ensemble",
    "init": "comm.start",
    "kernel": "device.kernel",
    "profile": "run.profile",
    "ring": "comm.ring",
    "save": "grid.storage",
    "save_statistics": "run.maps",
    "tree_reduce": "comm.tree",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hpcpar' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"hpcpar.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
