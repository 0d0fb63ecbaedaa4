"""What every other package needs: the compiled core, threads, buffers, limits and imports."""

import importlib.util
import os

if importlib.util.find_spec("hptio.runtime._core") is None:
    raise ImportError(
        "hptio's compiled core is not built. In this checkout, run `make build` and use "
        ".venv/bin/python, or run `pip install -e .` in an environment of your own. After a plain "
        "`pip install .`, start Python from another folder."
    )

from hptio.runtime._core import select_isa

if isa := os.environ.get("HPTIO_ISA"):
    try:
        select_isa(isa)
    except ValueError as error:
        raise ImportError(f"HPTIO_ISA: {error}") from None
