"""Logits of -inf and ties, which must come out exactly."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jppl
from jppl.stats import JSD, KL, LogProbs, TopK


def make_logits_and_head(row):
    """A short row spread over several tiles of -inf, as logits and as a head."""
    wide = np.full(1031, -np.inf, np.float32)
    wide[np.arange(len(row)) * 500] = row
    return np.stack([wide] * 9), jppl.Head(jnp.zeros((9, 1)), jnp.zeros((1, 1031)), wide)


@jax.jit
def compare(p, q, targets):
    stats = {"kl": KL(q, reverse=True), "jsd": JSD(q)}
    return jppl.token_stats(p, None, stats=stats) | {
        "at": jppl.token_stats(p, None, stats=LogProbs(targets[:, None])),
        "entropy": jppl.token_entropy(p),
        "hits": jppl.token_correct(p, targets),
        "tiled kl": jppl.token_kl(p, q),
        "top": jppl.token_stats(p, None, stats=TopK(4)),
    }


@pytest.mark.parametrize(
    "kind_index", [0, pytest.param(1, marks=pytest.mark.long)], ids=["logits", "head"]
)
@pytest.mark.backends("cpu", "accelerator")
def test_impossible_columns_and_ties(backend, kind_index):
    two, three, far = (
        make_logits_and_head(row)[kind_index] for row in ([0, 0], [0, 0, 0], [0, 0, -200])
    )
    targets = np.array([0, 500, 1000, 1, -100, -1, 1031, 0, 0], np.int32)
    pairs = (two, three), (three, two), (far, two), (three, three)
    fewer, more, near_minimum, same = (jax.device_get(compare(*pair, targets)) for pair in pairs)
    for kl in ("kl", "tiled kl"):
        assert_allclose(fewer[kl], math.log(1.5), rtol=1e-6)
        assert_array_equal([more[kl], near_minimum[kl]], np.inf)
        assert_array_equal(same[kl], 0)
    assert_allclose(same["jsd"], 0, atol=2e-7)
    assert_allclose(fewer["entropy"], math.log(2), rtol=1e-6)
    assert_array_equal(same["hits"], [1, 0, 0, 0, 0, np.nan, np.nan, 1, 1])
    half, fill_value, nan = math.log(0.5), -np.inf, np.nan
    assert_allclose(
        fewer["at"][:7, 0], [half, half, fill_value, fill_value, nan, fill_value, nan], rtol=1e-6
    )
    assert_array_equal(fewer["top"][0], [[0, 500, 1, 2]] * 9)
    assert_allclose(fewer["top"][1], [[half, half, fill_value, fill_value]] * 9, rtol=1e-6)


def test_a_jsd_keeps_a_side_that_is_too_tiny_to_take_the_logarithm_of():
    def jsd(reference):
        return jppl.token_stats([[0, -69.5]], None, stats=jppl.stats.JSD(reference))[0]

    # The first column's terms vanish, which leaves half of `p * log(p / mixture)`.
    expected = np.exp(-66) / 2 * np.log(2 / (1 + np.exp(-3.5)))
    assert jax.grad(jsd)(np.float32([[0, -66]]))[0, 1] == pytest.approx(expected, rel=1e-4, abs=0)


def test_second_derivative_of_a_jsd_between_tiny_columns():
    def jsd(z):
        return jppl.token_stats(z, None, stats=JSD(np.float32([[0, -55]])))[0]

    # At p = q, the faint column's curvature is p / 4.
    assert_allclose(jax.hessian(jsd)(np.float32([[0, -55]]))[0, 1, 0, 1], np.exp(-55) / 4, 1e-4)
