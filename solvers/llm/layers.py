"""The layers of a Llama or a Qwen, on either device. Activations are (batch * tokens, features), in float32.

A decoder layer is

    h = x + Attention(RMSNorm(x))        y = h + SwiGLU(RMSNorm(h))

Each method returns its result and its backward function, as those of `linear` do. Under tensor parallelism, x, h and y
are this rank's tokens. Attention and the MLP gather all tokens, compute this rank's heads or features, and
reduce-scatter their sum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import hpcpar as hp
from hpcpar import training
from hpcpar.solvers.llm import kernels
from hpcpar.solvers.llm.config import EMBEDDING, Config
from hpcpar.solvers.llm.kernels import Array
from hpcpar.solvers.llm.linear import Backward, Operations

Attend: TypeAlias = Callable[[Array, Array, Array], tuple[Array, Any]]
"""From (q, k, v) to the output, and a function from its gradient to theirs."""

IGNORED = -1
"""The target of a token that does not count in the loss."""


class Execution(NamedTuple):
    """The ranks of tensor parallelism, the type of matrix products and attention, and LoRA's alpha / rank."""

    tensor: hp.World
    precision: str = "float32"
    lora_scale: float = 1.0


@functools.lru_cache(maxsize=2)
def _rope_tables(xp: Any, positions: bytes, frequencies: bytes, amplitude: float) -> tuple[Array, Array]:
    """RoPE's cosines and sines, from the bytes of float32 arrays. All microbatches of a training run share them."""
    angles = np.outer(np.frombuffer(positions, np.float32), np.frombuffer(frequencies, np.float32))
    cos, sin = xp.asarray(np.stack([np.cos(angles), np.sin(angles)]) * amplitude)
    return cos, sin


class ForwardPass:
    """The forward pass of `rows` sequences whose tokens have these `positions`.

    `values` and `gradients` are the parameters', by name. The backward functions append to `deferred`.
    """

    def __init__(
        self,
        world: hp.World,
        config: Config,
        values: Mapping[str, Array],
        gradients: Mapping[str, Array],
        rows: int,
        positions: Any,
        deferred: list[Callable[[], None]],
        execution: Execution | None = None,
    ) -> None:
        tensor, precision, lora_scale = execution or Execution(world.split(world.rank))
        self._world = world
        self._config = config
        self._shape = (rows, len(positions))
        self._tensor = tensor
        self._parallel = training.TensorParallel(tensor, rows * len(positions))
        self._first_word = config.vocab_size * tensor.rank // tensor.size
        self._operations = Operations(world, values, gradients, deferred, precision, lora_scale)
        key = positions.astype(np.float32).tobytes(), config.frequencies().tobytes(), config.rope.amplitude
        self._cos, self._sin = _rope_tables(world.xp, *key)

    def embed(self, ids: Any) -> tuple[Array, Backward]:
        """The embeddings of flat ids, which are on the host."""
        padding = -1 if (pad := self._config.pad_token_id) is None else pad % self._config.vocab_size
        x, backward = self._operations.embed(EMBEDDING, ids - self._first_word, padding - self._first_word)
        return self._parallel.reduce_scatter(x), lambda dy: backward(self._parallel.all_gather(dy))

    def _norm_and_gather(self, name: str, x: Array) -> tuple[Array, Backward]:
        """What column-parallel layers take."""
        normed, backward = self._operations.rms_norm(name, x, self._config.rms_norm_eps)
        whole = self._operations.narrow(self._parallel.all_gather(normed))
        return whole, lambda dy: backward(self._parallel.reduce_scatter(dy))

    def _column_parallel(self, module: str, x: Array) -> tuple[Array, Backward]:
        y, linear_backward = self._operations.linear(f"{module}.weight", x)
        bias_backward = self._operations.add_bias(f"{module}.bias", y)
        return y, lambda dy: linear_backward(bias_backward(dy))

    def _row_parallel(self, module: str, x: Array) -> tuple[Array, Backward]:
        term, linear_backward = self._operations.linear(f"{module}.weight", self._operations.narrow(x))
        y = self._parallel.reduce_scatter(term)
        bias_backward = self._operations.add_bias(f"{module}.bias", y)
        return y, lambda dy: linear_backward(self._parallel.all_gather(bias_backward(dy)))

    def _split_heads(self, x: Array) -> Array:
        """From (batch * tokens, heads * dim) to (batch, heads, tokens, dim), in the type of products."""
        heads = self._operations.narrow(x).reshape(*self._shape, x.shape[1] // self._config.dim, self._config.dim)
        return heads.transpose(0, 2, 1, 3)

    def _merge_heads(self, heads: Array) -> Array:
        """The reverse of `_split_heads`."""
        rows = self._world.xp.ascontiguousarray(heads.transpose(0, 2, 1, 3), np.float32)
        return rows.reshape(self._shape[0] * self._shape[1], heads.shape[1] * heads.shape[3])

    def _rotated(self, prefix: str, kind: str, x: Array) -> tuple[Array, Backward]:
        """The queries or the keys: the projection, Qwen3's norm of each head, and RoPE."""
        config = self._config
        y, projection_backward = self._column_parallel(f"{prefix}{kind}_proj", x)
        shape = y.shape
        if config.has_head_norms:
            name = f"{prefix}{kind}_norm.weight"
            heads, norm_backward = self._operations.rms_norm(name, y.reshape(-1, config.dim), config.rms_norm_eps)
            y = heads.reshape(shape)
        kernels.apply_rope(self._world, y, self._cos, self._sin, 1.0)

        def backward(dy: Array) -> Array:
            kernels.apply_rope(self._world, dy, self._cos, self._sin, -1.0)  # the transposed rotation
            if config.has_head_norms:
                dy = norm_backward(dy.reshape(-1, config.dim)).reshape(shape)
            return projection_backward(dy)

        return y, backward

    def _attention(self, prefix: str, x: Array, attend: Attend) -> tuple[Array, Backward]:
        """Self-attention, with GQA and RoPE."""
        q, q_backward = self._rotated(prefix, "q", x)
        k, k_backward = self._rotated(prefix, "k", x)
        v, v_backward = self._column_parallel(f"{prefix}v_proj", x)
        heads = [self._split_heads(array) for array in (q, k, v)]
        # With more ranks than heads, some have none.
        out, attend_backward = attend(*heads) if q.shape[1] else (heads[0], lambda _: heads)
        y, o_backward = self._row_parallel(f"{prefix}o_proj", self._merge_heads(out))

        def backward(dy: Array) -> Array:
            dq, dk, dv = attend_backward(self._split_heads(o_backward(dy)))
            dx = q_backward(self._merge_heads(dq))
            dx += k_backward(self._merge_heads(dk))
            dx += v_backward(self._merge_heads(dv))
            return dx

        return y, backward

    def _exp_negative(self, x: Array) -> Array:
        """exp(-x). The library's is vectorized, where a kernel's would not be."""
        with np.errstate(over="ignore"):
            return self._world.xp.exp(negative := -x, out=negative)

    def _mlp(self, prefix: str, x: Array) -> tuple[Array, Backward]:
        """SwiGLU."""
        world = self._world
        gate, gate_backward = self._column_parallel(f"{prefix}gate_proj", x)
        up, up_backward = self._column_parallel(f"{prefix}up_proj", x)
        gated = self._exp_negative(gate)
        world.apply(kernels.swiglu, gate.size, *(a.reshape(-1) for a in (gated, gate, up)), cost=1)
        y, down_backward = self._row_parallel(f"{prefix}down_proj", gated)

        def backward(dy: Array) -> Array:
            arrays = gate, up, self._exp_negative(gate), down_backward(dy)
            world.apply(kernels.swiglu_backward, gate.size, *(a.reshape(-1) for a in arrays), cost=1)
            dx = gate_backward(gate)
            dx += up_backward(up)
            return dx

        return y, backward

    def layer(self, number: int, x: Array, attend: Attend) -> tuple[Array, Backward]:
        """One decoder layer."""
        prefix = f"model.layers.{number}."
        normed, input_norm_backward = self._norm_and_gather(f"{prefix}input_layernorm.weight", x)
        residual, attention_backward = self._attention(f"{prefix}self_attn.", normed, attend)
        residual += x
        normed, post_norm_backward = self._norm_and_gather(f"{prefix}post_attention_layernorm.weight", residual)
        y, mlp_backward = self._mlp(f"{prefix}mlp.", normed)
        y += residual

        def backward(dy: Array) -> Array:
            dresidual = post_norm_backward(mlp_backward(dy))
            dresidual += dy
            dx = input_norm_backward(attention_backward(dresidual))
            dx += dresidual
            return dx

        return y, backward

    def logits(self, x: Array, chosen: Any = None) -> tuple[Array, Backward]:
        """The final norm and the LM head: this rank's words, for all tokens or those whose numbers are `chosen`."""
        xp = self._world.xp
        normed, norm_backward = self._norm_and_gather("model.norm.weight", x)
        shape = normed.shape
        is_all = chosen is None or len(chosen) == len(normed)
        rows = None if is_all else xp.asarray(chosen)
        logits, head_backward = self._operations.linear(self._config.head, normed if is_all else normed[rows])

        def backward(dy: Array) -> Array:
            if is_all:
                return norm_backward(head_backward(dy))
            dnormed = xp.zeros(shape, np.float32)
            dnormed[rows] = head_backward(dy)
            return norm_backward(dnormed)

        return logits, backward

    def loss(self, x: Array, targets: Any) -> tuple[Array, Backward]:
        """The LM head, and the sum of the cross entropies of the tokens that count."""
        counted = np.flatnonzero(targets != IGNORED)
        logits, logits_backward = self.logits(x, counted)
        losses, backward = training.cross_entropy(self._tensor, logits, targets[counted], self._first_word)
        total = losses.sum(dtype=np.float64).reshape(1)
        return total, lambda dloss: logits_backward(backward(dloss.astype(np.float32)))
