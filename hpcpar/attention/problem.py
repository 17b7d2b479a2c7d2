"""Check one rank's arguments, and put them in the form that the kernels take."""

from __future__ import annotations

import functools
import math
import numbers
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

import numpy as np

from hpcpar.comm.agreement import Refusal
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError
from hpcpar.device.attention import FAR, Scoring, accumulator_dtype, check_dim, kernels

if TYPE_CHECKING:
    from hpcpar.comm.world import World

Side = tuple[Array, ...]
"""The queries or the keys: positions and documents as (1 + batch, tokens), then arrays with tokens along axis 2."""
_ON_ANY_DEVICE = np.dtype(np.float32), np.dtype(np.float64)


class Options(TypedDict, total=False):
    """The keywords that `hpcpar.attention` describes."""

    positions: Any
    causal: bool
    window: int | None
    documents: Any
    scale: float | None
    key_positions: Any
    key_documents: Any


class Problem(NamedTuple):
    """`queries` are (token_info, q), and in a backward pass also (dout, lse, delta); `keys` are (token_info, k, v)."""

    scoring: Scoring
    queries: Side
    keys: Side


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to find it, and each call of attention asks several times."""
    return dtype.name


def check_array(world: World, name: str, array: Any, axes: int = 4) -> None:
    """Refuse what is not one of the device's arrays of floats."""
    if type(array) is world.xp.ndarray and array.ndim == axes and array.dtype in _ON_ANY_DEVICE:
        return
    if isinstance(array, Refusal):
        raise InputError(array.reason)
    if not isinstance(array, world.xp.ndarray):
        kind = f"{type(array).__module__}.{type(array).__name__}"
        advice = "use hpcpar.torch" if kind.startswith("torch") else "make it with world.xp.asarray(...)"
        raise InputError(f"{name} must be a {world.xp.__name__} array, not a {kind}; {advice}")
    if array.ndim != axes:
        raise InputError(f"{name} must be (batch, heads, tokens{', dim' * (axes == 4)}), not of shape {array.shape}")
    types = ["float32", "float64", *["float16", "bfloat16"] * (world.device == "gpu")]
    if _name_of(array.dtype) not in types or not array.dtype.isnative:
        raise InputError(f"{name} is of type {array.dtype}, but a {world.device.upper()} takes {', '.join(types)}")


def check_keys(world: World, k: Any, v: Any) -> dict[str, Any]:
    """Refuse keys and values that do not belong together. Returns what all ranks must agree on."""
    check_array(world, "k", k)
    check_array(world, "v", v)
    batch, heads, tokens, dim = k.shape
    value_dim = v.shape[3]
    if v.shape != (batch, heads, tokens, value_dim) or k.dtype != v.dtype:
        raise InputError(
            f"k and v must have one batch, heads, tokens and type, but are {k.shape} {k.dtype} and {v.shape} {v.dtype}"
        )
    if 0 in (batch, heads, dim, value_dim):
        raise InputError(f"only the number of tokens may be 0, but k is {k.shape} and v is {v.shape}")
    check_dim(world.device, max(dim, value_dim))
    return {"batch": batch, "key heads": heads, "dim": dim, "value dim": value_dim, "type": _name_of(k.dtype)}


def check_arrays(world: World, q: Any, k: Any, v: Any) -> dict[str, Any]:
    """As `check_keys`, with queries."""
    check_array(world, "q", q)
    settings = check_keys(world, k, v)
    if (len(q), q.shape[3], q.dtype) != (len(k), k.shape[3], k.dtype):
        raise InputError(
            f"q and k must have one batch, dim and type, but are {q.shape} {q.dtype} and {k.shape} {k.dtype}"
        )
    if q.shape[1] % k.shape[1] or not q.shape[1]:
        raise InputError(
            f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]}; the axes are (batch, heads, tokens, dim)"
        )
    return settings | {"heads": q.shape[1]}


def make_scoring(dim: int, causal: Any, window: Any, scale: Any) -> tuple[Scoring, dict[str, Any]]:
    """The mask and scale, and what all ranks must agree on."""
    if not isinstance(causal, bool | np.bool_):
        raise InputError(f"causal must be True or False, not {causal!r}")
    if window is not None and (isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < 1):
        raise InputError(f"window must be a whole number, at least 1, or None, not {window!r}")
    if scale is not None and not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
        raise InputError(f"scale must be a finite number or None, not {scale!r}")
    max_distance = FAR if window is None else min(int(window) - 1, FAR)
    scoring = Scoring(0 if causal else -max_distance, max_distance, dim**-0.5 if scale is None else float(scale))
    return scoring, {"causal": bool(causal), "window": window and int(window), "scale": scoring.scale}


def integers(world: World, name: str, values: Any, shapes: list[tuple[int, ...]], kinds: str = "iu") -> Array:
    """`values` on the device, if they are whole numbers in one of these shapes."""
    try:
        array = world.xp.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of whole numbers: {error}") from None
    if array.shape not in shapes:
        allowed = " or ".join(map(str, shapes))
        raise InputError(f"{name} must be of shape {allowed}, for this rank's tokens only, not {array.shape}")
    if array.size and (array.dtype.kind not in kinds or not np.can_cast(array.dtype, np.int64)):
        raise InputError(
            f"{name} must hold {'booleans or ' * ('b' in kinds)}integers that fit int64, not {array.dtype}"
        )
    return array


def make_token_info(world: World, like: Array, positions: Any, documents: Any, prefix: str = "") -> Array:
    """The positions and documents of an array's tokens, as (1 + batch, tokens); 0 for what is None."""
    batch = len(like)
    tokens = like.shape[2]
    token_info = world.xp.zeros((1 + batch, tokens), np.int64)
    if positions is not None:
        token_info[0] = integers(world, f"{prefix}positions", positions, [(tokens,)])
    if documents is not None:
        token_info[1:] = integers(world, f"{prefix}documents", documents, [(tokens,), (batch, tokens)])
    return token_info


def documents_of(world: World, k: Array, valid: Any) -> Array:
    """Keys that are not `valid` as padding."""
    if valid is None:
        return None
    return (integers(world, "valid", valid, [(len(k), k.shape[2]), (k.shape[2],)], "biu") != 0).astype(np.int64) - 1


def make_problem(
    world: World, q: Any, k: Any, v: Any, single_rank: bool, **options: Unpack[Options]
) -> tuple[Problem, dict[str, Any]]:
    """The problem, and what all ranks must agree on. On a single rank, the queries default to the last tokens."""
    if unknown := options.keys() - Options.__annotations__:
        raise InputError(f"there is no option {min(unknown)}; there are {', '.join(Options.__annotations__)}")
    settings = check_arrays(world, q, k, v)
    scoring, chosen = make_scoring(
        q.shape[3], options.get("causal", False), options.get("window"), options.get("scale")
    )
    positions = options.get("positions")
    key_positions = options.get("key_positions")
    documents = options.get("documents")
    key_documents = options.get("key_documents")
    n_queries = q.shape[2]
    n_keys = k.shape[2]
    if positions is None and scoring.by_position:
        if not single_rank or key_positions is not None:
            raise InputError(
                "a causal mask or a window needs `positions`, such as from shard_positions(world, n_tokens)"
            )
        positions = world.xp.arange(n_keys - n_queries, n_keys)
        key_positions = None if n_queries == n_keys else world.xp.arange(n_keys)
    for name, for_queries, for_keys in ("positions", positions, key_positions), ("documents", documents, key_documents):
        if n_queries != n_keys and for_queries is not None and for_keys is None:
            raise InputError(f"q has {n_queries} tokens but k has {n_keys}, so `{name}` needs `key_{name}` beside it")
    token_info = key_info = make_token_info(world, q, positions, documents)
    if n_queries != n_keys or key_positions is not None or key_documents is not None:
        key_positions = positions if key_positions is None else key_positions
        key_info = make_token_info(
            world, k, key_positions, documents if key_documents is None else key_documents, "key_"
        )
    given = {
        "use of documents": documents is not None,
        "use of key_documents": key_documents is not None,
        "use of key_positions": options.get("key_positions") is not None,
    }
    return Problem(scoring, (token_info, q), (key_info, k, v)), settings | chosen | given


def make_backward_problem(
    world: World, dout: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, single_rank: bool, **options: Unpack[Options]
) -> tuple[Problem, dict[str, Any]]:
    """As `make_problem`, with dout, lse and delta = rowsum(dout * out) among the queries."""
    problem, settings = make_problem(world, q, k, v, single_rank, **options)
    shape = (*q.shape[:3], v.shape[3])
    accumulator = accumulator_dtype(q.dtype)
    for name, array, wanted, dtype in [
        ("dout", dout, shape, q.dtype),
        ("out", out, shape, q.dtype),
        ("lse", lse, shape[:3], accumulator),
    ]:
        check_array(world, name, array, len(wanted))
        if (array.shape, array.dtype) != (wanted, dtype):
            raise InputError(
                f"{name} must be {wanted} {dtype}, as in the forward pass, not {array.shape} {array.dtype}"
            )
    delta = kernels(world._backend).delta(q, dout, out)
    return problem._replace(queries=(*problem.queries, dout, lse, delta)), settings
