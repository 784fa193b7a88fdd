"""Means and totals of the NLL."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jppl import _sharding, _tally, _validation
from jppl._backends.interface import Inputs
from jppl._engine.call import collect_inputs, prepare_call
from jppl._engine.derivatives import compute_statistics
from jppl._engine.masking import IGNORE_INDEX
from jppl._predictions import LogitsLike
from jppl._stats.nll import NLL
from jppl._tally import Tally
from jppl._validation import ArrayInput


def perplexity(
    logits: LogitsLike,
    targets: ArrayInput,
    mask: ArrayInput | None = None,
    *,
    ignore_index: int | None = IGNORE_INDEX,
) -> dict[str, Array]:
    """`token_nll`, its mean over all scored tokens (`mean_nll`), and `exp` of that (`perplexity`).

    The arguments are those of `token_nll`. To combine batches, use `tally`.

    >>> round(float(jppl.perplexity(jnp.zeros((3, 5)), [0, 1, 2])["perplexity"]), 4)
    5.0
    """
    inputs, _ = collect_inputs(logits, targets, mask, NLL())
    ignore_index = _validation.check_integer("ignore_index", ignore_index, optional=True)
    return _compute_perplexity(inputs, ignore_index, by_sequence=False)


def sequence_perplexity(
    logits: LogitsLike,
    targets: ArrayInput,
    mask: ArrayInput | None = None,
    *,
    ignore_index: int | None = IGNORE_INDEX,
) -> dict[str, Array]:
    """As `perplexity`, with one mean and one perplexity for each sequence (the last token axis).

    >>> jppl.sequence_perplexity(jnp.zeros((2, 3, 5)), jnp.ones((2, 3), int))["perplexity"].shape
    (2,)
    """
    inputs, _ = collect_inputs(logits, targets, mask, NLL())
    ignore_index = _validation.check_integer("ignore_index", ignore_index, optional=True)
    return _compute_perplexity(inputs, ignore_index, by_sequence=True)


@functools.partial(jax.jit, static_argnames=("ignore_index", "by_sequence"))
def _compute_perplexity(
    inputs: Inputs, ignore_index: int | None, by_sequence: bool
) -> dict[str, Array]:
    def compute_metrics(nll: Array, mask: Array) -> dict[str, Array]:
        mean = _tally.compute_mean(nll.sum(), mask.sum().astype(nll.dtype))
        return {"token_nll": nll, "mean_nll": mean, "perplexity": jnp.exp(mean)}

    with _sharding.use_mesh_of(inputs):
        config, inputs = prepare_call(inputs, ignore_index)
        if by_sequence:
            _validation.assert_shape("targets", inputs.targets, (..., None), "", "(..., T)")
            for _ in inputs.mask.shape[:-1]:
                compute_metrics = jax.vmap(compute_metrics)
        return compute_metrics(compute_statistics(config, inputs)[0][0], inputs.mask)


def tally(
    logits: LogitsLike,
    targets: ArrayInput,
    mask: ArrayInput | None = None,
    *,
    token_bytes: ArrayInput | None = None,
    groups: ArrayInput | None = None,
    num_groups: int | None = None,
    ignore_index: int | None = IGNORE_INDEX,
) -> Tally:
    """A batch's sums, to add to those of other batches.

    Args:
        logits, targets, mask, ignore_index: As for `token_nll`.
        token_bytes: `(V,)`, each token's length in bytes. Tokens of 0 bytes stay out of both
            sums of `bits_per_byte`.
        groups: An id in `[0, num_groups)` for each token, or for each sequence.
        num_groups: The length of the result's one axis.

    >>> jppl.tally(jnp.zeros((3, 4)), [0, 1, 2], groups=[0, 0, 1], num_groups=2)
    Tally(tokens=[2, 1], mean_nll=[1.38629, 1.38629], perplexity=[4, 4])
    """
    return _compute_tally(
        collect_inputs(logits, targets, mask, NLL())[0],
        _validation.convert_ids("token_bytes", token_bytes),
        *_tally.check_groups(groups, num_groups),
        _validation.check_integer("ignore_index", ignore_index, optional=True),
    )


@functools.partial(jax.jit, static_argnames=("num_groups", "ignore_index"))
def _compute_tally(
    inputs: Inputs,
    token_bytes: Array | None,
    groups: Array | None,
    num_groups: int | None,
    ignore_index: int | None,
) -> Tally:
    with _sharding.use_mesh_of((inputs, token_bytes, groups)):
        config, inputs = prepare_call(inputs, ignore_index)
        byte_counts = None
        if token_bytes is not None:
            token_bytes = _validation.check_ids("token_bytes", token_bytes)
            column_count = inputs.predictions[0].width * config.placement.outer_shard_count
            if token_bytes.shape != (column_count,):
                fix = "It is a table of the whole vocabulary, indexed by target."
                _validation.assert_shape("token_bytes", token_bytes, (config.vocab_size,), fix)
            byte_counts = _sharding.look_up(token_bytes, inputs.targets)
        values, error_codes = compute_statistics(config, inputs)
        return Tally(
            *_tally.sum_batch(values[0], inputs.mask, error_codes, groups, num_groups, byte_counts)
        )
