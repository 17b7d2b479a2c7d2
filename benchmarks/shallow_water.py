"""The tsunami solver."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import ours, peer
from layer import Rows

import hpcpar as hp
from hpcpar.io import esri
from hpcpar.solvers.tsunami import simulate

SHELF = """
bed.file = "bed.asc"
initial.surface = "surface.asc"
boundary = {{ west = "wall", east = "wall", south = "wall", north = "wall" }}
time.end = {end}
gauge = [{{ name = "crest", x = 38050.0, y = 25050.0 }}]
"""


def write_shelf(folder: Path, cells: int = 500, end: float = 60.0) -> Path:
    """A hump of water on a sloping shelf with an island, in a 50 km square."""
    x, y = np.meshgrid(*[(np.arange(cells) + 0.5) * 50 / cells] * 2)
    bed = -100 + 110 * np.clip((x - 30) / 20, 0, 1) + 120 * np.exp(-((x - 15) ** 2 + (y - 15) ** 2) / 16)
    esri.write(folder / "bed.asc", bed, (0, 0), 50_000 / cells)
    esri.write(folder / "surface.asc", 2 * np.exp(-((x - 38) ** 2 + (y - 25) ** 2) / 16), (0, 0), 50_000 / cells)
    (folder / "case.toml").write_text(SHELF.format(end=end))
    return folder / "case.toml"


def time_case(world: hp.World, case: str, runs: int) -> dict[str, Any]:
    """The summary of the fastest of several runs, with the whole call's seconds and the gauge's last reading."""
    summaries = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as mine:
            out, begun = Path(world.broadcast(mine)), time.perf_counter()
            summary = simulate(case, out, world) | {"whole_seconds": time.perf_counter() - begun}
            summaries.append(summary | {"last": (out / "gauges.csv").read_text().split(",")[-1]})
            world.comm.Barrier()
    return min(summaries, key=lambda summary: summary["solve_seconds"])


def shelf() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        case = str(write_shelf(Path(folder)))
        runs = [(ours(1, time_case, case, 3), peer("anuga_shelf.py"), ours(2, time_case, case, 3)) for _ in range(3)]
    one, anuga, two = (
        min(kind, key=lambda run: run.get("seconds") or run["solve_seconds"]) for kind in zip(*runs, strict=True)
    )
    mine, theirs = one["solve_seconds"], anuga["seconds"]
    yield (
        "shelf case, one core",
        f"{mine:.3f} s; crest {float(one['last']):.3f} m",
        f"ANUGA: {theirs:.2f} s; crest {anuga['surface']:.3f} m",
        f"{theirs / mine:.1f}x",
    )
    whole = one["whole_seconds"]
    yield (
        "the same, with reading, writing and drawing",
        f"{whole:.2f} s",
        "ANUGA as above, with none",
        f"{theirs / whole:.1f}x",
    )
    yield (
        "shelf case, 2 ranks",
        f"{two['solve_seconds']:.3f} s",
        "one core",
        f"{mine / two['solve_seconds'] / 2:.0%} efficiency",
    )


BENCHMARKS = {"shelf": shelf}
