"""`Report`: the result of an evaluation."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jppl._reports import intervals, metrics, storage, tables
from jppl._reports.accumulator import Accumulator, add_padded
from jppl._reports.concatenation import Concatenation
from jppl._reports.documents import Label, list_groups
from jppl._reports.protocol import AnyProtocol, Protocol
from jppl._reports.scored import ScoredDocument
from jppl._reports.scores import Scores

_DOCUMENTS_PER_STEP = 64
_PRINTED_METRICS = (  # The title, the attribute and the number of decimals.
    ("perplexity", "perplexity", 2),
    ("bits/byte", "bits_per_byte", 4),
    ("word perplexity", "word_perplexity", 2),
)
_MACRO_AVERAGES = "document_macro_perplexity", "group_macro_perplexity", "group_macro_bits_per_byte"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Scores, storage.Mergeable):
    """The `Scores` of a corpus, with those of each group and position."""

    _position_sums: np.ndarray  # As in `Accumulator`.
    _concatenation: Concatenation | None = None  # Set in a sum, so that the next one can append.

    @classmethod
    def from_documents(
        cls, scored_documents: Iterable[ScoredDocument], *, protocol: AnyProtocol = None
    ) -> "Report":
        """The report of documents that are already scored, which are read once.

        From `score`'s results it is `evaluate`'s report, with the means of any scalar statistics.

        Args:
            protocol: For documents from `ScoredDocument.from_token_nll`: a string that names the
                method, or the `protocol` of a report whose windows they followed. Only reports
                of equal protocols add.
        """
        if not isinstance(protocol, AnyProtocol):
            raise ValueError(f"`protocol` is {protocol!r}; expected a str or a report's protocol.")
        accumulator, first = Accumulator(protocol), None
        for batch in itertools.batched(scored_documents, _DOCUMENTS_PER_STEP):
            for index, document in enumerate(batch, accumulator.document_count):
                if not isinstance(document, ScoredDocument):
                    kind = type(document).__name__
                    raise ValueError(f"Document {index} is a {kind}; expected a `ScoredDocument`.")
                method = document.protocol or protocol, jax.tree.structure(document.stats)
                first = first or (protocol or method[0], method[1])
                if method != first:
                    raise ValueError(
                        f"Document {index} has protocol ({method[0]}) and stats {method[1]}; "
                        f"expected ({first[0]}) and {first[1]}."
                    )
                accumulator.protocol = first[0]
            accumulator.add(*_concatenate_documents(batch, accumulator.protocol))
        if first is None:
            raise ValueError("`scored_documents` is empty. An iterator can be read only once.")
        report = cls(*accumulator.finalize())
        report._check_not_empty()
        return report

    @property
    def by_group(self) -> dict[Label, Scores]:
        """Each group's metrics. Documents with none are under None, unless no document has one."""
        members = collections.defaultdict(list)
        for index, group in enumerate(self._table["group"]):
            for label in list_groups(group):
                members[label].append(index)
        if list(members) == [None]:
            return {}
        return {group: self._take(np.array(indices)) for group, indices in members.items()}

    @property
    def group_macro_perplexity(self) -> float:
        """The perplexity if every group had the same weight; NaN if there are no groups."""
        means = [group.mean_nll for group in self.by_group.values()]
        return float(metrics.exp(metrics.macro_average(means)))

    @property
    def group_macro_bits_per_byte(self) -> float | None:
        """The unweighted mean of the groups' bits per byte; None if a group withholds it."""
        values = [group.bits_per_byte for group in self.by_group.values() if group.tokens]
        return None if None in values else metrics.macro_average(values)

    @property
    def tokens_by_position(self) -> np.ndarray:
        """Entry `i` is the number of scored tokens with `i + 1` inputs of context."""
        window = self.protocol.window if isinstance(self.protocol, Protocol) else 0
        return add_padded(self._position_sums[0], np.zeros(window)).astype(np.int64)

    @property
    def nll_by_position(self) -> np.ndarray:
        """Entry `i` is the mean NLL of tokens with `i + 1` inputs of context, or NaN if none."""
        counts = self.tokens_by_position
        return metrics.divide(add_padded(self._position_sums[1], 0 * counts), counts)

    def __add__(self, other: "Report") -> "Report":
        """The report of both sets of documents, which must not overlap."""
        if not isinstance(other, Report):
            return NotImplemented
        if self.protocol != other.protocol:
            raise ValueError(
                f"Reports of different protocols do not add: ({self.protocol}) and "
                f"({other.protocol})."
            )
        structure = self._stat_structure
        if storage.to_json(structure) != storage.to_json(other._stat_structure):
            raise ValueError(
                f"Reports of different `stats` do not add: {self.stats} and {other.stats}."
            )
        joined = self._concatenation
        if joined is None or len(joined.columns["id"]) != self.num_documents:
            joined = Concatenation(self._table | {"nll": self._part_nll})
        joined.append(other._table | {"nll": other._part_nll})
        table = dict(joined.columns)
        position_sums = add_padded(self._position_sums, other._position_sums)
        return Report(self.protocol, table, table.pop("nll"), structure, position_sums, joined)

    def to_flat_dict(self, prefix: str = "") -> dict[str, float]:
        """Numbers by name, for a logger: the metrics, their intervals and the macro averages.

        A group's are under `group/NAME/`, and statistics under `stats/`. A metric that is withheld
        or NaN is omitted.
        """
        groups = self.by_group
        paths = (f"group/{name}/" for name in tables.format_labels(groups))
        flat = {prefix + name: getattr(self, name) for name in _MACRO_AVERAGES}
        for path, scores in [("", self), *zip(paths, groups.values(), strict=True)]:
            values = (
                scores.summary() | {"num_documents": scores.num_documents} | _name_stats(scores)
            )
            for metric in ("perplexity", "bits_per_byte"):
                values[f"{metric}_low"], values[f"{metric}_high"] = scores.interval(metric=metric)
            flat |= {prefix + path + name: value for name, value in values.items()}
        return {name: x for name, x in flat.items() if x is not None and not math.isnan(x)}

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: the metrics, the protocol, and under "state" all that `from_dict` needs.

        NaN is written as None, and infinity as "inf".
        """
        return storage.to_json(
            {
                "format_version": storage.REPORT_VERSION,
                **self.summary(),
                "interval_95": self.interval(),
                "num_documents": self.num_documents,
                "withheld": self.withheld,
                "stats": self.stats,
                "protocol": self.protocol,
                "state": storage.write_report(
                    self._table, self._part_nll, self._stat_structure, self._position_sums
                ),
            }
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Report":
        """The report that `to_dict` saved, in this release or an earlier one."""
        return cls(*storage.read_report(data))

    def __repr__(self) -> str:
        groups = self.by_group
        named = tables.select_rows(self, groups)
        rows: list[Scores] = list(named.values())
        columns = [["tokens", *(f"{row.tokens:,}" for row in rows)]]
        for title, metric, decimals in _PRINTED_METRICS:
            columns.append(
                [title, *tables.format_numbers([getattr(x, metric) for x in rows], decimals)]
            )
            if metric != "word_perplexity":
                bounds = [row.interval(metric=metric) for row in rows]
                columns.append(["95% interval", *tables.format_intervals(bounds, decimals)])
        stats = list(map(_name_stats, rows))
        for name, title in zip(stats[0], tables.format_labels(stats[0]), strict=True):
            columns.append([title, *tables.format_numbers([row[name] for row in stats], 4)])
        lines = tables.format_table(named, columns, len(groups))
        method = (
            "" if self.protocol is None else f", {tables.format_labels([str(self.protocol)])[0]}"
        )
        lines.append(f"Protocol: {self.num_documents:,} document(s){method}.")
        sizes = self._table["tokens"]
        if math.isnan(self.interval()[0]):
            if math.isfinite(self.total_nll):
                lines.append("An interval needs two documents, or two full windows of one.")
        elif np.count_nonzero(sizes) > 1:
            is_wide = intervals.get_effective_count(sizes) < 3
            note = ", and is wide because one or two hold most of the text" if is_wide else ""
            lines.append(f"The interval takes documents as independent{note}.")
        else:
            lines.append("The interval takes parts of the text, a window or more, as independent.")
        for reason in dict.fromkeys(self.withheld.values()):
            names = ", ".join(name for name, x in self.withheld.items() if x == reason)
            lines.append(f"Withheld ({names}): {reason}.")
        return "\n".join(lines)

    def _check_not_empty(self) -> None:
        if not self.tokens:
            raise ValueError(
                f"The corpus is empty: its {self.num_documents:,} document(s) have no token to "
                "score. An iterator can be read only once, and with `bos_id=None` a first token "
                "is not scored."
            )


def _name_stats(scores: Scores) -> dict[str, float]:
    return {
        f"stats/{jax.tree_util.keystr(path, simple=True, separator='/')}".removesuffix("/"): mean
        for path, mean in jax.tree.leaves_with_path(scores.stats)
    }


def _concatenate_documents(batch: tuple[ScoredDocument, ...], protocol: AnyProtocol) -> Any:
    """The arguments of `Accumulator.add`."""
    scored = np.concatenate([document.scored for document in batch])

    def select_scored(*arrays: np.ndarray) -> np.ndarray | None:
        return np.concatenate(arrays)[scored] if arrays[0].ndim == 1 else None

    positions = np.zeros(0, int)
    if isinstance(protocol, Protocol):
        positions = np.concatenate([protocol.get_positions(len(x.tokens)) for x in batch])[scored]
        if (positions < 0).any():
            raise ValueError(f"A first token is scored, but `protocol` is ({protocol}).")
    nll, stats = jax.tree.map(select_scored, *((x.token_nll, x.stats) for x in batch))
    return [document._record for document in batch], positions, nll, stats
