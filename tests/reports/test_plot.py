import html.parser

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jppl
import jppl.plot
from toy import BOS, PARAMS, apply, compute_token_nll, make_corpus


@pytest.fixture(scope="module")
def report():
    plt.switch_backend("agg")
    documents = [
        jppl.Document(t, group=g)
        for t, g in zip(make_corpus(0, [90, 70]), ["$^$", "(all)"], strict=True)
    ]
    yield jppl.evaluate(apply, PARAMS, documents, window=8, bos_id=BOS)
    plt.close("all")


def test_nll_by_position(report):
    ax = jppl.plot.nll_by_position({"_a $^$": report})
    assert_allclose(ax.lines[0].get_ydata()[:6], report.nll_by_position[:6])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_a $^$"]
    each = zip(
        *(compute_token_nll(t, 8, 7, BOS, True) for t in make_corpus(0, [90, 70])), strict=True
    )
    nll, position = map(np.concatenate, each)
    third, band = nll[position == 2], ax.collections[0].get_paths()[0].vertices
    half = 2 * third.std(ddof=1) / len(third) ** 0.5
    assert_allclose(
        np.unique(band[band[:, 0] == 3, 1]), third.mean() + half * np.array([-1, 1]), 1e-5
    )
    ax.figure.canvas.draw()  # A name is not parsed as mathematics.


def test_intervals_of_groups_and_comparisons(report):
    ax = jppl.plot.intervals(report)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$^$", "'(all)'", "(all)"]
    assert_allclose(ax.lines[0].get_xdata(), report.by_group["$^$"].interval())
    assert ax.get_xscale() == "log" and len(ax.lines) == 6
    ax.figure.canvas.draw()
    same = jppl.compare(report, report)
    assert "nats per token" in jppl.plot.intervals({"same": same}).get_xlabel()
    with pytest.raises(ValueError, match="One axis shows one metric"):
        jppl.plot.intervals({"same": same, "report": report})


def parse_spans(*args):
    """The text, tooltip and style of each span under the legend."""
    legend, body = jppl.plot.surprise_html(*args).split("</div>", 1)
    assert "NLL in nats" in legend and body.isascii()
    tags, text = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed(body)
    assert [tag for tag, _ in tags] == ["div"] + ["span"] * len(text)
    return text, [a["title"] for _, a in tags[1:]], [a["style"] for _, a in tags[1:]]


def test_text_stays_text():
    pieces = ["<script>", "alert(1)</script>", '" onload="', "&amp;", "é\n", "<", "b>"]
    text, titles, styles = parse_spans(pieces, [0, 6, 12, np.inf, np.nan, 1, 1])
    assert text == pieces and titles[4] == "not scored"
    assert [style[-5:-1] for style in styles[:4]] == ["0.00", "0.42", "0.85", "0.85"]
    with pytest.raises(ValueError, match=r"expected \(7,\)"):
        jppl.plot.surprise_html(pieces, [1.0])


def test_html_aligns_nll_with_tokens():
    tokens = np.array([5, 9, 2])
    targets, mask = jppl.next_token_targets(tokens[None])
    nll = jppl.token_nll(apply(PARAMS, tokens[None]), targets, mask)[0]
    with pytest.raises(ValueError, match=r"about the next token. Pass `np.roll"):
        jppl.plot.surprise_html("abc", nll)
    (scored,) = jppl.score(apply, PARAMS, [tokens], window=8, bos_id=None)
    expected = [
        "not scored",
        *(f"{x:.2f} nats" for x in compute_token_nll(tokens, 8, 8, None, False)[0]),
    ]
    advised = np.roll(np.where(mask[0], nll, np.nan), 1)
    assert parse_spans("abc", advised)[1] == parse_spans("abc", scored)[1] == expected


def test_a_character_that_spans_tokens_is_shown_whole():
    pieces = [b"a", b" \xf0\x9f", b"\x98", b"\x80", b" b", b"\xc3"]
    (scored,) = jppl.score(apply, PARAMS, [range(1, 7)], window=8, bos_id=BOS)

    def decode(ids):
        return b"".join(pieces[i - 1] for i in ids).decode(errors="replace").removeprefix(" ")

    for spelling in (pieces, decode, ["a", " 😀", "", "", " b", "\ufffd"]):
        text, titles, _ = parse_spans(spelling, scored)
        assert text == ["a", " 😀", " b", "\ufffd"]
        assert titles[1] == f"{scored.token_nll[1:4].sum():.2f} nats"


@pytest.mark.parametrize(("length", "expected"), [(3, [1, 2, 3]), (40, [1, 2, 4, 8, 16, 32])])
def test_context_ticks_are_whole_numbers(length, expected):
    report = jppl.evaluate(apply, PARAMS, make_corpus(0, [length]), window=64, bos_id=BOS)
    labels = jppl.plot.nll_by_position(report).get_xticklabels()
    assert [label.get_text() for label in labels] == list(map(str, expected))


def test_intervals_of_bits_per_byte(report):
    documents = [jppl.Document([1], num_bytes=size) for size in (2, 3, 4)]
    scored = map(jppl.ScoredDocument.from_token_nll, documents, [[2], [2.5], [4]])
    sized = jppl.Report.from_documents(scored)
    ax = jppl.plot.intervals(sized, metric="bits_per_byte")
    assert_allclose(ax.lines[0].get_xdata(), sized.interval(metric="bits_per_byte"))
    assert_allclose(ax.lines[1].get_xdata(), 8.5 / 9 / np.log(2))
    with pytest.raises(ValueError, match="'bits_per_byte' is withheld"):
        jppl.plot.intervals(report, metric="bits_per_byte")
    with pytest.raises(ValueError, match="no positions"):
        jppl.plot.nll_by_position(sized)
