"""The tsunami solver."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import HERE, Rows, command, ours, peak_megabytes, peer
from limits import least_seconds

import hpcpar as hp
import measured
from hpcpar.io.gridded import esri
from hpcpar.solvers.tsunami import simulate

SHELF = """
bed = {{ file = "bed.asc", coordinates = "meters" }}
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
    """The summary of the fastest of several runs, with the gauge's last reading."""
    summaries = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as mine:
            out = Path(world.broadcast(mine))
            summary = simulate(case, out, world)
            summaries.append(summary | {"last": (out / "gauges.csv").read_text().split(",")[-1]})
            world.comm.Barrier()
    return min(summaries, key=lambda summary: summary["solve_seconds"])


def limit_of_case(world: hp.World, case: str) -> float:
    return least_seconds(world, lambda: time_case(world, case, 1))


def _launch_to_exit(case: str, *options: str) -> float:
    begun = time.perf_counter()
    command(1, "tsunami", case, "--out", Path(case).with_name("out"), "--overwrite", *options)
    return time.perf_counter() - begun


def shelf() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        case = str(write_shelf(Path(folder)))
        runs = [(ours(1, time_case, case, 3), peer("anuga_shelf.py"), ours(2, time_case, case, 3)) for _ in range(3)]
        least = ours(1, limit_of_case, case)
        wholes = {more: min(_launch_to_exit(case, *more.split()) for _ in range(3)) for more in ("", "--no-picture")}
    one, anuga, two = (
        min(kind, key=lambda run: run.get("seconds") or run["solve_seconds"]) for kind in zip(*runs, strict=True)
    )
    mine, theirs = one["solve_seconds"], anuga["seconds"]
    yield (
        "shelf case, one core",
        f"{mine:.3f} s; crest {float(one['last']):.3f} m",
        f"ANUGA: {theirs:.2f} s; crest {anuga['surface']:.3f} m",
        f"{theirs / mine:.1f}x",
        f"{least / mine:.0%} of arithmetic",
    )
    for more, whole in wholes.items():
        work = f"the same with `{more}`" if more else "the same command, from launch to exit"
        yield work, f"{whole:.2f} s", "ANUGA's solve alone", f"{theirs / whole:.1f}x"
    yield (
        "shelf case, 2 ranks",
        f"{two['solve_seconds']:.3f} s",
        "one core",
        f"{mine / two['solve_seconds'] / 2:.0%} efficiency",
    )


def _rate(summary: dict[str, Any]) -> float:
    return summary["steps"] * summary["cells"][0] * summary["cells"][1] / summary["solve_seconds"] / 1e6


def time_shelf_cell(world: hp.World, cells: int = 500, keys: str = "") -> float:
    """The seconds of a cell's step."""
    with tempfile.TemporaryDirectory() as folder:
        keys += f"\ngrid.cells = [{cells}, {cells}]"
        case = _variant(write_shelf(Path(folder), end=60 * 500 / cells), "sized", keys)
        return 1e-6 / _rate(time_case(world, case, 2))


def weigh_case(world: hp.World, small: str, case: str) -> float:
    """The growth of peak memory, in bytes a cell, from a run on few cells to one on many."""
    time_case(world, small, 1)
    before = peak_megabytes(world)
    cells = time_case(world, case, 1)["cells"]
    return (peak_megabytes(world) - before) * 2**20 * world.size / (cells[0] * cells[1])


def _variant(case: Path, name: str, keys: str) -> str:
    (path := case.with_name(f"{name}.toml")).write_text(keys + "\n" + case.read_text())
    return str(path)


def scale() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        case = write_shelf(Path(folder))
        base = _rate(ours(1, time_case, str(case), 5))
        beside = f"the shelf case: {base:.1f} M"
        for name in ("monai", "chile2010") if "HPCPAR_DATA" in os.environ else ():
            text = (HERE.parent / f"examples/tsunami/{name}.toml").read_text()
            (path := Path(folder, f"{name}.toml")).write_text(text.replace('"data/', f'"{os.environ["HPCPAR_DATA"]}/'))
            rate = _rate(ours(1, time_case, str(path), 1 if name == "monai" else 2))
            yield f"{name}, one core", f"{rate:.1f} M cell-steps/s", beside, f"{rate / base:.2f}x"

        sizes = {n: _variant(case, str(n), f"grid.cells = [{n}, {n}]") for n in (50, 500, 1581)}
        rate = _rate(ours(1, time_case, sizes[1581], 1))
        yield "shelf case, ten times the cells", f"{rate:.1f} M cell-steps/s", beside, f"{rate / base:.2f}x"
        few, many = (ours(1, weigh_case, sizes[50], sizes[n]) for n in (500, 1581))
        yield (
            "its peak memory, drawing included",
            f"{many:.0f} bytes a cell",
            f"the shelf case: {few:.0f}",
            f"{many / few:.2f}x",
        )

        land = Path(folder, "land.toml")
        land.write_text(
            "grid = { x = [0, 1e5], y = [0, 1e5], cells = [1000, 1000] }\n"
            + case.read_text().replace('"meters"', '"meters", fill = 50')
        )
        one, two = (ours(ranks, time_case, str(land), 5)["solve_seconds"] for ranks in (1, 2))
        alone = ours(1, time_case, str(case), 5)["solve_seconds"]
        yield (
            "shelf case beside three times as much dry land",
            f"{one:.3f} s",
            f"without it: {alone:.3f} s",
            f"{one / alone:.2f}x its time",
        )
        yield "the same on 2 ranks", f"{two:.3f} s", "one core", f"{one / two / 2:.0%} efficiency"


NESTS = """
nest = [
    { name = "coast", x = [30e3, 46e3], y = [17e3, 33e3], ratio = 3 },
    { name = "crest", x = [35e3, 41e3], y = [22e3, 28e3], ratio = 3 },
]
numerics.sleep_tolerance = 0
"""


def nests() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        case = write_shelf(Path(folder))
        nested = _variant(case, "nested", NESTS)
        runs = [(ours(1, time_case, str(case), 3), *(ours(n, time_case, nested, 2) for n in (1, 2))) for _ in range(2)]
        plain, one, two = (min(kind, key=lambda run: run["solve_seconds"]) for kind in zip(*runs, strict=True))
        rate = one["cell_steps"] / one["solve_seconds"] / 1e6
        yield (
            "shelf case with two nests, one core",
            f"{rate:.1f} M cell-steps/s",
            f"without them: {_rate(plain):.1f} M",
            f"{rate / _rate(plain):.2f}x",
        )
        efficiency = one["solve_seconds"] / two["solve_seconds"] / 2
        yield "the same on 2 ranks", f"{two['solve_seconds']:.2f} s", "one core", f"{efficiency:.0%} efficiency"
        if data := os.environ.get("HPCPAR_DATA"):
            cases = (measured.monai_case(data, Path(folder, str(nested)), nested=nested) for nested in (False, True))
            whole, part = (ours(1, time_case, str(case), 1)["solve_seconds"] for case in cases)
            yield (
                "Monai with a nest, one core",
                f"{part:.1f} s",
                f"uniform: {whole:.1f} s",
                f"{part / whole:.2f}x its time",
            )


BENCHMARKS = {"shelf": shelf, "scale": scale, "nests": nests}
