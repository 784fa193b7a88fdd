"""Causal attention in blocks, whose memory is linear in the row length."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_CPU_BLOCK_SIZE, _ACCELERATOR_BLOCK_SIZE = 128, 512


def attend(
    q: Array, k: Array, v: Array, segment_ids: Array | None, window: Array | int | None = None
) -> Array:
    """From `(B, T, H, E)` queries and `(B, T, K, E)` keys and values, to `(B, T, H * E)`.

    Each run of `H / K` query heads shares one key head. A token sees only its own segment, and the
    last `window` positions. The queries must already be scaled.

    With `segment_ids`, only the pairs of blocks that interact are visited, so the cost follows the
    documents' lengths and not the row's. That loop has no reverse-mode derivative.
    """
    batch, length, head_count, head_size = q.shape
    is_cpu = jax.default_backend() == "cpu"
    size = min(length, _CPU_BLOCK_SIZE if is_cpu else _ACCELERATOR_BLOCK_SIZE)
    block_count = -(-length // size)

    def split_blocks(x: Array) -> Array:
        """From `(B, T, ...)` to `(blocks, B, size, ...)`."""
        padding = [(0, 0), (0, block_count * size - length)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x, padding).reshape(batch, block_count, size, *x.shape[2:]).swapaxes(0, 1)

    columns = lax.broadcasted_iota("int32", (batch, length), 1)
    first_visible = jnp.zeros_like(columns) if window is None else columns - window + 1
    if segment_ids is not None:
        # Padding, which is segment 0, sees only itself.
        is_start = (segment_ids != jnp.roll(segment_ids, 1, 1)) | (segment_ids == 0)
        first_visible = jnp.maximum(first_visible, lax.cummax(jnp.where(is_start, columns, 0), 1))
    spans = split_blocks(columns - first_visible)  # How many earlier tokens each query sees.
    pairs, pair_count = jnp.array(np.tril_indices(block_count)).T, None
    if segment_ids is not None:
        reach = (spans - jnp.arange(size, dtype="int32")[None, None]).max((1, 2))
        is_needed = (pairs[:, 0] - pairs[:, 1] - 1) * size < reach[pairs[:, 0]]
        pairs, pair_count = pairs[jnp.argsort(~is_needed)], is_needed.sum()

    q = split_blocks(q.reshape(batch, length, k.shape[2], -1, head_size)).transpose(
        0, 1, 3, 4, 2, 5
    )
    k, v = (split_blocks(x).swapaxes(2, 3) for x in (k, v))
    offsets = jnp.arange(size)[:, None] - jnp.arange(size)[None]

    def add_block(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        """One step of the online softmax, for query block `i` and key block `j`."""
        i, j = pairs[step]
        old_max, sum_exp, output = (x[i] for x in state)
        distance = (offsets + (i - j) * size)[None]
        is_visible = (distance >= 0) & (distance <= spans[i][:, :, None])
        scores = jnp.einsum("bkgqe,bkte->bkgqt", q[i], k[j], preferred_element_type="float32")
        scores += jnp.where(is_visible, 0, -np.inf).astype("float32")[:, None, None]
        new_max = jnp.maximum(old_max, scores.max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_max), jnp.exp(old_max - new_max)
        update = jnp.einsum(
            "bkgqt,bkte->bkgqe", weights.astype(v.dtype), v[j], preferred_element_type="float32"
        )
        new = new_max, rescale * sum_exp + weights.sum(-1, keepdims=True), rescale * output + update
        return tuple(x.at[i].set(y) for x, y in zip(state, new, strict=True))

    zeros = jnp.zeros_like(q, "float32")
    state: tuple[Array, ...] = zeros[..., :1] + jnp.finfo("float32").min, zeros[..., :1], zeros
    _, sum_exp, output = lax.fori_loop(
        0, len(pairs) if pair_count is None else pair_count, add_block, state
    )
    output = (output / sum_exp).astype(v.dtype).transpose(1, 0, 4, 2, 3, 5)
    return output.reshape(batch, -1, head_count * head_size)[:, :length]
