"""The Llama family: Llama, Mistral, Qwen2 and Qwen3."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppl import Head
from jppl.models._attention import attend
from jppl.models._checkpoint import Checkpoint, require_options

_NO_WINDOW = 2**30


def prepare(config: Any) -> Callable[[Checkpoint], tuple[Callable[..., Head], dict[str, Any]]]:
    """Validate `config`, and return the function that builds `(apply, params)` from weights."""
    config.standardize_rope_params()  # As transformers does again when it builds a model.
    require_options(
        vars(config) | config.rope_parameters,
        hidden_act=("silu",),
        rope_type=("default", "linear", "llama3"),
        partial_rotary_factor=(1, None),
        rope_interleaved=(False,),
    )
    size, layer_count = config.hidden_size, config.num_hidden_layers
    head_size = getattr(config, "head_dim", None) or size // config.num_attention_heads
    frequencies = tuple(_compute_frequencies(config.rope_parameters, head_size).tolist())
    apply = functools.partial(_apply, frequencies, _list_windows(config), config.rms_norm_eps)

    def build(checkpoint: Checkpoint) -> tuple[Callable[..., Head], dict[str, Any]]:
        shape, is_tied = (config.vocab_size, size), config.tie_word_embeddings
        layers = checkpoint.read_layers("layers", layer_count, _list_shapes(config, head_size))
        for name in layers:  # Matrices are stored as (outputs, inputs).
            layers[name] = layers[name].mT if layers[name].ndim == 3 else layers[name]
        embeddings = checkpoint.read_embeddings("embed_tokens.weight", shape, is_tied)
        norm = checkpoint.read("norm.weight", (size,))
        return apply, {**embeddings, "layers": layers, "norm": norm}

    return build


def _list_shapes(config: Any, head_size: int) -> dict[str, tuple[int, ...]]:
    """The weights of one layer."""
    size, inner_size, family = config.hidden_size, config.intermediate_size, config.model_type
    q_size, kv_size = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
    qkv = {"q": (q_size, size), "k": (kv_size, size), "v": (kv_size, size)}
    attention = {f"self_attn.{x}_proj": shape for x, shape in (qkv | {"o": (size, q_size)}).items()}
    mlp = {f"mlp.{x}_proj": (inner_size, size) for x in ("gate", "up")}
    mlp["mlp.down_proj"] = size, inner_size
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (size,))
    if family == "qwen3":
        norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (head_size,))
    biased = [f"self_attn.{x}_proj" for x in qkv] if family == "qwen2" else []
    if family in ("llama", "qwen3") and config.attention_bias:
        biased += attention
    if family == "llama" and config.mlp_bias:
        biased += mlp
    weights: dict[str, tuple[int, ...]] = {**attention, **mlp, **norms}
    biases = {f"{name}.bias": weights[name][:1] for name in biased}
    return {f"{name}.weight": shape for name, shape in weights.items()} | biases


def _list_windows(config: Any) -> tuple[int, ...]:
    """Each layer's sliding window."""
    is_sliding = [config.model_type == "mistral"] * config.num_hidden_layers
    if config.model_type.startswith("qwen"):
        for layer_type in config.layer_types:
            supported = "full_attention", "sliding_attention"
            require_options({"layer_types": layer_type}, layer_types=supported)
        is_sliding = [layer_type == "sliding_attention" for layer_type in config.layer_types]
    return tuple((sliding and config.sliding_window) or _NO_WINDOW for sliding in is_sliding)


def _compute_frequencies(rope: dict[str, Any], head_size: int) -> np.ndarray:
    """Radians per position, for each pair of a head's features."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] != "llama3":
        return frequencies / (rope["factor"] if rope["rope_type"] == "linear" else 1)
    # Low frequencies are divided by `factor`, high ones are kept, and the rest are interpolated.
    periods = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    bounds = rope["low_freq_factor"], rope["high_freq_factor"]
    return frequencies * np.interp(periods, bounds, (1 / rope["factor"], 1))


def _apply(
    frequencies: tuple[float, ...],
    windows: tuple[int, ...],
    epsilon: float,
    params: dict[str, Any],
    tokens: Array,
    positions: Array | None = None,
    segment_ids: Array | None = None,
) -> Head:
    (batch, length), head_size = tokens.shape, 2 * len(frequencies)
    positions = jnp.arange(length)[None] if positions is None else positions
    angles = positions[..., None, None].astype("float32") * np.array([[[frequencies]]], "float32")
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(x: Array, scale: float = 1.0) -> Array:
        first, second = jnp.split(x.astype("float32") * scale, 2, -1)
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
        return rotated.astype(x.dtype)

    def normalize(x: Array, weight: Array) -> Array:
        x32 = x.astype("float32")
        normal = x32 * jax.lax.rsqrt((x32 * x32).mean(-1, keepdims=True) + epsilon)
        return normal.astype(x.dtype) * jnp.broadcast_to(weight, x.shape)

    def run_layer(x: Array, layer: tuple[dict[str, Array], Array]) -> tuple[Array, None]:
        p, window = layer

        def project(name: str, x: Array) -> Array:
            y = x @ p[f"{name}_proj.weight"]
            return y + p[f"{name}_proj.bias"][None] if f"{name}_proj.bias" in p else y

        y = normalize(x, p["input_layernorm.weight"])
        q, k, v = (
            project(f"self_attn.{n}", y).reshape(batch, length, -1, head_size) for n in "qkv"
        )
        if "self_attn.q_norm.weight" in p:
            q = normalize(q, p["self_attn.q_norm.weight"])
            k = normalize(k, p["self_attn.k_norm.weight"])
        attended = attend(rotate(q, head_size**-0.5), rotate(k), v, segment_ids, window)
        x += project("self_attn.o", attended.reshape(len(x), -1))
        y = normalize(x, p["post_attention_layernorm.weight"])
        inner = jax.nn.silu(project("mlp.gate", y)) * project("mlp.up", y)
        return x + project("mlp.down", inner), None

    layers = params["layers"], jnp.array(windows, "int32")
    x, _ = jax.lax.scan(run_layer, params["embedding"][tokens.reshape(-1)], layers)
    hidden = normalize(x, params["norm"]).reshape(batch, length, -1)
    return Head.tied(hidden, params.get("head", params["embedding"]))
