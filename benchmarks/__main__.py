import argparse
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import torch

from benchmarks import core, sizes, speed
from benchmarks.contenders import CONTENDERS
from benchmarks.method import THREADS

SMOLLM, DISTILBERT = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilbert-base-uncased"
SIZE_MODELS = [
    SMOLLM,
    "sentence-transformers/all-MiniLM-L6-v2",
    "timm/resnet18.a1_in1k",
    "openai/whisper-tiny",
    "google-t5/t5-small",
    "openai-community/gpt2",
    DISTILBERT,
]
SUITES = ["speed", "sizes", "core"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--model", nargs="+", help="Hub names or safetensors files")
    parser.add_argument("--only", nargs="+", default=["*"], help="globs for the speed contenders")
    parser.add_argument("--tmpfs", default="/dev/shm", help="where the files go")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    if "speed" in options.suite:
        names = [name for name in CONTENDERS if any(fnmatch(name, glob) for glob in options.only)]
        for model in options.model or [SMOLLM, DISTILBERT]:
            with tempfile.TemporaryDirectory(dir=options.tmpfs) as folder:
                speed.report(model, speed.measure(model, Path(folder), names))
    if "sizes" in options.suite:
        sizes.report(options.model or SIZE_MODELS, options.tmpfs)
    if "core" in options.suite:
        core.report((options.model or [DISTILBERT])[0])


main()
