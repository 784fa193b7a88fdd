"""The distribution of per-token KLs, in bounded memory."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from jppl._reports import storage

# These are part of a stored format. Bin `i` holds the values nearest in ratio to
# `_MIN_VALUE * _RATIO ** (i - 1)`; the first holds zero and the last holds infinity.
_MIN_VALUE, _RATIO, _BIN_COUNT = 1e-15, 1.01, 12_500


@dataclasses.dataclass(frozen=True, eq=False)
class Histogram:
    """Token counts in the bins that are not empty, and the number of top-1 agreements."""

    bins: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))  # Ascending.
    bin_tokens: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    agreements: int = 0

    @classmethod
    def from_values(cls, kl: np.ndarray, agrees: np.ndarray) -> Self:
        with np.errstate(divide="ignore"):
            exponents = np.log(kl.astype(np.float64) / _MIN_VALUE) / math.log(_RATIO)
        bins = np.clip(np.rint(exponents) + 1, 0, _BIN_COUNT - 1).astype(int)
        return cls(*np.unique(bins, return_counts=True), int(np.count_nonzero(agrees)))

    @classmethod
    def from_dict(cls, state: Any) -> Self:
        bins, counts = (storage.read_integers(state, key) for key in ("bins", "bin_tokens"))
        is_ascending = np.diff(bins, append=_BIN_COUNT) > 0
        is_valid = len(bins) == len(counts) and 0 <= state["agreements"] <= counts.sum()
        storage.require(is_valid and is_ascending, "its histogram is not consistent")
        return cls(bins, counts, state["agreements"])

    def __add__(self, other: "Histogram") -> "Histogram":
        bins, inverse = np.unique(np.concatenate([self.bins, other.bins]), return_inverse=True)
        counts = np.bincount(inverse, np.concatenate([self.bin_tokens, other.bin_tokens]))
        return Histogram(bins, counts.astype(int), self.agreements + other.agreements)

    def get_percentile(self, q: float) -> float:
        """As `np.percentile`, to within half a bin."""
        if not len(ends := np.cumsum(self.bin_tokens)):
            return math.nan
        rank = q / 100 * (ends[-1] - 1)
        bins = self.bins[np.searchsorted(ends, [math.floor(rank), math.ceil(rank)], "right")]
        extremes = {0: 0.0, _BIN_COUNT - 1: math.inf}
        low, high = (extremes.get(i, _MIN_VALUE * _RATIO ** (i - 1)) for i in bins.tolist())
        return low if low == high else float(low + (rank % 1) * (high - low))


def add_by_key[K](totals: dict[K, Histogram], items: Iterable[tuple[K, Histogram]]) -> None:
    for key, histogram in items:
        totals[key] = totals[key] + histogram if key in totals else histogram
