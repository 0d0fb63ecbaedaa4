from collections.abc import Iterable
from typing import Any, Unpack

from hptio.checkpoint.computed import cast_floats
from hptio.formats.opening import open_checkpoint
from hptio.storage.folder import Src
from hptio.storage.sink import Dest
from hptio.tools.dequantize import dequantized
from hptio.tools.output import Output, OutputOptions, Written


def convert(
    src: Src,
    dest: Dest,
    *,
    dtype: Any = None,
    keep: str | Iterable[str] = (),
    dequantize: bool = False,
    **options: Unpack[OutputOptions],
) -> Written:
    """Write a checkpoint in another format or with other settings, a few chunks at a time.

    `dtype` casts the floating tensors, but for those that a glob in `keep` matches. `dequantize`
    expands quantised weights first. `metadata` is added to that of the source. An existing `dest`
    is replaced only with `force`.
    """
    output = Output(dest, **options)
    with open_checkpoint(src, dequantize=dequantize) as source:
        root = dequantized(source) if dequantize else source._root
        return output.write(cast_floats(root, dtype, keep), source, "Converting")
