"""`Scores`: the metrics of a set of documents."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from jppl._reports import intervals, metrics
from jppl._reports.accumulator import Table
from jppl._reports.documents import UNKNOWN
from jppl._reports.metrics import METRICS_BY_UNIT
from jppl._reports.protocol import AnyProtocol


class _Metric[T]:
    """A read-only attribute that is the entry of the same name in `summary()`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, scores: Any, owner: type) -> T:
        return self if scores is None else scores.summary()[self.name]  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """The metrics of some documents: a whole `Report`, or one of its groups.

    `tokens` counts the scored ones, and NLLs are in nats. A metric per byte or per word is None
    where it would mislead, and `withheld` gives the reason.
    """

    protocol: AnyProtocol
    _table: Table
    _part_nll: np.ndarray
    _stat_structure: Any  # As in `Accumulator`.

    tokens = _Metric[int]()
    total_nll = _Metric[float]()
    mean_nll = _Metric[float]()
    perplexity = _Metric[float]()
    bits_per_token = _Metric[float]()
    bits_per_byte = _Metric[float | None]()
    byte_perplexity = _Metric[float | None]()
    word_perplexity = _Metric[float | None]()

    @property
    def num_documents(self) -> int:
        return len(self._table["tokens"])

    @property
    def stats(self) -> Any:
        """The mean of each statistic over the scored tokens, in the structure of `stats`."""
        means = metrics.divide(self._table["stats"].sum(0), self.tokens)
        return jax.tree.map(means.item, self._stat_structure)

    @property
    def withheld(self) -> dict[str, str]:
        """The reason for each metric that is None."""
        reasons = {}
        for unit, names in METRICS_BY_UNIT.items():
            if self._table["skipped"].any():
                reason = "with no BOS, the first token of each document is not scored"
            elif count := np.count_nonzero(self._table[unit] == UNKNOWN):
                reason = f"{count:,} document(s) have neither `num_{unit}` nor a `text` that is"
                reason += " all scored"
            elif (self._table[unit][self._table["tokens"] == 0] > 0).any():
                reason = "some documents have text but no tokens"
            elif not self._table[unit].any():
                reason = f"the documents have no {unit}"
            else:
                continue
            reasons.update(dict.fromkeys(names, reason))
        return reasons

    @property
    def by_document(self) -> dict[str, np.ndarray]:
        """Each document's id and metrics, as arrays in order, with NaN for what is withheld."""
        parts, tokens, ids = (self._table[name] for name in ("parts", "tokens", "id"))
        total_nll = intervals.merge_parts(self._part_nll, parts, np.ones_like(parts))
        is_complete = (self._table["skipped"] == 0) & (tokens > 0)
        counts = (self._table[unit] * is_complete for unit in METRICS_BY_UNIT)
        has_no_id = np.equal(ids, np.array(None))
        ids = self._indices.copy() if has_no_id.all() else np.where(has_no_id, self._indices, ids)
        return {"id": ids, **metrics.compute_metrics(total_nll, tokens.copy(), *counts)}

    @property
    def document_macro_perplexity(self) -> float:
        """The perplexity if every document that is not empty had the same weight."""
        return float(metrics.exp(metrics.macro_average(self.by_document["mean_nll"])))

    def interval(self, level: float = 0.95, metric: str = "perplexity") -> tuple[float, float]:
        """The confidence interval of "perplexity" or "bits_per_byte".

        It is NaN for a withheld metric, and for one document shorter than two windows.
        """
        if metric == "perplexity":
            return tuple(metrics.exp(self._compute_interval("tokens", level)).tolist())
        if metric != "bits_per_byte":
            raise ValueError(f"`metric` is {metric!r}; expected 'perplexity' or 'bits_per_byte'.")
        if metric in self.withheld:
            return math.nan, math.nan
        return tuple((self._compute_interval("bytes", level) / math.log(2)).tolist())

    def summary(self) -> dict[str, Any]:
        """Every metric, by name."""
        counts = (self._table[name].sum() for name in ("tokens", *METRICS_BY_UNIT))
        values, withheld = metrics.compute_metrics(self._part_nll.sum(), *counts), self.withheld
        return {name: None if name in withheld else x.item() for name, x in values.items()}

    def __repr__(self) -> str:
        return f"Scores(tokens={self.tokens}, perplexity={self.perplexity:.6g})"

    def _compute_interval(self, unit: str, level: float) -> np.ndarray:
        """In nats per `unit`."""
        parts, sizes = self._table["parts"], self._table[unit]
        return np.maximum(intervals.compute_interval(self._part_nll, parts, sizes, level), 0)

    @functools.cached_property
    def _indices(self) -> np.ndarray:
        """Each document's index in the whole report."""
        return self._table.get("index", np.arange(self.num_documents))

    @functools.cached_property
    def _part_offsets(self) -> np.ndarray:
        return np.cumsum(self._table["parts"]) - self._table["parts"]

    def _take(self, indices: np.ndarray) -> "Scores":
        """The documents at `indices`, in time proportional to their number."""
        table = {name: x[indices] for name, x in (self._table | {"index": self._indices}).items()}
        document, index = intervals.index_parts(table["parts"])
        part_nll = self._part_nll[self._part_offsets[indices][document] + index]
        return Scores(self.protocol, table, part_nll, self._stat_structure)
