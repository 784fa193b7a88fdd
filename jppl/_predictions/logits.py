"""The materialized predictions, which hold one value for every token and column."""

import dataclasses

from jax import Array

from jppl import _validation
from jppl._predictions.prediction import Layout, Prediction
from jppl._predictions.pytree import STATIC
from jppl._validation import ArrayInput
from jppl._validation.error_codes import ErrorCode

LogitsLike = Prediction | ArrayInput


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Materialized(Prediction):
    values: Array

    _is_materialized = True
    _is_custom = False

    def layouts(self) -> dict[str, Layout]:
        return {"values": Layout(per_token=True, vocab=-1)}

    def project(self) -> Array:
        return self.values

    def pull_back(
        self, cotangent: Array, factor: Array | None, accumulated: bool
    ) -> dict[str, Array]:
        """Unlike the default, this does not round the gradient to the dtype of `values`."""
        return {"values": cotangent if factor is None else factor * cotangent}

    def check(self) -> None:
        fix = "If the arguments are swapped, the order is (logits, targets, mask); else cast it."
        _validation.assert_floats("logits", self.values, fix)
        shape = self.values.shape
        message = f"`logits` has shape {shape}; expected the vocabulary on a non-empty last axis."
        _validation.assert_equal(shape[-1:] in ((), (0,)), False, message)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Logits(_Materialized):
    """Stored logits, with a scale, soft-cap and temperature applied tile by tile in float32.

    Args:
        values: `(..., V)` logits. Log-probabilities are valid logits.
        scale, softcap, temperature, vocab_size, vocab_axis: As for every `Prediction`.

    >>> padded = jppl.Logits(jnp.zeros((1, 128)), vocab_size=100)
    >>> round(float(jppl.perplexity(padded, [7])["perplexity"]))
    100
    """


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Probs(_Materialized):
    """Probabilities, used as given: no clipping and no renormalising.

    Args:
        values: `(..., V)`. A row that is negative or does not sum to 1 within 0.02 gives NaN.
        vocab_axis: The mesh axis, or axes, over which the columns are split.

    >>> round(float(jppl.perplexity(jppl.Probs([[0.5, 0.5], [0.5, 0.5]]), [0, 1])["perplexity"]), 4)
    2.0
    """

    scale: None = dataclasses.field(default=None, init=False, kw_only=True, metadata=STATIC)
    softcap: None = dataclasses.field(default=None, init=False, kw_only=True, metadata=STATIC)
    temperature: None = dataclasses.field(default=None, init=False, kw_only=True, metadata=STATIC)
    vocab_size: None = dataclasses.field(default=None, init=False, kw_only=True, metadata=STATIC)

    _error_code = ErrorCode.PROBS


def convert_prediction(logits: LogitsLike, name: str = "logits") -> Prediction:
    if isinstance(logits, Prediction):
        return logits
    return Logits(_validation.convert_array(name, logits, float))
