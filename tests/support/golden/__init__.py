"""The golden files of fixtures/hpt: what they hold, and the script that adds one."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parents[3] / "fixtures" / "hpt"
PINS = FOLDER / "SHA256SUMS"


def pinned():
    return dict(reversed(line.split()) for line in PINS.read_text().splitlines())


def digests(folder):
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.name not in (PINS.name, "README.md")
    }
