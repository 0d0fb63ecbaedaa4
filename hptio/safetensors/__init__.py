"""A drop-in for the safetensors library, and the mixin `FromSafeTensors`.

`SafetensorError` is the library's own class, so a handler for either catches the errors of both.
`TensorSpec`, `serialize` and `__version__` are the library's too.
"""

import safetensors as _library
from safetensors import SafetensorError, TensorSpec, __version__, serialize

from hptio.safetensors.compat import private_names_of
from hptio.safetensors.opening import deserialize, safe_open
from hptio.safetensors.saving import serialize_file

__all__ = [
    "SafetensorError",
    "TensorSpec",
    "__version__",
    "deserialize",
    "safe_open",
    "serialize",
    "serialize_file",
]
__getattr__ = private_names_of(_library)
