"""Plain text, and files that are neither that nor JSON Lines."""

import gzip
import json

import numpy as np
import pytest

import hpcpar as hp
from hpcpar.io.models import pretrained
from hpcpar.solvers.llm import Settings, text, train
from llamas import write_text

CHAT = {"messages": [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]}
CHATS = (json.dumps(CHAT) + "\n") * 20
PAIRS = [{"prompt": "w1", "completion": "w2"}] * 20


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("titled", "# My chats\n" + CHATS, "line 1: it is no JSON"),
        ("printed", f"{CHAT}\n" * 20, "line 1: it is no JSON"),
        ("turns", (json.dumps(CHAT["messages"]) + "\n") * 20, "in JSON"),
        ("one line", json.dumps(PAIRS), "JSON"),
        ("indented", json.dumps(PAIRS, indent=2), "JSON"),
        ("object", json.dumps({"train": PAIRS}, indent=2), "JSON"),
        ("strings", json.dumps(['w1 "w2"', "w3"] * 20, indent=2), "JSON"),
        ("rows.csv", "w1 w2,w3\n" * 20, "in CSV"),
        ("commas", "prompt,completion\n" + "w1 w2,w3\n" * 20, "in CSV"),
        ("semicolons", '\n"ID";"Text"\n' + '1;"w3"\n' * 20, "in CSV"),
        ("exported", "sep=,\nMy data,,\nprompt,completion\n" + "w1 w2,w3\n" * 20, "in CSV"),
        ("tabs", "\tinstruction\toutput\n" + "0\tw1\tw3\n" * 20, "in CSV"),
        ("train.parquet", b"PAR1\x15\x04\x00", "in Parquet"),
        ("parquet", b"PAR1\x15\x04\x00", "is binary"),
        ("chat.jsonl.gz", gzip.compress(CHATS.encode()), "is binary"),
        ("no zeros", bytes(range(1, 256)), "is binary"),
        ("utf-16", "w1 w2".encode("utf-16"), "save it as UTF-8"),
        ("latin-1", "w1 café w2".encode("latin-1"), "save it as UTF-8"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "bytes",
)
def test_what_is_no_plain_text(world, tiny, tmp_path, name, content, message):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(hp.InputError, match=message):
        train(tiny, path, tmp_path / "out", Settings(steps=1, batch=1, length=2), world=world)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "content",
    [
        "[Illustration]\nw1 w2",
        "[1] w1, w2\n[2] w3",
        '["w1," said she.]\nw2',
        "{w1} w2",
        '"w1," he said.\n"w2."',
        "Text, and what it means\nw1, w2",
        "A long\ntext,\nw1",
        "one,two\nw1 café 津波",
        'A request is\n\n{"text": "w1"}\n\nand its answer is w2.',
    ],
)
def test_prose_that_resembles_records(world, tiny, tmp_path, content):
    (tmp_path / "book.txt").write_text(content, "utf-8")
    tokenizer = pretrained.read_tokenizer(tiny)
    assert not text.is_json_lines(tmp_path / "book.txt")
    assert text.read_share(world, tmp_path / "book.txt", tokenizer, 40).tolist() == tokenizer.encode(content).ids


def test_a_long_text_and_its_batches(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_PIECE", 16)
    ids = write_text(tmp_path / "text")
    np.testing.assert_equal(text.read(tmp_path / "text", pretrained.read_tokenizer(tiny), 40), ids)
    epochs = np.concatenate([text.batch(np.arange(20), step, 4, 3, seed=1) for step in range(3)])[:, 0].reshape(2, 6)
    assert np.sort(epochs).tolist() == [[0, 3, 6, 9, 12, 15]] * 2 and epochs[0].tolist() != epochs[1].tolist()


@pytest.mark.parametrize("piece", [5, 16, 1000])
def test_pieces_have_the_tokens_of_the_whole(world, chatty, tmp_path, monkeypatch, piece):
    monkeypatch.setattr(text, "_PIECE", piece)
    content = "ab c 津波 ab\n\n1. a\t\tcafé  c ab c" * 7
    (tmp_path / "text").write_bytes(content.replace("\n", "\r\n").encode("utf-8-sig"))
    tokenizer = pretrained.read_tokenizer(chatty)
    assert text.read_share(world, tmp_path / "text", tokenizer, 1000).tolist() == tokenizer.encode(content).ids
