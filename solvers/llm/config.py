"""A model's architecture, from its config.json."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from numpy.typing import NDArray

import hpcpar as hp
from hpcpar.io.pretrained import Weights, read_json

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Count = Annotated[int, pydantic.Field(ge=1, le=1 << 24)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
Shapes = dict[str, tuple[int, ...]]


class Rope(pydantic.BaseModel):
    """The rotary embedding."""

    rope_type: Literal["default", "linear", "llama3"] = pydantic.Field(
        "default", validation_alias=pydantic.AliasChoices("rope_type", "type")
    )
    rope_theta: Positive | None = None
    partial_rotary_factor: Literal[1] = 1
    factor: Positive = 1
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    original_max_position_embeddings: Count = 8192


class Config(pydantic.BaseModel):
    """Under transformers' names. An option that would change the mathematics has only the values that we implement."""

    model_type: Literal["llama", "mistral"]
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
    sliding_window: Count | None = 4096
    pad_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    rope_theta: Positive = 10_000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    attention_dropout: float = 0
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_interleaved: Literal[False] = False
    partial_rotary_factor: Literal[1] = 1
    quantization_config: None = None
    auto_map: None = None
    architectures: list[Literal["LlamaForCausalLM", "MistralForCausalLM"]] | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """`InputError` names the first key that is wrong."""
        try:
            config = cls.model_validate(read_json(path := folder / "config.json"))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key, given = ".".join(map(str, problem["loc"])), f"{problem['input']!r:.60}"
            if problem["type"] in ("literal_error", "none_required"):
                raise hp.InputError(f"{path}: {key} = {given} is not implemented. {problem['msg']}") from None
            raise hp.InputError(f"{path}: {key}: {problem['msg']}") from None
        if config.num_attention_heads % config.key_heads or config.dim % 2 or not config.dim:
            raise hp.InputError(f"{path}: the heads must be a multiple of the key heads, and their dim even")
        return config

    @property
    def key_heads(self) -> int:
        """Their number."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def dim(self) -> int:
        """A head's."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def window(self) -> int | None:
        """Attention's."""
        return self.sliding_window if self.model_type == "mistral" else None

    @property
    def head(self) -> str:
        """The name of the output's matrix."""
        return EMBEDDING if self.tie_word_embeddings else HEAD

    def frequencies(self) -> NDArray[np.float32]:
        """Radians for each position. They are rounded to float32, as the models were trained with them."""
        rope = self.rope_scaling or self.rope_parameters or Rope.model_validate({})
        plain: Any = (rope.rope_theta or self.rope_theta) ** -(np.arange(0, self.dim, 2) / self.dim)
        kept = float(rope.rope_type == "default")
        if rope.rope_type == "llama3":  # slow ones are stretched, and fast ones are not
            turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
            kept = np.interp(turns, (rope.low_freq_factor, rope.high_freq_factor), (0, 1))
        return np.asarray(plain * (kept + (1 - kept) / rope.factor), np.float32)

    def shapes(self, piece: int) -> Shapes:
        """The parameters of a piece, in the order of their use. Piece 0 is the embedding, and the last is the head."""
        hidden, inner, table = self.hidden_size, self.intermediate_size, (self.vocab_size, self.hidden_size)
        if piece == 0:
            return {EMBEDDING: table}
        if piece > self.num_hidden_layers:
            return {"model.norm.weight": (hidden,), self.head: table}
        q, k = self.num_attention_heads * self.dim, self.key_heads * self.dim
        attention = {"q": (q, hidden), "k": (k, hidden), "v": (k, hidden), "o": (hidden, q)}
        mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        shapes: Shapes = {}
        for norm, part, matrices, bias in [
            ("input", "self_attn", attention, self.attention_bias),
            ("post_attention", "mlp", mlp, self.mlp_bias),
        ]:
            shapes[f"{norm}_layernorm.weight"] = (hidden,)
            for name, shape in matrices.items():
                shapes[f"{part}.{name}_proj.weight"] = shape
                shapes |= {f"{part}.{name}_proj.bias": shape[:1]} if bias else {}
        return {f"model.layers.{piece - 1}.{name}": shape for name, shape in shapes.items()}

    def weights(self, folder: Path) -> Weights:
        """The folder's, if they are all of this architecture's, and no others."""
        weights = Weights(folder)
        wanted = {name: s for piece in range(self.num_hidden_layers + 2) for name, s in self.shapes(piece).items()}
        for name, shape in wanted.items():
            if (found := weights.shapes.get(name, "missing")) != shape:
                raise hp.InputError(f"{folder}: {name} is {found}, where config.json implies {shape}")
        for name in sorted(weights.shapes.keys() - wanted.keys()):
            if name == HEAD and np.array_equal(weights.read(HEAD), weights.read(EMBEDDING)):
                continue
            if not name.endswith("rotary_emb.inv_freq"):
                raise hp.InputError(f"{folder} holds {name}, which its config.json has no use for")
        return weights
