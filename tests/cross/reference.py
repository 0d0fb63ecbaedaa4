"""What Windows is compared with. `python -m tests.cross.reference FOLDER` makes it on Linux."""

import os
import shutil
import sys
from pathlib import Path

import hptio
from hptio.runtime import _core

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = Path(__file__).parents[2] / "fixtures/weights/smollm2.safetensors"


def write_all(folder):
    """Every writer's work on real weights."""
    folder.mkdir(parents=True)
    tree = hptio.load(WEIGHTS)
    tuned = {name: each + each * (each > 0.1) for name, each in tree.items()}
    for algo in ("none", "zstd", "gzip"):
        hptio.save(tree, folder / f"{algo}.hpt", compress=algo)
    for level in (1, 9):
        compress = hptio.Compress(level=level)
        hptio.save(tree, base := folder / f"base/{level}", compress=compress, max_shard_size=50_000)
        hptio.save(tuned, f"{folder}/deltas/{level}/", compress=compress, base=base)
    for suffix in ("safetensors", "pt", "npz", "ftz"):
        hptio.convert(WEIGHTS, folder / f"wide.{suffix}", dtype="float32")
    hptio.save(tree, folder / "gzip.ftz", compress="gzip")
    hptio.convert(WEIGHTS, folder / "narrow.hpt", dtype="float8_e4m3fn")
    hptio.merge([folder / "base/1", folder / "deltas/1"], folder / "merged.hpt", method="slerp")
    # A packed file records the mode and the time of its original.
    (plain := folder / "packed/inner").mkdir(parents=True)
    os.chmod(path := shutil.copyfile(WEIGHTS, plain / "model.safetensors"), 0o666)
    os.utime(path, (10**9, 10**9))
    hptio.pack(folder / "packed")


def copy_model(cache):
    """A Hub cache without links, as Windows has it."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    snapshot = Path(snapshot_download(MODEL, allow_patterns=patterns, ignore_patterns="*/*"))
    home = cache / snapshot.parents[1].name
    shutil.copytree(snapshot, home / "snapshots" / snapshot.name, dirs_exist_ok=True)
    (home / "refs").mkdir(exist_ok=True)
    (home / "refs/main").write_text(snapshot.name)


if __name__ == "__main__":
    top = Path(sys.argv[1])
    shutil.rmtree(top / "files", ignore_errors=True)
    write_all(top / "files")
    (top / "isas").write_text(" ".join(_core.supported_isas()))
    if not list(top.glob("hub/*/refs/main")):
        copy_model(top / "hub")
