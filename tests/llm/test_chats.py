"""JSON Lines, tokenizers and chat templates."""

import datetime
import json
import os
import shutil

import pytest
import tokenizers
import transformers

import hpcpar as hp
import llamas
from hpcpar.io.models.chat import ChatTemplate
from hpcpar.io.models.tokenizer import Tokenizer
from hpcpar.solvers.llm import Settings, generation, inputs
from hpcpar.solvers.llm.tokenizing import Encoder

DAY = datetime.date(2026, 1, 2)
TEXTS = ["Total:\n\n1. a", "a\t\t1", " ab  c<end> c<new>12", "cafe\u0301 津波 I'LL", "<s> ab</s>c", ""]


def write_tokenizer(folder, is_byte_level):
    """A tokenizer.json that differs from what each class of transformers builds."""
    if is_byte_level:
        symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĉĉ", "12", "ab"]
        merges = [("Ċ", "Ċ"), ("ĉ", "ĉ"), ("1", "2"), ("a", "b")]
    else:
        symbols = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "c", "▁a", "▁c", "▁▁"]
        merges = [("▁", "▁"), ("▁", "a"), ("▁", "c")]
    vocabulary = {symbol: n for n, symbol in enumerate(symbols)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=not is_byte_level))
    if is_byte_level:
        parts = [tokenizers.pre_tokenizers.Digits(True), tokenizers.pre_tokenizers.ByteLevel(False)]
        made.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(parts)
        made.decoder = tokenizers.decoders.ByteLevel()
    else:
        parts = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        made.normalizer = tokenizers.normalizers.Sequence(parts)
        made.add_special_tokens(symbols[:3])
        made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    made.add_special_tokens(["<end>"])
    made.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("is_byte_level", "settings"),
    [
        (True, {}),
        (True, {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<new>"]}),
        (True, {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}),
        (True, {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<end>"}),
        (True, {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<new>"}),
        (True, {"tokenizer_class": "LlamaTokenizerFast", "bos_token": None, "unk_token": None, "eos_token": "<end>"}),
        (False, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": True}),
        (False, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        (False, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ],
)
def test_tokens_are_those_of_autotokenizer(tmp_path, kind, is_byte_level, settings):
    write_tokenizer(tmp_path, is_byte_level)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = Tokenizer(tmp_path)
    assert ours.eos_id == theirs.eos_token_id
    for text in TEXTS:
        assert (ids := ours.backend.encode(text).ids) == theirs(text).input_ids, text
        assert ours.backend.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


CHAT = [
    {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, ["a", "b", "c", "b"], strict=True)
]
OPEN = "{% if add_generation_prompt %}<assistant>{% endif %}"


@pytest.mark.parametrize(
    ("source", "answers"),
    [
        (llamas.CHAT_TEMPLATE, ["b<end>", "b<end>"]),
        (  # only the last answer shows its reasoning
            "{% for m in messages %}<{{ m.role }}>{{ '(why)' if loop.last and m.role == 'assistant' }}"
            "{{ m.content }}<end>{% endfor %}" + OPEN,
            ["b<end>", "(why)b<end>"],
        ),
        (  # the last question gets a note
            "{% for m in messages %}{{ '!' if m.role == 'user' and loop.revindex < 3 }}"
            "[{{ m.content | upper }}]{{ eos_token if m.role == 'assistant' }}{% endfor %}",
            ["B]</s>", "[B]</s>"],
        ),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}{{ m.content }}.{% endgeneration %} {{ strftime_now('%Y') }}{% endif %}{% endfor %}",
            ["b.", "b."],
        ),
    ],
)
def test_the_assistants_turns(source, answers):
    text, spans = ChatTemplate(source, {"eos_token": "</s>"}, DAY).with_answers(CHAT)
    assert [text[slice(*span)].strip() for span in spans] == answers


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "damaged"),
        (None, "no chat template"),
    ],
)
def test_templates_that_fail(source, message):
    with pytest.raises(hp.InputError, match=message):
        ChatTemplate(source, {}, DAY).prompt(CHAT)


def read(world, model, path, **options):
    settings = Settings(**{"steps": 1, "batch": 1, "length": 40} | options)
    return inputs.read_data(world, path, Encoder(model, 1000, DAY), settings, for_training=True)


def test_files_as_users_save_them(world, chatty, tmp_path):
    records = llamas.write_chats(clean := tmp_path / "clean.jsonl")
    text = clean.read_text()
    variants = {
        "WINDOWS.JSONL": "\ufeff\r\n" + text.replace("\n", "\r\n \r\n"),
        "chats.json": text.rstrip(),
        "chats.txt": text.replace('"role"', '"Role"').replace('"user"', '"User"').replace('"text"', '"TEXT"'),
        "exported": "\n".join(json.dumps({"id": 1, "text": None, "messages": None, "score": 2} | r) for r in records),
    }
    for name, content in variants.items():
        (tmp_path / name).write_bytes(content.encode())
        assert read(world, chatty, tmp_path / name, ignore_keys=["Score"]).case == read(world, chatty, clean).case


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "no JSON"),
        ('["a"]', "must be one JSON object"),
        ('{"instruction": "a", "output": "b"}', "has instruction, output, and needs"),
        ('{"prompt": "a"}', "has prompt, and needs"),
        ('{"text": "a", "score": 1}', "--ignore-keys score"),
        ('{"text": "a", "Text": "b"}', "a key twice"),
        ('{"text": "\\ud83d"}', "half of a surrogate"),
        ('{"text": ""}', "no token to predict"),
        ('{"messages": "a"}', "must be a list"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no message of the assistant"),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', "the role 'gpt'"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}', "role, content, weight.*-keys weight"),
        ('{"messages": [{"role": "assistant", "content": 3}]}', "content must be a string"),
    ],
)
def test_a_bad_line_is_named(world, chatty, tmp_path, line, message):
    (path := tmp_path / "data.jsonl").write_text(f'{{"text": "ab"}}\n\n{line}\n')
    with pytest.raises(hp.InputError, match=f"data.jsonl, line 3: .*{message}"):
        read(world, chatty, path)


def test_keys_are_ignored_in_messages_too(world, chatty, tmp_path):
    (clean := tmp_path / "clean.jsonl").write_text(json.dumps({"messages": CHAT}))
    (path := tmp_path / "data.jsonl").write_text(json.dumps({"messages": [m | {"Sent": "noon"} for m in CHAT]}))
    assert read(world, chatty, path, ignore_keys="sent").case == read(world, chatty, clean).case


def test_a_pipe_of_prompts_is_not_taken_for_empty(world, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(hp.InputError, match="no regular file"):
        generation.read_prompts(world, tmp_path / "pipe")


def test_too_long_examples_are_counted(world, chatty, tmp_path, capfd):
    records = [{"text": "d" * 11}, {"prompt": "d", "completion": "e" * 9}, {"prompt": "d", "completion": "e"}]
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = read(world, chatty, path, length=5)
    assert data.too_long == 2
    said = capfd.readouterr().err
    assert "left out: line 2" in said and "cut into pieces: line 1" in said
    assert data.corpus.batch(range(data.corpus.rows), world, [0]).predicted == 11 + 2
    path.write_text(json.dumps(records[1]))
    with pytest.raises(hp.InputError, match="all 1 are longer than --length 5"):
        read(world, chatty, path, length=5)


def test_messages_as_prompt_and_completion(world, chatty, tmp_path):
    (path := tmp_path / "data.jsonl").write_text(json.dumps({"prompt": CHAT[:3], "completion": CHAT[3:]}))
    (targets,) = read(world, chatty, path).corpus.batch([0], world, [0]).targets
    assert transformers.AutoTokenizer.from_pretrained(chatty).decode(targets[targets >= 0]).strip() == "b<end>"


def test_a_seed_shuffles_whole_examples(world, chatty, tmp_path):
    llamas.write_chats(path := tmp_path / "data.jsonl")

    def examples(seed):
        corpus = read(world, chatty, path, seed=seed).corpus
        batch = corpus.batch(corpus.rows_of(1, corpus.rows), world, [0])
        found = (t[d == n] for t, d in zip(batch.targets, batch.documents, strict=True) for n in range(d.max() + 1))
        return [targets[targets >= 0].tolist() for targets in found]

    assert examples(1) != examples(None)
    assert sorted(examples(1)) == sorted(examples(None))


def test_a_model_without_a_template_still_takes_completions(world, chatty, tmp_path):
    model = shutil.copytree(chatty, tmp_path / "in")
    (model / "chat_template.jinja").unlink()
    (path := tmp_path / "data.jsonl").write_text('{"prompt": "a", "completion": "d"}')
    assert read(world, model, path).corpus.examples == 1
