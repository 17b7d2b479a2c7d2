"""`hp.Run`."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import numbers
import os
import signal
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcpar.comm import library, reductions
from hpcpar.comm.world import World
from hpcpar.core import clock, durations
from hpcpar.core.durations import Duration
from hpcpar.core.errors import InputError, RunError, say
from hpcpar.run import polling, signals, values
from hpcpar.run import state as states
from hpcpar.run.checkpoint import AFRESH, Checkpoint, Damaged
from hpcpar.run.folder import Folder
from hpcpar.run.lock import holding
from hpcpar.run.series import finish_records, writing_behind
from hpcpar.run.writer import Writer

_open: weakref.WeakValueDictionary[Path, Run] = weakref.WeakValueDictionary()


class Stopped(SystemExit):
    """The run stopped early behind a checkpoint, and the same command goes on from there. Exit status 75."""

    def __init__(self) -> None:
        super().__init__(75)


def announce_stop(world: World, message: str, directory: Path) -> None:
    """Tell the user and the job script that the same command goes on from `directory`. Not collective."""
    if world.rank == 0:
        say(f"{message}; the same command goes on from {directory}")
        if marker := os.environ.get("HPCPAR_STOP_FILE"):
            with contextlib.suppress(OSError):  # the job script then has the exit status to go by
                Path(marker).touch()
    signals.acted_on()


class Run:
    """A time loop that resumes by itself, on any number of ranks and on either device. Making one is collective.

    It restores `state` from the newest whole checkpoint: fields and arrays in place, small values into `run.state`.
    The run stops behind a checkpoint on SIGUSR1 or SIGTERM, and before SLURM's deadline.

    Args:
        world: the ranks.
        directory: where the checkpoints are kept, on a file system that all ranks share.
        state: by name: fields, arrays, small values, and objects with `checkpoint` and `restore`.
        case: JSON data. A folder that was made for another is refused.
        overwrite: whether to start the folder afresh.
        max_wall: the time, from the program's start, by which the run has stopped.

    Attributes:
        step: the number of steps done.
        restored: whether there was a checkpoint.
        finished: whether the run has ended.

    >>> import hpcpar as hp
    >>> world = hp.init("cpu")
    >>> list(hp.Run(world, "out", state={}).steps(3))
    [0, 1, 2]
    >>> list(hp.Run(world, "out", state={}).steps(5))
    [3, 4]
    """

    def __init__(
        self,
        world: World,
        directory: str | os.PathLike[str],
        *,
        state: dict[str, Any],
        case: Any = None,
        overwrite: bool = False,
        max_wall: Duration | None = None,
    ) -> None:
        self.state = state
        self.step = 0
        self.restored = False
        self.finished = False
        self._world = world
        self._directory = Path(directory)
        self._case = values.as_json(case)
        self._folder = Folder(self._directory.absolute())
        self._deadline = polling.deadline(None if max_wall is None else durations.seconds(max_wall, "max_wall"))
        self._handlers: dict[signal.Signals, Any] | None = None
        self._poll: polling.StopPoll | None = None
        self._hold = contextlib.ExitStack()
        world.agree("run", {"directory": str(directory), "state": list(state), "overwrite": overwrite})
        self._writer = Writer(world, self._folder, states.flatten(world, state)[0])
        try:
            with clock.span("file", "restore"):
                self._open()
                self._resume(overwrite)
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        if self._handlers is not None:
            return
        if earlier := _open.get(key := self._folder.path.resolve()):  # this very job's, as in a notebook
            earlier.close()
        _open[key] = self
        self._handlers = signals.listen()
        self._hold.enter_context(holding(self._world.comm, self._folder.path.parent))
        with self._world.together(f"use {self._directory}"):
            if self._world.rank == 0:
                self._folder.path.mkdir(exist_ok=True)

    def _resume(self, overwrite: bool) -> None:
        world = self._world
        folder = self._folder
        found = []
        with world.together(f"use {self._directory}"):
            if world.rank == 0:
                # A requeued job repeats its command, --overwrite included, and must not drop its own work.
                requeued = library.number_from(os.environ, ("SLURM_RESTART_COUNT",))
                if overwrite and not (requeued and folder.started_afresh_by() == os.environ.get("SLURM_JOB_ID")):
                    folder.start_afresh(os.environ.get("SLURM_JOB_ID", ""))
                else:
                    self._check_case(folder.case(default=self._case))
                if not (found := folder.checkpoints()):
                    folder.set_case(self._case)
        damaged: list[Path] = []
        for path in world.broadcast(found):
            try:
                checkpoint = Checkpoint(world.comm, path)
                self._check_case(checkpoint.header["case"])
                states.restore(world, checkpoint, self.state)
            except Damaged as error:
                damaged.append(path)
                self._say(f"warning: the checkpoint {path} is damaged: {error}")
                continue
            self.step = checkpoint.header["step"]
            self.restored = True
            self.finished = checkpoint.header["finished"]
            with world.together(f"use {self._directory}"):
                for other in damaged if world.rank == 0 else []:
                    other.replace(other.with_suffix(".damaged"))  # so that it is not one of the two kept
            return
        if damaged:
            raise RunError(f"no checkpoint in {folder.path} is whole; bring one back from a backup, {AFRESH}")

    def _check_case(self, theirs: Any) -> None:
        if change := values.difference(theirs, self._case):
            raise InputError(f"{self._directory} belongs to another case: {change}; {AFRESH}")

    def _say(self, text: str) -> None:
        if self._world.rank == 0:
            say(text)

    def steps(
        self,
        n: int | None = None,
        *,
        checkpoint_every: int | Duration | None = "10min",
        extend: bool = False,
        background: bool = True,
    ) -> Iterator[int]:
        """Yield the steps of `range(n)` that are not yet done, and then `finish`; without `n`, go on until `finish`.

        `checkpoint_every` is a number of steps, a duration such as "10min", or None. A stop raises `Stopped`.
        Without `n`, a finished run yields nothing, unless `extend` asks for more. Checkpoints are written from a copy
        in the `background`; without that the loop waits for them, and takes no more memory. Collective.
        """
        stride = None
        interval = math.inf
        if isinstance(checkpoint_every, numbers.Integral):
            if (stride := int(checkpoint_every)) < 1:
                raise InputError(f"checkpoint_every must be at least 1 step, not {stride}")
        elif checkpoint_every is not None:
            interval = durations.seconds(checkpoint_every, "checkpoint_every")
        self._world.agree("loop", {"steps": n, "checkpoint_every": stride})
        if (self.finished and not extend) if n is None else (self.step > n or (self.step == n and self.finished)):
            if self.finished:
                self._say(f"{self._directory} is already finished, after {self.step} steps")
                self.close()
            return
        if self.step:
            self._say(f"resuming {self._directory} at step {self.step}")
        self._open()
        signals.listen()
        self.finished = False
        poll = self._poll = polling.StopPoll(self._world, self._writer, self._deadline, interval)
        loop = contextlib.ExitStack()
        loop.enter_context(writing_behind())
        try:
            while self.step != n:
                yield self.step
                if self._handlers is None:  # finished or closed within the loop
                    return
                self.step += 1
                if self.step == n:
                    break
                outcome = poll.after_step()
                if outcome and (outcome.signal or outcome.out_of_time):
                    self._stop(signal.Signals(outcome.signal).name if outcome.signal else "the time limit")
                if outcome or (stride and self.step % stride == 0):
                    self._write(asynchronous=background)  # which first raises the last write's error, if any
                    poll.checkpointed()
        finally:
            loop.close()
            poll.close()
            self._writer.release()
            signals.restore({n: h for n, h in (self._handlers or {}).items() if n == signal.SIGTERM})
        self.finish()

    def _stop(self, reason: str) -> None:
        self.checkpoint()
        self._stop_with(f"stopped at step {self.step} for {reason}")

    def _stop_with(self, message: str) -> None:
        announce_stop(self._world, message, self._directory)
        self._handlers = {}  # ours stay, for the signal's repeats
        self.close()
        raise Stopped

    @clock.span("file", "checkpoint")
    def _write(self, *, asynchronous: bool) -> None:
        finish_records()  # a resumed run would not write them again
        blocks, small = states.flatten(self._world, self.state)
        layout = {name: (block.shape, block.values.dtype.name) for name, block in blocks.items()}
        self._world.agree("state", {**layout, "/order": list(layout)})
        digest = int.from_bytes(hashlib.sha256(json.dumps(small).encode()).digest()[:6])
        if not reductions.all_equal(self._world.comm, digest):
            self._say("warning: the small values in the state differ between ranks; the checkpoint keeps rank 0's")
        header = {"step": self.step, "finished": self.finished, "case": self._case, "values": small}
        self._writer.write(blocks, header, asynchronous=asynchronous)

    def checkpoint(self) -> None:
        """Write a checkpoint and wait for it. In the loop, call it before the step changes anything. Collective."""
        self._open()
        if self._poll:
            self._poll.drain()
        before = signals.listen()  # no signal may spoil the write
        try:
            self._write(asynchronous=False)
        finally:
            signals.restore(before)

    def reject(self, step: int) -> int | None:
        """Set aside the checkpoints from `step` on, whose state has turned out bad. Collective.

        They get the suffix ".rejected". Returns the step of the one from which a new run would go on, if any.
        """
        self._writer.wait()
        kept = None
        with self._world.together(f"use {self._directory}"):
            if self._world.rank == 0:
                kept = self._folder.reject(step)
        return self._world.broadcast(kept)

    def finish(self) -> None:
        """Write the last checkpoint, and `close`. Collective."""
        if self.finished and self._handlers is None:
            return
        self.finished = True
        try:
            self.checkpoint()
        finally:
            self.close()

    def close(self) -> None:
        """Hand back the folder and the signals, with no further checkpoint. Not collective."""
        if self._poll:
            self._poll.close()
        self._writer.release()
        self._hold.close()
        signals.restore(self._handlers or {})
        self._handlers = None
