"""Splits a corpus into chunks of windows. All later work is vectorised over a whole chunk."""

from collections.abc import Iterable, Iterator

import numpy as np

from jppl._evaluation.batching import Batcher
from jppl._reports.documents import CheckedDocument, Group
from jppl._reports.protocol import Protocol

_FULL_BATCHES, _MAX_BATCHES = 16, 64  # In a chunk: of full-width rows, and of narrow ones.
_PACKING_OVERHEAD = 1.01  # Packing leaves gaps between windows.


class WindowChunk:
    """A bounded run of windows. After `concatenate`, its arrays have an entry for each input."""

    def __init__(self, is_last: bool = False) -> None:
        self.is_last = is_last
        self.documents: list[CheckedDocument] = []  # Those that start in this chunk.
        # By window: the document; the targets; and the index of the first target, the first
        # new position and the first input.
        self.owners: list[CheckedDocument] = []
        self.window_targets: list[np.ndarray] = []
        self.headers: list[int] = []
        self.masks: dict[int, np.ndarray] = {}  # From the first new position on.

    def concatenate(self) -> None:
        self.records = [document[-1] for document in self.documents]
        self._token_offsets, first_new, first_inputs = np.array(self.headers, int).reshape(-1, 3).T
        self.lengths = np.fromiter(map(len, self.window_targets), int)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self.targets = np.concatenate(
            self.window_targets or [np.zeros(0)], dtype=int, casting="unsafe"
        )
        self.inputs = np.roll(self.targets, 1)
        self.inputs[self._starts] = first_inputs
        self.positions = np.arange(len(self.targets)) - self.broadcast(self._starts)
        self.scored = self.positions >= self.broadcast(first_new)
        for window, mask in self.masks.items():
            start = self._starts[window] + first_new[window]
            self.scored[start : start + len(mask)] = mask

    def broadcast(self, by_window: np.ndarray) -> np.ndarray:
        return np.repeat(by_window, self.lengths)

    def index_scored_by_group(self) -> Iterable[tuple[Group, np.ndarray]]:
        """For each distinct `group`, the indices of its tokens among those that are scored."""
        numbers: dict[Group, int] = {}
        by_window = [numbers.setdefault(owner[-1].group, len(numbers)) for owner in self.owners]
        by_token = self.broadcast(np.array(by_window, int))[self.scored]
        ends = np.cumsum(np.bincount(by_token, minlength=len(numbers)))
        return zip(numbers, np.split(np.argsort(by_token, stable=True), ends)[:-1], strict=True)

    def describe_token(self, index: int, shift: int = 0) -> str:
        """Names the target at `index`, or with a shift of -1 the input there."""
        window = np.searchsorted(self._starts, index, "right") - 1
        token = self._token_offsets[window] + self.positions[index] + shift
        return f"token {token} of document {self.owners[window][0]!r}"

    def check_ids(self, vocab_size: int) -> None:
        for shift, ids in ((0, self.targets), (-1, self.inputs)):
            if ids.size and (ids.min() < 0 or ids.max() >= vocab_size):
                index = int(np.argmax((ids < 0) | (ids >= vocab_size)))
                raise ValueError(
                    f"Id {ids[index]}, {self.describe_token(index, shift)}, is outside the model's "
                    f"vocabulary of {vocab_size:,}. Is this the model's own tokenizer?"
                )


def iter_chunks(
    documents: Iterable[CheckedDocument], protocol: Protocol, batcher: Batcher
) -> Iterator[WindowChunk]:
    """A document may span many chunks. Empty ones follow the last, for as long as they are read."""
    bos_id, batch_size, pack = protocol.bos_id, batcher.batch_size, batcher.pack
    width = batcher.widths[0] if pack else protocol.window
    capacity = _FULL_BATCHES * batch_size * width
    min_size = 1 if pack else width * _FULL_BATCHES / _MAX_BATCHES
    overhead = _PACKING_OVERHEAD if pack else 1
    chunk, used = WindowChunk(), 0.0
    for document in documents:
        if len(chunk.documents) * min_size >= capacity:
            yield chunk
            chunk, used = WindowChunk(), 0.0
        chunk.documents.append(document)
        _, tokens, mask, _ = document
        for start, first_new, stop in protocol.iter_windows(len(tokens)):
            if mask is not None:
                if not (scored := np.flatnonzero(mask[first_new:stop])).size:
                    continue
                stop = first_new + scored.item(-1) + 1  # No scored token depends on later inputs.
            if stop - start > width:  # Packed rows widen to hold the longest window so far.
                width = batcher.get_width(stop - start)
                capacity = _FULL_BATCHES * batch_size * width
            size = (stop - start) * overhead
            size = min_size if size < min_size else width if size > width else size
            if used + size > capacity and (pack or len(chunk.owners) % batch_size == 0):
                yield chunk
                chunk, used = WindowChunk(), 0.0
            used += size
            if mask is not None:
                chunk.masks[len(chunk.owners)] = mask[first_new:stop].copy()
            first_input = (
                bos_id if protocol.repeat_bos or not start else tokens[start - 1].astype(int)
            )
            chunk.owners.append(document)
            chunk.headers += start, first_new - start, first_input or 0
            chunk.window_targets.append(tokens[start:stop].copy())
    chunk.is_last = True
    while True:
        yield chunk
        chunk = WindowChunk(is_last=True)
