"""Combining checkpoints."""

from typing import Literal, get_args

# Here, so that the command line can list them without importing the work.
Method = Literal["linear", "task", "lora", "slerp", "ties", "dare_linear", "dare_ties"]
METHODS = get_args(Method)
