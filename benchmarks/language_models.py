"""Training and generating beside transformers and torch's parallelism; and the planner beside measurements."""

import csv
import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import HERE, Rows, best, ours, peak_megabytes

import hpcpar as hp
import llamas

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = HERE.parent / "docs/tsunami.md"
EVEN = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "num_key_value_heads": 4}
EVEN |= {"num_hidden_layers": 8, "vocab_size": 16_384, "pad_token_id": None}
"""torch's tensor parallelism needs heads that divide evenly, which SmolLM2's do not."""


def trainer_of(world: hp.World, model: str, **options: Any) -> Any:
    from hpcpar.io.models import pretrained
    from hpcpar.solvers.llm import Settings
    from hpcpar.solvers.llm.config import Config
    from hpcpar.solvers.llm.trainer import Trainer

    config = Config.read(folder := pretrained.locate(world, model, weights=True))
    return Trainer(world, config, config.weights(folder), Settings(steps=1, **options))


def parallelize(world: hp.World, model: Any, way: str, store: str) -> None:
    """By FSDP2 or by tensor parallelism with a vocabulary-parallel head, over gloo."""
    import torch
    from torch.distributed import fsdp, tensor
    from torch.distributed.tensor import parallel

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=world.rank, world_size=world.size)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (world.size,))
    if way == "shard":
        for module in [*model.model.layers, model]:
            fsdp.fully_shard(module, mesh=mesh)
        return
    plan: dict[str, Any] = {"lm_head": parallel.ColwiseParallel(use_local_output=False)}
    plan["model.embed_tokens"] = parallel.RowwiseParallel(input_layouts=tensor.Replicate())
    plan |= {f"model.layers.*.*.{name}_proj": parallel.ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"model.layers.*.*.{name}_proj": parallel.RowwiseParallel() for name in ("o", "down")}
    parallel.parallelize_module(model, mesh, plan)


def time_training(world: hp.World, model: str, way: str, store: str) -> dict[str, float]:
    """Steps of 2 x 256 tokens. Both must have the same first loss."""
    import contextlib

    import torch
    from torch.distributed.tensor import DTensor, parallel

    options: dict[str, Any] = {"shard": {"shard": True}, "tp": {"tp": world.size}}.get(way, {})
    trainer = trainer_of(world, model, batch=2, length=256, **options)
    theirs = llamas.load(model).train()
    if way:
        parallelize(world, theirs, way, store)
    rows = np.random.default_rng(0).integers(theirs.config.vocab_size, size=(2, 256))
    ids = torch.as_tensor(rows[world.rank : world.rank + 1] if way == "shard" else rows)
    groups = [[p for p in theirs.parameters() if isinstance(p, DTensor) == kind] for kind in (False, True)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], 1e-5, fused=True)

    def step_of_torch() -> float:
        optimizer.zero_grad()
        with parallel.loss_parallel() if way == "tp" else contextlib.nullcontext():
            logits = theirs(ids[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
            loss.backward()
        optimizer.step()
        return float(loss.item())

    np.testing.assert_allclose(trainer.step(rows), world.sum(step_of_torch()) / world.size, rtol=1e-4)
    return best(world, {"ours": lambda: trainer.step(rows), "theirs": step_of_torch}, 1, 2)


def training() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        even = str(llamas.write_model(Path(folder, "even"), **EVEN))
        for ranks, model, way, work, peer in [
            (1, MODEL, "", "training SmolLM2-135M, one core", "transformers"),
            (2, MODEL, "shard", "the same with `--shard`, 2 ranks", "torch's FSDP2"),
            (2, even, "tp", "a Llama of 75 M with `--tp 2`", "torch's tensor parallelism"),
        ]:
            mine, theirs = (2 * 255 / s for s in ours(ranks, time_training, model, way, f"{folder}/{way}").values())
            yield work, f"{mine:.0f} tokens/s", f"{peer}: {theirs:.0f} tokens/s", f"{mine / theirs:.2f}x"


def measure_state(world: hp.World, small: str, options: dict[str, Any]) -> float:
    """The growth of the peak in two steps of so few tokens that activations do not count."""
    for model in small, MODEL:  # the first loads the kernels
        before = peak_megabytes(world)
        trainer = trainer_of(world, model, batch=4, length=4, **options)
        for _ in range(2):
            trainer.step(np.ones((4, 4), int))
    return peak_megabytes(world) - before


def memory() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        llamas.write_model(folder, head_dim=64)
        one = ours(1, measure_state, folder, {})
        for ranks, words, options in (
            (4, "--shard", {"shard": True}),
            (3, "--pp 3", {"pp": 3}),
            (3, "--tp 3", {"tp": 3}),
        ):
            several = ours(ranks, measure_state, folder, options)
            work = f"SmolLM2's parameters, gradients and moments at their peak, `{words}` on {ranks} ranks"
            yield work, f"{several:,.0f} MB a rank", f"one rank: {one:,.0f} MB", f"{several / one:.2f}x"


def make_plans(world: hp.World, ranks: int, budget: str, job: dict[str, Any]) -> list[Any]:
    from hpcpar.solvers.llm import Settings, plan

    plans = plan(MODEL, Settings(steps=3, **job), ranks, budget, world=world)
    return [(dataclasses.asdict(p.settings), p.options, p.seconds, p.memory) for p in plans]


def run_plan(world: hp.World, folder: str, settings: dict[str, Any]) -> tuple[float, float]:
    """The shortest step, and the whole run's peak bytes."""
    from hpcpar.solvers.llm import Settings, train

    train(MODEL, TEXT, folder, Settings(**settings), world=world, overwrite=True)
    with Path(folder, "metrics.csv").open() as file:
        ends = [float(row["seconds"]) for row in csv.DictReader(file)]
    return float(np.diff(ends).min()), peak_megabytes(world) * 2**20


def planner() -> Rows:
    for budget, job in ("8GB", {"batch": 4, "length": 128}), ("2.3GB", {"batch": 2, "length": 512}):
        plans = ours(1, make_plans, 2, budget, job)
        with tempfile.TemporaryDirectory(dir=HERE.parent) as folder:
            measured = [ours(2, run_plan, folder, settings) for settings, *_ in plans]
        fastest = min(seconds for seconds, _ in measured)
        for (_, options, seconds, size), (took, peak) in zip(plans, measured, strict=True):
            yield (
                f"{job['batch']} x {job['length']} in {budget}: `{options}`",
                f"planned: {seconds:.2f} s, {size / 1e9:.2f} GB",
                f"measured: {took:.2f} s, {peak / 1e9:.2f} GB",
                f"{took / fastest:.2f}x the best time; memory {size / peak - 1:+.0%}",
            )


def time_generating(world: hp.World, tokens: int) -> dict[str, float]:
    import torch
    import transformers

    from hpcpar.solvers.llm.generation import Generator

    prompt = "When the sea draws back from the beach after an earthquake, you should"
    generator = Generator(world, MODEL, [prompt], tokens)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(prompt).input_ids
    wide = llamas.load(MODEL)
    narrow = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
    found = generator.run([0], lambda _: None)[0].tokens
    assert len(found) == tokens and found == llamas.greedy(wide, ids, tokens)
    works = {
        "ours": lambda: generator.run([0], lambda _: None),
        "float32": lambda: llamas.greedy(wide, ids, tokens),
        "bfloat16": lambda: narrow.generate(torch.tensor([ids]), min_new_tokens=tokens, max_new_tokens=tokens),
    }
    return best(world, works, 1, 2)


def generating() -> Rows:
    rates = {name: 40 / seconds for name, seconds in ours(1, time_generating, 40).items()}
    mine = rates.pop("ours")
    for dtype, theirs in rates.items():
        beside = f"transformers in {dtype}: {theirs:.1f} tokens/s"
        yield "generating with SmolLM2-135M, one core", f"{mine:.1f} tokens/s", beside, f"{mine / theirs:.2f}x"


BENCHMARKS = {"training": training, "training-memory": memory, "plan": planner, "generating": generating}
