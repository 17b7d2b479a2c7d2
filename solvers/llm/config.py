"""A model's architecture, from its config.json.

Each key that can change the logits of transformers' Llama, Mistral or Qwen is a field here, with its meaning and
default. Any other key is ignored, as it is there; with a warning, unless it is listed as harmless.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from numpy.typing import NDArray

import hpcpar as hp
from hpcpar.io.models.pretrained import ADAPTER, Weights, read_json
from hpcpar.solvers.llm.harmless_keys import HARMLESS_KEYS
from hpcpar.solvers.llm.rope import Count, Positive, Rope

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
Shapes = dict[str, tuple[int, ...]]
_Architecture = Literal[
    "LlamaForCausalLM",
    "LLaMAForCausalLM",
    "MistralForCausalLM",
    "MinistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
]

_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096, "eos_token_id": None}
_DEFAULTS: dict[str, Any] = {
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
"""Where they differ from Llama's, which the fields have."""
_QWEN_FULL_LAYERS = 28
"""The default of `max_window_layers`: so many layers come before the first with a sliding window."""


class Config(pydantic.BaseModel, extra="allow"):
    """Under transformers' names. An option that would change the mathematics has only the values that we implement."""

    model_type: Literal["llama", "mistral", "ministral", "qwen2", "qwen3"]
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, pydantic.Field(ge=1, le=1000)]
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: Count | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    pad_token_id: int | None = None
    eos_token_id: int | list[int] | None = 2
    max_position_embeddings: pydantic.PositiveInt = 2048
    original_max_position_embeddings: Count | None = None
    rope_theta: Positive = 10_000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    attention_dropout: float | None = 0
    hidden_act: Literal["silu", "swish"] = "silu"
    is_causal: Literal[True] = True
    is_encoder_decoder: Literal[False] = False
    attention_chunk_size: None = None
    kv_sharing_modes: None = None
    per_layer_config: None = None
    configuration_files: None = None
    transformers_weights: None = None
    rope_interleaved: Literal[False] = False
    partial_rotary_factor: Literal[1] | None = 1
    quantization_config: None = None
    auto_map: None = None
    architectures: list[_Architecture] | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """`InputError` names the first key that is wrong."""
        if (folder / ADAPTER).exists():
            raise hp.InputError(
                f"{folder} holds {ADAPTER}, and adapters are not implemented as input; give the merged model"
            )
        path = folder / "config.json"
        try:
            return cls.model_validate(read_json(path))
        except pydantic.ValidationError as error:
            raise hp.InputError(f"{path}: {_explain(error.errors()[0])}") from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Drop the harmless keys, and add the defaults that depend on the type of model."""
        keys = {key: value for key, value in given.items() if key not in HARMLESS_KEYS}
        for key in ("rope_scaling", "auto_map", "per_layer_config"):
            if keys.get(key) == {}:  # the same as none, so rope_scaling then does not hide rope_parameters
                del keys[key]
        kind = str(keys.get("model_type"))
        if kind not in _DEFAULTS:
            return keys
        keys = _DEFAULTS[kind] | keys | {"mlp_bias": False}
        if kind != "qwen3":  # a Mistral never has these biases, and a Qwen2 always has its own three
            keys["attention_bias"] = False
        return _with_qwen_windows(keys) if kind.startswith("qwen") else keys

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.num_attention_heads % self.key_heads or self.dim % 2 or not self.dim:
            raise ValueError("the heads must be a multiple of the key heads, and their dim even")
        if self.layer_types is not None:
            if len(self.layer_types) != self.num_hidden_layers:
                raise ValueError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
            if "sliding_attention" in self.layer_types and self.sliding_window is None:
                raise ValueError("layer_types has sliding_attention, and there is no sliding_window")
        if self.pad_token_id is not None and not -self.vocab_size <= self.pad_token_id < self.vocab_size:
            raise ValueError(f"pad_token_id = {self.pad_token_id} is outside the {self.vocab_size} tokens")
        return self

    @property
    def key_heads(self) -> int:
        """The number of key and value heads (GQA)."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def dim(self) -> int:
        """A head's dimension."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        """A layer's sliding window, or None. Layers count from 0."""
        if self.model_type == "llama" or (self.layer_types and self.layer_types[layer] == "full_attention"):
            return None
        return self.sliding_window

    @property
    def has_head_norms(self) -> bool:
        """Whether each head of the queries and of the keys has an RMSNorm."""
        return self.model_type == "qwen3"

    def check_tensor_parallelism(self, ranks: int) -> None:
        """A rank may have no heads, but needs a word."""
        if ranks > self.vocab_size:
            raise hp.InputError(f"--tp {ranks} is more than the model's {self.vocab_size} tokens")

    def check_generation(self, tokens: int) -> None:
        """Refuse to generate past a Llama's window, which transformers obeys in its KV cache but not in its mask."""
        if self.model_type == "llama" and self.sliding_window is not None and tokens > self.sliding_window:
            raise hp.InputError(
                f"sliding_window = {self.sliding_window} is not implemented for a llama model, "
                f"so it cannot attend to {tokens} tokens; remove the key from config.json, or ask for fewer"
            )

    def warn_of_unknown_keys(self) -> None:
        """Name the keys that are set, and that neither we nor transformers read."""
        unknown = (self.model_extra or {}) | self.rope.ignored
        if names := [key for key, value in unknown.items() if value]:
            message = f"config.json has {', '.join(names)}, which a {self.model_type} model ignores, as in transformers"
            warnings.warn(message, stacklevel=2)

    def training_settings(self) -> dict[str, Any]:
        """What decides the loss and the gradients, given the weights, as JSON data."""
        return {
            "num_attention_heads": self.num_attention_heads,
            "num_key_value_heads": self.key_heads,
            "rms_norm_eps": self.rms_norm_eps,
            "tie_word_embeddings": self.tie_word_embeddings,
            "pad_token_id": self.pad_token_id,
            "sliding_window of each layer": [self.window(layer) for layer in range(self.num_hidden_layers)],
            "RoPE base": self.rope.rope_theta or self.rope_theta,
            "RoPE scaling": self.rope.scaling,
            "RoPE's original length": self._trained_length if self.rope.rope_type in ("llama3", "yarn") else None,
        }

    @property
    def rope(self) -> Rope:
        """From whichever key has it."""
        return self.rope_scaling or self.rope_parameters or Rope.model_validate({})

    @property
    def _trained_length(self) -> int:
        """The context length before RoPE scaling, from the first key that has it, in transformers' order."""
        return (
            self.original_max_position_embeddings
            or self.rope.original_max_position_embeddings
            or self.max_position_embeddings
        )

    @property
    def head(self) -> str:
        """The name of the LM head's weight."""
        return EMBEDDING if self.tie_word_embeddings else HEAD

    def frequencies(self) -> NDArray[np.float32]:
        """RoPE's inverse frequencies, (dim / 2,)."""
        return self.rope.frequencies(self.rope.rope_theta or self.rope_theta, self.dim, self._trained_length)

    def shapes(self, block: int) -> Shapes:
        """The parameters of a block, in the order of their use. Block 0 is the embedding; the last is the LM head."""
        hidden = self.hidden_size
        intermediate = self.intermediate_size
        table = (self.vocab_size, self.hidden_size)
        if block == 0:
            return {EMBEDDING: table}
        if block > self.num_hidden_layers:
            return {"model.norm.weight": (hidden,), self.head: table}
        q = self.num_attention_heads * self.dim
        k = self.key_heads * self.dim
        attention = {"q": (q, hidden), "k": (k, hidden), "v": (k, hidden), "o": (hidden, q)}
        mlp = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
        shapes: Shapes = {}
        for norm, part, matrices, bias in [
            ("input", "self_attn", attention, self.attention_bias),
            ("post_attention", "mlp", mlp, self.mlp_bias),
        ]:
            shapes[f"{norm}_layernorm.weight"] = (hidden,)
            for name, shape in matrices.items():
                shapes[f"{part}.{name}_proj.weight"] = shape
                if bias or (self.model_type == "qwen2" and name in ("q", "k", "v")):
                    shapes[f"{part}.{name}_proj.bias"] = shape[:1]
                if self.has_head_norms and name in ("q", "k"):
                    shapes[f"{part}.{name}_norm.weight"] = (self.dim,)
        return {f"model.layers.{block - 1}.{name}": shape for name, shape in shapes.items()}

    def weights(self, folder: Path) -> Weights:
        """The folder's weights, if they are all of this architecture's, and no others."""
        weights = Weights(folder)
        if self.tie_word_embeddings and HEAD in weights.shapes and EMBEDDING not in weights.shapes:
            weights.rename(HEAD, EMBEDDING)
        wanted = {name: s for block in range(self.num_hidden_layers + 2) for name, s in self.shapes(block).items()}
        for name, shape in wanted.items():
            if (found := weights.shapes.get(name, "missing")) != shape:
                raise hp.InputError(f"{folder}: {name} is {found}, where config.json implies {shape}")
        for name in sorted(weights.shapes.keys() - wanted.keys()):
            if name == HEAD:
                if not np.array_equal(weights.read(HEAD), weights.read(EMBEDDING)):
                    raise hp.InputError(f"{folder}: {HEAD} differs from {EMBEDDING}; set tie_word_embeddings to false")
            elif not name.endswith("rotary_emb.inv_freq"):  # transformers too computes these anew
                raise hp.InputError(f"{folder} holds {name}, which its config.json has no use for")
        return weights


def _with_qwen_windows(keys: dict[str, Any]) -> dict[str, Any]:
    """A Qwen says in two keys of its own which layers have a window."""
    first = keys.pop("max_window_layers", _QWEN_FULL_LAYERS)
    if not keys.pop("use_sliding_window", False):
        keys["sliding_window"] = None
    layers = keys.get("num_hidden_layers")
    if keys["sliding_window"] and keys.get("layer_types") is None and isinstance(layers, int):
        if not isinstance(first, int):
            raise ValueError(f"max_window_layers must be a whole number, not {first!r:.40}")
        keys["layer_types"] = ["full_attention" if n < first else "sliding_attention" for n in range(min(layers, 1000))]
    return keys


def _explain(problem: Mapping[str, Any]) -> str:
    """One of pydantic's errors, in a line that names the key."""
    key = ".".join(map(str, problem["loc"]))
    setting = f"{key} = {problem['input']!r:.60}"
    if problem["type"] in ("literal_error", "none_required"):
        return f"{setting} is not implemented. {problem['msg']}"
    message: str = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message
