"""A Hugging Face Llama-style model with its sequence split over the ranks, checked against the serial model.

    pip install '.[mpich,torch]' transformers
    mpiexec -n 3 python examples/long_llama.py [MODEL]

MODEL is a hub name or a folder, such as HuggingFaceTB/SmolLM2-135M-Instruct; by default a small, random one.
"""

import sys

import torch
import transformers

import hpcpar as hp
from hpcpar.attention import shard_positions
from hpcpar.torch import register_attention

TOKENS, IGNORED = 301, -100

world = hp.init("auto" if torch.cuda.is_available() else "cpu")
torch.set_num_threads(world.threads)
torch.manual_seed(0)  # every rank makes the same weights and the same batch
if sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
else:
    sizes = {"vocab_size": 256, "hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_attention_heads=6, num_key_value_heads=2, **sizes)
    )
device = "cuda" if world.device == "gpu" else "cpu"
model.to(device)

ids = torch.randint(model.config.vocab_size, (2, TOKENS)).to(device)
real = torch.ones_like(ids, dtype=torch.bool)
real[1, :40] = False  # the second row is padded on the left
# Shift before splitting: the next token may be another rank's.
targets = ids.roll(-1, 1).masked_fill(~real, IGNORED)
targets[:, -1] = IGNORED


def logits_and_gradients(positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For the tokens at these positions, and their share of the mean loss."""
    logits = model(ids[:, positions], attention_mask=real[:, positions], position_ids=positions[None]).logits
    loss = torch.nn.functional.cross_entropy(logits.mT, targets[:, positions], ignore_index=IGNORED, reduction="sum")
    gradients = torch.autograd.grad(loss / (targets != IGNORED).sum(), list(model.parameters()))
    return logits.detach(), torch.nn.utils.parameters_to_vector(gradients)


serial_logits, serial_gradients = logits_and_gradients(torch.arange(TOKENS, device=device))

model.set_attn_implementation(register_attention(world))
mine = torch.as_tensor(shard_positions(world, TOKENS), device=device)
logits, gradients = logits_and_gradients(mine)
gradients = torch.from_dlpack(world.sum(world.xp.from_dlpack(gradients)))  # each rank has its own tokens' part

errors = {
    "logits": ((logits - serial_logits[:, mine]) * real[:, mine, None]).abs().max() / serial_logits.abs().max(),
    "gradients": (gradients - serial_gradients).abs().max() / serial_gradients.abs().max(),
}
for name, error in errors.items():
    world.print(f"{name} differ from the serial model's by {world.max(error.item()):.1e} of the largest")
