"""Full sharding, as in ZeRO-3 (Rajbhandari et al., 2020) and FSDP.

Each replica keeps only its rows of every parameter, and of its gradient. A stage's values are all-gathered one action
ahead of their use, and its gradients are reduce-scattered behind the next action. `residency` says when.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from hpcpar.comm.buffers import asynchronous_progress
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError
from hpcpar.training import collectives, plan, residency
from hpcpar.training.placement import Placement
from hpcpar.training.plan import Bucket, Piece, fill_buckets
from hpcpar.training.replicas import Parameter
from hpcpar.training.residency import VALUES, Turn, Use

if TYPE_CHECKING:
    from hpcpar.comm.world import World

Stages = Mapping[int, Mapping[str, Parameter]]


class FullSharding:
    """Parameters that replicas split among themselves, for `Pipeline` and `AdamW`. Making it is collective.

    Args:
        world: the ranks that would each hold these parameters. They must all run as many microbatches.
        placements: of each parameter as its stage computes with it, by name.

    Attributes:
        shards: the placement of this rank's rows of each. Those are what a stage's `parameters` hold between actions.
    """

    def __init__(self, world: World, placements: Mapping[str, Placement]) -> None:
        world.agree("sharding", dict(placements))
        self.world = world
        self.placements = dict(placements)
        self.shards = {name: whole.share(0, world.rank, world.size) for name, whole in placements.items()}


class Gatherer:
    """Runs the collectives of one step's `uses` of the `stages`, whose parameters are shards."""

    def __init__(self, sharding: FullSharding, stages: Stages, uses: Sequence[Use]) -> None:
        self._world = sharding.world
        self._placements = sharding.placements
        self._shards = sharding.shards
        self._stages = stages
        self._turns = iter(residency.turns(uses))
        self._queue = collectives.Queue.among(self._world.size)
        self._lock = threading.Lock()
        self._whole: dict[Use, dict[str, Array]] = {}
        self._gathering: dict[int, int] = {}
        """For a stage that is being gathered, the ticket of its last bucket."""
        self._reducing: tuple[int, int, dict[str, Array]] | None = None
        """The ticket, the stage and the gradients of the reduce-scatter that is under way."""

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Keep the collectives moving during the block, and finish them after it."""
        with asynchronous_progress(self._world._backend, self._progress):
            yield
        self._finish_reduction()

    @contextlib.contextmanager
    def turn(self) -> Iterator[dict[str, Parameter]]:
        """The next use's parameters, with whole values or whole gradients, and None for the others."""
        turn: Turn = next(self._turns)
        stage, of = use = turn.use
        with self._lock:
            if of == VALUES:
                self._start_gathering(stage)
                self._queue.wait(self._gathering.pop(stage, 0))
            elif use not in self._whole:
                self._finish_reduction()  # so that the gradients of two stages are not held for long
                self._whole[use] = {
                    name: self._world.xp.zeros(self._placements[name].local_shape, shard.value.dtype)
                    for name, shard in self._stages[stage].items()
                    if shard.gradient is not None
                }
            if turn.prefetch is not None:
                self._start_gathering(turn.prefetch)
        yield {name: self._lent(use, name, shard) for name, shard in self._stages[stage].items()}
        if turn.release and of == VALUES:
            del self._whole[use]
        elif turn.release:
            with self._lock:
                self._finish_reduction()
                self._start_reduction(stage, self._whole.pop(use))

    def _lent(self, use: Use, name: str, shard: Parameter) -> Parameter:
        whole = self._whole[use].get(name)
        return Parameter(whole, None, shard.tied) if use.of == VALUES else Parameter(None, whole, shard.tied)

    def _progress(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._queue.progress()
            finally:
                self._lock.release()

    def _buckets(self, arrays: Mapping[str, Array]) -> list[Bucket]:
        ranks = list(range(self._world.size))
        wholes = (Piece(name, array.size, row=self._placements[name].row) for name, array in arrays.items())
        return fill_buckets(ranks, ranks, wholes, plan.BUCKET // 2)  # their buffers count against a small shard

    def _own_rows(self, name: str) -> slice:
        first = self._shards[name].start[0] - self._placements[name].start[0]
        return slice(first, first + self._shards[name].local_shape[0])

    def _start_gathering(self, stage: int) -> None:
        if Use(stage, VALUES) in self._whole:
            return
        values = self._whole[Use(stage, VALUES)] = {}
        for name, shard in self._stages[stage].items():
            if shard.value.shape != self._shards[name].local_shape:
                raise InputError(f"the shard of {name!r} is {self._shards[name].local_shape}, not {shard.value.shape}")
            values[name] = self._world.xp.empty(self._placements[name].local_shape, shard.value.dtype)
            values[name][self._own_rows(name)] = shard.value
        flat = {name: array.reshape(-1) for name, array in values.items()}
        for bucket in self._buckets(values):
            self._gathering[stage] = self._queue.start(collectives.all_gather(self._world, bucket, flat))

    def _start_reduction(self, stage: int, gradients: dict[str, Array]) -> None:
        flat = {name: array.reshape(-1) for name, array in gradients.items()}
        for bucket in self._buckets(gradients):
            ticket = self._queue.start(collectives.reduce_scatter(self._world, bucket, flat))
            self._reducing = ticket, stage, gradients

    def _finish_reduction(self) -> None:
        if self._reducing:
            ticket, stage, gradients = self._reducing
            self._reducing = None
            self._queue.wait(ticket)
            for name, total in gradients.items():
                shard = self._stages[stage][name].gradient
                shard += total[self._own_rows(name)]
