"""All that differs by operating system. `posix` says what each name does; `windows` has the same.

Paths are the system's own. Those inside a tree or a file have slashes, and `join` takes them.
"""

import sys

if sys.platform == "win32":
    from hptio.storage.platform.windows import *  # noqa: F403
else:
    from hptio.storage.platform.posix import *  # noqa: F403
