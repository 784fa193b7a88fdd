"""A perplexity metric for a CLU `Collection`. Requires the `clu` extra."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from clu import metrics
from flax import struct
from jax import Array

from jppl._functions.adapters import read_tally
from jppl._tally import Tally

__all__ = ["Perplexity"]


@struct.dataclass
class Perplexity(metrics.Metric):
    """The perplexity of all tokens merged in. `tally` has the other metrics, and `summary()`."""

    tally: Tally

    @classmethod
    def empty(cls) -> Self:
        return cls(Tally.empty())

    @classmethod
    def from_model_output(cls, **outputs: Any) -> Self:
        """From `logits`, `labels` and `mask`, or a `tally`. Other keywords are ignored."""
        return cls(read_tally(outputs))

    @classmethod
    def from_fun(cls, fun: Callable[..., Tally | Mapping[str, Any]]) -> type[Self]:
        """A metric of `fun(**outputs)`, which returns a `Tally` or `from_model_output`'s keywords.

        Unless those have a `mask`, the outputs' is used. CLU's own method would default it to None.
        """

        @struct.dataclass
        class FromFun(cls):  # type: ignore[valid-type, misc]
            @classmethod
            def from_model_output(cls, **outputs: Any) -> Self:
                result = fun(**outputs)
                keywords = result if isinstance(result, Mapping) else {"tally": result}
                mask = {"mask": outputs["mask"]} if "mask" in outputs else {}
                return super().from_model_output(**{**mask, **keywords})

        return FromFun

    @classmethod
    def from_output(cls, name: str) -> type[Self]:
        """A metric of the `Tally` that is the output called `name`."""
        return cls.from_fun(lambda **outputs: {"tally": outputs[name]})

    def merge(self, other: Self) -> Self:
        return type(self)(self.tally + other.tally)

    def reduce(self) -> Self:
        return type(self)(self.tally.sum(0))

    def compute(self) -> Array:
        return self.tally.perplexity
