"""Search for an Ising ground state, by simulated annealing or parallel tempering, within a time or a number of sweeps.

With spins s = +1 and -1 for the two sides, an edge of weight J is cut where s s = -1. So the cut is (W - H) / 2, where
W is the total weight and H = sum of J s s over the edges: the largest cut is the state of least energy.
"""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import scipy.sparse

import hpcpar as hp
from hpcpar import cli
from hpcpar.io.parallel.atomic import replacing
from hpcpar.io.tabular.text import as_text
from hpcpar.solvers.maxcut.kernels import LANES, Array
from hpcpar.solvers.maxcut.replicas import Replicas, graph_of

_ROUNDS = 200
_LONGEST_ROUND = 1000
"""An anneal is measured so many times, or after so many sweeps if that is sooner."""
_FILES = "partition.txt", "overview.png"
_NAMED_PARTITION = "partition.csv"
_SWEEPS_PER_SWAP = 20
_SWEEPING_SHARE = 0.97
"""The share of the time for sweeps; the rest is for polishing."""
_REPLICAS_PER_GPU = 1 << 14
_REPLICAS_WITH_SWEEPS = 256
"""Replicas: on each GPU; and in all, where the result must not depend on the ranks."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `hpcpar maxcut`.

    Attributes:
        seconds: search for so long; 10 by default.
        sweeps: or for so many sweeps, which gives one result on any number of ranks.
        replicas: over all ranks; rounded up to a multiple of 64.
        tempering: parallel tempering, in place of annealing.
        seed: of all random numbers.
    """

    seconds: float | None = None
    sweeps: int | None = None
    replicas: int | None = None
    tempering: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.seconds is not None and self.sweeps is not None:
            raise hp.InputError("give --seconds or --sweeps, not both")
        for name in ("seconds", "sweeps", "replicas"):
            if (value := getattr(self, name)) is not None and not 0 < value < (2**24 if name == "replicas" else 1e15):
                raise hp.InputError(f"--{name} must be positive and of a sensible size, not {value}")
        if self.seed < 0:
            raise hp.InputError(f"--seed must be 0 or more, not {self.seed}")

    @property
    def limit(self) -> float:
        """The seconds that the search may take."""
        return math.inf if self.sweeps else self.seconds or 10.0


class Solution(NamedTuple):
    """Each vertex's side, 0 for the spin +1 and 1 for -1; the cut and the energy, computed from that; the summary."""

    partition: Array
    cut: float
    energy: float
    summary: dict[str, Any]


def _problem(given: Any, fields: Any) -> tuple[Any, Array]:
    matrix = scipy.sparse.csr_array(given, dtype=np.float64)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise hp.InputError(f"the matrix must be square and not empty, not {matrix.shape}")
    fields = np.zeros(matrix.shape[0]) if fields is None else np.asarray(fields, np.float64)
    if fields.shape != matrix.shape[:1] or not all((abs(values) < 1e30).all() for values in (fields, matrix.data)):
        raise hp.InputError("there must be one field for each vertex, and fields and weights must be below 1e30")
    upper = scipy.sparse.triu(matrix, 1, "csr")
    lower = scipy.sparse.tril(matrix, -1).T.tocsr()
    if upper.count_nonzero() and lower.count_nonzero() and (upper != lower).nnz:
        raise hp.InputError("the matrix must be symmetric, or hold one triangle only")
    upper = upper if upper.count_nonzero() else lower
    return (upper + upper.T).tocsr().sorted_indices(), fields


def solve(
    matrix: Any,
    settings: Settings | None = None,
    *,
    fields: Any = None,
    names: Sequence[str] | None = None,
    world: hp.World | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Unpack[cli.RunOptions],
) -> Solution:
    """Minimize the sum of J s s over the edges and of h s over the vertices. Without `fields` h, it maximizes the cut.

    Collective: all ranks give the same problem and settings, and all get the solution.

    Args:
        matrix: J, (n, n), sparse or dense, symmetric or one triangle. Its diagonal is ignored.
        settings: how long to search, and how; by default, annealing for 10 s.
        fields: h, (n,).
        names: of the n vertices. With `out`, they are written to `partition.csv`.
        world: the ranks; by default `hp.init()`.
        out: a folder. With it, the run shows its progress, checkpoints there, resumes, and writes the command's files.
        options: of the run, such as `overwrite`.

    >>> import hpcpar as hp
    >>> triangle = [[0, 1, 2], [0, 0, 3], [0, 0, 0]]
    >>> solve(triangle, Settings(sweeps=10), world=hp.init("cpu")).cut  # the last vertex against the others
    5.0
    """
    world = world or hp.init()
    settings = settings or Settings()
    with world.together("take the graph"):
        matrix, fields = _problem(matrix, fields)
        if names is not None and len(names) != len(fields):
            raise hp.InputError(f"there are {len(fields):,} vertices, and {len(names):,} names")
    graph = graph_of(matrix, fields)
    named = b"" if names is None else repr(list(map(str, names))).encode()
    digest = hashlib.sha256(b"".join(array.tobytes() for array in graph) + named).hexdigest()[:16]
    world.agree("search", {"graph": digest, **dataclasses.asdict(settings)})
    replicas_that_fill = world.sum(
        min(_REPLICAS_PER_GPU, world.memory // (4 * len(fields))) if world.device == "gpu" else LANES * world.threads
    )
    replicas = Replicas(
        world,
        matrix,
        fields,
        settings.replicas or (_REPLICAS_WITH_SWEEPS if settings.sweeps else replicas_that_fill),
        settings.seed,
    )
    state: dict[str, Any] = {"replicas": replicas, "sweeps": 0, "history": []}
    half_weight = math.fsum(matrix.data) / 4
    with cli.Attempt(world, out, state, {"graph": digest, **dataclasses.asdict(settings)}, **options) as attempt:
        if out and (summary := attempt.earlier(_FILES if names is None else (*_FILES, _NAMED_PARTITION))):
            partition = world.broadcast(None if world.rank else np.loadtxt(Path(out, _FILES[0]), "i1", ndmin=1))
            return Solution(partition, float(summary["cut"]), summary["energy"], summary)
        with cli.progress(world, "maxcut", 1, quiet=not out) as show:
            for done in _rounds(replicas, settings, state, attempt):
                show(done, f"cut {half_weight - replicas.energy / 2:.10g}")
        attempt.finish()
    spins = replicas.polished(graph, lambda: attempt.seconds() < settings.limit)
    seconds = attempt.seconds()
    edges = scipy.sparse.triu(matrix)
    is_cut = spins[edges.row] != spins[edges.col]
    cut = math.fsum(edges.data[is_cut])
    energy = math.fsum([*np.where(is_cut, -edges.data, edges.data), *fields * spins])
    keys: dict[str, Any] = {"cut": int(cut) if cut.is_integer() else cut, "energy": energy, "vertices": len(spins)}
    keys |= {"edges": edges.nnz, "replicas": replicas.count, "sweeps": state["sweeps"]}
    keys["history"] = [{"seconds": then, "cut": half_weight - least / 2} for then, least in state["history"]]
    keys["history"].append({"seconds": seconds, "cut": keys["cut"]})
    solution = Solution((spins < 0).astype(np.int8), cut, energy, {"solve_seconds": seconds, **keys})
    if not out:
        return solution
    with world.together(f"write into {out}"):
        if world.rank == 0:
            _write(Path(out), solution, names)
    return solution._replace(summary=cli.write_summary(world, Path(out), seconds, **keys))


def _rounds(replicas: Replicas, settings: Settings, state: dict[str, Any], attempt: cli.Attempt) -> Iterable[float]:
    """Search, and yield the share that is done after each round of sweeps. Rank 0's clock sets the pace for all."""
    limit = _SWEEPING_SHARE * settings.limit
    rounds = replicas.rounds
    replicas.sweep(np.ones(replicas.count), np.ones(0))  # compiles, so that no rank waits for another on the clock
    replicas.rounds = rounds
    replicas.measure()
    for _ in attempt.steps():
        sweeps = state["sweeps"]
        seconds = attempt.seconds()
        done = sweeps / settings.sweeps if settings.sweeps else seconds / limit
        per_sweep = 1 / settings.sweeps if settings.sweeps else done / sweeps if sweeps else 0
        if done + per_sweep / 2 >= 1:
            return
        wanted = _SWEEPS_PER_SWAP if settings.tempering else min(1 / _ROUNDS / (per_sweep or 1), _LONGEST_ROUND)
        count = max(round(min(wanted, (1 - done) / per_sweep)), 1) if per_sweep else 1
        if settings.tempering:
            replicas.sweep(replicas.temperatures(replicas.levels), np.ones(count))
            replicas.swap(replicas.measure())
        else:
            temperatures = replicas.temperatures(done + per_sweep * np.arange(1, count + 1))
            replicas.sweep(np.full(replicas.count, temperatures[0]), temperatures / temperatures[0])
            replicas.measure()
        state["sweeps"] = sweeps + count
        seconds = attempt.seconds()
        if not state["history"] or replicas.energy < state["history"][-1][1]:
            state["history"].append((seconds, replicas.energy))
        yield min(done + per_sweep * count, 1)


def _write(folder: Path, solution: Solution, names: Sequence[str] | None) -> None:
    if names is not None:
        with replacing(folder / _NAMED_PARTITION) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            rows = zip((as_text(str(name)) for name in names), solution.partition.tolist(), strict=True)
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([("vertex", "side"), *rows])
    elif _is_named_partition(folder / _NAMED_PARTITION):
        (folder / _NAMED_PARTITION).unlink()  # an earlier graph's
    with replacing(folder / "partition.txt") as partial:
        np.savetxt(partial, solution.partition, "%d")
    if not cli.draws(folder / "overview.png"):
        return
    seconds, cuts = np.array([(row["seconds"], row["cut"]) for row in solution.summary["history"]]).T
    with cli.figure(folder / "overview.png") as figure:
        axes = figure.subplots()
        axes.step(seconds, cuts, ".-", where="post", markersize=3)
        title = f"cut {solution.cut:.10g}, from {solution.summary['replicas']:,} replicas"
        axes.set(xlabel="seconds", ylabel="best cut so far", title=title)


def _is_named_partition(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.readline(100).strip() == b'"vertex","side"'
    return False
