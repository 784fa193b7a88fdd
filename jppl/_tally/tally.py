"""`Tally`: sums that add across batches, groups, devices and hosts, and divide once."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jppl import _sharding, _validation
from jppl._engine import masking
from jppl._predictions import get_accumulation_dtype
from jppl._tally import batch, first_error, hosts, summation
from jppl._tally.batch import BYTE_NATS, BYTES, INVALID, NATS, TOKENS
from jppl._validation import ArrayInput
from jppl._validation.error_codes import ErrorCode

_LN2 = math.log(2)
# A log-probability that was rounded in bfloat16 may come out this far above 0.
_NLL_TOLERANCE = 0.02


# The base is a named tuple because `flax.serialization` saves no other class that it has not been
# told of, and telling it means importing Flax. Length, indexing and iteration are over the groups.
class Tally(NamedTuple):
    """Running sums of scored tokens: an immutable pytree, with one entry per group if any.

    Counts are exact up to 1.4e14 and sums carry 48 bits, with or without `jax_enable_x64`.
    `tally[i]` is the tally of group `i`, and `len(tally)` is the number of groups.

    >>> total = jppl.Tally.from_token_nll([4.0]) + jppl.Tally.from_token_nll([1.0, 1.0, 1.0])
    >>> total
    Tally(tokens=4, mean_nll=1.75, perplexity=5.7546)
    """

    sums: Array  # float32 (..., 2, 5): pairs, as in `summation`, of the columns in `batch`.
    fault: Array  # int32 (..., 3): a record, as in `first_error`.

    @classmethod
    def empty(cls, num_groups: int | None = None) -> "Tally":
        """The tally of no tokens, which leaves any other unchanged when added."""
        shape = () if num_groups is None else (batch.check_num_groups(num_groups),)
        return cls(jnp.zeros((*shape, 2, 5), jnp.float32), jnp.zeros((*shape, 3), jnp.int32))

    @classmethod
    def from_token_nll(
        cls,
        nll: ArrayInput,
        mask: ArrayInput | None = None,
        *,
        groups: ArrayInput | None = None,
        num_groups: int | None = None,
    ) -> "Tally":
        """The tally of per-token NLLs from elsewhere, in nats: negate log-probabilities.

        `groups` and `num_groups` are as for `jppl.tally`.
        """
        nll, mask = (
            _validation.convert_array("nll", nll, float),
            _validation.convert_ids("mask", mask),
        )
        return _sum_token_nll(nll, mask, *batch.check_groups(groups, num_groups))

    def __add__(self, other: "Tally") -> "Tally":  # type: ignore[override]
        if not isinstance(other, Tally):
            return NotImplemented
        return hosts.apply_across_meshes(_add_tallies, self, other)

    def __radd__(self, other: float) -> "Tally":
        """Lets the built-in `sum`, or a running total, start from 0."""
        if isinstance(other, int | float) and other == 0:
            return self
        raise TypeError(f"A Tally adds to another Tally or to 0, not to {other!r}.")

    def __mul__(self, _: object) -> NoReturn:
        raise TypeError("A Tally cannot be scaled. Add tallies; each counts its own tokens.")

    def __rmul__(self, other: object) -> NoReturn:
        self.__mul__(other)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This Tally has no groups. For its count of tokens, read `.tokens`.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Tally"]:  # type: ignore[override]
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: ArrayLike | slice | tuple[ArrayLike | slice, ...]) -> "Tally":  # type: ignore[override]
        """The tally of one group or several. A traced index is clamped, as in any JAX array."""
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) > len(self.shape):
            raise IndexError(f"A Tally of shape {self.shape} has no group {index}.")
        # NumPy checks the bounds, which JAX does not.
        known: Any = tuple(slice(None) if isinstance(i, jax.core.Tracer) else i for i in indices)
        np.broadcast_to(0, self.shape)[known]
        full = (slice(None),)

        def take(tally: Tally) -> Tally:
            sums, fault = (jnp.asarray(x) for x in _sharding.replicate((tally.sums, tally.fault)))
            return Tally(sums[indices + 2 * full], fault[indices + full])

        return hosts.apply_across_meshes(take, self)

    def __reduce__(self) -> tuple[type, tuple[Array, Array]]:
        return Tally, (self.sums, self.fault)

    def sum(self, axis: int | None = None) -> "Tally":
        """Sum over one axis of grouped or stacked tallies, or by default over all of them."""
        axis, ndim = _validation.check_integer("axis", axis, optional=True), len(self.shape)
        if axis is not None and not -ndim <= axis < ndim:
            raise ValueError(f"`axis` is {axis}, but the tally has shape {self.shape}.")
        return hosts.apply_across_meshes(
            lambda tally: _sum_tallies(tally, None if axis is None else axis % ndim), self
        )

    def psum(self, axis_name: str | tuple[str, ...]) -> "Tally":
        """Sum over the devices of a `shard_map` or `pmap`, keeping counts exact.

        Under `shard_map`, an axis along which the tally is already the same is not summed again.
        """
        axes = _sharding.get_unreduced_axes(self, axis_name)
        return _sharding.stack_devices(self, axes).sum(0) if axes else self

    def sum_across_hosts(self) -> "Tally":
        """Sum the tallies that each process made on its own. Call it on all of them, outside `jit`.

        A tally that spans processes, as this result and any from a global `jit` do, is already
        the total, and comes back unchanged. To pass the result to a `jit` over a mesh, call this
        under `jax.set_mesh`.
        """
        if jax.process_count() == 1 or not getattr(self.sums, "is_fully_addressable", True):
            return self
        return hosts.gather_and_sum(self, operator.methodcaller("sum", 0))

    @property
    def shape(self) -> tuple[int, ...]:
        """`()`, or the groups and stacking axes."""
        return self.fault.shape[:-1]

    @property
    def tokens(self) -> int | list[Any]:
        """The exact count, as in `summary`: a Python int, so it is not for use under `jit`."""
        return self._read_metrics()[0]["tokens"]

    @property
    def total_nll(self) -> Array:
        """The sum of the scored tokens' NLLs, in nats."""
        return _compute_metric(hosts.move_to_current_mesh(self.sums), NATS, None)

    @property
    def mean_nll(self) -> Array:
        """Nats per token; NaN if there is none."""
        return _compute_metric(hosts.move_to_current_mesh(self.sums), NATS, TOKENS)

    @property
    def perplexity(self) -> Array:
        return jnp.exp(self.mean_nll)

    @property
    def bits_per_token(self) -> Array:
        return self.mean_nll / _LN2

    @property
    def bits_per_byte(self) -> Array:
        """NaN unless the tally was made with `token_bytes`."""
        return _compute_metric(hosts.move_to_current_mesh(self.sums), BYTE_NATS, BYTES) / _LN2

    def summary(self) -> dict[str, Any]:
        """The metrics as Python numbers (lists, if there are groups). Waits for the device.

        Raises:
            ValueError: If an invalid token was scored. It gives the first one's cause and position.
        """
        metrics, error = self._read_metrics()
        if error:
            raise ValueError(error)
        return metrics

    def __repr__(self) -> str:
        concrete = isinstance(self.sums, np.ndarray | Array) and self.sums.shape[-2:] == (2, 5)
        if isinstance(self.sums, jax.core.Tracer) or not concrete or _is_narrowed(self.sums):
            return f"Tally(sums={self.sums!r}, fault={self.fault!r})"
        if not getattr(self.sums, "is_fully_replicated", True) and jax.process_count() > 1:
            return f"Tally(shape={self.shape}, sharded across processes)"
        metrics, error = self._read_metrics()
        names = ["tokens", "mean_nll", "perplexity"]
        names += [] if np.isnan(metrics["bits_per_byte"]).all() else ["bits_per_byte"]
        text = {"float_kind": "{:.6g}".format}
        parts = [
            f"{name}={np.array2string(np.asarray(metrics[name]), separator=', ', formatter=text)}"  # type: ignore[arg-type]
            for name in names
        ]
        return f"Tally({', '.join([*parts, error] if error else parts)})"

    def _read_metrics(self) -> tuple[dict[str, Any], str | None]:
        sums = np.moveaxis(np.asarray(_check_dtype(self.sums), np.float64).sum(-2), -1, 0)
        with np.errstate(all="ignore"):
            mean = sums[NATS] / sums[TOKENS]
            metrics = {
                "tokens": sums[TOKENS].astype(np.int64),
                "mean_nll": mean,
                "perplexity": np.exp(mean),
                "bits_per_token": mean / _LN2,
                "bits_per_byte": sums[BYTE_NATS] / sums[BYTES] / _LN2,
            }
        records = np.asarray(self.fault)[np.isnan(sums[NATS])]
        error = None
        if records.any():
            # A token with an out-of-range group id invalidates every group, and is counted in one.
            count = max(int(sums[INVALID].sum()), 1)
            cause = first_error.describe_first_error(records)
            error = f"{count:,} scored token(s) are invalid. {cause}"
        return {name: value.tolist() for name, value in metrics.items()}, error


Tally.__module__ = "jppl"  # Pickles then name no private module.
# JAX would otherwise flatten it by iterating, as it does a named tuple.
jax.tree_util.register_dataclass(Tally, data_fields=list(Tally._fields), meta_fields=[])


def _is_narrowed(sums: Array | np.ndarray) -> bool:
    return sums.dtype not in (np.float32, np.float64)


def _check_dtype(sums: Array) -> Array:
    if _is_narrowed(sums):
        _validation.assert_equal(
            sums.dtype,
            jnp.float32,
            f"A Tally's sums have dtype {sums.dtype}; expected float32. A cast rounds its counts, "
            "so keep it out of the tree that you cast, or skip it there with `is_leaf`.",
        )
    return sums


@functools.partial(jax.jit, static_argnames="num_groups")
def _sum_token_nll(
    nll: Array, mask: Array | None, groups: Array | None, num_groups: int | None
) -> Tally:
    _validation.assert_floats("nll", nll)
    nll = nll.astype(get_accumulation_dtype(nll))
    with _sharding.use_mesh_of((nll, mask, groups)):
        mask, error_codes = masking.find_scored(nll.shape, mask)
        error_codes = masking.flag_errors(
            error_codes, mask & ~(nll > -_NLL_TOLERANCE), ErrorCode.NLL
        )
        return Tally(*batch.sum_batch(nll, mask, error_codes, groups, num_groups))


@jax.jit
def _add_tallies(a: Tally, b: Tally) -> Tally:
    fix = "Start from `Tally.empty(num_groups)`, or call `.sum()` on the one with groups."
    _validation.assert_equal(
        a.shape, b.shape, f"Tallies of shapes {a.shape} and {b.shape} do not add. {fix}"
    )
    sums = summation.add_pairs(*(_check_dtype(tally.sums).astype(jnp.float32) for tally in (a, b)))
    return Tally(sums, jnp.where(a.fault[..., :1] != 0, a.fault, b.fault))


@functools.partial(jax.jit, static_argnums=1)
def _sum_tallies(tally: Tally, axis: int | None) -> Tally:
    with _sharding.use_mesh_of(tally):
        sums, fault = _sharding.replicate((_check_dtype(tally.sums), tally.fault))
        if axis is None:
            sums, fault = sums.reshape(-1, *sums.shape[-2:]), fault.reshape(-1, 3)
        else:
            sums, fault = jnp.moveaxis(sums, axis, 0), jnp.moveaxis(fault, axis, 0)
        has_error = fault[..., :1] != 0
        first = has_error & (jnp.cumsum(has_error, 0, jnp.int32) == 1)
        return Tally(summation.sum_pairs(sums), jnp.where(first, fault, 0).sum(0, jnp.int32))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _compute_metric(sums: Array, column: int, divisor: int | None) -> Array:
    values = jnp.add(*jnp.unstack(_check_dtype(sums).astype(float), axis=-2))
    total = values[..., column]
    return total if divisor is None else summation.compute_mean(total, values[..., divisor])
