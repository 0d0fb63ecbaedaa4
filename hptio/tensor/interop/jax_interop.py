"""Tags that record whether a JAX array is weakly typed, or is a PRNG key."""

from typing import Any

import numpy as np

from hptio.runtime.lazy import require

_WEAK, _KEY = "jax.weak", "jax.key:"
_PYTHON_SCALARS = {"i": 0, "f": 0.0, "c": 0j}


def is_tag(tag: str) -> bool:
    return tag == _WEAK or is_key_tag(tag)


def is_key_tag(tag: str) -> bool:
    return tag.startswith(_KEY)


def is_key(array: Any) -> bool:
    dtypes = require("jax", "jax").dtypes
    return bool(dtypes.issubdtype(array.dtype, dtypes.prng_key))


def untag(array: Any) -> tuple[Any, str | None]:
    """Split an array into an ordinary array and its tag, which is None if it needs none."""
    jax = require("jax", "jax")
    if array.is_deleted():
        raise TypeError("the array has been deleted, perhaps by donating it to a jitted function")
    if not is_key(array):
        return array, _WEAK if array.weak_type else None
    if not isinstance(generator := jax.random.key_impl(array), str):
        raise TypeError("the key's generator is not one of JAX's; save jax.random.key_data(key)")
    return jax.random.key_data(array), _KEY + generator


def retag(array: Any, tag: str) -> Any:
    """The inverse of `untag`. Raises `TypeError` or `ValueError` if the two do not fit."""
    jax = require("jax", "jax")
    if tag != _WEAK:
        return jax.random.wrap_key_data(array, impl=tag.removeprefix(_KEY))
    scalar = _PYTHON_SCALARS.get(array.dtype.kind)
    # Only the dtypes of Python's scalars can be weak, so not one that was cast.
    if scalar is None or jax.dtypes.canonicalize_dtype(np.result_type(scalar)) != array.dtype:
        return array
    # No public function sets the flag, but full_like takes it from its first argument.
    weakened = jax.vmap(lambda element: jax.lax.full_like(scalar, element))
    return weakened(array.reshape(-1)).reshape(array.shape)
