"""Turns the arguments of a public function into a validated `Config` and `Inputs`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import PyTreeDef

from jppl import _sharding, _validation
from jppl._backends.interface import Config, Inputs
from jppl._backends.selection import backend_override
from jppl._engine import masking
from jppl._predictions import (
    Layout,
    LogitsLike,
    Prediction,
    convert_prediction,
    get_accumulation_dtype,
)
from jppl._predictions.prediction import get_vocab_size, make_transform, validate_prediction
from jppl._predictions.separability import check_separable
from jppl._stats.log_probs import PADDING_ID, LogProbs
from jppl._stats.statistic import Access, PredictionIndex, Statistic
from jppl._stats.user_function import UserFunction
from jppl._validation.error_codes import ErrorCode
from jppl._validation.varying import cast_to_varying, get_varying_axes


def collect_inputs(
    logits: LogitsLike, targets: Any, mask: Any, stats: Any
) -> tuple[Inputs, PyTreeDef]:
    """The inputs, and the structure of `stats`.

    Call it before `jit`, which would hide that two predictions hold the same arrays.
    """
    statistics, structure = jax.tree.flatten(stats, lambda x: isinstance(x, Statistic))
    for statistic in statistics or [stats]:
        if not isinstance(statistic, Statistic):
            fix = f" Call it: `{statistic.__name__}()`." if isinstance(statistic, type) else ""
            raise ValueError(
                f"`stats` has {statistic!r}; expected a statistic from `jppl.stats`, or a tuple or "
                f"dict of them.{fix}"
            )
    predictions = [convert_prediction(logits)]

    def replace_prediction(node: Any) -> Any:
        if not isinstance(node, Prediction):
            return node
        identity, *known = (jax.tree.flatten(jax.tree.map(id, x)) for x in (node, *predictions))
        if identity not in known:
            predictions.append(node)
        return PredictionIndex([*known, identity].index(identity))

    statistics = jax.tree.map(
        replace_prediction, statistics, is_leaf=lambda x: isinstance(x, Prediction)
    )
    targets = _validation.convert_ids("targets", targets)
    mask = _validation.convert_ids("mask", mask)
    return Inputs(tuple(predictions), dict(enumerate(statistics)), targets, mask), structure


def prepare_call(inputs: Inputs, ignore_index: int | None) -> tuple[Config, Inputs]:
    """Validate, mask and reshard. Call it inside `jit`, with the inputs' mesh current."""
    predictions, statistics, loss = inputs.predictions, inputs.statistics, inputs.loss
    targets, has_mask = _check_shapes(inputs), inputs.mask is not None
    shape, width = predictions[0].token_shape, min(x.width for x in predictions)
    full_row = (type(x).__name__ for x in statistics.values() if x.access is Access.FULL_ROW)
    placement = _sharding.choose_placement(predictions, targets, inputs.mask, next(full_row, None))
    shard_count = placement.outer_shard_count
    vocab_size, *other_sizes = (get_vocab_size(x, shard_count) for x in predictions)
    for size in other_sizes:
        message = f"`logits` has a vocabulary of {vocab_size}, and the reference has one of {size}."
        _validation.assert_equal(
            size, vocab_size, f"{message} If one is padded, give it a `vocab_size`."
        )

    # Every array with the token axes gets one sharding, and one type under `shard_map`.
    varying_axes = get_varying_axes(inputs) - set(placement.outer_vocab_axes)

    def reshard(tree: Any) -> Any:
        def reshard_array(x: Any) -> Any:
            if isinstance(x, UserFunction) or x.shape[: len(shape)] != shape:
                return x
            return cast_to_varying(placement.reshard(x), varying_axes)

        return jax.tree.map(reshard_array, tree, is_leaf=lambda x: isinstance(x, UserFunction))

    mask, targets, statistics, loss = reshard((inputs.mask, targets, statistics, loss))
    mask, error_codes = reshard(masking.find_scored(shape, mask, targets, ignore_index))
    if targets is not None:
        is_outside = (targets < 0) | (targets >= vocab_size)
        error_codes = masking.flag_errors(error_codes, mask & is_outside, ErrorCode.TARGET)
        targets = jnp.where(is_outside, 0, targets)
    dtype, transforms = get_accumulation_dtype(predictions), []
    for prediction in predictions:
        transform, is_invalid = make_transform(prediction, mask, dtype, reshard)
        transforms.append(transform)
        if is_invalid is not None:
            error_codes = masking.flag_errors(error_codes, mask & is_invalid, ErrorCode.SCALE)
    needs_targets = any(x.needs_targets for x in statistics.values())
    statistics = {i: x.prepare(targets, shape, vocab_size) for i, x in statistics.items()}
    for statistic in statistics.values():
        if isinstance(statistic, LogProbs):
            is_outside = ((statistic.ids < PADDING_ID) | (statistic.ids >= vocab_size)).any(-1)
            error_codes = masking.flag_errors(error_codes, mask & is_outside, ErrorCode.IDS)

    def prepare_array(layout: Layout, x: Array) -> Array:
        # A kernel keeps its own sharding up to the pass, so that its gradient can get the same.
        return placement.reshard(x, layout) if layout.per_token else x

    statistics = jax.tree.map(
        lambda x: x if isinstance(x, UserFunction) else masking.mask_unscored(x, mask),
        statistics,
        is_leaf=lambda x: isinstance(x, UserFunction),
    )
    inputs = Inputs(
        tuple(x._replace(scale=None, temperature=None, _number_fields=()) for x in predictions),
        statistics,
        targets if needs_targets else None,
        mask,
        loss,
        tuple(transforms),
        error_codes,
        lax.axis_index(placement.outer_vocab_axes) * width if placement.outer_vocab_axes else None,
    )
    config = Config(
        placement,
        vocab_size,
        dtype,
        has_padding=vocab_size < width * shard_count,
        has_mask=has_mask,
        is_materialized=all(x._is_materialized for x in predictions),
        active=tuple(i for i, x in statistics.items() if x.differentiable),
        backend=backend_override.value,
    )
    return config, inputs.map_arrays(prepare_array) if placement.mesh.explicit_axes else inputs


def _check_shapes(inputs: Inputs) -> Array | None:
    """Returns the targets as int32."""
    for prediction in inputs.predictions:
        validate_prediction(prediction)
        if prediction._is_custom:
            check_separable(prediction)
    shape, width = inputs.predictions[0].token_shape, min(x.width for x in inputs.predictions)
    for reference in inputs.predictions[1:]:
        message = f"`logits` has token axes {shape}, and the reference has {reference.token_shape}."
        _validation.assert_equal(reference.token_shape, shape, message)
    targets = inputs.targets
    if targets is not None:
        targets = _validation.check_targets(targets, shape, width)
    elif names := [type(x).__name__ for x in inputs.statistics.values() if x.needs_targets]:
        raise ValueError(f"`targets` is None, but `{names[0]}` needs them.")
    weights = None if inputs.loss is None else inputs.loss.weights
    for name, array in (("mask", inputs.mask), ("weights", weights)):
        if array is not None:
            _validation.assert_per_token(name, array, shape)
    return targets
