"""A quantised copy of a model, for `jppl divergence --quantize`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jppl import Head
from jppl.models import Model

_BLOCK_SIZE = 32


def quantize_model(model: Model, dtype: str, includes_head: bool) -> Model:
    """The layers' matrices get a scale for each block of inputs, and the head one for each id."""
    layers = model.params["layers"]
    layers = {name: round_blocks(x, dtype) if x.ndim == 3 else x for name, x in layers.items()}
    params = model.params | {"layers": layers}
    if not includes_head:
        return model._replace(params=params)

    def apply(params: Any, tokens: Array, **packing: Array) -> Head:
        integers, scales = params["quantized_head"]
        hidden = model.apply(params, tokens, **packing).hidden
        return Head.tied(hidden, integers, kernel_scale=scales[:, 0])

    head = _quantize(model.params.get("head", model.params["embedding"]), dtype)
    return model._replace(apply=apply, params=params | {"quantized_head": head})


@functools.partial(jax.jit, static_argnames="dtype")
def round_blocks(weights: Array, dtype: str) -> Array:
    """Quantise `(layers, inputs, outputs)` matrices, and convert them back."""
    blocks = weights.reshape(-1, math.gcd(_BLOCK_SIZE, weights.shape[1]), weights.shape[2])
    integers, scales = _quantize(blocks, dtype)
    return (integers.astype("float32") * scales).astype(weights.dtype).reshape(weights.shape)


def _quantize(x: Array, dtype: str) -> tuple[Array, Array]:
    """Symmetric integers, with one scale for each vector along axis 1."""
    x = x.astype("float32")
    scales = jnp.abs(x).max(1, keepdims=True) / jnp.iinfo(dtype).max
    return jnp.round(x / jnp.where(scales > 0, scales, 1)).astype(dtype), scales
