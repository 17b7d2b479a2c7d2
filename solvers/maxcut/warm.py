"""A small graph, for `hpcpar warm`."""

from pathlib import Path

import hpcpar as hp
from hpcpar.io.networks import graphs
from hpcpar.solvers.maxcut.search import Settings, solve


def run(world: hp.World, folder: Path) -> None:
    """A path with whole weights, and with real ones, on one rank."""
    for weight in (1, 0.3):
        (folder / "graph.txt").write_text("50 49\n" + "".join(f"{n} {n + 1} {weight}\n" for n in range(1, 50)))
        solve(graphs.read_graph(folder / "graph.txt").matrix, Settings(sweeps=2), world=world, out=folder / f"{weight}")
