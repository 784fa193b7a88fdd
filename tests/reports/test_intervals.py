"""Simulated corpora, whose intervals must cover the truth as often as they claim."""

import math

import numpy as np
import pytest

import jppl
from jppl._reports import intervals

WINDOW = 128
LENGTHS = {
    "equal": lambda rng, count: np.full(count, 300),
    "varied": lambda rng, count: rng.lognormal(5, 1, count).astype(int) + 1,
    "one dominates": lambda rng, count: np.array([3000] + [30] * (count - 1)),
}


def make_reports(lengths, *all_nll):
    """`test_windows` shows that `evaluate` sums its parts in the same way."""
    table = dict.fromkeys(["text_crc32", "tokens_crc32"], np.full(len(lengths), -1))
    table |= {"tokens": lengths, "parts": intervals.count_parts(lengths, WINDOW)}
    sizes = intervals.count_part_tokens(table)
    return [
        jppl.Scores(None, table, np.add.reduceat(x, np.cumsum(sizes) - sizes), None)
        for x in all_nll
    ]


def measure_coverage(draw_lengths, spread, trials, seed=0):
    """How often `interval` and `compare` cover the truth, if documents differ by `spread` nats."""
    rng, covered = np.random.default_rng(seed), np.zeros(2)

    def noise(lengths):
        """Tokens correlated with their neighbours, and with the rest of their document."""
        innovations = rng.normal(size=lengths.sum() + 39)
        nearby = np.convolve(innovations, 0.4 * 0.9 ** np.arange(40), "valid")
        return nearby + np.repeat(rng.normal(0, spread, len(lengths)), lengths)

    for _ in range(trials):
        lengths = draw_lengths(rng)
        nll = 4 + noise(lengths)
        a, b = make_reports(lengths, nll, nll + 0.05 + 0.2 * noise(lengths))
        (low, high), (lower, upper) = a.interval(), jppl.compare(a, b).interval()
        covered += [low < math.exp(4) < high, lower < -0.05 < upper]
    return covered / trials


@pytest.mark.parametrize("count", [2, 19])
def test_few_documents_that_differ_are_covered(count):
    assert (measure_coverage(lambda rng: LENGTHS["varied"](rng, count), 0.5, 600) >= 0.9).all()


@pytest.mark.long
@pytest.mark.parametrize("spread", [0, 0.5])
@pytest.mark.parametrize("kind", LENGTHS)
def test_counts_of_documents_from_2_to_40_are_covered(kind, spread):
    for count in (2, 3, 4, 6, 10, 20, 40):
        actual = measure_coverage(
            lambda rng, n=count: LENGTHS[kind](rng, n), spread, 400, seed=count
        )
        assert (actual >= 0.9).all(), (count, actual)


@pytest.mark.long
@pytest.mark.parametrize(
    ("lengths", "spread"),
    [
        (np.random.default_rng(0).lognormal(4, 0.8, 150).astype(int) + 1, 0.5),
        ([200] * 20, 0.5),
        ([200] * 20, 0),
        ([20_000], 0),
        ([1100], 0),
    ],
    ids=["many documents", "twenty", "twenty alike", "one long", "eight windows"],
)
def test_95_percent_intervals_are_neither_narrow_nor_wide(lengths, spread):
    actual = measure_coverage(lambda _: np.array(lengths), spread, 4000)
    assert ((actual >= 0.93) & (actual <= 0.97)).all(), actual


@pytest.mark.parametrize(("count", "t"), [(2, 12.7062), (19, 2.10092), (20, 2.09302)])
def test_equal_documents_give_the_textbook_interval(count, t):
    logits = np.random.default_rng(0).normal(size=21).astype(np.float32)
    documents = [np.full(40, token) for token in range(1, count + 1)]
    report = jppl.evaluate(
        lambda z, tokens: z[None][0 * tokens], logits, documents, window=8, bos_id=0
    )
    means = np.logaddexp.reduce(logits, dtype=np.float64) - logits[1 : count + 1]
    half = t * means.std(ddof=1) / math.sqrt(count)
    assert report.interval()[1] == pytest.approx(math.exp(means.mean() + half), rel=1e-4)
