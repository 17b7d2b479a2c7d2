"""How much of a halo exchange hides behind a stencil: within a node, and over a slow link.

The link is TCP on the loopback device of a network namespace of its own, with a rate limit. Making one takes root.
"""

import os
import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np
from harness import Rows, best, noise, ours
from stencils import DEPTH, SIDE, diffuse

import hpcpar as hp

RATES = 800, 400, 200
"""Mbit/s in each direction."""
_OVER_TCP = "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo"


def time_overlap(world: hp.World, axis: int, depth: int = 1) -> dict[str, float]:
    """The seconds of a step of heat on 2 ranks, each of which has a neighbor at both ends of `axis`.

    A halo of that `depth` is exchanged once in so many steps, which then also compute some of its layers.
    """
    counts = [1 + (a == axis) for a in range(3)]
    periodic = [a == axis for a in range(3)]
    grid = hp.Grid(world, [SIDE * n for n in counts], halo=depth, periodic=periodic, corners=depth > 1, ranks=counts)
    u, v = noise(grid, np.float32), noise(grid, np.float32)
    shrinking = [grid.cells(grow=layers) for layers in reversed(range(depth))]

    def steps(cells: Sequence[Any], *exchange: hp.Field) -> None:
        for n, where in enumerate(cells):
            grid.apply(diffuse, v, u, 0.1, exchange=() if n else exchange, where=where)
            u.swap(v)

    works = {
        "compute": lambda: steps([None] * depth),
        "exchange": lambda: grid.exchange(u),
        "overlapped": lambda: steps(shrinking, u),
        "in turn": lambda: (grid.exchange(u), steps(shrinking)),
    }
    return {name: seconds / depth for name, seconds in best(world, works, 8 // depth, 12).items()}


def over_link(mbit: int | None, depth: int = 1) -> dict[str, float]:
    """`time_overlap` over TCP. Both directions share the loopback device, so it gets twice the rate."""
    limit = f"tc qdisc add dev lo root tbf rate {2 * mbit}mbit burst 66kb latency 200ms && " if mbit else ""
    before = ["unshare", "--net", "sh", "-c", f'ip link set lo up && {limit}exec env {_OVER_TCP} "$@"', "sh"]
    return ours(2, time_overlap, 0, depth, before=before)


def step_seconds(compute: float, handling: float, link: float, depth: int = 1) -> float:
    """The model, for a mean step. The core spends `handling` on its halo, and the rest of the step hides the `link`.

    Behind a halo of more `depth`, only the first of so many steps hides it.
    """
    return max(compute + handling, link + compute * (depth - 1) / depth)


def overlap() -> Rows:
    def row(work: str, found: dict[str, float], verdict: str = "") -> tuple[str, ...]:
        ms = {name: f"{1e3 * seconds:.1f}" for name, seconds in found.items()}
        mine = f"{ms['overlapped']} ms; {ms['in turn']} one after the other"
        beside = f"the stencil: {ms['compute']} ms; the exchange: {ms['exchange']}"
        return work, mine, beside, verdict or f"{found['compute'] / found['overlapped']:.0%} efficiency"

    for depth in 1, DEPTH:
        for axis in range(3):
            yield row(f"heat, a halo of {depth}, on the node along axis {axis}", ours(2, time_overlap, axis, depth))
        if os.geteuid() or not shutil.which("tc"):
            continue
        yield row("the same along axis 0, over TCP", free := over_link(None, depth))
        for mbit in RATES:
            found = over_link(mbit, depth)
            link = 2 * SIDE**2 * 4 * 8 / (mbit * 1e6)
            model = step_seconds(found["compute"], free["overlapped"] - free["compute"], link, depth)
            yield row(f"the same at {mbit} Mbit/s", found, f"{found['overlapped'] / model:.2f}x the model's time")


BENCHMARKS = {"overlap": overlap}
