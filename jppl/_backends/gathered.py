"""Evaluates a prediction at one column for each token, without a matmul over the vocabulary."""

import jax
import jax.numpy as jnp
from jax import Array

from jppl._predictions import Layout, Prediction


def move_vocab_first(prediction: Prediction) -> Prediction:
    """Move each vocabulary axis to axis 0: a gather of whole rows is fast on every platform."""
    arrays = prediction.arrays().items()
    return prediction._replace(
        **{name: jnp.moveaxis(x, layout.vocab or 0, 0) for name, (layout, x) in arrays}
    )


def take_columns(prediction: Prediction, indices: Array) -> Prediction:
    """After `move_vocab_first`, replace each vocabulary axis with each token's entry of it."""

    def take(layout: Layout, x: Array) -> Array:
        if layout.vocab is None:
            return x
        index = (indices, jnp.arange(len(indices))) if layout.per_token else indices
        return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return prediction._replace(**{name: take(*pair) for name, pair in prediction.arrays().items()})


def project_gathered(gathered: Prediction) -> Array:
    """The `(tokens,)` raw logits of the result of `take_columns`."""
    layouts = gathered.layouts()
    rows = {
        name: x
        for name, (layout, x) in gathered.arrays().items()
        if layout.per_token or layout.vocab
    }

    def project_token(rows: dict[str, Array]) -> Array:
        for name, x in rows.items():
            x = x if (axis := layouts[name].vocab) is None else jnp.expand_dims(x, axis)
            rows[name] = x[None] if layouts[name].per_token else x
        return gathered._replace(**rows).project()[0, 0]

    return jax.vmap(project_token)(rows)
