"""Append-only storage that makes `sum(reports)` linear in the number of documents."""

import numpy as np

from jppl._reports.overlap import OverlapIndex


class Concatenation:
    """Buffers with spare capacity. Each partial sum of a chain holds views of their prefixes."""

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        self.columns, self._buffers = columns, dict(columns)
        self._index = OverlapIndex(columns)

    def append(self, columns: dict[str, np.ndarray]) -> None:
        self._index.check_disjoint(columns)
        self._index.extend(columns)
        self.columns = dict(self.columns)
        for name, added in columns.items():
            old, buffer = self.columns[name], self._buffers[name]
            size = len(old) + len(added)
            if size > len(buffer):
                buffer = self._buffers[name] = np.concatenate([old, added, old])
            buffer[len(old) : size] = added
            self.columns[name] = buffer[:size]
