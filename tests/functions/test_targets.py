import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jppl


@pytest.mark.parametrize("shift", [1, 2, 3, 6, 13, 40])
def test_against_the_definition(shift):
    rng = np.random.default_rng(shift)
    shape = (60, 13)
    tokens = np.where(rng.random(shape) < 0.1, -100, rng.integers(0, 50, shape))
    real, expected_array = rng.random(shape) < 0.9, rng.random(shape) < 0.8
    segments = (rng.random(shape) < 0.15).cumsum(-1) % 2  # An id comes back after a gap.
    expected = np.full(shape, -100)
    for row, start in itertools.product(range(shape[0]), range(shape[1] - shift)):
        span, target = (row, slice(start, start + shift + 1)), (row, start + shift)
        if real[span].all() and len(set(segments[span])) == 1 and expected_array[target]:
            expected[row, start] = tokens[target]
    for convert in (np.asarray, jnp.asarray):
        targets, mask = jppl.next_token_targets(
            tokens, real, segment_ids=convert(segments), target_mask=expected_array, shift=shift
        )
        assert_array_equal(targets, expected)
        assert_array_equal(mask, expected != -100)


def test_the_mask_does_not_count_ignored_labels():
    targets, mask = jppl.next_token_targets([-100, -100, -100, 5, 6])
    assert mask.sum() == 2
    loss, _ = jppl.cross_entropy(jnp.zeros((5, 7)), targets, mask, denominator=mask.sum())
    assert loss == pytest.approx(np.log(7))


def is_boundary_masked(segment_ids):
    shape = np.shape(segment_ids)
    _, mask = jppl.next_token_targets(np.ones(shape, int), np.ones(shape), segment_ids=segment_ids)
    return (np.asarray(mask).reshape(-1, 4) == [True, False, True, False]).all()


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (3 * 10**9, 3 * 10**9 + 1, "uint32"),
        (3 * 10**9, 3 * 10**9 + 1, "int64"),
        (7, 7 + 2**32, "int64"),
        (-(2**63), 2**63 - 1, "int64"),
        (-(2**40), -(2**40) - 1, "int64"),
        (2**64 - 1, 2**64 - 2, "uint64"),
    ],
)
def test_wide_segment_ids_stay_apart(first, second, dtype, x64):
    ids = np.array([first, first, second, second], dtype)
    with jax.enable_x64(x64):
        for container in (ids, ids.tolist(), [ids, ids], [ids, jnp.array([1, 1, 2, 2], "int32")]):
            assert is_boundary_masked(container)
        if x64 or dtype == "uint32":
            assert is_boundary_masked(jnp.asarray(ids))


@pytest.mark.parametrize("shift", [0, -1, 1.0, None, True])
def test_a_bad_shift_is_rejected(shift):
    with pytest.raises(ValueError, match=r"`shift`.*at least 1"):
        jppl.next_token_targets([1, 2, 3], shift=shift)


def test_float_segment_ids_are_rejected():
    with pytest.raises(AssertionError, match="`segment_ids` has dtype float"):
        jppl.next_token_targets([1, 2], [1, 1], segment_ids=[0.5, 1.0])
