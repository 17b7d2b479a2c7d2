"""`hpcpar warm`."""

from __future__ import annotations

import collections
import tempfile
import time
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument

import hpcpar as hp
from hpcpar.cli.figures import no_pictures
from hpcpar.cli.options import DeviceChoice, DeviceOption
from hpcpar.cli.progress import silence
from hpcpar.compiler import cache
from hpcpar.particles.kernels import add_by_group


def _compile_for_several_ranks(world: hp.World) -> None:
    """The library's kernels that a solver needs only on more than one rank. This `world` has one."""
    xp = world.xp
    exchange = hp.Exchange(world, owned=[0], ghosts=[0])
    for dtype in (np.float64, np.int64, np.int32):
        exchange.forward(values := xp.zeros(2, dtype))
        exchange.reverse(values)
    points = xp.zeros((1, 3))
    hp.Tree(world, points).within(points, 1.0)
    world.apply(add_by_group, 1, xp.zeros((1, 1)), xp.zeros(1, np.int64), xp.ones(1))


def warm(
    solvers: Annotated[list[str] | None, Argument(metavar="SOLVER", help="By default all.")] = None,
    device: DeviceOption = DeviceChoice.auto,
) -> None:
    """Compile the solvers' kernels into the cache, so that a first run starts at once.

    Example: hpcpar warm tsunami voronoi
    """
    world = hp.init(device.value)
    points = {point.name: point for point in entry_points(group="hpcpar.warm")}
    if unknown := sorted(set(solvers or ()) - points.keys()):
        raise hp.InputError(f"there is no solver {', '.join(unknown)} to warm; there are {', '.join(sorted(points))}")
    with world.together(f"write into {cache.folder()}"):
        cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()
    alone = world.split(world.rank)
    names_by_case = collections.defaultdict[str, list[str]](list)  # commands may share a solver
    for name in sorted(set(solvers or points)):
        names_by_case[points[name].value].append(name)
    with world.together("compile"), silence(), no_pictures():
        for names in list(names_by_case.values())[world.rank :: world.size]:
            name = ", ".join(names)
            begun = time.perf_counter()
            try:
                run_small_case = points[names[0]].load()
            except hp.InputError as error:  # an extra is missing
                if solvers:
                    raise
                print(f"{name}: left out, as {error}", flush=True)
                continue
            with tempfile.TemporaryDirectory() as folder:
                run_small_case(alone, Path(folder))
            print(f"{name}: {time.perf_counter() - begun:.1f} s", flush=True)
        if world.rank == world.size - 1:
            _compile_for_several_ranks(alone)
            import matplotlib.font_manager  # noqa: F401 (which makes its own cache)
    world.print(f"the kernels for this kind of {world.device.upper()} are in {cache.folder()}")
