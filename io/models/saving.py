"""Write a trained model, or its LoRA adapter, as transformers and peft read them.

No rank need hold a whole tensor, so the ranks write the safetensors themselves. Such a file is the length of a JSON
header in 8 bytes, the header, and then each tensor in C order at the offsets that the header gives.
"""

from __future__ import annotations

import contextlib
import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcpar.core.agreement import Ranks, communicator, together
from hpcpar.core.shard import Shard
from hpcpar.io.models.pretrained import ADAPTER, DTYPES, INDEX, SINGLE, read_json
from hpcpar.io.parallel import arrays
from hpcpar.io.parallel.filesystem import check_visible

Tensors = Mapping[str, tuple[tuple[int, ...], str]]
"""The shape and the name of the type of each."""

FILE_BYTES = 5 * 10**9
_COPIED = ["generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"]
_COPIED += ["vocab.json", "merges.txt"]
"""What is copied from a model to its trained version."""


@contextlib.contextmanager
def _replacing_folder(comm: Any, target: Path) -> Iterator[Path]:
    """A new folder that takes the place of `target` once the block has succeeded. Collective."""
    partial = target.with_name(f".partial.{target.name}")
    old = target.with_name(f".old.{target.name}")
    with together(comm, f"write {target}"):
        if comm.rank == 0:
            for leftover in (partial, old):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir(parents=True)
    try:
        yield partial
        with together(comm, f"write {target}"):
            if comm.rank == 0:
                if target.exists():
                    target.rename(old)
                partial.rename(target)
    finally:
        if comm.rank == 0:
            shutil.rmtree(partial if partial.exists() else old, ignore_errors=True)


def _bytes_of(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _write_file(comm: Any, path: Path, tensors: Tensors, shard_of: Callable[[str], Shard]) -> None:
    codes = {name: code for code, name in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in sorted(tensors, key=lambda name: -np.dtype(tensors[name][1]).itemsize):  # which keeps all aligned
        shape, dtype = tensors[name]
        header[name] = {
            "dtype": codes[dtype],
            "shape": shape,
            "data_offsets": [end, end := end + _bytes_of(shape, dtype)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with together(comm, f"write {path}"):
        if comm.rank == 0:
            path.write_bytes(len(text).to_bytes(8, "little") + text)
    check_visible(comm, path)
    file = arrays.SharedFile(path, writing=True)
    for name, (_, dtype) in tensors.items():
        with together(comm, f"write {path}"):
            values, start, whole = shard_of(name)
        block = arrays.Block(tuple(whole), tuple(start), values.astype(dtype, copy=False))
        arrays.write(comm, file, 8 + len(text) + header[name]["data_offsets"][0], block)
    with together(comm, f"write {path}"):
        file.close()


def _in_files(tensors: Tensors) -> dict[str, Tensors]:
    """The tensors of each file, which has up to `FILE_BYTES` unless one is larger."""
    groups: list[dict[str, Any]] = []
    room = 0
    for name, tensor in tensors.items():
        if _bytes_of(*tensor) > room:
            groups.append({})
            room = FILE_BYTES
        groups[-1][name] = tensor
        room -= _bytes_of(*tensor)
    if len(groups) == 1:
        return {SINGLE: tensors}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}


def write_model(comm: Ranks, target: Path, source: Path, tensors: Tensors, shard_of: Callable[[str], Shard]) -> None:
    """The model of the folder `source`, with other weights. Collective; `target` is replaced once all is written.

    `shard_of(name)` gives this rank's box of a tensor in NumPy, in its shape or flat. The boxes cover it once.
    """
    comm = communicator(comm)
    files = _in_files(tensors)
    with _replacing_folder(comm, target) as folder:
        with together(comm, f"write {target}"):
            if comm.rank == 0:
                for path in (path for pattern in _COPIED for path in source.glob(pattern) if path.is_file()):
                    shutil.copyfile(path, folder / path.name)
                _, dtype = max(tensors.values(), key=lambda tensor: math.prod(tensor[0]))
                config = read_json(source / "config.json") | {"dtype": dtype, "torch_dtype": dtype}
                (folder / "config.json").write_text(json.dumps(config, indent=2))
                if len(files) > 1:
                    total = {"total_size": sum(_bytes_of(*tensor) for tensor in tensors.values())}
                    weight_map = {name: file for file, names in files.items() for name in names}
                    (folder / INDEX).write_text(json.dumps({"metadata": total, "weight_map": weight_map}, indent=2))
        for file, its_tensors in files.items():
            _write_file(comm, folder / file, its_tensors, shard_of)


def write(comm: Ranks, target: Path, source: Path, tensors: Mapping[str, NDArray[Any]]) -> None:
    """As `write_model`, where each rank gives some whole `tensors`."""
    mine = {name: (tensor.shape, tensor.dtype.name) for name, tensor in tensors.items()}
    every = {name: tensor for theirs in communicator(comm).allgather(mine) for name, tensor in theirs.items()}
    write_model(comm, target, source, every, lambda name: _whole(tensors.get(name), every[name][0]))


def _whole(tensor: NDArray[Any] | None, shape: tuple[int, ...]) -> Shard:
    return Shard(np.empty(0) if tensor is None else tensor.reshape(-1), (0,), (math.prod(shape),))


def write_adapter(comm: Ranks, target: Path, config: Mapping[str, Any], tensors: Mapping[str, NDArray[Any]]) -> None:
    """An adapter with this `config`, of `tensors` that all ranks hold. Collective."""
    comm = communicator(comm)
    stored = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    shapes = {name: (tensor.shape, tensor.dtype.name) for name, tensor in stored.items()}
    with _replacing_folder(comm, target) as folder:
        with together(comm, f"write {target}"):
            if comm.rank == 0:
                (folder / ADAPTER).write_text(json.dumps(config, indent=2))
        path = folder / "adapter_model.safetensors"
        _write_file(comm, path, shapes, lambda name: _whole(None if comm.rank else stored[name], shapes[name][0]))
