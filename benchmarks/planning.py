"""Beyond one machine: what a rank spends on planning a large job, and the scaling that its plans predict."""

import cProfile
import functools
import math
import time
import tracemalloc
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from harness import Rows, ours
from overlap import step_seconds, time_overlap
from shallow_water import time_shelf_cell
from stencils import DEPTH, SIDE

import hpcpar as hp
import traffic
from hpcpar import pipeline
from hpcpar.attention import ring, routes
from hpcpar.comm import tree
from hpcpar.core.layout import cell_count
from hpcpar.core.plans import halo_plan, redistribution_plan
from hpcpar.grid.decomposition import decompose
from hpcpar.particles import bisection

SIZES = 1_000, 10_000
LATENCY, BANDWIDTH, PER_NODE = 5e-6, 25e9, 128
"""Seconds a message; and the bytes a second of a link of 200 Gbit/s, which so many ranks share."""


def _halo(size: int) -> Callable[[], Any]:
    return lambda: halo_plan.__wrapped__(decompose((8192,) * 3, size, 1, [True] * 3), size // 2, 1, (True,) * 3, True)


def _redistribution(size: int) -> Callable[[], Any]:
    old, new = (decompose((8192,) * 3, size, 1, [False] * 3, ranks) for ranks in [(1, 0, 0), (0, 0, 1)])
    return lambda: redistribution_plan.__wrapped__(old, 1, new, 1, size // 2)


def _bisection(size: int) -> Callable[[], Any]:
    """All ranks are taken to hold the same 100,000 points, so that a sum over them is a product."""
    same, points = (lambda value: value), np.random.default_rng(0).random((100_000, 3))
    world = types.SimpleNamespace(size=size, xp=np, sum=lambda x: size * x, min=same, max=same)
    world.to_host = world.broadcast = same
    return lambda: bisection.bisect(world, points, np.ones(len(points)))


def _ring(size: int) -> Callable[[], Any]:
    survey, problem = (job := traffic.Job(size, 128 * size)).survey(), job.problem()
    reaches = np.array([routes.reach(survey, problem.rule, rank) for rank in range(size)])
    return lambda: (routes.reach(survey, problem.rule, size // 2), ring.choose(survey, reaches, problem, "auto"))


def _tree(size: int) -> Callable[[], Any]:
    return functools.partial(tree.plan, [rank // 8 for rank in range(size)], 0)


def _schedules(size: int) -> Callable[[], Any]:
    return lambda: [pipeline.check(pipeline.make_schedule(name, size, 4)) for name in pipeline.SCHEDULES]


PLANNERS = {
    "a grid's blocks and halos": _halo,
    "pencils to pencils": _redistribution,
    "bisecting particles": _bisection,
    "ring attention": _ring,
    "a tree reduction": _tree,
    "all 7 schedules, 4 microbatches": _schedules,
}


def _cost(work: Callable[[], Any]) -> tuple[float, ...]:
    """Milliseconds; the peak of kilobytes; and the calls of functions, which caches and noise do not touch."""
    times = []
    for _ in range(3):
        begun = time.perf_counter()
        work()
        times.append(time.perf_counter() - begun)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with cProfile.Profile() as profile:
        work()
    return 1e3 * min(times), peak / 1e3, sum(entry.callcount for entry in profile.getstats())


def time_planners(world: hp.World) -> dict[str, list[tuple[float, ...]]]:
    return {name: [_cost(planner(size)) for size in SIZES] for name, planner in PLANNERS.items()}


def planners() -> Rows:
    for name, (few, many) in ours(1, time_planners).items():
        small, large = (f"{milliseconds:,.1f} ms, {kilobytes:,.0f} kB" for milliseconds, kilobytes, _ in (few, many))
        growth = "{:.1f}x the time, {:.1f}x the memory, {:.1f}x the calls".format(*np.divide(many, few))
        yield f"planning {name}, {SIZES[1]:,} ranks", large, f"{SIZES[0]:,} ranks: {small}", growth


class _Solver(NamedTuple):
    """A cell's `seconds` and bytes (`width`); and the core's seconds for each byte of a face on each axis."""

    seconds: float
    width: int
    handling: list[float]
    halo: int
    depth: int = 1
    """The steps from one exchange to the next."""
    reductions: int = 0


def _efficiency(shape: tuple[int, ...], size: int, solver: _Solver) -> float:
    """Of a full node. The messages that leave it share its link. Only a step without reductions overlaps them."""
    wraps, (seconds, width, handling, halo, depth, reductions) = (True,) * len(shape), solver
    layout = decompose(shape, size, halo, wraps, per_node=PER_NODE)
    node = range(PER_NODE, 2 * PER_NODE)
    own = busy = leaving = 0.0
    for rank in node:
        sends = halo_plan(layout, rank, halo, wraps, halo > 1).sends
        faces = [(peer, [hi - lo for lo, hi in part.box]) for peer, parts in sends.items() for part in parts]
        own = max(own, cell_count(layout.box(rank)))
        busy = max(busy, sum(width * math.prod(face) * handling[np.argmin(face)] for _, face in faces))
        leaving += sum(width * math.prod(face) for peer, face in faces if peer not in node)
    link = (LATENCY * (1 + reductions * math.ceil(math.log2(size))) + leaving / BANDWIDTH) / depth
    busy = (busy + LATENCY * len(sends)) / depth
    step = own * seconds + busy + link if reductions else step_seconds(own * seconds, busy, link, depth)
    return math.prod(shape) / size * seconds / step


def _heat(depth: int) -> _Solver:
    runs = [ours(2, time_overlap, axis, depth) for axis in range(3)]
    handling = [max(run["overlapped"] - run["compute"], run["exchange"]) / (2 * 4 * SIDE**2) for run in runs]
    return _Solver(min(run["compute"] for run in runs) / SIDE**3, 4, handling, depth, depth)


def estimates() -> Rows:
    heat = _heat(1)
    water = _Solver(ours(1, time_shelf_cell), 3 * 8, heat.handling[1:], halo=2, reductions=1)
    for name, axes, each, whole, solver in [
        ("heat", 3, SIDE, 2048, heat),
        (f"heat with a halo of {DEPTH}", 3, SIDE, 2048, _heat(DEPTH)),
        ("tsunami", 2, 500, 16_000, water),
    ]:
        for kind in f"weak, {each}^{axes} a rank", f"strong, {whole:,}^{axes}":
            found = []
            for size in SIZES:
                blocks = decompose((whole,) * axes, size, 1, [True] * axes).ranks
                shape = tuple(each * n for n in blocks) if "weak" in kind else (whole,) * axes
                found.append(f"{_efficiency(shape, size, solver):.0%} on {size:,} ranks")
            yield f"estimate: {name}, {kind}", found[1], found[0], ""


BENCHMARKS = {"planners": planners, "estimates": estimates}
