"""GPT-2."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jppl import Head
from jppl.models._attention import attend
from jppl.models._checkpoint import Checkpoint, require_options


def prepare(config: Any) -> Callable[[Checkpoint], tuple[Callable[..., Head], dict[str, Any]]]:
    """Validate `config`, and return the function that builds `(apply, params)` from weights."""
    require_options(
        vars(config),
        activation_function=("gelu_new", "gelu_pytorch_tanh"),
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
        add_cross_attention=(False,),
    )
    size, inner_size = config.n_embd, config.n_inner or 4 * config.n_embd
    if size % config.n_head:
        raise ValueError(f"`n_embd` is {size}, which `n_head` = {config.n_head} does not divide.")
    weights: dict[str, tuple[int, ...]] = {
        "ln_1": (size,),
        "attn.c_attn": (size, 3 * size),
        "attn.c_proj": (size, size),
        "ln_2": (size,),
        "mlp.c_fc": (size, inner_size),
        "mlp.c_proj": (inner_size, size),
    }
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in weights.items()}

    def build(checkpoint: Checkpoint) -> tuple[Callable[..., Head], dict[str, Any]]:
        is_tied = config.tie_word_embeddings
        params = {
            **checkpoint.read_embeddings("wte.weight", (config.vocab_size, size), is_tied),
            **{name: checkpoint.read(name, (size,)) for name in ("ln_f.weight", "ln_f.bias")},
            "positions": checkpoint.read("wpe.weight", (config.n_positions, size)),
            "layers": checkpoint.read_layers("h", config.n_layer, shapes),
        }
        return functools.partial(_apply, config.n_head, config.layer_norm_epsilon), params

    return build


def _apply(
    head_count: int,
    epsilon: float,
    params: dict[str, Any],
    tokens: Array,
    positions: Array | None = None,
    segment_ids: Array | None = None,
) -> Head:
    batch, length = tokens.shape
    positions = jnp.arange(length)[None] if positions is None else positions
    # A position past the table gives NaN, where plain indexing would reuse the last row.
    x = params["embedding"][tokens] + jnp.take(params["positions"], positions, axis=0)

    def normalize(p: dict[str, Array], name: str, x: Array) -> Array:
        x32 = x.astype("float32")
        normal = jax.nn.standardize(x32, variance=x32.var(-1, keepdims=True), epsilon=epsilon)
        return normal.astype(x.dtype) * p[f"{name}.weight"][None] + p[f"{name}.bias"][None]

    def project(p: dict[str, Array], name: str, x: Array) -> Array:
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"][None]

    def run_layer(x: Array, p: dict[str, Array]) -> tuple[Array, None]:
        qkv = project(p, "attn.c_attn", normalize(p, "ln_1", x))
        q, k, v = jnp.unstack(qkv.reshape(batch, length, 3, head_count, -1), axis=2)
        attended = attend(q * q.shape[-1] ** -0.5, k, v, segment_ids)
        x += project(p, "attn.c_proj", attended.reshape(x.shape))
        inner = jax.nn.gelu(project(p, "mlp.c_fc", normalize(p, "ln_2", x)))
        return x + project(p, "mlp.c_proj", inner), None

    x, _ = jax.lax.scan(run_layer, x.reshape(batch * length, -1), params["layers"])
    hidden = normalize(params, "ln_f", x).reshape(batch, length, -1)
    return Head.tied(hidden, params.get("head", params["embedding"]))
