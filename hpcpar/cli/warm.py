"""`hpcpar warm`."""

from __future__ import annotations

import tempfile
import time
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated

from typer import Argument

import hpcpar as hp
from hpcpar.cli.figures import no_pictures
from hpcpar.cli.options import DeviceChoice, DeviceOption
from hpcpar.cli.progress import silence
from hpcpar.compiler import cache


def warm(
    solvers: Annotated[list[str] | None, Argument(metavar="[SOLVER]...", help="By default all.")] = None,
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
    names = solvers or sorted(points)
    with world.together("compile"), silence(), no_pictures():
        for name in names[world.rank :: world.size]:
            begun = time.perf_counter()
            try:
                run_small_case = points[name].load()
            except hp.InputError as error:  # an extra is missing
                if solvers:
                    raise
                print(f"{name}: left out, as {error}", flush=True)
                continue
            with tempfile.TemporaryDirectory() as folder:
                run_small_case(alone, Path(folder))
            print(f"{name}: {time.perf_counter() - begun:.1f} s", flush=True)
        if world.rank == 0:
            import matplotlib.font_manager  # noqa: F401 (which makes its own cache)
    world.print(f"the kernels for this kind of {world.device.upper()} are in {cache.folder()}")
