"""One rank's part of a model in training, on a mesh of data, pipeline, context and tensor parallelism."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar import attention, pipeline
from hpcpar.core import clock
from hpcpar.io.models import pretrained
from hpcpar.solvers.llm import lora, stages
from hpcpar.solvers.llm.config import EMBEDDING, Config
from hpcpar.solvers.llm.corpus import Batch, Corpus
from hpcpar.solvers.llm.layers import Execution
from hpcpar.solvers.llm.placements import is_trained, placements
from hpcpar.solvers.llm.settings import Settings
from hpcpar.training import AdamW, FullSharding, Parameter, Placement


class Trainer:
    """The parameters, their pipeline and their optimizer. All its calls are collective."""

    def __init__(self, world: hp.World, config: Config, weights: pretrained.Weights, settings: Settings) -> None:
        self._world = world
        self._settings = settings
        self._mesh = mesh = settings.axes(world)
        self._replica = world.split(mesh.data.rank)
        self._leaders = self._replica.broadcast(mesh.data.allgather(world.rank))
        self._positions = attention.shard_positions(mesh.context, settings.length - 1)
        schedule, chunks = settings.schedule_for(config.num_hidden_layers)
        self.blocks = stages.split(world, config, settings.pp * chunks, 1, settings.length)
        actions = pipeline.make_schedule(schedule, settings.pp, 1, chunks)[mesh.pipeline.rank]
        placed: dict[str, Placement] = {}
        for block in sorted({block for action in actions for block in self.blocks[action.stage]}):
            placed |= placements(config, block, mesh.tensor.rank, settings.tp, settings.lora)
        sharding = FullSharding(world.split((mesh.pipeline.rank, mesh.tensor.rank)), placed) if settings.shard else None
        parameters = {}
        with clock.span("file", "read the weights"), world.together("read the weights"):
            for name, placement in (sharding.shards if sharding else placed).items():
                value = world.xp.asarray(self._initial(weights, name, placement))
                gradient = world.xp.zeros(value.shape, np.float32) if is_trained(name, settings.lora) else None
                parameters[name] = Parameter(value, gradient, tied=name == EMBEDDING == config.head)
        self.precision = settings.precision if world.device == "gpu" else "float32"
        execution = Execution(mesh.tensor, self.precision, settings.lora_scale)
        self.pipeline = pipeline.Pipeline(
            mesh.pipeline,
            lambda number, _: stages.Layers(mesh.context, config, self.blocks[number], parameters, execution),
            schedule,
            chunks=chunks,
            recompute=settings.recompute,
            sharding=sharding,
        )
        self.optimizer = AdamW(
            world,
            parameters,
            settings.lr,
            weight_decay=settings.weight_decay,
            clip=settings.clip,
            placements=placed,
            sharding=sharding,
            offload=settings.offload,
        )

    def _initial(self, weights: pretrained.Weights, name: str, placement: Placement) -> Any:
        if name in weights.shapes:
            return weights.read(name, placement.index)
        return np.ascontiguousarray(lora.initial(name, placement.shape, self._settings.seed or 0)[placement.index])

    def fetch(self, corpus: Corpus, rows: Sequence[int]) -> Batch:
        """This replica's share of these rows."""
        return corpus.batch(rows, self._replica, self._leaders)

    def step(self, batch: Batch | Any) -> float:
        """One optimizer step, on a `Batch` or on all replicas' ids as (rows, length). Returns the mean loss."""
        if not isinstance(batch, Batch):
            rows = np.array_split(batch.astype(np.int64), self._mesh.data.size)[self._mesh.data.rank]
            batch = Batch(rows[:, :-1], rows[:, 1:], None, batch[:, 1:].size)
        microbatches = self._microbatches(batch)
        with np.errstate(all="ignore"):  # the optimizer reports what is not finite
            loss = self.pipeline.step(microbatches, [1 / batch.predicted] * len(microbatches), self.optimizer)
        return self._total(loss)

    def evaluate(self, corpus: Corpus) -> float:
        """The mean loss over all of a corpus."""
        total = 0.0
        predicted = 0
        for rows in corpus.all_rows(self._settings.batch):
            batch = self.fetch(corpus, rows)
            with np.errstate(all="ignore"):
                total += self._total(self.pipeline.evaluate(self._microbatches(batch)))
            predicted += batch.predicted
        return total / predicted

    def has_finite_weights(self) -> bool:
        """Whether no trained parameter holds NaN or infinity."""
        owned = (shard.values for shard in self.optimizer.shards().values() if shard.values.size)
        return not self._world.sum(sum(not self._world.xp.isfinite(values).all() for values in owned))

    def tensors(self) -> dict[str, Any]:
        """This rank's share of the whole parameters, on the host; each is on one rank. Only for dp, pp and cp."""
        if self._settings.tp > 1 or self._settings.shard:
            raise hp.InputError("with tp or shard no rank has whole parameters; use the optimizer's `shards`")
        mesh = self._mesh
        mine = {} if mesh.data.rank or mesh.context.rank else self.pipeline.parameters
        return {name: self._world.to_host(p.value) for name, p in mine.items() if not (p.tied and mesh.pipeline.rank)}

    def _total(self, loss: float) -> float:
        """All ranks of a pipeline, and of tensor parallelism, have the same."""
        return float(self._world.sum(0.0 if self._mesh.pipeline.rank or self._mesh.tensor.rank else loss))

    def _microbatches(self, batch: Batch) -> list[stages.Microbatch]:
        """Fully sharded replicas gather together, so one with too few rows gets microbatches of no tokens."""
        rows = self._mesh.data.max(len(batch.ids)) if self._settings.shard else len(batch.ids)
        result = []
        for part in np.array_split(np.arange(len(batch.ids)), self._settings.microbatches_for(rows)) if rows else []:
            if not len(part):
                nothing = np.zeros((1, 0), np.int64)
                result.append(stages.Microbatch(nothing, nothing, nothing[0]))
                continue
            mine = np.ix_(part, self._positions)
            documents = None if batch.documents is None else batch.documents[mine]
            result.append(stages.Microbatch(batch.ids[mine], batch.targets[mine], self._positions, documents))
        return result
