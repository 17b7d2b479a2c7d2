"""AdamW (Loshchilov and Hutter, 2019), with its state sharded as in ZeRO-1 (Rajbhandari et al., 2020).

In step t, with g the sum of the replicas' gradients, after clipping, the owner of an element p computes

    m = beta1 m + (1 - beta1) g        v = beta2 v + (1 - beta2) g^2
    p = (1 - lr weight_decay) p - lr (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

The moments m and v are called `mean` and `square`, here and in checkpoints.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hpcpar.compiler.kernel import kernel
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError, RunError
from hpcpar.core.shard import Shard
from hpcpar.training.placement import Placement
from hpcpar.training.replicas import Parameter, Replicas
from hpcpar.training.sharding import FullSharding

if TYPE_CHECKING:
    from hpcpar.comm.world import World

_KINDS = "value", "mean", "square"
_DOT_LENGTH = 1 << 18
"""Longer sums of squares lose digits in float32."""
_THREADS = 1 << 18
"""Of a GPU's sum of squares: about as many as an H100 holds at once."""
_TINY = 1e-18
"""What is smaller is dropped, as its square would be subnormal, and slow."""
_OFFLOADED_AT_ONCE = 1 << 22
"""The elements whose moments visit a GPU together."""


class NotFinite(RunError):
    """The gradient holds NaN or infinity. It is raised on all ranks, before any parameter has changed."""


class Rates(NamedTuple):
    """The coefficients of one step."""

    scale: float
    """The gradient's factor, from clipping."""
    first: float
    """1 - beta1."""
    second: float
    """1 - beta2."""
    keep: float
    """1 - lr * weight_decay."""
    step: float
    """The step size, with both bias corrections."""
    epsilon: float
    """With the second moment's bias correction."""


@kernel
def update(i: int, value: Array, mean: Array, square: Array, gradient: Array, rates: Rates) -> None:
    """One element's step."""
    g = rates.scale * gradient[i]
    g = g if abs(g) > _TINY else 0.0
    m = mean[i] if abs(mean[i]) > _TINY else 0.0
    mean[i] = m + rates.first * (g - m)
    square[i] = square[i] + rates.second * (g * g - square[i])
    value[i] = rates.keep * value[i] - rates.step * mean[i] / (math.sqrt(square[i]) + rates.epsilon)


@kernel
def add_squares(thread: int, sums: Array, gradient: Array) -> None:
    """Add the squares of every `len(sums)`-th element, in float64."""
    total = sums[thread]
    for i in range(thread, len(gradient), len(sums)):
        g = np.float64(gradient[i])
        total += g * g
    sums[thread] = total


def _sum_of_squares(world: World, gradients: Iterable[Array]) -> float:
    """Over this rank's flat arrays. It waits for a GPU once."""
    if world.device == "cpu":
        chunks = (g[start : start + _DOT_LENGTH] for g in gradients for start in range(0, len(g), _DOT_LENGTH))
        return math.fsum(np.dot(chunk, chunk).item() for chunk in chunks)
    sums = world.xp.zeros(_THREADS, np.float64)
    for gradient in gradients:
        world.apply(add_squares, min(len(gradient), _THREADS), sums, gradient)
    return float(world.to_host(sums.sum()))


def _update_offloaded(world: World, state: tuple[Array, ...], gradient: Array, rates: Rates) -> None:
    """`update` on a GPU, for moments in pinned memory. Nothing waits."""
    value, mean, square = state
    device: Any = world._backend
    for part in (slice(start, start + _OFFLOADED_AT_ONCE) for start in range(0, len(value), _OFFLOADED_AT_ONCE)):
        moments = list(world.xp.empty((2, len(mean[part])), mean.dtype))
        for array, host in zip(moments, (mean, square), strict=True):
            device.upload(array, host[part])
        world.apply(update, len(mean[part]), value[part], *moments, gradient[part], rates)
        for array, host in zip(moments, (mean, square), strict=True):
            device.download(host[part], array)


class AdamW:
    """Optimizes the parameters of all ranks, with torch's meanings and defaults. Making it is collective.

    Ranks that hold the same part of a parameter must start with the same value. Their gradients are summed, and each
    keeps a shard of the moments (ZeRO-1). In a `Run`'s state it stores the parameters too, so any mesh can resume.

    Args:
        world: all ranks, of all pipeline stages and replicas.
        parameters: this rank's, by name, in the order of the forward pass. Frozen ones are left alone.
        lr, betas, eps, weight_decay: as in `torch.optim.AdamW`.
        clip: if given, the whole model's gradient is scaled down to at most this 2-norm.
        placements: by name, of the parameters that are not whole, as under tensor parallelism.
        sharding: in place of those, the pipeline's `FullSharding`.
        offload: on a GPU, whether the moments stay in the host's memory between updates.

    Attributes:
        lr: may be changed between steps.
        norm: the 2-norm of the last gradient, before clipping.
        steps: the number made so far.

    >>> import hpcpar as hp, numpy as np
    >>> world = hp.init("cpu")
    >>> weight = Parameter(value=np.ones(4), gradient=np.full(4, 1 / world.size))
    >>> optimizer = AdamW(world, {"weight": weight}, lr=0.1, weight_decay=0)
    >>> optimizer.step()
    >>> weight.value.round(6).tolist(), round(optimizer.norm, 6)
    ([0.9, 0.9, 0.9, 0.9], 2.0)
    """

    def __init__(
        self,
        world: World,
        parameters: Mapping[str, Parameter],
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip: float | None = None,
        placements: Mapping[str, Placement] | None = None,
        sharding: FullSharding | None = None,
        offload: bool = False,
    ) -> None:
        if not (0 <= lr < math.inf and 0 <= weight_decay < math.inf and eps > 0 and (clip is None or clip > 0)):
            raise InputError("lr and weight_decay must be finite and not negative, and eps and clip positive")
        if not all(0 <= beta < 1 for beta in betas):
            raise InputError(f"the betas must be at least 0 and below 1, not {betas}")
        self._world = world
        self._betas = betas
        self._eps = eps
        self._weight_decay = weight_decay
        self._clip = clip
        self._offloads = offload and world.device == "gpu"
        trainable = {name: p for name, p in parameters.items() if p.gradient is not None}
        if sharding:  # only ranks with the same rows can hold the same part
            replicas = Replicas(world.split(sharding.world.rank), trainable, sharding.shards)
        else:
            replicas = Replicas(world, trainable, placements)
        self._replicas = replicas
        owned = {name: replicas.values[name][span] for name, span in replicas.owned.items()}
        self._state = {name: (value, *self._zero_moments(value)) for name, value in owned.items()}
        self.lr = lr
        self.norm = math.nan
        self.steps = 0

    def _zero_moments(self, value: Array) -> Array:
        if not (self._offloads and value.size):
            return self._world.xp.zeros((2, len(value)), value.dtype)
        device: Any = self._world._backend
        moments = device.pinned(2 * len(value), value.dtype).reshape(2, -1)
        moments[...] = 0
        return moments

    def ready(self, name: str) -> None:
        """Say that the gradient of `name` is complete, so that its reduction overlaps the backward pass.

        Not collective, and optional. The gradient must then be left alone until `step` has returned.
        """
        self._replicas.ready(name)

    def step(self) -> None:
        """Sum the gradients, and update all parameters in place. The gradients are overwritten. Collective."""
        world = self._world
        replicas = self._replicas
        replicas.reduce()
        gradients = {name: replicas.gradients[name][span] for name, span in replicas.owned.items()}
        self.norm = math.sqrt(world.sum(_sum_of_squares(world, gradients.values())))
        if not math.isfinite(self.norm):
            raise NotFinite(f"the gradient is not finite after {self.steps} steps; try a lower learning rate")
        self.steps += 1
        scale = min(1.0, (self._clip or math.inf) / (self.norm + 1e-6))
        correction1, correction2 = (1 - beta**self.steps for beta in self._betas)
        step = self.lr * correction2**0.5 / correction1
        epsilon = self._eps * correction2**0.5
        rates = Rates(scale, 1 - self._betas[0], 1 - self._betas[1], 1 - self.lr * self._weight_decay, step, epsilon)
        for name, gradient in gradients.items():
            if self._offloads:
                _update_offloaded(world, self._state[name], gradient, rates)
            else:
                world.apply(update, len(gradient), *self._state[name], gradient, rates, cost=2)
        if self._offloads:
            world._backend.synchronize()  # a checkpoint reads the moments from the host
        replicas.all_gather()

    def shards(self, kind: str = "value") -> dict[str, Shard]:
        """This rank's shard of every parameter of any rank; together they hold each element once. Not collective.

        `kind` is "value", or "mean" or "square" for a moment. A parameter that is sharded only along its first axis,
        or not at all, is flat.
        """
        number = _KINDS.index(kind)
        replicas = self._replicas
        return {
            name: replicas.shard(name, self._state[name][number] if name in self._state else np.zeros(0, dtype))
            for name, (_, dtype) in sorted(replicas.layout.items())
        }

    def _stored(self) -> dict[str, Shard]:
        shards = {kind: self.shards(kind) for kind in _KINDS}
        return {f"{name}.{kind}": shards[kind][name] for name in shards["value"] for kind in _KINDS}

    def checkpoint(self) -> dict[str, Any]:
        """What a `Run` stores: each parameter's value and moments. Not collective."""
        return {"steps": self.steps, **self._stored()}

    def restore(self, saved: Any) -> None:
        """Load what `checkpoint` gave from `saved`, a `Run`'s checkpoint. Collective."""
        for name, shard in self._stored().items():
            saved.fill(name, shard, reshape=True)
        self.steps = saved["steps"]
        self._replicas.all_gather()
