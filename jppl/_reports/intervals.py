"""Confidence intervals for a ratio of sums, by a jackknife over documents.

A single document is split into equal *parts* of at least one window. The part count is a power of
two, so that the parts for different windows nest, and is bounded, so that memory is too.
"""

import math
import numbers

import numpy as np

PART_COUNTS = np.array([1, 2, 4, 8, 16, 32, 64])


def count_parts(token_counts: np.ndarray, window: int) -> np.ndarray:
    return PART_COUNTS[np.searchsorted(PART_COUNTS[1:], token_counts // window, "right")]


def index_parts(part_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each part, the index of its document and its index within that document."""
    document = np.repeat(np.arange(len(part_counts)), part_counts)
    return document, np.arange(len(document)) - (np.cumsum(part_counts) - part_counts)[document]


def count_part_tokens(table: dict[str, np.ndarray]) -> np.ndarray:
    """A document's scored token `i` is in part `i * parts // tokens`."""
    document, index = index_parts(table["parts"])
    tokens, parts = table["tokens"][document], table["parts"][document]
    return -index * tokens // parts - -(index + 1) * tokens // parts


def merge_parts(sums: np.ndarray, part_counts: np.ndarray, new_counts: np.ndarray) -> np.ndarray:
    """Add adjacent parts, leaving `new_counts` in each document."""
    document, index = index_parts(part_counts)
    offsets = np.cumsum(new_counts) - new_counts
    return np.bincount(offsets[document] + index // (part_counts // new_counts)[document], sums)


def get_effective_count(sizes: np.ndarray) -> float:
    """Kish's effective sample size."""
    return float(sizes.sum(dtype=float) ** 2 / np.square(sizes, dtype=float).sum())


def compute_interval(
    sums: np.ndarray, part_counts: np.ndarray, sizes: np.ndarray, level: float
) -> tuple[float, float]:
    """The interval of `sums.sum() / sizes.sum()`, given sums by part and sizes by document."""
    from scipy.special import stdtrit  # It is slow to import.

    if not (isinstance(level, numbers.Real) and 0 < level < 1):
        raise ValueError(f"`level` is {level!r}; expected a number between 0 and 1, such as 0.95.")
    if np.count_nonzero(sizes) > 1:
        sums = merge_parts(sums, part_counts, np.ones_like(part_counts))
    else:
        sizes = np.repeat(sizes / part_counts, part_counts)
    unit_count, total = np.count_nonzero(sizes), sizes.sum()
    if unit_count < 2 or not np.isfinite(sums).all():
        return math.nan, math.nan
    mean = sums.sum() / total
    # Plain residuals would understate the error, since a large unit pulls the mean towards itself.
    leave_one_out_deltas = (sums - mean * sizes) / (total - sizes)
    error = math.sqrt((leave_one_out_deltas**2).sum() * (unit_count - 1) / unit_count)
    half_width = stdtrit(max(get_effective_count(sizes) - 1, 1), (1 + level) / 2) * error
    return float(mean - half_width), float(mean + half_width)
