"""A fine-tune's schedules, validation, metrics, results and ends; and generation's options."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
import transformers

import hpcpar as hp
import llamas
from hpcpar.io.models import saving
from hpcpar.solvers.llm import Settings, generate, generate_batch, train
from hpcpar.solvers.llm.sampling import Sampling
from launching import commands

CASE = {"batch": 2, "length": 38, "lr": 3e-3}


@pytest.fixture
def examples(chatty, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chatty)
    return [llamas.labeled(tokenizer, record) for record in llamas.write_chats(tmp_path / "chats.jsonl")]


@pytest.fixture
def tune(world, chatty, tmp_path, examples):
    def tune(steps, run=(), **options):
        settings = Settings(steps=steps, **CASE | options)
        return train(chatty, tmp_path / "chats.jsonl", tmp_path, settings, world=world, **dict(run))

    return tune


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_schedules_and_validation(tune, chatty, tmp_path, examples, schedule):
    found = tune(7, lr_schedule=schedule, warmup=2, validation=tmp_path / "chats.jsonl", validate_every=3)
    model = llamas.load(chatty)
    first = llamas.mean_loss(model, examples).item()
    np.testing.assert_allclose(
        found["losses"], llamas.torch_chat_losses(model, examples, 7, *CASE.values(), schedule, 2), atol=1e-4
    )
    validation = {entry["step"]: entry["loss"] for entry in found["validation_losses"]}
    assert list(validation) == [0, 3, 6, 7]
    np.testing.assert_allclose(
        [validation[0], validation[7]], [first, llamas.mean_loss(model, examples).item()], atol=1e-4
    )
    rows = metrics(tmp_path)
    assert [float(row["loss"]) for row in rows[1:]] == found["losses"]
    assert {int(row["step"]): float(row["validation_loss"]) for row in rows if row["validation_loss"]} == validation


def test_a_batch_with_more_rows_than_the_data_has_each_example_once(tune, chatty, examples):
    assert tune(1, batch=50)["losses"] == pytest.approx(
        [llamas.mean_loss(llamas.load(chatty), examples).item()], abs=1e-4
    )


def test_a_new_rate_on_resuming(tune, tmp_path, capfd):
    tune(2)
    with pytest.raises(hp.InputError, match=r"all 2 steps were made with --lr 0\.003"):
        tune(2, lr=1e-4)
    tune(3, lr=1e-4)
    assert "goes on with --lr 0.0001" in capfd.readouterr().err
    assert [float(row["lr"]) for row in metrics(tmp_path)] == [3e-3, 3e-3, 1e-4]


def test_a_run_that_diverges_goes_on_from_its_last_good_checkpoint(tune, tmp_path):
    """The checkpoint of step 3 is whole, but its weights are what fails."""
    expected = tune(5)["losses"]
    tune(2, {"overwrite": True})
    with pytest.raises(hp.RunError, match=r"not finite in step 4.* it goes on from step 2"):
        tune(5, {"checkpoint_every": 1}, lr=3e38)
    assert tune(5)["losses"] == expected
    assert [row["step"] for row in metrics(tmp_path)] == list("12345")


def test_a_last_step_that_diverges_replaces_no_model(tune, tmp_path):
    tune(2)
    before = (tmp_path / "model/model.safetensors").read_bytes()
    with pytest.raises(hp.RunError, match=r"weights are not finite after step 3.* it goes on from step 2"):
        tune(3, lr=1e40)
    assert (tmp_path / "model/model.safetensors").read_bytes() == before


@pytest.mark.parametrize("lora", [None, 2])
def test_saving_in_the_inputs_type(tune, tmp_path, monkeypatch, lora):
    tune(2, lora=lora)
    wide = llamas.load(tmp_path / "model").state_dict()
    monkeypatch.setattr(saving, "FILE_BYTES", 9000)
    tune(2, lora=lora, keep_dtype=True)
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 2
    narrow = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    torch.testing.assert_close(narrow, {name: w.bfloat16() for name, w in wide.items()}, rtol=0, atol=0)


def test_a_model_that_no_run_wrote_is_kept(tune, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(hp.InputError, match="model is not from a run"):
        tune(1)


def test_lora_stores_only_its_adapters(tune, tmp_path):
    tune(1, lora=2)
    with safetensors.safe_open(tmp_path / "adapter/adapter_model.safetensors", "np") as file:
        assert len(file.keys()) == 2 * 7 * 2
    with pytest.raises(hp.InputError, match="lora was 2 and is now 3"):
        tune(2, lora=3)


def test_starting_afresh_without_lora_leaves_no_adapter(tune, tmp_path):
    tune(1, lora=2)
    with pytest.raises(hp.InputError, match="another case"):
        tune(1)
    assert (tmp_path / "adapter").exists()
    tune(1, {"overwrite": True})
    assert not (tmp_path / "adapter").exists()


def test_a_users_own_table_of_metrics_is_kept(tune, tmp_path):
    (tmp_path / "metrics.csv").write_text("model,accuracy\n")
    with pytest.raises(hp.InputError, match=r"metrics\.csv exists"):
        tune(1)
    assert (tmp_path / "metrics.csv").read_text() == "model,accuracy\n"


def test_the_folder_of_another_program_is_refused(world, tune, tmp_path):
    hp.Run(world, tmp_path, state={}, case=["heat", 64]).finish()
    with pytest.raises(hp.InputError, match="another case"):
        tune(1)


def test_sharding_takes_chunks_without_a_pipeline(tune):
    expected = tune(2)["losses"]
    assert tune(2, {"overwrite": True}, shard=True, chunks=2)["losses"] == pytest.approx(expected, abs=1e-5)


def test_a_cpu_says_that_it_keeps_to_float32(tune, capfd):
    assert tune(1, precision="bfloat16", offload=True)["precision"] == "float32"
    assert "computes in float32" in capfd.readouterr().err


def test_a_run_of_the_first_release_resumes(world, tmp_path):
    """It stopped after 2 of the 4 steps in expected.json. Its text gets other tokens from `AutoTokenizer`."""
    old = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "old")
    settings = Settings(steps=4, batch=2, length=6, lr=0.01, seed=1)
    found = train(old / "model", old / "text.txt", old / "run", settings, world=world)["losses"]
    np.testing.assert_allclose(found, json.loads((old / "expected.json").read_text()), atol=1e-5)
    assert train(old / "model", old / "text.txt", old / "new", settings, world=world)["losses"][0] != pytest.approx(
        found[0]
    )


def test_a_chat_is_streamed(world, chatty):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chatty)
    messages = [{"role": "system", "content": "h"}, {"role": "user", "content": "ab c"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    pieces = []
    found = generate(chatty, "ab c", 12, world=world, chat=True, system="h", stream=pieces.append)
    assert (
        found.tokens
        == llamas.greedy(llamas.load(chatty), ids, 12)
        == generate(chatty, messages, 12, world=world).tokens
    )
    assert len(pieces) > 1 and "".join(pieces) == found.text


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.3, 0.9), (2, 0.5), (1, 1e-3)])
def test_the_distribution_is_that_of_transformers(temperature, top_p):
    logits = np.random.default_rng(0).standard_normal(500, np.float32) * 3
    scores = transformers.TopPLogitsWarper(float(top_p))(None, torch.tensor(logits[None]).double() / temperature)
    np.testing.assert_allclose(Sampling(temperature, top_p).probabilities(logits), scores.softmax(1)[0], atol=1e-12)


def test_samples_depend_on_the_seed_and_not_on_the_batch(world, chatty):
    def samples(seed, batch):
        found = generate_batch(chatty, ["ab c d", "h", "h"], 8, batch=batch, world=world, temperature=0.8, seed=seed)
        return [result.tokens for result in found]

    first = samples(1, 3)
    assert first == samples(1, 1) != samples(2, 3)
    assert first[1] != first[2]


def test_a_chat_in_the_batch_does_not_change_where_a_text_ends(world, chatty, tmp_path):
    """The tokenizer's EOS ends a chat's turn. Here it is the first token that the text gets."""
    expected = generate(chatty, "h", 4, world=world).tokens
    model = shutil.copytree(chatty, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(expected[0])
    tokenizer.save_pretrained(model)
    assert generate_batch(model, ["h", [{"role": "user", "content": "h"}]], 4, world=world)[0].tokens == expected


def test_the_commands(world, chatty, tmp_path):
    (tmp_path / "lines.txt").write_text("ab c\r\n\r\nh\r\n")
    (tmp_path / "lines.jsonl").write_text(
        '{"id": 1, "prompt": "ab c"}\n{"messages": [{"role": "user", "content": "h"}]}'
    )
    lines = [f"generate {chatty} --prompts lines.{kind} --chat --tokens 4 --out {kind}" for kind in ("txt", "jsonl")]
    lines += [f"plan {chatty} --ranks 4 --memory 1GB --batch 4 --length 16 {out}" for out in ("", "--out plans")]
    assert [end["status"] for end in commands(1, [(tmp_path, line) for line in lines], tmp_path)] == [0] * 4
    expected = [generate(chatty, prompt, 4, world=world, chat=True).tokens for prompt in ("ab c", "h")]
    for kind in ("txt", "jsonl"):
        with (tmp_path / kind / "generated.jsonl").open("rb") as file:
            assert [json.loads(line)["tokens"] for line in file] == expected
    best = json.loads((tmp_path / "plans/summary.json").read_text())["plans"][0]
    assert best["command"].startswith(f"mpiexec -n 4 hpcpar train {chatty} DATA")
