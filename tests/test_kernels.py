import math
import re
import sys
from typing import NamedTuple

import numba
import numpy as np
import pytest

import hpcpar as hp
from hpcpar.device.tuning import Trial
from launching import run, script
from reference import field_of, noise

SCALE = 0.3


class Constants(NamedTuple):
    rate: float
    count: int


def soften(x, amount=0.25):
    return x / (1 + amount * x**2)


@numba.njit
def halve(x):
    return x / 2


@hp.kernel
def mixture(i, j, v, u, table, r, constants):
    total = 0
    for d in range(-1, 2):
        total += 0.1 * u[i, j + d]
    total *= constants.rate * constants.count
    if 0 < u[i, j] < j:
        total -= max(u[i - 1, j], 0, SCALE) * math.pi
    v[i, j] = soften(total) + halve(j * r) + math.sqrt(i) + table[j] * (1 / 3) + float(i) ** -2


def mixture_in_numpy(u, table, r, constants, real):
    i, j = (index.astype(real) for index in np.ogrid[1 : u.shape[0] - 1, 1 : u.shape[1] - 1])
    total = (0.1 * u[1:-1, :-2] + 0.1 * u[1:-1, 1:-1] + 0.1 * u[1:-1, 2:]) * (real(constants.rate) * constants.count)
    lower = total - np.maximum(u[:-2, 1:-1], SCALE) * math.pi
    total = np.where((u[1:-1, 1:-1] > 0) & (u[1:-1, 1:-1] < j), lower, total)
    return soften(total) + j * r / 2 + np.sqrt(i) + table[1:-1].astype(real) * (1 / 3) + 1 / (i * i)


@pytest.mark.parametrize(("real", "threads"), [(np.float32, 1), (np.float64, 1), (np.float32, 3)])
def test_a_kernel_has_the_bits_of_numpy_in_the_fields_precision(real, threads):
    grid = hp.Grid(hp.init("cpu", threads=threads), (61, 1203), periodic=True)
    u, v = field_of(grid, noise(grid.shape, real)), grid.field(real)
    args = noise(1205, seed=1), 0.7, Constants(1.1, 3)
    grid.apply(mixture, v, u, *args, exchange=[u])
    np.testing.assert_array_equal(v.owned, mixture_in_numpy(u.data, *args, real), strict=True)


def test_results_do_not_depend_on_where_blocks_end(world):
    @hp.kernel
    def chain(i, v, u):
        v[i] = u[i] * u[i] * 0.37 + u[i] / 3 * 1.1 + math.exp(u[i]) * u[i]

    whole, results = noise(3000, np.float32), []
    for cuts in ([], [1, 18, 1021, 2990]):
        pieces = []
        for piece in np.split(whole, cuts):
            grid = hp.Grid(world, len(piece))
            grid.apply(chain, v := grid.field(np.float32), field_of(grid, piece))
            pieces.append(v.owned)
        results.append(np.concatenate(pieces))
    np.testing.assert_array_equal(*results)


def test_a_stencil_over_many_components_is_vectorized(tmp_path):
    text = """
        @hp.kernel
        def many(i, j, v, u):
            for c in range(12):
                v[c, i, j] = u[c, i - 1, j] * u[11 - c, i, j - 1] + 1.5

        grid = hp.Grid(hp.init("cpu"), (9, 9))
        grid.apply(many, grid.field(np.float32, 12), grid.field(np.float32, 12))
        (compiled,) = many.compiled.values()
        print(compiled.inspect_llvm(compiled.signatures[0]))
    """
    code = run(0, *script(tmp_path, text), env={"HPCPAR_CACHE": str(tmp_path)}).stdout
    assert re.search(r"fmul <(vscale x )?\d+ x float>", code)
    assert "masked.gather" not in code


@pytest.mark.parametrize("faster", [False, True])
def test_a_trial_tries_both_ways_and_keeps_the_faster(faster):
    trial = Trial()
    trial.record(1e-12)  # the first launch does not count, however quick
    while not trial.is_over:
        trial.record(1.0 if trial.prefetches == faster else 1.1)
    assert trial.prefetches == faster


def test_prefetching_changes_no_bit(world):
    grid = hp.Grid(world, (300, 700))
    u, s = grid.random(0), grid.field(components=2)
    for _ in range(10):
        s.data = 0
        grid.apply(difference, s, u)
        np.testing.assert_array_equal(s.owned[0], u.data[2:, 1:-1] - u.data[:-2, 1:-1])


@hp.kernel
def difference(i, j, s, u):
    s[0, i, j], s[1, i, j] = u[i + 1, j] - u[i - 1, j], u[i, j + 1] * u[i, j - 1]


@hp.kernel
def average(i, j, t, s):
    t[i, j] = s[0, i, j] + s[1, i + 1, j + 1]


@hp.kernel
def combine(i, j, v, t, s, r):
    v[i, j] = t[i - 1, j - 1] - r * t[i, j] + s[1, i - 1, j + 1]


@pytest.mark.parametrize(("threads", "debug"), [(1, "0"), (3, "0"), (1, "1")])
def test_fused_kernels_equal_separate_passes(threads, debug, monkeypatch):
    monkeypatch.setenv("HPCPAR_DEBUG", debug)
    grid = hp.Grid(hp.init("cpu", threads=threads), (37, 1100), periodic=True, halo=2)
    u, v = field_of(grid, whole := noise(grid.shape)), grid.field()
    s, t = grid.scratch(components=2), grid.scratch()
    grid.exchange(u)
    grid.fuse((difference, (s, u), 1), (average, (t, s), (1, 0)), (combine, (v, t, s, 0.3), 0))

    def at(array, i, j):
        return np.roll(array, (-i, -j), (0, 1))

    s0, s1 = at(whole, 1, 0) - at(whole, -1, 0), at(whole, 0, 1) * at(whole, 0, -1)
    t = s0 + at(s1, 1, 1)
    np.testing.assert_array_equal(v.owned, at(t, -1, -1) - 0.3 * t + at(s1, -1, 1))


@pytest.mark.parametrize("threads", [1, 3])
def test_three_steps_in_one_sweep_equal_three_sweeps(threads):
    @hp.kernel
    def step(i, j, k, v, u):
        v[i, j, k] = u[i - 1, j + 1, k] - 0.5 * u[i + 1, j, k - 1] + u[i, j - 1, k + 1]

    grid = hp.Grid(hp.init("cpu", threads=threads), (7, 70, 530), periodic=True, halo=3)
    u, v, s, t = field_of(grid, whole := noise(grid.shape)), grid.field(), grid.scratch(), grid.scratch()
    grid.exchange(u)
    grid.fuse((step, (s, u), 2), (step, (t, s), 1), (step, (v, t), 0))
    for _ in range(3):
        a, b, c = (np.roll(whole, shift, (0, 1, 2)) for shift in [(1, -1, 0), (-1, 0, 1), (0, 1, -1)])
        whole = a - 0.5 * b + c
    np.testing.assert_array_equal(v.owned, whole)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_rounds_once_in_vectors_and_remainders(world, dtype):
    @hp.kernel(fma=True)
    def sums(i, out, x):
        a, b, c = x[0, i], x[1, 2 * i - i], x[2, i]
        total = c
        total += a * b
        out[0, i], out[1, i], out[2, i], out[3, i] = total, a * b - c, c - a * b, a * b - b * a
        out[4, i] = hp.select(a > b, 3 * a + 1, 2.0)

    grid = hp.Grid(world, 101)
    x, out = grid.field(dtype, 3), grid.field(dtype, 5)
    x.owned = noise(x.shape)
    grid.apply(sums, out, x)
    exact = [
        [hp.fma(a, b, c), hp.fma(a, b, -c), hp.fma(-a, b, c), 0, hp.fma(dtype(3), a, dtype(1)) if a > b else 2]
        for a, b, c in x.owned.T
    ]
    np.testing.assert_array_equal(out.owned.T, exact)
    assert (out.owned[0] != x.owned[0] * x.owned[1] + x.owned[2]).any()


@pytest.mark.parametrize("reach", [-2, 2])
def test_the_debug_switch_finds_a_halo_that_is_too_thin(world, monkeypatch, reach):
    @hp.kernel
    def far(i, j, v, u, reach):
        v[i, j] = u[i, j + reach]

    monkeypatch.setenv("HPCPAR_DEBUG", "1")
    grid = hp.Grid(world, (5, 5))
    grid.apply(far, grid.field(), grid.field(), reach // 2)
    with pytest.raises(IndexError, match=r"u\[i, j \+ reach\] is out of bounds \(.*test_kernels.py, line \d+"):
        grid.apply(far, grid.field(), grid.field(), reach)


def test_misuse_is_explained(world):
    grid = hp.Grid(world, (5, 5))
    with pytest.raises(TypeError, match=r"@hp\.kernel"):
        grid.apply(soften, grid.field())
    with pytest.raises(TypeError, match="2 indices and then the 1 arguments"):
        grid.apply(difference, grid.field())
    with pytest.raises(hp.InputError, match="redistribute"):
        grid.apply(average, grid.field(), hp.Grid(world, (5, 6)).field())
    with pytest.raises(hp.InputError, match="transpose"):
        grid.wrap(np.zeros((7, 7), order="F"))


CACHED = """
def helper(x):
    return x * {factor}

@hp.kernel
def scale(i, u):
    u[i] = helper(u[i] + 1)

world = hp.init("cpu")
grid = hp.Grid(world.split(world.rank), 5)
for dtype in np.roll(["f8", "i4", "c16"], world.rank):
    grid.apply(scale, u := grid.field(dtype))
    assert (u.owned == {factor}).all()
world.print(world.sum(sum(sum(c.stats.cache_misses.values()) for c in scale.compiled.values())))
"""


@pytest.mark.slow
def test_the_cache_survives_races_damage_and_edits(tmp_path):
    cache = tmp_path / "cache"

    def compilations(ranks, factor, folder=cache):
        return int(
            run(ranks, *script(tmp_path, CACHED.format(factor=factor)), env={"HPCPAR_CACHE": str(folder)}).stdout
        )

    assert compilations(3, 2) == 3  # one for each type, although each of three ranks needs all three
    assert compilations(3, 2) == 0
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert compilations(1, 2) == 3
    assert compilations(1, 5) == 3  # only the helper changed
    assert compilations(2, 5, entry / "unwritable") == 6


def test_a_kernel_on_the_command_line():
    text = "import hpcpar as hp\n@hp.kernel\ndef f(i, u): u[i] = i / 2\ng = hp.Grid(hp.init('cpu'), 3)\n"
    assert run(0, sys.executable, "-c", text + "g.apply(f, u := g.field('f4')); print(u.sum())").stdout == "3.0\n"


def test_threads_pass_on_exceptions_and_take_any_argument():
    @hp.kernel
    def rate(i, j, u, constants, extent):  # named as an attribute that it reads
        if i == 290 and constants.count:
            raise ValueError("too far")
        u[i, j] = constants.rate + extent[1][1]

    grid = hp.Grid(hp.init("cpu", threads=3), (300, 300))
    grid.apply(rate, u := grid.field(), Constants(2.0, 0), grid.extent)
    assert u.sum() == 3 * 300 * 300
    with pytest.raises(ValueError, match="too far"):
        grid.apply(rate, u, Constants(2.0, 1), grid.extent)


@pytest.mark.slow
def test_the_cache_sees_enums_ufuncs_and_modules_with_standard_names(tmp_path):
    text = """
        import enum, numba, wave
        Kind = enum.IntEnum("Kind", {{"A": {}}})
        triple = numba.vectorize(lambda x: x * {})

        @hp.kernel
        def f(i, u):
            u[i] = Kind.A + triple(10) + wave.HEIGHT

        grid = hp.Grid(hp.init("cpu"), 1)
        grid.apply(f, u := grid.field())
        print(u.sum())
    """
    for a, b, height in [(1, 1, 100), (2, 1, 100), (2, 2, 100), (2, 2, 2000)]:
        (tmp_path / "wave.py").write_text(f"HEIGHT = {height}")
        assert float(run(0, *script(tmp_path, text.format(a, b))).stdout) == a + 10 * b + height


ROWS = 2


@hp.kernel
def tally(n, counts, total, points, errors):
    copy = hp.local_array((ROWS, 3), np.float64)
    for axis in range(3):
        copy[n % ROWS, axis] = points[n, axis]
    x, y = copy[n % ROWS, n % 3], copy[n % ROWS, (n + 1) % 3]
    errors[n] = hp.fma(x, y, -(x * y))
    hp.atomic_add(counts, (n % 2, int(x > 0)), 1)
    hp.atomic_add(total, 0, math.floor(8 * y))


@pytest.mark.parametrize("threads", [1, 3])
def test_kernels_over_items(threads):
    world, points = hp.init("cpu", threads=threads), np.random.default_rng(0).normal(size=(2001, 3))
    found, expected = ([np.zeros((2, 2), np.int64), np.zeros(1), points, np.zeros(len(points))] for _ in range(2))
    world.apply(tally, 0, *found)
    world.apply(tally, len(points), *found, cost=1e6)
    for n in range(len(points)):
        tally(n, *expected)
    np.testing.assert_equal(found, expected)
    assert found[0].sum() == len(points)
    assert np.count_nonzero(found[3]) > 1900


def test_a_compiled_function_may_make_arrays():
    @hp.compiled
    def running(values):
        sums = np.zeros(len(values) + 1)
        for n in range(len(values)):
            sums[n + 1] = hp.fma(2.0, values[n], sums[n])
        return sums

    np.testing.assert_equal(running(np.arange(4.0)), [0, 0, 2, 6, 12])


def test_a_helper_may_not_return_an_array():
    def rest(a):
        return a[1:], 1

    @hp.compiled
    def second(a):
        return rest(a)[0][0]

    with pytest.raises(Exception, match="rest returns an array"):
        second(np.ones(3))
