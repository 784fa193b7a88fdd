import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jppl
import oracle
from jppl import eager
from support import batch


def test_is_float64_and_leaves_jax_as_it_was():
    logits, targets, mask = batch(0, dtype="bfloat16")
    actual = eager.perplexity(logits, targets, mask)
    expected = oracle.nll(oracle.logits(logits, mask), targets, mask)
    assert type(actual["token_nll"]) is np.ndarray and type(actual["perplexity"]) is float
    assert_allclose(actual["token_nll"], expected, rtol=1e-11)
    assert actual["perplexity"] == pytest.approx(math.exp(expected[mask].mean()), rel=1e-12)
    assert not jax.config.jax_enable_x64


def test_lists_keep_their_digits():
    actual = eager.perplexity([[1e9 + 1, 1e9]], [1])["mean_nll"]
    assert actual == pytest.approx(math.log1p(math.e), rel=1e-14)
    actual = eager.perplexity(jppl.Probs([[0.1, 0.9]]), [0])["perplexity"]
    assert actual == pytest.approx(10, rel=1e-14)
    head = jppl.Head(jnp.ones((1, 2)), jnp.ones((2, 9)))
    assert eager.perplexity(head, [0])["perplexity"] == pytest.approx(9, rel=1e-14)


def test_from_probs():
    assert eager.perplexity_from_probs([[0.5, 0.5], [0.5, 0.5]], [0, 1]) == 2.0
    assert eager.perplexity_from_probs(jnp.eye(2), jnp.array([0, 1])) == 1.0
    assert eager.perplexity_from_probs([[1, 0]], [1]) == math.inf
    ragged = [[0.1, 0.9], [0.5, 0.05, 0.45], [0.02, 0.98]]
    assert eager.perplexity_from_probs(ragged, [0, 1, 0]) == pytest.approx(1e4 ** (1 / 3), 1e-14)


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (eager.perplexity, (np.zeros((2, 2, 3)), [[0, 0], [3, 0]]), r"\(1, 0\), the target"),
        (eager.perplexity, (np.zeros((2, 3)), [0, 0], [1, 2]), "position 1, the mask"),
        (eager.perplexity, ([[0, 0], [0, math.nan]], [0, 0]), "position 1, the logits"),
        (eager.perplexity, (jppl.Probs([[0.5, 0.6]]), [0]), "position 0, the probabilities"),
        (eager.perplexity, ([[0, 0]], [-100]), "No token"),
        (eager.perplexity, ([], []), "No token"),
        (eager.perplexity_from_probs, ([], []), "No token"),
        (eager.perplexity_from_probs, ([[1], [0.5, 0.5]], [1, 1]), "position 0, the target"),
        (eager.perplexity_from_probs, ([[1], [0.5, 0.5]], [0, -1]), "position 1, the target"),
        (eager.perplexity_from_probs, ([[1], [1.5, -0.5]], [0, 0]), "position 1, the probab"),
        (eager.perplexity_from_probs, ([[1], [0.5, 0.4]], [0, 0]), "position 1, the probab"),
        (eager.perplexity_from_probs, ([[1], [], [1]], [0, 0, 0]), "position 1, the target"),
        (eager.perplexity_from_probs, ([[1], []], [0, 0]), "position 1, the target"),
        (eager.perplexity_from_probs, ([[1], [1, math.nan]], [0, 0]), "position 1, the probab"),
        (eager.perplexity_from_probs, ([[1], [1]], [0]), "one token id for each row"),
        (eager.perplexity_from_probs, ([[1]], [0.0]), "expected integers"),
        (eager.perplexity_from_probs, ([0.5, 0.5], [0, 1]), "flat row"),
    ],
)
def test_errors_name_the_position(fn, args, message):
    with pytest.raises(ValueError, match=message):
        fn(*args)
