"""A model's blocks (the embedding, each decoder layer, the LM head) as a pipeline's stages."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import hpcpar as hp
from hpcpar import attention, pipeline
from hpcpar.solvers.llm import placements
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.kernels import Array
from hpcpar.solvers.llm.layers import Execution, ForwardPass
from hpcpar.solvers.llm.linear import Backward
from hpcpar.training import Parameter


class Microbatch(NamedTuple):
    """This rank's (rows, tokens) of ids and of their next-token targets, and the columns' positions; on the host.

    Where rows hold several examples, `documents` numbers each token's, and is negative for padding.
    """

    ids: Any
    targets: Any
    positions: Any
    documents: Any = None


class Saved(NamedTuple):
    """Each block's backward function, and the weight gradients that are still to be computed."""

    backward_functions: list[Backward]
    deferred: list[Callable[[], None]]


class _Current(Mapping[str, Array]):
    """One `field` of those of a stage's parameters that have it, as they are at the time of asking."""

    def __init__(self, stage: pipeline.Stage, field: str) -> None:
        self._stage = stage
        self._field = field
        self._names = {name for name, p in stage.parameters.items() if getattr(p, field) is not None}

    def __getitem__(self, name: str) -> Array:
        return getattr(self._stage.parameters[name], self._field)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Layers(pipeline.Stage):
    """Some blocks, as `Config.shapes` numbers them. The sequence is split over `world`."""

    def __init__(
        self,
        world: hp.World,
        config: Config,
        blocks: range,
        parameters: Mapping[str, Parameter],
        execution: Execution | None = None,
    ) -> None:
        self._world = world
        self._config = config
        self._blocks = blocks
        self._execution = execution
        self._names = {b: [name for name in placements.shapes(config, b, lora=1) if name in parameters] for b in blocks}
        self.parameters = {name: parameters[name] for names in self._names.values() for name in names}
        self._arrays = _Current(self, "value"), _Current(self, "gradient")

    def _attend(self, layer: int, mask: dict[str, Any], q: Array, k: Array, v: Array) -> tuple[Array, Any]:
        options: Any = {"causal": True, "window": self._config.window(layer), **mask}
        out, lse = attention.ring_attention(self._world, q, k, v, **options)
        return out, lambda dout: attention.ring_attention_backward(self._world, dout, q, k, v, out, lse, **options)

    def forward(self, inputs: Sequence[Array], microbatch: Microbatch) -> tuple[Sequence[Array], Saved]:
        ids, targets, positions, documents = microbatch
        xp = self._world.xp
        saved = Saved([], [])
        x = inputs[0] if inputs else None
        model = ForwardPass(
            self._world, self._config, *self._arrays, len(ids), positions, saved.deferred, self._execution
        )
        mask = {"positions": xp.asarray(positions), "documents": None if documents is None else xp.asarray(documents)}
        for block in self._blocks:
            if block == 0:
                x, backward = model.embed(ids.reshape(-1))
            elif block <= self._config.num_hidden_layers:
                x, backward = model.layer(block - 1, x, functools.partial(self._attend, block - 1, mask))
            else:
                x, backward = model.loss(x, targets.reshape(-1))
            saved.backward_functions.append(backward)
        return [x], saved

    def input_gradient(self, saved: Saved, gradients: Sequence[Array]) -> Sequence[Array]:
        while saved.backward_functions:
            gradients = [saved.backward_functions.pop()(gradients[0])]
        return gradients

    def weight_gradient(self, saved: Saved) -> None:
        while saved.deferred:
            saved.deferred.pop()()

    def backward(self, saved: Saved, gradients: Sequence[Array], finished: Callable[[str], None]) -> Sequence[Array]:
        for block in reversed(self._blocks):
            gradients = [saved.backward_functions.pop()(gradients[0])]
            self.weight_gradient(saved)
            for name in self._names[block]:
                if not self.parameters[name].tied:
                    finished(name)
        return gradients


def split(world: hp.World | None, config: Config, stages: int, rows: int, tokens: int) -> list[range]:
    """The blocks of each stage, by their arithmetic for rows of so many `tokens`. It is the same on any `world`."""
    layers = config.num_hidden_layers
    embedding, layer, head = (sum(map(math.prod, config.shapes(block).values())) for block in (0, 1, layers + 1))
    scores = config.num_attention_heads * config.dim * min(tokens, 2 * (config.window(0) or tokens))
    return pipeline.split_layers([0, *[layer + scores] * layers, head], stages, [embedding, *[layer] * layers, head])
