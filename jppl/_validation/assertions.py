"""chex assertions on arrays, with messages that give the likely fix."""

import numbers
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppl._validation.conversion import MAX_ID

Shape = tuple[int, ...]


def _format_message(text: str) -> dict[str, Any]:
    """chex's keywords that replace its default message, which names no parameter."""
    return {"custom_message": text.strip(), "include_default_message": False}


def assert_equal(first: Any, second: Any, message: str) -> None:
    chex.assert_equal(first == second, True, **_format_message(message))


def assert_array(name: str, value: Any, fix: str = "") -> None:
    if isinstance(value, Array | np.ndarray):
        return
    if hasattr(value, "layouts"):
        fix = "It is a `Prediction` already: change its options with `dataclasses.replace`."
    elif hasattr(value, "shape"):
        fix = fix or "For a Flax NNX variable, pass `variable[...]`."
    message = f"`{name}` is a {type(value).__name__}; expected an array. {fix}"
    assert_equal(type(value), Array, message)


def assert_floats(name: str, array: Array, fix: str = "Cast it with `.astype('float32')`.") -> None:
    assert_array(name, array)
    message = f"`{name}` has dtype {array.dtype}; expected floats. {fix}"
    chex.assert_type(array, float, **_format_message(message))


def assert_shape(
    name: str, array: Any, expected: tuple[Any, ...], fix: str, description: str = ""
) -> None:
    """`expected` may hold None for any length, and `...` for any axes."""
    message = f"`{name}` has shape {array.shape}; expected {description or expected}. {fix}"
    chex.assert_shape(array, expected, **_format_message(message))


def assert_scalar_result(name: str, result: Any) -> None:
    is_numeric = isinstance(result, Array | np.ndarray | np.generic | numbers.Real)
    assert_equal(is_numeric, True, f"{name} returned a {type(result).__name__}; expected a scalar.")
    message = (
        f"{name} returned shape {np.shape(result)}; expected a scalar. It receives one token's "
        "values, and returns that token's result. Pass a per-token or per-sequence value as an "
        "argument; do not close over it, or reduce it."
    )
    assert_equal(np.shape(result), (), message)


def assert_token_arguments(name: str, args: Sequence[Any], token_shape: Shape) -> None:
    """Assert that every array among a function's arguments starts with the token axes."""
    fix = (
        "The function receives one token at a time: broadcast a per-sequence value with "
        "`jnp.broadcast_to(x[:, None], targets.shape)`, and close over one that all tokens share."
    )
    for path, array in jax.tree.leaves_with_path(args):
        label = name + jax.tree_util.keystr(path)
        assert_array(label, array, fix)
        description = f"it to start with the token axes, {token_shape}"
        assert_shape(label, array, (*token_shape, ...), fix, description)


def assert_per_token(name: str, array: Array, token_shape: Shape) -> None:
    fix = "It needs one value per token: slice it like the targets, or broadcast it."
    if name == "mask" and not array.shape:
        fix = "For a pad id, pass `tokens != pad_id`."
    assert_shape(name, array, token_shape, fix)


def check_ids(name: str, ids: Array, fix: str = "Cast it with `.astype('int32')`.") -> Array:
    """Assert an integer dtype, and return int32. Wider values saturate."""
    message = f"`{name}` has dtype {ids.dtype}; expected integers. {fix}"
    chex.assert_type(ids, int, **_format_message(message))
    if (limits := jnp.iinfo(ids.dtype)).max > MAX_ID:
        ids = jnp.clip(ids, max(limits.min, -MAX_ID), MAX_ID)
    return ids.astype(jnp.int32)


def check_targets(targets: Array, token_shape: Shape, column_count: int) -> Array:
    """Assert that `targets` fit logits of shape `(*token_shape, column_count)`; return int32."""
    logits_shape, shape = (*token_shape, column_count), targets.shape
    if shape == logits_shape:
        fix = (
            "If these are one-hot targets, pass `targets.argmax(-1)`. For soft labels, use "
            "`jppl.token_kl(jppl.Probs(targets), logits)`."
        )
    elif shape[:-1] == logits_shape:
        fix = "The arguments look swapped: the order is (logits, targets, mask)."
    elif shape == (2, *token_shape):
        fix = "If this is the pair from `next_token_targets`, unpack it into `targets, mask`."
    elif len(logits_shape) > 2 and shape == (logits_shape[0], *logits_shape[2:]):
        fix = "The logits look like (B, V, T): pass `jnp.moveaxis(logits, 1, -1)`."
    elif len(shape) == len(token_shape) > 0 and abs(shape[-1] - token_shape[-1]) == 1:
        fix = (
            "Only one side looks shifted: do not slice the logits, and use "
            "`targets, mask = jppl.next_token_targets(tokens, mask)`."
        )
    else:
        fix = "Pass one token id for each row of logits, with the vocabulary on their last axis."
    assert_shape("targets", targets, token_shape, f"The logits have shape {logits_shape}. {fix}")
    fix = "If it is the mask, the order is (logits, targets, mask); else use `.astype('int32')`."
    return check_ids("targets", targets, fix)
