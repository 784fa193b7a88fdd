import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jppl
import oracle
from support import assert_close, batch


def test_garbage_under_the_mask(backend):
    logits, targets, mask = jax.device_get(batch(0))
    fn = jax.jit(jax.value_and_grad(lambda *args: jppl.perplexity(*args)["mean_nll"]))
    expected = fn(np.nan_to_num(logits), targets, mask)
    for garbage in (np.nan, np.inf, -np.inf):
        actual = fn(
            np.where(mask[..., None], logits, garbage), np.where(mask, targets, 10**9), mask
        )
        jax.tree.map(assert_array_equal, actual, expected)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float32", "bfloat16"])
def test_a_mask_of_any_dtype(dtype):
    nll = jppl.token_nll([[0, 0], [np.nan, 0]], [0, 9], np.array([1, 0], jnp.dtype(dtype)))
    assert_allclose(nll, [math.log(2), 0], rtol=1e-6)


def test_ignored_label_does_not_wrap():
    logits = np.random.default_rng(0).normal(size=(2, 200))
    actual = jppl.perplexity(logits, [-100, 3])
    assert actual["token_nll"][0] == 0
    assert actual["mean_nll"] == pytest.approx(oracle.nll(logits[1], np.array(3)))
    assert jppl.token_nll(logits, [5, 3], ignore_index=5)[0] == 0
    assert np.isnan(jppl.token_nll(logits, [-100, 3], ignore_index=None)[0])


@pytest.mark.parametrize(
    "target", [np.int32(-1), np.int32(200), np.int64(2**32 + 1), np.uint32(2**32 - 100)]
)
def test_bad_target(target):
    logits, targets = jnp.zeros((2, 200)), np.array([target, 1], target.dtype)
    assert_allclose(jppl.token_nll(logits, targets), [np.nan, math.log(200)], rtol=1e-6)
    (loss, _), gradient = jax.value_and_grad(jppl.cross_entropy, has_aux=True)(logits, targets)
    assert np.isnan(loss) and np.isnan(gradient).any()


def test_target_in_the_padding_is_bad():
    assert np.isnan(jppl.token_nll(jppl.Logits(jnp.zeros((1, 8)), vocab_size=5), [5])).all()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int8"])
def test_narrow_ids(dtype):
    logits, targets, mask = batch(1)
    narrow = targets.astype(dtype) & np.iinfo(dtype).max
    narrow[0] = 156 if dtype == "uint8" else 100  # As a uint8, -100 is 156.
    wide = narrow.astype(np.int32)
    assert_array_equal(jppl.token_nll(logits, narrow, mask), jppl.token_nll(logits, wide, mask))
    assert_array_equal(jppl.next_token_targets(narrow), jppl.next_token_targets(wide))


@pytest.mark.parametrize("mask", [[1, 1, 2, 2], [1, 1, 0.5, np.nan], [1, 1, -1, 255]])
def test_mask_that_is_not_0_or_1(mask):
    logits, tokens = jnp.zeros((4, 3)), [0, 1, 2, 0]
    assert_array_equal(np.isnan(jppl.token_nll(logits, tokens, mask)), [0, 0, 1, 1])
    for shifted in (
        jppl.next_token_targets(tokens, mask),
        jppl.next_token_targets(tokens, target_mask=mask),
    ):
        with pytest.raises(ValueError, match=r"position 2 .* neither 0 nor 1"):
            jppl.tally(logits, *shifted).summary()


def test_nothing_scored():
    logits, targets, mask = batch(2, scored=0)
    assert np.isnan(jppl.perplexity(logits, targets, mask)["perplexity"])
    for options in ({}, {"denominator": 0}, {"label_smoothing": 0.1, "z_loss": 0.1}):
        fn = jax.value_and_grad(functools.partial(jppl.cross_entropy, **options), has_aux=True)
        (loss, tally), gradient = jax.jit(fn)(logits, targets, mask)
        assert loss == 0 and not gradient.any()
        jax.tree.map(assert_array_equal, tally, jppl.Tally.empty())


def pairs(tokens, *args, **kwargs):
    targets, mask = jppl.next_token_targets(tokens, *args, **kwargs)
    assert targets.shape == mask.shape == np.shape(tokens) and mask.dtype == bool
    assert (targets[~mask] == -100).all()
    return list(zip(np.asarray(tokens)[mask].tolist(), targets[mask].tolist(), strict=True))


def test_next_token_targets():
    assert pairs([1, 2, 3]) == [(1, 2), (2, 3)]
    assert pairs([1]) == []
    assert pairs([1, 9, 9, 9], [1, 1, 0, 0]) == [(1, 9)]  # A real end of text before padding.
    assert pairs([0, 0, 1, 2], [0, 0, 1, 1]) == [(1, 2)]
    assert pairs([1, 2, 3, 4], [1] * 4, segment_ids=[0, 0, 1, 1]) == [(1, 2), (3, 4)]
    assert pairs([1, 2, 3, 4], target_mask=[0, 0, 1, 1]) == [(2, 3), (3, 4)]


def test_segment_ids_need_a_mask():
    with pytest.raises(ValueError, match=r"segment_ids != 0.*ones_like"):
        jppl.next_token_targets([1, 2], segment_ids=[1, 1])


def test_padding_and_packing_change_nothing(tiled):
    rng = np.random.default_rng(0)
    vocab, length = 601, 48
    bigram = jnp.asarray(rng.normal(size=(vocab, vocab)) * 3, "float32")
    documents = [rng.integers(0, vocab, n) for n in rng.integers(1, 12, 4)]
    nats = sum(oracle.nll(oracle.to_float64(bigram)[d[:-1]], d[1:]).sum() for d in documents)
    count = sum(len(d) - 1 for d in documents)

    def score(tokens, real, **kwargs):
        return jppl.tally(bigram[tokens], *jppl.next_token_targets(tokens, real, **kwargs))

    def padded(rows, left):
        sides = [(length - len(r), 0) if left else (0, length - len(r)) for r in rows]
        return np.stack([np.pad(r, side) for r, side in zip(rows, sides, strict=True)])

    ones = [np.ones_like(d) for d in documents]
    segments = padded([np.concatenate([(i + 1) * x for i, x in enumerate(ones)])], False)
    layouts = [
        score(padded(documents, False), padded(ones, False)),
        score(padded(documents, True), padded(ones, True)),
        score(padded([np.concatenate(documents)], False), segments != 0, segment_ids=segments),
        sum(score(padded([d], False), padded([np.ones_like(d)], False)) for d in documents),
    ]
    for tally in layouts:
        assert tally.summary()["tokens"] == count
        assert_close(tally.mean_nll, nats / count, 1e-6)
