import numpy as np
import pytest

import hpcpar as hp

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("direction", [1, -1])
def test_ring(world, direction):
    """Rank 0's block is empty, and the others' are too long to be sent at once."""
    hops, seen, visitors = [(2 * rank + 1) % world.size for rank in range(world.size)], [], np.zeros(world.size, int)

    def work(origin, block, visitors):
        seen.append(origin)
        assert block.shape == (origin, 20_000) and (block == origin).all()
        visitors[world.rank] += 1

    block = np.full((world.rank, 20_000), world.rank, np.int32)
    hp.ring(world, [block], work, sums=[visitors], hops=hops[world.rank], direction=direction)
    upstream = [(world.rank - direction * step) % world.size for step in range(world.size)]
    assert seen == [origin for step, origin in enumerate(upstream) if step <= hops[origin]]
    assert visitors.tolist() == [
        direction * (r - world.rank) % world.size <= hops[world.rank] for r in range(world.size)
    ]


def test_tree_keeps_the_order(world):
    matrices = np.random.default_rng(0).integers(-9, 9, (world.size, 3, 3))
    product, count = hp.tree_reduce(world, [matrices[world.rank], np.ones(1)], lambda a, b: (a[0] @ b[0], a[1] + b[1]))
    np.testing.assert_array_equal(product, np.linalg.multi_dot([np.eye(3, dtype=int), *matrices]))
    assert count == world.size
