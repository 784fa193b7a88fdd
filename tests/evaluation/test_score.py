"""`score` as a stream. `test_windows` checks its NLLs."""

import itertools
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jppl
from jppl.stats import KL, Custom, Entropy, LogProbs, TopK
from toy import BOS, PARAMS, apply, compute_log_probs, make_corpus, make_uniform_model

OPTIONS = {"window": 8, "bos_id": BOS}


def test_is_greedy_looks_only_at_scored_tokens():
    tokens = [3, 9]
    for _ in range(3):
        tokens.append(compute_log_probs([*tokens, 1], 8, 7, BOS, True)[0][-1].argmax())
    documents = [
        jppl.Document(tokens, id="continuation", target_mask=[0, 0, 1, 1, 1]),
        jppl.Document(tokens, id="all"),
        jppl.Document([], id=np.int64(7)),
    ]
    actual = list(jppl.score(apply, PARAMS, documents, **OPTIONS))
    assert {d.id: d.is_greedy for d in actual} == {"continuation": True, "all": False, 7: True}
    assert actual[0].perplexity == pytest.approx(np.exp(actual[0].token_nll[2:].mean()))
    assert actual[0].stats is None and np.isnan(actual[2].mean_nll)


@pytest.mark.parametrize("on_a_mesh", [False, pytest.param(True, marks=pytest.mark.long)])
def test_stats_are_aligned_with_the_tokens(on_a_mesh):
    stats = {
        "entropy": Entropy(),
        "top": (TopK(2), LogProbs([3, 5])),
        "mass": Custom(lambda log_probs, chosen: jax.numpy.exp(log_probs) @ chosen, np.ones(38)),
    }
    mesh = jax.make_mesh((8,), ("data",), devices=jax.devices("cpu")) if on_a_mesh else None
    documents = [jppl.Document(t, target_mask=t % 3 > 0) for t in make_corpus(0, [3, 400, 0, 20])]
    options = {"batch_size": 1, "pack": True, "mesh": mesh, **OPTIONS}
    for actual in jppl.score(apply, PARAMS, documents, stats=stats, **options):
        log_probs = compute_log_probs(actual.tokens, 8, 7, BOS, True)[0]
        ids, scored = np.argsort(-log_probs)[:, :2], actual.scored[:, None]
        top = np.where(scored, ids, -1), np.take_along_axis(log_probs, ids, 1) * scored
        expected = {
            "entropy": -(np.exp(log_probs) * log_probs).sum(1) * actual.scored,
            "top": (top, log_probs[:, [3, 5]] * scored),
            "mass": 1.0 * actual.scored,
        }
        jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-5), actual.stats, expected)


def test_stats_that_a_corpus_cannot_have_are_rejected():
    with pytest.raises(ValueError, match="use `divergence`"):
        next(jppl.score(apply, PARAMS, [[1]], stats=KL(jppl.Logits(np.zeros(38))), **OPTIONS))
    with pytest.raises((ValueError, AssertionError), match="statistic"):
        next(jppl.score(apply, PARAMS, [[1]], stats="entropy", **OPTIONS))


def test_a_corpus_with_nothing_to_score_still_yields_its_documents():
    assert list(jppl.score(apply, PARAMS, [], **OPTIONS)) == []
    context = jppl.Document([1, 2], target_mask=[0, 0])
    (actual,) = jppl.score(apply, PARAMS, [context], stats=TopK(1), **OPTIONS)
    assert actual.stats[0].tolist() == [[-1], [-1]]
    assert actual.token_nll.tolist() == [0, 0] and actual.total_nll == 0 and not actual.scored.any()


@pytest.mark.parametrize("pack", [False, True])
def test_few_documents_are_held_whatever_their_lengths(pack):
    lengths = [200, *[3] * 600, 1000, *[0] * 1200, 7]
    read = itertools.count()
    documents = (np.ones(length, int) for length, _ in zip(lengths, read, strict=False))
    stream = jppl.score(make_uniform_model(2), None, documents, batch_size=2, pack=pack, **OPTIONS)
    calls = itertools.count()
    held = [next(read) - next(calls) - actual.id for actual in stream]
    assert (
        len(held) == len(lengths) and max(held) <= 2 * 16 * 2 * 8 + 2
    )  # Two chunks, and one at each end.


@pytest.mark.long
def test_memory_does_not_grow_with_the_documents():
    def peak(count):
        tracemalloc.start()
        documents = itertools.repeat(np.ones(5, int), count)
        assert (
            sum(1 for _ in jppl.score(make_uniform_model(2), None, documents, **OPTIONS)) == count
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    peak(2000)
    assert peak(12_000) < 1.2 * peak(2000)


def test_what_was_scored_before_an_error_is_yielded():
    def documents():
        yield from make_corpus(0, [8] * 40)
        raise OSError("The disk is gone.")

    actual = []
    with pytest.raises(OSError, match="disk"):
        actual.extend(jppl.score(apply, PARAMS, documents(), batch_size=1, **OPTIONS))
    assert [each.id for each in actual] == list(range(len(actual))) and len(actual) >= 32


def test_bad_options_are_rejected_at_the_call():
    with pytest.raises(ValueError, match="`stride` is 0"):
        jppl.score(apply, PARAMS, [], stride=0, **OPTIONS)


def test_on_a_mesh_the_callers_mesh_is_unchanged():
    mesh, documents = (
        jax.make_mesh((8,), ("data",), devices=jax.devices("cpu")),
        make_corpus(0, [9, 2]),
    )
    plain = jppl.score(apply, PARAMS, documents, **OPTIONS)
    for actual in jppl.score(apply, PARAMS, documents, mesh=mesh, **OPTIONS):
        assert jax.sharding.get_abstract_mesh().empty
        assert_allclose(actual.token_nll, next(plain).token_nll, rtol=1e-5, atol=1e-5)


def test_log_probs_outside_the_vocabulary_are_rejected():
    with pytest.raises(ValueError, match="`LogProbs` of id 38, which is outside"):
        next(jppl.score(apply, PARAMS, [[1]], stats={"a": LogProbs([3, 38])}, **OPTIONS))
