"""A problem, from its start or its checkpoint to its solution."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hpcpar as hp
from hpcpar import cli
from hpcpar.io import clock
from hpcpar.io.together import together
from hpcpar.solvers.bundle import picture, report
from hpcpar.solvers.bundle.cameras import Cameras, Values
from hpcpar.solvers.bundle.marquardt import Solver
from hpcpar.solvers.bundle.problem import Problem, Settings


class Solution(NamedTuple):
    """All cameras; the points of the problem's share, with their mean residuals; and the summary."""

    cameras: Cameras
    points: Values
    errors: Values
    summary: dict[str, Any]


def solve(
    world: hp.World,
    problem: Problem,
    settings: Settings,
    out: Path | None,
    write: Callable[[Solution], None] | None = None,
    *,
    quiet: bool,
    checkpoint_every: Any,
    **options: Any,
) -> Solution:
    """With `out`, it runs through `hp.Run`, which gets `options`, and ends with `write` and the summary. Collective."""
    if not world.sum(len(problem.image)):
        raise hp.InputError("the problem has no observations")
    begun = clock.working_time()
    unknowns, held = problem.unknowns(world, settings)
    solver = Solver(world, problem, unknowns, held, settings)
    if not math.isfinite(solver.cost):
        raise hp.InputError("the cost at the start overflows: some values are far too large")
    state: dict[str, Any] = {"solver": solver, "history": [_row(world, solver, begun)]}
    say: Callable[[str], None] = (lambda _: None) if quiet else world.print
    with contextlib.ExitStack() as stack:
        steps: Iterable[int] = itertools.count()
        if out:
            with clock.span("file", "open the run"):
                before = report.examine(solver).histogram
                case = {name: getattr(settings, name) for name in ("loss", "loss_scale", "tolerance")}
                case["problem, or what is fixed in it"] = problem.fingerprint(world, unknowns, held)
                run = stack.enter_context(contextlib.closing(hp.Run(world, out, state=state, case=case, **options)))
                cli.earlier_summary(world, out, (), trust=False)
            more = not solver.stopped and len(state["history"]) <= settings.max_iterations
            steps = run.steps(checkpoint_every=checkpoint_every, extend=more)
        history = state["history"]
        begun = clock.working_time() - history[-1]["seconds"]
        say(f"{unknowns.count:,} unknowns in the cameras; {solver.system.method} method")
        say("iteration           cost     change   damping     CG   seconds")
        say(f"{len(history) - 1:9} {solver.cost:14.8g}")
        for _ in steps:
            if solver.stopped or len(history) > settings.max_iterations:
                break
            cost, damping = solver.cost, solver.damping
            change = f"{solver.cost / cost - 1:.2e}" if solver.iterate() else "rejected"
            history.append(row := _row(world, solver, begun))
            rounds = solver.system.rounds or ""
            line = f"{len(history) - 1:9} {solver.cost:14.8g} {change:>10} {damping:9.1e} {rounds:>6}"
            say(f"{line} {row['seconds']:9.3f}")

        found, stopped = report.examine(solver), solver.stopped or f"reached {len(history) - 1} iterations"
        say("\n".join([stopped, *report.notes(found.keys)]))
        keys = {"initial_cost": history[0]["cost"], "final_cost": history[-1]["cost"], "stopped": stopped}
        keys |= {"converged": bool(solver.stopped), "method": solver.system.method, **found.keys, "history": history}
        seconds = history[-1]["seconds"]
        points = solver.part.collect(solver.points())
        solution = Solution(solver.cameras, points, found.errors, {"solve_seconds": seconds, **keys})
        if not out:
            return solution
        run.finish()
        state.clear()
        del solver  # writing needs the room
        with clock.span("file", "write the results"):
            if write:
                write(solution)
            with together(world.comm, f"write into {out}"), np.errstate(all="ignore"):
                if world.rank == 0:
                    picture.draw(out / "overview.png", history, before, found, solution.cameras.centers())
        return solution._replace(summary=cli.write_summary(world, out, seconds, **keys))


def _row(world: hp.World, solver: Solver, begun: float) -> dict[str, float]:
    return {"cost": solver.cost, "seconds": world.max(clock.working_time() - begun)}
