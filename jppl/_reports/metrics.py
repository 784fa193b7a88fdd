"""Means and perplexities from sums, on the host."""

import math
from typing import Any

import numpy as np

METRICS_BY_UNIT = {"bytes": ("bits_per_byte", "byte_perplexity"), "words": ("word_perplexity",)}


def divide(total: Any, count: Any) -> np.ndarray:
    """NaN where `count` is not positive."""
    return np.divide(total, np.where(np.greater(count, 0), count, np.nan))


def exp(values: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.exp(values)


def macro_average(values: Any) -> float:
    """The unweighted mean of the values that are not NaN."""
    return float(divide(np.nansum(values), np.count_nonzero(~np.isnan(values))))


def compute_metrics(total_nll: Any, *counts: Any) -> dict[str, Any]:
    """`counts` are of tokens, bytes and words."""
    per_token, per_byte, per_word = (divide(total_nll, count) for count in counts)
    return {
        "tokens": counts[0],
        "total_nll": total_nll,
        "mean_nll": per_token,
        "perplexity": exp(per_token),
        "bits_per_token": per_token / math.log(2),
        "bits_per_byte": per_byte / math.log(2),
        "byte_perplexity": exp(per_byte),
        "word_perplexity": exp(per_word),
    }
