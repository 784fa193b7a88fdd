"""The two argument bundles of a pass, its results, and the passes that a back end offers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from jppl._predictions import Layout, LogitTransform, Prediction
from jppl._predictions.pytree import STATIC, Pytree
from jppl._sharding import Placement
from jppl._stats.softmax import SoftmaxPartials
from jppl._stats.statistic import Distribution, Statistic
from jppl._stats.user_function import UserFunction


class Partials(NamedTuple):
    """All that a pass keeps of some columns. Every array starts with the token axes."""

    softmaxes: dict[Distribution, SoftmaxPartials]
    statistics: dict[int, Any]


class SavedExp(NamedTuple):
    """The exponentials that a backward pass reuses, with the scored rows first."""

    exp_logits: Array  # `(rows, columns)`, in the matmuls' dtype, and 0 at each target.
    shift: Array  # `(rows,)`


@dataclasses.dataclass(frozen=True, eq=False)
class Loss(Pytree):
    fn: Any  # A pytree, called as `fn(mask, values, *args)` on all tokens at once.
    args: tuple[Any, ...]
    weights: Any
    statistic_count: int = dataclasses.field(metadata=STATIC)  # How many values `fn` receives.
    has_weights: bool = dataclasses.field(metadata=STATIC)


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs(Pytree):
    """Every array of a call. Gradients are an `Inputs` too, with None for each frozen array."""

    predictions: tuple[Prediction, ...]  # `logits`, then each other one that a statistic names.
    statistics: dict[int, Statistic[Any]]  # By their index in the call.
    targets: Any
    mask: Any  # Once validated, it is True at the scored tokens, invalid ones included.
    loss: Loss | None = None
    # Validation sets these.
    transforms: tuple[LogitTransform, ...] = ()  # One for each prediction.
    error_codes: Any = None
    column_offset: Array | None = None  # The first id on this device, if the vocabulary is split.
    # A backward pass also has these. The first two cover the active statistics.
    partials: Any = None
    cotangent: Any = None
    saved: SavedExp | None = None

    def map_arrays(self, fn: Callable[[Layout, Array], Any]) -> "Inputs":
        """Apply `fn(layout, array)` to every array."""

        def map_node(node: Any) -> Any:
            if isinstance(node, Prediction):
                return node._replace(**{name: fn(*pair) for name, pair in node.arrays().items()})
            layout = Layout(per_token=not isinstance(node, UserFunction | SavedExp))
            return jax.tree.map(lambda x: fn(layout, x), node)

        inputs = jax.tree.map(
            map_node,
            self._replace(column_offset=None),
            is_leaf=lambda node: isinstance(node, Prediction | UserFunction | SavedExp),
        )
        offset = self.column_offset
        return inputs if offset is None else inputs._replace(column_offset=fn(Layout(), offset))


def map_grads(fn: Callable[..., Any], grads: Any, *trees: Any) -> Any:
    """`jax.tree.map` over the leaves of `grads`, which may have None where `trees` have arrays."""
    return jax.tree.map(
        lambda x, *rest: None if x is None else fn(x, *rest),
        grads,
        *trees,
        is_leaf=lambda x: x is None,
    )


def fill_frozen[T](partial: T, full: T) -> T:
    """`partial`, with each None replaced by the same part of `full`."""
    return jax.tree.map(
        lambda x, y: y if x is None else x, partial, full, is_leaf=lambda x: x is None
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """What is static in a call."""

    placement: Placement
    vocab_size: int
    dtype: np.dtype  # The accumulation dtype: float32 or float64.
    has_padding: bool  # Whether any device holds columns that are not in the vocabulary.
    has_mask: bool  # Whether the caller passed one. `ignore_index` can leave tokens unscored too.
    is_materialized: bool  # Whether all logits exist already, so that a pass has no matmul.
    active: tuple[int, ...]  # The statistics whose cotangent may be nonzero.
    backend: "Backend | None"  # Overrides the platform's, for tests and benchmarks.
    requires_grad: Any = None  # An `Inputs` that holds a `Layout` for each differentiated array.
    objective: Callable[["Config", Inputs, Partials], Array] | None = None  # Each token's loss.
    column_count: int = 0  # On one device, before any alignment.
    padding_is_zero: bool = False


def make_empty_grads(config: Config) -> Inputs:
    return jax.tree.map(lambda _: None, config.requires_grad)


class Outputs(NamedTuple):
    partials: Any = None
    grads: Any = None  # In the accumulation dtype, with the structure of `requires_grad`.
    saved: Any = None  # A `SavedExp`.


class Backend(Protocol):
    """Each pass sees one device's tokens and columns. Results for unscored tokens are undefined."""

    def reduce(self, config: Config, inputs: Inputs) -> Outputs:
        """The partials."""

    def reduce_and_save(self, config: Config, inputs: Inputs) -> Outputs:
        """The partials, and the `SavedExp` for a later `compute_grads`."""

    def compute_grads(self, config: Config, inputs: Inputs) -> Outputs:
        """The gradients, given `inputs.partials` and `inputs.cotangent`."""

    def reduce_with_grads(self, config: Config, inputs: Inputs) -> Outputs:
        """The partials and the gradients of the objective's sum, with no logit computed twice."""
