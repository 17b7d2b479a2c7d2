"""An exclusive prefix scan of arrays over ranks, with any associative merge (Hillis and Steele, 1986).

In the round of distance d = 1, 2, 4, ..., each rank sends the merge of the d ranks that end with itself to the rank d
above. What arrives goes in front of both that merge and the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hpcpar.comm.agreement import agreed
from hpcpar.comm.buffers import Buffer, BufferTransfer, check_arrays, signature_of
from hpcpar.comm.tree import Merge, merged
from hpcpar.comm.world import World
from hpcpar.core.arrays import Array


def exclusive(world: World, arrays: Sequence[Array], merge: Merge, direction: int = 1) -> tuple[Array, ...] | None:
    """`scan`, for arrays that are known to be alike. With a `direction` of -1 it runs from the highest rank down."""
    signature = signature_of(arrays)
    ranks = range(world.size)
    inclusive = Buffer.of(world, arrays)
    result = None
    for distance in (direction << n for n in range((world.size - 1).bit_length())):
        sends = [(peer, 0, inclusive) for peer in [world.rank + distance] if peer in ranks]
        receives = [(peer, 0, Buffer(world, signature)) for peer in [world.rank - distance] if peer in ranks]
        BufferTransfer(world, "Scan", sends, receives).exchange()
        for _, _, earlier in receives:
            if world.rank + 2 * distance in ranks:  # a copy, as `merge` may write into its arguments
                inclusive = merged(world, merge, Buffer.of(world, earlier.arrays), inclusive)
            result = earlier if result is None else merged(world, merge, earlier, result)
    return None if result is None else result.arrays


def scan(world: World, arrays: Sequence[Array], merge: Merge) -> tuple[Array, ...] | None:
    """The lower ranks' `arrays` merged in rank order, in ceil(log2(ranks)) rounds; None on rank 0. Collective.

    The arrays have the same shapes and types on all ranks. `merge(a, b)` takes two tuples like them, of which `a`
    stands for the lower ranks, and returns a third. It must be associative, and need not be commutative.

    >>> import hpcpar as hp, numpy as np
    >>> world = hp.init("cpu")
    >>> before = hp.scan(world, [np.array([2])], lambda a, b: [a[0] * b[0]])
    >>> before is None if world.rank == 0 else before[0].tolist() == [2**world.rank]
    True
    """

    def check() -> tuple[None, dict[str, Any]]:
        check_arrays(world, "arrays", arrays)
        return None, {"shapes": [array.shape for array in arrays], "types": [array.dtype.name for array in arrays]}

    agreed(world, "scan", check)
    return exclusive(world, arrays, merge)
