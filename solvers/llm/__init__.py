"""Fine-tune and run Llama, Mistral and Qwen language models; see docs/language-models.md."""

from hpcpar.solvers.llm.generation import generate, generate_batch
from hpcpar.solvers.llm.planning import plan
from hpcpar.solvers.llm.settings import Settings
from hpcpar.solvers.llm.training import train

__all__ = ["Settings", "generate", "generate_batch", "plan", "train"]
