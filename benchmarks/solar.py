"""Flux transport, and an ensemble's use of its ranks."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import Rows, best, ours
from limits import least_seconds

import hpcpar as hp
from hpcpar.solvers.flux import evolve, scheme
from hpcpar.solvers.flux.surface import Surface, standard_flows

SHAPE = 512, 1024


@hp.kernel
def stream(i: int, j: int, a: Any, b: Any, c: Any) -> None:
    """The memory traffic of a stage of diffusion."""
    a[i, j] = 0.5 * a[i, j] + b[i, j] + c[i, j]


@hp.kernel
def wider_stream(i: int, j: int, out: Any, a: Any, b: Any, c: Any) -> None:
    """That of a stage of advection."""
    out[i, j] = a[i, j] + b[i, j] + c[0, i, j] + c[1, i, j]


def time_kernels(world: hp.World, folder: str) -> dict[str, float]:
    from suns import write_case

    case = write_case(Path(folder), SHAPE, keys="diffusivity = 25\nattenuation = 300")
    surface = Surface(world, case.with_name("start.h5"))
    surface.set_flows(standard_flows)
    grid, (a, b, c), metric = surface.grid, surface._spare, surface._metric
    works = {
        "advection": lambda: surface.advect(0.1, 300),
        "wider": lambda: [
            grid.apply(wider_stream, out, source, surface.b, surface._flows) for out, source in [(a, b), (b, a)] * 2
        ],
        "diffusion": lambda: [
            grid.apply(scheme.diffuse, *pair, c, metric, (0.5, 0.25, 1e-12, 0.25)) for pair in [(a, b), (b, a)] * 2
        ],
        "stream": lambda: [grid.apply(stream, *pair, c) for pair in [(a, b), (b, a)] * 2],
    }
    times = best(world, works, 3, 15) | {
        f"least {n}": least_seconds(world, works[n]) for n in ("advection", "diffusion")
    }
    times = {name: seconds / 4 / np.prod(SHAPE) for name, seconds in times.items()}
    return times | {"rotation": evolve(case, folder, world)["solve_seconds"]}


def flux() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        found = ours(1, time_kernels, folder)
    for name, limit in ("diffusion", "stream"), ("advection", "wider"):
        floors = {"memory": found[limit], "arithmetic": found[f"least {name}"]}
        beside = "; ".join(f"its {kind} alone: {seconds * 1e9:.2f} ns" for kind, seconds in floors.items())
        share = f"{max(floors.values()) / found[name]:.0%} of {max(floors, key=floors.get)}"
        yield f"a stage of {name}, 512 x 1024, one core", f"{found[name] * 1e9:.2f} ns a cell", beside, "", share
    yield "one solar rotation, 672 h", f"{found['rotation']:.0f} s", "", ""


def time_members(world: hp.World, folder: str) -> float:
    """The ranks' share of the time that they spend in members."""
    from suns import write_case

    def work(member: Any) -> None:
        case = write_case(member.folder, (180, 360), hours=member.rng.uniform(50, 700), keys="diffusivity = 25")
        evolve(case, member.folder, member.world)

    begun = time.perf_counter()
    outcomes = hp.ensemble(world, folder, work, 24)
    return sum(outcome.seconds for outcome in outcomes) / world.size / (time.perf_counter() - begun)


def ensemble() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        yield (
            "an ensemble of 24 runs of 50 to 700 h, 2 ranks",
            "",
            "",
            f"{ours(2, time_members, folder):.0%} in members",
        )


BENCHMARKS = {"flux": flux, "ensemble": ensemble}
