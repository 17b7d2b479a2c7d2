"""SmolLM2 against transformers: print the table for docs/language-models.md. It takes minutes, and 5 GB of disk."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from llamas import load, torch_losses

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "LICENSE"
BIN = Path(sys.executable).parent
PROMPT = "When the sea draws back from the beach after an earthquake, you should"
RUNS = {
    "one rank": [(10, 1, "")],
    "`--pp 3`": [(10, 3, "--pp 3")],
    "`--dp 2 --cp 2`": [(10, 4, "--dp 2 --cp 2")],
    "5 steps with `--pp 2 --schedule zb-v`, resumed with `--dp 3`": [(5, 2, "--pp 2 --schedule zb-v"), (10, 3, "")],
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


def main():
    import transformers

    model = load(MODEL)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    ids = model.generate(prompt, do_sample=False, max_new_tokens=20)
    count = prompt.shape[1]
    logits = model(ids).logits[0, count - 1 :].detach().numpy()
    losses = torch_losses(model, tokenizer(TEXT.read_text()).input_ids, 10, 3, 32, 1e-5)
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
        with tempfile.TemporaryDirectory() as out:
            for steps, ranks, mesh in parts:
                words = "--steps", steps, "--batch", 3, "--length", 32, "--out", out, *mesh.split()
                launch(ranks, BIN / "hpcpar", "train", MODEL, TEXT, *words)
            error = np.abs(np.subtract(json.loads(Path(out, "summary.json").read_text())["losses"], losses)).max()
            print(f"| 10 steps, {name} | losses {error:.0e} |", flush=True)


if __name__ == "__main__":
    write_logits(sys.argv[1]) if sys.argv[1:] else main()
