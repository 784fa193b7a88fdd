"""Sums a stream of per-token values by part of a document and by position in the window."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jppl._reports import intervals
from jppl._reports.documents import Record
from jppl._reports.protocol import MAX_WINDOW, AnyProtocol, Protocol

Table = dict[str, np.ndarray]  # By document: the fields of `Record`, "parts" and the "stats" sums.


def make_table(records: Sequence[Record], window: int) -> Table:
    table, columns = {}, list(zip(*records, strict=True)) or [()] * len(Record._fields)
    for name, column in zip(Record._fields, columns, strict=True):
        table[name] = np.fromiter(column, object if name in ("id", "group") else np.int64)
    return table | {"parts": intervals.count_parts(table["tokens"], window)}


def add_padded(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The sum, with the shorter last axis padded with zeros."""
    shorter, longer = sorted([a, b], key=lambda x: x.shape[-1])
    total = longer.astype(np.float64)
    total[..., : shorter.shape[-1]] += shorter
    return total


class Accumulator:
    def __init__(self, protocol: AnyProtocol) -> None:
        self.protocol, self.document_count = protocol, 0
        self.position_sums = np.zeros((3, 0))  # Token counts, NLLs and squared NLLs.
        self.stat_structure: Any = None  # Each leaf is the index of a statistic's sums.
        self._tables = [make_table([], 1)]
        self._finished_sums: list[np.ndarray] = []
        # For each unfinished part, its sums so far and the number of tokens still to come.
        self._open_sums, self._remaining = np.zeros((1, 0)), np.zeros(0, np.int64)

    def add(
        self, records: Sequence[Record], positions: np.ndarray, nll: np.ndarray, stats: Any = None
    ) -> None:
        """Add some new documents, and then the next scored tokens of the corpus.

        `positions` is empty if there are no windows.
        """
        window = self.protocol.window if isinstance(self.protocol, Protocol) else MAX_WINDOW
        table = make_table(records, window)
        has_text = np.maximum(table["bytes"], table["words"]) > 0
        for index in np.flatnonzero(has_text & (table["tokens"] + table["skipped"] == 0)).tolist():
            id = records[index].id
            raise ValueError(
                f"Document {self.document_count + index if id is None else id!r} has text but no "
                "token to score, which would understate `bits_per_byte`. Remove it, or check its "
                "tokens and `target_mask`."
            )
        self._tables.append(table)
        self.document_count += len(records)

        leaves, structure = jax.tree.flatten(stats)
        self.stat_structure = jax.tree.unflatten(structure, range(len(leaves)))
        values = np.array([nll, *leaves], np.float64)
        remaining = np.concatenate([self._remaining, intervals.count_part_tokens(table)])
        counts = np.diff(np.minimum(np.cumsum(remaining), len(nll)), prepend=0)
        sums = np.zeros((len(values), len(counts)))
        sums[:, counts > 0] = np.add.reduceat(values, (np.cumsum(counts) - counts)[counts > 0], 1)
        sums[:, : len(self._remaining)] += self._open_sums
        finished = np.count_nonzero(np.cumsum(remaining - counts) == 0)
        self._finished_sums.append(sums[:, :finished])
        self._open_sums, self._remaining = sums[:, finished:], (remaining - counts)[finished:]
        if len(positions):
            by_position = [np.bincount(positions, x) for x in (None, values[0], values[0] ** 2)]
            self.position_sums = add_padded(self.position_sums, np.array(by_position))

    def finalize(self) -> tuple[AnyProtocol, Table, np.ndarray, Any, np.ndarray]:
        """The arguments of a `Report`."""
        table = {name: np.concatenate([t[name] for t in self._tables]) for name in self._tables[0]}
        sums = np.concatenate(self._finished_sums, 1)
        table["stats"] = np.add.reduceat(sums[1:], np.cumsum(table["parts"]) - table["parts"], 1).T
        return self.protocol, table, sums[0], self.stat_structure, self.position_sums
