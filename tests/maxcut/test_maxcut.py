"""Ground states against exhaustive search, and graphs as people save them."""

import itertools
import json

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import hpcpar as hp
from hpcpar.io import graphs
from hpcpar.solvers.maxcut import Settings, solve
from hpcpar.solvers.maxcut.replicas import Replicas
from launching import HPCPAR, run

SQUARE = np.array([[0, 1, 0, -2.5], [1, 0, 3, 0], [0, 3, 0, 0], [-2.5, 0, 0, 0]])


def energies(upper, fields):
    spins = np.array(list(itertools.product((1, -1), repeat=len(fields))))
    return np.einsum("ni,ij,nj->n", spins, upper, spins) + spins @ fields


@pytest.mark.parametrize("tempering", [False, True])
@pytest.mark.parametrize("unit", [1, 1e-9, 50_000])
def test_against_every_state(world, tempering, unit):
    rng = np.random.default_rng(1)
    upper, fields = unit * np.triu(rng.integers(-9, 10, (15, 15)), 1), unit * rng.integers(-5, 6, 15)
    found = solve(
        scipy.sparse.coo_array(upper), Settings(sweeps=100, replicas=1, tempering=tempering), fields=fields, world=world
    )
    assert found.energy == pytest.approx(energies(upper, fields).min(), rel=1e-12, abs=0)
    assert found.cut == pytest.approx(upper[found.partition[:, None] != found.partition].sum(), rel=1e-12, abs=0)


def test_tempering_keeps_boltzmanns_distribution(world):
    fields = np.array([0.5, 0, -1, 0.3])
    replicas, seen = Replicas(world, scipy.sparse.csr_array(SQUARE), fields, 64, 0), []
    for _ in range(1500):
        replicas.sweep(replicas.temperatures(replicas.levels), np.ones(3))
        replicas.swap(found := replicas.measure())
        seen.append(found[np.argsort(replicas.levels)])
    levels = energies(np.triu(SQUARE), fields)
    weights = np.exp(-levels / replicas.temperatures(np.linspace(0, 1, 64))[:, None])
    np.testing.assert_allclose(np.mean(seen[300:], axis=0), weights @ levels / weights.sum(axis=1), atol=0.35)
    assert not np.array_equal(replicas.levels, np.sort(replicas.levels))


@pytest.mark.parametrize(("name", "least"), [("G1", 11624), ("G14", 3050)])
def test_gset(world, data, name, least):
    assert solve(graphs.read(data / f"gset/{name}.txt"), Settings(sweeps=2000, replicas=64), world=world).cut >= least


@pytest.mark.parametrize(("ranks", "tempering"), [(3, False), (5, True)])
def test_the_same_partition_on_any_ranks_and_after_a_stop(world, tmp_path, ranks, tempering):
    matrix = scipy.sparse.triu(scipy.sparse.random_array((400, 400), density=0.03, rng=0), 1)
    scipy.io.mmwrite(path := tmp_path / "graph.mtx", matrix)
    whole = solve(matrix, Settings(sweeps=100, tempering=tempering, seed=5), world=world)
    words = path, "--sweeps", 100, "--seed", 5, *["--tempering"] * tempering, "--device", "cpu", "--out", tmp_path
    run(2, HPCPAR, "maxcut", *words, "--max-wall", "0.1s", status=75)
    run(ranks, HPCPAR, "maxcut", *words)
    np.testing.assert_equal(sides := np.loadtxt(tmp_path / "partition.txt"), whole.partition)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["cut"] == pytest.approx(matrix.data[sides[matrix.row] != sides[matrix.col]].sum(), rel=1e-14)
    assert summary["sweeps"] == 100


def test_a_search_by_the_clock_and_a_graph_without_edges(world):
    assert solve(SQUARE, Settings(seconds=0.05), world=world).cut == 4
    assert solve(np.zeros((1, 1)), Settings(sweeps=1), world=world).cut == 0
    with pytest.raises(hp.InputError, match="symmetric"):
        solve([[0, 1], [2, 0]], world=world)


@pytest.mark.parametrize(
    "text",
    [
        "4 3\n1 2 1\n2 3 3\n1 4 -2.5\n",
        "4 5 J\r\n1 2 1\r\n\r\n2 3 1\r\n3 2 2\r\n3 3 9\r\n4 1 -2.5",
        "# a comment\n0 1 1\n1 2 3\n0 3 -2.5\n",
        "\ufeffMy graph\nSource;Target;Weight\n1;2;1\n2;3;3\n;;\n1;4;-2,5\n",
        "%%MatrixMarket matrix coordinate real symmetric\n% 1 2\n4 4 3\n2 1 1\n3 2 3\n4 1 -2.5\n",
        ",u,v,J\n0,1,2,1\n1,2,3,3\n2,1,4,-2.5\n",
        "value,source,target\n1,1,2\n3,2,3\n-2.5,1,4\n",
        "\n%%MatrixMarket matrix coordinate real general\n4 4 6\n2 1 1\n3 2 3\n4 1 -2.5\n1 2 1\n2 3 3\n1 4 -2.5\n",
    ],
)
def test_formats(tmp_path, text):
    (tmp_path / "graph").write_bytes(text.encode())
    np.testing.assert_equal(graphs.read(tmp_path / "graph").toarray(), SQUARE)


@pytest.mark.parametrize(
    ("text", "shape", "edges"),
    [
        ("9 2\n1 2\n2 3\n", 9, 2),
        ("1 2\n2 3\n3 1\n", 3, 3),
        ("5 0\n", 5, 0),
        ("from to\n9 2\n1 2\n2 3\n", 9, 3),
        (",source,target\n0,1,2\n1,2,3\n2,3,4\n3,4,1\n", 4, 4),
        ('"","from","to"\n"1",1,2\n"2",2,3\n', 3, 2),
        ("id,a,b\n1,1,2\n2,2,3\n", 3, 2),
        ("source,target,type\n1,2,Undirected\n2,3,Undirected\n", 3, 2),
        ("0 1 {}\n1 2 {}\n", 3, 2),
        ("%MatrixMarket matrix coordinate pattern symmetric\n7 7 1\n2 1\n", 7, 1),
    ],
)
def test_without_weights(tmp_path, text, shape, edges):
    (tmp_path / "graph").write_text(text)
    assert ((found := graphs.read(tmp_path / "graph")).shape[0], found.sum() / 2) == (shape, edges)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4 1000000000000\n1 2 1\n", "line 1: it announces 1000000000000 edges, and 1 follow"),
        ("1000000000000 1\n1 2 1\n", "line 1: 1e.12 vertices"),
        ("4 2\n1 2 1\n\n1 5 1\n", "line 4: '1 5 1' needs vertices from 1 to 4"),
        ("4 2\n1 2 1\n0 3 1\n", "line 3"),
        ("4 2\n1 2 nan\n1 3 1\n", "line 2"),
        ("4 2\n1 2 1\n1 3\n", "line 3: 2 values"),
        ("1 2 1\n1 99999999999 1\n", "line 2"),
        ("1 2 1\n1.5 2 1\n", "line 2"),
        ("%%MatrixMarket matrix array real general\n2 2\n1\n", "real coordinate"),
        ("%%MatrixMarket matrix coordinate real general\n2 3 1\n1 2 1\n", "square"),
        ("", "lists no edges"),
        ("800 4694\n", "announces 4694 edges, and 0 follow"),
        ("l 2 1\n2 3 1\n", "line 1: 'l 2 1' is no edge"),
        ("source,target,year\n1,2,2001\n", "is the column 'year' the weight"),
    ],
)
def test_damaged_files(tmp_path, text, message):
    (tmp_path / "graph").write_text(text)
    with pytest.raises(hp.InputError, match=message):
        graphs.read(tmp_path / "graph")
