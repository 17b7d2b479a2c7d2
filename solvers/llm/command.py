"""`hpcpar train`, `hpcpar generate` and `hpcpar plan`."""

import dataclasses
import json
import shlex
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import hpcpar as hp
from hpcpar import cli, pipeline
from hpcpar.io.parallel.atomic import replacing
from hpcpar.solvers import llm
from hpcpar.solvers.llm import generation, planning, settings

Model = Annotated[str, Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")]
Batch = Annotated[int, Option(help="The rows of a step, over all ranks.")]
Length = Annotated[int, Option(help="The tokens of a row.")]
Tensor = Annotated[int, Option(help="Tensor parallelism: ranks that split each matrix.")]
Lora = Annotated[int | None, Option(metavar="RANK", help="Train only LoRA adapters of this rank.")]
Precision = Annotated[str, Option(metavar="|".join(settings.PRECISIONS), help="Of products and attention on a GPU.")]
Offload = Annotated[bool, Option("--offload", help="On a GPU, keep the optimizer's moments on the host.")]
IgnoreKeys = Annotated[str, Option(metavar="KEY,...", help="Keys of JSON Lines to leave out.", show_default=False)]
_SCHEDULES = f"One of {', '.join(pipeline.SCHEDULES)}; auto is 1f1b, or with --shard breadth-first."


def _settings(given: dict[str, Any]) -> llm.Settings:
    """From those of a command's parameters that are settings."""
    return llm.Settings(**{f.name: given[f.name] for f in dataclasses.fields(llm.Settings) if f.name in given})


@cli.command
def train(
    options: cli.Options,
    model: Model,
    text: Annotated[Path, Argument(metavar="DATA", help="Text; or JSON Lines of texts, completions or chats.")],
    steps: Annotated[int, Option(help="In all; raise it to go on.")],
    batch: Batch,
    length: Length,
    dp: Annotated[int | None, Option(help="Data parallelism; by default the ranks left over.")] = None,
    pp: Annotated[int, Option(help="Pipeline parallelism: ranks that split the layers.")] = 1,
    cp: Annotated[int, Option(help="Context parallelism: ranks that split each row.")] = 1,
    tp: Tensor = 1,
    shard: Annotated[bool, Option("--shard", help="Split the parameters among the replicas (ZeRO-3, FSDP).")] = False,
    schedule: Annotated[str, Option(metavar="NAME", help=_SCHEDULES)] = "auto",
    chunks: Annotated[int | None, Option(help="The stages on each rank.")] = None,
    microbatches: Annotated[int | None, Option(help="In each pipeline; at most its rows.")] = None,
    recompute: Annotated[bool, Option("--recompute", help="Keep only the inputs of waiting stages.")] = False,
    offload: Offload = False,
    memory: Annotated[str | None, Option(metavar="SIZE", help="What a rank may take; by default its share.")] = None,
    lr: Annotated[float, Option(help="The learning rate, at its highest.")] = llm.Settings.lr,
    lr_schedule: Annotated[
        str, Option(metavar="|".join(settings.LR_SCHEDULES), help="After the warm-up.")
    ] = "constant",
    warmup: Annotated[int, Option(metavar="STEPS", help="In which the rate rises from 0.")] = 0,
    weight_decay: float = llm.Settings.weight_decay,
    clip: Annotated[float | None, Option(metavar="NORM", help="Clip the gradient's norm to this.")] = None,
    precision: Precision = "float32",
    lora: Lora = None,
    lora_alpha: Annotated[float | None, Option(help="Scales adapters by alpha / rank; by default the rank.")] = None,
    validation: Annotated[Path | None, Option(metavar="DATA", help="Data whose loss is followed.")] = None,
    validate_every: Annotated[int, Option(metavar="STEPS", help="Beside the start and the end.")] = 100,
    ignore_keys: IgnoreKeys = "",
    keep_dtype: Annotated[bool, Option("--keep-dtype", help="Save in the input's type, not in float32.")] = False,
    seed: Annotated[int | None, Option(help="Shuffle the data.")] = None,
) -> None:
    """Fine-tune a Llama, Mistral or Qwen model on a text or on chats, with AdamW.

    Example: mpiexec -n 4 hpcpar train MODEL chats.jsonl --steps 100 --batch 16 --length 512 --shard --out tuned
    """
    summary = llm.train(model, text, options.out, _settings(locals()), world=options.world, **options.run)
    cli.conclude(options.world, options.out, summary, "{steps:,} steps")


@cli.command
def generate(
    options: cli.Options,
    model: Model,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Taken as typed, unless --chat.")] = None,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="One on each line, or JSON Lines.")] = None,
    tokens: Annotated[int, Option(help="At most so many new ones.")] = 256,
    chat: Annotated[bool, Option("--chat", help="A prompt is a user's message, for the chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system's message; implies --chat.")] = None,
    temperature: Annotated[float | None, Option(help="Sample; by default the likeliest token is taken.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens that have this much.")] = None,
    seed: Annotated[int | None, Option(help="For sampling; by default a new one.")] = None,
    tp: Tensor = 1,
    batch: Annotated[int, Option(help="The prompts of a file that run together.")] = 16,
    ignore_keys: IgnoreKeys = "",
) -> None:
    """Continue a prompt, or answer it, with a Llama, Mistral or Qwen model.

    Example: mpiexec -n 2 hpcpar generate MODEL --chat --prompt "What is a tsunami?" --tp 2 --out answer
    """
    world = options.world
    out = options.out
    if (prompt is None) == (prompts is None):
        raise hp.InputError("give either --prompt TEXT or --prompts FILE")
    chosen: Any = {"tp": tp, "chat": chat, "system": system, "temperature": temperature, "top_p": top_p, "seed": seed}
    with cli.claim(world, out, lambda summary: "text" in summary or "texts" in summary, overwrite=options.overwrite):
        if prompts is None:
            result = llm.generate(
                model, prompt or "", tokens, world=world, stream=lambda piece: world.print(piece, end=""), **chosen
            )
            world.print()
            summary = cli.write_summary(world, out, result.seconds, tokens=result.tokens, text=result.text)
            return cli.conclude(world, out, summary, f"{len(result.tokens):,} tokens", "summary.json")
        given = generation.read_prompts(world, prompts, [key.strip().lower() for key in ignore_keys.split(",")])
        found = llm.generate_batch(model, given, tokens, batch=batch, world=world, **chosen)
        with world.together(f"write into {out}"):
            if world.rank == 0:
                rows = (
                    {"line": example.line, "prompt": example.prompt, "text": result.text, "tokens": result.tokens}
                    for example, result in zip(given, found, strict=True)
                )
                with replacing(out / "generated.jsonl") as partial:
                    partial.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
        summary = cli.write_summary(world, out, sum(r.seconds for r in found), texts=[r.text for r in found])
    return cli.conclude(world, out, summary, f"{len(found):,} prompts", "generated.jsonl")


@cli.command(needs_folder=False)
def plan(
    options: cli.Options,
    model: Model,
    ranks: Annotated[int, Option(help="Of the job that is planned.")],
    memory: Annotated[str, Option(metavar="SIZE", help="What each rank may take, such as 80GB.")],
    batch: Batch,
    length: Length,
    lora: Lora = None,
    precision: Precision = "float32",
    offload: Offload = False,
    bandwidth: Annotated[str | None, Option(metavar="SIZE", help="A rank's, in a second; by default a node's.")] = None,
) -> None:
    """Rank the meshes and schedules for `train` by simulated time, within a budget of memory.

    Example: hpcpar plan MODEL --ranks 8 --memory 16GB --batch 64 --length 2048
    """
    world = options.world
    job = _settings(locals() | {"steps": 1})
    words = [shlex.quote(model), "DATA", f"--steps STEPS --batch {batch} --length {length}"]
    words += [f"--lora {lora}"] * bool(lora) + ["--precision bfloat16"] * (job.precision == "bfloat16")
    start = " ".join([f"mpiexec -n {ranks} hpcpar train", *words, *["--offload"] * offload])
    with cli.claim(world, options.out, lambda summary: "plans" in summary, overwrite=options.overwrite):
        begun = time.perf_counter()
        found = llm.plan(model, job, ranks, memory, bandwidth=bandwidth, world=world)
        plans = [
            p.mesh
            | {"seconds": p.seconds, "memory": p.memory, "options": p.options}
            | {"command": f"{start} {p.options} --out DIR"}
            for p in found
        ]
        cli.write_summary(world, options.out, time.perf_counter() - begun, plans=plans)
    world.print(f"{'s a step':>9} {'a rank':>11}  options")
    for p in found:
        world.print(f"{p.seconds:9.3g} {planning.gigabytes(p.memory):>11}  {p.options}")
    world.print(f"\n{plans[0]['command']}")
