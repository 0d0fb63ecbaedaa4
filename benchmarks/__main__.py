import argparse
import gc
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatch

import torch

from benchmarks import (
    chart,
    conditions,
    core,
    deltas,
    disk,
    doors,
    drop_in,
    memory,
    merging,
    narrow,
    network,
    operations,
    packing,
    page,
    porting,
    pretrained,
    readers,
    relatives,
    scale,
    sizes,
    small,
    speed,
    startup,
    steps,
    store,
    threads,
    trainers,
    training,
)
from benchmarks.contenders import CONTENDERS
from benchmarks.method import SETTINGS, THREADS

SMOLLM, DISTILBERT = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilbert-base-uncased"
GPT2, MINILM = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"
SIZE_MODELS = [
    SMOLLM,
    MINILM,
    "timm/resnet18.a1_in1k",
    "openai/whisper-tiny",
    "google-t5/t5-small",
    GPT2,
    DISTILBERT,
    "google/flan-t5-small",
    "facebook/dinov2-small",
    "microsoft/resnet-50",
]

Options = argparse.Namespace


def _speed(options: Options) -> Iterator[str]:
    names = [name for name in CONTENDERS if any(fnmatch(name, glob) for glob in options.only)]
    names = [name for name in names if name not in disk.ONLY_HERE]
    for model in options.model or [SMOLLM, DISTILBERT]:
        results = speed.measure(model, names)
        yield speed.tabulate(model, results)
        if options.write and model == SMOLLM:
            caption = f"SmolLM2-135M in bfloat16, {THREADS} threads, on tmpfs, into owned memory"
            page.CHART.write_text(chart.draw(caption, results))


def _relatives(options: Options) -> Iterator[str]:
    if options.model:
        return relatives.report(options.model[-1:], [(options.model[0], options.model[-1])])
    pairs = [(SMOLLM, f"{SMOLLM}-Instruct"), (DISTILBERT, f"{DISTILBERT}-finetuned-sst-2-english")]
    return relatives.report([f"{SMOLLM}-Instruct", "openai-community/gpt2"], pairs)


def _first(options: Options, default: str = SMOLLM) -> str:
    return (options.model or [default])[0]


SUITES: dict[str, Callable[[Options], Iterable[str]]] = {
    "speed": _speed,
    "heap": lambda o: map(conditions.report_heap, o.model or [SMOLLM, DISTILBERT]),
    "disk": lambda o: disk.report(_first(o)),
    "network": lambda o: network.report(_first(o)),
    "threads": lambda o: threads.report(_first(o)),
    "narrow": lambda o: narrow.report(_first(o)),
    "deltas": lambda o: deltas.report(_first(o), (o.model or [f"{SMOLLM}-Instruct"])[-1]),
    "relatives": _relatives,
    "packing": lambda o: packing.report_packing(_first(o)),
    "shelf": lambda o: packing.report_shelf(30 if o.quick else 3000),
    "mount": lambda o: packing.report_mount(_first(o)),
    "store": lambda o: store.report_family(_first(o), (o.model or [f"{SMOLLM}-Instruct"])[-1]),
    "store-cache": lambda o: store.report_cache(),
    "store-many": lambda o: store.report_many(30 if o.quick else 1000),
    "drop-in": lambda o: drop_in.report(_first(o)),
    "doors": lambda o: doors.report(_first(o), _first(o, DISTILBERT)),
    "porting": lambda o: porting.report(_first(o), 1e7 if o.quick else 1.08e9),
    "memory": lambda o: memory.report(_first(o)),
    "conversions": lambda o: readers.report_conversions(1e7 if o.quick else 1e9),
    "refusals": lambda o: readers.report_refusals(0.02 if o.quick else 1),
    "growth": lambda o: scale.report_growth(_first(o), 3e8 if o.quick else 3e9),
    "many": lambda o: scale.report_many(100_000),
    "small": lambda o: small.report(200 if o.quick else 20_000),
    "startup": lambda o: startup.report(_first(o, MINILM)),
    "training": lambda o: training.report(_first(o)),
    "core": lambda o: core.report(_first(o, DISTILBERT)),
    "operations": lambda o: operations.report(256 if o.quick else 4096),
    "merging": lambda o: merging.report(_first(o), (o.model or [f"{SMOLLM}-Instruct"])[-1]),
    # Last, since they import transformers, which slows every later garbage collection.
    "pretrained": lambda o: pretrained.report(_first(o, f"{SMOLLM}-Instruct")),
    "trainer": lambda o: trainers.report_trainer(_first(o)),
    "frozen": lambda o: map(trainers.report_frozen, o.model or [f"{SMOLLM}-Instruct", GPT2]),
    "lightning": lambda o: trainers.report_lightning(_first(o)),
    "steps": lambda o: steps.report(_first(o)),
    "sizes": lambda o: sizes.report(o.model or SIZE_MODELS, adam=not o.model),
}


def _parse() -> Options:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    add("--model", nargs="+", help="Hub names or safetensors files; for deltas, base and result")
    add("--only", nargs="+", default=["*"], help="globs for the speed contenders")
    add("--quick", action="store_true", help="one call each: a check, and no measurement")
    add("--write", action="store_true", help="put the tables and the chart into docs/")
    add("--tmpfs", default=SETTINGS.tmpfs, help="a folder in memory")
    add("--disk", default=SETTINGS.disk, help="a folder on a disk")
    options = parser.parse_args()
    if options.write and (options.model or options.quick or options.only != ["*"]):
        parser.error("--write takes the usual models, contenders and method")
    return options


def main() -> None:
    options = _parse()
    SETTINGS.tmpfs, SETTINGS.disk = options.tmpfs, options.disk
    if options.quick:
        SETTINGS.rounds = SETTINGS.calls = SETTINGS.counted = 1
    torch.set_num_threads(THREADS)
    gc.freeze()  # Or the collection before each call would walk through all of torch.

    def show(part: str, text: str) -> None:
        print(text, end="\n\n", flush=True)
        if options.write:
            page.PAGE.write_text(page.replaced(page.PAGE.read_text(), part, text))

    show("machine", page.machine())
    for name in options.suite:
        started = time.perf_counter()
        show(name, "\n\n".join(SUITES[name](options)))
        print(f"{name} took {time.perf_counter() - started:.0f} s\n", file=sys.stderr)


main()
