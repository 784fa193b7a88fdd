"""The interface of a statistic."""

import abc
import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jppl._predictions.pytree import Pytree


class Access(enum.Enum):
    """What a statistic reads of the logits. Back ends choose their algorithm from this."""

    SOFTMAX = enum.auto()  # Only the softmax's own partials.
    STREAMING = enum.auto()  # Row sums or row maxima of elementwise terms. The kernel runs these.
    GATHER = enum.auto()  # The columns in its `ids`, and the softmax.
    CANDIDATES = enum.auto()  # The columns in its `ids`, and nothing else.
    TOP_K = enum.auto()  # The largest columns.
    FULL_ROW = enum.auto()  # Every column in one tile. Its partials are never merged.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PredictionIndex:
    """Replaces a prediction inside a statistic, once a call has listed its distinct predictions."""

    index: int


class Distribution(NamedTuple):
    """One of a call's predictions, at a temperature. Index 0 is the `logits` argument."""

    prediction_index: int = 0
    temperature: float = 1.0


MAIN = Distribution()


@dataclasses.dataclass(frozen=True, eq=False)
class Statistic[Partials](Pytree, abc.ABC):
    """A per-token reduction of the logits.

    A pass calls `reduce_tile` on each tile, moves the resulting partials to a common shift with
    `rescale`, merges them with `combine`, and calls `finalize`. Each method's last arguments have
    one entry for each of `get_distributions()`. Array fields start with the token axes.
    """

    access: ClassVar[Access]
    # `jnp.add` or `jnp.maximum`. JAX differentiates tiles separately, which is valid only for sums.
    combine: ClassVar[Any] = jnp.add
    differentiable: ClassVar[bool] = True
    needs_targets: ClassVar[bool] = False
    needs_sum: ClassVar[bool] = True  # If no statistic does, a pass computes no exponential.
    # Whether the shift must be the maximum. Otherwise it may be `MAX_SHIFTED_LOGIT` below it.
    needs_max: ClassVar[bool] = False

    def get_distributions(self) -> tuple[Distribution, ...]:
        return (MAIN,)

    def prepare(
        self, targets: Array | None, token_shape: tuple[int, ...], vocab_size: int
    ) -> "Statistic[Any]":
        """Validate the fields against the logits, and return the statistic that a pass runs."""
        return self

    def reduce_tile(self, *tiles: Any) -> Partials | None:
        """A pytree of arrays with the token axes, whose shapes do not depend on the tile's."""
        return None

    def rescale(self, partials: Partials, /, *rescalings: Any) -> Partials:
        """The same partials after a `Rescaling`. By default they do not depend on the shift."""
        return partials

    def merge(self, stacked: Partials) -> Partials:
        """Merge partials that have a common shift, and are stacked on axis 0 in column order."""
        return jax.tree.map(lambda x: self.combine.reduce(x, 0), stacked)

    @abc.abstractmethod
    def finalize(self, partials: Partials, /, *softmaxes: Any) -> Any:
        """The value, from the partials of all columns and the `Softmax`. jppl masks it."""


Statistics = Statistic[Any] | Sequence[Any] | Mapping[Any, Any]  # Tuples and dicts may nest.
