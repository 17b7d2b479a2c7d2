"""Run a model on a batch of prompts, and then on one token of each at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar import attention, training
from hpcpar.core import clock
from hpcpar.solvers.llm import text
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.kernels import Array
from hpcpar.solvers.llm.layers import Execution, ForwardPass
from hpcpar.solvers.llm.packed import Packed
from hpcpar.solvers.llm.placements import placements


class Decoder:
    """`tp` ranks split the weights, and the rest of the mesh splits the KV cache. All its calls are collective."""

    def __init__(self, world: hp.World, config: Config, folder: Path, tp: int = 1) -> None:
        mesh = world.mesh(context=-1, tensor=tp)
        self._context = mesh.context
        self._tensor = mesh.tensor
        self._config = config
        self._caches: dict[int, attention.ShardedCache] = {}
        self._length = 0
        self._values = {}
        with clock.span("file", "read the weights"), world.together(f"read {folder}"):
            weights = config.weights(folder)
            blocks = range(config.num_hidden_layers + 2)
            placed = {n: p for block in blocks for n, p in placements(config, block, mesh.tensor.rank, tp).items()}
            for name, placement in placed.items():
                stored = weights.read(name, placement.index, as_stored=True)
                is_packed = Packed.suits(world, stored)
                self._values[name] = (
                    Packed(world, stored) if is_packed else world.xp.asarray(stored.astype(np.float32, copy=False))
                )

    def prefill(self, ids: text.Ids) -> Array:
        """`prefill_batch` for one prompt's flat `ids`. Returns the next logits, (vocabulary,)."""
        return self.prefill_batch([ids])[0]

    def decode(self, token: int) -> Array:
        """`decode_batch` for one prompt. Returns the next logits, (vocabulary,)."""
        return self.decode_batch([token])[0]

    def prefill_batch(self, prompts: Sequence[text.Ids]) -> Array:
        """Fill the cache, by ring attention. Returns the next logits, (prompts, vocabulary).

        Shorter prompts are padded in front. That changes nothing, as RoPE depends only on distances.
        """
        world = self._context
        self._length = max(map(len, prompts))
        positions = attention.shard_positions(world, self._length)
        padded = np.stack([np.pad(ids, (self._length - len(ids), 0), constant_values=-1) for ids in prompts])
        valid = None if padded.min() >= 0 else padded[:, positions] >= 0
        mask = {"positions": world.xp.asarray(positions), "documents": None if valid is None else valid - 1}

        def attend(layer: int, q: Array, k: Array, v: Array) -> tuple[Array, None]:
            self._caches[layer] = attention.ShardedCache(world, k, v, positions=positions, valid=valid)
            options: Any = {"causal": True, "window": self._config.window(layer), **mask}
            return attention.ring_attention(world, q, k, v, **options)[0], None

        model, x = self._run(np.maximum(padded[:, positions], 0), positions, attend)
        has_last = self._length - 1 in positions
        last_tokens = np.arange(1, 1 + len(prompts) * has_last) * len(positions) - 1
        logits = self._all_words(model.logits(x, last_tokens)[0])
        if world.size == 1:
            return logits
        return world.xp.asarray(world.broadcast(world.to_host(logits), world.max(world.rank * has_last)))

    def decode_batch(self, tokens: Sequence[int]) -> Array:
        """Append a token to each prompt, by tree attention. Returns the next logits, (prompts, vocabulary)."""

        def attend(layer: int, q: Array, k: Array, v: Array) -> tuple[Array, None]:
            cache = self._caches[layer]
            cache.append(k, v)
            return cache.attend(q, window=self._config.window(layer)), None

        model, x = self._run(np.array(tokens)[:, None], np.array([self._length]), attend)
        self._length += 1
        return self._all_words(model.logits(x)[0])

    def _run(self, ids: Any, positions: Any, attend: Callable[..., Any]) -> tuple[ForwardPass, Array]:
        execution = Execution(self._tensor)
        model = ForwardPass(self._context, self._config, self._values, {}, len(ids), positions, [], execution)
        x = model.embed(ids.reshape(-1))[0]
        for layer in range(self._config.num_hidden_layers):
            x = model.layer(layer, x, functools.partial(attend, layer))[0]
        return model, x

    def _all_words(self, logits: Array) -> Array:
        return training.TensorParallel(self._tensor, self._config.vocab_size).all_gather(logits.transpose()).transpose()
