"""The interface between a description of logits and the back ends."""

import abc
import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jppl import _validation
from jppl._predictions.pytree import STATIC, Pytree
from jppl._predictions.transform import LogitTransform, make_ratio
from jppl._validation.error_codes import ErrorCode

AxisNames = str | tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one array of a `Prediction` relates to the tokens and to the vocabulary.

    Args:
        per_token: Whether every axis but the last is a token axis.
        vocab: The axis that has one entry for each column, counted from the end; or None.
    """

    per_token: bool = False
    vocab: int | None = None

    def __post_init__(self) -> None:
        if self.vocab is not None and not (self.vocab == -1 if self.per_token else self.vocab < 0):
            raise ValueError(
                f"`vocab` is {self.vocab}; count the axis from the end, so that the last is -1."
            )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Prediction(Pytree, abc.ABC):
    """The base of `Logits`, `Head`, `Probs` and custom predictions.

    A prediction is a frozen dataclass of arrays that defines `layouts` and `project`. jppl slices
    those arrays to some tokens and some columns, and calls `project` on the result. Tiling,
    masking, sharding and derivatives follow from that. A field that is not an array needs
    `dataclasses.field(metadata={"static": True})`.

    Every prediction takes these keywords, which apply in this order to the result of `project`.

    Args:
        scale: Multiplies the logits: a positive number, or a scalar array, which gets a gradient.
        softcap: Applies `softcap * tanh(z / softcap)`. Infinite logits stay infinite.
        temperature: Divides the logits, as a sampler does: a positive number, or an array that is
            a scalar or has the first few token axes, which gets a gradient.
        vocab_size: Columns from this one on are padding, and are dropped.
        vocab_axis: The mesh axis, or axes, over which the columns are split.
    """

    scale: ArrayLike | None = None
    softcap: float | None = dataclasses.field(default=None, metadata=STATIC)
    temperature: ArrayLike | None = None
    vocab_size: int | None = dataclasses.field(default=None, metadata=STATIC)
    vocab_axis: AxisNames | None = dataclasses.field(default=None, metadata=STATIC)

    _is_materialized: ClassVar[bool] = False  # Whether `project` returns an existing array.
    _is_custom: ClassVar[bool] = True  # Whether a user wrote `project`.
    _error_code: ClassVar[ErrorCode] = ErrorCode.LOGITS

    def __init_subclass__(cls) -> None:
        """What a base class states about its `project` does not hold for an override."""
        super().__init_subclass__()
        owner = next(base for base in cls.__mro__ if "project" in vars(base))
        valid_classes = cls.__mro__[: cls.__mro__.index(owner) + 1]
        for name in ("pull_back", "_is_materialized", "_is_custom"):
            if not any(name in vars(base) for base in valid_classes):
                setattr(cls, name, vars(Prediction)[name])

    @abc.abstractmethod
    def layouts(self) -> dict[str, Layout]:
        """The `Layout` of each array, by its field's name."""

    @abc.abstractmethod
    def project(self) -> Array:
        """The `(..., V)` logits before `scale`, preferably in float32. It is called on tiles."""

    def check(self) -> None:
        """Assert the arrays' shapes and dtypes. It is called once, on the unsliced arrays."""
        for name, (layout, array) in self.arrays().items():
            _validation.assert_array(name, array)
            if layout.per_token:
                expected = (*self.token_shape, *array.shape[-1:])
                _validation.assert_shape(name, array, expected, "Its layout has `per_token`.")
            if layout.vocab is not None:
                pattern = (..., self.width, *[None] * (-1 - layout.vocab))
                description = f"one entry for each column, {self.width}, on axis {layout.vocab}"
                _validation.assert_shape(name, array, pattern, "", description)

    def pull_back(
        self, cotangent: Array, factor: Array | None, accumulated: bool
    ) -> dict[str, Array]:
        """The arrays' gradients, if that of `project()` is `factor * cotangent`. Optional.

        `cotangent` is `(tokens, V)`, in `cotangent_dtype`, and `factor` is `(tokens, 1)`, or None
        for 1. Gradients that will be `accumulated` are best in float32. By default, and in a
        subclass that overrides `project` alone, JAX differentiates `project`.
        """
        arrays = {name: _widen_exponent(x) for name, (_, x) in self.arrays().items()}
        logits, vjp_fn = jax.vjp(lambda arrays: self._replace(**arrays).project(), arrays)
        if factor is not None:
            cotangent = factor * cotangent.astype(factor.dtype)
        return vjp_fn(cotangent.astype(logits.dtype))[0]

    @property
    def cotangent_dtype(self) -> np.dtype:
        """The narrowest dtype in which `pull_back` may receive its cotangent."""
        return get_accumulation_dtype(self)

    @property
    def token_shape(self) -> tuple[int, ...]:
        return next(x.shape[:-1] for layout, x in self.arrays().values() if layout.per_token)

    @property
    def width(self) -> int:
        """The number of columns that the arrays hold, padding included."""
        return next(x.shape[layout.vocab] for layout, x in self.arrays().values() if layout.vocab)

    def arrays(self) -> dict[str, tuple[Layout, Array]]:
        """Each array of `layouts` that is not None, after its layout."""
        fields = ((name, layout, getattr(self, name)) for name, layout in self.layouts().items())
        return {name: (layout, array) for name, layout, array in fields if array is not None}

    @jax.jit
    def logits(self) -> Array:
        """Build all of the final logits, to sample from: `(..., vocab_size)`, in float32 at least.

        >>> jppl.Head(jnp.ones((2, 8)), jnp.zeros((8, 64)), vocab_size=50).logits().shape
        (2, 50)
        """
        validate_prediction(self)
        raw = self.project().astype(get_accumulation_dtype(self))[..., : get_vocab_size(self, 1)]
        transform, is_invalid = make_transform(self, jnp.ones_like(raw[..., 0], bool), raw.dtype)
        logits = transform.apply_scale(transform.compute_unscaled(raw))
        return logits if is_invalid is None else jnp.where(is_invalid[..., None], jnp.nan, logits)

    def __getitem__(self, index: Any) -> Self:
        """The same prediction for some of the tokens: `head[:, :n]`."""
        index = (*index, slice(None)) if isinstance(index, tuple) else (index, slice(None))
        fields = {name: x[index] for name, (layout, x) in self.arrays().items() if layout.per_token}
        if np.ndim(self.temperature):  # type: ignore[arg-type]
            temperature = _broadcast_to_tokens(jnp.asarray(self.temperature), self.token_shape)
            fields["temperature"] = temperature[..., None][index][..., 0]
        return self._replace(**fields)

    __iter__ = None  # JAX clamps an index, so iterating by `__getitem__` would never end.

    def __post_init__(self) -> None:
        fields: dict[str, Any] = {"_number_fields": ()}
        for name in self.layouts():
            fields[name] = _validation.convert_array(name, getattr(self, name), float)
        for name in ("scale", "temperature"):
            # A number stays static, so that `vmap` and `grad` over a prediction ignore it.
            if isinstance(value := getattr(self, name), numbers.Real):
                fields[name] = _validation.check_number(name, value, above=0)
                fields["_number_fields"] += (name,)
            else:
                fields[name] = _validation.convert_floats(name, value)
        if self.softcap is not None:
            fields["softcap"] = _validation.check_number("softcap", self.softcap, above=0)
        if (size := self.vocab_size) is not None:
            fields["vocab_size"] = _validation.check_integer("vocab_size", size, at_least=1)
        vars(self).update(fields)

    def __repr__(self) -> str:
        fields = (
            f"{field.name}={f'{x.dtype}{list(x.shape)}' if hasattr(x, 'shape') else repr(x)}"
            for field in sorted(dataclasses.fields(self), key=lambda field: field.kw_only is True)
            if (x := getattr(self, field.name)) is not field.default
        )
        return f"{type(self).__name__}({', '.join(fields)})"


def validate_prediction(prediction: Prediction) -> None:
    """Run the prediction's own checks, and those that apply to every prediction."""
    name, arrays = type(prediction).__name__, prediction.arrays()
    fields = {path[0].name for path, _ in jax.tree.leaves_with_path(prediction)}
    if missing := sorted(fields - {*arrays, "scale", "temperature"}):
        raise ValueError(
            f"`{name}.layouts()` leaves out {missing}. Give each array a `Layout`, and any other "
            'field `dataclasses.field(metadata={"static": True})`.'
        )
    layouts = [layout for layout, _ in arrays.values()]
    if not (any(x.per_token for x in layouts) and any(x.vocab for x in layouts)):
        raise ValueError(
            f"{name} needs an array whose layout is `per_token`, and one with a `vocab` axis, but "
            f"it has only {list(arrays)}."
        )
    prediction.check()
    if not isinstance(prediction.scale, float | None):
        fix = "For one value for each token, use `temperature`."
        _validation.assert_shape("scale", prediction.scale, (), fix)
    if not isinstance(temperature := prediction.temperature, float | None):
        shape = prediction.token_shape
        allowed = f"one of {[shape[:count] for count in range(len(shape) + 1)]}"
        fix = "It is a scalar, or has the first few of the token axes. Drop any axis of size 1."
        expected = shape[: np.ndim(temperature)]
        _validation.assert_shape("temperature", temperature, expected, fix, allowed)


def get_vocab_size(prediction: Prediction, shard_count: int) -> int:
    column_count = prediction.width * shard_count
    if (prediction.vocab_size or 0) > column_count:
        raise ValueError(
            f"`vocab_size` is {prediction.vocab_size}, but there are only {column_count} columns. "
            "If this is one shard of the vocabulary, pass `vocab_axis`."
        )
    return prediction.vocab_size or column_count


def make_transform(
    prediction: Prediction,
    mask: Array,
    dtype: np.dtype,
    reshard: Callable[[Array], Array] = lambda x: x,
) -> tuple[LogitTransform, Array | None]:
    """The transform, and the tokens whose scale or temperature is not positive and finite."""
    is_invalid = None
    factors: list[float | Array] = []
    for value in (prediction.scale, prediction.temperature):
        if isinstance(value, float | None):
            factors.append(value or 1.0)
            continue
        per_token = reshard(_broadcast_to_tokens(jnp.asarray(value, dtype), mask.shape))
        out_of_range = ~(jnp.isfinite(per_token) & (per_token > 0))
        is_invalid = out_of_range if is_invalid is None else is_invalid | out_of_range
        factors.append(jnp.where(mask, per_token, 1))
    (scale, temperature), softcap = factors, prediction.softcap
    is_probability = prediction._error_code == ErrorCode.PROBS
    logit_scale = make_ratio(softcap or scale, temperature)
    tanh_scale = None if softcap is None else make_ratio(scale, softcap)
    return LogitTransform(logit_scale, tanh_scale, is_probability, is_probability), is_invalid


def get_accumulation_dtype(tree: Any) -> np.dtype:
    """float32, or float64 if any array is."""
    has_float64 = any(x.dtype == np.float64 for x in jax.tree.leaves(tree))
    return np.dtype(np.float64 if has_float64 else np.float32)


def _widen_exponent(x: Array) -> Array:
    """A float16 or float8 gradient would underflow before a loss scale could multiply it."""
    is_small_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if is_small_float and x.dtype != jnp.bfloat16 else x


def _broadcast_to_tokens(values: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(jnp.expand_dims(values, range(values.ndim, len(shape))), shape)
