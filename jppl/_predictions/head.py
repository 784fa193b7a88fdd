"""The prediction whose logits are a matmul that is computed in tiles."""

import dataclasses
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jppl import _validation
from jppl._predictions.prediction import Layout, Prediction, get_accumulation_dtype
from jppl._predictions.pytree import STATIC


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Head(Prediction):
    """The logits `hidden @ kernel + bias`, computed a tile at a time and only for scored tokens.

    Every float array gets a gradient.

    Args:
        hidden: `(..., D)` final hidden states.
        kernel: `(D, V)`, as in Flax. For a `(V, D)` matrix, use `Head.tied`.
        bias: `(V,)`, added before `scale`.
        kernel_scale: `(V,)`, which multiplies the columns before the bias is added. With it, the
            kernel may be int8 or int4.
        precision: The matmuls' precision, as in `jnp.dot`. They always accumulate in float32.
        implementation: "xla" for portable XLA; "mosaic_gpu" for the Hopper kernel, or an error
            that names what it does not support; None for the kernel where it applies, else XLA.
        vocab_first: Whether the kernel is `(V, D)`. `Head.tied` sets it.
        scale, softcap, temperature, vocab_size, vocab_axis: As for every `Prediction`.

    >>> head = jppl.Head(jnp.ones((2, 8)), jnp.zeros((8, 50)))
    >>> round(float(jppl.perplexity(head, [3, 4])["perplexity"]))
    50
    """

    hidden: Array
    kernel: Array
    bias: Array | None = None
    _: dataclasses.KW_ONLY
    kernel_scale: Array | None = None
    precision: lax.PrecisionLike = dataclasses.field(default=None, metadata=STATIC)
    implementation: Literal["xla", "mosaic_gpu"] | None = dataclasses.field(
        default=None, metadata=STATIC
    )
    vocab_first: bool = dataclasses.field(default=False, metadata=STATIC)

    _is_custom = False

    @classmethod
    def tied(
        cls, hidden: Array, embedding: Array, bias: Array | None = None, **options: Any
    ) -> Self:
        """The same for a `(V, D)` embedding, with no transposed copy. It is kept as `.kernel`."""
        return cls(hidden, embedding, bias, vocab_first=True, **options)

    def layouts(self) -> dict[str, Layout]:
        return {
            "hidden": Layout(per_token=True),
            "kernel": Layout(vocab=-2 if self.vocab_first else -1),
            "bias": Layout(vocab=-1),
            "kernel_scale": Layout(vocab=-1),
        }

    def project(self) -> Array:
        compute_dtype, dtype = self._get_compute_dtype(), get_accumulation_dtype(self)
        logits = lax.dot_general(
            self.hidden.astype(compute_dtype),
            self.kernel.astype(compute_dtype),
            (((self.hidden.ndim - 1,), (int(self.vocab_first),)), ((), ())),
            precision=self.precision,
            preferred_element_type=dtype,
        )
        if self.kernel_scale is not None:
            logits *= lax.broadcast_to_rank(self.kernel_scale.astype(dtype), logits.ndim)
        if self.bias is not None:
            logits += lax.broadcast_to_rank(self.bias.astype(dtype), logits.ndim)
        return logits

    def pull_back(
        self, cotangent: Array, factor: Array | None, accumulated: bool
    ) -> dict[str, Array]:
        dtype, compute_dtype = get_accumulation_dtype(self), self.cotangent_dtype

        def contract(a: Array, b: Array, axes: tuple[int, int], out_dtype: np.dtype) -> Array:
            dimensions = ((axes[:1], axes[1:]), ((), ()))
            a, b = a.astype(compute_dtype), b.astype(compute_dtype)
            return lax.dot_general(a, b, dimensions, self.precision, out_dtype)

        # Apply `factor` to the (N, D) arrays, to avoid a pass over (N, V).
        row_scale = 1 if factor is None else factor.astype(dtype)
        hidden_axis, hidden = int(self.vocab_first), row_scale * self.hidden.astype(dtype)
        operands = (cotangent, hidden) if self.vocab_first else (hidden, cotangent)
        is_final = not accumulated and self.kernel.dtype == compute_dtype
        kernel_dtype = compute_dtype if is_final and self.kernel_scale is None else dtype
        kernel_grad = contract(*operands, (0, 0), kernel_dtype)
        grads = {"kernel": kernel_grad, "bias": (row_scale * cotangent.astype(dtype)).sum(0)}
        if self.kernel_scale is not None:
            scales = self.kernel_scale.astype(dtype)
            grads["kernel"] = kernel_grad * jnp.expand_dims(scales, hidden_axis)
            grads["kernel_scale"] = (kernel_grad * self.kernel.astype(dtype)).sum(hidden_axis)
            cotangent = cotangent.astype(dtype) * scales[None]
        grads["hidden"] = row_scale * contract(cotangent, self.kernel, (1, 1 - hidden_axis), dtype)
        return grads

    @property
    def cotangent_dtype(self) -> np.dtype:
        # float16 lacks the exponent range for softmax gradients.
        compute_dtype = self._get_compute_dtype()
        return compute_dtype if compute_dtype == jnp.bfloat16 else get_accumulation_dtype(self)

    def check(self) -> None:
        if self.implementation not in (None, "xla", "mosaic_gpu"):
            raise ValueError(
                f"`implementation` is {self.implementation!r}; expected None, 'xla' or "
                "'mosaic_gpu'."
            )
        name, order, transposed = (
            ("embedding", "(V, D)", "Head(hidden, kernel)")
            if self.vocab_first
            else ("kernel", "(D, V)", "Head.tied(hidden, embedding)")
        )
        _validation.assert_floats("hidden", self.hidden)
        _validation.assert_array(name, self.kernel)
        if self.kernel_scale is None or self.kernel.dtype not in (jnp.int8, jnp.int4):
            fix = (
                "An int8 or int4 one needs its columns' scales, as `kernel_scale`. From an "
                "unsigned one, subtract the zero point first."
            )
            _validation.assert_floats(name, self.kernel, fix)
        _validation.assert_shape("hidden", self.hidden, (..., None), "", "a last axis of size D")
        hidden_size, shape = self.hidden.shape[-1], self.kernel.shape
        if len(shape) > 2:
            fix = "If a mapped function returned this `Head`, build it outside the `vmap`."
        elif len(shape) == 2 and shape[not self.vocab_first] == hidden_size:
            fix = f"For the transposed layout, use `{transposed}`."
        else:
            fix = f"The order is (hidden, {name}), where `hidden` is the last layer's input."
        expected = (None, hidden_size) if self.vocab_first else (hidden_size, None)
        description = f"{order} with D = {hidden_size}, the last axis of `hidden`"
        _validation.assert_shape(name, self.kernel, expected, fix, description)
        message = f"`{name}` has shape {shape}; expected no empty axis."
        _validation.assert_equal(0 in shape, False, message)
        for name in ("bias", "kernel_scale"):
            if (array := getattr(self, name)) is not None:
                _validation.assert_floats(name, array)
                fix = "It needs one value per column: broadcast a single one."
                _validation.assert_shape(name, array, (self.width,), fix)

    def _get_compute_dtype(self) -> np.dtype:
        """The narrowest matmul dtype that holds both operands exactly."""
        dtypes = {
            jnp.dtype(jnp.bfloat16) if x.dtype.itemsize == 1 else x.dtype
            for x in (self.hidden, self.kernel)
        }
        return dtypes.pop() if len(dtypes) == 1 else get_accumulation_dtype(self)
