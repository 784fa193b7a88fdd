"""Seeded inputs, as a Prediction for jppl and as whole logits for the plain formula."""

import dataclasses
import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Shape = tuple[int, ...]
Arrays = dict[str, Array]
TOP = 64  # The number of ids that a token has in the jobs that take or give several.


class Batch(NamedTuple):
    """What the jobs need for each token."""

    targets: Array
    mask: Array
    ids: Array
    old_log_probs: Array
    advantages: Array


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: Shape, dtype: str, scale: float) -> Array:
    # This is a product of two small draws, since drawing a large array takes longer than timing it.
    first, second = jax.random.split(jax.random.key(seed))
    columns = jax.random.normal(first, (61, shape[-1]))
    mixture = jax.random.normal(second, (*shape[:-1], 61))
    return (scale / 61**0.5 * mixture @ columns).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Problem:
    # "logits", "cast logits" (to float32, by the caller), "Logits", "Probs", "head" or "tied head".
    kind: str
    tokens: Shape
    vocab: int
    dtype: str = "bfloat16"
    hidden_size: int = 0
    share_scored: float = 1
    scattered: bool = True  # Otherwise the unscored tokens start each sequence, as a prompt does.
    options: tuple[str, ...] = ()  # Of "softcap", "bias", "temperature" and "int8".

    def __str__(self) -> str:
        sizes = [*self.tokens, *([self.hidden_size] if self.is_head else []), self.vocab]
        scored = [f"{self.share_scored:.0%} scored"] if self.share_scored < 1 else []
        shape = " x ".join(map(str, sizes))
        return ", ".join([f"{self.kind} {shape}", self.dtype, *self.options, *scored])

    @property
    def is_head(self) -> bool:
        return self.kind.endswith("head")

    @property
    def mask(self) -> np.ndarray:
        place = (np.indices(self.tokens)[-1] + 1) / self.tokens[-1]
        if self.scattered:
            place = np.random.default_rng(0).permutation(place.ravel()).reshape(self.tokens)
        return place > 1 - self.share_scored

    def batch(self) -> Batch:
        rng = np.random.default_rng(0)
        return Batch(
            jnp.asarray(rng.integers(0, self.vocab, self.tokens), "int32"),
            jnp.asarray(self.mask),
            jnp.asarray(rng.integers(0, self.vocab, (*self.tokens, TOP)), "int32"),
            jnp.full(self.tokens, -math.log(self.vocab), "float32"),
            jnp.asarray(rng.normal(size=self.tokens), "float32"),
        )

    def arrays(self, seed: int = 0) -> Arrays:
        """The logits have a standard deviation of 3, so the softmax is peaked as a model's is."""
        arrays = {}
        if "temperature" in self.options:
            arrays["temperature"] = jnp.full(self.tokens[:1], 0.7, "float32")
        if not self.is_head:
            values = normal(seed, (*self.tokens, self.vocab), self.dtype, 3)
            return arrays | {"values": jax.nn.softmax(values) if self.kind == "Probs" else values}
        arrays["hidden"] = normal(seed + 1, (*self.tokens, self.hidden_size), self.dtype, 1)
        shape = (
            (self.vocab, self.hidden_size)
            if self.kind == "tied head"
            else (self.hidden_size, self.vocab)
        )
        arrays["kernel"] = normal(seed + 2, shape, self.dtype, 3 / self.hidden_size**0.5)
        if "int8" in self.options:
            arrays["kernel"] = normal(seed + 2, shape, "int8", 24)
            arrays["kernel_scale"] = jnp.full(self.vocab, 1 / 8 / self.hidden_size**0.5, "float32")
        if "bias" in self.options:
            arrays["bias"] = normal(seed + 3, (self.vocab,), self.dtype, 1)
        return arrays

    def prediction(self, jppl: ModuleType, arrays: Arrays, **options: Any) -> Any:
        options |= {"softcap": 30} if "softcap" in self.options else {}
        if self.kind == "tied head":
            rest = {name: x for name, x in arrays.items() if name not in ("hidden", "kernel")}
            return jppl.Head.tied(arrays["hidden"], arrays["kernel"], **rest, **options)
        if self.kind in ("head", "Logits", "Probs"):
            return getattr(jppl, self.kind.title())(**arrays, **options)
        return arrays["values"].astype("float32" if self.kind == "cast logits" else self.dtype)

    def logits(self, arrays: Arrays, matmul_dtype: str | None = None) -> Array:
        """Whole float32 logits. A head's are first rounded to its dtype, as `h @ w` does."""
        if self.is_head:
            hidden, kernel = arrays["hidden"], arrays["kernel"].astype(self.dtype)
            kernel = kernel.T if self.kind == "tied head" else kernel
            split = jax.typeof(hidden).sharding  # An Explicit mesh must be told the result's.
            z = jnp.dot(
                hidden,
                kernel,
                preferred_element_type=matmul_dtype,
                out_sharding=split if any(split.spec) else None,
            ).astype("float32")
        else:
            z = arrays["values"].astype("float32")
        if "int8" in self.options:
            z *= arrays["kernel_scale"]
        if "bias" in self.options:
            z += arrays["bias"].astype("float32")
        if "softcap" in self.options:
            z = 30 * jnp.tanh(z / 30)
        if "temperature" in self.options:
            z /= jnp.expand_dims(arrays["temperature"], range(1, z.ndim))
        return jnp.log(z) if self.kind == "Probs" else z
