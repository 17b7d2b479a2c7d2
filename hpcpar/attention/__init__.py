"""Context (sequence) parallelism: exact attention over sequences that are split among ranks.

Arrays are NumPy's or CuPy's, of shape (batch, heads, tokens, dim), and hold this rank's tokens only. Keys and values
may have fewer heads (GQA or MQA): query head h uses key head `h // group`. Types are float32 and float64, and on a GPU
also float16 and bfloat16. All but linear attention take these options:

- `positions`: each token's place in the whole sequence, as from `shard_positions`.
- `causal`: a query attends to no key at a later position.
- `window`: a sliding window; a query attends only to the keys fewer than so many positions away.
- `documents`: an id for each token, as (tokens,) or (batch, tokens). A token attends within its document only, as
  in packed sequences. A negative id is padding, which is masked both as a query and as a key.
- `scale`: the factor of the scores, by default `dim ** -0.5`.
- `key_positions`, `key_documents`: for keys that are other tokens than the queries.

`lse` is (batch, heads, tokens): the natural log of each query's sum of exp(score), in at least float32. A fully
masked query has an output of 0 and an lse of -inf.
"""

from hpcpar.attention.cache import ShardedCache
from hpcpar.attention.layout import head_shares, shard_positions
from hpcpar.attention.linear import linear_attention, linear_attention_backward
from hpcpar.attention.local import local_attention, local_attention_backward, merge
from hpcpar.attention.ring import ring_attention, ring_attention_backward
from hpcpar.attention.tree import tree_attention
from hpcpar.attention.ulysses import ulysses_attention, ulysses_attention_backward

__all__ = [
    "ShardedCache",
    "head_shares",
    "linear_attention",
    "linear_attention_backward",
    "local_attention",
    "local_attention_backward",
    "merge",
    "ring_attention",
    "ring_attention_backward",
    "shard_positions",
    "tree_attention",
    "ulysses_attention",
    "ulysses_attention_backward",
]
