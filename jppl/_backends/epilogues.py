"""What the Hopper kernel computes from each tile of a matmul, while it is still in registers."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jppl._backends import saved_exp
from jppl._backends.interface import Config, Inputs
from jppl._backends.reduction import has_access, reduce_tiles
from jppl._predictions import broadcast_rows
from jppl._stats import softmax
from jppl._stats.statistic import MAIN, Access
from jppl._stats.tile import Columns, Ops

_SERIES_LIMIT = 0.5
# (tanh(x) / x - 1) / x**2 as a polynomial in x**2, highest power first.
_NODES = np.sqrt((np.polynomial.chebyshev.chebpts1(4) + 1) / 2) * _SERIES_LIMIT
_COEFFICIENTS = np.polyfit(_NODES**2, (np.tanh(_NODES) / _NODES - 1) / _NODES**2, 3).tolist()


class KernelOps(Ops):
    stop_gradient = staticmethod(lambda x: x)  # It has no lowering, and a kernel no derivative.

    def tanh(self, x: Array) -> Array:  # type: ignore[override]
        """Accurate to a few float32 roundings. The hardware's has only 11 bits."""
        square = x * x
        series: Any = _COEFFICIENTS[0]
        for coefficient in _COEFFICIENTS[1:]:
            series = series * square + coefficient
        from_exp = 1 - 2 / (jnp.exp2(x * (2 / math.log(2))) + 1)  # This cancels near 0.
        return jnp.where(square < _SERIES_LIMIT**2, x + x * square * series, from_exp)


def reduce_logits(
    config: Config,
    inputs: Inputs,
    saves_logits: bool,
    product: Array,
    target_offsets: Array,
    row_operands: Any,
    bias: Array | None,
) -> tuple[Any, Array | None]:
    """The tile's partials, and its raw logits or its `E` if either is stored.

    Only the static fields of `inputs` are read. Column ids count from each row's target.
    """
    transforms, limit, saved_shift = row_operands
    inputs = inputs._replace(transforms=transforms)
    raw_logits = product
    if bias is not None:
        raw_logits += lax.broadcast_in_dim(bias, product.shape, [1])
    targets = None if inputs.targets is None else 0
    limit = None if limit is None else broadcast_rows(limit, product)
    columns = Columns(target_offsets, targets, config.vocab_size, config.dtype, limit=limit)
    partials, tiles = reduce_tiles(inputs, [raw_logits], columns, KernelOps(), streaming_only=True)
    tile, stored = tiles[MAIN], raw_logits if saves_logits else None
    if saved_shift is not None:  # Move `E` from the tile's maximum to the shift of the whole row.
        _, rescaling = softmax.rescale_partials(
            tile.partials, saved_shift, tile.transform, tile.ops
        )
        exp_logits = saved_exp.select_saved_exp(config, inputs, tile)
        stored = (exp_logits * broadcast_rows(rescaling.factor, product)).astype(jnp.bfloat16)
    return (partials, tile.max_raw_logit if has_access(inputs, Access.TOP_K) else None), stored


def scale_rows(product: Array, _: Array, row_scale: Array, __: None) -> tuple[None, Array]:
    """A row whose scale is 0 is 0, even if its product is NaN."""
    scale = broadcast_rows(row_scale, product)
    return None, jnp.where(scale == 0, 0, product * scale).astype(jnp.bfloat16)
