"""`hp.scan`, and linear attention on it, against sums over the whole sequence."""

import functools

import numpy as np
import pytest

import hpcpar as hp
from hpcpar import attention

pytestmark = pytest.mark.mpi


def test_a_scan_keeps_the_order_of_the_ranks(world):
    matrices = np.random.default_rng(0).integers(-3, 4, (world.size, 3, 3))

    def merge(a, b):
        a[0][...] = a[0] @ b[0]
        return a

    found = hp.scan(world, [matrices[world.rank]], merge)
    if world.rank == 0:
        assert found is None
    else:
        np.testing.assert_array_equal(found[0], functools.reduce(np.matmul, matrices[: world.rank]))


@pytest.mark.parametrize("decay", [None, [0, 0.5, 0.99, 1]])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 2e-6)])
def test_linear_attention(world, decay, dtype, tolerance):
    """Rank 1 has no tokens, and others have several chunks."""
    edges = np.cumsum([0, *([150, 0, 1, 64, 7] * world.size)[: world.size]])
    rng = np.random.default_rng(0)
    q, k, v, dout = (rng.standard_normal((2, h, edges[-1], d)) for h, d in [(4, 5), (2, 5), (2, 3), (4, 3)])
    distance = np.subtract.outer(*[np.arange(edges[-1])] * 2)
    mask = np.tril(np.array(decay or [1.0] * 4)[:, None, None] ** abs(distance))
    each_k, each_v = k.repeat(2, 1), v.repeat(2, 1)
    scores = q @ each_k.mT * mask
    dscores = dout @ each_v.mT * mask
    expected = [
        scores @ each_v,
        dscores @ each_k,
        *(g[:, ::2] + g[:, 1::2] for g in (dscores.mT @ q, scores.mT @ dout)),
    ]

    mine = slice(*edges[world.rank : world.rank + 2])
    q, k, v, dout = (array[:, :, mine].astype(dtype) for array in (q, k, v, dout))
    out = attention.linear_attention(world, q, k, v, decay)
    for found, whole in zip(
        [out, *attention.linear_attention_backward(world, dout, q, k, v, decay)], expected, strict=True
    ):
        assert found.dtype == dtype
        np.testing.assert_allclose(found, whole[:, :, mine], rtol=0, atol=tolerance * abs(whole).max())


@pytest.mark.parametrize("decay", [0.5, [1.5], [np.nan], ["a"]])
def test_a_bad_decay(world, decay):
    with pytest.raises(hp.InputError, match="decay must have a number from 0 to 1"):
        attention.linear_attention(world, *np.ones((3, 1, 1, 2, 2)), decay)
