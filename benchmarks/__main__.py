import argparse
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import torch

from benchmarks import speed
from benchmarks.contenders import CONTENDERS
from benchmarks.method import THREADS

MODELS = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilbert-base-uncased"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--model", action="append", help="a Hub name or a safetensors file")
    parser.add_argument("--only", nargs="+", default=["*"], help="globs for the contenders")
    parser.add_argument("--tmpfs", default="/dev/shm", help="where the files go")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    names = [name for name in CONTENDERS if any(fnmatch(name, glob) for glob in options.only)]
    for model in options.model or MODELS:
        with tempfile.TemporaryDirectory(dir=options.tmpfs) as folder:
            speed.report(model, speed.measure(model, Path(folder), names))


main()
