import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jppl
import oracle
from jppl import Tally
from jppl._tally import compute_mean as mean
from support import batch

of = Tally.from_token_nll


def test_sums_before_it_divides():
    total = of([4.0]) + of([1.0, 1.0, 1.0])
    assert total.mean_nll == 1.75
    assert of([5 * math.log(2)]).bits_per_token == pytest.approx(5)
    assert of([5 * math.log(2)]).perplexity == pytest.approx(32)
    assert type(total.summary()["tokens"]) is int and type(total.summary()["mean_nll"]) is float


def test_as_a_running_total_and_in_a_log():
    tally = 0.0 + Tally.from_token_nll([1.0, 2.0])
    assert tally.tokens == 2 and type(tally.tokens) is int
    assert repr(jax.tree.map(np.mean, tally)).startswith("Tally(sums=")
    assert repr(jax.tree.map(jax.numpy.mean, tally)).startswith("Tally(sums=")


def test_empty():
    some = of([4.0, np.nan], [1, 0])
    for empty in (Tally.empty(), of([np.nan], [0]), of([])):
        jax.tree.map(assert_array_equal, some + empty, some)
        assert np.isnan(empty.perplexity) and empty.summary()["tokens"] == 0


@pytest.mark.parametrize("constant_first", [False, True])
def test_long_stream(constant_first):
    one = of(np.random.default_rng(0).random(1001) * 7)

    def step(_, total):
        return one + total if constant_first else total + one

    total = jax.jit(lambda: jax.lax.fori_loop(0, 200_000, step, Tally.empty()))()
    assert total.summary()["tokens"] == 200_200_000
    assert total.summary()["mean_nll"] == pytest.approx(one.summary()["mean_nll"], rel=1e-9)
    total = jax.lax.fori_loop(0, 50_000, lambda _, t: t + total + one, Tally.empty())
    assert total.summary()["tokens"] == 50_000 * 200_201_001 > 10**13
    assert total.mean_nll == pytest.approx(float(one.mean_nll), rel=1e-6)


@pytest.mark.long
def test_one_large_batch():
    nll = np.full(2**24 + 3, 3.3, np.float32)
    assert of(nll).summary()["tokens"] == len(nll)
    assert of(nll).mean_nll == pytest.approx(3.3, rel=1e-6)
    rows = 1_000_003
    logits, zeros = jnp.zeros((rows, 3)), np.zeros(rows, int)
    grouped = jppl.tally(logits, zeros, groups=zeros, num_groups=2)
    assert grouped.mean_nll[0] == pytest.approx(math.log(3), rel=1e-6)
    assert jppl.perplexity(logits, zeros)["mean_nll"] == pytest.approx(math.log(3), rel=1e-6)


def test_infinity_stays_infinite():
    grouped = jppl.tally([[0, -np.inf], [0, 0]], [1, 0], groups=[0, 1], num_groups=2)
    assert grouped.summary()["mean_nll"] == [math.inf, pytest.approx(math.log(2))]
    total = of([1.0]) + grouped.sum() + of([2.0])
    assert total.perplexity == total.summary()["perplexity"] == math.inf


def test_bytes():
    # "é" as two byte tokens of 3 bits each, then a special token.
    table = [1] * 7 + [0]
    assert jppl.tally(np.zeros((2, 8)), [1, 2], token_bytes=table).bits_per_byte == pytest.approx(3)
    logits = np.zeros((3, 8))
    logits[2, 7] = -20
    tally = jppl.tally(logits, [1, 2, 7], token_bytes=table)
    assert tally.summary()["bits_per_byte"] == pytest.approx(3) and tally.bits_per_token > 10
    assert np.isnan(jppl.tally(logits, [1, 2, 7]).bits_per_byte)


@pytest.mark.parametrize(("per_sequence", "count"), [(False, 4), (True, 4), (False, 1000)])
def test_groups(per_sequence, count):
    logits, targets, mask = batch(0, (6, 11))
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 3, 6 if per_sequence else mask.shape)
    table = rng.integers(0, 5, 1031)
    given = groups if per_sequence else np.where(mask, groups, -7)
    tally = jppl.tally(logits, targets, mask, groups=given, num_groups=count, token_bytes=table)
    nll, sizes = oracle.nll(oracle.logits(logits, mask), targets, mask), table[targets]
    for group in range(3):
        member = mask & (groups.reshape(6, -1) == group)
        assert tally.summary()["tokens"][group] == member.sum()
        assert_allclose(tally.mean_nll[group], nll[member].mean(), rtol=1e-6)
        assert_allclose(tally[group].total_nll, nll[member].sum(), rtol=1e-6)
        expected = nll[member & (sizes > 0)].sum() / sizes[member].sum() / math.log(2)
        assert_allclose(tally.bits_per_byte[group], expected, rtol=1e-6)
    assert np.isnan(tally.mean_nll[3])
    assert_allclose(tally.sum().mean_nll, nll[mask].mean(), rtol=1e-6)
    assert jax.tree.structure(tally) == jax.tree.structure(Tally.empty())
    assert (Tally.empty(count) + tally).shape == (count,)


def test_stacked_tallies():
    logits, targets, mask = batch(1, (5, 7))
    groups = np.arange(7) % 2
    stacked = jax.vmap(lambda *a: jppl.tally(*a, groups=groups, num_groups=2))(
        logits, targets, mask
    )
    assert stacked.sum(0).summary()["tokens"] == [mask[:, ::2].sum(), mask[:, 1::2].sum()]
    assert stacked.sum(-1).summary()["tokens"] == mask.sum(1).tolist()
    assert_allclose(stacked.sum().mean_nll, jppl.tally(logits, targets, mask).mean_nll, rtol=1e-6)


def test_mean_is_differentiable():
    logits, targets, mask = batch(2)
    expected = jax.grad(lambda x: jppl.perplexity(x, targets, mask)["mean_nll"])(logits)
    for options in ({}, *({"groups": [0, 1, 0], "num_groups": n} for n in (2, 1000))):
        fn = jax.grad(lambda x, o=options: jppl.tally(x, targets, mask, **o).sum().mean_nll)
        assert_allclose(fn(logits), expected, rtol=1e-5, atol=1e-12)


ZEROS, IDS = np.zeros((2, 3, 4)), np.zeros((2, 3), int)
HERE = np.array([[0, 0, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jppl.tally(ZEROS, IDS - HERE), "outside the vocabulary"),
        (lambda: jppl.cross_entropy(ZEROS, IDS + 4 * HERE)[1], "outside the vocabulary"),
        (lambda: jppl.tally(ZEROS, IDS, 1 + HERE), "neither 0 nor 1"),
        (lambda: jppl.tally(ZEROS, IDS, groups=2 * HERE, num_groups=2), "group id"),
        (lambda: jppl.tally(ZEROS, IDS, groups=-HERE, num_groups=2), "group id"),
        (lambda: jppl.tally(jppl.Probs(ZEROS + 0.25 + HERE[..., None]), IDS), "sum to 1"),
        (lambda: jppl.tally(np.where(HERE[..., None], np.nan, ZEROS), IDS), "logits hold NaN"),
        (lambda: jppl.tally(ZEROS, HERE, token_bytes=[1, -1, 1, 1]), "token_bytes"),
        (lambda: of(1.0 - 3 * HERE), "negate log-probabilities"),
    ],
)
def test_summary_names_the_cause_and_position(make, cause):
    bad = make()
    assert np.isnan(bad.perplexity).all()
    total = of([1.0]) + bad.sum() + of([2.0])
    with pytest.raises(ValueError, match=rf"^1 scored .* position 2 of sequence 1 .*{cause}"):
        total.summary()
    assert cause in repr(total)


def test_an_invalid_token_invalidates_its_own_group_alone():
    first = jppl.tally(ZEROS, IDS - HERE, groups=[2, 0], num_groups=3)
    second = jppl.tally(ZEROS, IDS, 1 + HERE, groups=[2, 1], num_groups=3)
    total = first + second
    assert total[2].summary()["tokens"] == 6
    assert "outside the vocabulary" in repr(total[0]) and "neither 0 nor 1" in repr(total[1])
    with pytest.raises(ValueError, match=r"^1 scored .*group id"):
        jppl.tally(ZEROS, IDS, groups=-HERE, num_groups=2)[1].summary()


@pytest.mark.parametrize("copies", [2, 3, 8])
def test_adding_the_arrays_by_hand_names_the_true_cause_or_none(copies):
    good, bad = jppl.tally(ZEROS, IDS), jppl.tally(ZEROS, IDS - HERE)
    assert "outside the vocabulary" in repr(jax.tree.map(operator.add, good, bad))
    stacked = jax.tree.map(lambda x: jnp.stack([x] * copies), bad)
    summed = jax.vmap(lambda t: jax.lax.psum(t, "i"), axis_name="i", out_axes=None)(stacked)
    for total in (summed, jax.tree.map(lambda *xs: sum(xs), *[bad] * copies)):
        assert "cause was lost" in repr(total)
        with pytest.raises(ValueError, match=rf"^{copies} scored .* cause was lost"):
            (good + total).summary()


def test_length_indexing_and_iteration_are_over_the_groups():
    tally = jppl.tally(np.zeros((6, 4)), [0] * 6, groups=[0, 1, 1, 2, 2, 2], num_groups=3)
    assert len(tally) == 3 and [each.tokens for each in tally] == [1, 2, 3]
    assert (tally[-1].tokens, tally[1:].tokens, tally[np.array([2, 0])].tokens) == (
        3,
        [2, 3],
        [3, 1],
    )
    assert jax.jit(lambda t, i: t[i])(tally, 1).tokens == jax.device_get(tally)[1].tokens == 2
    stacked = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), tally)
    assert stacked[1, 2].tokens == 6 and stacked[..., 0].tokens == [1, 2]
    for index in (3, (0, 0)):
        with pytest.raises(IndexError):
            tally[index]
    whole = sum(tally)
    assert whole and whole.tokens == 6
    for misuse in (len, list, lambda t: t[0], lambda t: (1,) + t):  # noqa: RUF005
        with pytest.raises((TypeError, IndexError), match="Tally"):
            misuse(whole)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_tally_that_was_cast_is_rejected(dtype):
    one = of([3.0, 4.0])
    cast = jax.tree.map(lambda x: x.astype(dtype) if x.dtype == "float32" else x, one)
    uses = [lambda t: t + one, lambda t: one + t, Tally.sum, Tally.summary, lambda t: t.perplexity]
    for use in uses:
        with pytest.raises(AssertionError, match=f"dtype {dtype}; expected float32"):
            use(cast)
    assert dtype in repr(cast)


def test_too_many_groups_are_rejected_before_they_are_made():
    for make in (Tally.empty, lambda n: jppl.tally(ZEROS, IDS, groups=IDS, num_groups=n)):
        assert jax.eval_shape(lambda make=make: make(2**22)).shape == (2**22,)
        with pytest.raises(ValueError, match="the limit is 4,194,304"):
            jax.eval_shape(lambda make=make: make(2**31 - 1))


def test_the_mean_of_nothing_is_nan_with_no_gradient():
    value, slope = jax.vmap(jax.value_and_grad(mean))(jnp.array([6.0, 0.0]), jnp.array([4, 0]))
    assert_array_equal([value, slope], [[1.5, np.nan], [0.25, 0]])


def test_float64_sums_keep_48_bits():
    nll = np.random.default_rng(0).random(50) * 7
    with jax.enable_x64():
        assert float((of(nll) + of(nll)).total_nll) == pytest.approx(2 * nll.sum(), rel=1e-13)
