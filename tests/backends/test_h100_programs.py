"""What portable XLA compiles to for an H100: how often it reads the logits, and what it stores."""

import math
import re

import jax
import pytest

import jppl
from h100 import compile_for_h100, list_launches
from jppl.stats import KL, NLL, Correct, Entropy, LogProbs, LogSumExp, MaxLogit, TopK
from support import array, cases

TOKENS = 8192


def count_reads(compiled):
    """The launches that read all of `logits`: those that reduce it, or write its gradient."""
    text = compiled.as_text()
    reduces = set(re.findall(r"%(fused\S+) \([^\n]*\{\n(?:  [^\n]*\n)*?  [^\n]* reduce\(", text))
    launches = [x for x in list_launches(compiled) if re.search(r"%logits\b", x)]
    writes = [x for x in launches if re.search(rf"= bf16\[{TOKENS},\d+\]", x)]
    return sum(re.search(r"calls=%([\w.-]+)", x)[1] in reduces for x in launches) + len(writes)


def compute_statistics(logits, targets):
    stats = NLL(), Entropy(), Correct(), LogSumExp(), MaxLogit(), LogProbs(targets[:, None])
    return jppl.token_stats(logits, targets, stats=stats)


JOBS = {
    "forward": (jppl.token_nll, 1),
    "cast": (lambda logits, targets: jppl.token_nll(logits.astype("float32"), targets), 1),
    "statistics": (
        lambda logits, targets: compute_statistics(logits.astype("float32"), targets),
        1,
    ),
    "soft-cap": (lambda logits, y: jppl.token_nll(jppl.Logits(logits, softcap=30.0), y), 1),
    "smoothing": (lambda *args: jppl.cross_entropy(*args, label_smoothing=0.1), 1),
    "kl": (lambda logits, _: jppl.token_stats(logits, None, stats=KL(logits * 2)), 1),
    "gradient": (
        jax.grad(lambda z, targets: jppl.token_nll(z.astype("float32"), targets).sum()),
        2,
    ),
}
EVERY = [(name, vocab) for name in JOBS for vocab in (128256, 50257)]


@pytest.mark.parametrize(("name", "vocab"), cases(EVERY, [("cast", 50257), ("gradient", 128256)]))
def test_stored_logits_are_read_once_and_not_copied(name, vocab):
    fn, read_count = JOBS[name]
    compiled = compile_for_h100(
        lambda logits, y: fn(logits, y), array(TOKENS, vocab), array(TOKENS, dtype="int32")
    )
    assert count_reads(compiled) == read_count
    assert compiled.memory_analysis().temp_size_in_bytes < 2**21


@pytest.mark.parametrize("kind", cases(["logits", "head"], ["logits"]))
def test_top_k_sorts_no_full_row(kind):
    vocab = 151936
    head = jppl.Head(array(TOKENS, 1024), array(1024, vocab), implementation="xla")
    prediction = head if kind == "head" else array(TOKENS, vocab)
    compiled = compile_for_h100(lambda x: jppl.token_stats(x, None, stats=TopK(64)), prediction)
    sorted_widths = re.findall(r"= \(?\w+\[\d+,(\d+)\][^=]* sort\(", compiled.as_text())
    assert sorted_widths and max(map(int, sorted_widths)) <= 1024
    assert not re.search(rf"top_?k[^\n]*{vocab}", "\n".join(list_launches(compiled)), re.I)
    assert compiled.memory_analysis().temp_size_in_bytes < math.prod((TOKENS, vocab))
