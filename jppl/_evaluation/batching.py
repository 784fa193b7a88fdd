"""Chooses batch shapes and assigns windows to rows, trading compilations against padding."""

import bisect
from collections.abc import Callable, Iterable

import numpy as np

from jppl._evaluation.hosts import Hosts
from jppl._validation import check_integer

Shape = tuple[int, int]

# A batch is one int32 array `(rows, fields, width)`. Only a packed one has the last two fields.
INPUTS, TARGETS, POSITIONS, SEGMENTS = range(4)
UNSCORED = -1

_MIN_WIDTH = 32
_COMPILE_COST = 2048  # The positions that a small model computes in the time of one compilation.


class Batcher:
    def __init__(
        self, hosts: Hosts, window: int, batch_size: int, pack: bool, widths: Iterable[int] | None
    ) -> None:
        self.hosts, self.pack, self.has_fixed_shapes = hosts, bool(pack), widths is not None
        self.batch_size = hosts.round_up_rows(check_integer("batch_size", batch_size, at_least=1))
        if widths is None:
            powers = (_MIN_WIDTH << i for i in range(window.bit_length()))
            widths = [*(width for width in powers if width < window and not pack), window]
        if not isinstance(widths, Iterable):
            raise ValueError(f"`widths` is {widths!r}; expected row lengths, such as `(256,)`.")
        widths = sorted(check_integer("widths", width, at_least=1) for width in widths)
        if not widths or widths[-1] < window:
            raise ValueError(f"`widths` is {widths}: no row that holds a `window` of {window:,}.")
        self.widths = widths[: bisect.bisect_left(widths, window) + 1]

    def get_width(self, length: int) -> int:
        return self.widths[bisect.bisect_left(self.widths, length)]

    def plan(
        self, lengths: np.ndarray, is_last: bool, compiled: Iterable[Shape]
    ) -> tuple[list[Shape], np.ndarray]:
        """The batch shapes, widest first, and each window's row, column and segment id."""
        order = np.argsort(-lengths, stable=True)
        locations = np.zeros((3, len(lengths)), np.int64)
        if self.pack:
            locations.T[order] = _pack_best_fit(lengths[order].tolist(), self.get_width)
        else:
            locations[0, order] = np.arange(len(lengths))
        row_lengths = np.bincount(locations[0], lengths)
        widths = np.take(self.widths, np.searchsorted(self.widths, row_lengths))
        if is_last and not (self.pack or self.has_fixed_shapes or self.hosts.is_distributed):
            return self._plan_last_shapes(widths, set(compiled)), locations
        return [
            (self.batch_size, width) for width in widths[:: self.batch_size].tolist()
        ], locations

    def _plan_last_shapes(self, widths: np.ndarray, compiled: set[Shape]) -> list[Shape]:
        """Use fewer rows where the shape is new anyway, or the saving exceeds a compilation."""
        shapes = []
        while len(widths):
            row_count, width, rows = self.batch_size, int(widths[0]), widths[: self.batch_size]
            if (
                row_count * width - rows.sum() >= _COMPILE_COST
                or (row_count, width) not in compiled
            ):
                prefers_padding = (width - rows).sum() < _COMPILE_COST
                row_count = len(rows) if prefers_padding else int((rows == width).sum())
                row_count = self.hosts.round_up_rows(row_count)
            shapes.append((row_count, width))
            compiled.add((row_count, width))
            widths = widths[row_count:]
        return shapes


def _pack_best_fit(lengths: list[int], get_width: Callable[[int], int]) -> np.ndarray:
    """Put each length, in turn, in the fullest row that has room, or else in a new row."""
    locations: list[int] = []
    rows: list[tuple[int, ...]] = []  # Sorted: free positions, index, used positions and segments.
    for length in lengths:
        index = bisect.bisect_left(rows, (length,))
        fits = index < len(rows)
        free, row, used, count = rows.pop(index) if fits else (get_width(length), len(rows), 0, 0)
        bisect.insort(rows, (free - length, row, used + length, count + 1))
        locations += row, used, count + 1
    return np.array(locations, int).reshape(-1, 3)


def get_row_offsets(shapes: list[Shape]) -> np.ndarray:
    """Where each row starts, if all the batches are flattened and concatenated."""
    widths = np.repeat([width for _, width in shapes], [row_count for row_count, _ in shapes])
    return np.cumsum(widths) - widths


def fill_batches(
    shapes: list[Shape], indices: np.ndarray, fields: list[np.ndarray]
) -> list[np.ndarray]:
    """Batches with each field's values at the flat `indices`, and padding elsewhere."""
    ends = np.cumsum([row_count * width for row_count, width in shapes])
    flat = np.zeros((len(fields), ends[-1]), np.int32)
    flat[TARGETS] = UNSCORED
    for row, values in zip(flat, fields, strict=True):
        row[indices] = values
    pairs = zip(np.split(flat, ends[:-1], axis=1), shapes, strict=True)
    return [batch.reshape(-1, *shape).swapaxes(0, 1).copy() for batch, shape in pairs]
