"""Training and generation, against transformers."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers

import hpcpar as hp
from hpcpar.io.models import pretrained
from hpcpar.io.models.tokenizer import Tokenizer
from hpcpar.solvers.llm import Settings, generate, train
from launching import run
from llamas import check_logits, greedy, load, torch_losses, write_model, write_text

LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "tied, in bfloat16 shards": {"tie_word_embeddings": True, "dtype": "bfloat16", "shard": "10KB"},
    "biases, llama3": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 40},
    },
    "mistral": {
        "kind": "mistral",
        "sliding_window": 3,
        "head_dim": 10,
        "dtype": "float16",
        "rope_parameters": {"rope_type": "linear", "factor": 2.0},
    },
    "qwen2, with windows and YaRN": {
        "kind": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 3,
        "max_window_layers": 2,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
    "qwen3": {"kind": "qwen3", "head_dim": 16, "attention_bias": True, "dtype": "bfloat16"},
}


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.parametrize("name", VARIANTS)
def test_architectures(world, tmp_path, name):
    folder = write_model(tmp_path / "in", **VARIANTS[name])
    ids = write_text(tmp_path / "text")
    check_logits(world, folder, ids[:12].tolist(), 7)
    check_logits(world, folder, ids[:31].tolist(), 30)
    settings = Settings(steps=4, batch=3, length=9, lr=3e-3, clip=1.0, microbatches=2, schedule="zb-v")
    found = train(folder, tmp_path / "text", tmp_path, settings, world=world)["losses"]
    np.testing.assert_allclose(found, torch_losses(model := load(folder), ids, 4, 3, 9, 3e-3, clip=1.0), atol=1e-4)
    rows = torch.as_tensor(ids[None, :20])
    torch.testing.assert_close(load(tmp_path / "model")(rows).logits, model(rows).logits, atol=1e-3, rtol=0)


def test_generation(world, tiny, tmp_path):
    """test_hub.py runs the command, on several ranks."""
    expected = greedy(load(tiny), [5, 9], 12)
    assert generate(tiny, "w5 w9", 12, world=world).tokens == expected
    shutil.copytree(tiny, ending := tmp_path / "ending")
    (ending / "generation_config.json").write_text(json.dumps({"eos_token_id": [42, expected[4]]}))
    assert generate(ending, "w5 w9", 12, world=world).tokens == expected[: expected.index(expected[4]) + 1]


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "gpt2"}, {}, "model_type = 'gpt2' is not implemented"),
        ({"hidden_act": "gelu"}, {}, "hidden_act = 'gelu' is not"),
        ({"rope_scaling": {"type": "longrope"}}, {}, "'longrope' is not implemented"),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config .* is not"),
        ({"attention_dropout": 0.1}, {}, "attention_dropout is not"),
        ({"vocab_size": 5}, {}, "only 5 tokens"),
        ({}, {"batch": 16, "length": 10}, "too short: it has 150 tokens"),
        ({}, {"schedule": "wave", "chunks": 5}, "5 stages, and the model has only 4 layers"),
        ({}, {"pp": 2}, "must divide the number of ranks"),
        ({}, {"length": 1}, "--length must be at least 2"),
        ({}, {"lr": np.nan}, "--lr"),
        ({}, {}, "cannot read .*model.safetensors"),
    ],
)
def test_refusals_come_before_the_weights(world, tiny, tmp_path, config, options, message):
    shutil.copytree(tiny, folder := tmp_path / "in")
    (folder / "config.json").write_text(json.dumps(pretrained.read_json(tiny / "config.json") | config))
    (folder / "model.safetensors").write_bytes((tiny / "model.safetensors").read_bytes()[:-1])
    write_text(tmp_path / "text")
    with pytest.raises(hp.InputError, match=message):
        train(
            folder,
            tmp_path / "text",
            tmp_path,
            Settings(**{"steps": 1, "batch": 2, "length": 4} | options),
            world=world,
        )


def test_a_folder_is_kept_from_harm(world, tiny, tmp_path):
    write_text(path := tmp_path / "text")
    first = train(tiny, path, tmp_path, settings := Settings(steps=2, batch=2, length=4), world=world)
    assert train(tiny, path, tmp_path, settings, world=world) == first
    with pytest.raises(hp.InputError, match="replace the input"):
        train(tmp_path / "model", path, tmp_path, settings, world=world, overwrite=True)
    with pytest.raises(hp.InputError, match="past --steps"):
        train(tiny, path, tmp_path, Settings(steps=1, batch=2, length=4), world=world)
    write_text(path, 151)
    with pytest.raises(hp.InputError, match="another case: data was"):
        train(tiny, path, tmp_path, settings, world=world)
    assert summary(tmp_path) == first


def test_the_model_needs_no_torch():
    run(0, sys.executable, "-c", "import sys, hpcpar.solvers.llm.command; assert 'torch' not in sys.modules")


@pytest.mark.slow
def test_a_real_model(world):
    try:
        folder = pretrained.locate(world.comm, "HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    except hp.InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt := "A tsunami is a wave that").input_ids
    check_logits(world, folder, ids, 4)
    for text in "Total:\n\n1. a", "a\t\t1":
        assert (
            Tokenizer(folder).backend.encode(text).ids
            == transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
        )
    assert generate(folder, prompt, 6, world=world).tokens == greedy(load(folder), ids, 6)
