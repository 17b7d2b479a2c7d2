"""A model's tokenizer, as transformers' `AutoTokenizer` makes it.

For most classes of tokenizer that is tokenizer.json as it stands. For three, transformers takes only the vocabulary,
the merges and the post-processor from the file, and the rest from the class; `_PIPELINES` has that rest.
"""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

from hpcpar.core.errors import InputError
from hpcpar.io.models.pretrained import read_json, read_text, tokenizer_from

_AS_IT_STANDS = None, "PreTrainedTokenizer", "TokenizersBackend"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": {"unk_token": _END, "bos_token": _END, "eos_token": _END},
    "Qwen2Tokenizer": {"unk_token": _END, "eos_token": _END, "pad_token": _END},
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
}
_ROLES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"

Settings = dict[str, Any]
"""Those of tokenizer_config.json."""


def _byte_level(add_prefix_space: bool, use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def _gpt2(settings: Settings) -> dict[str, Any]:
    words = _byte_level(bool(settings.get("add_prefix_space")), use_regex=True)
    return {"normalizer": None, "pre_tokenizer": words, "decoder": words}


def _qwen2(settings: Settings) -> dict[str, Any]:
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    as_bytes = _byte_level(bool(settings.get("add_prefix_space")), use_regex=False)
    both = {"type": "Sequence", "pretokenizers": [words, as_bytes]}
    return {"normalizer": {"type": "NFC"}, "pre_tokenizer": both, "decoder": as_bytes}


def _llama(settings: Settings) -> dict[str, Any]:
    has_prefix = settings.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if settings.get("legacy") else "first"
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


_PIPELINES = {"GPT2Tokenizer": _gpt2, "Qwen2Tokenizer": _qwen2, "LlamaTokenizer": _llama}


def _class_of(config: dict[str, Any], settings: Settings, described: dict[str, Any]) -> str | None:
    """The key of `_PIPELINES` that `AutoTokenizer` would choose, or None for the file as it stands."""
    named = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast") or None
    model_type = config.get("model_type")
    if model_type in ("mistral", "ministral") or described["model"].get("type") != "BPE":
        return None
    if model_type == "qwen2" or (model_type == "qwen3" and named is None):
        return "Qwen2Tokenizer"
    if named == "LlamaTokenizer" and "ByteLevel" in json.dumps(
        [described.get("pre_tokenizer"), described.get("decoder")]
    ):
        return None
    if named not in (*_PIPELINES, *_AS_IT_STANDS):
        warnings.warn(f"{named} is not implemented, so tokenizer.json is used as it stands", stacklevel=2)
    return named if named in _PIPELINES else None


def _content(token: Any) -> str:
    """A special token is its text, or an object with that and its flags."""
    return str(token["content"] if isinstance(token, dict) else token)


class Tokenizer:
    """The tokenizer of the model in `folder`.

    Attributes:
        backend: a `tokenizers.Tokenizer`, which cuts and pads nothing.
        special: the text of `bos_token`, `eos_token` and the like, by those names.
        chat_template: Jinja source, or None.
    """

    def __init__(self, folder: Path) -> None:
        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).exists() else {}

        settings = optional("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # only older models keep them in a file of their own
            settings |= optional("special_tokens_map.json")
        described = read_json(path := folder / "tokenizer.json")
        try:
            if kind := _class_of(read_json(folder / "config.json"), settings, described):
                settings = _DEFAULT_TOKENS[kind] | settings
                is_llama = kind == "LlamaTokenizer"
                model = {key: described["model"][key] for key in ("type", "vocab", "merges")}
                described |= _PIPELINES[kind](settings)
                described["model"] = model | {"byte_fallback": is_llama, "fuse_unk": is_llama}
            self.backend = tokenizer_from(json.dumps(described), path)
            self.special = {role: _content(settings[role]) for role in _ROLES if settings.get(role)}
            self._add_missing(settings)
            self.chat_template = _chat_template(folder, settings)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"the tokenizer's files in {folder} are damaged: {error!r}") from error

    def _add_missing(self, settings: Settings) -> None:
        """The settings may name tokens that tokenizer.json does not."""
        import tokenizers

        listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
        flags = "single_word", "lstrip", "rstrip", "normalized", "special"
        for _, token in listed:
            added = tokenizers.AddedToken(token["content"], **{flag: token[flag] for flag in flags if flag in token})
            self.backend.add_tokens([added])
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        named = [*self.special.values(), *map(_content, extra.values() if isinstance(extra, dict) else extra)]
        known = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        self.backend.add_special_tokens([token for token in named if token not in known])

    @property
    def eos_id(self) -> int | None:
        """That of the token that ends a text."""
        return self.backend.token_to_id(self.special["eos_token"]) if "eos_token" in self.special else None


def _chat_template(folder: Path, settings: Settings) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    if isinstance(given := settings.get("chat_template"), list):
        return {entry["name"]: entry["template"] for entry in given}.get("default")
    return given and str(given)
