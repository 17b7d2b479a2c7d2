"""Tiny models with random weights, a text for them, and torch's results."""

import json

import numpy as np

WORDS = [f"w{n}" for n in range(40)]


def write_model(folder, kind="llama", dtype="float32", shard="1GB", **options):
    """Returns the folder."""
    import tokenizers
    import torch
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 4, "vocab_size": len(WORDS) + 3, "eos_token_id": None, "pad_token_id": 3}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | options))
    for p in model.parameters():
        p.data.normal_(p.ndim == 1, 0.3)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def write_text(path, count=150):
    """Returns its ids."""
    ids = np.random.default_rng(0).integers(12, size=count)
    path.write_text(" ".join(WORDS[n] for n in ids))
    return ids


CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
LETTERS = "abcdefgh"


def write_chat_model(folder, kind="llama", template=CHAT_TEMPLATE, **options):
    """With a byte-level BPE tokenizer, which `AutoTokenizer` takes for any type of model. Returns the folder."""
    import tokenizers
    import transformers

    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġc", "ĊĊ", "ĉĉ"]
    merges = [("a", "b"), ("Ġ", "c"), ("Ċ", "Ċ"), ("ĉ", "ĉ")]
    tokenizer = transformers.GPT2Tokenizer(
        {symbol: n for n, symbol in enumerate(symbols)}, merges, eos_token="<end>", chat_template=template
    )
    tokenizer.add_tokens(["<system>", "<user>", "<assistant>"], special_tokens=True)
    write_model(folder, kind, vocab_size=len(tokenizer), pad_token_id=None, **options)
    tokenizer.save_pretrained(folder)
    return folder


def write_chats(path, count=11, seed=0):
    """JSON Lines of chats of one or two turns, prompts with completions, and texts. Returns the records."""
    rng = np.random.default_rng(seed)

    def words():
        return " ".join("".join(rng.choice(list(LETTERS), 2)) for _ in range(rng.integers(1, 3)))

    def record(n):
        if n % 4 == 3:
            return {"prompt": f"{words()}:", "completion": f" {words()}"} if n % 8 == 3 else {"text": words()}
        return {"messages": [{"role": role, "content": words()} for role in ["user", "assistant"] * (1 + n % 2)]}

    records = [record(n) for n in range(count)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


def labeled(tokenizer, record):
    """A record's ids by transformers, and its labels: -100 for all but the answers."""
    if "messages" not in record:
        given = len(tokenizer(record["prompt"]).input_ids) if "prompt" in record else 0
        text = record.get("text") or record["prompt"] + record["completion"]
        ids = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
        return ids, [-100] * given + ids[given:]
    messages = record["messages"]
    ids = tokenizer.apply_chat_template(messages).input_ids
    labels = [-100] * len(ids)
    for n in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        start = len(tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True).input_ids)
        stop = len(tokenizer.apply_chat_template(messages[: n + 1]).input_ids)
        labels[start:stop] = ids[start:stop]
    return ids, labels


def mean_loss(model, examples):
    """Over the labels of examples that each run alone."""
    import torch

    counts = [sum(label >= 0 for label in labels[1:]) for _, labels in examples]
    losses = [model(torch.tensor([ids]), labels=torch.tensor([labels])).loss for ids, labels in examples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def torch_chat_losses(model, examples, steps, batch, length, lr, schedule="constant_with_warmup", warmup=0):
    """Trains the model. A step has the examples that fill its rows, but none shares a sequence with another."""
    import torch
    import transformers

    rows = []
    for example in examples:
        if not rows or sum(len(ids) for ids, _ in [*rows[-1], example]) > length:
            rows.append([])
        rows[-1].append(example)
    batch = min(batch, len(rows))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr)
    scheduler = transformers.get_scheduler(schedule, optimizer, warmup, steps)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = mean_loss(model, [e for n in range(step * batch, (step + 1) * batch) for e in rows[n % len(rows)]])
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def with_lora(model, rank, alpha, seed=0):
    """peft's LoRA on a model, from our initial weights."""
    import peft
    import torch

    from hpcpar.solvers.llm import lora

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear"))
    for name, p in adapted.named_parameters():
        if "lora_A" in name:
            ours = name.removeprefix("base_model.model.").replace(".default", "")
            p.data = torch.from_numpy(lora.initial(ours, tuple(p.shape), seed))
    return adapted


def load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def torch_losses(model, ids, steps, batch, length, lr, clip=None):
    """Trains the model."""
    import torch

    windows = torch.as_tensor(np.array(ids[: len(ids) // length * length])).reshape(-1, length)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    losses = []
    for step in range(steps):
        rows = windows[torch.arange(step * batch, (step + 1) * batch) % len(windows)]
        optimizer.zero_grad()
        (loss := model(rows, labels=rows).loss).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
    return losses


def torch_logits(folder, ids):
    """transformers', after each token."""
    import torch

    return load(folder)(torch.tensor([ids])).logits[0].detach().numpy()


def greedy(model, ids, count):
    """transformers' likeliest next tokens."""
    import torch

    return model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count)[0, len(ids) :].tolist()


def check_logits(world, folder, ids, prompt, tp=1):
    """Ours against transformers', after the first `prompt` tokens and after each later one."""
    from hpcpar.solvers.llm.config import Config
    from hpcpar.solvers.llm.decoder import Decoder

    decoder = Decoder(world, Config.read(folder), folder, tp)
    found = [decoder.prefill(np.array(ids[:prompt])), *map(decoder.decode, ids[prompt:])]
    np.testing.assert_allclose(found, torch_logits(folder, ids)[prompt - 1 :], atol=1e-3, rtol=0)
