"""What a step of training does to weights, and the files of a run's steps."""

import numpy as np

from tests.support import chunk_ranges, index_of, weights

SPARSE = 10


def stepped(array, seed=0, size=3e-6):
    """Each value moves about as far, and most round back to what they were."""
    moves = np.random.default_rng([seed, 1]).normal(0, size, array.shape)
    return (array.astype(np.float64) + moves).astype(array.dtype)


def codecs_in(data):
    return set(index_of(data)[1]["chunks"]["codec"])


def state_at(step, version=0):
    """Each `version` is another run's, after a rollback."""
    changing = weights(2000, "bfloat16")
    changing[step % 9 :: 50] = weights(40, seed=[step, version])
    return {"step": step, "version": version, "w": changing, "frozen": weights(2000, seed=1)}


def file_of(folder, step):
    return folder / f"step-{step:08}.hpt"


def base_of(path):
    """The step that this file is a delta over, if any."""
    location = index_of(path.read_bytes())[1].get("base", {}).get("location") or ""
    return int(location[5:-4]) if location.startswith("step-") else None


def damage(path, how):
    """In a new file, so that hard links to the old one stay whole."""
    data = bytearray(path.read_bytes())
    path.unlink()
    if how == "chunk":
        data[chunk_ranges(data)[0][0]] ^= 1
    if how != "gone":
        path.write_bytes(data[:-40] if how == "cut" else data)
