"""Saving and restoring. `format_1/` holds what release 0.1.0 wrote with each library."""

import copy
import math
import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jppl
from jppl import Tally

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
STORED = Path(__file__).with_name("format_1")


def from_orbax(path, target):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


def from_flax(path, target):
    return flax.serialization.from_bytes(target, path.read_bytes())


def from_pickle(path, target):
    return pickle.loads(path.read_bytes())


def test_resumes_from_a_checkpoint(tmp_path):
    import orbax.checkpoint as ocp

    batches = [Tally.from_token_nll(np.random.default_rng(i).random(999) * 9) for i in range(6)]
    state = {"tally": sum(batches[:3])}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "from_orbax", state)
    (tmp_path / "from_flax").write_bytes(flax.serialization.to_bytes(state))
    (tmp_path / "from_pickle").write_bytes(pickle.dumps(copy.deepcopy(state)))
    for restore in (from_orbax, from_flax, from_pickle):
        restored = restore(tmp_path / restore.__name__, {"tally": Tally.empty()})["tally"]
        jax.tree.map(assert_array_equal, sum(batches[3:], restored), sum(batches))


@pytest.mark.parametrize(
    ("restore", "name"),
    [
        (from_orbax, "orbax"),
        (from_flax, "flax.msgpack"),
        (from_pickle, "protocol_0.pickle"),
        (from_pickle, "protocol_4.pickle"),
    ],
)
def test_format_1_opens_whole(restore, name):
    state = restore(STORED / name, {"grouped": Tally.empty(2), "invalid": Tally.empty(2)})
    # The stored tally is 2**30 + 1 copies of this one.
    options = {"groups": [0, 0, 0, 1], "num_groups": 2, "token_bytes": [1, 2, 3, 4]}
    one = jppl.tally(np.zeros((4, 4)), [0, 1, 2, 3], **options)
    summary = (state["grouped"] + one).summary()
    assert summary["tokens"] == [3 * (2**30 + 2), 2**30 + 2]
    assert summary["mean_nll"] == pytest.approx([math.log(4)] * 2)
    assert summary["bits_per_byte"] == pytest.approx([1, 0.5])
    with pytest.raises(ValueError, match=r"^1 scored .* position 2 .* outside the vocabulary"):
        (one + state["invalid"]).summary()
    assert state["invalid"][1].summary()["tokens"] == 1
