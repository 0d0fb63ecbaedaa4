"""Cold loads and synced saves, on a real disk."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.conditions import bytes_from_disk, speeds, sync
from benchmarks.contenders import CONTENDERS, MAPPED, Contender, Weights, with_hptio
from benchmarks.method import SETTINGS, Trial, median_seconds, model_file, scratch_folder
from benchmarks.raw import DIRECT, read_undecoded

COPIES = 3
_STREAMERS = ["Run:ai Model Streamer", "fastsafetensors"]
PEERS = [MAPPED, "safetensors, pread", *_STREAMERS]
_UNDECODED = "hptio's file, direct I/O, not decoded"
#: Made for disks, and so left out of the suite in memory.
ONLY_HERE = [*_STREAMERS, DIRECT]


def _synced(contender: Contender) -> Contender:
    """With the promise that hptio makes by default: the file and its name are on the disk."""

    def save() -> None:
        contender.save()
        sync(contender.path)
        sync(contender.path.parent)

    return replace(contender, save=save)


def _saving(contender: Contender) -> Trial:
    def prepare() -> None:
        contender.before_save()
        sync(contender.path.parent)  # Or the next sync would pay for freeing the old file.

    return Trial(contender.save, prepare, is_slow=True)


def _cold(contender: Contender) -> Trial:
    evict = partial(sync, contender.path, evict=True)
    evict()
    before = bytes_from_disk()
    contender.load()
    if bytes_from_disk() - before < 0.99 * contender.stored_bytes():
        raise SystemExit(f"files in {SETTINGS.disk} stay in memory; name a folder with --disk")
    return replace(contender.loading(), prepare=evict, is_slow=True)


def report(model: str) -> Iterator[str]:
    """Cold loads and synced saves, on the disk that `--disk FOLDER` chooses.

    Before each load, `posix_fadvise` drops the file from the page cache; a virtual machine's host
    may still cache it. Every save ends with the file and its folder synced. A turn is 2 calls, and
    the second counts. The streamers keep their default numbers of threads.

    "direct I/O" moves the raw bytes with `O_DIRECT`, in requests of 4 MiB with 8 in flight, and
    checks nothing. The last row is the limit for hptio: it reads the compressed file that way, into
    fresh pages of the model's size, and neither checks nor decodes.
    """
    weights = Weights.read(model_file(model)).copies(COPIES)
    with scratch_folder(on_disk=True) as folder:
        plain = folder / "model.safetensors"
        contenders = {
            "hptio": with_hptio(weights, folder / "a.hpt", durable=True),
            "hptio, uncompressed": with_hptio(weights, folder / "b.hpt", True, compress="none"),
            **{n: CONTENDERS[n](weights, plain) for n in ["hptio, reading safetensors", *PEERS]},
            DIRECT: _synced(CONTENDERS[DIRECT](weights, folder / "raw")),
        }
        contenders[MAPPED] = _synced(contenders[MAPPED])
        saves = median_seconds({n: _saving(c) for n, c in contenders.items() if c.times_save})
        trials = {name: _cold(each) for name, each in contenders.items()}
        undecoded = partial(read_undecoded, folder / "a.hpt", weights.nbytes)
        trials[_UNDECODED] = replace(
            _cold(replace(contenders["hptio"], load=undecoded)), check=None
        )
        loads = median_seconds(trials)
    yield speeds(
        f"{COPIES} copies of {model} on a disk",
        weights,
        {"Cold load": loads, "Synced save": saves},
        {"the fastest peer": PEERS, "direct I/O": [DIRECT]},
    )
