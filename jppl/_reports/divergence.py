"""`Divergence`: the KL of a model from a reference, over a corpus."""

import dataclasses
import functools
import numbers
from typing import Any

from jppl._reports import intervals, metrics, storage, tables
from jppl._reports.compare import Comparison, compare
from jppl._reports.documents import Group, Label, list_groups
from jppl._reports.histogram import Histogram, add_by_key
from jppl._reports.report import Report
from jppl._reports.scores import Scores

_FORMAT_VERSION = 2
_PERCENTILES = (50, 90, 99, 99.9, 100)
_UNKNOWN_GROUP = ()  # The key of format 1's only histogram. No document has this group.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DivergenceScores[S: Scores]:
    """KL(reference ‖ model) over some documents: a whole `Divergence`, or one of its groups."""

    reference: S
    model: S
    _kl: S  # It sums the KL in place of the NLL.
    _histograms: dict[Group, Histogram]  # By the documents' `group`.

    @property
    def mean_kl(self) -> float:
        """In nats per scored token."""
        return self._kl.mean_nll

    @property
    def top1_agreement(self) -> float:
        """The fraction of scored positions at which both models have the same argmax."""
        return float(metrics.divide(self._histogram.agreements, self._histogram.bin_tokens.sum()))

    @property
    def comparison(self) -> Comparison:
        """The model's mean NLL minus the reference's."""
        return compare(self.model, self.reference, names=("model", "reference"))

    @property
    def perplexity_ratio(self) -> float:
        """The model's perplexity over the reference's."""
        return self.comparison.perplexity_ratio

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The confidence interval of `mean_kl`."""
        return tuple(self._kl._compute_interval("tokens", level).tolist())

    def percentile(self, q: float) -> float:
        """The `q`th percentile of the tokens' KLs, to within 0.5%."""
        if not (isinstance(q, numbers.Real) and 0 <= q <= 100):
            raise ValueError(f"`q` is {q!r}; expected a number from 0 to 100.")
        return self._histogram.get_percentile(q)

    def __repr__(self) -> str:
        return f"DivergenceScores(tokens={self.model.tokens}, mean_kl={self.mean_kl:.6g})"

    @functools.cached_property
    def _histogram(self) -> Histogram:
        return sum(self._histograms.values(), Histogram())


class Divergence(DivergenceScores[Report], storage.Mergeable):
    """KL(reference ‖ model) over a corpus, with the `Report` of each. Made by `divergence`."""

    @property
    def by_group(self) -> dict[Label, DivergenceScores[Scores]]:
        """Each group's metrics, under the same names as those of the whole."""
        reference, model, kl = (x.by_group for x in (self.reference, self.model, self._kl))
        histograms: dict[Label, dict[Group, Histogram]] = {label: {} for label in kl}
        if kl and _UNKNOWN_GROUP not in self._histograms:
            for group, histogram in self._histograms.items():
                for label in list_groups(group):
                    histograms[label][group] = histogram
        return {x: DivergenceScores(reference[x], model[x], kl[x], histograms[x]) for x in kl}

    def __add__(self, other: "Divergence") -> "Divergence":
        """The divergence over both sets of documents, which must not overlap."""
        if not isinstance(other, Divergence):
            return NotImplemented
        reports = self.reference + other.reference, self.model + other.model, self._kl + other._kl
        add_by_key(histograms := dict(self._histograms), other._histograms.items())
        return Divergence(*reports, histograms)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: the metrics, both reports, and under "state" the rest for `from_dict`."""
        histograms = [{"group": group, **vars(x)} for group, x in self._histograms.items()]
        data = {
            "format_version": _FORMAT_VERSION,
            "mean_kl": self.mean_kl,
            "interval_95": self.interval(),
            "percentiles": {q: self.percentile(q) for q in _PERCENTILES},
            "top1_agreement": self.top1_agreement,
            "perplexity_ratio": self.perplexity_ratio,
            "state": {"part_kl": self._kl._part_nll, "histograms": histograms},
        }
        reports = {"reference": self.reference.to_dict(), "model": self.model.to_dict()}
        return storage.to_json(data) | reports

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Divergence":
        """The divergence that `to_dict` saved, in this release or an earlier one."""
        with storage.reading(data, "Divergence", _FORMAT_VERSION) as version:
            reference, model = (Report.from_dict(data[key]) for key in ("reference", "model"))
            state = data["state"]
            part_kl = storage.read_sums(state, "part_kl", intervals.count_part_tokens(model._table))
            saved = [state | {"group": _UNKNOWN_GROUP}] if version == 1 else state["histograms"]
            histograms = {storage.to_tuples(x["group"]): Histogram.from_dict(x) for x in saved}
            token_count = sum(histogram.bin_tokens.sum() for histogram in histograms.values())
            storage.require(
                token_count == model.tokens == reference.tokens
                and set(histograms) <= {_UNKNOWN_GROUP, *model._table["group"]},
                "its tables do not agree with each other",
            )
        return cls(reference, model, dataclasses.replace(model, _part_nll=part_kl), histograms)

    def __repr__(self) -> str:
        groups = self.by_group
        named = tables.select_rows(self, groups)
        rows: list[DivergenceScores[Any]] = list(named.values())
        ratios = [row.comparison for row in rows]
        columns = [
            ["tokens", *(f"{row.model.tokens:,}" for row in rows)],
            ["mean KL", *tables.format_numbers([row.mean_kl for row in rows], 4)],
            ["95% interval", *tables.format_intervals([row.interval() for row in rows], 4)],
            ["top-1 agreement", *tables.format_numbers([row.top1_agreement for row in rows], 3)],
            ["perplexity ratio", *tables.format_numbers([x.perplexity_ratio for x in ratios], 4)],
            ["95% interval", *tables.format_intervals([x.ratio_interval() for x in ratios], 4)],
        ]
        values = tables.format_numbers(list(map(self.percentile, _PERCENTILES)), 4)
        percentiles = ", ".join(f"{q}th {x}" for q, x in zip(_PERCENTILES, values, strict=True))
        reference, model = tables.format_numbers(
            [self.reference.perplexity, self.model.perplexity], 2
        )
        lines = [
            f"Percentiles of the KL, in nats: {percentiles}.",
            f"Perplexity: reference {reference}, model {model}.",
            f"Protocol: {self.model.num_documents:,} document(s), {self.model.protocol}.",
        ]
        return "\n".join(tables.format_table(named, columns, len(groups)) + lines)
