import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, serialization, traverse_util
from safetensors.numpy import save_file


def make(folder):
    model = linen.Sequential([linen.Dense(9), linen.Dense(2, param_dtype=jnp.bfloat16)])
    params = model.init(jax.random.key(0), jnp.ones(7))
    state = {"params": params, "optimizer": optax.adam(0.1).init(params), "step": 3}
    state |= {"loss": np.float32(0.5), "pole": 1 - 2j, "name": "tiny", "empty": np.zeros((2, 0))}
    serialization.MAX_CHUNK_SIZE = 100  # In place of 1 GiB.
    (folder / "flax.msgpack").write_bytes(serialization.to_bytes(state))
    restored = serialization.msgpack_restore((folder / "flax.msgpack").read_bytes())
    flat = traverse_util.flatten_dict(restored, sep=".")
    save_file(
        {k: v for k, v in flat.items() if isinstance(v, np.ndarray)}, folder / "flax.expected"
    )


if __name__ == "__main__":
    make(Path(sys.argv[1]))
