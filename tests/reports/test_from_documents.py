"""Reports from scored documents, statistics, several groups, and the older stored formats."""

import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jppl
from jppl import Report, ScoredDocument
from jppl.stats import Correct, Entropy, TopK
from toy import BOS, PARAMS, apply, compute_log_probs, make_corpus

OPTIONS = {"window": 8, "bos_id": BOS, "check_causal": False, "widths": (8,)}
ROUNDED = {name: (weights * 4).round() / 4 for name, weights in PARAMS.items()}
TOKENS = make_corpus(0, [5, 70, 0, 33, 9])
GROUPS = [("web", "en"), "code", ["web", "web"], ("code", "en"), ()]
MEMBERS = {"web": [0, 2], "en": [0, 3], "code": [1, 3], None: [4]}
DOCUMENTS = [
    jppl.Document(x, "é " * len(x), group) for x, group in zip(TOKENS, GROUPS, strict=True)
]


def reload(result):
    return type(result).from_dict(json.loads(json.dumps(result.to_dict(), allow_nan=False)))


def assert_same_json(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a == (pytest.approx(b, tolerance) if isinstance(b, float) else b)


@pytest.mark.parametrize("seed", range(4))
def test_the_report_of_scores_equals_that_of_evaluate(seed):
    rng, documents = np.random.default_rng(seed), []
    for index, tokens in enumerate(make_corpus(seed, rng.integers(0, 90, 80) ** 2 // 40)):
        mask = rng.random(len(tokens)) < 0.5 if index % 3 == seed else None
        id, group = [None, index, str(index)][rng.integers(3)], GROUPS[rng.integers(5)]
        documents.append(jppl.Document(tokens, "ab " * len(tokens), group, id=id, target_mask=mask))
    options = OPTIONS | {"bos_id": [BOS, None][seed % 2], "stride": [None, 3][seed // 2]}
    options["stats"] = [None, Entropy(), {"a": (Correct(), Entropy())}, {3: Entropy()}][seed]
    expected = jppl.evaluate(apply, PARAMS, documents, **options)
    scored = list(jppl.score(apply, PARAMS, documents, **options))
    for each in (iter(scored), map(reload, scored)):
        assert_same_json(Report.from_documents(each).to_dict(), expected.to_dict())
    assert reload(expected) == expected
    bits_per_byte = np.array([document.bits_per_byte for document in scored], float)
    assert_allclose(bits_per_byte, expected.by_document["bits_per_byte"], 1e-5)


def test_a_scored_document_is_restored_whole():
    document = jppl.Document([3, 4, 5], "abc", ("x", 1), 2, id="a", target_mask=[0, 1, 1])
    (scored,) = jppl.score(apply, PARAMS, [document], stats={"top": TopK(2)}, **OPTIONS)
    restored = reload(scored)
    names = "id group tokens token_nll scored total_nll is_greedy stats protocol bits_per_byte"
    for name in names.split():
        np.testing.assert_equal(getattr(restored, name), getattr(scored, name))
    assert Report.from_documents([restored]).stats == {"top": (None, None)}
    for key, value in [("token_nll", [None, 1.0]), ("token_nll", [None, -3, 1]), ("record", {})]:
        data = scored.to_dict()
        data["state"][key] = value
        with pytest.raises(ValueError, match="The saved ScoredDocument is"):
            ScoredDocument.from_dict(data)


def test_statistics_and_groups_match_the_oracle():
    report = jppl.evaluate(apply, PARAMS, DOCUMENTS, stats={"entropy": Entropy()}, **OPTIONS)
    log_probs = [compute_log_probs(tokens, 8, 7, BOS, True)[0] for tokens in TOKENS]
    entropy = np.array([-(np.exp(x) * x).sum() for x in log_probs])
    nll = np.array([-x[range(len(x)), t].sum() for x, t in zip(log_probs, TOKENS, strict=True)])
    lengths, flat = np.array(list(map(len, TOKENS))), report.to_flat_dict()
    assert report.tokens == 117 and list(report.by_group) == list(MEMBERS)
    assert report.stats == {"entropy": pytest.approx(entropy.sum() / 117, 1e-5)}
    bits_per_byte = []
    for label, indices in MEMBERS.items():
        count = lengths[indices].sum()
        assert flat[f"group/{label}/stats/entropy"] == pytest.approx(
            entropy[indices].sum() / count, 1e-5
        )
        bits_per_byte.append(nll[indices].sum() / (3 * count) / math.log(2))
    assert flat["group_macro_bits_per_byte"] == pytest.approx(np.mean(bits_per_byte), 1e-5)
    assert flat["group_macro_perplexity"] == report.group_macro_perplexity
    assert "stats/entropy" in str(report)
    with pytest.raises(ValueError, match="different `stats`"):
        report + jppl.evaluate(apply, PARAMS, [[1]], **OPTIONS)
    with pytest.raises(ValueError, match="one value for each token"):
        jppl.evaluate(apply, PARAMS, DOCUMENTS, stats=TopK(1), **OPTIONS)


def test_each_groups_divergence_is_that_of_its_documents_alone():
    def run(documents):
        return jppl.divergence((apply, PARAMS), (apply, ROUNDED), documents, **OPTIONS)

    def list_metrics(x):
        return [x.mean_kl, x.top1_agreement, x.percentile(90), x.perplexity_ratio, *x.interval()]

    groups = reload(run(DOCUMENTS[:2]) + run(DOCUMENTS[2:])).by_group
    assert list(groups) == list(MEMBERS)
    for label, indices in MEMBERS.items():
        alone = run([TOKENS[i] for i in indices])
        assert_allclose(list_metrics(groups[label]), list_metrics(alone), 1e-5)


def test_external_nlls_get_the_textbook_interval_of_bits_per_byte():
    nll = np.random.default_rng(0).gamma(2, size=(12, 5))
    documents = [jppl.Document([1, 2, 3, 4, i], "x" * 20) for i in range(12)]
    scored = map(ScoredDocument.from_token_nll, documents, nll)
    report = reload(Report.from_documents(scored, protocol="pseudo"))
    bits = nll.sum(1) / 20 / math.log(2)
    expected = scipy.stats.t.interval(0.9, 11, bits.mean(), scipy.stats.sem(bits))
    assert_allclose(report.interval(0.9, "bits_per_byte"), expected)
    assert "12 document(s), pseudo." in str(report) and not len(report.nll_by_position)
    other = Report.from_documents(map(ScoredDocument.from_token_nll, documents, nll + 1))
    comparison = jppl.compare(other, report)
    assert comparison.difference == pytest.approx(1) and "protocols differ" in str(comparison)
    with pytest.raises(ValueError, match="different protocols"):
        report + other
    with pytest.raises(ValueError, match="`metric` is 'bits'"):
        report.interval(metric="bits")


def test_only_scored_entries_count():
    document = jppl.Document([1, 2, 3], "abc")
    scored = ScoredDocument.from_token_nll(document, [np.nan, 1, np.inf], [0, 1, 0])
    assert scored.token_nll.tolist() == [0, 1, 0] and scored.bits_per_byte is None
    assert np.isnan(Report.from_documents([scored] * 2).interval(metric="bits_per_byte")).all()
    whole = reload(ScoredDocument.from_token_nll(document, [0, 1, np.inf], [1, 1, 1]))
    assert whole.bits_per_byte == math.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [1.0]), r"`token_nll` has shape \(1,\); expected \(2,\)"),
        (([1, 2], [1, 1], [1]), "`scored` has shape"),
        (([1, 2], [1, -2.5]), r"`token_nll\[1\]` is -2.5.*Negate"),
        ((jppl.Document([1], id="a"), [np.nan]), "of document 'a' is nan"),
        ((jppl.Document([1, 2], target_mask=[0, 1]), [1, 1], [1, 1]), "differs from its"),
    ],
)
def test_bad_nlls_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        ScoredDocument.from_token_nll(*arguments)


def test_documents_must_share_a_protocol():
    (a,), (b,) = (jppl.score(apply, PARAMS, [[1]], stride=s, **OPTIONS) for s in (3, 4))
    external = ScoredDocument.from_token_nll([2], [1.0])
    assert Report.from_documents([a, external], protocol=a.protocol).tokens_by_position[0] == 2
    for documents, protocol in ([a, b], None), ([a, external], None), ([a], b.protocol):
        with pytest.raises(ValueError, match="has protocol"):
            Report.from_documents(documents, protocol=protocol)
    for documents, message in ([], "is empty"), ([a.to_dict()], "is a dict"):
        with pytest.raises(ValueError, match=message):
            Report.from_documents(documents)


def test_a_column_has_one_format_and_a_withheld_metric_has_no_column():
    documents = [jppl.Document([1], group=group) for group in "abcc"]
    report = Report.from_documents(
        map(ScoredDocument.from_token_nll, documents, [[1], [30], [2], [2]])
    )
    header, *rows = str(report).splitlines()[:5]
    assert header.split() == ["tokens", "perplexity", "95%", "interval"]
    assert [row.split()[2] for row in rows] == ["6.31e+03", "2.72e+00", "1.07e+13", "7.39e+00"]


def read_fixture(name):
    return json.loads((Path(__file__).parent / name).read_text())


def assert_contains(actual, saved):
    for key, value in saved.items():
        if isinstance(value, dict):
            assert_contains(actual[key], value)
        elif key != "format_version":
            assert_same_json(actual[key], value, 1e-12)


def test_a_report_saved_in_format_2_opens_whole():
    saved = read_fixture("report_format_2.json")
    report = Report.from_dict(saved)
    assert saved["format_version"] == 2 and report.stats is None
    assert_contains(reload(report).to_dict(), saved)
    assert (report + jppl.evaluate(apply, PARAMS, [[1, 2]], **OPTIONS)).tokens == 119


def test_a_divergence_saved_in_format_1_opens_whole():
    saved = read_fixture("divergence_format_1.json")
    restored = reload(jppl.Divergence.from_dict(saved))
    data = restored.to_dict()
    data["state"] |= data["state"]["histograms"][0]
    assert_contains(data, saved)
    alone = jppl.divergence((apply, PARAMS), (apply, ROUNDED), [TOKENS[1]], **OPTIONS)
    group = restored.by_group["code"]
    assert group.mean_kl == pytest.approx(alone.mean_kl, 1e-5)
    assert math.isnan(group.top1_agreement) and math.isnan(group.percentile(50))
    added = jppl.divergence((apply, PARAMS), (apply, ROUNDED), [[1, 2]], **OPTIONS)
    assert "119" in str(reload(restored + added))
