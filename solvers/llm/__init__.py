"""Fine-tune and run Llama-family language models; see docs/language-models.md."""

from hpcpar.solvers.llm.generation import generate
from hpcpar.solvers.llm.settings import Settings
from hpcpar.solvers.llm.training import train

__all__ = ["Settings", "generate", "train"]
