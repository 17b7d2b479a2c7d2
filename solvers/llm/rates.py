"""Measure how fast this rank's device runs a model's parts, for the planner."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import hpcpar as hp
from hpcpar import attention
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.layers import Execution
from hpcpar.solvers.llm.stages import Layers, Microbatch
from hpcpar.training import AdamW, Parameter

_SIZES = {"cpu": (1 << 24, 1024, 192), "gpu": (1 << 27, 4096, 4096)}
"""The parameters that are timed together, which overflow the caches; the widest layer; the most tokens."""
_ROW = 16
"""Tokens. With so few, attention takes no time to speak of, and is timed apart."""


class Linear(NamedTuple):
    """The seconds for each parameter of F, of B and of W: for reading it, and for each token."""

    fixed: Any
    per_token: Any

    def at(self, tokens: float) -> Any:
        """For a microbatch of so many tokens."""
        return self.fixed + self.per_token * tokens


class Rates(NamedTuple):
    """Seconds."""

    layer: Linear
    head: Linear
    attention: Any
    """Of F, B and W, for each pair of a query and a key and each of their features."""
    update: float
    """The optimizer's, for each parameter."""
    copy: float
    """For each byte, within this rank."""


def _seconds(world: hp.World, *works: Callable[[], Any]) -> Any:
    """The least time of each work, which run in turn. The first round compiles."""
    marker = world.xp.zeros(1)
    times = np.zeros((3, len(works)))
    for attempt, n in np.ndindex(times.shape):
        begun = time.perf_counter()
        works[n]()
        world.to_host(marker)  # which waits for a GPU
        times[attempt, n] = time.perf_counter() - begun
    return times[1:].min(axis=0)


def _time_stage(world: hp.World, stage: Layers, width: int, tokens: int) -> Any:
    """F, B and W."""
    ids = np.zeros((tokens // _ROW, _ROW), np.int64)
    x = world.xp.ones((tokens, width), np.float32)
    last: list[Any] = [None, None]

    def forward() -> None:
        last[:] = stage.forward([x], Microbatch(ids, ids, np.arange(_ROW)))

    return _seconds(
        world, forward, lambda: stage.input_gradient(last[1], last[0]), lambda: stage.weight_gradient(last[1])
    )


def _linear(world: hp.World, config: Config, blocks: range, precision: str) -> tuple[Linear, dict[str, Parameter]]:
    shapes = {name: shape for block in blocks for name, shape in config.shapes(block).items()}
    parameters = {name: Parameter(*world.xp.full((2, *shape), 1e-3, np.float32)) for name, shape in shapes.items()}
    stage = Layers(world, config, blocks, parameters, Execution(world, precision))
    size = sum(map(math.prod, shapes.values()))
    many = _SIZES[world.device][2]
    few, more = (_time_stage(world, stage, config.hidden_size, tokens) / size for tokens in (_ROW, many))
    per_token = np.maximum(more - few, more / 4) / (many - _ROW)
    return Linear(np.maximum(more - per_token * many, 0), per_token), parameters


def _attention(world: hp.World, dim: int, precision: str) -> Any:
    tokens = 4 * _SIZES[world.device][2]
    q = world.xp.ones((1, 4, tokens, dim), np.float32).astype(precision)
    out, lse = attention.local_attention(world, q, q, q, causal=True)
    forward, backward = _seconds(
        world,
        lambda: attention.local_attention(world, q, q, q, causal=True),
        lambda: attention.local_attention_backward(world, q, q, q, q, out, lse, causal=True),
    )
    return np.array([forward, backward, 0]) / (q.size * tokens / 2)


def measure(world: hp.World, config: Config, precision: str) -> Rates:
    """On a `world` of one rank, in a few seconds. A large model is timed on fewer and narrower layers."""
    budget, widest, _ = _SIZES[world.device]
    shrink = -(-config.hidden_size // widest)
    key_heads = -(-config.key_heads // shrink)
    sizes = {
        "hidden_size": config.hidden_size // shrink,
        "intermediate_size": -(-config.intermediate_size // shrink),
        "head_dim": config.dim,
        "num_key_value_heads": key_heads,
        "num_attention_heads": key_heads * config.num_attention_heads // config.key_heads,
        "vocab_size": min(config.vocab_size, budget * shrink // config.hidden_size),
        "layer_types": None,
    }
    small = config.model_copy(update=sizes)
    layers = min(config.num_hidden_layers, -(-budget // sum(map(math.prod, small.shapes(1).values()))))
    last = config.num_hidden_layers + 1
    head = _linear(world, small, range(last, last + 1), precision)[0]
    layer, parameters = _linear(world, small, range(1, 1 + layers), precision)
    size = sum(p.value.size for p in parameters.values())

    def copy() -> None:
        for value, gradient, _ in parameters.values():
            gradient[...] = value

    copying, updating = _seconds(world, copy, AdamW(world, parameters, 0.0).step)
    return Rates(layer, head, _attention(world, config.dim, precision), updating / size, copying / (4 * size))
