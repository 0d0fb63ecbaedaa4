"""Which of a folder's names a load goes by. A head is a single file, an index or a manifest."""

from collections.abc import Collection

from hptio.folders.names import (
    MANIFEST,
    PIN,
    STEP_FILE,
    ModelName,
    WeightsFile,
    is_later_part,
    parse,
)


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
    # Merging shards into one file often leaves their index behind.
    merged = {file.model for file in kept if file.kind == "whole" and file.is_model}
    merged -= {file.model for file in files.values() if file.is_numbered}
    return [
        file
        for file in kept
        if not (file.kind == "shard" and file.model in headed)
        and not (file.kind == "index" and file.model in merged)
        and not is_later_part(file.name, files)
    ]


def _without_lesser(chosen: list[WeightsFile]) -> list[WeightsFile]:
    """As transformers would pass them over, and steps before the newest."""
    if len(chosen) > 1 and all(STEP_FILE.fullmatch(file.name) for file in chosen):
        return [max(chosen, key=lambda file: (len(file.name), file.name))]
    models = {file.model for file in chosen}
    return [
        file
        for file in chosen
        if not (file.model.variant and ModelName(file.model.stem) in models)
        and not (file.model.stem == "consolidated" and ModelName() in models)
    ]


def heads_among(names: Collection[str]) -> list[str]:
    """Several are rivals. Shards are among them only where their model has no head.

    safetensors, .hpt and ranks hide every other format, `pytorch_model.bin` and its like hide the
    rest, and a model hides its variants.
    """
    files, manifest = _current(dict.fromkeys(names)), [MANIFEST] * (MANIFEST in names)
    if manifest or any(file.is_model and not file.is_training_state for file in files):
        files = [file for file in files if not file.is_training_state]
    chosen = [file for file in files if file.is_preferred]
    if not (chosen or manifest):
        chosen = [file for file in files if file.is_model]
        chosen = chosen or [file for file in files if not file.is_training_state]
    chosen = _without_lesser(chosen)
    if any(file.kind == "index" for file in chosen):  # It may name shards of any stem.
        chosen = [file for file in chosen if not file.is_numbered]
    chosen.sort(key=lambda file: file.kind != "index")
    return [file.name for file in chosen] + manifest
