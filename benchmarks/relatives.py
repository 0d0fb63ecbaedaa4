"""The same weights in other dtypes, formats and quantisations, each stored over its source."""

import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

import hptio
from benchmarks.ggufs import gguf_file
from benchmarks.method import (
    SETTINGS,
    THREADS,
    Trial,
    insist,
    median_seconds,
    model_file,
    scratch_folder,
    table,
)
from hptio.checkpoint.ranges import TensorSource, read_all
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.formats.hpt import encoder
from hptio.runtime.workers import Workers
from hptio.storage.locating import locate

Tensors = dict[str, torch.Tensor]

_DTYPES = torch.float32, torch.float16, torch.bfloat16
_GGUFS = ["F16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_0.imatrix", "Q2_K", "Q3_K_M"]
_GGUFS += [name + how for name in ("Q4_K_M", "Q5_K_M", "Q6_K") for how in ("", ".imatrix")]


def _cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}


def _gguf(model: str, name: str) -> Path:
    """Kept between runs, since making them takes minutes."""
    return gguf_file(model, name, Path(SETTINGS.disk, "hptio-ggufs", Path(model).name))


def _write_onnx(tensors: Tensors, path: Path) -> None:
    """As exporters have them: in float32, with matrices transposed and under new names."""
    import onnx

    arrays = [(t.T if t.ndim == 2 else t).float().contiguous().numpy() for t in tensors.values()]
    weights = [onnx.numpy_helper.from_array(a, f"onnx::MatMul_{n}") for n, a in enumerate(arrays)]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], weights)), path)


def _stored(checkpoint: hptio.Checkpoint) -> list[TensorSource]:
    """The tensors of a packed file in their original's order, without what lies between them."""
    between, *_ = tensors = [each.tensor for each in checkpoint.envelope.original.ranges]
    return [tensor for tensor in tensors if tensor is not between]


def _shares(copy: Path, base: Path, folder: Path) -> list[str]:
    """What its tensors take packed alone and over the base, and those of a GGUF's own type."""
    shares = []
    for over in None, base:
        hptio.pack(copy, packed := folder / "copy.hpt", base=over, force=True)
        with hptio.open(packed) as checkpoint:
            tensors = _stored(checkpoint)
            shares.append(
                sum(t.meta.stored_bytes for t in tensors) / sum(t.nbytes for t in tensors)
            )
            kinds = [each.meta.algo for each in checkpoint.values()]
    own = [t for t, kind in zip(tensors, kinds, strict=False) if copy.name.startswith(kind)]
    hptio.unpack(packed, again := folder / "again", force=True)
    insist(again.read_bytes() == copy.read_bytes(), copy.name)
    cells = [f"{share:.2%}" for share in shares]
    if copy.suffix == ".gguf" and own:
        return [*cells, f"{sum(t.meta.stored_bytes for t in own) / sum(t.nbytes for t in own):.2%}"]
    return [*cells, ""]


def report_copies(model: str) -> str:
    tensors, rows = load_file(model_file(model)), []
    with scratch_folder() as folder:
        base = Path(shutil.copyfile(model_file(model), folder / "base.safetensors"))
        for dtype in _DTYPES:
            save_file(_cast(tensors, dtype), copy := folder / "cast.safetensors")
            rows.append([str(dtype).removeprefix("torch."), *_shares(copy, base, folder)])
        _write_onnx(tensors, copy := folder / "model.onnx")
        rows.append(["ONNX", *_shares(copy, base, folder)])
        for name in _GGUFS if shutil.which("llama-quantize") else ["F16"]:
            label = f"GGUF {name}".replace(".imatrix", ", importance matrix")
            rows.append([label, *_shares(_gguf(model, name), base, folder)])
    header = ["Copy", "Alone", "Over the model", "Its tensors of that type"]
    return table(f"Copies of {model}", header, rows)


def report_sizes(base: str, tuned: str) -> str:
    """In bfloat16, whatever the models were published in."""
    old, new = (_cast(load_file(model_file(each)), torch.bfloat16) for each in (base, tuned))
    names = random.Random(0).sample(list(new), len(new))
    noise = torch.Generator().manual_seed(0)

    def nudged(tensor: torch.Tensor, share: float) -> torch.Tensor:
        return tensor.float() * (1 + share * torch.randn(tensor.shape, generator=noise))

    with scratch_folder() as folder:
        save_file(old, path := folder / "base.safetensors")

        def size(tree: object, over: Path | None = None) -> int:
            hptio.save(tree, folder / "saved.hpt", base=over)
            return (folder / "saved.hpt").stat().st_size

        delta = size(new, path)
        masters = {name: nudged(tensor, 2**-8) for name, tensor in new.items()}
        alone, average = size(masters), {name: nudged(t, 2**-10) for name, t in masters.items()}
        ratios = {
            "The fine-tune with its names shuffled, to its plain delta": size(
                dict(zip(names, new.values(), strict=True)), path
            )
            / delta,
            "The fine-tune in float32, to the same": size(_cast(new, torch.float32), path) / delta,
            "Masters and their bfloat16 copy in one file, to the masters": size(
                {"model": _cast(masters, torch.bfloat16), "masters": masters}
            )
            / alone,
            "Masters and an average 0.1% away, to the masters": size([masters, average]) / alone,
        }
    rows = [[name, f"{ratio:.4f}"] for name, ratio in ratios.items()]
    return table(f"{tuned} over {base}", ["File", "Size"], rows)


def _rebuild(path: Path) -> object:
    """A packed file's tensors as its original has them, as `unpack` and the mount read them."""
    checkpoint = open_packed(locate(path), LoadOptions(), lambda _: None)
    with checkpoint, Workers(THREADS) as workers:
        return read_all(_stored(checkpoint), workers)


def _save_without_looking(tensors: Tensors, path: Path) -> None:
    with patch.object(encoder, "find_near_duplicates", lambda *_: {}):
        hptio.save(tensors, path, threads=THREADS, durable=False)


def report_speed(model: str) -> str:
    tensors = load_file(model_file(model))
    with scratch_folder() as folder:
        hptio.save(tensors, base := folder / "base.hpt")
        files = {"The model itself": base}
        for dtype in set(_DTYPES) - {next(iter(tensors.values())).dtype}:
            name = str(dtype).removeprefix("torch.")
            hptio.save(
                _cast(tensors, dtype), files.setdefault(name, folder / f"{name}.hpt"), base=base
            )
        trials = {
            name: Trial(lambda path=path: hptio.load(path, threads=THREADS))
            for name, path in sorted(files.items())
        }
        for name in ("Q8_0", "Q4_K_M") if shutil.which("llama-quantize") else ():
            hptio.pack(_gguf(model, name), path := folder / f"{name}.hpt", base=base)
            trials[f"GGUF {name}"] = Trial(lambda path=path: _rebuild(path))
        loads, out = median_seconds(trials), folder / "out.hpt"
        clear = lambda: out.unlink(missing_ok=True)  # noqa: E731
        saves = median_seconds(
            {
                "looks": Trial(
                    lambda: hptio.save(tensors, out, threads=THREADS, durable=False), clear
                ),
                "does not": Trial(lambda: _save_without_looking(tensors, out), clear),
            }
        )
    own = loads["The model itself"]
    rows = [[name, f"{each * 1e3:.0f}", f"{own / each:.2f}"] for name, each in loads.items()]
    header = ["Loaded over its .hpt", "ms", "Speed, in bytes of the model"]
    cost = saves["looks"] / saves["does not"] - 1
    note = f"The look for relatives within the file changes the time of a save by {cost:+.1%}."
    return f"{table(f'Loading copies of {model}', header, rows)}\n\n{note}"


def report(models: list[str], pairs: list[tuple[str, str]]) -> Iterator[str]:
    """The same weights in other dtypes, formats and quantisations, stored over their source.

    Each copy is packed alone and over the model's safetensors file, and is then unpacked and
    compared. Sizes are shares of the copy's tensors. `llama-quantize` makes the GGUFs, and gives
    some tensors another type than the file is named for. The ONNX file has the weights in float32,
    transposed and renamed. Nothing was tuned to GPT-2 or DistilBERT.

    A float32 copy of bfloat16 weights has twice their bytes, so in its own bytes it loads twice as
    fast as its row says. The look for relatives is within the noise of a save.
    """
    yield from map(report_copies, models)
    yield from (report_sizes(*pair) for pair in pairs)
    yield from map(report_speed, models)
