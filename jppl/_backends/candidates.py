"""The back end for `NLL(candidates)` alone, which computes only each token's K + 1 columns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl import _sharding
from jppl._backends.columns import get_width, make_columns
from jppl._backends.gathered import move_vocab_first, project_gathered, take_columns
from jppl._backends.gradients import fill_padding
from jppl._backends.interface import Config, Inputs, fill_frozen, map_grads
from jppl._backends.reference import Reference
from jppl._predictions import Layout, Prediction
from jppl._stats.nll import CandidateNLL
from jppl._stats.statistic import Access
from jppl._stats.tile import Columns


def reads_only_candidates(inputs: Inputs) -> bool:
    """`Probs` are excluded, since only a full row shows them to be valid."""
    accesses = [statistic.access for statistic in inputs.statistics.values()]
    return accesses == [Access.CANDIDATES] and not inputs.transforms[0].is_probability


@dataclasses.dataclass(frozen=True)
class Candidates(Reference):
    """Loops over the K + 1 ids, so that no array is larger than the hidden states or the kernel."""

    def project(self, config: Config, inputs: Inputs) -> tuple[list[Array], Columns]:
        columns, indices = _make_gathered_columns(config, inputs)
        prediction = inputs.predictions[0]
        if prediction._is_materialized:
            return [_sharding.take_from_rows(prediction.project(), indices)], columns
        prediction = _prepare_prediction(config, inputs)
        logits = lax.map(lambda ids: project_gathered(take_columns(prediction, ids)), indices.T)
        return [logits.T], columns

    def pull_back(
        self,
        config: Config,
        inputs: Inputs,
        columns: Columns,
        logit_grads: Sequence[Array],
        grads: Inputs,
    ) -> Inputs:
        prediction = _prepare_prediction(config, inputs)
        layouts = config.requires_grad.predictions[0]

        def add_column(totals: Any, column: tuple[Array, Array]) -> tuple[Any, None]:
            indices, cotangent = column
            gathered = take_columns(prediction, indices)
            arrays = map_grads(lambda _, x: x.astype(config.dtype), layouts, gathered)
            logits, vjp_fn = jax.vjp(lambda x: project_gathered(fill_frozen(x, gathered)), arrays)

            def accumulate(layout: Layout, total: Array, grad: Array) -> Array:
                if layout.vocab is None:
                    return total + grad
                if layout.per_token:
                    return total.at[indices, jnp.arange(len(indices))].add(grad)
                return total.at[indices].add(grad, mode="promise_in_bounds")

            (grads,) = vjp_fn(cotangent.astype(logits.dtype))
            return map_grads(accumulate, layouts, totals, grads), None

        zeros = map_grads(lambda _, x: jnp.zeros_like(x, config.dtype), layouts, prediction)
        indices = _make_gathered_columns(config, inputs)[1]
        totals, _ = lax.scan(add_column, zeros, (indices.T, logit_grads[0].T))
        if prediction._is_custom:  # With nothing scored, `fill_padding` had no row to copy.
            totals = jax.tree.map(lambda x: jnp.where(inputs.mask.any(), x, 0), totals)
        totals = map_grads(lambda layout, x: jnp.moveaxis(x, 0, layout.vocab or 0), layouts, totals)
        return grads._replace(predictions=(totals,))


def _make_gathered_columns(config: Config, inputs: Inputs) -> tuple[Columns, Array]:
    """Each token's columns, and their indices on this device: 0 for those that it does not hold."""
    (statistic,) = inputs.statistics.values()
    assert isinstance(statistic, CandidateNLL)
    ids, first = statistic.ids, 0 if inputs.column_offset is None else inputs.column_offset
    limit = jnp.minimum(first + get_width(inputs), config.vocab_size)
    columns = make_columns(config, inputs, 0)._replace(
        ids=ids, start=None, first=first, limit=limit
    )
    return columns, columns.mask(ids - first, 0)


def _prepare_prediction(config: Config, inputs: Inputs) -> Prediction:
    columns = make_columns(config, inputs, get_width(inputs))
    return move_vocab_first(fill_padding(config, inputs.predictions[0], columns))
