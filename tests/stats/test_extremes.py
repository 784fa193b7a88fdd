"""Every statistic where float32 is weakest: -inf, overflows, and logits far from 0."""

import jax
import numpy as np
import pytest

import jppl
import statistics_table as table
from jppl._backends.selection import use_backend
from statistics_table import DIFFERENTIABLE, GROUPS, Arguments
from support import BACKENDS, cases

TOKENS, WIDTH, VOCAB = 20, 1031, 1001
LOWEST = np.finfo(np.float32).min
TRANSFORMS = {
    "number": {"scale": 0.7},
    "array": {"scale": np.array(0.7, np.float32), "temperature": np.full(TOKENS, 0.6, np.float32)},
    "softcap": {"scale": np.array(1.1, np.float32), "softcap": 2.0},
}
TARGETS = np.resize(np.array([600, 700, 1000], np.int32), TOKENS)
NOISE = np.random.default_rng(0).normal(size=VOCAB).astype(np.float32)


def replace_columns(value, columns, row=NOISE):
    row = row.copy()
    row[columns] = value
    return row


VALID = {
    "first tiles banned": replace_columns(-np.inf, slice(600)),
    "all but three banned": replace_columns(-np.inf, np.setdiff1d(np.arange(VOCAB), TARGETS)),
    "a banned target": replace_columns(-np.inf, 700, NOISE - 5),
}
# A soft-cap makes all of these ties, which float64 breaks differently.
UNCAPPED = {
    "the range of GPT-2": NOISE - 100,
    "a late peak": replace_columns(150, 900),
    "first tiles at -1e30": replace_columns(-1e30, slice(600)),
    "last tiles at -1e30": replace_columns(-1e30, slice(701, 1000)),
    "first tiles at the lowest float": replace_columns(LOWEST, slice(600)),
    **{f"all {x:g}": np.full(VOCAB, x, np.float32) for x in (1e6, 1e9, -1e9)},
}
INVALID = {
    "an overflow": replace_columns(np.inf, 800),
    "an overflow at the target": replace_columns(np.inf, TARGETS),
    "an early NaN": replace_columns(np.nan, 3),
    "a late NaN": replace_columns(np.nan, 999),
    "all banned": replace_columns(-np.inf, slice(None)),
}


def make_prediction(kind, row, **transform):
    """Every token has `row`. The padding, at 0, is far above some rows."""
    row = np.pad(row, (0, WIDTH - VOCAB))
    if kind == "logits":
        return jppl.Logits(np.tile(row, (TOKENS, 1)), vocab_size=VOCAB, **transform)
    hidden, kernel = np.ones((TOKENS, 2), np.float32), np.zeros((2, WIDTH), np.float32)
    return jppl.Head(hidden, kernel, row, vocab_size=VOCAB, **transform)


# Each transform meets every statistic on both predictions, and each way through a head's back ends.
EVERY = [
    ("number", "tiles", "head", "cpu", "token_loss"),
    ("array", "saved exp", "head", "accelerator", "token_loss"),
    ("softcap", "any shift", "logits", "cpu", "token_stats"),
    ("number", "saved exp", "head", "cpu", "token_loss"),
    ("number", "saved exp", "logits", "accelerator", "token_stats"),
    ("number", "full rows", "logits", "cpu", "token_stats"),
    ("array", "any shift", "head", "cpu", "token_loss"),
    ("array", "any shift", "head", "cpu", "token_stats"),
    ("array", "full rows", "head", "default", "token_loss"),
    ("array", "full rows", "logits", "accelerator", "token_stats"),
    ("softcap", "saved exp", "head", "accelerator", "token_loss"),
    ("softcap", "full rows", "head", "cpu", "token_stats"),
]


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("transform", "group", "kind", "backend_name", "function"), cases(EVERY, EVERY[:3])
)
def test_extreme_rows_match_float64(subtests, transform, group, kind, backend_name, function):
    names, mask = GROUPS[group], np.ones(TOKENS, bool)
    step = table.differentiate(getattr(table, f"compute_with_{function}"), names=names)

    def arguments(row, reference_row, moved=names):
        ids = np.stack([TARGETS, TARGETS[::-1]], -1)
        given = Arguments(
            TARGETS, ids, NOISE[:TOKENS], make_prediction(kind, reference_row, scale=1 / 0.7)
        )
        cotangents = table.draw_cotangents(np.random.default_rng(0), given, mask, moved)
        return make_prediction(kind, row, **TRANSFORMS[transform]), given, mask, cotangents

    def run(*args):
        with use_backend(BACKENDS[backend_name]):
            return jax.device_get(step(*args))

    for case, row in (VALID | (UNCAPPED if transform != "softcap" else {})).items():
        with subtests.test(case):
            _, expected = table.call_in_float64(*arguments(row, row))
            # What is beyond float32's range may be infinite, and an infinity has no gradient.
            sizes = {x: abs(jax.tree.leaves(expected[x])[-1]).max() for x in names}
            moved = [x for x in names if x in DIFFERENTIABLE and sizes[x] < 1e20]
            args = arguments(row, row, moved)
            (gradients, actual), (exact_gradients, _) = run(*args), table.call_in_float64(*args)
            table.assert_values(actual, expected)
            if case.startswith("all") and transform == "array" and np.isfinite(row).all():
                # These factors' gradients are sums of terms of 1e9 that cancel, in float64 too.
                assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
                gradients, exact_gradients = (
                    (jax.tree.leaves(x[0])[:-2], *x[1:]) for x in (gradients, exact_gradients)
                )
            table.assert_gradients(gradients, exact_gradients, (args[0], None, args[1].reference))

    for case, row in INVALID.items():
        pairs = [(row, NOISE), (NOISE, row)] if "kl" in names else [(row, NOISE)]
        for pair in pairs:
            with subtests.test(case, in_reference=pair[1] is row):
                gradients, actual = run(*arguments(*pair))
                for x in jax.tree.leaves(actual):
                    assert (x == -1).all() if x.dtype == np.int32 else np.isnan(x).all()
                assert np.isnan(jax.tree.leaves(gradients)[0]).any()


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("statistic", [jppl.stats.MaxLogit(), jppl.stats.Correct()])
def test_a_statistic_that_needs_no_exponential_still_finds_bad_rows(backend, statistic, dtype):
    rows = np.tile(np.stack([*VALID.values(), *INVALID.values()]), (300, 1)).astype(dtype)
    targets = np.full(len(rows), 600, np.int32)
    step = jax.jit(lambda rows: jppl.token_stats(rows, targets, stats=statistic))
    actual = np.asarray(step(rows)).reshape(300, -1)
    valid = rows[: len(VALID)].astype(np.float32)
    expected = valid.argmax(-1) == 600 if statistic.needs_targets else valid.max(-1)
    assert (actual[:, : len(VALID)] == expected).all() and np.isnan(actual[:, len(VALID) :]).all()


@pytest.mark.optimised
@pytest.mark.parametrize("width", [65, 1031])
def test_the_largest_logit_shows_a_nan_in_any_column(width):
    logits = np.random.default_rng(0).normal(size=(4 * width, width)).astype(np.float32)
    rows = np.arange(2 * width)
    logits[rows, rows % width] = np.where(rows < width, np.nan, -np.nan)
    actual = jppl.token_stats(logits, None, stats=jppl.stats.MaxLogit())
    np.testing.assert_array_equal(actual, logits.max(-1))


@pytest.mark.optimised
@pytest.mark.parametrize("kind", ["logits", "head"])
def test_no_probability_is_above_one(backend, kind):
    rng = np.random.default_rng(0)
    kernel = (rng.normal(size=(64, 8191)) / 8).astype(np.float32)
    ids = rng.integers(0, 8191, (400, 1))
    hidden = (kernel.T[ids[:, 0]] * rng.uniform(20, 90, (400, 1))).astype(np.float32)
    z = hidden.astype(np.float64) @ kernel
    prediction = jppl.Head(hidden, kernel) if kind == "head" else z.astype(np.float32)
    stats = jppl.stats.LogProbs(ids), jppl.stats.TopK(1)
    chosen, (_, argmax_ids) = jppl.token_stats(prediction, None, stats=stats)
    expected = z - np.log(np.exp(z).sum(-1, keepdims=True))
    np.testing.assert_allclose(chosen, np.take_along_axis(expected, ids, -1), atol=2e-5)
    np.testing.assert_allclose(argmax_ids[:, 0], expected.max(-1), atol=2e-5)
    assert chosen.max() <= 0 and argmax_ids.max() <= 0


@pytest.mark.optimised
@pytest.mark.parametrize("statistic", [jppl.stats.KL, jppl.stats.JSD])
def test_no_divergence_is_below_zero(backend, statistic):
    rng = np.random.default_rng(0)
    logits = 5 * rng.normal(size=(400, WIDTH)).astype(np.float32)
    actual = jppl.token_stats(logits, None, stats=statistic(logits + np.float32(0.1)))
    assert actual.min() >= 0 and actual.max() < 1e-6


def test_a_soft_cap_neither_breaks_nor_makes_a_tie(backend):
    peaks = np.linspace(1, 600, 500, dtype=np.float32)[:, None]
    logits = jppl.Logits(peaks * np.float32([[0.9, 1, 0, 0, 0, 0, 0, 1]]), softcap=30)
    for target, expected in [(0, 0), (1, 1), (7, 0)]:
        assert (jppl.token_correct(logits, np.full(500, target)) == expected).all()
    ids, _ = jppl.token_stats(logits, None, stats=jppl.stats.TopK(4))
    assert (ids == np.array([[1, 7, 0, 2]])).all()
