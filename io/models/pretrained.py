"""Pretrained models as Hugging Face lays them out: in a folder, or on the hub, with weights in safetensors."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcpar.core.agreement import Ranks, communicator, together
from hpcpar.core.errors import InputError, missing_extra
from hpcpar.io.parallel.filesystem import check_same
from hpcpar.io.tabular.text import open_text

try:
    import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
    import safetensors
    import tokenizers
except ImportError as error:
    raise missing_extra(str(error.name), "all") from error

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
"""NumPy's names for those of safetensors."""
ADAPTER = "adapter_config.json"
_OPTIONAL = [
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
    ADAPTER,
]
"""The small files that a model on the hub may have, besides config.json and tokenizer.json."""
_LARGEST_JSON = 1 << 28
_SAMPLE = 1 << 20


def locate(comm: Ranks, model: str | os.PathLike[str], *, weights: bool) -> Path:
    """The model's folder. From the hub, rank 0 fetches its small files, and if asked its weights. Collective."""
    comm = communicator(comm)
    folder = Path(model).expanduser()
    with together(comm, f"fetch {model}"):
        if comm.rank == 0 and not folder.is_dir():
            if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(model)):
                raise InputError(f"{model} is neither a model's folder nor a name on the hub")
            folder = _download(str(model), weights)
    folder = Path(comm.bcast(folder))
    files = [*folder.glob("*.json"), *folder.glob("*.safetensors")] if comm.rank == 0 else None
    check_same(comm, comm.bcast(files))
    return folder


def _download(name: str, weights: bool) -> Path:
    from hpcpar.io.models.hub import Repository

    repository = Repository(name)
    repository.fetch(["tokenizer.json"])
    for file in _OPTIONAL:
        repository.fetch_if_present(file)
    if weights and not repository.fetch_if_present(SINGLE):
        sharded = repository.fetch_if_present(INDEX)
        repository.fetch(_shards(repository.folder) if sharded else [SINGLE])
    return repository.folder


def _shards(folder: Path) -> list[str]:
    """The files that the folder's index names."""
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{folder / INDEX} has no weight_map")
    return sorted({Path(str(name)).name for name in weight_map.values()})


def read_text(path: Path) -> str:
    """One of a model's small files."""
    with open_text(path) as file:
        if len(text := file.read(_LARGEST_JSON + 1)) > _LARGEST_JSON:
            raise InputError(f"{path} is longer than the {_LARGEST_JSON:,} characters that it may be")
    return text


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    try:
        found = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold a JSON object")
    return found


def read_tokenizer(folder: Path) -> Any:
    """The model's tokenizer.json, as it stands."""
    return tokenizer_from(read_text(path := folder / "tokenizer.json"), path)


def tokenizer_from(text: str, path: Path) -> Any:
    """The tokenizer that JSON from `path` describes, set to cut and pad nothing."""
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is damaged: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "np") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from error
    except MemoryError as error:
        raise InputError(f"{path} is too large for this process's address space: see `ulimit -v`") from error


class Weights:
    """A folder's tensors, of which only the headers have been read. `shapes` and `dtypes` name them all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths = [folder / SINGLE]
        if not self._paths[0].exists() and (folder / INDEX).exists():
            self._paths = [folder / name for name in _shards(folder)]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._files: dict[str, Path] = {}
        self._stored_as: dict[str, str] = {}
        for path in self._paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    if (kind := (tensor := file.get_slice(name)).get_dtype()) not in DTYPES:
                        raise InputError(f"{path}: {name} is of type {kind}; quantized weights are not implemented")
                    if name in self._files:
                        raise InputError(f"{name} is in both {self._files[name]} and {path}; remove the stale one")
                    self.shapes[name] = tuple(tensor.get_shape())
                    self.dtypes[name] = DTYPES[kind]
                    self._files[name] = path

    def rename(self, stored: str, name: str) -> None:
        """Offer a tensor under another name than its file's."""
        self.shapes[name] = self.shapes.pop(stored)
        self.dtypes[name] = self.dtypes.pop(stored)
        self._files[name] = self._files.pop(stored)
        self._stored_as[name] = stored

    def read(self, name: str, index: tuple[slice, ...] | None = None, *, as_stored: bool = False) -> NDArray[Any]:
        """One tensor, or a box of it, in float32 unless `as_stored`. Its file is mapped only meanwhile."""
        index = index or tuple(slice(0, length) for length in self.shapes[name])
        if not all(shape := [span.stop - span.start for span in index]):
            return np.empty(shape, np.float32)
        with _opened(self._files[name]) as file:
            stored = file.get_slice(self._stored_as.get(name, name))[index]
        values: NDArray[Any] = np.require(stored, stored.dtype if as_stored else np.float32, ["C", "W"])
        if not np.isfinite(values).all():
            raise InputError(f"{self._files[name]}: {name} holds NaN or infinity")
        return values

    def fingerprint(self) -> str:
        """Tells these weights from others, by both ends of each file."""
        digest = hashlib.sha256()
        for path in self._paths:
            with path.open("rb") as file:
                digest.update(file.read(_SAMPLE))
                file.seek(max(path.stat().st_size - _SAMPLE, 0))
                digest.update(file.read())
        return digest.hexdigest()[:16]
