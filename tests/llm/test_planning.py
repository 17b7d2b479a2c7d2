"""The planner. Benchmarks hold its times, and its memory with the runtime's, against measurements."""

import json
import tracemalloc

import numpy as np
import pytest

import hpcpar as hp
import llamas
from hpcpar.solvers.llm import Settings, estimates, plan, planning, rates, train
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.placements import placements
from hpcpar.solvers.llm.trainer import Trainer

LARGE = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 8192, "intermediate_size": 28_672}
LARGE |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
JOB = Settings(steps=1, batch=64, length=2048)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A model of 70 billion parameters with no weights, on a device of fixed speed."""
    products = rates.Linear(np.full(3, 1e-12), np.full(3, 5e-15))
    speeds = rates.Rates(products, products, np.array([1e-14, 3e-14, 0]), 1e-11, 1e-12)
    monkeypatch.setattr(rates, "measure", lambda *_: speeds)
    (tmp_path / "config.json").write_text(json.dumps(LARGE))
    return tmp_path


@pytest.mark.parametrize("ranks", [2, 3, 7, 13])
def test_the_placements_cover_each_parameter_once(ranks):
    sizes = {"vocab_size": 50, "hidden_size": 12, "intermediate_size": 5, "num_hidden_layers": 1, "head_dim": 2}
    config = Config.model_validate(
        LARGE | sizes | {"model_type": "qwen2", "num_attention_heads": 9, "num_key_value_heads": 3}
    )
    for block in range(3):
        placed = [placements(config, block, rank, ranks, lora=2) for rank in range(ranks)]
        for name, first in placed[0].items():
            covered = np.zeros(first.shape)
            for part in {of[name] for of in placed}:
                covered[part.index] += 1
            assert (covered == 1).all(), name


def test_plans_fit_and_come_in_order(world, large):
    plans = plan(large, JOB, 32, "80GB", bandwidth="25GB/s", world=world)
    assert [p.seconds for p in plans] == sorted(p.seconds for p in plans)
    for p in plans:
        assert p.settings.dp * p.settings.pp * p.settings.cp * p.settings.tp == 32
        assert 16 * 70e9 / 32 < p.memory <= 80e9
    assert plan(large, JOB, 32, "50GB", bandwidth="25GB/s", world=world)[0].seconds >= plans[0].seconds


def test_what_would_fit(world, large):
    with pytest.raises(hp.InputError, match="It would fit with --lora 16, or on 16 ranks"):
        plan(large, JOB, 8, "80GB", world=world)
    with pytest.raises(hp.InputError, match="a size with its unit"):
        plan(large, JOB, 8, "80", world=world)


def test_train_refuses_before_it_reads_the_data_or_the_weights(world, large):
    with pytest.raises(hp.InputError, match=r"needs about 1,\d+\.\d+ GB on a rank.* ranks"):
        train(large, large / "absent", large / "out", JOB, world=world)
    with pytest.raises(hp.InputError, match=r"With .*--recompute it needs"):
        train(large, large / "absent", large / "out", Settings(**vars(JOB) | {"memory": "1150GB"}), world=world)


@pytest.mark.parametrize("options", [{}, {"lora": 4}, {"recompute": True}, {"schedule": "zb-v", "microbatches": 2}])
def test_the_estimate_is_that_of_the_arrays(world, tmp_path, monkeypatch, options):
    sizes = {"hidden_size": 128, "intermediate_size": 320, "vocab_size": 2000, "head_dim": 32, "num_hidden_layers": 6}
    config = Config.read(llamas.write_model(tmp_path, "qwen3", **sizes))
    settings = Settings(steps=1, batch=4, length=129, **options)
    rows = np.random.default_rng(0).integers(2000, size=(4, 129))
    Trainer(world, config, config.weights(tmp_path), settings).step(rows)  # which compiles
    tracemalloc.start()
    try:
        Trainer(world, config, config.weights(tmp_path), settings).step(rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    monkeypatch.setitem(estimates._RUNTIME, "cpu", 0)
    assert estimates.Estimate(estimates.Model(config, 1, settings.lora), settings, 1, "cpu").memory() == pytest.approx(
        peak, rel=0.1
    )


def speeds_on_a_slow_network():
    products = rates.Linear(np.full(3, 1e-10), np.array([2e-11, 3e-11, 1e-11]))
    return rates.Rates(products, products, np.array([1e-10, 3e-10, 0]), 1e-9, 1e-10), 1e-9


@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize(("ranks", "layers", "batch"), [(4, 9, 7), (6, 6, 16)])
def test_the_bounds_that_prune_the_search_hold(ranks, layers, batch, lora):
    sizes = {"hidden_size": 512, "intermediate_size": 1000, "vocab_size": 9000, "tie_word_embeddings": True}
    config = Config.model_validate(LARGE | sizes | {"num_hidden_layers": layers})
    job = Settings(steps=1, batch=batch, length=300, lora=lora)
    speeds = speeds_on_a_slow_network()
    for estimate in planning._estimates(config, job, ranks, "cpu", np.inf):
        assert estimate.least_memory() <= estimate.memory(), estimate.settings
        assert estimate.least_seconds(*speeds) <= estimate.seconds(*speeds) * (1 + 1e-12), estimate.settings


@pytest.mark.parametrize("options", [{"shard": True}, {"recompute": True}, {"shard": True, "recompute": True}])
def test_a_few_microbatches_show_the_memory_of_many(monkeypatch, options):
    settings = Settings(steps=1, batch=22, length=300, microbatches=11, **options)
    estimate = estimates.Estimate(estimates.Model(Config.model_validate(LARGE), 1, None), settings, 2, "cpu")
    found = estimate.memory()
    monkeypatch.setattr(estimates, "_STEADY", 11)
    assert found == pytest.approx(estimate.memory())


def test_few_of_the_candidates_for_a_large_job_are_simulated(world, large, monkeypatch):
    looked_at = []
    memory = estimates.Estimate.memory
    monkeypatch.setattr(estimates.Estimate, "memory", lambda self: looked_at.append(self) or memory(self))
    assert len(plan(large, Settings(steps=1, batch=256, length=4096), 256, "80GB", world=world)) == 10
    assert len(looked_at) < 100  # of several thousand
