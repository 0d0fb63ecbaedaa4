"""The `checkpoint-N` folders of a run. One counts only while it has its `trainer_state.json`."""

import json
import re
from pathlib import Path

from hptio.api.loading import open as open_checkpoint
from hptio.errors import CorruptError, FormatError, warn
from hptio.folders.names import parse
from hptio.folders.transaction import remove_folder
from hptio.storage.publish.journal import settle
from hptio.storage.stored import is_file, stored_at
from hptio.training.bases import holds_base

MARKER = "trainer_state.json"
_FOLDER = re.compile(r"checkpoint-(\d+)")
#: What the stock class leaves in a folder while it answers SIGTERM.
_SENTINEL = "checkpoint-is-incomplete.txt"
_MODELS = ("model", "adapter_model")


def _step(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _by_step(run: Path) -> list[Path]:
    paths = (path for path in run.glob("checkpoint-*") if _FOLDER.fullmatch(path.name))
    return sorted(filter(Path.is_dir, paths), key=_step)


def before(folder: Path) -> Path | None:
    """The whole checkpoint of the highest step below this one's."""
    earlier = (each for each in reversed(_by_step(folder.parent)) if _step(each) < _step(folder))
    return next((each for each in earlier if (each / MARKER).is_file()), None)


def state_file(folder: str | Path, stem: str) -> Path | None:
    """Ours, a stock one, or a stock one that was packed."""
    paths = (Path(folder, stem + end) for end in (".hpt", ".pt", ".pth", ".pt.hpt", ".pth.hpt"))
    return next(filter(is_file, paths), None)


def _weights(folder: Path) -> list[Path]:
    """Those of the model, or of each adapter."""
    paths = [*folder.glob("*"), *folder.glob("[!.]*/adapter_model*")]
    files = ((path, parse(path.name)) for path in paths)
    return [path for path, file in files if file and file.is_model and file.model.stem in _MODELS]


def has_packed_weights(folder: str) -> bool:
    return any(path.suffix == ".hpt" or stored_at(path) for path in _weights(Path(folder)))


def flaw_of(folder: Path, needs_all_states: bool) -> str | None:
    """Why it cannot be resumed from, as far as names and headers tell."""
    settle(str(folder))
    if (folder / _SENTINEL).exists():
        return f"it has a {_SENTINEL}"
    try:
        json.loads((folder / MARKER).read_bytes())
    except (FileNotFoundError, ValueError):
        return f"its {MARKER} is missing or unfinished"
    if not (weights := _weights(folder)):
        return "it has no weights"
    states = {stem: state_file(folder, stem) for stem in ("optimizer", "scheduler")}
    states["rng_state"] = state_file(folder, "rng_state") or state_file(folder, "rng_state_0")
    needed = list(states) if needs_all_states else ["scheduler"] if states["optimizer"] else []
    if missing := [stem for stem in needed if not states[stem]]:
        return f"it has no {missing[0]}"
    for path in [*weights, *filter(None, states.values())]:
        try:
            open_checkpoint(path).close()
        except (CorruptError, FormatError, FileNotFoundError) as error:
            return str(error)
    return None


def newest(run: Path, needs_all_states: bool) -> Path:
    passed: list[str] = []
    for folder in reversed(_by_step(run)):
        if not (flaw := flaw_of(folder, needs_all_states)):
            if passed:
                warn(f"resuming from {folder}, and passing over {'; '.join(passed)}")
            return folder
        passed.append(f"{folder.name} ({flaw})")
    others = f", only {'; '.join(passed)}" if passed else ""
    raise ValueError(f"No valid checkpoint found in output directory ({run}){others}")


def stale_states(folder: Path) -> list[str]:
    """The weights and training states of an earlier checkpoint of the same step."""
    states = [p for p in folder.glob("*") if (file := parse(p.name)) and file.is_training_state]
    return [path.relative_to(folder).as_posix() for path in [*_weights(folder), *states]]


def rotate(saved: Path, limit: int | None, best: str | None, base: object = None) -> None:
    """Remove the oldest beyond the limit. The base and one that was cut off stay, uncounted."""
    whole = [folder for folder in _by_step(saved.parent) if (folder / MARKER).is_file()]
    whole = [folder for folder in whole if not holds_base(folder, base)]
    if not limit or not 0 < limit < len(whole):
        return
    # By time, since the later steps of a run that was rolled back are the older ones.
    whole.sort(key=lambda folder: (folder / MARKER).stat().st_mtime_ns)
    kept = {saved.resolve(), Path(best or saved).resolve()}
    for folder in [each for each in whole if each.resolve() not in kept][: len(whole) - limit]:
        try:
            remove_folder(str(folder))
        except (FormatError, PermissionError) as error:
            warn(f"{folder} is kept beyond save_total_limit: {error}")
