"""A perplexity metric for Flax NNX. Requires the `flax` extra."""

from typing import Any

from flax import nnx
from jax import Array

from jppl._functions.adapters import read_tally
from jppl._tally import Tally

__all__ = ["Perplexity"]


class Perplexity(nnx.Metric):
    """The perplexity of all tokens since the last `reset`, alone or in an `nnx.MultiMetric`."""

    def __init__(self) -> None:
        empty = Tally.empty()
        self.sums, self.fault = map(nnx.metrics.MetricState, (empty.sums, empty.fault))

    @property
    def tally(self) -> Tally:
        """For the other metrics, and `summary()`."""
        return Tally(self.sums[...], self.fault[...])

    def reset(self) -> None:
        self._store(Tally.empty())

    def update(self, **outputs: Any) -> None:
        """Add `logits`, `labels` and `mask`, or a `tally`. Other keywords are ignored."""
        self._store(self.tally + read_tally(outputs))

    def compute(self) -> Array:
        return self.tally.perplexity

    def _store(self, tally: Tally) -> None:
        self.sums[...], self.fault[...] = tally.sums, tally.fault
