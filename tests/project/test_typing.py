import subprocess
import sys
from pathlib import Path

PROGRAM = """
from dataclasses import dataclass
import hptio

@dataclass
class Net(hptio.Savable, hptio.FromSafeTensors):
    heads: int

reveal_type(Net.load("a", mmap=True))
reveal_type(Net.from_safetensors("a"))
reveal_type(hptio.load("a", Net))
Net(1).save("a", thread=2)
"""


def test_mypy_knows_what_comes_back():
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "-c", PROGRAM],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.stdout.count('Revealed type is "__main__.Net"') == 3
    assert (
        'Unexpected keyword argument "thread"' in result.stdout and "Found 1 error" in result.stdout
    )
