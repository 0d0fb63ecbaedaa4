"""Each library's way to save torch tensors, and to load them into memory that the caller owns."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import zstandard

import hptio
from benchmarks import raw
from benchmarks.method import THREADS, Trial

Tensors = dict[str, torch.Tensor]
LEVEL_9 = hptio.Compress(level=9)
MAPPED = "safetensors, mapped and cloned"


def as_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy()


class Weights:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.nbytes = sum(tensor.nbytes for tensor in tensors.values())
        self.dtype = max(tensors.values(), key=torch.numel).dtype

    @classmethod
    def read(cls, path: Path) -> "Weights":
        return cls(load_cloned(path))

    def copies(self, count: int) -> "Weights":
        items = self.tensors.items()
        return Weights({f"{copy}.{n}": t.clone() for copy in range(count) for n, t in items})

    def as_matrix(self) -> torch.Tensor:
        values = torch.cat([tensor.reshape(-1).to(self.dtype) for tensor in self.tensors.values()])
        return values[: len(values) // 8192 * 8192].view(-1, 8192)

    @cached_property
    def joined(self) -> bytes:
        """For the compressors, which take one buffer."""
        return b"".join(as_bytes(tensor) for tensor in self.tensors.values())

    def match(self, loaded: Tensors) -> bool:
        return loaded.keys() == self.tensors.keys() and all(
            (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
            and np.array_equal(as_bytes(loaded[name]), as_bytes(tensor))
            for name, tensor in self.tensors.items()
        )

    def match_joined(self, loaded: bytes) -> bool:
        return np.array_equal(np.frombuffer(loaded, np.uint8), np.frombuffer(self.joined, np.uint8))


@dataclass
class Contender:
    save: Callable[[], object]
    load: Callable[[], object]
    is_right: Callable[[object], bool]
    stored_bytes: Callable[[], int]
    before_save: Callable[[], object]
    #: False where the saving is another contender's.
    times_save: bool = True
    #: None where it works in memory.
    path: Path | None = None
    saves_slowly: bool = False

    def saving(self) -> Trial:
        return Trial(self.save, self.before_save, is_slow=self.saves_slowly)

    def loading(self) -> Trial:
        return Trial(self.load, check=self.is_right)


def load_cloned(path: Path) -> Tensors:
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def _on_file(
    weights: Weights, path: Path, save: Callable, load: Callable, **more: bool
) -> Contender:
    return Contender(
        partial(save, weights.tensors, path),
        partial(load, path),
        weights.match,
        lambda: path.stat().st_size,
        partial(path.unlink, missing_ok=True),
        path=path,
        **more,
    )


def _in_memory(
    weights: Weights, compress: Callable, decompress: Callable, size: Callable = len
) -> Contender:
    held = {}

    def before_save() -> None:
        held.clear()
        held["input"] = bytearray(weights.joined)  # ZipNN changes its input.

    return Contender(
        lambda: held.update(stored=compress(held["input"])),
        lambda: decompress(held["stored"]),
        weights.match_joined,
        lambda: size(held["stored"]),
        before_save,
    )


def with_hptio(weights: Weights, path: Path, durable: bool = False, **options: object) -> Contender:
    """Not durable by default, since no peer syncs what it writes."""
    save = partial(hptio.save, threads=THREADS, durable=durable, **options)
    slow = options.get("compress") is LEVEL_9
    return _on_file(weights, path, save, partial(hptio.load, threads=THREADS), saves_slowly=slow)


def _on_safetensors(
    load: Callable, weights: Weights, path: Path, *, times_save: bool = False
) -> Contender:
    return _on_file(weights, path, safetensors.torch.save_file, load, times_save=times_save)


def _zipnn(weights: Weights, path: Path) -> Contender:
    from zipnn import ZipNN

    codec = ZipNN(bytearray_dtype=str(weights.dtype).removeprefix("torch."), threads=THREADS)
    return _in_memory(weights, codec.compress, codec.decompress)


def _zstd(weights: Weights, path: Path) -> Contender:
    """A frame for each thread, since one frame can only be decoded by one."""

    def compress(data: bytearray) -> list[bytes]:
        step = -(-len(data) // THREADS)
        parts = [memoryview(data)[at : at + step] for at in range(0, len(data), step)]
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(zstandard.compress, parts))

    def decompress(frames: list[bytes]) -> list[bytes]:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(zstandard.decompress, frames))

    contender = _in_memory(weights, compress, decompress, lambda frames: sum(map(len, frames)))
    contender.is_right = lambda parts: weights.match_joined(b"".join(parts))
    return contender


def _streamed(path: Path) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path), owned=True)
        return dict(streamer.get_tensors())


def _by_fastsafetensors(path: Path) -> Tensors:
    from fastsafetensors import fastsafe_open

    with fastsafe_open(str(path), nogds=True) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _lmz(weights: Weights, path: Path) -> Contender:
    import lmz

    source, restored = path.with_suffix(".safetensors"), path.with_suffix(".restored")
    safetensors.torch.save_file(weights.tensors, source)
    contender = _on_file(
        weights,
        path,
        lambda _, archive: lmz.compress(str(source), str(archive), workers=THREADS),
        lambda archive: lmz.decompress(
            str(archive), str(restored), workers=THREADS, overwrite=True
        ),
    )
    contender.is_right = lambda _: weights.match(load_cloned(restored))
    return contender


def _tensorizer(weights: Weights, path: Path) -> Contender:
    from tensorizer import TensorDeserializer, TensorSerializer

    def save(tensors: Tensors, file: Path) -> None:
        serializer = TensorSerializer(str(file), limit_cpu_concurrency=THREADS)
        serializer.write_state_dict(tensors)
        serializer.close()

    def load(file: Path) -> Tensors:
        with TensorDeserializer(str(file), device="cpu", num_readers=THREADS) as tensors:
            return dict(tensors)

    return _on_file(weights, path, save, load)


def _raw(weights: Weights, path: Path, *, direct: bool) -> Contender:
    memory = raw.huge_pages(weights.nbytes)
    memory[: weights.nbytes] = weights.joined
    contender = _on_file(
        weights,
        path,
        lambda _, file: raw.write(memory, file, direct=direct),
        partial(raw.read, size=weights.nbytes, direct=direct),
    )
    contender.is_right = weights.match_joined
    contender.stored_bytes = lambda: weights.nbytes
    return contender


CONTENDERS: dict[str, Callable[[Weights, Path], Contender]] = {
    "hptio": with_hptio,
    "hptio, level 9": partial(with_hptio, compress=LEVEL_9),
    "hptio, uncompressed": partial(with_hptio, compress="none"),
    "hptio, reading safetensors": partial(
        _on_safetensors, partial(hptio.load, framework="torch", threads=THREADS)
    ),
    MAPPED: partial(_on_safetensors, load_cloned, times_save=True),
    "safetensors, pread": partial(
        _on_safetensors, partial(safetensors.torch.load_file, backend="pread")
    ),
    "Run:ai Model Streamer": partial(_on_safetensors, _streamed),
    "fastsafetensors": partial(_on_safetensors, _by_fastsafetensors),
    "ZipNN, in memory": _zipnn,
    "lmz, file to file": _lmz,
    "zstd -3, in memory": _zstd,
    "torch.save": lambda weights, path: _on_file(weights, path, torch.save, torch.load),
    "tensorizer": _tensorizer,
    raw.BUFFERED: partial(_raw, direct=False),
    raw.DIRECT: partial(_raw, direct=True),
}


def enter(weights: Weights, folder: Path, names: list[str]) -> dict[str, Contender]:
    """The named contenders, each with its weights saved."""
    contenders = {
        name: CONTENDERS[name](weights, folder / str(number)) for number, name in enumerate(names)
    }
    for contender in contenders.values():
        contender.before_save()
        contender.save()
    return contenders
