"""What only some systems have stays in hptio/storage/platform and native/platform."""

import ast
import re
from pathlib import Path

import pytest

from tests.project.test_layout import MODULES, imports

NATIVE = Path(__file__).parents[2] / "native"
# The store and the mount are refused on Windows, and the other asks before it calls.
EXEMPT = ("hptio.storage.platform", "hptio.store", "hptio.packing.mount", "hptio.runtime.machine")
ONE_SIDED = {"fcntl", "grp", "pwd", "resource", "termios", "_winapi", "msvcrt", "winreg"}
CALLS = re.compile(
    r"os\.(p(read|write)v?|(read|write)v|fork|register_at_fork|fdatasync|[fl]?chown|fchmod|uname"
    r"|get(e?[ug]id|groups)|\w+xattr|posix_\w+|sched_\w+|f?statvfs|sysconf|mkfifo|symlink|replace"
    r"|O_(NO\w+|DIRECT\w*|TMPFILE|CLOEXEC))|mmap\.(MA[PD]|PROT)\w+|signal\.SIG(?!INT|TERM)[A-Z]+"
)


def trespasses(tree):
    found = {module for module, _ in imports(tree)} & ONE_SIDED
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and CALLS.fullmatch(name := ast.unparse(node)):
            found.add(name)
        elif isinstance(node, ast.keyword) and re.search("dir_fd|effective_ids", node.arg or ""):
            found.add(node.arg)
    return found


def interface(module):
    """The public names, with the parameters of the functions."""
    names = {}
    for node in MODULES[f"hptio.storage.platform.{module}"].body:
        if isinstance(node, ast.FunctionDef):
            names[node.name] = [each.arg for each in node.args.args]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (each for each in ast.walk(node) if isinstance(each, ast.Name))
            names |= {each.id: None for each in stored if isinstance(each.ctx, ast.Store)}
    return {name: each for name, each in names.items() if not name.startswith("_")}


def test_no_other_module_calls_what_one_system_lacks():
    found = {
        name: trespasses(tree) for name, tree in MODULES.items() if not name.startswith(EXEMPT)
    }
    assert not {name: each for name, each in found.items() if each}
    sample = ast.parse("import fcntl\nos.pread(1)\nos.stat('', dir_fd=1)")
    assert trespasses(sample) == {"fcntl", "os.pread", "dir_fd"}


def test_both_platforms_have_the_same_interface():
    posix, windows = interface("posix"), interface("windows")
    assert posix.keys() == windows.keys()
    assert all(
        None in (each, windows[name]) or each == windows[name] for name, each in posix.items()
    )


def test_no_other_part_of_the_core_includes_a_header_of_the_system():
    system = re.compile(r"#include <(?!\w+intrin\.h|arm_|cpuid\.h|nanobind/)\S+\.h>|__builtin_cpu_")
    files = [each for each in NATIVE.glob("*/*") if each.parent.name != "platform"]
    if not files:
        pytest.skip("needs the sources")
    assert not [each.name for each in files if system.search(each.read_text(encoding="utf-8"))]
