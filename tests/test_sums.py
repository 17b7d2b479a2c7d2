import math
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import hpcpar as hp
from reference import field_of, noise

finite = st.floats(allow_nan=False, allow_infinity=False)


@given(st.lists(finite, min_size=1, max_size=40), st.lists(finite, max_size=10), st.integers(1, 90))
def test_any_floats_sum_to_the_nearest_float(world, values, cancelling, repeats):
    terms = (cancelling + values) * repeats + [-x for x in cancelling] * repeats
    exact = sum(map(Fraction, values)) * repeats
    try:
        expected = float(exact)
    except OverflowError:
        expected = math.inf if exact > 0 else -math.inf
    assert field_of(hp.Grid(world, len(terms)), np.array(terms)).sum() == expected


@given(st.integers(-1074, 1010), st.integers(0, 200))
def test_terms_of_like_size_at_any_scale(world, exponent, spread):
    whole = np.ldexp(noise(3000, seed=spread), exponent - np.arange(3000) % (spread + 1))
    assert field_of(hp.Grid(world, 3000), whole).sum() == math.fsum(whole)


def test_threads_do_not_change_the_sum():
    whole = noise((1100, 900)) ** 9
    for threads in (1, 2, 3):
        field = field_of(hp.Grid(hp.init("cpu", threads=threads), whole.shape), whole)
        assert field.sum() == math.fsum(whole.flat)
        assert field.dot(field) == math.fsum((whole * whole).flat)
