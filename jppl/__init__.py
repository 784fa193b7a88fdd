"""Exact, fast token NLL, cross-entropy and perplexity for JAX."""

from jppl import eager, stats
from jppl._evaluation.functions import divergence, evaluate, score
from jppl._functions.cross_entropy import cross_entropy
from jppl._functions.metrics import perplexity, sequence_perplexity, tally
from jppl._functions.targets import next_token_targets
from jppl._functions.token_loss import token_loss
from jppl._functions.token_stats import (
    token_correct,
    token_entropy,
    token_kl,
    token_nll,
    token_stats,
)
from jppl._predictions import Head, Layout, Logits, Prediction, Probs
from jppl._reports.compare import Comparison, compare
from jppl._reports.divergence import Divergence
from jppl._reports.documents import Document
from jppl._reports.report import Report
from jppl._reports.scored import ScoredDocument
from jppl._reports.scores import Scores
from jppl._tally import Tally

__version__ = "0.3.0"

__all__ = [
    "Comparison",
    "Divergence",
    "Document",
    "Head",
    "Layout",
    "Logits",
    "Prediction",
    "Probs",
    "Report",
    "ScoredDocument",
    "Scores",
    "Tally",
    "compare",
    "cross_entropy",
    "divergence",
    "eager",
    "evaluate",
    "next_token_targets",
    "perplexity",
    "score",
    "sequence_perplexity",
    "stats",
    "tally",
    "token_correct",
    "token_entropy",
    "token_kl",
    "token_loss",
    "token_nll",
    "token_stats",
]
