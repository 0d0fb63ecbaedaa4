"""Random options of PEFT on tiny models: a merge has PEFT's logits, or is refused for a cause."""

import random
import re
from collections import Counter

import pytest
import torch

from hptio import SchemaError
from tests.support.adapters import (
    ARCHITECTURES,
    assert_acts_as,
    merge_into,
    random_options,
    saved_adapter,
    saved_base,
)

pytestmark = pytest.mark.filterwarnings("ignore")

CAUSES = (
    "loaded as one tensor|cannot untie them|gains a bias by lora_bias|the adapter has no resized"
)


def outcome(name, seed, folder):
    architecture, rng = ARCHITECTURES[name], random.Random(f"{name} {seed}")
    ties = {} if name in ("vit", "t5") else {"tie_word_embeddings": rng.random() < 0.6}
    base = saved_base(name, folder / "base", **ties)
    options = random_options(base, architecture.task, rng)
    torch.manual_seed(seed)
    try:
        adapted = saved_adapter(base, folder / "adapter", **options)
        adapted(**architecture.inputs)
    except (ValueError, TypeError, AttributeError, RuntimeError):
        return "not possible in PEFT"
    try:
        merge_into(folder / "out", folder / "base", folder / "adapter")
    except SchemaError as error:
        assert not (folder / "out").exists()
        cause = re.search(CAUSES, str(error))
        assert cause, (name, seed, options, str(error))
        return f"refused: {cause[0]}"
    try:
        assert_acts_as(folder / "out", adapted, architecture.inputs)
    except Exception as error:
        error.add_note(f"{name} {seed}: {ties} {options}")
        raise
    return "equal"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_slice(tmp_path, name):
    """Up to the first adapter that can be merged."""
    assert "equal" in (outcome(name, seed, tmp_path / str(seed)) for seed in range(20))


@pytest.mark.large
def test_the_whole_sweep(tmp_path):
    found = Counter(
        outcome(name, seed, tmp_path / f"{name}-{seed}")
        for name in ARCHITECTURES
        for seed in range(20)
    )
    print(f"\n{len(ARCHITECTURES)} architectures: {dict(found)}")
    merges = found.total() - found["not possible in PEFT"]
    assert merges > 0.9 * found.total() and found["equal"] >= 0.9 * merges
