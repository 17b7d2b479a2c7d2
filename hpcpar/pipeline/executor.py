"""Run any schedule: each rank goes through its list of actions.

For an action a rank receives the activations or gradients from the neighboring stage, computes, and sends the result
on. Sends never wait, so a schedule that `check` accepts cannot deadlock.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcpar.comm.agreement import agreed
from hpcpar.comm.buffers import check_arrays
from hpcpar.comm.point_to_point import PointToPoint
from hpcpar.core import clock
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError
from hpcpar.pipeline.actions import (
    Action,
    Schedule,
    is_recomputed,
    microbatches_of,
    split_backward,
    stage_ranks,
    uses_of,
)
from hpcpar.pipeline.schedules import make_schedule
from hpcpar.pipeline.simulator import check
from hpcpar.pipeline.stage import Arrays, Stage
from hpcpar.training import AdamW, FullSharding, Parameter
from hpcpar.training.sharding import Gatherer

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from hpcpar.comm.world import World


class Pipeline:
    """A model's stages on several ranks, and their schedule. Making it is collective.

    Args:
        world: the ranks of one pipeline.
        stage: `stage(number, count)` makes one of this rank's stages.
        schedule: a name in `SCHEDULES`, or each rank's actions.
        chunks: for a named schedule, the number of stages on each rank.
        recompute: activation checkpointing. A stage keeps only its inputs, and repeats its forward pass when needed.
        sharding: if given, the stages hold only their shards of the parameters, and each is gathered for its actions.

    Attributes:
        stages: this rank's, by number.
        parameters: theirs, by name.
        busy: this rank's seconds in each kind of action, in the last step. A pipeline of one rank does not wait for a
            GPU after each action, so there they are the seconds that it took to queue the work.
        idle: the share of the last step that it waited.
    """

    def __init__(
        self,
        world: World,
        stage: Callable[[int, int], Stage],
        schedule: str | Schedule = "1f1b",
        *,
        chunks: int | None = None,
        recompute: bool = False,
        sharding: FullSharding | None = None,
    ) -> None:
        def checked() -> tuple[Schedule, dict[str, Any]]:
            plan = make_schedule(schedule, world.size, 1, chunks) if isinstance(schedule, str) else schedule
            check(plan)
            if len(plan) != world.size:
                raise InputError(f"the schedule is for {len(plan)} ranks, and there are {world.size}")
            plan = [[Action(kind, int(number), int(n)) for kind, number, n in actions] for actions in plan]
            name = schedule if isinstance(schedule, str) else hashlib.sha256(repr(plan).encode()).hexdigest()[:8]
            return plan, {"schedule": name, "chunks": chunks}

        plan = agreed(world, "pipeline", checked)
        self._world = world
        self._recompute = recompute
        self._sharding = sharding
        self._chunks = chunks
        self._name = schedule if isinstance(schedule, str) else None
        self._stage_ranks = stage_ranks(plan)
        self._actions = {microbatches_of(plan): plan[world.rank]}
        self.stages = {
            n: stage(n, len(self._stage_ranks)) for n, rank in enumerate(self._stage_ranks) if rank == world.rank
        }
        self.parameters = {name: p for own in self.stages.values() for name, p in own.parameters.items()}
        self._tied_ranks = self._find_tied_ranks()
        self.busy: dict[str, float] = {}
        self.idle = 0.0

    def _find_tied_ranks(self) -> dict[str, list[int]]:
        """The ranks of each of this rank's parameters that is on several."""
        address = self._world._backend.address
        uses = collections.defaultdict(list)
        mine = [
            (name, number, p.tied, p.value.shape, address(p.gradient) if p.gradient.size else 0)
            for number, stage in self.stages.items()
            for name, p in stage.parameters.items()
            if p.gradient is not None
        ]
        for name, *use in itertools.chain(*self._world.allgather(mine)):
            uses[name].append(use)
        tied_ranks = {}
        for name, its_uses in uses.items():
            if len(its_uses) == 1:
                continue
            numbers, tied, shapes, addresses = zip(*its_uses, strict=True)
            ranks = [self._stage_ranks[number] for number in numbers]
            where = f"stages {numbers[0]} and {numbers[1]}"
            if not all(tied):
                raise InputError(f"{where} both have a parameter {name!r}; rename it, or declare it tied in both")
            if len(set(shapes)) > 1 or len(set(zip(ranks, addresses, strict=True))) > len(set(ranks)):
                raise InputError(f"{name!r} is tied in {where}, so it needs one shape, and within a rank one array")
            if name in self.parameters and len(set(ranks)) > 1:
                tied_ranks[name] = sorted(set(ranks))
        return tied_ranks

    def step(
        self, microbatches: Sequence[Any], weights: Sequence[float] | None = None, optimizer: AdamW | None = None
    ) -> float:
        """Run the microbatches forward and backward, and set the parameters' gradients. Collective.

        Args:
            microbatches: anything that the stages' `forward` takes. All ranks give as many.
            weights: a factor for each microbatch's loss; by default 1.
            optimizer: if given, it takes the gradients as they are finished, overwrites them, and makes its step.

        Returns:
            The weighted sum of the losses, on every rank. The gradients are those of this sum.
        """
        for stage in self.stages.values():
            stage.clear()
        return self._run(microbatches, weights, optimizer, backward=True)

    def evaluate(self, microbatches: Sequence[Any], weights: Sequence[float] | None = None) -> float:
        """The weighted sum of the losses, as from `step` with these `microbatches` and `weights`. Collective.

        It runs only the forward passes, and leaves the gradients alone.
        """
        return self._run(microbatches, weights, None, backward=False)

    def _actions_for(self, count: int) -> Sequence[Action]:
        """This rank's, for so many microbatches."""
        if count and count not in self._actions:
            if self._name is None:
                raise InputError(f"the schedule is for {min(self._actions)} microbatches, not {count}")
            self._actions[count] = make_schedule(self._name, self._world.size, count, self._chunks)[self._world.rank]
        return self._actions.get(count, [])

    def _run(
        self, microbatches: Sequence[Any], weights: Sequence[float] | None, optimizer: AdamW | None, *, backward: bool
    ) -> float:
        world = self._world
        count = len(microbatches)
        settings = {"microbatches": count, "optimizer": optimizer is not None, "backward pass": backward}

        def planned() -> tuple[Sequence[Action], dict[str, Any]]:
            if weights is not None and len(weights) != count:
                raise InputError(f"there are {count} microbatches, but {len(weights)} weights")
            return [action for action in self._actions_for(count) if backward or action.kind == "F"], settings

        actions = agreed(world, "pipeline", planned)
        gatherer = None
        if self._sharding:
            self._sharding.world.agree("sharded pipeline", settings)
        if self._sharding and self._sharding.world.size > 1:
            actions = split_backward(actions)
            shards = {number: stage.parameters for number, stage in self.stages.items()}
            gatherer = Gatherer(self._sharding, shards, uses_of(actions))
        messages = PointToPoint(world, "Pipeline")
        weights = [1.0] * count if weights is None else weights
        step = _Step(self, messages, actions, microbatches, weights, None if gatherer else optimizer)
        begun = time.perf_counter()
        with messages.open():
            with gatherer.open() if gatherer else contextlib.nullcontext():
                for action, next_action in itertools.zip_longest(actions, actions[1:]):
                    # Gathering comes before receiving, so that no replica waits for a rank that waits for a stage.
                    with _gathered(gatherer, self.stages[action.stage]):
                        step.run(action, next_action)
            if backward and optimizer is None:
                _all_reduce_tied(world, messages, self._tied_ranks, self.parameters)
        losses = _start_download(world, step.losses)
        world.barrier()  # waiting for the last rank is idle time
        self.busy = dict(step.busy)
        self.idle = 1 - sum(self.busy.values()) / (time.perf_counter() - begun)
        if optimizer is None:
            world._backend.synchronize()
        else:
            optimizer.step()  # it waits for the gradient's norm, which comes after the losses
        loss = 0.0
        for n in step.with_loss:
            loss += step.weights[n] * losses[n].item()
        return float(world.sum(loss))


@contextlib.contextmanager
def _gathered(gatherer: Gatherer | None, stage: Stage) -> Iterator[None]:
    """Give a fully sharded stage what its next action needs."""
    if gatherer is None:
        yield
        return
    shards = stage.parameters
    with gatherer.turn() as stage.parameters:
        try:
            yield
        finally:
            stage.parameters = shards


def _start_download(world: World, array: Array) -> Any:
    """The flat array on the host, once something has waited for the device."""
    if world.device == "cpu" or not array.size:
        return array
    device: Any = world._backend
    host = device.pinned(array.size, array.dtype)
    device.download(host, array)
    return host


def _all_reduce_tied(
    world: World, messages: PointToPoint, tied_ranks: Mapping[str, list[int]], parameters: Mapping[str, Parameter]
) -> None:
    """Every holder adds the same terms in the same order, and so gets the same bits."""
    for name, ranks in tied_ranks.items():
        for rank in ranks:
            messages.send(rank, name, [parameters[name].gradient])
        parameters[name].gradient[...] = sum(messages.receive(rank, name)[0] for rank in ranks)


class _Step:
    """Runs one rank's actions of one training step."""

    def __init__(
        self,
        pipeline: Pipeline,
        messages: PointToPoint,
        actions: Sequence[Action],
        microbatches: Sequence[Any],
        weights: Sequence[float],
        optimizer: AdamW | None,
    ) -> None:
        self._world = pipeline._world
        self._stage_ranks = pipeline._stage_ranks
        self._stages = pipeline.stages
        self._messages = messages
        self._microbatches = microbatches
        self.weights = weights
        self._optimizer = optimizer
        self._is_forward_only = all(action.kind == "F" for action in actions)
        self._recompute = pipeline._recompute and not self._is_forward_only
        self._saved: dict[tuple[int, int], Any] = {}
        self._replays: dict[tuple[int, int], Any] = {}
        self._loss_gradients: dict[int, Arrays] = {}
        finals = {action.stage: action for action in actions if "W" in action.kind}.values()
        self._completed_by = {
            name: a for a in sorted(finals, key=actions.index) for name in self._stages[a.stage].parameters
        }
        """The action that completes each gradient."""
        self.losses = self._world.xp.empty(len(microbatches), np.float64)
        self.with_loss: list[int] = []
        """The microbatches whose `losses` this rank has found, in that order."""
        self.busy = collections.defaultdict[str, float](float)

    def run(self, action: Action, next_action: Action | None) -> None:
        kind, number, n = action
        direction = 1 if kind == "F" else -1
        received: Arrays = ()
        if kind != "W" and 0 <= number - direction < len(self._stage_ranks):
            received = self._messages.receive(self._stage_ranks[number - direction], (direction, number, n))
        begun = time.perf_counter()
        with clock.span("compute", kind):
            result = self._forward(action, received, next_action) if kind == "F" else self._backward(action, received)
            if self._world.size > 1:  # a message would wait as well
                self._world._backend.synchronize()
        self.busy[kind] += time.perf_counter() - begun
        if kind != "W" and 0 <= number + direction < len(self._stage_ranks):
            present = [array for array in result if array is not None] if isinstance(result, list | tuple) else result
            check_arrays(self._world, f"the result of {action}", present)
            self._messages.send(self._stage_ranks[number + direction], (direction, number + direction, n), result)
        if self._optimizer and "W" in kind:
            for name in self._stages[number].parameters:
                self._finished(action, name)

    def _forward(self, action: Action, inputs: Arrays, next_action: Action | None) -> Arrays:
        _, number, n = action
        stage = self._stages[number]
        recompute = self._recompute and is_recomputed(action, next_action)
        if recompute:
            self._replays[number, n] = stage.replay(), inputs
        outputs, saved = stage.forward(inputs, self._microbatches[n])
        self._saved[number, n] = None if recompute or self._is_forward_only else saved
        if number == len(self._stage_ranks) - 1:
            if len(outputs) != 1 or outputs[0].size != 1:
                raise InputError("the last stage must give one number, the loss")
            self.losses[n] = outputs[0].reshape(())
            self.with_loss.append(n)
            self._loss_gradients[n] = [self._world.xp.full(outputs[0].shape, self.weights[n], outputs[0].dtype)]
        return outputs

    def _backward(self, action: Action, gradients: Arrays) -> Arrays:
        kind, number, n = action
        stage = self._stages[number]
        saved = self._saved.pop((number, n))
        if kind == "W":
            stage.weight_gradient(saved)
            return ()
        if (number, n) in self._replays:
            replay, inputs = self._replays.pop((number, n))
            with replay:
                _, saved = stage.forward(inputs, self._microbatches[n])
        gradients = self._loss_gradients.pop(n) if number == len(self._stage_ranks) - 1 else gradients
        if kind == "BW":
            return stage.backward(saved, gradients, functools.partial(self._finished, action))
        self._saved[number, n] = saved
        return stage.input_gradient(saved, gradients)

    def _finished(self, action: Action, name: str) -> None:
        if self._optimizer and self._completed_by[name] == action:
            self._optimizer.ready(name)
