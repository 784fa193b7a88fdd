"""Which tokens are scored, with what context, and in what shapes."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jppl
from support import get_wikitext_path, load_pretrained
from toy import (
    BOS,
    PARAMS,
    apply,
    compute_token_nll,
    make_corpus,
    make_uniform_model,
    record_shapes,
)

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 12))]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_target_is_scored_once_with_the_documented_context(seed):
    rng = np.random.default_rng(seed)
    bos_id, repeat_bos = [(None, True), (BOS, False), (BOS, True)][seed % 3]
    window = int(rng.choice([2, 5, 33, 70]))
    largest = window - (seed % 3 == 2)
    stride = int(rng.integers(1, largest + 1)) if seed % 2 else None
    edges = [0, 1, 2, window - 1, window, window + 1, 2 * window, 2 * window + 1]
    texts = make_corpus(seed, rng.permutation([*edges, *edges, *rng.integers(0, 300, 8)]))
    documents, is_target, nll, position = [], [], [], []
    for tokens in texts:
        index = np.arange(len(tokens))
        masks = [None, None, rng.random(len(tokens)) < rng.random() ** 3, index >= len(tokens) - 2]
        documents.append(jppl.Document(tokens, target_mask=masks[rng.integers(4)]))
        mask = index >= 0 if documents[-1].target_mask is None else documents[-1].target_mask
        is_target.append(mask & (index >= (bos_id is None)))
        values, positions = compute_token_nll(tokens, window, stride or largest, bos_id, repeat_bos)
        nll.append(values[mask[bos_id is None :]])
        position.append(positions[mask[bos_id is None :]])
    options = dict(window=window, bos_id=bos_id, stride=stride, repeat_bos=repeat_bos)
    options |= dict(widths=(3, 20, 90) if seed % 4 == 2 else None)
    options |= dict(batch_size=int(rng.choice([1, 3, 8])), check_causal=False)
    for pack in (False, True):
        scored = jppl.score(apply, PARAMS, iter(documents), pack=pack, **options)
        for i, (actual, mask, expected) in enumerate(zip(scored, is_target, nll, strict=True)):
            assert actual.id == i and np.array_equal(actual.tokens, texts[i])
            assert_array_equal(actual.scored, mask)
            assert_allclose(actual.token_nll[mask], expected, rtol=1e-4, atol=1e-4)
            assert_allclose(actual.total_nll, expected.sum(), rtol=1e-5, atol=1e-4)
            assert not actual.token_nll[~mask].any()

    report = jppl.evaluate(apply, PARAMS, iter(documents), pack=seed % 4 < 2, **options)
    assert_array_equal(report.by_document["tokens"], list(map(len, nll)))
    position, state = np.concatenate(position), report.to_dict()["state"]
    assert_array_equal(report.tokens_by_position, np.bincount(position, minlength=window))
    nats = np.nan_to_num(report.nll_by_position) * report.tokens_by_position
    assert_allclose(nats, np.bincount(position, np.concatenate(nll), window), 1e-5, 1e-4)
    parts = [
        np.bincount(np.arange(len(x)) * n // max(len(x), 1), x, n)
        for x, n in zip(nll, state["documents"]["parts"], strict=True)
    ]
    assert_allclose(state["part_nats"], np.concatenate(parts), 1e-5, 1e-4)


def record_inputs(documents, **options):
    """The rows that a model is given, with their positions and segments if they are packed."""
    inputs = []

    def spy(_, tokens, **packing):
        jax.debug.callback(
            lambda *planes: inputs.extend(x[0].tolist() for x in planes), tokens, *packing.values()
        )
        return make_uniform_model(20)(None, tokens)

    report = jppl.evaluate(spy, None, documents, batch_size=1, check_causal=False, **options)
    jax.effects_barrier()
    return inputs, report


def test_lm_evals_windows():
    inputs, report = record_inputs([range(10)], window=4, bos_id=19, repeat_bos=False)
    assert inputs == [[19, 0, 1, 2], [3, 4, 5, 6], [5, 6, 7, 8]]
    assert report.tokens_by_position.tolist() == [2, 2, 3, 3]


def test_a_repeated_bos_never_replaces_a_scored_tokens_predecessor():
    inputs, report = record_inputs([range(10)], window=4, bos_id=19)
    assert inputs == [[19, 0, 1, 2], [19, 3, 4, 5], [19, 6, 7, 8]] and report.tokens == 10


def test_a_window_that_scores_nothing_is_not_run():
    document = jppl.Document(range(10), target_mask=np.arange(10) == 9)
    assert record_inputs([document], window=4, bos_id=19)[0] == [[19, 6, 7, 8]]


def test_a_packed_row():
    inputs, _ = record_inputs([[1, 2], [3, 4, 5]], window=6, bos_id=19, pack=True)
    assert inputs == [[19, 3, 4, 19, 1, 0], [0, 1, 2, 0, 1, 0], [1, 1, 1, 2, 2, 0]]


def list_shapes(lengths, **options):
    spy, shapes = record_shapes(make_uniform_model(2))
    documents = (np.ones(length, int) for length in lengths)
    jppl.evaluate(spy, None, documents, bos_id=BOS, **options)
    jax.effects_barrier()
    return shapes


def test_shapes_are_few():
    options = {"window": 256, "check_causal": False}
    assert set(list_shapes(range(1, 400, 2), **options)) == {(8, w) for w in (32, 64, 128, 256)}
    assert list_shapes([3, 40, 100], **options) == [(3, 128)]
    assert list_shapes([1000] + [9] * 8, window=1024, check_causal=False) == [(1, 1024), (8, 32)]
    assert set(list_shapes([3] * 9 + [70], window=90, widths=(10, 100, 500))) == {(8, 10), (8, 100)}


def test_packing_wastes_little_in_one_shape():
    lengths = np.random.default_rng(0).lognormal(4, 1, 3000).astype(int)
    shapes = list_shapes(lengths, window=1024, pack=True)
    assert set(shapes) == {(8, 1024)} and len(shapes) * 8 * 1024 < 1.12 * lengths.sum()


@pytest.mark.long
def test_wikitexts_paragraphs_pack_into_at_most_a_tenth_more_positions():
    paragraphs = filter(str.strip, get_wikitext_path().read_text("utf-8").splitlines(keepends=True))
    lengths = list(map(len, map(load_pretrained().encode, paragraphs)))
    shapes = list_shapes(lengths, window=1024, pack=True)
    print(f"{len(shapes) * 8 * 1024 / sum(lengths):.3f} positions for each token")
    assert set(shapes) == {(8, 1024)} and len(shapes) * 8 * 1024 <= 1.1 * sum(lengths)


def test_a_packed_row_is_the_shortest_width_that_holds_its_longest_window():
    options = {"window": 64, "pack": True, "widths": (16, 64, 99), "check_causal": False}
    assert list_shapes([4] * 8, batch_size=1, **options) == [(1, 16)] * 2
    assert list_shapes([4] * 8 + [50], batch_size=1, **options) == [(1, 64), (1, 16), (1, 16)]
