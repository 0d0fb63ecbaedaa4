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
    kernels,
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
INSTRUCT = f"{SMOLLM}-Instruct"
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
    """The size, load speed and save speed of a model, beside hptio's peers.

    "raw bytes" has no format and no checksum: one `write`, and `pread` into fresh huge pages. It
    shows what the system charges for the uncompressed bytes. It is no limit, since a compressed
    file has fewer, and other sizes of request can be faster. zstd codes a frame for each thread, so
    that it decodes on both too. For saves at level 9, a turn is 2 calls and the second counts.
    """
    names = [name for name in CONTENDERS if any(fnmatch(name, glob) for glob in options.only)]
    names = [name for name in names if name not in disk.ONLY_HERE]
    for model in options.model or [SMOLLM, DISTILBERT]:
        results = speed.measure(model, names)
        yield speed.tabulate(model, results)
        if options.write and model == SMOLLM:
            caption = f"SmolLM2-135M in bfloat16, {THREADS} threads, on tmpfs, into owned memory"
            page.CHART.write_text(chart.draw(caption, results))


def _first(options: Options, default: str = SMOLLM) -> str:
    return (options.model or [default])[0]


def _pair(options: Options) -> tuple[str, str]:
    return _first(options), (options.model or [INSTRUCT])[-1]


def _relatives(options: Options) -> tuple[list[str], list[tuple[str, str]]]:
    if options.model:
        return options.model[-1:], [_pair(options)]
    pairs = [(SMOLLM, INSTRUCT), (DISTILBERT, f"{DISTILBERT}-finetuned-sst-2-english")]
    return [INSTRUCT, GPT2], pairs


# Each suite's function, whose docstring is printed above its tables, and how to call it.
SUITES: dict[str, tuple[Callable, Callable[[Callable, Options], Iterable[str]]]] = {
    "speed": (_speed, lambda run, o: run(o)),
    "heap": (conditions.report_heap, lambda run, o: map(run, o.model or [SMOLLM, DISTILBERT])),
    "disk": (disk.report, lambda run, o: run(_first(o))),
    "network": (network.report, lambda run, o: run(_first(o))),
    "threads": (threads.report, lambda run, o: run(_first(o))),
    "kernels": (kernels.report, lambda run, o: run(*_pair(o))),
    "narrow": (narrow.report, lambda run, o: run(_first(o))),
    "deltas": (deltas.report, lambda run, o: run(*_pair(o))),
    "relatives": (relatives.report, lambda run, o: run(*_relatives(o))),
    "packing": (packing.report_packing, lambda run, o: run(_first(o))),
    "shelf": (packing.report_shelf, lambda run, o: run(30 if o.quick else 3000)),
    "mount": (packing.report_mount, lambda run, o: run(_first(o))),
    "store": (store.report_family, lambda run, o: run(*_pair(o))),
    "store-cache": (store.report_cache, lambda run, o: run()),
    "store-many": (store.report_many, lambda run, o: run(30 if o.quick else 1000)),
    "drop-in": (drop_in.report, lambda run, o: run(_first(o))),
    "doors": (doors.report, lambda run, o: run(_first(o), _first(o, DISTILBERT))),
    "porting": (porting.report, lambda run, o: run(_first(o), 1e7 if o.quick else 1.08e9)),
    "memory": (memory.report, lambda run, o: run(_first(o))),
    "conversions": (readers.report_conversions, lambda run, o: run(1e7 if o.quick else 1e9)),
    "refusals": (readers.report_refusals, lambda run, o: run(0.02 if o.quick else 1)),
    "growth": (scale.report_growth, lambda run, o: run(_first(o), 3e8 if o.quick else 3e9)),
    "many": (scale.report_many, lambda run, o: run(100_000)),
    "small": (small.report, lambda run, o: run(200 if o.quick else 20_000)),
    "startup": (startup.report, lambda run, o: run(_first(o, MINILM))),
    "training": (training.report, lambda run, o: run(_first(o))),
    "core": (core.report, lambda run, o: run(_first(o, DISTILBERT))),
    "operations": (operations.report, lambda run, o: run(256 if o.quick else 4096)),
    "merging": (merging.report, lambda run, o: run(*_pair(o))),
    # Last, since they import transformers, which slows every later garbage collection.
    "pretrained": (pretrained.report, lambda run, o: run(_first(o, INSTRUCT))),
    "trainer": (trainers.report_trainer, lambda run, o: run(_first(o))),
    "frozen": (trainers.report_frozen, lambda run, o: map(run, o.model or [INSTRUCT, GPT2])),
    "lightning": (trainers.report_lightning, lambda run, o: run(_first(o))),
    "steps": (steps.report, lambda run, o: run(_first(o))),
    "sizes": (sizes.report, lambda run, o: run(o.model or SIZE_MODELS, adam=not o.model)),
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
        report, call = SUITES[name]
        show(name, page.section(name, report, call(report, options)))
        print(f"{name} took {time.perf_counter() - started:.0f} s\n", file=sys.stderr)


if __name__ == "__main__":
    main()
