"""The scale, the soft-cap and the temperature. tests/stats/test_extremes.py has their hard rows."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jppl
import oracle
from support import assert_close, cases, draw_head_batch

INF = math.inf


def make_logits_and_head(row, **transform):
    """One token whose logits are `row`."""
    row = jnp.asarray(row, "float32")
    head = jppl.Head(jnp.ones((1, 1)), jnp.zeros((1, len(row))), row, **transform)
    return jppl.Logits(row[None], **transform), head


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("row", "transform", "target", "expected"),
    [
        pytest.param([-5, -5, -5, -INF], {"softcap": 2}, 0, math.log(3), id="-inf stays -inf"),
        pytest.param([-5, -5, -5, -INF], {"softcap": 2}, 3, INF, id="a banned target"),
        pytest.param([INF, 0, 0, 0], {"softcap": 2}, 0, math.nan, id="a capped overflow"),
        pytest.param([-INF] * 4, {"softcap": 2}, 0, math.nan, id="a capped row of -inf"),
        *(([x] * 100, {"scale": 0.7}, 0, math.log(100)) for x in (1e6, 1e9, -1e9)),
    ],
)
def test_nll_of_short_rows(row, transform, target, expected):
    assert_allclose(
        compute_nlls(make_logits_and_head(row, **transform), np.array([target])),
        expected,
        rtol=1e-6,
    )


@jax.jit
def compute_nlls(predictions, targets):
    return [jppl.token_nll(prediction, targets) for prediction in predictions]


@pytest.mark.optimised
def test_kl_of_a_scaled_lowest_float():
    row = [1, 0, np.finfo(np.float32).min]
    kl = jax.jit(lambda ps, qs: [jppl.token_kl(p, q) for p, q in zip(ps, qs, strict=True)])
    z = np.array([1.0, 0])
    actual = kl(make_logits_and_head(row), make_logits_and_head(row, scale=1 / 0.7))
    assert_allclose(actual, oracle.kl(z, z / 0.7), rtol=2e-5)


def test_gradient_of_an_array_scale_far_below_the_padding():
    def total(scale):
        predictions = make_logits_and_head([-100, -101, 0], scale=scale, vocab_size=2)
        return jnp.stack([jppl.token_nll(prediction, [0])[0] for prediction in predictions])

    assert_allclose(jax.jit(jax.jacrev(total))(jnp.float32(1)), -1 / (1 + math.e), rtol=2e-5)


@pytest.mark.long
@pytest.mark.optimised
def test_gradient_of_an_array_scale_at_gpt2s_width_and_range():
    (hidden, kernel, bias), targets, mask = draw_head_batch(0, (64,), 8, 50257, scored=1)

    def actual(scale):
        return jppl.token_nll(jppl.Head(hidden, kernel, bias - 100, scale=scale), targets).mean()

    z = oracle.head(hidden, kernel, bias - 100, mask)
    slopes = oracle.compute_expectation(oracle.log_probs(z), z) - z[np.arange(64), targets]
    assert_close(jax.jit(jax.grad(actual))(1.0), slopes.mean())


@pytest.mark.optimised
def test_a_scaled_head_whose_bias_masks_whole_tiles_with_a_huge_number():
    (hidden, kernel, bias), targets, mask = draw_head_batch(0, (512,), 16, 8192, scored=1)
    targets, columns = targets % 100 + 4096, np.arange(8192)
    nll = jax.jit(lambda bias: jppl.token_nll(jppl.Head(hidden, kernel, bias, scale=0.7), targets))
    for banned in (columns < 4096, columns >= 4196):
        z = oracle.head(hidden, kernel, np.where(banned, -INF, bias), mask, scale=0.7)
        assert_close(nll(np.where(banned, -1e30, bias)), oracle.nll(z, targets), 1e-6)


@pytest.mark.parametrize("kind", cases(["logits", "head"], ["head"]))
def test_the_temperature_divides_after_the_cap(kind):
    (hidden, kernel, _), targets, mask = draw_head_batch(1, vocab=101)
    each = np.random.default_rng(0).uniform(0.5, 2, mask.shape).astype(np.float32)
    temperatures = [each[0, 0, ...], each[:, 0], np.where(mask, each, np.nan)]

    def actual(temperature):
        transform = {"scale": 1.3, "softcap": 5.0, "temperature": temperature}
        prediction = jppl.Head(hidden, kernel, **transform)
        prediction = prediction if kind == "head" else jppl.Logits(hidden @ kernel, **transform)
        return jppl.cross_entropy(prediction, targets, mask)[0]

    def expected(temperature):
        z = oracle.head(hidden, kernel, None, mask, jnp, scale=1.3, softcap=5.0)
        return oracle.loss(
            oracle.logits(z, mask, xp=jnp, temperature=temperature), targets, mask, xp=jnp
        )

    def results(fn):
        return lambda arrays: (fn(0.6), list(map(jax.value_and_grad(fn), arrays)))

    assert_close(
        jax.jit(results(actual))(temperatures),
        oracle.call_in_float64(results(expected), temperatures),
    )


@pytest.mark.parametrize("name", ["scale", "temperature"])
def test_an_array_factor_that_is_not_positive_makes_its_tokens_invalid(name):
    @jax.jit
    def results(factor):
        plain = jppl.Logits(jnp.zeros((1, 3)))
        return [
            (
                jppl.token_nll(prediction, [0]),
                jppl.token_correct(prediction, [0]),
                jppl.token_kl(plain, prediction),
                jppl.token_kl(prediction, plain),
                jppl.cross_entropy(prediction, [0])[0],
                prediction.logits(),
            )
            for prediction in make_logits_and_head([1, 0, 2], **{name: factor})
        ]

    for factor in (0, -1, INF, math.nan):
        for x in jax.tree.leaves(results(np.float32(factor))):
            assert_array_equal(x, np.nan)


def test_a_bad_temperature_invalidates_only_its_own_row_and_is_named():
    prediction = jppl.Logits(np.zeros((3, 2, 4), np.float32), temperature=np.array([1.0, 0, -1]))
    targets, mask = np.zeros((3, 2), int), np.array([[1, 1], [0, 1], [0, 0]])
    assert_array_equal(
        np.isnan(jppl.token_nll(prediction, targets, mask)), [[0, 0], [0, 1], [0, 0]]
    )
    with pytest.raises(ValueError, match="temperature is not a positive"):
        jppl.tally(prediction, targets, mask).summary()


def test_a_negative_array_denominator_gives_nan():
    @jax.jit
    def results(denominator):
        fn = jax.value_and_grad(lambda x: jppl.cross_entropy(x, [0], denominator=denominator)[0])
        return list(map(fn, make_logits_and_head([1, 0, 2])))

    assert all(np.isnan(x).any() for x in jax.tree.leaves(results(np.float32(-2))))
