"""The paired difference between two reports of the same documents."""

import dataclasses
import math

import numpy as np

from jppl._reports import intervals, metrics, tables
from jppl._reports.documents import UNKNOWN
from jppl._reports.protocol import AnyProtocol, Protocol
from jppl._reports.scores import Scores

_NATS_PER_UNIT = {"mean_nll": 1.0, "bits_per_byte": math.log(2)}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """`a - b` in `metric`, "mean_nll" or "bits_per_byte". Below 0, `a` is the better."""

    metric: str
    difference: float
    names: tuple[str, str]
    protocols: tuple[AnyProtocol, AnyProtocol]
    _samples: tuple[np.ndarray, np.ndarray, np.ndarray]  # The arguments of `compute_interval`.

    @property
    def perplexity_ratio(self) -> float:
        """`a`'s perplexity over `b`'s: per token, or per byte if the metric is."""
        return float(metrics.exp(self.difference * _NATS_PER_UNIT[self.metric]))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The confidence interval of `difference`."""
        return intervals.compute_interval(*self._samples, level)

    def ratio_interval(self, level: float = 0.95) -> tuple[float, float]:
        """The confidence interval of `perplexity_ratio`."""
        nats = np.multiply(self.interval(level), _NATS_PER_UNIT[self.metric])
        return tuple(metrics.exp(nats).tolist())

    def __repr__(self) -> str:
        (a, b), (low, high) = tables.format_labels(self.names), self.interval()
        per_token = self.metric == "mean_nll"
        line = f"{a} - {b} = {self.difference:+.4g} "
        line += "nats per token" if per_token else "bits per byte"
        if math.isnan(low):
            line += ", with no interval: there is too little text, or an infinite NLL"
        else:
            verdict = f"{a if high < 0 else b} is better" if low * high > 0 else None
            line += f", 95% interval {low:+.4g} to {high:+.4g}: {verdict or 'no clear difference'}"
        line += f" ({'' if per_token else 'byte '}perplexity ratio {self.perplexity_ratio:.5g})"
        first, second = self.protocols
        if self._normalize(first) != self._normalize(second):
            first, second = tables.format_labels([str(first), str(second)])
            line += f"\nThe protocols differ: {a} has {first}; {b} has {second}."
        return line

    def _normalize(self, protocol: AnyProtocol) -> AnyProtocol:
        """Each tokenizer has its own `bos_id`, so across them only its presence is compared."""
        if self.metric == "bits_per_byte" and isinstance(protocol, Protocol) and protocol.bos_id:
            return dataclasses.replace(protocol, bos_id=0)
        return protocol


def compare(a: Scores, b: Scores, *, names: tuple[str, str] = ("a", "b")) -> Comparison:
    """The difference between two reports, or groups, of the same documents in any order.

    It is per token where the tokens are identical, and per byte otherwise. Pairing removes the
    variation between documents, so the interval is far narrower than those of the two reports.

    Args:
        names: What to call `a` and `b` when the result is printed.

    Raises:
        ValueError: If the documents differ, or nothing shows that they are the same.
    """
    if not (isinstance(a, Scores) and isinstance(b, Scores)):
        raise ValueError("`compare` takes two results of `evaluate`; for JSON, `Report.from_dict`.")
    if not (isinstance(names, tuple | list) and len(names) == 2):
        raise ValueError(f"`names` is {names!r}; expected a pair, such as ('old', 'new').")
    if a.num_documents != b.num_documents:
        raise ValueError(
            f"The reports are of different documents: {a.num_documents:,} and {b.num_documents:,}."
        )
    text = ("text_crc32",) * all(UNKNOWN not in x._table["text_crc32"] for x in (a, b))
    metric, unit = "mean_nll", "tokens"
    if not (pair := _align_by(a, b, "tokens", "tokens_crc32", *text)):
        metric, unit = "bits_per_byte", "bytes"
        if reason := a.withheld.get(metric) or b.withheld.get(metric):
            raise ValueError(
                "The reports are of different documents, or of different tokens that cannot be "
                f"compared per byte: {reason}."
            )
        if not (pair := _align_by(a, b, "bytes", *text) if text else _align_without_text(a, b)):
            raise ValueError("The reports are of different documents: their texts do not match.")
    parts, sizes = np.minimum(*(x._table["parts"] for x in pair)), pair[0]._table[unit]
    first, second = (intervals.merge_parts(x._part_nll, x._table["parts"], parts) for x in pair)
    with np.errstate(invalid="ignore"):
        deltas = (first - second) / _NATS_PER_UNIT[metric]
        difference = float(metrics.divide(deltas.sum(), sizes.sum()))
    labels, protocols = (str(names[0]), str(names[1])), (a.protocol, b.protocol)
    return Comparison(metric, difference, labels, protocols, (deltas, parts, sizes))


def _align_by(a: Scores, b: Scores, *columns: str) -> tuple[Scores, Scores] | None:
    """Both, sorted by `columns`, if they are then equal in those."""
    a, b = (x._take(np.lexsort([x._table[name] for name in columns])) for x in (a, b))
    return (a, b) if all(np.array_equal(a._table[k], b._table[k]) for k in columns) else None


def _align_without_text(a: Scores, b: Scores) -> tuple[Scores, Scores] | None:
    """Both, sorted by id or else as given, if their byte counts and groups then match."""
    has_ids = None not in [*a._table["id"], *b._table["id"]]
    if has_ids:
        a, b = (x._take(np.argsort(list(map(repr, x._table["id"])), stable=True)) for x in (a, b))
    groups = zip(a._table["group"], b._table["group"], strict=True)
    columns = ("bytes", "id") if has_ids else ("bytes",)
    if not (
        all(np.array_equal(a._table[name], b._table[name]) for name in columns)
        and all(None in pair or pair[0] == pair[1] for pair in groups)
    ):
        return None
    if not has_ids and len(set(a._table["bytes"].tolist()) - {0}) < 2:
        raise ValueError(
            "The reports may be of different documents: their tokens differ, and every `num_bytes` "
            "is equal, which proves nothing. Give each `Document` its `text` or an `id`."
        )
    return a, b
