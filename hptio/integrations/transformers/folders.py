"""The `checkpoint-N` folders of a run. One counts only while it has its `trainer_state.json`."""

import json
import re
from pathlib import Path

from hptio.api.loading import open as open_checkpoint
from hptio.errors import CorruptError, FormatError, warn
from hptio.folders.names import parse_name
from hptio.folders.transaction import remove_folder
from hptio.integrations.resuming import holds_base
from hptio.storage.publish.folder import finish_pending_commit
from hptio.storage.stored import is_file, stored_at

TRAINER_STATE = "trainer_state.json"
_FOLDER = re.compile(r"checkpoint-(\d+)")
#: What the stock class leaves in a folder while it answers SIGTERM.
_INCOMPLETE = "checkpoint-is-incomplete.txt"
_MODEL_STEMS = ("model", "adapter_model")


def _step(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _checkpoints(run: Path) -> list[Path]:
    """List a run's checkpoint folders by their step."""
    paths = (path for path in run.glob("checkpoint-*") if _FOLDER.fullmatch(path.name))
    return sorted(filter(Path.is_dir, paths), key=_step)


def previous_checkpoint(folder: Path) -> Path | None:
    """Give the complete checkpoint with the highest step below this one's."""
    earlier = (
        each for each in reversed(_checkpoints(folder.parent)) if _step(each) < _step(folder)
    )
    return next((each for each in earlier if (each / TRAINER_STATE).is_file()), None)


def state_file(folder: str | Path, stem: str) -> Path | None:
    """Find the file of a state such as "optimizer": hptio's, a stock one, or one packed."""
    paths = (Path(folder, stem + end) for end in (".hpt", ".pt", ".pth", ".pt.hpt", ".pth.hpt"))
    return next(filter(is_file, paths), None)


def _weight_files(folder: Path) -> list[Path]:
    """List the weight files of the model, or of each adapter."""
    paths = [*folder.glob("*"), *folder.glob("[!.]*/adapter_model*")]
    files = ((path, parse_name(path.name)) for path in paths)
    return [
        path for path, file in files if file and file.is_model and file.model.stem in _MODEL_STEMS
    ]


def has_packed_weights(folder: str) -> bool:
    return any(path.suffix == ".hpt" or stored_at(path) for path in _weight_files(Path(folder)))


def resume_problem(folder: Path, needs_all_states: bool) -> str | None:
    """Say why a checkpoint cannot be resumed from, as far as names and headers tell."""
    finish_pending_commit(str(folder))
    if (folder / _INCOMPLETE).exists():
        return f"it has a {_INCOMPLETE}"
    try:
        json.loads((folder / TRAINER_STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        return f"its {TRAINER_STATE} is missing or unfinished"
    if not (weights := _weight_files(folder)):
        return "it has no weights"
    states = {stem: state_file(folder, stem) for stem in ("optimizer", "scheduler")}
    states["rng_state"] = state_file(folder, "rng_state") or state_file(folder, "rng_state_0")
    needed = list(states)
    if not needs_all_states:
        needed = ["scheduler"] if states["optimizer"] else []
    if missing := [stem for stem in needed if not states[stem]]:
        return f"it has no {missing[0]}"
    for path in [*weights, *filter(None, states.values())]:
        try:
            open_checkpoint(path).close()
        except (CorruptError, FormatError, FileNotFoundError) as error:
            return str(error)
    return None


def newest_resumable(run: Path, needs_all_states: bool) -> Path:
    """Give the newest checkpoint that can be resumed from, and warn of any that is skipped."""
    skipped: list[str] = []
    for folder in reversed(_checkpoints(run)):
        if not (problem := resume_problem(folder, needs_all_states)):
            if skipped:
                warn(f"resuming from {folder}, and passing over {'; '.join(skipped)}")
            return folder
        skipped.append(f"{folder.name} ({problem})")
    others = f", only {'; '.join(skipped)}" if skipped else ""
    raise ValueError(f"No valid checkpoint found in output directory ({run}){others}")


def stale_files(folder: Path) -> list[str]:
    """List the weights and training states of an earlier checkpoint of the same step."""
    states = [
        p for p in folder.glob("*") if (file := parse_name(p.name)) and file.is_training_state
    ]
    return [path.relative_to(folder).as_posix() for path in [*_weight_files(folder), *states]]


def rotate(saved: Path, limit: int | None, best: str | None, base: object = None) -> None:
    """Remove the oldest checkpoints beyond the limit. The base and incomplete ones stay."""
    complete = [
        folder for folder in _checkpoints(saved.parent) if (folder / TRAINER_STATE).is_file()
    ]
    complete = [folder for folder in complete if not holds_base(folder, base)]
    if not limit or not 0 < limit < len(complete):
        return
    # By time, since the later steps of a run that was rolled back are the older ones.
    complete.sort(key=lambda folder: (folder / TRAINER_STATE).stat().st_mtime_ns)
    kept = {saved.resolve(), Path(best or saved).resolve()}
    removable = [folder for folder in complete if folder.resolve() not in kept]
    for folder in removable[: len(complete) - limit]:
        try:
            remove_folder(str(folder))
        except (FormatError, PermissionError) as error:
            warn(f"{folder} is kept beyond save_total_limit: {error}")
