"""Causal linear attention over contiguous shards of a sequence (LASP; Sun et al., 2024).

    out_t = sum over s <= t of decay^(t - s) (q_t . k_s) v_s  =  q_t S_t,        S_t = decay S_(t-1) + k_t' v_t

A run of n tokens maps the state S before it to decay^n S + (its own state). Such maps compose associatively, so a scan
gives each rank the state before its first token. Only states travel, (dim, value dim) a head, whatever the length.
Within a rank, a chunk of tokens is two matrix products with a decaying mask, and one with the state.

Each gradient is the same sum with the roles exchanged, and for the keys and values with time reversed:

    dq = attend(dout, v, k)        dk = reversed attend(v, dout, q)        dv = reversed attend(k, q, dout)
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from hpcpar.attention.problem import check_array, check_arrays
from hpcpar.comm import scan
from hpcpar.comm.agreement import agreed
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError
from hpcpar.device.attention import accumulator_dtype

if TYPE_CHECKING:
    from hpcpar.comm.world import World

_CHUNK = 64
_NEGLIGIBLE = {4: 1e-19, 8: 1e-150}
"""By the bytes of a number: smaller powers of the decay count as 0, since subnormal numbers are slow."""


def _compose(earlier: tuple[Array, ...], later: tuple[Array, ...]) -> tuple[Array, ...]:
    """The (state, decay) of two runs of tokens, one after the other."""
    return earlier[0] * later[1] + later[0], earlier[1] * later[1]


def _attend(world: World, q: Array, k: Array, v: Array, decay: Any, direction: int = 1) -> Array:
    """The sum above, for arrays with equal heads and of the accumulator type. A `direction` of -1 reverses time."""
    xp = world.xp
    q, k, v = (array[:, :, ::direction] for array in (q, k, v))

    def powers(exponents: Any) -> Array:
        """(heads, rows, columns), and 0 for negative exponents."""
        table = decay[:, None, None] ** np.maximum(exponents, 0) * (exponents >= 0)
        return xp.asarray(np.where(table < _NEGLIGIBLE[q.itemsize], 0, table).astype(q.dtype))

    steps = np.arange(_CHUNK)
    mask = powers(steps[:, None] - steps)
    since_start = powers(steps[:, None] + 1)
    until_end = powers(steps[::-1, None])
    tokens = q.shape[2]
    out = xp.empty(v.shape, v.dtype)
    state = xp.zeros((*k.shape[:2], k.shape[3], v.shape[3]), v.dtype)
    for start in range(0, tokens, _CHUNK):
        qs, ks, vs = (xp.ascontiguousarray(array[:, :, start : start + _CHUNK]) for array in (q, k, v))
        n = qs.shape[2]
        within = (qs @ ks.swapaxes(2, 3) * mask[:, :n, :n]) @ vs
        out[:, :, start : start + n] = within + (qs * since_start[:, :n]) @ state
        state = state * since_start[:, n - 1 : n] + (ks * until_end[:, -n:]).swapaxes(2, 3) @ vs
    if before := scan.exclusive(world, (state, powers(np.array([[tokens]]))), _compose, direction):
        out += (q * powers(np.arange(tokens)[:, None] + 1)) @ before[0]
    return out[:, :, ::direction]


def _check(world: World, q: Array, k: Array, v: Array, decay: Any, dout: Array | None) -> tuple[Any, dict[str, Any]]:
    """The decay of each head on the host, and what all ranks must agree on."""
    settings = check_arrays(world, q, k, v)
    if q.shape[2] != k.shape[2]:
        raise InputError(f"q and k must have the same tokens, but have {q.shape[2]} and {k.shape[2]}")
    if dout is not None:
        check_array(world, "dout", dout)
        if (dout.shape, dout.dtype) != (wanted := (*q.shape[:3], v.shape[3]), q.dtype):
            raise InputError(f"dout must be {wanted} {q.dtype}, as the output is, not {dout.shape} {dout.dtype}")
    rates = np.ones(q.shape[1]) if decay is None else world.to_host(decay)
    if rates.shape != q.shape[1:2] or rates.dtype.kind not in "iuf" or not ((rates >= 0) & (rates <= 1)).all():
        raise InputError(f"decay must have a number from 0 to 1 for each of the {q.shape[1]} heads, not {decay!r:.60}")
    return rates.astype(np.float64), settings | {"decay": rates}


def _for_each_head(q: Array, *arrays: Array) -> list[Array]:
    """In the accumulator type, and with key heads repeated for their groups."""
    wide = (array.astype(accumulator_dtype(q.dtype), copy=False) for array in (q, *arrays))
    return [array if array.shape[1] == q.shape[1] else array.repeat(q.shape[1] // array.shape[1], 1) for array in wide]


def linear_attention(world: World, q: Array, k: Array, v: Array, decay: Any = None) -> Array:
    """out_t = the sum over s <= t of decay^(t - s) (q_t . k_s) v_s, unscaled, for this rank's tokens. Collective.

    Args:
        world: the ranks that split the sequence, in rank order. Each may hold any number of tokens, or none.
        q: (batch, heads, tokens, dim).
        k, v: (batch, key heads, tokens, dim) and (batch, key heads, tokens, value dim).
        decay: (heads,), from 0 to 1; by default 1.

    Returns:
        The output, (batch, heads, tokens, value dim).

    >>> import hpcpar as hp, numpy as np
    >>> world = hp.init("cpu")
    >>> ones = np.ones((1, 1, 2, 1))
    >>> linear_attention(world, ones, ones, ones).ravel().tolist() == [2 * world.rank + 1, 2 * world.rank + 2]
    True
    """
    rates = agreed(world, "linear attention", lambda: _check(world, q, k, v, decay, None))
    wide_q, wide_k, wide_v = _for_each_head(q, k, v)
    return _attend(world, wide_q, wide_k, wide_v, rates).astype(q.dtype, copy=False)


def linear_attention_backward(
    world: World, dout: Array, q: Array, k: Array, v: Array, decay: Any = None
) -> tuple[Array, ...]:
    """The gradients of `linear_attention`, for this rank's tokens. Collective.

    Args:
        dout: the gradient of the output, with its shape and type.
        world, q, k, v, decay: as they were given to it.

    Returns:
        (dq, dk, dv), with the shapes and type of q, k and v.
    """
    rates = agreed(world, "backward linear attention", lambda: _check(world, q, k, v, decay, dout))
    groups = len(k), k.shape[1], q.shape[1] // k.shape[1]
    dtype = q.dtype
    q, k, v, dout = _for_each_head(q, k, v, dout)
    dq = _attend(world, dout, v, k, rates)
    dk = _attend(world, v, dout, q, rates, -1).reshape(*groups, *k.shape[2:]).sum(axis=2)
    dv = _attend(world, k, q, dout, rates, -1).reshape(*groups, *v.shape[2:]).sum(axis=2)
    return tuple(gradient.astype(dtype, copy=False) for gradient in (dq, dk, dv))
