"""Which fields of a module are its state. Only the archive's code says, and it is never run."""

import re
from collections.abc import Iterator

_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?",
    re.MULTILINE,
)
_NAME = re.compile(r'"([^"]*)", ')


def modules_in(member: str, code: bytes) -> Iterator[tuple[str, list[str] | None, list[str]]]:
    """Each class's dotted name, buffers and parameters. Before torch 1.5 no buffers are listed."""
    package = member.removeprefix("code/").removesuffix(".py").replace("/", ".")
    for found in _CLASS.finditer(code.decode()):
        name, parameters, buffers = found.groups()
        listed = None if buffers is None else _NAME.findall(buffers)
        yield f"{package[:200]}.{name[:200]}", listed, _NAME.findall(parameters)
