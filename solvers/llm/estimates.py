"""The memory and the time of a training step on some mesh. Plain data: no MPI.

Both follow from the parameters' placements, from the arrays that `layers` keeps, and from the schedule's own actions.
They are those of the rank of tensor parallelism with the most heads.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from hpcpar import attention, pipeline
from hpcpar.solvers.llm import stages
from hpcpar.solvers.llm.config import EMBEDDING, Config
from hpcpar.solvers.llm.placements import is_trained, placements
from hpcpar.solvers.llm.rates import Rates
from hpcpar.solvers.llm.settings import Settings

_FLOAT = 4
_RUNTIME = {"cpu": 300e6, "gpu": 1e9}
"""Bytes: the interpreter, the compiler, the tokenizer and MPI; or CUDA's context and cuBLAS's workspace."""
_PRODUCT = 1 << 22
"""The elements of a weight gradient's temporary array."""
_BUCKETS = 3 << 21
"""The elements that a reduce-scatter has under way."""
_LATENCY = 60e-6
"""Seconds for a round of messages, most of it in Python."""
_STEADY = 3
"""Without a pipeline, microbatches after so many only repeat the use of memory."""
_V_SHAPED = "zb-v", "wave"
"""The schedules whose stages run down the ranks and up again."""
_ZERO_BUBBLE = "zb-h1", "zb-v"
"""The schedules that defer the weight gradients."""


class Block(NamedTuple):
    """The number of a block's parameters on a rank, and of those that are trained."""

    held: int
    trained: int


@functools.lru_cache(256)
def _stage_table(name: str, ranks: int, chunks: int) -> Any:
    """Whether each rank of a named schedule has each stage, as (ranks, stages)."""
    table = np.zeros((ranks, ranks * chunks), int)
    for rank, actions in enumerate(pipeline.make_schedule(name, ranks, 1, chunks)):
        table[rank, [action.stage for action in actions]] = 1
    return table


class Model:
    """What one of `tp` ranks has of a model: its embedding, a layer and its head; and a layer's widths."""

    def __init__(self, config: Config, tp: int, lora: int | None) -> None:
        shares = attention.head_shares(tp, config.num_attention_heads, config.key_heads)
        rank = max(range(tp), key=lambda rank: (shares[rank][0][1] - shares[rank][0][0], rank))
        self.config = config
        self.q, self.k = ((hi - lo) * config.dim for lo, hi in shares[rank])
        self.mlp = -(-config.intermediate_size // tp)
        self.words = -(-config.vocab_size // tp)
        placed = [placements(config, block, rank, tp, lora) for block in (0, 1, config.num_hidden_layers + 1)]
        self.blocks = [
            Block(sum(p.size for p in of.values()), sum(p.size for n, p in of.items() if is_trained(n, lora)))
            for of in placed
        ]
        self.tied = placed[0][EMBEDDING].size * config.tie_word_embeddings
        self._splits: dict[tuple[int, int], Any] = {}

    def stages(self, count: int, length: int) -> Any:
        """How many embeddings, layers and heads each stage has, as (stages, 3)."""
        if (count, length) not in self._splits:
            last = self.config.num_hidden_layers + 1
            runs = stages.split(None, self.config, count, 1, length)
            ends = np.array([(0 in run, last in run) for run in runs], int)
            layers = np.array([len(run) for run in runs]) - ends.sum(axis=1)
            self._splits[count, length] = np.stack([ends[:, 0], layers, ends[:, 1]], axis=1)
        return self._splits[count, length]


class Estimate:
    """For the `model` under these `settings`, on so many `ranks` of a `device`."""

    def __init__(self, model: Model, settings: Settings, ranks: int, device: str) -> None:
        self.settings = settings
        self._model = model
        self._device = device
        self._replicas = settings.replicas(ranks) * settings.cp
        self._is_sharded = settings.shard and self._replicas > 1
        self._rows = -(-settings.batch // settings.replicas(ranks))
        self._microbatches = settings.microbatches_for(self._rows)
        self._columns = -(-(settings.length - 1) // settings.cp)
        name, self._chunks = settings.schedule_for(model.config.num_hidden_layers)
        self._name = name.lower()
        self._has_stage = _stage_table(self._name, settings.pp, self._chunks)

    def _schedule(self, microbatches: int) -> pipeline.Schedule:
        return pipeline.make_schedule(self._name, self.settings.pp, microbatches, self._chunks)

    @functools.cached_property
    def _stages(self) -> Any:
        return self._model.stages(self.settings.pp * self._chunks, self.settings.length)

    @functools.cached_property
    def _parameters(self) -> Any:
        """For each rank of a pipeline: those that it holds, those with gradients, and those with moments."""
        model = self._model
        blocks = self._has_stage @ self._stages
        counts = blocks @ np.array([(held, trained, trained) for held, trained in model.blocks], float)
        first, last = blocks[:, 0].argmax(), blocks[:, 2].argmax()
        trained = model.tied * (not self.settings.lora)
        if first == last:
            counts[first] -= model.tied, trained, trained
        else:  # the smaller of the two owns a tied embedding
            counts[max(first, last, key=lambda rank: (counts[rank, 1], rank)), 2] -= trained
        return counts

    def state(self) -> Any:
        """The bytes of the parameters, their gradients and their moments, on each rank of a pipeline."""
        held, trained, moments = self._parameters.transpose()
        is_offloaded = self.settings.offload and self._device == "gpu"
        shards = self._replicas if self._is_sharded else 1
        return _FLOAT * ((held + trained) / shards + 2 * moments / self._replicas * (not is_offloaded))

    def checkpoint(self) -> float:
        """The most bytes that a rank writes into one."""
        return float(3 * _FLOAT * self._parameters[:, 2].max() / self._replicas)

    def _activations(self) -> Any:
        """The `StageMemory` of the embedding, of a layer and of the head, as (3, 6)."""
        model = self._model
        settings = self.settings
        hidden = model.config.hidden_size
        own = hidden / settings.tp
        head_norms = (model.q + model.k) * model.config.has_head_norms
        inputs_of_products = 2 * hidden + model.q + model.mlp + 7 * (settings.lora or 0)
        saved = inputs_of_products + 2 * own + 2 * model.q + 2 * model.k + head_norms + 2 * model.mlp
        deferred = inputs_of_products + 2 * hidden + model.q + 2 * model.k + 2 * model.mlp
        at_head = model.words + hidden + own
        per_token = [
            (own, 0, hidden, 2 * hidden),
            (own, saved, deferred, 3 * model.mlp + 3 * hidden),
            (own, at_head, at_head, 4 * hidden),
        ]
        tokens = -(-self._rows // self._microbatches) * self._columns
        return _FLOAT * np.hstack([tokens * np.array(per_token), model.blocks])

    def least_memory(self) -> float:
        """A lower bound of `memory` that needs no schedule: the first rank's, with the pipeline filled."""
        activations = self._activations()
        stages = self._stages[self._has_stage[0] == 1]
        waiting = min(self._microbatches, self.settings.pp)
        if self._name in ("gpipe", "breadth-first"):
            waiting = self._microbatches
        saved = stages @ activations[:, 1]
        if self.settings.recompute:
            kept = saved.max() + (waiting - 1) * activations[0, 0]
        elif self._name in _V_SHAPED:  # its last stage is on this rank too, where nothing need wait
            kept = max(waiting * saved[0], saved.sum())
        else:
            kept = waiting * saved.sum()
        return float(self.state()[0] + kept + self._overhead())

    def memory(self) -> float:
        """The most bytes that any rank takes."""
        blocks = self._activations()
        by_stage = {}
        for number, counts in enumerate(self._stages):
            summed = pipeline.StageMemory(*counts @ blocks)
            by_stage[number] = summed._replace(inputs=blocks[0, 0], temporary=blocks[counts > 0, 3].max())
        options = {"recompute": self.settings.recompute, "sharded": self._is_sharded}
        microbatches = min(self._microbatches, _STEADY) if self.settings.is_layerwise else self._microbatches
        peaks = [pipeline.peak_memory(actions, by_stage, **options) for actions in self._schedule(microbatches)]
        return float((self.state() + peaks).max() + self._overhead())

    def _overhead(self) -> float:
        """The bytes of the runtime, and of the gradients' buffers."""
        largest = max(block.trained for block in self._model.blocks)
        buffers = min(largest, _PRODUCT) + min(largest, _BUCKETS) * (self._replicas * self.settings.pp > 1)
        return _FLOAT * buffers + _RUNTIME[self._device]

    def _block_seconds(self, rates: Rates, byte: float) -> Any:
        """F, B and W of the embedding, of a layer and of the head, as (3, 3). A `byte` between ranks takes so long."""
        model = self._model
        settings = self.settings
        tokens = self._rows / self._microbatches * self._columns
        keys = min(settings.length / 2, model.config.window(0) or math.inf)
        size = np.array([(held, held, trained) for held, trained in model.blocks], float)
        seconds = size * [np.zeros(3), rates.layer.at(tokens), rates.head.at(tokens)]
        seconds[1] += rates.attention * tokens * keys * model.q
        activations = _collective(settings.tp, _FLOAT * tokens * model.config.hidden_size, byte)
        seconds[:, :2] += activations * np.array([[1], [4], [2]])
        hop = 8 * _LATENCY + 2 * _FLOAT * tokens * model.k * (byte + 2 * rates.copy)
        seconds[1, :2] += (settings.cp - 1) * hop * np.array([1, 2])
        if settings.recompute:
            seconds[:2, 1] += seconds[:2, 0]
        if self._is_sharded:  # a pipeline's run of microbatches shares each collective
            runs = 1 if settings.is_layerwise else self._microbatches
            seconds += (_collective(self._replicas, _FLOAT * size, byte) + _FLOAT * size * rates.copy) / runs
        return seconds

    def _update_seconds(self, rates: Rates, byte: float) -> float:
        """Reducing the gradients, the optimizer, and gathering its results."""
        settings = self.settings
        _, trained, moments = self._parameters.transpose()
        shards = self._replicas if self._is_sharded else 1
        seconds = moments / self._replicas * rates.update + _FLOAT * trained / shards * rates.copy / 2
        if not self._is_sharded:
            seconds += 2 * _collective(self._replicas, _FLOAT * trained, byte + rates.copy / 2)
        tied = self._model.tied * (settings.pp > 1 and not settings.lora and self._name not in _V_SHAPED)
        return float(seconds.max() + 2 * _FLOAT * tied / shards * byte)

    def least_seconds(self, rates: Rates, byte: float) -> float:
        """A lower bound of `seconds` that needs no schedule.

        A rank waits for the first microbatch to reach it, and does all its work. Unless weight gradients are deferred,
        its last microbatch then has to go back through the stages before it.
        """
        costs = self._stages @ self._block_seconds(rates, byte)
        work = self._microbatches * self._has_stage @ costs.sum(axis=1)
        message = self._message_seconds(byte)
        delays = costs[:, 0] + message if self._name in _ZERO_BUBBLE else costs.sum(axis=1) + 2 * message
        before = np.cumsum(delays) - delays
        return float((work + before[: self.settings.pp]).max() + self._update_seconds(rates, byte))

    def _message_seconds(self, byte: float) -> float:
        """Between two stages."""
        tokens = self._rows / self._microbatches * self._columns
        return _LATENCY + _FLOAT * tokens * self._model.config.hidden_size / self.settings.tp * byte

    def seconds(self, rates: Rates, byte: float) -> float:
        """The simulated time of a step."""
        costs = (self._stages @ self._block_seconds(rates, byte)).tolist()
        schedule = self._schedule(self._microbatches)
        timeline = pipeline.simulate(schedule, message=self._message_seconds(byte), stage_costs=costs)
        return timeline.makespan + self._update_seconds(rates, byte)


def _collective(ranks: int, size: Any, byte: float) -> Any:
    """The seconds of an all-gather, or of a reduce-scatter, of `size` bytes in all."""
    return (ranks - 1).bit_length() * _LATENCY + size * (ranks - 1) / ranks * byte
