"""A Llama: pipelined training, and generation."""

import json
from unittest import mock

import numpy as np
import safetensors.numpy

from hpcpar import attention
from hpcpar.solvers.llm import Settings, generate, train
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.decoder import Decoder
from hpcpar.solvers.llm.trainer import Trainer
from hpcpar.training import collectives
from llamas import write_chat_model, write_chats, write_model, write_text
from workloads import Step

HEAD_DIM = 64
"""In all models here, so that attention is compiled once."""


def write_inputs(folder):
    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_model(folder / "in", num_hidden_layers=2, tie_word_embeddings=True, head_dim=HEAD_DIM, **sizes)
    write_text(folder / "text")
    write_chat_model(folder / "qwen", "qwen3", num_hidden_layers=1, head_dim=HEAD_DIM, **sizes)
    write_chats(folder / "chats.jsonl", 4)


def llama(world, folder):
    """Two ranks make a pipeline, three split the sequence, and four make two pipelines."""
    if world.rank == 0 and not (folder / "in").exists():
        write_inputs(folder)
    world.barrier()
    mesh = {"cp": world.size} if world.size % 2 else {"pp": 2}
    settings = Settings(steps=3, batch=2, length=9, schedule="zb-h1", microbatches=2, lr=0.01, clip=1.0, **mesh)
    yield np.array(train(folder / "in", folder / "text", folder / world.device, settings, world=world)["losses"])
    yield np.array(generate(folder / world.device / "model", "w1 w2 w3", 2, world=world).tokens)


def tune(world, folder, name, steps=2, **options):
    settings = Settings(steps=steps, batch=2, length=38, lr=0.01, validation=folder / "chats.jsonl", **options)
    found = train(folder / "qwen", folder / "chats.jsonl", folder / f"{name}-{world.device}", settings, world=world)
    return np.array([*found["losses"], found["validation_losses"][-1]["loss"]])


def sharded(world, folder):
    """With full sharding, and then resumed with tensor parallelism; both with the moments on the host."""
    with mock.patch.object(collectives, "_IN_PLACE_BYTES", 512):
        yield tune(world, folder, "sharded", steps=1, shard=True, offload=True)
        yield tune(world, folder, "sharded", tp=world.size, offload=True)
    yield np.array(generate(folder / "qwen", "ab", 2, world=world, tp=world.size, temperature=1, seed=0).tokens)


def in_bfloat16(world, folder):
    """A CPU computes in float32. The two differ, but by no more than bfloat16's rounding."""
    found = tune(world, folder, "narrow", lora=2, precision="bfloat16")
    assert world.device == "cpu" or abs(found - tune(world, folder, "wide", lora=2)).max() > 1e-5
    yield found


def linear_attention(world, folder):
    rng = np.random.default_rng(world.rank)
    q, k, v, dout = world.xp.asarray(rng.standard_normal((4, 1, 2, 70 * world.rank, 4)))
    yield attention.linear_attention(world, q, k[:, :1], v[:, :1], [0.9, 1])
    yield from attention.linear_attention_backward(world, dout, q, k[:, :1], v[:, :1], [0.9, 1])


def wide_model(folder):
    """Two layers, nearly as wide as SmolLM2-135M's. Importing transformers would take longer than the steps."""
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 1024}
    sizes |= {"num_attention_heads": 512 // HEAD_DIM, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "tie_word_embeddings": True, **sizes}))
    config = Config.read(folder)
    rng = np.random.default_rng(0)
    shapes = {name: shape for block in range(4) for name, shape in config.shapes(block).items()}
    weights = {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return config


def training(world, folder, mark):
    config = wide_model(folder)
    trainer = Trainer(world, config, config.weights(folder), Settings(steps=3, batch=4, length=33, microbatches=2))
    for batch in np.random.default_rng(0).integers(config.vocab_size, size=(3, 4, 33)):
        trainer.step(batch)
        mark()


def decoding(world, folder, mark):
    decoder = Decoder(world, wide_model(folder), folder)
    token = decoder.prefill(np.arange(20)).argmax().item()
    for _ in range(5):
        token = decoder.decode(token).argmax().item()
        mark()


COMPARISONS = {llama: 1e-4, sharded: 1e-4, in_bfloat16: 1e-2, linear_attention: 1e-12}
PACKAGES = ["hpcpar.solvers.llm", "hpcpar.training"]
EXCLUDED = ["hpcpar.solvers.llm.packed"]
STEPS = [
    Step(
        "Llama, 2 layers of 512: a step of 2 x 64 tokens",
        training,
        launches=104,
        operations=460,
        waits=1,
        uploaded=4608,
        downloaded=24,
    ),
    Step(
        "Llama, 2 layers of 512: a generated token",
        decoding,
        launches=12,
        operations=88,
        waits=1,
        uploaded=264,
        downloaded=8,
    ),
]
