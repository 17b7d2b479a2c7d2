"""What every solver does around its steps."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import hpcpar as hp
from hpcpar.cli.summary import earlier_summary, refuse_other_results
from hpcpar.core import clock
from hpcpar.core.durations import Duration
from hpcpar.run.folder import Folder
from hpcpar.run.lock import holding


class RunOptions(TypedDict, total=False):
    """What a solver's Python call hands on to `hp.Run` and its `steps`."""

    overwrite: bool
    checkpoint_every: int | Duration | None
    max_wall: Duration | None


class _Stopwatch:
    """Working time over all attempts. Checkpoints keep its reading."""

    def __init__(self, world: hp.World) -> None:
        self._world = world
        self._earlier = 0.0
        self.begun: float | None = None

    def read(self) -> float:
        return self._world.broadcast(self._earlier + (0 if self.begun is None else clock.working_time() - self.begun))

    def checkpoint(self) -> dict[str, float]:
        return {"seconds": self.read()}

    def restore(self, saved: Any) -> None:
        self._earlier = saved["seconds"]


def earlier_case(world: hp.World, out: Path) -> Any:
    """The case of the run in the folder `out`, or None. Collective."""
    case = None
    with world.together(f"use {out}"):
        if world.rank == 0 and out.is_dir():
            case = Folder(out).case(default=None)
    return world.broadcast(case)


class Attempt:
    """A context around a solver's steps: a `Run` with the solver's clock. All methods are collective.

    It resumes `state` from the folder `out`, and holds that folder until the block ends. It adds "stopwatch" to the
    state. With no folder, nothing is stored. `case` and the `options` are as for `hp.Run`.
    """

    def __init__(
        self,
        world: hp.World,
        out: str | os.PathLike[str] | None,
        state: dict[str, Any],
        case: Any,
        **options: Unpack[RunOptions],
    ) -> None:
        if unknown := options.keys() - RunOptions.__annotations__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._world = world
        self._out = Path(out or "")
        self._every = options.get("checkpoint_every", "10min")
        self._stopwatch = state["stopwatch"] = _Stopwatch(world)
        given: Any = {name: value for name, value in options.items() if name != "checkpoint_every"}
        self._overwrite = options.get("overwrite", False)
        self._run = None if out is None else hp.Run(world, out, state=state, case=case, **given)
        self._hold = contextlib.ExitStack()
        if self._run:  # results are written after the run has finished
            self._hold.enter_context(holding(world.comm, self._out))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._run:
            self._run.close()
        self._hold.close()

    @property
    def step(self) -> int:
        """The number of steps that the folder's run has done."""
        return self._run.step if self._run else 0

    def earlier(self, files: Iterable[str], **expected: Any) -> dict[str, Any] | None:
        """The summary, if the folder already has it with the `expected` keys, beside the result `files`.

        With no checkpoint, a summary without these keys or `files` is another command's, and is refused.
        """
        if not self._run:
            return None
        files = list(files)
        self._refuse_other_results(files, expected)
        return earlier_summary(self._world, self._out, files, trust=self._run.restored, **expected)

    def remove_summary(self, files: Iterable[str]) -> None:
        """In place of `earlier`, with the same `files`, for a run that is known to have more to do."""
        if self._run:
            self._refuse_other_results(files, ())
            earlier_summary(self._world, self._out, (), trust=False)

    def _refuse_other_results(self, files: Iterable[str], keys: Iterable[str]) -> None:
        if self._run and not (self._run.restored or self._overwrite):
            refuse_other_results(self._world, self._out, files, keys)

    def steps(self, n: int | None = None, *, extend: bool = False, background: bool = True) -> Iterator[int]:
        """As `hp.Run.steps`, with its `n`, `extend` and `background`. It starts the clock."""
        self._stopwatch.begun = clock.working_time()
        if self._run:
            return self._run.steps(n, checkpoint_every=self._every, extend=extend, background=background)
        return itertools.islice(itertools.count(), n)

    def seconds(self) -> float:
        """The time in steps over all attempts, by rank 0's clock."""
        return self._stopwatch.read()

    def checkpoint(self) -> None:
        """Write a checkpoint now."""
        if self._run:
            self._run.checkpoint()

    def reject(self, step: int) -> int | None:
        """As `hp.Run.reject`, for the checkpoints from `step` on."""
        return self._run.reject(step) if self._run else None

    def finish(self) -> None:
        """Write the last checkpoint."""
        if self._run:
            self._run.finish()
