"""LoRA (Hu et al., 2021): a frozen weight W acts as W + (alpha / rank) B A, of which only A and B are trained."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcpar.solvers.llm.placements import PROJECTIONS, lora_names


def initial(name: str, shape: tuple[int, ...], seed: int) -> NDArray[np.float32]:
    """A whole factor, from peft's distribution. B is 0, so that training begins at the model as it is."""
    if ".lora_B." in name:
        return np.zeros(shape, np.float32)
    bound = shape[1] ** -0.5
    return np.random.default_rng([seed, zlib.crc32(name.encode())]).uniform(-bound, bound, shape).astype(np.float32)


def merged(name: str, weight: Any, rows: slice, factors: Mapping[str, Any], scale: float) -> Any:
    """Some `rows` of a weight, with its adapter added if it has one among the `factors`."""
    a, b = lora_names(name)
    return weight + np.float32(scale) * (factors[b][rows] @ factors[a]) if a in factors else weight


def peft_config(model: str, rank: int, alpha: float) -> dict[str, Any]:
    """adapter_config.json."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": list(PROJECTIONS),
    }
