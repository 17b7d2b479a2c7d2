"""A model's parameters, LoRA's included, and the part of each that a rank of tensor parallelism holds."""

from __future__ import annotations

from hpcpar import attention
from hpcpar.solvers.llm.config import Config, Shapes
from hpcpar.training import Placement

PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
"""A layer's matrices. LoRA adapts them all."""
_ROW_PARALLEL = "o_proj", "down_proj"


def lora_names(weight: str) -> tuple[str, str]:
    """The names of A, (rank, inputs), and of B, (outputs, rank), which add B A to this weight."""
    module = weight.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def is_trained(name: str, lora: int | None) -> bool:
    """With LoRA, the model's own weights are frozen."""
    return not lora or ".lora_" in name


def shapes(config: Config, block: int, lora: int | None = None) -> Shapes:
    """`Config.shapes`, with the factors of LoRA of that rank."""
    found = config.shapes(block)
    for name, shape in list(found.items()) if lora else []:
        if name.endswith(".weight") and name.split(".")[-2] in PROJECTIONS:
            a, b = lora_names(name)
            found |= {a: (lora or 0, shape[1]), b: (shape[0], lora or 0)}
    return found


def placements(config: Config, block: int, rank: int, ranks: int, lora: int | None = None) -> dict[str, Placement]:
    """The parameters of a block on one of so many `ranks`, which split the heads, the MLP's features and the words.

    Each matrix is sharded along those, and a bias or a factor of LoRA where it has them too. All else is replicated.
    """
    if ranks == 1:
        return {name: Placement(shape) for name, shape in shapes(config, block, lora).items()}
    heads, key_heads = attention.head_shares(ranks, config.num_attention_heads, config.key_heads)[rank]
    heads_of = {"q_proj": heads, "o_proj": heads, "k_proj": key_heads, "v_proj": key_heads}
    found = {}
    for name, shape in shapes(config, block, lora).items():
        found[name] = whole = Placement(shape)
        module = next((part for part in name.split(".") if part in PROJECTIONS), None)
        axis = int(module in _ROW_PARALLEL)
        if "norm" in name or axis == len(shape) or (".lora_B" if axis else ".lora_A") in name:
            continue
        if module in heads_of:
            found[name] = whole.shard(axis, *(head * config.dim for head in heads_of[module]))
        else:
            found[name] = whole.share(axis, rank, ranks)
    return found
