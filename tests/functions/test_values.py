"""The definitions' examples, and the ways perplexity has gone wrong elsewhere."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jppl
import oracle
from jppl._backends.selection import use_backend
from support import BACKENDS, batch, cases

INF = math.inf


def widened(rows, width=2311):
    """The same distributions among columns of -inf, so that they span several tiles."""
    wide = np.full((len(rows), width), -INF, np.float32)
    wide[:, : len(rows[0])] = rows
    return wide


def test_examples_with_probabilities():
    assert jppl.perplexity(jppl.Probs([[0.5, 0.5]] * 2), [0, 1])["perplexity"] == pytest.approx(2)
    assert jppl.perplexity(jppl.Probs([[1, 0], [0, 1]]), [0, 1])["perplexity"] == 1
    actual = jppl.perplexity(jppl.Probs([[0.1, 0.9], [0.05, 0.95], [0.02, 0.98]]), [0, 0, 0])
    assert actual["mean_nll"] == pytest.approx(3.07, abs=0.005)
    assert actual["perplexity"] == pytest.approx(21.5, abs=0.05)


def test_examples_with_logits():
    actual = jppl.perplexity(np.zeros((3, 5)), [0, 1, 2])
    assert set(actual) == {"token_nll", "mean_nll", "perplexity"}
    assert_allclose(actual["token_nll"], [1.6094] * 3, atol=1e-4)
    assert actual["perplexity"] == pytest.approx(5)
    for offset in (0.0, 1000.0):
        logits = np.array([[2, 1, 0], [0, 0, 3]]) + offset
        assert_allclose(jppl.token_nll(logits, [0, 2]), [0.4076, 0.0949], atol=1e-4)


@pytest.mark.parametrize(
    ("row", "target", "expected"),
    [
        ([3e7, 3e7, 3e7], 0, math.log(3)),
        ([0, -200], 1, 200),
        ([0, -75], 1, 75),
        ([30, 0, 0], 0, 2 * math.exp(-30)),
        ([-INF, -INF, 0, 0], 2, math.log(2)),
        ([-INF, 0], 0, INF),
        ([3e38, -3e38], 0, 0),
        ([-INF, -INF], 0, math.nan),
        ([INF, 0], 0, math.nan),
        ([INF, 0], 1, math.nan),
        ([0, math.nan], 0, math.nan),
    ],
)
def test_extreme_logits(backend, row, target, expected):
    assert_allclose(jppl.token_nll(widened([row] * 9), [target] * 9), [expected] * 9, rtol=2e-6)
    head = jppl.Head(jnp.zeros((9, 2)), jnp.zeros((2, 2311)), widened([row])[0])
    assert_allclose(jppl.token_nll(head, [target] * 9), [expected] * 9, rtol=2e-6)


def test_low_precision(tiled):
    actual = jppl.perplexity(jnp.zeros((5, 4000), jnp.bfloat16), [0] * 5)["perplexity"]
    assert actual.dtype == jnp.float32
    assert actual == pytest.approx(4000, rel=1e-5)


def test_float64_stays_float64(backend):
    with jax.enable_x64(True):
        logits, targets, mask = batch(1, dtype="float64")
        loss, tally = jppl.cross_entropy(logits, jnp.asarray(targets, "int64"), mask)
        expected = oracle.loss(oracle.logits(logits, mask), targets, mask)
        assert loss.dtype == tally.mean_nll.dtype == jnp.float64
        assert_allclose([loss, tally.mean_nll], expected, rtol=1e-13)


def test_probs_are_used_as_given(backend):
    probs = np.zeros((6, 2311), np.float32)
    probs[:, [0, 1, -1]] = [
        [0.5, 0.51, 0],
        [0, 1, 0],
        [1e-30, 0, 1],
        [0.5, 0.53, 0],
        [0.6, 0.5, -0.1],
        [0.5, 0.5, np.nan],
    ]
    expected = [math.log(2), INF, 30 * math.log(10), np.nan, np.nan, np.nan]
    assert_allclose(jppl.token_nll(jppl.Probs(probs), [0] * 6), expected, rtol=1e-6)


def test_sequence_perplexity():
    logits, targets, mask = batch(3, (2, 3, 7))
    mask[1, 2] = False
    nll = oracle.nll(oracle.logits(logits, mask), targets, mask)
    with np.errstate(invalid="ignore"):
        mean = nll.sum(-1) / mask.sum(-1)
    actual = jppl.sequence_perplexity(logits, targets, mask)
    assert_allclose(actual["mean_nll"], mean, rtol=2e-6)
    assert_allclose(actual["perplexity"], np.exp(mean), rtol=2e-5)
    assert jppl.perplexity(logits, targets, mask)["mean_nll"] == pytest.approx(
        nll.sum() / mask.sum()
    )


@pytest.mark.long
@pytest.mark.optimised
def test_more_logits_than_int32_can_index():
    rows, vocab = 8200, 262_144
    targets = np.full(rows, vocab - 1)
    build = jax.jit(lambda: jnp.zeros((rows, vocab), "float8_e4m3fn").at[-1, -1].set(16))
    nll = jppl.token_nll(build(), targets)
    assert_allclose(nll[:-1], math.log(vocab), rtol=1e-6)
    assert_allclose(nll[-1], math.log1p((vocab - 1) * math.exp(-16)), rtol=2e-6)


DTYPES = [
    ("bfloat16", "cpu"),
    ("float16", "accelerator"),
    ("float8_e4m3fn", "default"),
    ("float32", "cpu"),
    ("bfloat16", "accelerator"),
    ("float16", "cpu"),
    ("float8_e4m3fn", "cpu"),
]


@pytest.mark.optimised
@pytest.mark.parametrize(("dtype", "name"), cases(DTYPES, DTYPES[:4]))
def test_matches_float64(dtype, name):
    logits, targets, mask = batch(0, dtype=dtype)
    with use_backend(BACKENDS[name]):
        actual = jax.jit(lambda *args: jppl.token_nll(*args))(logits, targets, mask)
    assert_allclose(actual, oracle.nll(oracle.logits(logits, mask), targets, mask), rtol=3e-6)


SHAPES = [
    ((), "default"),
    ((2, 0), "cpu"),
    ((0,), "default"),
    ((), "cpu"),
    ((2, 0), "accelerator"),
    ((2, 1), "accelerator"),
]


@pytest.mark.parametrize(("shape", "name"), cases(SHAPES, SHAPES[:2]))
def test_degenerate_shapes(shape, name):
    @jax.jit
    def results(prediction, targets):
        gradient, tally = jax.grad(jppl.cross_entropy, has_aux=True)(prediction, targets)
        stats = jppl.stats.NLL(), jppl.stats.TopK(2), jppl.stats.JSD(prediction)
        return jppl.token_stats(prediction, targets, stats=stats), gradient, tally

    for prediction in (np.zeros((*shape, 7)), jppl.Head(np.ones((*shape, 2)), np.ones((2, 7)))):
        with use_backend(BACKENDS[name]):
            (nll, (ids, _), jsd), gradient, tally = results(prediction, np.zeros(shape, int))
        assert_allclose(nll, np.full(shape, math.log(7)), rtol=1e-6)
        assert nll.shape == jsd.shape == shape and ids.shape == (*shape, 2)
        assert tally.summary()["tokens"] == nll.size
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient))
