"""SmolLM2 against transformers: print the table for docs/language-models.md. It takes minutes, and 5 GB of disk."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from llamas import labeled, load, torch_chat_losses, torch_losses, with_lora

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "LICENSE"
BIN = Path(sys.executable).parent
PROMPT = "When the sea draws back from the beach after an earthquake, you should"
RUNS = {
    "one rank": [(6, 1, "")],
    "`--dp 2 --cp 2`": [(6, 4, "--dp 2 --cp 2")],
    "3 steps with `--pp 2 --schedule zb-v`, resumed with `--dp 3`": [(3, 2, "--pp 2 --schedule zb-v"), (6, 3, "")],
}
CHAT_RUNS = {
    "chats, 3 steps with `--tp 2`, resumed with `--shard`": [(3, 2, "--tp 2"), (6, 2, "--shard")],
    "chats with LoRA, beside peft, on the same meshes": [(3, 2, "--tp 2 --lora 8"), (6, 2, "--shard --lora 8")],
}


def launch(ranks, *words):
    subprocess.run(list(map(str, [BIN / "mpiexec", "-n", ranks, *words])), check=True, timeout=1800, stdout=sys.stderr)


def write_logits(folder):
    """Under mpiexec."""
    import hpcpar as hp
    from hpcpar.io.models import pretrained
    from hpcpar.solvers.llm.config import Config
    from hpcpar.solvers.llm.decoder import Decoder

    world = hp.init()
    ids, prompt = json.loads(Path(folder, "ids").read_text())
    source = pretrained.locate(world.comm, MODEL, weights=True)
    decoder = Decoder(world, Config.read(source), source)
    logits = [
        world.to_host(row) for row in (decoder.prefill(np.array(ids[:prompt])), *map(decoder.decode, ids[prompt:]))
    ]
    if world.rank == 0:
        np.save(Path(folder, "logits.npy"), logits)


def chats():
    """Sums and lists, some in two turns. `AutoTokenizer` and tokenizer.json differ on the lists."""
    for n in range(12):
        turns = [f"Add {n} and {3 * n}.", f"Total:\n\n1. {4 * n}", "And twice that?", f"a\t\t{8 * n}"][
            : 2 + 2 * (n % 2)
        ]
        yield {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}


def print_loss_error(name, parts, data, expected, *options):
    with tempfile.TemporaryDirectory() as out:
        for steps, ranks, mesh in parts:
            launch(ranks, BIN / "hpcpar", "train", MODEL, data, "--steps", steps, *options, "--out", out, *mesh.split())
        error = np.abs(np.subtract(json.loads(Path(out, "summary.json").read_text())["losses"], expected)).max()
    print(f"| {name} | losses {error:.0e} |", flush=True)


def main():
    import transformers

    model = load(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    ids = model.generate(prompt, do_sample=False, max_new_tokens=20)
    count = prompt.shape[1]
    logits = model(ids).logits[0, count - 1 :].detach().numpy()
    losses = torch_losses(model, tokenizer(TEXT.read_text()).input_ids, 6, 3, 32, 1e-5)
    print("| run | largest difference from transformers |\n|---|---|")
    for ranks in (1, 3):
        with tempfile.TemporaryDirectory() as out:
            Path(out, "ids").write_text(json.dumps([ids[0].tolist(), count]))
            launch(ranks, sys.executable, __file__, out)
            launch(ranks, BIN / "hpcpar", "generate", MODEL, "--prompt", PROMPT, "--tokens", 20, "--out", out)
            tokens = json.loads(Path(out, "summary.json").read_text())["tokens"]
            same = "the same" if tokens == ids[0, count:].tolist() else "other"
            error = np.abs(np.load(Path(out, "logits.npy")) - logits).max()
            print(f"| generating 20 tokens, ranks: {ranks} | logits {error:.0e}; {same} tokens |")
    for name, parts in RUNS.items():
        print_loss_error(f"a text, {name}", parts, TEXT, losses, "--batch", 3, "--length", 32)
    examples = [labeled(tokenizer, record) for record in chats()]
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "chats.jsonl")).write_text("".join(json.dumps(record) + "\n" for record in chats()))
        for name, parts in CHAT_RUNS.items():
            model, lr = (with_lora(load(MODEL), 8, 8), 1e-3) if "LoRA" in name else (load(MODEL), 1e-5)
            losses = torch_chat_losses(model, examples, 6, 2, 140, lr)
            print_loss_error(name, parts, data, losses, "--batch", 2, "--length", 140, "--lr", lr)


if __name__ == "__main__":
    write_logits(sys.argv[1]) if sys.argv[1:] else main()
