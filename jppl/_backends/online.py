"""Finds each row's maximum and sums in one read, on an accelerator.

A variadic reduction can merge `(maximum, sum)` pairs, but each merge costs exponentials. So several
slices of the row are first reduced elementwise at their common maximum, and only those partials
enter the reduction. XLA compiles it all to one kernel, after a caller's cast too. An estimated
shift would need control flow for overflows, whose operands XLA stores.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._backends.columns import slice_rows
from jppl._backends.elementary import LOGIT_OPS, LogitOps
from jppl._backends.interface import Inputs, Partials
from jppl._backends.reduction import (
    combine_partials,
    get_transforms,
    reduce_tiles,
    rescale_partials,
)
from jppl._predictions import broadcast_rows
from jppl._stats.softmax import SoftmaxPartials, compute_shift
from jppl._stats.tile import Columns


class _ElementwiseOps(LogitOps):
    """Treats each column as a tile of its own."""

    def sum(self, terms: Array) -> Array:
        return terms

    max = sum

    def select_target(self, *_: Any) -> Any:
        return None


def reduce_online(
    inputs: Inputs,
    raw_logits: Sequence[Array],
    columns: Columns,
    slice_count: int,
    packs_pairs: bool,
) -> Partials:
    partials = _reduce_slices(inputs, raw_logits, columns, slice_count)
    partials = _merge_columns(inputs, partials, _reduce_packed if packs_pairs else lax.reduce)
    # This adds the gathers, and `TopK`. XLA drops the reductions that are known already.
    shifts = {key: x.shift for key, x in partials.softmaxes.items()}
    others, _ = reduce_tiles(inputs, raw_logits, columns, LOGIT_OPS, shifts)
    softmaxes = {
        key: x._replace(raw_target_logit=others.softmaxes[key].raw_target_logit)
        for key, x in partials.softmaxes.items()
    }
    streamed = {i: x for i, x in partials.statistics.items() if x is not None}
    return Partials(softmaxes, others.statistics | streamed)


def _reduce_slices(
    inputs: Inputs, raw_logits: Sequence[Array], columns: Columns, slice_count: int
) -> Partials:
    """Partials of shape `(*tokens, slice size)`, each of which covers one column of every slice."""
    ops, (size, column_slices) = _ElementwiseOps(), slice_rows(columns, slice_count)
    slices = [([x[..., i : i + size] for x in raw_logits], each) for i, each in column_slices]
    shifts, dtype = {}, columns.dtype
    for key, transform in get_transforms(inputs).items():
        masked = (each.mask(x[key.prediction_index].astype(dtype), -math.inf) for x, each in slices)
        shifts[key] = compute_shift(functools.reduce(lax.max, masked), transform, ops)

    @jax.jit  # One trace serves every slice.
    def reduce_slice(raw_logits: list[Array], targets: Any, first: Any, limit: Any) -> Partials:
        relative = slices[0][1]._replace(targets=targets, first=first, limit=limit)
        return reduce_tiles(inputs, raw_logits, relative, ops, shifts, streaming_only=True)[0]

    partials = (reduce_slice(x, each.targets, each.first, each.limit) for x, each in slices)
    return functools.reduce(functools.partial(combine_partials, inputs), partials)


def _merge_columns(inputs: Inputs, partials: Partials, reduce: Callable[..., Any]) -> Partials:
    """Merge partials along their last axis, in one variadic reduction."""

    def merge_pair(first: Any, second: Any) -> Any:
        transforms = jax.tree.map(lax.max, first[1], second[1])
        scalars = inputs._replace(transforms=transforms)
        shifts = {
            key: lax.max(x.shift, second[0].softmaxes[key].shift)
            for key, x in first[0].softmaxes.items()
        }
        rescaled = (rescale_partials(scalars, x[0], shifts, LOGIT_OPS) for x in (first, second))
        return combine_partials(inputs, *rescaled), transforms

    like = jax.tree.leaves(partials)[0]
    zero, lowest = (jnp.array(x, like.dtype) for x in (0, jnp.finfo(like.dtype).min))
    identity = Partials(
        dict.fromkeys(partials.softmaxes, SoftmaxPartials(lowest, zero, None)),
        {
            i: jax.tree.map(
                lambda _, x=x: zero - math.inf if x.combine is jnp.maximum else zero,
                partials.statistics[i],
            )
            for i, x in inputs.statistics.items()
        },
    )
    # A reducer cannot close over an array, so per-token scales are operands too.
    transforms = jax.tree.map(
        lambda x: jnp.zeros_like(like) + broadcast_rows(x, like), inputs.transforms
    )
    initial = identity, jax.tree.map(lambda _: zero, transforms)
    return reduce((partials, transforms), initial, merge_pair, [like.ndim - 1])[0]


def _reduce_packed(operands: Any, initial: Any, merge: Callable[..., Any], axes: list[int]) -> Any:
    """`lax.reduce`, with the operands packed in pairs as complex numbers.

    XLA:GPU's cost model counts a term once for each operand that uses it, and with many operands
    would store the shifts and read the logits twice.
    """

    def pack(tree: Any) -> list[Array]:
        pairs = itertools.batched(jax.tree.leaves(tree), 2)
        return [lax.complex(*pair) if len(pair) == 2 else pair[0] for pair in pairs]

    def unpack(packed: list[Array]) -> Any:
        pairs = ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,) for x in packed)
        return jax.tree.unflatten(jax.tree.structure(operands), itertools.chain(*pairs))

    def merge_packed(first: Any, second: Any) -> Any:
        return pack(merge(unpack(first[0]), unpack(second[0]))), first[1] + second[1]

    # XLA would partition a single operand as an all-reduce, which cannot apply `merge`. So zeros
    # are summed beside it, and their total is used, or XLA would drop them.
    zeros, zero = (jnp.zeros_like(jax.tree.leaves(x)[0]) for x in (operands, initial))
    merged, total = lax.reduce((pack(operands), zeros), (pack(initial), zero), merge_packed, axes)
    return jax.tree.map(lambda x: x + total, unpack(merged))
