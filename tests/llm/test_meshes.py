"""Each axis of parallelism alone and all together, against transformers, peft and torch's AdamW."""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import llamas
from launching import HPCPAR, run

pytestmark = pytest.mark.slow

ODD = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 37}
MODELS = {
    "llama": ODD | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "qwen2": ODD | {"num_key_value_heads": 3},
    "qwen3": ODD | {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True},
}
CASE = {"batch": 3, "length": 38, "lr": 3e-3}


def launch(ranks, folder, rounds):
    (folder / "jobs.json").write_text(json.dumps(rounds, default=str))
    return run(ranks, sys.executable, Path(__file__).with_name("on_meshes.py"), folder / "jobs.json")


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def labeled(model, records):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return [llamas.labeled(tokenizer, record) for record in records]


def check(model, out, records, held_out, steps, lora=None):
    """The losses, the last validation loss, and the weights that were saved."""
    theirs = llamas.with_lora(llamas.load(model), lora, 2 * lora) if lora else llamas.load(model)
    expected = llamas.torch_chat_losses(theirs, labeled(model, records), steps, *CASE.values())
    np.testing.assert_allclose(summary(out)["losses"], expected, atol=1e-4)
    examples = labeled(model, held_out)
    saved = [llamas.load(out / "model")]
    saved += [peft.PeftModel.from_pretrained(llamas.load(model), out / "adapter")] if lora else []
    with torch.no_grad():
        found = [summary(out)["validation_losses"][-1]["loss"], *(llamas.mean_loss(m, examples) for m in saved)]
        np.testing.assert_allclose(found, llamas.mean_loss(theirs, examples).item(), atol=1e-4)


def job(model, folder, name, ranks, steps, **options):
    options |= CASE | {"steps": steps, "validation": folder / "held.jsonl"}
    return {"model": model, "data": folder / "chats.jsonl", "out": folder / name, "ranks": ranks, "options": options}


@pytest.fixture
def chats(tmp_path):
    return llamas.write_chats(tmp_path / "chats.jsonl", 17), llamas.write_chats(tmp_path / "held.jsonl", 7, seed=1)


@pytest.mark.parametrize("kind", MODELS)
def test_one_run_that_resumes_on_each_axis_in_turn(tmp_path, chats, kind):
    """A second run, with LoRA, goes through other meshes beside it."""
    model = llamas.write_chat_model(tmp_path / "in", kind, **MODELS[kind])
    meshes = [
        [(3, {"tp": 3}), (2, {"shard": True})],
        [(2, {"shard": True, "microbatches": 2}), (3, {"tp": 3, "recompute": True})],
        [(3, {"pp": 3}), (2, {"cp": 2})],
        [(3, {"cp": 3}), (2, {"pp": 2, "schedule": "zb-h1"})],
        [(5, {"shard": True, "recompute": True})],
        [(4, {"tp": 2})],
        [(3, {})],
        [(5, {"tp": 5})],
    ]
    lora = {"lora": 3, "lora_alpha": 6}
    rounds = [
        [
            job(model, tmp_path, str(n), ranks, steps, **mesh | (lora if n else {}))
            for n, (ranks, mesh) in enumerate(jobs)
        ]
        for steps, jobs in enumerate(meshes, 1)
    ]
    assert "resuming" in launch(5, tmp_path, rounds).stderr
    check(model, tmp_path / "0", *chats, steps=8)
    check(model, tmp_path / "1", *chats, steps=4, lora=3)


def test_all_axes_together(tmp_path, chats):
    models = {kind: llamas.write_chat_model(tmp_path / kind, kind, **options) for kind, options in MODELS.items()}
    mesh = {"dp": 2, "pp": 2, "cp": 2, "tp": 2}
    rounds = [
        [job(models["llama"], tmp_path, "a", 16, 2, **mesh, shard=True)],
        [job(models["qwen2"], tmp_path, "b", 16, 2, **mesh, schedule="zb-v", recompute=True)],
        [job(models["qwen3"], tmp_path, "c", 16, 2, **mesh, shard=True, schedule="interleaved", lora=3, lora_alpha=6)],
        [job(models["llama"], tmp_path, "a", 12, 3, pp=2, tp=3, shard=True, schedule="1f1b")],
    ]
    launch(16, tmp_path, rounds)
    check(models["llama"], tmp_path / "a", *chats, steps=3)
    check(models["qwen2"], tmp_path / "b", *chats, steps=2)
    check(models["qwen3"], tmp_path / "c", *chats, steps=2, lora=3)


def test_a_text_on_ranks_without_rows_or_tokens(tiny, tmp_path):
    ids = llamas.write_text(tmp_path / "text")
    words = [
        "--batch",
        "1",
        "--length",
        "2",
        "--lr",
        "1e-2",
        "--steps",
        "2",
        "--cp",
        "2",
        "--clip",
        "0.5",
        "--device",
        "cpu",
    ]
    job = run(4, HPCPAR, "train", tiny, tmp_path / "text", "--out", tmp_path, *words)
    assert "tokens/s" in job.stderr
    expected = llamas.torch_losses(llamas.load(tiny), ids, 2, 1, 2, 1e-2, clip=0.5)
    np.testing.assert_allclose(summary(tmp_path)["losses"], expected, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("w5 w7").input_ids == [5, 7]


def test_generating_with_tensor_parallelism(tmp_path):
    model = llamas.write_chat_model(tmp_path / "in", "qwen3", dtype="bfloat16", **MODELS["qwen3"])
    prompts = ["ab c", "h", "ab cd ef gh ab"]
    rounds = [
        [{"model": model, "prompts": prompts, "out": tmp_path / f"{tp}.json", "ranks": ranks, "options": {"tp": tp}}]
        for ranks, tp in [(3, 3), (4, 2)]
    ]
    launch(4, tmp_path, rounds)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    expected = [llamas.greedy(llamas.load(model), tokenizer(prompt).input_ids, 6) for prompt in prompts]
    assert [json.loads((tmp_path / f"{tp}.json").read_text()) for tp in (3, 2)] == [expected, expected]


def test_a_bad_line_is_named_whichever_rank_reads_it(chatty, tmp_path):
    llamas.write_chats(path := tmp_path / "chats.jsonl", 30)
    lines = path.read_text().splitlines()
    path.write_text("\r\n".join([*lines[:25], "", '{"text": 5}', *lines[25:], "{"]))
    job = run(
        3,
        HPCPAR,
        "train",
        chatty,
        path,
        *["--steps", "1", "--batch", "2", "--length", "40", "--out"],
        tmp_path,
        status=2,
    )
    assert "chats.jsonl, line 27: its text must be a string" in job.stderr
