"""Which of a folder's names a load goes by. A head is a single file, an index or a manifest."""

from collections.abc import Collection

from hptio.files.names import MANIFEST, PIN, ModelName, WeightsFile, parse


def _current(names: Collection[str]) -> list[WeightsFile]:
    """Without what an unfinished save or pack has left, and without shards that have a head."""
    files = {name: file for name in names if (file := parse(name))}
    pinned = {file.model: file for name, file in files.items() if PIN + name in names}
    kept = [
        file
        for name, file in files.items()
        if pinned.get(file.model, file) is file
        and (file.model in pinned or not (file.is_packed and name[: -len(".hpt")] in files))
    ]
    headed = {file.model for file in kept if file.kind != "shard" and file.is_saved}
    return [file for file in kept if not (file.kind == "shard" and file.model in headed)]


def heads_among(names: Collection[str]) -> list[str]:
    """Several are rivals. Shards are among them only where their model has no head.

    safetensors, .hpt and ranks hide every other format, `pytorch_model.bin` and its like hide the
    rest, and a model hides its variants.
    """
    files, manifest = _current(dict.fromkeys(names)), [MANIFEST] * (MANIFEST in names)
    chosen = [file for file in files if file.is_preferred]
    if not (chosen or manifest):
        chosen = [file for file in files if file.is_model]
        chosen = chosen or [file for file in files if not file.is_training_state]
    models = {file.model for file in chosen}
    chosen = [f for f in chosen if not (f.model.variant and ModelName(f.model.stem) in models)]
    if any(file.kind == "index" for file in chosen):  # It may name shards of any stem.
        chosen = [file for file in chosen if not file.is_numbered]
    chosen.sort(key=lambda file: file.kind != "index")
    return [file.name for file in chosen] + manifest
