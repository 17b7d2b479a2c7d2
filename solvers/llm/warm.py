"""A tiny model, for `hpcpar warm`."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

import hpcpar as hp
from hpcpar.solvers.llm import Settings, generate, train
from hpcpar.solvers.llm.config import Config

_SIZES = {"vocab_size": 4, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def run(world: hp.World, folder: Path) -> None:
    """Train it and run it, on one rank."""
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": None, **_SIZES}))
    config = Config.read(folder)
    weights = {name: np.ones(shape, "bfloat16") for block in range(3) for name, shape in config.shapes(block).items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    (folder / "text").write_text(text := "a" * 80)
    train(folder, folder / "text", folder / "out", Settings(steps=1, batch=2, length=40), world=world)
    generate(folder, text, 2, world=world)
