"""The libraries remember where things came from. They must not remember a mirror."""

import os
from collections import OrderedDict
from collections.abc import Iterator
from functools import cache
from typing import Any

from hptio.errors import FormatError
from hptio.integrations.pretrained.mirror import Mirror
from hptio.storage import platform
from hptio.storage.stored import is_file

_LIBRARIES = {"transformers", "diffusers", "sentence_transformers", "peft", "accelerate"}


@cache
def _is_searched(cls: Any) -> bool:
    homes = {str(each.__module__) for each in cls.__mro__}
    is_module = "torch.nn.modules.module" in homes
    return is_module or any(home.partition(".")[0] in _LIBRARIES for home in homes)


def _strings(root: object) -> Iterator[tuple[dict[Any, Any], Any, str]]:
    """Those in the attributes of the libraries' objects, at any depth, each with its place."""
    waiting, seen = [root], set()
    while waiting:
        if id(node := waiting.pop()) in seen:
            continue
        seen.add(id(node))
        kind: Any = type(node)
        if _is_searched(kind):
            waiting.append(getattr(node, "__dict__", None))
        if isinstance(node, list | tuple):
            waiting += node
        elif isinstance(node, dict):
            for key, value in list(dict.items(node)):
                if type(value) is str:
                    yield node, key, value
                else:
                    waiting.append(value)


def restore_names(result: object, mirror: Mirror) -> None:
    """A folder of the mirror becomes that of the source, and a link what it leads to."""
    for place, key, path in _strings(result):
        if not path.startswith(mirror.root):
            continue
        if key == "safetensors_file" and os.path.normpath(path) in mirror.weights:
            raise FormatError(
                f"disk offload would read {mirror.origin.name} as safetensors files while the "
                "model runs. Use `hptio mount` or `hptio unpack`, or a `device_map` without 'disk'"
            )
        if (target := mirror.links.get(os.path.normpath(path))) and is_file(path):
            name = target
        elif os.path.isfile(path):
            mirror.outlast(result)  # A tokenizer copies its vocabulary from there when it is saved.
            continue
        else:
            name = renamed(path, mirror)
        # A config of diffusers forbids assignment.
        (OrderedDict if isinstance(place, OrderedDict) else dict).__setitem__(place, key, name)


def renamed(text: str, mirror: Mirror) -> str:
    name = mirror.origin.name
    return text.replace(os.path.join(mirror.root, ""), platform.join(name, "")).replace(
        mirror.root, name
    )
