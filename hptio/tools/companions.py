"""The files that make a model of a checkpoint: its configuration and its tokenizer."""

import os
import re

from hptio.checkpoint import Checkpoint
from hptio.files.weights import weights_in
from hptio.storage.folder import Folder
from hptio.storage.relative import relative_path

_COMPANION = re.compile(
    r"""(\w+_)?config(_\w+)?\.json
    | (tokenizer|vocab|merges|special_tokens|added_tokens|normalizer|chat_template|tekken)
      [\w.-]*\.(json|txt|jinja)
    | \w[\w.-]*\.(model(\.v\d+)?|spm|tiktoken|codes)
    | (configuration|modeling|tokenization|(\w+_)?processing)_\w+\.py""",
    re.VERBOSE,
)


def companions_of(source: Checkpoint, dest: Folder | None) -> list[tuple[Folder, str]]:
    """What goes along into the folder `dest`, if the source is the model of another folder."""
    folder = source.folder
    if folder is None or dest is None or relative_path(dest, folder) == ".":
        return []
    if os.path.basename(source.name.partition("::")[0]) not in weights_in(folder):
        return []
    return [(folder, name) for name in folder.all_names() if _COMPANION.fullmatch(name)]
