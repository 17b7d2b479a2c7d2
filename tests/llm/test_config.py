"""A config.json and its weights mean to us what they mean to transformers, or are refused by name."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import transformers

import hpcpar as hp
from hpcpar.solvers.llm import Settings, generate, train
from hpcpar.solvers.llm.config import EMBEDDING, HEAD, Config
from hpcpar.solvers.llm.harmless_keys import HARMLESS_KEYS
from llamas import check_logits, greedy, load, torch_logits, torch_losses, write_text

IDS = [5, 9, 1, 30, 7, 7, 12, 4, 22, 18, 2, 11]
ABSENT = object()
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 3}
MIXED = ["sliding_attention", "full_attention", "full_attention", "sliding_attention"]
SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 16}


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "in")


def edit_config(folder, changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ABSENT}))


def edit_weights(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


CHANGES = {
    "layer_types": MISTRAL | {"layer_types": MIXED},
    "ministral": MISTRAL
    | {"model_type": "ministral", "architectures": None, "layer_types": MIXED[::-1][1:] + MIXED[:1]},
    "layer_types of null": MISTRAL | {"layer_types": None},
    "llama3 by the model's length": {"rope_parameters": LLAMA3, "max_position_embeddings": 40},
    "llama3 by the default length": {
        "rope_parameters": LLAMA3 | {"rope_theta": 1e4},
        "max_position_embeddings": ABSENT,
    },
    "llama3 by the outer length": {
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 500},
        "original_max_position_embeddings": 40,
    },
    "both names of the type": {"rope_scaling": LINEAR | {"type": "linear"}, "rope_theta": 30.0},
    "rope_scaling hides rope_parameters": {"rope_scaling": LINEAR, "rope_parameters": LLAMA3},
    "an empty rope_scaling does not": {"rope_scaling": {}, "rope_parameters": LINEAR},
    "the inner theta wins": {"rope_parameters": {"rope_theta": 30.0}, "rope_theta": 5.0, "partial_rotary_factor": 1.0},
    "yarn": {"rope_scaling": YARN, "max_position_embeddings": 40},
    "yarn's own ramp": {"rope_scaling": YARN | {"beta_fast": 300, "beta_slow": 0.5, "truncate": False}},
    "yarn's attention_factor": {"rope_scaling": YARN | {"attention_factor": 1.7, "mscale": 2, "mscale_all_dim": 1}},
    "yarn's mscale": {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "rms_norm_eps": {"rms_norm_eps": 0.5},
}


@pytest.mark.parametrize("name", CHANGES)
def test_keys_that_change_the_logits(world, tiny, model, name):
    edit_config(model, CHANGES[name])
    assert abs(torch_logits(model, IDS) - torch_logits(tiny, IDS)).max() > 0.01
    check_logits(world, model, IDS, 7)


def test_training_gives_each_layer_its_window(world, model, tmp_path):
    edit_config(model, CHANGES["ministral"])
    ids = write_text(tmp_path / "text")
    found = train(model, tmp_path / "text", tmp_path, Settings(steps=2, batch=2, length=9, lr=3e-3), world=world)
    np.testing.assert_allclose(found["losses"], torch_losses(load(model), ids, 2, 2, 9, 3e-3), atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mistral", "ministral", "qwen2", "qwen3"])
def test_the_defaults_and_all_keys_of_transformers(tmp_path, kind):
    sizes = SIZES | {"num_attention_heads": 32}
    theirs = transformers.AutoConfig.for_model(kind, **sizes)
    for text in json.dumps(sizes | {"model_type": kind}), theirs.to_json_string(use_diff=False):
        (tmp_path / "config.json").write_text(text)
        ours = Config.read(tmp_path)
        assert not any(ours.model_extra.values())
        assert ours.dim == (getattr(theirs, "head_dim", None) or 2)
        assert ours.key_heads == theirs.num_key_value_heads
        assert ours.window(0) == getattr(theirs, "sliding_window", None)
        for key in "rms_norm_eps", "max_position_embeddings", "tie_word_embeddings", "eos_token_id", "pad_token_id":
            assert getattr(ours, key) == getattr(theirs, key), key


def test_harmless_keys_do_not_change_the_logits_of_transformers(world, tiny, model):
    """Each is set to 2, or where its type forbids that to another unusual value."""
    typed = dict.fromkeys(["use_cache", "output_attentions", "output_hidden_states", "return_dict"], True)
    typed |= dict.fromkeys(["attn_implementation", "_attn_implementation"], "eager")
    typed |= dict.fromkeys(["dtype", "torch_dtype"], "float16")
    typed |= {"id2label": {"0": "a", "1": "b"}, "label2id": {"a": 0, "b": 1}, "problem_type": "regression"}
    typed |= {"initializer_range": 0.5, "transformers_version": "4.28.0", "cache_implementation": "static"}
    edit_config(model, dict.fromkeys(HARMLESS_KEYS, 2) | typed)
    np.testing.assert_allclose(torch_logits(model, IDS), torch_logits(tiny, IDS), atol=1e-4)
    check_logits(world, model, IDS, 7)


IGNORED = {"use_sliding_window": False, "llama_4_scaling": None, "hidden_dropout": 0.0, "auto_map": {}}
IGNORED |= {"embedding_multiplier": 12, "rope_parameters": LINEAR | {"attention_factor": 2}}


@pytest.mark.parametrize("kind", [{}, MISTRAL | {"attention_bias": True, "mlp_bias": True}], ids=["llama", "mistral"])
def test_keys_that_transformers_ignores_get_a_warning_if_they_are_set(world, model, kind):
    edit_config(model, IGNORED | kind)
    check_logits(world, model, IDS, 7)
    with pytest.warns(UserWarning, match="config.json has embedding_multiplier, attention_factor, which"):
        generate(model, "w5", 1, world=world)


def test_a_llama_generates_only_within_its_window(world, model):
    edit_config(model, {"sliding_window": 5})
    check_logits(world, model, IDS, 7)
    assert generate(model, "w5 w9", 4, world=world).tokens == greedy(load(model), [5, 9], 4)
    with pytest.raises(hp.InputError, match="sliding_window = 5 is not implemented for a llama"):
        generate(model, "w5 w9", 5, world=world)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rms_norm_eps": 0.5}, "rms_norm_eps was 1e-06 and is now 0.5"),
        ({"rope_parameters": {"rope_theta": 30.0}}, "RoPE base was 10000.0 and is now 30.0"),
        ({"rope_scaling": LINEAR}, "RoPE scaling was"),
        (MISTRAL, "sliding_window of each layer was"),
    ],
)
def test_a_run_does_not_resume_with_another_config(world, model, tmp_path, changes, message):
    def resume(steps):
        return train(model, tmp_path / "text", tmp_path, Settings(steps=steps, batch=2, length=4), world=world)

    write_text(tmp_path / "text")
    resume(1)
    edit_config(model, {"use_cache": False, "eos_token_id": 5})
    assert resume(2)["steps"] == 2
    edit_config(model, changes)
    for steps in (2, 3):
        with pytest.raises(hp.InputError, match=message):
            resume(steps)


def test_a_checkpoint_that_records_no_config_resumes(world, tiny, tmp_path, monkeypatch):
    """As those of release 0.1.0 do not."""
    write_text(text := tmp_path / "text")
    with monkeypatch.context() as patch:
        patch.setattr("hpcpar.solvers.llm.training._check_same_config", lambda *_: None)
        first = train(tiny, text, tmp_path, Settings(steps=1, batch=2, length=4), world=world)
    second = train(tiny, text, tmp_path, Settings(steps=2, batch=2, length=4), world=world)
    assert second["losses"][:-1] == first["losses"]


PUBLISHED = {
    "Llama 1": {"pad_token_id": 0, "max_sequence_length": 2048, "_name_or_path": "7B"},
    "Llama 2 and TinyLlama": {"attention_bias": False, "pretraining_tp": 1, "rope_scaling": None},
    "Llama 3.1": {"eos_token_id": [1, 8, 9], "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
    "Mistral 0.1": MISTRAL | {"sliding_window": 4096},
    "Mistral 0.3 and Nemo": MISTRAL | {"sliding_window": None, "head_dim": 128, "attention_dropout": 0.0},
    "SmolLM2": {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"kv_cache_dtype": {}}},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_keys_of_published_models(tmp_path, name):
    common = {"model_type": "llama", "bos_token_id": 1, "hidden_act": "silu", "initializer_range": 0.02}
    common |= {"rope_theta": 5e5, "torch_dtype": "bfloat16", "transformers_version": "4.35.0", "use_cache": True}
    (tmp_path / "config.json").write_text(json.dumps(SIZES | common | PUBLISHED[name]))
    assert Config.read(tmp_path).window(0) == PUBLISHED[name].get("sliding_window")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_causal": False}, "is_causal = False is not implemented"),
        ({"is_causal": None}, "is_causal = None is not implemented"),
        ({"attention_chunk_size": 4}, "attention_chunk_size = 4 is not implemented"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config = .* is not implemented"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights = .* is not implemented"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not implemented"),
        (MISTRAL | {"layer_types": ["chunked_attention"] * 4}, "layer_types.0 = 'chunked_attention' is not"),
        (MISTRAL | {"layer_types": MIXED[:3]}, "layer_types has 3 entries for 4 layers"),
        ({"layer_types": MIXED}, "there is no sliding_window"),
        ({"rope_parameters": {"full_attention": LINEAR}}, "rope_parameters.full_attention = .* is not implemented"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling: linear scaling needs factor"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "llama3 scaling needs low_freq_factor"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 0.5}}, "must be above low_freq_factor"),
        ({"pad_token_id": 43}, "pad_token_id = 43 is outside the 43 tokens"),
        ({"num_key_value_heads": 3}, "a multiple of the key heads"),
    ],
)
def test_keys_that_are_refused(model, changes, message):
    edit_config(model, changes)
    with pytest.raises(hp.InputError, match=message):
        Config.read(model)


def test_an_adapter_is_not_left_out(model):
    (model / "adapter_config.json").write_text("{}")
    with pytest.raises(hp.InputError, match="adapters are not implemented"):
        Config.read(model)


@pytest.mark.parametrize("keep_the_embedding", [False, True])
def test_a_tied_model_that_stores_its_head(world, tiny, model, tmp_path, keep_the_embedding):
    take = dict.get if keep_the_embedding else dict.pop
    edit_weights(model, lambda tensors: tensors.update({HEAD: take(tensors, EMBEDDING)}))
    check_logits(world, model, IDS, 7)
    ids = write_text(tmp_path / "text")
    train(model, tmp_path / "text", tmp_path, Settings(steps=2, batch=2, length=4, lr=3e-3), world=world)
    expected = load(tiny)
    torch_losses(expected, ids, 2, 2, 4, 3e-3)
    found = load(tmp_path / "model").lm_head.weight
    np.testing.assert_allclose(found.detach(), expected.lm_head.weight.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("model.layers.0.self_attn.q_proj.bias", 24, "holds model.layers.0.self_attn.q_proj.bias, which"),
        ("model.layers.0.self_attn.q_norm.weight", 6, "holds model.layers.0.self_attn.q_norm.weight, which"),
        ("model.layers.4.input_layernorm.weight", 24, "holds model.layers.4.input_layernorm.weight, which"),
        ("lm_head.bias", 43, "holds lm_head.bias, which"),
        (HEAD, (43, 24), "lm_head.weight differs from model.embed_tokens.weight"),
        ("model.norm.weight", 1, r"model.norm.weight is \(1,\), where config.json implies \(24,\)"),
    ],
)
def test_no_tensor_is_ignored(model, name, shape, message):
    edit_weights(model, lambda tensors: tensors.update({name: np.ones(shape, np.float32)}))
    with pytest.raises(hp.InputError, match=message):
        Config.read(model).weights(model)


def test_a_tensor_in_two_shards(model):
    (model / "model.safetensors").rename(model / "a.safetensors")
    safetensors.numpy.save_file({"model.norm.weight": np.ones(24, np.float32)}, model / "b.safetensors")
    places = {EMBEDDING: "a.safetensors", "model.norm.weight": "b.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(hp.InputError, match=r"model\.norm\.weight is in both"):
        Config.read(model).weights(model)
