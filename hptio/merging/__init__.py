"""Merging models, and folding LoRA adapters into them. Start reading at `merge.merge`."""

from typing import Literal, get_args

# Here, so that the command line can list them without importing NumPy.
Method = Literal["linear", "task", "lora", "slerp", "ties", "dare_linear", "dare_ties"]
METHODS = get_args(Method)
