"""A report's metrics, its saved form, how it adds, and `compare`."""

import json
import math
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jppl
from toy import BOS, PARAMS, apply, compute_token_nll, make_corpus


def evaluate_toy(documents, params=PARAMS, **options):
    options = {"window": 8, "bos_id": BOS, "check_causal": False, **options}
    return jppl.evaluate(apply, params, documents, **options)


def evaluate_uniform(size, documents, **options):
    def model(_, tokens):
        return jnp.zeros((*tokens.shape, size))

    return jppl.evaluate(model, None, documents, **{"window": 8, "bos_id": BOS, **options})


DOCUMENTS = [
    jppl.Document(tokens, f"é {i} " * len(tokens), group)
    for i, (tokens, group) in enumerate(
        zip(
            make_corpus(0, [5, 70, 0, 33, 9]),
            ["web", "code", "web", np.int64(7), "web"],
            strict=True,
        )
    )
]


@pytest.fixture(scope="module")
def report():
    return evaluate_toy(DOCUMENTS)


def test_metrics(report):
    nats = np.array([compute_token_nll(d.tokens, 8, 7, BOS, True)[0].sum() for d in DOCUMENTS])
    total = nats.sum()
    expected = {
        "tokens": 117,
        "total_nll": total,
        "mean_nll": total / 117,
        "perplexity": math.exp(total / 117),
        "bits_per_token": total / 117 / math.log(2),
        "bits_per_byte": total / (5 * 117) / math.log(2),
        "byte_perplexity": math.exp(total / (5 * 117)),
        "word_perplexity": math.exp(total / (2 * 117)),
    }
    assert {name: getattr(report, name) for name in expected} == pytest.approx(expected, rel=1e-5)
    assert_allclose(report.by_document["mean_nll"], nats / [5, 70, np.nan, 33, 9], rtol=1e-5)
    means = {"web": (nats[0] + nats[4]) / 14, "code": nats[1] / 70, 7: nats[3] / 33}
    assert {k: g.mean_nll for k, g in report.by_group.items()} == pytest.approx(means, rel=1e-5)
    assert_allclose(np.log(report.group_macro_perplexity), np.mean(list(means.values())), 1e-5)
    by_document = np.nanmean(nats / [5, 70, np.nan, 33, 9])
    assert_allclose(np.log(report.document_macro_perplexity), by_document, rtol=1e-5)
    for part in ("window 8, stride 7, BOS 0 in every window", "95% interval", "code", "117"):
        assert part in str(report)


def test_bytes_are_utf8_and_words_span_any_length():
    assert evaluate_uniform(8, [jppl.Document([1, 2], "é")]).bits_per_byte == pytest.approx(3)
    text = "".join(np.random.default_rng(0).choice(list("abcé \n"), 500_000))
    counts = evaluate_uniform(8, [jppl.Document([1], text)]).to_dict()["state"]["documents"]
    assert (counts["bytes"], counts["words"]) == ([len(text.encode())], [len(text.split())])


def test_metrics_that_would_mislead_are_withheld():
    report = evaluate_toy(DOCUMENTS, bos_id=None)
    assert report.bits_per_byte is report.word_perplexity is None and "no BOS" in str(report)
    assert np.isnan(report.by_document["bits_per_byte"]).all()
    report = evaluate_toy([*DOCUMENTS, jppl.Document([1, 2], num_words=2)])
    assert report.byte_perplexity is None and report.word_perplexity > 1
    assert "1 document(s) have neither" in report.withheld["bits_per_byte"]
    assert report.by_group["web"].bits_per_byte > 0


def test_saved_parts_add_up_to_the_whole():
    saved = [json.dumps(evaluate_toy(part).to_dict()) for part in (DOCUMENTS[:1], DOCUMENTS[1:])]
    total, whole = (
        sum(jppl.Report.from_dict(json.loads(text)) for text in saved),
        evaluate_toy(DOCUMENTS),
    )
    assert str(total) == str(whole) and total.summary() == pytest.approx(whole.summary(), rel=1e-6)
    assert_allclose(total.nll_by_position, whole.nll_by_position, rtol=1e-6)
    with pytest.raises(ValueError, match=r"different protocols.*stride 7.*stride 3"):
        whole + evaluate_toy(DOCUMENTS, stride=3)


def test_an_infinite_nll_is_kept_in_strict_json():
    def model(_, tokens):
        return jnp.zeros((*tokens.shape, 4)).at[..., 3].set(-jnp.inf)

    report = jppl.evaluate(model, None, [[1, 3], [2]], window=8, bos_id=BOS)
    restored = jppl.Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False)))
    assert restored == report and restored.perplexity == math.inf and "inf" in str(restored)


def test_a_report_saved_in_format_1_opens_whole():
    saved = json.loads((Path(__file__).parent / "report_format_1.json").read_text())
    report = jppl.Report.from_dict(saved)
    state = report.to_dict()["state"]
    kept = {**state, "documents": {k: state["documents"][k] for k in saved["state"]["documents"]}}
    assert {name: kept[name] for name in saved["state"]} == saved["state"]
    assert report.summary() == pytest.approx({name: saved[name] for name in report.summary()})
    assert report.by_document["id"].tolist() == [0, 1, 2, 3, 4]
    assert jppl.Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report
    assert (report + evaluate_toy([[1, 2]])).tokens == 119
    assert report.summary() == pytest.approx(evaluate_toy(DOCUMENTS).summary(), rel=1e-5)
    assert jppl.compare(report, evaluate_toy(DOCUMENTS)).metric == "mean_nll"
    saved["protocol"].update(bos_id=None, repeat_bos=False)
    assert "no BOS" in jppl.Report.from_dict(saved).withheld["bits_per_byte"]
    saved["protocol"].update(bos_id=BOS)
    saved["state"]["documents"]["bytes"][2] = 1000
    assert "text but no tokens" in jppl.Report.from_dict(saved).withheld["bits_per_byte"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data.update(format_version=4), "upgrade jppl"),
        (lambda data: data.pop("state"), "incomplete"),
        (lambda data: data["state"]["part_nats"].pop(), "damaged"),
        (lambda data: data["state"]["part_nats"].__setitem__(0, -50.0), "damaged.*negative"),
        (lambda data: data["state"]["part_nats"].__setitem__(0, None), "damaged"),
        (lambda data: data["state"]["part_nats"].__setitem__(0, 1.0), "do not agree"),
        (lambda data: data["state"]["documents"]["bytes"].__setitem__(0, -9), "damaged.*`bytes`"),
        (lambda data: data["state"]["documents"]["tokens"].__setitem__(0, 5.5), "damaged"),
    ],
)
def test_a_damaged_report_is_rejected(corrupt, message, report):
    corrupt(data := report.to_dict())
    with pytest.raises(ValueError, match=message):
        jppl.Report.from_dict(data)


def test_compare_pairs_documents_in_any_order_and_across_windows():
    a = evaluate_toy(DOCUMENTS)
    b = evaluate_toy(DOCUMENTS[::-1], jax.tree.map(lambda x: x / 2, PARAMS), window=16)
    actual = jppl.compare(a, b)
    assert (actual.metric, actual.difference) == (
        "mean_nll",
        pytest.approx(a.mean_nll - b.mean_nll),
    )
    assert 0 < actual.interval()[0] < actual.difference and "b is better" in str(actual)
    assert_allclose(jppl.compare(a, evaluate_toy(DOCUMENTS[::-1])).interval(), 0, atol=1e-6)


def test_compare_across_tokenizers_is_per_byte():
    texts = ["abcd", "efghij"]
    a = evaluate_uniform(8, [jppl.Document([1] * len(text), text) for text in texts])
    b = evaluate_uniform(16, [jppl.Document([1] * (len(text) // 2), text) for text in texts[::-1]])
    actual = jppl.compare(a, b)
    assert (actual.metric, actual.difference) == ("bits_per_byte", pytest.approx(3 - 2))


@pytest.mark.parametrize(
    "other",
    [[[1, 2]], [[1, 2], [4]], [jppl.Document([1, 2], "ab"), jppl.Document([3], "x")]],
)
def test_compare_rejects_different_documents(other):
    with pytest.raises(ValueError, match="different documents"):
        jppl.compare(
            evaluate_toy([jppl.Document([1, 2], "ab"), jppl.Document([3], "c")]),
            evaluate_toy(other),
        )


def test_too_little_text_has_no_interval():
    assert np.isnan(evaluate_toy([[1, 2, 3]]).interval()).all()
    with pytest.raises(ValueError, match="`level` is 95"):
        evaluate_toy(DOCUMENTS).interval(95)


def test_ids_are_kept_and_default_to_the_index():
    documents = [
        jppl.Document([1], id="a"),
        jppl.Document([2], group="g"),
        jppl.Document([3], id=9),
    ]
    report = jppl.Report.from_dict(json.loads(json.dumps(evaluate_toy(documents).to_dict())))
    assert report.by_document["id"].tolist() == ["a", 1, 9]
    assert report.by_group["g"].by_document["id"].tolist() == [1]
    assert (evaluate_toy([[4]]) + report).by_document["id"].tolist() == [0, "a", 2, 9]


def test_a_target_mask_needs_the_counts_of_its_scored_part():
    def run(**counts):
        return evaluate_uniform(
            8, [jppl.Document([1, 2, 3], "a b c", target_mask=[0, 0, 1], **counts)]
        )

    assert run().bits_per_byte is run().word_perplexity is None
    actual = run(num_bytes=2, num_words=1)
    assert (actual.bits_per_byte, actual.word_perplexity) == pytest.approx((1.5, 8))


def test_the_flat_dict_has_only_numbers_and_loses_no_group(report):
    flat = report.to_flat_dict("eval/")
    assert (flat["eval/perplexity_low"], flat["eval/perplexity_high"]) == report.interval()
    assert flat["eval/group/7/bits_per_byte"] == report.by_group[7].bits_per_byte
    flat = evaluate_toy(
        [jppl.Document([1, 2], group=g) for g in (7, "7", None, "None")]
    ).to_flat_dict()
    assert sum(name.endswith("/tokens") for name in flat) == 4 and "bits_per_byte" not in flat
    assert all(type(value) in (int, float) and math.isfinite(value) for value in flat.values())


def test_every_group_has_a_line_of_its_own():
    lines = str(evaluate_toy([jppl.Document([1], group=g) for g in ("all", "a\nb")])).splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["all", "'all'", r"'a\nb'"]


def test_printing_many_groups_takes_linear_work(monkeypatch):
    report = evaluate_uniform(4, [jppl.Document([1], group=i) for i in range(3000)], batch_size=512)
    summed, cumsum = [], np.cumsum
    monkeypatch.setattr(np, "cumsum", lambda x: summed.append(len(x)) or cumsum(x))
    assert "2,988 more" in str(report) and 3000 <= sum(summed) < 20 * 3000


def test_size_follows_the_data_and_not_the_window():
    evaluate_uniform(4, [[1, 2]])
    tracemalloc.start()
    saved = json.dumps(evaluate_uniform(4, [[1, 2]], window=10**7).to_dict())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(saved) < 2000 and peak < 10**7


TEXTS = make_corpus(5, np.random.default_rng(5).integers(33, 60, 100))
BOILERPLATE = make_corpus(6, [4, 50, 7])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([[1, 2]], [[1, 2]]),
        (TEXTS, TEXTS[::-1]),
        (TEXTS[:50], TEXTS[49:]),
        (TEXTS[45:], TEXTS[:50]),
        (TEXTS, TEXTS[10:20:2]),
        ([*TEXTS[:60], [1]], [[2], *TEXTS[38:]]),
        ([jppl.Document([1], id=3), [2]], [[4], jppl.Document([1], id=3), [5]]),
    ],
    ids=["itself", "reordered", "one again", "resumed", "a part", "a run inside", "one id"],
)
def test_reports_that_overlap_do_not_add(first, second):
    with pytest.raises(ValueError, match="would count documents twice"):
        evaluate_toy(first) + evaluate_toy(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([*BOILERPLATE, *TEXTS[:9]], [*BOILERPLATE, *TEXTS[9:20]]),
        ([TEXTS[0], BOILERPLATE[0]], [BOILERPLATE[0], TEXTS[1]]),
        ([TEXTS[0], *BOILERPLATE * 9], [*BOILERPLATE * 9, TEXTS[1]]),
        ([jppl.Document(TEXTS[0], id="a")], [jppl.Document(TEXTS[0], id="b")]),
        ([jppl.Document(TEXTS[0], id=0)], [jppl.Document(TEXTS[1], id=0)]),
    ],
    ids=["one header", "short, at the boundary", "frequent", "distinct ids", "ids restarted"],
)
def test_chance_duplicates_add(first, second):
    assert (evaluate_toy(first) + evaluate_toy(second)).tokens == evaluate_toy(
        first + second
    ).tokens


def test_compare_gives_names_a_ratio_and_a_protocol_note(report):
    other = evaluate_toy(DOCUMENTS, window=16)
    actual = jppl.compare(report, other, names=("short", "long"))
    assert actual.perplexity_ratio == pytest.approx(report.perplexity / other.perplexity)
    assert_allclose(np.log(actual.ratio_interval(0.9)), actual.interval(0.9))
    assert str(actual).startswith("short - long = ") and "long has window 16" in str(actual)
    assert "protocols" not in str(jppl.compare(report, report))


def test_compare_needs_more_than_equal_byte_counts():
    def run(size, sizes, **names):
        each = [{key: values[i] for key, values in names.items()} for i in range(2)]
        pairs = zip(sizes, each, strict=True)
        return evaluate_uniform(
            size, [jppl.Document([size - 1], num_bytes=n, **d) for n, d in pairs]
        )

    with pytest.raises(ValueError, match="may be of different documents"):
        jppl.compare(run(8, [4, 4]), run(16, [4, 4]))
    for name in ("group", "id"):
        with pytest.raises(ValueError, match="are of different documents"):
            jppl.compare(run(8, [3, 5], **{name: "ab"}), run(16, [3, 5], **{name: "cd"}))
    by_order = jppl.compare(run(8, [3, 5]), run(16, [3, 5]))
    by_id = jppl.compare(run(8, [3, 5], id="ab"), run(16, [5, 3], id="ba"))
    assert by_order.difference == by_id.difference == pytest.approx(-2 / 8)
    assert by_id.perplexity_ratio == pytest.approx(2 ** (-2 / 8))


def test_compare_rejects_different_masks():
    a, b = (evaluate_toy([jppl.Document([1, 2], target_mask=mask)]) for mask in ([0, 1], [1, 0]))
    with pytest.raises(ValueError, match="different documents"):
        jppl.compare(a, b)


@pytest.mark.parametrize("part", [slice(None), slice(49, None), slice(10, 20, 2)], ids=str)
def test_overlap_is_detected_when_only_one_report_has_ids(part):
    named = evaluate_toy([jppl.Document(tokens, id=i) for i, tokens in enumerate(TEXTS[:50])])
    unnamed = evaluate_toy(TEXTS[:50][part] + TEXTS[50:60] * (part.start == 49))
    for first, second in ((named, unnamed), (unnamed, named)):
        with pytest.raises(ValueError, match="would count documents twice"):
            first + second


def test_adding_to_a_long_sum_does_not_copy_it():
    saved = evaluate_uniform(4, [[1, 2]] * 50).to_dict()
    checksums, reports = saved["state"]["documents"]["tokens_crc32"], []
    for shard in range(205):
        checksums[1:] = range(50 * shard, 50 * shard + 49)  # The first document is boilerplate.
        reports.append(jppl.Report.from_dict(saved))
    total, peaks = sum(reports[:200]), []
    for report in reports[200:]:
        tracemalloc.start()
        total += report
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert total.tokens == 205 * 100 and np.median(peaks) < 8 * total.num_documents


def test_sums_that_share_a_prefix_are_independent():
    a, b, c, d, e = (evaluate_toy([tokens]) for tokens in TEXTS[:5])
    prefix = a + b + c
    saved, with_d, with_e = prefix.to_dict(), prefix + d, prefix + e
    assert prefix.to_dict() == saved and with_d == a + b + c + d and with_e == a + b + c + e
    with pytest.raises(ValueError, match="twice"):
        with_e + c
    assert (with_e + d).tokens == sum(map(len, TEXTS[:5]))


def test_compare_escapes_control_characters_in_names(report):
    printed = str(jppl.compare(report, report, names=("a\x1b[2J", "b\n")))
    assert printed.isprintable() and printed.startswith(r"'a\x1b[2J' - 'b\n' = ")
