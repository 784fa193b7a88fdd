"""How documents are split into windows."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Self

import numpy as np

from jppl._validation import check_integer

MAX_WINDOW = 2**24


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The options that change a perplexity."""

    window: int
    stride: int
    bos_id: int | None
    repeat_bos: bool

    @classmethod
    def create(cls, window: int, stride: int | None, bos_id: int | None, repeat_bos: bool) -> Self:
        bos_id = check_integer("bos_id", bos_id, at_least=0, optional=True)
        repeat_bos = bool(repeat_bos) and bos_id is not None
        window = check_integer("window", window, at_least=1 + repeat_bos)
        if window > MAX_WINDOW:
            raise ValueError(f"`window` is {window:,}; expected at most {MAX_WINDOW:,}.")
        # A repeated BOS must not replace a scored token's predecessor.
        max_stride = window - repeat_bos
        stride = max_stride if stride is None else check_integer("stride", stride, at_least=1)
        if stride > max_stride:
            bos = ", one of which holds the repeated BOS" if repeat_bos else ""
            raise ValueError(
                f"`stride` is {stride}, which would skip tokens: a window has {window} "
                f"inputs{bos}. Pass at most {max_stride}, or None."
            )
        return cls(window, stride, bos_id, repeat_bos)

    def __str__(self) -> str:
        where = "every window" if self.repeat_bos else "each document's first window"
        bos = "no BOS" if self.bos_id is None else f"BOS {self.bos_id} in {where}"
        return f"window {self.window}, stride {self.stride}, {bos}"

    def iter_windows(self, length: int) -> Iterable[tuple[int, int, int]]:
        """Each `(start, first_new, stop)` for a document of `length` tokens.

        A window predicts `tokens[start:stop]`, and scores `tokens[first_new:stop]`.
        """
        origin = 1 if self.bos_id is None else 0
        if length - origin <= self.window:
            return ((origin, origin, length),) if length > origin else ()
        stops = itertools.chain(
            [origin], range(origin + self.window, length, self.stride), [length]
        )
        return ((stop - self.window, new, stop) for new, stop in itertools.pairwise(stops))

    def get_positions(self, length: int) -> np.ndarray:
        """Each token's position in the window that scores it; -1 if none does."""
        positions = np.full(length, -1)
        for start, first_new, stop in self.iter_windows(length):
            positions[first_new:stop] = range(first_new - start, stop - start)
        return positions


# NLLs that were computed elsewhere have no windows. A string then names their method.
AnyProtocol = Protocol | str | None
