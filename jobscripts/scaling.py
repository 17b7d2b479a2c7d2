"""Measure how a heat stencil with an exact sum scales on the ranks of this job, and plot it."""

import argparse
import time
from pathlib import Path

import numpy as np

import hpcpar as hp
from hpcpar import cli

STEPS, ROUNDS = 50, 5


@hp.kernel
def diffuse(i, j, k, v, u):
    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k] + u[i, j, k - 1] + u[i, j, k + 1]
    v[i, j, k] = u[i, j, k] + 0.1 * (around - 6.0 * u[i, j, k])


def rate(world, side):
    """Cell-steps a second, in the best round."""
    grid, seconds = hp.Grid(world, (side,) * 3, periodic=True, corners=False), []
    u, v = grid.field(np.float32), grid.field(np.float32)
    u.owned = 1 + sum(grid.coords())
    for _ in range(ROUNDS):
        u.max()  # so that all begin together
        begun = time.perf_counter()
        for _ in range(STEPS):
            grid.apply(diffuse, v, u, exchange=[u])
            u.swap(v)
        u.sum()
        seconds.append(world.max(time.perf_counter() - begun))
    return STEPS * side**3 / min(seconds)


def measure(world, unit, side):
    """Rank 0's rows of ranks, weak rate and strong rate. The ranks that are left out wait."""
    counts = sorted({world.size, *(unit << n for n in range((world.size // unit).bit_length()))})
    rows = []
    for count in counts:
        part = world.split(world.rank < count)
        if world.rank < count:
            rows.append([count, *(rate(part, round(side * n ** (1 / 3))) for n in (count, unit))])
            world.print("{} ranks: {:.3g} cell-steps/s weak, {:.3g} strong".format(*rows[-1]))
        world.broadcast(None)
    return np.array(rows)


def plot(path, rows):
    ranks, *rates = rows.T
    with cli.figure(path) as figure:
        axes = figure.add_subplot(xscale="log", xlabel="ranks", ylabel="efficiency (%)")
        for found, label in zip(rates, ("weak: equal cells a rank", "strong: equal cells in all"), strict=True):
            axes.plot(ranks, 100 * found / ranks / (found[0] / ranks[0]), "o-", label=label)
        axes.set_xticks(ranks, [f"{count:,.0f}" for count in ranks])
        axes.set_ylim(bottom=0)
        axes.minorticks_off()
        axes.legend()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unit", type=int, default=1, help="the ranks of the smallest run, such as those of a node")
    parser.add_argument("--side", type=int, default=256, help="each rank of the smallest run has its cube of cells")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default="scaling")
    given = parser.parse_args()
    world = hp.init(given.device)
    if not 1 <= given.unit <= world.size:
        raise hp.InputError(f"--unit must be from 1 to the job's {world.size} ranks")
    rows = measure(world, given.unit, given.side)
    if world.rank == 0:
        given.out.mkdir(parents=True, exist_ok=True)
        np.savetxt(given.out / "scaling.csv", rows, "%.6g", ",", header="ranks,weak,strong", comments="")
        plot(given.out / "scaling.png", rows)
